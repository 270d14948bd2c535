//! The cluster's nodes. Each node answers these routes itself, so they work without a leader.

use std::sync::Arc;

use axum::extract::State;
use broker_cluster::{ChangeError, Cluster, NodeId, Status};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::schemas;
use crate::cluster::Gateway;
use crate::http::Shared;
use crate::http::body::Arguments;
use crate::http::reply::{Json, Refusal, Reply};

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

/// The change is committed.
#[derive(Serialize, ToSchema)]
pub(super) struct Changed {
    changed: bool,
}

/// Each node's role and lag, as this node finds them
///
/// 404 on a broker that is not in a cluster.
#[utoipa::path(
    get, path = "/api/v1/cluster", operation_id = "showCluster",
    responses(Json<schemas::Cluster>)
)]
pub(super) async fn show(State(shared): State<Arc<Shared>>) -> Reply<Json<Status>> {
    Ok(Json(cluster(&shared)?.status().await.map_err(Refusal::busy)?))
}

/// Add a node, perhaps in the place of another, and wait for it to catch up
#[utoipa::path(
    post, path = "/api/v1/cluster/add", operation_id = "addNode",
    request_body = NodeToAdd, responses(Json<Changed>)
)]
pub(super) async fn add(
    State(shared): State<Arc<Shared>>,
    Arguments(NodeToAdd { node, address, replaces }): Arguments<NodeToAdd>,
) -> Reply<Json<Changed>> {
    answer(match replaces {
        Some(old) => cluster(&shared)?.replace(old, node, &address).await,
        None => cluster(&shared)?.add(node, &address).await,
    })
}

/// Remove a node
#[utoipa::path(
    post, path = "/api/v1/cluster/remove", operation_id = "removeNode",
    request_body = NodeToRemove, responses(Json<Changed>)
)]
pub(super) async fn remove(
    State(shared): State<Arc<Shared>>,
    Arguments(NodeToRemove { node }): Arguments<NodeToRemove>,
) -> Reply<Json<Changed>> {
    answer(cluster(&shared)?.remove(node).await)
}

fn answer(changed: Result<(), ChangeError>) -> Reply<Json<Changed>> {
    changed.map_err(|cause| match cause {
        ChangeError::Refused(_) => Refusal::new(StatusCode::CONFLICT, cause),
        _ => Refusal::busy(cause),
    })?;
    Ok(Json(Changed { changed: true }))
}

fn cluster(shared: &Shared) -> Result<&Cluster, Refusal> {
    let alone = || Refusal::not_found("this broker has no [cluster] section");
    shared.gateway.as_ref().map(Gateway::cluster).ok_or_else(alone)
}
