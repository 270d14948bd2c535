//! The data folder as a tar archive, read from the disk as fast as the client takes it.

use std::io::{self, BufWriter, Write};
use std::net::SocketAddr;
use std::time::SystemTime;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use broker_runtime::engine::{Engine, blocking};
use bytes::Bytes;
use futures_util::stream;
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use segment_store::Backup;
use tokio::sync::mpsc;
use tracing::{info, warn};

use crate::http::reply::{Refusal, Reply};

const CHUNK_BYTES: usize = 256 << 10;
const CHUNKS_AHEAD: usize = 2;

/// A consistent copy of the data folder
#[utoipa::path(
    get, path = "/api/v1/backup", operation_id = "backup",
    responses((
        status = 200, content_type = "application/x-tar",
        description = "A tar archive, which holds all that was acknowledged before the request.",
    ))
)]
pub(super) async fn take(
    State(engine): State<Engine>,
    Extension(peer): Extension<SocketAddr>,
) -> Reply {
    // An error from `read` would stop the broker, so a backup's error is passed inside `Ok`.
    let backup = blocking(move || engine.read(|log| Ok(log.backup()))).await?;
    let backup =
        backup.map_err(|cause| Refusal::busy(format!("cannot begin a backup: {cause}")))?;
    let backup = backup.ok_or(Refusal::conflict("this broker has no data folder to back up"))?;

    let (sender, mut receiver) = mpsc::channel(CHUNKS_AHEAD);
    tokio::task::spawn_blocking(move || {
        let mut archive =
            tar::Builder::new(BufWriter::with_capacity(CHUNK_BYTES, ChunkWriter(sender.clone())));
        match write_archive(backup, &mut archive) {
            Ok(bytes) => info!(%peer, bytes, "sent a backup"),
            Err(cause) => {
                warn!(%peer, %cause, "a backup was cut short");
                // Abort the reply first: dropping the archive writes tar's end marker.
                let _ = sender.blocking_send(Err(cause));
            }
        }
    });
    let headers = [
        (CONTENT_TYPE, "application/x-tar"),
        (CONTENT_DISPOSITION, "attachment; filename=holdfast-backup.tar"),
    ];
    let chunks = stream::poll_fn(move |cx| receiver.poll_recv(cx));
    Ok((headers, Body::from_stream(chunks)).into_response())
}

/// Returns the total size of the files.
fn write_archive(backup: Backup, archive: &mut tar::Builder<impl Write>) -> io::Result<u64> {
    let (now, mut bytes) = (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), 0);
    for file in backup {
        let (file, mut header) = (file?, tar::Header::new_gnu());
        header.set_entry_type(tar::EntryType::Regular);
        header.set_size(file.len_bytes());
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(now.as_secs());
        bytes += file.len_bytes();
        let name = file.name().to_owned();
        archive.append_data(&mut header, name, file)?;
    }
    archive.finish()?;
    archive.get_mut().flush()?;
    Ok(bytes)
}

struct ChunkWriter(mpsc::Sender<io::Result<Bytes>>);

impl Write for ChunkWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes)));
        sent.map(|()| bytes.len()).map_err(|_| io::Error::other("the client has gone"))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
