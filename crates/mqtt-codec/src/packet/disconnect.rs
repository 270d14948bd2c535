//! DISCONNECT and AUTH, which are a reason code and properties and nothing else.

use super::outcome;
use crate::property::Place;
use crate::wire::read::Parsed;
use crate::wire::write::{self, Written};
use crate::{EncodeError, PacketType, Properties, ReasonCode, Version};

/// The last packet of a connection. The default is a normal disconnection.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Disconnect<'a> {
    /// Why the connection ends. Not sent below version 5.
    pub reason: ReasonCode,
    /// A new session expiry, a server reference, a reason string and user properties.
    pub properties: Properties<'a>,
}

impl<'a> Disconnect<'a> {
    pub(super) fn decode(input: &'a [u8], version: Version) -> Parsed<'a, Self> {
        let (input, (reason, properties)) =
            outcome::decode(input, PacketType::Disconnect, Place::Disconnect, version)?;
        Ok((input, Self { reason, properties }))
    }

    pub(super) fn encode(&self, version: Version, out: &mut Vec<u8>) -> Written {
        write::packet(out, PacketType::Disconnect.first_byte(), |out| {
            outcome::encode(self.reason, self.properties, PacketType::Disconnect, version, out)
        })
    }
}

/// A step of extended authentication.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Auth<'a> {
    /// Whether the exchange has succeeded, goes on or starts again.
    pub reason: ReasonCode,
    /// The method, which the caller must compare with that of the CONNECT, and its data.
    pub properties: Properties<'a>,
}

impl<'a> Auth<'a> {
    pub(super) fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
        let (input, (reason, properties)) =
            outcome::decode(input, PacketType::Auth, Place::Auth, Version::V5)?;
        Ok((input, Self { reason, properties }))
    }

    pub(super) fn encode(&self, version: Version, out: &mut Vec<u8>) -> Written {
        if version != Version::V5 {
            return Err(EncodeError::AuthBelowVersion5);
        }
        write::packet(out, PacketType::Auth.first_byte(), |out| {
            outcome::encode(self.reason, self.properties, PacketType::Auth, version, out)
        })
    }
}
