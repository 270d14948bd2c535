//! Retained messages: listing their topics, and reading one outside the broker's lock.

use std::time::SystemTime;

use mqtt_codec::{Filter, PropertiesBuf, QoS, Topic, TopicBuf};
use segment_store::Offset;

use super::{Admin, Listing, MAX_ITEMS};
use crate::dispatch::Receipt;
use crate::ids::RETAINED_QUEUE;
use crate::log::{Persistence, Query, Result};
use crate::mqtt::State;
use crate::subscription::RetainedCursor;

/// Which topics to list.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Topics<'a> {
    /// The topics that a subscription to this filter would match.
    Matching(Filter<'a>),
    /// The topics that start with this text. Empty text matches all, including `$` topics.
    StartingWith(&'a str),
}

/// A read of one retained message, from [`Admin::read_retained`].
#[derive(Debug, Clone)]
pub struct RetainedRead {
    offset: Offset,
    expires_at: Option<SystemTime>,
    receipt: Receipt,
}

/// The last message that was retained on a topic.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct RetainedMessage {
    /// The QoS that the message was published at.
    pub qos: QoS,
    /// The payload.
    pub payload: Vec<u8>,
    /// The MQTT 5 properties that are forwarded to subscribers.
    pub properties: PropertiesBuf,
    /// When the message expires, if ever.
    pub expires_at: Option<SystemTime>,
}

impl Admin<'_> {
    /// The topics that have a retained message, in order, from the first past `after`.
    pub fn retained(
        &self,
        topics: Topics<'_>,
        after: Option<Topic<'_>>,
        limit: usize,
    ) -> Listing<TopicBuf, TopicBuf> {
        let State { cx, retained, .. } = &*self.state;
        let (after, now) = (after.map(Topic::to_buf), cx.clock.now());
        let limit = limit.clamp(1, MAX_ITEMS);
        let step = match topics {
            Topics::Matching(filter) => {
                let filter = filter.shared().map_or(filter, |(_, inner)| inner);
                let cursor = RetainedCursor { as_of: Offset::MAX, after };
                retained.step(filter, &cursor, limit, now)
            }
            Topics::StartingWith(prefix) => {
                retained.step_within(prefix, after.as_ref(), limit, now)
            }
        };
        let items = step.messages.into_iter().map(|(topic, _)| topic).collect();
        Listing { items, next: step.resume_after }
    }

    /// A read of a topic's retained message, if it has one.
    pub fn read_retained(&mut self, topic: Topic<'_>) -> Option<RetainedRead> {
        let State { cx, retained, .. } = &mut *self.state;
        let receipt = Receipt::new(cx);
        let message = retained.get(topic, cx.clock.now())?;
        let expires_at = message.expires_at.map(|at| cx.clock.wall_at(at));
        Some(RetainedRead { offset: message.offset, expires_at, receipt })
    }
}

impl RetainedMessage {
    /// As [`Message::properties_json`](super::Message::properties_json).
    pub fn properties_json(&self) -> String {
        super::message::properties_json(&self.properties)
    }
}

impl RetainedRead {
    /// A number that differs for each message that the topic has had.
    pub fn id(&self) -> u64 {
        self.offset.get()
    }

    /// Wait until this receipt is durable before [`run`](Self::run), or the message may be missed.
    pub fn receipt(&self) -> Receipt {
        self.receipt
    }

    /// Does the read, which may wait for the disk. Returns `None` if the message is damaged, or has
    /// been replaced and reclaimed meanwhile.
    pub fn run(self, persistence: &dyn Persistence) -> Result<Option<RetainedMessage>> {
        let page = Query::Each(vec![(RETAINED_QUEUE, self.offset)]).run(persistence)?;
        Ok(page.messages().find_map(|(_, logged)| logged).map(|logged| {
            let (message, mut properties) = (logged.stored.message, PropertiesBuf::new());
            properties.extend_from(message.properties);
            let (qos, payload) = (message.qos, message.payload.into());
            RetainedMessage { qos, payload, properties, expires_at: self.expires_at }
        }))
    }
}
