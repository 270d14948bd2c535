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
        self.check_topic(topic)?;
        let path = Origin::extend_path(&source.path, dispatcher).ok_or(QueueError::TooManyHops)?;
        let message = crate::message::Message::plain(topic, payload);
        let message = crate::message::Message { qos, retain, ..message };
        let publisher = Publisher::Dispatcher(&path);
        let routed = mqtt::route(self.state, &mut self.scratch.route, message, publisher);
        routed.map(drop).map_err(|_| QueueError::Full)
    }
}
