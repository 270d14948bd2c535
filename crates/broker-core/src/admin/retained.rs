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
    /// Those that a subscription to this filter would match.
    Matching(Filter<'a>),
    /// Those that start with this text. The empty text gives all, with those that start with `$`.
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
    /// The QoS that it was published at.
    pub qos: QoS,
    /// Its bytes.
    pub payload: Vec<u8>,
    /// The MQTT 5 properties that go to subscribers with it.
    pub properties: PropertiesBuf,
    /// When it expires, if ever.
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
        let items = step.found.into_iter().map(|(topic, _)| topic).collect();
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

    /// The message is in the log once this is durable, and may not be found before.
    pub fn receipt(&self) -> Receipt {
        self.receipt
    }

    /// Does the read, which may wait for the disk. Gives none if the message is damaged, or has been
    /// replaced and freed meanwhile.
    pub fn run(
        self,
        persistence: &dyn Persistence,
    ) -> Result<Option<RetainedMessage>, PersistenceError> {
        let page = Query::Each(vec![(RETAINED_QUEUE, self.offset)]).run(persistence)?;
        Ok(page.messages().find_map(|(_, found)| found).map(|found| {
            let (message, mut properties) = (found.stored.message, PropertiesBuf::new());
            properties.extend_from(message.properties);
            let (qos, payload) = (message.qos, message.payload.into());
            RetainedMessage { qos, payload, properties, expires_at: self.expires_at }
        }))
    }
}
