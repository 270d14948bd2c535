//! Everything that can go wrong, one variant for each cause.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use crate::{Corruption, Offset};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a log or a store failed.
///
/// It is `Clone` because callers that share a sync share its failure.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The disk failed or refused.
    #[error("cannot {action} {path:?}: {cause}")]
    #[non_exhaustive]
    Io {
        /// What was tried, as a verb.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: Arc<io::Error>,
    },
    /// There is no room. Nothing was lost or changed, and the call can be made again.
    #[error("no space is left for {path:?}")]
    #[non_exhaustive]
    Full {
        /// The file that could not grow.
        path: PathBuf,
    },
    /// `max_bytes` is too small for a log to work in.
    #[error("max_bytes is {max_bytes}, but a log needs at least {least_bytes} bytes")]
    #[non_exhaustive]
    CapTooSmall {
        /// The cap that was asked for.
        max_bytes: u64,
        /// The smallest cap allowed.
        least_bytes: u64,
    },
    /// The folder is open already.
    #[error("{path:?} is in use by another process, or is already open in this one")]
    #[non_exhaustive]
    Locked {
        /// The folder.
        path: PathBuf,
    },
    /// The folder holds no log, and is not empty either.
    #[error("{path:?} is not part of a log, and a new log needs a folder of its own")]
    #[non_exhaustive]
    ForeignFile {
        /// One of the files in it.
        path: PathBuf,
    },
    /// There is no log to inspect.
    #[error("{path:?} holds no log")]
    #[non_exhaustive]
    NoLog {
        /// The folder.
        path: PathBuf,
    },
    /// A later release wrote this log. It was left as it is.
    #[error("{path:?} has format version {version}, which only a newer release can read")]
    #[non_exhaustive]
    NewerFormat {
        /// The file with the newer version.
        path: PathBuf,
        /// The version that it has.
        version: u32,
    },
    /// There are segments, but neither copy of the manifest can be read. Nothing was changed.
    #[error("{path:?} holds segments, but both copies of the manifest are missing or damaged")]
    #[non_exhaustive]
    ManifestLost {
        /// The folder.
        path: PathBuf,
    },
    /// A write or a sync failed earlier, so only recovery can tell what the disk holds.
    #[error("{path:?} takes no more writes until it is opened again, after: {cause}")]
    #[non_exhaustive]
    Poisoned {
        /// The folder.
        path: PathBuf,
        /// The first failure.
        cause: Box<Error>,
    },
    /// The log was closed.
    #[error("{path:?} is closed")]
    #[non_exhaustive]
    Closed {
        /// The folder.
        path: PathBuf,
    },
    /// A batch does not start where the log ends.
    #[error("a batch starts at offset {first}, but {path:?} goes on at {next}")]
    #[non_exhaustive]
    OutOfOrder {
        /// The folder.
        path: PathBuf,
        /// The batch's first offset.
        first: Offset,
        /// The log's next offset.
        next: Offset,
    },
    /// A batch would take more than 2 GiB on disk.
    #[error("a batch of {len_bytes} bytes is over the 2 GiB that {path:?} takes at once")]
    #[non_exhaustive]
    BatchTooLarge {
        /// The folder.
        path: PathBuf,
        /// How much the batch holds.
        len_bytes: usize,
    },
    /// A snapshot covers records that are not in the log.
    #[error("a snapshot covers offsets {records:?}, but {path:?} ends at {next}")]
    #[non_exhaustive]
    SnapshotNotDurable {
        /// The folder.
        path: PathBuf,
        /// The snapshot's offsets.
        records: Range<u64>,
        /// The log's next offset.
        next: Offset,
    },
    /// A snapshot is older than one that the log was given before.
    #[error("a snapshot starts at offset {start}, but {path:?} knows a newer one")]
    #[non_exhaustive]
    StaleSnapshot {
        /// The folder.
        path: PathBuf,
        /// The snapshot's first offset.
        start: Offset,
    },
    /// A backup was read too slowly: the log needed space, and freed a file not yet copied.
    #[error("{path:?} was freed before the backup had copied it, because the log needed the space")]
    #[non_exhaustive]
    BackupOvertaken {
        /// The file that is gone.
        path: PathBuf,
    },
    /// A message is lost. Those after it can still be read.
    #[error(transparent)]
    Corrupt(#[from] Corruption),
    /// The log was written by a newer release, or by something other than a store.
    #[error("the record at offset {offset} of {path:?} is a newer release's, or not a store's")]
    #[non_exhaustive]
    NotAStore {
        /// The folder.
        path: PathBuf,
        /// The first such record.
        offset: Offset,
    },
    /// No such checkpoint was subscribed, or it was dropped.
    #[error("topic {topic:?} has no checkpoint {name:?}")]
    #[non_exhaustive]
    UnknownCheckpoint {
        /// The topic.
        topic: String,
        /// The name asked for.
        name: String,
    },
    /// A commit names an offset that no record has yet.
    #[error("cannot commit offset {offset}: {path:?} ends at {next}")]
    #[non_exhaustive]
    CommitPastEnd {
        /// The folder.
        path: PathBuf,
        /// The offset given.
        offset: Offset,
        /// The log's next offset.
        next: Offset,
    },
}

impl Error {
    pub(crate) fn io(action: &'static str, path: impl Into<PathBuf>, cause: io::Error) -> Self {
        Self::Io { action, path: path.into(), cause: Arc::new(cause) }
    }

    /// For a step that can safely be abandoned: lack of space becomes [`Error::Full`].
    pub(crate) fn full_or_io(action: &'static str, path: PathBuf, cause: io::Error) -> Self {
        if is_full(&cause) { Self::Full { path } } else { Self::io(action, path, cause) }
    }
}

pub(crate) fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
