//! Messages a second, from each topic's counts in two windows of time that all topics share.

use std::time::Duration;

use crate::time::Timestamp;

/// A rate is the mean over the current window and the one before it.
const WINDOW: Duration = Duration::from_secs(5);
/// No rate is given until every message has been counted for this long.
const MIN_SPAN: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Windows {
    number: u32,
    start: Timestamp,
    previous_start: Timestamp,
}

/// One topic's messages in the window `number`, and in the one before it.
#[derive(Debug, Default)]
pub(super) struct Counts {
    number: u32,
    current: u32,
    previous: u32,
}

impl Windows {
    pub(super) fn new(now: Timestamp) -> Self {
        Self { number: 0, start: now, previous_start: now }
    }

    pub(super) fn tick(&mut self, now: Timestamp) {
        if now.since(self.start) >= WINDOW {
            let number = self.number.wrapping_add(1);
            *self = Self { number, start: now, previous_start: self.start };
        }
    }

    /// Discards all counts, because messages have gone uncounted.
    pub(super) fn restart(&mut self, now: Timestamp) {
        *self = Self { number: self.number.wrapping_add(2), ..Self::new(now) };
    }

    pub(super) fn count(&self, counts: &mut Counts) {
        let (current, previous) = self.read(counts);
        *counts = Counts { number: self.number, current: current.saturating_add(1), previous };
    }

    /// A topic's messages in both windows.
    pub(super) fn recent(&self, counts: &Counts) -> u64 {
        let (current, previous) = self.read(counts);
        u64::from(current) + u64::from(previous)
    }

    /// The rate at which `recent` messages have come, unless counting has only just begun.
    pub(super) fn per_second(&self, recent: u64, now: Timestamp) -> Option<f64> {
        let span = now.since(self.previous_start);
        (span >= MIN_SPAN).then(|| recent as f64 / span.as_secs_f64())
    }

    fn read(&self, counts: &Counts) -> (u32, u32) {
        match self.number.wrapping_sub(counts.number) {
            0 => (counts.current, counts.previous),
            1 => (0, counts.current),
            _ => (0, 0),
        }
    }
}
