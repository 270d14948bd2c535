//! Whether the store has room for new messages.
//!
//! Memory runs ahead of the disk, so a message must be refused before it is applied. The store's
//! room is measured now and then, and in between the journal's growth is set against it. The
//! store keeps a reserve beyond that room, for the records that draining it takes.

use std::collections::BTreeSet;

use segment_store::Space;

use crate::connection::ConnectionId;
use crate::journal::{Journal, RECORD_OVERHEAD_BYTES};

/// From here on the log warns, and space is freed sooner.
const PRESSED_PERCENT: u64 = 80;

/// A full store takes messages again once it has this share of its size free, or that many bytes.
/// With less, publishers would be let in and shut out at every turn.
const RESUME_PERCENT: u64 = 5;
const RESUME_BYTES: u64 = 64 << 20;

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

    /// What the store takes and could take, together.
    pub(crate) fn size_bytes(&self) -> u64 {
        self.space.map_or(u64::MAX, |space| space.used_bytes.saturating_add(space.room_bytes))
    }

    pub(crate) fn used_percent(&self) -> u64 {
        if self.is_full { 100 } else { self.used_percent }
    }

    #[inline]
    pub(crate) fn is_pressed(&self) -> bool {
        self.used_percent() >= PRESSED_PERCENT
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

    /// A message did not fit. Unless it was only too large, none will until room has been made.
    pub(crate) fn note_misfit(&mut self, journal: &Journal) {
        if !self.has_room(journal, self.resume_bytes() as usize) {
            self.set_full(true);
        }
    }

    pub(crate) fn note_refused(&mut self, connection: ConnectionId) {
        self.refused.insert(connection);
    }

    /// Takes in a new measure, and returns the refused connections if the store is not full.
    pub(crate) fn update(&mut self, space: Space, journal: &Journal) -> BTreeSet<ConnectionId> {
        self.space = Some(space);
        self.overdraft
            .take_if(|(_, before_bytes)| space.used_bytes < *before_bytes || space.room_bytes > 0);
        self.used_percent = space.used_bytes.saturating_mul(100) / self.size_bytes().max(1);
        self.limit_bytes = Some(journal.durable_footprint_bytes().saturating_add(space.room_bytes));
        self.set_full(space.room_bytes < if self.is_full { self.resume_bytes() } else { 1 });
        if self.is_full { BTreeSet::new() } else { std::mem::take(&mut self.refused) }
    }

    fn resume_bytes(&self) -> u64 {
        (self.size_bytes() / 100 * RESUME_PERCENT).clamp(1, RESUME_BYTES)
    }

    fn set_full(&mut self, is_full: bool) {
        match (std::mem::replace(&mut self.is_full, is_full), is_full) {
            (false, true) => tracing::error!("storage is full: messages that need it are refused"),
            (true, false) => tracing::warn!("storage has room again: messages are accepted"),
            _ => {}
        }
    }
}
