//! A log's folder: the names of its files, and access to them with errors that name the path.

mod quota;

use std::ffi::OsStr;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::quota::Quota;
use crate::disk::{Disk, File, Mapping};
use crate::{Error, Result};

/// Files that operating systems put in unused folders. Dotfiles are ignored too.
const SYSTEM_FILES: [&str; 3] = ["lost+found", "Thumbs.db", "desktop.ini"];

/// Files are truncated in steps of this size, so that an append's sync never waits long behind the
/// freeing, which on some disks includes discarding the blocks.
const TRIM_STEP_BYTES: u64 = 2 << 20;

/// A file that belongs to a log. It displays as the file's name.
#[derive(Clone, Copy, Debug, derive_more::Display, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Name {
    #[display("lock")]
    Lock,
    /// Holds space for use when the disk is full.
    #[display("reserve")]
    Reserve,
    #[display("manifest.{_0}")]
    Manifest(u8),
    /// A copy of the manifest while it is being written.
    #[display("manifest.{_0}.new")]
    Draft(u8),
    #[display("{_0:012}.mmm")]
    Segment(u64),
    #[display("{_0:012}.idx")]
    Index(u64),
}

/// A folder, locked for as long as this lives.
pub(crate) struct Folder {
    disk: Arc<dyn Disk>,
    pub(crate) path: PathBuf,
    pub(crate) quota: Arc<Quota>,
    _lock: Option<Box<dyn Send + Sync>>,
}

pub(crate) struct Handle {
    file: Box<dyn File>,
    name: Name,
    path: PathBuf,
    quota: Arc<Quota>,
}

impl Name {
    fn parse(name: &OsStr) -> Option<Self> {
        let name = name.to_str()?;
        let id = name.split('.').next()?.parse().unwrap_or(0);
        let manifests = [Self::Manifest(0), Self::Manifest(1), Self::Draft(0), Self::Draft(1)];
        [Self::Segment(id), Self::Index(id), Self::Lock, Self::Reserve]
            .into_iter()
            .chain(manifests)
            .find(|n| n.to_string() == name)
    }

    pub(crate) fn segment_id(self) -> Option<u64> {
        match self {
            Self::Segment(id) | Self::Index(id) => Some(id),
            Self::Lock | Self::Reserve | Self::Manifest(_) | Self::Draft(_) => None,
        }
    }
}

impl Folder {
    /// Creates the folder if need be, and locks it. Somebody else's folder is left untouched.
    pub(crate) fn lock(disk: Arc<dyn Disk>, dir: &Path) -> Result<Self> {
        disk.create_dir(dir).map_err(|e| Error::full_or_io("create", dir.into(), e))?;
        let names = disk.list(dir).map_err(|e| Error::io("list", dir, e))?;
        let is_log = names.iter().any(|name| matches!(Name::parse(name), Some(Name::Manifest(_))));
        let foreign =
            names.iter().filter(|name| Name::parse(name).is_none() && !is_system_file(name));
        if !is_log && let Some(name) = foreign.min() {
            return Err(Error::ForeignFile { path: dir.join(name) });
        }
        let folder = Self::new(disk, dir, true)?;
        for name in folder.names()?.into_iter().filter(|name| *name != Name::Lock) {
            if let Some(file) = folder.open(name)? {
                folder.quota.note(name, file.len_bytes()?);
            }
        }
        Ok(folder)
    }

    /// Locks a folder that is only to be read. If it has no lock file, nobody is using it.
    pub(crate) fn lock_existing(disk: Arc<dyn Disk>, dir: &Path) -> Result<Self> {
        let names = disk.list(dir).map_err(|e| Error::io("list", dir, e))?;
        Self::new(disk, dir, names.iter().any(|name| Name::parse(name) == Some(Name::Lock)))
    }

    fn new(disk: Arc<dyn Disk>, dir: &Path, must_lock: bool) -> Result<Self> {
        let lock_path = dir.join(Name::Lock.to_string());
        let lock = must_lock.then(|| disk.lock(&lock_path)).transpose();
        let lock = lock.map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => Error::Locked { path: dir.into() },
            _ => Error::full_or_io("lock", lock_path, error),
        })?;
        let quota = Arc::new(Quota::new(Arc::clone(&disk), dir));
        Ok(Self { disk, path: dir.into(), quota, _lock: lock })
    }

    pub(crate) fn path_of(&self, name: Name) -> PathBuf {
        self.path.join(name.to_string())
    }

    /// The log's own files, in order.
    pub(crate) fn names(&self) -> Result<Vec<Name>> {
        let listed = self.disk.list(&self.path).map_err(|e| Error::io("list", &self.path, e))?;
        let mut names = Vec::from_iter(listed.iter().filter_map(|name| Name::parse(name)));
        names.sort_unstable();
        Ok(names)
    }

    pub(crate) fn create(&self, name: Name) -> Result<Handle> {
        let path = self.path_of(name);
        match self.quota.create(name, &path) {
            Ok(file) => Ok(Handle { file, name, path, quota: Arc::clone(&self.quota) }),
            Err(error) => Err(Error::full_or_io("create", path, error)),
        }
    }

    pub(crate) fn open(&self, name: Name) -> Result<Option<Handle>> {
        let path = self.path_of(name);
        match self.disk.open(&path) {
            Ok(file) => Ok(Some(Handle { file, name, path, quota: Arc::clone(&self.quota) })),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Error::io("open", path, error)),
        }
    }

    pub(crate) fn rename(&self, from: Name, to: Name) -> Result<()> {
        let path = self.path_of(from);
        self.disk.rename(&path, &self.path_of(to)).map_err(|e| Error::io("rename", path, e))?;
        self.quota.note(to, self.quota.len_bytes(from));
        self.quota.note(from, 0);
        Ok(())
    }

    /// Removes a file, if it is there.
    pub(crate) fn remove(&self, name: Name) -> Result<()> {
        self.trim(name, TRIM_STEP_BYTES);
        let path = self.path_of(name);
        match self.disk.remove(&path) {
            Err(e) if e.kind() != io::ErrorKind::NotFound => Err(Error::io("remove", path, e)),
            _ => {
                self.quota.note(name, 0);
                Ok(())
            }
        }
    }

    /// Truncates a file to `len_bytes` if it can. Windows refuses while the file is mapped.
    pub(crate) fn trim(&self, name: Name, len_bytes: u64) {
        let (path, before) = (self.path_of(name), self.quota.len_bytes(name));
        if before <= len_bytes {
            return;
        }
        let trimmed = self.disk.open(&path).and_then(|file| {
            let steps = 0..(before - len_bytes).div_ceil(TRIM_STEP_BYTES);
            let mut ends = steps.rev().map(|step| len_bytes + step * TRIM_STEP_BYTES);
            ends.try_for_each(|end| file.truncate(end).map(|()| self.quota.note(name, end)))
        });
        if let Err(error) = trimmed {
            tracing::debug!(?path, %error, "a file keeps its unused space");
        }
    }

    pub(crate) fn sync(&self) -> Result<()> {
        self.disk.sync_dir(&self.path).map_err(|e| Error::io("sync", &self.path, e))
    }

    pub(crate) fn new_salt(&self) -> Result<u64> {
        self.disk.random().map_err(|e| Error::io("draw a random salt for", &self.path, e))
    }
}

impl Handle {
    pub(crate) fn len_bytes(&self) -> Result<u64> {
        self.file.len_bytes().map_err(|e| Error::io("measure", &self.path, e))
    }

    /// Fills `buffer`. A bad sector reads as zeros, and so fails its checksum.
    pub(crate) fn read_at(&self, buffer: &mut [u8], position: u64) -> Result<()> {
        const PAGE_BYTES: u64 = 4096;
        if self.try_read_at(buffer, position)? {
            return Ok(());
        }
        let (mut rest, mut position) = (buffer, position);
        while !rest.is_empty() {
            let len = rest.len().min((PAGE_BYTES - position % PAGE_BYTES) as usize);
            let (page, after) = rest.split_at_mut(len);
            if !self.try_read_at(page, position)? {
                page.fill(0);
            }
            (rest, position) = (after, position + len as u64);
        }
        Ok(())
    }

    /// Fills `buffer`, unless any of it lies on a bad sector. Returns whether it did.
    pub(crate) fn try_read_at(&self, buffer: &mut [u8], position: u64) -> Result<bool> {
        match self.file.read_at(buffer, position) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Ok(false),
            Err(error) => Err(Error::io("read", &self.path, error)),
        }
    }

    /// Writes to a file that nothing depends on yet, so that lack of space is [`Error::Full`].
    pub(crate) fn write_at(&self, bytes: &[u8], position: u64) -> Result<()> {
        let (end, write) = (position + bytes.len() as u64, || self.file.write_at(bytes, position));
        let written = self.quota.grow(self.name, &*self.file, end, write);
        written.map_err(|e| Error::full_or_io("write", self.path.clone(), e))
    }

    /// Syncs what [`Handle::write_at`] wrote.
    pub(crate) fn sync(&self) -> Result<()> {
        self.file.sync().map_err(|e| Error::full_or_io("sync", self.path.clone(), e))
    }

    /// Writes into allocated space that recovery reads, so any failure is [`Error::Io`].
    pub(crate) fn overwrite_at(&self, bytes: &[u8], position: u64) -> Result<()> {
        self.file.write_at(bytes, position).map_err(|e| Error::io("write", &self.path, e))
    }

    /// Syncs what [`Handle::overwrite_at`] wrote.
    pub(crate) fn commit(&self) -> Result<()> {
        self.file.sync().map_err(|e| Error::io("sync", &self.path, e))
    }

    /// Allocates space that is needed now, from the reserve if necessary.
    pub(crate) fn allocate(&self, range: Range<u64>) -> Result<()> {
        let allocate = || self.file.allocate(range.clone());
        let grown = self.quota.grow(self.name, &*self.file, range.end, allocate);
        grown.map_err(|e| Error::full_or_io("grow", self.path.clone(), e))
    }

    /// Allocates space for later, without touching the reserve.
    pub(crate) fn allocate_ahead(&self, range: Range<u64>) -> Result<()> {
        let allocate = || self.file.allocate(range.clone());
        let grown = self.quota.grow_if_free(self.name, &*self.file, range.end, allocate);
        grown.map_err(|e| Error::full_or_io("grow", self.path.clone(), e))
    }

    pub(crate) fn map(&self, len_bytes: u64) -> Result<Box<dyn Mapping>> {
        self.file.map(len_bytes).map_err(|e| Error::io("map", &self.path, e))
    }
}

fn is_system_file(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".") || SYSTEM_FILES.iter().any(|known| name == *known)
}
