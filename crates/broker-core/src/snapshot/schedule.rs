//! When to take a snapshot, so that space is freed in time and writes stay proportional to traffic.
//!
//! A snapshot writes the whole state, however little it frees. So one is taken when it is *paid
//! for*: when about as many bytes as it costs have been appended, or released by readers. A release
//! that is small, or of unknown size, gets a *speculative* snapshot. Each of those makes the next
//! wait four times as long, until traffic has paid for it.
//!
//! Sizes include the store's overhead, which can be three times the size of a small record.

use std::time::Duration;

use segment_store::Offset;

use crate::context::Context;
use crate::log::{Released, Uncounted};
use crate::time::Timestamp;

/// A store keeps two snapshots, so freeing all released records takes a *round* of this many.
pub(super) const ROUND_SNAPSHOTS: u8 = 3;

/// The pace of snapshots that free a nearly full store.
const URGENT_PACE: Pace = Pace { least: Duration::from_millis(250), bytes_per_sec: 8 << 20 };
/// The pace of snapshots that free a backlog in a store with room.
const BACKLOG_PACE: Pace = Pace { least: Duration::from_secs(10), bytes_per_sec: 256 << 10 };
/// The pace of snapshots that free single records in a store with room.
const RECORD_PACE: Pace = Pace { least: Duration::from_secs(10), bytes_per_sec: 1 << 10 };
/// However many speculative rounds have failed to make room, a full store tries again this soon.
const RETRY_PACE: Pace = Pace { least: Duration::from_secs(300), bytes_per_sec: 1 << 10 };

/// A nearly full store also starts a new segment for each snapshot. The estimated cost is the
/// store's size divided by this, up to [`MAX_ROTATION_BYTES`].
const ROTATION_DIVISOR: u64 = 128;
const MAX_ROTATION_BYTES: u64 = 256 << 10;

/// In a nearly full store, a snapshot is due when it may free the room divided by this.
const ROOM_DIVISOR: u64 = 4;
/// When almost no room is left, a snapshot may cost this many times what it frees.
const MAX_OVERPAYMENT: u64 = 4;
/// In a full store, a round is worth any cost if it frees the store's size divided by this, which
/// is half of what the store needs to take messages again.
const FULL_DIVISOR: u64 = 40;

/// The cap on the back-off's exponent, at which the wait is months.
const MAX_UNPAID: u8 = 10;

/// The least time between snapshots: `least`, plus a snapshot's size at `bytes_per_sec`.
#[derive(Clone, Copy)]
struct Pace {
    least: Duration,
    bytes_per_sec: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Reason {
    /// The log has grown by the interval, which bounds the replay.
    Interval,
    /// The snapshot should free about as much as it costs.
    Paid,
    /// How much the snapshot will free is small or unknown.
    Speculative,
    /// The snapshot is the second or third of a round.
    FollowUp,
}

#[derive(Debug, Default)]
pub(super) struct Schedule {
    interval_bytes: u64,
    /// The offset at which the last snapshot began. The next two fields are its time and size.
    start: Offset,
    started_at: Timestamp,
    size_bytes: u64,
    /// The log's footprint after the last snapshot. The next is due when it reaches `due_bytes`.
    end_bytes: u64,
    due_bytes: u64,
    /// The journal's footprint when something was first released after the last snapshot.
    first_release_bytes: u64,
    /// The offset at which the last round began. `follow_ups` snapshots of it remain.
    round_start: Offset,
    follow_ups: u8,
    /// Speculative snapshots that traffic has not paid for.
    unpaid: u8,
    was_full: bool,
    /// Whether records may have been superseded since the last round, without being released.
    may_hold_waste: bool,
    /// The sum of all backlogs. The next field is its peak since the last snapshot. Both are
    /// tracked only while the store is nearly full.
    backlog_bytes: u64,
    peak_backlog_bytes: u64,
}

impl Schedule {
    pub(super) fn new(cx: &Context, interval_bytes: u64, replayed_bytes: u64) -> Self {
        let end_bytes = cx.journal.footprint_bytes();
        let gap_bytes = interval_bytes.max(1).saturating_sub(replayed_bytes);
        Self {
            interval_bytes,
            start: cx.journal.durable().next(),
            started_at: cx.clock.now(),
            end_bytes,
            due_bytes: end_bytes.saturating_add(gap_bytes),
            first_release_bytes: end_bytes,
            may_hold_waste: true,
            ..Self::default()
        }
    }

    /// Updates the schedule. Call it before each batch is taken, and after each measurement.
    pub(super) fn observe(&mut self, cx: &Context) {
        let is_full = cx.capacity.is_full();
        self.may_hold_waste |= cx.journal.has_open_records() && !is_full;
        if cx.released.is_empty() {
            self.first_release_bytes = cx.journal.footprint_bytes();
        }
        // Reset the back-off when the store fills up, and when snapshots have made room again.
        if std::mem::replace(&mut self.was_full, is_full) != is_full {
            self.unpaid = 0;
        }
    }

    /// Tracks the sum of all backlogs. Its drop estimates the releases of unknown size.
    pub(super) fn note_backlogs(&mut self, cx: &Context, backlog_bytes: u64) {
        (self.backlog_bytes, self.peak_backlog_bytes) = if cx.capacity.is_nearly_full() {
            (backlog_bytes, self.peak_backlog_bytes.max(backlog_bytes))
        } else {
            (0, 0)
        };
    }

    /// Why a snapshot should begin now, if one should.
    #[inline]
    pub(super) fn due(&self, cx: &Context, is_reclaiming: bool) -> Option<Reason> {
        if cx.journal.footprint_bytes() >= self.due_bytes {
            Some(Reason::Interval)
        } else if cx.released.uncounted == Uncounted::Awaited {
            (!is_reclaiming).then_some(Reason::Paid)
        } else if !cx.capacity.is_nearly_full() {
            (cx.released.oldest < self.start).then(|| self.due_with_room(cx))?
        } else if is_reclaiming || !self.has_waited(cx, URGENT_PACE.delay(self.size_bytes)) {
            // Snapshots are written to the store's reserve, so they must not outrun a slow reclaim.
            None
        } else if cx.released.uncounted == Uncounted::Demanded {
            Some(Reason::Paid)
        } else if self.follow_ups > 0 {
            Some(Reason::FollowUp)
        } else if cx.capacity.is_full() {
            self.due_when_full(cx)
        } else {
            self.due_when_filling(cx)
        }
    }

    fn due_with_room(&self, cx: &Context) -> Option<Reason> {
        if cx.released.bytes >= self.size_bytes {
            return self
                .has_waited(cx, BACKLOG_PACE.delay(self.size_bytes))
                .then_some(Reason::Paid);
        }
        self.speculate_with_room(cx)
    }

    fn due_when_filling(&self, cx: &Context) -> Option<Reason> {
        let room_bytes = cx.capacity.space().map_or(0, |space| space.room_bytes);
        let cost_bytes = self.cost_bytes(cx);
        // When little room is left, writing more is better than refusing messages.
        let least_bytes = (room_bytes / 2).clamp(cost_bytes / MAX_OVERPAYMENT, cost_bytes);
        let worth_bytes = least_bytes.max(room_bytes / ROOM_DIVISOR);
        // Traffic before the first release only added live data, so it does not count.
        let flow_bytes =
            cx.journal.footprint_bytes() - self.first_release_bytes.max(self.end_bytes);
        if !cx.released.is_empty() && self.released_bytes(cx).max(flow_bytes) >= worth_bytes {
            return Some(Reason::Paid);
        }
        (cx.released.oldest < self.start).then(|| self.speculate_with_room(cx))?
    }

    fn speculate_with_room(&self, cx: &Context) -> Option<Reason> {
        let is_backlog = cx.released.uncounted >= Uncounted::Backlog;
        let pace = if is_backlog { BACKLOG_PACE } else { RECORD_PACE };
        let delay = self.backed_off(cx, pace.delay(self.cost_bytes(cx)));
        self.has_waited(cx, delay).then_some(Reason::Speculative)
    }

    fn due_when_full(&self, cx: &Context) -> Option<Reason> {
        let (released, cost_bytes) = (&cx.released, self.cost_bytes(cx));
        if released.is_empty() && !self.may_hold_waste {
            return None;
        }
        if self.released_bytes(cx) >= cost_bytes.min(cx.capacity.size_bytes() / FULL_DIVISOR) {
            return Some(Reason::Paid);
        }
        // A draining reader will release enough to pay for a round, so wait until it pauses.
        let is_counted = released.uncounted == Uncounted::Nothing && !self.may_hold_waste;
        let since =
            if is_counted { released.latest_at.max(self.started_at) } else { self.started_at };
        let is_due = cx.clock.now().since(since)
            >= self.backed_off(cx, URGENT_PACE.delay(self.size_bytes))
            || self.has_waited(cx, RETRY_PACE.delay(cost_bytes));
        is_due.then_some(Reason::Speculative)
    }

    pub(super) fn begin(&mut self, cx: &mut Context, reason: Reason) {
        self.unpaid = match reason {
            Reason::Speculative => (self.unpaid(cx) + 1).min(MAX_UNPAID),
            Reason::Interval | Reason::Paid => self.unpaid(cx).saturating_sub(1),
            Reason::FollowUp => self.unpaid,
        };
        (self.start, self.started_at) = (cx.journal.next_offset(), cx.clock.now());
        self.follow_ups = self.follow_ups.saturating_sub(1);
        if reason == Reason::FollowUp {
            // The rest of a round frees only what is older than the round.
            if cx.released.newest < self.round_start && cx.released.uncounted < Uncounted::Backlog {
                (cx.released, self.peak_backlog_bytes) = (Released::NOTHING, self.backlog_bytes);
            }
            return;
        }
        let released = std::mem::replace(&mut cx.released, Released::NOTHING);
        self.peak_backlog_bytes = self.backlog_bytes;
        let has_waste = self.may_hold_waste || !released.is_empty();
        let starts_round =
            released.uncounted >= Uncounted::Demanded || (cx.capacity.is_full() && has_waste);
        if starts_round {
            (self.round_start, self.follow_ups) = (self.start, ROUND_SNAPSHOTS - 1);
        }
        self.may_hold_waste = has_waste && !starts_round;
    }

    pub(super) fn finish(&mut self, cx: &Context, size_bytes: u64) {
        (self.size_bytes, self.end_bytes) = (size_bytes, cx.journal.footprint_bytes());
        // The state's growth between snapshots is bounded by this gap, which sizes the reserve.
        self.due_bytes = self.end_bytes.saturating_add(self.interval_bytes.max(2 * size_bytes));
    }

    fn traffic_bytes(&self, cx: &Context) -> u64 {
        cx.journal.footprint_bytes() - self.end_bytes
    }

    /// Estimates the bytes released since the last snapshot, as the larger of two measures.
    fn released_bytes(&self, cx: &Context) -> u64 {
        cx.released.bytes.max(self.peak_backlog_bytes - self.backlog_bytes)
    }

    /// About what the next snapshot will write.
    fn cost_bytes(&self, cx: &Context) -> u64 {
        let rotation_bytes = (cx.capacity.size_bytes() / ROTATION_DIVISOR).min(MAX_ROTATION_BYTES);
        self.size_bytes + if cx.capacity.is_nearly_full() { rotation_bytes } else { 0 }
    }

    /// The unpaid speculative snapshots. Traffic of twice a snapshot's cost pays off one.
    fn unpaid(&self, cx: &Context) -> u8 {
        let paid = self.traffic_bytes(cx) / (2 * self.cost_bytes(cx)).max(1);
        self.unpaid.saturating_sub(paid.try_into().unwrap_or(u8::MAX))
    }

    fn backed_off(&self, cx: &Context, delay: Duration) -> Duration {
        delay.saturating_mul(4_u32.pow(self.unpaid(cx).into()))
    }

    fn has_waited(&self, cx: &Context, delay: Duration) -> bool {
        cx.clock.now().since(self.started_at) >= delay
    }
}

impl Pace {
    fn delay(self, snapshot_bytes: u64) -> Duration {
        self.least + Duration::from_secs(snapshot_bytes / self.bytes_per_sec)
    }
}
