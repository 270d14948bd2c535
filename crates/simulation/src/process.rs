//! One run of the broker's process: its core, its sockets, and its threads' work in progress.
//!
//! Each thread's loop is cut into steps, between which anything else may happen.

use broker_core::{Broker, Fetch, Fetched, Persistence, PersistenceError};
use fastrand::Rng;
use segment_store::{Batch, Error, Snapshot};

use crate::chance::Chance;
use crate::disk::is_segment;
use crate::machine::{Machine, Store};
use crate::plan::Plan;
use crate::report::{Count, Report, note};
use crate::socket::Socket;

pub(crate) struct Process {
    pub(crate) broker: Broker,
    pub(crate) store: Store,
    pub(crate) sockets: Vec<Socket>,
    /// Under a `sync` interval: whether batches may be waiting for the next sync.
    pub(crate) is_unsynced: bool,
    /// Whether clients may read the acknowledgements of unsynced batches.
    pub(crate) is_heard_early: bool,
    /// The size of the last snapshot that the store was given.
    pub(crate) snapshot_bytes: u64,
    pub(crate) used_percent: u64,
    has_sync_interval: bool,
    commit: Option<Commit>,
    fetches: Vec<Fetch>,
    fetched: Vec<Fetched>,
    snapshot: Option<Snapshot>,
}

enum Commit {
    Taken(Batch),
    Synced(Batch),
}

/// A failure of the store, which ends the process.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) error: PersistenceError,
    pub(crate) during: Count,
}

pub(crate) type StoreResult<T> = Result<T, Failure>;

impl Failure {
    pub(crate) fn during(during: Count) -> impl Fn(PersistenceError) -> Self {
        move |error| Self { error, during }
    }

    /// Counts a failed write, sync or growth of a segment as `in_segment`, else as `elsewhere`.
    fn by_file(in_segment: Count, elsewhere: Count) -> impl Fn(PersistenceError) -> Self {
        move |error| {
            let is_in_segment = matches!(&error, PersistenceError::Store(cause) if matches!(
                cause.downcast_ref(),
                Some(Error::Io { action: "write" | "sync" | "grow", path, .. })
                    if is_segment(path)
            ));
            Self { error, during: if is_in_segment { in_segment } else { elsewhere } }
        }
    }
}

impl Process {
    pub(crate) fn start(machine: &Machine, plan: &Plan, report: &Report) -> StoreResult<Self> {
        let failed = Failure::during(Count::StruckRecoveries);
        let (now, wall) = (report.now(), machine.clock.at(report.now_ms));
        let store = machine.open_store(plan).map_err(&failed)?;
        let replay = store.replay_for(&plan.settings).map_err(&failed)?;
        let broker =
            Broker::resume(replay, &store, plan.settings.clone(), now, wall).map_err(&failed)?;
        Ok(Self {
            broker,
            store,
            sockets: Vec::new(),
            is_unsynced: false,
            is_heard_early: false,
            snapshot_bytes: 0,
            used_percent: 0,
            has_sync_interval: plan.has_sync_interval,
            commit: None,
            fetches: Vec::new(),
            fetched: Vec::new(),
            snapshot: None,
        })
    }

    /// Whether everything sent to the broker has been read and committed.
    pub(crate) fn has_written_all(&self) -> bool {
        !self.is_ahead()
            && !self.sockets.iter().any(|socket| socket.link.borrow().to_broker.has_bytes())
    }

    pub(crate) fn sync(&mut self) -> StoreResult<()> {
        self.store.sync().map_err(Failure::during(Count::StruckCommits))?;
        self.is_unsynced = false;
        Ok(())
    }

    /// Whether the broker has records that it does not yet know to be durable.
    pub(crate) fn is_ahead(&self) -> bool {
        self.is_committing() || self.broker.has_batch()
    }

    pub(crate) fn is_committing(&self) -> bool {
        self.commit.is_some()
    }

    /// Takes a batch, writes it, or reports it durable. Returns whether there was work.
    pub(crate) fn step_commit(&mut self, report: &mut Report) -> StoreResult<bool> {
        self.commit = match self.commit.take() {
            None => {
                let batch = self.broker.has_batch().then(|| self.broker.poll_batch()).flatten();
                let Some(batch) = batch else { return Ok(false) };
                note!(report, "broker takes {batch:?}");
                Some(Commit::Taken(batch))
            }
            Some(Commit::Taken(batch)) => {
                let failed = Failure::by_file(Count::StruckCommits, Count::StruckRotations);
                match self.store.commit(&batch) {
                    Err(PersistenceError::Full) => {
                        note!(report, "disk has no room for the batch");
                        self.commit = Some(Commit::Taken(batch));
                        return Ok(false);
                    }
                    outcome => outcome.map_err(failed)?,
                }
                note!(report, "disk has committed up to {}", batch.next_offset());
                self.is_unsynced = self.has_sync_interval;
                Some(Commit::Synced(batch))
            }
            Some(Commit::Synced(batch)) => {
                note!(report, "broker learns that it is durable up to {}", batch.next_offset());
                report.count(Count::Commits);
                self.broker.handle_durable(batch);
                None
            }
        };
        Ok(true)
    }

    /// Runs a random pending read, or reports a result. Returns whether there was work.
    pub(crate) fn step_fetch(&mut self, rng: &mut Rng, report: &mut Report) -> StoreResult<bool> {
        self.fetches.extend(std::iter::from_fn(|| self.broker.poll_fetch()));
        if (self.fetches.is_empty() || rng.bool())
            && let Some(fetched) = rng.take_any(&mut self.fetched)
        {
            note!(report, "broker gets the result of a read");
            report.count(Count::Fetches);
            self.broker.handle_fetched(fetched, report.now());
        } else if let Some(fetch) = rng.take_any(&mut self.fetches) {
            note!(report, "disk runs {fetch:?}");
            self.fetched.push(fetch.run(&self.store).map_err(Failure::during(Count::StruckReads))?);
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    pub(crate) fn has_snapshot(&mut self) -> bool {
        self.snapshot = self.broker.poll_snapshot().or(self.snapshot.take());
        self.snapshot.is_some()
    }

    /// Frees the log before the newest snapshot. Returns whether a snapshot was waiting.
    pub(crate) fn reclaim(&mut self, report: &mut Report) -> StoreResult<bool> {
        let Some(snapshot) = self.broker.poll_snapshot().or(self.snapshot.take()) else {
            return Ok(false);
        };
        note!(report, "disk reclaims behind the snapshot at {:?}", snapshot.records());
        let failed = Failure::by_file(Count::StruckCompactions, Count::StruckSnapshots);
        self.store.reclaim(&snapshot).map_err(failed)?;
        self.snapshot_bytes = snapshot.len_bytes();
        report.count(Count::Reclaims);
        self.maintain(report).map(|()| true)
    }

    pub(crate) fn maintain(&mut self, report: &mut Report) -> StoreResult<()> {
        if let Some(space) = self.store.maintain().map_err(Failure::during(Count::StruckUpkeep))? {
            note!(report, "broker measures {space:?}");
            self.used_percent =
                space.used_bytes * 100 / space.used_bytes.saturating_add(space.room_bytes).max(1);
            self.broker.handle_space(space);
        }
        Ok(())
    }

    /// Runs the socket at `index`. Returns whether it had work.
    pub(crate) fn turn_socket(&mut self, index: usize, rng: &mut Rng, report: &mut Report) -> bool {
        while let Some(ready) = self.broker.poll_ready() {
            self.sockets.iter_mut().for_each(|socket| socket.is_woken |= socket.id == ready);
        }
        let has_work = self.sockets[index].has_work();
        if has_work && !self.sockets[index].turn(&mut self.broker, rng, report) {
            self.sockets.remove(index);
        }
        has_work
    }

    pub(crate) fn turn_sockets(&mut self, rng: &mut Rng, report: &mut Report) -> bool {
        let indices = (0..self.sockets.len()).rev();
        indices.fold(false, |any, index| any | self.turn_socket(index, rng, report))
    }

    /// Stops as on SIGTERM.
    pub(crate) fn stop(&mut self, rng: &mut Rng, report: &mut Report) -> StoreResult<()> {
        self.broker.stop(report.now());
        while self.turn_sockets(rng, report) | self.step_commit(report)? {}
        if self.is_committing() {
            return Err(Failure { error: PersistenceError::Full, during: Count::StruckStops });
        }
        self.store.close().map_err(Failure::during(Count::StruckStops))?;
        self.is_unsynced = false;
        Ok(())
    }
}
