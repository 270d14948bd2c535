//! Topic queues, the dispatchers that read them, dead letters, and what bridges keep.
//!
//! A topic queue holds every message that was posted to its topic, and every MQTT message on it
//! that a dispatcher matches. A dispatcher has a checkpoint in each queue that it matches, and one
//! message of each under way at most. This module decides what is sent, and when it is sent again.
//! Sending is the driver's job:
//!
//! 1. [`Queues::poll_lease`] gives a topic's turn to the driver.
//! 2. [`Lease::read`] brings its next message from the log.
//! 3. [`Queues::finish`] takes the consumer's answer.
//!
//! It is hidden, so any release may change it, except for [`DeadLetter`] and [`Start`], which
//! `broker-server` exports.

mod bridge;
mod dead_letter;
mod dispatcher;
mod forbidden;
mod import;
mod lease;
mod pattern;
mod queues;
mod retention;
mod topic_queue;

use std::collections::VecDeque;
use std::time::Duration;

use mqtt_codec::{Topic, TopicBuf};
use segment_store::{Offset, Pins, QueueId};

pub(crate) use self::bridge::BridgeChange;
pub use self::bridge::{
    BRIDGE_PREFIX, BridgeSession, FarSession, Markers, Prefixes, Rejection, Token,
    bridge_client_id, is_incoming_replay, open_replay,
};
use self::dead_letter::DeadLetters;
pub use self::dead_letter::{DeadLetter, LetterQueueStatus, Letters, LettersPage, LettersRead};
pub(crate) use self::dead_letter::{LetterList, StoredLetter};
pub(crate) use self::dispatcher::Definition;
use self::dispatcher::Dispatchers;
pub use self::dispatcher::{DispatcherId, DispatcherSettings, DispatcherStatus, Start};
pub use self::forbidden::FORBIDDEN;
pub(crate) use self::forbidden::{ForbiddenChange, ForbiddenLetter, ListedLetter, keep_forbidden};
pub use self::import::{Import, ImportMark};
pub use self::lease::{Answer, Dispatch, Lease, Turn};
pub use self::pattern::Pattern;
pub use self::queues::{QueueError, Queues, Receipt};
pub(crate) use self::retention::{Period, Retention};
use self::topic_queue::TopicQueues;
pub(crate) use self::topic_queue::{Checkpoint, TopicProgress};
use crate::audit::Tally;
use crate::journal::Journal;
use crate::record::{Origin, Record, StoredMessage};
use crate::time::Timestamp;

/// Something that has happened to a topic queue, and is durable.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A topic got a queue, with its first message or its first since the queue ran empty.
    TopicQueueInitialized(TopicBuf),
    /// A message entered a topic's queue.
    MessageArrived(TopicBuf),
}

/// The state of all this.
#[derive(Debug, Default)]
pub(crate) struct Dispatching {
    topics: TopicQueues,
    dispatchers: Dispatchers,
    bridges: bridge::Bridges,
    dead_letters: DeadLetters,
    forbidden: forbidden::Forbidden,
    retention: Retention,
    imports: import::Imports,
    /// With the offset that each waits for. None until somebody asks for them.
    events: Option<VecDeque<(Offset, Event)>>,
}

impl Dispatching {
    pub(crate) fn topic_count(&self) -> usize {
        self.topics.len()
    }

    /// Whether any dispatcher, running or not, takes MQTT messages on `topic`.
    #[inline]
    pub(crate) fn wants(&self, topic: Topic<'_>) -> bool {
        self.dispatchers.matching(topic).next().is_some()
    }

    /// The dispatchers that take messages on `topic`.
    pub(crate) fn wanting(&self, topic: Topic<'_>) -> impl Iterator<Item = DispatcherId> {
        self.dispatchers.matching(topic).map(|dispatcher| dispatcher.id())
    }

    pub(crate) fn has_queue(&self, topic: Topic<'_>) -> bool {
        self.topics.get(topic_queue::queue_of(topic)).is_some()
    }

    /// About what the topic queues take of the heap.
    pub(crate) fn memory_bytes(&self) -> usize {
        self.topics.memory_bytes()
    }

    pub(crate) fn dispatcher_name(&self, id: DispatcherId) -> &str {
        let dispatcher = self.dispatchers.iter().find(|dispatcher| dispatcher.id() == id);
        dispatcher.map_or("", |dispatcher| &dispatcher.definition.name)
    }

    /// Opens the queue of `topic` if it has none, for the message that is to be appended next.
    pub(crate) fn open_queue(&mut self, journal: &mut Journal, topic: Topic<'_>) -> QueueId {
        let queue = topic_queue::queue_of(topic);
        if self.topics.get(queue).is_none() {
            let topic = topic.to_buf();
            let readers = self.dispatchers.matching(topic.as_topic());
            let readers = readers.map(|dispatcher| (dispatcher.id(), dispatcher.is_running()));
            self.topics.open(journal, queue, Some(topic.clone()), readers);
            self.announce(journal.next_offset(), Event::TopicQueueInitialized(topic));
        }
        queue
    }

    /// A message has been appended to `queue`.
    pub(crate) fn add_message(
        &mut self,
        queue: QueueId,
        offset: Offset,
        stored: &StoredMessage<'_>,
        retention: Option<Duration>,
    ) {
        let posted_at = if let Origin::Posted(at) = stored.origin { Some(at) } else { None };
        if let Some(at) = posted_at {
            self.retention.add(offset, at, stored.message.payload.len() as u64, retention);
        }
        let Some(topic) = self.topics.get_mut(queue) else { return };
        topic.add(offset, posted_at.is_some());
        for dispatcher in topic.wake_readers() {
            self.dispatchers.schedule(dispatcher, queue, offset.next());
        }
        if let Some(name) = self.events.as_ref().and(topic.name()).cloned() {
            self.announce(offset, Event::MessageArrived(name));
        }
    }

    /// Applies a replayed message to whichever topic queue it names.
    pub(crate) fn replay_message(
        &mut self,
        raw: segment_store::Record<'_>,
        stored: &StoredMessage<'_>,
        retention: Option<Duration>,
    ) {
        // A topic queue comes last, and a snapshot that has yet to restate it will cover this.
        let is_known = |queue: &QueueId| self.topics.get(*queue).is_some();
        let is_posted = matches!(stored.origin, Origin::Posted(_));
        if let Some(queue) = raw.queues().last().filter(|queue| is_posted || is_known(queue)) {
            self.add_message(queue, raw.offset(), stored, retention);
        }
    }

    pub(crate) fn replay(&mut self, raw: segment_store::Record<'_>, change: Change<'_>) {
        match change {
            Change::Topic(progress) => self.topics.apply(progress),
            Change::TopicEnded(queue) => self.topics.apply_end(queue),
            Change::Dispatcher(definition) => self.dispatchers.apply(definition),
            Change::DispatcherEnded(id) => self.apply_dispatcher_end(id),
            Change::DeadLetter(_) => self.dead_letters.add(raw.queues(), raw.offset()),
            Change::Letters(queue, list) => self.dead_letters.apply(queue, list),
            Change::Retention(retention) => self.retention = retention,
            Change::Imported(topic, mark) => self.imports.apply(topic, mark),
        }
    }

    pub(crate) fn replay_queue_name(&mut self, name: &str) {
        self.dead_letters.apply_queue_name(name);
    }

    pub(crate) fn replay_forbidden(&mut self, offset: Offset, change: &ForbiddenChange<'_>) {
        self.forbidden.apply(offset, change);
    }

    pub(crate) fn replay_bridge(
        &mut self,
        raw: segment_store::Record<'_>,
        change: BridgeChange<'_>,
    ) {
        match change {
            BridgeChange::DeadLetter(..) => self.dead_letters.add(raw.queues(), raw.offset()),
            change => self.bridges.apply(change),
        }
    }

    /// Lets go of the posts that have passed `retention`. Returns how many, and where they began.
    pub(crate) fn expire(
        &mut self,
        now: Timestamp,
        retention: Option<Duration>,
    ) -> Option<(u64, Offset)> {
        self.retention.expire(now, retention?)
    }

    /// As [`Self::expire`], for all but the newest `max_bytes` of posts.
    pub(crate) fn cut_retention(&mut self, max_bytes: u64) -> Option<(u64, Offset)> {
        self.retention.cut(max_bytes)
    }

    pub(crate) fn retained_post_bytes(&self) -> u64 {
        self.retention.bytes()
    }

    pub(crate) fn topic_end(&self, queue: QueueId) -> Option<Offset> {
        self.topics.get(queue).map(|topic| topic.end())
    }

    /// The dispatchers that read the topic queue at `index`.
    pub(crate) fn readers_at(&self, index: usize) -> impl Iterator<Item = (DispatcherId, QueueId)> {
        let topic = self.topics.at(index).into_iter();
        topic.flat_map(|(queue, topic)| topic.readers().map(move |(id, _)| (id, queue)))
    }

    pub(crate) fn reader(
        &mut self,
        id: DispatcherId,
        queue: QueueId,
    ) -> Option<(Offset, &mut Tally)> {
        self.topics.get_mut(queue)?.reader(id).map(|reader| (reader.checkpoint, &mut reader.tally))
    }

    pub(crate) fn skip_to(&mut self, id: DispatcherId, queue: QueueId, end: Offset) {
        if let Some(reader) = self.topics.get_mut(queue).and_then(|topic| topic.reader(id)) {
            (reader.checkpoint, reader.nacks) = (reader.checkpoint.max(end), 0);
            self.topics.note_progress(queue);
        }
    }

    /// Moves a reader up to its first message, which leaves nothing to record.
    pub(crate) fn close_up(&mut self, id: DispatcherId, queue: QueueId, first: Offset) {
        if let Some(reader) = self.topics.get_mut(queue).and_then(|topic| topic.reader(id)) {
            reader.checkpoint = reader.checkpoint.max(first);
        }
    }

    pub(crate) fn find_dispatcher(&self, name: &str) -> Option<DispatcherId> {
        self.dispatchers.find(name).map(|dispatcher| dispatcher.id())
    }

    /// The topic queues in which a dispatcher only keeps its place.
    pub(crate) fn suspended_queues(&mut self, id: DispatcherId) -> Vec<QueueId> {
        let suspended = self.topics.iter_mut().filter_map(|(queue, topic)| {
            (topic.reader(id)?.activity == topic_queue::Activity::Suspended).then_some(queue)
        });
        suspended.collect()
    }

    /// A reader's dispatcher, and its topic unless it reads replayed dead letters.
    pub(crate) fn name_reader(
        &self,
        id: DispatcherId,
        queue: QueueId,
    ) -> (&str, Option<&TopicBuf>) {
        (self.dispatcher_name(id), self.topics.get(queue).and_then(|topic| topic.name()))
    }

    pub(crate) fn record_progress(&mut self, journal: &mut Journal) {
        self.topics.record_progress(journal);
    }

    /// Begins this state's part in a snapshot with all that is small. Returns how many more items
    /// there are for [`Self::restate`].
    pub(crate) fn begin_restating(&self, journal: &mut Journal, pins: &mut Pins) -> usize {
        self.dispatchers.restate(journal);
        self.bridges.restate(journal);
        self.dead_letters.restate(journal, pins);
        self.forbidden.restate(journal, pins);
        if !self.retention.is_unused() {
            record(journal, Change::Retention(self.retention.clone()));
        }
        self.topics.len().max(self.imports.len())
    }

    /// Restates the topic queue and the import mark at `index`. Indices must come in falling order.
    pub(crate) fn restate(&mut self, index: usize, journal: &mut Journal, pins: &mut Pins) {
        self.topics.restate(index, self.retention.horizon, journal, pins);
        self.imports.restate(index, journal);
    }

    fn apply_dispatcher_end(&mut self, id: DispatcherId) {
        self.dispatchers.remove(id);
        self.topics.iter_mut().for_each(|(_, topic)| topic.remove_reader(id));
    }

    fn announce(&mut self, offset: Offset, event: Event) {
        if let Some(events) = &mut self.events {
            events.push_back((offset, event));
        }
    }
}

/// What this part of the broker writes to the log, besides messages.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Change<'a> {
    Topic(TopicProgress),
    TopicEnded(QueueId),
    Dispatcher(Definition),
    DispatcherEnded(DispatcherId),
    /// In its dispatcher's list, and in that of each dead-letter queue attached.
    DeadLetter(StoredLetter<'a>),
    /// What is left of a list. Its `removed` offsets add to those already known.
    Letters(QueueId, LetterList),
    /// Only in a snapshot. Otherwise each post's own record has its time.
    Retention(Retention),
    Imported(Topic<'a>, ImportMark),
}

fn record(journal: &mut Journal, change: Change<'_>) {
    journal.append(&Record::Dispatch(change));
}

/// A queue that no filter or topic can name, since neither may contain a null.
fn private_queue(kind: &str, name: &str) -> QueueId {
    QueueId::named(&format!("\0{kind}\0{name}"))
}
