//! The log on disk, in segment files.

use std::ops::Range;
use std::path::Path;

use segment_store::{
    Backup, Batch, Corruption, Log, Offset, Options, QueueId, Record, Snapshot, Space,
};

use super::{Persistence, PersistenceError, Result, Visitor};

/// Keeps a broker in a folder. A commit returns once `fdatasync` has covered it.
#[derive(Debug)]
pub struct SegmentPersistence {
    log: Log,
}

impl SegmentPersistence {
    /// Opens or creates the folder `dir`, locks it, and recovers it from any crash.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(dir, Options::default())
    }

    /// As [`open`](Self::open), with options other than the defaults.
    pub fn open_with(dir: impl AsRef<Path>, options: Options) -> Result<Self> {
        Log::open(dir, options).map(Self::from).map_err(PersistenceError::store)
    }

    /// The log, to read it or to [sync](Log::sync) it. Only the broker may append and reclaim.
    pub fn log(&self) -> &Log {
        &self.log
    }
}

/// For a log that has been opened some other way, such as on a simulated disk.
impl From<Log> for SegmentPersistence {
    fn from(log: Log) -> Self {
        Self { log }
    }
}

impl Persistence for SegmentPersistence {
    fn replay(&self, visit: &mut dyn FnMut(Result<Record<'_>, Corruption>)) -> Result<Offset> {
        self.log.replay(visit).map_err(PersistenceError::store)?;
        Ok(self.log.next_offset())
    }

    fn commit(&self, batch: &Batch) -> Result<()> {
        self.log.append(batch).map_err(|error| match error {
            segment_store::Error::Full { .. } => PersistenceError::Full,
            other => PersistenceError::store(other),
        })
    }

    fn read(&self, queues: &[QueueId], range: Range<Offset>, visit: Visitor<'_>) -> Result<()> {
        self.log.read(queues, range, visit).map_err(PersistenceError::store)
    }

    fn read_part(
        &self,
        queue: QueueId,
        offset: Offset,
        part: Range<usize>,
    ) -> Result<Option<Vec<u8>>> {
        self.log.read_part(queue, offset, part).map_err(PersistenceError::store)
    }

    fn reclaim(&self, snapshot: &Snapshot) -> Result<()> {
        self.log.reclaim(snapshot).map_err(PersistenceError::store)
    }

    fn keeps_every_queue_of_a_pin(&self) -> bool {
        true
    }

    fn maintain(&self) -> Result<Option<Space>> {
        self.log.maintain().map(Some).map_err(PersistenceError::store)
    }

    fn backup(&self) -> Result<Option<Backup>> {
        self.log.backup().map(Some).map_err(PersistenceError::store)
    }

    fn close(&self) -> Result<()> {
        self.log.close().map_err(PersistenceError::store)
    }

    /// Puts a snapshot in each segment, the unit of freeing, so a replay covers three at most.
    fn snapshot_interval_bytes(&self) -> u64 {
        self.log.segment_max_bytes() / 4 * 3
    }
}
