//! The threads that wait for the disk, so that nothing else does.
//!
//! Group commit has no timer: a batch is whatever arrived during the last sync. Any failure ends the
//! broker, since its state in memory is ahead of the disk and only a recovery makes them agree again.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::task::{Context, Poll};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{future, io, iter};

use broker_core::{Persistence, PersistenceError};
use segment_store::{Batch, Snapshot};
use tokio::runtime::Handle;

use super::lock::{CoreLock, Locked, Phase};
use crate::Error;

/// The most fetches taken from the core per lock.
const FETCHES_AT_ONCE: usize = 16;
/// After reading this much, the fetch thread gives it to the core and waits for the workers.
const BYTES_AT_ONCE: usize = 256 << 10;

/// Bounds that wait, so that backlogs still drain at 50 MiB a second while the workers are busy.
const MAX_WORKER_WAIT: Duration = Duration::from_millis(5);

const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Storage {
    persistence: Arc<dyn Persistence>,
    committer: Option<JoinHandle<()>>,
    others: [JoinHandle<()>; 2],
}

impl Storage {
    pub(super) fn start(
        core: &Arc<CoreLock>,
        persistence: Arc<dyn Persistence>,
    ) -> io::Result<Self> {
        let (snapshots, to_reclaim) = mpsc::channel();
        let others = [
            spawn("fetch", core, &persistence, fetch)?,
            spawn("reclaim", core, &persistence, move |core, store| {
                reclaim(core, store, &to_reclaim)
            })?,
        ];
        let committer = spawn("commit", core, &persistence, move |core, store| {
            commit(core, store, &snapshots)
        })?;
        Ok(Self { persistence, committer: Some(committer), others })
    }

    /// Waits until a broker that is stopping has nothing left to commit.
    pub(super) fn finish_commits(&mut self) {
        self.committer.take().map(JoinHandle::join);
    }

    /// Waits for the threads of a broker that has ended.
    pub(super) fn join(self) -> Arc<dyn Persistence> {
        self.others.into_iter().for_each(|thread| drop(thread.join()));
        self.persistence
    }
}

fn spawn(
    name: &str,
    core: &Arc<CoreLock>,
    persistence: &Arc<dyn Persistence>,
    job: impl FnOnce(&CoreLock, &dyn Persistence) -> Result<(), PersistenceError> + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let (core, persistence) = (core.clone(), persistence.clone());
    thread::Builder::new().name(name.into()).spawn(move || {
        end_on_failure(&core, || job(&core, &*persistence));
    })
}

/// Does work on the store, and ends the broker if that fails or panics.
pub(super) fn end_on_failure<T>(
    core: &CoreLock,
    work: impl FnOnce() -> Result<T, PersistenceError>,
) -> Option<T> {
    let failure = match panic::catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(result)) => return Some(result),
        Ok(Err(error)) => Error::Persistence(error),
        Err(_) => Error::Panicked,
    };
    if !matches!(&failure, Error::Persistence(cause) if (core.is_deposed)(cause)) {
        tracing::error!(cause = %failure, "storage has failed, so the broker stops");
    }
    core.end(Some(failure));
    None
}

/// Waits until `poll` is ready. Returns `None` once the broker has ended.
fn wait<T>(
    core: &CoreLock,
    mut poll: impl FnMut(&mut Locked, &Context<'_>) -> Poll<Option<T>>,
) -> Option<T> {
    pollster::block_on(future::poll_fn(|cx| {
        core.with(
            |locked| {
                if locked.phase == Phase::Ended { Poll::Ready(None) } else { poll(locked, cx) }
            },
        )
    }))
}

fn commit(
    core: &CoreLock,
    persistence: &dyn Persistence,
    snapshots: &mpsc::Sender<Snapshot>,
) -> Result<(), PersistenceError> {
    let next_batch = |locked: &mut Locked, cx: &Context<'_>| {
        let opened_at = locked.batch_opened_at.take();
        match locked.core.poll_batch() {
            None if locked.phase == Phase::Running => {
                locked.idle_committer = Some(cx.waker().clone());
                Poll::Pending
            }
            batch => Poll::Ready(batch.map(|batch| (batch, opened_at))),
        }
    };
    while let Some((batch, opened_at)) = wait(core, next_batch) {
        let started_at = Instant::now();
        commit_when_possible(core, persistence, &batch)?;
        let now = Instant::now();
        core.timings.sync.observe(now - started_at);
        core.timings.acknowledgement.observe(now - opened_at.unwrap_or(started_at));
        let snapshot = core.with(|locked| {
            locked.core.handle_durable(batch);
            locked.wakes_watchers = true;
            locked.core.poll_snapshot()
        });
        // The send fails only if the reclaim thread has failed, which ends the broker.
        snapshot.and_then(|snapshot| snapshots.send(snapshot).ok());
    }
    Ok(())
}

fn fetch(core: &CoreLock, persistence: &dyn Persistence) -> Result<(), PersistenceError> {
    let next_fetches = |locked: &mut Locked, cx: &Context<'_>| {
        if !locked.core.has_fetch() {
            locked.idle_fetcher = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let fetches = iter::from_fn(|| locked.core.poll_fetch());
        Poll::Ready(Some(fetches.take(FETCHES_AT_ONCE).collect::<Vec<_>>()))
    };
    let mut unpaced_bytes = 0;
    while let Some(fetches) = wait(core, next_fetches) {
        let (mut results, count) = (Vec::new(), fetches.len());
        for (fetch, done) in fetches.into_iter().zip(1..) {
            let fetched = fetch.run(persistence)?;
            unpaced_bytes += fetched.len_bytes();
            results.push(fetched);
            if done == count || unpaced_bytes >= BYTES_AT_ONCE {
                let now = Instant::now();
                core.with(|locked| {
                    results.drain(..).for_each(|fetched| locked.core.handle_fetched(fetched, now))
                });
            }
            if unpaced_bytes >= BYTES_AT_ONCE {
                wait_for_workers(core.workers.handles());
                unpaced_bytes = 0;
            }
        }
    }
    Ok(())
}

/// Waits until the workers have run the tasks that are ready now. Otherwise each live message would
/// queue behind a full window of backlog for every session that is catching up.
fn wait_for_workers(workers: &[Handle]) {
    let (busy, all_done) = mpsc::channel::<()>();
    for (worker, busy) in workers.iter().zip(iter::repeat(busy)) {
        worker.spawn(async move {
            // This returns once the other tasks have run and the sockets have been polled.
            tokio::task::yield_now().await;
            drop(busy);
        });
    }
    let _ = all_done.recv_timeout(MAX_WORKER_WAIT);
}

/// Commits `batch`, and retries for as long as the store has no space, even in its reserve. Meanwhile
/// nothing is acknowledged, and the clients that append are paused.
fn commit_when_possible(
    core: &CoreLock,
    persistence: &dyn Persistence,
    batch: &Batch,
) -> Result<(), PersistenceError> {
    let mut is_reported = false;
    loop {
        match persistence.commit(batch) {
            Err(cause @ PersistenceError::Full)
                if core.with(|locked| locked.phase == Phase::Running) =>
            {
                if !std::mem::replace(&mut is_reported, true) {
                    tracing::error!(%cause, "waiting for space to be freed on the disk");
                }
                thread::sleep(MAINTENANCE_INTERVAL);
            }
            result => return result,
        }
    }
}

fn reclaim(
    core: &CoreLock,
    persistence: &dyn Persistence,
    snapshots: &mpsc::Receiver<Snapshot>,
) -> Result<(), PersistenceError> {
    loop {
        match snapshots.recv_timeout(MAINTENANCE_INTERVAL) {
            Ok(next) => persistence.reclaim(&snapshots.try_iter().last().unwrap_or(next))?,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
        if let Some(space) = persistence.maintain()? {
            core.with(|locked| locked.core.handle_space(space));
        }
    }
}
