//! The segment that takes appends, and the part of it that readers may see.
//!
//! A sync is about twice as fast when it changes no metadata, which means writing over blocks that
//! were written before. So a new segment takes over a reclaimed file where there is one, and
//! otherwise writes zeros ahead of small batches. For large ones zeros cost more than they save.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use super::frame::{self, SyncState};
use super::tail::Tail;
use super::{Extent, HEADER_BYTES, Lease, SealedSegment, Visited};
use crate::disk::Mapping;
use crate::folder::{Folder, Name};
use crate::index::{self, Posting, Runs};
use crate::{Batch, Error, Offset, QueueId, Result};

/// A batch is framed and written in pieces of about this size, so that each stays in the CPU cache,
/// and the disk writes one while the next is framed.
const PIECE_BYTES: usize = 256 << 10;

const SMALL_BATCH_BYTES: u64 = 32 << 10;
const ZEROS_AHEAD_BYTES: u64 = 256 << 10;

/// A file grows by its own size, within these bounds, so a quiet log stays small.
const MIN_GROWTH_BYTES: u64 = 64 << 10;
const MAX_GROWTH_BYTES: u64 = 16 << 20;

pub(crate) struct OpenSegment {
    allocated_bytes: u64,
    /// How far the file has ever been written, counting zeros and a reused file's old bytes.
    written_bytes: u64,
    pub(crate) published: Published,
}

/// The readable records of the open segment at one moment.
#[derive(Clone)]
pub(crate) struct Published {
    pub(crate) extent: Extent,
    runs: Runs,
    frames: Arc<dyn Mapping>,
    tail: Arc<Tail>,
    /// Dropped last, so that the mapping is gone before the file can be reused.
    pub(crate) lease: Arc<Lease>,
}

impl OpenSegment {
    /// Makes a durable, empty segment. It is not part of the log until the manifest lists it.
    /// It takes over the file of the reclaimed segment `spare_id`, if there is one.
    pub(crate) fn create(
        folder: &Folder,
        lease: Arc<Lease>,
        first: Offset,
        spare_id: Option<u64>,
    ) -> Result<Self> {
        let extent = Extent::empty(lease.id, folder.new_salt()?, first);
        let name = Name::Segment(extent.id);
        let mut reused = None;
        if let Some(id) = spare_id {
            folder.rename(Name::Segment(id), name)?;
            reused = folder.open(name)?;
        }
        let file = reused.map_or_else(|| folder.create(name), Ok)?;
        file.write_at(&extent.header(), 0)?;
        file.sync()?;
        folder.sync()?;
        let len_bytes = file.len_bytes()?.clamp(HEADER_BYTES, super::MAX_BYTES);
        let frames = file.map(len_bytes)?.into();
        let tail = Arc::new(Tail::new(file, first));
        let published = Published { extent, runs: Runs::default(), frames, tail, lease };
        Ok(Self { allocated_bytes: len_bytes, written_bytes: len_bytes, published })
    }

    /// Whether the segment and its index have reached `max_bytes`, or the index its memory limit.
    pub(crate) fn is_full(&self, max_bytes: u64) -> bool {
        let Published { extent, runs, .. } = &self.published;
        !extent.offsets.is_empty()
            && (self.published.sealed_bytes() >= max_bytes || runs.len() >= index::MAX_POSTINGS)
    }

    /// Writes `batch`, framing it in `buffer`. After [`Error::Full`], nothing is written.
    pub(crate) fn append(
        &mut self,
        batch: &Batch,
        buffer: &mut Vec<u8>,
        max_bytes: u64,
        is_synced_at_once: bool,
    ) -> Result<()> {
        let Extent { salt, len_bytes: start, .. } = self.published.extent;
        let frame_bytes = batch.records().map(|record| frame::len_bytes(record.as_bytes().len()));
        let end = start + frame_bytes.sum::<usize>() as u64;
        self.allocate(end, max_bytes)?;

        let (tail, mut piece_start) = (&self.published.tail, start);
        let (synced, mut rows) = (tail.synced(), Vec::with_capacity(batch.len_records()));
        buffer.clear();
        for record in batch.records() {
            if buffer.len() >= PIECE_BYTES {
                tail.file.overwrite_at(buffer, piece_start)?;
                piece_start += buffer.len() as u64;
                buffer.clear();
            }
            let position = piece_start + buffer.len() as u64;
            let sync_state = SyncState {
                unsynced: (record.offset().get() - synced.get()) as u32,
                ends_batch: record.offset().next() == batch.next_offset(),
            };
            frame::encode(record, sync_state, salt, buffer);
            Posting::push_all(record, position..piece_start + buffer.len() as u64, &mut rows);
        }
        if is_synced_at_once && end > self.written_bytes && end - start <= SMALL_BATCH_BYTES {
            let zeros_end = self.allocated_bytes.min(end + ZEROS_AHEAD_BYTES);
            buffer.resize((zeros_end - piece_start) as usize, 0);
        }
        tail.file.overwrite_at(buffer, piece_start)?;
        if is_synced_at_once {
            tail.sync_to(batch.next_offset())?;
        }
        self.written_bytes = self.written_bytes.max(piece_start + buffer.len() as u64);
        buffer.clear();
        buffer.shrink_to(2 * PIECE_BYTES);

        let Published { extent, runs, .. } = &mut self.published;
        runs.push(batch.first_offset()..batch.next_offset(), rows);
        (extent.offsets.end, extent.len_bytes) = (batch.next_offset(), end);
        Ok(())
    }

    /// The sealed segment that replaces this one in the next manifest.
    pub(crate) fn seal(&self) -> Arc<SealedSegment> {
        let Published { extent, runs, lease, .. } = &self.published;
        SealedSegment::new(extent.clone(), Arc::clone(lease), Some(runs.clone()))
    }

    /// Allocates the file up to `needed`, and further if the disk has room.
    fn allocate(&mut self, needed: u64, max_bytes: u64) -> Result<()> {
        if needed <= self.allocated_bytes {
            return Ok(());
        }
        let ahead = needed + needed.clamp(MIN_GROWTH_BYTES, MAX_GROWTH_BYTES);
        let ahead = ahead.min(max_bytes).max(needed);
        let (file, start) = (&self.published.tail.file, self.allocated_bytes);
        let end = match file.allocate_ahead(start..ahead) {
            Err(Error::Full { .. }) => file.allocate(start..needed).map(|()| needed),
            grown => grown.map(|()| ahead),
        }?;
        self.published.frames = file.map(end)?.into();
        self.allocated_bytes = end;
        Ok(())
    }
}

impl Published {
    /// Makes these records durable, if they are not yet.
    pub(crate) fn sync(&self) -> Result<()> {
        self.tail.sync_to(self.extent.offsets.end)
    }

    /// The size of the segment and its index once it is sealed.
    pub(crate) fn sealed_bytes(&self) -> u64 {
        self.extent.len_bytes + (self.runs.len() * index::ROW_BYTES) as u64
    }

    /// See [`Log::read_part`](crate::Log::read_part).
    pub(crate) fn read_part(
        &self,
        queue: QueueId,
        offset: Offset,
        part: &Range<usize>,
    ) -> Option<Vec<u8>> {
        let only = offset..offset.next();
        let posting =
            self.runs.overlapping(&only).find_map(|rows| index::find(rows, queue, offset))?;
        super::copy_part(&*self.frames, posting, part)
    }

    /// Visits the records in `range` that name any of `queues`.
    pub(crate) fn read(
        &self,
        queues: &[QueueId],
        range: &Range<Offset>,
        visit: &mut impl FnMut(Visited<'_>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        self.runs.overlapping(range).try_for_each(|rows| {
            index::select(rows, queues, range, |posting| {
                self.lease.fetch(Ok(&*self.frames), self.extent.salt, posting, &mut *visit)
            })
        })
    }
}
