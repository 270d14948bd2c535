//! `nom` parsers for the wire's data types. What they yield borrows from the input.

use nom::error::{ErrorKind, FromExternalError, ParseError};
use nom::multi::length_data;
use nom::number::complete::be_u16;
use nom::number::streaming;
use nom::{IResult, Parser};

use super::{CONTINUES, write};
use crate::{DecodeError, Filter, PacketId, PacketType, Topic, TopicError};

pub(crate) type Parsed<'a, T> = IResult<&'a [u8], T, Fault>;

/// Wraps a [`DecodeError`] for `nom`, to keep `nom` out of the public interface.
pub(crate) struct Fault(DecodeError);

impl ParseError<&[u8]> for Fault {
    /// The built-in `nom` parsers used here fail only by running out of input.
    #[inline]
    fn from_error_kind(_: &[u8], _: ErrorKind) -> Self {
        Self(DecodeError::Truncated)
    }

    #[inline]
    fn append(_: &[u8], _: ErrorKind, first: Self) -> Self {
        first
    }
}

impl FromExternalError<&[u8], DecodeError> for Fault {
    #[inline]
    fn from_external_error(_: &[u8], _: ErrorKind, cause: DecodeError) -> Self {
        Self(cause)
    }
}

impl From<DecodeError> for nom::Err<Fault> {
    #[inline]
    fn from(cause: DecodeError) -> Self {
        Self::Failure(Fault(cause))
    }
}

/// Why a parser failed, given that no more input will come.
#[inline]
pub(crate) fn cause(error: nom::Err<Fault>) -> DecodeError {
    match error {
        nom::Err::Incomplete(_) => DecodeError::Truncated,
        nom::Err::Error(Fault(cause)) | nom::Err::Failure(Fault(cause)) => cause,
    }
}

/// The result of a parser that had to take the whole of a packet's body.
#[inline]
pub(crate) fn whole<T>(parsed: Parsed<'_, T>) -> Result<T, DecodeError> {
    match parsed.map_err(cause)? {
        ([], value) => Ok(value),
        _ => Err(DecodeError::TrailingBytes),
    }
}

/// The list that fills the rest of `packet`. Unlike `many1`, it reports why an item is wrong.
pub(crate) fn list<'a, T>(
    mut input: &'a [u8],
    packet: PacketType,
    mut item: impl Parser<&'a [u8], Output = T, Error = Fault>,
) -> Parsed<'a, Vec<T>> {
    if input.is_empty() {
        return Err(DecodeError::EmptyList(packet).into());
    }
    let mut items = Vec::new();
    while !input.is_empty() {
        let next;
        (input, next) = item.parse_complete(input)?;
        items.push(next);
    }
    Ok((input, items))
}

/// A variable byte integer. Short input yields `Incomplete`, as the fixed header needs.
#[inline]
pub(crate) fn var_int(mut input: &[u8]) -> Parsed<'_, u32> {
    let mut value = 0;
    for shift in [0, 7, 14, 21] {
        let byte;
        (input, byte) = streaming::u8(input)?;
        value |= u32::from(byte & !CONTINUES) << shift;
        if byte & CONTINUES == 0 {
            return Ok((input, value));
        }
    }
    Err(DecodeError::LengthTooLong.into())
}

/// A variable byte integer in its shortest form, as version 5 demands `[MQTT5-1.5.5-1]`.
pub(crate) fn minimal_var_int(input: &[u8]) -> Parsed<'_, u32> {
    let (rest, value) = var_int(input)?;
    if input.len() - rest.len() > write::var_int_bytes(value as usize) {
        return Err(DecodeError::LengthNotMinimal.into());
    }
    Ok((rest, value))
}

#[inline]
pub(crate) fn binary(input: &[u8]) -> Parsed<'_, &[u8]> {
    length_data(be_u16).parse_complete(input)
}

/// A string: UTF-8 without U+0000 `[MQTT-1.5.3-2]` `[MQTT5-1.5.4-2]`. A byte-order mark stays in
/// it `[MQTT-1.5.3-3]`.
pub(crate) fn string(input: &[u8]) -> Parsed<'_, &str> {
    let (input, text) = utf8(input)?;
    // `fold` has no early exit, which is quicker for short strings and no slower for long ones.
    if text.bytes().fold(false, |has_null, byte| has_null | (byte == 0)) {
        return Err(DecodeError::NullCharacter.into());
    }
    Ok((input, text))
}

#[inline]
pub(crate) fn topic(input: &[u8]) -> Parsed<'_, Topic<'_>> {
    let (input, name) = utf8(input)?;
    Ok((input, Topic::new(name).map_err(|why| not_a_topic(why, DecodeError::InvalidTopic))?))
}

pub(crate) fn filter(input: &[u8]) -> Parsed<'_, Filter<'_>> {
    let (input, text) = utf8(input)?;
    Ok((input, Filter::new(text).map_err(|why| not_a_topic(why, DecodeError::InvalidFilter))?))
}

/// `[MQTT-2.3.1-1]` `[MQTT5-2.2.1-3]`
#[inline]
pub(crate) fn packet_id(input: &[u8]) -> Parsed<'_, PacketId> {
    let (input, id) = be_u16(input)?;
    Ok((input, PacketId::new(id).ok_or(DecodeError::PacketIdZero)?))
}

/// Well-formed UTF-8, which excludes surrogates `[MQTT-1.5.3-1]` `[MQTT5-1.5.4-1]`.
#[inline]
fn utf8(input: &[u8]) -> Parsed<'_, &str> {
    let (input, bytes) = binary(input)?;
    Ok((input, str::from_utf8(bytes).map_err(|_| DecodeError::InvalidUtf8)?))
}

/// U+0000 makes any string malformed, so that is reported in place of a bad topic.
#[cold]
fn not_a_topic(why: TopicError, invalid: fn(TopicError) -> DecodeError) -> DecodeError {
    match why {
        TopicError::NullCharacter => DecodeError::NullCharacter,
        _ => invalid(why),
    }
}
