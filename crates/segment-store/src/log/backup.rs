//! Copying a log while it is in use.
//!
//! Published bytes never change, so the segments of one view form a consistent log while their
//! files exist. A backup holds a weak [`Loan`] on each, upgraded only during a read. So a stalled
//! backup holds no lock, no open file, and no space that the log needs.

use std::io::{self, Cursor, Read};
use std::sync::{Arc, Weak};

use super::catalog::Catalog;
use crate::folder::{Folder, Name};
use crate::index::Index;
use crate::manifest::COPIES;
use crate::segment::{Extent, Loan};
use crate::{Backup, BackupFile, Error, Result};

/// A segment that is still to be copied, from `position` on.
struct Source {
    folder: Weak<Folder>,
    extent: Extent,
    loan: Loan,
    position: u64,
}

pub(super) fn start(catalog: &Catalog) -> Result<Backup> {
    let view = catalog.sync()?;
    let segments = view.segments().filter(|(extent, _)| !extent.offsets.is_empty());
    let sources = Vec::from_iter(segments.map(|(extent, lease)| Source {
        folder: Arc::downgrade(&catalog.folder),
        extent: extent.clone(),
        loan: lease.lend(),
        position: 0,
    }));
    // Mark the copy as cleanly closed, so that damage to it is not mistaken for a torn write.
    let mut manifest = view.to_manifest(*catalog.generation.lock());
    manifest.sealed = sources.iter().map(|source| source.extent.clone()).collect();
    manifest.open = None;
    // Manifests come last, so that an incomplete copy cannot be opened.
    let manifests = COPIES.map(|copy| Ok(in_memory(Name::Manifest(copy), manifest.to_bytes())));
    let segments = sources.into_iter().flat_map(|source| match source.into_files() {
        Ok(files) => files.into_iter().map(Ok).collect(),
        Err(error) => vec![Err(error)],
    });
    // Stop at the first error, so that a failed copy gets no manifest either.
    let files = segments.chain(manifests).scan(false, |has_failed, file| {
        (!std::mem::replace(has_failed, file.is_err())).then_some(file)
    });
    Ok(Backup::new(view.next, files.fuse()))
}

impl Source {
    /// The segment and its index. Damage is copied as it is, so that the copy reports it too.
    fn into_files(self) -> io::Result<Vec<BackupFile>> {
        let Extent { id, len_bytes, .. } = self.extent;
        let (len_bytes, index) = self.with_folder(|folder| {
            let file = folder.open(Name::Segment(id))?;
            // The index's file may be unwritten, or in the middle of being written.
            let index = match Index::open(folder, &self.extent) {
                Ok(Some(index)) => index,
                Ok(None) | Err(_) => Index::build(file.as_ref(), &self.extent)?,
            };
            let found = file.map(|file| file.len_bytes()).transpose()?;
            Ok((found.map(|found| found.min(len_bytes)), index.to_bytes(&self.extent)))
        })?;
        let name = Name::Segment(id).to_string();
        let segment = len_bytes.map(|len_bytes| BackupFile::new(name, len_bytes, self));
        Ok(segment.into_iter().chain([in_memory(Name::Index(id), index)]).collect())
    }

    /// Runs `read` while the folder stays locked and the segment's files stay in place.
    fn with_folder<T>(&self, read: impl FnOnce(&Folder) -> Result<T>) -> io::Result<T> {
        let Some(folder) = self.folder.upgrade() else {
            return Err(io::Error::other("the log was closed during the backup"));
        };
        let Some(_lease) = self.loan.lease.upgrade() else {
            let path = folder.path_of(Name::Segment(self.extent.id));
            return Err(io::Error::other(Error::BackupOvertaken { path }));
        };
        read(&folder).map_err(io::Error::other)
    }
}

impl Read for Source {
    /// The enclosing [`BackupFile`] never reads past the end.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len =
            self.with_folder(|folder| match folder.open(Name::Segment(self.extent.id))? {
                Some(file) => file.read_at(buffer, self.position).map(|()| buffer.len()),
                None => Ok(0),
            })?;
        self.position += len as u64;
        Ok(len)
    }
}

fn in_memory(name: Name, bytes: Vec<u8>) -> BackupFile {
    BackupFile::new(name.to_string(), bytes.len() as u64, Cursor::new(bytes))
}
