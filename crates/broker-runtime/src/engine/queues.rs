//! The core's topic queues, for the tasks and threads that post, dispatch and administer.

use std::task::Poll;
use std::time::Instant;
use std::{future, iter};

use broker_core::admin::Admin;
use broker_core::dispatch::{DispatcherId, Lease, Queues, Receipt};
use broker_core::{Persistence, PersistenceError};

use super::Engine;
use super::lock::Phase;
use crate::Error;

impl Engine {
    /// Runs `action` under the core's lock, unless the broker is stopping.
    pub fn queues<T>(&self, action: impl FnOnce(&mut Queues<'_>) -> T) -> Result<T, Error> {
        let now = Instant::now();
        self.core(|core| action(&mut core.queues(now)))
    }

    /// Runs `poll` under the core's lock, now and after each commit or tick, until it finds
    /// something or the broker has ended. It works on any executor.
    pub async fn until<T>(
        &self,
        mut poll: impl FnMut(&mut Queues<'_>) -> Option<T>,
    ) -> Result<T, Error> {
        self.watch(None, |core, now| poll(&mut core.queues(now))).await
    }

    /// As [`until`](Self::until), for a condition on what an administrator sees.
    pub(crate) async fn until_admin<T>(
        &self,
        mut poll: impl FnMut(&mut Admin<'_>) -> Option<T>,
    ) -> Result<T, Error> {
        self.watch(None, |core, now| poll(&mut core.admin(now))).await
    }

    /// Waits until a dispatcher has something to send, and takes all the leases that it may have.
    pub async fn leases(&self, id: DispatcherId) -> Result<Vec<Lease>, Error> {
        let take_all = |queues: &mut Queues<'_>| {
            let leases = Vec::from_iter(iter::from_fn(|| queues.poll_lease(id)));
            (!leases.is_empty()).then_some(leases)
        };
        self.watch(Some(id), |core, now| take_all(&mut core.queues(now))).await
    }

    async fn watch<T>(
        &self,
        dispatcher: Option<DispatcherId>,
        mut poll: impl FnMut(&mut broker_core::Broker, Instant) -> Option<T>,
    ) -> Result<T, Error> {
        future::poll_fn(|cx| {
            let now = Instant::now();
            self.0.core.with(|locked| match poll(&mut locked.core, now) {
                Some(found) => Poll::Ready(Ok(found)),
                None if locked.phase == Phase::Ended => Poll::Ready(Err(Error::Stopped)),
                None => {
                    locked.watch_queues(dispatcher, cx);
                    Poll::Pending
                }
            })
        })
        .await
    }

    /// Waits until the change that gave `receipt` is on disk.
    pub async fn durable(&self, receipt: Receipt) -> Result<(), Error> {
        self.until(|queues| queues.is_durable(receipt).then_some(())).await
    }

    /// In a cluster, waits for a commit, which proves that this node still led after the call began.
    /// A single broker returns at once.
    pub async fn confirm(&self) -> Result<(), Error> {
        if !self.settings().acknowledges_only_by_commit {
            return Ok(());
        }
        self.durable(self.queues(|queues| queues.receipt())?).await
    }

    /// Reads from the log on the calling thread, which may wait for the disk. A failure ends the
    /// broker.
    pub fn read<T>(
        &self,
        read: impl FnOnce(&dyn Persistence) -> Result<T, PersistenceError>,
    ) -> Result<T, Error> {
        let persistence = self.0.persistence.upgrade().ok_or(Error::Stopped)?;
        super::storage::end_on_failure(&self.0.core, || read(&*persistence)).ok_or(Error::Stopped)
    }
}
