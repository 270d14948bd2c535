//! The cluster's nodes. Each node answers these itself, so they work without a leader.

use std::sync::Arc;

use axum::extract::State;
use broker_cluster::{ChangeError, Cluster, NodeId};
use http::StatusCode;
use serde::Deserialize;

use crate::cluster::Gateway;
use crate::http::Shared;
use crate::http::body::Arguments;
use crate::http::reply::{self, Refusal, Reply};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Joining {
    node: NodeId,
    address: String,
    replaces: Option<NodeId>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Leaving {
    node: NodeId,
}

pub(super) async fn show(State(shared): State<Arc<Shared>>) -> Reply {
    Ok(reply::json(&cluster(&shared)?.status().await.map_err(Refusal::busy)?))
}

pub(super) async fn add(
    State(shared): State<Arc<Shared>>,
    Arguments(Joining { node, address, replaces }): Arguments<Joining>,
) -> Reply {
    answer(match replaces {
        Some(old) => cluster(&shared)?.replace(old, node, &address).await,
        None => cluster(&shared)?.add(node, &address).await,
    })
}

pub(super) async fn remove(
    State(shared): State<Arc<Shared>>,
    Arguments(Leaving { node }): Arguments<Leaving>,
) -> Reply {
    answer(cluster(&shared)?.remove(node).await)
}

fn answer(changed: Result<(), ChangeError>) -> Reply {
    changed.map_err(|cause| match cause {
        ChangeError::Refused(_) => Refusal::new(StatusCode::CONFLICT, cause),
        _ => Refusal::busy(cause),
    })?;
    Ok(reply::json(&serde_json::json!({ "changed": true })))
}

fn cluster(shared: &Shared) -> Result<&Cluster, Refusal> {
    let alone = || Refusal::not_found("this broker has no [cluster] section");
    shared.gateway.as_ref().map(Gateway::cluster).ok_or_else(alone)
}
