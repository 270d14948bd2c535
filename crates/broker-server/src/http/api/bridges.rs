//! Bridges: whether each has its link, what waits for it, and what the link has carried.

use std::sync::Arc;

use axum::extract::{Query, State};
use serde::{Deserialize, Serialize};

use super::backlogs::{Backlog, await_count};
use super::page::{Limit, Page};
use super::{Parameters, protocol_name, seconds};
use crate::Error;
use crate::http::Shared;
use crate::http::reply::{self, Reply};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Paging {
    from: Option<String>,
    #[serde(default)]
    limit: Limit,
}

#[derive(Debug, Serialize)]
pub(in crate::http) struct Bridge {
    pub name: String,
    pub url: Option<String>,
    pub connected: bool,
    pub state: &'static str,
    pub state_seconds: f64,
    pub last_failure: Option<String>,
    pub protocol: Option<String>,
    pub compressed: bool,
    pub backlog: Backlog,
    pub messages_sent: u64,
    pub messages_received: u64,
    pub messages_dropped: u64,
    pub possible_repeats: u64,
    pub restores_noticed: u64,
    pub clones_noticed: u64,
    pub link_bytes_sent: u64,
    pub link_bytes_received: u64,
    pub connections: u64,
    pub dead_letters: u64,
}

pub(super) async fn list(State(shared): State<Arc<Shared>>, query: Parameters<Paging>) -> Reply {
    let Query(Paging { from, limit }) = query?;
    await_count(&shared.engine).await?;
    Ok(reply::json(&Page::by_name(Bridge::all(&shared)?, |own| &own.name, from.as_deref(), limit)))
}

impl Bridge {
    /// By name.
    pub(in crate::http) fn all(shared: &Shared) -> Result<Vec<Self>, Error> {
        let statuses = shared.connectors.bridges()?.into_iter();
        Ok(Vec::from_iter(statuses.map(|status| Self {
            name: status.name,
            url: status.url,
            connected: status.state.is_connected(),
            state: status.state.as_str(),
            state_seconds: seconds(status.state_age),
            last_failure: status.last_error,
            protocol: status.version.map(protocol_name),
            compressed: status.is_compressed,
            backlog: status.backlog.into(),
            messages_sent: status.messages_sent,
            messages_received: status.messages_received,
            messages_dropped: status.messages_dropped,
            possible_repeats: status.possible_repeats,
            restores_noticed: status.restores_noticed,
            clones_noticed: status.clones_noticed,
            link_bytes_sent: status.link_bytes_sent,
            link_bytes_received: status.link_bytes_received,
            connections: status.connections,
            dead_letters: status.dead_letters,
        })))
    }
}
