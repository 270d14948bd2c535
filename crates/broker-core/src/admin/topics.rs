//! What topics there are: those in the topic table, merged with those that have a retained message.
//!
//! Each call has every message counted for the next 30 seconds, which rates need on a busy broker.

mod level;
mod stored;

use std::ops::Bound;
use std::time::SystemTime;

use itertools::Itertools;
use mqtt_codec::{Filter, QoS, Topic, TopicBuf};

pub use self::level::{Branch, TopicLevel};
pub use self::stored::{StoredTopics, StoredTopicsRead};
use super::{Admin, Listing, MAX_ITEMS, MAX_LOOKED_AT};
use crate::mqtt::State;
use crate::routing::{SeenTopic, Skip, skip};

/// How much of its last payload comes with each topic of a list.
const PREVIEW_BYTES: usize = 256;
/// Finding a place in the tables takes about as long as looking at this many topics.
const SEEK_COST: usize = 16;

/// Which topics to list or count.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum TopicSearch<'a> {
    /// The topics that a subscription to this filter would match.
    Matching(Filter<'a>),
    /// The topics that contain this text, in any case. Empty text matches all, including `$` topics.
    Containing(&'a str),
}

/// A topic that has been published on.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct TopicStatus {
    /// The topic's name.
    pub topic: TopicBuf,
    /// Whether it has a retained message.
    pub is_retained: bool,
    /// The messages that the topic table has seen on it. Sampling passes over some.
    pub messages: u64,
    /// The mean over the last 5 to 10 seconds. `None` until every message has been counted for one.
    pub messages_per_second: Option<f64>,
    /// `None` if the topic is known only by its retained message.
    pub last: Option<LastMessage>,
}

/// The last message that the topic table has seen on a topic.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct LastMessage {
    /// When it was published.
    pub time: SystemTime,
    /// The QoS that it was published at.
    pub qos: QoS,
    /// The payload, or its start if this is shorter than `payload_bytes`.
    pub payload: Vec<u8>,
    /// The size of the whole payload.
    pub payload_bytes: usize,
    /// Whether the broker has been too busy to look at every message since this one.
    pub may_be_outdated: bool,
}

/// A running sum over topics.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct TopicTotals {
    /// How many topics have been counted.
    pub topics: u64,
    /// The sum of their rates, if those are known.
    pub messages_per_second: Option<f64>,
}

/// A topic in the topic table, in the table of retained messages, or in both.
#[derive(Clone, Copy)]
struct Known<'a> {
    topic: &'a TopicBuf,
    seen: Option<&'a SeenTopic>,
    is_retained: bool,
}

impl Admin<'_> {
    /// The topics that `search` finds, in order, from the first past `after`. Each comes with the
    /// first 256 bytes of its last payload.
    pub fn topics(
        &mut self,
        search: TopicSearch<'_>,
        after: Option<Topic<'_>>,
        limit: usize,
    ) -> Listing<TopicStatus, TopicBuf> {
        let (state, mut items) = (self.watch_topics(), Vec::new());
        let next = scan(state, search, after, |known| {
            items.push(known.status(state, PREVIEW_BYTES));
            items.len() < limit.min(MAX_ITEMS)
        });
        Listing { items, next }
    }

    /// Adds to `totals` some of the topics that `search` finds past `after`. Returns the topic to
    /// continue after, unless none is left.
    pub fn count_topics(
        &mut self,
        search: TopicSearch<'_>,
        after: Option<Topic<'_>>,
        totals: &mut TopicTotals,
    ) -> Option<TopicBuf> {
        let (state, mut sum) = (self.watch_topics(), Sum::default());
        let next = scan(state, search, after, |known| {
            sum.add(state, known);
            true
        });
        sum.add_to(state, totals);
        next
    }

    /// One topic, with all that is kept of its last payload: 64 KiB at most.
    pub fn topic(&mut self, topic: Topic<'_>) -> Option<TopicStatus> {
        let state = self.watch_topics();
        find(state, topic.as_str()).map(|known| known.status(state, usize::MAX))
    }

    /// Whether topics are missing, because there have been too many to note or to keep, or
    /// because [`read_stored_topics`](Self::read_stored_topics) has more to find.
    pub fn are_topics_partial(&mut self) -> bool {
        self.watch_topics().seen.is_partial()
    }

    fn watch_topics(&mut self) -> &State {
        self.state.seen.watch(self.state.cx.clock.now());
        self.state
    }
}

impl Known<'_> {
    /// What looking at this topic counts towards `MAX_LOOKED_AT`.
    fn cost(self) -> usize {
        1 + self.topic.as_str().len() / 256
    }

    fn recent_messages(self, state: &State) -> u64 {
        self.seen.map_or(0, |seen| state.seen.recent_messages(seen))
    }

    fn status(self, state: &State, max_payload_bytes: usize) -> TopicStatus {
        TopicStatus {
            topic: self.topic.clone(),
            is_retained: self.is_retained,
            messages: self.seen.map_or(0, |seen| seen.messages),
            messages_per_second: state
                .seen
                .per_second(self.recent_messages(state), state.cx.clock.now()),
            last: self.seen.map(|seen| LastMessage {
                time: state.cx.calendar.date_of(seen.seen_at),
                qos: seen.qos,
                payload: seen.payload[..seen.payload.len().min(max_payload_bytes)].into(),
                payload_bytes: seen.payload_bytes as usize,
                may_be_outdated: state.seen.may_be_outdated(seen),
            }),
        }
    }
}

/// The part of a [`TopicTotals`] that is counted in one call.
#[derive(Default)]
struct Sum {
    topics: u64,
    recent_messages: u64,
}

impl Sum {
    fn add(&mut self, state: &State, known: Known<'_>) {
        self.topics += 1;
        self.recent_messages += known.recent_messages(state);
    }

    fn add_to(self, state: &State, totals: &mut TopicTotals) {
        let before = if totals.topics == 0 { Some(0.0) } else { totals.messages_per_second };
        let rate = state.seen.per_second(self.recent_messages, state.cx.clock.now());
        totals.topics += self.topics;
        totals.messages_per_second = before.zip(rate).map(|(before, rate)| before + rate);
    }
}

/// The topics from `start` on, in order, for as long as they begin with `prefix`.
fn known_from<'a, 'p>(
    state: &'a State,
    start: Bound<&str>,
    prefix: &'p str,
) -> impl Iterator<Item = Known<'a>> + use<'a, 'p> {
    let now = state.cx.clock.now();
    let is_within = move |topic: &TopicBuf| topic.as_str().starts_with(prefix);
    let seen = state.seen.from(start).take_while(move |(topic, _)| is_within(topic));
    let retained = (state.retained.from(start).take_while(move |(topic, _)| is_within(topic)))
        .filter(move |(_, message)| !message.has_expired(now));
    seen.merge_join_by(retained, |(a, _), (b, _)| a.cmp(b)).map(|either| {
        let is_retained = either.has_right();
        let either =
            either.map_any(|(topic, seen)| (topic, Some(seen)), |(topic, _)| (topic, None));
        let (topic, seen) = either.reduce(|seen, _| seen);
        Known { topic, seen, is_retained }
    })
}

fn find<'a>(state: &'a State, name: &str) -> Option<Known<'a>> {
    let first = known_from(state, Bound::Included(name), name).next();
    first.filter(|known| known.topic.as_str() == name)
}

/// Gives `visit` the topics that `search` finds, until it returns false or enough have been looked
/// at for one call. Returns the topic to continue after, unless none is left.
fn scan<'a>(
    state: &'a State,
    search: TopicSearch<'_>,
    after: Option<Topic<'_>>,
    mut visit: impl FnMut(Known<'a>) -> bool,
) -> Option<TopicBuf> {
    let start = after.map_or(Bound::Unbounded, |topic| Bound::Excluded(topic.as_str()));
    let (mut topics, mut cost) = (known_from(state, start, ""), 0);
    let part = if let TopicSearch::Containing(text) = search {
        text.to_lowercase()
    } else {
        String::new()
    };
    loop {
        let known = topics.next()?;
        let name = known.topic.as_str();
        let is_found = match search {
            TopicSearch::Containing(_) => part.is_empty() || name.to_lowercase().contains(&part),
            TopicSearch::Matching(filter) if filter.matches(known.topic.as_topic()) => true,
            TopicSearch::Matching(filter) => {
                match skip(filter.shared().map_or(filter, |(_, inner)| inner).as_str(), name) {
                    Skip::ToNext => {}
                    Skip::To(start) => topics = known_from(state, Bound::Included(&start), ""),
                    Skip::All => return None,
                }
                cost += SEEK_COST;
                false
            }
        };
        cost += known.cost();
        if (is_found && !visit(known)) || cost >= MAX_LOOKED_AT {
            return topics.next().map(|_| known.topic.clone());
        }
    }
}
