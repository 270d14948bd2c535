//! A dispatcher's turn: the topics that it has leased, and the batch that is read from them.
//!
//! Topics are read in order until the batch is full, outside the broker's lock. So a turn's memory
//! depends on the batch's size, and never on the backlog's.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::time::Duration;

use segment_store::{Offset, QueueId};
use smallvec::SmallVec;

use super::Dispatching;
use super::dispatcher::Dispatcher;
use super::schedule::Permit;
use crate::context::Context;
use crate::ids::DispatcherId;
use crate::log::{LoggedMessage, MAX_PAGE_MESSAGES, Page, Persistence, PersistenceError, Query};
use crate::message::Message;
use crate::reader::Stretch;
use crate::time::{Calendar, Timestamp};

/// Without batches, a page holds this much at most, unless its first message alone is larger.
pub(super) const PAGE_BYTES: usize = 16 << 10;

/// The right to send the next messages of some topics, from
/// [`Queues::poll_lease`](crate::dispatch::Queues::poll_lease). A topic is in one lease at a time.
#[derive(Debug)]
pub struct Lease {
    turn: Turn,
    max_messages: usize,
    max_bytes: usize,
}

/// A lease and its batch, for [`Queues::finish`](crate::dispatch::Queues::finish).
#[derive(Debug)]
pub struct Turn {
    pub(super) dispatcher: DispatcherId,
    pub(super) seed: u64,
    pub(super) permit: Permit,
    pub(super) parts: Vec<Part>,
    /// Whether the batch has no room for more.
    pub(super) is_full: bool,
    pub(crate) calendar: Calendar,
}

/// One topic's share of a turn.
#[derive(Debug)]
pub(super) struct Part {
    pub(super) queue: QueueId,
    /// The part has every message of its topic from the checkpoint up to this offset.
    pub(super) end: Offset,
    pub(super) page: Page,
    pub(super) entries: SmallVec<[Entry; 1]>,
    /// Whether the batch was full before this topic's first message.
    pub(super) is_left_out: bool,
    /// Whether the turn was ended at a refused message of this topic.
    pub(super) ends_at_refusal: bool,
    /// The read of a new page, unless `page` has the next message.
    query: Option<Query>,
    max_messages: usize,
    /// The messages that have become dead letters ahead of their turn.
    skipped: BTreeSet<Offset>,
    /// The time by which a message must not have expired.
    now: Timestamp,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Entry {
    pub(super) offset: Offset,
    pub(super) record_bytes: usize,
    pub(super) fate: Fate,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Sent,
    Skipped,
    Expired,
    /// The message was made from one that this dispatcher published here.
    Looped,
}

/// A message to send to a consumer.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dispatch<'a> {
    /// The message's place in the log.
    pub offset: u64,
    /// The topic that the message was published or posted to.
    pub topic: &'a str,
    /// The payload. For a post, the JSON text of its content.
    pub payload: &'a [u8],
    /// See [`idempotency_key`].
    pub idempotency_key: String,
}

/// A key that is the same each time one dispatcher sends one message, and differs for any other. A
/// replayed dead letter counts as a new message, and so does each after a rewind.
pub fn idempotency_key(seed: u64, offset: u64, topic: &str, payload: &[u8]) -> String {
    // Offsets are reused after a backup is restored, so the key includes a checksum.
    let checksum = crc32c::crc32c_append(crc32c::crc32c(topic.as_bytes()), payload);
    format!("{seed:016x}-{offset:x}-{checksum:08x}")
}

impl Lease {
    /// Whether [`measure`](Self::measure) and [`read`](Self::read) may wait for the disk.
    pub fn needs_disk(&self) -> bool {
        self.turn.parts.iter().any(|part| part.query.is_some())
    }

    /// The memory that the first message will need: the size of its record, plus
    /// `request_bytes(topic, payload)`. This copies nothing. Any further messages fit within the
    /// dispatcher's `batch_bytes`.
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
        let first = &self.turn.parts[0];
        let Some(Query::Scan { queues, range, .. }) = &first.query else {
            return Ok(first.page.record_from(first.end).map_or(0, size));
        };
        let mut bytes = 0;
        persistence.read(queues, range.clone(), &mut |result| {
            let Ok(record) = result else { return ControlFlow::Continue(()) };
            bytes = size(record);
            ControlFlow::Break(())
        })?;
        Ok(bytes)
    }

    /// Reads the batch, from the log unless an earlier turn's page has it.
    pub fn read(self, persistence: &dyn Persistence) -> Result<Turn, PersistenceError> {
        let Self { mut turn, max_messages: mut room, max_bytes: mut room_bytes } = self;
        let is_batched = room > 1;
        for (index, part) in turn.parts.iter_mut().enumerate() {
            part.is_left_out = turn.is_full;
            if part.is_left_out {
                continue;
            }
            let count = room.min(part.max_messages);
            if let Some(mut query) = part.query.take() {
                if is_batched && let Query::Scan { limit, .. } = &mut query {
                    *limit = count;
                }
                part.page = match index {
                    0 => query.run_within(room_bytes, persistence)?,
                    _ => query.run_strictly_within(room_bytes, persistence)?,
                };
            }
            part.take(count, turn.dispatcher);
            room -= part.entries.len();
            room_bytes = room_bytes.saturating_sub(part.page.len_bytes());
            part.is_left_out = part.page.is_cut && part.entries.is_empty();
            turn.is_full = room == 0 || room_bytes == 0 || part.page.is_cut;
        }
        Ok(turn)
    }
}

impl Part {
    /// Takes up to `count` messages from the page into the batch.
    fn take(&mut self, count: usize, dispatcher: DispatcherId) {
        while let Some(record) = self.page.record_from(self.end) {
            let offset = record.offset();
            if self.entries.len() == count {
                self.end = offset;
                return;
            }
            let fate = match LoggedMessage::new(record).map(|logged| logged.stored) {
                _ if self.skipped.contains(&offset) => Fate::Skipped,
                Some(stored) if stored.message.has_expired(self.now) => Fate::Expired,
                Some(stored) if stored.origin.has_passed(dispatcher) => Fate::Looped,
                Some(_) => Fate::Sent,
                None => Fate::Skipped,
            };
            self.entries.push(Entry { offset, record_bytes: record.as_bytes().len(), fate });
            self.end = offset.next();
        }
        self.end = self.end.max(self.page.scanned_to.unwrap_or_default());
    }

    pub(super) fn sent(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.fate == Fate::Sent)
    }

    pub(super) fn message_at(&self, offset: Offset) -> Option<LoggedMessage<'_>> {
        LoggedMessage::new(self.page.record_from(offset)?)
    }
}

impl Turn {
    /// The first message to send, if there is one. If not, finish the turn anyway, with any answer.
    pub fn dispatch(&self) -> Option<Dispatch<'_>> {
        self.dispatches().next()
    }

    /// The messages to send, topic by topic, and in order within each.
    pub fn dispatches(&self) -> impl Iterator<Item = Dispatch<'_>> {
        self.logged().map(|(_, LoggedMessage { record, stored, .. })| {
            let (offset, Message { topic, payload, .. }) = (record.offset().get(), stored.message);
            let idempotency_key = idempotency_key(self.seed, offset, topic.as_str(), payload);
            Dispatch { offset, topic: topic.as_str(), payload, idempotency_key }
        })
    }

    /// The dispatcher's random number, for [`idempotency_key`]. A rewind changes it.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The size of the records that the turn holds.
    pub fn len_bytes(&self) -> usize {
        self.parts.iter().map(|part| part.page.len_bytes()).sum()
    }

    /// Keeps only the first `count` messages to send. The others wait for a later turn.
    pub fn truncate(&mut self, mut count: usize) {
        for part in &mut self.parts {
            let Some(cut) = part.sent().nth(count).map(|entry| entry.offset) else {
                count -= part.sent().count();
                continue;
            };
            part.entries.retain(|entry| entry.offset < cut);
            (part.end, part.is_left_out) = (cut, part.entries.is_empty());
            (count, self.is_full) = (0, true);
        }
    }

    /// Drops the messages after the one at `offset`, which the destination has refused. They wait
    /// for later turns, in which that message's topic begins with few.
    pub fn end_at_refusal(&mut self, offset: u64) {
        let mut count = 0;
        for part in &mut self.parts {
            let found = part.sent().position(|entry| entry.offset.get() == offset);
            if let Some(index) = found {
                part.ends_at_refusal = true;
                return self.truncate(count + index + 1);
            }
            count += part.sent().count();
        }
    }

    pub(crate) fn logged(&self) -> impl Iterator<Item = (QueueId, LoggedMessage<'_>)> {
        self.parts.iter().flat_map(|part| {
            part.sent().filter_map(|entry| Some((part.queue, part.message_at(entry.offset)?)))
        })
    }
}

impl Dispatching {
    pub(crate) fn poll_lease(&mut self, cx: &Context, id: DispatcherId) -> Option<Lease> {
        let Dispatcher { definition, settings: Some(settings), schedule, rewind: None, .. } =
            self.dispatchers.get_mut(id)?
        else {
            return None;
        };
        let (concurrency, batch) = (settings.concurrency.get(), settings.batch.get());
        let (now, durable) = (cx.clock.now(), cx.journal.durable());
        let (group, permit) = schedule.lease(concurrency, batch, now, durable)?;
        // With more topics than places, the rest of a page would be discarded, so read one record.
        let limit =
            if permit.is_retry || schedule.is_crowded(concurrency) { 1 } else { MAX_PAGE_MESSAGES };
        let lease_part = |queue| {
            let topic = self.topics.get_mut(queue).expect("a queue with a busy reader lasts");
            let (past, end) = (topic.rewound().find(|(reader, ..)| *reader == id), topic.end());
            let topic = topic.reader(id).expect("a busy reader lasts");
            let checkpoint = topic.checkpoint();
            let page =
                schedule.pages.remove(&queue).filter(|page| page.record_from(checkpoint).is_some());
            let (stretch, now) = match past {
                // The past was asked for, so nothing in it counts as expired.
                Some((_, history, range)) => {
                    (Stretch { queues: vec![queue, history], range }, Timestamp(0))
                }
                None => (Stretch { queues: vec![queue], range: checkpoint..end }, now),
            };
            let query = match page {
                Some(_) => None,
                None => topic.reader.next_page(stretch, durable, limit, &cx.journal),
            };
            let skipped = topic.reader.detour().map(|detour| detour.skipped.clone());
            Part {
                queue,
                end: checkpoint,
                page: page.unwrap_or_default(),
                entries: SmallVec::new(),
                is_left_out: false,
                ends_at_refusal: false,
                query,
                max_messages: match topic.suspects {
                    0 => batch.min(topic.window as usize),
                    suspects => (suspects as usize / 2).max(1),
                },
                skipped: skipped.unwrap_or_default(),
                now,
            }
        };
        let parts = group.into_iter().map(lease_part).collect();
        let (seed, calendar) = (definition.seed, cx.calendar.clone());
        let turn = Turn { dispatcher: id, seed, permit, parts, is_full: false, calendar };
        let max_bytes = if batch > 1 { settings.batch_bytes } else { PAGE_BYTES };
        Some(Lease { turn, max_messages: batch, max_bytes })
    }

    pub(crate) fn is_in_the_way(&self, turn: &Turn, waited: Duration, now: Timestamp) -> bool {
        let Some(Dispatcher { settings: Some(settings), schedule, .. }) =
            self.dispatchers.get(turn.dispatcher)
        else {
            return false;
        };
        let topics = turn.parts.iter().filter(|part| part.sent().next().is_some()).count();
        schedule.is_in_the_way(turn.permit, topics, settings.concurrency.get(), waited, now)
    }
}
