//! A store's state in memory: its topics, and where each checkpoint stands.

use std::collections::BTreeMap;
use std::ops::Range;

use super::entry::{Change, Entry};
use crate::{Batch, Offset, Pins, QueueId};

#[derive(Debug, Default)]
pub(super) struct Topics(BTreeMap<String, Topic>);

#[derive(Debug)]
struct Topic {
    /// Where its messages are kept from while it has no checkpoint.
    start: Offset,
    checkpoints: BTreeMap<String, Offset>,
}

impl Topics {
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub(super) fn checkpoint(&self, topic: &str, name: &str) -> Option<Offset> {
        self.0.get(topic)?.checkpoints.get(name).copied()
    }

    pub(super) fn checkpoints(&self, topic: &str) -> impl Iterator<Item = (&String, &Offset)> {
        self.0.get(topic).into_iter().flat_map(|topic| &topic.checkpoints)
    }

    /// Applies the entry at `offset`, and returns the offsets that a checkpoint has moved past.
    ///
    /// `after_loss` says that earlier records are lost, and so may have named a topic that seems new.
    pub(super) fn apply(
        &mut self,
        offset: Offset,
        entry: Entry<'_>,
        after_loss: bool,
    ) -> Option<Range<Offset>> {
        let topic = match self.0.get_mut(entry.topic) {
            Some(topic) => topic,
            None => self.0.entry(entry.topic.into()).or_insert(Topic {
                start: if after_loss { Offset::ZERO } else { offset },
                checkpoints: BTreeMap::new(),
            }),
        };
        match entry.change {
            Change::Offer { .. } => {}
            Change::Subscribe { name } => {
                let oldest = topic.oldest();
                topic.checkpoints.entry(name.into()).or_insert(oldest);
            }
            Change::Unsubscribe { name } => {
                topic.start = topic.oldest();
                topic.checkpoints.remove(name);
                return Some(topic.start..topic.oldest());
            }
            Change::Commit { name, next } => {
                // An unknown checkpoint was in a lost record, or another thread just dropped it.
                if after_loss {
                    topic.checkpoints.entry(name.into()).or_insert(next);
                }
                let position = topic.checkpoints.get_mut(name)?;
                let consumed = *position..next;
                *position = next.max(*position);
                return Some(consumed);
            }
            Change::Topic { start } => topic.start = start,
            Change::Checkpoint { name, next } => drop(topic.checkpoints.insert(name.into(), next)),
        }
        None
    }

    /// Adds the entries of a snapshot to `batch`, and returns its pins.
    pub(super) fn write_snapshot(&self, batch: &mut Batch) -> Pins {
        let mut pins = Pins::default();
        for (topic, state) in &self.0 {
            let start = state.oldest();
            pins.keep_from(QueueId::named(topic), start);
            Entry { topic, change: Change::Topic { start } }.push_to(batch);
            for (name, &next) in &state.checkpoints {
                Entry { topic, change: Change::Checkpoint { name, next } }.push_to(batch);
            }
        }
        pins
    }
}

impl Topic {
    /// The offset from which its messages are kept.
    fn oldest(&self) -> Offset {
        self.checkpoints.values().min().copied().unwrap_or(self.start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_brings_a_checkpoint_back_only_if_damage_may_have_taken_it() {
        let (mut topics, name, next) = (Topics::default(), "c", Offset::new(1));
        for (after_loss, expected) in [(false, None), (true, Some(next))] {
            let unsubscribe = Change::Unsubscribe { name };
            for change in [Change::Subscribe { name }, unsubscribe, Change::Commit { name, next }] {
                topics.apply(Offset::ZERO, Entry { topic: "t", change }, after_loss);
            }
            assert_eq!(topics.checkpoint("t", name), expected);
        }
    }
}
