//! How far a client's publishing is ahead of `max_publish_rate`.

use std::num::NonZeroU32;
use std::time::Duration;

use crate::time::Timestamp;

/// A client that is further ahead of its rate than this is not read.
const BURST: Duration = Duration::from_secs(1);
/// A client whose publishes in one socket read put it this far ahead is closed. Throttling it for
/// so long would make its pings and acknowledgements seem lost.
const MAX_LEAD: Duration = Duration::from_secs(10);

const NANOS_PER_MILLI: u64 = 1_000_000;

#[derive(Debug, Default)]
pub(crate) struct Rate {
    /// When the publishes so far would end if sent at exactly the rate, in nanoseconds.
    paid_at: u64,
    pub(super) is_throttled: bool,
}

impl Rate {
    /// Counts one publish, unless the client is already too far ahead.
    pub(crate) fn admit(&mut self, per_sec: NonZeroU32, now: Timestamp) -> bool {
        let is_admitted = self.lead(now) < MAX_LEAD;
        if is_admitted {
            let cost = 1000 * NANOS_PER_MILLI / u64::from(per_sec.get());
            self.paid_at = self.paid_at.max(nanos(now)).saturating_add(cost);
        }
        is_admitted
    }

    pub(super) fn is_ahead(&self, now: Timestamp) -> bool {
        self.lead(now) > BURST
    }

    fn lead(&self, now: Timestamp) -> Duration {
        Duration::from_nanos(self.paid_at.saturating_sub(nanos(now)))
    }
}

fn nanos(time: Timestamp) -> u64 {
    time.0.saturating_mul(NANOS_PER_MILLI)
}
