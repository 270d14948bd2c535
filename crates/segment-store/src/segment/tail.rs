//! The file of the open segment, and how much of it has been synced.
//!
//! One thread may sync it while another appends.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::folder::Handle;
use crate::{Offset, Result};

pub(super) struct Tail {
    pub(super) file: Handle,
    synced: AtomicU64,
    /// Locked during a sync. A failure is permanent, since a retry would not write the lost data.
    outcome: Mutex<Result<()>>,
}

impl Tail {
    pub(super) fn new(file: Handle, first: Offset) -> Self {
        Self { file, synced: AtomicU64::new(first.get()), outcome: Mutex::new(Ok(())) }
    }

    /// Every record below this offset is durable.
    pub(super) fn synced(&self) -> Offset {
        Offset::new(self.synced.load(Ordering::Acquire))
    }

    /// Makes the records below `end` durable. They must have been written.
    pub(super) fn sync_to(&self, end: Offset) -> Result<()> {
        if self.synced() >= end {
            return Ok(());
        }
        let mut outcome = self.outcome.lock();
        if outcome.is_ok() && self.synced() < end {
            *outcome = self.file.commit().map(|()| self.synced.store(end.get(), Ordering::Release));
        }
        outcome.clone()
    }
}
