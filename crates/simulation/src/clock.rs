//! The machine's wall clock, which is stepped, left unset, and set years ahead.
//!
//! One fault is left out, since no broker could tell it from an outage: a forward step of a few
//! days or less that the broker has not recorded.

use std::time::{Duration, SystemTime};

use fastrand::Rng;

/// The correct Unix time at the start of a run.
const START_MS: i64 = 1_800_000_000_000;
const YEAR_MS: i64 = 365 * 86_400_000;

/// What a clock that is right shows at this time of a run.
pub(crate) fn true_date(now_ms: u64) -> SystemTime {
    WallClock::default().at(now_ms)
}

#[derive(Debug, Default)]
pub(crate) struct WallClock {
    setting: Setting,
    /// The sum of all small steps.
    stepped_ms: i64,
}

#[derive(Debug, Default, Clone, Copy)]
enum Setting {
    #[default]
    Right,
    /// It counts from 1970, as on a board with no battery.
    Unset {
        since_ms: u64,
    },
    Ahead {
        years: i64,
    },
}

impl WallClock {
    pub(crate) fn at(&self, now_ms: u64) -> SystemTime {
        let ahead =
            |years: i64| now_ms.saturating_add_signed(START_MS + years * YEAR_MS + self.stepped_ms);
        let unix_ms = match self.setting {
            Setting::Right => ahead(0),
            Setting::Unset { since_ms } => now_ms - since_ms,
            Setting::Ahead { years } => ahead(years),
        };
        SystemTime::UNIX_EPOCH + Duration::from_millis(unix_ms)
    }

    pub(crate) fn is_years_off(&self) -> bool {
        !matches!(self.setting, Setting::Right)
    }

    pub(crate) fn set(&mut self, now_ms: u64, rng: &mut Rng) {
        self.setting = match rng.u8(..4) {
            0 => Setting::Unset { since_ms: now_ms },
            1 => Setting::Ahead { years: rng.i64(1..=50) },
            _ => Setting::Right,
        };
    }

    pub(crate) fn step(&mut self, secs: i64) {
        if !matches!(self.setting, Setting::Unset { .. }) {
            self.stepped_ms += secs * 1000;
        }
    }
}
