//! What readers no longer need, which tells when a snapshot would free some space.

use segment_store::Offset;

use crate::time::Timestamp;

/// What readers have let go of, and no snapshot has been taken for yet.
#[derive(Debug)]
pub(crate) struct Released {
    /// [`Offset::MAX`] if nothing has been released.
    pub(crate) oldest: Offset,
    /// The highest offset that a release began at.
    pub(crate) newest: Offset,
    pub(crate) latest_at: Timestamp,
    /// As far as it has been counted.
    pub(crate) bytes: u64,
    /// The largest kind of thing in it that has not been counted.
    pub(crate) uncounted: Uncounted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Uncounted {
    Nothing,
    Record,
    Backlog,
    /// The store is to be freed now, whatever that costs.
    Demanded,
}

impl Released {
    pub(crate) const NOTHING: Self = Self {
        oldest: Offset::MAX,
        newest: Offset::ZERO,
        latest_at: Timestamp(0),
        bytes: 0,
        uncounted: Uncounted::Nothing,
    };
    /// What an earlier run may have released.
    pub(crate) const EVERYTHING: Self =
        Self { oldest: Offset::ZERO, bytes: u64::MAX, ..Self::NOTHING };

    /// Records from `oldest` on, which add `bytes` to what has been counted.
    #[inline]
    pub(crate) fn add_counted(&mut self, oldest: Offset, bytes: u64, now: Timestamp) {
        self.add(oldest, Uncounted::Nothing);
        (self.bytes, self.latest_at) = (self.bytes.saturating_add(bytes), now);
    }

    /// A record of unknown size.
    #[inline]
    pub(crate) fn add_record(&mut self, offset: Offset) {
        self.add(offset, Uncounted::Record);
    }

    /// A backlog of unknown size, from `oldest` on.
    pub(crate) fn add_backlog(&mut self, oldest: Offset) {
        self.add(oldest, Uncounted::Backlog);
    }

    pub(crate) fn demand_freeing(&mut self) {
        self.add(Offset::ZERO, Uncounted::Demanded);
    }

    #[inline]
    fn add(&mut self, oldest: Offset, kind: Uncounted) {
        (self.oldest, self.newest) = (self.oldest.min(oldest), self.newest.max(oldest));
        self.uncounted = self.uncounted.max(kind);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.oldest == Offset::MAX
    }
}
