//! Who is in the cluster: adding, removing and replacing nodes.
//!
//! A new node follows without a vote until it has caught up, and then the voters change in one
//! joint-consensus step. A change that was interrupted is finished by asking for it again.

pub(crate) mod formation;
pub(crate) mod pre_vote;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Instant;

use openraft::{ChangeMembers, ServerState};
use tokio::sync::Mutex;
use tokio::time::sleep;
use tracing::info;

use crate::NodeId;
use crate::config::host_of;
use crate::net::{self, Change, ChangeError, Purpose, Report, Request, Target};
use crate::raft::{Member, Raft, is_majority_of};
use crate::storage::{RaftLog, Storage};
use crate::view::View;

pub(crate) struct Changes {
    view: Arc<View>,
    storage: Arc<Storage>,
    /// Locked while this node makes a change as the leader.
    under_way: Mutex<()>,
}

impl Changes {
    pub(crate) fn new(view: Arc<View>, storage: Arc<Storage>) -> Self {
        Self { view, storage, under_way: Mutex::default() }
    }

    /// Asks the leader to make the change, and retries if that makes the leader step down.
    pub(crate) async fn request(self: &Arc<Self>, change: Change) -> Result<(), ChangeError> {
        self.view.leader().ok_or(ChangeError::NoLeader)?;
        let mut since = None;
        loop {
            let made = self.ask_leader(change.clone()).await;
            let waited = since.get_or_insert_with(Instant::now).elapsed();
            if made != Err(ChangeError::NoLeader) || waited > self.view.config.append_timeout() {
                return made;
            }
            sleep(self.view.config.heartbeat()).await;
        }
    }

    async fn ask_leader(self: &Arc<Self>, change: Change) -> Result<(), ChangeError> {
        let (config, membership) = (&self.view.config, self.view.membership());
        let leader = self.view.leader().ok_or(ChangeError::NoLeader)?;
        if leader == config.node {
            return Arc::clone(self).make_as_leader(change).await;
        }
        let member = membership.membership().get_node(&leader).ok_or(ChangeError::NoLeader)?;
        let target = Target::member(config, leader, member);
        let ask = async {
            let mut link = net::dial(config, &target, Purpose::Requests).await?;
            link.send(&Request::Change(change)).await?;
            loop {
                if let Some(result) = net::within(config.append_timeout(), link.receive()).await? {
                    return io::Result::Ok(result);
                }
            }
        };
        ask.await.map_err(interrupted)?
    }

    /// The change goes on even if this call is cancelled.
    pub(crate) async fn make_as_leader(self: Arc<Self>, change: Change) -> Result<(), ChangeError> {
        let work = async move {
            let Self { view, storage, under_way } = &*self;
            let raft = view.raft.get().filter(|_| view.leads()).ok_or(ChangeError::NoLeader)?;
            let _alone = under_way.try_lock().or(refuse("another change is under way"))?;
            let made = tokio::select! {
                made = make(view, &storage.log, raft, &change) => made,
                () = deposed(view) => Err(interrupted("the leader has lost its majority")),
            };
            made.map_err(
                |cause| if view.is_stepping_down() { ChangeError::NoLeader } else { cause },
            )?;
            info!(%change, voters = ?Vec::from_iter(view.membership().voter_ids()), "changed the members");
            Ok(())
        };
        tokio::spawn(work).await.map_err(interrupted)?
    }
}

/// Resolves once `View::leads` fails twice in a row. Once may only be a new follower's delay.
async fn deposed(view: &View) {
    loop {
        let was_leading = view.leads();
        sleep(view.config.election_timeout).await;
        if !was_leading && !view.leads() {
            return;
        }
    }
}

async fn make(view: &View, log: &RaftLog, raft: &Raft, change: &Change) -> Result<(), ChangeError> {
    let (joining, leaving) = match change {
        Change::Add { node, address } => (Some((*node, address)), None),
        Change::Remove { node } => (None, Some(*node)),
        Change::Replace { old, node, .. } if old == node => {
            return refuse("a node that replaces another needs an id of its own");
        }
        Change::Replace { old, node, address } => (Some((*node, address)), Some(*old)),
    };
    let membership = view.membership();
    let is_member = |id| membership.membership().get_node(&id).is_some();
    // A caller that missed the answer may ask again for a replacement that is finished.
    let is_done = joining.is_some_and(|(new, _)| membership.voter_ids().any(|id| id == new));
    if let Some(node) = leaving.filter(|id| !is_member(*id) && !is_done) {
        return refuse(format!("node {node} is not a member"));
    }
    // If a change was interrupted there are two sets of voters, and the last is its goal.
    let mut voters = membership.membership().get_joint_config().last().cloned().unwrap_or_default();
    if let Change::Replace { old, node, .. } = change
        && voters.contains(old)
        && voters.contains(node)
    {
        return refuse(format!("node {node} is a member already, so it cannot replace another"));
    }
    voters.retain(|id| Some(*id) != leaving);
    voters.extend(joining.map(|(id, _)| id));
    let is_up = |id| view.is_supporter(id) || joining.is_some_and(|(new, _)| new == id);
    if voters.is_empty() {
        return refuse("the last voter cannot be removed");
    }
    // A leader that has just been elected may not have heard from every node yet.
    let since = Instant::now();
    while !is_majority_of(&voters, is_up) {
        if since.elapsed() > view.config.reply_timeout() {
            return refuse(format!("too few of the nodes that would remain, {voters:?}, are up"));
        }
        sleep(view.config.heartbeat()).await;
    }
    let joining = match joining {
        Some((node, address)) => Some((node, check_joiner(view, node, address).await?)),
        None => None,
    };
    // A leader never removes itself, even to finish an interrupted change. If it crashed while only
    // its log had that entry, it could neither campaign nor be outvoted.
    let leader = view.config.node;
    if !voters.contains(&leader) {
        if membership.voter_ids().all(|id| id == leader) {
            return refuse(format!(
                "node {leader} is the only voter: add the new one, then remove it"
            ));
        }
        view.step_down("it is to be removed");
        return Err(ChangeError::NoLeader);
    }

    if let Some((node, member)) = joining {
        let learner = ChangeMembers::AddNodes(BTreeMap::from([(node, member.clone())]));
        raft.change_membership(learner, true).await.map_err(interrupted)?;
        wait_to_catch_up(view, log, raft, &Target::member(&view.config, node, &member)).await?;
    }
    let change = ChangeMembers::ReplaceAllVoters(voters);
    let changed = raft.change_membership(change, false).await.map_err(interrupted)?;
    // Replacing the voters removes a voter altogether, but leaves a learner in.
    if let (Some(node), Some(members)) = (leaving, changed.membership)
        && members.get_node(&node).is_some()
    {
        let learner = ChangeMembers::RemoveNodes(BTreeSet::from([node]));
        raft.change_membership(learner, false).await.map_err(interrupted)?;
    }
    Ok(())
}

/// Refuses a node whose data would be overwritten, or that has lost its data as a member.
async fn check_joiner(view: &View, id: NodeId, address: &str) -> Result<Member, ChangeError> {
    if host_of(address).is_none() {
        return refuse(format!("the address {address:?} is not HOST:PORT"));
    }
    let target = Target { id, address: address.into(), folder: None };
    let report: Report = match Request::Report.ask(&view.config, &target).await {
        Ok(report) => report,
        Err(cause) => return refuse(format!("cannot reach node {id} at {address}: {cause}")),
    };
    match view.membership().membership().get_node(&id) {
        Some(known) if known.folder == report.folder => {
            match Target::member(&view.config, id, known).address {
                called if called == address || known.address == address => Ok(known.clone()),
                called => refuse(format!(
                    "node {id} is a member at {called}; to move it, change peers on every node"
                )),
            }
        }
        Some(_) => {
            refuse(format!("node {id} is a member with other data, so this one needs a new id"))
        }
        None if !report.is_blank || report.next_offset > 0 => {
            refuse(format!("node {id} holds data, and must start on an empty folder to join"))
        }
        None => Ok(Member { address: target.address, folder: report.folder }),
    }
}

/// Waits until `target` is at most an election timeout behind. Fails if it stops answering.
async fn wait_to_catch_up(
    view: &View,
    log: &RaftLog,
    raft: &Raft,
    target: &Target,
) -> Result<(), ChangeError> {
    loop {
        let goal = log.last();
        sleep(view.config.election_timeout).await;
        let metrics = raft.metrics().borrow().clone();
        let matched = metrics.replication.and_then(|all| all.get(&target.id).copied()).flatten();
        if metrics.state != ServerState::Leader {
            return Err(interrupted("the leader has changed"));
        } else if matched >= goal {
            return Ok(());
        }
        let (id, answer) = (target.id, Request::Report.ask(&view.config, target).await);
        let report: Report =
            answer.map_err(|cause| interrupted(format!("cannot reach node {id}: {cause}")))?;
        if report.lacks_room {
            return Err(interrupted(format!("node {id} has no room for a copy of the store")));
        }
    }
}

fn refuse<T>(reason: impl Into<String>) -> Result<T, ChangeError> {
    Err(ChangeError::Refused(reason.into()))
}

fn interrupted(cause: impl ToString) -> ChangeError {
    ChangeError::Interrupted(cause.to_string())
}
