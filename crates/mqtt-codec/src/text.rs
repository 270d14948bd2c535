//! The characters that MQTT advises against in every string, and lets a receiver disconnect for.
//!
//! These are the control characters and Unicode's noncharacters: section 1.5.3 of MQTT 3.1.1, and
//! 1.5.4 of MQTT 5. Common clients do disconnect, so a server should not pass them on. The decoder
//! accepts them, and leaves that decision to its caller.

use thiserror::Error;

use crate::{Properties, Property};

/// A character that a receiver may treat as a malformed packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Error)]
#[error(
    "it contains U+{:04X}, a {} that MQTT clients disconnect for",
    u32::from(*.0),
    if .0.is_control() { "control character" } else { "noncharacter" }
)]
pub struct DisallowedCharacter(char);

/// Checks that `text` has no control character and no noncharacter.
///
/// ```
/// assert!(mqtt_codec::check_text("plant/温度").is_ok());
/// assert!(mqtt_codec::check_text("plant/a\r").is_err());
/// ```
#[inline]
pub fn check_text(text: &str) -> Result<(), DisallowedCharacter> {
    if is_printable_ascii(text.as_bytes()) { Ok(()) } else { check_each_character(text) }
}

impl Properties<'_> {
    /// Applies [`check_text`] to every string in the list.
    pub fn check_text(self) -> Result<(), DisallowedCharacter> {
        self.iter().try_for_each(|property| match property {
            Property::UserProperty(name, value) => check_text(name).and(check_text(value)),
            Property::ResponseTopic(topic) => check_text(topic.as_str()),
            Property::ContentType(text)
            | Property::AssignedClientIdentifier(text)
            | Property::AuthenticationMethod(text)
            | Property::ResponseInformation(text)
            | Property::ServerReference(text)
            | Property::ReasonString(text) => check_text(text),
            _ => Ok(()),
        })
    }
}

fn check_each_character(text: &str) -> Result<(), DisallowedCharacter> {
    let is_noncharacter = |code: u32| matches!(code, 0xFDD0..=0xFDEF) || code & 0xFFFE == 0xFFFE;
    let disallowed = text.chars().find(|c| c.is_control() || is_noncharacter(u32::from(*c)));
    disallowed.map_or(Ok(()), |character| Err(DisallowedCharacter(character)))
}

/// Looks at eight bytes at a time, since the topic of every PUBLISH comes through here.
#[inline]
fn is_printable_ascii(text: &[u8]) -> bool {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    // A byte's top bit ends up set if the byte is below 0x20 or above 0x7e. Only such a byte starts
    // a carry or a borrow, so a printable word is never misjudged.
    let is_printable = |word: &[u8; 8]| {
        let word = u64::from_ne_bytes(*word);
        (word.wrapping_sub(0x20 * ONES) | word.wrapping_add(ONES) | word) & (0x80 * ONES) == 0
    };
    match text.last_chunk() {
        // The last eight bytes cover the tail that `as_chunks` leaves.
        Some(last) => is_printable(last) && text.as_chunks().0.iter().all(is_printable),
        None => text.iter().all(|byte| matches!(byte, 0x20..0x7f)),
    }
}
