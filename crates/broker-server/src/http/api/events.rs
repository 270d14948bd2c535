//! The most recent events, from the broker's memory.

use axum::extract::{Query, State};
use broker_runtime::engine::Engine;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use super::page::{Limit, Page};
use super::{Parameters, admin};
use crate::http::reply::Reply;

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct EventQuery {
    /// Only the events of this client id.
    client_id: Option<String>,
    /// The previous page's `next`.
    #[param(value_type = Option<String>)]
    from: Option<u64>,
    /// The most items in a page.
    #[param(inline)]
    limit: Limit,
}

/// An event, as it is published under `$SYS/events`. It has `time`, `event`, `client_id`, `user` and
/// `address`, and the fields of its kind.
#[derive(Serialize, ToSchema)]
#[schema(value_type = Object)]
pub(super) struct Event(Value);

/// The broker's last 4,096 events, newest first
#[utoipa::path(
    get, path = "/api/v1/events", operation_id = "listEvents",
    params(EventQuery), responses(Page<Event>)
)]
pub(super) async fn list(
    State(engine): State<Engine>,
    query: Parameters<EventQuery>,
) -> Reply<Page<Event>> {
    let Query(EventQuery { client_id, from, limit }) = query?;
    let page = admin(&engine, |admin| admin.events(client_id.as_deref(), from, limit.get()))?;
    let items = page.items.iter().map(|event| Event(event.to_json())).collect();
    Ok(Page { items, next: page.next.map(|number| number.to_string()) })
}
