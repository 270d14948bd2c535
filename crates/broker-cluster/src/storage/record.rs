//! The bodies of the Raft log's records: a byte for the format's version, and then postcard.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::ids::FolderId;
use crate::raft::{Checkpoint, Entry, LogId, Vote};
use crate::{Error, NodeId};

const VERSION: u8 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Record<'a> {
    /// Replaces any earlier state.
    State(Cow<'a, State>),
    Entry(Cow<'a, Entry>),
    /// The entries from this index on are withdrawn.
    Truncated(u64),
}

/// All that a node must remember besides entries.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct State {
    pub(crate) node: NodeId,
    pub(crate) folder: FolderId,
    pub(super) vote: Option<Vote>,
    /// The last entry that was trimmed.
    pub(crate) purged: Option<LogId>,
    /// The offset in the Raft log below which all entries have been trimmed.
    pub(super) live_offset: u64,
    pub(crate) checkpoint: Checkpoint,
    /// The checkpoint is that of the incoming files, which have yet to replace the store's.
    pub(super) is_installing: bool,
}

impl Record<'_> {
    pub(super) fn encode(&self, body: &mut Vec<u8>) {
        body.push(VERSION);
        postcard::to_io(self, body).expect("a vector takes any record");
    }

    pub(super) fn decode(body: &[u8]) -> Result<Self, Error> {
        let known = body.strip_prefix(&[VERSION]).and_then(|rest| postcard::from_bytes(rest).ok());
        known.ok_or(Error::UnknownRecord)
    }
}
