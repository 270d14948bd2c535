//! The layout of the manifest and of every other file's header: a preamble, 64-bit words, and a
//! checksum.
//!
//! The preamble is the same in every format version, and has a checksum of its own, so that a
//! newer file can be told from one whose version number is damaged.

use crc32c::crc32c;

/// The format version that this release writes, and the newest that it reads.
pub(crate) const VERSION: u32 = 1;

const PREAMBLE_BYTES: usize = 16;
const WORD_BYTES: usize = 8;

/// The first bytes of a file, which say what kind it is.
pub(crate) type Magic = [u8; 8];

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Unreadable {
    Damaged,
    Newer(u32),
}

pub(crate) const fn len_bytes(words: usize) -> usize {
    PREAMBLE_BYTES + (words + 1) * WORD_BYTES
}

pub(crate) fn encode(magic: Magic, words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    let mut bytes = preamble(magic, VERSION);
    bytes.extend(words.into_iter().flat_map(u64::to_le_bytes));
    bytes.extend(u64::from(crc32c(&bytes)).to_le_bytes());
    bytes
}

pub(crate) fn decode(magic: Magic, bytes: &[u8]) -> Result<Vec<u64>, Unreadable> {
    let version = bytes.get(magic.len()..).and_then(<[u8]>::first_chunk);
    let version = u32::from_le_bytes(*version.ok_or(Unreadable::Damaged)?);
    let rest =
        bytes.strip_prefix(preamble(magic, version).as_slice()).ok_or(Unreadable::Damaged)?;
    if version > VERSION {
        return Err(Unreadable::Newer(version));
    }
    let mut words = Vec::from_iter(rest.as_chunks().0.iter().copied().map(u64::from_le_bytes));
    words.pop();
    if encode(magic, words.iter().copied()) == bytes { Ok(words) } else { Err(Unreadable::Damaged) }
}

fn preamble(magic: Magic, version: u32) -> Vec<u8> {
    let mut bytes = magic.to_vec();
    bytes.extend(version.to_le_bytes());
    bytes.extend(crc32c(&bytes).to_le_bytes());
    bytes
}
