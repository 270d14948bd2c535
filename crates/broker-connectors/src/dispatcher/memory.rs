//! The bound on the memory that dispatchers hold for their requests under way.
//!
//! A large message stays in the log until there is room for it. Small ones are not counted, so they
//! never wait behind a large one; `concurrency` bounds them.

use std::sync::Arc;

use broker_core::Settings;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A request that needs this much at most, for its record and its body together, is not counted.
pub(super) const UNCOUNTED_BYTES: usize = 16 << 10;
/// What one permit stands for. A semaphore hands out fewer than 2^32 at once.
const PERMIT_BYTES: usize = 4 << 10;

/// The room of all dispatchers together: a quarter of `max_total_pending_bytes`.
pub(crate) struct MemoryBudget(Pool);

/// One dispatcher's access to the budget. It takes half at most, so that a consumer which hangs
/// leaves room for the others.
#[derive(Clone)]
pub(super) struct Allowance {
    own: Pool,
    shared: Pool,
}

/// Room for one request, until it is dropped.
pub(super) struct Reservation {
    _permits: [OwnedSemaphorePermit; 2],
}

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
        Allowance { own: Pool::new(self.0.size_bytes / 2), shared: self.0.clone() }
    }
}

impl Allowance {
    /// Waits for room, first come first served.
    pub(super) async fn reserve(&self, bytes: usize) -> Reservation {
        Reservation { _permits: [self.own.take(bytes).await, self.shared.take(bytes).await] }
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

/// At least one, and no more than a semaphore can hold on a 32-bit machine.
fn permits(bytes: usize) -> u32 {
    bytes.div_ceil(PERMIT_BYTES).clamp(1, 1 << 28) as u32
}
