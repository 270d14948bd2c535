//! The seam between the broker and whatever keeps its log.

pub(super) mod contract;
pub(super) mod memory;
pub(super) mod segment;

use std::error::Error;
use std::ops::{ControlFlow, Range};
use std::time::Duration;

use segment_store::{Backup, Batch, Corruption, Offset, QueueId, Record, Snapshot, Space};

use super::payload::read_checked_part;
use crate::time::Outage;

/// A log of opaque records, each of which names the queues that it belongs to.
///
/// One thread commits, while others read and reclaim. Any error but [`PersistenceError::Full`]
/// stops the broker, whose memory runs ahead of the log. [`check_contract`] tests an implementation.
pub trait Persistence: Send + Sync + 'static {
    /// Visits records in order, and returns the offset that the next one will have.
    ///
    /// It must start where some snapshot given to [`reclaim`](Self::reclaim) starts, or at the
    /// first record ever committed, and leave out nothing from there on. It is called once, first.
    fn replay(
        &self,
        visit: &mut dyn FnMut(Result<Record<'_>, Corruption>),
    ) -> Result<Offset, PersistenceError>;

    /// Appends a batch, all or nothing, and returns once it is durable and readable.
    fn commit(&self, batch: &Batch) -> Result<(), PersistenceError>;

    /// Visits the committed records in `range` that name any of `queues`, in order and once each,
    /// until `visit` breaks.
    fn read(
        &self,
        queues: &[QueueId],
        range: Range<Offset>,
        visit: &mut dyn FnMut(Result<Record<'_>, Corruption>) -> ControlFlow<()>,
    ) -> Result<(), PersistenceError>;

    /// Copies `part` of the [bytes](Record::as_bytes) of the record at `offset`, which names `queue`,
    /// unless that record is gone or damaged. A large message is sent this way, a piece at a time.
    ///
    /// The default reads the whole record for each piece, and is never passed on to
    /// [`inner`](Self::inner). A store that can do better need not check the record: the broker does.
    fn read_part(
        &self,
        queue: QueueId,
        offset: Offset,
        part: Range<usize>,
    ) -> Result<Option<Vec<u8>>, PersistenceError> {
        read_checked_part(self, queue, offset, part)
    }

    /// Allows the records before a committed snapshot to go, except that each pinned one must stay
    /// readable through the queue that pins it.
    fn reclaim(&self, snapshot: &Snapshot) -> Result<(), PersistenceError>;

    /// Does any upkeep, and measures the store, unless it has no bounds. It is called a few times a
    /// second, from the thread that reclaims.
    ///
    /// The broker refuses messages past the room that is reported. Commits go on, to record that
    /// subscribers are draining it, so the store must keep a reserve beyond that room.
    fn maintain(&self) -> Result<Option<Space>, PersistenceError> {
        self.inner().map_or(Ok(None), Persistence::maintain)
    }

    /// Starts a copy of the store, if it can make one, with every batch committed so far.
    ///
    /// It is called from any thread, and all else goes on while the copy is read. A failure costs
    /// only the backup.
    fn backup(&self) -> Result<Option<Backup>, PersistenceError> {
        self.inner().map_or(Ok(None), Persistence::backup)
    }

    /// The broker has stopped cleanly, and makes no further call.
    fn close(&self) -> Result<(), PersistenceError> {
        self.inner().map_or(Ok(()), Persistence::close)
    }

    /// How much the broker should append between snapshots, at least.
    fn snapshot_interval_bytes(&self) -> u64 {
        self.inner().map_or(16 << 20, Persistence::snapshot_interval_bytes)
    }

    /// How the broker is to tell the time since the last record, which counts towards expiry.
    ///
    /// The default is its own wall clock. A log that another machine wrote should know better.
    fn outage(&self) -> Outage {
        self.inner().map_or(Outage::ByWallClock { skew: Duration::ZERO }, Persistence::outage)
    }

    /// The store that this one wraps, if any.
    ///
    /// Each method that has a default, but for `read_part`, passes the call on to it. So a wrapper writes only what it
    /// must or changes, and hides nothing that a later release adds.
    fn inner(&self) -> Option<&dyn Persistence> {
        None
    }
}

/// So that a store can be chosen at run time.
impl Persistence for Box<dyn Persistence> {
    fn replay(
        &self,
        visit: &mut dyn FnMut(Result<Record<'_>, Corruption>),
    ) -> Result<Offset, PersistenceError> {
        (**self).replay(visit)
    }

    fn commit(&self, batch: &Batch) -> Result<(), PersistenceError> {
        (**self).commit(batch)
    }

    fn read(
        &self,
        queues: &[QueueId],
        range: Range<Offset>,
        visit: &mut dyn FnMut(Result<Record<'_>, Corruption>) -> ControlFlow<()>,
    ) -> Result<(), PersistenceError> {
        (**self).read(queues, range, visit)
    }

    fn read_part(
        &self,
        queue: QueueId,
        offset: Offset,
        part: Range<usize>,
    ) -> Result<Option<Vec<u8>>, PersistenceError> {
        (**self).read_part(queue, offset, part)
    }

    fn reclaim(&self, snapshot: &Snapshot) -> Result<(), PersistenceError> {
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
    /// Even the reserve is spent. Nothing was written, and the call can be made again.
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
    /// Wraps an error of the store's own.
    pub fn store(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::Store(error.into())
    }
}
