//! The write-ahead log: one writer, any number of readers and a reclaimer, each with its own state.
//!
//! They share only the catalog. Locks are taken in the order reclaimer, writer, catalog.

mod backup;
mod catalog;
mod plan;
mod reclaim;
mod recovery;
mod replay;
mod rewrite;
mod space;
mod view;
mod writer;

use std::ops::{ControlFlow, Range};
use std::path::{self, Path};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use self::catalog::Catalog;
use self::plan::Planner;
pub(crate) use self::recovery::find_end;
pub use self::replay::ReplayCursor;
use self::space::Budget;
pub use self::space::Space;
use self::writer::Writer;
use crate::disk::{Disk, OsDisk};
use crate::folder::Folder;
use crate::{Backup, Batch, Corruption, Error, Offset, QueueId, Record, Result, Snapshot, segment};

/// Half of the largest segment file, so that any batch fits after what the segment already holds.
pub(crate) const MAX_BATCH_BYTES: u64 = segment::MAX_BYTES / 2;

/// How often [`Log::maintain`] is expected.
const MAINTENANCE_PERIOD: Duration = Duration::from_millis(250);

/// How a log is laid out. It may differ from one opening to the next.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// A segment is sealed once it and its index reach this size: 64 MiB by default, 2 GiB at most.
    ///
    /// It is lowered to a sixteenth of the space that the log can have.
    pub segment_max_bytes: u64,
    /// The most that the folder's files may take together, the reserve included. At least 1 MiB.
    pub max_bytes: Option<u64>,
    /// The free space that the log leaves on its file system, for other programs. Unless set, it is
    /// a tenth of the file system, 2 GiB at most, and at most half of what the log could have.
    pub min_free_bytes: Option<u64>,
    /// If set, an append does not wait for a sync, and a power cut may lose the batches of the last
    /// interval. While appends pause, that bound holds only if [`Log::maintain`] is called.
    pub sync_interval: Option<Duration>,
}

/// A durable sequence of records in one folder, which it locks until it is dropped.
///
/// It starts no threads. Share it between those that append, read and reclaim.
#[derive(derive_more::Debug)]
#[debug("Log {{ path: {:?}, next: {:?} }}", self.path(), self.next_offset())]
pub struct Log {
    catalog: Catalog,
    writer: Mutex<Writer>,
    /// Locked for the whole of a reclaim.
    reclaimer: Mutex<Planner>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            segment_max_bytes: 64 << 20,
            max_bytes: None,
            min_free_bytes: None,
            sync_interval: None,
        }
    }
}

impl Log {
    /// Opens the log in `dir`, creating it if need be and recovering it if it was not closed.
    ///
    /// Every record that it then shows is durable.
    pub fn open(dir: impl AsRef<Path>, options: Options) -> Result<Self> {
        // Files are opened long after this, when the working directory may be another.
        let dir = path::absolute(&dir).map_err(|e| Error::io("find", dir.as_ref(), e))?;
        Self::open_on(OsDisk::WRITABLE, dir, options)
    }

    /// Like [`Log::open`], on another disk than the operating system's.
    pub fn open_on(disk: impl Disk, dir: impl AsRef<Path>, options: Options) -> Result<Self> {
        let budget = Budget::new(&options)?;
        let folder = Folder::lock(Arc::new(disk), dir.as_ref())?;
        let manifest = recovery::recover(&folder, &budget)?;
        let catalog = Catalog::new(folder, manifest, budget, options.sync_interval);
        Ok(Self { catalog, writer: Mutex::default(), reclaimer: Mutex::default() })
    }

    /// The offset that the next record appended will get. Every record below it can be read.
    pub fn next_offset(&self) -> Offset {
        self.catalog.view().next
    }

    /// Appends a batch, all or nothing, and returns once it is synced and can be read.
    ///
    /// The batch must start at [`Log::next_offset`]. An empty one writes nothing. With a
    /// [`Options::sync_interval`], it waits for a sync only if one is overdue.
    ///
    /// # Errors
    ///
    /// [`Error::Full`] comes only once the reserve is spent too, and leaves the log as it was.
    /// After [`Error::Io`] the batch may or may not be there at the next opening, and until then
    /// every write gives [`Error::Poisoned`].
    pub fn append(&self, batch: &Batch) -> Result<()> {
        self.writer.lock().append(&self.catalog, batch)
    }

    /// Visits every record from the replay start to the end, in order, with or without queues.
    ///
    /// The replay start is the beginning of the log, or of a snapshot given to [`Log::reclaim`].
    pub fn replay(&self, mut visit: impl FnMut(Result<Record<'_>, Corruption>)) -> Result<()> {
        let view = self.catalog.view();
        ReplayCursor::at(view.replay.start).advance(&view, &self.catalog.folder, |found| {
            visit(found);
            ControlFlow::Continue(())
        })
    }

    /// Where [`Log::replay`] would begin.
    pub fn replay_start(&self) -> Offset {
        self.catalog.view().replay.start
    }

    /// Replays from `cursor` until `visit` breaks, and moves the cursor past what was visited.
    ///
    /// Returns false, having visited nothing, if the cursor is before [`Log::replay_start`].
    pub fn replay_from(
        &self,
        cursor: &mut ReplayCursor,
        visit: impl FnMut(Result<Record<'_>, Corruption>) -> ControlFlow<()>,
    ) -> Result<bool> {
        let view = self.catalog.view();
        if cursor.next() < view.replay.start {
            return Ok(false);
        }
        cursor.advance(&view, &self.catalog.folder, visit).map(|()| true)
    }

    /// Visits the records in `range` that name any of `queues`, in order and once each.
    ///
    /// It never waits for an append or a reclaim, and skips reclaimed records. A lost record whose
    /// queues are unknown is reported whatever `queues` are.
    pub fn read(
        &self,
        queues: &[QueueId],
        range: Range<Offset>,
        mut visit: impl FnMut(Result<Record<'_>, Corruption>) -> ControlFlow<()>,
    ) -> Result<()> {
        if queues.is_empty() || range.is_empty() {
            return Ok(());
        }
        let view = self.catalog.view();
        for segment in view.sealed_from(range.start) {
            if segment.extent.offsets.start >= range.end
                || segment.read(&self.catalog.folder, queues, &range, &mut visit)?.is_break()
            {
                return Ok(());
            }
        }
        if let Some(open) = &view.open {
            let _ = open.read(queues, &range, &mut visit);
        }
        Ok(())
    }

    /// Copies `part` of the [bytes](Record::as_bytes) of the record at `offset`, which names `queue`.
    /// Gives none if there is no such record or part.
    ///
    /// It reads only that part, so it cannot verify the record's checksum. Compute your own
    /// checksum in a [`Log::read`] first, and check the parts against that.
    pub fn read_part(
        &self,
        queue: QueueId,
        offset: Offset,
        part: Range<usize>,
    ) -> Result<Option<Vec<u8>>> {
        let view = self.catalog.view();
        match view.sealed_from(offset).first() {
            Some(segment) => segment.read_part(&self.catalog.folder, queue, offset, &part),
            None => Ok(view.open.as_ref().and_then(|open| open.read_part(queue, offset, &part))),
        }
    }

    /// Records a snapshot whose records are durable, and frees the space that is no longer needed.
    ///
    /// The replay start advances to an earlier snapshot once this one shares no segment with it, so
    /// that the state is always in two files. Before the replay start, only what this snapshot pins
    /// is sure to stay. Appends and reads go on meanwhile.
    ///
    /// When the log is nearly full, each snapshot seals a segment, so what one snapshot does not
    /// pin is freed two snapshots later. Without room for two more of [this
    /// size](Snapshot::with_len_bytes), the replay start advances to this one at once. Lack of
    /// space is no error: it frees what it can.
    pub fn reclaim(&self, snapshot: &Snapshot) -> Result<()> {
        reclaim::reclaim(&self.catalog, &mut self.reclaimer.lock(), snapshot)
    }

    /// Does the background work that appends should not wait for, and says how full the log is.
    ///
    /// It syncs if a sync is due, finishes sealing a segment, and refills the reserve.
    ///
    /// Call it about four times a second. In an idle log it writes nothing.
    pub fn maintain(&self) -> Result<Space> {
        let catalog = &self.catalog;
        catalog.check_writable()?;
        catalog.sync_if_due(MAINTENANCE_PERIOD)?;
        catalog.finish_sealing();
        catalog.free_released()?;
        let space = catalog.space()?;
        if !catalog.budget.claim_reserve(&catalog.folder, space)? {
            catalog.make_room()?;
            catalog.budget.claim_reserve(&catalog.folder, space)?;
        }
        Ok(space)
    }

    /// Starts a copy of the log as it is now. All else goes on while the copy is read.
    ///
    /// Reclaimed files are kept until the backup has copied them, unless their space is needed.
    /// Then reading fails with [`Error::BackupOvertaken`] as its cause. It also fails once the log
    /// is dropped.
    ///
    /// ```
    /// # use std::{fs, io};
    /// # use segment_store::{Log, Options};
    /// # let (dir, copy) = (tempfile::tempdir()?, tempfile::tempdir()?);
    /// let log = Log::open(&dir, Options::default())?;
    /// for file in log.backup()? {
    ///     let mut file = file?;
    ///     let mut target = fs::File::create(copy.path().join(file.name()))?;
    ///     io::copy(&mut file, &mut target)?;
    /// }
    /// assert_eq!(Log::open(&copy, Options::default())?.next_offset(), log.next_offset());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn backup(&self) -> Result<Backup> {
        backup::start(&self.catalog)
    }

    /// Makes every batch durable now, whatever [`Options::sync_interval`] is.
    pub fn sync(&self) -> Result<()> {
        self.catalog.sync().map(drop)
    }

    /// [`Options::segment_max_bytes`], or less where space is short. It can grow as space appears.
    pub fn segment_max_bytes(&self) -> u64 {
        self.catalog.budget.segment_max_bytes()
    }

    /// Marks a clean stop, so that the next opening has nothing to recover, and damage to the last
    /// batch cannot be mistaken for a torn write. The log can still be read.
    ///
    /// Dropping a log without this loses nothing.
    pub fn close(&self) -> Result<()> {
        let _no_reclaim = self.reclaimer.lock();
        self.writer.lock().close(&self.catalog)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.catalog.folder.path
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        self.catalog.check_writable()
    }

    pub(crate) fn space(&self) -> Result<Space> {
        self.catalog.space()
    }

    /// How many sealed segments end after `offsets.start` and no later than `offsets.end`.
    pub(crate) fn segments_ending_in(&self, offsets: Range<Offset>) -> usize {
        let view = self.catalog.view();
        view.sealed_below(offsets.end).len().saturating_sub(view.sealed_below(offsets.start).len())
    }
}
