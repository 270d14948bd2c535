//! Reading every record in order, in as many steps as the reader likes.

use std::ops::ControlFlow;

use super::view::View;
use crate::folder::{Folder, Name};
use crate::segment::{Found, HEADER_BYTES, Visited, scan_from};
use crate::{Offset, Result};

/// How far a replay has come. It holds no file, and is good for any copy of the log.
#[derive(Clone, Copy, Debug)]
pub struct ReplayCursor {
    next: Offset,
    /// The salt of the last frame's segment, and where that frame ends, to save a search.
    after: Option<(u64, u64)>,
}

impl ReplayCursor {
    /// Just before the record at `next`.
    pub fn at(next: Offset) -> Self {
        Self { next, after: None }
    }

    /// The first offset that has not been visited.
    pub fn next(&self) -> Offset {
        self.next
    }

    /// The cursor must not be before the replay start.
    pub(super) fn advance(
        &mut self,
        view: &View,
        folder: &Folder,
        mut visit: impl FnMut(Visited<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        for (extent, lease) in view.segments().skip(view.sealed_below(self.next).len()) {
            if extent.offsets.end <= self.next {
                continue;
            }
            let first = self.next.max(extent.offsets.start);
            let after = self.after.filter(|(salt, _)| *salt == extent.salt);
            let position = after.map_or(HEADER_BYTES, |(_, position)| position);
            let file = folder.open(Name::Segment(extent.id))?;
            let flow = scan_from(file.as_ref(), extent, first, position, |found| match found {
                Found::Frame(frame, bytes) => {
                    self.next = frame.record.offset().next();
                    self.after = Some((extent.salt, bytes.end));
                    visit(Ok(frame.record))
                }
                Found::Hole(hole) => {
                    self.next = hole.offsets.end;
                    visit(Err(lease.lost(hole.offsets, hole.cause)))
                }
            })?;
            if flow.is_break() {
                break;
            }
        }
        Ok(())
    }
}
