//! SUBACK and UNSUBACK.

use nom::Parser;
use nom::number::complete::u8;

use crate::property::Place;
use crate::wire::read::{self, Parsed};
use crate::wire::write::{self, Written};
use crate::{DecodeError, PacketId, PacketType, Properties, ReasonCode, Version};

/// The only SUBACK failure code below version 5 `[MQTT-3.9.3-2]`.
const FAILURE: ReasonCode = ReasonCode::UNSPECIFIED_ERROR;

/// The server's answer to SUBSCRIBE or UNSUBSCRIBE.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SubAck<'a> {
    /// The packet id of the request.
    pub packet_id: PacketId,
    /// A reason string and user properties.
    pub properties: Properties<'a>,
    /// The outcome for each filter of the request, in its order. Below version 5, a SUBACK sends
    /// every failure as 0x80, and an UNSUBACK sends no outcomes.
    pub reasons: Vec<ReasonCode>,
}

impl<'a> SubAck<'a> {
    pub(super) fn decode(input: &'a [u8], kind: PacketType, version: Version) -> Parsed<'a, Self> {
        let (input, packet_id) = read::packet_id(input)?;
        let (input, properties) = Properties::decode(input, version, Place::Ack)?;
        let (input, reasons) = if has_reasons(kind, version) {
            let reason = u8.map_res(|code| match ReasonCode::decode(code, kind)? {
                reason if reason == as_sent(reason, version) => Ok(reason),
                _ => Err(DecodeError::InvalidReasonCode { packet: kind, code }),
            });
            read::list(input, kind, reason)?
        } else {
            (input, Vec::new())
        };
        Ok((input, Self { packet_id, properties, reasons }))
    }

    pub(super) fn encode(&self, kind: PacketType, version: Version, out: &mut Vec<u8>) -> Written {
        write::packet(out, kind.first_byte(), |out| {
            write::u16(out, self.packet_id.get());
            self.properties.encode(version, out);
            if !has_reasons(kind, version) {
                return Ok(());
            }
            write::list(out, kind, &self.reasons, |out, &reason| {
                out.push(as_sent(reason, version).encode(kind)?);
                Ok(())
            })
        })
    }
}

fn has_reasons(kind: PacketType, version: Version) -> bool {
    kind == PacketType::SubAck || version == Version::V5
}

fn as_sent(reason: ReasonCode, version: Version) -> ReasonCode {
    if reason.is_error() && version != Version::V5 { FAILURE } else { reason }
}
