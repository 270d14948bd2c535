//! PUBACK, PUBREC, PUBREL and PUBCOMP.

use super::outcome;
use crate::property::Place;
use crate::wire::read::{self, Parsed};
use crate::wire::write::{self, Written};
use crate::{Packet, PacketId, PacketType, Properties, ReasonCode, Version};

/// The size of an acknowledgement that has a packet id and nothing else.
pub(super) const PLAIN_BYTES: usize = 4;

/// A step in the acknowledgement of a PUBLISH.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ack<'a> {
    /// The packet id of the PUBLISH.
    pub packet_id: PacketId,
    /// The outcome. Below version 5 it is not encoded, so a refusal would read as a success.
    pub reason: ReasonCode,
    /// A reason string and user properties.
    pub properties: Properties<'a>,
}

impl<'a> Ack<'a> {
    /// A success, with no properties.
    #[inline]
    pub const fn new(packet_id: PacketId) -> Self {
        Self { packet_id, reason: ReasonCode::SUCCESS, properties: Properties::EMPTY }
    }

    /// Fast path for the four-byte form, which is the same at every version. Returns `None` for
    /// anything else, valid or not.
    #[inline]
    pub(super) fn decode_plain(input: &[u8]) -> Option<Packet<'a>> {
        const PUBACK: u8 = PacketType::PubAck.first_byte();
        const PUBREC: u8 = PacketType::PubRec.first_byte();
        const PUBREL: u8 = PacketType::PubRel.first_byte();
        const PUBCOMP: u8 = PacketType::PubComp.first_byte();

        let &[first_byte, 2, high, low, ..] = input else { return None };
        let ack = Self::new(PacketId::new(u16::from_be_bytes([high, low]))?);
        match first_byte {
            PUBACK => Some(Packet::PubAck(ack)),
            PUBREC => Some(Packet::PubRec(ack)),
            PUBREL => Some(Packet::PubRel(ack)),
            PUBCOMP => Some(Packet::PubComp(ack)),
            _ => None,
        }
    }

    pub(super) fn decode(input: &'a [u8], kind: PacketType, version: Version) -> Parsed<'a, Self> {
        let (input, packet_id) = read::packet_id(input)?;
        let (input, (reason, properties)) = outcome::decode(input, kind, Place::Ack, version)?;
        Ok((input, Self { packet_id, reason, properties }))
    }

    #[inline]
    pub(super) fn encode(&self, kind: PacketType, version: Version, out: &mut Vec<u8>) -> Written {
        if !outcome::is_left_off(self.reason, self.properties, version) {
            return self.encode_with_outcome(kind, out);
        }
        let [high, low] = self.packet_id.get().to_be_bytes();
        out.extend_from_slice(&[kind.first_byte(), 2, high, low]);
        Ok(())
    }

    fn encode_with_outcome(&self, kind: PacketType, out: &mut Vec<u8>) -> Written {
        write::packet(out, kind.first_byte(), |out| {
            write::u16(out, self.packet_id.get());
            outcome::encode(self.reason, self.properties, kind, Version::V5, out)
        })
    }
}
