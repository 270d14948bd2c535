//! Bringing in another system's topic queues, with their checkpoints.
//!
//! Each run of messages is recorded along with a mark of how far its source has been read. So an
//! import that is repeated, or was cut short, goes on from there.

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use mqtt_codec::{Topic, TopicBuf};

use super::{Dispatching, record};
use crate::context::Context;
use crate::delivery::Activity;
use crate::ids::DispatcherId;
use crate::log::{DispatchChange, ImportMark, Journal, Origin, Record, StoredMessage};
use crate::message::Message;
use crate::reader::Reader;

/// Consecutive messages of one topic from another system.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Import<'a> {
    /// The topic of all the messages.
    pub topic: Topic<'a>,
    /// The payloads, oldest first.
    pub payloads: &'a [&'a [u8]],
    /// Each dispatcher with a checkpoint in the topic, and how many of `payloads` it has passed.
    pub checkpoints: &'a [(&'a str, usize)],
    /// How far the topic's source has been read, including these messages.
    pub mark: ImportMark,
}

impl<'a> Import<'a> {
    /// An import with no checkpoints.
    pub fn new(topic: Topic<'a>, payloads: &'a [&'a [u8]], mark: ImportMark) -> Self {
        Self { topic, payloads, checkpoints: &[], mark }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Imports(IndexMap<TopicBuf, ImportMark, RandomState>);

impl Imports {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn get(&self, topic: Topic<'_>) -> Option<ImportMark> {
        self.0.get(topic.as_str()).copied()
    }

    pub(crate) fn apply(&mut self, topic: Topic<'_>, mark: ImportMark) {
        self.0.insert(topic.to_buf(), mark);
    }

    pub(crate) fn write_snapshot(&self, index: usize, journal: &mut Journal) {
        if let Some((topic, mark)) = self.0.get_index(index) {
            record(journal, DispatchChange::Imported(topic.as_topic(), *mark));
        }
    }
}

impl Dispatching {
    /// Stores the messages as if posted now, but sends them to no MQTT subscriber.
    pub(crate) fn import(
        &mut self,
        cx: &mut Context,
        import: &Import<'_>,
        matching: &[DispatcherId],
        seed: u64,
    ) {
        let Context { journal, clock, settings, stats, .. } = cx;
        let Import { topic, payloads, checkpoints, mark } = *import;
        let mut readers = Vec::new();
        for &(name, passed) in checkpoints {
            let definition =
                self.dispatchers.definition(name, seed ^ journal.next_offset().get(), journal);
            self.dispatchers.define(journal, &definition);
            readers.push((definition.id, passed));
        }

        let queue = self.open_queue(journal, topic, matching);
        let old_end =
            self.topics.get(queue).map(|topic_queue| topic_queue.end()).unwrap_or_default();
        let (origin, mut ends) = (Origin::Posted(clock.now()), vec![old_end]);
        for &payload in payloads {
            let message = Message::plain(topic, payload);
            let stored = StoredMessage { origin, ..StoredMessage::plain(message) };
            let offset = journal.append_to(&[queue], &Record::Message(stored));
            self.add_message(queue, offset, &stored, settings.retention);
            stats.messages_stored += 1;
            ends.push(offset.next());
        }

        let topic_queue = self.topics.get_mut(queue).expect("it has just been opened");
        for (dispatcher, passed) in readers {
            let checkpoint = ends[passed.min(payloads.len())];
            match topic_queue.reader(dispatcher) {
                None => topic_queue.add_reader(dispatcher, checkpoint, Activity::Suspended),
                Some(reader)
                    if reader.activity == Activity::Suspended && reader.checkpoint() >= old_end =>
                {
                    reader.reader = Reader::behind(checkpoint);
                }
                // The dispatcher is active or still owed older messages, so it gets all of these.
                Some(_) => {}
            }
        }
        topic_queue.record(queue, journal);
        self.imports.apply(topic, mark);
        record(journal, DispatchChange::Imported(topic, mark));
    }
}
