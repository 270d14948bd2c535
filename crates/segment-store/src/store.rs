//! Topics and checkpoints over a log, for programs that want a durable queue and no broker.
//!
//! Every change is a record. It is applied in memory once it is durable, by the same function that
//! applies it during replay.

mod entry;
mod group_commit;
mod messages;
mod schedule;
mod topic_queue;
mod topics;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use self::entry::Entry;
use self::group_commit::GroupCommit;
pub use self::messages::{Message, Messages};
use self::schedule::Schedule;
pub use self::topic_queue::{Checkpoint, TopicQueue};
use self::topics::Topics;
use crate::disk::Disk;
use crate::segment::frame;
use crate::{Backup, Batch, Corruption, Error, Log, Offset, Options, Result, Snapshot, Space};

/// A full log frees the records that a snapshot unpins only two snapshots later.
const SNAPSHOTS_TO_FREE: usize = 3;

/// Durable queues in one folder. Clones are cheap, and share it.
///
/// It starts no threads: now and then a call that writes also frees consumed segments before it
/// returns. The folder is closed and unlocked when the last clone, queue and iterator are dropped.
#[derive(Clone, Debug)]
pub struct Store {
    shared: Arc<Shared>,
}

/// Locks are taken in the order of the fields.
#[derive(Debug)]
struct Shared {
    /// Held from writing a snapshot until `Log::reclaim` returns, to keep snapshots in order.
    reclaiming: Mutex<()>,
    /// Held from an append until its records are applied.
    appending: Mutex<Schedule>,
    topics: Mutex<Topics>,
    appended: Condvar,
    group_commit: GroupCommit,
    /// Whether a checkpoint may have moved since an offer last tried to make room.
    may_free: AtomicBool,
    damage: Vec<Corruption>,
    log: Log,
}

impl Store {
    /// Opens the store in `dir`, creating it if need be and recovering it after a crash.
    pub fn open(dir: impl AsRef<Path>, options: Options) -> Result<Self> {
        Self::replay(Log::open(dir, options)?)
    }

    /// Like [`Store::open`], on another disk than the operating system's.
    pub fn open_on(disk: impl Disk, dir: impl AsRef<Path>, options: Options) -> Result<Self> {
        Self::replay(Log::open_on(disk, dir, options)?)
    }

    /// The queue with this name. Nothing is written until it is offered or subscribed to.
    pub fn topic(&self, name: &str) -> TopicQueue {
        TopicQueue::new(Arc::clone(&self.shared), name)
    }

    /// The names of all topics that were ever offered or subscribed to, in order.
    pub fn topics(&self) -> Vec<String> {
        self.shared.topics.lock().names().map(String::from).collect()
    }

    /// The losses found while opening. If a commit was lost, some messages may be read again.
    pub fn damage(&self) -> &[Corruption] {
        &self.shared.damage
    }

    /// Frees consumed segments now, rather than at the next automatic snapshot.
    pub fn reclaim(&self) -> Result<()> {
        let _in_order = self.shared.reclaiming.lock();
        self.shared.reclaim()
    }

    /// [`Log::maintain`]. A store needs it only with [`Options::sync_interval`], or to hold its
    /// reserve against other programs.
    pub fn maintain(&self) -> Result<Space> {
        self.shared.log.maintain()
    }

    /// [`Log::backup`]. The copy has every offer and commit that has returned.
    pub fn backup(&self) -> Result<Backup> {
        self.shared.log.backup()
    }

    /// Marks a clean stop. From then on, in every clone, writes and waits give [`Error::Closed`].
    ///
    /// Dropping the store does the same, but cannot report a failure.
    pub fn close(&self) -> Result<()> {
        let closed = self.shared.log.close();
        self.shared.wake_waiters();
        closed
    }

    fn replay(log: Log) -> Result<Self> {
        let mut topics = Topics::default();
        let (mut damage, mut foreign) = (Vec::new(), None);
        let (mut replayed_from, mut replayed_bytes) = (log.next_offset(), 0);
        log.replay(|visited| match visited {
            Ok(record) => {
                replayed_from = replayed_from.min(record.offset());
                replayed_bytes += record.as_bytes().len();
                match Entry::decode(record.body()) {
                    Some(entry) => drop(topics.apply(record.offset(), entry, !damage.is_empty())),
                    None => foreign = foreign.or(Some(record.offset())),
                }
            }
            Err(corruption) => {
                tracing::warn!(%corruption, "the store is damaged");
                damage.push(corruption);
            }
        })?;
        if let Some(offset) = foreign {
            return Err(Error::NotAStore { path: log.path().into(), offset });
        }
        let shared = Shared {
            reclaiming: Mutex::new(()),
            appending: Mutex::new(Schedule::after_replay(replayed_from, replayed_bytes)),
            topics: Mutex::new(topics),
            appended: Condvar::new(),
            group_commit: GroupCommit::default(),
            may_free: AtomicBool::new(true),
            damage,
            log,
        };
        Ok(Self { shared: Arc::new(shared) })
    }
}

impl Shared {
    /// Reclaims if need be, and refuses new messages that would use the reserve: commits need it.
    fn make_room(&self, len_bytes: usize) -> Result<()> {
        let has_room = || Ok::<_, Error>(self.log.space()?.room_bytes >= len_bytes as u64);
        if has_room()? {
            return Ok(());
        }
        let _in_order = self.reclaiming.lock();
        if self.may_free.swap(false, Ordering::Relaxed) {
            (0..SNAPSHOTS_TO_FREE).try_for_each(|_| self.reclaim())?;
        }
        if has_room()? { Ok(()) } else { Err(Error::Full { path: self.log.path().into() }) }
    }

    /// Makes `entries` durable, all or none, and applies them. Returns the offset of the first.
    fn write(&self, entries: Batch) -> Result<Offset> {
        let mut is_reclaim_due = false;
        let written = self.group_commit.submit(entries, |group| {
            let mut schedule = self.appending.lock();
            let appended = self.append(group, &mut schedule);
            self.wake_waiters();
            is_reclaim_due = appended.is_ok() && schedule.is_due(&self.log);
            appended
        });
        if is_reclaim_due
            && let Some(_in_order) = self.reclaiming.try_lock()
            && let Err(error) = self.reclaim()
        {
            // The caller's records are durable, so its write must not fail.
            tracing::warn!(%error, "consumed segments were not freed");
        }
        written
    }

    fn append(&self, group: &[Batch], schedule: &mut Schedule) -> Result<Offset> {
        let mut batch = Batch::new(self.log.next_offset());
        for record in group.iter().flat_map(Batch::records) {
            batch.push_record(record);
        }
        self.log.append(&batch)?;
        schedule.note_appended(batch.len_bytes());
        let mut topics = self.topics.lock();
        for record in batch.records() {
            let entry = Entry::decode(record.body()).expect("the store wrote this entry");
            if let Some(consumed) = topics.apply(record.offset(), entry, false) {
                self.may_free.fetch_or(!consumed.is_empty(), Ordering::Relaxed);
                schedule.note_consumed(&self.log, consumed);
            }
        }
        Ok(batch.first_offset())
    }

    /// Writes a snapshot of every topic and checkpoint in one batch, and reclaims behind it.
    fn reclaim(&self) -> Result<()> {
        let mut schedule = self.appending.lock();
        let mut batch = Batch::new(self.log.next_offset());
        let pins = self.topics.lock().write_snapshot(&mut batch);
        self.log.append(&batch)?;
        *schedule = Schedule::after_snapshot(&batch);
        drop(schedule);
        let len_bytes = batch.len_bytes() + batch.len_records() * frame::MIN_BYTES;
        let snapshot = Snapshot::new(batch.first_offset()..batch.next_offset(), pins);
        self.log.reclaim(&snapshot.with_len_bytes(len_bytes as u64))
    }

    /// Blocks until the log has grown past `end` or the deadline comes. Returns whether it grew.
    fn wait_past(&self, end: Offset, deadline: Option<Instant>) -> Result<bool> {
        let mut topics = self.topics.lock();
        while self.log.next_offset() <= end {
            self.log.check_writable()?;
            match deadline {
                Some(deadline) if self.appended.wait_until(&mut topics, deadline).timed_out() => {
                    return Ok(false);
                }
                Some(_) => {}
                None => self.appended.wait(&mut topics),
            }
        }
        Ok(true)
    }

    fn wake_waiters(&self) {
        // Taking the lock ensures that no waiter has checked the log but not yet begun to wait.
        let _topics = self.topics.lock();
        self.appended.notify_all();
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Err(error) = self.log.close() {
            tracing::warn!(%error, "the store was not closed, and will be recovered when opened");
        }
    }
}
