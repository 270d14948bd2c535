//! Reading a sealed segment through its mapping without touching a bad sector, which is a signal.
//!
//! Each stretch of the file is read once with a plain read before the mapping is used for it. A
//! sector that fails later can still end the process, but it cannot end the next one too.

use std::borrow::Cow;
use std::iter;
use std::ops::Range;
use std::sync::OnceLock;

use crate::Error;
use crate::disk::Mapping;
use crate::folder::{Folder, Handle, Name};

/// What the system would read around a fault in the mapping anyway.
const STRETCH_BYTES: usize = 128 << 10;

pub(super) struct Guarded {
    name: Name,
    mapping: Box<dyn Mapping>,
    len_bytes: usize,
    is_readable: Box<[OnceLock<bool>]>,
}

/// A guarded mapping, with the folder in which its file can be opened.
pub(super) struct Access<'a> {
    guarded: &'a Guarded,
    folder: &'a Folder,
}

impl Guarded {
    pub(super) fn new(name: Name, file: &Handle, len_bytes: u64) -> Result<Self, Error> {
        let (mapping, len_bytes) = (file.map(len_bytes)?, len_bytes as usize);
        let is_readable = iter::repeat_with(OnceLock::new).take(len_bytes.div_ceil(STRETCH_BYTES));
        Ok(Self { name, mapping, len_bytes, is_readable: is_readable.collect() })
    }

    pub(super) fn access<'a>(&'a self, folder: &'a Folder) -> Access<'a> {
        Access { guarded: self, folder }
    }
}

impl Access<'_> {
    /// None if the file cannot be opened now, as when the process is out of descriptors. That is no
    /// reason to call a record lost, so the mapping is then used unproven.
    fn open(&self) -> Option<Handle> {
        self.folder.open(self.guarded.name).ok()?
    }

    #[inline]
    fn is_readable(&self, stretch: usize) -> bool {
        let known = self.guarded.is_readable[stretch].get().copied();
        known.or_else(|| self.probe(stretch)).unwrap_or(true)
    }

    #[cold]
    fn probe(&self, stretch: usize) -> Option<bool> {
        let start = stretch * STRETCH_BYTES;
        let mut buffer = vec![0; STRETCH_BYTES.min(self.guarded.len_bytes - start)];
        let is_readable = self.open()?.try_read_at(&mut buffer, start as u64).ok()?;
        Some(*self.guarded.is_readable[stretch].get_or_init(|| is_readable))
    }

    #[cold]
    fn copy(&self, range: &Range<usize>) -> Option<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.open()?.read_at(&mut bytes, range.start as u64).ok().map(|()| bytes)
    }
}

impl Mapping for Access<'_> {
    fn get(&self, range: Range<usize>) -> Option<Cow<'_, [u8]>> {
        if range.end > self.guarded.len_bytes {
            return None;
        }
        let mut stretches = range.start / STRETCH_BYTES..range.end.div_ceil(STRETCH_BYTES);
        if !stretches.all(|stretch| self.is_readable(stretch))
            && let Some(bytes) = self.copy(&range)
        {
            return Some(bytes.into());
        }
        self.guarded.mapping.get(range)
    }
}
