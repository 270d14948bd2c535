//! A dispatcher's messages as users see them, and publishing what a transform makes of one.

use mqtt_codec::{QoS, Topic};

use super::Message;
use crate::delivery::Turn;
use crate::dispatch::{QueueError, Queues};
use crate::ids::DispatcherId;
use crate::log::Origin;
use crate::mqtt::{self, Publisher};

impl Turn {
    /// Copies of the messages to send, in the order of [`dispatches`](Self::dispatches), each with
    /// the id of its queue. Each topic has a queue, and so have the replayed dead letters.
    pub fn messages(&self) -> impl Iterator<Item = (u64, Message)> {
        let copy = |logged| Message::new(logged, &self.calendar);
        self.logged().map(move |(queue, logged)| (queue.get(), copy(logged)))
    }
}

impl Queues<'_> {
    /// Whether a client could publish this message here, and so a dispatcher may.
    pub fn check_output(
        &self,
        topic: Topic<'_>,
        payload: &[u8],
        qos: QoS,
    ) -> Result<(), QueueError> {
        // The topic's length takes two bytes of a PUBLISH, and so does a packet id.
        let framing_bytes = if qos == QoS::AtMostOnce { 2 } else { 4 };
        let packet_bytes = framing_bytes + topic.as_str().len() + payload.len();
        if packet_bytes > self.state.cx.settings.max_packet_bytes {
            return Err(QueueError::PacketTooLarge);
        }
        self.check_topic(topic)
    }

    /// Stores and publishes a message that `dispatcher` has made from `source`. No ACL applies.
    ///
    /// The message records each dispatcher that it has passed, and none of those takes it again. So
    /// a loop is cut, whatever its length. The message precedes the checkpoint of `source` in the
    /// log, so a crash cannot lose it.
    ///
    /// A QoS 0 message is never refused for lack of room. It goes to the subscribers that are
    /// online, so a retry would repeat it.
    pub fn republish(
        &mut self,
        dispatcher: DispatcherId,
        source: &Message,
        topic: Topic<'_>,
        payload: &[u8],
        qos: QoS,
        retain: bool,
    ) -> Result<(), QueueError> {
        self.check_output(topic, payload, qos)?;
        let path = Origin::extend_path(&source.path, dispatcher).ok_or(QueueError::TooManyHops)?;
        let message = crate::message::Message::plain(topic, payload);
        let message = crate::message::Message { qos, retain, ..message };
        let publisher = Publisher::Dispatcher(&path);
        let routed = mqtt::route(self.state, &mut self.scratch.route, message, publisher);
        routed.map(drop).map_err(|_| QueueError::Full)
    }
}
