//! Takes the clients of this node's ports to the leader's engine, here or on another node.

use std::sync::Arc;

use broker_cluster::{Cluster, LeaderEpoch, LinkLost, Relay, Relayed, Stream};
use broker_core::access::{Login, Refusal};
use broker_runtime::auth::Auth;
use broker_runtime::engine::Engine;
use broker_runtime::listener::{self, RelayedClient};
use parking_lot::RwLock;
use tokio::io::AsyncWriteExt;
use tracing::{debug, warn};

use super::header::{Admitted, Header, Screening};

/// `H` answers the HTTP requests that reach the leader.
#[derive(Clone)]
pub(crate) struct Gateway<H> {
    cluster: Cluster,
    local: Arc<RwLock<Option<Leader<H>>>>,
}

pub(crate) enum Route<H> {
    Local(Leader<H>),
    Relay(Relay),
}

/// What serves every node's clients while this node leads.
#[derive(Clone)]
pub(crate) struct Leader<H> {
    pub(crate) engine: Engine,
    pub(crate) auth: Auth,
    pub(crate) http: H,
}

/// Answers, on the leader, the HTTP requests that followers relay.
pub(crate) trait HttpBackend: Clone + Send + Sync + 'static {
    fn serve(self, stream: Stream, admitted: Admitted)
    -> impl Future<Output = ()> + Send + 'static;
}

impl<H: HttpBackend> Gateway<H> {
    pub(crate) fn new(cluster: Cluster) -> Self {
        Self { cluster, local: Arc::default() }
    }

    pub(crate) fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Starts routing local and relayed clients to `leader`.
    pub(crate) fn open(&self, epoch: &LeaderEpoch, leader: Leader<H>) {
        *self.local.write() = Some(leader.clone());
        epoch.serve_relayed(leader);
    }

    pub(crate) fn close(&self) {
        *self.local.write() = None;
    }

    /// `None` unless this node leads.
    pub(crate) fn local(&self) -> Option<Leader<H>> {
        self.local.read().clone()
    }

    /// `None` while this node knows of no leader that is serving.
    pub(crate) fn route(&self) -> Option<Route<H>> {
        self.local().map(Route::Local).or_else(|| self.cluster.relay().map(Route::Relay))
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.route().is_some_and(|route| match route {
            Route::Local(leader) => leader.is_ready(),
            Route::Relay(relay) => relay.is_ready(),
        })
    }
}

impl<H: HttpBackend> listener::Gateway for Gateway<H> {
    fn route(&self) -> listener::Route {
        match self.route() {
            Some(Route::Local(leader)) => listener::Route::Local(leader.engine),
            Some(Route::Relay(link)) => {
                listener::Route::Relay(Box::new(move |client| relay(&link, client)))
            }
            None => listener::Route::Unavailable,
        }
    }
}

/// Carries a client's bytes to the leader and back, until it leaves or its login is revoked.
fn relay(link: &Relay, client: RelayedClient) {
    let RelayedClient { socket, peer, login, first_bytes, revoked } = client;
    // The leader logs every refusal, but these two are cured by changing this node's settings.
    if let Login::Refused(cause @ (Refusal::OtherMachine | Refusal::OtherSite)) = &login {
        warn!(%peer, %cause, "refusing a login");
    }
    let mut stream = match Header::mqtt(peer, &login).open(link) {
        Ok(stream) => stream,
        Err(cause) => return debug!(%peer, %cause, "cannot relay a client"),
    };
    tokio::spawn(async move {
        if stream.write_all(&first_bytes).await.is_ok() {
            drop(first_bytes);
            tokio::select! {
                biased;
                () = revoked => {}
                () = stream.carry(socket) => {}
            }
        }
    });
}

impl<H: HttpBackend> Relayed for Leader<H> {
    fn accept(&self, header: &[u8], stream: Stream) {
        let Self { engine, auth, http } = self.clone();
        match serde_json::from_slice(header) {
            // This runs in a task, so that the cluster's threads do not wait for the core's lock.
            Ok(Header::Mqtt { peer, login, screening }) => self.engine.spawn(async move {
                let login = screening.unwrap_or(Screening::Done).login(login);
                auth.serve_relayed(
                    &engine,
                    stream,
                    peer,
                    login,
                    screening.is_some(),
                    LinkLost::caused,
                );
            }),
            Ok(Header::Http(admitted)) => engine.spawn(http.serve(stream, admitted)),
            Err(cause) => warn!(%cause, "a follower relays what this release cannot read"),
        }
    }

    fn is_ready(&self) -> bool {
        self.engine.is_ready()
    }
}
