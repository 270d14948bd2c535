//! Unpacking a backup into a folder, which gets its name only once all of it is on disk and has
//! been read back.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read};
use std::ops::ControlFlow;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use http::Method;
use segment_store::{Finding, Inspection};

use super::client::Client;

const WRITE_BYTES: usize = 256 << 10;
/// A tar archive ends with two empty blocks, and `entries` consumes only the first.
const BLOCK_BYTES: u64 = 512;

#[derive(Default)]
pub(super) struct Summary {
    pub(super) files: u64,
    pub(super) bytes: u64,
}

pub(super) fn take(client: &Client, dir: &Path) -> anyhow::Result<Summary> {
    let unusable = || format!("cannot back up into {}", dir.display());
    let exists = match fs::read_dir(dir).map(Iterator::count) {
        Ok(0) => true,
        Ok(_) => bail!("{}: it is not empty; name a new folder", unusable()),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => false,
        Err(cause) => return Err(cause).with_context(unusable),
    };
    let dir = if exists { dir.canonicalize() } else { std::path::absolute(dir) };
    let dir = dir.with_context(unusable)?;
    let (parent, name) = dir.parent().zip(dir.file_name()).with_context(unusable)?;

    let archive = client.open(Method::GET, "backup", &[], None)?;
    fs::create_dir_all(parent).with_context(unusable)?;
    let partial = tempfile::Builder::new()
        .prefix(&format!("{}.partial-", name.display()))
        .tempdir_in(parent)
        .with_context(unusable)?;
    let failed = "the backup failed, and nothing is kept";
    let summary = unpack(archive, partial.path()).context(failed)?;
    let is_intact = is_intact(partial.path()).context(failed)?;

    let publish = || {
        File::open(partial.path())?.sync_all()?;
        fs::rename(partial.path(), &dir)?;
        File::open(parent)?.sync_all()
    };
    publish().with_context(unusable)?;
    let _moved = partial.keep();
    // The broker's own files are most likely damaged too, so there may be no better copy to take.
    ensure!(
        is_intact,
        "the backup is damaged, and is kept in {dir:?}; the broker's own store may be damaged too, \
         and `broker-server store verify --data-dir` on the copy says what that has cost"
    );
    Ok(summary)
}

fn is_intact(dir: &Path) -> anyhow::Result<bool> {
    let mut is_intact = true;
    Inspection::open(dir).context("the archive is not a data folder")?.scan(|finding| {
        is_intact &= !matches!(finding, Finding::Loss(_) | Finding::DamagedCopy(_));
        if is_intact { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    Ok(is_intact)
}

fn unpack(archive: impl Read, dir: &Path) -> anyhow::Result<Summary> {
    let (mut archive, mut summary) = (tar::Archive::new(archive), Summary::default());
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        let is_plain =
            entry.header().entry_type().is_file() && name.file_name() == Some(name.as_ref());
        ensure!(is_plain, "the archive holds {name:?}, which is not a file of a data folder");

        let file =
            File::options().write(true).create_new(true).mode(0o600).open(dir.join(&name))?;
        let mut writer = BufWriter::with_capacity(WRITE_BYTES, file);
        let bytes = io::copy(&mut entry, &mut writer)?;
        ensure!(bytes == entry.size(), "the archive ends within {name:?}");
        writer.into_inner()?.sync_all()?;
        summary = Summary { files: summary.files + 1, bytes: summary.bytes + bytes };
    }
    // Through a proxy, a reply cut between two files can look complete, so check the end marker.
    let rest_bytes = io::copy(&mut archive.into_inner(), &mut io::sink())?;
    ensure!(rest_bytes >= BLOCK_BYTES, "the archive lacks its end");
    Ok(summary)
}
