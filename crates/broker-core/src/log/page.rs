//! What a read asks of the log, and the page that it brings back. Running one needs no broker.

use std::ops::{ControlFlow, Range};

use segment_store::{Corruption, Offset, QueueId};

use super::{
    Journal, MAX_PIECE_BYTES, PayloadPlace, Persistence, PersistenceError, Record, StoredMessage,
};

/// A read ends at the first record that takes it past this size.
const MAX_PAGE_BYTES: usize = 256 << 10;
/// The most messages that one read brings, which bounds the time spent on its result.
pub(crate) const MAX_PAGE_MESSAGES: usize = 1024;

#[derive(Debug)]
pub(crate) enum Query {
    /// The first `limit` records of some queues.
    Scan { queues: Vec<QueueId>, range: Range<Offset>, limit: usize },
    /// These very records, in this order.
    Each(Vec<(QueueId, Offset)>),
    /// No records, but the offset of each queue's first in its range, or else the range's end.
    Seek(Vec<(QueueId, Range<Offset>)>),
}

impl Query {
    /// Scans what is [`readable`] of `range`.
    pub(crate) fn scan(
        queues: Vec<QueueId>,
        range: Range<Offset>,
        limit: usize,
        journal: &Journal,
    ) -> Self {
        Self::Scan { queues, range: readable(range, journal), limit: limit.min(MAX_PAGE_MESSAGES) }
    }

    /// Brings whole records, however large.
    pub(crate) fn run(self, persistence: &dyn Persistence) -> Result<Page, PersistenceError> {
        self.fill(Page::default(), persistence)
    }

    /// As [`Self::run`], but leaves large payloads in the log. See [`Found::left_in_log`].
    pub(crate) fn run_without_large_payloads(
        self,
        persistence: &dyn Persistence,
    ) -> Result<Page, PersistenceError> {
        self.fill(Page { leaves_large_payloads: true, ..Page::default() }, persistence)
    }

    /// As [`Self::run`], but ends the page before any record after the first that would take it past
    /// `max_bytes`.
    pub(crate) fn run_within(
        self,
        max_bytes: usize,
        persistence: &dyn Persistence,
    ) -> Result<Page, PersistenceError> {
        self.fill(Page { max_bytes: Some(max_bytes), ..Page::default() }, persistence)
    }

    fn fill(self, mut page: Page, persistence: &dyn Persistence) -> Result<Page, PersistenceError> {
        match self {
            Self::Scan { queues, range, limit } => {
                page.scanned_to = Some(range.end);
                persistence.read(&queues, range, &mut |found| {
                    if let Ok(record) = &found
                        && !page.has_room_for(record)
                    {
                        page.scanned_to = Some(record.offset());
                        return ControlFlow::Break(());
                    }
                    let Some(offset) = page.push(found) else { return ControlFlow::Continue(()) };
                    if page.entries.len() < limit && page.len_bytes() < MAX_PAGE_BYTES {
                        return ControlFlow::Continue(());
                    }
                    page.scanned_to = Some(offset.next());
                    ControlFlow::Break(())
                })?;
            }
            Self::Seek(list) => {
                for (queue, range) in list {
                    let mut first = range.end;
                    persistence.read(&[queue], range, &mut |found| match found {
                        Ok(record) => {
                            first = record.offset();
                            ControlFlow::Break(())
                        }
                        // Damage that cannot be told by queue is met in each of them.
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
                    persistence.read(&[queue], offset..offset.next(), &mut |found| {
                        is_found = page.push(found).is_some();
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
            Self::Scan { range, .. } => range.end,
            Self::Seek(list) => list.iter().map(|(_, range)| range.end).max().unwrap_or_default(),
            Self::Each(list) => list.iter().map(|(_, at)| at.next()).max().unwrap_or_default(),
        }
    }
}

/// What is durable of `range`, or if nothing is, what has been appended so far.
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
    leaves_large_payloads: bool,
    /// The payload that was left in the log. It ends the page, so there is one at most.
    left_in_log: Option<(Offset, PayloadPlace)>,
    /// After a scan: its queues have no other record below this offset.
    pub(crate) scanned_to: Option<Offset>,
    pub(crate) damage: Vec<Corruption>,
}

/// A message as the log has it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Found<'a> {
    pub(crate) record: segment_store::Record<'a>,
    pub(crate) stored: StoredMessage<'a>,
    /// Where the payload is, if it was too large for the page. `record` and `stored` then have an
    /// empty one.
    pub(crate) left_in_log: Option<PayloadPlace>,
}

impl<'a> Found<'a> {
    /// None for a record of any other kind.
    pub(crate) fn new(record: segment_store::Record<'a>) -> Option<Self> {
        match Record::decode(record.body())? {
            Record::Message(stored) => Some(Self { record, stored, left_in_log: None }),
            _ => None,
        }
    }

    /// The size of its record in the log.
    pub(crate) fn record_bytes(&self) -> usize {
        self.left_in_log.map_or(self.record.as_bytes().len(), PayloadPlace::record_bytes)
    }
}

impl Page {
    /// Each offset that was read, with its message unless that is gone.
    pub(crate) fn messages(&self) -> impl ExactSizeIterator<Item = (Offset, Option<Found<'_>>)> {
        self.slots().map(|(offset, record)| {
            let left_in_log =
                self.left_in_log.filter(|(at, _)| *at == offset).map(|(_, place)| place);
            (offset, record.and_then(Found::new).map(|found| Found { left_in_log, ..found }))
        })
    }

    /// The first record at or past `offset`, in a page that a scan has brought.
    pub(crate) fn record_from(&self, offset: Offset) -> Option<segment_store::Record<'_>> {
        let (offset, at) =
            self.entries.get(self.entries.partition_point(|(at, _)| *at < offset))?;
        segment_store::Record::from_bytes(*offset, &self.bytes[at.clone()])
    }

    /// The size of its records in the log.
    pub(crate) fn len_bytes(&self) -> usize {
        self.bytes.len() + self.left_in_log.map_or(0, |(_, place)| place.len_bytes)
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = segment_store::Record<'_>> {
        self.slots().filter_map(|(_, record)| record)
    }

    fn has_room_for(&self, record: &segment_store::Record<'_>) -> bool {
        self.entries.is_empty()
            || self.max_bytes.is_none_or(|max| self.bytes.len() + record.as_bytes().len() <= max)
    }

    fn slots(&self) -> impl ExactSizeIterator<Item = (Offset, Option<segment_store::Record<'_>>)> {
        let entries = self.entries.iter();
        entries.map(|(offset, at)| {
            (*offset, segment_store::Record::from_bytes(*offset, &self.bytes[at.clone()]))
        })
    }

    fn push(&mut self, found: Result<segment_store::Record<'_>, Corruption>) -> Option<Offset> {
        let record = found.map_err(|damage| self.damage.push(damage)).ok()?;
        let start = self.bytes.len();
        let is_large = self.leaves_large_payloads && record.body().len() > MAX_PIECE_BYTES;
        let large = is_large.then(|| Found::new(record)).flatten();
        match large.filter(|found| found.stored.message.payload.len() > MAX_PIECE_BYTES) {
            Some(Found { mut stored, .. }) => {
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
