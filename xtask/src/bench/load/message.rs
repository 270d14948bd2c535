//! One publisher's message, encoded once. Only its packet id and sequence number ever change,
//! and in a spread the end of its topic.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use mqtt_codec::{Publish, QoS};

use super::wire::{self, Frame};
use super::workload::{self, TAIL_BYTES};
use super::{Dialect, Shape, Workload};

/// A payload opens with its sequence number, and then its publisher's index.
const SEQUENCE_BYTES: usize = size_of::<u64>();
const STAMP_BYTES: usize = SEQUENCE_BYTES + size_of::<u32>();

/// Which message a payload is.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    pub(super) publisher: usize,
    pub(super) sequence: u64,
}

/// The parts of a PUBLISH that a broker sent.
pub(super) struct Delivery<'a> {
    pub(super) stamp: Stamp,
    /// Zero at QoS 0.
    pub(super) id: [u8; 2],
    /// Empty below MQTT 5.
    pub(super) properties: &'a [u8],
    topic: &'a [u8],
    payload: &'a [u8],
}

impl<'a> Delivery<'a> {
    #[inline]
    pub(super) fn parse(frame: Frame<'a>, qos: QoS, dialect: Dialect) -> Option<Self> {
        let (length, rest) = frame.body.split_first_chunk()?;
        let (topic, rest) = rest.split_at_checked(u16::from_be_bytes(*length).into())?;
        let (&id, rest) =
            if qos == QoS::AtMostOnce { (&[0; 2], rest) } else { rest.split_first_chunk()? };
        let (properties, payload) = match dialect {
            // Those that are sent are short enough for a length of one byte.
            Dialect::Mqtt5 => {
                rest.split_first().and_then(|(&n, rest)| rest.split_at_checked(n.into()))?
            }
            Dialect::Plain | Dialect::LoggedIn | Dialect::WebSocket => (&[][..], rest),
        };
        Self::new(id, properties, topic, payload)
    }

    /// The parts of a decoded message at QoS 0.
    pub(super) fn of(publish: &Publish<'a>) -> Option<Self> {
        let topic = publish.topic?.as_str().as_bytes();
        Self::new([0; 2], publish.properties.as_bytes(), topic, publish.payload)
    }

    #[inline]
    fn new(id: [u8; 2], properties: &'a [u8], topic: &'a [u8], payload: &'a [u8]) -> Option<Self> {
        let (sequence, rest) = payload.split_first_chunk()?;
        let publisher = u32::from_le_bytes(*rest.first_chunk()?) as usize;
        let stamp = Stamp { publisher, sequence: u64::from_le_bytes(*sequence) };
        Some(Self { stamp, id, properties, topic, payload })
    }
}

/// A publisher's encoded PUBLISH.
pub(super) struct Template {
    packet: Vec<u8>,
    /// The topic, or in a spread all of it but the tail.
    stem: Range<usize>,
    /// In a spread, how many devices the tail walks through.
    devices: Option<usize>,
    id_at: Option<usize>,
    payload_at: usize,
}

impl Template {
    pub(super) fn new(workload: &Workload, publisher: usize) -> Result<Self> {
        let bytes = workload.payload_bytes;
        ensure!(bytes >= STAMP_BYTES, "a payload needs at least {STAMP_BYTES} bytes");
        // Random, so that a broker that compresses gains nothing from padding.
        let mut payload = vec![0; bytes];
        fastrand::Rng::with_seed(publisher as u64).fill(&mut payload);
        payload[SEQUENCE_BYTES..STAMP_BYTES].copy_from_slice(&(publisher as u32).to_le_bytes());
        let topic = workload.topic(publisher);
        let (head, id_at) = wire::publish_head(workload, &topic, &payload)?;
        let topic_at = head.windows(topic.len()).position(|bytes| bytes == topic.as_bytes());
        let topic_at = topic_at.context("a PUBLISH lacks its topic")?;
        let (devices, tail_bytes) = match workload.shape {
            Shape::Spread { devices, .. } => (Some(devices), TAIL_BYTES),
            _ => (None, 0),
        };
        let stem = topic_at..topic_at + topic.len() - tail_bytes;
        Ok(Self { payload_at: head.len(), packet: [head, payload].concat(), stem, devices, id_at })
    }

    /// Appends the message with this sequence number.
    #[inline]
    pub(super) fn put(&self, out: &mut Vec<u8>, sequence: u64) {
        let start = out.len();
        out.extend_from_slice(&self.packet);
        let packet = &mut out[start..];
        packet[self.payload_at..][..SEQUENCE_BYTES].copy_from_slice(&sequence.to_le_bytes());
        if let Some(devices) = self.devices {
            packet[self.stem.end..][..TAIL_BYTES]
                .copy_from_slice(&workload::tail(sequence, devices));
        }
        if let Some(at) = self.id_at {
            packet[at..][..2].copy_from_slice(&packet_id(sequence));
        }
    }

    /// Whether a delivery has this message's topic and payload, byte for byte.
    #[inline]
    pub(super) fn matches(&self, delivery: &Delivery) -> bool {
        let is_tail = |tail: &[u8]| match self.devices {
            Some(devices) => tail == workload::tail(delivery.stamp.sequence, devices),
            None => tail.is_empty(),
        };
        delivery.topic.strip_prefix(&self.packet[self.stem.clone()]).is_some_and(is_tail)
            && delivery.payload[SEQUENCE_BYTES..] == self.packet[self.payload_at + SEQUENCE_BYTES..]
    }
}

/// The packet id under which a message is published. It is never 0.
#[inline]
pub(super) fn packet_id(sequence: u64) -> [u8; 2] {
    ((sequence % u64::from(u16::MAX)) as u16 + 1).to_be_bytes()
}
