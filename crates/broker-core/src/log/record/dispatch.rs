//! The stored forms of topic queues, dispatchers and dead letters.

use std::collections::BTreeSet;
use std::ops::Range;

use mqtt_codec::{FilterBuf, QoS, Topic, TopicBuf};
use segment_store::{Offset, QueueId};

use super::history::Replay;
use super::{Origin, StoredMessage};
use crate::ids::{DispatcherId, private_queue};
use crate::message::Sender;
use crate::pattern::Pattern;
use crate::time::Timestamp;

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum DispatchChange<'a> {
    Topic(TopicProgress),
    TopicEnded(QueueId),
    Dispatcher(Definition),
    DispatcherEnded(DispatcherId),
    /// A dead letter in format version 1, which kept only the message's topic and payload.
    DeadLetter(StoredLetter<'a>),
    /// A dead letter, in its dispatcher's list and that of each attached dead-letter queue.
    DeadMessage(DeadMessage<'a>),
    /// The letters still in a dead-letter list. Its `removed` offsets add to those known.
    Letters(QueueId, LetterList),
    /// The ages of all posts. Only a snapshot has this, since each post's record has its own time.
    Retention(Retention),
    Imported(Topic<'a>, ImportMark),
    /// The part of the history in which a dispatcher's topics have yet to be looked for, if any.
    Rewinding(DispatcherId, Option<Replay>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct TopicProgress {
    pub(crate) queue: QueueId,
    /// The topic, or `None` for the queue of one dispatcher's replayed dead letters.
    pub(crate) name: Option<TopicBuf>,
    /// Messages below this may have been reclaimed.
    pub(crate) start: Offset,
    pub(crate) end: Offset,
    /// The offset after the last posted message, as opposed to one published over MQTT.
    pub(crate) posted_end: Offset,
    pub(crate) checkpoints: Vec<Checkpoint>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    pub(crate) dispatcher: DispatcherId,
    pub(crate) offset: Offset,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Definition {
    pub(crate) id: DispatcherId,
    pub(crate) name: String,
    /// A random number that makes this dispatcher's idempotency keys unique across all brokers.
    pub(crate) seed: u64,
    pub(crate) patterns: Vec<Pattern>,
    pub(crate) filters: Vec<FilterBuf>,
}

impl Definition {
    pub(crate) fn matches(&self, topic: Topic<'_>) -> bool {
        self.patterns.iter().any(|pattern| pattern.matches(topic.as_str()))
            || self.filters.iter().any(|filter| filter.as_filter().matches(topic))
    }

    /// The queue that the dispatcher's dead letters enter when they are replayed.
    pub(crate) fn replay_queue(&self) -> QueueId {
        private_queue("replayed", &self.name)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct StoredLetter<'a> {
    pub(crate) dispatcher: &'a str,
    pub(crate) cause: &'a str,
    pub(crate) attempts: u32,
    pub(crate) unix_ms: u64,
    pub(crate) topic: Topic<'a>,
    pub(crate) payload: &'a [u8],
}

/// A dispatcher's dead letter, with its message as a replay stores it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct DeadMessage<'a> {
    pub(crate) dispatcher: &'a str,
    pub(crate) cause: &'a str,
    pub(crate) attempts: u32,
    pub(crate) unix_ms: u64,
    pub(crate) stored: StoredMessage<'a>,
}

impl<'a> DeadMessage<'a> {
    /// Keeps the message's time, sender and properties, but not its expiry or any change of state.
    pub(crate) fn new(
        dispatcher: &'a str,
        cause: &'a str,
        attempts: u32,
        unix_ms: u64,
        mut stored: StoredMessage<'a>,
    ) -> Self {
        if let Origin::Posted(at) = stored.origin {
            stored.time = Some(at);
        }
        if stored.origin.path().is_empty() {
            stored.origin = Origin::Plain;
        }
        stored.message.expires_at = None;
        Self { dispatcher, cause, attempts, unix_ms, stored }
    }

    pub(crate) fn letter(self) -> StoredLetter<'a> {
        let Self { dispatcher, cause, attempts, unix_ms, stored } = self;
        let (topic, payload) = (stored.message.topic, stored.message.payload);
        StoredLetter { dispatcher, cause, attempts, unix_ms, topic, payload }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct LetterList {
    pub(crate) range: Range<Offset>,
    pub(crate) count: u64,
    /// Letters within the range that were taken out one by one.
    pub(crate) removed: BTreeSet<Offset>,
}

impl LetterList {
    pub(crate) fn has(&self, offset: Offset) -> bool {
        self.range.contains(&offset) && !self.removed.contains(&offset)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Retention {
    /// Every post below this offset has expired.
    pub(crate) horizon: Offset,
    pub(crate) periods: Vec<Period>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Period {
    pub(crate) ends_at: Timestamp,
    /// The offset after the period's last post.
    pub(crate) end: Offset,
    pub(crate) posts: u64,
    /// The total size of the posts' payloads.
    pub(crate) bytes: u64,
}

/// How far an import has read a topic's source. The broker stores this without interpreting it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(clippy::exhaustive_structs, reason = "its stored form is fixed")]
pub struct ImportMark {
    /// The source's own number for its next message.
    pub position: u64,
    /// A fingerprint by which the importer recognises the same source again.
    pub fingerprint: u64,
}

/// A change to the dead letters kept for publishes that the ACL forbade.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum ForbiddenChange<'a> {
    Letter(ForbiddenLetter<'a>),
    Removed(Vec<Offset>),
    /// Only in a snapshot: the letters of one user, or of anonymous clients.
    Listed(Option<&'a str>, Vec<ListedLetter>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct ForbiddenLetter<'a> {
    pub(crate) letter: StoredLetter<'a>,
    pub(crate) sender: Sender<'a>,
    pub(crate) qos: QoS,
    pub(crate) retain: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct ListedLetter {
    pub(crate) offset: Offset,
    pub(crate) bytes: u64,
}
