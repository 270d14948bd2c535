//! Reads from the log, for readers that are behind.
//!
//! The broker never waits for the disk. It describes a read, its driver runs that elsewhere, and
//! the result comes back as an event. A reader has one read under way at most, and checks the
//! result against its state as it is by then.

use std::collections::{BTreeSet, VecDeque};
use std::num::NonZeroU64;
use std::ops::Range;

use mqtt_codec::TopicBuf;
use segment_store::{Offset, QueueId};

use super::{BacklogScan, TextScan, TopicScan};
use crate::ids::{ConnectionId, ReaderId, Sequence};
use crate::log::{
    LatestMessage, Page, Persistence, PersistenceError, Piece, PieceRead, Query, StoredPayload,
};
use crate::routing::Step;
use crate::subscription::RetainedCursor;

/// Tells a reader's current read from those of an earlier reader with the same id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Ticket(NonZeroU64);

/// What a reader wants a read for.
#[derive(Debug)]
pub(crate) enum Need {
    Backlog,
    /// The next messages of the history, for the reader's replays.
    Replay,
    /// The messages of a session's unacknowledged deliveries from an earlier connection.
    Resend(Vec<Sequence>),
    /// The next retained messages for the subscription to this queue, from this cursor.
    Retained(QueueId, RetainedCursor, Step),
    /// The next message of each of these queues, for the reader's cursors.
    Seek(Vec<(QueueId, Range<Offset>)>),
    /// The next messages from a lane's table of newest ones.
    Latest(Vec<(TopicBuf, LatestMessage)>),
}

/// A read that the broker wants done, from [`Broker::poll_fetch`](crate::Broker::poll_fetch).
#[derive(Debug)]
pub struct Fetch(Request);

#[derive(Debug)]
enum Request {
    Read(Read, Query),
    Piece(ConnectionId, Ticket, PieceRead),
    BacklogScan(Box<BacklogScan>),
    TextScan(Box<TextScan>),
    TopicScan(Box<TopicScan>),
}

/// The result of a [`Fetch`], for [`Broker::handle_fetched`](crate::Broker::handle_fetched).
#[derive(Debug)]
pub struct Fetched(pub(crate) Outcome);

#[derive(Debug)]
pub(crate) enum Outcome {
    Read(Read, Page),
    Piece(ConnectionId, Ticket, Piece),
    BacklogScan(Box<BacklogScan>),
    TextScan(Box<TextScan>),
    TopicScan(Box<TopicScan>),
}

/// Which session or group a page is read for, and why.
#[derive(Debug)]
pub(crate) struct Read {
    pub(crate) ticket: Ticket,
    pub(crate) reader: ReaderId,
    pub(crate) need: Need,
}

impl Fetch {
    /// Does the read, which may wait for the disk.
    pub fn run(self, persistence: &dyn Persistence) -> Result<Fetched, PersistenceError> {
        Ok(Fetched(match self.0 {
            Request::Read(read, query) => {
                Outcome::Read(read, query.run_without_large_payloads(persistence)?)
            }
            Request::Piece(connection, ticket, read) => {
                Outcome::Piece(connection, ticket, read.run(persistence)?)
            }
            Request::TextScan(mut scan) => {
                scan.run(persistence)?;
                Outcome::TextScan(scan)
            }
            Request::TopicScan(mut scan) => {
                scan.run(persistence)?;
                Outcome::TopicScan(scan)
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
            Outcome::Read(_, page) => page.len_bytes(),
            Outcome::Piece(_, _, piece) => piece.bytes.as_ref().map_or(0, Vec::len),
            Outcome::BacklogScan(_) | Outcome::TextScan(_) | Outcome::TopicScan(_) => 0,
        }
    }
}

/// The reads that have been asked for and not yet handed to the driver.
#[derive(Debug, Default)]
pub(crate) struct Fetches {
    ready: VecDeque<Fetch>,
    /// Reads that must wait, because they cover records that are not durable yet.
    gated: Vec<(Read, Query)>,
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
        let read = Read { ticket, reader, need };
        if query.end() <= durable {
            self.ready.push_back(Fetch(Request::Read(read, query)));
        } else {
            self.gated.push((read, query));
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

    /// Queues a text scan. It needs no gate, since it covers only records from before startup.
    pub(crate) fn start_text_scan(&mut self, scan: TextScan) {
        self.ready.push_back(Fetch(Request::TextScan(scan.into())));
    }

    /// Queues a topic scan, which must cover only durable records.
    pub(crate) fn start_topic_scan(&mut self, scan: Box<TopicScan>) {
        self.ready.push_back(Fetch(Request::TopicScan(scan)));
    }

    /// Queues a backlog scan. It needs no gate, since it covers only durable records.
    pub(crate) fn start_scan(&mut self, scan: BacklogScan) {
        self.ready.push_back(Fetch(Request::BacklogScan(scan.into())));
    }

    pub(crate) fn open_gates(&mut self, durable: Offset) {
        let opened = self.gated.extract_if(.., |(_, query)| query.end() <= durable);
        self.ready.extend(opened.map(|(read, query)| Fetch(Request::Read(read, query))));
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
