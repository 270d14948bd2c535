//! What the writer, the readers and the reclaimer share: the current view and the files behind it.
//!
//! A change to the set of segments reaches the manifest before any view. A file is removed only
//! once neither lists it.

use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

use super::space::{self, Budget, Space};
use super::view::View;
use crate::folder::{Folder, Name};
use crate::manifest::Manifest;
use crate::segment::{Lease, SealedSegment};
use crate::{Error, Result};

pub(super) struct Catalog {
    view: ArcSwap<View>,
    /// The current manifest's generation. Locked while the next manifest is written.
    pub(super) generation: Mutex<u64>,
    /// Why the log takes no more writes.
    stopped: OnceLock<Error>,
    next_id: AtomicU64,
    rotation_wanted: AtomicBool,
    /// Segments that are not in the manifest, and wait for their last reader or backup.
    retired: Mutex<Vec<Arc<Lease>>>,
    /// The ids of freed segments whose files are kept for reuse.
    spares: Mutex<Vec<u64>>,
    /// The last sealed segment, until it has been trimmed and its index written.
    unfinished: Mutex<Option<Arc<SealedSegment>>>,
    pub(super) budget: Budget,
    sync_interval: Option<Duration>,
    /// The time of the oldest append that no started sync covers.
    unsynced_since: Mutex<Option<Instant>>,
    /// Dropped last, so that the folder's lock outlasts the mappings.
    pub(super) folder: Arc<Folder>,
}

impl Catalog {
    pub(super) fn new(
        folder: Folder,
        manifest: Manifest,
        budget: Budget,
        sync_interval: Option<Duration>,
    ) -> Self {
        let last_id = manifest.extents().map(|extent| extent.id).max().unwrap_or(0);
        Self {
            generation: Mutex::new(manifest.generation),
            view: ArcSwap::from_pointee(View::new(&folder, manifest)),
            stopped: OnceLock::new(),
            next_id: AtomicU64::new(last_id.wrapping_add(1)),
            rotation_wanted: AtomicBool::new(false),
            retired: Mutex::default(),
            spares: Mutex::default(),
            unfinished: Mutex::default(),
            budget,
            sync_interval,
            unsynced_since: Mutex::default(),
            folder: Arc::new(folder),
        }
    }

    pub(super) fn space(&self) -> Result<Space> {
        let len_bytes = |id| self.folder.quota.len_bytes(Name::Segment(id));
        let spares: u64 = self.spares.lock().iter().copied().map(len_bytes).sum();
        let (open_file, open_used) = (self.view().open.as_ref())
            .map_or((0, 0), |open| (len_bytes(open.extent.id), open.sealed_bytes()));
        let yielding = spares + open_file + self.lent_bytes();
        let used = space::kept_bytes(&self.folder).saturating_sub(yielding) + open_used;
        self.budget.measure(&self.folder, used)
    }

    /// The size of the retired files that are kept only for backups.
    fn lent_bytes(&self) -> u64 {
        let retired = self.retired.lock();
        let ids = retired.iter().filter(|lease| lease.is_lent()).map(|lease| lease.id);
        let names = ids.flat_map(|id| [Name::Segment(id), Name::Index(id)]);
        names.map(|name| self.folder.quota.len_bytes(name)).sum()
    }

    /// How much more could be written, by using the reserve and failing any backup.
    pub(super) fn attainable_bytes(&self) -> Result<u64> {
        Ok(self.unused_bytes()?.saturating_add(self.lent_bytes()))
    }

    /// The most that a rewrite may take, so that appends can go on beside it.
    pub(super) fn rewritable_bytes(&self) -> Result<u64> {
        Ok(self.unused_bytes()? / 4 * 3)
    }

    fn unused_bytes(&self) -> Result<u64> {
        let unused = self.folder.quota.attainable_bytes();
        unused.map_err(|e| Error::io("measure", &self.folder.path, e))
    }

    pub(super) fn syncs_at_once(&self) -> bool {
        self.sync_interval.is_none()
    }

    /// Starts the sync interval, or syncs now if it has run out.
    pub(super) fn note_appended(&self) -> Result<()> {
        if !self.syncs_at_once() {
            self.unsynced_since.lock().get_or_insert_with(Instant::now);
        }
        self.sync_if_due(Duration::ZERO)
    }

    /// Syncs if the interval would otherwise run out within `margin`.
    pub(super) fn sync_if_due(&self, margin: Duration) -> Result<()> {
        let Some(interval) = self.sync_interval else { return Ok(()) };
        let since = *self.unsynced_since.lock();
        let is_due = since.is_some_and(|since| since.elapsed() + margin >= interval);
        if is_due { self.sync().map(drop) } else { Ok(()) }
    }

    /// Makes all appended records durable, and returns a view of exactly those.
    pub(super) fn sync(&self) -> Result<View> {
        self.check_writable()?;
        *self.unsynced_since.lock() = None;
        let view = View::clone(&self.view());
        if let Some(open) = &view.open {
            open.sync().inspect_err(|error| self.poison(error))?;
        }
        Ok(view)
    }

    pub(super) fn view(&self) -> Guard<Arc<View>> {
        self.view.load()
    }

    /// Shows readers a change that needs no new manifest. `edit` may be called more than once.
    pub(super) fn publish(&self, edit: impl Fn(&mut View)) {
        self.view.rcu(|current| {
            let mut view = View::clone(current);
            edit(&mut view);
            view
        });
    }

    /// Makes a change durable in the manifest, and then shows it to readers.
    pub(super) fn commit(&self, edit: impl Fn(&mut View)) -> Result<()> {
        let mut generation = self.generation.lock();
        // A manifest may cover only durable records.
        let mut view = self.sync()?;
        edit(&mut view);
        let drafts = view.to_manifest(*generation + 1).draft(&self.folder)?;
        drafts.install().inspect_err(|error| self.poison(error))?;
        *generation += 1;
        // Appends may have gone on meanwhile, so the edit is made again on the newest view.
        self.publish(edit);
        Ok(())
    }

    pub(super) fn check_writable(&self) -> Result<()> {
        self.stopped.get().map_or(Ok(()), |reason| Err(reason.clone()))
    }

    pub(super) fn poison(&self, cause: &Error) {
        let path = self.folder.path.clone();
        self.stopped.get_or_init(|| Error::Poisoned { path, cause: Box::new(cause.clone()) });
    }

    pub(super) fn mark_closed(&self) {
        self.stopped.get_or_init(|| Error::Closed { path: self.folder.path.clone() });
    }

    pub(super) fn want_rotation(&self) {
        self.rotation_wanted.store(true, Ordering::Relaxed);
    }

    pub(super) fn take_rotation_wanted(&self) -> bool {
        self.rotation_wanted.swap(false, Ordering::Relaxed)
    }

    pub(super) fn note_sealed(&self, segment: Arc<SealedSegment>) {
        *self.unfinished.lock() = Some(segment);
    }

    pub(super) fn finish_sealing(&self) {
        let unfinished = self.unfinished.lock().take();
        unfinished.inspect(|segment| segment.finish(&self.folder));
    }

    pub(super) fn new_lease(&self) -> Arc<Lease> {
        Arc::new(Lease::new(&self.folder, self.next_id.fetch_add(1, Ordering::Relaxed)))
    }

    /// Hands over a segment that the manifest does not list, for [`Catalog::free_retired`] to free.
    pub(super) fn retire(&self, lease: Arc<Lease>) {
        self.retired.lock().push(lease);
    }

    pub(super) fn take_spare(&self) -> Option<u64> {
        self.spares.lock().pop()
    }

    /// Frees the retired segments that no reader holds, keeping up to `max_spares` for reuse.
    /// Returns false if a reader still holds one. Those a backup needs stay while there is room.
    pub(super) fn free_retired(&self, max_spares: usize) -> Result<bool> {
        let lent_bytes = self.lent_bytes();
        self.free(max_spares, lent_bytes == 0 || lent_bytes <= self.space()?.room_bytes)
    }

    /// Frees the segments that readers and backups have released since the last reclaim.
    pub(super) fn free_released(&self) -> Result<()> {
        let spares = self.spares.lock().len();
        self.free_retired(spares).map(drop)
    }

    /// Frees every file that the log does not need, even if that fails a backup.
    pub(super) fn make_room(&self) -> Result<()> {
        self.finish_sealing();
        self.free(0, false).map(drop)
    }

    /// Does not sync the folder: a file that a crash brings back is removed at the next opening.
    fn free(&self, max_spares: usize, keeps_loans: bool) -> Result<bool> {
        let retired = mem::take(&mut *self.retired.lock());
        // After a failed write, the manifest on disk may still list a retired segment.
        self.check_writable()?;
        let (mut free, mut is_all) = (Vec::new(), true);
        for lease in retired {
            // Check holders before loans: another holder may still lend the lease to a backup.
            let is_shared = Arc::strong_count(&lease) > 1;
            fence(Ordering::Acquire);
            let is_on_loan = keeps_loans && lease.is_lent();
            let unwrapped =
                if is_shared || is_on_loan { Err(lease) } else { Arc::try_unwrap(lease) };
            match unwrapped {
                Ok(lease) => free.push(lease.id),
                Err(held) => {
                    is_all &= is_on_loan;
                    self.retire(held);
                }
            }
        }
        for id in free {
            self.folder.remove(Name::Index(id))?;
            if self.spares.lock().len() < max_spares && self.is_worth_reusing(id)? {
                self.spares.lock().push(id);
            } else {
                self.folder.remove(Name::Segment(id))?;
            }
        }
        let surplus = {
            let mut spares = self.spares.lock();
            let kept = spares.len().min(max_spares);
            spares.split_off(kept)
        };
        surplus.into_iter().try_for_each(|id| self.folder.remove(Name::Segment(id)))?;
        Ok(is_all)
    }

    /// A short file would save little, and one that held a huge batch would waste space.
    fn is_worth_reusing(&self, id: u64) -> Result<bool> {
        let Some(file) = self.folder.open(Name::Segment(id))? else { return Ok(false) };
        let max_bytes = self.budget.segment_max_bytes();
        Ok((max_bytes / 4..=max_bytes * 2).contains(&file.len_bytes()?))
    }
}
