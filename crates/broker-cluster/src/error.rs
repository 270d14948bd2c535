//! Why a node does not start, stops, or no longer leads.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use segment_store::{Corruption, Offset};

use crate::NodeId;

/// Why a node or a leader epoch failed. It is `Clone`, since every waiter is given the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The settings contradict themselves, or a value is out of range.
    #[error("{reason}")]
    #[non_exhaustive]
    InvalidConfig {
        /// What is wrong.
        reason: String,
    },
    /// The store or the Raft log failed, or has used up its reserve of disk space.
    #[error(transparent)]
    Store(#[from] segment_store::Error),
    /// Another call to the operating system failed.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Io {
        /// What was tried.
        action: String,
        /// What the system said.
        cause: Arc<io::Error>,
    },
    /// The data folder was created by a node with another number.
    #[error("{path:?} belongs to node {owner}, not to node {node}")]
    #[non_exhaustive]
    WrongNode {
        /// The data folder.
        path: PathBuf,
        /// The node that made it.
        owner: NodeId,
        /// The node that was started on it.
        node: NodeId,
    },
    /// The node may have forgotten a vote or an entry, so it must not take part again.
    #[error("the Raft log is damaged, so this node must be replaced: {0}")]
    Damaged(Corruption),
    /// A record of the Raft log passes its checksum, but this release cannot decode it.
    #[error("the Raft log was written by a newer release, or by another program")]
    UnknownRecord,
    /// The store has lost its newest records, or was written to outside the cluster.
    #[error(
        "the store ends at offset {store} where the cluster's log has {expected}, so this node must be replaced"
    )]
    #[non_exhaustive]
    Diverged {
        /// The store's next offset.
        store: Offset,
        /// What it should be.
        expected: Offset,
    },
    /// A node's folder was restored from an older copy, and the Raft logs have diverged.
    #[error(
        "this node's Raft log contradicts the leader's, as after a folder is put back to an older copy"
    )]
    Forked,
    /// openraft stopped by itself.
    #[error("the Raft engine failed: {reason}")]
    #[non_exhaustive]
    Engine {
        /// openraft's error.
        reason: String,
    },
    /// The leader epoch has ended. A commit that was under way may still have succeeded.
    #[error("this node no longer leads: {reason}")]
    #[non_exhaustive]
    Deposed {
        /// What ended the epoch.
        reason: &'static str,
    },
    /// The node was stopped.
    #[error("the node has stopped")]
    Stopped,
}

impl Error {
    pub(crate) fn io(action: impl Into<String>, cause: io::Error) -> Self {
        Self::Io { action: action.into(), cause: Arc::new(cause) }
    }

    pub(crate) fn engine(cause: impl ToString) -> Self {
        Self::Engine { reason: cause.to_string() }
    }
}
