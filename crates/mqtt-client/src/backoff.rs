//! How long to wait before connecting again.

use std::time::Duration;

/// Delays that double up to a limit. Each is cut by up to half at random, so that a fleet that
/// lost its broker together does not come back together.
#[derive(Debug, Clone)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    /// Delays that start at `first` and grow to `longest`.
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, next: first }
    }

    /// How long to wait now.
    pub fn next_delay(&mut self) -> Duration {
        let delay = self.next.min(self.longest);
        self.next = delay.saturating_mul(2);
        delay.mul_f64(1.0 - fastrand::f64() / 2.0)
    }

    /// Starts again from the first delay. Call it once a connection has lasted, not when it opens,
    /// or a broker that accepts and then hangs up is redialled in a tight loop.
    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_limit_and_start_again_after_a_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(10));
        for _ in 0..2 {
            for full in [2, 4, 8, 10, 10].map(Duration::from_secs) {
                assert!((full / 2..=full).contains(&backoff.next_delay()));
            }
            backoff.reset();
        }
    }
}
