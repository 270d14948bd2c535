//! The cluster's nodes. Each node answers these routes itself, so they work without a leader.

use axum::extract::State;
use broker_cluster::{ChangeError, Cluster, NodeId, Status};
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::schemas::{self, Changed};
use crate::http::access::Audience;
use crate::http::body::Arguments;
use crate::http::reply::{Json, Refusal, Reply};
use crate::http::routes::Route;
use crate::http::{Endpoint, Target};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NodeToAdd {
    #[schema(value_type = u64)]
    node: NodeId,
    address: String,
    #[schema(value_type = Option<u64>)]
    replaces: Option<NodeId>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NodeToRemove {
    #[schema(value_type = u64)]
    node: NodeId,
}

pub(super) fn routes() -> [Route<Endpoint>; 3] {
    [routes!(show), routes!(add), routes!(remove)].map(|route| (Audience::Administrators, route))
}

/// Each node's role and lag, as this node finds them
///
/// 404 on a broker that is not in a cluster.
#[utoipa::path(
    get, path = "/api/v1/cluster", operation_id = "showCluster",
    responses(Json<schemas::Cluster>)
)]
pub(super) async fn show(State(endpoint): State<Endpoint>) -> Reply<Json<Status>> {
    Ok(Json(cluster(&endpoint)?.status().await.map_err(Refusal::busy)?))
}

/// Add a node, perhaps in the place of another, and wait for it to catch up
#[utoipa::path(
    post, path = "/api/v1/cluster/add", operation_id = "addNode",
    request_body = NodeToAdd, responses(Json<Changed>)
)]
pub(super) async fn add(
    State(endpoint): State<Endpoint>,
    Arguments(NodeToAdd { node, address, replaces }): Arguments<NodeToAdd>,
) -> Reply<Json<Changed>> {
    answer(match replaces {
        Some(old) => cluster(&endpoint)?.replace(old, node, &address).await,
        None => cluster(&endpoint)?.add(node, &address).await,
    })
}

/// Remove a node
#[utoipa::path(
    post, path = "/api/v1/cluster/remove", operation_id = "removeNode",
    request_body = NodeToRemove, responses(Json<Changed>)
)]
pub(super) async fn remove(
    State(endpoint): State<Endpoint>,
    Arguments(NodeToRemove { node }): Arguments<NodeToRemove>,
) -> Reply<Json<Changed>> {
    answer(cluster(&endpoint)?.remove(node).await)
}

fn answer(changed: Result<(), ChangeError>) -> Reply<Json<Changed>> {
    changed.map_err(|cause| match cause {
        ChangeError::Refused(_) => Refusal::conflict(cause),
        _ => Refusal::busy(cause),
    })?;
    Ok(Json(Changed { changed: true }))
}

fn cluster(endpoint: &Endpoint) -> Result<&Cluster, Refusal> {
    match &endpoint.target {
        Target::Cluster(gateway) => Ok(gateway.cluster()),
        Target::Broker(_) => Err(Refusal::not_found("this broker has no [cluster] section")),
    }
}
