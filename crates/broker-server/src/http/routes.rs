//! The router: each path's handler, and who may call it.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::MethodRouter;
use axum::{Extension, Router};
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderValue, Method, StatusCode};
use hyper::body::Incoming;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use utoipa::openapi::Paths;
use utoipa_axum::router::UtoipaMethodRouter;
use utoipa_axum::routes;

use super::access::Audience;
use super::permits::Permit;
use super::reply::{Refusal, Reply};
use super::{App, Endpoint, POST_PATHS, PortState, Target, api, dashboard, ingest, metrics};

/// Who may call one path, and its handlers with their OpenAPI description.
pub(super) type Route<S> = (Audience, UtoipaMethodRouter<S>);

#[derive(Clone)]
pub(super) struct Routes {
    endpoint: Endpoint,
    others: TowerToHyperService<Router>,
}

impl Routes {
    pub(super) fn new(endpoint: Endpoint) -> Self {
        let guard = |audience| from_fn_with_state((endpoint.port.clone(), audience), guard);
        let mut router = dashboard::routes().route_layer(guard(Audience::Browsers));
        for (audience, (_, paths, methods)) in routes(Some(&endpoint.target)) {
            router = router.route(path_of(&paths), methods.route_layer(guard(audience)));
        }
        let router = router
            .fallback(async || {
                Refusal::not_found("there is no such route; messages go to /messages")
            })
            .method_not_allowed_fallback(async |method| wrong_method(&method))
            .with_state(endpoint.clone());
        Self { endpoint, others: TowerToHyperService::new(router) }
    }

    /// Posts bypass the router, which would be a large part of their cost.
    pub(super) async fn answer(
        &self,
        mut request: Request<Incoming>,
        peer: SocketAddr,
        permit: &Permit,
    ) -> Result<Response, Infallible> {
        if !POST_PATHS.contains(&request.uri().path()) {
            request.extensions_mut().insert(peer);
            return self.others.call(request).await;
        }
        Ok(if request.method() != Method::POST {
            ([(ALLOW, "POST")], wrong_method(request.method())).into_response()
        } else if let Some(limit) = permit.past_limit() {
            Refusal::busy(format!("the port has as many connections as {limit} allows"))
                .into_response()
        } else {
            ingest::post(&self.endpoint, peer, request).await.into_response()
        })
    }
}

/// Every route but posting and the dashboard's files. With no `target`, those that need the broker
/// have only their descriptions.
pub(super) fn routes(target: Option<&Target>) -> impl Iterator<Item = Route<Endpoint>> {
    let general = [
        (Audience::Anybody, routes!(health)),
        (Audience::Anybody, routes!(readiness)),
        (Audience::Anybody, routes!(service)),
        (Audience::Administrators, routes!(metrics::scrape)),
        (Audience::Programs, routes!(description)),
    ];
    let of_broker = api::broker_routes().map(move |(audience, (schemas, paths, handlers))| {
        let handlers = match target {
            Some(Target::Broker(shared)) => handlers.with_state(App(shared.clone())),
            #[cfg(feature = "cluster")]
            Some(Target::Cluster(gateway)) => super::relay::forwarder(gateway, &paths),
            None => MethodRouter::new(),
        };
        (audience, (schemas, paths, handlers))
    });
    general.into_iter().chain(api::local_routes()).chain(of_broker)
}

pub(super) fn path_of(route: &Paths) -> &str {
    route.paths.keys().next().expect("a route has one path")
}

async fn guard(
    State((port, audience)): State<(Arc<PortState>, Audience)>,
    Extension(peer): Extension<SocketAddr>,
    request: Request,
    next: Next,
) -> Reply {
    port.access.admit(audience, peer, request.headers())?;
    let mut response = next.run(request).await;
    response.headers_mut().entry(CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    Ok(response)
}

fn wrong_method(method: &Method) -> Refusal {
    Refusal::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route takes no {method}"))
}

/// This description
#[utoipa::path(
    get, path = "/api/v1/openapi.json", operation_id = "describe",
    responses((status = 200, body = Object, description = "OpenAPI 3.1."))
)]
async fn description() -> impl IntoResponse {
    static JSON: LazyLock<String> = LazyLock::new(|| {
        api::describe(routes(None)).to_pretty_json().expect("every key is a string")
    });
    ([(CONTENT_TYPE, "application/json")], JSON.as_str())
}

/// Whether the process is running
#[utoipa::path(
    get, path = "/healthz", operation_id = "health",
    responses((status = 200, body = String, description = "It is."))
)]
async fn health() -> &'static str {
    "ok\n"
}

/// Whether the broker can acknowledge messages
#[utoipa::path(
    get, path = "/readyz", operation_id = "readiness",
    responses(
        (status = 200, body = String, description = "It can."),
        (status = 503, body = String,
            description = "Its storage is full, it has no leader, or it is stopping."),
    )
)]
async fn readiness(State(endpoint): State<Endpoint>) -> (StatusCode, &'static str) {
    if endpoint.target.is_ready() {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "refusing some or all messages\n")
    }
}

/// Whether the broker takes clients, even if its storage is full
///
/// Subscribers must be able to connect to a full broker in order to drain it.
#[utoipa::path(
    get, path = "/servingz", operation_id = "service",
    responses(
        (status = 200, body = String, description = "It does."),
        (status = 503, body = String, description = "It has no leader, or it is stopping."),
    )
)]
async fn service(State(endpoint): State<Endpoint>) -> (StatusCode, &'static str) {
    if endpoint.target.is_serving() {
        (StatusCode::OK, "serving\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "not taking clients\n")
    }
}
