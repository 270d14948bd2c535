//! The reason code and properties that end an acknowledgement, a DISCONNECT or an AUTH.
//!
//! They exist only at version 5, and are omitted there for a success with no properties.

use nom::number::complete::u8;

use crate::property::Place;
use crate::wire::read::Parsed;
use crate::wire::write::Written;
use crate::{PacketType, Properties, ReasonCode, Version};

pub(super) fn decode(
    input: &[u8],
    packet: PacketType,
    place: Place,
    version: Version,
) -> Parsed<'_, (ReasonCode, Properties<'_>)> {
    if version != Version::V5 || input.is_empty() {
        return Ok((input, (ReasonCode::SUCCESS, Properties::EMPTY)));
    }
    let (input, code) = u8(input)?;
    let reason = ReasonCode::decode(code, packet)?;
    let (input, properties) = match input {
        [] => (input, Properties::EMPTY),
        _ => Properties::decode(input, version, place)?,
    };
    Ok((input, (reason, properties)))
}

#[inline]
pub(super) fn is_left_off(
    reason: ReasonCode,
    properties: Properties<'_>,
    version: Version,
) -> bool {
    version != Version::V5 || (reason == ReasonCode::SUCCESS && properties.is_empty())
}

pub(super) fn encode(
    reason: ReasonCode,
    properties: Properties<'_>,
    packet: PacketType,
    version: Version,
    out: &mut Vec<u8>,
) -> Written {
    if !is_left_off(reason, properties, version) {
        out.push(reason.encode(packet)?);
        // AUTH alone has no form with a reason code and no property length.
        if !properties.is_empty() || packet == PacketType::Auth {
            properties.encode(version, out);
        }
    }
    Ok(())
}
