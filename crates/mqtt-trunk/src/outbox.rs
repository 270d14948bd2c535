//! What one lane has to send. It cuts the lane's byte stream into items.
//!
//! Messages and pings keep their order. All else, such as acknowledgements, is *control*, and
//! passes them. So a large message that goes one way does not hold up the lane the other way.

use std::collections::VecDeque;

use bytes::{Buf, Bytes, BytesMut};
use mqtt_codec::{FilterBuf, Topic};

use crate::Memory;
use crate::item::{
    Digest, Item, LargeName, MAX_RUN, PUBACK, PUBCOMP, PUBLISH, PUBREC, PUBREL, has_packet_id,
    number,
};
use crate::memory::Hash;

const SUBSCRIBE: u8 = 8;
const SUBACK: u8 = 9;
const UNSUBSCRIBE: u8 = 10;
const UNSUBACK: u8 = 11;
const PINGREQ: u8 = 12;
const PINGRESP: u8 = 13;

/// A longer PUBLISH goes in pieces, so that an urgent message never waits for more than this.
const MAX_SMALL_BYTES: usize = 1 << 10;
const MAX_CONTROL_BYTES: usize = 64 << 10;
/// How much is read from the lane, unless a reply may be waiting further on.
const USUAL_BYTES: usize = 64 << 10;
const MAX_OFFERS: usize = 64;

pub(crate) struct Outbox {
    pub(crate) input: BytesMut,
    pub(crate) control: VecDeque<Item>,
    messages: VecDeque<Queued>,
    queued_bytes: usize,
    /// The bytes of a large packet that have yet to be read.
    missing_bytes: usize,
    /// What is being done with the large packet at the front, in place of sending it.
    passing: Option<Passing>,
    /// The replies that the lane owes for packets that it was given.
    owed: usize,
    /// What the other end has of large messages.
    offers: Vec<(LargeName, usize, Digest)>,
    /// The packet ids of the large messages that the other end keeps until it is told.
    kept: Vec<u16>,
    pub(crate) skip: Vec<FilterBuf>,
    /// Whether a message was not the one that the other end has a part of. The lane must then be
    /// opened again, since that part of it has been read and is gone.
    pub(crate) is_out_of_step: bool,
    has_passed: bool,
    memory: Memory,
    ahead_bytes: usize,
}

enum Queued {
    Whole(Item),
    /// `publish` is the packet with nothing after its packet id, if it could be read that far.
    Large {
        name: LargeName,
        head: Bytes,
        publish: Option<Item>,
    },
    Piece(Bytes),
}

struct Passing {
    left_bytes: usize,
    then: Then,
}

enum Then {
    Send(Item),
    /// Resume the message, if what was passed over is what the other end has.
    Resume {
        name: LargeName,
        begin: Item,
        hash: Box<Hash>,
        digest: Digest,
    },
}

pub(crate) enum Output {
    Item(Item),
    Piece(Bytes),
}

impl Queued {
    fn len_bytes(&self) -> usize {
        match self {
            Self::Whole(Item::Publish { topic, rest, .. }) => topic.len() + rest.len() + 8,
            Self::Whole(_) => 8,
            Self::Large { head: bytes, .. } | Self::Piece(bytes) => bytes.len(),
        }
    }
}

impl Outbox {
    pub(crate) fn new(memory: Memory) -> Self {
        Self {
            input: BytesMut::new(),
            control: VecDeque::new(),
            messages: VecDeque::new(),
            queued_bytes: 0,
            missing_bytes: 0,
            passing: None,
            owed: 0,
            offers: Vec::new(),
            kept: Vec::new(),
            skip: Vec::new(),
            is_out_of_step: false,
            has_passed: false,
            memory,
            ahead_bytes: 0,
        }
    }

    pub(crate) fn wants_input(&self) -> bool {
        self.control.len() < USUAL_BYTES / 16
            && (self.queued_bytes < USUAL_BYTES || (self.owed > 0 && self.memory.may_read_ahead()))
    }

    /// Whether any of a large message has been passed over since the last call.
    pub(crate) fn take_has_passed(&mut self) -> bool {
        std::mem::take(&mut self.has_passed)
    }

    pub(crate) fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    /// Notes a packet, or a run of `count`, that came from the other end for this lane.
    pub(crate) fn note_incoming(&mut self, first: u8, packet_id: u16, count: u16) {
        let kind = first >> 4;
        let wants_reply = matches!(kind, PUBREC | PUBREL | SUBSCRIBE | UNSUBSCRIBE)
            || (kind == PUBLISH && has_packet_id(first));
        self.owed += if wants_reply { count.into() } else { 0 };
        if matches!(kind, PUBACK | PUBREC) {
            let done = self.kept.extract_if(.., |kept| kept.wrapping_sub(packet_id) < count);
            self.control.extend(done.map(Item::Forget));
        }
    }

    pub(crate) fn note_offer(&mut self, name: LargeName, bytes: usize, digest: Digest) {
        if (1..=name.payload_bytes).contains(&bytes) && self.offers.len() < MAX_OFFERS {
            self.offers.push((name, bytes, digest));
        }
    }

    /// Queues all that can be made of `input`, which holds valid MQTT 5.
    pub(crate) fn cut_input(&mut self) {
        while self.cut_one().is_some() {}
        if self.input.is_empty() {
            self.input = BytesMut::new();
        }
    }

    fn cut_one(&mut self) -> Option<()> {
        let first = *self.input.first()?;
        if self.missing_bytes > 0 {
            let piece = self.input.split_to(self.input.len().min(self.missing_bytes)).freeze();
            self.missing_bytes -= piece.len();
            self.push_back(Queued::Piece(piece));
            return Some(());
        }
        let mut rest = &self.input[1..];
        let (length, kind): (usize, _) = (number(&mut rest)?, first >> 4);
        let header_bytes = self.input.len() - rest.len();
        if length > if kind == PUBLISH { MAX_SMALL_BYTES } else { MAX_CONTROL_BYTES } {
            let start = Bytes::copy_from_slice(rest.get(..MAX_SMALL_BYTES)?);
            let parsed = (kind == PUBLISH).then(|| publish_head(first, start)).flatten();
            let (publish, packet_id, head_bytes) =
                parsed.map_or((None, 0, 0), |(publish, id, bytes)| (Some(publish), id, bytes));
            let head = self.input.split_to(header_bytes + head_bytes).freeze();
            self.missing_bytes = length - head_bytes;
            let name = LargeName { packet_id, payload_bytes: self.missing_bytes };
            self.push_back(Queued::Large { name, head, publish });
            return Some(());
        }
        let mut rest = Bytes::copy_from_slice(rest.get(..length)?);
        self.input.advance(header_bytes + length);
        if matches!(kind, PUBACK..=PUBCOMP | SUBACK | UNSUBACK) {
            self.owed = self.owed.saturating_sub(1);
        }
        match kind {
            PUBLISH => self.push_back(Queued::Whole(publish(first, rest)?)),
            PINGREQ | PINGRESP => self.push_back(Queued::Whole(Item::Packet { first, rest })),
            PUBACK..=PUBCOMP => self.push_ack(first, rest.try_get_u16().ok()?, rest),
            _ => self.control.push_back(Item::Packet { first, rest }),
        }
        Some(())
    }

    fn push_ack(&mut self, first: u8, packet_id: u16, rest: Bytes) {
        if let Some(Item::Run { first: kind, packet_id: from, count, rest: like }) =
            self.control.back_mut()
            && (*kind, from.wrapping_add(*count), &*like) == (first, packet_id, &rest)
            && rest.len() <= 2
            && *count < MAX_RUN
        {
            *count += 1;
        } else {
            self.control.push_back(Item::Run { first, packet_id, count: 1, rest });
        }
    }

    /// Whether [`Self::take`] has something. It first passes over what need not be sent, so call it
    /// only once the other end has made its offers.
    pub(crate) fn has_message(&mut self) -> bool {
        while !self.is_out_of_step
            && let Some(front) = self.pop_front()
        {
            match (self.passing.take(), front) {
                (Some(passing), Queued::Piece(piece)) => self.pass(passing, piece),
                (_, Queued::Large { name, head, publish }) => {
                    if self.start_large(name, head, publish) {
                        return true;
                    }
                }
                (_, Queued::Whole(item)) => {
                    self.push_front(Queued::Whole(self.blanked(&item).unwrap_or(item)));
                    return true;
                }
                (None, piece) => {
                    self.push_front(piece);
                    return true;
                }
            }
        }
        false
    }

    /// The next message, or as much of the next piece of one as `fitting_bytes` says.
    pub(crate) fn take(&mut self, fitting_bytes: impl FnOnce(&[u8]) -> usize) -> Option<Output> {
        match self.has_message().then(|| self.pop_front())?? {
            Queued::Whole(item) => Some(Output::Item(item)),
            Queued::Piece(mut piece) => {
                let max_bytes = fitting_bytes(&piece);
                if piece.len() > max_bytes {
                    self.push_front(Queued::Piece(piece.split_off(max_bytes)));
                }
                Some(Output::Piece(piece))
            }
            Queued::Large { .. } => unreachable!("has_message has started it"),
        }
    }

    pub(crate) fn drop_messages(&mut self) {
        while self.pop_front().is_some() {}
    }

    /// Returns whether the packet's first item is ready to go.
    fn start_large(&mut self, name: LargeName, head: Bytes, publish: Option<Item>) -> bool {
        if let Some(blank) = publish.and_then(|publish| self.blanked(&publish)) {
            let then = Then::Send(blank);
            self.passing = Some(Passing { left_bytes: name.payload_bytes, then });
            return false;
        }
        self.kept.extend(name.is_kept().then_some(name.packet_id));
        let Some(index) = self.offers.iter().position(|(offered, ..)| *offered == name) else {
            self.push_front(Queued::Whole(Item::Begin { name, skipped: 0, head }));
            return true;
        };
        let (_, skipped, digest) = self.offers.swap_remove(index);
        let (begin, hash) = (Item::Begin { name, skipped, head }, Box::new(Hash::new()));
        let then = Then::Resume { name, begin, hash, digest };
        self.passing = Some(Passing { left_bytes: skipped, then });
        false
    }

    fn pass(&mut self, mut passing: Passing, mut piece: Bytes) {
        if piece.len() > passing.left_bytes {
            self.push_front(Queued::Piece(piece.split_off(passing.left_bytes)));
        }
        (passing.left_bytes, self.has_passed) = (passing.left_bytes - piece.len(), true);
        if let Then::Resume { hash, .. } = &mut passing.then {
            hash.add(&piece);
        }
        match passing.then {
            _ if passing.left_bytes > 0 => self.passing = Some(passing),
            Then::Resume { name, hash, digest, .. } if hash.digest() != digest => {
                self.control.push_back(Item::Forget(name.packet_id));
                self.is_out_of_step = true;
            }
            Then::Send(item) | Then::Resume { begin: item, .. } => {
                self.push_front(Queued::Whole(item))
            }
        }
    }

    /// A PUBLISH without its properties and payload, if the other end would throw it away.
    fn blanked(&self, item: &Item) -> Option<Item> {
        let Item::Publish { first, packet_id, topic, .. } = item else { return None };
        let name =
            (!self.skip.is_empty()).then(|| Topic::new(str::from_utf8(topic).ok()?).ok())??;
        let (first, packet_id, rest) = (*first, *packet_id, Bytes::from_static(&[0]));
        let is_skipped = self.skip.iter().any(|filter| filter.as_filter().matches(name));
        is_skipped.then(|| Item::Publish { first, packet_id, topic: topic.clone(), rest })
    }

    fn push_back(&mut self, queued: Queued) {
        self.set_queued_bytes(self.queued_bytes + queued.len_bytes());
        self.messages.push_back(queued);
    }

    fn push_front(&mut self, queued: Queued) {
        self.set_queued_bytes(self.queued_bytes + queued.len_bytes());
        self.messages.push_front(queued);
    }

    fn pop_front(&mut self) -> Option<Queued> {
        let queued = self.messages.pop_front()?;
        self.set_queued_bytes(self.queued_bytes - queued.len_bytes());
        Some(queued)
    }

    fn set_queued_bytes(&mut self, bytes: usize) {
        let ahead_bytes = bytes.saturating_sub(2 * USUAL_BYTES);
        if ahead_bytes != self.ahead_bytes {
            self.memory.note_ahead(self.ahead_bytes, ahead_bytes);
        }
        (self.queued_bytes, self.ahead_bytes) = (bytes, ahead_bytes);
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.set_queued_bytes(0);
    }
}

/// Splits a PUBLISH, given what follows its length.
fn publish(first: u8, mut rest: Bytes) -> Option<Item> {
    let topic_bytes = usize::from(rest.try_get_u16().ok()?);
    let topic = (topic_bytes <= rest.len()).then(|| rest.split_to(topic_bytes))?;
    let packet_id = if has_packet_id(first) { rest.try_get_u16().ok()? } else { 0 };
    Some(Item::Publish { first, packet_id, topic, rest })
}

/// The `start` of a PUBLISH as an item, its packet id, and the length of all before its payload.
/// None if that is longer than `start`.
fn publish_head(first: u8, start: Bytes) -> Option<(Item, u16, usize)> {
    let (start_bytes, item) = (start.len(), publish(first, start)?);
    let Item::Publish { packet_id, ref rest, .. } = item else { return None };
    let mut rest = &rest[..];
    let property_bytes: usize = number(&mut rest)?;
    let head_bytes = start_bytes - rest.len().checked_sub(property_bytes)?;
    Some((item, packet_id, head_bytes))
}
