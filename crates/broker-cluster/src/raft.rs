//! The types that the Raft engine is given, and its settings.

use std::collections::BTreeSet;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::storage::Image;
use crate::{Config, Error, NodeId};

openraft::declare_raft_types!(
    pub(crate) Types:
        D = Command,
        R = Outcome,
        Node = Member,
        SnapshotData = Image,
);

pub(crate) type Raft = openraft::Raft<Types>;
pub(crate) type Entry = openraft::Entry<Types>;
pub(crate) type LogId = openraft::LogId<NodeId>;
pub(crate) type Vote = openraft::Vote<NodeId>;
pub(crate) type Membership = openraft::StoredMembership<NodeId, Member>;
pub(crate) type StorageError = openraft::StorageError<NodeId>;

/// The most that one entry carries, and about the most that one request does. No heartbeat goes
/// beside a request, so two of these must cross the link within an election timeout.
pub(crate) const PART_BYTES: usize = 256 << 10;

/// Drawn at random when a data folder is first used. A wiped node has another, so it cannot pass
/// for the member that cast votes and held entries under its id.
pub(crate) type FolderId = [u8; 16];

/// What the cluster knows of a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) address: String,
    pub(crate) folder: FolderId,
}

/// What a leader proposes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Begins a term of office, which is known by this entry's index, and ends any other.
    Open,
    /// A piece of a write. It is void unless `office` is the one that is open.
    Part { office: u64, is_last: bool, bytes: Bytes },
}

/// What became of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Outcome {
    /// The log of records now ends before `next`.
    Applied {
        next: u64,
    },
    Void,
}

pub(crate) fn engine_config(config: &Config) -> Result<openraft::Config, Error> {
    let timeout_ms = config.election_timeout.as_millis() as u64;
    let settings = openraft::Config {
        heartbeat_interval: config.heartbeat().as_millis() as u64,
        election_timeout_min: timeout_ms / 2,
        election_timeout_max: timeout_ms,
        max_payload_entries: 1024,
        // The engine counts entries, whose sizes differ ten-thousandfold. `upkeep` counts bytes.
        snapshot_policy: openraft::SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        // Until `campaign` allows it.
        enable_elect: false,
        ..Default::default()
    };
    settings.validate().map_err(Error::engine)
}

/// Whether the nodes that `counts` are a majority, of both sets of voters during a change.
pub(crate) fn is_majority(membership: &Membership, counts: impl Fn(NodeId) -> bool) -> bool {
    let sets = membership.membership().get_joint_config();
    !sets.is_empty() && sets.iter().all(|voters| is_majority_of(voters, &counts))
}

pub(crate) fn is_majority_of(voters: &BTreeSet<NodeId>, counts: impl Fn(NodeId) -> bool) -> bool {
    voters.iter().filter(|id| counts(**id)).count() > voters.len() / 2
}
