//! Bridges: whether each is connected, what waits in its lanes, and what its links have carried.

use axum::extract::{Query, State};
use broker_connectors::bridge::{BudgetStatus, LaneStatus, LinkStatus};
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
    /// The link in use or else the first, without its secrets. Null once the bridge has left the configuration.
    #[schema(required)]
    pub url: Option<String>,
    pub connected: bool,
    /// `connecting`, `connected`, `far-end-full`, `over-budget` or `removed`.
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
    /// Messages that a newer one replaced in a `latest_only` lane.
    pub messages_replaced: u64,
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
    /// The most urgent first.
    pub lanes: Vec<Lane>,
    /// The best first.
    pub links: Vec<Link>,
    /// The budget of all its links together.
    #[schema(required)]
    pub budget: Option<Budget>,
}

#[derive(Debug, Serialize, ToSchema)]
pub(in crate::http) struct Lane {
    pub bridge: String,
    pub name: String,
    /// Whether it has left the configuration. It is listed until it has drained.
    pub removed: bool,
    pub connected: bool,
    pub backlog: Backlog,
    pub messages_sent: u64,
    pub messages_received: u64,
    /// Messages that a newer one replaced, since the broker started.
    pub messages_replaced: u64,
}

#[derive(Debug, Serialize, ToSchema)]
pub(in crate::http) struct Link {
    pub bridge: String,
    /// Its name, or else its URL.
    pub name: String,
    /// Without its secrets.
    pub url: String,
    pub in_use: bool,
    /// The lanes that it carries.
    pub lanes: Vec<String>,
    #[schema(required)]
    pub budget: Option<Budget>,
    #[schema(required)]
    pub max_bytes_per_second: Option<u32>,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    #[schema(required)]
    pub last_failure: Option<String>,
}

#[derive(Debug, Serialize, ToSchema)]
pub(in crate::http) struct Budget {
    pub bytes: u64,
    /// `day` or `month`, in UTC.
    pub per: &'static str,
    /// In this period, in both directions, with TLS and handshakes.
    pub used_bytes: u64,
    pub renews_in_seconds: u64,
    /// Whether only the lanes with `over_budget` still flow.
    pub spent: bool,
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

/// The lanes of every bridge, the most urgent of each first
#[utoipa::path(
    get, path = "/api/v1/bridges/lanes", operation_id = "listLanes",
    params(NamePaging), responses(Page<Lane>)
)]
pub(super) async fn list_lanes(
    State(App(shared)): State<App>,
    query: Parameters<NamePaging>,
) -> Reply<Page<Lane>> {
    let Query(paging) = query?;
    await_count(&shared.engine).await?;
    Ok(parts(Bridge::all(&shared)?, |bridge| bridge.lanes, paging))
}

/// The links of every bridge, the best of each first
#[utoipa::path(
    get, path = "/api/v1/bridges/links", operation_id = "listLinks",
    params(NamePaging), responses(Page<Link>)
)]
pub(super) async fn list_links(
    State(App(shared)): State<App>,
    query: Parameters<NamePaging>,
) -> Reply<Page<Link>> {
    let Query(paging) = query?;
    Ok(parts(Bridge::all(&shared)?, |bridge| bridge.links, paging))
}

/// A page of the bridges' lanes or links, in their own order.
fn parts<T>(bridges: Vec<Bridge>, of: fn(Bridge) -> Vec<T>, paging: NamePaging) -> Page<T> {
    let keyed = bridges.into_iter().flat_map(|bridge| {
        let name = bridge.name.clone();
        of(bridge)
            .into_iter()
            .enumerate()
            .map(move |(place, part)| (format!("{name} {place:03}"), part))
    });
    let Page { items, next } = Page::by_name(keyed.collect(), |(key, _)| key, paging);
    Page { items: items.into_iter().map(|(_, part)| part).collect(), next }
}

impl From<BudgetStatus> for Budget {
    fn from(status: BudgetStatus) -> Self {
        Self {
            bytes: status.budget.bytes.get(),
            per: status.budget.per.as_str(),
            used_bytes: status.used_bytes,
            renews_in_seconds: status.renews_in.as_secs(),
            spent: status.is_spent,
        }
    }
}

impl Lane {
    fn new(bridge: &str, status: LaneStatus) -> Self {
        Self {
            bridge: bridge.into(),
            name: status.name,
            removed: status.is_removed,
            connected: status.is_connected,
            backlog: status.backlog.into(),
            messages_sent: status.messages_sent,
            messages_received: status.messages_received,
            messages_replaced: status.messages_replaced,
        }
    }
}

impl Link {
    fn new(bridge: &str, status: LinkStatus) -> Self {
        Self {
            bridge: bridge.into(),
            name: status.name,
            url: status.url,
            in_use: status.is_in_use,
            lanes: status.lanes,
            budget: status.budget.map(Into::into),
            max_bytes_per_second: status.max_bytes_per_second.map(Into::into),
            bytes_sent: status.bytes_sent,
            bytes_received: status.bytes_received,
            last_failure: status.last_error,
        }
    }
}

impl Bridge {
    /// Every bridge, sorted by name.
    pub(in crate::http) fn all(shared: &Shared) -> Result<Vec<Self>, Error> {
        let statuses = shared.connectors.bridges()?.into_iter();
        Ok(Vec::from_iter(statuses.map(|status| Self {
            lanes: status.lanes.into_iter().map(|lane| Lane::new(&status.name, lane)).collect(),
            links: status.links.into_iter().map(|link| Link::new(&status.name, link)).collect(),
            budget: status.budget.map(Into::into),
            messages_replaced: status.messages_replaced,
            name: status.name,
            url: status.url,
            connected: status.is_connected,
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
