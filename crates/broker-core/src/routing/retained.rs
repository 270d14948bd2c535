//! The last retained message of each topic.
//!
//! Only topics and offsets are in memory, and the messages stay in the log. A new subscription
//! gets them through a cursor that moves in topic order, at the pace that its client reads.

use std::collections::BTreeMap;
use std::ops::Bound;

use foldhash::HashMap;
use mqtt_codec::{Filter, QoS, Topic, TopicBuf};
use segment_store::{Offset, Pins, QueueId};

use crate::ids::RETAINED_QUEUE;
use crate::log::{Journal, Record, RetainedMessage, StoredMessage};
use crate::message::Message;
use crate::subscription::RetainedCursor;
use crate::time::Timestamp;

/// Topics that one step of a cursor looks at, which bounds its time under the broker's lock.
const TOPICS_PER_STEP: usize = 1024;

/// The estimated heap size of a retained topic, besides its name.
const TOPIC_MEMORY_BYTES: usize = 120;

/// The most entries in `cleared_at`, which is emptied when full.
const MAX_CLEARS: usize = 4096;

#[derive(Debug)]
pub(crate) struct Step {
    pub(crate) messages: Vec<(TopicBuf, Offset)>,
    /// The topic to go on after, unless this step was the last.
    pub(crate) resume_after: Option<TopicBuf>,
}

#[derive(Debug, Default)]
pub(crate) struct Retained {
    by_topic: BTreeMap<TopicBuf, RetainedMessage>,
    name_bytes: usize,
    /// The offset at which each recently cleared topic was cleared, by a hash of its name.
    cleared_at: HashMap<QueueId, Offset>,
    /// No retained message expires before this. Once it has passed, a snapshot recomputes it.
    next_expiry: Option<Timestamp>,
}

impl Retained {
    pub(crate) fn len(&self) -> usize {
        self.by_topic.len()
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.len() * TOPIC_MEMORY_BYTES + self.name_bytes
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&TopicBuf, &RetainedMessage)> {
        self.by_topic.iter()
    }

    pub(crate) fn has(&self, topic: Topic<'_>) -> bool {
        self.by_topic.contains_key(topic.as_str())
    }

    pub(crate) fn get(&self, topic: Topic<'_>, now: Timestamp) -> Option<RetainedMessage> {
        self.by_topic.get(topic.as_str()).copied().filter(|message| !message.has_expired(now))
    }

    /// The offset at which `topic` was last set or cleared, or zero if unknown or forgotten.
    pub(crate) fn last_change(&self, topic: Topic<'_>) -> Offset {
        let cleared_at = || self.cleared_at.get(&QueueId::named(topic.as_str())).copied();
        let set_at = self.by_topic.get(topic.as_str()).map(|message| message.offset);
        set_at.or_else(cleared_at).unwrap_or(Offset::ZERO)
    }

    pub(crate) fn is_current(&self, topic: &TopicBuf, offset: Offset) -> bool {
        self.by_topic.get(topic).is_some_and(|message| message.offset == offset)
    }

    /// Applies a message that has the retain flag, and returns the offset of the one it replaces.
    /// An empty payload clears the topic [MQTT-3.3.1-10].
    pub(crate) fn apply(&mut self, offset: Offset, message: &Message<'_>) -> Option<Offset> {
        let (topic, new) =
            (message.topic, RetainedMessage { offset, expires_at: message.expires_at });
        self.note_expiry(new);
        let old = if message.payload.is_empty() {
            self.remove(topic, offset)
        } else if let Some(old) = self.by_topic.get_mut(topic.as_str()) {
            Some(std::mem::replace(old, new))
        } else {
            self.insert(topic.to_buf(), new)
        };
        old.map(|old| old.offset)
    }

    /// Clears a topic with an empty message that is in no subscriber's queue.
    pub(crate) fn delete(&mut self, journal: &mut Journal, topic: Topic<'_>) {
        let message = Message { qos: QoS::AtMostOnce, retain: true, ..Message::plain(topic, &[]) };
        let stored = StoredMessage::plain(message);
        self.apply(journal.append_to(&[RETAINED_QUEUE], &Record::Message(stored)), &message);
    }

    pub(crate) fn restore(&mut self, topic: TopicBuf, message: RetainedMessage) {
        self.note_expiry(message);
        self.insert(topic, message);
    }

    /// Whether a message has expired since this last returned true. A snapshot then removes it.
    pub(crate) fn take_expiry(&mut self, now: Timestamp) -> bool {
        self.next_expiry.take_if(|at| *at <= now).is_some()
    }

    /// Finds up to `limit` more messages for a cursor.
    pub(crate) fn step(
        &self,
        filter: Filter<'_>,
        cursor: &RetainedCursor,
        limit: usize,
        now: Timestamp,
    ) -> Step {
        let mut step = Step { messages: Vec::new(), resume_after: None };
        let mut topics = self.after(cursor.after.as_ref());
        for looked_at in 1.. {
            let Some((topic, message)) = topics.next() else { break };
            if !filter.matches(topic.as_topic()) {
                match skip(filter.as_str(), topic.as_str()) {
                    Skip::ToNext => {}
                    Skip::To(start) => topics = self.from(Bound::Included(&start)),
                    Skip::All => break,
                }
            } else if message.offset < cursor.as_of && !message.has_expired(now) {
                step.messages.push((topic.clone(), message.offset));
            }
            if step.messages.len() == limit || looked_at == TOPICS_PER_STEP {
                step.resume_after = Some(topic.clone());
                break;
            }
        }
        step
    }

    /// As [`Self::step`], over the topics that start with `prefix`.
    pub(crate) fn step_within(
        &self,
        prefix: &str,
        after: Option<&TopicBuf>,
        limit: usize,
        now: Timestamp,
    ) -> Step {
        let topics = match after.filter(|after| after.as_str() >= prefix) {
            Some(_) => self.after(after),
            None => self.from(Bound::Included(prefix)),
        };
        let mut topics = topics.take_while(|(topic, _)| topic.as_str().starts_with(prefix));
        let page: Vec<_> = topics.by_ref().take(limit).collect();
        let resume_after = topics.next().and(page.last()).map(|(topic, _)| (*topic).clone());
        let unexpired = page.into_iter().filter(|(_, message)| !message.has_expired(now));
        let messages = unexpired.map(|(topic, message)| (topic.clone(), message.offset)).collect();
        Step { messages, resume_after }
    }

    /// Writes and pins up to `limit` topics for a snapshot, and forgets the expired among them.
    /// Returns the topic to continue after, unless none is left.
    pub(crate) fn write_snapshot(
        &mut self,
        after: Option<&TopicBuf>,
        limit: usize,
        now: Timestamp,
        journal: &mut Journal,
        pins: &mut Pins,
    ) -> Option<TopicBuf> {
        let page: Vec<_> =
            self.after(after).take(limit).map(|(topic, at)| (topic.clone(), *at)).collect();
        for (topic, message) in &page {
            if message.has_expired(now) {
                self.remove(topic.as_topic(), message.offset);
            } else {
                journal.append(&Record::Retained(topic.as_topic(), *message));
                pins.keep(RETAINED_QUEUE, message.offset);
                self.note_expiry(*message);
            }
        }
        page.into_iter().nth(limit - 1).map(|(topic, _)| topic)
    }

    fn insert(&mut self, topic: TopicBuf, message: RetainedMessage) -> Option<RetainedMessage> {
        let name_bytes = topic.as_str().len();
        let old = self.by_topic.insert(topic, message);
        self.name_bytes += if old.is_none() { name_bytes } else { 0 };
        old
    }

    fn remove(&mut self, topic: Topic<'_>, changed_at: Offset) -> Option<RetainedMessage> {
        if self.cleared_at.len() == MAX_CLEARS {
            self.cleared_at.clear();
        }
        self.cleared_at.insert(QueueId::named(topic.as_str()), changed_at);
        self.by_topic.remove(topic.as_str()).inspect(|_| self.name_bytes -= topic.as_str().len())
    }

    fn note_expiry(&mut self, message: RetainedMessage) {
        self.next_expiry = self.next_expiry.into_iter().chain(message.expires_at).min();
    }

    fn after(&self, topic: Option<&TopicBuf>) -> Topics<'_> {
        self.from(topic.map_or(Bound::Unbounded, |topic| Bound::Excluded(topic.as_str())))
    }

    pub(crate) fn from(&self, start: Bound<&str>) -> Topics<'_> {
        self.by_topic.range::<str, _>((start, Bound::Unbounded))
    }
}

type Topics<'a> = std::collections::btree_map::Range<'a, TopicBuf, RetainedMessage>;

pub(crate) enum Skip {
    ToNext,
    To(String),
    All,
}

/// Where the next match may be, after a `topic` that `filter` does not match. All topics under
/// `a/` sort together and before `a0`, so whole subtrees are passed over as in a trie.
pub(crate) fn skip(filter: &str, topic: &str) -> Skip {
    let past = |parent: &str| match parent.strip_suffix('/') {
        Some(parent) => Skip::To(format!("{parent}0")),
        None => Skip::All,
    };
    if topic.starts_with('$') && filter.starts_with(['+', '#']) {
        return Skip::To("%".into());
    }
    let (mut wanted_levels, mut start) = (filter.split('/'), 0);
    for level in topic.split('/') {
        let (parent, rest) = topic.split_at(start);
        match wanted_levels.next() {
            Some(wanted) if wanted == "+" || wanted == level => start += level.len() + 1,
            Some(wanted) if rest < wanted => return Skip::To(format!("{parent}{wanted}")),
            // A level such as `a!` sorts between `a` and `a/b`.
            Some(wanted) if rest < format!("{wanted}/").as_str() => {
                return Skip::To(format!("{parent}{wanted}/"));
            }
            _ => return past(parent),
        }
    }
    Skip::ToNext
}

#[cfg(test)]
pub(crate) mod tests {
    use fastrand::Rng;
    use mqtt_codec::FilterBuf;

    use super::*;

    /// Levels that sort on both sides of the separator, and of each other's subtrees.
    const LEVELS: [&str; 8] = ["", "a", "a!", "a0", "ab", "b", "$a", "é"];

    fn random_name<T: std::str::FromStr>(rng: &mut Rng, wildcards: &[&str]) -> T {
        let choices = [&LEVELS[..], wildcards].concat();
        loop {
            let levels: Vec<_> =
                (0..rng.usize(1..=4)).map(|_| choices[rng.usize(..choices.len())]).collect();
            if let Ok(name) = levels.join("/").parse() {
                return name;
            }
        }
    }

    pub(crate) fn random_topic(rng: &mut Rng) -> TopicBuf {
        random_name(rng, &[])
    }

    pub(crate) fn random_filter(rng: &mut Rng) -> FilterBuf {
        random_name(rng, &["+", "+", "+", "#", "#"])
    }

    fn table(topics: impl Iterator<Item = TopicBuf>) -> Retained {
        let message = RetainedMessage { offset: Offset::ZERO, expires_at: None };
        Retained { by_topic: topics.map(|topic| (topic, message)).collect(), ..Retained::default() }
    }

    /// Every match, and the number of steps that it took.
    fn walk(retained: &Retained, filter: Filter<'_>, limit: usize) -> (Vec<TopicBuf>, usize) {
        let mut cursor = RetainedCursor { as_of: Offset::MAX, after: None };
        let (mut messages, mut steps) = (Vec::new(), 0);
        loop {
            let step = retained.step(filter, &cursor, limit, Timestamp(0));
            messages.extend(step.messages.into_iter().map(|(topic, _)| topic));
            steps += 1;
            cursor.after = step.resume_after;
            if cursor.after.is_none() {
                return (messages, steps);
            }
        }
    }

    #[test]
    fn a_cursor_finds_what_matching_each_topic_finds() {
        let mut rng = Rng::with_seed(11);
        let retained = table((0..1500).map(|_| random_topic(&mut rng)));
        for _ in 0..500 {
            let filter = random_filter(&mut rng);
            let matching = retained
                .by_topic
                .keys()
                .filter(|topic| filter.as_filter().matches(topic.as_topic()));
            let (messages, _) = walk(&retained, filter.as_filter(), rng.usize(1..50));
            assert_eq!(messages, matching.cloned().collect::<Vec<_>>(), "{filter}");
        }
    }

    #[test]
    fn a_cursor_passes_over_subtrees_that_cannot_match() {
        let names = (0..10).flat_map(|site| (0..2000).map(move |unit| format!("{site}/{unit}/x")));
        let retained = table(names.map(|name| name.parse().unwrap()));
        let (messages, steps) = walk(&retained, Filter::new("+/1500/x").unwrap(), 100);
        assert_eq!((messages.len(), steps), (10, 1));
    }
}
