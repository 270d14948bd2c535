//! Leading: the `Persistence` that the leader's broker runs on, whose commit is a Raft append.

pub(crate) mod damage;
pub(crate) mod epoch;
pub(crate) mod standby;

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Instant;

use broker_core::{Outage, Persistence, PersistenceError, Replay};
use bytes::Bytes;
use openraft::ServerState;
use parking_lot::Mutex;
use segment_store::{
    Backup, Batch, Corruption, Log, Offset, QueueId, Record, ReplayCursor, Snapshot, Space,
};
use tokio::time::sleep;
use tracing::info;

use self::damage::{Reader, Visit};
use self::epoch::{LeaderEpoch, OUTVOTED};
use self::standby::Standby;
use crate::Error;
use crate::raft::{Command, Outcome, PART_BYTES, Raft};
use crate::status::clock;
use crate::storage::{encode_batch, encode_reclaim};

const LOW_DISK: &str = "its storage is full, and others have room";
const REPLAY_PASSED: &str = "its replay must begin again, at a later snapshot";

/// A leader with room for less than a segment steps down if a majority has room for this many. With
/// fewer, nodes that fill up together would keep handing over to each other.
const HANDOVER_SEGMENTS: u64 = 3;

/// The cluster's log, for one leader epoch. A commit returns once a majority has synced it.
///
/// When the epoch ends, every call fails. Dropping this ends it.
#[derive(derive_more::Debug)]
#[debug("Term({epoch:?})")]
pub struct Term {
    epoch: LeaderEpoch,
    raft: Raft,
    reader: Arc<Reader>,
    standby: Arc<Standby>,
    /// How to measure the time since the last record. Decided when the epoch opens.
    outage: Outage,
    /// Keeps the parts of two writes from interleaving.
    writing: Mutex<()>,
    /// Since when this node has been nearly full while a majority has room. It waits before
    /// stepping down, since the followers' figures lag.
    low_disk_since: Mutex<Option<Instant>>,
}

impl Term {
    /// Waits until this node leads and has applied all that is committed, and opens an epoch.
    pub(crate) async fn open(reader: Arc<Reader>, standby: Arc<Standby>) -> Result<Self, Error> {
        let Reader { view, storage, epoch: current, .. } = &*reader;
        let raft = view.raft.wait().await.clone();
        let mut metrics = raft.server_metrics();
        loop {
            while view.is_stepping_down() {
                sleep(view.config.heartbeat()).await;
            }
            let leading = metrics.wait_for(|now| now.state == ServerState::Leader).await;
            let vote = leading.map_err(|_| Error::Stopped)?.vote;
            let opened = tokio::select! {
                opened = raft.client_write(Command::Open) => opened.ok().map(|reply| (reply.log_id, reply.data)),
                _ = metrics.wait_for(|now| now.vote != vote || now.state != ServerState::Leader) => None,
            };
            let Some((id, Outcome::Applied { next })) = opened else {
                sleep(view.config.heartbeat()).await;
                continue;
            };
            let term = vote.leader_id().term;
            let outage = clock::outage(view, &storage.replica, term).await;
            if id.leader_id != *vote.leader_id() || metrics.borrow().vote != vote {
                continue;
            }
            let (store, expected) = (storage.replica.next_offset(), Offset::new(next));
            if store != expected {
                // A mismatch is no fault if a later leader's batches are already being applied.
                if storage.replica.applied().epoch == Some(id.index) {
                    return Err(storage.fail(Error::Diverged { store, expected }));
                }
                continue;
            }
            let epoch = current.open(Arc::clone(view), &raft, id.index, vote);
            view.peers.note_term(term);
            info!(term, next_offset = next, "this node leads the cluster");
            let (writing, low_disk_since) = Default::default();
            return Ok(Self { epoch, raft, reader, standby, outage, writing, low_disk_since });
        }
    }

    /// The broker state that this node built as a hot standby, if any.
    pub fn take_replay(&self) -> Result<Option<Replay>, PersistenceError> {
        Ok(self.read_store(|reader| self.standby.take(reader))?)
    }

    /// A handle to the epoch, which may outlive this log.
    pub fn epoch(&self) -> LeaderEpoch {
        self.epoch.clone()
    }

    fn write(&self, mut bytes: Bytes) -> Result<(), Error> {
        let write = async {
            loop {
                let part = bytes.split_to(PART_BYTES.min(bytes.len()));
                let is_last = bytes.is_empty();
                let part = Command::Part { epoch: self.epoch.0.number, is_last, bytes: part };
                // One part at a time, since openraft sends no heartbeat while it syncs entries.
                match self.raft.client_write(part).await.map(|reply| reply.data) {
                    Ok(Outcome::Applied { .. }) if is_last => return Ok(()),
                    Ok(Outcome::Applied { .. }) => {}
                    Ok(Outcome::Void) => {
                        return Err(self.epoch.end("a write did not start where the log ends"));
                    }
                    Err(_) => return Err(self.epoch.end(OUTVOTED)),
                }
            }
        };
        let (_alone, _runtime) = (self.writing.lock(), self.reader.runtime.enter());
        pollster::block_on(async {
            tokio::select! {
                biased;
                ended = self.epoch.ended() => Err(ended),
                written = write => written,
            }
        })
    }

    /// Fails if the epoch ended during the read, since another leader may have changed the store.
    fn read_store<T>(&self, read: impl FnOnce(&Reader) -> Result<T, Error>) -> Result<T, Error> {
        self.check()?;
        let found = read(&self.reader)?;
        self.check().map(|()| found)
    }

    fn check(&self) -> Result<(), Error> {
        if self.reader.storage.replica.applied().epoch != Some(self.epoch.0.number) {
            self.epoch.end(OUTVOTED);
        }
        self.epoch.0.ended.get().map_or(Ok(()), |reason| Err(Error::Deposed { reason }))
    }

    /// Reclaims, and measures the store, reporting no more room than a majority has. Steps down if
    /// this node stays nearly full while a majority has room.
    fn measure(&self) -> Result<Space, Error> {
        let Reader { view, storage, .. } = &*self.reader;
        self.check()?;
        let space = storage.replica.maintain().map_err(|error| storage.fail(error))?;
        let (room_bytes, timeout) = (storage.room_bytes(), view.config.majority_timeout());
        let voters = Vec::from_iter(view.membership().voter_ids());
        let room_of = |&id: &_| {
            if id == view.config.node {
                Some(room_bytes)
            } else {
                view.peers.room_bytes(id, timeout)
            }
        };
        let mut rooms = Vec::from_iter(voters.iter().filter_map(room_of));
        rooms.sort_unstable_by(|a, b| b.cmp(a));
        let majority_bytes = rooms.get(voters.len() / 2).or(rooms.last()).copied().unwrap_or(0);
        let segment_bytes = self.snapshot_interval_bytes();
        let is_low =
            room_bytes < segment_bytes && majority_bytes > HANDOVER_SEGMENTS * segment_bytes;
        let mut since = self.low_disk_since.lock();
        *since = is_low.then(|| since.unwrap_or_else(Instant::now));
        if since.is_some_and(|since| since.elapsed() > timeout) {
            view.step_down(LOW_DISK);
            return Err(self.epoch.end(LOW_DISK));
        }
        Ok(Space::new(space.used_bytes, room_bytes.min(majority_bytes)))
    }
}

impl Persistence for Term {
    fn replay(
        &self,
        visit: &mut dyn FnMut(Result<Record<'_>, Corruption>),
    ) -> Result<Offset, PersistenceError> {
        let mut visit = |found: Result<Record<'_>, Corruption>| {
            visit(found);
            ControlFlow::Continue(())
        };
        loop {
            let start = self.reader.storage.replica.replay_start()?;
            let mut cursor = ReplayCursor::at(start);
            if self.read_store(|reader| reader.replay(&mut cursor, &mut visit))? {
                return Ok(cursor.next());
            }
            // The visitor cannot forget the records it has seen, so the next epoch must start over.
            if cursor.next() > start {
                return Err(self.epoch.end(REPLAY_PASSED).into());
            }
        }
    }

    fn outage(&self) -> Outage {
        self.outage
    }

    fn commit(&self, batch: &Batch) -> Result<(), PersistenceError> {
        Ok(self.write(encode_batch(batch))?)
    }

    fn read(
        &self,
        queues: &[QueueId],
        range: Range<Offset>,
        visit: &mut Visit<'_>,
    ) -> Result<(), PersistenceError> {
        Ok(self.read_store(|reader| reader.read(queues, range, visit))?)
    }

    fn read_part(
        &self,
        queue: QueueId,
        offset: Offset,
        part: Range<usize>,
    ) -> Result<Option<Vec<u8>>, PersistenceError> {
        let read = |log: &Log| log.read_part(queue, offset, part);
        Ok(self.read_store(|reader| reader.storage.replica.with(read))?)
    }

    /// Each node reclaims once it has applied this write. The leader does so before returning.
    fn reclaim(&self, snapshot: &Snapshot) -> Result<(), PersistenceError> {
        self.write(encode_reclaim(snapshot))?;
        Ok(self.measure().map(drop)?)
    }

    fn keeps_every_queue_of_a_pin(&self) -> bool {
        true
    }

    fn maintain(&self) -> Result<Option<Space>, PersistenceError> {
        Ok(Some(self.measure()?))
    }

    fn backup(&self) -> Result<Option<Backup>, PersistenceError> {
        Ok(Some(self.read_store(|reader| reader.storage.replica.with(Log::backup))?))
    }

    fn snapshot_interval_bytes(&self) -> u64 {
        let actual = self.reader.storage.replica.with(|log| Ok(log.segment_max_bytes()));
        actual.unwrap_or(self.reader.view.config.store.segment_max_bytes)
    }
}

impl Drop for Term {
    fn drop(&mut self) {
        self.epoch.end("its broker has stopped");
    }
}

impl From<Error> for PersistenceError {
    fn from(error: Error) -> Self {
        Self::store(error)
    }
}
