//! Snapshots: the whole state written to the log again, so that older records can go.
//!
//! A snapshot is written a step at a time among live records. Replay from its start ignores changes
//! to things that it has not met yet, and meets each of them, whole, further on.
//!
//! A message that is needed can pass from the retained table or a group to a session, and never the
//! other way. Sessions are walked last, so a message that changes hands meanwhile is still pinned.

mod schedule;

use mqtt_codec::TopicBuf;
use segment_store::{Offset, Pins, Snapshot};

pub(crate) use self::schedule::Released;
use self::schedule::{ROUND_SNAPSHOTS, Reason, Schedule};
use crate::access::ClientKey;
use crate::fetch::Position;
use crate::record::Record;
use crate::state::State;

/// Things restated in one batch, which bounds a step's time under the broker's lock.
const ITEMS_PER_STEP: usize = 1024;

/// The number of snapshots that the store must have been given before some space is free.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Freeing(u64);

/// Where a walk goes on. Topic queues and groups are walked from the last down, because removing one
/// moves the last into its place: it may be restated twice, but not missed.
#[derive(Debug)]
enum Next {
    TopicQueues { below: usize },
    Retained { after: Option<TopicBuf> },
    Wills { after: Option<ClientKey> },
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
    schedule: Schedule,
    /// Where the latest began, and the footprint that it has written.
    start: Offset,
    size_bytes: u64,
    /// The store has been handed a snapshot, and not been measured since.
    is_reclaiming: bool,
    walk: Option<Walk>,
    begun: u64,
    finished: Option<Snapshot>,
}

impl Snapshots {
    /// The first is due sooner the more the next start would have to replay.
    pub(crate) fn new(state: &State, interval_bytes: u64, replayed_bytes: u64) -> Self {
        Self {
            schedule: Schedule::new(state, interval_bytes, replayed_bytes),
            start: state.journal.next_offset(),
            size_bytes: 0,
            is_reclaiming: false,
            walk: None,
            begun: 0,
            finished: None,
        }
    }

    #[inline]
    pub(crate) fn has_work(&self, state: &State) -> bool {
        self.walk.is_some() || self.due(state).is_some()
    }

    /// Asks for the snapshots that free all that has been let go of. They come while the store is
    /// filling up.
    pub(crate) fn start_freeing(&self, state: &mut State) -> Freeing {
        state.released.demand_freeing();
        Freeing(self.begun + u64::from(ROUND_SNAPSHOTS))
    }

    /// Whether the store has been handed the snapshots that `ticket` waits for.
    pub(crate) fn has_freed(&self, ticket: Freeing) -> bool {
        let held = u64::from(self.walk.is_some()) + u64::from(self.finished.is_some());
        self.begun - held >= ticket.0
    }

    /// Appends the next part of a snapshot, if one is due or under way.
    pub(crate) fn step(&mut self, state: &mut State) {
        self.schedule.observe(state);
        let before_bytes = state.journal.footprint_bytes();
        let begin = |snapshots: &mut Self, state: &mut State| {
            snapshots.due(state).map(|reason| snapshots.begin(state, reason))
        };
        let Some(mut walk) = self.walk.take().or_else(|| begin(self, state)) else { return };
        let is_finished = walk.step(state);
        if is_finished {
            state.journal.append(&Record::Marks(state.marks.restate(walk.oldest)));
        }
        let written_bytes = state.journal.footprint_bytes() - before_bytes;
        self.size_bytes += written_bytes;
        state.capacity.note_snapshot(written_bytes);
        if is_finished {
            self.schedule.finish(state, self.size_bytes);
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

    /// The store has been measured. `backlog_bytes` is the sum of all backlogs, as last counted.
    pub(crate) fn note_measure(&mut self, state: &State, backlog_bytes: u64) {
        self.is_reclaiming = false;
        self.schedule.observe(state);
        self.schedule.note_backlogs(state, backlog_bytes);
    }

    #[inline]
    fn due(&self, state: &State) -> Option<Reason> {
        self.schedule.due(state, self.is_reclaiming || self.finished.is_some())
    }

    fn begin(&mut self, state: &mut State, reason: Reason) -> Walk {
        self.begun += 1;
        self.schedule.begin(state, reason);
        (self.start, self.size_bytes) = (state.journal.next_offset(), 0);
        state.journal.append(&Record::Clock(state.clock.note()));
        if state.is_text_checked {
            state.journal.append(&Record::TextChecked);
        }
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
            journal,
            retained,
            wills,
            groups,
            sessions,
            router,
            dispatching,
            clock,
            connections,
            ..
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
                self.next = Next::Wills { after: None };
            }
        }
        if let Next::Wills { after } = &mut self.next {
            *after = wills.restate(after.as_ref(), ITEMS_PER_STEP, journal);
            if after.is_none() {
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
            let sending =
                session.connection.iter().flat_map(|id| connections[*id].outbox.pinned_records());
            sending.for_each(|(queue, offset)| pins.keep(queue, offset));
            let sent = session.inflight.iter().filter_map(|own| own.source.location());
            self.oldest = sent.map(|(_, offset)| offset).fold(self.oldest, Offset::min);
            let Position::Behind(checkpoint) = session.position else { continue };
            for feed in session.subscriptions().feeds() {
                if let Some(backlog) = router.backlog(&feed, checkpoint) {
                    pins.keep_range(feed.queue, backlog.start..feed.span.end);
                    self.oldest = self.oldest.min(backlog.start);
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
