//! A leader epoch: the time for which one broker's memory matches the cluster's log.
//!
//! It opens with an entry of its own. Once that is applied, so is every earlier commit, and late
//! writes of earlier epochs are void. It ends as soon as a write may have failed, since the
//! broker's memory runs ahead of the log and only a replay can make them agree again. So one Raft
//! term can hold several epochs.

use std::io;
use std::sync::Arc;

use openraft::ServerState;
use tokio::sync::{SetOnce, watch};
use tokio::time::sleep;

use crate::net::{Link, within};
use crate::raft::{Metrics, Raft, Vote};
use crate::view::View;
use crate::{Error, NodeId, Relayed, relay};

pub(super) const OUTVOTED: &str = "another node has stood for election, or this one was removed";

/// A handle to a leader epoch, for code that does not hold its `Term`.
#[derive(Clone, derive_more::Debug)]
#[debug("LeaderEpoch {{ number: {}, ended: {:?} }}", self.0.number, self.0.ended.get())]
pub struct LeaderEpoch(pub(super) Arc<State>);

pub(super) struct State {
    /// The index of the entry that opened the epoch.
    pub(super) number: u64,
    vote: Vote,
    pub(super) ended: SetOnce<&'static str>,
    relayed: SetOnce<Box<dyn Relayed>>,
}

#[derive(Clone, Default)]
pub(crate) struct CurrentEpoch(watch::Sender<Option<LeaderEpoch>>);

impl LeaderEpoch {
    /// Resolves once the epoch is over, with the reason.
    pub async fn ended(&self) -> Error {
        Error::Deposed { reason: self.0.ended.wait().await }
    }

    /// Whether the epoch is over.
    pub fn has_ended(&self) -> bool {
        self.0.ended.initialized()
    }

    /// Lets followers relay their clients, for the rest of the epoch. Only the first call counts.
    pub fn serve_relayed(&self, relayed: impl Relayed) {
        let _ = self.0.relayed.set(Box::new(relayed));
    }

    pub(super) fn end(&self, reason: &'static str) -> Error {
        let _ = self.0.ended.set(reason);
        Error::Deposed { reason: self.0.ended.get().unwrap_or(&reason) }
    }

    /// Ends the epoch if this node no longer leads, and returns whether it goes on.
    fn recheck(&self, view: &View) -> bool {
        let leads = |now: Metrics| now.vote == self.0.vote && now.state == ServerState::Leader;
        if let Some(reason) = view.reason_to_step_down() {
            self.end(reason);
        } else if !view.metrics().is_some_and(leads) {
            self.end(OUTVOTED);
        } else if !view.leads() {
            self.end("it has lost touch with the majority");
        }
        !self.has_ended()
    }
}

impl CurrentEpoch {
    /// Begins an epoch, and a task that ends it when this node no longer leads.
    pub(super) fn open(
        &self,
        view: Arc<View>,
        raft: &Raft,
        number: u64,
        vote: Vote,
    ) -> LeaderEpoch {
        let (ended, relayed) = Default::default();
        let opened = LeaderEpoch(Arc::new(State { number, vote, ended, relayed }));
        if let Some(earlier) = self.0.send_replace(Some(opened.clone())) {
            earlier.end("it has begun another leader epoch");
        }
        let (current, epoch, mut metrics) = (self.0.clone(), opened.clone(), raft.server_metrics());
        tokio::spawn(async move {
            while epoch.recheck(&view) {
                tokio::select! {
                    Ok(()) = metrics.changed() => {}
                    _ = epoch.ended() => {}
                    () = sleep(view.config.heartbeat()) => {}
                }
            }
            current.send_if_modified(|slot| slot.take_if(|held| held.0.number == number).is_some());
        });
        opened
    }

    pub(super) fn is_open(&self) -> bool {
        self.0.borrow().as_ref().is_some_and(|epoch| !epoch.has_ended())
    }

    pub(crate) fn stop(&self) {
        if let Some(epoch) = self.0.send_replace(None) {
            epoch.end("it has stopped");
        }
    }

    /// Serves a follower's relay link. It waits briefly for an epoch, so followers need not poll.
    pub(crate) async fn serve_relay(
        &self,
        view: &View,
        link: Link,
        from: NodeId,
    ) -> io::Result<()> {
        let mut current = self.0.subscribe();
        let serving = async {
            let epoch = current.wait_for(Option::is_some).await.ok().and_then(|slot| slot.clone());
            let epoch = epoch.ok_or(io::ErrorKind::NotConnected)?;
            epoch.0.relayed.wait().await;
            Ok(epoch)
        };
        let epoch = within(view.config.election_timeout, serving).await?;
        let relayed = &**epoch.0.relayed.wait().await;
        relay::serve(view, link, from, relayed, epoch.ended(), || epoch.recheck(view)).await
    }
}
