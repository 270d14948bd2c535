//! The length of every file in a folder, the cap on their sum, and the reserve.
//!
//! The reserve is a file that only holds space. When the cap or a full disk stops another file from
//! growing, the reserve shrinks by the shortfall. Its last few blocks, the floor, are for manifests
//! alone, so that segments can always be dropped and a log can always be opened.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::Name;
use crate::disk::{Disk, File};
use crate::error::is_full;

const BLOCK_BYTES: u64 = 4096;

pub(crate) struct Quota {
    disk: Arc<dyn Disk>,
    dir: PathBuf,
    ledger: Mutex<Ledger>,
    /// Held while the reserve file is resized. `draw` keeps it until it has retried its write, so
    /// that `fill_reserve` cannot take back the space just freed.
    resizing: Mutex<()>,
}

struct Ledger {
    lengths: HashMap<Name, u64>,
    total_bytes: u64,
    /// The most that the files may take under the cap.
    ceiling_bytes: u64,
    /// The most that the files may take of the file system, leaving the rest to other programs.
    share_bytes: u64,
}

impl Quota {
    pub(super) fn new(disk: Arc<dyn Disk>, dir: &Path) -> Self {
        let (ceiling_bytes, share_bytes) = (u64::MAX, u64::MAX);
        let ledger =
            Ledger { lengths: HashMap::default(), total_bytes: 0, ceiling_bytes, share_bytes };
        Self { disk, dir: dir.into(), ledger: Mutex::new(ledger), resizing: Mutex::new(()) }
    }

    pub(crate) fn total_bytes(&self) -> u64 {
        self.ledger.lock().total_bytes
    }

    pub(crate) fn len_bytes(&self, name: Name) -> u64 {
        self.ledger.lock().len_bytes(name)
    }

    pub(crate) fn free_bytes(&self) -> io::Result<u64> {
        self.disk.free_bytes(&self.dir)
    }

    pub(crate) fn disk_size_bytes(&self) -> io::Result<Option<u64>> {
        self.disk.size_bytes(&self.dir)
    }

    /// The part of the reserve that only manifests may use: both copies, twice over.
    pub(crate) fn floor_bytes(&self) -> u64 {
        4 * self.len_bytes(Name::Manifest(0)).max(1).next_multiple_of(BLOCK_BYTES)
    }

    /// How much a segment could grow, using the reserve down to its floor.
    pub(crate) fn attainable_bytes(&self) -> io::Result<u64> {
        let held = self.len_bytes(Name::Reserve);
        Ok(self.unclaimed_bytes()?.saturating_add(held).saturating_sub(self.floor_bytes()))
    }

    pub(crate) fn ceiling_bytes(&self) -> u64 {
        self.ledger.lock().ceiling_bytes
    }

    pub(crate) fn set_ceiling(&self, ceiling_bytes: u64) {
        self.ledger.lock().ceiling_bytes = ceiling_bytes;
    }

    pub(crate) fn update_share(&self, update: impl FnOnce(u64) -> u64) {
        let mut ledger = self.ledger.lock();
        ledger.share_bytes = update(ledger.share_bytes);
    }

    /// Grows the reserve to `len_bytes`, or as near as there is room for.
    pub(crate) fn fill_reserve(&self, len_bytes: u64) -> io::Result<()> {
        if self.len_bytes(Name::Reserve) >= len_bytes {
            return Ok(());
        }
        let _resizing = self.resizing.lock();
        let held = self.len_bytes(Name::Reserve);
        let end = len_bytes.min(held.saturating_add(self.unclaimed_bytes()?));
        let end = end / BLOCK_BYTES * BLOCK_BYTES;
        if end <= held {
            return Ok(());
        }
        let grown = self.reserve().and_then(|file| {
            self.grow_if_free(Name::Reserve, &*file, end, || file.allocate(held..end))
        });
        grown.or_else(|error| if is_full(&error) { Ok(()) } else { Err(error) })
    }

    pub(crate) fn trim_reserve(&self, len_bytes: u64) -> io::Result<()> {
        let _resizing = self.resizing.lock();
        if self.len_bytes(Name::Reserve) > len_bytes { self.cut_reserve(len_bytes) } else { Ok(()) }
    }

    /// Notes a length that was measured, or that a file has shrunk to.
    pub(super) fn note(&self, name: Name, len_bytes: u64) {
        self.ledger.lock().set(name, len_bytes);
    }

    /// Creates a file. Even an empty one can need a block, for its name.
    pub(super) fn create(&self, name: Name, path: &Path) -> io::Result<Box<dyn File>> {
        let file = self.draw(name, BLOCK_BYTES, || self.disk.create(path))?;
        self.note(name, 0);
        Ok(file)
    }

    /// Runs `write`, which extends `file` to `end`, using the reserve if necessary.
    pub(super) fn grow(
        &self,
        name: Name,
        file: &dyn File,
        end: u64,
        write: impl Fn() -> io::Result<()>,
    ) -> io::Result<()> {
        let growth = end.saturating_sub(self.len_bytes(name));
        if growth == 0 {
            return write();
        }
        let floor = self.floor_for(name);
        self.fill_reserve(floor)?;
        if self.len_bytes(Name::Reserve) < floor {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.draw(name, growth, || self.grow_if_free(name, file, end, &write))
    }

    /// Like [`Quota::grow`], but leaves the reserve alone.
    pub(super) fn grow_if_free(
        &self,
        name: Name,
        file: &dyn File,
        end: u64,
        write: impl Fn() -> io::Result<()>,
    ) -> io::Result<()> {
        let before = self.ledger.lock().book(name, end)?;
        let written = write();
        // A write that runs out of space leaves behind the part that fitted.
        if written.as_ref().is_err_and(is_full) {
            file.truncate(before)?;
            self.note(name, before);
        }
        written
    }

    /// Runs `attempt`, which needs `bytes`. While it lacks space, cuts the reserve and retries.
    fn draw<T>(
        &self,
        name: Name,
        bytes: u64,
        attempt: impl Fn() -> io::Result<T>,
    ) -> io::Result<T> {
        let is_refused = |result: &io::Result<T>| result.as_ref().is_err_and(is_full);
        let mut result = attempt();
        if !is_refused(&result) {
            return result;
        }
        let _resizing = self.resizing.lock();
        // Another program may take the freed space, and the file system needs some for metadata, so
        // each cut is at least twice the last.
        let mut cut = 0;
        while is_refused(&result) {
            let held = self.len_bytes(Name::Reserve);
            let spendable = held.saturating_sub(self.floor_for(name));
            let missing = bytes.saturating_sub(self.unclaimed_bytes()?);
            if missing > spendable || spendable == 0 {
                return if missing == 0 { attempt() } else { result };
            }
            cut = missing.max(2 * cut).max(1).next_multiple_of(BLOCK_BYTES).min(spendable);
            self.cut_reserve(held - cut)?;
            result = attempt();
        }
        result
    }

    /// How much of the reserve this file must leave untouched.
    fn floor_for(&self, name: Name) -> u64 {
        if matches!(name, Name::Draft(_)) { 0 } else { self.floor_bytes() }
    }

    /// The free space that the file system and the log's own limits both allow.
    fn unclaimed_bytes(&self) -> io::Result<u64> {
        let free_bytes = self.free_bytes()?;
        let ledger = self.ledger.lock();
        Ok(free_bytes.min(ledger.max_bytes().saturating_sub(ledger.total_bytes)))
    }

    fn cut_reserve(&self, len_bytes: u64) -> io::Result<()> {
        self.reserve()?.truncate(len_bytes)?;
        self.note(Name::Reserve, len_bytes);
        Ok(())
    }

    fn reserve(&self) -> io::Result<Box<dyn File>> {
        let path = self.dir.join(Name::Reserve.to_string());
        match self.disk.open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => self.disk.create(&path),
            opened => opened,
        }
    }
}

impl Ledger {
    fn max_bytes(&self) -> u64 {
        self.ceiling_bytes.min(self.share_bytes)
    }

    fn len_bytes(&self, name: Name) -> u64 {
        self.lengths.get(&name).copied().unwrap_or(0)
    }

    fn set(&mut self, name: Name, len_bytes: u64) {
        let before = match len_bytes {
            0 => self.lengths.remove(&name),
            _ => self.lengths.insert(name, len_bytes),
        };
        self.total_bytes = self.total_bytes - before.unwrap_or(0) + len_bytes;
    }

    /// Charges a file's growth to `end`, if the limits allow, and returns its earlier length.
    fn book(&mut self, name: Name, end: u64) -> io::Result<u64> {
        let before = self.len_bytes(name);
        if end > before {
            if self.total_bytes + (end - before) > self.max_bytes() {
                return Err(io::ErrorKind::StorageFull.into());
            }
            self.set(name, end);
        }
        Ok(before)
    }
}
