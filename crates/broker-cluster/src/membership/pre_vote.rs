//! Pre-vote, which openraft lacks: a node may campaign only while a majority has no leader.
//!
//! A campaign raises the term, which deposes the leader and disconnects every client. A node that
//! was merely cut off, paused or restarted must not cause that. This module only switches
//! openraft's election timer on and off.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::Ordering;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout_at;
use tracing::warn;

use crate::net::{Report, Request, Role};
use crate::raft::{Raft, is_majority};
use crate::storage::Storage;
use crate::view::View;

pub(crate) async fn run(view: &View, storage: &Storage, raft: &Raft) {
    let (config, mut minority_since) = (&view.config, Instant::now());
    loop {
        if !leads_a_minority(view) {
            minority_since = Instant::now();
        } else if minority_since.elapsed() > config.majority_timeout() {
            view.step_down("it reaches only a minority");
        }
        let is_allowed = !view.hears_leader()
            && !view.is_stepping_down()
            // A node that is receiving a snapshot cannot win, and a higher term would abort that.
            && !storage.is_receiving()
            && is_majority_leaderless(view).await
            && !view.hears_leader();
        raft.runtime_config().elect(is_allowed);
        // openraft has no leadership transfer, so a leader steps down by falling silent.
        raft.runtime_config().heartbeat(!view.is_stepping_down());
        tokio::time::sleep(config.heartbeat()).await;
    }
}

/// Such a leader must step down: its followers refuse other candidates, which may block elections.
fn leads_a_minority(view: &View) -> bool {
    let is_follower = |id| id != view.config.node && view.is_supporter(id);
    view.is_elected()
        && !view.is_stepping_down()
        && !view.leads()
        && view.membership().voter_ids().any(is_follower)
}

async fn is_majority_leaderless(view: &View) -> bool {
    let deadline = tokio::time::Instant::now() + view.config.election_timeout;
    let (config, membership) = (&view.config, view.membership());
    let others = view.others(&membership);
    let mut answers = FuturesUnordered::from_iter(others.iter().map(async |target| {
        let answer =
            timeout_at(deadline, view.peers.ask::<Report>(config, target, Request::Report));
        let late = |_| Err(io::Error::other("it does not answer within election_timeout"));
        (target.id, answer.await.unwrap_or_else(late))
    }));
    let mut leaderless = BTreeSet::from([config.node]);
    while !is_majority(&membership, |id| leaderless.contains(&id)) {
        match answers.next().await {
            Some((_, Ok(report))) if report.role == Role::Leader => note_members(view, &report),
            Some((id, Ok(report))) => leaderless.extend((!report.hears_leader).then_some(id)),
            Some((id, Err(cause))) => view.peers.note_error(id, &cause),
            None => return false,
        }
    }
    true
}

/// Checks the leader's members for this node, since a removed node is not told of its removal.
fn note_members(view: &View, leader: &Report) {
    let is_removed = !leader.members.contains_key(&view.config.node);
    if !view.is_removed.swap(is_removed, Ordering::Relaxed) && is_removed {
        warn!("this node has been removed from the cluster, and can be stopped");
    }
}
