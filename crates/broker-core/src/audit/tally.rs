//! The size of one reader's backlog, as far as it has been counted.
//!
//! A sweep adds what has joined the backlog, and the reader takes off what it passes. So no record
//! is counted twice, and neither has to wait for the other.

use std::cmp::Ordering;

use segment_store::{Offset, Record};

/// A reader's count. Most have none, and then it takes one word.
#[derive(Debug, Default)]
pub(crate) struct Tally(pub(super) Option<Box<Count>>);

#[derive(Debug, Default)]
pub(super) struct Count {
    /// The reader takes off each record that it passes below here. This moves when counting begins,
    /// so the figures may be below zero until that ends.
    pub(super) end: Offset,
    pub(super) messages: i64,
    pub(super) bytes: i64,
    /// The messages that have come in the current period, less those that have gone.
    pub(super) growth: i32,
    pub(super) is_growing: bool,
    pub(super) head: Head,
}

/// What is known of the first message.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Head {
    #[default]
    Unknown,
    /// A survey is looking for it, and the reader has passed nothing since that was asked for.
    Sought,
    /// It is at the checkpoint, and will expire.
    Expiring,
    /// It is at the checkpoint, and stays.
    Lasting,
}

impl Tally {
    /// The reader has moved past a record.
    pub(crate) fn pass(&mut self, record: Record<'_>) {
        self.pass_at(record.offset(), record.as_bytes().len());
    }

    /// The reader has moved past the record at `offset`, which takes `bytes`.
    pub(crate) fn pass_at(&mut self, offset: Offset, bytes: usize) {
        let Some(count) = &mut self.0 else { return };
        count.head = Head::Unknown;
        if offset < count.end {
            count.add(-1, -(bytes as i64));
        }
    }

    /// Begins one if there is none.
    pub(super) fn count(&mut self) -> &mut Count {
        self.0.get_or_insert_default()
    }
}

impl Count {
    pub(super) fn add(&mut self, messages: i64, bytes: i64) {
        self.messages += messages;
        self.bytes += bytes;
        let growth = i64::from(self.growth) + messages;
        self.growth = growth.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
    }

    /// Starts anew if the reader has passed all that was counted.
    pub(super) fn keep_up(&mut self, checkpoint: Offset) {
        if self.end <= checkpoint {
            self.add(-self.messages, -self.bytes);
            self.end = checkpoint;
        }
    }

    /// All that is below `end` has been counted. A backlog that has not changed in this period keeps
    /// its verdict until the period ends.
    pub(super) fn settle(&mut self, end: Offset, ends_period: bool) {
        self.end = self.end.max(end);
        self.is_growing = match self.growth.cmp(&0) {
            Ordering::Equal => self.is_growing && !ends_period,
            sign => sign.is_gt(),
        };
        if ends_period {
            self.growth = 0;
        }
    }
}

// A million sessions may each have one.
const _: () = assert!(size_of::<Count>() <= 32);
