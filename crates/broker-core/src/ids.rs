//! The ids by which the parts of the broker refer to each other.

use mqtt_codec::{PacketId, Topic};
use segment_store::{Offset, QueueId};

/// The queue that every retained message is in. No filter's name hashes to it, in practice.
pub(crate) const RETAINED_QUEUE: QueueId = QueueId::new(0);
pub(crate) const PACKET_IDS: u64 = u16::MAX as u64;

/// Names a connection from [`Broker::accept`](crate::Broker::accept) until
/// [`Broker::release`](crate::Broker::release), after which it may name another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub(crate) u32);

impl ConnectionId {
    /// A small number that no other live connection has, to index the caller's tables.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Names a session in memory, until the session ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SessionId(pub(crate) u32);

/// Names a persistent session in the log: the offset of the record that opened it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct SessionNumber(pub(crate) Offset);

/// A delivery's number in its session.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Sequence(pub(crate) u64);

impl Sequence {
    /// The sequence number wrapped into a packet id, which is never zero [MQTT-2.3.1-1].
    pub(crate) fn packet_id(self) -> PacketId {
        PacketId::new((self.0 % PACKET_IDS) as u16 + 1).unwrap_or(PacketId::FIRST)
    }
}

/// Names a dispatcher, for as long as it is in the log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DispatcherId(pub(crate) Offset);

/// Names a reader of the log. A bridge reads through its session.
#[derive(Debug, Clone, Copy)]
pub(crate) enum ReaderId {
    Session(SessionId),
    Group(QueueId),
    /// A dispatcher, in one topic queue.
    Dispatcher(DispatcherId, QueueId),
}

/// The id of an internal queue. Its name has nulls, so no filter or topic shares it.
pub(crate) fn private_queue(kind: &str, name: &str) -> QueueId {
    QueueId::named(&format!("\0{kind}\0{name}"))
}

/// The queue through which the messages of one topic are found, in all histories.
#[inline]
pub(crate) fn history_topic_queue(topic: Topic<'_>) -> QueueId {
    history_queue_beside(QueueId::named(topic.as_str()))
}

/// As [`history_topic_queue`], from the queue of the filter that is just that topic.
#[inline]
pub(crate) fn history_queue_beside(exact: QueueId) -> QueueId {
    QueueId::new(exact.get() ^ 1)
}
