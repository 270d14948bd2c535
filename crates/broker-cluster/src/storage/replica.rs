//! This node's copy of the store, and the files that may replace it.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use segment_store::disk::{Disk, File};
use segment_store::{Backup, Batch, Log, Offset, Options, Snapshot, Space};

use super::{Closable, FOLDER, StoreResult, Volume};
use crate::Error;
use crate::raft::Checkpoint;

/// So long that in practice only checkpoints sync the store.
const SYNC_INTERVAL: Duration = Duration::from_secs(3600);

/// An incoming file is synced this often, so that no one sync holds up the disk for long.
const SYNC_STEP_BYTES: u64 = 8 << 20;

pub(crate) struct Replica {
    pub(super) closable: Closable,
    volume: Volume,
    options: Options,
    /// What a checkpoint would record now.
    applied: Mutex<Checkpoint>,
    reclaimable: Mutex<Option<Snapshot>>,
    maintaining: Mutex<()>,
    /// Copies of the store's next offset and space, for callers that must not block.
    next: AtomicU64,
    space: Mutex<Space>,
    appending_since: Mutex<Option<Instant>>,
    /// When the store was last opened or appended to.
    changed_at: Mutex<Instant>,
    /// Another node's later replay start, adopted to get past damage in this store.
    skipped_to: AtomicU64,
    is_damaged: AtomicBool,
}

/// Writes a snapshot's files, one after the other.
pub(crate) struct Incoming {
    /// The disk's free space before the first file.
    pub(crate) free_bytes: u64,
    disk: Arc<dyn Disk>,
    dir: PathBuf,
    file: Option<Box<dyn File>>,
    position: u64,
    unsynced_bytes: u64,
}

impl Replica {
    /// The store stays closed until [`Self::replace`] is called.
    pub(super) fn new(volume: Volume, mut options: Options, applied: Checkpoint) -> Self {
        options.sync_interval = Some(SYNC_INTERVAL);
        Self {
            closable: Closable(RwLock::new(None)),
            volume,
            options,
            applied: Mutex::new(applied),
            reclaimable: Mutex::default(),
            maintaining: Mutex::default(),
            appending_since: Mutex::default(),
            changed_at: Mutex::new(Instant::now()),
            skipped_to: AtomicU64::new(0),
            is_damaged: AtomicBool::new(false),
            next: AtomicU64::new(0),
            space: Mutex::new(Space::new(0, u64::MAX)),
        }
    }

    pub(super) fn open(&self) -> Result<Log, Error> {
        Ok((self.volume.open_log)(&self.volume.dir, self.options.clone())?)
    }

    /// Closes the store and puts another in its place. Other calls block meanwhile.
    pub(super) fn replace(&self, open: impl FnOnce() -> Result<Log, Error>) -> Result<(), Error> {
        let _no_reclaim = self.maintaining.lock();
        let mut closable = self.closable.0.write();
        (*closable, *self.reclaimable.lock()) = (None, None);
        self.next.store(closable.insert(open()?).next_offset().get(), Ordering::Relaxed);
        self.is_damaged.store(false, Ordering::Relaxed);
        *self.changed_at.lock() = Instant::now();
        Ok(())
    }

    pub(crate) fn with<T>(&self, work: impl FnOnce(&Log) -> StoreResult<T>) -> Result<T, Error> {
        self.closable.with(work)
    }

    pub(crate) fn next_offset(&self) -> Offset {
        Offset::new(self.next.load(Ordering::Relaxed))
    }

    pub(crate) fn replay_start(&self) -> Result<Offset, Error> {
        let skipped_to = Offset::new(self.skipped_to.load(Ordering::Relaxed));
        self.with(|log| Ok(log.replay_start().max(skipped_to)))
    }

    pub(crate) fn skip_replay_to(&self, snapshot_start: Offset) {
        self.skipped_to.fetch_max(snapshot_start.get(), Ordering::Relaxed);
    }

    pub(crate) fn is_damaged(&self) -> bool {
        self.is_damaged.load(Ordering::Relaxed)
    }

    pub(crate) fn note_damage(&self) -> bool {
        !self.is_damaged.swap(true, Ordering::Relaxed)
    }

    pub(crate) fn space(&self) -> Space {
        *self.space.lock()
    }

    pub(crate) fn applied(&self) -> Checkpoint {
        self.applied.lock().clone()
    }

    pub(super) fn set_applied(&self, applied: Checkpoint) {
        *self.applied.lock() = applied;
    }

    /// Appends a committed batch, unless the store has it already.
    pub(super) fn append(&self, batch: &Batch) -> Result<(), Error> {
        let (store, expected) = (self.next_offset(), batch.first_offset());
        if batch.next_offset() <= store {
            return Ok(());
        }
        if store != expected {
            return Err(Error::Diverged { store, expected });
        }
        *self.appending_since.lock() = Some(Instant::now());
        self.with(|log| log.append(batch))?;
        *self.appending_since.lock() = None;
        *self.changed_at.lock() = Instant::now();
        self.next.store(batch.next_offset().get(), Ordering::Relaxed);
        Ok(())
    }

    /// The newest record in the store is at least this old.
    pub(crate) fn quiet_for(&self) -> Duration {
        self.changed_at.lock().elapsed()
    }

    /// Whether an append has hung. openraft would go on leading, with nothing acknowledged.
    pub(crate) fn is_stalled(&self, limit: Duration) -> bool {
        self.appending_since.lock().is_some_and(|since| since.elapsed() > limit)
    }

    /// Reclaiming can take seconds, so it is left to [`Self::maintain`].
    pub(super) fn reclaim_soon(&self, snapshot: Snapshot) {
        *self.reclaimable.lock() = Some(snapshot);
    }

    pub(crate) fn maintain(&self) -> Result<Space, Error> {
        let _alone = self.maintaining.lock();
        let reclaimable = self.reclaimable.lock().take();
        let space = self.with(|log| {
            match reclaimable.map(|snapshot| log.reclaim(&snapshot)) {
                // A store that is ahead of its checkpoint may have a newer snapshot.
                None | Some(Err(segment_store::Error::StaleSnapshot { .. })) => {}
                Some(reclaimed) => reclaimed?,
            }
            log.maintain()
        })?;
        *self.space.lock() = space;
        Ok(space)
    }

    pub(crate) fn incoming(&self) -> Result<Incoming, Error> {
        self.discard_incoming()?;
        let (disk, dir) = (Arc::clone(&self.volume.disk), self.incoming_dir());
        let free_bytes =
            disk.free_bytes(&dir).map_err(|cause| Error::io(format!("measure {dir:?}"), cause))?;
        Ok(Incoming { free_bytes, disk, dir, file: None, position: 0, unsynced_bytes: 0 })
    }

    pub(crate) fn discard_incoming(&self) -> Result<(), Error> {
        self.clear_incoming("empty", |disk, from, _| disk.remove(from))
    }

    /// Moves the incoming files over the store's. Opening it then removes what is left of the old
    /// store, which the new manifest does not list. This is safe to repeat after a crash.
    pub(super) fn adopt_incoming(&self) -> Result<(), Error> {
        self.clear_incoming("move the files of", |disk, from, to| disk.rename(from, to))
    }

    fn clear_incoming(
        &self,
        action: &str,
        clear: impl Fn(&dyn Disk, &Path, &Path) -> io::Result<()>,
    ) -> Result<(), Error> {
        let (Volume { disk, dir, .. }, incoming) = (&self.volume, self.incoming_dir());
        let work = || {
            disk.create_dir(&incoming)?;
            for name in disk.list(&incoming)? {
                clear(&**disk, &incoming.join(&name), &dir.join(&name))?;
            }
            disk.sync_dir(dir)?;
            disk.sync_dir(&incoming)
        };
        work().map_err(|cause| Error::io(format!("{action} {incoming:?}"), cause))
    }

    fn incoming_dir(&self) -> PathBuf {
        self.volume.dir.join(FOLDER).join("incoming")
    }
}

impl Incoming {
    pub(crate) fn start_file(&mut self, name: &str) -> io::Result<()> {
        let is_plain = name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'.')
            && name.contains('.');
        if !is_plain {
            return Err(io::Error::other(format!("{name:?} is not a file of a store")));
        }
        self.sync_file()?;
        (self.file, self.position) = (Some(self.disk.create(&self.dir.join(name))?), 0);
        Ok(())
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let file =
            self.file.as_ref().ok_or_else(|| io::Error::other("bytes came before a name"))?;
        file.write_at(bytes, self.position)?;
        self.position += bytes.len() as u64;
        self.unsynced_bytes += bytes.len() as u64;
        if self.unsynced_bytes >= SYNC_STEP_BYTES { self.sync_file() } else { Ok(()) }
    }

    pub(crate) fn finish(&mut self) -> io::Result<()> {
        self.sync_file()?;
        self.disk.sync_dir(&self.dir)
    }

    fn sync_file(&mut self) -> io::Result<()> {
        self.unsynced_bytes = 0;
        self.file.iter().try_for_each(|file| file.sync())
    }

    /// Copies every file of a store that is open in this process.
    pub(super) fn copy(mut self, backup: Backup) -> Result<(), Error> {
        let (mut buffer, action) = (vec![0; 64 << 10], format!("fill {:?}", self.dir));
        let work = || {
            for file in backup {
                let mut file = file?;
                self.start_file(file.name())?;
                while let count @ 1.. = file.read(&mut buffer)? {
                    self.write(&buffer[..count])?;
                }
            }
            self.finish()
        };
        work().map_err(|cause| Error::io(action, cause))
    }
}
