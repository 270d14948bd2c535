//! The Raft log, kept in a segment store of its own, which gives it checksums and crash recovery.
//!
//! Nothing is overwritten. Entries and truncations share a queue, and reading it in order rebuilds
//! the log. The newest `State` record says where to start, and is the store's snapshot.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::ops::{ControlFlow, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use openraft::storage::{LogFlushed, RaftLogStorage};
use openraft::{LogState, RaftLogReader};
use parking_lot::{Mutex, RwLock};
use segment_store::{Batch, Corruption, Log, Offset, Pins, QueueId, Snapshot, Space};

use super::record::{Record, State};
use super::{Closable, Storage};
use crate::raft::{Entry, LogId, PART_BYTES, StorageError, Types, Vote};
use crate::{Error, NodeId};

const ENTRIES: QueueId = QueueId::new(0);

/// The newest entries stay in memory, for sending and applying.
const RECENT_BYTES: u64 = 8 << 20;
const RECENT_ENTRIES: usize = 1024;

/// An entry counts for at least this much, so that a log of tiny ones has a bounded index.
const MIN_ENTRY_BYTES: u64 = 1024;

pub(crate) struct RaftLog {
    pub(super) closable: Closable,
    /// Locked for the whole of a write, so that writes reach the disk and the index in one order.
    writer: Mutex<Batch>,
    index: Mutex<Index>,
    /// The room on the disk at the last call of `maintain`.
    pub(super) room_bytes: AtomicU64,
}

#[derive(Default)]
struct Index {
    state: State,
    slots: BTreeMap<u64, Slot>,
    /// A cache of the newest entries.
    recent: VecDeque<Entry>,
    /// The total size of all entries read or appended since the log was opened.
    total_bytes: u64,
    reclaimable: Option<Snapshot>,
}

#[derive(Clone, Copy)]
struct Slot {
    id: LogId,
    offset: Offset,
    /// `total_bytes` before this entry.
    position: u64,
}

/// Entries, or as `Err` their offsets if they are not cached.
type Found = Result<Vec<Entry>, Vec<Offset>>;

#[derive(Clone)]
pub(crate) struct LogStore(pub(crate) Arc<Storage>);

impl RaftLog {
    /// Reads a log back, or starts one for `node` if it is empty.
    pub(super) fn open(log: Log, node: NodeId) -> Result<Self, Error> {
        let state = last_state(&log)?;
        let mut index = Index { state: state.clone().unwrap_or_default(), ..Index::default() };
        // Uncommit a vote for this node, or a restarted leader would lead without an election. If
        // its log had lost its tail, it would then reuse the ids of entries that followers hold.
        if let Some(vote) = &mut index.state.vote {
            vote.committed &= vote.leader_id().voted_for() != Some(node);
        }
        let live = Offset::new(index.state.live_offset)..Offset::MAX;
        scan(&log, live, |raw, record| match record {
            Record::Entry(entry) => index.push(entry.into_owned(), raw),
            Record::Truncated(from) => index.truncate(from),
            Record::State(_) => {}
        })?;
        let (closable, writer) =
            (Closable(RwLock::new(Some(log))), Mutex::new(Batch::new(Offset::ZERO)));
        let log = Self { closable, writer, index: Mutex::new(index), room_bytes: u64::MAX.into() };
        if state.is_none() {
            let mut folder = [0; 16];
            getrandom::fill(&mut folder).map_err(|e| Error::io("get random bytes", e.into()))?;
            log.change(|state| (state.node, state.folder) = (node, folder))?;
        }
        Ok(log)
    }

    pub(crate) fn state(&self) -> State {
        self.index.lock().state.clone()
    }

    pub(crate) fn last(&self) -> Option<LogId> {
        let index = self.index.lock();
        index.slots.last_key_value().map(|(_, slot)| slot.id).or(index.state.purged)
    }

    /// Makes a change of state durable, and drops the entries that it purges.
    pub(super) fn change(&self, edit: impl FnOnce(&mut State)) -> Result<(), Error> {
        let batch = &mut *self.begin()?;
        let mut state = self.state();
        edit(&mut state);
        let first_kept = state.purged.map_or(0, |purged| purged.index + 1);
        let live = self.index.lock().slots.range(first_kept..).next().map(|(_, slot)| slot.offset);
        let live = live.unwrap_or(batch.first_offset());
        state.live_offset = live.get();
        batch.push(&[], |body| Record::State(Cow::Borrowed(&state)).encode(body));
        self.closable.with(|log| log.append(batch))?;

        let index = &mut *self.index.lock();
        if state.purged != index.state.purged {
            index.slots = index.slots.split_off(&first_kept);
            index.recent.retain(|entry| entry.log_id.index >= first_kept);
            let mut pins = Pins::default();
            pins.keep_from(ENTRIES, live);
            index.reclaimable =
                Some(Snapshot::new(batch.first_offset()..batch.next_offset(), pins));
        }
        index.state = state;
        Ok(())
    }

    pub(super) fn append(&self, entries: Vec<Entry>) -> Result<(), Error> {
        let batch = &mut *self.begin()?;
        for entry in &entries {
            batch.push(&[ENTRIES], |body| Record::Entry(Cow::Borrowed(entry)).encode(body));
        }
        self.closable.with(|log| log.append(batch))?;
        let mut index = self.index.lock();
        for (entry, raw) in entries.into_iter().zip(batch.records()) {
            index.push(entry, raw);
        }
        Ok(())
    }

    pub(super) fn truncate(&self, from: u64) -> Result<(), Error> {
        let batch = &mut *self.begin()?;
        batch.push(&[ENTRIES], |body| Record::Truncated(from).encode(body));
        self.closable.with(|log| log.append(batch))?;
        self.index.lock().truncate(from);
        Ok(())
    }

    fn begin(&self) -> Result<parking_lot::MutexGuard<'_, Batch>, Error> {
        let mut batch = self.writer.lock();
        batch.reset(self.closable.with(|log| Ok(log.next_offset()))?);
        Ok(batch)
    }

    /// About `max_bytes` of the entries in `range`.
    fn find(&self, range: impl RangeBounds<u64>, max_bytes: u64) -> Found {
        let index = self.index.lock();
        let slots = index.slots.range((range.start_bound(), std::ops::Bound::Unbounded));
        let mut slots =
            slots.take_while(|(at, _)| range.contains(*at)).map(|(_, slot)| slot).peekable();
        let Some(&&first) = slots.peek() else { return Ok(Vec::new()) };
        let slots = slots.take_while(|slot| slot.position - first.position < max_bytes);
        match index.recent.binary_search_by_key(&first.id.index, |entry| entry.log_id.index) {
            Ok(start) => Ok(index.recent.range(start..).take(slots.count()).cloned().collect()),
            Err(_) => Err(slots.map(|slot| slot.offset).collect()),
        }
    }

    /// The entries at `offsets`, or none at all if some have been trimmed since they were found.
    fn read(&self, offsets: &[Offset]) -> Result<Vec<Entry>, Error> {
        let (Some(first), Some(last)) = (offsets.first(), offsets.last()) else {
            return Ok(Vec::new());
        };
        let mut entries = Vec::with_capacity(offsets.len());
        self.closable.with(|log| {
            Ok(scan(log, *first..last.next(), |raw, record| {
                if let Record::Entry(entry) = record
                    && offsets.binary_search(&raw.offset()).is_ok()
                {
                    entries.push(entry.into_owned());
                }
            }))
        })??;
        Ok(if entries.len() == offsets.len() { entries } else { Vec::new() })
    }

    /// The size of the entries after the index `entry`, or of all of them.
    pub(crate) fn bytes_after(&self, entry: Option<u64>) -> u64 {
        let index = self.index.lock();
        let first = index.slots.range(entry.map_or(0, |entry| entry + 1)..).next();
        first.map_or(0, |(_, slot)| index.total_bytes - slot.position)
    }

    /// The last entry that can be trimmed if the newest `bytes` are to stay.
    pub(crate) fn last_outside(&self, bytes: u64) -> Option<u64> {
        let index = self.index.lock();
        let old =
            index.slots.iter().take_while(|(_, slot)| index.total_bytes - slot.position > bytes);
        old.last().map(|(at, _)| *at)
    }

    /// Frees what has been trimmed. Returns how full the disk is, and the size of a segment.
    pub(crate) fn maintain(&self) -> Result<(Space, u64), Error> {
        let reclaimable = self.index.lock().reclaimable.take();
        self.closable.with(|log| {
            reclaimable.iter().try_for_each(|snapshot| log.reclaim(snapshot))?;
            let space = log.maintain()?;
            self.room_bytes.store(space.room_bytes, Ordering::Relaxed);
            Ok((space, log.segment_max_bytes()))
        })
    }
}

/// The newest state. Damage after it is an error, since it may hide a newer vote.
fn last_state(log: &Log) -> Result<Option<State>, Error> {
    let (mut state, mut damage, mut is_unknown) = (None, None::<Corruption>, false);
    log.replay(|found| match found {
        Ok(raw) if raw.queues().next().is_some() => {}
        Ok(raw) => match Record::decode(raw.body()) {
            Ok(Record::State(newer)) => (state, damage) = (Some(newer.into_owned()), None),
            _ => is_unknown = true,
        },
        Err(lost) => damage = Some(lost),
    })?;
    if is_unknown {
        return Err(Error::UnknownRecord);
    }
    damage.map_or(Ok(state), |lost| Err(Error::Damaged(lost)))
}

fn scan(
    log: &Log,
    range: std::ops::Range<Offset>,
    mut visit: impl FnMut(segment_store::Record<'_>, Record<'static>),
) -> Result<(), Error> {
    let mut outcome = Ok(());
    log.read(&[ENTRIES], range, |found| {
        let raw = found.map_err(Error::Damaged);
        outcome = raw.and_then(|raw| Record::decode(raw.body()).map(|record| visit(raw, record)));
        if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    outcome
}

impl Index {
    fn push(&mut self, entry: Entry, raw: segment_store::Record<'_>) {
        let (id, position) = (entry.log_id, self.total_bytes);
        if self.slots.last_key_value().is_some_and(|(last, _)| *last >= id.index) {
            self.truncate(id.index);
        }
        self.slots.insert(id.index, Slot { id, offset: raw.offset(), position });
        self.total_bytes += MIN_ENTRY_BYTES.max(raw.body().len() as u64);
        self.recent.push_back(entry);
        while let Some(oldest) = self.recent.front()
            && (self.recent.len() > RECENT_ENTRIES
                || position - self.slots[&oldest.log_id.index].position > RECENT_BYTES)
        {
            self.recent.pop_front();
        }
    }

    fn truncate(&mut self, from: u64) {
        self.slots.split_off(&from);
        self.recent.retain(|entry| entry.log_id.index < from);
    }
}

impl LogStore {
    async fn entries(&self, found: Found) -> Result<Vec<Entry>, Error> {
        match found {
            Ok(entries) => Ok(entries),
            Err(offsets) => self.0.run(move |storage| storage.log.read(&offsets)).await,
        }
    }
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64> + Send>(
        &mut self,
        range: R,
    ) -> Result<Vec<Entry>, StorageError> {
        Ok(self.entries(self.0.log.find(range, u64::MAX)).await?)
    }

    async fn limited_get_log_entries(
        &mut self,
        start: u64,
        end: u64,
    ) -> Result<Vec<Entry>, StorageError> {
        Ok(self.entries(self.0.log.find(start..end, PART_BYTES as u64)).await?)
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> Result<LogState<Types>, StorageError> {
        let log = &self.0.log;
        Ok(LogState { last_purged_log_id: log.state().purged, last_log_id: log.last() })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> Result<(), StorageError> {
        let vote = Some(*vote);
        Ok(self.0.run(move |storage| storage.log.change(|state| state.vote = vote)).await?)
    }

    async fn read_vote(&mut self) -> Result<Option<Vote>, StorageError> {
        Ok(self.0.log.state().vote)
    }

    /// openraft does nothing until the callback, so returning before the sync would gain nothing.
    async fn append<I: IntoIterator<Item = Entry> + Send>(
        &mut self,
        entries: I,
        flushed: LogFlushed<Types>,
    ) -> Result<(), StorageError> {
        let entries = Vec::from_iter(entries);
        self.0.run(move |storage| storage.log.append(entries)).await?;
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, from: LogId) -> Result<(), StorageError> {
        Ok(self.0.run(move |storage| storage.log.truncate(from.index)).await?)
    }

    async fn purge(&mut self, last: LogId) -> Result<(), StorageError> {
        self.0.wait_for_installation(last).await;
        Ok(self.0.run(move |storage| storage.log.change(|state| state.purged = Some(last))).await?)
    }
}
