//! Retained messages: listing their topics, and reading one outside the broker's lock.

use std::time::SystemTime;

use mqtt_codec::{Filter, PropertiesBuf, QoS, Topic, TopicBuf};
use segment_store::Offset;

use super::Listing;
use crate::context::Context;
use crate::dispatch::Receipt;
use crate::ids::RETAINED_QUEUE;
use crate::log::{Persistence, PersistenceError, Query};
use crate::routing::Retained;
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

/// A read of one retained message, from [`Admin::read_retained`](super::Admin::read_retained).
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

impl Topics<'_> {
    pub(super) fn list(
        self,
        cx: &Context,
        retained: &Retained,
        after: Option<Topic<'_>>,
        limit: usize,
    ) -> Listing<TopicBuf, TopicBuf> {
        let (after, now) = (after.map(Topic::to_buf), cx.clock.now());
        let step = match self {
            Self::Matching(filter) => {
                let filter = filter.shared().map_or(filter, |(_, inner)| inner);
                let cursor = RetainedCursor { as_of: Offset::MAX, after };
                retained.step(filter, &cursor, limit, now)
            }
            Self::StartingWith(prefix) => retained.step_within(prefix, after.as_ref(), limit, now),
        };
        let items = step.messages.into_iter().map(|(topic, _)| topic).collect();
        Listing { items, next: step.resume_after }
    }
}

impl RetainedRead {
    pub(super) fn new(
        cx: &Context,
        retained: &Retained,
        topic: Topic<'_>,
        receipt: Receipt,
    ) -> Option<Self> {
        let message = retained.get(topic, cx.clock.now())?;
        let expires_at = message.expires_at.map(|at| cx.clock.wall_at(at));
        Some(Self { offset: message.offset, expires_at, receipt })
    }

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
    pub fn run(
        self,
        persistence: &dyn Persistence,
    ) -> Result<Option<RetainedMessage>, PersistenceError> {
        let page = Query::Each(vec![(RETAINED_QUEUE, self.offset)]).run(persistence)?;
        Ok(page.messages().find_map(|(_, logged)| logged).map(|logged| {
            let (message, mut properties) = (logged.stored.message, PropertiesBuf::new());
            properties.extend_from(message.properties);
            let (qos, payload) = (message.qos, message.payload.into());
            RetainedMessage { qos, payload, properties, expires_at: self.expires_at }
        }))
    }
}
