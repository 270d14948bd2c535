//! Turns frames back into each lane's MQTT packets.

use std::collections::VecDeque;

use bytes::Bytes;
use tokio::time::Instant;

use crate::Error;
use crate::frame::{Frame, FrameReader};
use crate::item::{Item, LargeName, NextIds};
use crate::memory::Partials;
use crate::sender::Sender;

/// No more is decoded while this much waits for the lanes to read it.
const MAX_UNDELIVERED_BYTES: usize = 1 << 20;
/// The most that one frame's records may stand for, which runs would otherwise multiply.
const MAX_EXPANDED_BYTES: usize = 4 << 20;
/// A packet's type and length, which `max_packet_bytes` may not count.
const HEADER_BYTES: usize = 5;

pub(crate) struct Receiver {
    pub(crate) reader: FrameReader,
    pub(crate) inboxes: Vec<Inbox>,
    pub(crate) received_bytes: u64,
    partials: Partials,
    max_packet_bytes: usize,
    lane: usize,
}

#[derive(Default)]
pub(crate) struct Inbox {
    name: String,
    /// Whole packets, for the lane to read.
    pub(crate) undelivered: VecDeque<Bytes>,
    /// Whether the other end has closed the lane.
    pub(crate) is_closed: bool,
    ids: NextIds,
    /// The large packet whose pieces are coming, and its head.
    large: Option<(LargeName, Bytes)>,
}

impl Receiver {
    pub(crate) fn new(lanes: &[String], partials: Partials, max_packet_bytes: usize) -> Self {
        let inboxes = lanes.iter().map(|name| Inbox { name: name.clone(), ..Inbox::default() });
        let (reader, inboxes) = (FrameReader::default(), inboxes.collect());
        Self { reader, inboxes, received_bytes: 0, partials, max_packet_bytes, lane: 0 }
    }

    pub(crate) fn is_backed_up(&self) -> bool {
        let chunks = self.inboxes.iter().flat_map(|inbox| &inbox.undelivered);
        let mut totals = chunks.scan(0, |total, chunk| {
            *total += chunk.len() + 64;
            Some(*total)
        });
        totals.any(|total| total > MAX_UNDELIVERED_BYTES)
    }

    /// Applies the next frame, and returns whether there was a whole one.
    pub(crate) fn step(&mut self, sender: &mut Sender, now: Instant) -> Result<bool, Error> {
        let Some(frame) = self.reader.next()? else { return Ok(false) };
        match frame {
            Frame::Ask { at_once } => sender.note_ask(at_once, now),
            Frame::Ack(count) => {
                if !(0..count).all(|_| sender.window.on_acked(self.received_bytes, now)) {
                    return Err(Error::Malformed("an acknowledgement of nothing"));
                }
            }
            Frame::Piece(piece) => self.add_piece(sender, piece)?,
            Frame::Records(records) => {
                let (mut packets, mut flushed_bytes) = (Vec::new(), 0);
                for record in records {
                    let item = Item::from_record(&record, &mut self.inboxes[self.lane].ids);
                    let item = item.ok_or(Error::Malformed("an item that cannot be read"))?;
                    item.put_packets(&mut packets);
                    if flushed_bytes + packets.len() > MAX_EXPANDED_BYTES {
                        return Err(Error::Malformed("a frame that expands too far"));
                    }
                    if matches!(item, Item::Lane(_) | Item::Begin { .. }) {
                        flushed_bytes += packets.len();
                        self.deliver([std::mem::take(&mut packets).into()]);
                    }
                    self.apply(sender, item)?;
                }
                self.deliver([packets.into()]);
            }
        }
        Ok(true)
    }

    fn apply(&mut self, sender: &mut Sender, item: Item) -> Result<(), Error> {
        let lane_count = self.inboxes.len();
        let (inbox, outbox) = (&mut self.inboxes[self.lane], &mut sender.outboxes[self.lane]);
        match item {
            Item::Publish { first, packet_id, .. } => outbox.note_incoming(first, packet_id, 1),
            Item::Run { first, packet_id, count, .. } => {
                outbox.note_incoming(first, packet_id, count)
            }
            Item::Packet { first, .. } => outbox.note_incoming(first, 0, 1),
            Item::Lane(lane) if lane < lane_count => self.lane = lane,
            Item::Lane(_) => return Err(Error::Malformed("a lane that was not offered")),
            Item::Ready => sender.is_peer_ready = true,
            Item::Close => inbox.is_closed = true,
            Item::Have { name, bytes, digest } => outbox.note_offer(name, bytes, digest),
            Item::Forget(packet_id) => self.partials.forget(&inbox.name, packet_id),
            Item::Limit { window_bytes, held } => {
                (sender.window.cap_bytes, sender.held) = (window_bytes, held)
            }
            Item::Skip(filters) => outbox.skip = filters,
            Item::Begin { name, skipped, head } => {
                let bytes = name.payload_bytes.saturating_add(head.len());
                if bytes > self.max_packet_bytes.saturating_add(HEADER_BYTES) || head.is_empty() {
                    return Err(Error::Malformed("a packet that is longer than this broker takes"));
                }
                if inbox.large.replace((name, head)).is_some() {
                    return Err(Error::Malformed("a large message in the middle of another"));
                }
                self.partials.begin(&inbox.name, name, skipped)?;
                self.add_piece(sender, Bytes::new())?;
            }
        }
        Ok(())
    }

    fn add_piece(&mut self, sender: &mut Sender, piece: Bytes) -> Result<(), Error> {
        let inbox = &mut self.inboxes[self.lane];
        let (name, _) = *inbox.large.as_ref().ok_or(Error::Malformed("a piece of no message"))?;
        if let Some(pieces) = self.partials.add(&inbox.name, name, piece)?
            && let Some((_, head)) = inbox.large.take()
        {
            sender.outboxes[self.lane].note_incoming(head[0], 0, 1);
            self.deliver([head].into_iter().chain(pieces));
        }
        Ok(())
    }

    fn deliver(&mut self, chunks: impl IntoIterator<Item = Bytes>) {
        let chunks = chunks.into_iter().filter(|chunk| !chunk.is_empty());
        self.inboxes[self.lane].undelivered.extend(chunks);
    }
}
