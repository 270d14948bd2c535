//! The file system interface of a log, so that tests can substitute a faulty disk.
//!
//! A log assumes only that bytes are durable once their file is synced, and names once their folder
//! is; that a rename is atomic; and that an interrupted write leaves each byte old or new.

mod os;
#[cfg(feature = "sim")]
mod sim;

use std::borrow::Cow;
use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::path::Path;

pub use os::OsDisk;
#[cfg(feature = "sim")]
pub use sim::{Fault, SimDisk};

/// A file system.
pub trait Disk: Send + Sync + 'static {
    /// Makes sure that the folder and its parents exist, and will after a power cut.
    fn create_dir(&self, dir: &Path) -> io::Result<()>;

    /// The names in a folder, in any order.
    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>>;

    /// Makes the folder's creations, renames and removals durable.
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;

    /// Locks `path` until the result is dropped, or fails with [`io::ErrorKind::WouldBlock`].
    fn lock(&self, path: &Path) -> io::Result<Box<dyn Send + Sync>>;

    /// Creates a file, or truncates an existing one.
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>>;

    /// Opens a file that exists, or fails with [`io::ErrorKind::NotFound`].
    fn open(&self, path: &Path) -> io::Result<Box<dyn File>>;

    /// Renames a file, replacing any that has the new name.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    /// Removes a file.
    fn remove(&self, path: &Path) -> io::Result<()>;

    /// How many more bytes the files in a folder could take, or `u64::MAX` if that is unknown.
    fn free_bytes(&self, dir: &Path) -> io::Result<u64>;

    /// The size of the file system that holds a folder, if that is known.
    fn size_bytes(&self, _dir: &Path) -> io::Result<Option<u64>> {
        Ok(None)
    }

    /// An unpredictable number. The disk supplies it so that a simulation can repeat it.
    fn random(&self) -> io::Result<u64>;
}

/// A file, open for reading and writing.
pub trait File: Send + Sync {
    /// Its length.
    fn len_bytes(&self) -> io::Result<u64>;

    /// Fills `buffer` from `position`. A bad sector is [`io::ErrorKind::InvalidData`].
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()>;

    /// Writes all of `bytes` at `position`.
    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()>;

    /// Grows the file from its end, `range.start`, and claims the space for it.
    fn allocate(&self, range: Range<u64>) -> io::Result<()>;

    /// Shortens the file to `len_bytes`.
    fn truncate(&self, len_bytes: u64) -> io::Result<()>;

    /// Makes its bytes and its length durable.
    fn sync(&self) -> io::Result<()>;

    /// Maps its first `len_bytes`, which exist. The mapping sees later writes and outlives `self`.
    fn map(&self, len_bytes: u64) -> io::Result<Box<dyn Mapping>>;
}

/// A file mapped into memory.
pub trait Mapping: Send + Sync {
    /// These bytes, or `None` past the mapping's end.
    ///
    /// A log asks only for bytes that it will not write or truncate while the mapping lives.
    fn get(&self, range: Range<usize>) -> Option<Cow<'_, [u8]>>;
}
