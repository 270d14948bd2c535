//! Reading and writing the fixed-size and length-prefixed fields of this crate's binary formats.

use std::str::FromStr;

/// What is left to read. Every method gives `None` if the bytes run out or are not valid.
pub(crate) struct Fields<'a>(pub(crate) &'a [u8]);

impl<'a> Fields<'a> {
    pub(crate) fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub(crate) fn array<const BYTES: usize>(&mut self) -> Option<[u8; BYTES]> {
        self.0.split_off(..BYTES)?.try_into().ok()
    }

    pub(crate) fn label<T: FromStr>(&mut self, bytes: u8) -> Option<T> {
        str::from_utf8(self.0.split_off(..usize::from(bytes))?).ok()?.parse().ok()
    }

    /// A label as [`prefixed`] writes it.
    pub(crate) fn prefixed<T: FromStr>(&mut self) -> Option<T> {
        let bytes = self.byte()?;
        self.label(bytes)
    }

    pub(crate) fn rest(self) -> &'a [u8] {
        self.0
    }
}

/// A name or a type, after one byte that gives its length.
pub(crate) fn prefixed(label: &str) -> Vec<u8> {
    let bytes = u8::try_from(label.len()).expect("labels are at most 64 bytes");
    [&[bytes], label.as_bytes()].concat()
}
