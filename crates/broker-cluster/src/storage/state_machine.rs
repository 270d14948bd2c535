//! The Raft state machine: it applies committed entries by appending their batches to the store.
//!
//! A write is *void*, and ignored, unless it belongs to the open leader epoch and starts where the
//! store ends. That follows from the entries alone, so all nodes agree. A new leader's first entry
//! is blank and closes the epoch.
//!
//! A leader has one part under way at a time, and ends its epoch if that part is void. So a second
//! void part in one epoch proves that this node's log differs from the leader's.

use std::mem;
use std::sync::Arc;

use openraft::storage::RaftStateMachine;
use openraft::{EntryPayload, RaftSnapshotBuilder, Snapshot, SnapshotMeta};
use segment_store::{Batch, Log, Offset};

use super::Storage;
use super::write::{self, Write};
use crate::raft::{
    Checkpoint, Command, Entry, Files, Image, LogId, Member, Membership, Outcome, StorageError,
    Types,
};
use crate::{Error, NodeId};

pub(crate) struct StateMachine {
    storage: Arc<Storage>,
    applier: Applier,
}

#[derive(Default)]
struct Applier {
    applied: Checkpoint,
    /// The parts so far of a write that has more to come.
    parts: Vec<u8>,
    spare: Option<Batch>,
    /// The leader epoch of the last void part.
    voided: Option<u64>,
}

impl StateMachine {
    pub(crate) fn new(storage: Arc<Storage>) -> Self {
        let applier = Applier { applied: storage.replica.applied(), ..Applier::default() };
        Self { storage, applier }
    }
}

impl Applier {
    fn apply(&mut self, storage: &Storage, entry: Entry) -> Result<Outcome, Error> {
        let mut counts = true;
        match entry.payload {
            EntryPayload::Blank => self.open(None),
            EntryPayload::Normal(Command::Open) => self.open(Some(entry.log_id.index)),
            EntryPayload::Membership(members) => {
                self.applied.membership = Membership::new(Some(entry.log_id), members);
            }
            EntryPayload::Normal(Command::Part { epoch, is_last, bytes }) => {
                if self.applied.epoch != Some(epoch) {
                    counts = false;
                } else if is_last && self.parts.is_empty() {
                    counts = self.write(storage, &bytes)?;
                } else {
                    self.parts.extend_from_slice(&bytes);
                    if is_last {
                        let whole = mem::take(&mut self.parts);
                        counts = self.write(storage, &whole)?;
                    }
                }
                if !counts && self.voided.replace(epoch) == Some(epoch) {
                    return Err(Error::Forked);
                }
            }
        }
        self.applied.last = Some(entry.log_id);
        if self.parts.is_empty() {
            storage.replica.set_applied(self.applied.clone());
        }
        Ok(if counts { Outcome::Applied { next: self.applied.next } } else { Outcome::Void })
    }

    fn open(&mut self, epoch: Option<u64>) {
        (self.applied.epoch, self.parts) = (epoch, Vec::new());
    }

    /// Returns false if the write is void.
    fn write(&mut self, storage: &Storage, bytes: &[u8]) -> Result<bool, Error> {
        let batch = self.spare.get_or_insert_with(|| Batch::new(Offset::ZERO));
        let counts = match write::decode(bytes, batch).ok_or(Error::UnknownRecord)? {
            Write::Batch if batch.first_offset().get() == self.applied.next => {
                storage.replica.append(batch)?;
                self.applied.next = batch.next_offset().get();
                true
            }
            Write::Reclaim(snapshot) if snapshot.records().end.get() <= self.applied.next => {
                storage.replica.reclaim_soon(snapshot);
                true
            }
            Write::Batch | Write::Reclaim(_) => false,
        };
        batch.reset(Offset::ZERO);
        Ok(counts)
    }
}

fn snapshot_of(storage: &Arc<Storage>, checkpoint: Checkpoint) -> Snapshot<Types> {
    let storage = Arc::clone(storage);
    checkpoint.into_snapshot(Files::Live(Box::new(move || storage.replica.with(Log::backup))))
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotBuilder = Arc<Storage>;

    async fn applied_state(&mut self) -> Result<(Option<LogId>, Membership), StorageError> {
        Ok((self.applier.applied.last, self.applier.applied.membership.clone()))
    }

    async fn apply<I>(&mut self, entries: I) -> Result<Vec<Outcome>, StorageError>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let (entries, mut applier) = (Vec::from_iter(entries), mem::take(&mut self.applier));
        let apply = move |storage: &Storage| {
            let outcomes = entries.into_iter().map(|entry| applier.apply(storage, entry));
            Ok((outcomes.collect::<Result<_, _>>()?, applier))
        };
        let outcomes;
        (outcomes, self.applier) = self.storage.run(apply).await?;
        Ok(outcomes)
    }

    async fn get_snapshot_builder(&mut self) -> Arc<Storage> {
        Arc::clone(&self.storage)
    }

    /// Only openraft's tests call this. A real transfer must not wait for entries to be applied.
    async fn begin_receiving_snapshot(&mut self) -> Result<Box<Image>, StorageError> {
        let files = Files::Received(self.storage.lock_incoming().await);
        Ok(Box::new(Image { checkpoint: Checkpoint::default(), files }))
    }

    async fn install_snapshot(
        &mut self,
        _: &SnapshotMeta<NodeId, Member>,
        image: Box<Image>,
    ) -> Result<(), StorageError> {
        let Image { checkpoint, files } = *image;
        self.applier = Applier { applied: checkpoint.clone(), ..Applier::default() };
        // Hold the lock until `run` records any failure, or a trim could follow a failed install.
        let (backup, _lock) = match files {
            Files::Live(backup) => (Some(backup), None),
            Files::Received(lock) => (None, Some(lock)),
        };
        let install = move |storage: &Storage| {
            if let Some(backup) = backup {
                storage.replica.incoming()?.copy(backup()?)?;
            }
            storage.install(checkpoint)
        };
        Ok(self.storage.run(install).await?)
    }

    async fn get_current_snapshot(&mut self) -> Result<Option<Snapshot<Types>>, StorageError> {
        let checkpoint = self.storage.log.state().checkpoint;
        Ok(checkpoint.last.is_some().then(|| snapshot_of(&self.storage, checkpoint)))
    }
}

impl RaftSnapshotBuilder<Types> for Arc<Storage> {
    async fn build_snapshot(&mut self) -> Result<Snapshot<Types>, StorageError> {
        Ok(snapshot_of(self, self.run(Storage::checkpoint).await?))
    }
}
