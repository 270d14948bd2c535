//! Recovery: rebuilding a broker from its write-ahead log.
//!
//! Replay applies each record through the function that applied it live. Then the connections that
//! were open count as closed, from the moment that service resumes.

use std::time::{Duration, Instant, SystemTime};

use foldhash::HashMap;
use segment_store::{Corruption, Offset};

use crate::access::{ClientKey, Owner, Rights};
use crate::context::Context;
use crate::delivery::{Dispatching, Session, Sessions, SharedGroups};
use crate::event::{Detail, Subject, Why};
use crate::history::Histories;
use crate::ids::{SessionId, SessionNumber};
use crate::log::{
    BridgeChange, Gate, Journal, Origin, Persistence, PersistenceError, Presence, Record, Released,
    Result, SessionChange, StoredMessage, StoredReader, WillChange,
};
use crate::mqtt::{self, RouteBuffers, State};
use crate::routing::{Retained, SeenTopics, Wills};
use crate::settings::Settings;
use crate::snapshot::Snapshots;
use crate::stats::{BrokerStats, report_damage};
use crate::stored_text;
use crate::subscription::Keeps;
use crate::time::{Calendar, Clock, ClockNote, Mark, Marks, Timestamp};

const REPLAY_COST: &str = "a message, or a change to a session, will, retained topic or checkpoint";

pub(crate) fn recover(
    replay: Replay,
    persistence: &dyn Persistence,
    settings: Settings,
    now: Instant,
    wall: SystemTime,
) -> Result<(State, Snapshots)> {
    let end = replay.end;
    if let Some(offset) = replay.unknown {
        return Err(PersistenceError::UnknownRecord { offset });
    }

    let Replay { sessions, retained, wills, groups, dispatching, marks, stats, .. } = replay;
    let clock_note = ClockNote::latest(replay.clock_note, &marks);
    // No new message may get an earlier time than one that is stored.
    let clock =
        Clock::start(now, wall, clock_note, persistence.outage()).no_earlier_than(replay.latest);
    let mut calendar = replay.calendar;
    calendar.observe(clock.now(), wall);
    let cx = Context {
        settings,
        stats,
        clock,
        calendar,
        histories: replay.histories,
        next_gap_warning: Timestamp(0),
        has_topic_index: persistence.keeps_every_queue_of_a_pin(),
        marks,
        journal: Journal::new(end),
        capacity: Default::default(),
        released: if end > Offset::ZERO { Released::EVERYTHING } else { Released::NOTHING },
        fetches: Default::default(),
        events: Default::default(),
    };
    let seen =
        SeenTopics::new(cx.settings.max_topic_table_bytes, cx.histories.end(None), cx.clock.now());
    let mut state = State {
        cx,
        rules: Default::default(),
        connections: Default::default(),
        sessions,
        router: Default::default(),
        retained,
        wills,
        groups,
        dispatching,
        seen,
        system: Default::default(),
        event_backlogs: Default::default(),
        awaiting_memory: Default::default(),
        is_text_checked: replay.is_text_checked || end == Offset::ZERO,
    };
    if let Some(space) = persistence.maintain()? {
        state.cx.capacity.update(space, &state.cx.journal);
        state.cx.capacity.backlogs.awaits_first_count = state.cx.capacity.is_nearly_full();
    }
    state.dispatching.provenances.begin_epoch(end);
    configure_histories(&mut state);
    let connected = connected_clients(&state);
    resume_service(&mut state);
    if !state.is_text_checked {
        stored_text::start(&mut state);
    }
    state.cx.stats.messages_inflight = state.sessions.inflight_count() as u64;
    report_disconnected(&mut state, connected);
    tracing::info!(sessions = state.sessions.len(), retained = state.retained.len(), "recovered");
    let snapshots = Snapshots::new(&state.cx, persistence.snapshot_interval_bytes(), replay.bytes);
    Ok((state, snapshots))
}

/// Each leader of a cluster applies its own settings, so it warns if they are not the last leader's.
fn configure_histories(state: &mut State) {
    let configured = |state: &State| {
        let all = state.cx.histories.iter().filter(|kept| kept.filters().next().is_some());
        Vec::from_iter(all.map(|kept| {
            (Vec::from_iter(kept.filters().cloned()), kept.stored.keep_ms, kept.stored.max_bytes)
        }))
    };
    let before = configured(state);
    state.configure_histories();
    let is_in_cluster = state.cx.settings.acknowledges_only_by_commit;
    if is_in_cluster && !before.is_empty() && configured(state) != before {
        tracing::warn!(
            "this node's [[history]] settings differ from the last leader's, and apply from now \
             on; give every node the same"
        );
    }
}

/// A broker's state as replayed so far, for [`Broker::resume`](crate::Broker::resume).
///
/// A cluster's followers each keep one up to date, so a new leader need not reread its log.
#[derive(Default)]
pub struct Replay {
    retention: Option<Duration>,
    stats: BrokerStats,
    bytes: u64,
    end: Offset,
    /// The first record that this release cannot read.
    unknown: Option<Offset>,
    sessions: Sessions,
    numbers: HashMap<SessionNumber, SessionId>,
    retained: Retained,
    wills: Wills,
    groups: SharedGroups,
    dispatching: Dispatching,
    histories: Histories,
    calendar: Calendar,
    /// The latest time that a history has.
    latest: Timestamp,
    marks: Marks,
    clock_note: Option<ClockNote>,
    is_text_checked: bool,
}

impl Replay {
    /// An empty replay, for a broker that will have `settings`.
    pub fn new(settings: &Settings) -> Self {
        Self { retention: settings.retention, ..Self::default() }
    }

    /// Reads the whole log of `persistence`.
    pub fn read(persistence: &dyn Persistence, settings: &Settings) -> Result<Self> {
        let mut replay = Self::new(settings);
        let end = persistence.replay(&mut |result| replay.visit(result))?;
        Ok(replay.ending_at(end))
    }

    /// Says that the whole log has been visited, and that its next record will be at `end`.
    #[must_use]
    pub fn ending_at(self, end: Offset) -> Self {
        Self { end, ..self }
    }

    /// The offset that was given to [`ending_at`](Self::ending_at).
    pub fn end(&self) -> Offset {
        self.end
    }

    /// Applies the next record or damage that [`Persistence::replay`] visits.
    pub fn visit(&mut self, result: Result<segment_store::Record<'_>, Corruption>) {
        let raw = match result {
            Ok(raw) => raw,
            Err(damage) => return report_damage(&mut self.stats, &damage, REPLAY_COST),
        };
        self.bytes += raw.as_bytes().len() as u64;
        match Record::decode(raw.body()) {
            Some(record) => self.apply(raw, record),
            None => self.unknown = self.unknown.or(Some(raw.offset())),
        }
    }

    fn apply(&mut self, raw: segment_store::Record<'_>, record: Record<'_>) {
        match record {
            Record::Message(stored) => {
                self.apply_message(raw.offset(), &stored);
                if let Some(at) = stored.time {
                    let names = |history| raw.queues().any(|queue| queue == history);
                    self.histories.add(
                        names,
                        Mark { offset: raw.offset(), at },
                        raw.as_bytes().len(),
                    );
                    self.latest = self.latest.max(at);
                }
                self.dispatching.replay_message(raw, &stored, self.retention);
            }
            Record::Dispatch(change) => self.dispatching.replay(raw, change),
            Record::Histories(stored) => {
                let newest = stored.iter().filter_map(|history| history.slices.last());
                self.latest = newest.map(|slice| slice.last_at).fold(self.latest, Timestamp::max);
                self.histories.restore(stored);
            }
            Record::Provenance(id, change) => self.dispatching.provenances.apply(id, change),
            Record::Calendar(eras) => self.calendar = Calendar::restore(eras),
            Record::Detour(name, detour) => {
                let reader = match name {
                    StoredReader::Session(number) => {
                        self.session(number).map(|session| &mut session.reader)
                    }
                    StoredReader::Group(queue) => {
                        self.groups.get_mut(queue).map(|group| &mut group.reader)
                    }
                    StoredReader::Dispatcher(id, queue) => self.dispatching.reader(id, queue),
                };
                if let Some(reader) = reader {
                    *reader.detour_mut() = detour;
                }
            }
            Record::Bridge(BridgeChange::DeadLetter(..)) | Record::Skipped(_) => {
                self.dispatching.dead_letters.add(raw.queues(), raw.offset())
            }
            Record::Bridge(change) => self.dispatching.bridges.apply(change),
            Record::DeadLetterQueue(name) => {
                _ = self.dispatching.dead_letters.apply_queue_name(name)
            }
            Record::SessionOpened(number, client_id, owner) => {
                self.open_session(number, client_id, owner)
            }
            Record::SessionEnded(number) => self.end_session(number),
            Record::Session(number, change) => {
                if let Some(session) = self.session(number) {
                    session.apply(&change);
                }
            }
            Record::Retained(topic, message) => self.retained.restore(topic.to_buf(), message),
            Record::Will(client_id, owner, change) => {
                self.wills.apply(&ClientKey { client_id: client_id.into(), owner }, &change)
            }
            Record::WillByClientId(client_id, change) => {
                self.wills.apply_by_client_id(client_id, &change)
            }
            Record::Forbidden(change) => self.dispatching.forbidden.apply(raw.offset(), &change),
            Record::TextChecked => self.is_text_checked = true,
            Record::Group(progress) => self.groups.apply(&progress),
            Record::GroupHandover(queue, offset) => self.groups.apply_handover(queue, offset),
            Record::GroupEnded(queue) => drop(self.groups.apply_end(queue)),
            Record::Marks(marks) => self.marks.apply(&marks),
            Record::Clock(note) => self.clock_note = Some(note),
        }
    }

    fn apply_message(&mut self, offset: Offset, stored: &StoredMessage<'_>) {
        if stored.message.retain {
            self.retained.apply(offset, &stored.message);
        }
        match stored.origin {
            Origin::Plain | Origin::Posted(_) | Origin::Republished(_) => {}
            Origin::Receipt(number, packet_id) => {
                if let Some(session) = self.session(number) {
                    session.hold_receipt(packet_id, Gate::OPEN);
                }
            }
            Origin::Will(client_id) => {
                self.wills.apply_by_client_id(client_id, &WillChange::Cleared)
            }
        }
    }

    /// A session that replay has already met keeps its state, in case the snapshot is damaged.
    fn open_session(&mut self, number: SessionNumber, client_id: &str, owner: Owner) {
        let client = ClientKey { client_id: client_id.into(), owner };
        // Only damage can have hidden the end of an earlier session of the same client.
        let earlier = self.sessions.find(&client).and_then(|id| self.sessions[id].number);
        if let Some(earlier) = earlier.filter(|earlier| *earlier != number) {
            self.end_session(earlier);
        }
        match self.numbers.get(&number) {
            Some(&id) if self.sessions[id].owner == client.owner => {}
            Some(&id) => self.sessions.set_owner(id, client.owner),
            None => {
                let session = Session::new(client.client_id, client.owner, Some(number));
                self.numbers.insert(number, self.sessions.insert(session));
            }
        }
    }

    fn end_session(&mut self, number: SessionNumber) {
        if let Some(id) = self.numbers.remove(&number) {
            self.sessions.remove(id);
        }
    }

    fn session(&mut self, number: SessionNumber) -> Option<&mut Session> {
        self.numbers.get(&number).map(|id| &mut self.sessions[*id])
    }
}

/// The clients that were connected when the log ended. It knows those with a session or a will.
fn connected_clients(state: &State) -> Vec<ClientKey> {
    let State { sessions, wills, .. } = state;
    let open = sessions.ids().into_iter().filter(|id| sessions[*id].presence().closed_at.is_none());
    let only_wills = wills.connected().filter(|client| sessions.find(client).is_none()).cloned();
    let all = open.map(|id| sessions[id].key()).chain(only_wills);
    all.filter(|client| client.owner != Owner::Bridge).collect()
}

/// The events join the batch that records these clients as gone, so no crash can lose them.
fn report_disconnected(state: &mut State, clients: Vec<ClientKey>) {
    let why =
        Why::new("broker_restarted", "the broker stopped or failed while the client was connected");
    let mut buffers = RouteBuffers::default();
    for ClientKey { client_id, owner } in clients {
        let subject = Subject { client_id, user: owner.shared_user(), address: None };
        state.cx.report(subject, Detail::Disconnected(why.clone()));
        mqtt::publish_events(state, &mut buffers);
    }
}

fn resume_service(state: &mut State) {
    let State { cx, sessions, router, wills, groups, dispatching, .. } = state;
    let Context { settings, clock, journal, .. } = cx;
    for dispatcher in dispatching.dispatchers.iter() {
        router.dispatchers.insert(&dispatcher.definition);
    }
    let (now, end) = (clock.now(), journal.next_offset());
    for id in sessions.ids() {
        let session = &mut sessions[id];
        let Presence { expiry_secs, closed_at } = session.presence();
        if expiry_secs == 0 {
            sessions.end(journal, id);
            continue;
        }
        session.inflight.suspend(|_, _| {});
        if closed_at.is_none() {
            session.skip_reserved_sequences();
            session.record_progress(journal);
            let presence = Presence { expiry_secs, closed_at: Some(now) };
            session.change(journal, SessionChange::Presence(presence));
        }
        for (queue, subscription) in session.subscriptions().iter() {
            let feeds = session.subscriptions().narrowing(queue);
            router.add_subscription(subscription, feeds, true, end);
            if subscription.is_shared() {
                router.members.join(queue, id, Rights::Open);
                // The group already exists, unless damage destroyed its records.
                groups.open(journal, &subscription.filter, subscription.span.start);
            }
        }
        sessions.schedule_expiry(id, settings.session_expiry);
    }
    for filter in groups.start_grace(now.after(settings.will_grace)) {
        router.add(filter, Keeps::Nothing, end);
    }
    wills.start_grace(now, settings.will_grace, |client| {
        let asked_secs = sessions.find(client).map_or(0, |id| sessions[id].presence().expiry_secs);
        settings.session_expiry_secs().unwrap_or(u32::MAX).min(asked_secs)
    });
}
