//! A segment that takes no more records.
//!
//! It is mapped, and its index verified, on first read, so the time to open a log does not grow
//! with its backlog. It holds no file descriptor.

use std::ops::{ControlFlow, Range};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::guarded::Guarded;
use super::{Extent, Lease, Visited};
use crate::disk::Mapping;
use crate::folder::{Folder, Name};
use crate::index::{self, Hole, Index, Runs};
use crate::{Damage, Offset, QueueId, Result};

pub(crate) struct SealedSegment {
    pub(crate) extent: Extent,
    loaded: OnceLock<Loaded>,
    /// The postings, until the index file is written. Locked while that is written or mapped.
    unsaved: Mutex<Option<Runs>>,
    /// Dropped last, so that the mappings are gone before the files can be reused.
    pub(crate) lease: Arc<Lease>,
}

struct Loaded {
    index: Index,
    frames: Result<Guarded, Damage>,
}

impl SealedSegment {
    /// A segment that was just sealed has `unsaved` postings, for [`Self::finish`] to write later.
    pub(crate) fn new(extent: Extent, lease: Arc<Lease>, unsaved: Option<Runs>) -> Arc<Self> {
        Arc::new(Self { extent, loaded: OnceLock::new(), unsaved: Mutex::new(unsaved), lease })
    }

    /// Gives back the space that was allocated ahead, and writes the index if no reader has.
    pub(crate) fn finish(&self, folder: &Folder) {
        folder.trim(Name::Segment(self.extent.id), self.extent.len_bytes);
        self.save_index(folder, &mut self.unsaved.lock());
    }

    pub(crate) fn index(&self, folder: &Folder) -> Result<&Index> {
        Ok(&self.load(folder)?.index)
    }

    /// Visits the records in `range` that name any of `queues`, and every hole in `range`.
    pub(crate) fn read(
        &self,
        folder: &Folder,
        queues: &[QueueId],
        range: &Range<Offset>,
        visit: &mut impl FnMut(Visited<'_>) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>> {
        let Loaded { index, frames } = self.load(folder)?;
        let access = frames.as_ref().map(|frames| frames.access(folder));
        let frames = access.as_ref().map(|access| access as &dyn Mapping).map_err(|cause| **cause);
        let rows = index.rows();
        let mut rest = range.clone();
        // Each step reads up to a hole and reports it. The last step has no hole.
        let holes = index.holes.iter().filter_map(|hole| hole.within(range));
        Ok(holes.map(Some).chain([None]).try_for_each(|hole| {
            let until = hole.as_ref().map_or(rest.end, |hole| hole.offsets.start);
            index::select(rows.as_chunks().0, queues, &(rest.start..until), |posting| {
                self.lease.fetch(frames, self.extent.salt, posting, &mut *visit)
            })?;
            let Some(Hole { offsets, cause }) = hole else { return ControlFlow::Continue(()) };
            rest.start = offsets.end;
            visit(Err(self.lease.lost(offsets, cause)))
        }))
    }

    /// See [`Log::read_part`](crate::Log::read_part).
    pub(crate) fn read_part(
        &self,
        folder: &Folder,
        queue: QueueId,
        offset: Offset,
        part: &Range<usize>,
    ) -> Result<Option<Vec<u8>>> {
        let Loaded { index, frames: Ok(frames) } = self.load(folder)? else { return Ok(None) };
        let posting = index::find(index.rows().as_chunks().0, queue, offset);
        Ok(posting.and_then(|posting| super::copy_part(&frames.access(folder), posting, part)))
    }

    fn save_index(&self, folder: &Folder, unsaved: &mut Option<Runs>) {
        if let Some(runs) = unsaved.take() {
            index::save(folder, &self.extent, runs.merged(), &[]);
        }
    }

    fn load(&self, folder: &Folder) -> Result<&Loaded> {
        if let Some(loaded) = self.loaded.get() {
            return Ok(loaded);
        }
        // Only one thread may rebuild the index: another could be mapping its file.
        let mut unsaved = self.unsaved.lock();
        if let Some(loaded) = self.loaded.get() {
            return Ok(loaded);
        }
        self.save_index(folder, &mut unsaved);
        let name = Name::Segment(self.extent.id);
        let file = folder.open(name)?;
        let index = Index::load(folder, file.as_ref(), &self.extent)?;
        let frames = match file {
            None => Err(Damage::Missing),
            Some(file) => match file.len_bytes()?.min(self.extent.len_bytes) {
                0 => Err(Damage::Truncated),
                len_bytes => Ok(Guarded::new(name, &file, len_bytes)?),
            },
        };
        Ok(self.loaded.get_or_init(|| Loaded { index, frames }))
    }
}
