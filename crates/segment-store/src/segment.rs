//! A segment: one file of framed records in order of offset, and its index.

pub(crate) mod frame;
mod guarded;
mod open;
mod scan;
mod sealed;
mod tail;

use std::borrow::Cow;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

pub(crate) use open::{OpenSegment, Published};
pub(crate) use scan::{Found, Window, scan, scan_from};
pub(crate) use sealed::SealedSegment;

use crate::disk::Mapping;
use crate::folder::{Folder, Name};
use crate::header::{self, Magic};
use crate::index::Posting;
use crate::{Corruption, Damage, Offset, Record};

const MAGIC: Magic = *b"HOLDFSEG";

/// Where a segment's first frame starts.
pub(crate) const HEADER_BYTES: u64 = header::len_bytes(2) as u64;

/// A position within a segment takes 32 bits.
pub(crate) const MAX_BYTES: u64 = 1 << 32;

/// What the manifest says about a segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    /// The number in its files' names.
    pub(crate) id: u64,
    pub(crate) salt: u64,
    /// From its first record to just past its last. A rewritten segment has gaps between them.
    pub(crate) offsets: Range<Offset>,
    /// Where its last frame ends. The file may be longer.
    pub(crate) len_bytes: u64,
}

/// A reference to a segment's files. They are neither removed nor reused while it is shared.
#[derive(Debug)]
pub(crate) struct Lease {
    pub(crate) id: u64,
    path: PathBuf,
    /// Cloned into each `Loan`, to count the backups that need the files.
    borrowers: Arc<()>,
}

/// A backup's weak reference to a segment's files, which are still freed if space is needed.
pub(crate) struct Loan {
    /// Upgrades until the files have been freed.
    pub(crate) lease: Weak<Lease>,
    _borrower: Arc<()>,
}

/// Copies `part` of the record in the frame that `posting` points at, without checking the frame.
fn copy_part(mapping: &dyn Mapping, posting: Posting, part: &Range<usize>) -> Option<Vec<u8>> {
    let frame = posting.bytes();
    let record_start = frame.start + frame::HEAD_BYTES;
    let end = record_start.checked_add(part.end).filter(|end| *end <= frame.end)?;
    mapping.get(record_start + part.start.min(part.end)..end).map(Cow::into_owned)
}

pub(crate) type Visited<'a> = Result<Record<'a>, Corruption>;

impl Extent {
    pub(crate) fn empty(id: u64, salt: u64, first: Offset) -> Self {
        Self { id, salt, offsets: first..first, len_bytes: HEADER_BYTES }
    }

    /// The head of its file. It repeats what the manifest says, for tools that have only the file.
    pub(crate) fn header(&self) -> Vec<u8> {
        header::encode(MAGIC, [self.salt, self.offsets.start.get()])
    }

    pub(crate) fn to_words(&self) -> [u64; 5] {
        [self.id, self.salt, self.offsets.start.get(), self.offsets.end.get(), self.len_bytes]
    }

    pub(crate) fn from_words(&[id, salt, start, end, len_bytes]: &[u64; 5]) -> Option<Self> {
        let offsets = Offset::new(start)..Offset::new(end);
        let is_possible = start <= end && (HEADER_BYTES..=MAX_BYTES).contains(&len_bytes);
        is_possible.then_some(Self { id, salt, offsets, len_bytes })
    }
}

impl Lease {
    pub(crate) fn new(folder: &Folder, id: u64) -> Self {
        Self { id, path: folder.path_of(Name::Segment(id)), borrowers: Arc::default() }
    }

    pub(crate) fn lend(self: &Arc<Self>) -> Loan {
        Loan { lease: Arc::downgrade(self), _borrower: Arc::clone(&self.borrowers) }
    }

    pub(crate) fn is_lent(&self) -> bool {
        Arc::strong_count(&self.borrowers) > 1
    }

    pub(crate) fn lost(&self, offsets: Range<Offset>, cause: Damage) -> Corruption {
        Corruption::new(&self.path, offsets, cause)
    }

    /// Checks the frame that `posting` points at, and passes its record or its loss to `visit`.
    fn fetch<T>(
        &self,
        mapping: Result<&dyn Mapping, Damage>,
        salt: u64,
        posting: Posting,
        visit: impl FnOnce(Visited<'_>) -> T,
    ) -> T {
        let bytes: Result<Cow<'_, [u8]>, Damage> =
            mapping.and_then(|mapping| mapping.get(posting.bytes()).ok_or(Damage::Truncated));
        let record = bytes.as_deref().map_err(|cause| *cause).and_then(|bytes| {
            frame::decode_at(posting.offset, salt, bytes).ok_or(Damage::Checksum)
        });
        visit(record.map_err(|cause| self.lost(posting.offset..posting.offset.next(), cause)))
    }
}
