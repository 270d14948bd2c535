//! Opening a folder: finding where the log ends, and making what is kept durable.
//!
//! Every step can be interrupted and run again. `docs/internals/storage-format.md` lists the cases.

use std::collections::VecDeque;

use foldhash::HashSet;

use super::space::Budget;
use crate::folder::{Folder, Handle, Name};
use crate::index::Index;
use crate::manifest::{Copies, Manifest};
use crate::segment::{self, Extent, Found, frame, scan};
use crate::{Offset, Result};

const REWRITE_STEP_BYTES: usize = 8 << 20;

/// Recovers the log, leaves it as if cleanly closed, and returns its manifest.
pub(super) fn recover(folder: &Folder, budget: &Budget) -> Result<Manifest> {
    let names = folder.names()?;
    let Copies { newest, agree: copies_agree, unreadable } = Manifest::load(folder)?;
    if let (Some(_), [name]) = (&newest, unreadable.as_slice()) {
        tracing::warn!(path = ?folder.path_of(*name), "replacing a damaged or missing copy of the manifest");
    }
    let mut manifest = newest.unwrap_or_default();
    budget.note_snapshot(manifest.replay.snapshot_bytes);
    budget.impose(folder)?;
    let kept = manifest.open.take().map(|open| seal(folder, open)).transpose()?;
    if let Some(kept) = &kept {
        manifest.next = kept.offsets.end;
        manifest.sealed.extend((!kept.offsets.is_empty()).then(|| kept.clone()));
    }
    if copies_agree && kept.is_none() {
        // A killed process may have renamed the manifest without syncing the folder.
        folder.sync()?;
    } else {
        manifest.generation += 1;
        manifest.draft(folder)?.install()?;
    }

    // Trim only now: the frames of a torn batch are the proof that the batch before was synced.
    for extent in manifest.extents() {
        folder.trim(Name::Segment(extent.id), extent.len_bytes);
    }
    let listed = HashSet::from_iter(manifest.extents().map(|extent| extent.id));
    let is_unlisted = |name: &Name| name.segment_id().is_some_and(|id| !listed.contains(&id));
    names.into_iter().filter(is_unlisted).try_for_each(|name| folder.remove(name))?;
    Ok(manifest)
}

/// Decides how much of the segment that was open is kept, and makes that durable.
fn seal(folder: &Folder, mut extent: Extent) -> Result<Extent> {
    let file = folder.open(Name::Segment(extent.id))?;
    let unproven = find_end(file.as_ref(), &mut extent)?;
    if let Some(file) = &file {
        // After a kill these bytes may be in the page cache alone, and after a failed sync the
        // kernel may think them clean. Only writing them again makes sure.
        let mut buffer = Vec::new();
        for position in (unproven..extent.len_bytes).step_by(REWRITE_STEP_BYTES) {
            buffer.resize(REWRITE_STEP_BYTES.min((extent.len_bytes - position) as usize), 0);
            file.read_at(&mut buffer, position)?;
            file.overwrite_at(&buffer, position)?;
            file.commit()?;
        }
    }
    if !extent.offsets.is_empty() {
        Index::rebuild(folder, file.as_ref(), &extent)?;
    }
    Ok(extent)
}

/// Moves the end of the open segment's `extent` to where the log ends, and writes nothing. Returns
/// the position from which its bytes may not be durable.
pub(crate) fn find_end(file: Option<&Handle>, extent: &mut Extent) -> Result<u64> {
    match file {
        Some(file) if file.len_bytes()? >= extent.len_bytes => extend_to_last_batch(file, extent),
        // The number of records lost with the file's end is unknown. Count one, so that the loss is
        // reported.
        _ => {
            extent.offsets.end = extent.offsets.end.next();
            Ok(extent.len_bytes)
        }
    }
}

/// Extends `extent` over everything known to be synced, and then over each complete batch. Returns
/// the file position from which no later frame shows the bytes to be synced.
fn extend_to_last_batch(file: &Handle, extent: &mut Extent) -> Result<u64> {
    let len_bytes = file.len_bytes()?.min(segment::MAX_BYTES);
    let most = extent.offsets.start.get().saturating_add(len_bytes / frame::MIN_BYTES as u64);
    let whole_file =
        Extent { offsets: extent.offsets.start..Offset::new(most), len_bytes, ..*extent };

    let (mut synced, mut unproven) = (extent.offsets.end, extent.len_bytes);
    let (mut holes_end, mut seen_end) = (Offset::ZERO, Offset::ZERO);
    let mut batch_ends = VecDeque::new();
    scan(Some(file), &whole_file, |found| match found {
        Found::Hole(hole) => holes_end = hole.offsets.end,
        Found::Frame(frame, bytes) => {
            let offset = frame.record.offset();
            let vouched =
                Offset::new(offset.get().saturating_sub(frame.sync_state.unsynced.into()));
            synced = synced.max(vouched);
            while let Some(&(end, position)) = batch_ends.front()
                && end <= synced
            {
                unproven = unproven.max(position);
                batch_ends.pop_front();
            }
            if frame.sync_state.ends_batch {
                batch_ends.push_back((offset.next(), bytes.end));
            }
            if vouched > extent.offsets.end {
                (extent.offsets.end, extent.len_bytes) = (vouched, bytes.start);
            }
            if frame.sync_state.ends_batch && holes_end <= synced && offset >= extent.offsets.end {
                (extent.offsets.end, extent.len_bytes) = (offset.next(), bytes.end);
            }
            seen_end = offset.next();
        }
    })?;
    if seen_end > extent.offsets.end {
        tracing::info!(offset = %extent.offsets.end, "cut the log before a batch that was torn");
    }
    Ok(unproven)
}
