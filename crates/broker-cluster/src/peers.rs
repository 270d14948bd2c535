//! What this node has lately heard from the others.
//!
//! No commit or vote rests on this. It tells when to give up serving, and when not to campaign.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use crate::link::{self, Link, Purpose, Target};
use crate::rpc::Request;
use crate::{Config, NodeId};

#[derive(Default)]
pub(crate) struct Peers {
    leader_heard: Mutex<Option<Instant>>,
    followers: Mutex<BTreeMap<NodeId, Answer>>,
    /// Why each could not be reached, so that the log says it once.
    troubles: Mutex<BTreeMap<NodeId, String>>,
    /// The link on which each last answered in a campaign. The engine leaves a vote, and the first
    /// heartbeat after it, too little time for a handshake over a long distance.
    spare_links: Mutex<BTreeMap<NodeId, Arc<SpareLink>>>,
}

/// It stays locked while it is in use, since waiting for one answer is quicker than a handshake.
type SpareLink = tokio::sync::Mutex<Option<(Instant, Link)>>;

#[derive(Clone, Copy)]
struct Answer {
    at: Instant,
    room_bytes: u64,
}

impl Peers {
    pub(crate) fn note_leader(&self) {
        *self.leader_heard.lock() = Some(Instant::now());
    }

    pub(crate) fn has_heard_leader(&self, within: Duration) -> bool {
        self.leader_heard.lock().is_some_and(|at| at.elapsed() < within)
    }

    /// `id` has taken a request from this node as its leader.
    pub(crate) fn note_follower(&self, id: NodeId, room_bytes: u64) {
        self.followers.lock().insert(id, Answer { at: Instant::now(), room_bytes });
        if self.troubles.lock().remove(&id).is_some() {
            tracing::info!(node = id, "a node answers again");
        }
    }

    /// The room in the store of `id`, if it has followed `within` that time.
    pub(crate) fn room_bytes(&self, id: NodeId, within: Duration) -> Option<u64> {
        let answer = self.followers.lock().get(&id).copied();
        answer.filter(|own| own.at.elapsed() < within).map(|own| own.room_bytes)
    }

    /// Asks on the link that was last used for this, if that is recent, and keeps it for the next time.
    pub(crate) async fn ask<T: DeserializeOwned>(
        &self,
        config: &Config,
        target: &Target,
        request: Request,
    ) -> io::Result<T> {
        let ask = async {
            let mut spare = self.spare_link(target.id).lock_owned().await;
            let mut link = reuse_or_dial(spare.take(), config, target).await?;
            let answer = request.over(&mut link).await?;
            *spare = Some((Instant::now(), link));
            Ok(answer)
        };
        link::within(config.reply_timeout(), ask).await
    }

    pub(crate) async fn link_to(&self, config: &Config, target: &Target) -> io::Result<Link> {
        let spare = self.spare_link(target.id).lock_owned().await.take();
        reuse_or_dial(spare, config, target).await
    }

    fn spare_link(&self, id: NodeId) -> Arc<SpareLink> {
        Arc::clone(self.spare_links.lock().entry(id).or_default())
    }

    pub(crate) fn note_trouble(&self, id: NodeId, cause: &io::Error) {
        let cause = cause.to_string();
        if self.troubles.lock().insert(id, cause.clone()).as_ref() != Some(&cause) {
            tracing::warn!(node = id, cause, "cannot reach a node");
        }
    }
}

async fn reuse_or_dial(
    spare: Option<(Instant, Link)>,
    config: &Config,
    target: &Target,
) -> io::Result<Link> {
    match spare.filter(|(at, _)| at.elapsed() < config.election_timeout) {
        Some((_, link)) => Ok(link),
        None => link::dial(config, target, Purpose::Requests).await,
    }
}
