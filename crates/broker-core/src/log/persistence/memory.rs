//! The log in memory, for brokers that need not survive their process.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use itertools::Itertools;
use parking_lot::RwLock;
use segment_store::{Batch, Corruption, Offset, QueueId, Record, Snapshot};

use super::{Persistence, Result, Visitor};

/// Keeps a broker in memory, so an acknowledgement promises nothing past the end of the process.
///
/// Clones share one log, and a broker started on a clone resumes where the last one stopped.
#[derive(Debug, Clone, Default)]
pub struct MemoryPersistence(Arc<RwLock<MemoryLog>>);

/// `since_snapshot` and `queues` share a record's bytes, and free them when all have dropped it.
#[derive(Debug, Default)]
struct MemoryLog {
    since_snapshot: VecDeque<Entry>,
    queues: HashMap<QueueId, VecDeque<Entry>>,
    next: Offset,
}

#[derive(Debug, Clone)]
struct Entry {
    offset: Offset,
    bytes: Arc<[u8]>,
}

impl Entry {
    fn record(&self) -> Record<'_> {
        Record::from_bytes(self.offset, &self.bytes).expect("these bytes came from a record")
    }
}

impl MemoryPersistence {
    /// An empty log.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Persistence for MemoryPersistence {
    fn replay(&self, visit: &mut dyn FnMut(Result<Record<'_>, Corruption>)) -> Result<Offset> {
        let log = self.0.read();
        log.since_snapshot.iter().for_each(|entry| visit(Ok(entry.record())));
        Ok(log.next)
    }

    fn commit(&self, batch: &Batch) -> Result<()> {
        let mut log = self.0.write();
        for record in batch.records() {
            let entry = Entry { offset: record.offset(), bytes: record.as_bytes().into() };
            for queue in record.queues() {
                log.queues.entry(queue).or_default().push_back(entry.clone());
            }
            log.since_snapshot.push_back(entry);
        }
        log.next = batch.next_offset();
        Ok(())
    }

    fn read(&self, queues: &[QueueId], range: Range<Offset>, visit: Visitor<'_>) -> Result<()> {
        let log = self.0.read();
        let _ = (queues.iter().filter_map(|queue| log.queues.get(queue)))
            .map(|entries| entries.range(count_below(entries, range.start)..))
            .kmerge_by(|a, b| a.offset < b.offset)
            .dedup_by(|a, b| a.offset == b.offset)
            .take_while(|entry| entry.offset < range.end)
            .try_for_each(|entry| visit(Ok(entry.record())));
        Ok(())
    }

    fn reclaim(&self, snapshot: &Snapshot) -> Result<()> {
        let (start, pins) = (snapshot.records().start, snapshot.pins());
        let mut log = self.0.write();
        let replaced = count_below(&log.since_snapshot, start);
        log.since_snapshot.drain(..replaced);
        let is_pinned =
            |entry: &Entry| entry.record().queues().any(|queue| pins.covers(queue, entry.offset));
        let tails = pins.ranges().filter(|(_, range)| range.end == Offset::MAX);
        let tails = HashMap::from_iter(tails.map(|(queue, range)| (queue, range.start)));
        log.queues.retain(|queue, entries| {
            let kept_from = tails.get(queue).map_or(start, |from| start.min(*from));
            let older = entries.drain(..count_below(entries, kept_from));
            let pinned: Vec<_> = older.filter(is_pinned).collect();
            pinned.into_iter().rev().for_each(|entry| entries.push_front(entry));
            entries.shrink_to(2 * entries.len());
            !entries.is_empty()
        });
        Ok(())
    }

    fn keeps_every_queue_of_a_pin(&self) -> bool {
        true
    }
}

fn count_below(entries: &VecDeque<Entry>, offset: Offset) -> usize {
    entries.partition_point(|entry| entry.offset < offset)
}
