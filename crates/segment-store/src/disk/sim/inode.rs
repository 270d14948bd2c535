//! A simulated file: what reads see, what the medium holds, and the changes between the two.

use std::{io, mem};

use fastrand::Rng;

/// A torn write is split into pieces of up to this size, finer than on any real disk.
const MAX_PIECE_BYTES: usize = 512;

/// The system reads whole pages, so a bad sector makes its whole page unreadable.
const PAGE_BYTES: usize = 4096;

#[derive(Default)]
pub(super) struct Inode {
    cached: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Change>,
    spoiled: Vec<usize>,
}

enum Change {
    Write { bytes: Vec<u8>, position: usize },
    SetLen(usize),
}

impl Inode {
    pub(super) fn len_bytes(&self) -> u64 {
        self.cached.len() as u64
    }

    pub(super) fn read(&self, buffer: &mut [u8], position: usize) -> io::Result<()> {
        let range = position..position + buffer.len();
        let pages = range.start / PAGE_BYTES..range.end.div_ceil(PAGE_BYTES);
        if self.spoiled.iter().any(|spoiled| pages.contains(&(spoiled / PAGE_BYTES))) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        buffer.copy_from_slice(self.cached.get(range).ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    pub(super) fn write(&mut self, bytes: &[u8], position: usize) {
        self.spoiled.retain(|spoiled| !(position..position + bytes.len()).contains(spoiled));
        put(&mut self.cached, bytes, position);
        self.unsynced.push(Change::Write { bytes: bytes.into(), position });
    }

    pub(super) fn set_len(&mut self, len: usize) {
        resize(&mut self.cached, len);
        self.unsynced.push(Change::SetLen(len));
    }

    pub(super) fn spoil(&mut self, position: usize) {
        self.spoiled.push(position);
    }

    pub(super) fn sync(&mut self) {
        for change in mem::take(&mut self.unsynced) {
            change.apply(&mut self.durable);
        }
        resize(&mut self.durable, self.cached.len());
    }

    /// Some of the changes reach the medium. The rest stay readable, but no later sync writes them.
    pub(super) fn fail_sync(&mut self, rng: &mut Rng) {
        for change in mem::take(&mut self.unsynced) {
            match (rng.u8(..3), &change) {
                (0, _) => {}
                (1, Change::Write { bytes, position }) => {
                    tear(&mut self.durable, bytes, *position, rng)
                }
                _ => change.apply(&mut self.durable),
            }
        }
    }

    /// Returns the file as the next process finds it. `self` still reads as before, since the
    /// stopped process's threads run on for a moment and may have it mapped.
    pub(super) fn cut_power(&mut self, rng: &mut Rng) -> Self {
        self.fail_sync(rng);
        let (durable, spoiled) = (mem::take(&mut self.durable), self.spoiled.clone());
        Self { cached: durable.clone(), durable, unsynced: Vec::new(), spoiled }
    }
}

impl Change {
    fn apply(&self, file: &mut Vec<u8>) {
        match self {
            Self::Write { bytes, position } => put(file, bytes, *position),
            Self::SetLen(len) => resize(file, *len),
        }
    }
}

fn tear(file: &mut Vec<u8>, bytes: &[u8], position: usize, rng: &mut Rng) {
    let piece_bytes = rng.usize(1..=bytes.len().clamp(1, MAX_PIECE_BYTES));
    for (piece, position) in bytes.chunks(piece_bytes).zip((position..).step_by(piece_bytes)) {
        if rng.bool() {
            put(file, piece, position);
        }
    }
}

fn put(file: &mut Vec<u8>, bytes: &[u8], position: usize) {
    let end = position + bytes.len();
    resize(file, end.max(file.len()));
    file[position..end].copy_from_slice(bytes);
}

/// `Vec::resize`, but quick in the unoptimised builds that tests run in.
fn resize(file: &mut Vec<u8>, len: usize) {
    file.truncate(len);
    file.extend_from_slice(&vec![0; len - file.len()]);
}
