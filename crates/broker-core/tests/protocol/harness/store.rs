//! A log that a test can look into and damage, and that asks for snapshots as often as it likes.

use std::collections::BTreeSet;
use std::ops::{ControlFlow, Range};

use broker_core::{MemoryPersistence, Persistence, PersistenceError, SegmentPersistence};
use parking_lot::Mutex;
use segment_store::{Batch, Corruption, Damage, Offset, Options, QueueId, Record, Snapshot};
use tempfile::TempDir;

pub(crate) struct Store {
    log: Box<dyn Persistence>,
    folder: Option<TempDir>,
    snapshot_interval_bytes: u64,
    damaged: BTreeSet<Offset>,
    queues: Mutex<BTreeSet<QueueId>>,
    snapshots: Mutex<usize>,
    reads: Mutex<Reads>,
}

/// The work that reads have made for a store.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Reads {
    pub(crate) records: usize,
    /// Each read must look up every queue that it is given.
    pub(crate) queues: usize,
    pub(crate) most_records_at_once: usize,
}

impl Store {
    pub(super) fn in_memory(snapshot_interval_bytes: u64) -> Self {
        let (folder, damaged, queues, snapshots, reads) = Default::default();
        let log = Box::new(MemoryPersistence::new());
        Self { log, folder, snapshot_interval_bytes, damaged, queues, snapshots, reads }
    }

    /// With a snapshot for each segment.
    pub(super) fn on_disk(segment_bytes: u64) -> Self {
        Self { folder: Some(TempDir::new().unwrap()), ..Self::in_memory(segment_bytes) }
    }

    /// Opens the folder afresh, as a new process would.
    pub(super) fn reopen(&mut self) {
        let Some(folder) = &self.folder else { return };
        // The old log has the folder locked.
        self.log = Box::new(MemoryPersistence::new());
        let mut options = Options::default();
        options.segment_max_bytes = self.snapshot_interval_bytes;
        self.log = Box::new(SegmentPersistence::open_with(folder, options).unwrap());
    }

    /// The records that a replay or a reader can still reach, and that have `text` in them.
    pub(crate) fn find(&self, text: &str) -> BTreeSet<Offset> {
        let mut offsets = BTreeSet::new();
        let mut note = |found: Result<Record<'_>, Corruption>| {
            let record = found.unwrap();
            if record.body().windows(text.len()).any(|part| part == text.as_bytes()) {
                offsets.insert(record.offset());
            }
        };
        let end = self.log.replay(&mut note).unwrap();
        let queues = Vec::from_iter(self.queues.lock().iter().copied());
        let read = self.log.read(&queues, Offset::ZERO..end, &mut |found| {
            note(found);
            ControlFlow::Continue(())
        });
        read.unwrap();
        offsets
    }

    pub(crate) fn holds(&self, text: &str) -> bool {
        !self.find(text).is_empty()
    }

    pub(crate) fn end(&self) -> Offset {
        self.log.replay(&mut |_| {}).unwrap()
    }

    /// How many have been finished.
    pub(crate) fn snapshot_count(&self) -> usize {
        *self.snapshots.lock()
    }

    /// Those since this was last called.
    pub(crate) fn take_reads(&self) -> Reads {
        std::mem::take(&mut self.reads.lock())
    }

    pub(super) fn damage(&mut self, offset: Offset) {
        self.damaged.insert(offset);
    }

    fn checked<'a>(&self, found: Result<Record<'a>, Corruption>) -> Result<Record<'a>, Corruption> {
        match found? {
            record if self.damaged.contains(&record.offset()) => Err(Corruption::new(
                "log",
                record.offset()..record.offset().next(),
                Damage::Checksum,
            )),
            record => Ok(record),
        }
    }
}

impl Persistence for Store {
    fn replay(
        &self,
        visit: &mut dyn FnMut(Result<Record<'_>, Corruption>),
    ) -> Result<Offset, PersistenceError> {
        self.log.replay(&mut |found| visit(self.checked(found)))
    }

    fn commit(&self, batch: &Batch) -> Result<(), PersistenceError> {
        self.queues.lock().extend(batch.records().flat_map(Record::queues));
        self.log.commit(batch)
    }

    fn read(
        &self,
        queues: &[QueueId],
        range: Range<Offset>,
        visit: &mut dyn FnMut(Result<Record<'_>, Corruption>) -> ControlFlow<()>,
    ) -> Result<(), PersistenceError> {
        let (mut reads, mut records) = (self.reads.lock(), 0);
        let result = self.log.read(queues, range, &mut |found| {
            records += 1;
            visit(self.checked(found))
        });
        reads.records += records;
        reads.queues += queues.len();
        reads.most_records_at_once = reads.most_records_at_once.max(records);
        result
    }

    fn reclaim(&self, snapshot: &Snapshot) -> Result<(), PersistenceError> {
        *self.snapshots.lock() += 1;
        self.log.reclaim(snapshot)
    }

    fn keeps_every_queue_of_a_pin(&self) -> bool {
        self.log.keeps_every_queue_of_a_pin()
    }

    fn close(&self) -> Result<(), PersistenceError> {
        self.log.close()
    }

    fn snapshot_interval_bytes(&self) -> u64 {
        self.snapshot_interval_bytes
    }
}
