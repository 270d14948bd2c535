//! CONNACK, and the return codes that it has in place of reasons below version 5.

use nom::Parser;
use nom::number::complete::u8;

use crate::property::Place;
use crate::wire::read::Parsed;
use crate::wire::write::{self, Written};
use crate::{DecodeError, EncodeError, PacketType, Properties, ReasonCode, Version};

const PACKET: PacketType = PacketType::ConnAck;
const SESSION_PRESENT: u8 = 1;

/// The server's answer to CONNECT.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ConnAck<'a> {
    /// Whether the server resumed a session. Never sent in a refusal `[MQTT-3.2.2-4]`, nor at
    /// version 3.1, which lacks it.
    pub session_present: bool,
    /// The outcome. Below version 5, a refusal that has no return code of its own is sent as "not
    /// authorized" if it is about who the client is, and otherwise as "server unavailable".
    pub reason: ReasonCode,
    /// The server's limits and abilities.
    pub properties: Properties<'a>,
}

impl<'a> ConnAck<'a> {
    pub(super) fn decode(input: &'a [u8], version: Version) -> Parsed<'a, Self> {
        let (input, (flags, code)) = (u8, u8).parse_complete(input)?;
        // A server without version 5 refuses it with a 3.1.1 CONNACK [MQTT-3.1.2-2].
        let version = match (version, code, input) {
            (Version::V5, 1, []) => Version::V3_1_1,
            _ => version,
        };
        // MQTT 3.1 has an unused byte here.
        let flags = if version == Version::V3_1 { 0 } else { flags };
        // [MQTT5-3.2.2-1]
        if flags & !SESSION_PRESENT != 0 {
            return Err(DecodeError::ReservedConnAckFlags.into());
        }
        let session_present = flags == SESSION_PRESENT;
        let reason = match version {
            Version::V5 => ReasonCode::decode(code, PACKET)?,
            Version::V3_1 | Version::V3_1_1 => from_return_code(code)?,
        };
        // [MQTT-3.2.2-4] [MQTT5-3.2.2-6]
        if session_present && reason.is_error() {
            return Err(DecodeError::SessionPresentInRefusal.into());
        }
        let (input, properties) = Properties::decode(input, version, Place::ConnAck)?;
        Ok((input, Self { session_present, reason, properties }))
    }

    pub(super) fn encode(&self, version: Version, out: &mut Vec<u8>) -> Written {
        let code = match version {
            Version::V5 => self.reason.encode(PACKET)?,
            Version::V3_1 | Version::V3_1_1 => to_return_code(self.reason)?,
        };
        let session_present =
            self.session_present && !self.reason.is_error() && version != Version::V3_1;
        write::packet(out, PACKET.first_byte(), |out| {
            out.extend([session_present.into(), code]);
            self.properties.encode(version, out);
            Ok(())
        })
    }
}

fn from_return_code(code: u8) -> Result<ReasonCode, DecodeError> {
    match code {
        0 => Ok(ReasonCode::SUCCESS),
        1 => Ok(ReasonCode::UNSUPPORTED_PROTOCOL_VERSION),
        2 => Ok(ReasonCode::CLIENT_IDENTIFIER_NOT_VALID),
        3 => Ok(ReasonCode::SERVER_UNAVAILABLE),
        4 => Ok(ReasonCode::BAD_USER_NAME_OR_PASSWORD),
        5 => Ok(ReasonCode::NOT_AUTHORIZED),
        _ => Err(DecodeError::InvalidReasonCode { packet: PACKET, code }),
    }
}

fn to_return_code(reason: ReasonCode) -> Result<u8, EncodeError> {
    match reason {
        ReasonCode::SUCCESS => Ok(0),
        ReasonCode::UNSUPPORTED_PROTOCOL_VERSION => Ok(1),
        ReasonCode::CLIENT_IDENTIFIER_NOT_VALID => Ok(2),
        ReasonCode::BAD_USER_NAME_OR_PASSWORD => Ok(4),
        ReasonCode::NOT_AUTHORIZED | ReasonCode::BANNED | ReasonCode::BAD_AUTHENTICATION_METHOD => {
            Ok(5)
        }
        _ if reason.is_error() => Ok(3),
        _ => Err(EncodeError::InvalidReasonCode { packet: PACKET, reason }),
    }
}
