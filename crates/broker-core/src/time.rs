//! The broker's own timeline, and deadlines on it.
//!
//! While the broker runs, its time follows the monotonic clock, so a step of the wall clock expires
//! nothing. The wall clock only measures how long the broker was down, and only a plausible
//! answer counts. Any other outage counts as no time at all, so things expire late, not early.
//!
//! Time that did not count at the start is never made up, even if the clock is then put right:
//! deadlines that were set since the start would fall due early.

mod calendar;
mod marks;

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime};

pub(crate) use self::calendar::{Calendar, Era};
pub(crate) use self::marks::{Mark, Marks};

/// A wall clock that moves by more than this against the timeline has been stepped.
const STEP_MS: i64 = 1_000;
/// The longest outage that counts. A clock with no battery is off by years, and an error within
/// this limit cannot expire anything that has a month left.
const MAX_OUTAGE_MS: i64 = 28 * 86_400_000;
/// A wall clock that has been set back is believed once it has stayed there this long.
const SETTLING: Duration = Duration::from_secs(600);
/// A new leader's clock that is this far from the old leader's gets a warning.
const SKEW_WARNING_MS: i64 = 60_000;
/// How old the log's last [`ClockNote`] may get while other records are being written.
const NOTE_INTERVAL: Duration = Duration::from_secs(60);
/// How old the last note may get in an idle broker. After a crash, its age counts as outage.
const IDLE_NOTE_INTERVAL: Duration = Duration::from_secs(86_400);

/// How a starting broker measures the time since the last record in its log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outage {
    /// By the wall clock, if the result is plausible.
    ByWallClock {
        /// How far this wall clock may be ahead of the log writer's.
        skew: Duration,
    },
    /// A monotonic clock shows that at least this much has passed. The wall clock is ignored.
    Measured(Duration),
}

/// Milliseconds on the broker's timeline, which continues across restarts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Timestamp(pub(crate) u64);

impl Timestamp {
    pub(crate) fn after(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(millis(duration)))
    }

    pub(crate) fn after_secs(self, secs: u32) -> Self {
        self.after(Duration::from_secs(secs.into()))
    }

    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    fn wall_ahead_ms(self, wall: SystemTime) -> i64 {
        unix_ms(wall).wrapping_sub(self.0).cast_signed()
    }
}

/// A record that ties the timeline to the wall clock, so the next start can measure its outage.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct ClockNote {
    pub(crate) now: Timestamp,
    /// How far the wall clock is ahead of the timeline.
    pub(crate) wall_ahead_ms: i64,
}

impl ClockNote {
    /// The time at which a log ends: that of its last note or last mark, whichever is later. If
    /// damage has destroyed every note, the marks still keep the timeline from restarting.
    pub(crate) fn latest(note: Option<Self>, marks: &Marks) -> Option<Self> {
        let now = note.map(|note| note.now).max(marks.latest())?;
        Some(Self { now, wall_ahead_ms: note.map_or(0, |note| note.wall_ahead_ms) })
    }
}

/// Turns the caller's instants into timestamps.
#[derive(Debug)]
pub(crate) struct Clock {
    origin: Instant,
    started: Timestamp,
    now: Timestamp,
    wall_ahead_ms: i64,
    set_back: Option<SetBack>,
    noted: Option<Timestamp>,
}

/// A wall clock that was set back, and may be put forward again while the broker is down. The next
/// start would count that as an outage, so clock notes ignore the step for [`SETTLING`].
#[derive(Debug, Clone, Copy)]
struct SetBack {
    since: Timestamp,
    from_ahead_ms: i64,
}

impl Clock {
    /// Continues the timeline from `last`, where the log left it, or begins one at the wall clock.
    pub(crate) fn start(
        origin: Instant,
        wall: SystemTime,
        last: Option<ClockNote>,
        outage: Outage,
    ) -> Self {
        let wall_ms = unix_ms(wall);
        let last = last.unwrap_or(ClockNote { now: Timestamp(wall_ms), wall_ahead_ms: 0 });
        let gap_ms = last.now.wall_ahead_ms(wall).saturating_sub(last.wall_ahead_ms);
        let now = last.now.after(outage.counted(gap_ms, wall_ms));
        let (wall_ahead_ms, set_back, noted) = (last.wall_ahead_ms, None, None);
        let mut clock = Self { origin, started: now, now, wall_ahead_ms, set_back, noted };
        clock.follow_wall(now.wall_ahead_ms(wall));
        // The earlier notes used another node's wall clock, so this one was not set back.
        clock.set_back.take_if(|_| matches!(outage, Outage::Measured(_)));
        clock
    }

    /// Moves the start of a timeline that has just been continued on to `least`, if it is earlier.
    pub(crate) fn no_earlier_than(self, least: Timestamp) -> Self {
        let now = self.now.max(least);
        let wall_ahead_ms = self.wall_ahead_ms.saturating_sub_unsigned(now.0 - self.now.0);
        Self { started: now, now, wall_ahead_ms, ..self }
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.now
    }

    /// The wall clock, as last observed and advanced since.
    pub(crate) fn unix_ms(&self) -> u64 {
        self.now.0.saturating_add_signed(self.wall_ahead_ms)
    }

    /// Converts a timestamp to wall-clock time, by the wall clock's present setting.
    pub(crate) fn wall_at(&self, at: Timestamp) -> SystemTime {
        SystemTime::UNIX_EPOCH
            + Duration::from_millis(at.0.saturating_add_signed(self.wall_ahead_ms))
    }

    pub(crate) fn uptime(&self) -> Duration {
        self.now.since(self.started)
    }

    /// Never moves back. Threads read the clock before locking, so instants come out of order.
    pub(crate) fn advance(&mut self, instant: Instant) {
        self.now = self.now.max(self.timestamp_of(instant));
    }

    pub(crate) fn timestamp_of(&self, instant: Instant) -> Timestamp {
        self.started.after(instant.duration_since(self.origin))
    }

    /// Checks the wall clock for a step. Returns whether a [`ClockNote`] must be written now.
    pub(crate) fn observe_wall(&mut self, wall: SystemTime) -> bool {
        let ahead_ms = self.now.wall_ahead_ms(wall);
        let step_ms = ahead_ms.saturating_sub(self.wall_ahead_ms);
        let has_stepped = step_ms.saturating_abs() > STEP_MS;
        if has_stepped {
            self.follow_wall(ahead_ms);
        }
        let now = self.now;
        let has_settled = self.set_back.take_if(|back| now.since(back.since) >= SETTLING).is_some();
        (has_stepped && self.set_back.is_none())
            || has_settled
            || now.since(self.noted.unwrap_or(self.started)) >= IDLE_NOTE_INTERVAL
    }

    fn follow_wall(&mut self, ahead_ms: i64) {
        let from_ahead_ms = self.noted_ahead_ms();
        // A larger step is harmless: undoing it looks like an outage too long to count.
        let needs_care = (1..=MAX_OUTAGE_MS).contains(&from_ahead_ms.saturating_sub(ahead_ms));
        self.set_back = needs_care.then_some(SetBack { since: self.now, from_ahead_ms });
        self.wall_ahead_ms = ahead_ms;
    }

    fn noted_ahead_ms(&self) -> i64 {
        self.set_back.map_or(self.wall_ahead_ms, |back| back.from_ahead_ms)
    }

    pub(crate) fn is_note_stale(&self) -> bool {
        self.noted.is_none_or(|noted| self.now.since(noted) >= NOTE_INTERVAL)
    }

    pub(crate) fn note(&mut self) -> ClockNote {
        self.noted = Some(self.now);
        ClockNote { now: self.now, wall_ahead_ms: self.noted_ahead_ms() }
    }
}

impl Outage {
    /// The time that counts, if the wall clock has moved by `gap_ms` since the log's last record.
    fn counted(self, gap_ms: i64, wall_ms: u64) -> Duration {
        let (clock_unix_secs, moved_secs) = (wall_ms / 1000, gap_ms / 1000);
        match self {
            Self::Measured(elapsed) => {
                let skew_ms = gap_ms.saturating_sub_unsigned(millis(elapsed));
                if skew_ms.saturating_abs() > SKEW_WARNING_MS {
                    tracing::warn!(
                        clock_unix_secs,
                        ahead_secs = skew_ms / 1000,
                        "this node's clock disagrees with the last leader's, so expiry goes on from \
                         that leader's time: check the clocks with `admin cluster`"
                    );
                }
                elapsed
            }
            Self::ByWallClock { skew } => match gap_ms.saturating_sub_unsigned(millis(skew)) {
                outage_ms @ 0..=MAX_OUTAGE_MS => Duration::from_millis(outage_ms.unsigned_abs()),
                ..0 if gap_ms >= -STEP_MS => Duration::ZERO,
                ..0 => {
                    tracing::warn!(
                        clock_unix_secs,
                        moved_secs,
                        "the clock is behind where it was at the last run, so one of the two is \
                         wrong: the time spent down does not count towards any expiry"
                    );
                    Duration::ZERO
                }
                _ => {
                    tracing::warn!(
                        clock_unix_secs,
                        moved_secs,
                        "the clock is more than 28 days past the last run, so it may be wrong or \
                         have been wrong: the time spent down does not count towards any expiry"
                    );
                    Duration::ZERO
                }
            },
        }
    }
}

/// Keys in the order that they fall due. To cancel a key, its owner must remember its time.
#[derive(Debug)]
pub(crate) struct Deadlines<K>(BTreeSet<(Timestamp, K)>);

impl<K> Default for Deadlines<K> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<K: Ord + Clone> Deadlines<K> {
    /// Reschedules `key` from `current` to `new`, and updates `current`.
    pub(crate) fn set(&mut self, key: K, current: &mut Option<Timestamp>, new: Option<Timestamp>) {
        if let Some(old) = std::mem::replace(current, new) {
            self.0.remove(&(old, key.clone()));
        }
        self.0.extend(new.map(|new| (new, key)));
    }

    pub(crate) fn pop_due(&mut self, now: Timestamp) -> Option<K> {
        self.0.first().filter(|(due, _)| *due <= now)?;
        self.0.pop_first().map(|(_, key)| key)
    }
}

pub(crate) fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

fn unix_ms(wall: SystemTime) -> u64 {
    wall.duration_since(SystemTime::UNIX_EPOCH).map_or(0, millis)
}
