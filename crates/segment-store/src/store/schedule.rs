//! When a store takes its next snapshot: as soon as that frees space or bounds the replay, but
//! never so often that snapshots outweigh the writes between them.

use std::ops::Range;

use crate::{Batch, Log, Offset};

/// Once messages are being consumed, a snapshot is due after each 1/64 of a segment written.
const CONSUMING_DIVISOR: u64 = 64;

/// A snapshot is due above this many segments, however small: each run that writes starts one.
const MAX_SEGMENTS_BETWEEN: usize = 3;

/// What has happened since the last snapshot.
#[derive(Debug, Default)]
pub(super) struct Schedule {
    snapshot_end: Offset,
    snapshot_bytes: u64,
    appended_bytes: u64,
    has_consumed: bool,
    has_consumed_a_segment: bool,
}

impl Schedule {
    pub(super) fn after_replay(from: Offset, replayed_bytes: usize) -> Self {
        Self { snapshot_end: from, appended_bytes: replayed_bytes as u64, ..Self::default() }
    }

    pub(super) fn after_snapshot(snapshot: &Batch) -> Self {
        let snapshot_bytes = snapshot.len_bytes() as u64;
        Self { snapshot_end: snapshot.next_offset(), snapshot_bytes, ..Self::default() }
    }

    pub(super) fn note_appended(&mut self, len_bytes: usize) {
        self.appended_bytes += len_bytes as u64;
    }

    pub(super) fn note_consumed(&mut self, log: &Log, offsets: Range<Offset>) {
        self.has_consumed |= !offsets.is_empty();
        self.has_consumed_a_segment |= log.segments_ending_in(offsets) > 0;
    }

    pub(super) fn is_due(&self, log: &Log) -> bool {
        let divisor = if self.has_consumed { CONSUMING_DIVISOR } else { 1 };
        let interval_bytes = (log.segment_max_bytes() / divisor).max(4 * self.snapshot_bytes);
        self.appended_bytes >= interval_bytes
            || (self.has_consumed_a_segment && self.appended_bytes >= self.snapshot_bytes / 8)
            || log.segments_ending_in(self.snapshot_end..Offset::MAX) > MAX_SEGMENTS_BETWEEN
    }
}
