//! Deciding which segments before the replay start are dropped, rewritten or left alone.
//!
//! Counting a segment's pinned bytes takes a pass over its index, and recounting a whole backlog at
//! every reclaim would take quadratic time. So each count keeps a sample of pinned records, and is
//! reused until one of them is unpinned. A stale count only delays freeing space.

use std::sync::Arc;

use foldhash::HashMap;

use super::catalog::Catalog;
use crate::index::{Hole, Index, MAX_POSTINGS, Posting, ROW_BYTES};
use crate::segment::{Extent, HEADER_BYTES, SealedSegment};
use crate::{Offset, Pins, QueueId, Result};

const SAMPLES: u64 = 16;

/// With fewer postings than this, a segment is always counted exactly.
const MANY_POSTINGS: usize = 4096;

/// A segment is sparse, and gets rewritten, when less than this much of it is pinned.
const SPARSE_PERCENT: u64 = 60;
const SPARSE_PERCENT_ON_LOW_DISK: u64 = 90;

/// A segment with less than a quarter of the maximum segment size pinned may be merged.
const SMALL_DIVISOR: u64 = 4;

/// Copying this much costs no more than the syncs around it.
const CHEAP_COPY_BYTES: u64 = 64 << 10;

pub(super) struct Plan {
    /// Segments with nothing pinned.
    pub(super) dead: Vec<Arc<SealedSegment>>,
    pub(super) rewrites: Vec<Group>,
}

#[derive(Default)]
pub(super) struct Planner {
    /// By segment id.
    counts: HashMap<u64, Count>,
}

/// What must stay of one segment.
pub(super) struct Pinned {
    /// Every posting of every pinned record, in order of offset.
    pub(super) postings: Vec<Posting>,
    /// Holes that may have held a pinned record, kept so that its reader is told of the loss.
    pub(super) holes: Vec<Hole>,
}

struct Count {
    bytes: u64,
    postings: usize,
    samples: Vec<(QueueId, Offset)>,
}

/// Adjacent segments that a rewrite would merge into one.
pub(super) struct Group {
    pub(super) segments: Vec<Arc<SealedSegment>>,
    bytes: u64,
    postings: usize,
    is_rewritten: bool,
}

impl Planner {
    pub(super) fn plan(
        &mut self,
        catalog: &Catalog,
        segments: &[Arc<SealedSegment>],
        pins: &Pins,
        is_low_disk: bool,
    ) -> Result<Plan> {
        let sparse_percent = if is_low_disk { SPARSE_PERCENT_ON_LOW_DISK } else { SPARSE_PERCENT };
        let max_bytes = catalog.budget.segment_max_bytes().min(catalog.rewritable_bytes()? / 2);
        let mut earlier = std::mem::take(&mut self.counts);
        let (mut dead, mut groups) = (Vec::new(), Vec::<Group>::new());
        for segment in segments {
            let known = match earlier.remove(&segment.extent.id) {
                Some(count) if count.is_current(pins) => Some(count),
                _ => Count::of_one_queue(segment.index(&catalog.folder)?, &segment.extent, pins),
            };
            let count = match known {
                Some(count) => count,
                None => {
                    let pinned = Pinned::find(segment.index(&catalog.folder)?, pins);
                    if pinned.postings.is_empty() && pinned.holes.is_empty() {
                        dead.push(Arc::clone(segment));
                        continue;
                    }
                    Count::new(&pinned, pins, segment.extent.salt)
                }
            };
            let mut group = Group::new(segment, &count, sparse_percent);
            while let Some(older) = groups.pop_if(|older| older.joins(&group, max_bytes)) {
                group = older.join(group);
            }
            groups.push(group);
            self.counts.insert(segment.extent.id, count);
        }
        let rewrites = groups.into_iter().filter(|group| group.is_rewritten);
        Ok(Plan { dead, rewrites: rewrites.collect() })
    }
}

impl Pinned {
    pub(super) fn find(index: &Index, pins: &Pins) -> Self {
        let rows = index.rows();
        let all = rows.as_chunks().0.iter().map(Posting::from_row);
        let is_pinned = |posting: &Posting| pins.covers(posting.queue, posting.offset);
        let offsets = foldhash::HashSet::from_iter(all.clone().filter(is_pinned).map(|p| p.offset));
        let mut postings = Vec::with_capacity(offsets.len());
        postings.extend(all.filter(|posting| offsets.contains(&posting.offset)));
        postings.sort_unstable_by_key(|posting| posting.offset);

        let mut holes = index.holes.clone();
        if !holes.is_empty() {
            let lowest = pins.lowest();
            holes.retain(|hole| lowest < hole.offsets.end);
        }
        Self { postings, holes }
    }

    /// The postings of each record.
    pub(super) fn records(&self) -> impl Iterator<Item = &[Posting]> {
        self.postings.chunk_by(|a, b| a.offset == b.offset)
    }
}

impl Count {
    fn new(pinned: &Pinned, pins: &Pins, salt: u64) -> Self {
        let bytes: u64 = pinned.records().map(|record| u64::from(record[0].len_bytes)).sum();
        // Sample one record from each equal share of the bytes, at a random position, so that
        // periodic traffic cannot put all samples in one queue.
        let share = bytes.div_ceil(SAMPLES).max(1);
        let place = |nth: u64| nth * share + salt.rotate_left(4 * nth as u32) % share;
        let mut places = (0..SAMPLES).map(place).peekable();
        let (mut samples, mut passed) = (Vec::new(), 0);
        for record in pinned.records() {
            passed += u64::from(record[0].len_bytes);
            while places.next_if(|place| *place < passed).is_some() {
                let names = record.iter().map(|posting| (posting.queue, posting.offset));
                samples.extend(names.filter(|&(queue, offset)| pins.covers(queue, offset)).take(1));
            }
        }
        Self { bytes, postings: pinned.postings.len(), samples }
    }

    /// The count of a large segment that one queue's pins keep nearly whole, as a history's or a
    /// long backlog's do. That takes one pass over the index, and no sorting.
    fn of_one_queue(index: &Index, extent: &Extent, pins: &Pins) -> Option<Self> {
        let rows = index.rows();
        let rows = Some(rows.as_chunks().0).filter(|rows| rows.len() >= MANY_POSTINGS)?;
        let bytes = extent.len_bytes - HEADER_BYTES;
        let queue_of = |row: &[u8; ROW_BYTES]| Posting::from_row(row).queue;
        let first = rows.chunk_by(|a, b| queue_of(a) == queue_of(b)).find_map(|rows| {
            let from = pins.tail(queue_of(&rows[0]))?;
            let pinned =
                rows.iter().map(Posting::from_row).filter(|posting| posting.offset >= from);
            let pinned_bytes: u64 =
                pinned.clone().map(|posting| u64::from(posting.len_bytes)).sum();
            let is_dense = pinned_bytes * 100 >= bytes * SPARSE_PERCENT_ON_LOW_DISK;
            pinned.take(1).find(|_| is_dense)
        })?;
        // A tail is unpinned from its start, so its first record is sample enough.
        Some(Self { bytes, postings: rows.len(), samples: vec![(first.queue, first.offset)] })
    }

    fn is_current(&self, pins: &Pins) -> bool {
        !self.samples.is_empty()
            && self.samples.iter().all(|&(queue, offset)| pins.covers(queue, offset))
    }
}

impl Group {
    /// What the new segment and its index will take.
    pub(super) fn len_bytes(&self) -> u64 {
        self.bytes + (self.postings * ROW_BYTES) as u64
    }

    fn new(segment: &Arc<SealedSegment>, count: &Count, sparse_percent: u64) -> Self {
        Self {
            segments: vec![Arc::clone(segment)],
            bytes: count.bytes,
            postings: count.postings,
            is_rewritten: count.bytes * 100
                < (segment.extent.len_bytes - HEADER_BYTES) * sparse_percent,
        }
    }

    /// Whether to merge with `newer`. A dense segment is merged only if it is tiny or would grow by
    /// half, so that each record is copied a logarithmic number of times.
    fn joins(&self, newer: &Self, max_bytes: u64) -> bool {
        let is_movable =
            |group: &Self| group.is_rewritten || group.bytes < max_bytes / SMALL_DIVISOR;
        let fits =
            self.bytes + newer.bytes <= max_bytes && self.postings + newer.postings <= MAX_POSTINGS;
        let is_worth_it = self.is_rewritten || self.bytes <= CHEAP_COPY_BYTES.max(2 * newer.bytes);
        is_movable(self) && is_movable(newer) && fits && is_worth_it
    }

    fn join(mut self, newer: Self) -> Self {
        self.segments.extend(newer.segments);
        self.bytes += newer.bytes;
        self.postings += newer.postings;
        Self { is_rewritten: true, ..self }
    }
}
