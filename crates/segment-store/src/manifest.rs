//! The manifest: the list of segments and the replay start, kept in two copies.
//!
//! Nothing acts on a new manifest until both copies are durable, so either one is enough.

use std::ops::Range;

use crate::folder::{Folder, Name};
use crate::header::{self, Magic, Unreadable};
use crate::segment::Extent;
use crate::{Error, Offset, Result};

const MAGIC: Magic = *b"HOLDFMAN";
pub(crate) const COPIES: [u8; 2] = [0, 1];

/// Flags.
const LAST_IS_OPEN: u64 = 1;
const HAS_REMEMBERED: u64 = 2;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Manifest {
    /// Counts the manifests written, to tell the newer copy.
    pub(crate) generation: u64,
    /// Every record below this offset was durable when the manifest was written.
    pub(crate) next: Offset,
    pub(crate) replay: Replay,
    pub(crate) sealed: Vec<Extent>,
    /// The segment that may have grown since. `None` marks a clean stop.
    pub(crate) open: Option<Extent>,
}

/// Where a replay starts, and what the log knows of the snapshots since.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Replay {
    pub(crate) start: Offset,
    /// The snapshot that the replay start moves to next.
    pub(crate) remembered: Option<Range<Offset>>,
    /// The size of the newest snapshot, for which the reserve keeps room.
    pub(crate) snapshot_bytes: u64,
}

pub(crate) struct Copies {
    pub(crate) newest: Option<Manifest>,
    pub(crate) agree: bool,
    /// The copies that are damaged or missing.
    pub(crate) unreadable: Vec<Name>,
}

/// Both copies of a new manifest, written but not yet renamed into place.
pub(crate) struct Drafts<'a>(&'a Folder);

impl Manifest {
    /// Reads both copies. Segments that have no manifest are an error.
    pub(crate) fn load(folder: &Folder) -> Result<Copies> {
        let (mut copies, mut unreadable) = (Vec::new(), Vec::new());
        for name in COPIES.map(Name::Manifest) {
            match Self::read(folder, name)? {
                Some(manifest) => copies.push(manifest),
                None => unreadable.push(name),
            }
        }
        if copies.is_empty() && folder.names()?.iter().any(|name| name.segment_id().is_some()) {
            return Err(Error::ManifestLost { path: folder.path.clone() });
        }
        let agree = matches!(copies.as_slice(), [first, second] if first == second);
        let newest = copies.into_iter().max_by_key(|copy| copy.generation);
        Ok(Copies { newest, agree, unreadable })
    }

    fn read(folder: &Folder, name: Name) -> Result<Option<Self>> {
        let Some(file) = folder.open(name)? else { return Ok(None) };
        let mut bytes = vec![0; file.len_bytes()? as usize];
        file.read_at(&mut bytes, 0)?;
        match header::decode(MAGIC, &bytes) {
            Ok(words) => Ok(Self::from_words(&words)),
            Err(Unreadable::Damaged) => Ok(None),
            Err(Unreadable::Newer(version)) => {
                Err(Error::NewerFormat { path: folder.path_of(name), version })
            }
        }
    }

    /// Writes both copies under temporary names. A failure here changes nothing.
    pub(crate) fn draft<'a>(&self, folder: &'a Folder) -> Result<Drafts<'a>> {
        let bytes = self.to_bytes();
        for copy in COPIES {
            let file = folder.create(Name::Draft(copy))?;
            file.write_at(&bytes, 0)?;
            file.sync()?;
        }
        Ok(Drafts(folder))
    }

    pub(crate) fn extents(&self) -> impl Iterator<Item = &Extent> {
        self.sealed.iter().chain(&self.open)
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let Self { generation, next, replay, open, .. } = self;
        let flags = open.as_ref().map_or(0, |_| LAST_IS_OPEN)
            | replay.remembered.as_ref().map_or(0, |_| HAS_REMEMBERED);
        let Range { start, end } = replay.remembered.clone().unwrap_or_default();
        let offsets = [*next, replay.start, start, end].map(Offset::get);
        let words = [*generation, flags].into_iter().chain(offsets).chain([replay.snapshot_bytes]);
        header::encode(MAGIC, words.chain(self.extents().flat_map(Extent::to_words)))
    }

    fn from_words(words: &[u64]) -> Option<Self> {
        let (&[generation, flags], rest) = words.split_first_chunk()?;
        let (offsets, rest) = rest.split_first_chunk()?;
        let [next, replay_start, start, end] = offsets.map(Offset::new);
        let (&snapshot_bytes, rest) = rest.split_first()?;
        let (extents, []) = rest.as_chunks() else { return None };
        let mut sealed: Vec<_> = extents.iter().map(Extent::from_words).collect::<Option<_>>()?;
        let in_order = sealed.is_sorted_by(|older, newer| older.offsets.end <= newer.offsets.start)
            && sealed.last().is_none_or(|last| last.offsets.end <= next);
        let open = if flags & LAST_IS_OPEN == 0 { None } else { Some(sealed.pop()?) };
        let remembered = (flags & HAS_REMEMBERED != 0).then_some(start..end);
        let replay = Replay { start: replay_start, remembered, snapshot_bytes };
        in_order.then_some(Self { generation, next, replay, sealed, open })
    }
}

impl Drafts<'_> {
    /// Renames both copies into place. After a failure, the old or the new one may be current.
    pub(crate) fn install(self) -> Result<()> {
        for copy in COPIES {
            self.0.rename(Name::Draft(copy), Name::Manifest(copy))?;
        }
        // Take the old copies' blocks into the reserve before another program gets them. If this
        // fails, it is retried before any other file grows.
        let _ = self.0.quota.fill_reserve(self.0.quota.floor_bytes());
        self.0.sync()
    }
}
