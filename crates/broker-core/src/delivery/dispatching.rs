//! The state of topic queues, dispatchers, dead letters and bridges, behind [`crate::dispatch`].

pub(super) mod answer;
pub(super) mod bridge;
pub(super) mod dead_letter;
pub(super) mod dispatcher;
pub(super) mod forbidden;
mod health;
pub(super) mod import;
pub(super) mod lease;
pub(super) mod provenance;
mod retention;
mod schedule;
pub(super) mod topic_queue;

use std::collections::VecDeque;
use std::time::Duration;

use mqtt_codec::{Topic, TopicBuf};
use segment_store::{Offset, Pins, QueueId};

use self::bridge::Bridges;
use self::dead_letter::DeadLetters;
use self::dispatcher::{Dispatcher, Dispatchers};
use self::forbidden::Forbidden;
use self::import::Imports;
use self::provenance::Provenances;
use self::topic_queue::{Activity, TopicQueues};
use crate::ids::DispatcherId;
use crate::log::{DispatchChange, Journal, Origin, Record, Retention, StoredMessage};
use crate::reader::Reader;

/// Something that has happened to a topic queue, and is durable.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A topic's queue was created, for its first message or its first since the queue ran empty.
    TopicQueueInitialized(TopicBuf),
    /// A message entered a topic's queue.
    MessageArrived(TopicBuf),
}

#[derive(Debug, Default)]
pub(crate) struct Dispatching {
    pub(crate) topics: TopicQueues,
    pub(crate) dispatchers: Dispatchers,
    pub(crate) bridges: Bridges,
    pub(crate) dead_letters: DeadLetters,
    pub(crate) forbidden: Forbidden,
    pub(crate) retention: Retention,
    pub(crate) imports: Imports,
    pub(crate) provenances: Provenances,
    /// Events, each with the offset that must be durable first. `None` until events are enabled.
    pub(crate) events: Option<VecDeque<(Offset, Event)>>,
}

impl Dispatching {
    pub(crate) fn has_queue(&self, topic: Topic<'_>) -> bool {
        self.topics.get(topic_queue::queue_of(topic)).is_some()
    }

    pub(crate) fn dispatcher_name(&self, id: DispatcherId) -> &str {
        self.dispatchers.get(id).map_or("", |dispatcher| &dispatcher.definition.name)
    }

    /// Opens the queue of `topic` if it has none, for the message that is to be appended next.
    pub(crate) fn open_queue(
        &mut self,
        journal: &mut Journal,
        topic: Topic<'_>,
        matching: &[DispatcherId],
    ) -> QueueId {
        let queue = topic_queue::queue_of(topic);
        if self.topics.get(queue).is_none() {
            let topic = topic.to_buf();
            let is_running = |id| self.dispatchers.get(id).is_some_and(Dispatcher::is_running);
            let readers = matching.iter().map(|&id| (id, is_running(id)));
            self.topics.open(journal, queue, Some(topic.clone()), readers);
            self.announce(journal.next_offset(), Event::TopicQueueInitialized(topic));
        }
        queue
    }

    /// Accounts for a message appended to `queue`, and schedules the dispatchers that read it.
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
        // A record lists its topic queue last. If that is unknown, the snapshot has it further on.
        let is_known = |queue: &QueueId| self.topics.get(*queue).is_some();
        let is_posted = matches!(stored.origin, Origin::Posted(_));
        if let Some(queue) = raw.queues().last().filter(|queue| is_posted || is_known(queue)) {
            self.add_message(queue, raw.offset(), stored, retention);
        }
    }

    pub(crate) fn replay(&mut self, raw: segment_store::Record<'_>, change: DispatchChange<'_>) {
        match change {
            DispatchChange::Topic(progress) => _ = self.topics.insert(progress),
            DispatchChange::TopicEnded(queue) => self.topics.apply_end(queue),
            DispatchChange::Dispatcher(definition) => self.dispatchers.apply(definition),
            DispatchChange::DispatcherEnded(id) => self.apply_dispatcher_end(id),
            DispatchChange::DeadLetter(_) | DispatchChange::DeadMessage(_) => {
                self.dead_letters.add(raw.queues(), raw.offset())
            }
            DispatchChange::Letters(queue, list) => self.dead_letters.apply(queue, list),
            DispatchChange::Retention(retention) => self.retention = retention,
            DispatchChange::Rewinding(id, rewind) => self.dispatchers.apply_rewind(id, rewind),
            DispatchChange::Imported(topic, mark) => self.imports.apply(topic, mark),
        }
    }

    pub(crate) fn readers_at(&self, index: usize) -> impl Iterator<Item = (DispatcherId, QueueId)> {
        let topic = self.topics.at(index).into_iter();
        topic.flat_map(|(queue, topic)| topic.readers().map(move |(id, _)| (id, queue)))
    }

    pub(crate) fn reader(&mut self, id: DispatcherId, queue: QueueId) -> Option<&mut Reader> {
        Some(&mut self.topics.get_mut(queue)?.reader(id)?.reader)
    }

    /// Resets the NACK count of a dispatcher whose oldest messages in `queue` were dropped.
    pub(crate) fn note_skipped(&mut self, id: DispatcherId, queue: QueueId) {
        if let Some(reader) = self.topics.get_mut(queue).and_then(|topic| topic.reader(id)) {
            (reader.nacks, reader.suspects) = (0, 0);
            self.topics.note_progress(queue);
        }
    }

    pub(crate) fn find_dispatcher(&self, name: &str) -> Option<DispatcherId> {
        self.dispatchers.find(name).map(|dispatcher| dispatcher.id())
    }

    /// The topic queues in which a dispatcher has a checkpoint but is not dispatching.
    pub(crate) fn suspended_queues(&mut self, id: DispatcherId) -> Vec<QueueId> {
        let suspended = self.topics.iter_mut().filter_map(|(queue, topic)| {
            (topic.reader(id)?.activity == Activity::Suspended).then_some(queue)
        });
        suspended.collect()
    }

    /// Writes all but the topic queues and import marks to a snapshot. Returns the number of
    /// indices to pass to [`Self::write_snapshot`] for those.
    pub(crate) fn begin_snapshot(&self, journal: &mut Journal, pins: &mut Pins) -> usize {
        self.dispatchers.write_snapshot(journal);
        self.provenances.write_snapshot(journal);
        self.bridges.write_snapshot(journal);
        self.dead_letters.write_snapshot(journal, pins);
        self.forbidden.write_snapshot(journal, pins);
        if self.retention != Retention::default() {
            record(journal, DispatchChange::Retention(self.retention.clone()));
        }
        self.topics.len().max(self.imports.len())
    }

    /// Writes the topic queue and import mark at `index` to a snapshot. Indices must descend.
    pub(crate) fn write_snapshot(&mut self, index: usize, journal: &mut Journal, pins: &mut Pins) {
        self.topics.write_snapshot(index, self.retention.horizon, journal, pins);
        self.imports.write_snapshot(index, journal);
    }

    pub(crate) fn apply_dispatcher_end(&mut self, id: DispatcherId) {
        self.dispatchers.remove(id);
        self.provenances.remove(id);
        self.topics.iter_mut().for_each(|(_, topic)| topic.remove_reader(id));
    }

    fn announce(&mut self, offset: Offset, event: Event) {
        if let Some(events) = &mut self.events {
            events.push_back((offset, event));
        }
    }
}

pub(super) fn record(journal: &mut Journal, change: DispatchChange<'_>) {
    journal.append(&Record::Dispatch(change));
}
