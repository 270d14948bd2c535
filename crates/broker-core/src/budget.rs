//! A token bucket, which bounds work that is done only so that an operator can see it.

use std::time::Duration;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Budget {
    left: u64,
    per_sec: u64,
    burst: u64,
}

impl Budget {
    /// A budget that starts full.
    pub(crate) const fn new(per_sec: u64, burst: u64) -> Self {
        Self { left: burst, per_sec, burst }
    }

    #[inline]
    pub(crate) fn is_spent(&self) -> bool {
        self.left == 0
    }

    /// Spends `cost` and returns true, unless less than that is left.
    #[inline]
    pub(crate) fn spend(&mut self, cost: u64) -> bool {
        self.left.checked_sub(cost).map(|left| self.left = left).is_some()
    }

    pub(crate) fn refill(&mut self, elapsed: Duration) {
        let added = u128::from(self.per_sec) * elapsed.as_millis() / 1000;
        self.left = (u128::from(self.left) + added).min(self.burst.into()) as u64;
    }

    /// Sets no bound until the next refill.
    pub(crate) fn lift(&mut self) {
        self.left = u64::MAX;
    }
}
