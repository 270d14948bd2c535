//! Reading a sealed segment through its mapping, without the SIGBUS that a bad sector raises.
//!
//! Each chunk of the file is tested with a plain read before its mapping is used. A sector that
//! fails after that can still kill the process, but not again after the restart.

use std::borrow::Cow;
use std::iter;
use std::ops::Range;
use std::sync::OnceLock;

use crate::Result;
use crate::disk::Mapping;
use crate::folder::{Folder, Handle, Name};

/// The size of the system's read-ahead for a page fault, so the test costs no extra I/O.
const CHUNK_BYTES: usize = 128 << 10;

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
    pub(super) fn new(name: Name, file: &Handle, len_bytes: u64) -> Result<Self> {
        let (mapping, len_bytes) = (file.map(len_bytes)?, len_bytes as usize);
        let is_readable = iter::repeat_with(OnceLock::new).take(len_bytes.div_ceil(CHUNK_BYTES));
        Ok(Self { name, mapping, len_bytes, is_readable: is_readable.collect() })
    }

    pub(super) fn access<'a>(&'a self, folder: &'a Folder) -> Access<'a> {
        Access { guarded: self, folder }
    }
}

impl Access<'_> {
    /// `None` if the file cannot be opened now, as when descriptors run out. No record is lost by
    /// that, so the caller then uses the mapping untested.
    fn open(&self) -> Option<Handle> {
        self.folder.open(self.guarded.name).ok()?
    }

    #[inline]
    fn is_readable(&self, chunk: usize) -> bool {
        let known = self.guarded.is_readable[chunk].get().copied();
        known.or_else(|| self.probe(chunk)).unwrap_or(true)
    }

    #[cold]
    fn probe(&self, chunk: usize) -> Option<bool> {
        let start = chunk * CHUNK_BYTES;
        let mut buffer = vec![0; CHUNK_BYTES.min(self.guarded.len_bytes - start)];
        let is_readable = self.open()?.try_read_at(&mut buffer, start as u64).ok()?;
        Some(*self.guarded.is_readable[chunk].get_or_init(|| is_readable))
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
        let mut chunks = range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES);
        if !chunks.all(|chunk| self.is_readable(chunk))
            && let Some(bytes) = self.copy(&range)
        {
            return Some(bytes.into());
        }
        self.guarded.mapping.get(range)
    }
}
