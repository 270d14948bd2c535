//! Records gathered in memory, to be appended all or nothing.

use std::iter;

use crate::{Offset, QueueId, Record, record};

/// A reused buffer never shrinks below this capacity.
const KEPT_CAPACITY_BYTES: usize = 4 << 20;

const LENGTH_BYTES: usize = 4;

/// Consecutive records in one reusable buffer.
#[derive(Clone, derive_more::Debug, PartialEq, Eq)]
pub struct Batch {
    first: Offset,
    next: Offset,
    /// Each record's length, then the record.
    #[debug("{} bytes", buffer.len())]
    buffer: Vec<u8>,
}

impl Batch {
    /// An empty batch whose first record will have the offset `first`.
    pub fn new(first: Offset) -> Self {
        Self { first, next: first, buffer: Vec::new() }
    }

    /// Empties the batch for reuse. A large buffer is halved if under a sixteenth of it was used,
    /// and is otherwise kept, since each new page costs a page fault.
    pub fn reset(&mut self, first: Offset) {
        let (used_bytes, capacity_bytes) = (self.buffer.len(), self.buffer.capacity());
        (self.first, self.next) = (first, first);
        self.buffer.clear();
        if used_bytes < capacity_bytes / 16 {
            self.buffer.shrink_to(KEPT_CAPACITY_BYTES.max(capacity_bytes / 2));
        }
    }

    /// The offset of the first record.
    #[inline]
    pub fn first_offset(&self) -> Offset {
        self.first
    }

    /// The offset that the next record pushed will get.
    #[inline]
    pub fn next_offset(&self) -> Offset {
        self.next
    }

    /// Whether it holds no record.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// How much memory its records take, which is close to what they will take on disk.
    #[inline]
    pub fn len_bytes(&self) -> usize {
        self.buffer.len()
    }

    /// Adds a record that belongs to `queues`, and returns its offset.
    ///
    /// `write_body` appends the body to the vector, and must leave what is already there alone.
    /// Nothing is hashed here, and nothing is allocated once the buffer has grown.
    ///
    /// # Panics
    ///
    /// If the record comes to 4 GiB or more.
    #[inline]
    pub fn push(&mut self, queues: &[QueueId], write_body: impl FnOnce(&mut Vec<u8>)) -> Offset {
        self.push_encoded(|buffer| {
            record::write_queues(queues, buffer);
            write_body(buffer);
        })
    }

    /// Adds a record with the queues and body of `record`, and returns its offset in this batch.
    pub fn push_record(&mut self, record: Record<'_>) -> Offset {
        self.push_encoded(|buffer| buffer.extend_from_slice(record.as_bytes()))
    }

    /// Its records, in order.
    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        let mut rest = self.buffer.as_slice();
        let mut offset = self.first;
        iter::from_fn(move || {
            let (length, after) = rest.split_first_chunk::<LENGTH_BYTES>()?;
            let (bytes, after) = after.split_at(u32::from_le_bytes(*length) as usize);
            let record = Record::from_bytes(offset, bytes).expect("a body only appends");
            (rest, offset) = (after, offset.next());
            Some(record)
        })
    }

    pub(crate) fn len_records(&self) -> usize {
        (self.next.get() - self.first.get()) as usize
    }

    #[inline]
    fn push_encoded(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> Offset {
        if self.buffer.len() > KEPT_CAPACITY_BYTES {
            self.grow_by_an_eighth();
        }
        self.buffer.extend_from_slice(&[0; LENGTH_BYTES]);
        let start = self.buffer.len();
        write(&mut self.buffer);
        let length = u32::try_from(self.buffer.len() - start).expect("a record is under 4 GiB");
        self.buffer[start - LENGTH_BYTES..start].copy_from_slice(&length.to_le_bytes());
        let offset = self.next;
        self.next = offset.next();
        offset
    }

    /// Grows a large, nearly full buffer by an eighth. `Vec` would double it for one small record
    /// after a huge one, and a memory limit counts the unused capacity too.
    #[inline(never)]
    fn grow_by_an_eighth(&mut self) {
        let len_bytes = self.buffer.len();
        if self.buffer.capacity() - len_bytes < len_bytes / 32 {
            self.buffer.reserve_exact(len_bytes / 8);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_come_back_with_any_number_of_queues() {
        let mut batch = Batch::new(Offset::new(7));
        let lists = [0, 1, 127, 128, 20_000].map(|n| Vec::from_iter((0..n).map(QueueId::new)));
        for queues in &lists {
            batch.push(queues, |body| body.extend(queues.len().to_string().bytes()));
        }
        assert_eq!(batch.records().count(), lists.len());
        for ((record, queues), offset) in batch.records().zip(&lists).zip(7..) {
            assert_eq!(record.offset(), Offset::new(offset));
            assert_eq!(&Vec::from_iter(record.queues()), queues);
            assert_eq!(record.body(), queues.len().to_string().as_bytes());
            assert_eq!(Record::from_bytes(record.offset(), record.as_bytes()), Some(record));
        }
    }

    #[test]
    fn bytes_that_end_inside_the_queues_are_no_record() {
        for bytes in [&[][..], &[0x80], &[1, 0, 0], &[0xff; 64]] {
            assert_eq!(Record::from_bytes(Offset::ZERO, bytes), None);
        }
    }

    #[test]
    fn a_huge_buffer_is_kept_while_it_is_used_and_then_given_back() {
        let mut batch = Batch::new(Offset::ZERO);
        batch.push(&[], |body| body.extend_from_slice(&vec![0; 4 * KEPT_CAPACITY_BYTES]));
        batch.reset(Offset::new(1));
        assert!(batch.is_empty());
        assert!(batch.buffer.capacity() > 4 * KEPT_CAPACITY_BYTES);
        (0..4).for_each(|_| batch.reset(Offset::new(1)));
        assert_eq!(batch.buffer.capacity(), KEPT_CAPACITY_BYTES);
    }
}
