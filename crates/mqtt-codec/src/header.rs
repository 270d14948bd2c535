//! The fixed header: a packet's type, flags and length.
//!
//! Whatever the header can rule out is refused here, before any of the body has to arrive.

use std::fmt;

use nom::number::streaming;

use crate::wire::read::{self, Parsed};
use crate::wire::write;
use crate::{DecodeError, QoS, Version};

/// The greatest remaining length that MQTT can express.
pub const MAX_REMAINING_BYTES: usize = 268_435_455;

/// A limit on the remaining length for callers that have no other: 64 MiB.
pub const DEFAULT_MAX_REMAINING_BYTES: usize = 64 << 20;

pub(crate) const DUP: u8 = 0b1000;
pub(crate) const QOS_SHIFT: u8 = 1;
pub(crate) const RETAIN: u8 = 0b0001;

macro_rules! packet_types {
    ($($code:literal $variant:ident $name:literal;)+) => {
        /// Which packet, without its contents. It displays as the standard's name.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum PacketType {
            $(#[doc = concat!($name, ".")] $variant = $code,)+
        }

        impl PacketType {
            #[inline]
            const fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)+
                    _ => None,
                }
            }

            pub(crate) const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }
    };
}

packet_types! {
    1 Connect "CONNECT";
    2 ConnAck "CONNACK";
    3 Publish "PUBLISH";
    4 PubAck "PUBACK";
    5 PubRec "PUBREC";
    6 PubRel "PUBREL";
    7 PubComp "PUBCOMP";
    8 Subscribe "SUBSCRIBE";
    9 SubAck "SUBACK";
    10 Unsubscribe "UNSUBSCRIBE";
    11 UnsubAck "UNSUBACK";
    12 PingReq "PINGREQ";
    13 PingResp "PINGRESP";
    14 Disconnect "DISCONNECT";
    15 Auth "AUTH";
}

impl PacketType {
    /// The type with the flags that are prescribed for it `[MQTT-2.2.2-1]` `[MQTT5-2.1.3-1]`.
    #[inline]
    pub(crate) const fn first_byte(self) -> u8 {
        (self as u8) << 4 | if self.is_sent_at_qos_1() { 1 << QOS_SHIFT } else { 0 }
    }

    /// MQTT 3.1 sends these at QoS 1, and sets DUP when it retries them. Later versions keep the
    /// QoS bit as a constant.
    #[inline]
    const fn is_sent_at_qos_1(self) -> bool {
        matches!(self, Self::PubRel | Self::Subscribe | Self::Unsubscribe)
    }
}

impl fmt::Display for PacketType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A fixed header whose type and flags are valid, and whose length is within the limit.
#[derive(Clone, Copy)]
pub(crate) struct FixedHeader {
    pub(crate) packet: PacketType,
    pub(crate) first_byte: u8,
    pub(crate) remaining_bytes: usize,
    length_is_minimal: bool,
}

impl FixedHeader {
    /// Yields `Incomplete` until the whole header has arrived, unless it is already invalid.
    #[inline]
    pub(crate) fn decode(input: &[u8], version: Version, limit_bytes: usize) -> Parsed<'_, Self> {
        let (input, first_byte) = streaming::u8(input)?;
        let packet = packet_type(first_byte, version)?;
        let (body, length) = read::var_int(input)?;
        let remaining_bytes = length as usize;
        if remaining_bytes > limit_bytes {
            // The limit is below `length`, so it fits a `u32`.
            let limit_bytes = limit_bytes as u32;
            return Err(DecodeError::PacketTooLarge { remaining_bytes: length, limit_bytes }.into());
        }
        let length_bytes = input.len() - body.len();
        let length_is_minimal =
            length_bytes == 1 || length_bytes == write::var_int_bytes(remaining_bytes);
        let header = Self { packet, first_byte, remaining_bytes, length_is_minimal };
        // A CONNECT is checked later, once its version is known.
        if packet != PacketType::Connect {
            header.check_length_form(version)?;
        }
        Ok((body, header))
    }

    /// The checks that wait until a CONNECT has named its version.
    pub(crate) fn check_connect(self, version: Version) -> Result<(), DecodeError> {
        check_flags(PacketType::Connect, self.first_byte, version)?;
        self.check_length_form(version)
    }

    /// Only version 5 forbids a padded length `[MQTT5-1.5.5-1]`.
    #[inline]
    fn check_length_form(self, version: Version) -> Result<(), DecodeError> {
        if version == Version::V5 && !self.length_is_minimal {
            return Err(DecodeError::LengthNotMinimal);
        }
        Ok(())
    }
}

/// The QoS in the first byte of a PUBLISH, which is never 3 `[MQTT-3.3.1-4]`.
#[inline]
pub(crate) fn publish_qos(first_byte: u8) -> Result<QoS, DecodeError> {
    QoS::from_level(first_byte >> QOS_SHIFT & 0b11).ok_or(DecodeError::InvalidQoS)
}

#[inline]
fn packet_type(first_byte: u8, version: Version) -> Result<PacketType, DecodeError> {
    let code = first_byte >> 4;
    let packet = PacketType::from_code(code)
        .filter(|&packet| packet != PacketType::Auth || version == Version::V5)
        .ok_or(DecodeError::ReservedPacketType(code))?;
    if packet == PacketType::Publish {
        // [MQTT-3.3.1-2]
        if publish_qos(first_byte)? == QoS::AtMostOnce && first_byte & DUP != 0 {
            return Err(DecodeError::DupAtQoS0);
        }
    } else if packet != PacketType::Connect {
        check_flags(packet, first_byte, version)?;
    }
    Ok(packet)
}

/// `[MQTT-2.2.2-2]`. MQTT 3.1 leaves unused the flags that later versions reserve.
#[inline]
fn check_flags(packet: PacketType, first_byte: u8, version: Version) -> Result<(), DecodeError> {
    let unused = match version {
        Version::V3_1 if packet.is_sent_at_qos_1() => DUP | RETAIN,
        Version::V3_1 => 0x0F,
        Version::V3_1_1 | Version::V5 => 0,
    };
    if first_byte & !unused != packet.first_byte() {
        return Err(DecodeError::ReservedFlags { packet, flags: first_byte & 0x0F });
    }
    Ok(())
}
