//! The `.idx` file of a sealed segment.
//!
//! The file is verified before its first use, and rebuilt from the segment if it is missing,
//! damaged, or another segment's. So it is synced only if it lists holes (lost offsets), which a
//! rewritten segment records nowhere else.

use std::borrow::Cow;

use crc32c::crc32c_append;

use super::{Hole, Posting, ROW_BYTES, Row, sort};
use crate::Result;
use crate::disk::Mapping;
use crate::folder::{Folder, Handle, Name};
use crate::header::{self, Magic};
use crate::segment::{Extent, Found, scan};

const MAGIC: Magic = *b"HOLDFIDX";
const HEADER_BYTES: usize = header::len_bytes(8);
const STEP_BYTES: usize = 256 << 10;

/// A sealed segment's index, known to be good.
pub(crate) struct Index {
    rows: Rows,
    pub(crate) holes: Vec<Hole>,
}

enum Rows {
    /// The whole file, which has `count` postings.
    Mapped { mapping: Box<dyn Mapping>, count: usize },
    /// Used when the file cannot be written, as on a full disk, so that reads still work.
    InMemory(Vec<Row>),
}

impl Index {
    /// Maps the index of the segment in `frames`, rebuilding it first if need be.
    pub(crate) fn load(folder: &Folder, frames: Option<&Handle>, extent: &Extent) -> Result<Self> {
        if let Some(index) = Self::open(folder, extent)? {
            return Ok(index);
        }
        tracing::info!(path = ?folder.path_of(Name::Index(extent.id)), "rebuilding an index");
        let rebuilt = Self::rebuild(folder, frames, extent)?;
        Ok(Self::open(folder, extent)?.unwrap_or(rebuilt))
    }

    /// Builds the index from the segment's frames, and saves it.
    pub(crate) fn rebuild(
        folder: &Folder,
        frames: Option<&Handle>,
        extent: &Extent,
    ) -> Result<Self> {
        let index = Self::build(frames, extent)?;
        save(folder, extent, [index.rows().as_chunks().0], &index.holes);
        Ok(index)
    }

    /// Builds the index from the segment's frames, without saving it.
    pub(crate) fn build(frames: Option<&Handle>, extent: &Extent) -> Result<Self> {
        let (mut rows, mut holes) = (Vec::new(), Vec::new());
        scan(frames, extent, |found| match found {
            Found::Frame(frame, bytes) => Posting::push_all(frame.record, bytes, &mut rows),
            Found::Hole(hole) => holes.push(hole),
        })?;
        sort(&mut rows);
        Ok(Self { rows: Rows::InMemory(rows), holes })
    }

    /// The bytes of its postings.
    pub(crate) fn rows(&self) -> Cow<'_, [u8]> {
        match &self.rows {
            Rows::Mapped { mapping, count } => mapping
                .get(HEADER_BYTES..HEADER_BYTES + count * ROW_BYTES)
                .expect("the file's length was checked before it was mapped"),
            Rows::InMemory(rows) => Cow::Borrowed(rows.as_flattened()),
        }
    }

    /// The contents of the index file.
    pub(crate) fn to_bytes(&self, extent: &Extent) -> Vec<u8> {
        let (rows, holes) = (self.rows(), Vec::from_iter(self.holes.iter().flat_map(Hole::to_row)));
        let checksum = crc32c_append(crc32c_append(0, &rows), &holes);
        let header = encode_header(extent, rows.len() + holes.len(), self.holes.len(), checksum);
        [&header, &*rows, &holes].concat()
    }

    /// Verifies the file with plain reads, since a bad sector in a mapping kills the process.
    pub(crate) fn open(folder: &Folder, extent: &Extent) -> Result<Option<Self>> {
        let Some(file) = folder.open(Name::Index(extent.id))? else { return Ok(None) };
        let len_bytes = file.len_bytes()?;
        let Some(body_bytes) = len_bytes.checked_sub(HEADER_BYTES as u64) else { return Ok(None) };
        let mut buffer = vec![0; HEADER_BYTES];
        file.read_at(&mut buffer, 0)?;
        let words = header::decode(MAGIC, &buffer).unwrap_or_default();
        let Some(&[postings, holes, checksum]) = words.strip_prefix(&extent.to_words()) else {
            return Ok(None);
        };
        if postings.saturating_add(holes).saturating_mul(ROW_BYTES as u64) != body_bytes {
            return Ok(None);
        }
        let mut found = 0;
        for position in (HEADER_BYTES as u64..len_bytes).step_by(STEP_BYTES) {
            buffer.resize((len_bytes - position).min(STEP_BYTES as u64) as usize, 0);
            file.read_at(&mut buffer, position)?;
            found = crc32c_append(found, &buffer);
        }
        if u64::from(found) != checksum {
            return Ok(None);
        }
        buffer.resize(holes as usize * ROW_BYTES, 0);
        file.read_at(&mut buffer, len_bytes - holes * ROW_BYTES as u64)?;
        let holes = buffer.as_chunks().0.iter().map(Hole::from_row).collect();
        let rows = Rows::Mapped { mapping: file.map(len_bytes)?, count: postings as usize };
        Ok(Some(Self { rows, holes }))
    }
}

/// Writes a segment's index. A failure is only logged, since the first reader will rebuild it.
pub(crate) fn save<'a>(
    folder: &Folder,
    extent: &Extent,
    stretches: impl IntoIterator<Item = &'a [Row]>,
    holes: &[Hole],
) {
    if let Err(error) = try_save(folder, extent, stretches, holes) {
        tracing::warn!(%error, "an index was not saved, and will be rebuilt when it is needed");
    }
}

/// Writes a segment's index, or leaves none.
pub(crate) fn try_save<'a>(
    folder: &Folder,
    extent: &Extent,
    stretches: impl IntoIterator<Item = &'a [Row]>,
    holes: &[Hole],
) -> Result<()> {
    let saved = folder.create(Name::Index(extent.id)).and_then(|file| {
        let (mut body_bytes, mut checksum) = (0, 0);
        let mut write = |rows: &[Row]| {
            let (bytes, position) = (rows.as_flattened(), HEADER_BYTES + body_bytes);
            (body_bytes, checksum) = (body_bytes + bytes.len(), crc32c_append(checksum, bytes));
            file.write_at(bytes, position as u64)
        };
        let mut rows = Vec::new();
        for stretch in
            stretches.into_iter().flat_map(|stretch| stretch.chunks(STEP_BYTES / ROW_BYTES))
        {
            rows.extend_from_slice(stretch);
            if rows.len() >= STEP_BYTES / ROW_BYTES {
                write(&rows)?;
                rows.clear();
            }
        }
        rows.extend(holes.iter().map(Hole::to_row));
        write(&rows)?;
        file.write_at(&encode_header(extent, body_bytes, holes.len(), checksum), 0)?;
        if holes.is_empty() { Ok(()) } else { file.sync() }
    });
    saved.inspect_err(|_| drop(folder.remove(Name::Index(extent.id))))
}

fn encode_header(extent: &Extent, body_bytes: usize, holes: usize, checksum: u32) -> Vec<u8> {
    let counts = [body_bytes / ROW_BYTES - holes, holes].map(|count| count as u64);
    header::encode(MAGIC, extent.to_words().into_iter().chain(counts).chain([checksum.into()]))
}
