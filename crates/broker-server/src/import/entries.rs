//! The entries of an mmmq topic, in order.
//!
//! The index has each entry's position, so damage costs that entry alone. An entry is a length (of
//! the next two fields), a CRC32C of the JSON, and the JSON. Integers are big-endian.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{iter, slice};

use anyhow::Context;
use broker_core::dispatch::ImportMark;

use super::folder::{Segment, TopicFolder, unreadable};

const CHECKSUM_BYTES: u64 = 4;
const HEADER_BYTES: u64 = 8;
/// No MQTT packet could carry more.
const MAX_JSON_BYTES: u64 = mqtt_codec::MAX_REMAINING_BYTES as u64;

pub(super) struct Entry<'a> {
    pub(super) segment: &'a Path,
    pub(super) offset: u64,
    pub(super) json: Result<Vec<u8>, Damage>,
    /// The position after this entry, and a fingerprint of all entries up to it.
    pub(super) mark: ImportMark,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Damage {
    #[error("its position or length does not fit the file")]
    OutOfBounds,
    #[error("it is larger than 256 MiB")]
    TooLarge,
    #[error("its checksum is wrong")]
    Checksum,
}

struct Entries<'a> {
    segments: slice::Iter<'a, Segment>,
    open: Option<OpenSegment<'a>>,
    fingerprint: u64,
}

struct OpenSegment<'a> {
    segment: &'a Segment,
    data: File,
    data_bytes: u64,
    index: BufReader<File>,
    offset: u64,
}

pub(super) fn entries(folder: &TopicFolder) -> impl Iterator<Item = anyhow::Result<Entry<'_>>> {
    let mut entries = Entries { segments: folder.segments.iter(), open: None, fingerprint: 0 };
    iter::from_fn(move || entries.read().transpose())
}

impl<'a> Entries<'a> {
    fn read(&mut self) -> anyhow::Result<Option<Entry<'a>>> {
        let open = match self.open.take().filter(|open| open.offset < open.segment.end()) {
            Some(open) => open,
            None => match self.segments.find(|segment| segment.count > 0) {
                Some(segment) => OpenSegment::new(segment)?,
                None => return Ok(None),
            },
        };
        let open = self.open.insert(open);
        let (segment, offset) = (&*open.segment.path, open.offset);
        let json = open.read().with_context(unreadable(segment))?;
        open.offset += 1;

        // FNV-1a's step, over words. The fingerprint is stored, so this must never change.
        let sum = |json: &Vec<u8>| (json.len() as u64) << 32 | u64::from(crc32c::crc32c(json));
        for word in [offset, json.as_ref().map_or(u64::MAX, sum)] {
            self.fingerprint = (self.fingerprint ^ word).wrapping_mul(0x100_0000_01b3);
        }
        let mark = ImportMark { position: offset + 1, fingerprint: self.fingerprint };
        Ok(Some(Entry { segment, offset, json, mark }))
    }
}

impl<'a> OpenSegment<'a> {
    fn new(segment: &'a Segment) -> anyhow::Result<Self> {
        let open = |path: &Path| File::open(path).with_context(unreadable(path));
        let (data, index) = (open(&segment.path)?, open(&segment.path.with_extension("idx"))?);
        let data_bytes = data.metadata().with_context(unreadable(&segment.path))?.len();
        let (index, offset) = (BufReader::new(index), segment.first_offset);
        Ok(Self { segment, data, data_bytes, index, offset })
    }

    fn read(&mut self) -> io::Result<Result<Vec<u8>, Damage>> {
        let mut word = [0; 8];
        self.index.read_exact(&mut word)?;
        let position = u64::from_be_bytes(word);
        // Only the first entry lies at 0. A zeroed index would otherwise repeat it.
        let is_misplaced = position == 0 && self.offset > self.segment.first_offset;
        let room = self.data_bytes.checked_sub(position.saturating_add(HEADER_BYTES));
        let Some(room) = room.filter(|_| !is_misplaced) else {
            return Ok(Err(Damage::OutOfBounds));
        };

        self.data.read_exact_at(&mut word, position)?;
        let header = u64::from_be_bytes(word);
        let (length, checksum) = (header >> 32, header as u32);
        let mut json = match length.checked_sub(CHECKSUM_BYTES).filter(|bytes| *bytes <= room) {
            Some(bytes @ ..=MAX_JSON_BYTES) => vec![0; bytes as usize],
            Some(_) => return Ok(Err(Damage::TooLarge)),
            None => return Ok(Err(Damage::OutOfBounds)),
        };
        self.data.read_exact_at(&mut json, position + HEADER_BYTES)?;
        Ok(if crc32c::crc32c(&json) == checksum { Ok(json) } else { Err(Damage::Checksum) })
    }
}
