//! Turns the files that users write into text.
//!
//! A file is UTF-8, or UTF-16 with a byte order mark, which is what Windows PowerShell writes. No
//! other encoding is guessed, since a wrong guess would turn a password into another one.

use std::borrow::Cow;
use std::path::Path;
use std::{fs, io};

pub(crate) const NOT_TEXT: &str = "this is not UTF-8 text; save the file as UTF-8";

/// Reads a file, and decodes it with [`decode`].
pub fn read(path: &Path) -> io::Result<String> {
    decode(&fs::read(path)?).map(Cow::into_owned)
}

/// The text without its byte order mark. Malformed bytes and nulls are errors, which quote nothing.
pub fn decode(bytes: &[u8]) -> io::Result<Cow<'_, str>> {
    match decode_lossy(bytes) {
        (text, false) if !text.contains('\0') => Ok(text),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, NOT_TEXT)),
    }
}

/// For formats whose comments may be in any encoding. Replaces malformed bytes with U+FFFD, and
/// says whether there were any.
pub(crate) fn decode_lossy(bytes: &[u8]) -> (Cow<'_, str>, bool) {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (text, is_malformed)
}

/// Trims white space, and the byte order mark that a line has where two files were joined.
pub(crate) fn trim(line: &str) -> &str {
    line.trim_matches(|character: char| character.is_whitespace() || character == '\u{feff}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_decoded_to_itself_or_refused() {
        let wide = |text: &str, order: fn(u16) -> [u8; 2]| {
            Vec::from_iter(text.encode_utf16().flat_map(order))
        };
        let marked = "\u{feff}pâss";
        let (little, big) = (wide(marked, u16::to_le_bytes), wide(marked, u16::to_be_bytes));
        for bytes in ["pâss".as_bytes(), marked.as_bytes(), &little, &big] {
            assert_eq!(decode(bytes).unwrap(), "pâss");
        }
        for bytes in [&b"p\xE2ss"[..], &wide("pass", u16::to_le_bytes), &little[..5]] {
            assert_eq!(decode(bytes).unwrap_err().to_string(), NOT_TEXT);
        }
    }
}
