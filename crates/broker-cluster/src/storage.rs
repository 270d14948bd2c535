//! A node's disk: the Raft log, and the ordinary store that committed batches are applied to.
//!
//! Only the Raft log is synced for a commit. The store is synced for a *checkpoint*, which the Raft
//! log then records, and no entry is trimmed before a checkpoint covers it. After a crash, entries
//! are applied again from the checkpoint, and a batch that the store has already is skipped. So a
//! store may be ahead of its checkpoint, and any later copy of it can serve as a Raft snapshot.

mod raft_log;
mod record;
mod replica;
mod state_machine;
#[cfg(test)]
mod tests;
mod write;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::RwLock;
use segment_store::disk::{Disk, OsDisk};
use segment_store::{Log, Offset, Options};
use tokio::sync::{OwnedMutexGuard, SetOnce, watch};

pub(crate) use self::raft_log::{LogStore, RaftLog};
pub(crate) use self::replica::{Incoming, Replica};
pub(crate) use self::state_machine::StateMachine;
pub(crate) use self::write::{encode_batch, encode_reclaim};
use crate::ids::FolderId;
use crate::raft::{Checkpoint, LogId, Membership};
use crate::{Error, NodeId};

/// The subfolder of a node's data folder that holds the Raft log and any incoming snapshot.
pub const FOLDER: &str = "cluster";

const LOG_SEGMENT_BYTES: u64 = 32 << 20;

/// The Raft log's margin: more than a broker writes between two measurements of free space.
const BURST_BYTES: u64 = 256 << 20;

pub(crate) struct Storage {
    pub(crate) folder: FolderId,
    pub(crate) log: RaftLog,
    pub(crate) replica: Replica,
    /// Locked from the first byte of a snapshot until it is installed or given up.
    receiving: Arc<tokio::sync::Mutex<()>>,
    /// Has a receiver for each snapshot that is being sent, so that compaction keeps the log.
    pub(crate) sending: watch::Sender<()>,
    /// A snapshot that this node needs does not fit on its disk.
    pub(crate) lacks_room: AtomicBool,
    checkpointed: watch::Sender<Option<LogId>>,
    /// The first failure, after which the node stops.
    pub(crate) failure: SetOnce<Error>,
}

type StoreResult<T> = Result<T, segment_store::Error>;
type OpenLog = dyn Fn(&Path, Options) -> StoreResult<Log> + Send + Sync;

pub(crate) struct Volume {
    disk: Arc<dyn Disk>,
    open_log: Arc<OpenLog>,
    dir: PathBuf,
}

/// A log that can be closed, and its folder unlocked, while others still hold a handle to it.
struct Closable(RwLock<Option<Log>>);

impl Storage {
    pub(crate) fn open(volume: Volume, node: NodeId, options: Options) -> Result<Self, Error> {
        let log_dir = volume.dir.join(FOLDER).join("log");
        if volume.disk.list(&log_dir).is_err() {
            // A new store refuses a folder that holds anything else, so create it first.
            (volume.open_log)(&volume.dir, options.clone())?;
        }
        let mut log_options = Options::default();
        log_options.segment_max_bytes = options.segment_max_bytes.min(LOG_SEGMENT_BYTES);
        log_options.min_free_bytes = options.min_free_bytes;
        let log = RaftLog::open((volume.open_log)(&log_dir, log_options)?, node)?;
        let state = log.state();
        if state.node != node {
            return Err(Error::WrongNode { path: volume.dir, owner: state.node, node });
        }
        let replica = Replica::new(volume, options, state.checkpoint.clone());
        let checkpointed = watch::Sender::new(state.checkpoint.last);
        let (folder, (receiving, sending, lacks_room, failure)) =
            (state.folder, Default::default());
        let storage =
            Self { folder, log, replica, receiving, sending, lacks_room, checkpointed, failure };
        storage.replica.replace(|| storage.open_store())?;
        Ok(storage)
    }

    /// Finishes installing any snapshot, and opens the store.
    fn open_store(&self) -> Result<Log, Error> {
        let state = self.log.state();
        if state.is_installing {
            self.replica.adopt_incoming()?;
            self.log.change(|state| state.is_installing = false)?;
        }
        self.replica.discard_incoming()?;
        let log = self.replica.open()?;
        let (store, expected) = (log.next_offset(), Offset::new(state.checkpoint.next));
        if store < expected { Err(Error::Diverged { store, expected }) } else { Ok(log) }
    }

    /// The room left for the store, less a margin for the Raft log, which shares its disk.
    pub(crate) fn room_bytes(&self) -> u64 {
        let shared_bytes = self.log.room_bytes.load(Ordering::Relaxed);
        self.replica.space().room_bytes.min(shared_bytes - BURST_BYTES.min(shared_bytes / 2))
    }

    /// Whether the node has never been part of a cluster.
    pub(crate) fn is_blank(&self) -> bool {
        self.log.last().is_none() && self.checkpointed.borrow().is_none()
    }

    /// Makes the store the first snapshot of a new cluster. The Raft log has none of its records,
    /// so every other node is sent a copy.
    pub(crate) fn bootstrap(&self, membership: Membership) -> Result<(), Error> {
        let (last, next) = (*membership.log_id(), self.replica.next_offset().get());
        let checkpoint = Checkpoint { last, membership, epoch: None, next };
        self.log.change(|state| (state.checkpoint, state.purged) = (checkpoint.clone(), last))?;
        self.replica.set_applied(checkpoint);
        self.checkpointed.send_replace(last);
        Ok(())
    }

    /// Syncs the store, so that the entries applied so far can be trimmed from the Raft log.
    pub(crate) fn checkpoint(&self) -> Result<Checkpoint, Error> {
        let applied = self.replica.applied();
        if applied.last > *self.checkpointed.borrow() {
            self.replica.with(Log::sync)?;
            // A snapshot may have been installed meanwhile.
            self.log.change(|state| {
                if applied.last > state.checkpoint.last {
                    state.checkpoint = applied;
                }
            })?;
            self.note_checkpoint();
        }
        Ok(self.log.state().checkpoint)
    }

    /// Replaces the store by the incoming files. After a crash, the next start finishes the job.
    fn install(&self, checkpoint: Checkpoint) -> Result<(), Error> {
        self.log.change(|state| {
            (state.checkpoint, state.is_installing) = (checkpoint.clone(), true);
        })?;
        self.replica.replace(|| self.open_store())?;
        self.replica.set_applied(checkpoint);
        self.note_checkpoint();
        Ok(())
    }

    fn note_checkpoint(&self) {
        self.checkpointed.send_modify(|last| *last = self.log.state().checkpoint.last);
    }

    /// Reserves the folder for incoming files, which holds one snapshot at a time.
    pub(crate) async fn lock_incoming(&self) -> OwnedMutexGuard<()> {
        Arc::clone(&self.receiving).lock_owned().await
    }

    pub(crate) fn is_receiving(&self) -> bool {
        self.receiving.try_lock().is_err()
    }

    /// Delays a trim until any incoming snapshot is installed. openraft trims as the installation
    /// starts, so a crash would leave neither the entries nor the snapshot.
    async fn wait_for_installation(&self, last: LogId) {
        let mut checkpointed = self.checkpointed.subscribe();
        tokio::select! {
            _ = checkpointed.wait_for(|checkpoint| *checkpoint >= Some(last)) => {}
            _ = self.receiving.lock() => {}
        }
    }

    /// Runs `work` on a thread that may block. If it fails, the node stops.
    pub(crate) async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let storage = Arc::clone(self);
        let done = tokio::task::spawn_blocking(move || work(&storage)).await;
        let lost = |cause: tokio::task::JoinError| {
            if cause.is_panic() { Error::engine(cause) } else { Error::Stopped }
        };
        done.map_err(lost).flatten().map_err(|error| self.fail(error))
    }

    pub(crate) fn fail(&self, error: Error) -> Error {
        let _ = self.failure.set(error.clone());
        error
    }

    /// Unlocks the folder, after marking a clean stop if `is_clean`.
    pub(crate) fn close(&self, is_clean: bool) -> Result<(), Error> {
        let close = || {
            self.checkpoint()?;
            self.replica.with(Log::close)?;
            self.log.closable.with(Log::close)
        };
        let closed = if is_clean { close() } else { Ok(()) };
        *self.replica.closable.0.write() = None;
        *self.log.closable.0.write() = None;
        closed
    }
}

impl Volume {
    pub(crate) fn real(dir: PathBuf) -> Self {
        let open_log = Arc::new(|dir: &Path, options| Log::open(dir, options));
        Self { disk: Arc::new(OsDisk::UNMAPPED), open_log, dir }
    }

    pub(crate) fn on(disk: impl Disk + Clone, dir: PathBuf) -> Self {
        let shared = Arc::new(disk.clone());
        let open_log = move |dir: &Path, options| Log::open_on(disk.clone(), dir, options);
        Self { disk: shared, open_log: Arc::new(open_log), dir }
    }
}

impl Closable {
    fn with<T>(&self, work: impl FnOnce(&Log) -> StoreResult<T>) -> Result<T, Error> {
        Ok(work(self.0.read().as_ref().ok_or(Error::Stopped)?)?)
    }
}
