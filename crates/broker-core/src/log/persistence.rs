//! The interface between the broker and whatever stores its write-ahead log.

pub(super) mod contract;
pub(super) mod memory;
pub(super) mod segment;

use std::error::Error;
use std::ops::{ControlFlow, Range};
use std::time::Duration;

use segment_store::{Backup, Batch, Corruption, Offset, QueueId, Record, Snapshot, Space};

use super::payload::read_checked_part;
use crate::time::Outage;

pub(crate) type Result<T, E = PersistenceError> = std::result::Result<T, E>;

/// What a read calls with each record, or with the damage that it meets.
type Visitor<'a> = &'a mut dyn FnMut(Result<Record<'_>, Corruption>) -> ControlFlow<()>;

/// A write-ahead log of opaque records, each of which names the queues that it belongs to.
///
/// One thread commits, while others read and reclaim. Any error but [`PersistenceError::Full`]
/// stops the broker, whose state is ahead of the log. [`check_contract`](crate::check_contract)
/// tests an implementation.
pub trait Persistence: Send + Sync + 'static {
    /// Visits records in order, and returns the offset that the next one will have.
    ///
    /// Replay must start where some snapshot given to [`reclaim`](Self::reclaim) starts, or at the
    /// first record ever committed, and skip nothing. It is called once, before any other method.
    fn replay(&self, visit: &mut dyn FnMut(Result<Record<'_>, Corruption>)) -> Result<Offset>;

    /// Appends a batch atomically, as one group commit. Returns once it is durable and readable.
    fn commit(&self, batch: &Batch) -> Result<()>;

    /// Visits the committed records in `range` that name any of `queues`, in order and once each,
    /// until `visit` breaks.
    fn read(&self, queues: &[QueueId], range: Range<Offset>, visit: Visitor<'_>) -> Result<()>;

    /// Copies `part` of the [bytes](Record::as_bytes) of the record at `offset` in `queue`, unless
    /// that record is gone or damaged. A large message is sent this way, a piece at a time.
    ///
    /// The default reads the whole record for each piece, and does not delegate to
    /// [`inner`](Self::inner). An override need not verify the record, because the broker does.
    fn read_part(
        &self,
        queue: QueueId,
        offset: Offset,
        part: Range<usize>,
    ) -> Result<Option<Vec<u8>>> {
        read_checked_part(self, queue, offset, part)
    }

    /// Allows the records before a committed snapshot to be deleted, except that each pinned record
    /// must stay readable through the queue that pins it.
    fn reclaim(&self, snapshot: &Snapshot) -> Result<()>;

    /// Whether a pinned record stays readable through all its queues, and not only the one that
    /// pins it. If so, one topic's history is read without a search, and dispatchers can be rewound.
    fn keeps_every_queue_of_a_pin(&self) -> bool {
        self.inner().is_some_and(Persistence::keeps_every_queue_of_a_pin)
    }

    /// Does any upkeep, and returns the store's space, or `None` if it has no bounds. The broker
    /// calls this a few times a second, from the thread that reclaims.
    ///
    /// The broker refuses messages past the room that is reported. Commits go on, to record that
    /// subscribers are draining it, so the store must keep a reserve beyond that room.
    fn maintain(&self) -> Result<Option<Space>> {
        self.inner().map_or(Ok(None), Persistence::maintain)
    }

    /// Starts a backup with every batch committed so far, or returns `None` if that is unsupported.
    ///
    /// Any thread may call this, and other calls continue while the backup is read. An error fails
    /// only the backup.
    fn backup(&self) -> Result<Option<Backup>> {
        self.inner().map_or(Ok(None), Persistence::backup)
    }

    /// Called when the broker has stopped cleanly. No further call follows.
    fn close(&self) -> Result<()> {
        self.inner().map_or(Ok(()), Persistence::close)
    }

    /// The fewest bytes that the broker should append between snapshots.
    fn snapshot_interval_bytes(&self) -> u64 {
        self.inner().map_or(16 << 20, Persistence::snapshot_interval_bytes)
    }

    /// How the broker should measure the time since the last record, which counts towards expiry.
    ///
    /// The default uses the wall clock. Override it if another machine may write the log.
    fn outage(&self) -> Outage {
        self.inner().map_or(Outage::ByWallClock { skew: Duration::ZERO }, Persistence::outage)
    }

    /// The store that this one wraps, if any.
    ///
    /// Every default method except `read_part` delegates to this store. So a wrapper need only
    /// implement the required methods and those it changes, even if a release adds more.
    fn inner(&self) -> Option<&dyn Persistence> {
        None
    }
}

/// Lets a store be chosen at run time.
impl Persistence for Box<dyn Persistence> {
    fn replay(&self, visit: &mut dyn FnMut(Result<Record<'_>, Corruption>)) -> Result<Offset> {
        (**self).replay(visit)
    }

    fn commit(&self, batch: &Batch) -> Result<()> {
        (**self).commit(batch)
    }

    fn read(&self, queues: &[QueueId], range: Range<Offset>, visit: Visitor<'_>) -> Result<()> {
        (**self).read(queues, range, visit)
    }

    fn read_part(
        &self,
        queue: QueueId,
        offset: Offset,
        part: Range<usize>,
    ) -> Result<Option<Vec<u8>>> {
        (**self).read_part(queue, offset, part)
    }

    fn reclaim(&self, snapshot: &Snapshot) -> Result<()> {
        (**self).reclaim(snapshot)
    }

    fn inner(&self) -> Option<&dyn Persistence> {
        Some(&**self)
    }
}

/// Why a broker's log cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PersistenceError {
    /// The store failed.
    #[error(transparent)]
    Store(Box<dyn Error + Send + Sync>),
    /// The store is full, including its reserve. Nothing was written, and the call can be retried.
    #[error("storage is full, and its reserve is spent")]
    Full,
    /// A record is undamaged, and yet this release cannot read it.
    #[error("the record at offset {offset} was written by a newer release, or by another program")]
    #[non_exhaustive]
    UnknownRecord {
        /// The first such record.
        offset: Offset,
    },
}

impl PersistenceError {
    /// Wraps an error from the underlying store.
    pub fn store(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::Store(error.into())
    }
}
