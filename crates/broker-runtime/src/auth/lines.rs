//! The lines of a password or ACL file, however an editor saved it.

use std::fs;
use std::path::Path;

use tracing::warn;

use crate::Error;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Why a file's text cannot be used.
#[derive(Debug, PartialEq)]
pub struct BadLine {
    pub(crate) number: usize,
    pub(crate) reason: String,
}

impl BadLine {
    /// The error for the file at `path`.
    pub fn in_file(self, path: &Path) -> Error {
        Error::File { path: path.into(), line: Some(self.number), reason: self.reason }
    }
}

pub(super) fn read<T>(path: &Path, parse: fn(&[u8]) -> Result<T, BadLine>) -> Result<T, Error> {
    let text = fs::read(path).map_err(|cause| Error::file(path, cause))?;
    if split(&text).all(|(_, said)| said == Ok(None)) {
        warn!(file = %path.display(), "this file has no entries, so it allows nothing");
    }
    parse(&text).map_err(|fault| fault.in_file(path))
}

/// Each line with its ending, and then what it says: nothing, if it is blank or a comment.
/// Only what a line says has to be UTF-8, since Mosquitto takes comments in any encoding.
pub(super) fn split(text: &[u8]) -> impl Iterator<Item = (&[u8], Result<Option<&str>, String>)> {
    let end = if text.contains(&b'\n') { b'\n' } else { b'\r' };
    text.split_inclusive(move |byte| *byte == end).map(|whole| {
        // Files that were joined have a mark in the middle.
        let line = whole.strip_prefix(BYTE_ORDER_MARK).unwrap_or(whole).trim_ascii();
        let said = match str::from_utf8(line).map(str::trim) {
            _ if line.contains(&0) => Err("this is not UTF-8 text; save the file as UTF-8"),
            _ if line.contains(&b'\r') => Err("a carriage return stands inside this line"),
            _ if line.starts_with(b"#") => Ok(None),
            Ok(line) => Ok(Some(line).filter(|line| !line.is_empty() && !line.starts_with('#'))),
            Err(_) => Err("this is not UTF-8 text; save the file as UTF-8"),
        };
        (whole, said.map_err(Into::into))
    })
}

/// Gives `take` each line that says something, trimmed.
pub(super) fn each<'a>(
    text: &'a [u8],
    mut take: impl FnMut(&'a str) -> Result<(), String>,
) -> Result<(), BadLine> {
    split(text).zip(1..).try_for_each(|((_, said), number)| {
        said.and_then(|said| said.map_or(Ok(()), &mut take))
            .map_err(|reason| BadLine { number, reason })
    })
}
