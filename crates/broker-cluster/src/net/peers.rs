//! What this node has lately heard from the others.
//!
//! No commit or vote depends on this. It decides when to stop serving, and when not to campaign.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::{Link, Purpose, Request, Target, dial, within};
use crate::{Config, NodeId};

#[derive(Default)]
pub(crate) struct Peers {
    leader_heard: Mutex<Option<Instant>>,
    /// The first term in which this node has seen a leader, since it started.
    pub(crate) first_term: OnceLock<u64>,
    /// When each follower last answered, and the room in its store.
    followers: Mutex<BTreeMap<NodeId, (Instant, u64)>>,
    /// The last error from each unreachable node, so that it is logged once.
    errors: Mutex<BTreeMap<NodeId, String>>,
    /// A link to each node, kept from the last pre-vote or vote. openraft's timeouts for a vote and
    /// the first heartbeat are too short for a new handshake over a long distance.
    spare_links: Mutex<BTreeMap<NodeId, Arc<SpareLink>>>,
}

/// Locked while in use, since waiting for one answer is quicker than a handshake.
type SpareLink = tokio::sync::Mutex<Option<(Instant, Link)>>;

impl Peers {
    pub(crate) fn note_leader(&self) {
        *self.leader_heard.lock() = Some(Instant::now());
    }

    pub(crate) fn has_heard_leader(&self, within: Duration) -> bool {
        self.leader_heard.lock().is_some_and(|at| at.elapsed() < within)
    }

    /// Records that this node has led in `term`, or has heard from that term's leader.
    pub(crate) fn note_term(&self, term: u64) {
        self.first_term.get_or_init(|| term);
    }

    /// Records that `id` has accepted this node as its leader.
    pub(crate) fn note_follower(&self, id: NodeId, room_bytes: u64) {
        self.followers.lock().insert(id, (Instant::now(), room_bytes));
        if self.errors.lock().remove(&id).is_some() {
            tracing::info!(node = id, "a node answers again");
        }
    }

    /// The room in the store of `id`, if it has followed this node `within` that time.
    pub(crate) fn room_bytes(&self, id: NodeId, within: Duration) -> Option<u64> {
        let (at, room_bytes) = *self.followers.lock().get(&id)?;
        (at.elapsed() < within).then_some(room_bytes)
    }

    /// Asks on the spare link to `target`, or on a new one, which then becomes the spare.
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
        within(config.reply_timeout(), ask).await
    }

    /// Takes the spare link, or dials. The lock is awaited in a spawned task: openraft neither
    /// polls nor drops a deposed leader's appends, so one waiting here would hold it for ever.
    pub(crate) async fn link_to(&self, config: &Config, target: &Target) -> io::Result<Link> {
        let spare = self.spare_link(target.id);
        let spare = tokio::spawn(async move { spare.lock().await.take() }).await?;
        reuse_or_dial(spare, config, target).await
    }

    fn spare_link(&self, id: NodeId) -> Arc<SpareLink> {
        Arc::clone(self.spare_links.lock().entry(id).or_default())
    }

    pub(crate) fn note_error(&self, id: NodeId, cause: &io::Error) {
        let cause = cause.to_string();
        if self.errors.lock().insert(id, cause.clone()).as_ref() != Some(&cause) {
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
        None => dial(config, target, Purpose::Requests).await,
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;
    use crate::Secret;

    #[tokio::test(start_paused = true)]
    async fn an_append_that_is_left_waiting_keeps_no_campaign_from_its_link() {
        let config = Config::new(1, BTreeMap::new(), Secret::new(&[7; 32]).unwrap());
        let target = Target { id: 2, address: String::new(), folder: None };
        let peers = Peers::default();
        let campaign = peers.spare_link(2).lock_owned().await;
        let mut append = pin!(peers.link_to(&config, &target));
        assert!(append.as_mut().now_or_never().is_none());
        drop(campaign);
        tokio::time::sleep(config.heartbeat()).await;
        assert!(peers.spare_link(2).try_lock().is_ok());
    }
}
