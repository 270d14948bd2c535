//! Appending batches, and moving on to a new segment.
//!
//! A segment is started only for a batch, so a log that is opened and not written to stays as it is.

use std::sync::Arc;

use super::MAX_BATCH_BYTES;
use super::catalog::Catalog;
use crate::segment::{OpenSegment, frame};
use crate::{Batch, Error, Result};

#[derive(Default)]
pub(super) struct Writer {
    open: Option<OpenSegment>,
    buffer: Vec<u8>,
}

impl Writer {
    pub(super) fn append(&mut self, catalog: &Catalog, batch: &Batch) -> Result<()> {
        catalog.check_writable()?;
        let path = || catalog.folder.path.clone();
        let (first, next) = (batch.first_offset(), catalog.view().next);
        if first != next {
            return Err(Error::OutOfOrder { path: path(), first, next });
        }
        let len_bytes = batch.len_bytes();
        if len_bytes as u64 + batch.len_records() as u64 * frame::MIN_BYTES as u64 > MAX_BATCH_BYTES
        {
            return Err(Error::BatchTooLarge { path: path(), len_bytes });
        }
        if batch.is_empty() {
            return Ok(());
        }
        let written = match self.write(catalog, batch) {
            // Files that wait to be trimmed, reused or removed may hold the space that is missing.
            Err(Error::Full { .. }) => {
                catalog.make_room().and_then(|()| self.write(catalog, batch))
            }
            written => written,
        };
        if let Err(error @ Error::Io { .. }) = &written {
            catalog.poison(error);
        }
        written
    }

    pub(super) fn close(&mut self, catalog: &Catalog) -> Result<()> {
        match catalog.check_writable() {
            Err(Error::Closed { .. }) => return Ok(()),
            writable => writable?,
        }
        catalog.make_room()?;
        if self.open.is_some() {
            self.replace_open(catalog, None)?;
        }
        catalog.finish_sealing();
        catalog.mark_closed();
        Ok(())
    }

    fn write(&mut self, catalog: &Catalog, batch: &Batch) -> Result<()> {
        let max_bytes = catalog.budget.segment_max_bytes();
        if catalog.take_rotation_wanted()
            || self.open.as_ref().is_none_or(|open| open.is_full(max_bytes))
        {
            let (lease, first) = (catalog.new_lease(), batch.first_offset());
            OpenSegment::create(&catalog.folder, Arc::clone(&lease), first, catalog.take_spare())
                .and_then(|fresh| self.replace_open(catalog, Some(fresh)))
                .inspect_err(|_| catalog.retire(lease))?;
        }
        let open = self.open.as_mut().expect("a segment was started if there was none");
        open.append(batch, &mut self.buffer, max_bytes, catalog.syncs_at_once())?;
        catalog.publish(|view| {
            view.next = batch.next_offset();
            view.open = Some(open.published.clone());
        });
        catalog.note_appended()
    }

    /// Seals the open segment, if there is one, and lists `fresh` in its place.
    fn replace_open(&mut self, catalog: &Catalog, fresh: Option<OpenSegment>) -> Result<()> {
        // Keeps unwritten indexes from piling up in memory if `Log::maintain` is never called.
        catalog.finish_sealing();
        let used = self.open.as_ref().filter(|open| !open.published.extent.offsets.is_empty());
        let sealed = used.map(OpenSegment::seal);
        catalog.commit(|view| {
            Arc::make_mut(&mut view.sealed).extend(sealed.clone());
            view.open = fresh.as_ref().map(|fresh| fresh.published.clone());
        })?;
        match (std::mem::replace(&mut self.open, fresh), sealed) {
            (_, Some(sealed)) => catalog.note_sealed(sealed),
            (Some(empty), None) => catalog.retire(Arc::clone(&empty.published.lease)),
            (None, None) => {}
        }
        Ok(())
    }
}
