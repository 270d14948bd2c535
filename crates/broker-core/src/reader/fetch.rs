//! Reads from the log, for readers that are behind.
//!
//! The broker never waits for the disk. It describes a read, its driver runs that elsewhere, and
//! the result comes back as an event. A reader has one read under way at most, and checks the
//! result against its state as it is by then.

use std::collections::{BTreeSet, VecDeque};
use std::num::NonZeroU64;
use std::ops::Range;

use segment_store::{Offset, QueueId};

use super::{BacklogScan, TextScan};
use crate::ids::{ConnectionId, ReaderId, Sequence};
use crate::log::{Page, Persistence, PersistenceError, Piece, PieceRead, Query, StoredPayload};
use crate::routing::Step;
use crate::subscription::RetainedCursor;

/// Tells a reader's current read from those of an earlier reader with the same id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Ticket(NonZeroU64);

/// What a reader wants a read for.
#[derive(Debug)]
pub(crate) enum Need {
    Backlog,
    /// The messages of a session's unacknowledged deliveries from an earlier connection.
    Resend(Vec<Sequence>),
    /// The next retained messages for the subscription to this queue, from this cursor.
    Retained(QueueId, RetainedCursor, Step),
    /// The next message of each of these queues, for the reader's cursors.
    Seek(Vec<(QueueId, Range<Offset>)>),
}

/// A read that the broker wants done, from [`Broker::poll_fetch`](crate::Broker::poll_fetch).
#[derive(Debug)]
pub struct Fetch(Request);

#[derive(Debug)]
enum Request {
    Read(PendingRead),
    Piece(ConnectionId, Ticket, PieceRead),
    BacklogScan(Box<BacklogScan>),
    TextScan(Box<TextScan>),
}

#[derive(Debug)]
struct PendingRead {
    ticket: Ticket,
    reader: ReaderId,
    need: Need,
    query: Query,
}

/// The result of a [`Fetch`], for [`Broker::handle_fetched`](crate::Broker::handle_fetched).
#[derive(Debug)]
pub struct Fetched(Outcome);

/// The result of each kind of fetch.
#[derive(Debug)]
pub(crate) enum Outcome {
    Read(Read),
    Piece(ConnectionId, Ticket, Piece),
    BacklogScan(Box<BacklogScan>),
    TextScan(Box<TextScan>),
}

/// Records that were read for a session or a group.
#[derive(Debug)]
pub(crate) struct Read {
    pub(crate) ticket: Ticket,
    pub(crate) reader: ReaderId,
    pub(crate) need: Need,
    pub(crate) page: Page,
}

impl Fetch {
    /// Does the read, which may wait for the disk.
    pub fn run(self, persistence: &dyn Persistence) -> Result<Fetched, PersistenceError> {
        Ok(Fetched(match self.0 {
            Request::Read(PendingRead { ticket, reader, need, query }) => {
                let page = query.run_without_large_payloads(persistence)?;
                Outcome::Read(Read { ticket, reader, need, page })
            }
            Request::Piece(connection, ticket, read) => {
                Outcome::Piece(connection, ticket, read.run(persistence)?)
            }
            Request::TextScan(mut scan) => {
                scan.run(persistence)?;
                Outcome::TextScan(scan)
            }
            Request::BacklogScan(mut scan) => {
                scan.run(persistence)?;
                Outcome::BacklogScan(scan)
            }
        }))
    }
}

impl Fetched {
    /// The size of the records that were read.
    pub fn len_bytes(&self) -> usize {
        match &self.0 {
            Outcome::Read(read) => read.page.len_bytes(),
            Outcome::Piece(_, _, piece) => piece.bytes.as_ref().map_or(0, Vec::len),
            Outcome::BacklogScan(_) | Outcome::TextScan(_) => 0,
        }
    }

    pub(crate) fn into_outcome(self) -> Outcome {
        self.0
    }
}

/// The reads that have been asked for and not yet handed to the driver.
#[derive(Debug, Default)]
pub(crate) struct Fetches {
    ready: VecDeque<Fetch>,
    /// Reads that must wait, because they cover records that are not durable yet.
    gated: Vec<PendingRead>,
    started: u64,
    /// Records with a piece that failed its checksum. They are read whole from then on, because
    /// only that makes a replicated store repair them.
    suspect_records: BTreeSet<Offset>,
}

impl Fetches {
    pub(crate) fn start(
        &mut self,
        reader: ReaderId,
        need: Need,
        query: Query,
        durable: Offset,
    ) -> Ticket {
        let ticket = self.next_ticket();
        let read = PendingRead { ticket, reader, need, query };
        if read.query.end() <= durable {
            self.ready.push_back(Fetch(Request::Read(read)));
        } else {
            self.gated.push(read);
        }
        ticket
    }

    /// Queues the read of a payload's next piece. The record came in a page, so it is durable.
    pub(crate) fn start_piece(
        &mut self,
        connection: ConnectionId,
        payload: StoredPayload,
        len_bytes: usize,
    ) -> Ticket {
        let (ticket, checks_record) =
            (self.next_ticket(), self.suspect_records.contains(&payload.location.1));
        let read = PieceRead { payload, len_bytes, checks_record };
        self.ready.push_back(Fetch(Request::Piece(connection, ticket, read)));
        ticket
    }

    pub(crate) fn note_suspect(&mut self, record: Offset) {
        self.suspect_records.insert(record);
    }

    /// Queues a text scan. It needs no gate, since it covers only records from before the start.
    pub(crate) fn start_text_scan(&mut self, scan: TextScan) {
        self.ready.push_back(Fetch(Request::TextScan(scan.into())));
    }

    /// Queues a backlog scan. It needs no gate, since it covers only durable records.
    pub(crate) fn start_scan(&mut self, scan: BacklogScan) {
        self.ready.push_back(Fetch(Request::BacklogScan(scan.into())));
    }

    pub(crate) fn open_gates(&mut self, durable: Offset) {
        let opened = self.gated.extract_if(.., |read| read.query.end() <= durable);
        self.ready.extend(opened.map(Request::Read).map(Fetch));
    }

    pub(crate) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub(crate) fn pop_ready(&mut self) -> Option<Fetch> {
        self.ready.pop_front()
    }

    fn next_ticket(&mut self) -> Ticket {
        self.started += 1;
        Ticket(NonZeroU64::MIN.saturating_add(self.started))
    }
}
