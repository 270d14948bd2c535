//! Replays, rewinds and skips: the ways in which a reader leaves the plain order of its queues.
//!
//! A reader with a replay is never live. The replay pins nothing, so a history may overtake it.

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
        self.replays().iter().map(|replay| replay.range.end).fold(Offset::MAX, Offset::min)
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
