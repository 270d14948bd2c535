//! Letting the engine campaign only while a majority has no leader.
//!
//! A campaign raises the term, and a higher term deposes the leader, which disconnects every client.
//! A node that was merely cut off, paused or restarted must not cause that, and the engine has no
//! pre-vote. This holds its timer back and does no more: the election itself is the engine's.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::Ordering;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout_at;
use tracing::warn;

use crate::Role;
use crate::node::Shared;
use crate::raft::{Raft, is_majority};
use crate::rpc::{Report, Request};

pub(crate) async fn watch(shared: &Shared, raft: &Raft) {
    let (config, mut unobstructed_at) = (&shared.config, Instant::now());
    loop {
        if !holds_a_minority(shared) {
            unobstructed_at = Instant::now();
        } else if unobstructed_at.elapsed() > config.majority_timeout() {
            shared.resign("it reaches only a minority");
        }
        let is_allowed = !shared.hears_leader()
            && !shared.stands_aside()
            // It cannot win, and a higher term would have it throw the snapshot away.
            && !shared.storage.is_receiving()
            && is_majority_leaderless(shared).await
            && !shared.hears_leader();
        raft.runtime_config().elect(is_allowed);
        // The engine cannot hand the lead over. A leader that falls silent is replaced.
        raft.runtime_config().heartbeat(!shared.stands_aside());
        tokio::time::sleep(config.heartbeat()).await;
    }
}

/// Those who still hear a leader vote for no other, and a majority without it may need them.
fn holds_a_minority(shared: &Shared) -> bool {
    let is_follower = |id| id != shared.config.node && shared.is_with_me(id);
    shared.is_elected()
        && !shared.stands_aside()
        && !shared.leads()
        && shared.membership().voter_ids().any(is_follower)
}

async fn is_majority_leaderless(shared: &Shared) -> bool {
    let deadline = tokio::time::Instant::now() + shared.config.election_timeout;
    let (config, membership) = (&shared.config, shared.membership());
    let others = membership.nodes().filter(|(id, _)| **id != config.node);
    let mut answers = FuturesUnordered::from_iter(others.map(async |(id, member)| {
        let target = shared.target(*id, member);
        let answer =
            timeout_at(deadline, shared.peers.ask::<Report>(config, &target, Request::Report));
        let late = |_| Err(io::Error::other("it does not answer within election_timeout"));
        (*id, answer.await.unwrap_or_else(late))
    }));
    let mut leaderless = BTreeSet::from([config.node]);
    while !is_majority(&membership, |id| leaderless.contains(&id)) {
        match answers.next().await {
            Some((_, Ok(report))) if report.role == Role::Leader => note_members(shared, &report),
            Some((id, Ok(report))) => leaderless.extend((!report.hears_leader).then_some(id)),
            Some((id, Err(cause))) => shared.peers.note_trouble(id, &cause),
            None => return false,
        }
    }
    true
}

/// Nobody tells a node that it has been removed. It only stops hearing from the leader.
fn note_members(shared: &Shared, leader: &Report) {
    let is_removed = !leader.members.contains_key(&shared.config.node);
    if !shared.is_removed.swap(is_removed, Ordering::Relaxed) && is_removed {
        warn!("this node has been removed from the cluster, and can be stopped");
    }
}
