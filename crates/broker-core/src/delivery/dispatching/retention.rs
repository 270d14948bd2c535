//! How old the posted messages are, in memory that does not grow with their number.
//!
//! Posts are grouped into periods, and a period expires as a whole. So a post is kept for at least
//! the retention, and for at most one period more.

use std::time::Duration;

use segment_store::Offset;

use crate::log::{Period, Retention};
use crate::time::Timestamp;

const PERIODS_PER_RETENTION: u32 = 100;
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
const LONGEST_PERIOD: Duration = Duration::from_secs(3600);
/// A period also ends at this size, so that a full store can drop its oldest posts in small steps.
const PERIOD_BYTES: u64 = 4 << 20;

impl Retention {
    pub(crate) fn bytes(&self) -> u64 {
        self.periods.iter().map(|period| period.bytes).sum()
    }

    pub(crate) fn add(
        &mut self,
        offset: Offset,
        at: Timestamp,
        bytes: u64,
        retention: Option<Duration>,
    ) {
        let end = offset.next();
        match self.periods.last_mut().filter(|last| at < last.ends_at && last.bytes < PERIOD_BYTES)
        {
            Some(last) => {
                *last = Period { end, posts: last.posts + 1, bytes: last.bytes + bytes, ..*last }
            }
            None => {
                let length = retention.unwrap_or(Duration::MAX) / PERIODS_PER_RETENTION;
                let ends_at = at.after(length.clamp(SHORTEST_PERIOD, LONGEST_PERIOD));
                self.periods.push(Period { ends_at, end, posts: 1, bytes });
            }
        }
    }

    /// Expires whole periods. Returns how many posts they held, if any, and the old `horizon`.
    pub(crate) fn expire(&mut self, now: Timestamp, retention: Duration) -> Option<(u64, Offset)> {
        let has_expired = |period: &&Period| period.ends_at.after(retention) <= now;
        self.drop_oldest(self.periods.iter().take_while(has_expired).count())
    }

    /// As [`Self::expire`], for all but the newest `max_bytes`.
    pub(crate) fn cut(&mut self, max_bytes: u64) -> Option<(u64, Offset)> {
        let sizes = self.periods.iter().rev().scan(0, |sum, period| {
            *sum += period.bytes;
            Some(*sum)
        });
        self.drop_oldest(sizes.filter(|sum| *sum > max_bytes).count())
    }

    fn drop_oldest(&mut self, count: usize) -> Option<(u64, Offset)> {
        let old_horizon = std::mem::replace(&mut self.horizon, self.periods[..count].last()?.end);
        Some((self.periods.drain(..count).map(|period| period.posts).sum(), old_horizon))
    }
}
