//! HTTP in a cluster. The node that receives a request checks its credentials. If the request needs
//! the broker's state, it is then relayed to the leader's [`Backend`].

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter};
use axum::{Extension, Router};
use broker_cluster::{Relay, Stream};
use broker_connectors::Connectors;
use broker_runtime::Error;
use broker_runtime::engine::Engine;
use broker_runtime::listener::{Address, Frontend};
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tracing::debug;
use utoipa::openapi::Paths;

use super::access::Poster;
use super::reply::{Refusal, Reply};
use super::routes::path_of;
use super::{App, Endpoint, HttpPort, HttpSettings, PortState, Shared, Target, api, ingest};
use crate::cluster::{self, Admitted, Header, HttpBackend, Route};

pub(crate) type Gateway = cluster::Gateway<Backend>;

impl HttpPort {
    pub(crate) fn for_node(
        frontend: &Frontend,
        gateway: &Gateway,
        address: &Address,
        settings: &HttpSettings,
    ) -> Result<Self, Error> {
        let port = PortState::new(frontend, address, settings)?;
        let endpoint = Endpoint { port, target: Target::Cluster(gateway.clone()) };
        Self::open(frontend, endpoint, address, settings)
    }
}

/// Answers requests that some node has authorised. It lasts for one leader epoch.
#[derive(Clone)]
pub(crate) struct Backend {
    pub(super) shared: Arc<Shared>,
    api: TowerToHyperService<Router>,
}

impl Backend {
    /// Shares the rules, limits and counters of this node's HTTP port, if it has one.
    pub(crate) fn new(
        frontend: &Frontend,
        port: Option<&HttpPort>,
        engine: &Engine,
        connectors: &Arc<Connectors>,
    ) -> Result<Self, Error> {
        let port = match port {
            Some(port) => port.state.clone(),
            None => PortState::new(frontend, &"localhost:0".parse()?, &HttpSettings::default())?,
        };
        let shared = Shared::new(port, engine, connectors);
        let router = api::broker_routes()
            .fold(Router::new(), |router, (_, (_, paths, handlers))| {
                router.route(path_of(&paths), handlers)
            });
        Ok(Self { api: TowerToHyperService::new(router.with_state(App(shared.clone()))), shared })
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

impl HttpBackend for Backend {
    /// The follower enforces the timeouts, and closes the stream when its client goes.
    async fn serve(self, stream: Stream, admitted: Admitted) {
        let service = service_fn(|request: Request<Incoming>| {
            let (backend, admitted) = (self.clone(), admitted.clone());
            async move { Ok::<_, Infallible>(backend.answer(request.map(Body::new), admitted).await) }
        });
        let served = hyper::server::conn::http1::Builder::new()
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service);
        served.await.unwrap_or_else(|cause| debug!(%cause, "a relayed HTTP request broke off"));
    }
}

/// Handlers that forward each of `route`'s HTTP methods to the leader.
pub(super) fn forwarder(gateway: &Gateway, route: &Paths) -> MethodRouter<Endpoint> {
    let (gateway, path) = (gateway.clone(), &route.paths[path_of(route)]);
    let handler = move |Extension(peer): Extension<SocketAddr>, request: Request| async move {
        forward(&gateway, request, Admitted::Admin { peer }).await
    };
    [
        (&path.get, MethodFilter::GET),
        (&path.post, MethodFilter::POST),
        (&path.delete, MethodFilter::DELETE),
    ]
    .into_iter()
    .filter(|(operation, _)| operation.is_some())
    .fold(MethodRouter::new(), |router, (_, method)| router.on(method, handler.clone()))
}

pub(super) async fn post(gateway: &Gateway, poster: Poster, request: Request<Incoming>) -> Reply {
    forward(gateway, request.map(Body::new), Admitted::Post { user: poster.0 }).await
}

async fn forward(gateway: &Gateway, request: Request, admitted: Admitted) -> Reply {
    match gateway.route() {
        Some(Route::Local(leader)) => Ok(leader.http.answer(request, admitted).await),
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
