//! A large payload that stays in the log, and is read a piece at a time as its client takes it.
//!
//! The store verifies a record only when it reads all of it, which happens once, for the message's
//! page. A checksum of the payload is taken then, and the pieces are checked against it. On a
//! mismatch the last piece is withheld, so a client never gets the whole of an altered packet.

use std::ops::{ControlFlow, Range};

use segment_store::{Offset, QueueId, Record};

use super::{Persistence, Result};

/// A payload above this size never enters a page. It is also the largest piece.
pub(crate) const MAX_PIECE_BYTES: usize = 256 << 10;
/// A payload up to this size is always sent in one piece, however short memory is.
pub(crate) const MIN_PIECE_BYTES: usize = 4 << 10;

/// Where a payload lies in its record, and its checksum.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PayloadPlace {
    pub(crate) record_bytes: usize,
    pub(crate) len_bytes: usize,
    checksum: u32,
}

impl PayloadPlace {
    /// `payload` must be the last bytes of `record`, as it is in a message record.
    pub(crate) fn new(record: Record<'_>, payload: &[u8]) -> Self {
        let record_bytes = record.as_bytes().len();
        Self { record_bytes, len_bytes: payload.len(), checksum: crc32c::crc32c(payload) }
    }
}

/// The part of a payload that one connection has yet to be sent.
#[derive(Debug, Clone)]
pub(crate) struct StoredPayload {
    /// A queue through which the record is pinned, and the record's offset.
    pub(crate) location: (QueueId, Offset),
    unread: Range<usize>,
    expected_checksum: u32,
    read_checksum: u32,
}

impl StoredPayload {
    pub(crate) fn new(location: (QueueId, Offset), place: PayloadPlace) -> Self {
        let unread = place.record_bytes - place.len_bytes..place.record_bytes;
        Self { location, unread, expected_checksum: place.checksum, read_checksum: 0 }
    }

    pub(crate) fn unread_bytes(&self) -> usize {
        self.unread.len()
    }
}

#[derive(Debug)]
pub(crate) struct PieceRead {
    pub(crate) payload: StoredPayload,
    pub(crate) len_bytes: usize,
    /// Whether the store must verify the whole record, because earlier pieces of it were corrupt.
    pub(crate) checks_record: bool,
}

#[derive(Debug)]
pub(crate) struct Piece {
    /// The piece, or `None` if the record is gone or damaged.
    pub(crate) bytes: Option<Vec<u8>>,
    pub(crate) rest: StoredPayload,
}

impl PieceRead {
    pub(crate) fn run(self, persistence: &dyn Persistence) -> Result<Piece> {
        let Self { payload: mut rest, len_bytes, checks_record } = self;
        let (queue, offset) = rest.location;
        let part = rest.unread.start..rest.unread.start + len_bytes;
        rest.unread.start = part.end;
        let bytes = match checks_record {
            true => read_checked_part(persistence, queue, offset, part)?,
            false => persistence.read_part(queue, offset, part)?,
        };
        let bytes = bytes.filter(|bytes| {
            rest.read_checksum = crc32c::crc32c_append(rest.read_checksum, bytes);
            bytes.len() == len_bytes
                && (!rest.unread.is_empty() || rest.read_checksum == rest.expected_checksum)
        });
        Ok(Piece { bytes, rest })
    }
}

/// Does what [`Persistence::read_part`] does, by reading the whole record.
pub(crate) fn read_checked_part(
    persistence: &(impl Persistence + ?Sized),
    queue: QueueId,
    offset: Offset,
    part: Range<usize>,
) -> Result<Option<Vec<u8>>> {
    let mut bytes = None;
    persistence.read(&[queue], offset..offset.next(), &mut |result| {
        bytes = result.ok().and_then(|record| record.as_bytes().get(part.clone()).map(Vec::from));
        ControlFlow::Break(())
    })?;
    Ok(bytes)
}
