//! Decides what goes on the wire next, and when.

use std::time::Duration;

use tokio::time::Instant;

use crate::frame::FrameWriter;
use crate::item::{Item, NextIds};
use crate::outbox::{Outbox, Output};
use crate::shares::{Lanes, Shares};
use crate::window::{Kind, Window};

/// A lane that was idle may send this much without waiting for room, in each of `EXPRESSES` batches.
const EXPRESS_BYTES: usize = 256;
const EXPRESSES: usize = 4;
/// A lane that is served for its share sends a piece of this size.
const SHARE_BYTES: usize = 256;
const LEAST_PIECE_BYTES: usize = 128;
/// The most that one batch has before compression, which bounds the time that coding it takes.
const MAX_RAW_BYTES: usize = 128 << 10;
/// While a batch is in flight, fewer bytes than this wait a quarter of a round trip for company.
const BURST_BYTES: usize = 8 << 10;
const LONGEST_LINGER: Duration = Duration::from_millis(250);
/// While less than this is in flight, the other end may take `ACK_DELAY` to acknowledge it.
const SMALL_BYTES: usize = 192;
const ACK_DELAY: Duration = Duration::from_millis(100);

pub(crate) struct Sender {
    pub(crate) writer: FrameWriter,
    pub(crate) window: Window,
    pub(crate) outboxes: Vec<Outbox>,
    /// The trunk's own items, which belong to no lane.
    pub(crate) notices: Vec<Item>,
    pub(crate) is_peer_ready: bool,
    /// The lanes that send no messages, since a budget is spent.
    pub(crate) held: Lanes,
    pub(crate) wants_ping: bool,
    pub(crate) last_sent: Instant,
    /// When to pump again, even if nothing has happened.
    pub(crate) deadline: Option<Instant>,
    ids: Vec<NextIds>,
    lane: usize,
    shares: Shares,
    /// The lanes that still had messages after the last batch.
    backlogged: Lanes,
    last_batch: Instant,
    /// How many batches are to be acknowledged, and by when.
    acks: Option<(u64, Instant)>,
}

impl Sender {
    pub(crate) fn new(outboxes: Vec<Outbox>, now: Instant) -> Self {
        Self {
            writer: FrameWriter::default(),
            window: Window::new(),
            ids: outboxes.iter().map(|_| NextIds::default()).collect(),
            outboxes,
            notices: Vec::new(),
            is_peer_ready: false,
            held: 0,
            wants_ping: true,
            last_sent: now,
            deadline: None,
            lane: 0,
            shares: Shares::default(),
            backlogged: 0,
            last_batch: now,
            acks: None,
        }
    }

    pub(crate) fn note_ask(&mut self, at_once: bool, now: Instant) {
        let due = if at_once { now } else { now + ACK_DELAY };
        self.acks =
            Some(self.acks.map_or((1, due), |(count, earlier)| (count + 1, due.min(earlier))));
    }

    /// Writes the next batch, if one is due. Call it when the last has gone to the socket.
    pub(crate) fn pump(&mut self, received_bytes: u64, now: Instant) {
        self.deadline = self.window.presume(now);
        let waiting = self.waiting();
        let batch = self.plan(waiting, now);
        let wants_probe = std::mem::take(&mut self.wants_ping) || self.window.wants_probe();
        let has_control = !self.notices.is_empty()
            || self.outboxes.iter().any(|outbox| !outbox.control.is_empty());
        if batch.is_none()
            && !wants_probe
            && !has_control
            && self.acks.is_none_or(|(_, due)| now < due)
        {
            self.deadline = self.deadline.into_iter().chain(self.acks.map(|(_, due)| due)).min();
            return;
        }
        self.last_sent = now;
        if let Some((count, _)) = self.acks.take() {
            self.writer.ack(count);
        }
        self.write_control();
        if wants_probe {
            self.writer.ask(true);
            let kind = if self.window.in_flight_bytes() == 0 { Kind::Probe } else { Kind::Small };
            self.window.on_sent(kind, 1, received_bytes, now);
        } else if let Some((express, room_bytes)) = batch {
            let bytes = self.write_messages(express, room_bytes);
            let kind = match express {
                Some(lane) => Kind::Express(lane),
                None if self.window.in_flight_bytes() + bytes < SMALL_BYTES => Kind::Small,
                None if self.window.may_skip_ask() && self.waiting() != 0 => Kind::Unasked,
                None => Kind::Ordinary,
            };
            if kind != Kind::Unasked {
                self.writer.ask(kind == Kind::Ordinary);
            }
            self.window.on_sent(kind, bytes, received_bytes, now);
            let served = express.map_or(Lanes::MAX, |lane| 1 << lane);
            self.backlogged = (self.backlogged | served) & self.waiting();
            self.last_batch = if express.is_none() { now } else { self.last_batch };
        }
        self.writer.end_records();
    }

    fn waiting(&mut self) -> Lanes {
        let open = if self.is_peer_ready { !self.held } else { 0 };
        let lanes = self.outboxes.iter_mut().enumerate().filter(|(lane, _)| open >> lane & 1 == 1);
        lanes.fold(0, |set, (lane, outbox)| set | Lanes::from(outbox.has_message()) << lane)
    }

    /// The batch that may go now: its lane if it is an express one, and its size.
    fn plan(&mut self, waiting: Lanes, now: Instant) -> Option<(Option<usize>, usize)> {
        let may_pass = |lane: &usize| {
            (waiting & !self.backlogged) >> lane & 1 == 1
                && self.window.expresses(*lane) < EXPRESSES
        };
        if let Some(lane) = (0..self.outboxes.len() - 1).find(may_pass) {
            return Some((Some(lane), EXPRESS_BYTES));
        }
        let room_bytes = self.window.room_bytes().filter(|_| waiting != 0)?;
        let queued_bytes: usize = self.outboxes.iter().map(Outbox::queued_bytes).sum();
        let until = self.last_batch + (self.window.round_trip() / 4).min(LONGEST_LINGER);
        let lingers = self.window.in_flight_bytes() > 0
            && queued_bytes < BURST_BYTES
            && self.backlogged == 0
            && until > now + Duration::from_millis(5);
        self.deadline = self.deadline.into_iter().chain(lingers.then_some(until)).min();
        (!lingers).then_some((None, room_bytes))
    }

    fn write_control(&mut self) {
        for lane in 0..self.outboxes.len() {
            while let Some(item) = self.outboxes[lane].control.pop_front() {
                self.write(lane, &Output::Item(item));
            }
        }
        for notice in std::mem::take(&mut self.notices) {
            self.write(self.lane, &Output::Item(notice));
        }
    }

    /// Returns how many bytes it wrote.
    fn write_messages(&mut self, express: Option<usize>, room_bytes: usize) -> usize {
        let (start, mut raw_bytes) = (self.writer.len_bytes(), 0);
        loop {
            let (waiting, before) = (self.waiting(), self.writer.len_bytes());
            let left_bytes = room_bytes.saturating_sub(before - start);
            let next = match express {
                Some(lane) => (waiting >> lane & 1 == 1).then_some((lane, false)),
                None => self.shares.next(waiting),
            };
            let is_full = left_bytes <= room_bytes / 8 || raw_bytes >= MAX_RAW_BYTES;
            let Some((lane, is_share)) = next.filter(|_| !is_full) else { return before - start };
            let piece_bytes = if is_share { SHARE_BYTES.max(room_bytes / 16) } else { left_bytes };
            let outbox = &mut self.outboxes[lane];
            let queued_bytes = outbox.queued_bytes();
            let output = outbox
                .take(|piece| self.writer.fitting_bytes(piece, piece_bytes.max(LEAST_PIECE_BYTES)))
                .expect("the lane is waiting");
            raw_bytes += queued_bytes - outbox.queued_bytes();
            self.write(lane, &output);
            self.shares.charge(lane, self.writer.len_bytes() - before, waiting);
        }
    }

    fn write(&mut self, lane: usize, output: &Output) {
        if std::mem::replace(&mut self.lane, lane) != lane {
            self.writer.record(&Item::Lane(lane).to_record(&mut self.ids[lane]));
        }
        match output {
            Output::Item(item) => self.writer.record(&item.to_record(&mut self.ids[lane])),
            Output::Piece(piece) => self.writer.piece(piece),
        }
    }
}
