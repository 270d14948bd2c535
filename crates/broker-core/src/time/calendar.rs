//! The dates and times that users see for stored messages.
//!
//! A message stores its place on the broker's timeline, which never goes back. The calendar turns
//! that into a date, by how far the wall clock was ahead of the timeline in each *era*. A later
//! message never gets an earlier date, whatever the wall clock does:
//!
//! - A clock before 2020 has not been set. Messages get their dates from its first real setting.
//! - A clock that is set far back is believed only once it has stayed there for ten minutes.
//! - A step that is undone is forgotten, which corrects the dates in between.

use std::time::{Duration, SystemTime};

use segment_store::Offset;

use super::{MAX_OUTAGE_MS, Mark, SETTLING, Timestamp, unix_ms};
use crate::position::Position;

/// The start of 2020.
const EARLIEST_PLAUSIBLE_MS: u64 = 1_577_836_800_000;

/// A smaller step of the wall clock is ignored.
const TOLERANCE_MS: u64 = 250;

/// A step up to this size is an ordinary correction, and is believed at once.
const CORRECTION_MS: u64 = 60_000;

const MAX_ERAS: usize = 256;

/// From this point of the timeline on, the wall clock was `ahead_ms` ahead of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Era {
    pub(crate) from: Timestamp,
    pub(crate) ahead_ms: i64,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Calendar {
    /// Oldest first. The first also covers all earlier times.
    eras: Vec<Era>,
    /// Since when the wall clock has shown a time that is not believed.
    doubted_since: Option<Timestamp>,
    has_changed: bool,
}

impl Calendar {
    pub(crate) fn restore(eras: Vec<Era>) -> Self {
        Self { eras, ..Self::default() }
    }

    /// Notes that the wall clock showed `wall` at `now`.
    pub(crate) fn observe(&mut self, now: Timestamp, wall: SystemTime) {
        let ahead_ms = now.wall_ahead_ms(wall);
        let believed_ms = self.eras.last().map(|era| era.ahead_ms);
        if believed_ms.is_some_and(|believed| believed.abs_diff(ahead_ms) <= TOLERANCE_MS) {
            self.doubted_since = None;
            return;
        }
        let from = *self.doubted_since.get_or_insert(now);
        if unix_ms(wall) < EARLIEST_PLAUSIBLE_MS {
            return;
        }
        let back_ms = believed_ms.map_or(0, |believed| believed.saturating_sub(ahead_ms));
        let is_correction = back_ms <= CORRECTION_MS.cast_signed();
        let dip = self.dip_ended_by(ahead_ms);
        match &mut self.eras[..] {
            all if dip < all.len() => all[dip..].iter_mut().for_each(|era| era.ahead_ms = ahead_ms),
            [.., before, last] if is_undone(*before, *last, ahead_ms) => last.ahead_ms = ahead_ms,
            _ if is_correction || now.since(from) >= SETTLING => {
                self.eras.push(Era { from, ahead_ms })
            }
            _ => return,
        }
        self.eras.drain(..self.eras.len().saturating_sub(MAX_ERAS));
        (self.doubted_since, self.has_changed) = (None, true);
    }

    /// The index from which on all eras are far behind a setting that `ahead_ms` has caught up with,
    /// as after starts at a firmware's date. If there are none, the number of eras.
    fn dip_ended_by(&self, ahead_ms: i64) -> usize {
        let is_before_dip = |index: &usize| {
            let (before_ms, later) = (self.eras[*index].ahead_ms, &self.eras[index + 1..]);
            before_ms.saturating_sub(ahead_ms) <= CORRECTION_MS.cast_signed()
                && later.iter().all(|era| before_ms.saturating_sub(era.ahead_ms) > MAX_OUTAGE_MS)
        };
        (0..self.eras.len()).find(is_before_dip).map_or(self.eras.len(), |index| index + 1)
    }

    /// The eras, if they have changed since they were last taken to be recorded.
    pub(crate) fn take_change(&mut self) -> Option<Vec<Era>> {
        std::mem::take(&mut self.has_changed).then(|| self.eras.clone())
    }

    pub(crate) fn write_snapshot(&mut self) -> Vec<Era> {
        self.has_changed = false;
        self.eras.clone()
    }

    /// The date of a point on the timeline.
    pub(crate) fn date_of(&self, at: Timestamp) -> SystemTime {
        let (mut ceiling_ms, mut ahead_ms) = (u64::MAX, 0);
        for (index, era) in self.eras.iter().enumerate().rev() {
            // An era that would begin after the next one does takes that one's setting.
            if era.from.0.saturating_add_signed(era.ahead_ms) <= ceiling_ms {
                ahead_ms = era.ahead_ms;
            }
            if at >= era.from || index == 0 {
                break;
            }
            ceiling_ms = era.from.0.saturating_add_signed(ahead_ms);
        }
        let ms = at.0.saturating_add_signed(ahead_ms).min(ceiling_ms);
        SystemTime::UNIX_EPOCH + Duration::from_millis(ms)
    }

    /// The offset and time that a message must both reach to be at `position` or after it.
    pub(crate) fn locate(&self, position: Position, now: Timestamp) -> Mark {
        let date = match position {
            Position::Earliest => return Mark::default(),
            Position::Offset(offset) => {
                return Mark { offset: Offset::new(offset), at: Timestamp(0) };
            }
            Position::Time(date) => Some(date),
            Position::Ago(span) => self.date_of(now).checked_sub(span),
        };
        Mark { offset: Offset::ZERO, at: date.map_or(Timestamp(0), |date| self.first_from(date)) }
    }

    /// The first point on the timeline whose date is `date` or later.
    pub(crate) fn first_from(&self, date: SystemTime) -> Timestamp {
        // The upper bound is nine thousand years from 1970.
        let (mut low, mut high) = (0, 1 << 48);
        while low < high {
            let middle = low + (high - low) / 2;
            if self.date_of(Timestamp(middle)) < date { low = middle + 1 } else { high = middle }
        }
        Timestamp(low)
    }
}

/// Whether a step to `ahead_ms` shows that `last` was wrong: it returns to the setting `before`, or
/// comes back from far in the future.
fn is_undone(before: Era, last: Era, ahead_ms: i64) -> bool {
    let is_near = |era: Era| era.ahead_ms.abs_diff(ahead_ms) <= CORRECTION_MS;
    let was_far_ahead = last.ahead_ms.saturating_sub(ahead_ms) > MAX_OUTAGE_MS;
    !is_near(last) && (is_near(before) || (was_far_ahead && ahead_ms > before.ahead_ms))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_never_go_back_and_can_be_looked_up_whatever_the_clock_does() {
        const STEPS_MS: [i64; 5] = [300, 30_000, 3_600_000, 86_400_000 * 90, 86_400_000 * 3650];
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut calendar, mut now) = (Calendar::default(), Timestamp(0));
            let mut points = Vec::new();
            let mut ahead_ms = 1_800_000_000_000_i64;
            for _ in 0..40 {
                let step_ms = STEPS_MS[rng.usize(..STEPS_MS.len())] * rng.i64(-1..=1);
                ahead_ms = (ahead_ms + step_ms).max(0);
                for _ in 0..2 {
                    let wall = Duration::from_millis(now.0.saturating_add_signed(ahead_ms));
                    calendar.observe(now, SystemTime::UNIX_EPOCH + wall);
                    points.push(now);
                    now = Timestamp(now.0 + rng.u64(1..1_000_000));
                }
            }
            assert!(points.iter().map(|at| calendar.date_of(*at)).is_sorted(), "seed {seed}");
            for at in points {
                let first = calendar.first_from(calendar.date_of(at));
                assert!(first <= at && calendar.date_of(first) == calendar.date_of(at));
            }
        }
    }
}
