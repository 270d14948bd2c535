//! Which lane sends next: the most urgent, except that each lane below it earns a small share.

use crate::MAX_LANES;

/// A lane that waits earns one byte for this many that more urgent lanes send.
const SHARE: i64 = 16;
/// What a lane must earn before its first turn, so that a short burst above it is not interrupted.
const FIRST_TURN_BYTES: i64 = 256;

/// A set of lanes, as a bit for each.
pub(crate) type Lanes = u16;

#[derive(Default)]
pub(crate) struct Shares {
    /// In sixteenths of a byte.
    earned: [i64; MAX_LANES],
}

impl Shares {
    /// The lane to serve, and whether it is out of its turn by urgency.
    pub(crate) fn next(&self, waiting: Lanes) -> Option<(usize, bool)> {
        let mut lanes = members(waiting);
        let first = lanes.next()?;
        let owed = lanes.find(|lane| self.earned[*lane] >= FIRST_TURN_BYTES * SHARE);
        Some((owed.unwrap_or(first), owed.is_some()))
    }

    /// Notes that `lane` sent `bytes` while the lanes in `waiting` had something to send.
    pub(crate) fn charge(&mut self, lane: usize, bytes: usize, waiting: Lanes) {
        let (bytes, first) = (bytes as i64, members(waiting).next());
        for (other, earned) in self.earned.iter_mut().enumerate() {
            if waiting >> other & 1 == 0 {
                *earned = (*earned).min(0);
            } else if other == lane && first != Some(lane) {
                *earned -= bytes * SHARE;
            } else if other > lane && first == Some(lane) {
                *earned += bytes;
            }
        }
    }
}

fn members(lanes: Lanes) -> impl Iterator<Item = usize> {
    (0..MAX_LANES).filter(move |lane| lanes >> lane & 1 == 1)
}
