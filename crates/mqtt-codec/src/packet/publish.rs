//! PUBLISH. Neither direction allocates, beyond growing the output buffer.

use nom::combinator::rest;

use crate::header::{self, DUP, QOS_SHIFT, RETAIN};
use crate::property::Place;
use crate::wire::read::{self, Parsed};
use crate::wire::write::{self, Written};
use crate::{
    DecodeError, Delivery, EncodeError, PacketType, Properties, PropertyId, QoS, Topic, Version,
};

/// A message, on its way to the server or from it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Publish<'a> {
    /// Where it goes. `None` only at version 5, when a topic alias stands in.
    pub topic: Option<Topic<'a>>,
    /// The QoS and the packet id.
    pub delivery: Delivery,
    /// Whether it may have been sent before. Never sent at QoS 0 `[MQTT-3.3.1-2]`.
    pub dup: bool,
    /// RETAIN: asks the server to retain the message, or tells a client that it was retained.
    pub retain: bool,
    /// The properties. A server must itself refuse a client's subscription identifier
    /// `[MQTT5-3.3.4-6]`.
    pub properties: Properties<'a>,
    /// The application's bytes.
    pub payload: &'a [u8],
}

impl<'a> Publish<'a> {
    /// Appends everything but the payload to `out`, which is left as it was on error.
    ///
    /// Returns the position in `out` of the two big-endian bytes of the packet id, if there is one,
    /// so that a fan-out can encode once and patch each copy.
    #[inline]
    pub fn encode_head(
        &self,
        version: Version,
        out: &mut Vec<u8>,
    ) -> Result<Option<usize>, EncodeError> {
        self.encode_head_for(self.payload.len(), version, out)
    }

    /// As [`encode_head`](Self::encode_head), for a payload of `payload_bytes` that is not in memory.
    #[inline]
    pub fn encode_head_for(
        &self,
        payload_bytes: usize,
        version: Version,
        out: &mut Vec<u8>,
    ) -> Result<Option<usize>, EncodeError> {
        let topic = match self.topic {
            Some(topic) => topic.as_str(),
            None if self.has_alias(version) => "",
            None => return Err(EncodeError::MissingTopic),
        };
        let packet_id = self.delivery.packet_id();
        let id_bytes = if packet_id.is_some() { 2 } else { 0 };
        let head_bytes = 2 + topic.len() + id_bytes + self.properties.encoded_bytes(version);
        let remaining_bytes = write::remaining_length(head_bytes.saturating_add(payload_bytes))?;

        out.push(self.first_byte());
        write::var_int(out, remaining_bytes);
        // A `Topic` is at most 65535 bytes long.
        write::u16(out, topic.len() as u16);
        out.extend_from_slice(topic.as_bytes());
        let id_position = packet_id.map(|id| {
            write::u16(out, id.get());
            out.len() - id_bytes
        });
        self.properties.encode(version, out);
        Ok(id_position)
    }

    #[inline]
    pub(super) fn encode(&self, version: Version, out: &mut Vec<u8>) -> Written {
        self.encode_head(version, out)?;
        out.extend_from_slice(self.payload);
        Ok(())
    }

    #[inline]
    pub(super) fn decode(input: &'a [u8], first_byte: u8, version: Version) -> Parsed<'a, Self> {
        let (input, topic) = match (version, input) {
            (Version::V5, [0, 0, input @ ..]) => (input, None),
            // [MQTT-3.3.2-1] [MQTT-3.3.2-2]
            _ => read::topic(input).map(|(input, topic)| (input, Some(topic)))?,
        };
        let (input, delivery) = delivery(input, header::publish_qos(first_byte)?)?;
        let (input, properties) = Properties::decode(input, version, Place::Publish)?;
        let (input, payload) = rest(input)?;
        let (dup, retain) = (first_byte & DUP != 0, first_byte & RETAIN != 0);
        let publish = Self { topic, delivery, dup, retain, properties, payload };
        if topic.is_none() && !publish.has_alias(version) {
            return Err(DecodeError::MissingTopic.into());
        }
        Ok((input, publish))
    }

    #[inline]
    fn has_alias(&self, version: Version) -> bool {
        version == Version::V5 && self.properties.contains(PropertyId::TopicAlias)
    }

    #[inline]
    fn first_byte(&self) -> u8 {
        let qos = self.delivery.qos();
        let dup = if self.dup && qos != QoS::AtMostOnce { DUP } else { 0 };
        let retain = if self.retain { RETAIN } else { 0 };
        PacketType::Publish.first_byte() | dup | qos.level() << QOS_SHIFT | retain
    }
}

#[inline]
fn delivery(input: &[u8], qos: QoS) -> Parsed<'_, Delivery> {
    if qos == QoS::AtMostOnce {
        return Ok((input, Delivery::AtMostOnce));
    }
    let (input, id) = read::packet_id(input)?;
    let delivery =
        if qos == QoS::AtLeastOnce { Delivery::AtLeastOnce(id) } else { Delivery::ExactlyOnce(id) };
    Ok((input, delivery))
}
