//! Reading messages back from the write-ahead log.
//!
//! A *reader* has a checkpoint in a set of queues, and takes their messages a page at a time. Each
//! session, bridge, shared group and dispatcher has a [`Reader`], and decides for itself which
//! queues it reads and what becomes of each message. A *backlog* is what waits for one reader.

mod cursors;
mod detour;
mod fetch;
mod scan;
mod size;
mod text_scan;
mod topic_scan;

use std::ops::Range;

use segment_store::{Offset, QueueId};

pub(crate) use self::cursors::{Cursors, Plan};
pub use self::fetch::{Fetch, Fetched};
pub(crate) use self::fetch::{Fetches, Need, Outcome, Read, Ticket};
pub(crate) use self::scan::{BacklogScan, Job, ScanRequest, Span};
pub(crate) use self::size::{BacklogStats, Count, Head};
pub(crate) use self::text_scan::{MAX_NAMED, TextFinding, TextScan};
pub(crate) use self::topic_scan::TopicScan;
use crate::log::{Detour, Journal, Query};
use crate::routing::QueueBacklog;
use crate::subscription::Subscriptions;

/// The checkpoint of a *live* reader: one that is past every record of its queues, durable or not.
const LIVE: Offset = Offset::MAX;

/// A reader's position in the log, and the read that it has under way.
#[derive(Debug)]
pub(crate) struct Reader {
    /// The reader has dealt with every record below this offset, and pulls the rest from the log.
    checkpoint: Offset,
    /// The size of the backlog. Most readers have none, so it is boxed.
    pub(crate) count: Option<Box<Count>>,
    /// The ticket of the read under way. There is at most one.
    read: Option<Ticket>,
    /// The position in each queue, kept only for a session with many subscriptions.
    pub(crate) cursors: Option<Box<Cursors>>,
    detour: Option<Box<Detour>>,
}

impl Reader {
    pub(crate) fn behind(checkpoint: Offset) -> Self {
        Self { checkpoint, count: None, read: None, cursors: None, detour: None }
    }

    pub(crate) fn live() -> Self {
        Self::behind(LIVE)
    }

    /// Whether the reader has caught up, so that new messages may be handed to it directly.
    #[inline(always)]
    pub(crate) fn is_live(&self) -> bool {
        self.checkpoint == LIVE
    }

    #[inline]
    pub(crate) fn behind_at(&self) -> Option<Offset> {
        (!self.is_live()).then_some(self.checkpoint)
    }

    pub(crate) fn checkpoint(&self, journal: &Journal) -> Offset {
        self.behind_at().unwrap_or(journal.next_offset())
    }

    pub(crate) fn go_live(&mut self) {
        self.checkpoint = LIVE;
    }

    /// Makes a live reader pull from the log, starting with the message at `offset`.
    #[inline]
    pub(crate) fn fall_behind(&mut self, offset: Offset) {
        if self.is_live() {
            self.checkpoint = offset;
        }
    }

    /// Moves the checkpoint forward to `end`, but never back.
    #[inline]
    pub(crate) fn advance_to(&mut self, end: Offset) {
        self.checkpoint = self.checkpoint.max(end);
    }

    /// Drops the messages below `end`, and cancels any read under way, which may contain them.
    pub(crate) fn skip_to(&mut self, end: Offset) {
        self.advance_to(end);
        self.read = None;
    }

    /// Stops the reader when its client has gone, so that new messages wait in the log.
    pub(crate) fn suspend(&mut self, journal: &Journal) {
        (self.checkpoint, self.read, self.cursors) = (self.checkpoint(journal), None, None);
    }

    /// Forgets the backlog's size and cursors, after the set of queues has changed.
    pub(crate) fn forget_backlog(&mut self) {
        (self.count, self.cursors) = Default::default();
    }

    /// The query for a stretch's next `limit` messages below `end`. Skips to the stretch's start.
    pub(crate) fn next_page(
        &mut self,
        Stretch { queues, range }: Stretch,
        end: Offset,
        limit: usize,
        journal: &Journal,
    ) -> Option<Query> {
        self.advance_to(range.start);
        let range = range.start..range.end.min(end);
        (!range.is_empty()).then(|| Query::scan(queues, range, limit, journal))
    }

    /// Makes a session's reader pull the message at `offset`, which names `queues`, from the log.
    #[inline]
    pub(crate) fn leave_in_log(
        &mut self,
        subscriptions: &Subscriptions,
        queues: &[QueueId],
        offset: Offset,
    ) {
        self.fall_behind(offset);
        if let Some(cursors) = &mut self.cursors {
            cursors.note_waiting(subscriptions, queues, offset);
        }
    }

    /// Subtracts from the backlog's size the record at `offset`, which the reader has moved past.
    pub(crate) fn count_out(&mut self, offset: Offset, bytes: usize) {
        let Some(count) = &mut self.count else { return };
        count.head = Head::Unknown;
        if offset < count.end {
            count.add(-1, -(bytes as i64));
        }
    }

    pub(crate) fn is_reading(&self) -> bool {
        self.read.is_some()
    }

    pub(crate) fn start_read(&mut self, ticket: Ticket) {
        self.read = Some(ticket);
    }

    /// Ends the read with this ticket. Returns false if the reader no longer waits for it.
    pub(crate) fn finish_read(&mut self, ticket: Ticket) -> bool {
        self.read.take_if(|awaited| *awaited == ticket).is_some()
    }
}

/// A range of the log over which a reader's set of queues does not change.
#[derive(Debug)]
pub(crate) struct Stretch {
    pub(crate) queues: Vec<QueueId>,
    pub(crate) range: Range<Offset>,
}

impl Stretch {
    /// The first stretch of `backlogs`. It ends where another queue's backlog starts, which may be
    /// much later, or where one of the stretch's queues closes.
    pub(crate) fn first_of(backlogs: &[QueueBacklog]) -> Option<Self> {
        let start = backlogs.iter().map(|backlog| backlog.start).min()?;
        let boundary = |backlog: &QueueBacklog| {
            if backlog.start > start { backlog.start } else { backlog.closed_at }
        };
        let first = backlogs.iter().filter(|backlog| backlog.start == start);
        let queues = first.map(|backlog| backlog.queue).collect();
        Some(Self { queues, range: start..backlogs.iter().map(boundary).min()? })
    }
}
