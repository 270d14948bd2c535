//! The operating system's files.

use std::borrow::Cow;
use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;
use std::{fs, io, slice};

use memmap2::{MmapOptions, MmapRaw};

use super::{Disk, File, Mapping};

/// The error code of a bad sector: `ERROR_CRC` or `EIO`.
const BAD_SECTOR: i32 = if cfg!(windows) { 23 } else { 5 };

/// A write of this size or more starts its writeback at once, ahead of its sync.
#[cfg(target_os = "linux")]
const EAGER_WRITE_BYTES: usize = 256 << 10;

/// The real file system, for code that keeps files beside a log and is tested on another [`Disk`].
#[derive(Debug, Clone, Copy)]
pub struct OsDisk {
    is_writable: bool,
    /// Set only within this crate, because a mapping is sound only in the way that a log uses it.
    is_mapped: bool,
}

struct OsFile(fs::File, OsDisk);

/// Stands in for a mapping of a file's first bytes, by reading them on demand.
struct Unmapped(OsFile, u64);

struct OsMapping(MmapRaw);

struct OsLock(fs::File);

impl OsDisk {
    /// Uses plain reads instead of mmap. To open a log, prefer [`crate::Log::open`], which maps.
    pub const UNMAPPED: Self = Self { is_writable: true, is_mapped: false };
    pub(crate) const WRITABLE: Self = Self { is_writable: true, is_mapped: true };
    /// Opens files read-only, and takes a shared lock.
    pub(crate) const READ_ONLY: Self = Self { is_writable: false, is_mapped: true };

    fn options(&self) -> fs::OpenOptions {
        let mut options = fs::File::options();
        options.read(true).write(self.is_writable);
        // Other local users must not read the messages.
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        options
    }
}

impl Disk for OsDisk {
    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        let dir = &std::path::absolute(dir)?;
        let missing = dir.ancestors().take_while(|dir| !dir.exists()).count();
        fs::create_dir_all(dir)?;
        let mut parents = dir.ancestors().skip(1);
        if missing == 0 {
            // A process may have created the folder and died before syncing its parent. If we
            // cannot open the parent, somebody else created the folder.
            let _ = parents.next().map(|parent| self.sync_dir(parent));
        }
        parents.take(missing).try_for_each(|parent| self.sync_dir(parent))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>> {
        fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name())).collect()
    }

    #[cfg(unix)]
    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        fs::File::open(dir)?.sync_all()
    }

    #[cfg(windows)]
    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        use std::os::windows::fs::OpenOptionsExt;
        const FILE_FLAG_BACKUP_SEMANTICS: u32 = 0x0200_0000;
        self.options().custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(dir)?.sync_all()
    }

    fn lock(&self, path: &Path) -> io::Result<Box<dyn Send + Sync>> {
        let file = self.options().create(self.is_writable).open(path)?;
        if self.is_writable { file.try_lock() } else { file.try_lock_shared() }?;
        Ok(Box::new(OsLock(file)))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(OsFile(self.options().create(true).truncate(true).open(path)?, *self)))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(OsFile(self.options().open(path)?, *self)))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    #[cfg(unix)]
    fn free_bytes(&self, dir: &Path) -> io::Result<u64> {
        let volume = rustix::fs::statvfs(dir)?;
        // A file system that has no size, such as ramfs, gives zeros.
        Ok(if volume.f_blocks == 0 {
            u64::MAX
        } else {
            volume.f_bavail.saturating_mul(volume.f_frsize)
        })
    }

    #[cfg(windows)]
    fn free_bytes(&self, _: &Path) -> io::Result<u64> {
        Ok(u64::MAX)
    }

    #[cfg(unix)]
    fn size_bytes(&self, dir: &Path) -> io::Result<Option<u64>> {
        let volume = rustix::fs::statvfs(dir)?;
        Ok((volume.f_blocks > 0).then(|| volume.f_blocks.saturating_mul(volume.f_frsize)))
    }

    fn random(&self) -> io::Result<u64> {
        Ok(getrandom::u64()?)
    }
}

impl File for OsFile {
    fn len_bytes(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        #[cfg(unix)]
        let result = std::os::unix::fs::FileExt::read_exact_at(&self.0, buffer, position);
        #[cfg(windows)]
        let result =
            self.seek(position).and_then(|mut file| io::Read::read_exact(&mut file, buffer));
        result.map_err(|error| match error.raw_os_error() {
            Some(BAD_SECTOR) => io::Error::new(io::ErrorKind::InvalidData, error),
            _ => error,
        })
    }

    #[cfg(unix)]
    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        std::os::unix::fs::FileExt::write_all_at(&self.0, bytes, position)?;
        #[cfg(target_os = "linux")]
        if bytes.len() >= EAGER_WRITE_BYTES {
            self.start_writeback(position, bytes.len());
        }
        Ok(())
    }

    #[cfg(windows)]
    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        io::Write::write_all(&mut self.seek(position)?, bytes)
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        {
            use rustix::fs::{FallocateFlags, fallocate};
            use rustix::io::{Errno, retry_on_intr};
            let len = range.end - range.start;
            match retry_on_intr(|| fallocate(&self.0, FallocateFlags::empty(), range.start, len)) {
                Err(Errno::OPNOTSUPP) => {}
                result => return Ok(result?),
            }
        }
        self.0.set_len(range.end)
    }

    fn truncate(&self, len_bytes: u64) -> io::Result<()> {
        self.0.set_len(len_bytes)
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync_data()
    }

    fn map(&self, len_bytes: u64) -> io::Result<Box<dyn Mapping>> {
        if !self.1.is_mapped {
            return Ok(Box::new(Unmapped(Self(self.0.try_clone()?, self.1), len_bytes)));
        }
        let len = usize::try_from(len_bytes).map_err(io::Error::other)?;
        Ok(Box::new(OsMapping(MmapOptions::new().len(len).map_raw_read_only(&self.0)?)))
    }
}

#[cfg(target_os = "linux")]
impl OsFile {
    /// A hint that does not wait, so the next sync still reports any write error.
    #[allow(unsafe_code)]
    fn start_writeback(&self, position: u64, len_bytes: usize) {
        let file = std::os::fd::AsRawFd::as_raw_fd(&self.0);
        let (position, len) = (position as _, len_bytes as _);
        // SAFETY: It takes only integers, and the descriptor is open for as long as `self` lives.
        unsafe { libc::sync_file_range(file, position, len, libc::SYNC_FILE_RANGE_WRITE) };
    }
}

#[cfg(windows)]
impl OsFile {
    /// A log never uses one open file from two threads at once, so seeking is safe.
    fn seek(&self, position: u64) -> io::Result<&fs::File> {
        io::Seek::seek(&mut &self.0, io::SeekFrom::Start(position)).map(|_| &self.0)
    }
}

impl Mapping for OsMapping {
    #[allow(unsafe_code)]
    fn get(&self, range: Range<usize>) -> Option<Cow<'_, [u8]>> {
        let len = range.end.checked_sub(range.start).filter(|_| range.end <= self.0.len())?;
        // SAFETY: The range lies inside the mapping, which lives as long as the borrow of `self`.
        // Its bytes do not change meanwhile: the log asks only for those below a segment's
        // published end or in a finished index, writes and cuts only past that, and reuses a file
        // only after its last mapping is gone. The folder's lock keeps other logs out.
        Some(Cow::Borrowed(unsafe { slice::from_raw_parts(self.0.as_ptr().add(range.start), len) }))
    }
}

impl Mapping for Unmapped {
    fn get(&self, range: Range<usize>) -> Option<Cow<'_, [u8]>> {
        let mut bytes = (range.end as u64 <= self.1).then(|| vec![0; range.len()])?;
        self.0.read_at(&mut bytes, range.start as u64).ok().map(|()| bytes.into())
    }
}

impl Drop for OsLock {
    /// Closing would not unlock while a child, between fork and exec, shares the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
