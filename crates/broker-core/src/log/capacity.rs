//! Whether the store has room for new messages.
//!
//! Memory runs ahead of the disk, so a message must be refused before it is applied. The store's
//! room is measured now and then, and in between the journal's growth is set against it. The
//! store keeps a reserve beyond that room, for the records that draining it takes.

pub(super) mod backlogs;

use std::collections::BTreeSet;

use segment_store::Space;

use self::backlogs::{Backlogs, OVERSIZE_RATIO};
use super::{Journal, RECORD_OVERHEAD_BYTES};
use crate::ids::ConnectionId;

/// From here on the log warns, and space is freed sooner.
const HIGH_WATERMARK_PERCENT: u64 = 80;

/// A full store takes messages again once it has this share of its size free, or that many bytes.
/// With less, publishers would be let in and shut out at every turn.
const RESUME_PERCENT: u64 = 5;
const RESUME_BYTES: u64 = 64 << 20;

/// No backlog is oversized while the store has this much room, however large the store is.
const AMPLE_ROOM_BYTES: u64 = 1 << 30;

/// Some things must go on in a full store, and yet take space for good or for a while: wills, new
/// sessions and subscriptions, and the copies that dead letters are. Together they may borrow this
/// share of the store's size from its reserve, or that many bytes.
const OVERDRAFT_PERCENT: u64 = 2;
const OVERDRAFT_BYTES: u64 = 8 << 20;

#[derive(Debug, Default)]
pub(crate) struct Capacity {
    /// None for a store without bounds.
    space: Option<Space>,
    /// The journal's footprint at which the room is spent.
    limit_bytes: Option<u64>,
    /// The journal's footprint at which half of the store is spent.
    half_bytes: Option<u64>,
    pub(crate) backlogs: Backlogs,
    used_percent: u64,
    is_full: bool,
    /// What has been borrowed, and what the store took before that.
    overdraft: Option<(u64, u64)>,
    /// Connections that have had a refusal. Ids come round again, so this is bounded however long
    /// the store stays full and its clients keep coming back.
    refused: BTreeSet<ConnectionId>,
}

impl Capacity {
    pub(crate) fn space(&self) -> Option<Space> {
        self.space
    }

    pub(crate) fn is_full(&self) -> bool {
        self.is_full
    }

    /// Whether any messages are being refused: all that need storing, or those of an oversized backlog.
    pub(crate) fn is_refusing(&self) -> bool {
        self.is_full || self.backlogs.oversized_count() > 0
    }

    /// Whether what each backlog adds must be followed, since the store may fill before it is measured.
    #[inline]
    pub(crate) fn is_half_spent(&self, journal: &Journal) -> bool {
        self.half_bytes.is_some_and(|half_bytes| journal.footprint_bytes() >= half_bytes)
    }

    /// Whether a backlog of `backlog_bytes` is oversized, once `more_bytes` of the room are spent too.
    pub(crate) fn is_oversized(
        &self,
        journal: &Journal,
        backlog_bytes: u64,
        more_bytes: u64,
    ) -> bool {
        let spent_bytes = journal.footprint_bytes() + more_bytes;
        let room_bytes =
            self.limit_bytes.map_or(u64::MAX, |limit| limit.saturating_sub(spent_bytes));
        room_bytes < self.ample_room_bytes() && backlog_bytes > OVERSIZE_RATIO * room_bytes
    }

    /// Whether a message would take much of the room at once, and leave its backlog oversized. A
    /// smaller one is let in, and it is the next that is refused.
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

    /// What the store takes and could take, together.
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

    /// Whether a record of `bytes` fits in the room, or else in the overdraft, which it then draws on.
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

    /// A message did not fit. Unless it was only too large, none will until room has been made.
    pub(crate) fn note_no_space(&mut self, journal: &Journal) {
        if !self.has_room(journal, self.resume_bytes() as usize) {
            self.set_full(true);
        }
    }

    pub(crate) fn note_refused(&mut self, connection: ConnectionId) {
        self.refused.insert(connection);
    }

    /// Takes in a new measure, and returns the refused connections whose messages would now be taken.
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
        // With a margin, or a backlog's publishers would be let in and shut out at every turn.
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

    /// Far less while a backlog is oversized, since what filled the store is then still refused.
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
