//! Finding a queue's records within a segment.
//!
//! An index is a list of postings, one for each queue that each record names, sorted by queue and
//! then by offset. They have the same bytes in memory and on disk, so one search serves both.

mod file;
mod runs;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::ops::{ControlFlow, Range};

pub(crate) use file::{Index, save, try_save};
pub(crate) use runs::Runs;

use crate::{Damage, Offset, QueueId, Record};

/// A segment is full at this many postings, 6 MiB of them, however small its records are.
pub(crate) const MAX_POSTINGS: usize = 1 << 18;

pub(crate) const ROW_BYTES: usize = 24;

/// An encoded [`Posting`] or [`Hole`]: three 64-bit words.
pub(crate) type Row = [u8; ROW_BYTES];

/// One index entry: a queue, one of its records, and where that record's frame is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Posting {
    pub(crate) queue: QueueId,
    pub(crate) offset: Offset,
    pub(crate) position: u32,
    pub(crate) len_bytes: u32,
}

/// Offsets whose records were lost before they were indexed, so their queues are unknown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Hole {
    pub(crate) offsets: Range<Offset>,
    pub(crate) cause: Damage,
}

impl Posting {
    /// Adds a row for each queue of `record`, whose frame is at `bytes`.
    #[inline]
    pub(crate) fn push_all(record: Record<'_>, bytes: Range<u64>, rows: &mut Vec<Row>) {
        let (position, len_bytes) = (bytes.start as u32, (bytes.end - bytes.start) as u32);
        let offset = record.offset();
        rows.extend(
            record.queues().map(|queue| Self { queue, offset, position, len_bytes }.to_row()),
        );
    }

    #[inline]
    pub(crate) fn from_row(row: &Row) -> Self {
        let [queue, offset, frame] = words(row);
        let (position, len_bytes) = (frame as u32, (frame >> 32) as u32);
        Self { queue: QueueId::new(queue), offset: Offset::new(offset), position, len_bytes }
    }

    #[inline]
    pub(crate) fn to_row(self) -> Row {
        let frame = u64::from(self.position) | u64::from(self.len_bytes) << 32;
        row([self.queue.get(), self.offset.get(), frame])
    }

    /// Its frame's byte range in the segment.
    #[inline]
    pub(crate) fn bytes(self) -> Range<usize> {
        self.position as usize..(self.position as usize).saturating_add(self.len_bytes as usize)
    }
}

impl Hole {
    /// The causes, by their number on disk.
    const CAUSES: [Damage; 3] = [Damage::Checksum, Damage::Truncated, Damage::Missing];

    pub(crate) fn within(&self, range: &Range<Offset>) -> Option<Self> {
        let offsets = self.offsets.start.max(range.start)..self.offsets.end.min(range.end);
        (!offsets.is_empty()).then_some(Self { offsets, cause: self.cause })
    }

    fn from_row(row: &Row) -> Self {
        let [start, end, cause] = words(row);
        let cause = Self::CAUSES.get(cause as usize).copied().unwrap_or(Damage::Checksum);
        Self { offsets: Offset::new(start)..Offset::new(end), cause }
    }

    fn to_row(&self) -> Row {
        let cause = Self::CAUSES.iter().position(|cause| *cause == self.cause).unwrap_or(0);
        row([self.offsets.start.get(), self.offsets.end.get(), cause as u64])
    }
}

pub(crate) fn sort(rows: &mut [Row]) {
    rows.sort_unstable_by_key(key);
}

/// The posting of the record at `offset`, if that names `queue`.
pub(crate) fn find(rows: &[Row], queue: QueueId, offset: Offset) -> Option<Posting> {
    let wanted = u128::from(queue.get()) << 64 | u128::from(offset.get());
    rows.binary_search_by_key(&wanted, key).ok().map(|at| Posting::from_row(&rows[at]))
}

/// Visits one posting for each record in `range` that names any of `queues`, in order of offset.
pub(crate) fn select(
    rows: &[Row],
    queues: &[QueueId],
    range: &Range<Offset>,
    mut visit: impl FnMut(Posting) -> ControlFlow<()>,
) -> ControlFlow<()> {
    let cursor = |queue: QueueId, at: usize| {
        let posting = Posting::from_row(rows.get(at)?);
        (posting.queue == queue && posting.offset < range.end)
            .then_some(Reverse((posting.offset, at)))
    };
    let first = |&queue: &QueueId| {
        let wanted = u128::from(queue.get()) << 64 | u128::from(range.start.get());
        cursor(queue, rows.partition_point(|row| key(row) < wanted))
    };
    let mut cursors = BinaryHeap::from_iter(queues.iter().filter_map(first));
    let mut last = None;
    while let Some(mut lowest) = cursors.peek_mut() {
        let Reverse((offset, at)) = *lowest;
        let posting = Posting::from_row(&rows[at]);
        if last.replace(offset) != Some(offset) {
            visit(posting)?;
        }
        match cursor(posting.queue, at + 1) {
            Some(next) => *lowest = next,
            None => drop(PeekMut::pop(lowest)),
        }
    }
    ControlFlow::Continue(())
}

#[inline]
fn key(row: &Row) -> u128 {
    let [queue, offset, _] = words(row);
    u128::from(queue) << 64 | u128::from(offset)
}

#[inline]
fn words(row: &Row) -> [u64; 3] {
    let (words, _) = row.as_chunks();
    [u64::from_le_bytes(words[0]), u64::from_le_bytes(words[1]), u64::from_le_bytes(words[2])]
}

#[inline]
fn row(words: [u64; 3]) -> Row {
    let mut row = [0; ROW_BYTES];
    row.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    row
}
