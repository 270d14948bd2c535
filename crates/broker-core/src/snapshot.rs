//! Snapshots: the whole state written to the log again, so that older records can go.
//!
//! A snapshot is written a step at a time among live records. Replay from its start ignores changes
//! to things that it has not met yet, and meets each of them, whole, further on.
//!
//! A message that is needed can pass from the retained table or a group to a session, and never the
//! other way. Sessions are walked last, so a message that changes hands meanwhile is still pinned.

use std::time::Duration;

use mqtt_codec::TopicBuf;
use segment_store::{Offset, Pins, Snapshot};

use crate::fetch::Position;
use crate::record::Record;
use crate::state::State;
use crate::time::Timestamp;

/// Things restated in one batch, which bounds a step's time under the broker's lock.
const ITEMS_PER_STEP: usize = 1024;

/// How soon after the last snapshot a drained backlog earns another, which frees its space: the
/// least delay, and the bytes a second that such snapshots keep below.
const RELEASE_PACE: (Duration, u64) = (Duration::from_secs(10), 256 << 10);
/// The same, when less has been let go of than a snapshot would write.
const THRIFTY_PACE: (Duration, u64) = (Duration::from_secs(10), 1 << 10);
/// The same, while the store is filling up. A store keeps two snapshots, so then each release is
/// followed by enough of them to free it all.
const PRESSED_PACE: (Duration, u64) = (Duration::from_millis(250), 8 << 20);
const PRESSED_SNAPSHOTS: u8 = 3;

/// Stands for the freeing of what had been let go of when it was given: the number of snapshots
/// that the store must have had by then.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Freeing(u64);

/// Where a walk goes on. Topic queues, wills and groups are walked from the last down, because removing one moves
/// the last into its place: it may be restated twice, but not missed.
#[derive(Debug)]
enum Next {
    TopicQueues { below: usize },
    Retained { after: Option<TopicBuf> },
    Wills { below: usize },
    Groups { below: usize },
    Sessions { from: usize },
}

#[derive(Debug)]
struct Walk {
    next: Next,
    pins: Pins,
    /// No reader so far needs a message below this, or its age.
    oldest: Offset,
}

#[derive(Debug)]
pub(crate) struct Snapshots {
    interval_bytes: u64,
    /// Where and when the latest began, and what it has written.
    start: Offset,
    started_at: Timestamp,
    size_bytes: u64,
    /// The next is due when the journal's footprint is this. Sizes here are footprints too, since
    /// the store adds up to three times its size to a small record.
    due_bytes: u64,
    /// Snapshots still to take for the sake of the last release.
    owed: u8,
    /// Whether the store has taken other records since it was last full. It may then fill up with
    /// what is out of date, though no reader has let go of anything.
    may_hold_waste: bool,
    /// The store has been handed a snapshot, and not been measured since.
    is_reclaiming: bool,
    walk: Option<Walk>,
    begun: u64,
    finished: Option<Snapshot>,
}

impl Snapshots {
    /// The first is due sooner the more the next start would have to replay.
    pub(crate) fn new(state: &State, interval_bytes: u64, replayed_bytes: u64) -> Self {
        let gap_bytes = interval_bytes.max(1).saturating_sub(replayed_bytes);
        Self {
            interval_bytes,
            start: state.journal.durable().next(),
            started_at: state.clock.now(),
            size_bytes: 0,
            due_bytes: state.journal.footprint_bytes().saturating_add(gap_bytes),
            owed: 0,
            may_hold_waste: true,
            is_reclaiming: false,
            walk: None,
            begun: 0,
            finished: None,
        }
    }

    #[inline]
    pub(crate) fn has_work(&self, state: &State) -> bool {
        self.walk.is_some()
            || state.journal.footprint_bytes() >= self.due_bytes
            || (self.has_space_to_free(state)
                && state.clock.now().since(self.started_at) >= self.delay(state))
    }

    /// Asks for the snapshots that free all that has been let go of. They come while the store is
    /// filling up.
    pub(crate) fn start_freeing(&self, state: &mut State) -> Freeing {
        state.note_released(Offset::ZERO);
        Freeing(self.begun + u64::from(PRESSED_SNAPSHOTS))
    }

    /// Whether the store has been handed the snapshots that `ticket` waits for.
    pub(crate) fn has_freed(&self, ticket: Freeing) -> bool {
        let held = u64::from(self.walk.is_some()) + u64::from(self.finished.is_some());
        self.begun - held >= ticket.0
    }

    /// Appends the next part of a snapshot, if one is due or under way.
    pub(crate) fn step(&mut self, state: &mut State) {
        self.may_hold_waste |= state.journal.has_open_records() && !state.capacity.is_full();
        if !self.has_work(state) {
            return;
        }
        let before_bytes = state.journal.footprint_bytes();
        let mut walk = self.walk.take().unwrap_or_else(|| self.begin(state));
        let is_finished = walk.step(state);
        if is_finished {
            state.journal.append(&Record::Marks(state.marks.restate(walk.oldest)));
        }
        self.size_bytes += state.journal.footprint_bytes() - before_bytes;
        if is_finished {
            // At most a third of what is written is snapshots. The store sizes its reserve by that.
            let gap_bytes = self.interval_bytes.max(2 * self.size_bytes);
            self.due_bytes = state.journal.footprint_bytes().saturating_add(gap_bytes);
            let snapshot = Snapshot::new(self.start..state.journal.next_offset(), walk.pins);
            self.finished = Some(snapshot.with_len_bytes(self.size_bytes));
        } else {
            self.walk = Some(walk);
        }
    }

    pub(crate) fn take_durable(&mut self, durable: Offset) -> Option<Snapshot> {
        let snapshot = self.finished.take_if(|own| own.records().end <= durable)?;
        self.is_reclaiming = true;
        Some(snapshot)
    }

    pub(crate) fn note_measure(&mut self) {
        self.is_reclaiming = false;
    }

    #[inline]
    fn has_space_to_free(&self, state: &State) -> bool {
        let is_pressed = state.capacity.is_pressed();
        // Each is written to the reserve, so they must not outrun a reclaim that is slow.
        if is_pressed && (self.is_reclaiming || self.finished.is_some()) {
            return false;
        }
        state.oldest_released < if is_pressed { Offset::MAX } else { self.start }
            || (is_pressed && self.owed > 0)
            || (state.capacity.is_full() && self.may_hold_waste)
    }

    fn delay(&self, state: &State) -> Duration {
        let (least, bytes_per_sec) = if state.capacity.is_pressed() {
            PRESSED_PACE
        } else if state.released_bytes >= self.size_bytes {
            RELEASE_PACE
        } else {
            THRIFTY_PACE
        };
        least + Duration::from_secs(self.size_bytes / bytes_per_sec)
    }

    fn begin(&mut self, state: &mut State) -> Walk {
        self.begun += 1;
        let has_filled = state.capacity.is_full() && std::mem::take(&mut self.may_hold_waste);
        let has_released = has_filled || state.oldest_released < Offset::MAX;
        self.owed = if has_released { PRESSED_SNAPSHOTS } else { self.owed }.saturating_sub(1);
        (self.start, self.started_at, self.size_bytes) =
            (state.journal.next_offset(), state.clock.now(), 0);
        (state.oldest_released, state.released_bytes) = (Offset::MAX, 0);
        state.journal.append(&Record::Clock(state.clock.note()));
        // Sized ahead, since growing a table of a million would hold the lock for long.
        let mut pins = Pins::with_capacity(0, state.retained.len());
        let below = state.dispatching.begin_restating(&mut state.journal, &mut pins);
        // A new dispatcher may start at any message that a topic queue has kept.
        let oldest = if state.dispatching.topic_count() > 0 { Offset::ZERO } else { self.start };
        Walk { next: Next::TopicQueues { below }, pins, oldest }
    }
}

impl Walk {
    /// Returns whether the walk has reached its end. A small state takes one step.
    fn step(&mut self, state: &mut State) -> bool {
        let State {
            journal, retained, wills, groups, sessions, router, dispatching, clock, ..
        } = state;
        let pins = &mut self.pins;
        if let Next::TopicQueues { below } = &mut self.next {
            step_down(below).for_each(|index| dispatching.restate(index, journal, pins));
            if *below == 0 {
                self.next = Next::Retained { after: None };
            }
        }
        if let Next::Retained { after } = &mut self.next {
            *after = retained.restate(after.as_ref(), ITEMS_PER_STEP, clock.now(), journal, pins);
            if after.is_none() {
                self.next = Next::Wills { below: wills.len() };
            }
        }
        if let Next::Wills { below } = &mut self.next {
            step_down(below).for_each(|index| wills.restate(index, journal));
            if *below == 0 {
                self.next = Next::Groups { below: groups.len() };
            }
        }
        if let Next::Groups { below } = &mut self.next {
            let needed = step_down(below).filter_map(|index| groups.restate(index, journal, pins));
            self.oldest = needed.fold(self.oldest, Offset::min);
            if *below == 0 {
                self.next = Next::Sessions { from: 0 };
            }
        }
        let Next::Sessions { from } = &mut self.next else { return false };
        let mut items = 0;
        while *from < sessions.slot_count() && items < ITEMS_PER_STEP {
            let session = sessions.id_at(*from).and_then(|id| sessions.get_mut(id));
            (*from, items) = (*from + 1, items + 1);
            let Some(session) = session else { continue };
            items += session.subscriptions().len().saturating_sub(1) + session.inflight.len() / 16;
            session.restate(journal);
            session.pin_inflight(pins);
            let sent = session.inflight.iter().filter_map(|own| own.source.location());
            self.oldest = sent.map(|(_, offset)| offset).fold(self.oldest, Offset::min);
            let Position::Behind(checkpoint) = session.position else { continue };
            for (queue, subscription) in session.subscriptions().iter() {
                if router.has_backlog(subscription, checkpoint) {
                    let start = subscription.owed(checkpoint).start;
                    pins.keep_from(queue, start);
                    self.oldest = self.oldest.min(start);
                }
            }
        }
        *from >= sessions.slot_count()
    }
}

fn step_down(below: &mut usize) -> impl Iterator<Item = usize> + use<> {
    let end = std::mem::replace(below, below.saturating_sub(ITEMS_PER_STEP));
    (*below..end).rev()
}
