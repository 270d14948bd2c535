//! Roles and lag. Each node is asked about itself, so any node can tell, with or without a majority.

use std::fmt;
use std::sync::atomic::Ordering;

use futures_util::future::{join, join_all};
use openraft::ServerState;
use serde::{Deserialize, Serialize};

use crate::link::{self, Target};
use crate::node::Shared;
use crate::rpc::{Report, Request};
use crate::{NodeId, clock};

/// The cluster, as one node finds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The node that was asked.
    pub node: NodeId,
    /// The node that leads with a majority behind it, if one answered.
    pub leader: Option<NodeId>,
    /// The members, or the nodes in the settings until this one has joined.
    pub nodes: Vec<NodeStatus>,
}

/// One node of a cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct NodeStatus {
    /// Its id.
    pub id: NodeId,
    /// Where it is called.
    pub address: String,
    /// What it does.
    pub role: Role,
    /// Whether it counts towards a majority.
    pub votes: bool,
    /// How far it has come, if it answered.
    pub progress: Option<Progress>,
    /// Why it did not, or else what is wrong with it.
    pub error: Option<String>,
}

/// How far a node has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Progress {
    /// The latest Raft term that it knows of.
    pub term: u64,
    /// The offset after the last record in its store.
    pub next_offset: u64,
    /// How many records fewer that is than the most that any node has.
    pub lag_records: u64,
    /// What its Raft log holds.
    pub log_bytes: u64,
    /// What its store can still take.
    pub room_bytes: u64,
    /// How far its clock is ahead of the leader's, or with no leader of the asked node's. None if
    /// either of the two did not tell.
    pub clock_skew_ms: Option<i64>,
}

/// What a node does in its cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// It leads, and hears from a majority.
    Leader,
    /// It votes, and hears from a leader.
    Follower,
    /// It is catching up, and has no vote yet.
    Learner,
    /// It has never been in a cluster, and waits for one or for its first snapshot.
    Joining,
    /// No leader's heartbeats reach it, and it leads no majority itself.
    Leaderless,
    /// It does not answer.
    Unreachable,
    /// It answers, but without the data that it had. It takes no part, and must be replaced.
    Wiped,
    /// The cluster goes on without it.
    Removed,
}

pub(crate) fn report(shared: &Shared) -> Report {
    let (storage, membership) = (&shared.storage, shared.membership());
    let metrics = shared.raft.get().map(|raft| raft.server_metrics().borrow().clone());
    let (is_blank, hears_leader) = (storage.is_blank(), shared.hears_leader());
    let role = match metrics.as_ref().map(|own| own.state) {
        _ if is_blank && shared.is_wiped.load(Ordering::Relaxed) => Role::Wiped,
        _ if is_blank => Role::Joining,
        _ if !hears_leader && shared.is_removed.load(Ordering::Relaxed) => Role::Removed,
        _ if !hears_leader => Role::Leaderless,
        Some(ServerState::Leader) => Role::Leader,
        Some(ServerState::Learner) => Role::Learner,
        _ => Role::Follower,
    };
    Report {
        folder: shared.folder,
        is_blank,
        peers: shared.config.peers.keys().copied().collect(),
        members: membership.nodes().map(|(id, member)| (*id, member.folder)).collect(),
        role,
        hears_leader,
        term: metrics.map_or(0, |own| own.vote.leader_id().term),
        next_offset: storage.replica.next_offset().get(),
        log_bytes: storage.log.bytes_after(None),
        room_bytes: storage.room_bytes(),
        is_damaged: storage.replica.is_damaged(),
        lacks_room: shared.lacks_room.load(Ordering::Relaxed),
    }
}

pub(crate) async fn survey(shared: &Shared) -> Status {
    let (config, membership) = (&shared.config, shared.membership());
    let mut targets = Vec::from_iter(membership.nodes().map(|(id, own)| shared.target(*id, own)));
    let is_joining = targets.is_empty();
    let is_listed = targets.iter().any(|target| target.id == config.node);
    let peers = config.peers.clone().into_iter();
    let unlisted = peers.filter(|(id, _)| is_joining || (*id == config.node && !is_listed));
    targets.extend(unlisted.map(|(id, address)| Target { id, address, folder: None }));
    let answers = join_all(targets.iter().map(async |target| {
        if target.id == config.node {
            Ok(report(shared))
        } else {
            Request::Report.ask(config, target).await
        }
    }));
    let clocks = join_all(
        targets.iter().map(async |target| Some(clock::ask(shared, target).await?.ahead_ms)),
    );
    let (answers, clocks) = join(answers, clocks).await;
    let most = answers.iter().flatten().map(|report| report.next_offset).max().unwrap_or(0);
    let votes = |id| membership.voter_ids().any(|voter| voter == id);
    let describe =
        |(Target { id, address, .. }, answer): (Target, std::io::Result<Report>)| match answer {
            Ok(ref report @ Report { role, term, next_offset, log_bytes, room_bytes, .. }) => {
                let lag_records = most - next_offset;
                let progress = Some(Progress {
                    term,
                    next_offset,
                    lag_records,
                    log_bytes,
                    room_bytes,
                    clock_skew_ms: None,
                });
                NodeStatus {
                    id,
                    address,
                    role,
                    votes: votes(id),
                    progress,
                    error: trouble(report).map(Into::into),
                }
            }
            Err(cause) => {
                let role =
                    if link::is_wrong_folder(&cause) { Role::Wiped } else { Role::Unreachable };
                NodeStatus {
                    id,
                    address,
                    role,
                    votes: votes(id),
                    progress: None,
                    error: Some(cause.to_string()),
                }
            }
        };
    let mut nodes = Vec::from_iter(targets.into_iter().zip(answers).map(describe));
    let leaders = nodes.iter().filter(|node| node.role == Role::Leader);
    let leader = leaders.max_by_key(|node| node.progress.map(|own| own.term)).map(|node| node.id);
    let leader_index = nodes.iter().position(|node| Some(node.id) == leader);
    let reference_ms = leader_index.map_or(Some(0), |index| clocks[index]);
    for (node, ahead_ms) in nodes.iter_mut().zip(clocks) {
        if let Some(progress) = &mut node.progress {
            progress.clock_skew_ms = ahead_ms
                .zip(reference_ms)
                .map(|(ahead, reference)| ahead.saturating_sub(reference));
        }
    }
    Status { node: config.node, leader, nodes }
}

fn trouble(report: &Report) -> Option<&'static str> {
    if report.lacks_room {
        Some("it cannot catch up, since its disk has no room for a copy of the store")
    } else if report.is_damaged {
        Some("its store is damaged, so it should be replaced")
    } else {
        (report.room_bytes == 0).then_some("its storage is full")
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
