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

#[derive(Debug, Default)]
pub(super) struct Space {
    is_bounded: bool,
    drops_oldest: bool,
    backlog_cap_bytes: Option<u64>,
    disk_bytes: u64,
    /// Sent to the broker, and perhaps not in its files yet.
    unwritten_bytes: u64,
    /// When the store last stopped being short of space.
    relieved: Moment,
    /// The backlog cuts that the broker counted before its last restart.
    pub(super) counted_cuts: u64,
}

impl Space {
    pub(super) fn new(plan: &Plan) -> Self {
        Self {
            is_bounded: plan.bound.is_some(),
            drops_oldest: plan.settings.when_full == WhenFull::DropOldest,
            backlog_cap_bytes: plan.settings.max_backlog_bytes,
            ..Self::default()
        }
    }

    pub(super) fn note_sent(&mut self, message: &Message) {
        self.unwritten_bytes += stored_bytes(message);
    }

    pub(super) fn measure(&mut self, disk_bytes: u64, is_all_written: bool, now: Moment) {
        if self.is_short() {
            self.relieved = now;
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
        let is_past = |cap_bytes| {
            let mut behind = messages
                .newest_first()
                .filter(|later| later.settled > message.sent && takes(later));
            let mut bytes = 0;
            behind.any(|later| {
                bytes += stored_bytes(later) * later.times_sent as u64;
                bytes > cap_bytes
            })
        };
        self.may_have_evicted(message) || self.backlog_cap_bytes.is_some_and(is_past)
    }
}

fn stored_bytes(message: &Message) -> u64 {
    message.content.padding.unwrap_or(0) as u64 + OVERHEAD_BYTES
}
