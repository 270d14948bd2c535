//! How long the disk takes, and how long acknowledgements wait for it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// The buckets' upper bounds, which range from a fast drive's sync to an SD card's slowest.
const BOUNDS_MICROS: [u64; 17] = [
    50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000,
];

/// The latencies of commits. Each is recorded once per batch, not per message.
#[derive(Debug, Default)]
pub struct Timings {
    /// Writing and syncing a batch.
    pub sync: Histogram,
    /// From a batch's first record until it is durable: the longest that any acknowledgement in it
    /// has waited.
    pub acknowledgement: Histogram,
}

/// Durations, counted in buckets.
#[derive(Debug, Default)]
pub struct Histogram {
    /// The last one counts the durations above every bound.
    counts: [AtomicU64; BOUNDS_MICROS.len() + 1],
    sum_micros: AtomicU64,
}

/// A [`Histogram`] at one moment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reading {
    /// How many durations there were, including those above the last bucket.
    pub count: u64,
    /// All the durations together.
    pub sum: Duration,
    /// Each upper bound, and the count between it and the one before.
    pub buckets: Vec<(Duration, u64)>,
}

impl Histogram {
    pub(super) fn observe(&self, time: Duration) {
        let micros = time.as_micros().try_into().unwrap_or(u64::MAX);
        let index = BOUNDS_MICROS.partition_point(|bound| *bound < micros);
        self.counts[index].fetch_add(1, Ordering::Relaxed);
        self.sum_micros.fetch_add(micros, Ordering::Relaxed);
    }

    /// The counts so far.
    pub fn read(&self) -> Reading {
        let counts = self.counts.each_ref().map(|count| count.load(Ordering::Relaxed));
        Reading {
            count: counts.iter().sum(),
            sum: Duration::from_micros(self.sum_micros.load(Ordering::Relaxed)),
            buckets: BOUNDS_MICROS.map(Duration::from_micros).into_iter().zip(counts).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_includes_its_bound_and_the_count_includes_what_is_past_them_all() {
        let histogram = Histogram::default();
        for micros in [50, 51, 100, 20_000_000] {
            histogram.observe(Duration::from_micros(micros));
        }
        let Reading { count, sum, buckets } = histogram.read();
        assert_eq!((count, sum), (4, Duration::from_micros(20_000_201)));
        let filled = buckets.iter().filter(|(_, count)| *count > 0);
        assert!(filled.map(|(bound, count)| (bound.as_micros(), *count)).eq([(50, 1), (100, 2)]));
    }
}
