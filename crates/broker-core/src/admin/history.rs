//! The histories: what each holds, and queries of their messages outside the broker's lock.

use std::collections::VecDeque;
use std::ops::{ControlFlow, Range};
use std::time::{Duration, SystemTime};

use mqtt_codec::FilterBuf;
use segment_store::{Corruption, Offset};

use super::{Admin, Message};
use crate::history::{Coverage, Kept, Unpinned};
use crate::log::{LoggedMessage, MAX_PAGE_MESSAGES, Persistence, Result, Selection, Topics};
use crate::position::Position;
use crate::time::{Calendar, Mark, Timestamp};

/// A page ends at the first message that takes it past this size.
pub(super) const MAX_PAGE_BYTES: usize = 1 << 20;

/// A page of the newest messages searches this many offsets first, and then twice as many each time.
const FIRST_WINDOW: u64 = 256;

/// It ends once it has made this many scans, of which each reads a bounded amount.
const MAX_SCANS: usize = 64;

/// One history, as it stands now.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct HistoryStatus {
    /// The filters that it takes, or took if it is no longer configured.
    pub filters: Vec<FilterBuf>,
    /// If false, it has left the settings, and only keeps what it has within its limits.
    pub is_configured: bool,
    /// How long it keeps a message.
    pub keep: Option<Duration>,
    /// The most space that it may take.
    pub max_bytes: Option<u64>,
    /// How many messages it has.
    pub messages: u64,
    /// About how much of the store they take.
    pub bytes: u64,
    /// The time of its oldest message.
    pub oldest: Option<SystemTime>,
    /// The time of its newest message.
    pub newest: Option<SystemTime>,
}

/// Which messages to read from the histories. Start from [`new`](Self::new).
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct HistoryQuery {
    /// The topics.
    pub filter: FilterBuf,
    /// The first position to include.
    pub from: Position,
    /// The last position to include, or `None` for the newest message. A whole second includes all
    /// its milliseconds.
    pub to: Option<Position>,
    /// Whether to go backwards.
    pub is_newest_first: bool,
    /// The most messages on a page, up to 1,024. Large messages make it shorter.
    pub limit: usize,
    /// Where an earlier page stopped.
    pub cursor: Option<u64>,
}

impl HistoryQuery {
    /// All that is kept of `filter`, oldest first.
    pub fn new(filter: FilterBuf) -> Self {
        let (from, limit) = (Position::Earliest, MAX_PAGE_MESSAGES);
        Self { filter, from, to: None, is_newest_first: false, limit, cursor: None }
    }
}

/// A read of one page, from [`Admin::read_history`].
#[derive(Debug)]
pub struct HistoryRead {
    /// The query, with each span back from now made a time.
    query: HistoryQuery,
    selection: Selection,
    range: Range<Offset>,
    /// Whether no message that is published later can be within the query.
    is_closed: bool,
    coverage: Coverage,
    unpinned: Unpinned,
    calendar: Calendar,
}

/// Some messages of a query. A page may be empty, and yet not the last.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct HistoryPage {
    /// The messages, in the order asked for.
    pub messages: Vec<Message>,
    /// How much of the query is kept. After the first page it is `Whole`, unless a history has
    /// given up messages that the query had yet to reach. A query that goes backwards learns that
    /// on its last page, which says again how far back it has reached.
    pub coverage: Coverage,
    /// How many damaged records were passed over, any of which may have been within the query.
    pub damaged: u64,
    /// The query for what follows. After the last page it finds what is published later.
    pub rest: HistoryQuery,
    /// Whether nothing more is kept for now.
    pub is_last: bool,
    /// Whether nothing more can come, either.
    pub is_closed: bool,
}

impl Admin<'_> {
    /// Every history, in the order of the settings.
    pub fn histories(&self) -> Vec<HistoryStatus> {
        let cx = &self.state.cx;
        let describe = |kept: &Kept| {
            let (stored, is_configured) = (&kept.stored, kept.filters().next().is_some());
            let filters = kept.all_filters().take(if is_configured {
                stored.filters.len()
            } else {
                usize::MAX
            });
            HistoryStatus {
                filters: filters.cloned().collect(),
                is_configured,
                keep: stored.keep_ms.map(Duration::from_millis),
                max_bytes: stored.max_bytes,
                messages: stored.slices.iter().map(|slice| slice.messages).sum(),
                bytes: kept.bytes,
                oldest: stored.slices.first().map(|slice| cx.calendar.date_of(slice.first_at)),
                newest: stored.slices.last().map(|slice| cx.calendar.date_of(slice.last_at)),
            }
        };
        cx.histories.iter().map(describe).collect()
    }

    /// Fixes where a query begins, and says how much of it is kept. Unless the query `follows`, it
    /// is made to end with what is durable now, so that publishers cannot keep it going.
    pub fn begin_query(&self, query: &HistoryQuery, follows: bool) -> (HistoryQuery, Coverage) {
        let HistoryRead { mut query, range, coverage, .. } = self.read_history(query);
        query.cursor = Some(if query.is_newest_first { range.end } else { range.start }.get());
        if !follows {
            let newest = self.state.cx.journal.durable().get().saturating_sub(1);
            query.to.get_or_insert(Position::Offset(newest));
        }
        (query, coverage)
    }

    /// A read of the query's next page, among the messages that are durable.
    pub fn read_history(&self, query: &HistoryQuery) -> HistoryRead {
        let cx = &self.state.cx;
        let (now, calendar, durable) = (cx.clock.now(), &cx.calendar, cx.journal.durable());
        let fixed = |position| match position {
            Position::Ago(span) => Position::Time(
                calendar.date_of(now).checked_sub(span).unwrap_or(SystemTime::UNIX_EPOCH),
            ),
            other => other,
        };
        let query =
            HistoryQuery { from: fixed(query.from), to: query.to.map(fixed), ..query.clone() };
        let (end, until) = match query.to {
            Some(Position::Offset(last)) => {
                (Offset::new(last.saturating_add(1)), Selection::ALL_TIMES.end)
            }
            Some(Position::Time(last)) => (Offset::MAX, calendar.first_from(end_of(last))),
            Some(_) => (Offset::ZERO, Timestamp(0)),
            None => (Offset::MAX, Selection::ALL_TIMES.end),
        };
        let is_closed = query.is_newest_first
            || end <= durable
            || (until <= now && durable == cx.journal.next_offset());

        let topics = Topics::of([query.filter.clone()]);
        let (mut replay, mut coverage) =
            cx.plan_replay(Some(&topics), query.from, end.min(durable));
        match query.cursor.map(Offset::new) {
            Some(cursor) if query.is_newest_first => {
                replay.range.end = replay.range.end.min(cursor)
            }
            Some(cursor) => {
                let start = replay.range.start.max(cursor);
                (replay.range.start, replay.reported_below) = (cursor, cursor);
                let gap = cx.histories.find_gap(Some(&topics), &mut replay, calendar);
                (coverage, replay.range.start) = (gap.unwrap_or(Coverage::Whole), start);
            }
            None => {}
        }
        let selection = cx.histories.select(Some(topics), replay.since..until);
        let (range, calendar) = (replay.range, calendar.clone());
        let unpinned = cx.histories.unpinned.clone();
        HistoryRead { query, selection, range, is_closed, coverage, unpinned, calendar }
    }

    /// Whether a history of the query's topics has a message past its cursor, and the log is durable
    /// past that cursor, or else whether its `to` has passed. To follow a query, wait for this after its last page.
    pub fn has_more_history(&self, query: &HistoryQuery) -> bool {
        let (cx, topics) = (&self.state.cx, Topics::of([query.filter.clone()]));
        let end = cx.histories.end(Some(&topics)).min(cx.journal.durable());
        query.cursor.is_none_or(|cursor| cursor < end.get())
            || (query.to.is_some() && self.read_history(query).is_closed)
    }
}

impl HistoryPage {
    /// Why messages are missing before or among this page's, if they are. The query must have come
    /// from [`Admin::begin_query`].
    pub fn gap(&self) -> Option<String> {
        let overtaken = (self.coverage != Coverage::Whole)
            .then(|| format!("messages were given up before they were read: {}", self.coverage));
        let damaged = (self.damaged > 0).then(|| {
            format!(
                "damaged records were passed over ({}), so messages may be missing",
                self.damaged
            )
        });
        overtaken.into_iter().chain(damaged).reduce(|first, second| format!("{first}; {second}"))
    }
}

impl HistoryRead {
    /// Does the read, which may wait for the disk.
    pub fn run(mut self, persistence: &dyn Persistence) -> Result<HistoryPage> {
        let asked_end = self.range.end;
        let first = Mark { offset: self.range.start, at: self.selection.times.start };
        let range = self.selection.resolve_times(persistence, self.range.clone())?;
        let mut damage = Vec::new();
        let (messages, cursor, is_last) = if self.query.is_newest_first {
            let (messages, start) = self.newest(persistence, range.clone(), &mut damage)?;
            (messages, start, start <= range.start)
        } else {
            let (mut messages, mut bytes) = (Vec::new(), 0);
            let end = self.selection.scan(persistence, range.clone(), &mut damage, |record| {
                messages.extend(
                    LoggedMessage::new(record).map(|found| Message::new(found, &self.calendar)),
                );
                bytes += record.as_bytes().len();
                match messages.len() < self.limit() && bytes < MAX_PAGE_BYTES {
                    true => ControlFlow::Continue(()),
                    false => ControlFlow::Break(()),
                }
            })?;
            (messages, end.max(range.start), end >= range.end)
        };
        let is_midway = self.query.is_newest_first && self.query.cursor.is_some() && !is_last;
        let coverage = match (self.coverage, self.unpinned.overtook(&self.selection, first)) {
            _ if is_midway => Coverage::Whole,
            (Coverage::Whole | Coverage::Since(_), Some(at)) if !self.range.is_empty() => {
                Coverage::Since(self.calendar.date_of(at))
            }
            (coverage, _) => coverage,
        };
        Ok(HistoryPage {
            messages,
            coverage,
            damaged: damage.len() as u64,
            is_last,
            is_closed: is_last && (self.is_closed || range.end < asked_end),
            rest: HistoryQuery { cursor: Some(cursor.get()), ..self.query },
        })
    }

    fn limit(&self) -> usize {
        self.query.limit.clamp(1, MAX_PAGE_MESSAGES)
    }

    /// The newest messages of `range`, and the offset from which on they are all that it has. The
    /// log is read only forwards, so ever wider windows are, each ending where the last began.
    fn newest(
        &self,
        persistence: &dyn Persistence,
        range: Range<Offset>,
        damage: &mut Vec<Corruption>,
    ) -> Result<(Vec<Message>, Offset)> {
        let (mut messages, mut bytes, mut end) = (Vec::new(), 0, range.end);
        let (mut width, mut scans) = (FIRST_WINDOW, 0);
        while range.start < end && scans < MAX_SCANS {
            let start = range.start.max(Offset::new(end.get().saturating_sub(width)));
            let (mut window, mut unread, mut is_full) = (VecDeque::new(), start..end, false);
            let scans_before = scans;
            while !unread.is_empty() {
                unread.start =
                    self.selection.scan(persistence, unread.clone(), damage, |record| {
                        let found = LoggedMessage::new(record)
                            .map(|found| Message::new(found, &self.calendar));
                        bytes += found.as_ref().map_or(0, |message| message.len_bytes());
                        window.extend(found);
                        while messages.len() + window.len() > self.limit()
                            || (bytes > MAX_PAGE_BYTES && messages.len() + window.len() > 1)
                        {
                            let Some(dropped) = window.pop_front() else { break };
                            (bytes, is_full) = (bytes - dropped.len_bytes(), true);
                        }
                        ControlFlow::Continue(())
                    })?;
                scans += 1;
            }
            messages.extend(window.into_iter().rev());
            if is_full || messages.len() == self.limit() {
                let oldest = messages.last().map_or(end, |oldest| Offset::new(oldest.offset));
                return Ok((messages, oldest));
            }
            end = start;
            width =
                if scans - scans_before < MAX_SCANS / 4 { width.saturating_mul(2) } else { width };
        }
        Ok((messages, end))
    }
}

/// The time just after `last`, where a whole second lasts until the next.
fn end_of(last: SystemTime) -> SystemTime {
    let since_1970 = last.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    last + Duration::from_millis(if since_1970.subsec_millis() == 0 { 1000 } else { 1 })
}
