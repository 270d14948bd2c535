//! Snapshots: the whole state written to the write-ahead log, so older records can be deleted.
//!
//! A snapshot is written a step at a time, among live records. Replay from its start ignores
//! changes to any item that it has not met yet, because the snapshot has that whole item further
//! on. The snapshot *pins* the older records that are still needed, so that the store keeps them.
//!
//! A message can pass from a history to any reader, and from the retained table or a group to a
//! session, never the other way. Histories are written first and sessions last, so
//! a message that moves during the snapshot is still pinned.

mod schedule;

use mqtt_codec::TopicBuf;
use segment_store::{Offset, Pins, Snapshot};

use self::schedule::{ROUND_SNAPSHOTS, Reason, Schedule};
use crate::access::ClientKey;
use crate::context::Context;
use crate::log::{Record, Released, Uncounted};
use crate::mqtt::State;

/// The items written in one batch, which bounds a step's time under the broker's lock.
const ITEMS_PER_STEP: usize = 1024;

/// The number of snapshots that the store must be handed before the space is free.
#[derive(Debug, Clone, Copy)]
pub(crate) struct FreeingTicket(u64);

/// Where a snapshot continues. Topic queues and groups are walked backwards, because removing one
/// moves the last into its place: an entry may be written twice, but not missed.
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
    /// The lowest offset needed by the readers written so far. Older time marks are dropped.
    oldest: Offset,
}

#[derive(Debug, Default)]
pub(crate) struct Snapshots {
    schedule: Schedule,
    /// The offset at which the latest snapshot began. `size_bytes` is its footprint so far.
    start: Offset,
    size_bytes: u64,
    /// Where the snapshot began that the store has been handed, until the store is measured again.
    reclaiming_for: Option<Offset>,
    walk: Option<Walk>,
    begun: u64,
    finished: Option<Snapshot>,
}

impl Snapshots {
    /// The more bytes recovery has replayed, the sooner the first snapshot is due.
    pub(crate) fn new(cx: &Context, interval_bytes: u64, replayed_bytes: u64) -> Self {
        let schedule = Schedule::new(cx, interval_bytes, replayed_bytes);
        Self { schedule, start: cx.journal.next_offset(), ..Self::default() }
    }

    #[inline]
    pub(crate) fn has_work(&self, cx: &Context) -> bool {
        self.walk.is_some() || self.due(cx).is_some()
    }

    /// Requests snapshots to free all released records. They wait until the store is nearly full.
    pub(crate) fn start_freeing(&self, released: &mut Released) -> FreeingTicket {
        released.add(Offset::ZERO, Uncounted::Demanded);
        FreeingTicket(self.begun + u64::from(ROUND_SNAPSHOTS))
    }

    /// Whether the store has been handed the snapshots that `ticket` waits for.
    pub(crate) fn has_freed(&self, ticket: FreeingTicket) -> bool {
        let held = u64::from(self.walk.is_some()) + u64::from(self.finished.is_some());
        self.begun - held >= ticket.0
    }

    /// Appends the next part of a snapshot, if one is due or under way.
    pub(crate) fn step(&mut self, state: &mut State) {
        self.schedule.observe(&state.cx);
        let before_bytes = state.cx.journal.footprint_bytes();
        let walk = self.walk.take();
        let begin = || self.due(&state.cx).map(|reason| self.begin(state, reason));
        let Some(mut walk) = walk.or_else(begin) else { return };
        let is_finished = walk.step(state);
        if is_finished {
            state.cx.journal.append(&Record::Marks(state.cx.marks.write_snapshot(walk.oldest)));
        }
        let written_bytes = state.cx.journal.footprint_bytes() - before_bytes;
        self.size_bytes += written_bytes;
        state.cx.capacity.note_snapshot(written_bytes);
        if is_finished {
            self.schedule.finish(&state.cx, self.size_bytes);
            let snapshot = Snapshot::new(self.start..state.cx.journal.next_offset(), walk.pins);
            self.finished = Some(snapshot.with_len_bytes(self.size_bytes));
        } else {
            self.walk = Some(walk);
        }
    }

    pub(crate) fn take_durable(&mut self, durable: Offset) -> Option<Snapshot> {
        let snapshot = self.finished.take_if(|snapshot| snapshot.records().end <= durable)?;
        self.reclaiming_for = Some(snapshot.records().start);
        Some(snapshot)
    }

    pub(crate) fn reclaiming_for(&self) -> Option<Offset> {
        self.reclaiming_for
    }

    /// Notes a measurement of the store. `backlog_bytes` is the last counted sum of all backlogs.
    pub(crate) fn note_measure(&mut self, cx: &Context, backlog_bytes: u64) {
        self.reclaiming_for = None;
        self.schedule.observe(cx);
        self.schedule.note_backlogs(cx, backlog_bytes);
    }

    #[inline]
    fn due(&self, cx: &Context) -> Option<Reason> {
        self.schedule.due(cx, self.reclaiming_for.is_some() || self.finished.is_some())
    }

    fn begin(&mut self, state: &mut State, reason: Reason) -> Walk {
        self.begun += 1;
        self.schedule.begin(&mut state.cx, reason);
        (self.start, self.size_bytes) = (state.cx.journal.next_offset(), 0);
        state.cx.record_clock();
        if state.is_text_checked {
            state.cx.journal.append(&Record::TextChecked);
        }
        // Preallocated, since growing to a million pins would hold the lock for long.
        let mut pins = Pins::with_capacity(0, state.retained.len());
        state.cx.journal.append(&Record::Calendar(state.cx.calendar.write_snapshot()));
        state.cx.histories.write_snapshot(&mut state.cx.journal, &mut pins);
        state.cx.histories.note_snapshot(self.start);
        let below = state.dispatching.begin_snapshot(&mut state.cx.journal, &mut pins);
        // A new dispatcher may start at any message that a topic queue has kept.
        let oldest = if state.dispatching.topics.len() > 0 { Offset::ZERO } else { self.start };
        Walk { next: Next::TopicQueues { below }, pins, oldest }
    }
}

impl Walk {
    /// Returns whether the walk has reached its end. A small state takes one step.
    fn step(&mut self, state: &mut State) -> bool {
        let State { cx, retained, wills, groups, sessions, dispatching, .. } = state;
        let (now, journal, pins) = (cx.clock.now(), &mut cx.journal, &mut self.pins);
        if let Next::TopicQueues { below } = &mut self.next {
            step_down(below).for_each(|index| dispatching.write_snapshot(index, journal, pins));
            if *below == 0 {
                self.next = Next::Retained { after: None };
            }
        }
        if let Next::Retained { after } = &mut self.next {
            *after = retained.write_snapshot(after.as_ref(), ITEMS_PER_STEP, now, journal, pins);
            if after.is_none() {
                self.next = Next::Wills { after: None };
            }
        }
        if let Next::Wills { after } = &mut self.next {
            *after = wills.write_snapshot(after.as_ref(), ITEMS_PER_STEP, journal);
            if after.is_none() {
                self.next = Next::Groups { below: groups.len() };
            }
        }
        if let Next::Groups { below } = &mut self.next {
            let needed =
                step_down(below).filter_map(|index| groups.write_snapshot(index, journal, pins));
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
            session.write_snapshot(journal);
            session.inflight.unreceived().for_each(|(queue, offset)| pins.keep(queue, offset));
            for (queue, offset) in session.latest().iter().flat_map(|latest| latest.locations()) {
                pins.keep(queue, offset);
                (self.oldest, items) = (self.oldest.min(offset), items + 1);
            }
            let sending = session
                .connection
                .iter()
                .flat_map(|id| state.connections[*id].outbox.pinned_records());
            sending.for_each(|(queue, offset)| pins.keep(queue, offset));
            let sent = session.inflight.iter().filter_map(|delivery| delivery.source.location());
            self.oldest = sent.map(|(_, offset)| offset).fold(self.oldest, Offset::min);
            let Some(checkpoint) = session.reader.behind_at() else { continue };
            for feed in session.subscriptions().feeds() {
                if let Some(backlog) = state.router.backlog(&feed, checkpoint) {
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
