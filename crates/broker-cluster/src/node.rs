//! One node: it builds all the parts, and runs them on threads of its own.

use std::net::TcpListener;
use std::panic;
use std::path::{self, Path};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use segment_store::disk::Disk;
use tokio::runtime;
use tokio::task::JoinSet;

use crate::leader::damage::Reader;
use crate::leader::epoch::CurrentEpoch;
use crate::leader::standby::Standby;
use crate::membership::{Changes, formation, pre_vote};
use crate::net::Change;
use crate::raft::{self, Raft};
use crate::relay::{self, CurrentRelay};
use crate::replication::{Network, compaction};
use crate::service::Service;
use crate::storage::{LogStore, StateMachine, Storage, Volume};
use crate::view::View;
use crate::{ChangeError, Config, Error, NodeId, Relay, Status, Term, status};

/// Two, so that relayed clients do not delay heartbeats.
const WORKERS: usize = 2;

/// A running node. It has threads of its own, and dropping it stops it.
#[derive(Debug)]
pub struct Node {
    cluster: Cluster,
    thread: Option<JoinHandle<Result<(), Error>>>,
}

/// A handle to a node, and through it to its cluster. Its futures run on any executor.
#[derive(Clone, derive_more::Debug)]
#[debug("Cluster {{ node: {}, .. }}", self.0.view.config.node)]
pub struct Cluster(Arc<Parts>);

struct Parts {
    view: Arc<View>,
    storage: Arc<Storage>,
    changes: Arc<Changes>,
    reader: Arc<Reader>,
    standby: Arc<Standby>,
    relay: CurrentRelay,
}

impl Node {
    /// Opens or creates the data folder `dir`, and answers other nodes on `listener`.
    ///
    /// It may be a standalone broker's folder, if no other node of the new cluster holds data.
    pub fn start(
        config: Config,
        dir: impl AsRef<Path>,
        listener: TcpListener,
    ) -> Result<Self, Error> {
        let dir = dir.as_ref();
        let dir = path::absolute(dir).map_err(|cause| Error::io(format!("find {dir:?}"), cause))?;
        Self::start_in(Volume::real(dir), config, listener)
    }

    /// Like [`Node::start`], on any [`Disk`], such as a simulated one.
    pub fn start_on(
        disk: impl Disk + Clone,
        config: Config,
        dir: impl AsRef<Path>,
        listener: TcpListener,
    ) -> Result<Self, Error> {
        Self::start_in(Volume::on(disk, dir.as_ref().into()), config, listener)
    }

    fn start_in(volume: Volume, config: Config, listener: TcpListener) -> Result<Self, Error> {
        config.check()?;
        let storage = Arc::new(Storage::open(volume, config.node, config.store.clone())?);
        let no_threads = |cause| Error::io("start the cluster's threads", cause);
        let mut builder = runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(WORKERS).thread_name("cluster").enable_all().build();
        let runtime = runtime.map_err(no_threads)?;
        let view = Arc::new(View::new(config, storage.clone()));
        let epoch = CurrentEpoch::default();
        let parts = Arc::new(Parts {
            changes: Arc::new(Changes::new(view.clone(), storage.clone())),
            reader: Arc::new(Reader {
                view: view.clone(),
                storage: storage.clone(),
                epoch: epoch.clone(),
                runtime: runtime.handle().clone(),
            }),
            view,
            storage,
            standby: Arc::default(),
            relay: CurrentRelay::default(),
        });
        let cluster = Cluster(Arc::clone(&parts));
        let thread = thread::Builder::new().name("cluster".into()).spawn(move || {
            let cause = runtime.block_on(run(&parts, listener));
            epoch.stop();
            drop(runtime);
            // Another epoch may have begun while the tasks were being dropped.
            epoch.stop();
            parts.relay.send_replace(None);
            let is_clean = matches!(cause, Error::Stopped);
            parts.storage.close(is_clean).and(if is_clean { Ok(()) } else { Err(cause) })
        });
        Ok(Self { cluster, thread: Some(thread.map_err(no_threads)?) })
    }

    /// The handle to this node.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Ends any leader epoch, marks a clean stop and unlocks the folder. If the node had failed,
    /// this gives the cause.
    pub fn stop(mut self) -> Result<(), Error> {
        self.join()
    }

    fn join(&mut self) -> Result<(), Error> {
        let Some(thread) = self.thread.take() else { return Ok(()) };
        self.cluster.0.storage.fail(Error::Stopped);
        thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Err(cause) = self.join() {
            tracing::error!(%cause, "the node did not stop cleanly");
        }
    }
}

/// Runs until the node fails or is stopped, and says which.
async fn run(parts: &Parts, listener: TcpListener) -> Error {
    let Parts { view, storage, changes, reader, standby, relay } = parts;
    let work = async {
        let listener = listener
            .set_nonblocking(true)
            .and_then(|()| tokio::net::TcpListener::from_std(listener))
            .map_err(|cause| Error::io("listen for other nodes", cause))?;
        let service = Arc::new(Service {
            view: view.clone(),
            storage: storage.clone(),
            epoch: reader.epoch.clone(),
            changes: changes.clone(),
            invitation: Default::default(),
        });
        tokio::spawn(Arc::clone(&service).listen(listener));
        if storage.is_blank() {
            formation::form(view, storage, &service.invitation).await?;
        }
        let settings = Arc::new(raft::settings(&view.config)?);
        let (log, machine) = (LogStore(storage.clone()), StateMachine::new(storage.clone()));
        let network = Network(view.clone(), storage.clone());
        let raft = Raft::new(view.config.node, settings, network, log, machine);
        let raft = raft.await.map_err(Error::engine)?;
        let _ = view.raft.set(raft.clone());
        tokio::spawn(relay::follow(view.clone(), raft.clone(), relay.clone()));
        tokio::select! {
            () = pre_vote::run(view, storage, &raft) => Ok(()),
            cause = standby.run(reader) => Err(cause),
            trimmed = compaction::trim_log(view, storage, &raft) => trimmed,
        }
    };
    let cause = tokio::select! {
        biased;
        cause = storage.failure.wait() => cause.clone(),
        cause = compaction::maintain_store(storage) => cause,
        worked = work => worked.err().unwrap_or(Error::Stopped),
    };
    storage.fail(cause);
    storage.failure.wait().await.clone()
}

impl Cluster {
    /// Waits until this node leads and has applied all that was ever committed. This ends any
    /// earlier leader epoch.
    ///
    /// Call it again whenever an epoch has ended: an elected node serves nobody until then.
    pub async fn lead(&self) -> Result<Term, Error> {
        self.run(async |parts| Term::open(parts.reader.clone(), parts.standby.clone()).await)
            .await?
    }

    /// The link to the leader, while another node leads and is serving.
    pub fn relay(&self) -> Option<Relay> {
        self.0.relay.borrow().clone()
    }

    /// Waits until there is a [`relay`](Self::relay).
    pub async fn wait_for_relay(&self) -> Relay {
        let mut relay = self.0.relay.subscribe();
        let found = relay.wait_for(Option::is_some).await.ok().and_then(|slot| slot.clone());
        found.expect("the sender lives as long as this handle")
    }

    /// Asks every node for its role and progress. It takes three election timeouts at most.
    pub async fn status(&self) -> Result<Status, Error> {
        self.run(async |parts| status::collect(&parts.view, &parts.storage).await).await
    }

    /// Brings in `node`, which is running at `address` on an empty folder, and waits for it to catch
    /// up. Like any change, it goes on if this is cancelled.
    pub async fn add(&self, node: NodeId, address: &str) -> Result<(), ChangeError> {
        self.change(Change::Add { node, address: address.into() }).await
    }

    /// Takes `node` out, whether or not it is running.
    pub async fn remove(&self, node: NodeId) -> Result<(), ChangeError> {
        self.change(Change::Remove { node }).await
    }

    /// Adds `node` and removes `old` at once, so that the number of voters never changes.
    pub async fn replace(
        &self,
        old: NodeId,
        node: NodeId,
        address: &str,
    ) -> Result<(), ChangeError> {
        self.change(Change::Replace { old, node, address: address.into() }).await
    }

    /// Resolves once the node has failed or has been stopped.
    pub async fn stopped(&self) -> Error {
        self.0.storage.failure.wait().await.clone()
    }

    async fn change(&self, change: Change) -> Result<(), ChangeError> {
        let changed = self.run(async |parts| parts.changes.request(change).await).await;
        changed.map_err(|cause| ChangeError::Interrupted(cause.to_string()))?
    }

    /// Runs `work` on the node's own threads. Dropping the future aborts it.
    async fn run<F>(&self, work: impl FnOnce(Arc<Parts>) -> F) -> Result<F::Output, Error>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let mut task = JoinSet::new();
        task.spawn_on(work(Arc::clone(&self.0)), &self.0.reader.runtime);
        tokio::select! {
            biased;
            cause = self.stopped() => Err(cause),
            Some(done) = task.join_next() => done.map_err(Error::engine),
        }
    }
}
