//! Makes dead letters of incoming messages that this broker cannot accept.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use broker_core::dispatch::Rejection;
use mqtt_codec::{Properties, PropertiesBuf, Property, Topic, TopicBuf};

use super::{Commit, Context, Io, LetterError};

const RETRY: Duration = Duration::from_secs(1);

pub(super) struct Incoming {
    /// The topic on the remote broker.
    topic: TopicBuf,
    properties: PropertiesBuf,
    payload: Vec<u8>,
}

/// The messages that await a dead letter, each with its position in arrival order and its cause.
#[derive(Default)]
pub(super) struct Refused {
    waiting: VecDeque<(usize, Incoming, String)>,
    bytes: usize,
    pub(super) retry_at: Option<Instant>,
    dropped: u64,
    kept: u64,
}

impl Incoming {
    pub(super) fn new(topic: Topic<'_>, all: Properties<'_>, payload: &[u8]) -> Self {
        let mut properties = PropertiesBuf::new();
        for property in
            all.iter().filter(|property| !matches!(property, Property::MessageExpiryInterval(_)))
        {
            properties.push(property).expect("a decoded property has an encoding");
        }
        Self { topic: topic.to_buf(), properties, payload: payload.into() }
    }

    pub(super) fn len_bytes(&self) -> usize {
        let properties = self.properties.as_properties();
        self.topic.as_str().len() + properties.as_bytes().len() + self.payload.len()
    }
}

impl Refused {
    /// Queues a message for [`Self::next_done`]. Drops it and returns false if there is no room.
    pub(super) fn push(
        &mut self,
        cx: &mut Context<'_>,
        position: usize,
        message: Incoming,
        cause: String,
    ) -> bool {
        if self.retry_at.is_some() && self.bytes + message.len_bytes() > cx.held_bytes() {
            let cause = format!("{cause}, and storage has no room for a dead letter");
            self.count_drop(cx, message.topic.as_str(), &cause);
            return false;
        }
        self.bytes += message.len_bytes();
        self.waiting.push_back((position, message, cause));
        true
    }

    /// Makes a dead letter of the oldest message. Returns its position, and the commit that its
    /// acknowledgement must wait for.
    pub(super) fn next_done(
        &mut self,
        cx: &mut Context<'_>,
        io: &mut impl Io,
        now: Instant,
    ) -> Option<(usize, Commit)> {
        if self.retry_at.is_some_and(|at| at > now) {
            return None;
        }
        let (_, message, cause) = self.waiting.front()?;
        let (topic, properties) = (message.topic.as_topic(), message.properties.as_properties());
        let payload = &message.payload;
        let outcome =
            io.dead_letter_incoming(Rejection { topic, properties, payload, cause, attempts: 1 });
        if outcome == Err(LetterError::NoRoomYet) {
            if self.retry_at.replace(now + RETRY).is_none() {
                cx.warn("storage has no room for a dead letter yet".into());
            }
            return None;
        }
        let (position, message, cause) = self.waiting.pop_front()?;
        (self.bytes, self.retry_at) = (self.bytes - message.len_bytes(), None);
        let topic = message.topic.as_str();
        if let Err(obstacle) = outcome {
            self.count_drop(cx, topic, &format!("{cause}, and {obstacle}"));
            return Some((position, Commit::NONE));
        }
        self.kept += 1;
        if self.kept.is_power_of_two() {
            let so_far = self.kept;
            tracing::warn!(?topic, ?cause, so_far, "keeping an incoming message as a dead letter");
        }
        cx.counters.error = Some(format!("kept an incoming message as a dead letter: {cause}"));
        Some((position, io.commit()))
    }

    pub(super) fn count_drop(&mut self, cx: &mut Context<'_>, topic: &str, cause: &str) {
        (self.dropped, cx.counters.dropped) = (self.dropped + 1, cx.counters.dropped + 1);
        if self.dropped.is_power_of_two() {
            let so_far = self.dropped;
            tracing::warn!(?topic, ?cause, so_far, "dropping a message from the remote broker");
            cx.counters.error = Some(format!("dropped a message from the remote broker: {cause}"));
        }
    }
}
