//! Whether the store has room for new messages.
//!
//! State changes in memory before it reaches the disk, so a message must be refused before it is
//! applied. The store's free space (*room*) is measured now and then, and in between the log's
//! growth is subtracted from it. The store keeps a reserve beyond that room, for the records that
//! readers write as they drain it.

pub(super) mod backlogs;

use std::collections::BTreeSet;

use segment_store::Space;

use self::backlogs::{Backlogs, OVERSIZE_RATIO};
use super::{Journal, RECORD_OVERHEAD_BYTES};
use crate::ids::ConnectionId;

/// From this usage on, the broker warns and frees space sooner.
const HIGH_WATERMARK_PERCENT: u64 = 80;

/// A full store takes messages again once this share of it is free, or [`RESUME_BYTES`] if that is
/// less. Without the margin it would flap between full and not full.
const RESUME_PERCENT: u64 = 5;
const RESUME_BYTES: u64 = 64 << 20;

/// No backlog is oversized while the store has this much room, however large the store is.
const AMPLE_ROOM_BYTES: u64 = 1 << 30;

/// Wills, new sessions, subscriptions and dead letters must be stored even in a full store.
/// Together they may borrow this share of its size from the reserve, up to [`OVERDRAFT_BYTES`].
const OVERDRAFT_PERCENT: u64 = 2;
const OVERDRAFT_BYTES: u64 = 8 << 20;

#[derive(Debug, Default)]
pub(crate) struct Capacity {
    /// The last measurement, or `None` for a store without bounds.
    space: Option<Space>,
    /// The value of [`Journal::footprint_bytes`] at which the store is full.
    limit_bytes: Option<u64>,
    /// The value of [`Journal::footprint_bytes`] at which the store is half full.
    half_bytes: Option<u64>,
    pub(crate) backlogs: Backlogs,
    used_percent: u64,
    is_full: bool,
    /// The bytes borrowed from the reserve, and the store's used bytes when borrowing began.
    overdraft: Option<(u64, u64)>,
    /// Connections that have been refused a message. Connection ids are reused, so the set stays
    /// bounded however often clients reconnect to a full store.
    refused: BTreeSet<ConnectionId>,
}

impl Capacity {
    pub(crate) fn space(&self) -> Option<Space> {
        self.space
    }

    pub(crate) fn is_full(&self) -> bool {
        self.is_full
    }

    /// Whether the store is full, or any backlog is oversized.
    pub(crate) fn is_refusing(&self) -> bool {
        self.is_full || self.oversized_count() > 0
    }

    /// Counts the backlogs that are marked oversized, or were oversized at the last count.
    pub(crate) fn oversized_count(&self) -> usize {
        let room_bytes = self.space.map_or(u64::MAX, |space| space.room_bytes);
        let sizes = self.backlogs.counted.values();
        let counted = sizes.filter(|bytes| self.is_oversized_in(**bytes, room_bytes));
        counted.count().max(self.backlogs.oversized_count())
    }

    fn is_oversized_in(&self, backlog_bytes: u64, room_bytes: u64) -> bool {
        room_bytes < self.ample_room_bytes() && backlog_bytes > OVERSIZE_RATIO * room_bytes
    }

    /// Whether the store is half full. From then on the growth of each backlog is tracked.
    #[inline]
    pub(crate) fn is_half_spent(&self, journal: &Journal) -> bool {
        self.half_bytes.is_some_and(|half_bytes| journal.footprint_bytes() >= half_bytes)
    }

    /// Whether a backlog would be oversized with `more_bytes` less room in the store.
    pub(crate) fn is_oversized(
        &self,
        journal: &Journal,
        backlog_bytes: u64,
        more_bytes: u64,
    ) -> bool {
        self.is_oversized_in(backlog_bytes, self.room_bytes(journal).saturating_sub(more_bytes))
    }

    /// The room as last measured, less what has been appended since.
    pub(crate) fn room_bytes(&self, journal: &Journal) -> u64 {
        self.limit_bytes.map_or(u64::MAX, |limit| limit.saturating_sub(journal.footprint_bytes()))
    }

    /// Whether a message would take more than a quarter of the room and leave its backlog
    /// oversized. A smaller one is accepted, and the next is refused.
    pub(crate) fn would_overshoot(
        &self,
        journal: &Journal,
        backlog_bytes: u64,
        message_bytes: usize,
    ) -> bool {
        !self.has_room(journal, message_bytes.saturating_mul(4))
            && self.is_oversized(journal, backlog_bytes, message_bytes as u64)
    }

    /// Whether a backlog of this size could be oversized before it is counted again.
    pub(crate) fn may_become_oversized(&self, backlog_bytes: u64) -> bool {
        let least_bytes =
            |space: Space| (self.size_bytes() / 64).min(space.room_bytes.saturating_mul(4));
        self.is_nearly_full() && self.space.is_some_and(|space| backlog_bytes >= least_bytes(space))
    }

    pub(crate) fn size_bytes(&self) -> u64 {
        self.space.map_or(u64::MAX, |space| space.used_bytes.saturating_add(space.room_bytes))
    }

    pub(crate) fn used_percent(&self) -> u64 {
        if self.is_full { 100 } else { self.used_percent }
    }

    #[inline]
    pub(crate) fn is_nearly_full(&self) -> bool {
        self.used_percent() >= HIGH_WATERMARK_PERCENT
    }

    #[inline]
    pub(crate) fn has_room(&self, journal: &Journal, bytes: usize) -> bool {
        self.limit_bytes
            .is_none_or(|limit| !self.is_full && journal.footprint_bytes() + bytes as u64 <= limit)
    }

    /// Whether a record fits in the room, or else can borrow its `bytes` from the reserve.
    pub(crate) fn admit(&mut self, journal: &Journal, bytes: usize) -> bool {
        if self.has_room(journal, bytes) {
            return true;
        }
        let used_bytes = self.space.map_or(0, |space| space.used_bytes);
        let (borrowed_bytes, before_bytes) = self.overdraft.unwrap_or((0, used_bytes));
        let borrowed_bytes = borrowed_bytes + bytes as u64 + RECORD_OVERHEAD_BYTES;
        let fits =
            borrowed_bytes <= (self.size_bytes() / 100 * OVERDRAFT_PERCENT).min(OVERDRAFT_BYTES);
        if fits {
            self.overdraft = Some((borrowed_bytes, before_bytes));
        }
        fits
    }

    /// Part of a snapshot has been appended. The store's reserve covers that, so it takes no room.
    pub(crate) fn note_snapshot(&mut self, bytes: u64) {
        self.limit_bytes = self.limit_bytes.map(|limit| limit.saturating_add(bytes));
    }

    /// Marks the store full after a refusal, unless it has room for smaller messages.
    pub(crate) fn note_no_space(&mut self, journal: &Journal) {
        if !self.has_room(journal, self.resume_bytes() as usize) {
            self.set_full(true);
        }
    }

    pub(crate) fn note_refused(&mut self, connection: ConnectionId) {
        self.refused.insert(connection);
    }

    /// Applies a new measurement. Returns the refused connections that may now publish again.
    pub(crate) fn update(&mut self, space: Space, journal: &Journal) -> BTreeSet<ConnectionId> {
        self.space = Some(space);
        self.overdraft
            .take_if(|(_, before_bytes)| space.used_bytes < *before_bytes || space.room_bytes > 0);
        self.used_percent = space.used_bytes.saturating_mul(100) / self.size_bytes().max(1);
        let limit_bytes = journal.durable_footprint_bytes().saturating_add(space.room_bytes);
        self.limit_bytes = Some(limit_bytes);
        self.half_bytes = Some(limit_bytes.saturating_sub(self.size_bytes() / 2));
        self.set_full(space.room_bytes < if self.is_full { self.resume_bytes() } else { 1 });
        if self.is_full {
            return BTreeSet::new();
        }
        if !self.is_nearly_full() {
            self.backlogs.forget_sizes();
        }
        // The margin keeps a backlog from flapping between oversized and not.
        let room_bytes = space.room_bytes / 3 * 2;
        let is_ample = room_bytes >= self.ample_room_bytes();
        let mut refused =
            self.backlogs.reopen(|bytes| is_ample || bytes <= OVERSIZE_RATIO * room_bytes);
        refused.append(&mut self.refused);
        refused
    }

    fn ample_room_bytes(&self) -> u64 {
        (self.size_bytes() / OVERSIZE_RATIO).min(AMPLE_ROOM_BYTES)
    }

    /// The room at which a full store accepts messages again. An oversized backlog lowers it.
    fn resume_bytes(&self) -> u64 {
        let bytes = (self.size_bytes() / 100 * RESUME_PERCENT).min(RESUME_BYTES);
        (if self.backlogs.oversized_count() > 0 { bytes / 8 } else { bytes }).max(1)
    }

    fn set_full(&mut self, is_full: bool) {
        match (std::mem::replace(&mut self.is_full, is_full), is_full) {
            (false, true) => tracing::error!("storage is full: messages that need it are refused"),
            (true, false) => tracing::warn!("storage has room again: messages are accepted"),
            _ => {}
        }
    }
}
