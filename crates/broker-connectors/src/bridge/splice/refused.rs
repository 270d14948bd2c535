//! Messages from the remote broker that this broker cannot take, on their way to being dead letters.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use broker_core::dispatch::Rejection;
use mqtt_codec::{Properties, PropertiesBuf, Property, Topic, TopicBuf};

use super::{Commit, Ends, NoLetter, Shared};

const RETRY: Duration = Duration::from_secs(1);

/// What a dead letter keeps of an incoming message.
pub(super) struct Incoming {
    /// As the remote broker named it.
    topic: TopicBuf,
    properties: PropertiesBuf,
    payload: Vec<u8>,
}

/// Each is known by its place among the answers that the connection owes.
#[derive(Default)]
pub(super) struct Refused {
    waiting: VecDeque<(usize, Incoming, String)>,
    bytes: usize,
    retry_at: Option<Instant>,
    dropped: u64,
    kept: u64,
}

impl Incoming {
    pub(super) fn new(topic: Topic<'_>, all: Properties<'_>, payload: &[u8]) -> Self {
        let mut properties = PropertiesBuf::new();
        for property in all.iter().filter(|own| !matches!(own, Property::MessageExpiryInterval(_)))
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
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.retry_at
    }

    /// Returns whether the message will be given out by [`Self::next_done`]. If not, it is dropped.
    pub(super) fn push(
        &mut self,
        shared: &mut Shared<'_>,
        place: usize,
        message: Incoming,
        cause: String,
    ) -> bool {
        if self.retry_at.is_some() && self.bytes + message.len_bytes() > shared.held_bytes() {
            let cause = format!("{cause}, and storage has no room for a dead letter");
            self.count_drop(shared, message.topic.as_str(), &cause);
            return false;
        }
        self.bytes += message.len_bytes();
        self.waiting.push_back((place, message, cause));
        true
    }

    /// Makes a dead letter of the oldest. Gives its place, and the commit that its answer awaits.
    pub(super) fn next_done(
        &mut self,
        shared: &mut Shared<'_>,
        ends: &mut impl Ends,
        now: Instant,
    ) -> Option<(usize, Commit)> {
        if self.retry_at.is_some_and(|at| at > now) {
            return None;
        }
        let (_, message, cause) = self.waiting.front()?;
        let (topic, properties) = (message.topic.as_topic(), message.properties.as_properties());
        let payload = &message.payload;
        let outcome =
            ends.set_aside_incoming(Rejection { topic, properties, payload, cause, attempts: 1 });
        if outcome == Err(NoLetter::NoRoomYet) {
            if self.retry_at.replace(now + RETRY).is_none() {
                shared.complain("storage has no room for a dead letter yet".into());
            }
            return None;
        }
        let (place, message, cause) = self.waiting.pop_front()?;
        (self.bytes, self.retry_at) = (self.bytes - message.len_bytes(), None);
        let topic = message.topic.as_str();
        if let Err(obstacle) = outcome {
            self.count_drop(shared, topic, &format!("{cause}, and {obstacle}"));
            return Some((place, Commit::NONE));
        }
        self.kept += 1;
        if self.kept.is_power_of_two() {
            let so_far = self.kept;
            tracing::warn!(?topic, ?cause, so_far, "keeping an incoming message as a dead letter");
        }
        shared.news.error = Some(format!("kept an incoming message as a dead letter: {cause}"));
        Some((place, ends.commit()))
    }

    pub(super) fn count_drop(&mut self, shared: &mut Shared<'_>, topic: &str, cause: &str) {
        (self.dropped, shared.news.dropped) = (self.dropped + 1, shared.news.dropped + 1);
        if self.dropped.is_power_of_two() {
            let so_far = self.dropped;
            tracing::warn!(?topic, ?cause, so_far, "dropping a message from the far end");
            shared.news.error = Some(format!("dropped a message from the far end: {cause}"));
        }
    }
}
