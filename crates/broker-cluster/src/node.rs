//! One node: its threads, and what its parts share.

use std::net::TcpListener;
use std::path::{self, Path};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread::{self, JoinHandle};
use std::time::Instant;
use std::{fmt, panic};

use openraft::ServerState;
use parking_lot::Mutex;
use segment_store::disk::Disk;
use tokio::runtime::{self, Handle};
use tokio::sync::{Notify, SetOnce, watch};
use tokio::task::AbortHandle;

use crate::link::Target;
use crate::membership::Change;
use crate::network::Network;
use crate::peers::Peers;
use crate::raft::{self, FolderId, Member, Membership, Raft};
use crate::standby::Standby;
use crate::storage::{LogStore, Machine, Storage, Volume};
use crate::term::{self, Tenure};
use crate::{
    ChangeError, Config, Error, LeaderLog, NodeId, Relay, Status, campaign, formation, membership,
    relay, service, standby, status, upkeep,
};

/// So that relayed clients and heartbeats need not take turns.
const WORKERS: usize = 2;

/// A running node. It has threads of its own, and dropping it stops it.
pub struct Node {
    cluster: Cluster,
    thread: Option<JoinHandle<Result<(), Error>>>,
}

/// A handle to a node, and through it to its cluster. Its futures run on any executor.
#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) config: Config,
    pub(crate) folder: FolderId,
    pub(crate) storage: Arc<Storage>,
    pub(crate) runtime: Handle,
    /// The engine starts once there is a cluster for it to be part of.
    pub(crate) raft: SetOnce<Raft>,
    /// A cluster has called this node as one of its members.
    pub(crate) invitation: Notify,
    /// A cluster has called for another folder under this node's id.
    pub(crate) is_wiped: AtomicBool,
    /// The leader, when last asked, did not count this node as a member.
    pub(crate) is_removed: AtomicBool,
    /// A snapshot that it needs does not fit on its disk.
    pub(crate) lacks_room: AtomicBool,
    pub(crate) standby: Mutex<Option<Standby>>,
    pub(crate) peers: Peers,
    /// Has a receiver for each snapshot that is being sent.
    pub(crate) transfers: watch::Sender<()>,
    pub(crate) changing: tokio::sync::Mutex<()>,
    pub(crate) tenure: watch::Sender<Option<Arc<Tenure>>>,
    pub(crate) relay: watch::Sender<Option<Relay>>,
    /// When it last resigned, and why.
    resigned: Mutex<Option<(Instant, &'static str)>>,
}

impl Node {
    /// Opens or creates the data folder `dir`, and answers other nodes on `listener`.
    ///
    /// The folder may be a single broker's, if it is the only one in a new cluster that holds data.
    pub fn start(
        config: Config,
        dir: impl AsRef<Path>,
        listener: TcpListener,
    ) -> Result<Self, Error> {
        let dir = dir.as_ref();
        let dir = path::absolute(dir).map_err(|cause| Error::io(format!("find {dir:?}"), cause))?;
        Self::start_in(Volume::real(dir), config, listener)
    }

    /// Like [`Node::start`], on another disk than the operating system's.
    #[doc(hidden)]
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
        let shared = Arc::new(Shared {
            config,
            folder: storage.log.state().folder,
            storage,
            runtime: runtime.handle().clone(),
            raft: SetOnce::new(),
            invitation: Notify::new(),
            is_wiped: AtomicBool::new(false),
            is_removed: AtomicBool::new(false),
            lacks_room: AtomicBool::new(false),
            standby: Mutex::default(),
            peers: Peers::default(),
            transfers: watch::Sender::default(),
            changing: Default::default(),
            tenure: watch::Sender::default(),
            relay: watch::Sender::default(),
            resigned: Mutex::default(),
        });
        let cluster = Cluster(Arc::clone(&shared));
        let thread = thread::Builder::new().name("cluster".into()).spawn(move || {
            let cause = runtime.block_on(run(&shared, listener));
            shared.end_term();
            drop(runtime);
            // In case one began while the tasks were being dropped.
            shared.end_term();
            shared.relay.send_replace(None);
            let is_sound = matches!(cause, Error::Stopped);
            shared.storage.close(is_sound).and(if is_sound { Ok(()) } else { Err(cause) })
        });
        Ok(Self { cluster, thread: Some(thread.map_err(no_threads)?) })
    }

    /// The handle to it.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Ends any term of office, marks a clean stop and unlocks the folder. If the node had failed,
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
async fn run(shared: &Arc<Shared>, listener: TcpListener) -> Error {
    let storage = &shared.storage;
    let work = async {
        let listener = listener
            .set_nonblocking(true)
            .and_then(|()| tokio::net::TcpListener::from_std(listener))
            .map_err(|cause| Error::io("listen for other nodes", cause))?;
        tokio::spawn(service::listen(Arc::clone(shared), listener));
        if storage.is_blank() {
            formation::form(shared).await?;
        }
        let config = Arc::new(raft::engine_config(&shared.config)?);
        let (log, machine) = (LogStore(Arc::clone(storage)), Machine::new(Arc::clone(storage)));
        let raft = Raft::new(shared.config.node, config, Network(Arc::clone(shared)), log, machine);
        let raft = raft.await.map_err(Error::engine)?;
        let _ = shared.raft.set(raft.clone());
        tokio::spawn(relay::follow(Arc::clone(shared), raft.clone()));
        tokio::select! {
            () = campaign::watch(shared, &raft) => Ok(()),
            cause = standby::keep(shared) => Err(cause),
            trimmed = upkeep::trim_log(shared, &raft) => trimmed,
        }
    };
    let cause = tokio::select! {
        biased;
        cause = storage.failure.wait() => cause.clone(),
        cause = upkeep::maintain_store(shared) => cause,
        worked = work => worked.err().unwrap_or(Error::Stopped),
    };
    storage.fail(cause);
    storage.failure.wait().await.clone()
}

impl Cluster {
    /// Waits until this node leads and has applied all that was ever committed. That ends any term
    /// that it gave out before.
    ///
    /// Call it again whenever a term has ended: a leader that is not asked serves nobody.
    pub async fn lead(&self) -> Result<LeaderLog, Error> {
        self.run(async |shared| term::take_office(&shared).await).await?
    }

    /// The way to the leader, while that is another node and is serving.
    pub fn relay(&self) -> Option<Relay> {
        self.0.relay.borrow().clone()
    }

    /// Waits until there is a [`relay`](Self::relay).
    pub async fn wait_for_relay(&self) -> Relay {
        let mut relay = self.0.relay.subscribe();
        let found = relay.wait_for(Option::is_some).await.ok().and_then(|own| own.clone());
        found.expect("the sender lives as long as this handle")
    }

    /// Asks every node for its role and progress. It takes three election timeouts at most.
    pub async fn status(&self) -> Result<Status, Error> {
        self.run(async |shared| status::survey(&shared).await).await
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
        let changed = self.run(async |shared| membership::change(&shared, change).await).await;
        changed.map_err(|cause| ChangeError::Interrupted(cause.to_string()))?
    }

    /// Runs `work` on the node's own threads, for as long as the caller waits for it.
    async fn run<F>(&self, work: impl FnOnce(Arc<Shared>) -> F) -> Result<F::Output, Error>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        struct Abort(AbortHandle);
        impl Drop for Abort {
            fn drop(&mut self) {
                self.0.abort();
            }
        }
        let task = self.0.runtime.spawn(work(Arc::clone(&self.0)));
        let _abort = Abort(task.abort_handle());
        tokio::select! {
            biased;
            cause = self.stopped() => Err(cause),
            done = task => done.map_err(Error::engine),
        }
    }
}

impl Shared {
    /// The members as of the newest entry, committed or not.
    pub(crate) fn membership(&self) -> Arc<Membership> {
        let of = |raft: &Raft| Arc::clone(&raft.server_metrics().borrow().membership_config);
        self.raft.get().map(of).unwrap_or_default()
    }

    pub(crate) fn target(&self, id: NodeId, member: &Member) -> Target {
        let address = self.config.peers.get(&id).unwrap_or(&member.address).clone();
        Target { id, address, folder: Some(member.folder) }
    }

    /// Whether `id` is this node, or has lately followed it.
    pub(crate) fn is_with_me(&self, id: NodeId) -> bool {
        id == self.config.node
            || self.peers.room_bytes(id, self.config.majority_timeout()).is_some()
    }

    /// Whether the engine takes this node for the leader. It goes on doing so without a majority.
    pub(crate) fn is_elected(&self) -> bool {
        let is_leader = |raft: &Raft| raft.server_metrics().borrow().state == ServerState::Leader;
        self.raft.get().is_some_and(is_leader)
    }

    /// Whether this node is the leader, with a majority behind it.
    pub(crate) fn leads(&self) -> bool {
        self.is_elected()
            && !self.stands_aside()
            && raft::is_majority(&self.membership(), |id| self.is_with_me(id))
    }

    pub(crate) fn hears_leader(&self) -> bool {
        self.peers.has_heard_leader(self.config.election_timeout) || self.leads()
    }

    pub(crate) fn leader(&self) -> Option<NodeId> {
        let known = self.raft.get()?.server_metrics().borrow().current_leader;
        known.filter(|_| self.hears_leader())
    }

    /// Stays out of office for long enough that another node can be elected.
    pub(crate) fn resign(&self, reason: &'static str) {
        tracing::warn!(reason, "this node makes way for another leader");
        *self.resigned.lock() = Some((Instant::now(), reason));
    }

    /// Why it should leave the lead to others, if it should.
    pub(crate) fn reason_to_stand_aside(&self) -> Option<&'static str> {
        let patience = self.config.append_timeout();
        match *self.resigned.lock() {
            Some((at, reason)) if at.elapsed() < patience => Some(reason),
            _ => self.storage.replica.is_stalled(patience).then_some("its store does not answer"),
        }
    }

    pub(crate) fn stands_aside(&self) -> bool {
        self.reason_to_stand_aside().is_some()
    }

    pub(crate) fn is_in_office(&self) -> bool {
        self.tenure.borrow().as_ref().is_some_and(|tenure| !tenure.ended.initialized())
    }

    /// Does `work` on the calling thread, unless the node stops first.
    pub(crate) fn block_on<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let _runtime = self.runtime.enter();
        pollster::block_on(async {
            tokio::select! {
                biased;
                _ = self.storage.failure.wait() => None,
                done = work => Some(done),
            }
        })
    }

    fn end_term(&self) {
        if let Some(tenure) = self.tenure.send_replace(None) {
            tenure.end("it has stopped");
        }
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Node").field(&self.cluster).finish()
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").field("node", &self.0.config.node).finish_non_exhaustive()
    }
}
