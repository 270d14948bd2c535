//! When the store may have been short of room, and which messages a cap may have dropped.
//!
//! This is judged from outside, by file sizes and by what the clients have sent. The broker must
//! not refuse, drop or postpone anything while its disk is under half full.

use broker_core::WhenFull;

use super::Moment;
use super::message::{Message, Messages};
use crate::plan::{BOUND_BYTES, Plan};

/// An upper bound on a message's record and index overhead.
const OVERHEAD_BYTES: u64 = 160;
/// The same for what histories and their readers add: a time, a publisher, and more queues.
const HISTORY_OVERHEAD_BYTES: u64 = 120;

#[derive(Debug, Default)]
pub(super) struct Space {
    is_bounded: bool,
    drops_oldest: bool,
    backlog_cap_bytes: Option<u64>,
    overhead_bytes: u64,
    disk_bytes: u64,
    /// Sent to the broker, and perhaps not in its files yet.
    unwritten_bytes: u64,
    /// When the store last stopped being short of space.
    relieved: Moment,
    /// The same for being crowded, from when on a history may give way.
    cleared: Moment,
    /// The backlog cuts that the broker counted before its last restart.
    pub(super) counted_cuts: u64,
}

impl Space {
    pub(super) fn new(plan: &Plan) -> Self {
        let has_history = !plan.settings.history.is_empty();
        Self {
            overhead_bytes: OVERHEAD_BYTES + if has_history { HISTORY_OVERHEAD_BYTES } else { 0 },
            is_bounded: plan.bound.is_some(),
            drops_oldest: plan.settings.when_full == WhenFull::DropOldest,
            backlog_cap_bytes: plan.settings.max_backlog_bytes,
            ..Self::default()
        }
    }

    pub(super) fn note_sent(&mut self, message: &Message) {
        self.unwritten_bytes += self.stored_bytes(message);
    }

    pub(super) fn measure(&mut self, disk_bytes: u64, is_all_written: bool, now: Moment) {
        if self.is_short() {
            self.relieved = now;
        }
        if self.is_crowded() {
            self.cleared = now;
        }
        self.disk_bytes = disk_bytes;
        if is_all_written {
            self.unwritten_bytes = 0;
        }
    }

    pub(super) fn is_short(&self) -> bool {
        self.is_bounded && self.disk_bytes + self.unwritten_bytes >= BOUND_BYTES / 2
    }

    pub(super) fn was_short_since(&self, then: Moment) -> bool {
        self.is_short() || self.relieved > then
    }

    fn is_crowded(&self) -> bool {
        self.is_bounded && self.disk_bytes + self.unwritten_bytes >= BOUND_BYTES / 3
    }

    pub(super) fn was_crowded_since(&self, then: Moment) -> bool {
        self.is_crowded() || self.cleared > then
    }

    /// Whether it may have been dropped to make room, from any reader's backlog.
    pub(super) fn may_have_evicted(&self, message: &Message) -> bool {
        self.drops_oldest && self.was_short_since(message.sent)
    }

    /// Whether it may have been cut from a backlog of the messages that `takes` accepts.
    pub(super) fn may_have_cut(
        &self,
        message: &Message,
        messages: &Messages,
        takes: impl Fn(&Message) -> bool,
    ) -> bool {
        let is_past = |cap_bytes| self.is_followed_by(cap_bytes, message, messages, takes);
        self.may_have_evicted(message) || self.backlog_cap_bytes.is_some_and(is_past)
    }

    /// Whether the messages that `takes` accepts may come to more than `bytes`, from this one on.
    pub(super) fn is_followed_by(
        &self,
        bytes: u64,
        message: &Message,
        messages: &Messages,
        takes: impl Fn(&Message) -> bool,
    ) -> bool {
        let mut behind =
            messages.newest_first().filter(|later| later.settled > message.sent && takes(later));
        let mut sum_bytes = 0;
        behind.any(|later| {
            sum_bytes += self.all_bytes(later);
            sum_bytes > bytes
        })
    }

    /// An upper bound on the space that all copies of the message take.
    pub(super) fn all_bytes(&self, message: &Message) -> u64 {
        self.stored_bytes(message) * message.times_sent as u64
    }

    fn stored_bytes(&self, message: &Message) -> u64 {
        message.content.padding.unwrap_or(0) as u64 + self.overhead_bytes
    }
}
