//! The one way in which the log is read.
//!
//! A *reader* has a checkpoint in a set of queues, and takes their messages a page at a time. Sessions,
//! bridges, shared groups and dispatchers are each a [`Reader`] with a policy on top, which says what
//! its queues are and what becomes of each message.

mod cursors;
mod fetch;
mod scan;
mod size;
mod text_scan;

use std::ops::Range;

use segment_store::{Offset, QueueId};

pub(crate) use self::cursors::{Cursors, Plan};
pub use self::fetch::{Fetch, Fetched};
pub(crate) use self::fetch::{Fetches, Need, Outcome, Read, Ticket};
pub(crate) use self::scan::{BacklogScan, Job, ScanRequest, Span};
pub(crate) use self::size::{BacklogSize, BacklogStats, Count, Head};
pub(crate) use self::text_scan::{MAX_NAMED, TextFinding, TextScan};
use crate::log::{Journal, Query};
use crate::routing::QueueBacklog;

/// The checkpoint of a *live* reader: one that is past every record of its queues, durable or not.
const LIVE: Offset = Offset::MAX;

/// A place in the log, and the read that is under way from it.
#[derive(Debug)]
pub(crate) struct Reader {
    /// It has dealt with every record below this offset, and pulls the rest from the log.
    checkpoint: Offset,
    pub(crate) size: BacklogSize,
    /// It has one read under way at most.
    read: Option<Ticket>,
    /// Only while it reads many queues.
    pub(crate) cursors: Option<Box<Cursors>>,
}

impl Reader {
    pub(crate) fn behind(checkpoint: Offset) -> Self {
        Self { checkpoint, size: BacklogSize::default(), read: None, cursors: None }
    }

    pub(crate) fn live() -> Self {
        Self::behind(LIVE)
    }

    /// Whether new messages may be handed to it directly.
    #[inline(always)]
    pub(crate) fn is_live(&self) -> bool {
        self.checkpoint == LIVE
    }

    /// Its checkpoint, unless it is live.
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

    /// The reader cannot take the message at `offset` now.
    #[inline]
    pub(crate) fn fall_behind(&mut self, offset: Offset) {
        if self.is_live() {
            self.checkpoint = offset;
        }
    }

    /// It needs nothing below `end`.
    #[inline]
    pub(crate) fn advance_to(&mut self, end: Offset) {
        self.checkpoint = self.checkpoint.max(end);
    }

    /// Gives up its messages below `end`, and the read that may be bringing them.
    pub(crate) fn skip_to(&mut self, end: Offset) {
        self.advance_to(end);
        self.read = None;
    }

    /// Its consumer has gone, so new messages wait in the log.
    pub(crate) fn suspend(&mut self, journal: &Journal) {
        (self.checkpoint, self.read, self.cursors) = (self.checkpoint(journal), None, None);
    }

    /// Its set of queues has changed, so what was known of its backlog no longer holds.
    pub(crate) fn forget_backlog(&mut self) {
        (self.size, self.cursors) = Default::default();
    }

    /// The read of its next `limit` messages below `end`, from a `stretch` of its backlog.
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

    pub(crate) fn is_reading(&self) -> bool {
        self.read.is_some()
    }

    pub(crate) fn start_read(&mut self, ticket: Ticket) {
        self.read = Some(ticket);
    }

    /// Returns whether the read with this ticket is the one that it still waits for.
    pub(crate) fn finish_read(&mut self, ticket: Ticket) -> bool {
        self.read.take_if(|awaited| *awaited == ticket).is_some()
    }
}

/// A part of the log in which the same queues hold a reader's messages.
#[derive(Debug)]
pub(crate) struct Stretch {
    pub(crate) queues: Vec<QueueId>,
    pub(crate) range: Range<Offset>,
}

impl Stretch {
    /// The first stretch of some `backlogs`. It ends where another queue joins in, which may be long
    /// after the first, or where one of its own queues closes.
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
