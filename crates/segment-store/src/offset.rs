//! The two kinds of number that name things in a log: offsets and queue ids.

use derive_more::Display;
use siphasher::sip::SipHasher24;

/// A record's sequence number. Each record takes the next one, and keeps it for life.
#[derive(Clone, Copy, Debug, Default, Display, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Offset(u64);

impl Offset {
    /// The offset of a log's first record.
    pub const ZERO: Self = Self(0);
    /// Past every record, for ranges with no upper end.
    pub const MAX: Self = Self(u64::MAX);

    /// The offset with this number.
    pub const fn new(number: u64) -> Self {
        Self(number)
    }

    /// This offset's number.
    pub const fn get(self) -> u64 {
        self.0
    }

    /// The offset after this one. [`Offset::MAX`] is followed by itself.
    #[must_use]
    pub const fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

/// Names a queue: the records that carry this id, in order of offset.
///
/// A queue is never created or deleted, and the log keeps no list of them. An id displays as
/// sixteen hexadecimal digits.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[display("{_0:016x}")]
pub struct QueueId(u64);

impl QueueId {
    /// The queue with this number.
    pub const fn new(number: u64) -> Self {
        Self(number)
    }

    /// The queue with this name: its SipHash-2-4 under the key `00 01 … 0f`.
    ///
    /// The hash is part of the storage format, so a name means the same queue in every release.
    pub fn named(name: &str) -> Self {
        let hasher = SipHasher24::new_with_keys(0x0706_0504_0302_0100, 0x0f0e_0d0c_0b0a_0908);
        Self(hasher.hash(name.as_bytes()))
    }

    /// This queue's number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queue_names_hash_as_in_the_siphash_paper() {
        let name: String = (0..15u8).map(char::from).collect();
        assert_eq!(QueueId::named(&name).get(), 0xa129_ca61_49be_45e5);
    }
}
