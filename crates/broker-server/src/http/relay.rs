//! HTTP in a cluster. The node that receives a request checks its credentials. If the request needs
//! the broker's state, it is then relayed to the leader's [`Backend`].

use std::convert::Infallible;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use broker_cluster::{Relay, Stream};
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tracing::debug;

use super::access::{Audience, Poster};
use super::reply::{Refusal, Reply};
use super::{App, HttpSettings, Shared, ingest, routes};
use crate::cluster::{Admitted, Gateway, Header, Route};
use crate::{Broker, Error};

/// Answers requests that some node has authorised. It lasts for one leader epoch.
#[derive(Clone)]
pub(crate) struct Backend {
    pub(super) shared: Arc<Shared>,
    api: TowerToHyperService<Router>,
}

impl Backend {
    /// Shares the rules, limits and counters of this node's HTTP port, if it has one.
    pub(crate) fn new(front: &Broker, leading: &Broker) -> Result<Self, Error> {
        let port = match front.http_port() {
            Some(port) => port.shared,
            None => Shared::new(front, &"localhost:0".parse()?, &HttpSettings::default())?.into(),
        };
        let shared = Arc::new(Shared {
            engine: leading.engine().clone(),
            connectors: leading.connectors.clone(),
            gateway: None,
            admission: port.admission.clone(),
            access: port.access.clone(),
            permits: port.permits.clone(),
            bodies: port.bodies.clone(),
            bookmarks: Default::default(),
        });
        let relayed = routes::table().filter(|(path, audience, _)| is_for_leader(path, *audience));
        let router = relayed
            .fold(Router::new(), |router, (path, _, handlers)| router.route(&path, handlers));
        Ok(Self { api: TowerToHyperService::new(router.with_state(App(shared.clone()))), shared })
    }

    /// The follower enforces the timeouts, and closes the stream when its client goes.
    pub(crate) async fn serve(self, stream: Stream, admitted: Admitted) {
        let service = service_fn(|request: http::Request<hyper::body::Incoming>| {
            let (backend, admitted) = (self.clone(), admitted.clone());
            async move { Ok::<_, Infallible>(backend.answer(request.map(Body::new), admitted).await) }
        });
        let served = hyper::server::conn::http1::Builder::new()
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service);
        served.await.unwrap_or_else(|cause| debug!(%cause, "a relayed HTTP request broke off"));
    }

    async fn answer(&self, mut request: Request, admitted: Admitted) -> Response {
        match admitted {
            Admitted::Post { user } => {
                ingest::take(&self.shared, Poster(user), request).await.into_response()
            }
            Admitted::Admin { peer } => {
                request.extensions_mut().insert(peer);
                self.api.call(request).await.into_response()
            }
        }
    }
}

/// Whether a route needs the broker's state. Those about the cluster must answer without a leader.
pub(super) fn is_for_leader(path: &str, audience: Audience) -> bool {
    let is_local = path == "/metrics" || path.starts_with("/api/v1/cluster");
    matches!(audience, Audience::Administrators) && !is_local
}

pub(super) async fn forward(gateway: &Gateway, request: Request, admitted: Admitted) -> Reply {
    match gateway.route() {
        Some(Route::Local(service)) => Ok(service.http.answer(request, admitted).await),
        Some(Route::Relay(relay)) => {
            send_to_leader(&relay, request, Header::Http(admitted)).await.map_err(|cause| {
                debug!(%cause, "cannot relay an HTTP request");
                Refusal::busy(
                    "the leader was lost, and may or may not have carried out the request",
                )
            })
        }
        None => Err(Refusal::busy("this node is out of touch with a leader")),
    }
}

/// Sends the request to the leader on a new stream, which costs a few bytes and no round trip.
async fn send_to_leader(
    relay: &Relay,
    request: Request,
    header: Header,
) -> anyhow::Result<Response> {
    let stream = header.open(relay)?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request).await?.map(Body::new))
}
