//! The types and settings that openraft is given.

use std::collections::BTreeSet;

use bytes::Bytes;
use segment_store::Backup;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;

use crate::ids::FolderId;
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
pub(crate) type Metrics = openraft::metrics::RaftServerMetrics<NodeId, Member>;
pub(crate) type StorageError = openraft::StorageError<NodeId>;

/// The largest entry, and about the largest request. No heartbeat is sent while a request is under
/// way, so twice this much must cross a link within an election timeout.
pub(crate) const PART_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) address: String,
    pub(crate) folder: FolderId,
}

/// What a leader proposes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Ends any leader epoch and opens another, whose number is this entry's index.
    Open,
    /// A piece of a write. It is void unless `epoch` is the number of the open leader epoch.
    Part { epoch: u64, is_last: bool, bytes: Bytes },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Outcome {
    /// `next` is the offset at which the next batch must start.
    Applied { next: u64 },
    /// Every node ignores the entry.
    Void,
}

/// The state machine's state after an entry that leaves no write half applied.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub(crate) last: Option<LogId>,
    pub(crate) membership: Membership,
    /// The number of the open leader epoch.
    pub(crate) epoch: Option<u64>,
    /// The offset at which the next batch must start.
    pub(crate) next: u64,
}

/// A snapshot's data, as openraft passes it around.
pub(crate) struct Image {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) files: Files,
}

pub(crate) enum Files {
    /// The files of an open store, which are copied only if this function is called.
    Live(Box<dyn FnOnce() -> Result<Backup, Error> + Send + Sync>),
    /// Files already received and synced in the `incoming` folder, which this lock reserves.
    Received(OwnedMutexGuard<()>),
}

impl Checkpoint {
    pub(crate) fn into_snapshot(self, files: Files) -> openraft::Snapshot<Types> {
        let meta = openraft::SnapshotMeta {
            last_log_id: self.last,
            last_membership: self.membership.clone(),
            snapshot_id: self.last.map(|last| last.to_string()).unwrap_or_default(),
        };
        openraft::Snapshot { meta, snapshot: Box::new(Image { checkpoint: self, files }) }
    }
}

/// openraft stops at any storage error, and the node reports the cause itself.
impl From<Error> for StorageError {
    fn from(error: Error) -> Self {
        openraft::StorageIOError::write(&error).into()
    }
}

pub(crate) fn settings(config: &Config) -> Result<openraft::Config, Error> {
    let timeout_ms = config.election_timeout.as_millis() as u64;
    let settings = openraft::Config {
        heartbeat_interval: config.heartbeat().as_millis() as u64,
        election_timeout_min: timeout_ms / 2,
        election_timeout_max: timeout_ms,
        max_payload_entries: 1024,
        // openraft counts entries, whose sizes differ ten-thousandfold. `compaction` counts bytes.
        snapshot_policy: openraft::SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        // `pre_vote` turns elections on.
        enable_elect: false,
        ..Default::default()
    };
    settings.validate().map_err(Error::engine)
}

/// Whether `counts` holds for a majority of the voters: of both sets, during a change of members.
pub(crate) fn is_majority(membership: &Membership, counts: impl Fn(NodeId) -> bool) -> bool {
    let sets = membership.membership().get_joint_config();
    !sets.is_empty() && sets.iter().all(|voters| is_majority_of(voters, &counts))
}

pub(crate) fn is_majority_of(voters: &BTreeSet<NodeId>, counts: impl Fn(NodeId) -> bool) -> bool {
    voters.iter().filter(|id| counts(**id)).count() > voters.len() / 2
}
