//! The lock around the core. Releasing it wakes the tasks and threads that the core has work for.
//!
//! Waking a task from another thread costs a system call. So such wakers go to a mailbox of the
//! task's worker, and only the one task that empties the mailbox is woken. A worker also puts the
//! wakers of the storage threads in its own mailbox. That delays them until its other tasks have
//! run, which makes each group commit larger.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{future, mem};

use broker_core::dispatch::DispatcherId;
use broker_core::{ConnectionId, PersistenceError};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Timings;
use crate::Error;
use crate::workers::Workers;

thread_local! {
    /// On a worker thread: its engine's lock, and the worker's index.
    static WORKER: Cell<Option<(*const CoreLock, usize)>> = const { Cell::new(None) };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Running,
    /// Connections are closing, and the last records are being committed.
    Stopping,
    /// Nothing more is committed, so nothing more is acknowledged.
    Ended,
}

pub(super) struct CoreLock {
    locked: Mutex<Locked>,
    no_sockets: Condvar,
    pub(super) workers: Workers,
    pub(super) timings: Timings,
    pub(super) is_deposed: fn(&PersistenceError) -> bool,
}

pub(super) struct Locked {
    pub(super) core: broker_core::Broker,
    pub(super) phase: Phase,
    /// The wakers of the commit and fetch threads, while those are idle.
    pub(super) idle_committer: Option<Waker>,
    pub(super) idle_fetcher: Option<Waker>,
    /// When the open batch got its first record.
    pub(super) batch_opened_at: Option<Instant>,
    /// The number of network connections. In-process clients are not counted.
    pub(super) sockets: usize,
    /// The task of each connection, by index. It is `None` from its wake-up until it runs again.
    tasks: Vec<Option<Task>>,
    /// Tasks that wait in `Engine::until`.
    watchers: Vec<Task>,
    /// The tasks of dispatchers with nothing to send. Waking them for each commit would be wasted.
    idle_dispatchers: BTreeMap<DispatcherId, Task>,
    /// Set by a commit or a tick, so that releasing the lock wakes `watchers`.
    pub(super) wakes_watchers: bool,
    mailboxes: Vec<Mailbox>,
    current_worker: Option<usize>,
    failure: Option<Error>,
    /// The total time that the lock has been held. It is measured only if `RUST_LOG` enables `lock`.
    held: Option<Duration>,
}

struct Task {
    waker: Waker,
    worker: Option<usize>,
}

#[derive(Default)]
struct Mailbox {
    wakers: Vec<Waker>,
    idle_task: Option<Waker>,
}

impl CoreLock {
    pub(super) fn new(
        core: broker_core::Broker,
        workers: Workers,
        is_deposed: fn(&PersistenceError) -> bool,
    ) -> Self {
        let locked = Locked {
            core,
            phase: Phase::Running,
            idle_committer: None,
            idle_fetcher: None,
            batch_opened_at: None,
            sockets: 0,
            tasks: Vec::new(),
            watchers: Vec::new(),
            idle_dispatchers: BTreeMap::new(),
            wakes_watchers: false,
            mailboxes: workers.handles().iter().map(|_| Mailbox::default()).collect(),
            current_worker: None,
            failure: None,
            held: tracing::enabled!(target: "lock", tracing::Level::DEBUG)
                .then_some(Duration::ZERO),
        };
        Self {
            locked: Mutex::new(locked),
            no_sockets: Condvar::new(),
            workers,
            timings: Timings::default(),
            is_deposed,
        }
    }

    #[inline]
    pub(super) fn with<T>(&self, action: impl FnOnce(&mut Locked) -> T) -> T {
        let worker = WORKER.get().filter(|(lock, _)| std::ptr::eq(*lock, self));
        let mut locked = self.locked.lock();
        let taken_at = locked.held.map(|_| Instant::now());
        locked.current_worker = worker.map(|(_, index)| index);
        let result = panic::catch_unwind(AssertUnwindSafe(|| action(&mut locked)));
        let result = result.unwrap_or_else(|panic| {
            // End the engine under the lock, so that a half-applied event is never committed.
            self.end_locked(&mut locked, Some(Error::Panicked));
            panic::resume_unwind(panic)
        });
        let wakers = locked.take_wakers();
        if let (Some(held), Some(taken_at)) = (&mut locked.held, taken_at) {
            *held += taken_at.elapsed();
        }
        drop(locked);
        wakers.into_iter().for_each(Waker::wake);
        result
    }

    /// Makes the calling thread the worker `index`, and passes on the wake-ups in its mailbox.
    pub(super) async fn serve_mailbox(&self, index: usize) {
        WORKER.set(Some((self, index)));
        let mut wakers = Vec::new();
        future::poll_fn(|cx| {
            self.with(|locked| {
                let mailbox = &mut locked.mailboxes[index];
                mem::swap(&mut mailbox.wakers, &mut wakers);
                mailbox.idle_task = Some(cx.waker().clone());
            });
            wakers.drain(..).for_each(Waker::wake);
            Poll::Pending
        })
        .await
    }

    pub(super) fn begin_stop(&self) {
        self.workers.begin_stop();
        let now = Instant::now();
        self.with(|locked| {
            if locked.phase == Phase::Running {
                locked.phase = Phase::Stopping;
                locked.core.stop(now);
                if let Some(held) = locked.held {
                    tracing::debug!(target: "lock", held_ms = held.as_millis(), "lock use");
                }
            }
        });
    }

    pub(super) fn socket_closed(&self) {
        self.no_sockets.notify_all();
    }

    pub(super) fn wait_for_sockets(&self, timeout: Duration) {
        self.no_sockets.wait_while_for(
            &mut self.locked.lock(),
            |locked| locked.sockets > 0,
            timeout,
        );
    }

    /// Closes every connection and stops all commits. The first failure is kept.
    pub(super) fn end(&self, failure: Option<Error>) {
        self.end_locked(&mut self.locked.lock(), failure);
    }

    pub(super) fn take_failure(&self) -> Option<Error> {
        self.locked.lock().failure.take()
    }

    fn end_locked(&self, locked: &mut MutexGuard<'_, Locked>, failure: Option<Error>) {
        locked.phase = Phase::Ended;
        locked.failure = locked.failure.take().or(failure);
        let storage = [locked.idle_committer.take(), locked.idle_fetcher.take()];
        locked.wake_all_watchers();
        let watchers = mem::take(&mut locked.watchers).into_iter().map(Some);
        let tasks =
            locked.tasks.iter_mut().map(Option::take).chain(watchers).map(|task| Some(task?.waker));
        let wakers: Vec<_> = tasks.chain(storage).flatten().collect();
        let mailed: Vec<_> =
            locked.mailboxes.iter_mut().flat_map(|mailbox| mailbox.wakers.drain(..)).collect();
        MutexGuard::unlocked(locked, || {
            self.workers.begin_stop();
            wakers.into_iter().chain(mailed).for_each(Waker::wake);
        });
    }
}

impl Locked {
    /// Registers the current task, to be woken when the core has something for `connection`.
    #[inline]
    pub(super) fn watch(&mut self, connection: ConnectionId, cx: &Context<'_>) {
        if self.tasks.len() <= connection.index() {
            self.tasks.resize_with(connection.index() + 1, || None);
        }
        let task = &mut self.tasks[connection.index()];
        if !task.as_ref().is_some_and(|task| task.waker.will_wake(cx.waker())) {
            *task = Some(Task { waker: cx.waker().clone(), worker: self.current_worker });
        }
    }

    /// Registers the current task, to be woken after the next commit or tick. The task of an idle
    /// `dispatcher` is left out of commits until it has been given something to send.
    pub(super) fn watch_queues(&mut self, dispatcher: Option<DispatcherId>, cx: &Context<'_>) {
        let task = Task { waker: cx.waker().clone(), worker: self.current_worker };
        match dispatcher.filter(|id| self.core.is_dispatcher_idle(*id)) {
            Some(id) => drop(self.idle_dispatchers.insert(id, task)),
            None => self.watchers.push(task),
        }
    }

    /// Includes the idle dispatchers, so that the tasks of those that have been removed are freed.
    pub(super) fn wake_all_watchers(&mut self) {
        self.watchers.extend(mem::take(&mut self.idle_dispatchers).into_values());
        self.wakes_watchers = true;
    }

    pub(super) fn unwatch(&mut self, connection: ConnectionId) {
        self.tasks.get_mut(connection.index()).map(Option::take);
    }

    fn take_wakers(&mut self) -> Vec<Waker> {
        let mut wakers = Vec::new();
        if self.batch_opened_at.is_none() && self.core.has_batch() {
            self.batch_opened_at = Some(Instant::now());
        }
        // The storage threads come first, so that the disk works while deliveries are written.
        let committer = self.idle_committer.take_if(|_| self.batch_opened_at.is_some());
        let fetcher = self.idle_fetcher.take_if(|_| self.core.has_fetch());
        for waker in [committer, fetcher].into_iter().flatten() {
            self.send(waker, self.current_worker, &mut wakers);
        }
        while let Some(connection) = self.core.poll_ready() {
            if let Some(task) = self.tasks.get_mut(connection.index()).and_then(Option::take) {
                self.wake(task, &mut wakers);
            }
        }
        if mem::take(&mut self.wakes_watchers) {
            while let Some(id) = self.core.poll_scheduled() {
                self.watchers.extend(self.idle_dispatchers.remove(&id));
            }
            mem::take(&mut self.watchers).into_iter().for_each(|task| self.wake(task, &mut wakers));
        }
        wakers
    }

    fn wake(&mut self, task: Task, direct: &mut Vec<Waker>) {
        let elsewhere = task.worker.filter(|_| task.worker != self.current_worker);
        self.send(task.waker, elsewhere, direct);
    }

    fn send(&mut self, waker: Waker, through: Option<usize>, direct: &mut Vec<Waker>) {
        match through.map(|worker| &mut self.mailboxes[worker]) {
            Some(mailbox) => {
                mailbox.wakers.push(waker);
                direct.extend(mailbox.idle_task.take());
            }
            None => direct.push(waker),
        }
    }
}
