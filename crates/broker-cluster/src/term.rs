//! A term of office: the time for which one broker's memory matches the cluster's log.
//!
//! It begins with an entry of its own. Once that is applied, so is all that was ever committed, and
//! any write of an earlier term that is still on its way is void. It ends at the first doubt, since
//! the broker's memory runs ahead of the log, and only a replay can square them.

use std::fmt;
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
use tokio::sync::SetOnce;
use tokio::time::sleep;
use tracing::info;

use crate::node::Shared;
use crate::raft::{Command, Outcome, PART_BYTES, Raft, Vote};
use crate::storage::{encode_batch, encode_reclaim};
use crate::{Error, Relayed, clock, damage, standby};

const OUTVOTED: &str = "another node has stood for election, or this one was removed";
const CRAMPED: &str = "its storage is full, and others have room";
const OVERTAKEN: &str = "its replay must begin again, at a later snapshot";

/// A leader with room for less than a segment makes way if a majority has room for this many. With
/// fewer, stores that are filling together would pass the lead around.
const HANDOVER_SEGMENTS: u64 = 3;

/// The cluster's log, for one term of office. A commit returns once a majority has synced it.
///
/// When the term ends, every call fails. Dropping this ends it.
pub struct LeaderLog {
    office: LeaderEpoch,
    raft: Raft,
    /// As of the term's beginning.
    outage: Outage,
    /// The parts of two writes must not mingle.
    writing: Mutex<()>,
    /// Since when others have had room that this node lacks. Their figures come a little late.
    cramped_since: Mutex<Option<Instant>>,
}

/// A handle to a term of office, for those who do not hold its [`LeaderLog`].
#[derive(Clone)]
pub struct LeaderEpoch {
    shared: Arc<Shared>,
    pub(crate) tenure: Arc<Tenure>,
}

pub(crate) struct Tenure {
    /// The index of the entry that opened it.
    number: u64,
    vote: Vote,
    pub(crate) ended: SetOnce<&'static str>,
    pub(crate) relayed: SetOnce<Box<dyn Relayed>>,
}

/// Waits until this node leads and has applied all that is committed.
pub(crate) async fn take_office(shared: &Arc<Shared>) -> Result<LeaderLog, Error> {
    let raft = shared.raft.wait().await;
    let mut metrics = raft.server_metrics();
    loop {
        while shared.stands_aside() {
            sleep(shared.config.heartbeat()).await;
        }
        let leading = metrics.wait_for(|own| own.state == ServerState::Leader).await;
        let vote = leading.map_err(|_| Error::Stopped)?.vote;
        let opened = tokio::select! {
            opened = raft.client_write(Command::Open) => opened.ok(),
            _ = metrics.wait_for(|own| own.vote != vote || own.state != ServerState::Leader) => None,
        };
        let Some((id, Outcome::Applied { next })) = opened.map(|own| (own.log_id, own.data)) else {
            sleep(shared.config.heartbeat()).await;
            continue;
        };
        let outage = clock::outage(shared, vote.leader_id().term).await;
        if id.leader_id != *vote.leader_id() || metrics.borrow().vote != vote {
            continue;
        }
        let (store, expected) = (shared.storage.replica.next_offset(), Offset::new(next));
        if store != expected {
            // Unless the next leader's batches are arriving already.
            if shared.storage.replica.settled().office == Some(id.index) {
                return Err(shared.storage.fail(Error::Diverged { store, expected }));
            }
            continue;
        }
        let (ended, relayed) = (SetOnce::new(), SetOnce::new());
        let tenure = Arc::new(Tenure { number: id.index, vote, ended, relayed });
        if let Some(earlier) = shared.tenure.send_replace(Some(Arc::clone(&tenure))) {
            earlier.end("it has begun another term");
        }
        shared.peers.note_term(vote.leader_id().term);
        info!(term = vote.leader_id().term, next_offset = next, "this node leads the cluster");
        let office = LeaderEpoch { shared: Arc::clone(shared), tenure };
        tokio::spawn(office.clone().watch(raft.clone()));
        let (writing, cramped_since) = Default::default();
        return Ok(LeaderLog { office, raft: raft.clone(), outage, writing, cramped_since });
    }
}

impl Tenure {
    pub(crate) fn end(&self, reason: &'static str) -> Error {
        let _ = self.ended.set(reason);
        Error::Deposed { reason: self.ended.get().unwrap_or(&reason) }
    }

    /// Ends the term if its time has come, and returns whether it goes on.
    pub(crate) fn review(&self, shared: &Shared) -> bool {
        let metrics = shared.raft.get().map(|raft| raft.server_metrics().borrow().clone());
        let is_elected =
            metrics.is_some_and(|own| own.vote == self.vote && own.state == ServerState::Leader);
        if let Some(reason) = shared.reason_to_stand_aside() {
            self.end(reason);
        } else if !is_elected {
            self.end(OUTVOTED);
        } else if !shared.leads() {
            self.end("it has lost touch with the majority");
        }
        !self.ended.initialized()
    }
}

impl LeaderEpoch {
    /// Resolves once the term is over, with the reason.
    pub async fn ended(&self) -> Error {
        Error::Deposed { reason: self.tenure.ended.wait().await }
    }

    /// Whether the term is over.
    pub fn has_ended(&self) -> bool {
        self.tenure.ended.initialized()
    }

    /// Lets followers relay their clients, for the rest of the term. Only the first call counts.
    pub fn serve_relayed(&self, relayed: impl Relayed) {
        let _ = self.tenure.relayed.set(Box::new(relayed));
    }

    async fn watch(self, raft: Raft) {
        let Self { shared, tenure } = &self;
        let mut metrics = raft.server_metrics();
        while tenure.review(shared) {
            tokio::select! {
                Ok(()) = metrics.changed() => {}
                _ = tenure.ended.wait() => {}
                () = sleep(shared.config.heartbeat()) => {}
            }
        }
        shared.tenure.send_if_modified(|own| own.take_if(|own| Arc::ptr_eq(own, tenure)).is_some());
    }
}

impl LeaderLog {
    /// The replay of the store that this node kept ready as a follower, if it has one.
    pub fn take_replay(&self) -> Result<Option<Replay>, PersistenceError> {
        Ok(self.read_store(standby::take)?.map(|(replay, end)| replay.ending_at(end)))
    }

    /// A handle that outlives this.
    pub fn epoch(&self) -> LeaderEpoch {
        self.office.clone()
    }

    fn write(&self, mut bytes: Bytes) -> Result<(), Error> {
        let LeaderEpoch { shared, tenure } = &self.office;
        let write = async {
            loop {
                let part = bytes.split_to(PART_BYTES.min(bytes.len()));
                let (office, is_last) = (tenure.number, bytes.is_empty());
                // One at a time, since the engine sends no heartbeat while it has parts to sync.
                let written =
                    self.raft.client_write(Command::Part { office, is_last, bytes: part });
                match written.await.map(|own| own.data) {
                    Ok(Outcome::Applied { .. }) if is_last => return Ok(()),
                    Ok(Outcome::Applied { .. }) => {}
                    Ok(Outcome::Void) => {
                        return Err(tenure.end("a write did not follow on the log"));
                    }
                    Err(_) => return Err(tenure.end(OUTVOTED)),
                }
            }
        };
        let (_alone, _runtime) = (self.writing.lock(), shared.runtime.enter());
        pollster::block_on(async {
            tokio::select! {
                biased;
                ended = self.office.ended() => Err(ended),
                written = write => written,
            }
        })
    }

    /// Reads the store, which after the term may be one that another leader has changed.
    fn read_store<T>(&self, read: impl FnOnce(&Shared) -> Result<T, Error>) -> Result<T, Error> {
        self.check()?;
        let found = read(&self.office.shared)?;
        self.check().map(|()| found)
    }

    fn check(&self) -> Result<(), Error> {
        let LeaderEpoch { shared, tenure } = &self.office;
        if shared.storage.replica.settled().office != Some(tenure.number) {
            tenure.end(OUTVOTED);
        }
        tenure.ended.get().map_or(Ok(()), |reason| Err(Error::Deposed { reason }))
    }

    /// The store's own measure, with no more room than a majority has.
    fn measure(&self) -> Result<Space, Error> {
        let LeaderEpoch { shared, tenure } = &self.office;
        self.check()?;
        let own = shared.storage.replica.maintain().map_err(|error| shared.storage.fail(error))?;
        let own = Space::new(own.used_bytes, shared.storage.room_bytes());
        let voters = Vec::from_iter(shared.membership().voter_ids());
        let room_of = |id: &_| {
            let heard = shared.peers.room_bytes(*id, shared.config.majority_timeout());
            if *id == shared.config.node { Some(own.room_bytes) } else { heard }
        };
        let mut rooms = Vec::from_iter(voters.iter().filter_map(room_of));
        rooms.sort_unstable_by(|a, b| b.cmp(a));
        let majority_bytes = rooms.get(voters.len() / 2).or(rooms.last()).copied().unwrap_or(0);
        let (segment_bytes, mut since) =
            (self.snapshot_interval_bytes(), self.cramped_since.lock());
        let is_cramped =
            own.room_bytes < segment_bytes && majority_bytes > HANDOVER_SEGMENTS * segment_bytes;
        *since = is_cramped.then(|| since.unwrap_or_else(Instant::now));
        if since.is_some_and(|since| since.elapsed() > shared.config.majority_timeout()) {
            shared.resign(CRAMPED);
            return Err(tenure.end(CRAMPED));
        }
        Ok(Space::new(own.used_bytes, own.room_bytes.min(majority_bytes)))
    }
}

impl Persistence for LeaderLog {
    fn replay(
        &self,
        visit: &mut dyn FnMut(Result<Record<'_>, Corruption>),
    ) -> Result<Offset, PersistenceError> {
        let mut visit = |found: Result<Record<'_>, Corruption>| {
            visit(found);
            ControlFlow::Continue(())
        };
        loop {
            let start = self.office.shared.storage.replica.replay_start()?;
            let mut place = ReplayCursor::at(start);
            if self.read_store(|shared| damage::replay(shared, &mut place, &mut visit))? {
                return Ok(place.next());
            }
            // What was visited cannot be taken back, so it falls to the next term.
            if place.next() > start {
                return Err(self.office.tenure.end(OVERTAKEN).into());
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
        visit: &mut dyn FnMut(Result<Record<'_>, Corruption>) -> ControlFlow<()>,
    ) -> Result<(), PersistenceError> {
        Ok(self.read_store(|shared| damage::read(shared, queues, range, visit))?)
    }

    fn read_part(
        &self,
        queue: QueueId,
        offset: Offset,
        part: Range<usize>,
    ) -> Result<Option<Vec<u8>>, PersistenceError> {
        let read = |log: &Log| log.read_part(queue, offset, part);
        Ok(self.read_store(|shared| shared.storage.replica.with(read))?)
    }

    /// Every node reclaims by itself, once it has applied this. Here that is done before returning.
    fn reclaim(&self, snapshot: &Snapshot) -> Result<(), PersistenceError> {
        self.write(encode_reclaim(snapshot))?;
        Ok(self.measure().map(drop)?)
    }

    fn maintain(&self) -> Result<Option<Space>, PersistenceError> {
        Ok(Some(self.measure()?))
    }

    fn backup(&self) -> Result<Option<Backup>, PersistenceError> {
        Ok(Some(self.read_store(|shared| shared.storage.replica.with(Log::backup))?))
    }

    fn snapshot_interval_bytes(&self) -> u64 {
        let shared = &self.office.shared;
        let actual = shared.storage.replica.with(|log| Ok(log.segment_max_bytes()));
        actual.unwrap_or(shared.config.store.segment_max_bytes)
    }
}

impl Drop for LeaderLog {
    fn drop(&mut self) {
        self.office.tenure.end("its broker has stopped");
    }
}

impl From<Error> for PersistenceError {
    fn from(error: Error) -> Self {
        Self::store(error)
    }
}

impl fmt::Debug for LeaderLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LeaderLog").field(&self.office).finish()
    }
}

impl fmt::Debug for LeaderEpoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Tenure { number, ended, .. } = &*self.tenure;
        f.debug_struct("LeaderEpoch").field("number", number).field("ended", &ended.get()).finish()
    }
}
