//! The size of one reader's backlog, as far as it has been counted.
//!
//! A pass adds what has joined the backlog, and the reader takes off what it passes. So no record
//! is counted twice, and neither has to wait for the other.

use std::cmp::Ordering;
use std::ops::AddAssign;

use segment_store::Offset;

use crate::log::RECORD_OVERHEAD_BYTES;

/// A reader's count. Most have none, and then it takes one word.
#[derive(Debug, Default)]
pub(crate) struct BacklogSize(pub(crate) Option<Box<Count>>);

#[derive(Debug, Default)]
pub(crate) struct Count {
    /// The reader takes off each record that it passes below here. This moves when counting begins,
    /// so the figures may be below zero until that ends.
    pub(crate) end: Offset,
    pub(crate) messages: i64,
    pub(crate) bytes: i64,
    /// The messages that have come in the current period, less those that have gone.
    pub(crate) growth: i32,
    pub(crate) is_growing: bool,
    pub(crate) head: Head,
}

/// What is known of the first message.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Head {
    #[default]
    Unknown,
    /// A scan is looking for it, and the reader has passed nothing since that was asked for.
    Sought,
    /// It is at the checkpoint, and will expire.
    Expiring,
    /// It is at the checkpoint, and stays.
    Lasting,
}

impl BacklogSize {
    /// The reader has moved past the record at `offset`, which takes `bytes`.
    pub(crate) fn pass(&mut self, offset: Offset, bytes: usize) {
        let Some(count) = &mut self.0 else { return };
        count.head = Head::Unknown;
        if offset < count.end {
            count.add(-1, -(bytes as i64));
        }
    }

    /// Begins one if there is none.
    pub(crate) fn count(&mut self) -> &mut Count {
        self.0.get_or_insert_default()
    }
}

impl Count {
    pub(crate) fn add(&mut self, messages: i64, bytes: i64) {
        self.messages += messages;
        self.bytes += bytes;
        let growth = i64::from(self.growth) + messages;
        self.growth = growth.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
    }

    /// Starts anew if the reader has passed all that was counted.
    pub(crate) fn keep_up(&mut self, checkpoint: Offset) {
        if self.end <= checkpoint {
            self.add(-self.messages, -self.bytes);
            self.end = checkpoint;
        }
    }

    /// All that is below `end` has been counted. A backlog that has not changed in this period keeps
    /// its verdict until the period ends.
    pub(crate) fn settle(&mut self, end: Offset, ends_period: bool) {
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

/// One backlog, or the sum of several.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct BacklogStats {
    pub(crate) messages: u64,
    pub(crate) bytes: u64,
    pub(crate) in_flight: u64,
    pub(crate) oldest: Option<Offset>,
    pub(crate) growth: i64,
    pub(crate) has_growing: bool,
}

impl BacklogStats {
    /// What the messages take in the store.
    pub(crate) fn footprint_bytes(&self) -> u64 {
        self.bytes + self.messages * RECORD_OVERHEAD_BYTES
    }

    pub(crate) fn is_growing(&self) -> bool {
        match self.growth.cmp(&0) {
            Ordering::Equal => self.has_growing,
            sign => sign.is_gt(),
        }
    }
}

impl AddAssign for BacklogStats {
    fn add_assign(&mut self, other: Self) {
        self.messages += other.messages;
        self.bytes += other.bytes;
        self.in_flight += other.in_flight;
        self.oldest = self.oldest.into_iter().chain(other.oldest).min();
        self.growth += other.growth;
        self.has_growing |= other.has_growing;
    }
}
