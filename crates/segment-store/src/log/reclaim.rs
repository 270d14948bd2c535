//! Moving the replay start, and freeing the segments before it.
//!
//! The slow work, reading indexes and copying records, holds no lock that the writer needs. Only a
//! rotation can wait for a reclaim, and only while a manifest is written.

use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use foldhash::HashSet;

use super::catalog::Catalog;
use super::plan::{Group, Plan, Planner};
use super::rewrite::rewrite;
use super::view::View;
use crate::manifest::Replay;
use crate::segment::SealedSegment;
use crate::{Error, Offset, Pins, Result, Snapshot};

/// Freed files are kept for reuse only while they and the segments after the replay start total at
/// most this. The log may use four: the fourth is for batches that overrun a segment.
const WORKING_SEGMENTS: usize = 3;
const MAX_SPARES: usize = 2;

/// A segment may be sealed early once it has reached 1/64 of the maximum segment size.
const EARLY_ROTATION_DIVISOR: u64 = 64;

/// How long to wait for reads that began before a segment was retired. What they still hold after
/// that is freed by the next reclaim.
const READER_WAIT_STEP: Duration = Duration::from_millis(1);
const READER_WAIT_STEPS: u32 = 250;

pub(super) fn reclaim(catalog: &Catalog, planner: &mut Planner, snapshot: &Snapshot) -> Result<()> {
    catalog.check_writable()?;
    catalog.finish_sealing();
    let view = View::clone(&catalog.view());
    let records = snapshot.records();
    check(catalog, &view, &records)?;
    let snapshot_bytes = snapshot.len_bytes();
    catalog.budget.note_snapshot(snapshot_bytes);
    let (start, remembered) = if catalog.attainable_bytes()? / 2 >= snapshot_bytes {
        advance(&view, &records)
    } else {
        tracing::warn!(snapshot_bytes, "space is so short that the state is kept in one copy");
        (records.start, records.clone())
    };
    let replay = Replay { start, remembered: Some(remembered), snapshot_bytes };
    let is_low_disk = catalog.budget.is_low_disk(catalog.space()?);
    // Only whole segments are freed, and a full log has too little traffic to finish one.
    if is_low_disk || is_held_back(catalog, &view, &records) {
        catalog.want_rotation();
    }
    let old = view.sealed_below(replay.start);
    let Plan { dead, rewrites } = planner.plan(catalog, old, snapshot.pins(), is_low_disk)?;
    let has_moved = replay != view.replay;
    let under_replay = view.sealed_from(replay.start).len() + 1;
    let max_spares = WORKING_SEGMENTS.saturating_sub(under_replay).min(MAX_SPARES);
    let max_spares = if is_low_disk { 0 } else { max_spares };
    drop(view);

    if has_moved || !dead.is_empty() {
        let replaced = replace(catalog, dead, None, |view| view.replay = replay.clone());
        // The rewrites below need the new replay start to be durable.
        if let Err(Error::Full { .. }) = replaced {
            return catalog.make_room();
        }
        replaced?;
    }
    // One group at a time, so that no more than a segment's worth of extra space is needed.
    for group in rewrites {
        catalog.free_retired(max_spares)?;
        match compact(catalog, group, snapshot.pins()) {
            Ok(()) | Err(Error::Full { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    for _ in 0..READER_WAIT_STEPS {
        if catalog.free_retired(max_spares)? {
            break;
        }
        thread::sleep(READER_WAIT_STEP);
    }
    Ok(())
}

/// Replaces a group by one segment of its pinned records, if there is room for that.
fn compact(catalog: &Catalog, group: Group, pins: &Pins) -> Result<()> {
    if group.len_bytes() > catalog.rewritable_bytes()? {
        return Ok(());
    }
    let lease = catalog.new_lease();
    rewrite(catalog, Arc::clone(&lease), &group.segments, pins)
        .and_then(|merged| replace(catalog, group.segments, Some(merged), |_| {}))
        .inspect_err(|_| {
            catalog.retire(lease);
            // Report the first failure. The next reclaim frees whatever is left.
            let _ = catalog.free_retired(0);
        })
}

fn check(catalog: &Catalog, view: &View, records: &Range<Offset>) -> Result<()> {
    let path = catalog.folder.path.clone();
    if records.start > records.end || records.end > view.next {
        let records = records.start.get()..records.end.get();
        Err(Error::SnapshotNotDurable { path, records, next: view.next })
    } else if view.replay.remembered.as_ref().is_some_and(|known| records.start < known.start) {
        Err(Error::StaleSnapshot { path, start: records.start })
    } else {
        Ok(())
    }
}

/// The new replay start, and the snapshot that it moves to next, given the `newest` snapshot.
fn advance(view: &View, newest: &Range<Offset>) -> (Offset, Range<Offset>) {
    let Replay { start, remembered, .. } = &view.replay;
    let Some(remembered) = remembered else { return (*start, newest.clone()) };
    // The end of the sealed segment, if any, that holds the remembered snapshot's last record.
    let last = Offset::new(remembered.end.get().saturating_sub(1));
    let boundary = view.sealed_from(last).first().map(|segment| segment.extent.offsets.end);
    match boundary {
        Some(boundary) if boundary <= newest.start => (remembered.start, newest.clone()),
        // Keep the older snapshot: if every one that spans a boundary replaced it, the replay start
        // might never move.
        Some(boundary) if boundary < newest.end => (*start, remembered.clone()),
        _ => (*start, newest.clone()),
    }
}

/// Whether snapshots come faster than segments fill, so that the replay start waits for a rotation.
fn is_held_back(catalog: &Catalog, view: &View, newest: &Range<Offset>) -> bool {
    let (Some(open), Some(remembered)) = (&view.open, &view.replay.remembered) else {
        return false;
    };
    remembered.end > open.extent.offsets.start
        && remembered != newest
        && open.extent.len_bytes >= catalog.budget.segment_max_bytes() / EARLY_ROTATION_DIVISOR
}

/// Lists `new` in place of `old`, along with whatever `edit` changes, and retires `old`.
fn replace(
    catalog: &Catalog,
    old: Vec<Arc<SealedSegment>>,
    new: Option<Arc<SealedSegment>>,
    edit: impl Fn(&mut View),
) -> Result<()> {
    let ids = HashSet::from_iter(old.iter().map(|segment| segment.extent.id));
    catalog.commit(|view| {
        let sealed = Arc::make_mut(&mut view.sealed);
        sealed.retain(|segment| !ids.contains(&segment.extent.id));
        sealed.extend(new.clone());
        sealed.sort_by_key(|segment| segment.extent.offsets.start);
        edit(view);
    })?;
    old.into_iter().for_each(|segment| catalog.retire(Arc::clone(&segment.lease)));
    Ok(())
}
