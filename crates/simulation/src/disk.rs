//! The simulated disk, with one planned fault.
//!
//! A fault after a random number of operations would seldom hit the rare ones that matter most, so
//! a fault can also wait for a kind of operation.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use segment_store::disk::{Disk, Fault, File, SimDisk};

#[derive(Clone)]
pub(crate) struct FaultyDisk {
    pub(crate) inner: SimDisk,
    plan: Arc<Mutex<Option<Planned>>>,
}

/// The event from which a fault's countdown of operations starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cue {
    Now,
    FolderSync,
    NewSegment,
}

#[derive(Debug, Clone, Copy)]
enum Planned {
    Waiting { fault: Fault, cue: Cue, after: u64 },
    Set { fault: Fault, operation: u64 },
}

impl FaultyDisk {
    pub(crate) fn new(inner: SimDisk) -> Self {
        Self { inner, plan: Arc::default() }
    }

    /// Replaces a fault that still waits for its cue, but not one that is counting down.
    pub(crate) fn plan_fault(&self, fault: Fault, cue: Cue, after: u64) {
        if !matches!(*self.plan.lock(), Some(Planned::Set { .. })) {
            *self.plan.lock() = Some(Planned::Waiting { fault, cue, after });
            self.give_cue(Cue::Now);
        }
    }

    pub(crate) fn has_fault_planned(&self) -> bool {
        self.plan.lock().is_some()
    }

    pub(crate) fn struck(&self) -> Option<Fault> {
        match (*self.plan.lock())? {
            Planned::Set { fault, operation } if operation < self.inner.operations() => Some(fault),
            _ => None,
        }
    }

    fn give_cue(&self, given: Cue) {
        let mut plan = self.plan.lock();
        if let Some(Planned::Waiting { fault, cue, after }) = *plan
            && cue == given
        {
            *plan = Some(Planned::Set { fault, operation: self.inner.operations() + after });
            self.inner.fail_after(after, fault);
        }
    }

    fn note_name(&self, path: &Path) {
        if is_segment(path) {
            self.give_cue(Cue::NewSegment);
        }
    }
}

impl Disk for FaultyDisk {
    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        self.inner.create_dir(dir)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>> {
        self.inner.list(dir)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.give_cue(Cue::FolderSync);
        self.inner.sync_dir(dir)
    }

    fn free_bytes(&self, dir: &Path) -> io::Result<u64> {
        self.inner.free_bytes(dir)
    }

    fn size_bytes(&self, dir: &Path) -> io::Result<Option<u64>> {
        self.inner.size_bytes(dir)
    }

    fn lock(&self, path: &Path) -> io::Result<Box<dyn Send + Sync>> {
        self.inner.lock(path)
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        self.note_name(path);
        self.inner.create(path)
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        self.inner.open(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.note_name(to);
        self.inner.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.inner.remove(path)
    }

    fn random(&self) -> io::Result<u64> {
        self.inner.random()
    }
}

pub(crate) fn is_segment(path: &Path) -> bool {
    path.extension().is_some_and(|kind| kind == "mmm")
}
