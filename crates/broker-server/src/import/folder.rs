//! The layout of an mmmq data folder.
//!
//! A topic's folder holds segments, `<first offset, 19 digits>.mmm`, each with an `.idx`, and
//! `checkpoints/NAME.checkpoint`. A topic with `/` in its name lies deeper, and in later releases
//! all lie under `topics`.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use broker_connectors::dispatcher::check_name;

use super::Warn;

const OFFSET_DIGITS: usize = 19;
const INDEX_ENTRY_BYTES: u64 = 8;
/// The most subfolders that [`holds_mmmq_data`] searches, since it may be given any folder.
const MAX_FOLDERS_SEARCHED: usize = 1000;

pub(super) struct TopicFolder {
    pub(super) path: PathBuf,
    /// In order, and without overlap.
    pub(super) segments: Vec<Segment>,
}

pub(super) struct Segment {
    pub(super) path: PathBuf,
    pub(super) first_offset: u64,
    /// The number of entries in its index. Data past the last of them was never committed.
    pub(super) count: u64,
}

pub(crate) fn holds_mmmq_data(root: &Path) -> bool {
    walk(root).take(MAX_FOLDERS_SEARCHED).flatten().any(|(_, offsets)| !offsets.is_empty())
}

pub(super) fn find_topics(root: &Path) -> anyhow::Result<Vec<TopicFolder>> {
    let mut topics = Vec::new();
    for found in walk(root) {
        let (path, offsets) = found?;
        if !offsets.is_empty() {
            topics.push(TopicFolder::open(path, offsets)?);
        }
    }
    Ok(topics)
}

/// Each folder from `root` down, once, with the first offsets of the segments in it.
fn walk(root: &Path) -> impl Iterator<Item = anyhow::Result<(PathBuf, BTreeSet<u64>)>> {
    let (mut waiting, mut seen) = (vec![root.to_owned()], HashSet::new());
    std::iter::from_fn(move || {
        let (folder, mut offsets) = (waiting.pop()?, BTreeSet::new());
        let mut look = || {
            if seen.insert(folder.canonicalize()?) {
                for path in list(&folder)?.into_iter().rev() {
                    if !path.is_dir() {
                        offsets.extend(first_offset(&path));
                    } else if !path.ends_with("lost+found") {
                        waiting.push(path);
                    }
                }
            }
            io::Result::Ok(())
        };
        let looked = look().with_context(unreadable(&folder));
        Some(looked.map(|()| (folder, offsets)))
    })
}

fn list(folder: &Path) -> io::Result<BTreeSet<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

fn first_offset(path: &Path) -> Option<u64> {
    let (digits, extension) = path.file_name()?.to_str()?.split_once('.')?;
    let is_offset =
        digits.len() == OFFSET_DIGITS && digits.bytes().all(|byte| byte.is_ascii_digit());
    (is_offset && matches!(extension, "mmm" | "idx")).then(|| digits.parse().ok())?
}

pub(super) fn unreadable(path: &Path) -> impl FnOnce() -> String {
    move || format!("cannot read {}", path.display())
}

impl TopicFolder {
    fn open(path: PathBuf, offsets: BTreeSet<u64>) -> anyhow::Result<Self> {
        let mut segments: Vec<Segment> = Vec::new();
        for first_offset in offsets {
            let segment = Segment::open(&path, first_offset)?;
            ensure!(
                segments.last().is_none_or(|last| last.end() <= first_offset),
                "{} overlaps the segment before it; nothing was imported",
                segment.path.display()
            );
            segments.push(segment);
        }
        Ok(Self { path, segments })
    }

    pub(super) fn count(&self) -> u64 {
        self.segments.iter().map(|segment| segment.count).sum()
    }

    pub(super) fn warn_of_gaps(&self, warn: Warn<'_>) {
        for (before, after) in self.segments.iter().zip(self.segments.iter().skip(1)) {
            if before.end() < after.first_offset {
                let (path, first, last) =
                    (self.path.display(), before.end(), after.first_offset - 1);
                warn(format_args!("{path}: entries {first} to {last} are missing"));
            }
        }
    }

    /// Each dispatcher's next offset. A damaged one is 0, which repeats messages and loses none.
    pub(super) fn checkpoints(&self, warn: Warn<'_>) -> anyhow::Result<Vec<(String, u64)>> {
        let folder = self.path.join("checkpoints");
        let paths = unless_missing(list(&folder)).with_context(unreadable(&folder))?;
        let end = self.segments.last().map_or(0, Segment::end);
        let mut checkpoints = Vec::new();
        for path in paths.unwrap_or_default() {
            let file_name = path.file_name().unwrap_or_default().to_string_lossy();
            let Some(name) = file_name.strip_suffix(".checkpoint") else { continue };
            if let Err(cause) = check_name(name) {
                warn(format_args!("{}: this checkpoint is left out: {cause}", path.display()));
                continue;
            }
            let mut bytes = Vec::new();
            let read = fs::File::open(&path).and_then(|file| file.take(9).read_to_end(&mut bytes));
            read.with_context(unreadable(&path))?;
            let offset = match <[u8; 8]>::try_from(&*bytes).map(u64::from_be_bytes) {
                Ok(offset) if offset <= end => offset,
                Err(_) if bytes.is_empty() => 0,
                _ => {
                    let path = path.display();
                    warn(format_args!("{path} is damaged, so {name} starts at the oldest message"));
                    0
                }
            };
            checkpoints.push((name.to_owned(), offset));
        }
        Ok(checkpoints)
    }
}

impl Segment {
    fn open(folder: &Path, first_offset: u64) -> anyhow::Result<Self> {
        let path = folder.join(format!("{first_offset:0OFFSET_DIGITS$}.mmm"));
        let index = path.with_extension("idx");
        let size = |path: &Path| {
            let found = unless_missing(fs::metadata(path)).with_context(unreadable(path))?;
            anyhow::Ok(found.map(|metadata| metadata.len()))
        };
        // A file without its partner suggests an incomplete copy. If it is empty, mmmq crashed
        // between creating the two, and nothing is lost.
        let (data_bytes, index_bytes) = (size(&path)?, size(&index)?);
        for (missing, bytes, other_bytes) in
            [(&path, data_bytes, index_bytes), (&index, index_bytes, data_bytes)]
        {
            ensure!(
                bytes.is_some() || other_bytes.unwrap_or(0) == 0,
                "{} is missing; restore it, or move its other half away to import the rest",
                missing.display()
            );
        }
        Ok(Self { path, first_offset, count: index_bytes.unwrap_or(0) / INDEX_ENTRY_BYTES })
    }

    pub(super) fn end(&self) -> u64 {
        self.first_offset + self.count
    }
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
