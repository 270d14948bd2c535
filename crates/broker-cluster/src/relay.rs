//! Carrying a follower's clients to the leader, all over one link.
//!
//! The link lasts for one leader epoch. When it ends, so does every stream on it.

mod mux;
mod stream;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;

use futures_util::TryFutureExt;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{debug, info, warn};

use self::mux::Mux;
pub use self::stream::Stream;
use crate::NodeId;
use crate::net::{self, Link, Purpose, Target, within};
use crate::raft::Raft;
use crate::view::View;

/// What serves relayed streams on the leader. Its methods must not block.
pub trait Relayed: Send + Sync + 'static {
    /// Accepts a stream that a follower has opened with `header`.
    ///
    /// When the leader epoch ends, its streams fall silent but do not close. Otherwise the broker
    /// that is stopping would publish the wills of all their clients.
    fn accept(&self, header: &[u8], stream: Stream);

    /// The value for followers' [`Relay::is_ready`]. It is polled a few times a second.
    fn is_ready(&self) -> bool;
}

/// The cause of a stream's error when the link has failed. The client may still be alive.
#[derive(Debug, thiserror::Error)]
#[error("the link between the nodes is lost")]
#[non_exhaustive]
pub struct LinkLost;

impl LinkLost {
    /// Whether `error` wraps a `LinkLost`.
    pub fn caused(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|inner| inner.is::<Self>())
    }
}

/// A follower's link to the leader.
#[derive(Clone, derive_more::Debug)]
#[debug("Relay {{ .. }}")]
pub struct Relay(Arc<Mux>);

pub(crate) type CurrentRelay = watch::Sender<Option<Relay>>;

impl Relay {
    /// Opens a stream to the leader, without waiting. If the link is lost, using it fails.
    ///
    /// # Errors
    ///
    /// If `header` is over 128 KiB.
    pub fn open(&self, header: &[u8]) -> io::Result<Stream> {
        self.0.open(header)
    }

    /// The leader's latest answer to [`Relayed::is_ready`].
    pub fn is_ready(&self) -> bool {
        self.0.is_peer_ready()
    }
}

/// Keeps a link to whichever other node leads, and publishes it in `relay`.
pub(crate) async fn follow(view: Arc<View>, raft: Raft, relay: CurrentRelay) {
    let mut metrics = raft.server_metrics();
    loop {
        let (vote, target) = {
            let latest = metrics.borrow_and_update();
            let leader = latest.current_leader.filter(|id| *id != view.config.node);
            let members = latest.membership_config.membership();
            let target = |id| Some(Target::member(&view.config, id, members.get_node(&id)?));
            (latest.vote, leader.and_then(target))
        };
        let Some(target) = target else {
            if metrics.changed().await.is_err() {
                return;
            }
            continue;
        };
        tokio::select! {
            Err(cause) = relay_to(&view, &relay, &target, vote.leader_id().term) => {
                if relay.send_replace(None).is_some() {
                    warn!(leader = target.id, %cause, "lost the leader, and closed this node's clients");
                } else {
                    debug!(leader = target.id, %cause, "cannot relay to the leader");
                    sleep(view.config.heartbeat()).await;
                }
            }
            changed = metrics.wait_for(|latest| latest.vote != vote).map_ok(drop) => {
                relay.send_replace(None);
                if changed.is_err() {
                    return;
                }
            }
        }
    }
}

async fn relay_to(view: &View, relay: &CurrentRelay, leader: &Target, term: u64) -> io::Result<()> {
    let config = &view.config;
    let mut link = net::dial(config, leader, Purpose::Relay).await?;
    let is_ready = within(config.relay_timeout(), link.receive()).await?;
    view.peers.note_term(term);
    let mux = FailOnDrop(Mux::new(is_ready));
    relay.send_replace(Some(Relay(Arc::clone(&mux.0))));
    info!(leader = leader.id, "relaying clients to the leader");
    Err(mux.0.run(link, config.heartbeat() * 2, config.relay_timeout(), None).await)
}

/// Fails the streams however the link's task ends.
struct FailOnDrop(Arc<Mux>);

impl Drop for FailOnDrop {
    fn drop(&mut self) {
        self.0.lose();
    }
}

/// Serves a follower's link on the leader, until the link fails or `epoch_ended` resolves.
pub(crate) async fn serve(
    view: &View,
    mut link: Link,
    follower: NodeId,
    relayed: &dyn Relayed,
    epoch_ended: impl Future,
    still_leads: impl Fn() -> bool,
) -> io::Result<()> {
    let config = &view.config;
    let is_member = || view.membership().membership().get_node(&follower).is_some();
    if !still_leads() || !is_member() {
        return Ok(());
    }
    link.send(&relayed.is_ready()).await?;
    let mux = Mux::new(true);
    let removal = async {
        while is_member() {
            sleep(config.election_timeout).await;
        }
        io::Error::other("the node has been removed")
    };
    let cause = tokio::select! {
        _ = epoch_ended => None,
        cause = mux.run(link, config.heartbeat() * 2, config.relay_timeout(), Some(relayed)) => Some(cause),
        cause = removal => Some(cause),
    };
    // Followers may hang up on a paused leader before it sees that its epoch is over, so recheck.
    match cause.filter(|_| still_leads()) {
        Some(cause) => {
            warn!(node = follower, %cause, "lost a follower, and the clients that it relayed");
            mux.lose();
        }
        None => mux.abandon(),
    }
    Ok(())
}
