//! Carrying a follower's clients to the leader, all over one link.
//!
//! The link lasts for one term of office. When it ends, so does every stream on it.

mod mux;
mod stream;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::{fmt, io};

use futures_util::TryFutureExt;
use tokio::time::sleep;
use tracing::{debug, info, warn};

use self::mux::Mux;
pub use self::stream::Stream;
use crate::NodeId;
use crate::link::{self, Link, Purpose, Target, within};
use crate::node::Shared;
use crate::raft::Raft;

/// What serves relayed streams on the leader. Its methods must not block.
pub trait Relayed: Send + Sync + 'static {
    /// Takes on a stream that a follower has opened with `header`.
    ///
    /// When the term ends its streams fall silent, and do not end. So the broker that is being
    /// stopped does not take all their clients for lost, and publish their wills.
    fn accept(&self, header: &[u8], stream: Stream);

    /// What [`Relay::is_ready`] should say. It is asked a few times a second.
    fn is_ready(&self) -> bool;
}

/// Inside the error of a stream whose link has failed. Its client may be alive and well.
#[derive(Debug, thiserror::Error)]
#[error("the link between the nodes is lost")]
#[non_exhaustive]
pub struct LinkLost;

impl LinkLost {
    /// Whether this is what `error` is about.
    pub fn caused(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|inner| inner.is::<Self>())
    }
}

/// A follower's link to the leader.
#[derive(Clone)]
pub struct Relay(Arc<Mux>);

impl Relay {
    /// Opens a stream to the leader, without waiting. If the link is lost, using it fails.
    ///
    /// # Errors
    ///
    /// If `header` is over 128 KiB.
    pub fn open(&self, header: &[u8]) -> io::Result<Stream> {
        self.0.open(header)
    }

    /// What the leader last said of itself.
    pub fn is_ready(&self) -> bool {
        self.0.is_peer_ready()
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay").finish_non_exhaustive()
    }
}

/// Keeps a link to whichever other node leads.
pub(crate) async fn follow(shared: Arc<Shared>, raft: Raft) {
    let mut metrics = raft.server_metrics();
    loop {
        let (vote, target) = {
            let own = metrics.borrow_and_update();
            let leader = own.current_leader.filter(|id| *id != shared.config.node);
            let members = own.membership_config.membership();
            (own.vote, leader.and_then(|id| Some(shared.target(id, members.get_node(&id)?))))
        };
        let Some(target) = target else {
            if metrics.changed().await.is_err() {
                return;
            }
            continue;
        };
        tokio::select! {
            Err(cause) = relay_to(&shared, &target, vote.leader_id().term) => {
                if shared.relay.send_replace(None).is_some() {
                    warn!(leader = target.id, %cause, "lost the leader, and closed this node's clients");
                } else {
                    debug!(leader = target.id, %cause, "cannot relay to the leader");
                    sleep(shared.config.heartbeat()).await;
                }
            }
            changed = metrics.wait_for(|own| own.vote != vote).map_ok(drop) => {
                shared.relay.send_replace(None);
                if changed.is_err() {
                    return;
                }
            }
        }
    }
}

async fn relay_to(shared: &Shared, leader: &Target, term: u64) -> io::Result<()> {
    let config = &shared.config;
    let mut link = link::dial(config, leader, Purpose::Relay).await?;
    let is_ready = within(config.relay_timeout(), link.receive()).await?;
    shared.peers.note_term(term);
    let mux = Lost(Mux::new(is_ready));
    shared.relay.send_replace(Some(Relay(Arc::clone(&mux.0))));
    info!(leader = leader.id, "relaying clients to the leader");
    Err(mux.0.run(link, config.heartbeat() * 2, config.relay_timeout(), None).await)
}

/// Fails the streams however the link's task ends.
struct Lost(Arc<Mux>);

impl Drop for Lost {
    fn drop(&mut self) {
        self.0.lose();
    }
}

/// Serves a follower's link until it or the term ends. A leader that is about to serve keeps the
/// follower waiting, so that it need not poll.
pub(crate) async fn serve(shared: &Shared, mut link: Link, follower: NodeId) -> io::Result<()> {
    let (config, mut tenures) = (&shared.config, shared.tenure.subscribe());
    let serving = async {
        let tenure = tenures.wait_for(Option::is_some).await.ok().and_then(|own| own.clone());
        let tenure = tenure.ok_or(io::ErrorKind::NotConnected)?;
        tenure.relayed.wait().await;
        Ok(tenure)
    };
    let tenure = within(config.election_timeout, serving).await?;
    let is_member = || shared.membership().membership().get_node(&follower).is_some();
    if !tenure.review(shared) || !is_member() {
        return Ok(());
    }
    let relayed = &**tenure.relayed.wait().await;
    link.send(&relayed.is_ready()).await?;
    let mux = Mux::new(true);
    let removal = async {
        while is_member() {
            sleep(config.election_timeout).await;
        }
        io::Error::other("the node has been removed")
    };
    let cause = tokio::select! {
        _ = tenure.ended.wait() => None,
        cause = mux.run(link, config.heartbeat() * 2, config.relay_timeout(), Some(relayed)) => Some(cause),
        cause = removal => Some(cause),
    };
    // Followers hang up on a leader that was paused, before it has noticed that its term is over.
    match cause.filter(|_| tenure.review(shared)) {
        Some(cause) => {
            warn!(node = follower, %cause, "lost a follower, and the clients that it relayed");
            mux.lose();
        }
        None => mux.abandon(),
    }
    Ok(())
}
