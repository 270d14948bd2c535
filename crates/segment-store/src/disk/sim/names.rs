//! A simulated disk's folder entries: those that a process sees, and those that are durable.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{io, mem};

use fastrand::Rng;

use super::SharedInode;

type Entries = BTreeMap<PathBuf, SharedInode>;

#[derive(Default)]
pub(super) struct Names {
    cached: Entries,
    durable: Entries,
    unsynced: Vec<Change>,
}

/// A creation, a removal or, with both names, a rename. It happens whole or not at all.
struct Change {
    inode: SharedInode,
    from: Option<PathBuf>,
    to: Option<PathBuf>,
}

impl Names {
    pub(super) fn get(&self, path: &Path) -> io::Result<SharedInode> {
        self.cached.get(path).cloned().ok_or(io::ErrorKind::NotFound.into())
    }

    pub(super) fn list(&self, dir: &Path) -> Vec<OsString> {
        let paths = self.cached.keys().filter(|path| path.parent() == Some(dir));
        paths.filter_map(|path| path.file_name()).map(OsString::from).collect()
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.cached.values().map(|inode| inode.lock().len_bytes()).sum()
    }

    pub(super) fn add(&mut self, path: &Path) -> SharedInode {
        let inode = SharedInode::default();
        self.change(Change { inode: Arc::clone(&inode), from: None, to: Some(path.into()) });
        inode
    }

    /// Removes a file, or renames it if `to` is given.
    pub(super) fn unlink(&mut self, from: &Path, to: Option<&Path>) -> io::Result<()> {
        let inode = self.get(from)?;
        self.change(Change { inode, from: Some(from.into()), to: to.map(Into::into) });
        Ok(())
    }

    pub(super) fn sync(&mut self, dir: &Path) {
        let is_in_dir = |change: &mut Change| {
            change.from.iter().chain(&change.to).any(|path| path.parent() == Some(dir))
        };
        self.unsynced.extract_if(.., is_in_dir).for_each(|change| change.apply(&mut self.durable));
    }

    pub(super) fn cut_power(&mut self, rng: &mut Rng) {
        let kept = mem::take(&mut self.unsynced).into_iter().filter(|_| rng.bool());
        kept.for_each(|change| change.apply(&mut self.durable));
        for inode in self.durable.values_mut() {
            let left = inode.lock().cut_power(rng);
            *inode = SharedInode::new(left.into());
        }
        self.cached.clone_from(&self.durable);
    }

    fn change(&mut self, change: Change) {
        change.apply(&mut self.cached);
        self.unsynced.push(change);
    }
}

impl Change {
    fn apply(&self, entries: &mut Entries) {
        if self.from.is_some() {
            // Match by inode, not name: an earlier rename may have been lost. A file has one name.
            entries.retain(|_, inode| !Arc::ptr_eq(inode, &self.inode));
        }
        entries.extend(self.to.clone().map(|to| (to, Arc::clone(&self.inode))));
    }
}
