//! One topic's turn with one dispatcher, and what the consumer's answer leads to.
//!
//! A NACK is retried at once, and too many in a row make a dead letter. Anything else but an ACK is
//! retried for ever, with a growing delay, and starts the count of NACKs again. A consumer that
//! asks for a pause gets it in all its topics.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::time::Duration;

use segment_store::{Offset, QueueId};

use super::Dispatching;
use super::dead_letter::DeadLetters;
use super::dispatcher::Dispatcher;
use super::topic_queue::TopicReader;
use crate::context::Context;
use crate::delivery::{Activity, DispatcherSettings, DispatcherStatus};
use crate::event::{Subject, Why};
use crate::ids::DispatcherId;
use crate::log::{
    DispatchChange, LoggedMessage, MAX_PAGE_MESSAGES, Page, Persistence, PersistenceError, Query,
    Record, StoredLetter,
};
use crate::message::Message;
use crate::reader::Stretch;
use crate::stats::report_damage;
use crate::time::Timestamp;

const FIRST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(60);

/// A dispatcher's page holds this much at most, unless its first message alone is larger.
const PAGE_BYTES: usize = 16 << 10;

/// The right to send one topic's next message, from
/// [`Queues::poll_lease`](crate::dispatch::Queues::poll_lease). A topic has one lease at a time.
#[derive(Debug)]
pub struct Lease {
    turn: Turn,
    /// The read of a new page, unless the turn's page has the next message.
    query: Option<Query>,
}

/// A lease and its message, for [`Queues::finish`](crate::dispatch::Queues::finish).
#[derive(Debug)]
pub struct Turn {
    dispatcher: DispatcherId,
    queue: QueueId,
    /// The turn's message is the first of `page` from this offset on.
    checkpoint: Offset,
    page: Page,
    /// The messages that an administrator has skipped.
    skipped: BTreeSet<Offset>,
    is_retry: bool,
    seed: u64,
    /// The time by which a message must not have expired.
    now: Timestamp,
}

/// A message to send to a consumer.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dispatch<'a> {
    /// The topic that the message was published or posted to.
    pub topic: &'a str,
    /// The payload. For a post, the JSON text of its content.
    pub payload: &'a [u8],
    /// A key that is the same each time this dispatcher sends this message, and differs for any
    /// other. A replayed dead letter counts as a new message, and so does each after a rewind.
    pub idempotency_key: String,
}

/// The outcome of sending a message to a consumer.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// The consumer accepted the message.
    Ack,
    /// The consumer refused the message, with this cause.
    Nack(String),
    /// No valid answer came, for this cause: the consumer was down, broken or too slow.
    Failed(String),
    /// As `Failed`, and the consumer has asked to be sent nothing for this long.
    Paused(String, Duration),
}

impl Lease {
    /// Whether [`measure`](Self::measure) and [`read`](Self::read) may wait for the disk.
    pub fn needs_disk(&self) -> bool {
        self.query.is_some()
    }

    /// The memory that this turn's message will need: the size of its record, plus
    /// `request_bytes(topic, payload)`. This copies nothing.
    pub fn measure(
        &self,
        persistence: &dyn Persistence,
        request_bytes: impl Fn(&str, &[u8]) -> usize,
    ) -> Result<usize, PersistenceError> {
        let size = |record: segment_store::Record<'_>| {
            let message = LoggedMessage::new(record).map(|logged| logged.stored.message);
            let request = message.map(|sent| request_bytes(sent.topic.as_str(), sent.payload));
            record.as_bytes().len() + request.unwrap_or(0)
        };
        let Some(Query::Scan { queues, range, .. }) = &self.query else {
            return Ok(self.turn.record().map_or(0, size));
        };
        let mut bytes = 0;
        persistence.read(queues, range.clone(), &mut |result| {
            let Ok(record) = result else { return ControlFlow::Continue(()) };
            bytes = size(record);
            ControlFlow::Break(())
        })?;
        Ok(bytes)
    }

    /// Reads the topic's next message, from the log unless an earlier turn's page has it.
    pub fn read(self, persistence: &dyn Persistence) -> Result<Turn, PersistenceError> {
        let Some(query) = self.query else { return Ok(self.turn) };
        Ok(Turn { page: query.run_within(PAGE_BYTES, persistence)?, ..self.turn })
    }
}

impl Turn {
    /// The message to send, if there is one. If not, finish the turn anyway, with any answer.
    pub fn dispatch(&self) -> Option<Dispatch<'_>> {
        let LoggedMessage { record, stored, .. } = LoggedMessage::new(self.record()?)?;
        let (topic, payload) = (stored.message.topic.as_str(), stored.message.payload);
        // Offsets are reused after a backup is restored, so the key includes a checksum.
        let checksum = crc32c::crc32c_append(crc32c::crc32c(topic.as_bytes()), payload);
        let idempotency_key =
            format!("{:016x}-{:x}-{checksum:08x}", self.seed, record.offset().get());
        let dispatch = Dispatch { topic, payload, idempotency_key };
        let is_skipped = self.skipped.contains(&record.offset());
        (!is_skipped && !stored.message.has_expired(self.now)).then_some(dispatch)
    }

    fn record(&self) -> Option<segment_store::Record<'_>> {
        self.page.record_from(self.checkpoint)
    }
}

/// What becomes of a turn's message.
enum Disposition {
    Passed,
    DeadLetter,
    RetryNow,
    RetryAfter(Duration),
}

impl Dispatching {
    pub(crate) fn poll_lease(&mut self, cx: &Context, id: DispatcherId) -> Option<Lease> {
        let Dispatcher { definition, settings, schedule, rewind: None, .. } =
            self.dispatchers.get_mut(id)?
        else {
            return None;
        };
        let (concurrency, now, durable) =
            (settings.as_ref()?.concurrency.get(), cx.clock.now(), cx.journal.durable());
        let (queue, is_retry) = schedule.lease(concurrency, now, durable)?;
        let topic = self.topics.get_mut(queue).expect("a queue with a busy reader lasts");
        let past = topic.rewound().find(|(dispatcher, ..)| *dispatcher == id);
        let topic = topic.reader(id).expect("a busy reader lasts");
        let checkpoint = topic.checkpoint();
        let page =
            schedule.pages.remove(&queue).filter(|page| page.record_from(checkpoint).is_some());
        // With more topics than slots, the rest of a page would be discarded, so read one record.
        let limit =
            if is_retry || schedule.is_crowded(concurrency) { 1 } else { MAX_PAGE_MESSAGES };
        let (stretch, now) = match past {
            // The past was asked for, so nothing in it counts as expired.
            Some((_, history, range)) => {
                (Stretch { queues: vec![queue, history], range }, Timestamp(0))
            }
            None => (Stretch { queues: vec![queue], range: checkpoint..Offset::MAX }, now),
        };
        let query = match page {
            Some(_) => None,
            None => topic.reader.next_page(stretch, durable, limit, &cx.journal),
        };
        let (page, seed) = (page.unwrap_or_default(), definition.seed);
        let skipped =
            topic.reader.detour().map(|detour| detour.skipped.clone()).unwrap_or_default();
        let turn = Turn { dispatcher: id, queue, checkpoint, page, skipped, is_retry, seed, now };
        Some(Lease { turn, query })
    }

    pub(crate) fn finish(&mut self, cx: &mut Context, mut turn: Turn, answer: Answer) {
        let (id, queue) = (turn.dispatcher, turn.queue);
        let Some(Dispatcher { definition, settings: Some(settings), schedule, status, .. }) =
            self.dispatchers.get_mut(id)
        else {
            return;
        };
        let Some(topic) = self.topics.get_mut(queue) else { return };
        let end = topic.end();
        let Some(reader) = topic.reader(id) else { return };
        schedule.end_lease(turn.is_retry);
        for damage in turn.page.damage.drain(..) {
            let cost = format!("a message for dispatcher {:?}", settings.name);
            report_damage(&mut cx.stats, &damage, cost);
        }
        if let Answer::Paused(_, pause) = answer {
            schedule.pause(cx.clock.now().after(pause));
        }
        if turn.seed != definition.seed {
            // The dispatcher has been rewound meanwhile, and will come to this message again.
            return schedule.push(queue, Offset::ZERO);
        }
        // The backlog may have been cut meanwhile.
        let record = turn.record().filter(|record| record.offset() >= reader.checkpoint());
        let disposition = match record.and_then(LoggedMessage::new) {
            Some(logged) if reader.reader.has_skipped(logged.record.offset()) => {
                Disposition::Passed
            }
            Some(logged) if logged.stored.message.has_expired(turn.now) => {
                cx.stats.count_drops(|drops| &mut drops.expired, 1);
                cx.events.add_drops(Subject::dispatcher(&settings.name), Why::EXPIRED, 1);
                let topic = logged.stored.message.topic.as_str();
                tracing::info!(dispatcher = ?settings.name, ?topic, "dropping a message that expired");
                Disposition::Passed
            }
            Some(logged) => {
                reader.reader.advance_to(logged.record.offset());
                apply_answer(cx, logged, answer, reader, settings, status, &mut self.dead_letters)
            }
            None => Disposition::Passed,
        };
        match disposition {
            Disposition::RetryNow => schedule.push_first(queue),
            Disposition::RetryAfter(delay) => {
                return schedule.push_retry(queue, cx.clock.now().after(delay));
            }
            Disposition::Passed | Disposition::DeadLetter => {
                if let Some(record) = record {
                    reader.reader.count_out(record.offset(), record.as_bytes().len());
                    cx.note_released_bytes(record.offset(), record.as_bytes().len() as u64);
                }
                let next =
                    turn.record().and_then(|record| turn.page.record_from(record.offset().next()));
                let next = next.map(|next| next.offset()).or(turn.page.scanned_to);
                reader.reader.advance_to(next.unwrap_or_default());
                (reader.nacks, reader.failures) = (0, 0);
                if reader.checkpoint() >= end {
                    reader.activity = Activity::CaughtUp;
                } else {
                    // The next turn waits for `end` to be durable, unless its message already is.
                    let is_durable = reader.checkpoint() < cx.journal.durable();
                    schedule.push(queue, if is_durable { Offset::ZERO } else { end });
                }
            }
        }
        let has_more = turn.page.len_bytes() <= PAGE_BYTES
            && turn.page.record_from(reader.checkpoint()).is_some();
        if has_more && schedule.pages.len() < settings.concurrency.get() {
            schedule.pages.insert(queue, turn.page);
        }
        match disposition {
            // The checkpoint shares the letter's batch, so a crash cannot lose or repeat it.
            Disposition::DeadLetter => topic.record(queue, &mut cx.journal),
            Disposition::Passed => self.topics.note_progress(queue),
            Disposition::RetryNow | Disposition::RetryAfter(_) => {}
        }
    }
}

/// Counts the consumer's `answer`, and stores the message as a dead letter on the last NACK.
fn apply_answer(
    cx: &mut Context,
    logged: LoggedMessage<'_>,
    answer: Answer,
    reader: &mut TopicReader,
    settings: &DispatcherSettings,
    status: &mut DispatcherStatus,
    dead_letters: &mut DeadLetters,
) -> Disposition {
    let (name, Message { topic, payload, .. }) = (&settings.name, logged.stored.message);
    let cause = match answer {
        Answer::Ack => {
            status.acknowledged += 1;
            cx.stats.messages_dispatched += 1;
            return Disposition::Passed;
        }
        Answer::Nack(_) if reader.nacks + 1 < settings.attempts.get() => {
            (reader.nacks, reader.failures) = (reader.nacks + 1, 0);
            return Disposition::RetryNow;
        }
        Answer::Nack(cause) if cx.capacity.admit(&cx.journal, logged.record_bytes()) => {
            tracing::warn!(dispatcher = ?name, topic = ?topic.as_str(), ?cause, "keeping a dead letter");
            let (attempts, unix_ms) = (settings.attempts.get(), cx.clock.unix_ms());
            let letter =
                StoredLetter { dispatcher: name, cause: &cause, attempts, unix_ms, topic, payload };
            let letter = Record::Dispatch(DispatchChange::DeadLetter(letter));
            dead_letters.append(&mut cx.journal, name, &settings.dead_letters, &letter);
            return Disposition::DeadLetter;
        }
        Answer::Nack(_) => "storage has no room for a dead letter".into(),
        Answer::Failed(cause) | Answer::Paused(cause, _) => cause,
    };
    // Log sparingly: a dead consumer would otherwise cause a warning for each topic.
    if status.last_failure.as_ref() != Some(&cause) || (status.failures + 1).is_power_of_two() {
        tracing::warn!(dispatcher = ?name, topic = ?topic.as_str(), ?cause, "cannot dispatch, and will try again");
    }
    (status.failures, status.last_failure) = (status.failures + 1, Some(cause));
    let delay = FIRST_DELAY.saturating_mul(2u32.saturating_pow(reader.failures)).min(LONGEST_DELAY);
    (reader.nacks, reader.failures) = (0, reader.failures.saturating_add(1));
    Disposition::RetryAfter(delay)
}
