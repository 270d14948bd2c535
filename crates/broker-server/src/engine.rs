//! Runs the core: workers for the sockets, and a thread each to commit, fetch and reclaim.
//!
//! The core is behind one lock, which is never held across a system call. Each worker is a
//! single-threaded runtime, and each connection a task that stays on its worker.

mod link;
mod lock;
mod queues;
mod socket;
mod storage;
mod timings;
mod worker;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Waker};
use std::time::{Duration, Instant, SystemTime};

use broker_core::access::Login;
use broker_core::{BrokerStats, ConnectionId, Persistence, Replay, Settings};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Handle;

pub(crate) use self::link::Link;
use self::lock::{CoreLock, Phase};
use self::storage::Storage;
pub(crate) use self::timings::{Reading, Timings};
use self::worker::Worker;
use crate::Error;

/// Workers take turns at the core, so past a few they only add contention.
const MAX_WORKERS: usize = 8;

/// How long a stop waits for clients to take their last packets.
const FAREWELL: Duration = Duration::from_secs(1);

/// A handle to a running broker.
#[derive(Clone)]
pub(crate) struct Engine(Arc<Shared>);

struct Shared {
    core: Arc<CoreLock>,
    /// Weak, so that stopping frees the store whatever handles are left.
    persistence: Weak<dyn Persistence>,
    settings: Settings,
    workers: Vec<Handle>,
    spawned: AtomicUsize,
}

/// The threads of a running broker.
pub(crate) struct Threads {
    storage: Storage,
    workers: Vec<Worker>,
}

impl Engine {
    pub(crate) fn start(
        persistence: impl Persistence,
        settings: Settings,
        replay: Option<Replay>,
    ) -> Result<(Self, Threads), Error> {
        let (now, wall) = (Instant::now(), SystemTime::now());
        let replay = replay.map_or_else(|| Replay::read(&persistence, &settings), Ok)?;
        let core = broker_core::Broker::resume(replay, &persistence, settings.clone(), now, wall)?;
        let count = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS);
        let core = Arc::new(CoreLock::new(core, count));

        let workers: Result<Vec<_>, _> =
            (0..count).map(|index| Worker::start(&core, index)).collect();
        let workers = workers.map_err(Error::Threads)?;
        let owned: Arc<dyn Persistence> = Arc::new(persistence);
        let persistence = Arc::downgrade(&owned);
        let handles: Vec<_> = workers.iter().map(Worker::handle).collect();
        let storage = Storage::start(&core, owned, handles.clone()).inspect_err(|_| core.end(None));
        let storage = storage.map_err(Error::Threads)?;

        let engine = Self(Arc::new(Shared {
            core,
            persistence,
            settings,
            workers: handles,
            spawned: 0.into(),
        }));
        engine.spawn(tick(engine.0.core.clone()));
        Ok((engine, Threads { storage, workers }))
    }

    /// Runs `task` on the next worker in turn, until it ends or the broker does.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let Shared { workers, spawned, .. } = &*self.0;
        workers[spawned.fetch_add(1, Ordering::Relaxed) % workers.len()].spawn(task);
    }

    /// Speaks MQTT on `stream`, of which `first_bytes` have been read, until either end closes.
    ///
    /// The core has the login and those bytes by the time that this returns. The id is the
    /// connection's until the future is dropped.
    pub(crate) fn serve<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
        peer: SocketAddr,
        login: Login,
        first_bytes: Vec<u8>,
    ) -> (ConnectionId, impl Future<Output = ()> + Unpin + use<S>) {
        let mut link = self.link(Some(peer), login);
        link.receive(&first_bytes, &Context::from_waker(Waker::noop()));
        (link.id(), socket::Connection::new(stream, link, peer))
    }

    /// Runs `action` under the core's lock, unless the broker is stopping.
    pub(crate) fn core<T>(
        &self,
        action: impl FnOnce(&mut broker_core::Broker) -> T,
    ) -> Result<T, Error> {
        self.0.core.with(|locked| match locked.phase {
            Phase::Running => Ok(action(&mut locked.core)),
            Phase::Stopping | Phase::Ended => Err(Error::Stopped),
        })
    }

    pub(crate) fn timings(&self) -> &Timings {
        &self.0.core.timings
    }

    pub(crate) fn link(&self, peer: Option<SocketAddr>, login: Login) -> Link {
        Link::open(self.0.core.clone(), &self.0.settings, peer, login)
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub(crate) fn stats(&self) -> BrokerStats {
        self.0.core.with(|locked| locked.core.stats())
    }

    pub(crate) fn is_running(&self) -> bool {
        self.0.core.with(|locked| locked.phase == Phase::Running)
    }

    /// Whether the broker can acknowledge messages.
    pub(crate) fn is_ready(&self) -> bool {
        self.0.core.with(|locked| locked.phase == Phase::Running && !locked.core.is_full())
    }

    /// Closes every connection at once, and commits nothing more.
    pub(crate) fn abandon(&self) {
        self.0.core.end(None);
    }

    /// Resolves once the broker has been told to stop, or has failed.
    pub(crate) async fn stopping(&self) {
        self.0.core.stopping().await;
    }
}

/// Handles are equal if they lead to the same broker.
impl PartialEq for Engine {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Threads {
    pub(crate) fn stop(mut self, engine: &Engine) -> Result<(), Error> {
        let core = &engine.0.core;
        core.begin_stop();
        self.storage.finish_commits();
        core.wait_for_sockets(FAREWELL);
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
            locked.has_news = true;
        });
    }
}
