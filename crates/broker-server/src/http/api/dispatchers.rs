//! Dispatchers: how each is doing, and dropping what one no longer needs.

use axum::extract::{Query, State};
use broker_core::Rfc3339;
use broker_core::dispatch::{DispatcherState, DispatcherStatus};
use broker_runtime::engine::Engine;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::backlogs::{self, Backlog};
use super::page::{Limit, NamePaging, Page};
use super::{Parameters, Segment};
use crate::Error;
use crate::http::reply::{Json, Refusal, Reply};

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct DispatcherQuery {
    /// Only the dispatcher with this name.
    dispatcher: Option<String>,
    /// The previous page's `next`.
    from: Option<String>,
    /// The most items in a page.
    #[param(inline)]
    limit: Limit,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct DropQuery {
    /// The dispatcher's name.
    dispatcher: String,
    /// 409 if more topics than this are suspended.
    max_topics: Option<u64>,
}

/// How many checkpoints were dropped. A dispatcher that is not running is forgotten.
#[derive(Serialize, ToSchema)]
pub(super) struct DroppedCheckpoints {
    dropped: u64,
    /// Whether the dispatcher is still in the configuration.
    running: bool,
}

#[derive(Debug, Serialize, ToSchema)]
pub(in crate::http) struct Dispatcher {
    pub name: String,
    /// False if it is not in the configuration.
    pub running: bool,
    /// `stopped`, `rewinding`, `paused`, `down`, `retrying`, `refusing`, `delivering` or `idle`.
    pub state: &'static str,
    /// Messages acknowledged a second, over the last five seconds.
    pub messages_per_second: f64,
    /// The age of the oldest message that waits for it, or 0.
    pub lag_seconds: f64,
    /// Topics in which it has a checkpoint. Its replayed letters count as one.
    pub topics: u64,
    /// Topics with messages waiting.
    pub topics_behind: u64,
    /// Topics whose last request failed.
    pub topics_failing: u64,
    /// Topics in which it delivers nothing, and only keeps its checkpoint.
    pub topics_suspended: u64,
    /// Messages that wait in suspended topics, and are lost if those are dropped.
    pub messages_suspended: u64,
    /// Messages acknowledged since the start.
    pub acknowledged: u64,
    /// Failed requests since the start.
    pub failures: u64,
    /// The cause of its latest failure or dead letter.
    #[schema(required)]
    pub last_failure: Option<String>,
    #[serde(skip)]
    pub is_last_failure_a_letter: bool,
    /// When that was, in RFC 3339.
    #[schema(required)]
    pub last_failure_at: Option<String>,
    /// Messages passed over since the start, because they were made from its own outputs.
    pub loops_cut: u64,
    /// Messages that PostgreSQL had committed and was found to lack, since the start.
    pub lost_by_destination: u64,
    /// How many of those have been written again.
    pub recovered: u64,
    /// Letters in its list.
    pub dead_letters: u64,
    pub backlog: Backlog,
}

impl Dispatcher {
    /// Every dispatcher, sorted by name, or only the one called `name`.
    pub(in crate::http) fn find(engine: &Engine, name: Option<&str>) -> Result<Vec<Self>, Error> {
        let mut found = engine.queues(|queues| queues.dispatchers())?;
        found.retain(|status| name.is_none_or(|name| status.name == name));
        found.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let describe = |status: DispatcherStatus| {
            let backlog: Backlog =
                super::admin(engine, |admin| admin.dispatcher_backlog(&status.name).into())?;
            super::admin(engine, |admin| Self {
                state: state_name(status.state),
                messages_per_second: status.messages_per_second(),
                lag_seconds: backlog.oldest_age_seconds.unwrap_or(0.0),
                last_failure_at: status.last_failure_at.map(|at| Rfc3339(at).to_string()),
                loops_cut: status.loops_cut,
                lost_by_destination: status.lost_by_destination,
                recovered: status.recovered,
                messages_suspended: match status.topics_suspended {
                    0 => 0,
                    _ => admin.suspended_messages(&status.name),
                },
                backlog,
                name: status.name,
                running: status.is_running,
                topics: status.topics,
                topics_behind: status.topics_behind,
                topics_failing: status.topics_failing,
                topics_suspended: status.topics_suspended,
                acknowledged: status.acknowledged,
                failures: status.failures,
                last_failure: status.last_failure,
                is_last_failure_a_letter: status.is_last_failure_a_letter,
                dead_letters: status.dead_letters,
            })
        };
        found.into_iter().map(describe).collect()
    }
}

fn state_name(state: DispatcherState) -> &'static str {
    match state {
        DispatcherState::Stopped => "stopped",
        DispatcherState::Rewinding => "rewinding",
        DispatcherState::Paused => "paused",
        DispatcherState::Down => "down",
        DispatcherState::Retrying => "retrying",
        DispatcherState::Refusing => "refusing",
        DispatcherState::Idle => "idle",
        _ => "delivering",
    }
}

/// Dispatchers, by name
#[utoipa::path(
    get, path = "/api/v1/dispatchers", operation_id = "listDispatchers",
    params(DispatcherQuery), responses(Page<Dispatcher>)
)]
pub(super) async fn list(
    State(engine): State<Engine>,
    query: Parameters<DispatcherQuery>,
) -> Reply<Page<Dispatcher>> {
    let Query(DispatcherQuery { dispatcher, from, limit }) = query?;
    match dispatcher {
        Some(_) => backlogs::await_full_count(&engine).await?,
        None => backlogs::await_count(&engine).await?,
    }
    let found = Dispatcher::find(&engine, dispatcher.as_deref())?;
    match dispatcher {
        Some(name) if found.is_empty() => Err(no_dispatcher(&name)),
        _ => Ok(Page::by_name(found, |dispatcher| &dispatcher.name, NamePaging { from, limit })),
    }
}

/// Drop a dispatcher's suspended checkpoints
#[utoipa::path(
    delete, path = "/api/v1/dispatchers/{name}", operation_id = "dropDispatcher",
    params(("name" = String, Path, description = "The dispatcher's name.")),
    responses(Json<DroppedCheckpoints>),
)]
pub(super) async fn drop_by_path(
    State(engine): State<Engine>,
    name: Segment<String>,
) -> Reply<Json<DroppedCheckpoints>> {
    drop_checkpoints(&engine, &name?, None).await
}

/// Drop a dispatcher's suspended checkpoints, even if it is called `..`
#[utoipa::path(
    delete, path = "/api/v1/dispatchers", operation_id = "dropDispatcherByQuery",
    params(DropQuery), responses(Json<DroppedCheckpoints>)
)]
pub(super) async fn drop_by_query(
    State(engine): State<Engine>,
    query: Parameters<DropQuery>,
) -> Reply<Json<DroppedCheckpoints>> {
    let Query(DropQuery { dispatcher, max_topics }) = query?;
    drop_checkpoints(&engine, &dispatcher, max_topics).await
}

async fn drop_checkpoints(
    engine: &Engine,
    name: &str,
    max_topics: Option<u64>,
) -> Reply<Json<DroppedCheckpoints>> {
    let (status, receipt) = engine.queues(|queues| {
        let status = queues.dispatchers().into_iter().find(|status| status.name == name);
        let status = status.ok_or_else(|| no_dispatcher(name))?;
        if let Some(max) = max_topics.filter(|max| status.topics_suspended > *max) {
            return Err(Refusal::conflict(format!(
                "more topics are suspended than were confirmed ({}, not {max}); nothing was dropped",
                status.topics_suspended
            )));
        }
        Ok((status, queues.drop_checkpoints(name)?))
    })??;
    engine.durable(receipt).await?;
    Ok(Json(DroppedCheckpoints { dropped: status.topics_suspended, running: status.is_running }))
}

fn no_dispatcher(name: &str) -> Refusal {
    Refusal::not_found(format!("there is no dispatcher {name:?}"))
}
