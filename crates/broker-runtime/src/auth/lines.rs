//! The lines of a password or ACL file, however an editor saved it.

use std::fs;
use std::path::Path;

use tracing::warn;

use crate::{Error, text};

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

/// `key` is the setting that named the file, for the error message.
pub(super) fn read<T>(
    path: &Path,
    key: &str,
    parse: fn(&[u8]) -> Result<T, BadLine>,
) -> Result<T, Error> {
    let bytes =
        fs::read(path).map_err(|cause| Error::file(path, format!("{cause}; it is the {key}")))?;
    if text::decode_lossy(&bytes).0.split(['\r', '\n']).all(|line| entry(line).is_none()) {
        warn!(file = %path.display(), "this file has no entries, so it allows nothing");
    }
    parse(&bytes).map_err(|fault| fault.in_file(path))
}

/// A carriage return ends a line only in a file that has no line feed.
pub(super) fn line_end(bytes: &[u8]) -> u8 {
    if bytes.contains(&b'\n') { b'\n' } else { b'\r' }
}

/// The trimmed line, unless it is blank or a comment.
pub(super) fn entry(line: &str) -> Option<&str> {
    Some(text::trim(line)).filter(|line| !line.is_empty() && !line.starts_with('#'))
}

/// Calls `take` with each entry. Comments may be in any encoding, as they may in Mosquitto.
pub(super) fn each(
    bytes: &[u8],
    mut take: impl FnMut(&str) -> Result<(), String>,
) -> Result<(), BadLine> {
    let (text, is_malformed) = text::decode_lossy(bytes);
    text.split(char::from(line_end(text.as_bytes()))).zip(1..).try_for_each(|(line, number)| {
        let outcome = match entry(line) {
            _ if line.contains('\0') => Err(text::NOT_TEXT.into()),
            // An editor shows a line break there, but to Mosquitto a comment runs on past it.
            _ if text::trim(line).contains('\r') => {
                Err("this line has a carriage return in it".into())
            }
            Some(entry) if is_malformed && entry.contains('\u{fffd}') => Err(text::NOT_TEXT.into()),
            entry => entry.map_or(Ok(()), &mut take),
        };
        outcome.map_err(|reason| BadLine { number, reason })
    })
}
