//! The driver's interface to topic queues, dispatchers and dead letters.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use mqtt_codec::{DisallowedCharacter, QoS, Topic, TopicBuf, check_text};
use segment_store::Offset;

use super::bridge::BridgeSession;
use super::{forbidden, rewind, skipped};
use crate::access::{BRIDGE_PREFIX, is_reserved};
use crate::context::Context;
use crate::delivery::{
    Activity, Answer, DispatcherSettings, DispatcherStatus, Dispatching, Event, FORBIDDEN, Import,
    Lease, Letter, LetterQueueStatus, Letters, LettersPage, LettersRead, SKIPPED, Start, Turn,
    bridge_client_id,
};
use crate::ids::DispatcherId;
use crate::log::{DispatchChange, Gate, ImportMark, Record, StoredMessage};
use crate::message::Message;
use crate::mqtt::{self, Publisher, Scratch, State};
use crate::position::Position;
use crate::stats::report_damage;

/// A broker's topic queues, dispatchers and dead letters, from [`crate::Broker::queues`].
///
/// Poll for new leases, dead letters and events after a batch has become durable, after a tick, and
/// after calling any method here.
pub struct Queues<'a> {
    pub(crate) state: &'a mut State,
    pub(crate) scratch: &'a mut Scratch,
}

/// A token for all changes made before it was taken. Check it with [`Queues::is_durable`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Receipt(pub(crate) Gate);

impl Receipt {
    pub(crate) fn new(cx: &mut Context) -> Self {
        Self(cx.acknowledgement_gate(cx.journal.gate()))
    }
}

/// Why a request was refused. A refused request has changed nothing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum QueueError {
    /// The topic is past `max_topic_levels`.
    #[error("the topic has more levels than max_topic_levels allows")]
    TooManyLevels,
    /// The topic is `$SYS`, or is under that or [`BRIDGE_PREFIX`].
    #[error("$SYS and the topics under $SYS/ and $bridge/ are the broker's own")]
    ReservedTopic,
    /// The topic has a character that subscribers would disconnect for.
    #[error("cannot use the topic: {0}")]
    Text(DisallowedCharacter),
    /// No client could publish the message, since it is past `max_packet_bytes`.
    #[error("the message is larger than max_packet_bytes allows")]
    PacketTooLarge,
    /// The store has no room for the message, or for the copy of a dead letter.
    #[error("storage is full")]
    Full,
    /// A dispatcher of that name has been registered since the start.
    #[error("a dispatcher of that name is already running")]
    AlreadyRunning,
    /// No dispatcher has that name.
    #[error("there is no dispatcher of that name")]
    UnknownDispatcher,
    /// The dead letters are those of a bridge whose session has been dropped.
    #[error("the bridge has no session to queue them in; configure it again")]
    NoBridgeSession,
    /// A dead-letter queue has outlived the dispatcher that one of its letters was for.
    #[error("the dispatcher {0:?} has been dropped; configure it again to replay its letters")]
    DroppedDispatcher(String),
    /// The session or shared group for which a message was skipped has ended since.
    #[error("the session or group that a letter was skipped for has ended; purge the letter")]
    ReaderEnded,
    /// A session has too many deliveries to send again, to be given more.
    #[error("the session has too many unacknowledged messages; replay when it has taken them")]
    NoPacketId,
    /// No session or shared group has that name.
    #[error("there is no session or shared group of that name")]
    UnknownReader,
    /// The message has been delivered, dropped or skipped since it was looked at.
    #[error("the message no longer waits for that reader")]
    NotWaiting,
    /// No history keeps any topic of the reader.
    #[error("no history keeps any of its topics; add a [[history]] for them")]
    NoHistory,
    /// The store does not [keep](crate::Persistence::keeps_every_queue_of_a_pin) what it takes.
    #[error(
        "this Persistence cannot read one topic of a history, so no dispatcher can start there"
    )]
    NoTopicIndex,
    /// The message has been published again by too many dispatchers in a row.
    #[error("the message has passed through too many local dispatchers")]
    TooManyHops,
    /// The dispatcher cannot be dropped while it has dead letters.
    #[error("the dispatcher has {0} dead letters, which must be purged first")]
    HasDeadLetters(u64),
}

impl Queues<'_> {
    /// Stores a message in its topic's queue, and publishes it at QoS 1.
    pub fn post(&mut self, topic: Topic<'_>, payload: &[u8]) -> Result<Receipt, QueueError> {
        self.check_topic(topic)?;
        mqtt::route(
            self.state,
            &mut self.scratch.route,
            Message::plain(topic, payload),
            Publisher::Post,
        )
        .map_err(|_| QueueError::Full)?;
        self.state.cx.stats.posts_stored += 1;
        Ok(self.receipt())
    }

    /// Stores and publishes a message of the administrator's, to whom no ACL applies. A QoS 0
    /// message that is refused for lack of room has still gone to the subscribers that are online.
    pub fn publish(
        &mut self,
        topic: Topic<'_>,
        payload: &[u8],
        qos: QoS,
        retain: bool,
    ) -> Result<Receipt, QueueError> {
        self.check_topic(topic)?;
        let message = Message { qos, retain, ..Message::plain(topic, payload) };
        let refused_before = self.state.cx.stats.publishes_refused;
        let routed =
            mqtt::route(self.state, &mut self.scratch.route, message, Publisher::Administrator);
        if routed.is_err() || self.state.cx.stats.publishes_refused > refused_before {
            return Err(QueueError::Full);
        }
        self.state.cx.stats.publishes_received += 1;
        Ok(self.receipt())
    }

    /// Whether a message may be published to `topic` here.
    pub fn check_topic(&self, topic: Topic<'_>) -> Result<(), QueueError> {
        if self.state.cx.settings.is_too_deep(topic.as_str()) {
            return Err(QueueError::TooManyLevels);
        }
        if is_reserved(topic) {
            return Err(QueueError::ReservedTopic);
        }
        check_text(topic.as_str()).map_err(QueueError::Text)
    }

    /// A receipt for every change so far. Under
    /// [`acknowledges_only_by_commit`](crate::Settings::acknowledges_only_by_commit) it also waits
    /// for a commit that has not begun yet.
    pub fn receipt(&mut self) -> Receipt {
        Receipt::new(&mut self.state.cx)
    }

    /// Whether all that `receipt` covers has been committed, so that it may be reported as done.
    pub fn is_durable(&self, receipt: Receipt) -> bool {
        receipt.0.is_open(self.state.cx.journal.durable())
    }

    /// Starts a dispatcher, from its checkpoints if the log knows its name. `seed` must be random.
    ///
    /// The dispatcher keeps its checkpoint in any topic that it no longer matches, until
    /// [`drop_checkpoints`](Self::drop_checkpoints).
    pub fn register(
        &mut self,
        settings: DispatcherSettings,
        seed: u64,
    ) -> Result<DispatcherId, QueueError> {
        let State { cx, dispatching, router, .. } = &mut *self.state;
        let journal = &mut cx.journal;
        let Dispatching { dispatchers, topics, retention, .. } = dispatching;
        if dispatchers.find(&settings.name).is_some_and(|known| known.is_running()) {
            return Err(QueueError::AlreadyRunning);
        }
        let is_new = dispatchers.find(&settings.name).is_none();
        let history_start = match settings.start {
            Start::History(position) if is_new && !cx.histories.is_empty() => Some(position),
            _ => None,
        };
        if history_start.is_some() && !cx.has_topic_index {
            return Err(QueueError::NoTopicIndex);
        }
        let mut definition = dispatchers.definition(&settings.name, seed, journal);
        router.dispatchers.remove(&definition);
        (definition.patterns, definition.filters) =
            (settings.patterns.clone(), settings.filters.clone());
        dispatchers.define(journal, &definition);
        router.dispatchers.insert(&definition);

        let (id, replay_queue) = (definition.id, definition.replay_queue());
        for (queue, topic) in topics.iter_mut() {
            let name = topic.name().map(TopicBuf::as_topic);
            if !name.map_or(queue == replay_queue, |name| definition.matches(name)) {
                continue;
            }
            if let Some(reader) = topic.reader(id) {
                reader.activity = Activity::CaughtUp;
            } else {
                let checkpoint = match settings.start {
                    Start::Earliest | Start::History(Position::Earliest) => {
                        topic.earliest(retention.horizon)
                    }
                    Start::Latest | Start::History(_) => topic.end(),
                };
                topic.add_reader(id, checkpoint, Activity::CaughtUp);
                topic.record(queue, journal);
            }
            // Dispatching waits until the seed is durable, since idempotency keys depend on it.
            for woken in topic.wake_readers() {
                dispatchers.schedule(woken, queue, journal.next_offset());
            }
        }
        dispatchers.get_mut(id).expect("it has just been defined").settings = Some(settings);
        if let Some(position) = history_start {
            rewind::begin(self.state, id, position);
        }
        Ok(id)
    }

    /// Stops a dispatcher, which then only collects messages until it is registered again. Its
    /// outstanding turns are cancelled, and must not be passed to [`finish`](Self::finish).
    pub fn unregister(&mut self, dispatcher: DispatcherId) {
        let Dispatching { dispatchers, topics, .. } = &mut self.state.dispatching;
        if let Some(stopped) = dispatchers.get_mut(dispatcher) {
            (stopped.settings, stopped.schedule) = Default::default();
        }
        for reader in topics.iter_mut().filter_map(|(_, topic)| topic.reader(dispatcher)) {
            reader.activity = Activity::Suspended;
            (reader.nacks, reader.failures, reader.suspects) = (0, 0, 0);
        }
    }

    /// Drops a dispatcher's checkpoints in the topics that it no longer matches, with the messages
    /// that wait there. A dispatcher that is not running is removed altogether.
    pub fn drop_checkpoints(&mut self, name: &str) -> Result<Receipt, QueueError> {
        let State { cx, dispatching, router, .. } = &mut *self.state;
        let journal = &mut cx.journal;
        let dispatcher = dispatching.dispatchers.find(name).ok_or(QueueError::UnknownDispatcher)?;
        let (id, letters) =
            (dispatcher.id(), dispatching.dead_letters.count(Letters::Dispatcher(name)));
        let mut has_dropped = !dispatcher.is_running();
        if dispatcher.is_running() {
            for (queue, topic) in dispatching.topics.iter_mut() {
                if topic.reader(id).is_some_and(|reader| reader.activity == Activity::Suspended) {
                    has_dropped = true;
                    topic.remove_reader(id);
                    topic.record(queue, journal);
                }
            }
        } else if letters > 0 {
            return Err(QueueError::HasDeadLetters(letters));
        } else {
            router.dispatchers.remove(&dispatcher.definition);
            dispatching.apply_dispatcher_end(id);
            journal.append(&Record::Dispatch(DispatchChange::DispatcherEnded(id)));
        }
        if has_dropped {
            tracing::warn!(dispatcher = ?name, "dropping suspended checkpoints, and what waited behind them");
            self.state.cx.note_dropped(Offset::ZERO);
        }
        Ok(self.receipt())
    }

    /// Every dispatcher that the log knows, oldest first. This takes time in proportion to the
    /// number of topics.
    pub fn dispatchers(&self) -> Vec<DispatcherStatus> {
        let Dispatching { dispatchers, topics, dead_letters, .. } = &self.state.dispatching;
        let mut all = BTreeMap::new();
        for dispatcher in dispatchers.iter() {
            let mut status = dispatcher.status.clone();
            status.name = dispatcher.definition.name.clone();
            status.dead_letters = dead_letters.count(Letters::Dispatcher(&status.name));
            status.is_running = dispatcher.is_running();
            all.insert(dispatcher.id(), status);
        }
        for topic in topics.iter() {
            for (id, reader) in topic.readers() {
                let Some(status) = all.get_mut(&id) else { continue };
                status.topics += 1;
                status.topics_behind += u64::from(reader.checkpoint() < topic.end());
                status.topics_failing += u64::from(reader.failures > 0);
                status.topics_suspended += u64::from(reader.activity == Activity::Suspended);
            }
        }
        for (dispatcher, status) in dispatchers.iter().zip(all.values_mut()) {
            dispatcher.complete(status, &self.state.cx);
        }
        all.into_values().collect()
    }

    /// Leases the next topics that have messages to send, if the dispatcher's concurrency allows.
    pub fn poll_lease(&mut self, dispatcher: DispatcherId) -> Option<Lease> {
        self.state.dispatching.poll_lease(&self.state.cx, dispatcher)
    }

    /// Ends a turn. By `answer`, its messages are finished, retried or made dead letters.
    pub fn finish(&mut self, turn: Turn, answer: Answer) {
        self.state.dispatching.finish(&mut self.state.cx, turn, answer);
    }

    /// The name of every bridge that has run on this store.
    pub fn bridges(&self) -> Vec<String> {
        self.state.dispatching.bridges.names().map(Into::into).collect()
    }

    /// The default lane of the bridge called `name`, or with a name from [`lane_id`](super::lane_id)
    /// another of its lanes, whether or not it has run.
    pub fn bridge<'b>(&'b mut self, name: &'b str) -> BridgeSession<'b> {
        BridgeSession::new(self.state, name)
    }

    /// The names for [`Letters::Dispatcher`]: each dispatcher's, each bridge's client id,
    /// [`SKIPPED`] and [`FORBIDDEN`].
    pub fn letter_owners(&self) -> Vec<String> {
        let Dispatching { dispatchers, bridges, .. } = &self.state.dispatching;
        let dispatchers = dispatchers.iter().map(|dispatcher| dispatcher.definition.name.clone());
        dispatchers
            .chain(bridges.names().map(bridge_client_id))
            .chain([SKIPPED, FORBIDDEN].map(Into::into))
            .collect()
    }

    /// Notes that a handler takes this dead-letter queue's letters from now on.
    pub fn register_letter_queue(&mut self, name: &str) {
        self.state.dispatching.dead_letters.register_queue(&mut self.state.cx.journal, name);
    }

    /// Notes that the queue has no handler any more. It keeps its letters.
    pub fn unregister_letter_queue(&mut self, name: &str) {
        self.state.dispatching.dead_letters.unregister_queue(name);
    }

    /// The dead-letter queues that are running or hold letters, by name.
    pub fn letter_queues(&self) -> Vec<LetterQueueStatus> {
        self.state.dispatching.dead_letters.queues(&self.letter_owners())
    }

    /// An upper bound on the ids now in a list, below every future id. `None` if the list is empty.
    pub fn last_letter_id(&self, letters: Letters<'_>) -> Option<u64> {
        match letters {
            Letters::Dispatcher(FORBIDDEN) => self.state.dispatching.forbidden.last_id(),
            _ => self.state.dispatching.dead_letters.last_id(letters),
        }
    }

    /// How many letters a list has, counting any that are not durable yet.
    pub fn count_letters(&self, letters: Letters<'_>) -> u64 {
        match letters {
            Letters::Dispatcher(FORBIDDEN) => self.state.dispatching.forbidden.count(),
            _ => self.state.dispatching.dead_letters.count(letters),
        }
    }

    /// A read of a list's first durable letters whose ids are in `ids`: at most `limit`, and fewer
    /// if they are large.
    pub fn read_letters(&self, letters: Letters<'_>, ids: Range<u64>, limit: usize) -> LettersRead {
        let (dispatching, durable) = (&self.state.dispatching, self.state.cx.journal.durable());
        match letters {
            Letters::Dispatcher(FORBIDDEN) => {
                LettersRead::of_forbidden(&dispatching.forbidden, ids, limit, durable)
            }
            _ => dispatching.dead_letters.read(letters, ids, limit, durable),
        }
    }

    /// Removes a page's letters from the list it was read from. Returns how many were still in it.
    pub fn remove_letters(&mut self, page: &LettersPage) -> usize {
        if page.is_of_forbidden() {
            self.state.cx.note_passed(&page.page);
            let offsets = page.page.messages().map(|(offset, _)| offset);
            return self.state.dispatching.forbidden.remove(&mut self.state.cx.journal, offsets);
        }
        self.take_letters(page).len()
    }

    /// As [`remove_letters`](Self::remove_letters), and queues each letter again for its own
    /// reader alone. Letters from a dead-letter queue leave their owners' lists too.
    ///
    /// A forbidden publish is published if the ACL now allows it, and otherwise stays in its list.
    pub fn replay_letters(&mut self, page: &LettersPage) -> Result<usize, QueueError> {
        if page.is_of_forbidden() {
            return forbidden::replay(self.state, self.scratch, page);
        }
        for (offset, (letter, _)) in page.stored() {
            if let Some(skipped) = skipped::letter_at(page, offset) {
                skipped::reader_of(self.state, &skipped)?;
                continue;
            }
            match letter.dispatcher.strip_prefix(BRIDGE_PREFIX) {
                Some(name) if !self.bridge(name).takes_replays() => {
                    return Err(QueueError::NoBridgeSession);
                }
                None if self.state.dispatching.dispatchers.find(letter.dispatcher).is_none() => {
                    return Err(QueueError::DroppedDispatcher(letter.dispatcher.into()));
                }
                _ => {}
            }
        }
        let bytes = page.page.records().map(|record| record.as_bytes().len()).sum();
        if !self.state.cx.capacity.admit(&self.state.cx.journal, bytes) {
            return Err(QueueError::Full);
        }
        let letters = self.take_letters(page);
        let State { cx, dispatching, .. } = &mut *self.state;
        dispatching.dead_letters.remove_from_owners(&mut cx.journal, &letters);
        for (offset, (letter, properties)) in &letters {
            if let Some(skipped) = skipped::letter_at(page, *offset) {
                skipped::replay(self.state, &skipped);
                continue;
            }
            if let Some(name) = letter.dispatcher.strip_prefix(BRIDGE_PREFIX) {
                self.bridge(name).replay(letter, *properties);
                continue;
            }
            let State { cx, dispatching, .. } = &mut *self.state;
            let journal = &mut cx.journal;
            let dispatcher =
                dispatching.dispatchers.find(letter.dispatcher).expect("it was found above");
            let queue = dispatcher.definition.replay_queue();
            if dispatching.topics.get(queue).is_none_or(|topic| topic.readers().next().is_none()) {
                let reader = (dispatcher.id(), dispatcher.is_running());
                dispatching.topics.open(journal, queue, None, [reader].into_iter());
            }
            let message = Message::plain(letter.topic, letter.payload);
            let mut stored = page.message_at(*offset).unwrap_or(StoredMessage::plain(message));
            // A stored message with this flag is its topic's retained message.
            stored.message.retain = false;
            let offset = journal.append_to(&[queue], &Record::Message(stored));
            dispatching.add_message(queue, offset, &stored, None);
        }
        // In the batch that takes the letters from their list, so that a crash cannot lose them.
        self.state.sessions.record_progress(&mut self.state.cx.journal);
        Ok(letters.len())
    }

    /// How far an earlier [`import`](Self::import) read the source of `topic`.
    pub fn import_mark(&self, topic: Topic<'_>) -> Option<ImportMark> {
        self.state.dispatching.imports.get(topic)
    }

    /// Adds another system's messages to a topic queue, atomically with their checkpoints and
    /// import mark. `seed` must be random.
    pub fn import(&mut self, import: &Import<'_>, seed: u64) {
        let (State { cx, dispatching, router, .. }, mut matching) = (&mut *self.state, Vec::new());
        router.dispatchers.collect(import.topic, &mut matching);
        dispatching.import(cx, import, &matching, seed);
    }

    /// Starts collecting events. Drain them with [`poll_event`](Self::poll_event) after each batch.
    pub fn enable_events(&mut self) {
        self.state.dispatching.events.get_or_insert_default();
    }

    /// The next event that has become durable.
    pub fn poll_event(&mut self) -> Option<Event> {
        let (events, durable) =
            (self.state.dispatching.events.as_mut()?, self.state.cx.journal.durable());
        events.pop_front_if(|(offset, _)| *offset < durable).map(|(_, event)| event)
    }

    fn take_letters<'p>(&mut self, page: &'p LettersPage) -> Vec<(Offset, Letter<'p>)> {
        for damage in &page.page.damage {
            report_damage(&mut self.state.cx.stats, damage, "a dead letter");
        }
        self.state.cx.note_passed(&page.page);
        self.state.dispatching.dead_letters.remove(&mut self.state.cx.journal, page)
    }
}

impl fmt::Debug for Queues<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queues").finish_non_exhaustive()
    }
}
