//! Queries on the log, and the pages of records that they return. They run outside the lock.

use std::ops::{ControlFlow, Range};

use mqtt_codec::QoS;
use segment_store::{Corruption, Offset, QueueId};

use super::{
    Journal, MAX_PIECE_BYTES, PayloadPlace, Persistence, Record, Result, Selection, StoredMessage,
};
use crate::ids::history_topic_queue;
use crate::time::Timestamp;

/// A read ends at the first record that takes it past this size.
const MAX_PAGE_BYTES: usize = 256 << 10;
/// The most messages in one page, which bounds the time that the broker spends handling it.
pub(crate) const MAX_PAGE_MESSAGES: usize = 1024;

#[derive(Debug)]
pub(crate) enum Query {
    /// The first `limit` records of some queues.
    Scan { queues: Vec<QueueId>, range: Range<Offset>, limit: usize },
    /// The first `limit` selected messages of the histories, or as many as a brief scan finds.
    Select { selection: Selection, range: Range<Offset>, limit: usize },
    /// Exactly these records, in this order.
    Each(Vec<(QueueId, Offset)>),
    /// Only the offset of each queue's first record in its range, or else the range's end.
    Seek(Vec<(QueueId, Range<Offset>)>),
}

impl Query {
    /// A scan of the [`readable`] part of `range`.
    pub(crate) fn scan(
        queues: Vec<QueueId>,
        range: Range<Offset>,
        limit: usize,
        journal: &Journal,
    ) -> Self {
        Self::Scan { queues, range: readable(range, journal), limit: limit.min(MAX_PAGE_MESSAGES) }
    }

    /// Reads whole records, however large.
    pub(crate) fn run(self, persistence: &dyn Persistence) -> Result<Page> {
        self.fill(Page::default(), persistence)
    }

    /// As [`Self::run`], but leaves large payloads in the log. See [`LoggedMessage::left_in_log`].
    pub(crate) fn run_without_large_payloads(self, persistence: &dyn Persistence) -> Result<Page> {
        self.fill(Page { leaves_large_payloads: true, ..Page::default() }, persistence)
    }

    /// As [`Self::run`], but the page stays within `max_bytes`, unless its first record is larger.
    pub(crate) fn run_within(
        self,
        max_bytes: usize,
        persistence: &dyn Persistence,
    ) -> Result<Page> {
        self.fill(Page { max_bytes: Some(max_bytes), ..Page::default() }, persistence)
    }

    /// As [`Self::run_within`], but a first record that is too large is left out too.
    pub(crate) fn run_strictly_within(
        self,
        max_bytes: usize,
        persistence: &dyn Persistence,
    ) -> Result<Page> {
        let page = Page { max_bytes: Some(max_bytes), is_strict: true, ..Page::default() };
        self.fill(page, persistence)
    }

    fn fill(self, mut page: Page, persistence: &dyn Persistence) -> Result<Page> {
        match self {
            Self::Scan { queues, range, limit } => {
                page.scanned_to = Some(range.end);
                persistence.read(&queues, range, &mut |result| {
                    if let Some(end) = page.ends_before(&result) {
                        (page.scanned_to, page.is_cut) = (Some(end), result.is_ok());
                        return ControlFlow::Break(());
                    }
                    let Some(offset) = page.push(result) else { return ControlFlow::Continue(()) };
                    let max_bytes = page.max_bytes.unwrap_or(MAX_PAGE_BYTES);
                    if page.entries.len() < limit && page.len_bytes() < max_bytes {
                        return ControlFlow::Continue(());
                    }
                    page.scanned_to = Some(offset.next());
                    ControlFlow::Break(())
                })?;
            }
            Self::Select { selection, range, limit } => {
                let mut damage = Vec::new();
                let end = selection.scan(persistence, range, &mut damage, |record| {
                    page.push(Ok(record));
                    match page.entries.len() < limit && page.len_bytes() < MAX_PAGE_BYTES {
                        true => ControlFlow::Continue(()),
                        false => ControlFlow::Break(()),
                    }
                })?;
                (page.scanned_to, page.damage) = (Some(end), damage);
            }
            Self::Seek(list) => {
                for (queue, range) in list {
                    let mut first = range.end;
                    persistence.read(&[queue], range, &mut |result| match result {
                        Ok(record) => {
                            first = record.offset();
                            ControlFlow::Break(())
                        }
                        // Each queue's read repeats damage whose queue is unknown, so deduplicate.
                        Err(damage) => {
                            page.damage.extend((!page.damage.contains(&damage)).then_some(damage));
                            ControlFlow::Continue(())
                        }
                    })?;
                    page.entries.push((first, 0..0));
                }
            }
            Self::Each(list) => {
                for (queue, offset) in list {
                    let mut is_found = false;
                    persistence.read(&[queue], offset..offset.next(), &mut |result| {
                        is_found = page.push(result).is_some();
                        ControlFlow::Break(())
                    })?;
                    page.entries.extend((!is_found).then_some((offset, 0..0)));
                    if page.len_bytes() >= MAX_PAGE_BYTES {
                        break;
                    }
                }
            }
        }
        Ok(page)
    }

    pub(crate) fn end(&self) -> Offset {
        match self {
            Self::Scan { range, .. } | Self::Select { range, .. } => range.end,
            Self::Seek(list) => list.iter().map(|(_, range)| range.end).max().unwrap_or_default(),
            Self::Each(list) => list.iter().map(|(_, at)| at.next()).max().unwrap_or_default(),
        }
    }
}

/// The durable part of `range`, or if there is none, the part that has been appended so far.
pub(crate) fn readable(range: Range<Offset>, journal: &Journal) -> Range<Offset> {
    let durable = journal.durable();
    let end = if range.start < durable { durable } else { journal.next_offset() };
    range.start..range.end.min(end)
}

/// Records copied out of the log.
#[derive(Debug, Default)]
pub(crate) struct Page {
    bytes: Vec<u8>,
    entries: Vec<(Offset, Range<usize>)>,
    max_bytes: Option<usize>,
    /// Whether `max_bytes` holds for the first record too.
    is_strict: bool,
    /// Whether the page ends before a record that did not fit.
    pub(crate) is_cut: bool,
    leaves_large_payloads: bool,
    /// The payload that was left in the log. It ends the page, so there is one at most.
    left_in_log: Option<(Offset, PayloadPlace)>,
    /// Set by a scan: the page has every record of the scanned range below this offset.
    pub(crate) scanned_to: Option<Offset>,
    pub(crate) damage: Vec<Corruption>,
}

/// A message that was read from the log: its raw record, and the decoded form.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LoggedMessage<'a> {
    pub(crate) record: segment_store::Record<'a>,
    pub(crate) stored: StoredMessage<'a>,
    /// Where the payload is, if it was too large for the page. The payload in `record` and `stored`
    /// is then empty.
    pub(crate) left_in_log: Option<PayloadPlace>,
}

impl<'a> LoggedMessage<'a> {
    /// Returns `None` if `record` is not a message.
    pub(crate) fn new(record: segment_store::Record<'a>) -> Option<Self> {
        match Record::decode(record.body())? {
            Record::Message(stored) => Some(Self { record, stored, left_in_log: None }),
            _ => None,
        }
    }

    /// The message as a replay delivers it. QoS 0 counts as QoS 1, so that a lost connection leaves
    /// no gap. A message that has expired loses its expiry, since the past was asked for.
    pub(crate) fn for_replay(mut self, now: Timestamp) -> Self {
        let message = &mut self.stored.message;
        message.qos = message.qos.max(QoS::AtLeastOnce);
        message.expires_at.take_if(|at| *at <= now);
        self
    }

    /// When the message came, if it entered a history. A dispatcher's messages have a time too.
    pub(crate) fn history_time(&self) -> Option<Timestamp> {
        let time = self.stored.time?;
        let history = history_topic_queue(self.stored.message.topic);
        self.record.queues().any(|queue| queue == history).then_some(time)
    }

    /// The size of the record in the log, with any payload that was left there.
    pub(crate) fn record_bytes(&self) -> usize {
        self.left_in_log.map_or(self.record.as_bytes().len(), |place| place.record_bytes)
    }
}

impl Page {
    /// Each offset that was read, with its message unless the record is missing or damaged.
    pub(crate) fn messages(
        &self,
    ) -> impl ExactSizeIterator<Item = (Offset, Option<LoggedMessage<'_>>)> {
        self.slots().map(|(offset, record)| {
            let left_in_log =
                self.left_in_log.filter(|(at, _)| *at == offset).map(|(_, place)| place);
            let logged = record.and_then(LoggedMessage::new);
            (offset, logged.map(|logged| LoggedMessage { left_in_log, ..logged }))
        })
    }

    /// The first record at or past `offset`. The page must come from a scan.
    pub(crate) fn record_from(&self, offset: Offset) -> Option<segment_store::Record<'_>> {
        let (offset, at) =
            self.entries.get(self.entries.partition_point(|(at, _)| *at < offset))?;
        segment_store::Record::from_bytes(*offset, &self.bytes[at.clone()])
    }

    /// The size of the page's records in the log.
    pub(crate) fn len_bytes(&self) -> usize {
        self.bytes.len() + self.left_in_log.map_or(0, |(_, place)| place.len_bytes)
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = segment_store::Record<'_>> {
        self.slots().filter_map(|(_, record)| record)
    }

    /// The page's end, if `next` would exceed `max_bytes` or is damage. Such a page may be reread
    /// from any record, so damage is left to the next page and is counted only once.
    fn ends_before(&self, next: &Result<segment_store::Record<'_>, Corruption>) -> Option<Offset> {
        let max_bytes = self.max_bytes.filter(|_| self.is_strict || !self.entries.is_empty())?;
        match next {
            Ok(record) if self.bytes.len() + record.as_bytes().len() <= max_bytes => None,
            Ok(record) => Some(record.offset()),
            Err(_) => self.entries.last().map(|(last, _)| last.next()),
        }
    }

    fn slots(&self) -> impl ExactSizeIterator<Item = (Offset, Option<segment_store::Record<'_>>)> {
        let entries = self.entries.iter();
        entries.map(|(offset, at)| {
            (*offset, segment_store::Record::from_bytes(*offset, &self.bytes[at.clone()]))
        })
    }

    fn push(&mut self, result: Result<segment_store::Record<'_>, Corruption>) -> Option<Offset> {
        let record = result.map_err(|damage| self.damage.push(damage)).ok()?;
        let start = self.bytes.len();
        let is_large = self.leaves_large_payloads && record.body().len() > MAX_PIECE_BYTES;
        let large = is_large.then(|| LoggedMessage::new(record)).flatten();
        match large.filter(|logged| logged.stored.message.payload.len() > MAX_PIECE_BYTES) {
            Some(LoggedMessage { mut stored, .. }) => {
                let payload = std::mem::take(&mut stored.message.payload);
                self.left_in_log = Some((record.offset(), PayloadPlace::new(record, payload)));
                let queues_bytes = record.as_bytes().len() - record.body().len();
                self.bytes.extend_from_slice(&record.as_bytes()[..queues_bytes]);
                Record::Message(stored).encode(&mut self.bytes);
            }
            None => self.bytes.extend_from_slice(record.as_bytes()),
        }
        self.entries.push((record.offset(), start..self.bytes.len()));
        Some(record.offset())
    }
}
