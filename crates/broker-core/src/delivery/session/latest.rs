//! The newest waiting message of each topic, for a bridge's lane that sends only that.
//!
//! Such a lane reads the log as fast as it grows, even with its link down, and puts each message
//! here in place of the one before. So only these records are pinned, and the rest are freed.
//!
//! A topic keeps its place in line when its message is replaced, so a busy topic is not put off for
//! ever. Once a message is sent its topic *rests*, until the acknowledgement has come and
//! `min_interval` has passed.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use mqtt_codec::TopicBuf;
use segment_store::{Offset, QueueId};

use crate::ids::Sequence;
use crate::log::LatestMessage;
use crate::time::Timestamp;

/// Past this many waiting topics, further messages stay in the log as an ordinary backlog.
const MAX_TOPICS: usize = 1 << 16;

#[derive(Debug, Default)]
pub(crate) struct Latest {
    /// How long a topic rests. None if the lane sends every message, once these have gone.
    pub(crate) min_interval: Option<Duration>,
    /// How many messages have been replaced since the broker started.
    pub(crate) replaced: u64,
    /// Each topic's message, and its place in line.
    waiting: HashMap<TopicBuf, (LatestMessage, u64)>,
    /// The waiting topics that are not resting, by their places.
    ready: BTreeMap<u64, TopicBuf>,
    /// In the order of sending, with each one's delivery and the time that it began.
    rests: VecDeque<(TopicBuf, Sequence, Timestamp)>,
    resting: HashSet<TopicBuf>,
    places: u64,
}

impl Latest {
    /// Whether the lane's messages go through this table, or must wait behind it.
    pub(crate) fn is_in_use(&self) -> bool {
        self.min_interval.is_some() || !self.waiting.is_empty()
    }

    /// How many more messages it can take for certain.
    pub(crate) fn room(&self) -> usize {
        self.min_interval.map_or(0, |_| MAX_TOPICS.saturating_sub(self.waiting.len()))
    }

    pub(crate) fn get(&self, topic: &str) -> Option<&LatestMessage> {
        self.waiting.get(topic).map(|(message, _)| message)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&TopicBuf, &LatestMessage)> {
        self.waiting.iter().map(|(topic, (message, _))| (topic, message))
    }

    /// The waiting messages in the order of their places, as a snapshot stores them.
    pub(crate) fn in_line(&self) -> Vec<(TopicBuf, LatestMessage)> {
        let mut all = Vec::from_iter(&self.waiting);
        all.sort_unstable_by_key(|(_, (_, place))| *place);
        all.into_iter().map(|(topic, (message, _))| (topic.clone(), message.clone())).collect()
    }

    pub(crate) fn locations(&self) -> impl Iterator<Item = (QueueId, Offset)> {
        self.iter().filter_map(|(_, message)| message.source.location())
    }

    /// The topics that may be sent now, first in line first.
    pub(crate) fn ready(&self) -> impl Iterator<Item = (&TopicBuf, &LatestMessage)> {
        self.ready.values().map(|topic| (topic, &self.waiting[topic].0))
    }

    pub(super) fn set(&mut self, topic: &TopicBuf, message: LatestMessage) {
        if let Some((old, _)) = self.waiting.get_mut(topic) {
            return *old = message;
        }
        self.places += 1;
        self.waiting.insert(topic.clone(), (message, self.places));
        if !self.resting.contains(topic) {
            self.ready.insert(self.places, topic.clone());
        }
    }

    pub(super) fn remove(&mut self, topic: &TopicBuf) {
        if let Some((_, place)) = self.waiting.remove(topic) {
            self.ready.remove(&place);
        }
    }

    /// Starts a topic's rest, as the delivery `sequence` begins.
    pub(super) fn rest(&mut self, topic: TopicBuf, sequence: Sequence, now: Timestamp) {
        if let Some((_, place)) = self.waiting.get(&topic) {
            self.ready.remove(place);
        }
        self.resting.insert(topic.clone());
        self.rests.push_back((topic, sequence, now));
    }

    /// Ends the rests that are over. A topic with a new message goes to the end of the line.
    pub(super) fn wake(&mut self, now: Timestamp, is_in_flight: impl Fn(Sequence) -> bool) {
        let interval = self.min_interval.unwrap_or_default();
        let is_over = |(_, sequence, began): &mut (_, Sequence, Timestamp)| {
            now.since(*began) >= interval && !is_in_flight(*sequence)
        };
        while let Some((topic, ..)) = self.rests.pop_front_if(is_over) {
            self.resting.remove(&topic);
            if let Some((_, place)) = self.waiting.get_mut(&topic) {
                self.places += 1;
                *place = self.places;
                self.ready.insert(self.places, topic);
            }
        }
    }
}
