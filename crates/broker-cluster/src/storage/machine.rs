//! The state machine: committed entries in, batches appended to the store.
//!
//! Whether a write is void follows from the entries alone, so every node decides alike. A leader's
//! first entry is blank and closes the office, so no write of an earlier term counts after it.
//!
//! A leader has one part under way at a time, and leaves office if that is void. So a second void
//! part of one term of office counted on the leader, and this node's log is not the leader's.

use std::mem;
use std::sync::Arc;

use openraft::storage::RaftStateMachine;
use openraft::{EntryPayload, RaftSnapshotBuilder, Snapshot, SnapshotMeta};
use segment_store::{Batch, Log, Offset};

use super::write::{self, Write};
use super::{Checkpoint, Files, Image, Storage};
use crate::raft::{Command, Entry, LogId, Member, Membership, Outcome, StorageError, Types};
use crate::{Error, NodeId};

pub(crate) struct Machine {
    storage: Arc<Storage>,
    applier: Applier,
}

#[derive(Default)]
struct Applier {
    applied: Checkpoint,
    /// The parts so far of a write that has more to come.
    parts: Vec<u8>,
    spare: Option<Batch>,
    /// The term of office of the last part that was void.
    voided: Option<u64>,
}

pub(crate) struct Checkpointer(Arc<Storage>);

impl Machine {
    pub(crate) fn new(storage: Arc<Storage>) -> Self {
        let applier = Applier { applied: storage.replica.settled(), ..Applier::default() };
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
            EntryPayload::Normal(Command::Part { office, is_last, bytes }) => {
                if self.applied.office != Some(office) {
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
                if !counts && self.voided.replace(office) == Some(office) {
                    return Err(Error::Forked);
                }
            }
        }
        self.applied.last = Some(entry.log_id);
        if self.parts.is_empty() {
            storage.replica.settle(self.applied.clone());
        }
        Ok(if counts { Outcome::Applied { next: self.applied.next } } else { Outcome::Void })
    }

    fn open(&mut self, office: Option<u64>) {
        (self.applied.office, self.parts) = (office, Vec::new());
    }

    /// Returns whether the write counts.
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
    let (meta, files) = (checkpoint.meta(), Files::Live(Arc::clone(storage)));
    Snapshot { meta, snapshot: Box::new(Image { checkpoint, files }) }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotBuilder = Checkpointer;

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

    async fn get_snapshot_builder(&mut self) -> Checkpointer {
        Checkpointer(Arc::clone(&self.storage))
    }

    /// An empty one. `transfer` does without, so as not to queue behind entries being applied.
    async fn begin_receiving_snapshot(&mut self) -> Result<Box<Image>, StorageError> {
        let files = Files::Received { _turn: self.storage.turn_to_receive().await };
        Ok(Box::new(Image { checkpoint: Checkpoint::default(), files }))
    }

    async fn install_snapshot(
        &mut self,
        _: &SnapshotMeta<NodeId, Member>,
        image: Box<Image>,
    ) -> Result<(), StorageError> {
        let Image { checkpoint, files } = *image;
        self.applier = Applier { applied: checkpoint.clone(), ..Applier::default() };
        let source = if let Files::Live(source) = &files { Some(Arc::clone(source)) } else { None };
        let install = move |storage: &Storage| {
            if let Some(source) = source {
                storage.replica.incoming()?.copy(source.replica.with(Log::backup)?)?;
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

impl RaftSnapshotBuilder<Types> for Checkpointer {
    async fn build_snapshot(&mut self) -> Result<Snapshot<Types>, StorageError> {
        let checkpoint = self.0.run(Storage::checkpoint).await?;
        Ok(snapshot_of(&self.0, checkpoint))
    }
}
