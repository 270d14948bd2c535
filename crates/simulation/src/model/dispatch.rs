//! Dispatchers: each message is sent in order and under one idempotency key, until the consumer
//! ACKs it or it becomes one dead letter.

use std::collections::BTreeMap;

use broker_core::dispatch::{Answer, DeadLetter, Letters};

use super::message::{Cursors, Message};
use super::{Context, MessageId, Moment, Verdict};
use crate::report::{Count, Report};

pub(crate) const DISPATCHERS: [Definition; 2] = [
    Definition {
        name: "orders",
        pattern: "order.*",
        filter: "b/1",
        topics: &["order.new", "order.paid", "b/1"],
    },
    Definition {
        name: "plant",
        pattern: "**.new",
        filter: "a/+",
        topics: &["order.new", "a/1", "a/2"],
    },
];

#[derive(Debug)]
pub(crate) struct Definition {
    pub(crate) name: &'static str,
    pub(crate) pattern: &'static str,
    pub(crate) filter: &'static str,
    /// The topics that `pattern` or `filter` matches.
    topics: &'static [&'static str],
}

#[derive(Debug, Default)]
pub(super) struct Dispatchers {
    attempts: u32,
    each: [Dispatcher; DISPATCHERS.len()],
    keys: BTreeMap<String, (usize, MessageId)>,
    letters: BTreeMap<u64, Letter>,
}

#[derive(Debug, Default)]
struct Dispatcher {
    registered: Option<Moment>,
    cursors: Cursors,
    sent: BTreeMap<MessageId, Sent>,
}

#[derive(Debug, Default)]
struct Sent {
    nacks_by_key: BTreeMap<String, u32>,
    is_taken: bool,
    letters: usize,
}

#[derive(Debug)]
struct Letter {
    message: MessageId,
    was_in_queue: bool,
}

impl Sent {
    /// How many dead letters the consumer's answers can explain.
    fn refusals(&self, attempts: u32) -> usize {
        self.nacks_by_key.values().filter(|nacks| **nacks >= attempts).count()
    }
}

impl Dispatchers {
    pub(super) fn new(attempts: u32) -> Self {
        Self { attempts, ..Self::default() }
    }

    pub(super) fn register(&mut self, index: usize, now: Moment) {
        self.each[index].registered.get_or_insert(now);
    }

    pub(super) fn letter_ids(&self) -> impl ExactSizeIterator<Item = u64> {
        self.letters.keys().copied()
    }

    pub(super) fn check(
        &mut self,
        index: usize,
        id: MessageId,
        key: &str,
        answer: &Answer,
        cx: &Context,
    ) -> Verdict {
        let message = &cx.messages[id];
        if !DISPATCHERS[index].topics.contains(&&*message.content.topic) {
            return Err(format!("{id} is sent, and its topic does not match"));
        }
        if *self.keys.entry(key.into()).or_insert((index, id)) != (index, id) {
            return Err(format!("{id} has the idempotency key of another message"));
        }
        let sent = self.each[index].sent.entry(id).or_default();
        *sent.nacks_by_key.entry(key.into()).or_default() +=
            u32::from(matches!(answer, Answer::Nack(_)));
        sent.is_taken |= *answer == Answer::Ack;
        if sent.nacks_by_key.len() > message.copies() + sent.letters {
            return Err(format!("{id} is sent again under another idempotency key"));
        }

        for &before in self.each[index].cursors.pass(id, cx.messages).unwrap_or_default() {
            let sent = self.each[index].sent.get(&before);
            let is_done =
                sent.is_some_and(|sent| sent.is_taken || sent.refusals(self.attempts) > 0);
            let message = &cx.messages[before];
            let is_owed = self.is_owed(index, message, cx.report.now_ms);
            if !is_done && is_owed && !cx.space.may_have_evicted(message) {
                return Err(format!("{id} is sent, and {before} before it is not done with"));
            }
        }
        Ok(())
    }

    pub(super) fn check_letter(
        &mut self,
        list: Letters<'_>,
        found: &DeadLetter,
        message: MessageId,
        report: &mut Report,
    ) -> Verdict {
        let index = DISPATCHERS.iter().position(|dispatcher| dispatcher.name == found.dispatcher);
        let sent =
            self.each[index.ok_or("there is no such dispatcher")?].sent.entry(message).or_default();
        let letter = self.letters.entry(found.id).or_insert_with(|| {
            report.count(Count::DeadLetters);
            sent.letters += 1;
            Letter { message, was_in_queue: false }
        });
        letter.was_in_queue |= matches!(list, Letters::Queue(_));
        if letter.message != message {
            Err(format!("letter {} was {}, and is now {message}", found.id, letter.message))
        } else if sent.letters > sent.refusals(self.attempts) {
            Err(format!("{message} has more dead letters than its NACKs explain"))
        } else {
            Ok(())
        }
    }

    /// Call only once every dead letter has been replayed to a consumer that ACKs everything.
    pub(super) fn check_nothing_owed(&self, cx: &mut Context) -> Verdict {
        let now_ms = cx.report.now_ms;
        for (index, dispatcher) in self.each.iter().enumerate() {
            let promised = cx.messages.promised(now_ms);
            for (id, message) in promised.filter(|(_, sent)| self.is_owed(index, sent, now_ms)) {
                cx.report.count(Count::OwedToDispatchers);
                if dispatcher.sent.get(&id).is_some_and(|sent| sent.is_taken) {
                    continue;
                } else if !cx.space.may_have_evicted(message) {
                    let name = DISPATCHERS[index].name;
                    return Err(format!("the consumer of {name} never took {id}"));
                }
                cx.report.count(Count::CutMessages);
            }
        }
        match self.letters.iter().find(|(_, letter)| !letter.was_in_queue) {
            Some((id, _)) => Err(format!("letter {id} never reached its dead-letter queue")),
            None => Ok(()),
        }
    }

    fn is_owed(&self, index: usize, message: &Message, now_ms: u64) -> bool {
        message.must_be_kept(now_ms)
            && self.each[index].registered.is_some_and(|registered| registered < message.sent)
            && DISPATCHERS[index].topics.contains(&&*message.content.topic)
    }
}
