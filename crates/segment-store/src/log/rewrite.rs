//! Copying the pinned records of neighbouring segments into a new one, with their offsets kept.

use std::sync::Arc;

use super::MAINTENANCE_PERIOD;
use super::catalog::Catalog;
use super::plan::Pinned;
use crate::folder::{Handle, Name};
use crate::index::{self, Posting, Row};
use crate::segment::frame::{self, SyncState};
use crate::segment::{Extent, Lease, SealedSegment, Window};
use crate::{Offset, Pins, Result};

/// The copy is synced in steps, so that an append's sync never queues behind much of it.
const STEP_BYTES: usize = 1 << 20;

struct Output {
    file: Handle,
    salt: u64,
    written_bytes: u64,
    buffer: Vec<u8>,
    rows: Vec<Row>,
}

/// Makes a durable segment of what `pins` cover in `sources`. The manifest does not list it yet.
pub(super) fn rewrite(
    catalog: &Catalog,
    lease: Arc<Lease>,
    sources: &[Arc<SealedSegment>],
    pins: &Pins,
) -> Result<Arc<SealedSegment>> {
    let folder = &catalog.folder;
    let salt = folder.new_salt()?;
    let file = folder.create(Name::Segment(lease.id))?;
    let first = sources.first().map_or(Offset::ZERO, |source| source.extent.offsets.start);
    let mut extent = Extent::empty(lease.id, salt, first);
    let mut output =
        Output { file, salt, written_bytes: 0, buffer: extent.header(), rows: Vec::new() };
    let mut holes = Vec::new();
    for source in sources {
        let pinned = Pinned::find(source.index(folder)?, pins);
        output.copy(catalog, &source.extent, &pinned)?;
        let ends = pinned.postings.last().map(|posting| posting.offset.next()).into_iter();
        let ends = ends.chain(pinned.holes.last().map(|hole| hole.offsets.end));
        extent.offsets.end = ends.fold(extent.offsets.end, Offset::max);
        holes.extend(pinned.holes);
    }
    output.flush()?;
    extent.len_bytes = output.written_bytes;
    index::sort(&mut output.rows);
    // From now on only the index records the holes, so it must be saved.
    index::try_save(folder, &extent, [output.rows.as_slice()], &holes)?;
    folder.sync()?;
    Ok(SealedSegment::new(extent, lease, None))
}

impl Output {
    fn copy(&mut self, catalog: &Catalog, source: &Extent, pinned: &Pinned) -> Result<()> {
        let file = catalog.folder.open(Name::Segment(source.id))?;
        let mut window =
            file.as_ref().map(|file| Window::new(file, source.len_bytes)).transpose()?;
        for postings in pinned.records() {
            let Posting { offset, position, len_bytes, .. } = postings[0];
            let bytes = u64::from(position)..u64::from(position) + u64::from(len_bytes);
            let bytes = window.as_mut().map(|window| window.get(&bytes)).transpose()?.flatten();
            let start = self.buffer.len();
            match bytes.and_then(|bytes| frame::decode_at(offset, source.salt, bytes)) {
                Some(record) => {
                    frame::encode(record, SyncState::ALONE, self.salt, &mut self.buffer)
                }
                // Write an invalid frame for a lost record, so that its reader is still told.
                None => self.buffer.resize(start + frame::MIN_BYTES, 0),
            }
            let position = (self.written_bytes + start as u64) as u32;
            let len_bytes = (self.buffer.len() - start) as u32;
            self.rows.extend(
                postings.iter().map(|old| Posting { position, len_bytes, ..*old }.to_row()),
            );
            if self.buffer.len() >= STEP_BYTES {
                self.flush()?;
                // This thread also runs `Log::maintain`, so it must make any sync that falls due.
                catalog.sync_if_due(MAINTENANCE_PERIOD)?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.file.write_at(&self.buffer, self.written_bytes)?;
        self.written_bytes += self.buffer.len() as u64;
        self.buffer.clear();
        self.file.sync()
    }
}
