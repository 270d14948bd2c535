//! Dispatchers: how each is doing, and dropping what one no longer needs.

use axum::extract::{Path, Query, State};
use broker_core::dispatch::DispatcherStatus;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::backlogs::{self, Backlog};
use super::page::{Limit, Page};
use super::{Parameters, Segment};
use crate::Error;
use crate::engine::Engine;
use crate::http::reply::{self, Refusal, Reply};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ByDispatcher {
    dispatcher: Option<String>,
    from: Option<String>,
    #[serde(default)]
    limit: Limit,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Which {
    dispatcher: String,
}

#[derive(Debug, Serialize)]
pub(in crate::http) struct Dispatcher {
    pub name: String,
    pub running: bool,
    pub topics: u64,
    pub topics_behind: u64,
    pub topics_failing: u64,
    pub topics_suspended: u64,
    pub acknowledged: u64,
    pub failures: u64,
    pub last_failure: Option<String>,
    pub dead_letters: u64,
    pub backlog: Backlog,
}

impl Dispatcher {
    /// By name.
    pub(in crate::http) fn all(engine: &Engine) -> Result<Vec<Self>, Refusal> {
        Ok(Self::describe(engine, find(engine, None)?)?)
    }

    fn describe(engine: &Engine, mut found: Vec<DispatcherStatus>) -> Result<Vec<Self>, Error> {
        found.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let describe = |status: DispatcherStatus| {
            Ok(Self {
                backlog: super::admin(engine, |admin| admin.dispatcher_backlog(&status.name))?
                    .into(),
                name: status.name,
                running: status.is_running,
                topics: status.topics,
                topics_behind: status.topics_behind,
                topics_failing: status.topics_failing,
                topics_suspended: status.topics_suspended,
                acknowledged: status.acknowledged,
                failures: status.failures,
                last_failure: status.last_failure,
                dead_letters: status.dead_letters,
            })
        };
        found.into_iter().map(describe).collect()
    }
}

pub(super) async fn list(State(engine): State<Engine>, query: Parameters<ByDispatcher>) -> Reply {
    let Query(ByDispatcher { dispatcher, from, limit }) = query?;
    backlogs::await_count(&engine).await?;
    let all = Dispatcher::describe(&engine, find(&engine, dispatcher.as_deref())?)?;
    Ok(reply::json(&Page::by_name(all, |own| &own.name, from.as_deref(), limit)))
}

pub(super) async fn drop_by_path(State(engine): State<Engine>, name: Segment<String>) -> Reply {
    let Path(name) = name?;
    drop_checkpoints(&engine, &name).await
}

/// For a dispatcher called `..`, too.
pub(super) async fn drop_by_query(State(engine): State<Engine>, query: Parameters<Which>) -> Reply {
    drop_checkpoints(&engine, &query?.dispatcher).await
}

async fn drop_checkpoints(engine: &Engine, name: &str) -> Reply {
    let status = find(engine, Some(name))?.remove(0);
    let receipt = engine.queues(|queues| queues.drop_checkpoints(name))??;
    engine.durable(receipt).await?;
    Ok(reply::json(&json!({ "dropped": status.topics_suspended, "running": status.is_running })))
}

/// All of them, or the one called `name`, which must exist.
fn find(engine: &Engine, name: Option<&str>) -> Result<Vec<DispatcherStatus>, Refusal> {
    let mut found = engine.queues(|queues| queues.dispatchers())?;
    found.retain(|status| name.is_none_or(|name| status.name == name));
    match name {
        Some(name) if found.is_empty() => {
            Err(Refusal::not_found(format!("there is no dispatcher {name:?}")))
        }
        _ => Ok(found),
    }
}
