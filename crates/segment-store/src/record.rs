//! A record: an opaque body, and the queues that it belongs to.
//!
//! Encoded, it is the number of queues (LEB128), their ids (8 bytes each) and then the body.

use crate::{Offset, QueueId};

const QUEUE_ID_BYTES: usize = 8;

/// One record, borrowed from a batch or a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    offset: Offset,
    bytes: &'a [u8],
    queues_start: usize,
    body_start: usize,
}

impl<'a> Record<'a> {
    /// Parses the output of [`Record::as_bytes`]. Returns `None` if `bytes` is malformed.
    #[inline]
    pub fn from_bytes(offset: Offset, bytes: &'a [u8]) -> Option<Self> {
        let queues_start = bytes.iter().take(5).position(|byte| byte & 0x80 == 0)? + 1;
        let digits = bytes[..queues_start].iter().rev();
        let count = digits.fold(0u64, |count, digit| count << 7 | u64::from(digit & 0x7f));
        let queue_bytes = usize::try_from(count * QUEUE_ID_BYTES as u64).ok()?;
        let body_start = queues_start.checked_add(queue_bytes)?;
        (body_start <= bytes.len()).then_some(Self { offset, bytes, queues_start, body_start })
    }

    /// Its offset in the log.
    #[inline]
    pub fn offset(self) -> Offset {
        self.offset
    }

    /// The queues that it names, as they were given.
    #[inline]
    pub fn queues(self) -> impl Iterator<Item = QueueId> + 'a {
        let (ids, _) = self.bytes[self.queues_start..self.body_start].as_chunks();
        ids.iter().map(|id| QueueId::new(u64::from_le_bytes(*id)))
    }

    /// What its writer put in it.
    #[inline]
    pub fn body(self) -> &'a [u8] {
        &self.bytes[self.body_start..]
    }

    /// Its queues and body as opaque bytes, for keeping it in some other store.
    #[inline]
    pub fn as_bytes(self) -> &'a [u8] {
        self.bytes
    }
}

/// Appends the part of a record that comes before its body.
#[inline]
pub(crate) fn write_queues(queues: &[QueueId], out: &mut Vec<u8>) {
    let mut count = queues.len();
    while count >= 0x80 {
        out.push(count as u8 | 0x80);
        count >>= 7;
    }
    out.push(count as u8);
    for queue in queues {
        out.extend_from_slice(&queue.get().to_le_bytes());
    }
}
