//! MQTT 5 topic aliases. They last as long as one connection [MQTT5-3.3.2-7].

use std::num::NonZeroU16;

use foldhash::HashMap;
use mqtt_codec::{Topic, TopicBuf};

/// When every alias is taken, one in this many unaliased deliveries reuses the oldest. So the table
/// follows the traffic, but does not churn when there are more topics than aliases.
const MISSES_PER_EVICTION: u8 = 16;

/// The aliases that a client has set for its publishes.
#[derive(Debug, Default)]
pub(crate) struct ClientAliases(HashMap<NonZeroU16, TopicBuf>);

impl ClientAliases {
    pub(crate) fn set(&mut self, alias: NonZeroU16, topic: Topic<'_>) {
        if self.get(alias).is_none_or(|known| known.as_topic() != topic) {
            self.0.insert(alias, topic.to_buf());
        }
    }

    pub(crate) fn get(&self, alias: NonZeroU16) -> Option<&TopicBuf> {
        self.0.get(&alias)
    }
}

/// How a delivery names its topic.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Naming {
    Topic,
    /// By topic, along with an alias for the client to remember.
    NewAlias(NonZeroU16),
    Alias(NonZeroU16),
}

/// The aliases that the broker has set for its deliveries.
#[derive(Debug)]
pub(crate) struct BrokerAliases {
    by_topic: HashMap<TopicBuf, NonZeroU16>,
    topics: Vec<TopicBuf>,
    maximum: NonZeroU16,
    next: NonZeroU16,
    misses: u8,
}

impl BrokerAliases {
    pub(crate) fn new(maximum: NonZeroU16) -> Self {
        let (by_topic, topics) = Default::default();
        Self { by_topic, topics, maximum, next: NonZeroU16::MIN, misses: 0 }
    }

    /// Chooses how to name `topic`. A new alias takes effect only once [`Self::assign`] is called.
    pub(crate) fn propose(&mut self, topic: Topic<'_>) -> Naming {
        if let Some(&alias) = self.by_topic.get(topic.as_str()) {
            return Naming::Alias(alias);
        }
        if self.topics.len() == usize::from(self.maximum.get()) {
            self.misses = (self.misses + 1) % MISSES_PER_EVICTION;
            if self.misses != 0 {
                return Naming::Topic;
            }
        }
        Naming::NewAlias(self.next)
    }

    pub(crate) fn assign(&mut self, topic: Topic<'_>) {
        let (alias, topic) = (self.next, topic.to_buf());
        match self.topics.get_mut(usize::from(alias.get()) - 1) {
            Some(slot) => drop(self.by_topic.remove(&std::mem::replace(slot, topic.clone()))),
            None => self.topics.push(topic.clone()),
        }
        self.by_topic.insert(topic, alias);
        self.next = if alias == self.maximum { NonZeroU16::MIN } else { alias.saturating_add(1) };
    }
}
