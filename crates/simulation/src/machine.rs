//! What outlasts the broker's process: the disk and the wall clock.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Duration;

use broker_core::{Persistence, PersistenceError, Replay, SegmentPersistence, Settings};
use parking_lot::Mutex;
use segment_store::disk::SimDisk;
use segment_store::{Batch, Corruption, Log, Offset, Options, QueueId, Record, Snapshot};

use crate::clock::WallClock;
use crate::disk::FaultyDisk;
use crate::plan::{BOUND_BYTES, Bound, Plan};

pub(crate) struct Machine {
    pub(crate) disk: FaultyDisk,
    pub(crate) clock: WallClock,
    history: Option<History>,
}

/// Every record ever committed. Some runs recover from this, like a cluster follower that has
/// replayed far more than its store still holds.
#[derive(Clone, Default)]
struct History(Arc<Mutex<Vec<Vec<u8>>>>);

impl Machine {
    pub(crate) fn new(seed: u64, plan: &Plan) -> Self {
        let disk = SimDisk::new(seed);
        if plan.bound == Some(Bound::SmallDisk) {
            // The store leaves a tenth of it to other programs.
            disk.set_size(BOUND_BYTES * 10 / 9);
        }
        let history = (seed.is_multiple_of(4) && !plan.has_sync_interval).then(History::default);
        Self { disk: FaultyDisk::new(disk), clock: WallClock::default(), history }
    }

    /// The space in use, not counting the store's reserve.
    pub(crate) fn log_bytes(&self) -> u64 {
        self.disk.inner.used_bytes() - self.disk.inner.file_bytes("data/reserve".as_ref())
    }

    /// Ends the process. A power cut may also lose whatever was not synced.
    pub(crate) fn end_process(&mut self, cuts_power: bool) {
        let old = &self.disk.inner;
        self.disk = FaultyDisk::new(if cuts_power { old.cut_power() } else { old.kill() });
    }

    pub(crate) fn open_store(&self, plan: &Plan) -> Result<Store, PersistenceError> {
        let mut options = Options::default();
        options.segment_max_bytes = plan.segment_bytes;
        options.max_bytes = (plan.bound == Some(Bound::MaxBytes)).then_some(BOUND_BYTES);
        // The log would use the real clock, so make the interval endless and sync explicitly.
        options.sync_interval = plan.has_sync_interval.then_some(Duration::from_secs(1 << 30));
        let log =
            Log::open_on(self.disk.clone(), "data", options).map_err(PersistenceError::store)?;
        Ok(Store {
            log: log.into(),
            snapshot_interval_bytes: plan.snapshot_interval_bytes,
            standby: self.history.clone(),
        })
    }
}

impl History {
    fn add(&self, record: Record<'_>) {
        let mut records = self.0.lock();
        if record.offset().get() == records.len() as u64 {
            records.push(record.as_bytes().to_vec());
        }
    }

    fn replay(&self, settings: &Settings, end: Offset) -> Replay {
        let (records, mut replay) = (self.0.lock(), Replay::new(settings));
        assert_eq!(records.len() as u64, end.get(), "the store has lost or gained records");
        for (offset, bytes) in (0..).map(Offset::new).zip(&*records) {
            replay.visit(Ok(Record::from_bytes(offset, bytes).expect("it was a record")));
        }
        replay.ending_at(end)
    }
}

/// The real store on the simulated disk, with snapshots as often as the plan says.
pub(crate) struct Store {
    log: SegmentPersistence,
    snapshot_interval_bytes: u64,
    standby: Option<History>,
}

impl Store {
    /// Replays the log from its snapshot, or from its very first record as a follower may.
    pub(crate) fn replay_for(&self, settings: &Settings) -> Result<Replay, PersistenceError> {
        let Some(history) = &self.standby else { return Replay::read(self, settings) };
        // A commit that failed may have reached the disk.
        let end =
            self.log.replay(&mut |found| history.add(found.expect("nothing damages the disk")))?;
        Ok(history.replay(settings, end))
    }

    pub(crate) fn sync(&self) -> Result<(), PersistenceError> {
        self.log.log().sync().map_err(PersistenceError::store)
    }
}

type Visited<'a> = Result<Record<'a>, Corruption>;

impl Persistence for Store {
    fn replay(&self, visit: &mut dyn FnMut(Visited<'_>)) -> Result<Offset, PersistenceError> {
        self.log.replay(visit)
    }

    fn commit(&self, batch: &Batch) -> Result<(), PersistenceError> {
        self.log.commit(batch)?;
        if let Some(history) = &self.standby {
            batch.records().for_each(|record| history.add(record));
        }
        Ok(())
    }

    fn read(
        &self,
        queues: &[QueueId],
        range: Range<Offset>,
        visit: &mut dyn FnMut(Visited<'_>) -> ControlFlow<()>,
    ) -> Result<(), PersistenceError> {
        self.log.read(queues, range, visit)
    }

    fn reclaim(&self, snapshot: &Snapshot) -> Result<(), PersistenceError> {
        self.log.reclaim(snapshot)
    }

    fn snapshot_interval_bytes(&self) -> u64 {
        self.snapshot_interval_bytes
    }

    fn inner(&self) -> Option<&dyn Persistence> {
        Some(&self.log)
    }
}
