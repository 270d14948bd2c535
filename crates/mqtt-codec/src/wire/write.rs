//! Appending the wire's data types to a buffer.

use super::CONTINUES;
use crate::{EncodeError, MAX_REMAINING_BYTES, PacketType};

pub(crate) type Written = Result<(), EncodeError>;

pub(crate) fn all_or_nothing(
    out: &mut Vec<u8>,
    write: impl FnOnce(&mut Vec<u8>) -> Written,
) -> Written {
    let start = out.len();
    write(out).inspect_err(|_| out.truncate(start))
}

/// Appends a whole packet or nothing: `first_byte`, the remaining length, and what `body` writes.
pub(crate) fn packet(
    out: &mut Vec<u8>,
    first_byte: u8,
    body: impl FnOnce(&mut Vec<u8>) -> Written,
) -> Written {
    all_or_nothing(out, |out| {
        out.push(first_byte);
        let start = out.len();
        body(out)?;
        // The length is known only now: append it, and rotate it to the front of the body.
        let remaining_bytes = remaining_length(out.len() - start)?;
        var_int(out, remaining_bytes);
        out[start..].rotate_left(remaining_bytes);
        Ok(())
    })
}

/// The list that fills the rest of `packet`.
pub(crate) fn list<T>(
    out: &mut Vec<u8>,
    packet: PacketType,
    items: &[T],
    write: impl Fn(&mut Vec<u8>, &T) -> Written,
) -> Written {
    if items.is_empty() {
        return Err(EncodeError::EmptyList(packet));
    }
    items.iter().try_for_each(|item| write(out, item))
}

#[inline]
pub(crate) fn remaining_length(bytes: usize) -> Result<usize, EncodeError> {
    if bytes <= MAX_REMAINING_BYTES { Ok(bytes) } else { Err(EncodeError::PacketTooLarge) }
}

/// A variable byte integer in its shortest form `[MQTT5-1.5.5-1]`.
#[inline]
pub(crate) fn var_int(out: &mut Vec<u8>, mut value: usize) {
    while value >= usize::from(CONTINUES) {
        out.push(value as u8 | CONTINUES);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline]
pub(crate) const fn var_int_bytes(value: usize) -> usize {
    (value | 1).ilog2() as usize / 7 + 1
}

#[inline]
pub(crate) fn u16(out: &mut Vec<u8>, value: u16) {
    out.extend_from_slice(&value.to_be_bytes());
}

pub(crate) fn binary(out: &mut Vec<u8>, data: &[u8]) -> Written {
    u16(out, data.len().try_into().map_err(|_| EncodeError::FieldTooLong)?);
    out.extend_from_slice(data);
    Ok(())
}

/// `[MQTT-1.5.3-2]` `[MQTT5-1.5.4-2]`
pub(crate) fn string(out: &mut Vec<u8>, text: &str) -> Written {
    if text.contains('\0') {
        return Err(EncodeError::NullCharacter);
    }
    binary(out, text.as_bytes())
}
