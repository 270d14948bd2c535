//! Snapshots and pins, with which a log's user says what may be reclaimed.

use std::ops::Range;

use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};

use crate::{Offset, QueueId};

/// A range of durable records from which a replay rebuilds the user's state. Of the records before
/// it, only those that its pins cover are still needed.
#[derive(Clone, Debug)]
pub struct Snapshot {
    records: Range<Offset>,
    pins: Pins,
    len_bytes: u64,
}

impl Snapshot {
    /// A snapshot that was written at the offsets `records`.
    pub fn new(records: Range<Offset>, pins: Pins) -> Self {
        Self { records, pins, len_bytes: 0 }
    }

    /// Sets the size of the snapshot's own records, not counting others written between them.
    ///
    /// A full log can free nothing until it has taken another snapshot, so it enlarges its reserve
    /// by three times this. That is enough if the state at most triples from one to the next.
    #[must_use]
    pub fn with_len_bytes(self, len_bytes: u64) -> Self {
        Self { len_bytes, ..self }
    }

    /// What [`Snapshot::with_len_bytes`] was given, or 0.
    pub fn len_bytes(&self) -> u64 {
        self.len_bytes
    }

    /// The offsets at which the snapshot was written.
    pub fn records(&self) -> Range<Offset> {
        self.records.clone()
    }

    /// The older records that are still needed.
    pub fn pins(&self) -> &Pins {
        &self.pins
    }
}

/// A set of records to keep, each named through one of its queues.
#[derive(Clone, Debug, Default)]
pub struct Pins {
    tails: HashMap<QueueId, Offset>,
    ranges: HashMap<QueueId, Range<Offset>>,
    singles: HashSet<(QueueId, Offset)>,
}

impl Pins {
    /// No pins, and room for this many [tails](Pins::keep_from) and [singles](Pins::keep).
    pub fn with_capacity(tails: usize, singles: usize) -> Self {
        let (tails, singles) = (HashMap::with_capacity(tails), HashSet::with_capacity(singles));
        Self { tails, ranges: HashMap::new(), singles }
    }

    /// Keeps every record of `queue` from `offset` on. Of several calls, the lowest offset wins.
    pub fn keep_from(&mut self, queue: QueueId, offset: Offset) {
        let lowest = self.tails.entry(queue).or_insert(offset);
        *lowest = offset.min(*lowest);
    }

    /// Keeps the records of `queue` in `range`. Several calls also keep the gaps between ranges.
    pub fn keep_range(&mut self, queue: QueueId, range: Range<Offset>) {
        if range.end == Offset::MAX {
            return self.keep_from(queue, range.start);
        }
        let kept = self.ranges.entry(queue).or_insert(range.clone());
        *kept = kept.start.min(range.start)..kept.end.max(range.end);
    }

    /// Keeps the one record at `offset`, which must name `queue`.
    pub fn keep(&mut self, queue: QueueId, offset: Offset) {
        self.singles.insert((queue, offset));
    }

    /// Whether a record at `offset` that names `queue` is kept.
    pub fn covers(&self, queue: QueueId, offset: Offset) -> bool {
        self.tails.get(&queue).is_some_and(|&from| from <= offset)
            || self.singles.contains(&(queue, offset))
            || self.ranges.get(&queue).is_some_and(|range| range.contains(&offset))
    }

    /// The ranges given to [`Pins::keep_from`], which end at [`Offset::MAX`], and to
    /// [`Pins::keep_range`], in any order.
    pub fn ranges(&self) -> impl Iterator<Item = (QueueId, Range<Offset>)> {
        let tails = self.tails.iter().map(|(queue, start)| (*queue, *start..Offset::MAX));
        tails.chain(self.ranges.iter().map(|(queue, range)| (*queue, range.clone())))
    }

    /// What [`Pins::keep`] was given, in any order.
    pub fn singles(&self) -> impl Iterator<Item = (QueueId, Offset)> {
        self.singles.iter().copied()
    }

    /// The offset from which every record of `queue` is kept, if there is one.
    pub(crate) fn tail(&self, queue: QueueId) -> Option<Offset> {
        self.tails.get(&queue).copied()
    }

    /// No record below this offset is kept.
    pub(crate) fn lowest(&self) -> Offset {
        let starts = self.ranges().map(|(_, range)| range.start);
        starts.chain(self.singles().map(|(_, offset)| offset)).min().unwrap_or(Offset::MAX)
    }
}
