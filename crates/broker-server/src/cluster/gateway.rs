//! The way from this node's ports to the broker that is serving, here or on the leader.

use std::sync::Arc;

use broker_cluster::{Cluster, LeaderEpoch, LinkLost, Relay, Relayed, Stream};
use broker_core::access::{Login, Refusal};
use broker_runtime::auth::Auth;
use parking_lot::RwLock;
use tokio::io::AsyncWriteExt;
use tracing::{debug, warn};

use super::header::{Header, Screening};
use crate::engine::Engine;
use crate::http::Backend;
use crate::listener::{self, RelayedClient};

#[derive(Clone)]
pub(crate) struct Gateway {
    cluster: Cluster,
    local: Arc<RwLock<Option<Service>>>,
}

pub(crate) enum Route {
    Local(Service),
    Relay(Relay),
}

/// The broker of this node's leader epoch.
#[derive(Clone)]
pub(crate) struct Service {
    engine: Engine,
    auth: Auth,
    pub(crate) http: Backend,
}

impl Gateway {
    pub(crate) fn new(cluster: Cluster) -> Self {
        Self { cluster, local: Arc::default() }
    }

    pub(crate) fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Sends the clients of every node to `engine`.
    pub(crate) fn open(&self, epoch: &LeaderEpoch, engine: Engine, auth: Auth, http: Backend) {
        let service = Service { engine, auth, http };
        *self.local.write() = Some(service.clone());
        epoch.serve_relayed(service);
    }

    pub(crate) fn close(&self) {
        *self.local.write() = None;
    }

    /// The broker, while this node leads.
    pub(crate) fn local(&self) -> Option<Service> {
        self.local.read().clone()
    }

    /// None while this node knows of no broker that is serving.
    pub(crate) fn route(&self) -> Option<Route> {
        self.local().map(Route::Local).or_else(|| self.cluster.relay().map(Route::Relay))
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.route().is_some_and(|route| match route {
            Route::Local(service) => service.is_ready(),
            Route::Relay(relay) => relay.is_ready(),
        })
    }
}

impl listener::Gateway for Gateway {
    fn route(&self) -> listener::Route {
        match self.route() {
            Some(Route::Local(service)) => listener::Route::Local(service.engine),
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
    // The leader logs every refusal, but the settings to change for these are this node's.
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

impl Relayed for Service {
    fn accept(&self, header: &[u8], stream: Stream) {
        let Self { engine, auth, http } = self.clone();
        match serde_json::from_slice(header) {
            // Inside the task, so that the cluster's threads do not wait for the core's lock.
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
