//! What Holdfast did to its log, told from the files alone (see `docs/internals/storage-format.md`).

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;

const INTERVAL: Duration = Duration::from_millis(250);
/// Where a segment's header has its first offset.
const FIRST_OFFSET_AT: u64 = 24;

pub(super) struct Segments {
    data: PathBuf,
    next_look: Instant,
    /// The first offset of each segment that has been seen. The names sort by age.
    first_offsets: BTreeMap<PathBuf, u64>,
}

impl Segments {
    pub(super) fn watch(folder: &Path) -> Self {
        Self {
            data: folder.join("data"),
            next_look: Instant::now(),
            first_offsets: BTreeMap::new(),
        }
    }

    /// Notes the segments that are there, unless it has done so lately.
    pub(super) fn look(&mut self) -> Result<()> {
        if Instant::now() < self.next_look {
            return Ok(());
        }
        self.next_look = Instant::now() + INTERVAL;
        for entry in fs::read_dir(&self.data)? {
            let (path, mut word) = (entry?.path(), [0; 8]);
            let mut read = || File::open(&path)?.read_exact_at(&mut word, FIRST_OFFSET_AT);
            // A file may have gone by now, or not have its header yet.
            if path.extension().is_some_and(|ending| ending == "mmm") && read().is_ok() {
                self.first_offsets.insert(path, u64::from_le_bytes(word));
            }
        }
        Ok(())
    }

    /// How many segments continued the log, and how many were rewritten: a rewritten one is newer
    /// than some segment that starts after it.
    pub(super) fn count(&self) -> (u32, u32) {
        let (mut rotations, mut rewrites) = (0, 0);
        let mut offsets = self.first_offsets.values();
        let mut highest = offsets.next();
        for offset in offsets.map(Some) {
            rotations += u32::from(offset > highest);
            rewrites += u32::from(offset < highest);
            highest = highest.max(offset);
        }
        (rotations, rewrites)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_segment_with_older_offsets_is_a_rewrite() {
        let mut segments = Segments::watch(Path::new(""));
        let names = ["1", "2", "3", "4", "5"].map(PathBuf::from);
        segments.first_offsets.extend(names.into_iter().zip([0, 100, 200, 0, 300]));
        assert_eq!(segments.count(), (3, 1));
    }
}
