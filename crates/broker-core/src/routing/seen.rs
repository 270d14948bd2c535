//! The topic table: the topics that messages have been published on, with last values and rates.
//!
//! It is only in memory, and only for operators: no delivery depends on it. A busy broker fills it
//! from a sample of its messages. Past its memory limit it forgets the topics that are long unseen.

mod rate;
mod sampler;

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Bound, Range};
use std::time::Duration;

use hashbrown::HashTable;
use mqtt_codec::{QoS, TopicBuf};
use segment_store::Offset;
use slab::Slab;

use self::rate::{Counts, Windows};
use self::sampler::Sampler;
use crate::budget::Budget;
use crate::message::Message;
use crate::time::Timestamp;

/// The most that is kept of a payload.
pub(crate) const MAX_PAYLOAD_BYTES: usize = 64 << 10;
/// This much of a payload is always kept. More needs `LARGE_PAYLOAD_BYTES`, and spare memory.
const SMALL_PAYLOAD_BYTES: usize = 1 << 10;
const LARGE_PAYLOAD_BYTES: Budget = Budget::new(2 << 20, 4 << 20);
/// The estimated heap size of a topic, besides its name and payload.
const TOPIC_MEMORY_BYTES: usize = 224;
/// While nobody is watching, only a table smaller than this takes the topics of retained messages.
const FEW_TOPICS: usize = 8192;
/// The most topics that one eviction spares for having been seen again.
const MAX_SPARED: usize = 64;

#[derive(Debug)]
pub(crate) struct SeenTopic {
    topic: TopicBuf,
    hash: u64,
    counts: Counts,
    /// Whether the topic has had a message since it last joined the queue for eviction.
    is_seen_again: bool,
    /// The messages that the table has looked at.
    pub(crate) messages: u64,
    pub(crate) seen_at: Timestamp,
    pub(crate) qos: QoS,
    /// The last payload, or its start.
    pub(crate) payload: Vec<u8>,
    pub(crate) payload_bytes: u32,
}

#[derive(Debug)]
pub(crate) struct SeenTopics {
    sampler: Sampler,
    slots: Slab<SeenTopic>,
    by_hash: HashTable<u32>,
    by_name: BTreeMap<TopicBuf, u32>,
    /// Every topic, with the next candidate for eviction first.
    eviction_queue: VecDeque<u32>,
    memory_bytes: usize,
    max_bytes: usize,
    has_evicted: bool,
    large_payload_bytes: Budget,
    windows: Windows,
    /// When a message last went unseen.
    sampled_at: Option<Timestamp>,
    /// What the histories had at the start, and has yet to be searched for topics.
    pub(crate) unscanned: Range<Offset>,
}

impl SeenTopics {
    pub(crate) fn new(max_bytes: usize, history_end: Offset, now: Timestamp) -> Self {
        Self {
            sampler: Sampler::default(),
            slots: Slab::new(),
            by_hash: HashTable::new(),
            by_name: BTreeMap::new(),
            eviction_queue: VecDeque::new(),
            memory_bytes: 0,
            max_bytes,
            has_evicted: false,
            large_payload_bytes: LARGE_PAYLOAD_BYTES,
            windows: Windows::new(now),
            sampled_at: None,
            unscanned: Offset::ZERO..history_end,
        }
    }

    /// Notes a message that is being routed. `hash` is the router's hash of its topic.
    #[inline]
    pub(crate) fn note(&mut self, hash: u64, message: &Message<'_>, now: Timestamp) {
        if self.sampler.takes(hash) {
            self.record(hash, message, now);
        }
    }

    /// Notes a message from before the start, of which `message` may have only the payload's start.
    /// It displaces no topic.
    pub(crate) fn note_stored(
        &mut self,
        hash: u64,
        message: &Message<'_>,
        payload_bytes: usize,
        at: Timestamp,
    ) {
        let slot = match self.find(hash, message) {
            Some(slot) if self.slots[slot].messages > 0 || self.slots[slot].seen_at > at => return,
            Some(slot) => slot,
            None if self.memory_bytes + TOPIC_MEMORY_BYTES + message.len_bytes()
                > self.max_bytes =>
            {
                return self.has_evicted = true;
            }
            None => self.insert(hash, message),
        };
        self.set_last(slot, message, payload_bytes, at);
    }

    /// Has every message counted, for a while from `now`.
    pub(crate) fn watch(&mut self, now: Timestamp) {
        self.end_sampling(now);
        self.sampler.watch(now);
    }

    pub(crate) fn tick(&mut self, now: Timestamp, elapsed: Duration) {
        self.end_sampling(now);
        self.sampler.tick(now, elapsed);
        self.windows.tick(now);
        self.large_payload_bytes.refill(elapsed);
    }

    /// Whether topics are missing, because there were too many to note or to keep, or because
    /// the histories have yet to be searched.
    pub(crate) fn is_partial(&self) -> bool {
        self.has_evicted || self.sampler.has_overflowed || !self.unscanned.is_empty()
    }

    /// Whether sampling may have passed over a later message than the one in `seen`.
    pub(crate) fn may_be_outdated(&self, seen: &SeenTopic) -> bool {
        self.sampled_at.is_some_and(|at| at >= seen.seen_at)
    }

    /// The count that a topic's rate comes from. Such counts may be added up.
    pub(crate) fn recent_messages(&self, seen: &SeenTopic) -> u64 {
        self.windows.recent(&seen.counts)
    }

    pub(crate) fn per_second(&self, recent_messages: u64, now: Timestamp) -> Option<f64> {
        self.windows.per_second(recent_messages, now)
    }

    /// The topics from `start` on, in order.
    pub(crate) fn from(
        &self,
        start: Bound<&str>,
    ) -> impl Iterator<Item = (&TopicBuf, &SeenTopic)> + use<'_> {
        let topics = self.by_name.range::<str, _>((start, Bound::Unbounded));
        topics.map(|(topic, slot)| (topic, &self.slots[*slot as usize]))
    }

    fn end_sampling(&mut self, now: Timestamp) {
        if std::mem::take(&mut self.sampler.is_sampling) {
            self.sampled_at = Some(now);
            self.windows.restart(now);
        }
    }

    #[inline(never)]
    fn record(&mut self, hash: u64, message: &Message<'_>, now: Timestamp) {
        let slot = match self.find(hash, message) {
            Some(slot) => slot,
            // The table of retained messages has the topic, so only its rate and time are lost.
            None if message.retain
                && self.slots.len() >= FEW_TOPICS
                && !self.sampler.is_watched(now) =>
            {
                return self.windows.restart(now);
            }
            None => self.insert(hash, message),
        };
        let seen = &mut self.slots[slot];
        seen.is_seen_again = seen.messages > 0;
        seen.messages += 1;
        self.windows.count(&mut seen.counts);
        self.set_last(slot, message, message.payload.len(), now);
    }

    fn find(&self, hash: u64, message: &Message<'_>) -> Option<usize> {
        let is_it = |slot: &u32| self.slots[*slot as usize].topic.as_topic() == message.topic;
        self.by_hash.find(hash, is_it).map(|slot| *slot as usize)
    }

    fn insert(&mut self, hash: u64, message: &Message<'_>) -> usize {
        let topic = message.topic.to_buf();
        self.memory_bytes += TOPIC_MEMORY_BYTES + topic.as_str().len();
        let index = self.slots.insert(SeenTopic {
            topic: topic.clone(),
            hash,
            counts: Counts::default(),
            is_seen_again: false,
            messages: 0,
            seen_at: Timestamp::default(),
            qos: message.qos,
            payload: Vec::new(),
            payload_bytes: 0,
        });
        let slot = u32::try_from(index).expect("fewer than 2^32 topics");
        self.by_hash.insert_unique(hash, slot, |slot| self.slots[*slot as usize].hash);
        self.by_name.insert(topic, slot);
        self.eviction_queue.push_back(slot);
        index
    }

    fn set_last(
        &mut self,
        slot: usize,
        message: &Message<'_>,
        payload_bytes: usize,
        at: Timestamp,
    ) {
        let mut kept_bytes = message.payload.len().min(MAX_PAYLOAD_BYTES);
        if kept_bytes > SMALL_PAYLOAD_BYTES
            && (self.memory_bytes > self.max_bytes / 2
                || !self.large_payload_bytes.spend(kept_bytes as u64))
        {
            kept_bytes = SMALL_PAYLOAD_BYTES;
        }
        let seen = &mut self.slots[slot];
        (seen.seen_at, seen.qos) = (at, message.qos);
        seen.payload_bytes = payload_bytes as u32;
        self.memory_bytes -= seen.payload.capacity();
        seen.payload.clear();
        seen.payload.shrink_to(SMALL_PAYLOAD_BYTES.max(2 * kept_bytes));
        seen.payload.reserve_exact(kept_bytes);
        seen.payload.extend_from_slice(&message.payload[..kept_bytes]);
        self.memory_bytes += seen.payload.capacity();
        while self.memory_bytes > self.max_bytes {
            self.evict();
        }
    }

    /// Forgets one topic, by the second-chance approximation of "least recently seen".
    fn evict(&mut self) {
        for _ in 0..MAX_SPARED {
            let first = &mut self.slots[self.eviction_queue[0] as usize];
            if !std::mem::take(&mut first.is_seen_again) {
                break;
            }
            self.eviction_queue.rotate_left(1);
        }
        let slot = self.eviction_queue.pop_front().expect("only topics take memory");
        let SeenTopic { topic, hash, payload, .. } = self.slots.remove(slot as usize);
        if let Ok(entry) = self.by_hash.find_entry(hash, |other| *other == slot) {
            entry.remove();
        }
        self.by_name.remove(&topic);
        self.memory_bytes -= TOPIC_MEMORY_BYTES + topic.as_str().len() + payload.capacity();
        self.has_evicted = true;
    }
}
