//! What a read asks of the log, and the page that it brings back. Running one needs no broker.

use std::ops::{ControlFlow, Range};

use segment_store::{Corruption, Offset, QueueId};

use crate::journal::Journal;
use crate::record::{Record, StoredMessage};
use crate::{Persistence, PersistenceError};

/// A read ends at the first record that takes it past this size.
const MAX_BYTES: usize = 256 << 10;
/// The most messages that one read brings, which bounds the time spent on its result.
pub(crate) const MAX_MESSAGES: usize = 1024;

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
        Self::Scan { queues, range: readable(range, journal), limit: limit.min(MAX_MESSAGES) }
    }

    pub(crate) fn run(self, persistence: &dyn Persistence) -> Result<Page, PersistenceError> {
        let mut page = Page::default();
        match self {
            Self::Scan { queues, range, limit } => {
                page.scanned_to = Some(range.end);
                persistence.read(&queues, range, &mut |found| {
                    let Some(offset) = page.push(found) else { return ControlFlow::Continue(()) };
                    if page.entries.len() < limit && page.bytes.len() < MAX_BYTES {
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
                    if page.bytes.len() >= MAX_BYTES {
                        break;
                    }
                }
            }
        }
        Ok(page)
    }

    pub(super) fn end(&self) -> Offset {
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
    /// After a scan: its queues have no other record below this offset.
    pub(crate) scanned_to: Option<Offset>,
    pub(crate) damage: Vec<Corruption>,
}

/// A message as the log has it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Found<'a> {
    pub(crate) record: segment_store::Record<'a>,
    pub(crate) stored: StoredMessage<'a>,
}

impl<'a> Found<'a> {
    /// None for a record of any other kind.
    pub(crate) fn new(record: segment_store::Record<'a>) -> Option<Self> {
        match Record::decode(record.body())? {
            Record::Message(stored) => Some(Self { record, stored }),
            _ => None,
        }
    }
}

impl Page {
    /// Each offset that was read, with its message unless that is gone.
    pub(crate) fn messages(&self) -> impl ExactSizeIterator<Item = (Offset, Option<Found<'_>>)> {
        self.slots().map(|(offset, record)| (offset, record.and_then(Found::new)))
    }

    pub(crate) fn len_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = segment_store::Record<'_>> {
        self.slots().filter_map(|(_, record)| record)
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
        self.bytes.extend_from_slice(record.as_bytes());
        self.entries.push((record.offset(), start..self.bytes.len()));
        Some(record.offset())
    }
}
