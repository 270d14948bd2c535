//! Follows an earlier message while a new one is coded, to say what it had at the same place.
//!
//! Values change their length from one reading to the next. So the two are kept in step by words,
//! not by bytes: a longer word holds the reference back, and a shorter one skips the rest.

use std::cmp::Ordering;

use super::END;

pub(super) struct Reference<'a> {
    rest: &'a [u8],
    /// How the present word compares with the reference's, so far.
    order: Ordering,
    /// Whether each of the last eight guesses was wrong.
    misses: u8,
}

pub(super) fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_')
}

impl<'a> Reference<'a> {
    pub(super) fn new(earlier: &'a [u8]) -> Self {
        let misses = if earlier.is_empty() { u8::MAX } else { 0 };
        Self { rest: earlier, order: Ordering::Equal, misses }
    }

    /// The reference's symbol `ahead` places from here.
    pub(super) fn symbol(&self, ahead: usize) -> u32 {
        self.rest.get(ahead).map_or(END, |byte| u32::from(*byte))
    }

    /// 0, 1 or 2, as the present word is below, equal to or above the reference's so far.
    pub(super) fn order(&self) -> u32 {
        (self.order as i32 + 1) as u32
    }

    pub(super) fn is_lost(&self) -> bool {
        self.misses.count_ones() >= 6
    }

    pub(super) fn has_just_missed(&self) -> bool {
        self.misses & 1 == 1
    }

    pub(super) fn advance(&mut self, byte: u8) {
        let expected = self.rest.first().copied();
        self.misses = self.misses << 1 | u8::from(expected != Some(byte));
        if is_word(byte) || byte == b'.' {
            self.order = self.order.then(Some(byte).cmp(&expected));
        } else {
            self.order = Ordering::Equal;
        }
        let word_bytes = self.rest.iter().take_while(|byte| is_word(**byte)).take(32).count();
        let step = match expected {
            None => 0,
            // Binary data has no words, and stays in step by position.
            Some(other)
                if other == byte || !(byte.is_ascii_graphic() && other.is_ascii_graphic()) =>
            {
                1
            }
            Some(b'-') if self.rest.get(1).is_some_and(u8::is_ascii_digit) && is_word(byte) => 2,
            Some(_) if byte == b'-' => 0,
            Some(other) if is_word(byte) => usize::from(is_word(other)),
            Some(_) => word_bytes + 1,
        };
        self.rest = &self.rest[step.min(self.rest.len())..];
    }
}
