//! An immutable view of the log at one moment. Its files are not removed while it lives.

use std::sync::Arc;

use crate::Offset;
use crate::folder::Folder;
use crate::manifest::{Manifest, Replay};
use crate::segment::{Extent, Lease, Published, SealedSegment};

#[derive(Clone)]
pub(super) struct View {
    pub(super) next: Offset,
    pub(super) replay: Replay,
    /// In order of offset.
    pub(super) sealed: Arc<Vec<Arc<SealedSegment>>>,
    pub(super) open: Option<Published>,
}

impl View {
    /// The view of a log that has been recovered, and so has no open segment.
    pub(super) fn new(folder: &Folder, manifest: Manifest) -> Self {
        let Manifest { next, replay, sealed, .. } = manifest;
        let sealed = sealed.into_iter().map(|extent| {
            let lease = Arc::new(Lease::new(folder, extent.id));
            SealedSegment::new(extent, lease, None)
        });
        Self { next, replay, sealed: Arc::new(sealed.collect()), open: None }
    }

    pub(super) fn to_manifest(&self, generation: u64) -> Manifest {
        let sealed = self.sealed.iter().map(|segment| segment.extent.clone()).collect();
        let open = self.open.as_ref().map(|open| open.extent.clone());
        Manifest { generation, next: self.next, replay: self.replay.clone(), sealed, open }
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

    /// The sealed segments that end after `offset`.
    pub(super) fn sealed_from(&self, offset: Offset) -> &[Arc<SealedSegment>] {
        &self.sealed[self.sealed_below(offset).len()..]
    }
}
