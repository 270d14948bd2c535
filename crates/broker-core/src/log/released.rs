//! Tracks the records that readers no longer need, to tell when a snapshot would free space.

use segment_store::Offset;

use crate::time::Timestamp;

/// The records that have been *released*, or stopped being needed, since the last snapshot.
#[derive(Debug)]
pub(crate) struct Released {
    /// The lowest released offset, or [`Offset::MAX`] if nothing has been released.
    pub(crate) oldest: Offset,
    /// The highest offset that a release began at.
    pub(crate) newest: Offset,
    pub(crate) latest_at: Timestamp,
    /// The total size of the releases whose size is known.
    pub(crate) bytes: u64,
    /// The greatest kind among the releases of unknown size.
    pub(crate) uncounted: Uncounted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Uncounted {
    Nothing,
    Record,
    Backlog,
    /// Space must be freed now, whatever the snapshots cost.
    Demanded,
    /// As `Demanded`, and publishers are paused until it has been.
    Awaited,
}

impl Released {
    pub(crate) const NOTHING: Self = Self {
        oldest: Offset::MAX,
        newest: Offset::ZERO,
        latest_at: Timestamp(0),
        bytes: 0,
        uncounted: Uncounted::Nothing,
    };
    /// The state after a restart, since the earlier run may have released anything.
    pub(crate) const EVERYTHING: Self =
        Self { oldest: Offset::ZERO, bytes: u64::MAX, ..Self::NOTHING };

    /// Adds a release of `bytes`, from `oldest` on.
    #[inline]
    pub(crate) fn add_counted(&mut self, oldest: Offset, bytes: u64, now: Timestamp) {
        self.add(oldest, Uncounted::Nothing);
        (self.bytes, self.latest_at) = (self.bytes.saturating_add(bytes), now);
    }

    /// Adds a release from `oldest` on, without its size.
    #[inline]
    pub(crate) fn add(&mut self, oldest: Offset, kind: Uncounted) {
        (self.oldest, self.newest) = (self.oldest.min(oldest), self.newest.max(oldest));
        self.uncounted = self.uncounted.max(kind);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.oldest == Offset::MAX
    }
}
