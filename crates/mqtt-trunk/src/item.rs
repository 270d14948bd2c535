//! What a record means: an MQTT packet, a run of acknowledgements, or a word between the two ends.
//!
//! A head starts with the packet's first byte, or for the trunk's own items with a byte below 16,
//! which no packet has. What varies little is in the head, so that like records share a head.

use bytes::{BufMut, Bytes};
use mqtt_codec::FilterBuf;

use crate::model::Record;

pub(crate) const PUBLISH: u8 = 3;
pub(crate) const PUBACK: u8 = 4;
pub(crate) const PUBREC: u8 = 5;
pub(crate) const PUBREL: u8 = 6;
pub(crate) const PUBCOMP: u8 = 7;

/// The most acknowledgements in one run.
pub(crate) const MAX_RUN: u16 = 1024;
/// Further filters of a `Skip` are ignored, which costs only bytes.
const MAX_SKIPPED: usize = 64;

const LANE: u8 = 1;
const READY: u8 = 2;
const CLOSE: u8 = 3;
const BEGIN: u8 = 4;
const HAVE: u8 = 5;
const FORGET: u8 = 6;
const LIMIT: u8 = 7;
const SKIP: u8 = 8;

/// The start of the SHA-256 of the bytes of a large message that have crossed.
pub(crate) type Digest = [u8; 16];

/// Names a large message within its lane. A resend has the same name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct LargeName {
    /// Zero if the packet has none.
    pub(crate) packet_id: u16,
    pub(crate) payload_bytes: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Item {
    /// A PUBLISH. `rest` is its properties and payload.
    Publish {
        first: u8,
        packet_id: u16,
        topic: Bytes,
        rest: Bytes,
    },
    /// Acknowledgements of `count` packet ids in a row, which are alike otherwise.
    Run {
        first: u8,
        packet_id: u16,
        count: u16,
        rest: Bytes,
    },
    /// Any other packet, after its length.
    Packet {
        first: u8,
        rest: Bytes,
    },
    /// What follows is for this lane.
    Lane(usize),
    /// Every `Have` has been sent, so messages may come.
    Ready,
    Close,
    /// A large packet: `head`, and a payload that comes in pieces, less the `skipped` bytes that
    /// the receiver has already.
    Begin {
        name: LargeName,
        skipped: usize,
        head: Bytes,
    },
    /// An earlier trunk brought this much of a large message.
    Have {
        name: LargeName,
        bytes: usize,
        digest: Digest,
    },
    /// The large message with this packet id will not be sent again.
    Forget(u16),
    /// Keep at most `window_bytes` in flight, and send no message on the lanes in the set `held`.
    Limit {
        window_bytes: usize,
        held: u16,
    },
    /// Messages that match one of these will be thrown away, so leave their payloads out.
    Skip(Vec<FilterBuf>),
}

/// The packet id that is expected next in a lane's PUBLISH, and in each kind of acknowledgement.
#[derive(Default)]
pub(crate) struct NextIds([u16; 5]);

impl NextIds {
    fn of(&mut self, first: u8) -> &mut u16 {
        &mut self.0[usize::from((first >> 4) - PUBLISH)]
    }
}

impl LargeName {
    /// Whether the receiver keeps the whole message until `Forget`, in case its acknowledgement is
    /// lost. For a shorter one, that would cost more than it saves.
    pub(crate) fn is_kept(self) -> bool {
        self.packet_id != 0 && self.payload_bytes >= 8 << 10
    }
}

pub(crate) fn has_packet_id(publish_first: u8) -> bool {
    publish_first & 0b110 != 0
}

impl Item {
    pub(crate) fn to_record(&self, ids: &mut NextIds) -> Record {
        let record = |head: &[u8], numbers: &[usize], rest: &[u8]| {
            let mut body = Vec::new();
            numbers.iter().for_each(|number| put_varint(&mut body, *number as u64));
            body.extend_from_slice(rest);
            Record { head: head.into(), body }
        };
        let mut gap = |first: u8, packet_id: u16, count: u16| {
            let expected = std::mem::replace(ids.of(first), packet_id.wrapping_add(count));
            packet_id.wrapping_sub(expected)
        };
        match self {
            Self::Publish { first, packet_id, topic, rest } => {
                let mut head = vec![*first];
                if has_packet_id(*first) {
                    put_varint(&mut head, gap(*first, *packet_id, 1).into());
                }
                head.extend_from_slice(topic);
                record(&head, &[], rest)
            }
            Self::Run { first, packet_id, count, rest } => {
                record(&[*first], &[gap(*first, *packet_id, *count).into(), (*count).into()], rest)
            }
            Self::Packet { first, rest } => record(&[*first], &[], rest),
            Self::Lane(lane) => record(&[LANE], &[*lane], &[]),
            Self::Ready => record(&[READY], &[], &[]),
            Self::Close => record(&[CLOSE], &[], &[]),
            Self::Begin { name, skipped, head } => {
                record(&[BEGIN], &[name.packet_id.into(), name.payload_bytes, *skipped], head)
            }
            Self::Have { name, bytes, digest } => {
                record(&[HAVE], &[name.packet_id.into(), name.payload_bytes, *bytes], digest)
            }
            Self::Forget(packet_id) => record(&[FORGET], &[(*packet_id).into()], &[]),
            Self::Limit { window_bytes, held } => {
                record(&[LIMIT], &[*window_bytes, (*held).into()], &[])
            }
            Self::Skip(filters) => {
                let texts = Vec::from_iter(filters.iter().map(FilterBuf::as_str));
                record(&[SKIP], &[], texts.join("\0").as_bytes())
            }
        }
    }

    /// None if the record is not a valid item.
    pub(crate) fn from_record(Record { head, body }: &Record, ids: &mut NextIds) -> Option<Self> {
        let (first, mut topic, body) = (*head.first()?, &head[1..], &mut &body[..]);
        let mut packet_id = |gap: u16, count: u16| {
            let packet_id = ids.of(first).wrapping_add(gap);
            *ids.of(first) = packet_id.wrapping_add(count);
            packet_id
        };
        let name = |body: &mut &[u8]| {
            Some(LargeName { packet_id: number(body)?, payload_bytes: number(body)? })
        };
        let owned = Bytes::copy_from_slice;
        Some(match (first >> 4, first) {
            (PUBLISH, _) => {
                let packet_id =
                    if has_packet_id(first) { packet_id(number(&mut topic)?, 1) } else { 0 };
                u16::try_from(topic.len()).ok()?;
                Self::Publish { first, packet_id, topic: owned(topic), rest: owned(body) }
            }
            (PUBACK..=PUBCOMP, _) => {
                let (gap, count) = (number(body)?, number(body)?);
                (count == 1 || (count <= MAX_RUN && body.len() <= 2)).then_some(())?;
                Self::Run { first, packet_id: packet_id(gap, count), count, rest: owned(body) }
            }
            (1.., _) => Self::Packet { first, rest: owned(body) },
            (_, LANE) => Self::Lane(number(body)?),
            (_, READY) if body.is_empty() => Self::Ready,
            (_, CLOSE) if body.is_empty() => Self::Close,
            (_, BEGIN) => {
                Self::Begin { name: name(body)?, skipped: number(body)?, head: owned(body) }
            }
            (_, HAVE) => Self::Have {
                name: name(body)?,
                bytes: number(body)?,
                digest: (*body).try_into().ok()?,
            },
            (_, FORGET) => Self::Forget(number(body)?),
            (_, LIMIT) => Self::Limit { window_bytes: number(body)?, held: number(body)? },
            (_, SKIP) => {
                let texts = str::from_utf8(body).ok()?.split_terminator('\0').take(MAX_SKIPPED);
                Self::Skip(texts.map(|text| text.parse().ok()).collect::<Option<_>>()?)
            }
            _ => return None,
        })
    }

    /// Appends the MQTT packets that this item stands for, if any.
    pub(crate) fn put_packets(&self, out: &mut Vec<u8>) {
        let mut put = |first: u8, parts: &[&[u8]]| {
            out.push(first);
            put_varint(out, parts.iter().map(|part| part.len() as u64).sum());
            parts.iter().for_each(|part| out.extend_from_slice(part));
        };
        match self {
            Self::Publish { first, packet_id, topic, rest } => {
                let id = &packet_id.to_be_bytes()[..if has_packet_id(*first) { 2 } else { 0 }];
                put(*first, &[&(topic.len() as u16).to_be_bytes(), topic, id, rest]);
            }
            Self::Run { first, packet_id, count, rest } => (0..*count).for_each(|index| {
                put(*first, &[&packet_id.wrapping_add(index).to_be_bytes(), rest])
            }),
            Self::Packet { first, rest } => put(*first, &[rest]),
            _ => {}
        }
    }
}

/// Seven bits to a byte, the lowest first, as in MQTT's lengths.
pub(crate) fn put_varint(out: &mut impl BufMut, mut value: u64) {
    while value >= 0x80 {
        out.put_u8(value as u8 | 0x80);
        value >>= 7;
    }
    out.put_u8(value as u8);
}

pub(crate) fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let length = bytes.iter().take(10).position(|byte| *byte < 0x80)? + 1;
    let digits = bytes.split_off(..length)?;
    Some(digits.iter().rev().fold(0, |high, byte| high << 7 | u64::from(byte & 0x7f)))
}

pub(crate) fn number<T: TryFrom<u64>>(bytes: &mut &[u8]) -> Option<T> {
    take_varint(bytes)?.try_into().ok()
}
