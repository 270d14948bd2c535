//! SUBSCRIBE and UNSUBSCRIBE.

use nom::Parser;
use nom::number::complete::u8;

use crate::property::Place;
use crate::wire::read::{self, Parsed};
use crate::wire::write::{self, Written};
use crate::{DecodeError, Filter, PacketId, PacketType, Properties, QoS, Version};

// The subscription options.
const QOS: u8 = 0b11;
const NO_LOCAL_SHIFT: u8 = 2;
const RETAIN_AS_PUBLISHED_SHIFT: u8 = 3;
const RETAIN_HANDLING_SHIFT: u8 = 4;
const RESERVED_AT_V5: u8 = 0b1100_0000;

/// A client's request for the messages that match some filters.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Subscribe<'a> {
    /// The id that the SUBACK will carry.
    pub packet_id: PacketId,
    /// A subscription identifier and user properties.
    pub properties: Properties<'a>,
    /// At least one filter `[MQTT-3.8.3-3]` `[MQTT5-3.8.3-2]`.
    pub filters: Vec<(Filter<'a>, SubscribeOptions)>,
}

/// How the messages of one subscription are to be delivered. Below version 5, only the QoS is sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SubscribeOptions {
    /// The highest QoS to deliver at.
    pub qos: QoS,
    /// Whether to leave out what this client published itself.
    pub no_local: bool,
    /// Whether forwarded messages keep their RETAIN flag.
    pub retain_as_published: bool,
    /// When to send the retained messages.
    pub retain_handling: RetainHandling,
}

/// When a SUBSCRIBE brings the retained messages that match it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum RetainHandling {
    /// Each time.
    #[default]
    Always = 0,
    /// Only if the subscription did not exist.
    IfNew = 1,
    /// Never.
    Never = 2,
}

/// A client's request to end some subscriptions.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Unsubscribe<'a> {
    /// The id that the UNSUBACK will carry.
    pub packet_id: PacketId,
    /// User properties.
    pub properties: Properties<'a>,
    /// At least one filter `[MQTT-3.10.3-2]` `[MQTT5-3.10.3-2]`.
    pub filters: Vec<Filter<'a>>,
}

impl<'a> Subscribe<'a> {
    pub(super) fn decode(input: &'a [u8], version: Version) -> Parsed<'a, Self> {
        let (input, packet_id) = read::packet_id(input)?;
        let (input, properties) = Properties::decode(input, version, Place::Subscribe)?;
        let subscription = (read::filter, u8).map_res(|(filter, byte)| {
            let options = SubscribeOptions::decode(byte, version)?;
            // [MQTT5-3.8.3-4]
            if options.no_local && filter.shared().is_some() {
                return Err(DecodeError::NoLocalOnShared);
            }
            Ok((filter, options))
        });
        let (input, filters) = read::list(input, PacketType::Subscribe, subscription)?;
        Ok((input, Self { packet_id, properties, filters }))
    }

    pub(super) fn encode(&self, version: Version, out: &mut Vec<u8>) -> Written {
        write::packet(out, PacketType::Subscribe.first_byte(), |out| {
            write::u16(out, self.packet_id.get());
            self.properties.encode(version, out);
            write::list(out, PacketType::Subscribe, &self.filters, |out, (filter, options)| {
                write::string(out, filter.as_str())?;
                out.push(options.encode(version));
                Ok(())
            })
        })
    }
}

impl SubscribeOptions {
    /// The options that match MQTT 3's behaviour, at `qos`.
    #[inline]
    pub const fn new(qos: QoS) -> Self {
        Self {
            qos,
            no_local: false,
            retain_as_published: false,
            retain_handling: RetainHandling::Always,
        }
    }

    fn decode(byte: u8, version: Version) -> Result<Self, DecodeError> {
        // [MQTT-3.8.3-4] [MQTT5-3.8.3-5]
        let reserved = if version == Version::V5 { RESERVED_AT_V5 } else { !QOS };
        if byte & reserved != 0 {
            return Err(DecodeError::ReservedSubscribeOptions);
        }
        Ok(Self {
            qos: QoS::from_level(byte & QOS).ok_or(DecodeError::InvalidSubscribeQoS)?,
            no_local: byte >> NO_LOCAL_SHIFT & 1 == 1,
            retain_as_published: byte >> RETAIN_AS_PUBLISHED_SHIFT & 1 == 1,
            retain_handling: match byte >> RETAIN_HANDLING_SHIFT {
                0 => RetainHandling::Always,
                1 => RetainHandling::IfNew,
                2 => RetainHandling::Never,
                _ => return Err(DecodeError::InvalidRetainHandling),
            },
        })
    }

    fn encode(self, version: Version) -> u8 {
        let byte = self.qos.level()
            | u8::from(self.no_local) << NO_LOCAL_SHIFT
            | u8::from(self.retain_as_published) << RETAIN_AS_PUBLISHED_SHIFT
            | (self.retain_handling as u8) << RETAIN_HANDLING_SHIFT;
        if version == Version::V5 { byte } else { byte & QOS }
    }
}

impl<'a> Unsubscribe<'a> {
    pub(super) fn decode(input: &'a [u8], version: Version) -> Parsed<'a, Self> {
        let (input, packet_id) = read::packet_id(input)?;
        let (input, properties) = Properties::decode(input, version, Place::Unsubscribe)?;
        let (input, filters) = read::list(input, PacketType::Unsubscribe, read::filter)?;
        Ok((input, Self { packet_id, properties, filters }))
    }

    pub(super) fn encode(&self, version: Version, out: &mut Vec<u8>) -> Written {
        write::packet(out, PacketType::Unsubscribe.first_byte(), |out| {
            write::u16(out, self.packet_id.get());
            self.properties.encode(version, out);
            write::list(out, PacketType::Unsubscribe, &self.filters, |out, filter| {
                write::string(out, filter.as_str())
            })
        })
    }
}
