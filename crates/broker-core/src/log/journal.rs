//! Group commit: the open batch of the write-ahead log, and the gates that wait for its sync.
//!
//! A batch is atomic, and is taken only between events. So the records that one event appends
//! survive a crash together or not at all. A record's *footprint* is its size in the store, with
//! its frame and index rows.

use std::collections::VecDeque;

use segment_store::{Batch, Offset, QueueId};

use super::Record;

/// About what a store adds to a record: its frame, and a row in an index.
pub(crate) const RECORD_OVERHEAD_BYTES: u64 = 48;
/// The size of the index row that each further queue of a record adds.
const ROW_BYTES: u64 = 24;

/// The offset that the durable log must reach before some output may leave.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Gate(Offset);

impl Gate {
    pub(crate) const OPEN: Self = Self(Offset::ZERO);
    /// A gate that no commit opens.
    pub(crate) const SHUT: Self = Self(Offset::MAX);

    pub(crate) fn is_open(self, durable: Offset) -> bool {
        self.0 <= durable
    }
}

/// The tail of the write-ahead log: records that are applied in memory and not yet durable.
pub(crate) struct Journal {
    open: Batch,
    spare: Option<Batch>,
    durable: Offset,
    trimmed_at: Offset,
    committing_bytes: usize,
    taken_bytes: u64,
    /// The total of `ROW_BYTES` over all records appended: one for each queue after the first.
    row_bytes: u64,
    /// The footprint at the end of each batch that is being committed, oldest first.
    committing_footprints: VecDeque<u64>,
    durable_footprint_bytes: u64,
}

impl Journal {
    pub(crate) fn new(next: Offset) -> Self {
        Self {
            open: Batch::new(next),
            spare: None,
            durable: next,
            trimmed_at: next,
            committing_bytes: 0,
            taken_bytes: 0,
            row_bytes: 0,
            committing_footprints: VecDeque::new(),
            durable_footprint_bytes: next.get() * RECORD_OVERHEAD_BYTES,
        }
    }

    /// Appends a record that only replay will read.
    pub(crate) fn append(&mut self, record: &Record<'_>) {
        self.append_to(&[], record);
    }

    pub(crate) fn append_to(&mut self, queues: &[QueueId], record: &Record<'_>) -> Offset {
        self.row_bytes += queues.len().saturating_sub(1) as u64 * ROW_BYTES;
        self.open.push(queues, |body| record.encode(body))
    }

    /// A gate that opens once everything appended so far is durable. All records of one batch share
    /// a gate, so output is split no more finely than commits are.
    pub(crate) fn gate(&self) -> Gate {
        let first = self.open.first_offset();
        Gate(if self.open.is_empty() { first } else { first.next() })
    }

    /// What [`Self::gate`] will return once the current event has appended a record.
    pub(crate) fn gate_ahead(&self) -> Gate {
        Gate(self.open.first_offset().next())
    }

    pub(crate) fn open_offset(&self) -> Offset {
        self.open.first_offset()
    }

    pub(crate) fn next_offset(&self) -> Offset {
        self.open.next_offset()
    }

    /// Every record below this offset is durable.
    pub(crate) fn durable(&self) -> Offset {
        self.durable
    }

    pub(crate) fn has_open_records(&self) -> bool {
        !self.open.is_empty()
    }

    pub(crate) fn unsynced_bytes(&self) -> usize {
        self.open.len_bytes() + self.committing_bytes
    }

    /// Bytes appended in this run.
    pub(crate) fn appended_bytes(&self) -> u64 {
        self.taken_bytes + self.open.len_bytes() as u64
    }

    /// A running total of the footprints of all records. Only its differences have meaning.
    #[inline]
    pub(crate) fn footprint_bytes(&self) -> u64 {
        self.appended_bytes() + self.row_bytes + self.next_offset().get() * RECORD_OVERHEAD_BYTES
    }

    /// What [`Self::footprint_bytes`] was after the last durable record.
    pub(crate) fn durable_footprint_bytes(&self) -> u64 {
        self.durable_footprint_bytes
    }

    pub(crate) fn take_batch(&mut self) -> Batch {
        let next = self.next_offset();
        let mut fresh = self.spare.take().unwrap_or_else(|| Batch::new(next));
        fresh.reset(next);
        self.committing_footprints.push_back(self.footprint_bytes());
        self.committing_bytes += self.open.len_bytes();
        self.taken_bytes += self.open.len_bytes() as u64;
        std::mem::replace(&mut self.open, fresh)
    }

    /// Frees the buffers if nothing has been written since the last call.
    pub(crate) fn trim(&mut self) {
        if std::mem::replace(&mut self.trimmed_at, self.durable) == self.next_offset() {
            (self.open, self.spare) = (Batch::new(self.durable), None);
        }
    }

    pub(crate) fn mark_durable(&mut self, batch: Batch) {
        assert_eq!(batch.first_offset(), self.durable, "batches become durable in order");
        self.durable = batch.next_offset();
        self.committing_bytes -= batch.len_bytes();
        self.durable_footprint_bytes =
            self.committing_footprints.pop_front().expect("the batch was out");
        self.spare = Some(batch);
    }
}
