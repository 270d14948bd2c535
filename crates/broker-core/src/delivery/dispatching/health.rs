//! How a dispatcher's destination is doing, judged from its answers.
//!
//! One failing topic looks like a destination that is down, so only a long run of failures makes
//! the dispatcher back off as a whole. It then sends single *probes*, until one is answered. Topics
//! that have not failed are probed apart from those that have, so that they do not wait for them.

use std::time::Duration;

use crate::time::Timestamp;

const FIRST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(60);
/// The longest delay between probes of topics that have not failed yet.
const LONGEST_FRESH_DELAY: Duration = Duration::from_secs(8);

/// This many failures, with no answer between them, mean that the destination is down.
const OUTAGE_FAILURES: u32 = 64;
/// This many dead letters in a row mean that it refuses everything.
const REFUSING_LETTERS: u32 = 3;

/// A request hangs once it has taken this long, and this many times the slowest recent one.
const LEAST_PATIENCE: Duration = Duration::from_secs(3);
const PATIENCE_FACTOR: u32 = 4;

/// The rate is averaged over this many whole seconds.
pub(crate) const RATE_SECONDS: u64 = 5;

/// The delay after a topic's failure, if `earlier` ones came just before it.
pub(super) fn retry_delay(earlier: u32) -> Duration {
    FIRST_DELAY.saturating_mul(2u32.saturating_pow(earlier)).min(LONGEST_DELAY)
}

#[derive(Debug, Default)]
pub(crate) struct Health {
    failures_in_a_row: u32,
    letters_in_a_row: u32,
    /// Indexed by whether the probe is a retry.
    probes: [Probe; 2],
    /// The destination has asked to be sent nothing before this.
    paused_until: Timestamp,
    answered_at: Option<Timestamp>,
    slowest: Duration,
    /// Whether a request has been abandoned since the last answer.
    is_stalled: bool,
    /// Whether the driver's last check of the idle destination failed.
    pub(crate) has_failed_check: bool,
    /// The messages acknowledged in each recent second, with that second's number.
    acknowledged: [(u64, u64); RATE_SECONDS as usize + 1],
}

#[derive(Debug, Default, Clone, Copy)]
struct Probe {
    due: Timestamp,
    count: u32,
}

impl Health {
    pub(crate) fn is_down(&self) -> bool {
        self.failures_in_a_row >= OUTAGE_FAILURES
    }

    pub(crate) fn is_paused(&self, now: Timestamp) -> bool {
        now < self.paused_until
    }

    pub(crate) fn is_refusing(&self) -> bool {
        self.letters_in_a_row >= REFUSING_LETTERS
    }

    /// Whether the topics that have waited longest may all be bad ones.
    pub(super) fn is_in_doubt(&self) -> bool {
        self.is_stalled || self.is_down()
    }

    pub(super) fn may_send(&self, is_retry: bool, now: Timestamp) -> bool {
        !self.is_paused(now) && (!self.is_down() || self.probes[usize::from(is_retry)].due <= now)
    }

    pub(super) fn note_sent(&mut self, is_retry: bool, now: Timestamp) {
        if self.is_down() {
            let probe = &mut self.probes[usize::from(is_retry)];
            probe.count = probe.count.saturating_add(1);
            let longest = if is_retry { LONGEST_DELAY } else { LONGEST_FRESH_DELAY };
            probe.due = now.after(retry_delay(probe.count).min(longest));
        }
    }

    /// Notes an ACK or a NACK, and returns whether it ends an outage.
    pub(super) fn note_answer(&mut self, sent_at: Timestamp, now: Timestamp) -> bool {
        let was_down = self.is_down();
        self.slowest = now.since(sent_at).max(self.slowest - self.slowest / 16);
        (self.answered_at, self.failures_in_a_row) = (Some(now), 0);
        (self.is_stalled, self.has_failed_check) = (false, false);
        was_down
    }

    /// Notes a failure, and returns whether it begins an outage.
    pub(super) fn note_failure(&mut self, now: Timestamp) -> bool {
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        let begins = self.failures_in_a_row == OUTAGE_FAILURES;
        if begins {
            self.probes = [Probe { due: now.after(FIRST_DELAY), count: 0 }; 2];
        }
        begins
    }

    pub(super) fn note_abandoned(&mut self) {
        self.is_stalled = true;
    }

    pub(super) fn note_letter(&mut self) {
        self.letters_in_a_row = self.letters_in_a_row.saturating_add(1);
    }

    pub(super) fn pause(&mut self, until: Timestamp) {
        self.paused_until = self.paused_until.max(until);
    }

    pub(super) fn patience(&self) -> Duration {
        LEAST_PATIENCE.max(self.slowest.saturating_mul(PATIENCE_FACTOR))
    }

    /// Whether the destination had answered nothing for a while before `time`, nor has since.
    pub(super) fn was_silent_at(&self, time: Timestamp) -> bool {
        self.answered_at.is_none_or(|answered| time.since(answered) >= self.patience())
    }

    pub(super) fn note_acknowledged(&mut self, count: u64, now: Timestamp) {
        let second = now.0 / 1000;
        let bucket = &mut self.acknowledged[(second % (RATE_SECONDS + 1)) as usize];
        *bucket = (second, count + if bucket.0 == second { bucket.1 } else { 0 });
        self.letters_in_a_row = 0;
    }

    /// The messages acknowledged in the last [`RATE_SECONDS`] whole seconds.
    pub(crate) fn recently_acknowledged(&self, now: Timestamp) -> u64 {
        let second = now.0 / 1000;
        let recent = second.saturating_sub(RATE_SECONDS)..second;
        self.acknowledged.iter().filter(|(at, _)| recent.contains(at)).map(|(_, count)| count).sum()
    }
}
