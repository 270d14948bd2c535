//! A copy of a store that is in use, as files to be read one after another.

use std::io::{self, Read};

use crate::Offset;

/// The files of a store as it was at one offset, whatever has happened to it since.
///
/// To restore it, write them into an empty folder. Getting a file and reading it may both wait for
/// the disk. After an error the backup is incomplete, and the store is unharmed.
#[derive(derive_more::Debug)]
pub struct Backup {
    next_offset: Offset,
    #[debug(skip)]
    files: Box<dyn Iterator<Item = io::Result<BackupFile>> + Send>,
}

/// One file of a [`Backup`]. Reading gives exactly [`BackupFile::len_bytes`], or an error.
#[derive(derive_more::Debug)]
pub struct BackupFile {
    name: String,
    len_bytes: u64,
    #[debug(skip)]
    rest: io::Take<Box<dyn Read + Send>>,
}

impl Backup {
    /// A backup made of `files`, for a store other than this crate's. It ends at `next_offset`.
    pub fn new(
        next_offset: Offset,
        files: impl Iterator<Item = io::Result<BackupFile>> + Send + 'static,
    ) -> Self {
        Self { next_offset, files: Box::new(files) }
    }

    /// Where the copy ends. It holds exactly the batches below this offset, which were durable.
    pub fn next_offset(&self) -> Offset {
        self.next_offset
    }
}

impl Iterator for Backup {
    type Item = io::Result<BackupFile>;

    fn next(&mut self) -> Option<Self::Item> {
        self.files.next()
    }
}

impl BackupFile {
    /// The file `name`, which holds the first `len_bytes` of `contents`.
    pub fn new(
        name: impl Into<String>,
        len_bytes: u64,
        contents: impl Read + Send + 'static,
    ) -> Self {
        let contents: Box<dyn Read + Send> = Box::new(contents);
        Self { name: name.into(), len_bytes, rest: contents.take(len_bytes) }
    }

    /// Its name within the store's folder.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its whole length, however much has been read.
    pub fn len_bytes(&self) -> u64 {
        self.len_bytes
    }
}

impl Read for BackupFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.rest.read(buffer)? {
            0 if !buffer.is_empty() && self.rest.limit() > 0 => {
                let (name, missing) = (&self.name, self.rest.limit());
                let cause = format!("{name:?} ends {missing} bytes short of its stated length");
                Err(io::Error::new(io::ErrorKind::UnexpectedEof, cause))
            }
            len => Ok(len),
        }
    }
}
