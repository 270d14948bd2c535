//! The way from this node's ports to the broker that is serving, here or on the leader.

use std::sync::Arc;

use broker_cluster::{Cluster, LeaderEpoch, Relay, Relayed, Stream};
use broker_core::access::{Login, Refusal};
use parking_lot::RwLock;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tracing::{debug, warn};

use super::Header;
use crate::auth::{Auth, Source};
use crate::engine::Engine;
use crate::http::Backend;
use crate::listener::Front;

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

    /// Serves a client that `front` has greeted, on the calling worker.
    pub(crate) fn serve(
        &self,
        front: &Front,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        source: Source,
        login: Login,
        first_bytes: Vec<u8>,
    ) {
        let (engine, login) = match self.route() {
            Some(Route::Local(service)) => (service.engine, login),
            // The front's own core says "server unavailable", in the client's version of MQTT.
            None => (front.engine.clone(), Login::Refused(Refusal::Unavailable)),
            Some(Route::Relay(relay)) => {
                let peer = source.peer;
                // The leader logs every refusal, but the settings to change for these are this node's.
                if let Login::Refused(cause @ (Refusal::OtherMachine | Refusal::OtherSite)) = &login
                {
                    warn!(%peer, %cause, "refusing a login");
                }
                match Header::mqtt(peer, &login).open(&relay) {
                    Ok(relayed) => {
                        let revoked = front.auth.revocation(source, login);
                        tokio::spawn(carry(relayed, stream, first_bytes, revoked));
                    }
                    Err(cause) => debug!(%peer, %cause, "cannot relay a client"),
                }
                return;
            }
        };
        front.auth.serve(&engine, stream, source, login, first_bytes);
    }
}

/// This node decided the login, so it is also the one to know when that no longer holds.
async fn carry(
    mut relayed: Stream,
    socket: impl AsyncRead + AsyncWrite + Unpin,
    first_bytes: Vec<u8>,
    revoked: impl Future<Output = ()>,
) {
    if relayed.write_all(&first_bytes).await.is_ok() {
        drop(first_bytes);
        tokio::select! {
            biased;
            () = revoked => {}
            () = relayed.carry(socket) => {}
        }
    }
}

impl Relayed for Service {
    fn accept(&self, header: &[u8], stream: Stream) {
        let Self { engine, auth, http } = self.clone();
        match serde_json::from_slice(header) {
            // Inside the task, so that the cluster's threads do not wait for the core's lock.
            Ok(Header::Mqtt { peer, login, screening }) => self.engine.spawn(async move {
                let Some(screening) = screening else {
                    return auth.serve_unscreened(&engine, stream, peer, login.into());
                };
                let (_, connection) =
                    engine.serve(stream, peer, screening.login(login), Vec::new());
                tokio::spawn(connection);
            }),
            Ok(Header::Http(admitted)) => engine.spawn(http.serve(stream, admitted)),
            Err(cause) => warn!(%cause, "a follower relays what this release cannot read"),
        }
    }

    fn is_ready(&self) -> bool {
        self.engine.is_ready()
    }
}
