//! Keeps a sender's or a receiver's state in a `segment-store` log, and frees its old records.

use std::ops::ControlFlow;
use std::path::Path;

use segment_store::{Log, Offset, Options, QueueId, Snapshot};
use tracing::error;

use super::machine::Saved;
use crate::Error;

/// The queue of the records that are read again by offset.
pub(crate) const TEXTS: QueueId = QueueId::new(1);

const SEGMENT_BYTES: u64 = 2 << 20;
/// Less waste than this is not worth a snapshot.
const MIN_WASTE_BYTES: usize = 256 << 10;

pub(crate) struct Store {
    log: Log,
    /// The live bytes at the last snapshot, plus all bytes written since.
    held_bytes: usize,
}

impl Store {
    pub(crate) fn open<S: Saved>(state: &Path) -> Result<(Self, S), Error> {
        let dir = state.join(S::FOLDER);
        let mut options = Options::default();
        options.segment_max_bytes = SEGMENT_BYTES;
        let log = Log::open(&dir, options)?;
        #[cfg(unix)]
        keep_private(&dir);
        let (mut saved, mut foreign, mut replayed_bytes) = (S::default(), false, 0);
        log.replay(|record| match record {
            Ok(record) => {
                replayed_bytes += record.body().len();
                foreign |= saved.replay(record.body()).is_none();
            }
            Err(corruption) => error!("{corruption}"),
        })?;
        if foreign {
            return Err(Error::ForeignState(dir));
        }
        saved.unsaved().reset(log.next_offset());
        Ok((Self { log, held_bytes: replayed_bytes.max(saved.live_bytes()) }, saved))
    }

    /// Makes the unsaved records durable. Once half of the log is waste it takes a snapshot, so
    /// snapshots cost no more than the writes between them.
    pub(crate) fn commit(&mut self, saved: &mut impl Saved) -> Result<(), Error> {
        if saved.unsaved().is_empty() {
            return Ok(());
        }
        self.append(saved)?;
        if self.held_bytes > 2 * saved.live_bytes() + MIN_WASTE_BYTES {
            let (start, pins) = (self.log.next_offset(), saved.write_snapshot());
            self.append(saved)?;
            self.log.reclaim(&Snapshot::new(start..self.log.next_offset(), pins))?;
            self.held_bytes = saved.live_bytes();
        }
        Ok(())
    }

    /// The body of a record in [`TEXTS`], or `None` if the disk has lost it.
    pub(crate) fn read(&self, offset: Offset) -> Result<Option<Vec<u8>>, Error> {
        let mut body = None;
        self.log.read(&[TEXTS], offset..offset.next(), |record| {
            match record {
                Ok(record) => body = Some(record.body().to_vec()),
                Err(lost) => error!("{lost}"),
            }
            ControlFlow::Break(())
        })?;
        Ok(body)
    }

    pub(crate) fn close(self) -> Result<(), Error> {
        Ok(self.log.close()?)
    }

    fn append(&mut self, saved: &mut impl Saved) -> Result<(), Error> {
        let batch = saved.unsaved();
        self.log.append(batch)?;
        self.held_bytes += batch.len_bytes();
        batch.reset(batch.next_offset());
        Ok(())
    }
}

/// A state folder with a log called `name`, of these records, for tests of the stored format.
#[cfg(test)]
pub(crate) fn folder_of(name: &str, records: &[(&[QueueId], Vec<u8>)]) -> tempfile::TempDir {
    let (state, mut batch) =
        (tempfile::tempdir().unwrap(), segment_store::Batch::new(Offset::ZERO));
    for (queues, body) in records {
        batch.push(queues, |out| out.extend(body));
    }
    Log::open(state.path().join(name), Options::default()).unwrap().append(&batch).unwrap();
    state
}

/// Texts are stored unencrypted, so restrict the folder. Where that fails, as on FAT, only warn.
#[cfg(unix)]
fn keep_private(dir: &Path) {
    use std::os::unix::fs::PermissionsExt;
    if let Err(cause) = std::fs::set_permissions(dir, std::fs::Permissions::from_mode(0o700)) {
        tracing::warn!(?dir, "others on this machine may be able to read this folder: {cause}");
    }
}
