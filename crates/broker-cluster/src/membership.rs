//! Adding, removing and replacing nodes.
//!
//! A new node follows without a vote until it has caught up, and then the voters change in one
//! step of the engine's. A change that was interrupted is finished by asking for it again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;
use std::{fmt, io};

use openraft::{ChangeMembers, ServerState};
use serde::{Deserialize, Serialize};
use tracing::info;

use crate::NodeId;
use crate::config::host_of;
use crate::link::{self, Purpose, Target};
use crate::node::Shared;
use crate::raft::{Member, Raft, is_majority_of};
use crate::rpc::{Report, Request};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Change {
    Add { node: NodeId, address: String },
    Remove { node: NodeId },
    Replace { old: NodeId, node: NodeId, address: String },
}

/// Why a change was not made, or not finished.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum ChangeError {
    /// Members can change only while a majority is up.
    #[error("the cluster has no leader")]
    NoLeader,
    /// Nothing was changed.
    #[error("{0}")]
    Refused(String),
    /// Part of it may have been done.
    #[error("the change was interrupted, and asking again finishes it: {0}")]
    Interrupted(String),
}

/// Has the leader make the change, wherever that is, or else the one that it makes way for.
pub(crate) async fn change(shared: &Arc<Shared>, change: Change) -> Result<(), ChangeError> {
    shared.leader().ok_or(ChangeError::NoLeader)?;
    let mut since = None;
    loop {
        let made = ask_leader(shared, change.clone()).await;
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        if made != Err(ChangeError::NoLeader) || waited > shared.config.append_timeout() {
            return made;
        }
        tokio::time::sleep(shared.config.heartbeat()).await;
    }
}

async fn ask_leader(shared: &Arc<Shared>, change: Change) -> Result<(), ChangeError> {
    let (config, membership) = (&shared.config, shared.membership());
    let leader = shared.leader().ok_or(ChangeError::NoLeader)?;
    if leader == config.node {
        return change_as_leader(shared, change).await;
    }
    let member = membership.membership().get_node(&leader).ok_or(ChangeError::NoLeader)?;
    let ask = async {
        let mut link =
            link::dial(config, &shared.target(leader, member), Purpose::Requests).await?;
        link.send(&Request::Change(change)).await?;
        loop {
            if let Some(result) = link::within(config.append_timeout(), link.receive()).await? {
                return io::Result::Ok(result);
            }
        }
    };
    ask.await.map_err(interrupted)?
}

/// The change goes on if the caller leaves.
pub(crate) async fn change_as_leader(
    shared: &Arc<Shared>,
    change: Change,
) -> Result<(), ChangeError> {
    let shared = Arc::clone(shared);
    let work = async move {
        let raft = shared.raft.get().filter(|_| shared.leads()).ok_or(ChangeError::NoLeader)?;
        let _alone = shared.changing.try_lock().or(refuse("another change is under way"))?;
        let made = tokio::select! {
            made = make(&shared, raft, &change) => made,
            () = deposed(&shared) => Err(interrupted("the leader has lost its majority")),
        };
        made.map_err(|cause| if shared.stands_aside() { ChangeError::NoLeader } else { cause })?;
        info!(%change, voters = ?Vec::from_iter(shared.membership().voter_ids()), "the members are as asked");
        Ok(())
    };
    tokio::spawn(work).await.map_err(interrupted)?
}

/// A leader that has just been given new followers has yet to hear from them, so this waits a while.
async fn deposed(shared: &Shared) {
    loop {
        let was_leading = shared.leads();
        tokio::time::sleep(shared.config.election_timeout).await;
        if !was_leading && !shared.leads() {
            return;
        }
    }
}

async fn make(shared: &Shared, raft: &Raft, change: &Change) -> Result<(), ChangeError> {
    let (joining, leaving) = match change {
        Change::Add { node, address } => (Some((*node, address)), None),
        Change::Remove { node } => (None, Some(*node)),
        Change::Replace { old, node, .. } if old == node => {
            return refuse("a node that replaces another needs an id of its own");
        }
        Change::Replace { old, node, address } => (Some((*node, address)), Some(*old)),
    };
    let membership = shared.membership();
    let is_member = |id| membership.membership().get_node(&id).is_some();
    // A replacement that was finished unheard is asked for again.
    let is_done = joining.is_some_and(|(new, _)| membership.voter_ids().any(|id| id == new));
    if let Some(node) = leaving.filter(|id| !is_member(*id) && !is_done) {
        return refuse(format!("node {node} is not a member"));
    }
    // If a change was interrupted there are two sets, and the last is the one that was meant.
    let mut voters = membership.membership().get_joint_config().last().cloned().unwrap_or_default();
    if let Change::Replace { old, node, .. } = change
        && voters.contains(old)
        && voters.contains(node)
    {
        return refuse(format!("node {node} is a member already, so it cannot replace another"));
    }
    voters.retain(|id| Some(*id) != leaving);
    voters.extend(joining.map(|(id, _)| id));
    let is_up = |id| shared.is_with_me(id) || joining.is_some_and(|(new, _)| new == id);
    if voters.is_empty() {
        return refuse("the last voter cannot be removed");
    }
    // A leader that has just been elected may have yet to hear from some.
    let since = Instant::now();
    while !is_majority_of(&voters, is_up) {
        if since.elapsed() > shared.config.reply_timeout() {
            return refuse(format!("too few of the nodes that would remain, {voters:?}, are up"));
        }
        tokio::time::sleep(shared.config.heartbeat()).await;
    }
    let joining = match joining {
        Some((node, address)) => Some((node, vet(shared, node, address).await?)),
        None => None,
    };
    // If it crashed with the entry that removes it in its log alone, it could neither stand nor be
    // outvoted. An interrupted change may be what removes it.
    let own = shared.config.node;
    if !voters.contains(&own) {
        if membership.voter_ids().all(|id| id == own) {
            return refuse(format!(
                "node {own} is the only voter: add the new one, then remove it"
            ));
        }
        shared.resign("it is to be removed");
        return Err(ChangeError::NoLeader);
    }

    if let Some((node, member)) = joining {
        let learner = ChangeMembers::AddNodes(BTreeMap::from([(node, member.clone())]));
        raft.change_membership(learner, true).await.map_err(interrupted)?;
        wait_to_catch_up(shared, raft, &shared.target(node, &member)).await?;
    }
    let change = ChangeMembers::ReplaceAllVoters(voters);
    let changed = raft.change_membership(change, false).await.map_err(interrupted)?;
    // That drops a voter altogether, but not a node that never got its vote.
    if let (Some(node), Some(members)) = (leaving, changed.membership)
        && members.get_node(&node).is_some()
    {
        let learner = ChangeMembers::RemoveNodes(BTreeSet::from([node]));
        raft.change_membership(learner, false).await.map_err(interrupted)?;
    }
    Ok(())
}

/// Makes sure that joining costs the node nothing that it holds, and the cluster no vote.
async fn vet(shared: &Shared, id: NodeId, address: &str) -> Result<Member, ChangeError> {
    if host_of(address).is_none() {
        return refuse(format!("the address {address:?} is not HOST:PORT"));
    }
    let target = Target { id, address: address.into(), folder: None };
    let report: Report = match Request::Report.ask(&shared.config, &target).await {
        Ok(report) => report,
        Err(cause) => return refuse(format!("cannot reach node {id} at {address}: {cause}")),
    };
    match shared.membership().membership().get_node(&id) {
        Some(known) if known.folder == report.folder => match shared.target(id, known).address {
            called if called == address || known.address == address => Ok(known.clone()),
            called => refuse(format!(
                "node {id} is a member at {called}; to move it, change peers on every node"
            )),
        },
        Some(_) => {
            refuse(format!("node {id} is a member with other data, so this one needs a new id"))
        }
        None if !report.is_blank || report.next_offset > 0 => {
            refuse(format!("node {id} holds data, and must start on an empty folder to join"))
        }
        None => Ok(Member { address: target.address, folder: report.folder }),
    }
}

/// Waits until `target` has all that the log held a moment before, for as long as it answers.
async fn wait_to_catch_up(
    shared: &Shared,
    raft: &Raft,
    target: &Target,
) -> Result<(), ChangeError> {
    loop {
        let goal = shared.storage.log.last();
        tokio::time::sleep(shared.config.election_timeout).await;
        let metrics = raft.metrics().borrow().clone();
        let matched = metrics.replication.and_then(|all| all.get(&target.id).copied()).flatten();
        if metrics.state != ServerState::Leader {
            return Err(interrupted("the leader has changed"));
        } else if matched >= goal {
            return Ok(());
        }
        let (id, answer) = (target.id, Request::Report.ask(&shared.config, target).await);
        let report: Report =
            answer.map_err(|cause| interrupted(format!("cannot reach node {id}: {cause}")))?;
        if report.lacks_room {
            return Err(interrupted(format!("node {id} has no room for a copy of the store")));
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Add { node, .. } => write!(f, "add {node}"),
            Self::Remove { node } => write!(f, "remove {node}"),
            Self::Replace { old, node, .. } => write!(f, "replace {old} by {node}"),
        }
    }
}

fn refuse<T>(reason: impl Into<String>) -> Result<T, ChangeError> {
    Err(ChangeError::Refused(reason.into()))
}

fn interrupted(cause: impl ToString) -> ChangeError {
    ChangeError::Interrupted(cause.to_string())
}
