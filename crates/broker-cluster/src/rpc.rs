//! What nodes ask each other, one request at a time on each link.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::link::{self, Link, Purpose, Target};
use crate::raft::{FolderId, Types, Vote};
use crate::storage::Checkpoint;
use crate::{Change, Config, NodeId, Role};

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Answered with a [`Report`].
    Report,
    /// Answered with [`Voted`].
    Vote(VoteRequest<NodeId>),
    /// Answered with [`Appended`].
    Append(AppendEntriesRequest<Types>),
    /// Followed by the pieces of a store, and then answered with [`Installed`].
    Snapshot(Vote, Checkpoint),
    /// Answered with `None` now and then, and with `Some` result at last.
    Change(Change),
}

pub(crate) type Voted = VoteResponse<NodeId>;
pub(crate) type Installed = SnapshotResponse<NodeId>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Appended {
    pub(crate) response: AppendEntriesResponse<NodeId>,
    pub(crate) room_bytes: u64,
}

/// What a node says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) folder: FolderId,
    /// It has never been part of a cluster.
    pub(crate) is_blank: bool,
    /// The nodes in its settings.
    pub(crate) peers: BTreeSet<NodeId>,
    /// The nodes in its cluster.
    pub(crate) members: BTreeMap<NodeId, FolderId>,
    pub(crate) role: Role,
    pub(crate) hears_leader: bool,
    pub(crate) term: u64,
    pub(crate) next_offset: u64,
    pub(crate) log_bytes: u64,
    pub(crate) room_bytes: u64,
}

impl Request {
    pub(crate) async fn over<T: DeserializeOwned>(&self, link: &mut Link) -> io::Result<T> {
        link.send(self).await?;
        link.receive().await
    }

    /// Asks on a link of its own.
    pub(crate) async fn ask<T: DeserializeOwned>(
        &self,
        config: &Config,
        target: &Target,
    ) -> io::Result<T> {
        let ask =
            async { self.over(&mut link::dial(config, target, Purpose::Requests).await?).await };
        link::within(config.reply_timeout(), ask).await
    }
}
