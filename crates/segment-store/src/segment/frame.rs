//! A frame: one record as it lies in a segment.
//!
//! A frame starts with its offset masked by the segment's salt, and ends with a checksum seeded by
//! that salt. So neither stale bytes in a reused file nor a payload can be mistaken for a frame.
//! After damage, the next frame is found by looking for a likely offset at each 8-byte boundary.

use crc32c::crc32c_append;

use crate::{Offset, Record};

pub(crate) const ALIGN_BYTES: usize = 8;
pub(crate) const HEAD_BYTES: usize = 16;
const CHECKSUM_BYTES: usize = 4;

pub(crate) const MIN_BYTES: usize = len_bytes(1);

/// A frame's place in its batch, from which recovery tells a torn tail from damage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SyncState {
    /// How many records before this one were not yet synced when it was written.
    pub(crate) unsynced: u32,
    pub(crate) ends_batch: bool,
}

/// A frame whose checksum matches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Frame<'a> {
    pub(crate) record: Record<'a>,
    pub(crate) sync_state: SyncState,
}

impl SyncState {
    /// For a record that is synced before the manifest lists its segment.
    pub(crate) const ALONE: Self = Self { unsynced: 0, ends_batch: true };
}

pub(crate) const fn len_bytes(record_bytes: usize) -> usize {
    record_bytes.saturating_add(HEAD_BYTES + CHECKSUM_BYTES + ALIGN_BYTES - 1) & !(ALIGN_BYTES - 1)
}

#[inline]
pub(crate) fn encode(record: Record<'_>, sync_state: SyncState, salt: u64, out: &mut Vec<u8>) {
    let (start, bytes) = (out.len(), record.as_bytes());
    let sync_state = sync_state.unsynced << 1 | u32::from(sync_state.ends_batch);
    let head = u128::from(record.offset().get() ^ salt)
        | u128::from(bytes.len() as u32) << 64
        | u128::from(sync_state) << 96;
    out.extend_from_slice(&head.to_le_bytes());
    out.extend_from_slice(bytes);
    out.extend_from_slice(&[0; ALIGN_BYTES]);
    out.truncate(start + len_bytes(bytes.len()) - CHECKSUM_BYTES);
    let checksum = checksum(salt, &out[start..]);
    out.extend_from_slice(&checksum.to_le_bytes());
}

/// The offset that a frame starting with `word` would have.
#[inline]
pub(crate) fn claimed_offset(salt: u64, word: [u8; ALIGN_BYTES]) -> Offset {
    Offset::new(u64::from_le_bytes(word) ^ salt)
}

/// The length of the record that a frame starting with `head` would have.
#[inline]
pub(crate) fn claimed_record_bytes(head: &[u8; HEAD_BYTES]) -> usize {
    (u128::from_le_bytes(*head) >> 64) as u32 as usize
}

/// Reads `bytes` as exactly one frame.
#[inline]
pub(crate) fn decode(salt: u64, bytes: &[u8]) -> Option<Frame<'_>> {
    let (covered, stated) = bytes.split_last_chunk::<CHECKSUM_BYTES>()?;
    let (head, padded) = covered.split_first_chunk::<HEAD_BYTES>()?;
    let record_bytes = claimed_record_bytes(head);
    if len_bytes(record_bytes) != bytes.len()
        || checksum(salt, covered) != u32::from_le_bytes(*stated)
    {
        return None;
    }
    let offset = claimed_offset(salt, *head.first_chunk()?);
    let sync_state = u32::from_le_bytes(*head.last_chunk()?);
    Some(Frame {
        record: Record::from_bytes(offset, &padded[..record_bytes])?,
        sync_state: SyncState { unsynced: sync_state >> 1, ends_batch: sync_state & 1 == 1 },
    })
}

/// Reads `bytes` as the frame of the record at `offset`.
#[inline]
pub(crate) fn decode_at(offset: Offset, salt: u64, bytes: &[u8]) -> Option<Record<'_>> {
    decode(salt, bytes).map(|frame| frame.record).filter(|record| record.offset() == offset)
}

#[inline]
fn checksum(salt: u64, bytes: &[u8]) -> u32 {
    crc32c_append((salt >> 32) as u32, bytes)
}
