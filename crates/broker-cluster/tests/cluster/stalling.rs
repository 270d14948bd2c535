//! A disk on which the store, and not the Raft log, can be made to hang.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::sync::Arc;

use broker_cluster::NodeId;
use parking_lot::Mutex;
use segment_store::disk::{Disk, File, SimDisk};

use crate::rig::{DIR, eventually};

#[derive(Clone)]
pub(crate) struct Stalling {
    pub(crate) disk: SimDisk,
    pub(crate) id: NodeId,
    pub(crate) stalled: Arc<Mutex<Option<NodeId>>>,
}

impl Disk for Stalling {
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        if path.parent() == Some(DIR.as_ref()) && path.extension() == Some("mmm".as_ref()) {
            eventually("the disk to answer", || {
                (*self.stalled.lock() != Some(self.id)).then_some(())
            });
        }
        self.disk.create(path)
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        self.disk.create_dir(dir)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>> {
        self.disk.list(dir)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.disk.sync_dir(dir)
    }

    fn lock(&self, path: &Path) -> io::Result<Box<dyn Send + Sync>> {
        self.disk.lock(path)
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        self.disk.open(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.disk.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.disk.remove(path)
    }

    fn free_bytes(&self, dir: &Path) -> io::Result<u64> {
        self.disk.free_bytes(dir)
    }

    fn random(&self) -> io::Result<u64> {
        self.disk.random()
    }
}
