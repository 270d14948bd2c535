//! Limits the memory that dispatchers use for requests in flight.
//!
//! A large message stays in the log until there is room for it. Small ones are not counted, so they
//! never wait behind a large one; `concurrency` bounds them.

use std::sync::Arc;

use broker_core::Settings;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A request is not counted if its record and body together are at most this size.
pub(super) const UNCOUNTED_BYTES: usize = 16 << 10;
/// A batch is counted at this many times its records: those, its messages, its outputs and a body.
pub(super) const COPIES: usize = 4;
const MAX_BATCH_BYTES: usize = 1 << 20;
/// Bytes per permit. Counting single bytes would overflow the semaphore's 32-bit requests.
const PERMIT_BYTES: usize = 4 << 10;

/// The memory for all dispatchers together: a quarter of `max_total_pending_bytes`.
pub(crate) struct MemoryBudget(Pool);

/// One dispatcher's share: at most half the budget, so a hung consumer leaves room for others.
#[derive(Clone)]
pub(super) struct Allowance {
    dispatcher: Pool,
    total: Pool,
}

/// Memory reserved for one request, and released on drop.
pub(super) struct Reservation([OwnedSemaphorePermit; 2]);

#[derive(Clone)]
struct Pool {
    permits: Arc<Semaphore>,
    size_bytes: usize,
}

impl MemoryBudget {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self(Pool::new(settings.max_total_pending_bytes / 4))
    }

    pub(super) fn allowance(&self) -> Allowance {
        Allowance { dispatcher: Pool::new(self.0.size_bytes / 2), total: self.0.clone() }
    }
}

impl Allowance {
    /// Waits for room, first come first served.
    pub(super) async fn reserve(&self, bytes: usize) -> Reservation {
        Reservation([self.dispatcher.take(bytes).await, self.total.take(bytes).await])
    }

    /// The most records in a batch. There is room for four such batches at least.
    pub(super) fn batch_bytes(&self) -> usize {
        (self.dispatcher.size_bytes / (4 * COPIES)).clamp(UNCOUNTED_BYTES, MAX_BATCH_BYTES)
    }
}

impl Reservation {
    /// Releases what is beyond `bytes`, or everything if that is too little to count.
    pub(super) fn shrink(mut self, bytes: usize) -> Option<Self> {
        for held in &mut self.0 {
            drop(held.split(held.num_permits().saturating_sub(permits(bytes) as usize)));
        }
        (bytes > UNCOUNTED_BYTES).then_some(self)
    }
}

impl Pool {
    fn new(size_bytes: usize) -> Self {
        Self { permits: Arc::new(Semaphore::new(permits(size_bytes) as usize)), size_bytes }
    }

    /// A request that is larger than the pool takes all of it, so one message alone always fits.
    async fn take(&self, bytes: usize) -> OwnedSemaphorePermit {
        let taken = self.permits.clone().acquire_many_owned(permits(bytes.min(self.size_bytes)));
        taken.await.expect("the semaphore is never closed")
    }
}

/// The permits for `bytes`: at least one, and no more than a semaphore holds on a 32-bit machine.
fn permits(bytes: usize) -> u32 {
    bytes.div_ceil(PERMIT_BYTES).clamp(1, 1 << 28) as u32
}
