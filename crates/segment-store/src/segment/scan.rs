//! Reading a segment from front to back without its index or a mapping, stepping over damage.

use std::ops::{ControlFlow, Range};

use super::frame::{self, Frame};
use super::{Extent, HEADER_BYTES};
use crate::folder::Handle;
use crate::index::Hole;
use crate::{Damage, Offset, Result};

const READ_AHEAD_BYTES: u64 = 256 << 10;

/// What a scan finds, in order of offset.
pub(crate) enum Found<'a> {
    /// A frame, and its byte range in the file.
    Frame(Frame<'a>, Range<u64>),
    Hole(Hole),
}

/// A read-ahead buffer over a file.
pub(crate) struct Window<'a> {
    file: &'a Handle,
    end: u64,
    position: u64,
    buffer: Vec<u8>,
}

/// Visits the frames within `extent`, and the holes that bad bytes or a short file leave.
pub(crate) fn scan(
    file: Option<&Handle>,
    extent: &Extent,
    mut visit: impl FnMut(Found<'_>),
) -> Result<()> {
    let visit = |found: Found<'_>| {
        visit(found);
        ControlFlow::Continue(())
    };
    scan_from(file, extent, extent.offsets.start, HEADER_BYTES, visit).map(drop)
}

/// Like [`scan`], from the offset `first`, searching from byte `position`, until `visit` breaks.
pub(crate) fn scan_from(
    file: Option<&Handle>,
    extent: &Extent,
    first: Offset,
    mut position: u64,
    mut visit: impl FnMut(Found<'_>) -> ControlFlow<()>,
) -> Result<ControlFlow<()>> {
    let mut wanted = first..extent.offsets.end;
    let mut cause = Damage::Missing;
    if let Some(file) = file {
        let mut window = Window::new(file, extent.len_bytes)?;
        cause = if window.end < extent.len_bytes { Damage::Truncated } else { Damage::Checksum };
        let mut good_end = position;
        while let Some(bytes) = window.next_candidate(position, extent.salt, &wanted)? {
            position = bytes.start + frame::ALIGN_BYTES as u64;
            let Some(frame) = window.get(&bytes)?.and_then(|b| frame::decode(extent.salt, b))
            else {
                continue;
            };
            let offset = frame.record.offset();
            let hole = Hole { offsets: wanted.start..offset, cause: Damage::Checksum };
            let is_hole = bytes.start > good_end && wanted.start < offset;
            (position, good_end, wanted.start) = (bytes.end, bytes.end, offset.next());
            if (is_hole && visit(Found::Hole(hole)).is_break())
                || visit(Found::Frame(frame, bytes)).is_break()
            {
                return Ok(ControlFlow::Break(()));
            }
        }
    }
    if wanted.is_empty() {
        return Ok(ControlFlow::Continue(()));
    }
    Ok(visit(Found::Hole(Hole { offsets: wanted, cause })))
}

impl<'a> Window<'a> {
    /// A window that looks no further than `len_bytes` into the file.
    pub(crate) fn new(file: &'a Handle, len_bytes: u64) -> Result<Self> {
        Ok(Self { file, end: file.len_bytes()?.min(len_bytes), position: 0, buffer: Vec::new() })
    }

    /// These bytes, or `None` past the end.
    pub(crate) fn get(&mut self, bytes: &Range<u64>) -> Result<Option<&[u8]>> {
        Ok(self.at_least(bytes)?.map(|found| &found[..(bytes.end - bytes.start) as usize]))
    }

    /// These bytes and whatever was read along with them.
    fn at_least(&mut self, bytes: &Range<u64>) -> Result<Option<&[u8]>> {
        if bytes.end > self.end {
            return Ok(None);
        }
        if bytes.start < self.position || bytes.end > self.position + self.buffer.len() as u64 {
            let end = (bytes.start + READ_AHEAD_BYTES).clamp(bytes.end, self.end);
            self.position = bytes.start;
            self.buffer.resize((end - bytes.start) as usize, 0);
            self.file.read_at(&mut self.buffer, bytes.start)?;
        }
        Ok(Some(&self.buffer[(bytes.start - self.position) as usize..]))
    }

    /// The first byte range from `position` on that looks like the frame of a wanted offset.
    fn next_candidate(
        &mut self,
        mut position: u64,
        salt: u64,
        wanted: &Range<Offset>,
    ) -> Result<Option<Range<u64>>> {
        while let Some(bytes) = self.at_least(&(position..position + frame::HEAD_BYTES as u64))? {
            let (words, _) = bytes.as_chunks();
            let is_wanted = |word: &_| wanted.contains(&frame::claimed_offset(salt, *word));
            let skipped = words.iter().position(is_wanted).unwrap_or(words.len());
            if let (0, Some(head)) = (skipped, bytes.first_chunk()) {
                let len = frame::len_bytes(frame::claimed_record_bytes(head));
                return Ok(Some(position..position + len as u64));
            }
            position += (skipped * frame::ALIGN_BYTES) as u64;
        }
        Ok(None)
    }
}
