//! An immutable view of the log at one moment. Its files are not removed while it lives.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use crate::folder::Folder;
use crate::manifest::Manifest;
use crate::segment::{Extent, Lease, Published, SealedSegment, Visited};
use crate::{Error, Offset, QueueId};

#[derive(Clone)]
pub(super) struct View {
    pub(super) next: Offset,
    pub(super) replay_start: Offset,
    pub(super) remembered: Option<Range<Offset>>,
    pub(super) snapshot_bytes: u64,
    /// In order of offset.
    pub(super) sealed: Arc<Vec<Arc<SealedSegment>>>,
    pub(super) open: Option<Published>,
}

impl View {
    /// The view of a log that has been recovered, and so has no open segment.
    pub(super) fn new(folder: &Folder, manifest: Manifest) -> Self {
        let Manifest { next, replay_start, remembered, snapshot_bytes, sealed, .. } = manifest;
        let sealed = sealed.into_iter().map(|extent| {
            let lease = Arc::new(Lease::new(folder, extent.id));
            SealedSegment::new(extent, lease)
        });
        Self {
            next,
            replay_start,
            remembered,
            snapshot_bytes,
            sealed: Arc::new(sealed.collect()),
            open: None,
        }
    }

    pub(super) fn to_manifest(&self, generation: u64) -> Manifest {
        Manifest {
            generation,
            next: self.next,
            replay_start: self.replay_start,
            remembered: self.remembered.clone(),
            snapshot_bytes: self.snapshot_bytes,
            sealed: self.sealed.iter().map(|segment| segment.extent.clone()).collect(),
            open: self.open.as_ref().map(|open| open.extent.clone()),
        }
    }

    /// Every segment, in order of offset.
    pub(super) fn segments(&self) -> impl Iterator<Item = (&Extent, &Arc<Lease>)> {
        let sealed = self.sealed.iter().map(|sealed| (&sealed.extent, &sealed.lease));
        sealed.chain(self.open.iter().map(|open| (&open.extent, &open.lease)))
    }

    /// The sealed segments that have no record at `offset` or later.
    pub(super) fn sealed_below(&self, offset: Offset) -> &[Arc<SealedSegment>] {
        &self.sealed[..self.sealed.partition_point(|segment| segment.extent.offsets.end <= offset)]
    }

    /// The sealed segments that are not below `offset`.
    pub(super) fn sealed_from(&self, offset: Offset) -> &[Arc<SealedSegment>] {
        &self.sealed[self.sealed_below(offset).len()..]
    }

    pub(super) fn read_part(
        &self,
        folder: &Folder,
        record: (QueueId, Offset),
        part: &Range<usize>,
    ) -> Result<Option<Vec<u8>>, Error> {
        match self.sealed_from(record.1).first() {
            Some(segment) => segment.read_part(folder, record, part),
            None => Ok(self.open.as_ref().and_then(|open| open.read_part(record, part))),
        }
    }

    pub(super) fn read(
        &self,
        folder: &Folder,
        queues: &[QueueId],
        range: &Range<Offset>,
        mut visit: impl FnMut(Visited<'_>) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        if queues.is_empty() || range.is_empty() {
            return Ok(());
        }
        for segment in self.sealed_from(range.start) {
            if segment.extent.offsets.start >= range.end
                || segment.read(folder, queues, range, &mut visit)?.is_break()
            {
                return Ok(());
            }
        }
        if let Some(open) = &self.open {
            let _ = open.read(queues, range, &mut visit);
        }
        Ok(())
    }
}
