//! The operating system's files, for any use.
//!
//! A real mapping is sound only while nobody writes the bytes that are borrowed from it, which a log
//! sees to and a caller need not. So here a mapping is a file that is read when it is asked.

use std::borrow::Cow;
use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::path::{Path, absolute};
use std::sync::Arc;

use super::{Disk, File, Mapping, OsDisk};

const OS: OsDisk = OsDisk::WRITABLE;

/// The real file system, for code that handles files beside a log and is tested on another [`Disk`].
///
/// It copies where a log would map, so open a log with [`Log::open`](crate::Log::open) instead.
#[derive(Clone, Copy, Debug, Default)]
#[expect(clippy::exhaustive_structs, reason = "it is hidden")]
pub struct UnmappedDisk;

struct UnmappedFile(Arc<dyn File>);

struct Copier {
    file: Arc<dyn File>,
    len_bytes: u64,
}

impl Disk for UnmappedDisk {
    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        OS.create_dir(&absolute(dir)?)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>> {
        OS.list(dir)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        OS.sync_dir(dir)
    }

    fn lock(&self, path: &Path) -> io::Result<Box<dyn Send + Sync>> {
        OS.lock(path)
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(UnmappedFile(OS.create(path)?.into())))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(UnmappedFile(OS.open(path)?.into())))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        OS.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        OS.remove(path)
    }

    fn free_bytes(&self, dir: &Path) -> io::Result<u64> {
        OS.free_bytes(dir)
    }

    fn size_bytes(&self, dir: &Path) -> io::Result<Option<u64>> {
        OS.size_bytes(dir)
    }

    fn random(&self) -> io::Result<u64> {
        OS.random()
    }
}

impl File for UnmappedFile {
    fn len_bytes(&self) -> io::Result<u64> {
        self.0.len_bytes()
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.0.read_at(buffer, position)
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.0.write_at(bytes, position)
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        self.0.allocate(range)
    }

    fn truncate(&self, len_bytes: u64) -> io::Result<()> {
        self.0.truncate(len_bytes)
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync()
    }

    fn map(&self, len_bytes: u64) -> io::Result<Box<dyn Mapping>> {
        Ok(Box::new(Copier { file: Arc::clone(&self.0), len_bytes }))
    }
}

impl Mapping for Copier {
    fn get(&self, range: Range<usize>) -> Option<Cow<'_, [u8]>> {
        let mut bytes = (range.end as u64 <= self.len_bytes).then(|| vec![0; range.len()])?;
        self.file.read_at(&mut bytes, range.start as u64).ok().map(|()| bytes.into())
    }
}
