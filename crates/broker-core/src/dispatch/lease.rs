//! One topic's turn with one dispatcher, and what the consumer's answer leads to.
//!
//! A NACK is retried at once, and too many in a row make a dead letter. Anything else but an ACK is
//! retried for ever, with a growing delay, and starts the count of NACKs again. A consumer that
//! asks for a pause gets it in all its topics.

use std::ops::{ControlFlow, Range};
use std::time::Duration;

use segment_store::{Offset, QueueId};

use super::dispatcher::Dispatcher;
use super::topic_queue::Activity;
use super::{Change, DispatcherId, Dispatching, Letters, StoredLetter};
use crate::fetch::{Found, Page, Query};
use crate::message::Message;
use crate::record::Record;
use crate::state::{State, report_damage};
use crate::time::Timestamp;
use crate::{Persistence, PersistenceError};

const FIRST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(60);

/// A topic's turn, from [`Queues::poll_lease`](super::Queues::poll_lease). The topic gets no other
/// until this one is finished.
#[derive(Debug)]
pub struct Lease {
    dispatcher: DispatcherId,
    queue: QueueId,
    range: Range<Offset>,
    is_retry: bool,
    seed: u64,
    now: Timestamp,
}

/// A lease and its message, for [`Queues::finish`](super::Queues::finish).
#[derive(Debug)]
pub struct Turn {
    lease: Lease,
    page: Page,
}

/// A message to send to a consumer.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dispatch<'a> {
    /// Where it was published or posted.
    pub topic: &'a str,
    /// Its bytes. For a post, the JSON text of its content.
    pub payload: &'a [u8],
    /// The same each time that this dispatcher sends this message, and for no other message. A
    /// replayed dead letter is another message.
    pub idempotency_key: String,
}

/// What came of sending a message.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// The consumer has taken it.
    Ack,
    /// The consumer turned it down, with this cause.
    Nack(String),
    /// There was no telling, for this cause: the consumer was down, broken or too slow.
    Failed(String),
    /// As `Failed`, and the consumer has asked to be sent nothing for this long.
    Paused(String, Duration),
}

impl Lease {
    /// The memory that this turn will need: the size of the record that [`read`](Self::read) would
    /// copy, and what `request_bytes` says of its topic and payload. This copies nothing, but may
    /// wait for the disk.
    pub fn measure(
        &self,
        persistence: &dyn Persistence,
        request_bytes: impl Fn(&str, &[u8]) -> usize,
    ) -> Result<usize, PersistenceError> {
        let mut bytes = 0;
        persistence.read(&[self.queue], self.range.clone(), &mut |found| {
            let Ok(record) = found else { return ControlFlow::Continue(()) };
            let message = Found::new(record).map(|found| found.stored.message);
            bytes = record.as_bytes().len()
                + message.map_or(0, |Message { topic, payload, .. }| {
                    request_bytes(topic.as_str(), payload)
                });
            ControlFlow::Break(())
        })?;
        Ok(bytes)
    }

    /// Reads the topic's next message, which may wait for the disk.
    pub fn read(self, persistence: &dyn Persistence) -> Result<Turn, PersistenceError> {
        let query = Query::Scan { queues: vec![self.queue], range: self.range.clone(), limit: 1 };
        Ok(Turn { page: query.run(persistence)?, lease: self })
    }
}

impl Turn {
    /// None if there is nothing to send after all. The turn must still be finished, with any answer.
    pub fn dispatch(&self) -> Option<Dispatch<'_>> {
        let (offset, message) =
            self.message().filter(|(_, own)| !own.has_expired(self.lease.now))?;
        let (topic, payload) = (message.topic.as_str(), message.payload);
        // A restored backup gives offsets out again, so the key depends on the message too.
        let checksum = crc32c::crc32c_append(crc32c::crc32c(topic.as_bytes()), payload);
        let idempotency_key = format!("{:016x}-{:x}-{checksum:08x}", self.lease.seed, offset.get());
        Some(Dispatch { topic, payload, idempotency_key })
    }

    fn message(&self) -> Option<(Offset, Message<'_>)> {
        let (offset, found) = self.page.messages().next()?;
        Some((offset, found?.stored.message))
    }
}

pub(super) fn poll(state: &mut State, id: DispatcherId) -> Option<Lease> {
    let Dispatching { dispatchers, topics, .. } = &mut state.dispatching;
    let (dispatcher, now, durable) =
        (dispatchers.get_mut(id)?, state.clock.now(), state.journal.durable());
    let concurrency = dispatcher.settings.as_ref()?.concurrency.get();
    let (queue, is_retry) = dispatcher.schedule.lease(concurrency, now, durable)?;
    let reader = topics.get_mut(queue).and_then(|topic| topic.reader(id));
    let checkpoint = reader.expect("a queue with a busy reader lasts").checkpoint;
    let (range, seed) = (checkpoint..durable.max(checkpoint), dispatcher.definition.seed);
    Some(Lease { dispatcher: id, queue, range, is_retry, seed, now })
}

pub(super) fn finish(state: &mut State, turn: &Turn, answer: Answer) {
    let Lease { dispatcher: id, queue, is_retry, .. } = turn.lease;
    let State { dispatching, journal, capacity, clock, stats, .. } = state;
    let Dispatching { dispatchers, topics, dead_letters, .. } = dispatching;
    let Some(Dispatcher { settings: Some(settings), schedule, status, .. }) =
        dispatchers.get_mut(id)
    else {
        return;
    };
    let Some(topic) = topics.get_mut(queue) else { return };
    let end = topic.end();
    let Some(reader) = topic.reader(id) else { return };
    schedule.end_lease(is_retry);
    for damage in &turn.page.damage {
        report_damage(stats, damage, format_args!("a message for dispatcher {:?}", settings.name));
    }

    if let Answer::Paused(_, pause) = answer {
        schedule.pause(clock.now().after(pause));
    }

    let (name, mut is_dead) = (&settings.name, false);
    // The backlog may have been cut meanwhile.
    let is_owed = |offset: Offset| offset >= reader.checkpoint;
    let record = turn.page.records().find(|record| is_owed(record.offset()));
    let answer = match (answer, record) {
        (Answer::Nack(_), Some(record))
            if reader.nacks + 1 >= settings.attempts.get()
                && !capacity.admit(journal, record.as_bytes().len()) =>
        {
            Answer::Failed("storage has no room for a dead letter".into())
        }
        (answer, _) => answer,
    };
    match (turn.message().filter(|(offset, _)| is_owed(*offset)), answer) {
        (None, _) => {}
        (Some((_, message)), _) if message.has_expired(turn.lease.now) => {
            stats.count_drops(|drops| &mut drops.expired, 1);
            tracing::info!(dispatcher = ?name, topic = ?message.topic.as_str(), "dropping a message that expired");
        }
        (Some(_), Answer::Ack) => status.acknowledged += 1,
        (Some((offset, message)), Answer::Failed(cause) | Answer::Paused(cause, _)) => {
            // With many topics and a dead consumer, one line for each would drown the log.
            if status.last_failure.as_ref() != Some(&cause)
                || (status.failures + 1).is_power_of_two()
            {
                let topic = message.topic.as_str();
                tracing::warn!(dispatcher = ?name, ?topic, ?cause, "cannot dispatch, and will try again");
            }
            (status.failures, status.last_failure) = (status.failures + 1, Some(cause));
            let delay =
                FIRST_DELAY.saturating_mul(2u32.saturating_pow(reader.failures)).min(LONGEST_DELAY);
            (reader.checkpoint, reader.nacks) = (offset, 0);
            reader.failures = reader.failures.saturating_add(1);
            return schedule.push_retry(queue, clock.now().after(delay));
        }
        (Some((offset, _)), Answer::Nack(_)) if reader.nacks + 1 < settings.attempts.get() => {
            (reader.checkpoint, reader.nacks, reader.failures) = (offset, reader.nacks + 1, 0);
            return schedule.push_first(queue);
        }
        (Some((_, Message { topic, payload, .. })), Answer::Nack(cause)) => {
            tracing::warn!(dispatcher = ?name, topic = ?topic.as_str(), ?cause, "keeping a dead letter");
            let (attempts, unix_ms) = (settings.attempts.get(), clock.unix_ms());
            let letter =
                StoredLetter { dispatcher: name, cause: &cause, attempts, unix_ms, topic, payload };
            let attached = settings.dead_letters.iter().map(|name| Letters::Queue(name));
            let letter = Record::Dispatch(Change::DeadLetter(letter));
            dead_letters.append(journal, attached.chain([Letters::Dispatcher(name)]), &letter);
            is_dead = true;
        }
    }

    reader.checkpoint = reader.checkpoint.max(turn.page.scanned_to.unwrap_or_default());
    record.into_iter().for_each(|record| reader.tally.pass(record));
    (reader.nacks, reader.failures) = (0, 0);
    if reader.checkpoint >= end {
        reader.activity = Activity::CaughtUp;
    } else {
        // The next message may be durable already. If not, the last one is by `end`.
        let needed = if reader.checkpoint < journal.durable() { Offset::ZERO } else { end };
        schedule.push(queue, needed);
    }
    if is_dead {
        // In the letter's own batch: a crash neither loses it nor makes a second.
        topic.record(queue, journal);
    } else {
        topics.note_progress(queue);
    }
    state.note_passed(&turn.page);
}
