//! Which code answers which path, and whom it answers. `openapi.json` describes them all.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get};
use axum::{Extension, Router};
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderValue, Method, StatusCode};
use hyper::body::Incoming;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;

use super::access::Audience;
use super::reply::{Refusal, Reply};
use super::seats::Seat;
use super::{App, POST_PATHS, Shared, api, dashboard, ingest, metrics, relay};
use crate::cluster::Admitted;

pub(super) const DESCRIPTION: &str = include_str!("openapi.json");

pub(super) type Route = (&'static str, Audience, MethodRouter<App>);

#[derive(Clone)]
pub(super) struct Routes {
    shared: Arc<Shared>,
    others: TowerToHyperService<Router>,
}

impl Routes {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let guard = |audience| from_fn_with_state((shared.clone(), audience), guard);
        let mut router = dashboard::routes().route_layer(guard(Audience::Browsers));
        for (path, audience, methods) in table() {
            router = router.route(path, methods.route_layer(guard(audience)));
        }
        let router = router
            .fallback(async || {
                Refusal::not_found("there is no such route; messages go to /messages")
            })
            .method_not_allowed_fallback(async |method| wrong_method(&method))
            .with_state(App(shared.clone()));
        Self { shared, others: TowerToHyperService::new(router) }
    }

    /// Posts pass the router by, which would be a good part of what each costs.
    pub(super) async fn answer(
        &self,
        mut request: Request<Incoming>,
        peer: SocketAddr,
        seat: &Seat,
    ) -> Result<Response, Infallible> {
        if !POST_PATHS.contains(&request.uri().path()) {
            request.extensions_mut().insert(peer);
            return self.others.call(request).await;
        }
        Ok(if request.method() != Method::POST {
            ([(ALLOW, "POST")], wrong_method(request.method())).into_response()
        } else if let Some(limit) = seat.past_limit() {
            Refusal::busy(format!("the port has as many connections as {limit} allows"))
                .into_response()
        } else {
            ingest::post(&self.shared, peer, request).await.into_response()
        })
    }
}

/// Every route but posting and the dashboard's files.
pub(super) fn table() -> impl Iterator<Item = Route> {
    let description = async || ([(CONTENT_TYPE, "application/json")], DESCRIPTION);
    let own = [
        ("/healthz", Audience::Anybody, get(async || "ok\n")),
        ("/readyz", Audience::Anybody, get(readiness)),
        ("/servingz", Audience::Anybody, get(service)),
        ("/metrics", Audience::Administrators, get(metrics::scrape)),
        ("/api/v1/openapi.json", Audience::Visitors, get(description)),
    ];
    own.into_iter().chain(api::routes())
}

async fn guard(
    State((shared, audience)): State<(Arc<Shared>, Audience)>,
    Extension(peer): Extension<SocketAddr>,
    request: Request,
    next: Next,
) -> Reply {
    shared.access.admit(audience, peer, request.headers())?;
    let mut response = match &shared.gateway {
        Some(gateway) if relay::is_for_leader(request.uri().path(), audience) => {
            relay::forward(gateway, request, Admitted::Admin { peer }).await?
        }
        _ => next.run(request).await,
    };
    response.headers_mut().entry(CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    Ok(response)
}

fn wrong_method(method: &Method) -> Refusal {
    Refusal::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route takes no {method}"))
}

async fn readiness(State(shared): State<Arc<Shared>>) -> (StatusCode, &'static str) {
    if shared.is_ready() {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "not able to acknowledge messages\n")
    }
}

/// Unlike readiness, this holds while the store is full, when subscribers must get in to drain it.
async fn service(State(shared): State<Arc<Shared>>) -> (StatusCode, &'static str) {
    if shared.engine.is_running() && shared.gateway.as_ref().is_none_or(|own| own.route().is_some())
    {
        (StatusCode::OK, "serving\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "not taking clients\n")
    }
}
