//! How much space a log may take, and how that is shared between records and the reserve.
//!
//! Segments and the reserve are sized by the most space that has been available since the log was
//! opened. So they suit a small card, and do not shrink when another program fills a large disk.
//!
//! A log leaves a margin of its file system free for other programs. If they grow until less is
//! free, the log counts as full, and keeps its reserve so that readers can still drain it.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::{MAX_BATCH_BYTES, Options};
use crate::folder::{Folder, Name};
use crate::{Error, Result, segment};

const LEAST_MAX_BYTES: u64 = 1 << 20;

/// Leaves room in a segment for one more batch of any size.
const MAX_SEGMENT_BYTES: u64 = segment::MAX_BYTES - MAX_BATCH_BYTES;

/// In a small space, a segment takes a sixteenth and the reserve a quarter.
const SEGMENT_DIVISOR: u64 = 16;
const RESERVE_DIVISOR: u64 = 4;

/// The default margin is a tenth of the file system, up to [`MAX_MARGIN_BYTES`].
const MARGIN_DIVISOR: u64 = 10;
const MAX_MARGIN_BYTES: u64 = 2 << 30;

/// The reserve holds two segments (one to rewrite, one to drain) plus this much data in flight.
const IN_TRANSIT_BYTES: u64 = 96 << 20;

/// The reserve also holds the next snapshot, which may be this many times the size of the last.
const SNAPSHOT_GROWTH: u64 = 3;

/// Until it reaches full size, the reserve is this multiple of the space that records use.
const CLAIM_FACTOR: u64 = 4;
const FIRST_CLAIM_BYTES: u64 = 1 << 20;

/// How full a log is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Space {
    /// What records, indexes and manifests take. Space that is only held for later is not counted.
    pub used_bytes: u64,
    /// How many more bytes fit before the reserve is touched. At 0 the log is full.
    pub room_bytes: u64,
}

#[derive(Default)]
pub(super) struct Budget {
    cap_bytes: u64,
    min_free_bytes: Option<u64>,
    /// Whether the margin made the log full when last measured, so that it is logged once.
    is_at_margin: AtomicBool,
    wanted_segment_bytes: u64,
    /// The most space that the log has had available. Segments and the reserve are sized by it.
    scale_bytes: AtomicU64,
    /// The part of the reserve that is for a snapshot.
    for_snapshot_bytes: AtomicU64,
}

/// The log's part of its file system, as measured at one moment.
#[derive(Clone, Copy)]
struct Share {
    /// The log's files and the free space, less the margin.
    bytes: u64,
    margin_bytes: u64,
}

impl Space {
    /// A measurement, for a store other than this crate's.
    pub const fn new(used_bytes: u64, room_bytes: u64) -> Self {
        Self { used_bytes, room_bytes }
    }
}

impl Budget {
    pub(super) fn new(options: &Options) -> Result<Self> {
        let cap_bytes = options.max_bytes.unwrap_or(u64::MAX);
        if cap_bytes < LEAST_MAX_BYTES {
            return Err(Error::CapTooSmall { max_bytes: cap_bytes, least_bytes: LEAST_MAX_BYTES });
        }
        Ok(Self {
            cap_bytes,
            min_free_bytes: options.min_free_bytes,
            wanted_segment_bytes: options.segment_max_bytes.min(MAX_SEGMENT_BYTES),
            scale_bytes: LEAST_MAX_BYTES.into(),
            ..Self::default()
        })
    }

    pub(super) fn note_snapshot(&self, len_bytes: u64) {
        let bytes = len_bytes.min(u64::MAX >> 8) * SNAPSHOT_GROWTH;
        self.for_snapshot_bytes.store(bytes, Ordering::Relaxed);
    }

    /// Applies the cap to a folder that was just locked.
    pub(super) fn impose(&self, folder: &Folder) -> Result<()> {
        let quota = &folder.quota;
        // An existing reserve shows how much space an earlier run had.
        let for_snapshot = self.for_snapshot_bytes.load(Ordering::Relaxed);
        let earlier = quota.len_bytes(Name::Reserve).saturating_sub(for_snapshot) * RESERVE_DIVISOR;
        self.scale_bytes.fetch_max(earlier.min(self.cap_bytes), Ordering::Relaxed);
        let share = self.share(folder)?;
        // A log that is over a cap which was lowered must still be able to drain.
        let kept = kept_bytes(folder);
        let is_over = kept + quota.floor_bytes() / 2 > self.cap_bytes;
        quota.set_ceiling(if is_over { kept + self.reserve_bytes() } else { self.cap_bytes });
        // A log must drain even if less than the margin is free. It keeps its reserve, topped up
        // from at most half of the margin, or restarts would use the margin up. A restored backup
        // has no reserve, and gets a whole one.
        let mut for_draining = kept + self.reserve_bytes();
        if quota.len_bytes(Name::Reserve) > 0 {
            let most = share.bytes.saturating_add(share.margin_bytes / 2);
            for_draining = for_draining.min(most).max(quota.total_bytes());
        }
        quota.update_share(|_| share.ceiling_bytes(for_draining));
        let allowed = quota.ceiling_bytes().saturating_sub(kept);
        quota.trim_reserve(self.reserve_bytes().min(allowed)).map_err(|e| reserve_error(folder, e))
    }

    pub(super) fn segment_max_bytes(&self) -> u64 {
        self.wanted_segment_bytes.min(self.scale_bytes.load(Ordering::Relaxed) / SEGMENT_DIVISOR)
    }

    /// How full the log is, given `used_bytes` that cannot be freed or overwritten.
    pub(super) fn measure(&self, folder: &Folder, used_bytes: u64) -> Result<Space> {
        let share = self.share(folder)?;
        let for_draining = kept_bytes(folder) + self.reserve_bytes();
        folder.quota.update_share(|earlier| share.ceiling_bytes(earlier.min(for_draining)));

        let for_records = share.bytes.min(self.cap_bytes).saturating_sub(self.reserve_bytes());
        let room_bytes = for_records.saturating_sub(used_bytes);
        let is_at_margin = room_bytes < self.segment_max_bytes()
            && share.margin_bytes > 0
            && share.bytes < self.cap_bytes;
        if !self.is_at_margin.swap(is_at_margin, Ordering::Relaxed) && is_at_margin {
            tracing::warn!(
                path = ?folder.path,
                min_free_bytes = share.margin_bytes,
                "the disk is nearly full, and the store leaves the last of it to other programs: \
                 free some space, or lower min_free_bytes"
            );
        }
        Ok(Space::new(used_bytes, room_bytes))
    }

    /// Whether so little room is left that freeing space matters more than disk wear.
    pub(super) fn is_low_disk(&self, space: Space) -> bool {
        space.room_bytes < 2 * self.segment_max_bytes()
    }

    /// Grows the reserve towards the size that it should have. Returns whether it got there.
    pub(super) fn claim_reserve(&self, folder: &Folder, space: Space) -> Result<bool> {
        let quota = &folder.quota;
        let needed = self.cap_bytes.max(kept_bytes(folder) + self.reserve_bytes());
        quota.set_ceiling(quota.ceiling_bytes().min(needed));
        let first = FIRST_CLAIM_BYTES.min(self.segment_max_bytes());
        let due = (CLAIM_FACTOR * space.used_bytes).max(first).next_power_of_two();
        let due = due.min(self.reserve_bytes()).max(quota.floor_bytes());
        // Release space held for an earlier, larger snapshot, since it now counts as room.
        quota.trim_reserve(self.reserve_bytes()).map_err(|e| reserve_error(folder, e))?;
        quota.fill_reserve(due).map_err(|e| reserve_error(folder, e))?;
        Ok(quota.len_bytes(Name::Reserve) >= due)
    }

    /// The reserve's full size, in whole pages.
    fn reserve_bytes(&self) -> u64 {
        let share = self.scale_bytes.load(Ordering::Relaxed) / RESERVE_DIVISOR;
        let for_draining = share.min(IN_TRANSIT_BYTES + 2 * self.segment_max_bytes());
        (for_draining + self.for_snapshot_bytes.load(Ordering::Relaxed)) & !0xfff
    }

    /// Measures the file system, and raises `scale_bytes` if more space is available than before.
    fn share(&self, folder: &Folder) -> Result<Share> {
        let (quota, failed) = (&folder.quota, |e| Error::io("measure", &folder.path, e));
        let available = quota.total_bytes().saturating_add(quota.free_bytes().map_err(failed)?);
        let margin_bytes = match self.min_free_bytes {
            Some(bytes) => bytes,
            // On a nearly full disk the margin is half of what is left, so a broker still runs.
            None => quota
                .disk_size_bytes()
                .map_err(failed)?
                .map_or(0, |size| (size / MARGIN_DIVISOR).min(MAX_MARGIN_BYTES).min(available / 2)),
        };
        let bytes = available.saturating_sub(margin_bytes);
        self.scale_bytes.fetch_max(bytes.min(self.cap_bytes), Ordering::Relaxed);
        Ok(Share { bytes, margin_bytes })
    }
}

impl Share {
    /// The most that the log's files may take, if draining needs `for_draining_bytes`. With no margin
    /// the file system sets the limit itself.
    fn ceiling_bytes(self, for_draining_bytes: u64) -> u64 {
        if self.margin_bytes == 0 { u64::MAX } else { self.bytes.max(for_draining_bytes) }
    }
}

/// The length of all files but the reserve and the manifests that are being written.
pub(super) fn kept_bytes(folder: &Folder) -> u64 {
    let quota = &folder.quota;
    let passing = [Name::Reserve, Name::Draft(0), Name::Draft(1)].map(|name| quota.len_bytes(name));
    quota.total_bytes().saturating_sub(passing.iter().sum())
}

fn reserve_error(folder: &Folder, cause: io::Error) -> Error {
    Error::io("resize", folder.path_of(Name::Reserve), cause)
}
