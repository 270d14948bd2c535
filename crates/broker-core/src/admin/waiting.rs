//! Looking into one reader's backlog, outside the broker's lock.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{ControlFlow, Range};

use foldhash::HashMap;
use mqtt_codec::{Filter, QoS, Topic};
use segment_store::{Offset, QueueId, Record};

use super::history::MAX_PAGE_BYTES;
use super::{Admin, Listing, MAX_ITEMS, Message, SessionName};
use crate::delivery::queue_of;
use crate::dispatch::{QueueError, Receipt};
use crate::ids::ReaderId;
use crate::log::{LoggedMessage, Persistence, Result, Selection, Topics, scan_briefly};
use crate::time::Calendar;

/// Says whose backlog is meant. A bridge's is that of its session.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum BacklogOf<'a> {
    /// A session, without its shared groups.
    Session(SessionName<'a>),
    /// The shared group of this `$share/` filter.
    Group(Filter<'a>),
    /// The dispatcher of this name, in one topic or in all.
    Dispatcher(&'a str, Option<Topic<'a>>),
}

/// A message that waits for a reader.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Waiting {
    /// The message.
    pub message: Message,
    /// Whether it has been sent to a client, and not acknowledged.
    pub is_in_flight: bool,
    /// The queues that its record names.
    pub(super) queues: Vec<QueueId>,
}

/// A read of part of a backlog, from [`Admin::read_backlog`].
#[derive(Debug)]
pub struct BacklogRead {
    limit: usize,
    in_flight: Vec<(QueueId, Offset)>,
    /// What waits in a lane's table of newest messages.
    latest: Vec<(QueueId, Offset)>,
    /// What waits in each queue, and whether that includes its QoS 0 messages.
    queues: HashMap<QueueId, (Range<Offset>, bool)>,
    replays: Vec<(Selection, Range<Offset>)>,
    skipped: BTreeSet<Offset>,
    calendar: Calendar,
    receipt: Receipt,
}

impl Admin<'_> {
    /// A read of the first `limit` messages that wait for a reader, from the offset `from` on. They
    /// include those in flight, and those that a replay has yet to reach.
    pub fn read_backlog(
        &mut self,
        of: BacklogOf<'_>,
        from: u64,
        limit: usize,
    ) -> Result<BacklogRead, QueueError> {
        let ids = self.readers_of(of)?;
        let mut read = BacklogRead {
            limit: limit.clamp(1, MAX_ITEMS),
            in_flight: Vec::new(),
            latest: Vec::new(),
            queues: HashMap::default(),
            replays: Vec::new(),
            skipped: BTreeSet::new(),
            calendar: self.state.cx.calendar.clone(),
            receipt: Receipt::new(&mut self.state.cx),
        };
        let (mut readers, from) = (self.state.readers(), Offset::new(from));
        let end = readers.cx.journal.next_offset();
        for id in ids {
            let Some(reader) = readers.get(id) else { continue };
            let (checkpoint, detour) =
                (reader.behind_at(), reader.detour().cloned().unwrap_or_default());
            read.skipped.extend(detour.skipped);
            read.in_flight
                .extend(readers.unacknowledged(id).into_iter().filter(|(_, at)| *at >= from));
            if let ReaderId::Session(id) = id
                && let Some(latest) = readers.sessions[id].latest()
            {
                read.latest.extend(latest.locations().filter(|(_, at)| *at >= from));
            }
            for backlog in readers.backlogs(id, checkpoint.unwrap_or(end).max(from)) {
                let takes_qos0 = match id {
                    ReaderId::Session(id) => {
                        readers.sessions[id].subscriptions().keep_qos0_in(&[backlog.queue])
                    }
                    ReaderId::Group(_) | ReaderId::Dispatcher(..) => true,
                };
                read.queues
                    .insert(backlog.queue, (backlog.start..backlog.closed_at.min(end), takes_qos0));
            }
            for replay in detour.replays {
                let topics = match (id, of) {
                    (ReaderId::Session(id), _) => readers.sessions[id].topics(replay.subscription),
                    (_, BacklogOf::Group(filter)) => Some(Topics::of([filter.to_buf()])),
                    _ => None,
                };
                let selection =
                    readers.cx.histories.select(topics, replay.since..Selection::ALL_TIMES.end);
                read.replays.push((selection, replay.range.start.max(from)..replay.range.end));
            }
        }
        read.in_flight.sort_unstable_by_key(|(_, offset)| *offset);
        read.latest.sort_unstable_by_key(|(_, offset)| *offset);
        Ok(read)
    }

    /// The readers that `of` names. A dispatcher has one for each of its topics.
    pub(super) fn readers_of(&self, of: BacklogOf<'_>) -> Result<Vec<ReaderId>, QueueError> {
        let reader = match of {
            BacklogOf::Session(name) => name.find(&self.state.sessions).map(ReaderId::Session),
            BacklogOf::Group(filter) => {
                let queue = QueueId::named(filter.as_str());
                self.state.groups.get(queue).map(|_| ReaderId::Group(queue))
            }
            BacklogOf::Dispatcher(name, topic) => {
                let dispatching = &self.state.dispatching;
                let id = dispatching.find_dispatcher(name).ok_or(QueueError::UnknownDispatcher)?;
                if let Some(topic) = topic {
                    return Ok(vec![ReaderId::Dispatcher(id, queue_of(topic))]);
                }
                let all =
                    (0..dispatching.topics.len()).flat_map(|index| dispatching.readers_at(index));
                let own = all.filter(|(dispatcher, _)| *dispatcher == id);
                return Ok(own.map(|(_, queue)| ReaderId::Dispatcher(id, queue)).collect());
            }
        };
        reader.map(|id| vec![id]).ok_or(QueueError::UnknownReader)
    }
}

/// The first messages that have been found so far, by offset.
struct Found<'a> {
    read: &'a BacklogRead,
    messages: BTreeMap<Offset, Waiting>,
    bytes: usize,
    /// Every source has been read up to here.
    end: Offset,
}

impl Found<'_> {
    /// Adds a message. Breaks once the page has no room for a later one.
    fn add(&mut self, record: Record<'_>, is_in_flight: bool) -> ControlFlow<()> {
        let offset = record.offset();
        if offset < self.end
            && !self.messages.contains_key(&offset)
            && (is_in_flight || !self.read.skipped.contains(&offset))
            && let Some(logged) = LoggedMessage::new(record)
        {
            let (message, queues) =
                (Message::new(logged, &self.read.calendar), record.queues().collect());
            self.bytes += message.len_bytes();
            self.messages.insert(offset, Waiting { message, is_in_flight, queues });
        }
        while (self.messages.len() > self.read.limit
            || (self.bytes > MAX_PAGE_BYTES && self.messages.len() > 1))
            && let Some((last, dropped)) = self.messages.pop_last()
        {
            (self.end, self.bytes) = (self.end.min(last), self.bytes - dropped.message.len_bytes());
        }
        if offset < self.end { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    /// Notes that a source has been read up to `reached`, of `range`.
    fn note_read(&mut self, reached: Offset, range: &Range<Offset>) {
        if reached < range.end {
            self.end = self.end.min(reached);
        }
    }
}

impl BacklogRead {
    /// Wait until this receipt is durable before [`run`](Self::run), or messages may be missed.
    pub fn receipt(&self) -> Receipt {
        self.receipt
    }

    /// Does the read, which may wait for the disk. The messages are in the order of their offsets.
    pub fn run(self, persistence: &dyn Persistence) -> Result<Listing<Waiting, u64>> {
        let mut found =
            Found { read: &self, messages: BTreeMap::new(), bytes: 0, end: Offset::MAX };
        // The reader reports the damage that it meets.
        let damage = &mut Vec::new();
        for (list, is_in_flight) in [(&self.in_flight, true), (&self.latest, false)] {
            for &(queue, offset) in list {
                let only = offset..offset.next().min(found.end);
                scan_briefly(persistence, &[queue], only, damage, |record| {
                    found.add(record, is_in_flight)
                })?;
            }
        }
        let ranges = || self.queues.values().map(|(range, _)| range);
        if let Some(start) = ranges().map(|range| range.start).min() {
            let range = start..ranges().map(|range| range.end).fold(start, Offset::max);
            let queues = Vec::from_iter(self.queues.keys().copied());
            let reached = scan_briefly(persistence, &queues, range.clone(), damage, |record| {
                if self.waits(record) {
                    found.add(record, false)
                } else {
                    ControlFlow::Continue(())
                }
            })?;
            found.note_read(reached, &range);
        }
        for (selection, range) in &self.replays {
            let reached = selection
                .scan(persistence, range.clone(), damage, |record| found.add(record, false))?;
            found.note_read(reached, range);
        }
        let Found { mut messages, end, .. } = found;
        messages.split_off(&end);
        Ok(Listing {
            items: messages.into_values().collect(),
            next: (end < Offset::MAX).then(|| end.get()),
        })
    }

    fn waits(&self, record: Record<'_>) -> bool {
        let is_qos0 = LoggedMessage::new(record)
            .is_some_and(|found| found.stored.message.qos == QoS::AtMostOnce);
        let mut backlogs = record.queues().filter_map(|queue| self.queues.get(&queue));
        backlogs.any(|(range, takes_qos0)| {
            range.contains(&record.offset()) && (*takes_qos0 || !is_qos0)
        })
    }
}
