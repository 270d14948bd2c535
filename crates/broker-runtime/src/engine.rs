//! Runs the core: workers for the sockets, and a thread each to commit, fetch and reclaim.
//!
//! The core is behind one lock, which is never held across a system call.

mod link;
mod lock;
mod queues;
mod socket;
mod storage;
mod timings;

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::task::{Context, Waker};
use std::time::{Duration, Instant, SystemTime};
use std::{io, panic};

use broker_core::access::Login;
use broker_core::{BrokerStats, ConnectionId, Persistence, PersistenceError, Replay, Settings};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinError;

pub use self::link::{Link, Output};
use self::lock::{CoreLock, Phase};
use self::storage::Storage;
pub use self::timings::{Histogram, Reading, Timings};
use crate::Error;
use crate::workers::{WorkerThreads, Workers};

/// How long a stop waits for clients to take their last packets.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// A handle to a running broker.
#[derive(Clone)]
pub struct Engine(Arc<Shared>);

struct Shared {
    core: Arc<CoreLock>,
    /// Weak, so that a stop frees the store even if `Engine` handles remain.
    persistence: Weak<dyn Persistence>,
    settings: Settings,
}

/// The threads of a running broker.
pub struct Threads {
    storage: Storage,
    workers: WorkerThreads,
}

/// What an engine needs in order to run on the leader of a cluster.
pub struct Leadership {
    /// The state replayed from the log so far, if this node was replaying it as a follower.
    pub replay: Option<Replay>,
    /// Whether an error only means that this node no longer leads. It then stops the engine without
    /// being logged as a failure.
    pub is_deposed: fn(&PersistenceError) -> bool,
}

impl Engine {
    /// Recovers what `persistence` holds, and starts the threads.
    pub fn start(
        persistence: impl Persistence,
        settings: Settings,
        leadership: Option<Leadership>,
    ) -> Result<(Self, Threads), Error> {
        settings.history.iter().try_for_each(Error::check_history)?;
        let Leadership { replay, is_deposed } =
            leadership.unwrap_or(Leadership { replay: None, is_deposed: |_| false });
        let (now, wall) = (Instant::now(), SystemTime::now());
        let replay = replay.map_or_else(|| Replay::read(&persistence, &settings), Ok)?;
        let core = broker_core::Broker::resume(replay, &persistence, settings.clone(), now, wall)?;
        let (workers, worker_threads) = Workers::start()?;
        let core = Arc::new(CoreLock::new(core, workers.clone(), is_deposed));
        for (index, worker) in workers.handles().iter().enumerate() {
            let core = core.clone();
            worker.spawn(async move { core.serve_mailbox(index).await });
        }
        let owned: Arc<dyn Persistence> = Arc::new(persistence);
        let persistence = Arc::downgrade(&owned);
        let storage = Storage::start(&core, owned).inspect_err(|_| core.end(None));
        let storage = storage.map_err(Error::Threads)?;
        workers.spawn(tick(core.clone()));
        let engine = Self(Arc::new(Shared { core, persistence, settings }));
        Ok((engine, Threads { storage, workers: worker_threads }))
    }

    /// The engine's workers, which stop with it.
    pub fn workers(&self) -> &Workers {
        &self.0.core.workers
    }

    /// Runs `task` on the next worker in turn, until it ends or the engine does.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.workers().spawn(task);
    }

    /// Gives a client to the core, with its login and the `first_bytes` that have been read from it.
    /// The future then speaks MQTT on `stream` until either end closes. The id names this connection
    /// until the future is dropped.
    pub(crate) fn serve<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
        peer: SocketAddr,
        login: Login,
        first_bytes: Vec<u8>,
        is_link_lost: fn(&io::Error) -> bool,
    ) -> (ConnectionId, impl Future<Output = ()> + Unpin + use<S>) {
        let mut link = self.link(Some(peer), login);
        link.receive(&first_bytes, &Context::from_waker(Waker::noop()));
        (link.id(), socket::Connection::new(stream, link, peer, is_link_lost))
    }

    /// Runs `action` under the core's lock, unless the broker is stopping.
    pub fn core<T>(&self, action: impl FnOnce(&mut broker_core::Broker) -> T) -> Result<T, Error> {
        self.0.core.with(|locked| match locked.phase {
            Phase::Running => Ok(action(&mut locked.core)),
            Phase::Stopping | Phase::Ended => Err(Error::Stopped),
        })
    }

    /// How long commits have taken.
    pub fn timings(&self) -> &Timings {
        &self.0.core.timings
    }

    /// Opens a connection to the core. `peer` is `None` for a client in this process.
    pub fn link(&self, peer: Option<SocketAddr>, login: Login) -> Link {
        Link::open(self.0.core.clone(), &self.0.settings, peer, login)
    }

    /// The settings that it was started with.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// The counters, as they are now.
    pub fn stats(&self) -> BrokerStats {
        self.0.core.with(|locked| locked.core.stats())
    }

    /// Whether it has neither failed nor been told to stop.
    pub fn is_running(&self) -> bool {
        self.0.core.with(|locked| locked.phase == Phase::Running)
    }

    /// Whether the broker can acknowledge messages.
    pub fn is_ready(&self) -> bool {
        self.0.core.with(|locked| locked.phase == Phase::Running && !locked.core.is_full())
    }

    /// Closes every connection at once, and commits nothing more.
    pub fn abandon(&self) {
        self.0.core.end(None);
    }

    /// Resolves once the broker has been told to stop, or has failed.
    pub async fn stopping(&self) {
        self.workers().stopping().await;
    }
}

/// Handles are equal if they refer to the same broker.
impl PartialEq for Engine {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Threads {
    /// Closes the connections, commits what is left, and waits for the threads.
    pub fn stop(mut self, engine: &Engine) -> Result<(), Error> {
        let core = &engine.0.core;
        core.begin_stop();
        self.storage.finish_commits();
        core.wait_for_sockets(CLOSE_TIMEOUT);
        core.end(None);
        drop(self.workers);
        let persistence = self.storage.join();
        match core.take_failure() {
            Some(error) => Err(error),
            None => Ok(persistence.close()?),
        }
    }
}

async fn tick(core: Arc<CoreLock>) {
    loop {
        tokio::time::sleep(broker_core::Broker::TICK).await;
        let (now, wall) = (Instant::now(), SystemTime::now());
        core.with(|locked| {
            locked.core.handle_tick(now, wall);
            locked.wake_all_watchers();
        });
    }
}

/// Runs a blocking `job` off the workers. It runs to its end even if the future is dropped.
pub async fn blocking<T: Send + 'static, E: From<Error> + Send + 'static>(
    job: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, E> {
    joined(tokio::task::spawn_blocking(job).await)?
}

/// Unwraps a task's result. A panic is resumed, and a cancellation means that the engine has stopped.
pub fn joined<T>(ended: Result<T, JoinError>) -> Result<T, Error> {
    ended.map_err(|error| match error.try_into_panic() {
        Ok(panic) => panic::resume_unwind(panic),
        Err(_cancelled) => Error::Stopped,
    })
}
