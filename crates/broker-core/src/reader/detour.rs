//! Replays, rewinds and skips: the ways in which a reader leaves the plain order of its queues.
//!
//! A reader with a replay is never live. The replay pins nothing, so a history may overtake it.
//!
//! The rewind of a session or group is a replay up to the log's end. Below the checkpoint it is read
//! from the histories alone. From there on it is read together with the backlog, which lacks some
//! of what they have, such as QoS 0, so that each message comes once and in its place.

use std::ops::Range;

use segment_store::{Offset, QueueId};

use super::Reader;
use crate::log::{Detour, Journal, Record, Replay, StoredReader};

impl Reader {
    #[inline]
    pub(crate) fn detour(&self) -> Option<&Detour> {
        self.detour.as_deref()
    }

    pub(crate) fn detour_mut(&mut self) -> &mut Detour {
        self.detour.get_or_insert_default()
    }

    #[inline]
    pub(crate) fn replays(&self) -> &[Replay] {
        self.detour().map_or(&[], |detour| &detour.replays)
    }

    /// The offset from which the reader's own messages wait for a replay, or `Offset::MAX`.
    #[inline]
    pub(crate) fn replay_barrier(&self) -> Offset {
        let barrier = |replay: &Replay| match replay.subscription {
            Some(_) => replay.range.end,
            None if self.rewind_ahead().is_some() => Offset::MAX,
            None => replay.range.end.min(self.checkpoint),
        };
        self.replays().iter().map(barrier).fold(Offset::MAX, Offset::min)
    }

    /// The rewind of a session or group, if all that is left of it lies within the backlog.
    #[inline]
    pub(crate) fn rewind_ahead(&self) -> Option<&Replay> {
        let rewind = self.replays().iter().find(|replay| replay.subscription.is_none())?;
        let Range { start, end } = rewind.range;
        (self.checkpoint <= start && self.checkpoint < end).then_some(rewind)
    }

    /// The rewind, if the next page of the backlog is to be read together with it.
    #[inline]
    pub(crate) fn rewind_at_checkpoint(&self) -> Option<&Replay> {
        self.rewind_ahead().filter(|rewind| rewind.range.start == self.checkpoint)
    }

    /// Whether the reader is at a part of its backlog that a rewind adds to, or takes though it has
    /// expired. Nothing may then move its checkpoint on to its first live message.
    pub(crate) fn is_taking_the_past(&self) -> bool {
        self.checkpoint < self.rewound_below()
            || (self.is_reading() && self.rewind_at_checkpoint().is_some())
    }

    /// Moves the rewind on to the checkpoint, after a page that was read for both.
    pub(crate) fn advance_rewind(&mut self) {
        let checkpoint = self.checkpoint;
        self.detour_mut().replays.retain_mut(|replay| {
            if replay.subscription.is_none() {
                replay.range.start = replay.range.start.max(checkpoint);
            }
            replay.subscription.is_some() || checkpoint < replay.range.end
        });
    }

    /// Starts a replay, in place of any for the same subscription.
    pub(crate) fn start_replay(&mut self, replay: Replay, journal: &Journal) {
        self.end_replay(replay.subscription);
        self.fall_behind(journal.next_offset());
        self.detour_mut().replays.push(replay);
        self.read = None;
    }

    pub(crate) fn end_replay(&mut self, subscription: Option<QueueId>) {
        if let Some(detour) = &mut self.detour {
            detour.replays.retain(|replay| replay.subscription != subscription);
        }
    }

    /// Moves every replay on to `end`, and ends those that it finishes.
    #[inline]
    pub(crate) fn advance_replays(&mut self, end: Offset) {
        let Some(detour) = &mut self.detour else { return };
        detour.replays.retain_mut(|replay| {
            replay.range.start = replay.range.start.max(end);
            end < replay.range.end
        });
    }

    /// Moves a dispatcher's checkpoint back to `start`. Below `end` it reads the history too.
    pub(crate) fn rewind(&mut self, start: Offset, end: Offset) {
        self.checkpoint = self.checkpoint.min(start);
        self.detour_mut().rewound_below = end;
        self.forget_backlog();
    }

    /// The offset below which a dispatcher reads the history too.
    #[inline]
    pub(crate) fn rewound_below(&self) -> Offset {
        self.detour().map_or(Offset::ZERO, |detour| detour.rewound_below)
    }

    #[inline]
    pub(crate) fn has_skipped(&self, offset: Offset) -> bool {
        self.detour().is_some_and(|detour| detour.skipped.contains(&offset))
    }

    /// Passes over the message at `offset`, if that is still to come. Returns whether it was.
    pub(crate) fn skip(&mut self, offset: Offset) -> bool {
        let is_to_come = offset >= self.checkpoint
            || self.replays().iter().any(|replay| replay.range.contains(&offset));
        is_to_come && self.detour_mut().skipped.insert(offset)
    }

    /// Records what is left of the detour. Call it after each record of the reader's progress.
    #[inline]
    pub(crate) fn record_detour(&mut self, name: StoredReader, journal: &mut Journal) {
        self.trim_detour();
        if let Some(detour) = self.detour() {
            journal.append(&Record::Detour(name, detour.clone()));
        }
    }

    /// Forgets the parts of the detour that the reader has passed.
    #[inline]
    pub(crate) fn trim_detour(&mut self) {
        let Some(detour) = &mut self.detour else { return };
        let starts = detour.replays.iter().map(|replay| replay.range.start);
        detour.skipped = detour.skipped.split_off(&starts.fold(self.checkpoint, Offset::min));
        if detour.rewound_below <= self.checkpoint {
            detour.rewound_below = Offset::ZERO;
        }
        self.detour.take_if(|detour| **detour == Detour::default());
    }
}
