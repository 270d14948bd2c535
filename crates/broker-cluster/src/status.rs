//! Roles and lag. Each node is asked about itself, so the status needs no leader and no majority.

pub(crate) mod clock;

use std::io;
use std::iter::repeat;
use std::sync::atomic::Ordering;

use futures_util::future::{join, join_all};
use openraft::ServerState;
use serde::Serialize;

use crate::NodeId;
use crate::net::{self, Report, Request, Role, Target};
use crate::storage::Storage;
use crate::view::View;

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
    /// Its `HOST:PORT`.
    pub address: String,
    /// Its role.
    pub role: Role,
    /// Whether it counts towards a majority.
    pub votes: bool,
    /// Its progress, if it answered.
    pub progress: Option<Progress>,
    /// Why it did not answer, or else what is wrong with it.
    pub error: Option<String>,
}

/// How up to date a node is, and how full.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Progress {
    /// The latest Raft term that it knows of.
    pub term: u64,
    /// The offset after the last record in its store.
    pub next_offset: u64,
    /// How many records its store is behind the furthest.
    pub lag_records: u64,
    /// The size of its Raft log.
    pub log_bytes: u64,
    /// The room left in its store.
    pub room_bytes: u64,
    /// How far its clock is ahead of the leader's, or of the asked node's if none leads. `None` if
    /// either node did not report its clock.
    pub clock_skew_ms: Option<i64>,
}

pub(crate) fn report(view: &View, storage: &Storage) -> Report {
    let (membership, metrics) = (view.membership(), view.metrics());
    let (is_blank, hears_leader) = (storage.is_blank(), view.hears_leader());
    let role = match metrics.as_ref().map(|metrics| metrics.state) {
        _ if is_blank && view.is_wiped.load(Ordering::Relaxed) => Role::Wiped,
        _ if is_blank => Role::Joining,
        _ if !hears_leader && view.is_removed.load(Ordering::Relaxed) => Role::Removed,
        _ if !hears_leader => Role::Leaderless,
        Some(ServerState::Leader) => Role::Leader,
        Some(ServerState::Learner) => Role::Learner,
        _ => Role::Follower,
    };
    Report {
        folder: storage.folder,
        is_blank,
        peers: view.config.peers.keys().copied().collect(),
        members: membership.nodes().map(|(id, member)| (*id, member.folder)).collect(),
        role,
        hears_leader,
        term: metrics.map_or(0, |metrics| metrics.vote.leader_id().term),
        next_offset: storage.replica.next_offset().get(),
        log_bytes: storage.log.bytes_after(None),
        room_bytes: storage.room_bytes(),
        is_damaged: storage.replica.is_damaged(),
        lacks_room: storage.lacks_room.load(Ordering::Relaxed),
    }
}

pub(crate) async fn collect(view: &View, storage: &Storage) -> Status {
    let (config, membership) = (&view.config, view.membership());
    let members = membership.nodes().map(|(id, member)| Target::member(config, *id, member));
    let mut targets = Vec::from_iter(members);
    let is_joining = targets.is_empty();
    let is_listed = targets.iter().any(|target| target.id == config.node);
    let peers = config.peers.clone().into_iter();
    let unlisted = peers.filter(|(id, _)| is_joining || (*id == config.node && !is_listed));
    targets.extend(unlisted.map(|(id, address)| Target { id, address, folder: None }));
    let reports = join_all(targets.iter().map(|target| ask(view, storage, target)));
    let clocks = join_all(targets.iter().map(|target| clock::ahead_ms(config, target)));
    let (reports, clocks) = join(reports, clocks).await;

    let answered =
        || reports.iter().enumerate().flat_map(|(index, report)| repeat(index).zip(report));
    let furthest = answered().map(|(_, report)| report.next_offset).max().unwrap_or(0);
    let leaders = answered().filter(|(_, report)| report.role == Role::Leader);
    let leader_index = leaders.max_by_key(|(_, report)| report.term).map(|(index, _)| index);
    let leader = leader_index.map(|index| targets[index].id);
    let reference_ms = leader_index.map_or(Some(0), |index| clocks[index]);
    let nodes = targets.into_iter().enumerate().map(|(index, Target { id, address, .. })| {
        let (role, error) = match &reports[index] {
            Ok(report) => (report.role, problem(report).map(Into::into)),
            Err(cause) if net::is_wrong_folder(cause) => (Role::Wiped, Some(cause.to_string())),
            Err(cause) => (Role::Unreachable, Some(cause.to_string())),
        };
        let progress = reports[index].as_ref().ok().map(|report| Progress {
            term: report.term,
            next_offset: report.next_offset,
            lag_records: furthest - report.next_offset,
            log_bytes: report.log_bytes,
            room_bytes: report.room_bytes,
            clock_skew_ms: reference_ms.and_then(|ms| Some(clocks[index]?.saturating_sub(ms))),
        });
        let votes = membership.voter_ids().any(|voter| voter == id);
        NodeStatus { id, address, role, votes, progress, error }
    });
    Status { node: config.node, leader, nodes: nodes.collect() }
}

/// The report of `target`, which may be this node.
pub(crate) async fn ask(view: &View, storage: &Storage, target: &Target) -> io::Result<Report> {
    if target.id == view.config.node {
        return Ok(report(view, storage));
    }
    Request::Report.ask(&view.config, target).await
}

fn problem(report: &Report) -> Option<&'static str> {
    if report.lacks_room {
        Some("it cannot catch up, since its disk has no room for a copy of the store")
    } else if report.is_damaged {
        Some("its store is damaged, so it should be replaced")
    } else {
        (report.room_bytes == 0).then_some("its storage is full")
    }
}
