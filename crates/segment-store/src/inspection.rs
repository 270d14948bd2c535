//! Looking through a log that is not in use, without changing a byte of it.
//!
//! A log that was not closed is shown as recovery would leave it.

use std::cell::LazyCell;
use std::ops::{ControlFlow, Range};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use crate::disk::{Disk, OsDisk};
use crate::folder::{Folder, Handle, Name};
use crate::index::{Hole, Index, Posting};
use crate::log::find_end;
use crate::manifest::Manifest;
use crate::segment::{Extent, Found, scan};
use crate::{Corruption, Error, Offset, QueueId, Record, Result};

/// A log that is open for reading alone. Until it is dropped, nobody can open it to write.
#[derive(derive_more::Debug)]
pub struct Inspection {
    #[debug("{:?}", folder.path)]
    folder: Folder,
    #[debug(skip)]
    manifest: Manifest,
    bad_copies: Vec<Name>,
}

/// What [`Inspection::scan`] finds.
#[derive(Debug)]
#[non_exhaustive]
pub enum Finding<'a> {
    /// A sound record, and the file that holds it.
    Record(Record<'a>, &'a Path),
    /// Records that are lost.
    Loss(Loss),
    /// A copy of the manifest or a segment's header is damaged or missing. That costs no record.
    DamagedCopy(PathBuf),
    /// An index is missing or bad, as it may be after any crash. It is rebuilt when it is needed.
    BadIndex(PathBuf),
}

/// Lost records, and what the index still knows of them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loss {
    /// Which they are, and why.
    pub corruption: Corruption,
    /// The queues of each lost record, in order of offset. `None` if the index is lost too.
    pub queues: Option<Vec<(Offset, QueueId)>>,
}

impl Inspection {
    /// Opens the log in `dir`, which may be on a read-only file system.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = path::absolute(&dir).map_err(|e| Error::io("find", dir.as_ref(), e))?;
        Self::open_on(OsDisk::READ_ONLY, dir)
    }

    /// Like [`Inspection::open`], on another disk than the operating system's.
    pub fn open_on(disk: impl Disk, dir: impl AsRef<Path>) -> Result<Self> {
        let folder = Folder::lock_existing(Arc::new(disk), dir.as_ref())?;
        let copies = Manifest::load(&folder)?;
        let mut manifest = copies.newest.ok_or(Error::NoLog { path: folder.path.clone() })?;
        // A crash while the very first manifest is installed leaves one copy, and no segment.
        let bad_copies = if manifest.generation > 1 { copies.unreadable } else { Vec::new() };
        if let Some(open) = &mut manifest.open {
            find_end(folder.open(Name::Segment(open.id))?.as_ref(), open)?;
        }
        Ok(Self { folder, manifest, bad_copies })
    }

    /// Whether the log was closed. If not, damage to its last batch looks like a torn write.
    pub fn was_closed(&self) -> bool {
        self.manifest.open.is_none()
    }

    /// Where a replay starts. Earlier records are read only by queue.
    pub fn replay_start(&self) -> Offset {
        self.manifest.replay.start
    }

    /// The offsets of the latest snapshot that the log remembers.
    pub fn snapshot(&self) -> Option<Range<Offset>> {
        self.manifest.replay.remembered.clone()
    }

    /// Checks every file, and visits every record and loss in order, until `visit` breaks.
    pub fn scan(&self, mut visit: impl FnMut(Finding<'_>) -> ControlFlow<()>) -> Result<()> {
        let mut bad_copies = self.bad_copies.iter().map(|name| self.folder.path_of(*name));
        let mut flow = bad_copies.try_for_each(|path| visit(Finding::DamagedCopy(path)));
        for extent in self.manifest.extents() {
            if flow.is_break() {
                break;
            }
            self.scan_segment(extent, &mut |finding| {
                if flow.is_continue() {
                    flow = visit(finding);
                }
            })?;
        }
        Ok(())
    }

    fn scan_segment(&self, extent: &Extent, visit: &mut impl FnMut(Finding<'_>)) -> Result<()> {
        let path = self.folder.path_of(Name::Segment(extent.id));
        let file = self.folder.open(Name::Segment(extent.id))?;
        if let Some(file) = &file
            && has_bad_header(file, extent)?
        {
            visit(Finding::DamagedCopy(path.clone()));
        }
        let is_sealed = self.manifest.open.as_ref() != Some(extent);
        let index = if is_sealed { Index::open(&self.folder, extent)? } else { None };
        if is_sealed && index.is_none() {
            visit(Finding::BadIndex(self.folder.path_of(Name::Index(extent.id))));
        }
        // A rewritten segment records earlier holes only in its index, not as bad bytes.
        let mut carried = index.iter().flat_map(|index| index.holes.clone()).peekable();
        // The index names the queues of lost records. It is sorted only once damage is found.
        let postings = index.as_ref().map(|index| LazyCell::new(move || sorted_by_offset(index)));
        let loss = |hole: Hole, queues| {
            let corruption = Corruption::new(&path, hole.offsets, hole.cause);
            Finding::Loss(Loss { corruption, queues })
        };
        scan(file.as_ref(), extent, |found| match found {
            Found::Frame(frame, _) => {
                let offset = frame.record.offset();
                while let Some(hole) = carried.next_if(|hole| hole.offsets.end <= offset) {
                    visit(loss(hole, None));
                }
                visit(Finding::Record(frame.record, &path));
            }
            Found::Hole(mut hole) => {
                let mut queues = postings.as_ref().map(|postings| {
                    let below = |end| postings.partition_point(|(offset, _)| *offset < end);
                    postings[below(hole.offsets.start)..below(hole.offsets.end)].to_vec()
                });
                while carried.next_if(|old| old.offsets.end <= hole.offsets.end).is_some() {
                    queues = None;
                }
                // Narrow the hole to its indexed records: the offsets around them were reclaimed.
                if hole.offsets.end <= self.replay_start()
                    && let Some(queues) = &queues
                    && let (Some((first, _)), Some((last, _))) = (queues.first(), queues.last())
                {
                    hole.offsets = *first..last.next();
                }
                visit(loss(hole, queues));
            }
        })
    }
}

fn sorted_by_offset(index: &Index) -> Vec<(Offset, QueueId)> {
    let rows = index.rows();
    let all = rows.as_chunks().0.iter().map(Posting::from_row);
    let mut postings = Vec::from_iter(all.map(|posting| (posting.offset, posting.queue)));
    postings.sort_unstable();
    postings
}

/// Returns false for a file too short for a header, since its lost records are reported instead.
fn has_bad_header(file: &Handle, extent: &Extent) -> Result<bool> {
    let expected = extent.header();
    if file.len_bytes()? < expected.len() as u64 {
        return Ok(false);
    }
    let mut found = vec![0; expected.len()];
    file.read_at(&mut found, 0)?;
    Ok(found != expected)
}
