//! This node's view of the cluster: who the members are, and who leads.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use openraft::ServerState;
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use crate::net::{Peers, Target};
use crate::raft::{self, Membership, Metrics, Raft};
use crate::storage::Storage;
use crate::{Config, NodeId};

pub(crate) struct View {
    pub(crate) config: Config,
    pub(crate) peers: Peers,
    /// Set once this node has founded a cluster, or been called by one.
    pub(crate) raft: SetOnce<Raft>,
    /// This node was wiped: a cluster has its node id with another folder id.
    pub(crate) is_wiped: AtomicBool,
    /// The leader, when last asked, did not count this node as a member.
    pub(crate) is_removed: AtomicBool,
    /// When this node last stepped down, and why.
    stepped_down: Mutex<Option<(Instant, &'static str)>>,
    /// Only to see whether the store hangs.
    storage: Arc<Storage>,
}

impl View {
    pub(crate) fn new(config: Config, storage: Arc<Storage>) -> Self {
        let (peers, raft, is_wiped, is_removed, stepped_down) = Default::default();
        Self { config, peers, raft, is_wiped, is_removed, stepped_down, storage }
    }

    /// openraft's vote, role and members, once this node is in a cluster.
    pub(crate) fn metrics(&self) -> Option<Metrics> {
        Some(self.raft.get()?.server_metrics().borrow().clone())
    }

    /// The members as of the newest entry, committed or not.
    pub(crate) fn membership(&self) -> Arc<Membership> {
        self.metrics().map(|now| now.membership_config).unwrap_or_default()
    }

    pub(crate) fn others(&self, membership: &Membership) -> Vec<Target> {
        let others = membership.nodes().filter(|(id, _)| **id != self.config.node);
        others.map(|(id, member)| Target::member(&self.config, *id, member)).collect()
    }

    /// Whether `id` is this node, or has lately followed it.
    pub(crate) fn is_supporter(&self, id: NodeId) -> bool {
        id == self.config.node
            || self.peers.room_bytes(id, self.config.majority_timeout()).is_some()
    }

    /// Whether openraft considers this node the leader, as it does even after losing the majority.
    pub(crate) fn is_elected(&self) -> bool {
        self.metrics().is_some_and(|now| now.state == ServerState::Leader)
    }

    /// Whether this node is the leader, with a majority behind it.
    pub(crate) fn leads(&self) -> bool {
        self.is_elected()
            && !self.is_stepping_down()
            && raft::is_majority(&self.membership(), |id| self.is_supporter(id))
    }

    pub(crate) fn hears_leader(&self) -> bool {
        self.peers.has_heard_leader(self.config.election_timeout) || self.leads()
    }

    pub(crate) fn leader(&self) -> Option<NodeId> {
        self.metrics()?.current_leader.filter(|_| self.hears_leader())
    }

    /// Stops leading for long enough that another node can be elected.
    pub(crate) fn step_down(&self, reason: &'static str) {
        tracing::warn!(reason, "this node steps down, so that another can lead");
        *self.stepped_down.lock() = Some((Instant::now(), reason));
    }

    pub(crate) fn reason_to_step_down(&self) -> Option<&'static str> {
        let limit = self.config.append_timeout();
        match *self.stepped_down.lock() {
            Some((at, reason)) if at.elapsed() < limit => Some(reason),
            _ => self.storage.replica.is_stalled(limit).then_some("its store does not answer"),
        }
    }

    pub(crate) fn is_stepping_down(&self) -> bool {
        self.reason_to_step_down().is_some()
    }
}
