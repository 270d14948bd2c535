//! The broker's own timeline, and deadlines on it.
//!
//! While the broker runs, its time follows the monotonic clock, so a step of the wall clock expires
//! nothing. The wall clock serves only to measure how long the broker was down. The timeline
//! never runs backwards, and an unset or rewound wall clock makes things expire late, not early.

mod marks;

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime};

pub(crate) use self::marks::{Mark, Marks};

/// A wall clock that is this far from where it was noted has been stepped.
const STEP_MS: i64 = 1_000;
/// A wall clock that has been set back is believed once it has stayed there this long, unless it is
/// before 2026 and so was never set. Until then a restart makes things expire late, not early.
const SETTLING: Duration = Duration::from_secs(600);
const PLAUSIBLE_UNIX_MS: u64 = 1_767_225_600_000;
/// How stale the note in the log may get while other records are being written.
const NOTE_INTERVAL: Duration = Duration::from_secs(60);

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
}

/// Ties the timeline to the wall clock, for the next start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct ClockNote {
    pub(crate) now: Timestamp,
    /// How far the wall clock is ahead of the timeline.
    pub(crate) wall_ahead_ms: i64,
}

/// Turns the caller's instants into timestamps.
#[derive(Debug)]
pub(crate) struct Clock {
    origin: Instant,
    started: Timestamp,
    now: Timestamp,
    wall_ahead_ms: i64,
    set_back_since: Option<Timestamp>,
    noted: Option<Timestamp>,
}

impl Clock {
    /// Continues the timeline from the last note in the log, or begins one at the wall clock.
    pub(crate) fn start(origin: Instant, wall: SystemTime, last: Option<ClockNote>) -> Self {
        let last = last.unwrap_or(ClockNote { now: Timestamp(0), wall_ahead_ms: 0 });
        let now = last.now.max(Timestamp(unix_ms(wall).saturating_sub_signed(last.wall_ahead_ms)));
        Self {
            origin,
            started: now,
            now,
            wall_ahead_ms: last.wall_ahead_ms,
            set_back_since: None,
            noted: None,
        }
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.now
    }

    /// The wall clock, as far as it is known.
    pub(crate) fn unix_ms(&self) -> u64 {
        self.now.0.saturating_add_signed(self.wall_ahead_ms)
    }

    /// What the wall clock would have shown at a time, had it always been set as it is now.
    pub(crate) fn wall_at(&self, at: Timestamp) -> SystemTime {
        SystemTime::UNIX_EPOCH
            + Duration::from_millis(at.0.saturating_add_signed(self.wall_ahead_ms))
    }

    pub(crate) fn uptime(&self) -> Duration {
        self.now.since(self.started)
    }

    /// Threads read the clock before they take their turn, so an instant may be in the past.
    pub(crate) fn advance(&mut self, instant: Instant) {
        self.now = self.now.max(self.started.after(instant.duration_since(self.origin)));
    }

    /// Returns whether the wall clock has stepped, which must be noted lest the next start misjudge
    /// the time spent down.
    pub(crate) fn observe_wall(&mut self, wall: SystemTime) -> bool {
        let ahead_ms = unix_ms(wall).wrapping_sub(self.now.0).cast_signed();
        let step_ms = ahead_ms.saturating_sub(self.wall_ahead_ms);
        let is_set_back = step_ms < -STEP_MS && unix_ms(wall) >= PLAUSIBLE_UNIX_MS;
        self.set_back_since = self.set_back_since.or(Some(self.now)).filter(|_| is_set_back);
        let has_settled =
            self.set_back_since.is_some_and(|since| self.now.since(since) >= SETTLING);
        let has_stepped = step_ms > STEP_MS || has_settled;
        if has_stepped {
            (self.wall_ahead_ms, self.set_back_since) = (ahead_ms, None);
        }
        has_stepped
    }

    pub(crate) fn is_note_stale(&self) -> bool {
        self.noted.is_none_or(|noted| self.now.since(noted) >= NOTE_INTERVAL)
    }

    pub(crate) fn note(&mut self) -> ClockNote {
        self.noted = Some(self.now);
        ClockNote { now: self.now, wall_ahead_ms: self.wall_ahead_ms }
    }
}

/// Keys in the order that they fall due. The owner of a key remembers its time, to cancel it.
#[derive(Debug)]
pub(crate) struct Deadlines<K>(BTreeSet<(Timestamp, K)>);

impl<K> Default for Deadlines<K> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<K: Ord + Clone> Deadlines<K> {
    /// Moves `key` from the time in `current` to `new`, and leaves `new` in `current`.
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

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

fn unix_ms(wall: SystemTime) -> u64 {
    wall.duration_since(SystemTime::UNIX_EPOCH).map_or(0, millis)
}
