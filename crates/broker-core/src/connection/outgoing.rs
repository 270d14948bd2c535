//! One message on its way to any number of connections, encoded as seldom as possible.

use std::fmt::Write;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use foldhash::HashMap;
use mqtt_codec::{
    Delivery, EncodeError, PacketId, Properties, PropertiesBuf, Property, Publish, QoS, Version,
};
use segment_store::{Offset, QueueId};

use super::SharedPayload;
use super::aliases::Naming;
use super::pool::BufferPool;
use crate::log::{LoggedMessage, PayloadPlace, StoredPayload};
use crate::message::{DeliveryOptions, Message};
use crate::position::Rfc3339;
use crate::time::Timestamp;

/// From this size on, recipients share one copy of a payload.
const SHARED_PAYLOAD_BYTES: usize = 16 << 10;

const TIME_PROPERTY: &str = "holdfast-time";
const OFFSET_PROPERTY: &str = "holdfast-offset";
const GAP_PROPERTY: &str = "holdfast-gap";

/// Where a message is in the history. A replay tells an MQTT 5 client this in user properties.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Stamp {
    pub(crate) offset: Offset,
    pub(crate) time: SystemTime,
    /// Whether messages before this one were given up before the replay reached them.
    pub(crate) follows_gap: bool,
}

/// The buffers that [`Outgoing`] reuses from one message to the next.
#[derive(Debug, Default)]
pub(crate) struct EncodeBuffers {
    head: Vec<u8>,
    properties: PropertiesBuf,
    stamped: PropertiesBuf,
    /// The last stamp's time as text, which the next usually shares.
    time_text: (Option<SystemTime>, String),
    /// Large payloads from the log that are still queued for a client, so others can share them.
    payloads: HashMap<Offset, Weak<SharedPayload>>,
    trim_at: usize,
}

impl EncodeBuffers {
    pub(crate) fn trim(&mut self) {
        self.payloads.retain(|_, payload| payload.strong_count() > 0);
        self.trim_at = 2 * self.payloads.len() + 1;
    }
}

/// The version, QoS and retain flag of an encoded packet. Recipients with equal shapes reuse one
/// encoding. It is one number so that a fan-out compares it in a register.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Shape(u32);

impl Shape {
    /// The shape of a packet with an alias or subscription identifiers, which is never reused.
    const UNIQUE: Self = Self(u32::MAX);

    #[inline]
    fn new(version: Version, options: &DeliveryOptions, naming: Naming) -> Self {
        if !matches!(naming, Naming::Topic) || !options.subscription_ids.is_empty() {
            return Self::UNIQUE;
        }
        Self(u32::from_le_bytes([version as u8, options.qos.level(), options.retain.into(), 0]))
    }
}

/// A message, with its packet as it was encoded for the last recipient.
pub(crate) struct Outgoing<'a> {
    pub(crate) message: Message<'a>,
    buffers: &'a mut EncodeBuffers,
    now: Timestamp,
    dup: bool,
    offset: Option<Offset>,
    payload_bytes: usize,
    /// A payload that each recipient is sent from the log, in place of the one in `message`.
    in_log: Option<Box<StoredPayload>>,
    stamp: Option<Stamp>,
    /// Whether properties that imitate a stamp are left out, though the message has no stamp.
    hides_forgeries: bool,
    shape: Shape,
    packet_id_at: Option<usize>,
    shared_payload: Option<Arc<SharedPayload>>,
}

impl<'a> Outgoing<'a> {
    pub(crate) fn new(
        message: Message<'a>,
        buffers: &'a mut EncodeBuffers,
        now: Timestamp,
    ) -> Self {
        let (shape, packet_id_at, shared_payload) = (Shape::UNIQUE, None, None);
        Self {
            message,
            buffers,
            now,
            dup: false,
            offset: None,
            payload_bytes: message.payload.len(),
            in_log: None,
            stamp: None,
            hides_forgeries: false,
            shape,
            packet_id_at,
            shared_payload,
        }
    }

    /// A message that was read through `queue`. A payload above `piece_bytes` is not kept in memory,
    /// but read again in pieces as its recipient takes them.
    pub(crate) fn from_log(
        logged: LoggedMessage<'a>,
        queue: QueueId,
        piece_bytes: usize,
        buffers: &'a mut EncodeBuffers,
        now: Timestamp,
    ) -> Self {
        let (offset, message) = (logged.record.offset(), logged.stored.message);
        let place = logged.left_in_log.or_else(|| {
            (message.payload.len() > piece_bytes)
                .then(|| PayloadPlace::new(logged.record, message.payload))
        });
        Self {
            offset: Some(offset),
            payload_bytes: place.map_or(message.payload.len(), |place| place.len_bytes),
            in_log: place.map(|place| Box::new(StoredPayload::new((queue, offset), place))),
            ..Self::new(message, buffers, now)
        }
    }

    #[inline]
    pub(crate) fn payload_bytes(&self) -> usize {
        self.payload_bytes
    }

    /// The first byte of the packet as it was last encoded, which has its QoS and flags.
    pub(super) fn first_byte(&self) -> u8 {
        self.buffers.head[0]
    }

    pub(super) fn payload_in_log(&self) -> Option<StoredPayload> {
        self.in_log.as_deref().cloned()
    }

    /// Marks the packet as one that may have been sent before [MQTT-3.3.1-1].
    pub(crate) fn duplicate(self) -> Self {
        Self { dup: true, ..self }
    }

    /// Sets the stamp that the next recipients get, if any.
    pub(crate) fn set_stamp(&mut self, stamp: Option<Stamp>) {
        (self.stamp, self.shape) = (stamp, Shape::UNIQUE);
    }

    /// Says whether the next recipients expect stamps, and so must get no imitation of one.
    pub(crate) fn hide_forgeries(&mut self, hides: bool) {
        (self.hides_forgeries, self.shape) = (hides, Shape::UNIQUE);
    }

    /// Encodes the packet for one recipient, and returns whether that succeeded.
    #[inline(always)]
    pub(super) fn encode(
        &mut self,
        version: Version,
        options: &DeliveryOptions,
        naming: Naming,
    ) -> bool {
        let shape = Shape::new(version, options, naming);
        if shape == self.shape && shape != Shape::UNIQUE {
            return true;
        }
        let is_encoded = self.encode_head(version, options, naming).is_ok();
        self.shape = if is_encoded { shape } else { Shape::UNIQUE };
        is_encoded
    }

    #[inline]
    pub(super) fn len_bytes(&self) -> usize {
        self.buffers.head.len() + self.payload_bytes
    }

    /// Appends the packet to `out` and returns true. If the payload is to be shared or read from
    /// the log, appends only the head and returns false.
    #[inline(always)]
    pub(super) fn write(&mut self, id: Option<PacketId>, out: &mut Vec<u8>) -> bool {
        let start = out.len();
        out.extend_from_slice(&self.buffers.head);
        if let (Some(id), Some(at)) = (id, self.packet_id_at) {
            out[start + at..][..2].copy_from_slice(&id.get().to_be_bytes());
        }
        let is_whole = self.payload_bytes < SHARED_PAYLOAD_BYTES && self.in_log.is_none();
        if is_whole {
            out.extend_from_slice(self.message.payload);
        }
        is_whole
    }

    #[inline(never)]
    pub(super) fn share_payload(&mut self, pool: &BufferPool) -> Arc<SharedPayload> {
        let copy = || pool.share(self.message.payload);
        let Some(offset) = self.offset else {
            return self.shared_payload.get_or_insert_with(copy).clone();
        };
        if self.buffers.payloads.len() >= self.buffers.trim_at {
            self.buffers.trim();
        }
        let known = self.buffers.payloads.entry(offset).or_default();
        let payload = known.upgrade().unwrap_or_else(copy);
        *known = Arc::downgrade(&payload);
        payload
    }

    #[inline(never)]
    fn encode_head(
        &mut self,
        version: Version,
        options: &DeliveryOptions,
        naming: Naming,
    ) -> Result<(), EncodeError> {
        let EncodeBuffers { head, properties, stamped, time_text, .. } = &mut *self.buffers;
        let mut message = self.message;
        if version == Version::V5 && (self.stamp.is_some() || self.hides_forgeries) {
            copy_without_stamp(message.properties, stamped)?;
            if let Some(stamp) = self.stamp {
                stamp.write(time_text, stamped)?;
            }
            message.properties = stamped.as_properties();
        }
        let publish = Publish {
            topic: (!matches!(naming, Naming::Alias(_))).then_some(self.message.topic),
            delivery: match options.qos {
                QoS::AtMostOnce => Delivery::AtMostOnce,
                QoS::AtLeastOnce => Delivery::AtLeastOnce(PacketId::FIRST),
                QoS::ExactlyOnce => Delivery::ExactlyOnce(PacketId::FIRST),
            },
            dup: self.dup,
            retain: options.retain,
            properties: match version {
                Version::V5 => {
                    delivery_properties(&message, self.now, options, naming, properties)?
                }
                _ => Properties::EMPTY,
            },
            payload: self.message.payload,
        };
        head.clear();
        self.packet_id_at = publish.encode_head_for(self.payload_bytes, version, head)?;
        Ok(())
    }
}

/// Fills `buffer` with the `published` properties, but for any that imitate a stamp.
fn copy_without_stamp(
    published: Properties<'_>,
    buffer: &mut PropertiesBuf,
) -> Result<(), EncodeError> {
    let is_forged = |property: &Property<'_>| {
        matches!(
            property,
            Property::UserProperty(TIME_PROPERTY | OFFSET_PROPERTY | GAP_PROPERTY, _)
        )
    };
    buffer.clear();
    published
        .iter()
        .filter(|property| !is_forged(property))
        .try_for_each(|property| buffer.push(property))
}

impl Stamp {
    /// Appends the stamp's properties to `buffer`.
    fn write(
        self,
        (known, time): &mut (Option<SystemTime>, String),
        buffer: &mut PropertiesBuf,
    ) -> Result<(), EncodeError> {
        if known.replace(self.time) != Some(self.time) {
            time.clear();
            write!(time, "{}", Rfc3339(self.time)).expect("a string takes any text");
        }
        buffer.push(Property::UserProperty(TIME_PROPERTY, time))?;
        let mut digits = itoa::Buffer::new();
        buffer.push(Property::UserProperty(OFFSET_PROPERTY, digits.format(self.offset.get())))?;
        if self.follows_gap {
            buffer.push(Property::UserProperty(GAP_PROPERTY, "true"))?;
        }
        Ok(())
    }
}

/// The properties of this delivery, followed by those that the message was published with.
fn delivery_properties<'a>(
    message: &Message<'a>,
    now: Timestamp,
    options: &DeliveryOptions,
    naming: Naming,
    buffer: &'a mut PropertiesBuf,
) -> Result<Properties<'a>, EncodeError> {
    buffer.clear();
    if let Some(expires_at) = message.expires_at {
        // The interval counts down while the message waits [MQTT5-3.3.2-6].
        let left_secs = expires_at.since(now).as_millis().div_ceil(1000);
        buffer.push(Property::MessageExpiryInterval(left_secs.try_into().unwrap_or(u32::MAX)))?;
    }
    if let Naming::NewAlias(alias) | Naming::Alias(alias) = naming {
        buffer.push(Property::TopicAlias(alias))?;
    }
    for &id in options.subscription_ids.iter() {
        buffer.push(Property::SubscriptionIdentifier(id))?;
    }
    if buffer.as_properties().is_empty() {
        return Ok(message.properties);
    }
    buffer.extend_from(message.properties);
    Ok(buffer.as_properties())
}
