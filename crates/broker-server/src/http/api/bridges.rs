//! Bridges: whether each has its link, what waits for it, and what the link has carried.

use axum::extract::{Query, State};
use serde::Serialize;
use utoipa::ToSchema;

use super::backlogs::{Backlog, await_count};
use super::page::{NamePaging, Page};
use super::{Parameters, protocol_name, seconds};
use crate::Error;
use crate::http::reply::Reply;
use crate::http::{App, Shared};

#[derive(Debug, Serialize, ToSchema)]
pub(in crate::http) struct Bridge {
    pub name: String,
    /// Without its secrets. Null once the bridge has left the configuration.
    #[schema(required)]
    pub url: Option<String>,
    pub connected: bool,
    /// `connecting`, `connected`, `far-end-full` or `removed`.
    pub state: &'static str,
    /// How long it has been in that state.
    pub state_seconds: f64,
    #[schema(required)]
    pub last_failure: Option<String>,
    /// Its MQTT version, while it is connected.
    #[schema(required)]
    pub protocol: Option<String>,
    pub compressed: bool,
    pub backlog: Backlog,
    pub messages_sent: u64,
    pub messages_received: u64,
    /// Messages dropped in either direction without a dead letter, such as those that expired.
    pub messages_dropped: u64,
    /// Messages sent or accepted when it was not known whether they had crossed already.
    pub possible_repeats: u64,
    /// Times that its session on the remote broker was lost, or not as it had left it.
    pub restores_noticed: u64,
    /// Times that another bridge had used that session.
    pub clones_noticed: u64,
    pub link_bytes_sent: u64,
    pub link_bytes_received: u64,
    /// Times that it has connected.
    pub connections: u64,
    /// Letters in its list.
    pub dead_letters: u64,
}

/// Bridges, by name
#[utoipa::path(
    get, path = "/api/v1/bridges", operation_id = "listBridges",
    params(NamePaging), responses(Page<Bridge>)
)]
pub(super) async fn list(
    State(App(shared)): State<App>,
    query: Parameters<NamePaging>,
) -> Reply<Page<Bridge>> {
    let Query(paging) = query?;
    await_count(&shared.engine).await?;
    Ok(Page::by_name(Bridge::all(&shared)?, |bridge| &bridge.name, paging))
}

impl Bridge {
    /// Every bridge, sorted by name.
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
