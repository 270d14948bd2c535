//! The size of one reader's backlog, as far as it has been counted.
//!
//! An accounting pass adds what has joined the backlog, and the reader subtracts what it takes. So
//! no record is counted twice, and neither has to wait for the other.

use std::cmp::Ordering;
use std::ops::AddAssign;

use segment_store::Offset;

use crate::log::RECORD_OVERHEAD_BYTES;

#[derive(Debug, Default)]
pub(crate) struct Count {
    /// The count covers the records below this offset. It moves when a scan is requested, so
    /// `messages` and `bytes` may be negative until that scan is answered.
    pub(crate) end: Offset,
    pub(crate) messages: i64,
    pub(crate) bytes: i64,
    /// The messages that arrived in the current trend period, less those that left.
    pub(crate) growth: i32,
    pub(crate) is_growing: bool,
    pub(crate) head: Head,
}

/// What is known of the *head*, the first message of a backlog.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Head {
    #[default]
    Unknown,
    /// A scan is looking for the head, and the reader has not moved since the scan was requested.
    Sought,
    /// The head is at the checkpoint, and has an expiry time.
    Expiring,
    /// The head is at the checkpoint, and never expires.
    NeverExpires,
}

impl Count {
    pub(crate) fn add(&mut self, messages: i64, bytes: i64) {
        self.messages += messages;
        self.bytes += bytes;
        let growth = i64::from(self.growth) + messages;
        self.growth = growth.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
    }

    /// Resets the count if the reader has passed everything that was counted.
    pub(crate) fn keep_up(&mut self, checkpoint: Offset) {
        if self.end <= checkpoint {
            self.add(-self.messages, -self.bytes);
            self.end = checkpoint;
        }
    }

    /// Notes that everything below `end` is counted, and updates `is_growing`. With no net growth,
    /// `is_growing` stays as it was until the trend period ends.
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

// A million sessions may each have a count.
const _: () = assert!(size_of::<Count>() <= 32);

/// The size, age and trend of one backlog, or of several summed.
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
    /// The store space that the messages take.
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
