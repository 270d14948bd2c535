//! Which messages the topic table looks at, so that it costs a busy broker almost nothing.
//!
//! Every message is taken while the broker is quiet, or while somebody is watching. Otherwise only
//! the first message of each topic in a period is taken, which one bit for each topic's hash decides.

use std::time::Duration;

use crate::budget::Budget;
use crate::time::Timestamp;

/// Messages that are taken whatever their topic, although nobody is watching.
const ANY_MESSAGES: Budget = Budget::new(5_000, 32_768);
/// Messages that are taken beyond those, as the first of their topic in a period.
const FIRST_MESSAGES: Budget = Budget::new(2_500, 32_768);
const PERIOD: Duration = Duration::from_secs(5);
/// How long every message is taken after somebody has asked about topics.
const WATCH_DURATION: Duration = Duration::from_secs(30);
const INDEX_BITS: u32 = 18;
const WORDS: usize = (1 << INDEX_BITS) / 64;

#[derive(Debug)]
pub(super) struct Sampler {
    any: Budget,
    first: Budget,
    /// A bit for each topic that has been taken in this period.
    taken: Box<[u64; WORDS]>,
    /// Selects a hash's bit. It changes each period, so that no two topics share a bit for long.
    rotation: u32,
    period_end: Timestamp,
    watched_until: Timestamp,
    /// Whether messages have been sampled since the last tick.
    pub(super) is_sampling: bool,
    /// Whether there have ever been more topics in a period than could be taken.
    pub(super) has_overflowed: bool,
}

impl Default for Sampler {
    fn default() -> Self {
        Self {
            any: ANY_MESSAGES,
            first: FIRST_MESSAGES,
            taken: Box::new([0; WORDS]),
            rotation: 0,
            period_end: Timestamp::default(),
            watched_until: Timestamp::default(),
            is_sampling: false,
            has_overflowed: false,
        }
    }
}

impl Sampler {
    /// Whether to look at a message whose topic has this hash.
    #[inline]
    pub(super) fn takes(&mut self, hash: u64) -> bool {
        if self.any.spend(1) {
            return true;
        }
        self.is_sampling = true;
        let index = hash.rotate_left(self.rotation) as usize % (WORDS * 64);
        let (word, bit) = (&mut self.taken[index / 64], 1 << (index % 64));
        if self.first.is_spent() || *word & bit != 0 {
            return false;
        }
        *word |= bit;
        self.first.spend(1)
    }

    pub(super) fn watch(&mut self, now: Timestamp) {
        self.watched_until = now.after(WATCH_DURATION);
        self.has_overflowed |= self.first.is_spent();
        self.any.lift();
    }

    pub(super) fn is_watched(&self, now: Timestamp) -> bool {
        now < self.watched_until
    }

    pub(super) fn tick(&mut self, now: Timestamp, elapsed: Duration) {
        self.has_overflowed |= self.first.is_spent();
        self.is_sampling = false;
        self.first.refill(elapsed);
        if !self.is_watched(now) {
            self.any.refill(elapsed);
        }
        if now >= self.period_end {
            self.period_end = now.after(PERIOD);
            self.rotation = (self.rotation + INDEX_BITS + 1) % u64::BITS;
            self.taken.fill(0);
        }
    }
}
