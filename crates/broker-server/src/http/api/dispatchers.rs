//! Dispatchers: how each is doing, and dropping what one no longer needs.

use axum::extract::{Path, Query, State};
use broker_core::dispatch::DispatcherStatus;
use http::StatusCode;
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
    /// The change is refused if it would drop more checkpoints than this.
    max_topics: Option<u64>,
}

#[derive(Debug, Serialize)]
pub(in crate::http) struct Dispatcher {
    pub name: String,
    pub running: bool,
    pub topics: u64,
    pub topics_behind: u64,
    pub topics_failing: u64,
    pub topics_suspended: u64,
    pub messages_suspended: u64,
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
                messages_suspended: match status.topics_suspended {
                    0 => 0,
                    _ => super::admin(engine, |admin| admin.suspended_messages(&status.name))?,
                },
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
    drop_checkpoints(&engine, &name, None).await
}

/// For a dispatcher called `..`, too.
pub(super) async fn drop_by_query(State(engine): State<Engine>, query: Parameters<Which>) -> Reply {
    let Query(Which { dispatcher, max_topics }) = query?;
    drop_checkpoints(&engine, &dispatcher, max_topics).await
}

async fn drop_checkpoints(engine: &Engine, name: &str, max_topics: Option<u64>) -> Reply {
    let (status, receipt) = engine.queues(|queues| {
        let status = queues.dispatchers().into_iter().find(|status| status.name == name);
        let status = status.ok_or_else(|| no_dispatcher(name))?;
        if let Some(max) = max_topics.filter(|max| status.topics_suspended > *max) {
            let cause = format!(
                "more topics are suspended than were confirmed ({}, not {max}); nothing was dropped",
                status.topics_suspended
            );
            return Err(Refusal::new(StatusCode::CONFLICT, cause));
        }
        Ok((status, queues.drop_checkpoints(name)?))
    })??;
    engine.durable(receipt).await?;
    Ok(reply::json(&json!({ "dropped": status.topics_suspended, "running": status.is_running })))
}

/// All of them, or the one called `name`, which must exist.
fn find(engine: &Engine, name: Option<&str>) -> Result<Vec<DispatcherStatus>, Refusal> {
    let mut found = engine.queues(|queues| queues.dispatchers())?;
    found.retain(|status| name.is_none_or(|name| status.name == name));
    match name {
        Some(name) if found.is_empty() => Err(no_dispatcher(name)),
        _ => Ok(found),
    }
}

fn no_dispatcher(name: &str) -> Refusal {
    Refusal::not_found(format!("there is no dispatcher {name:?}"))
}
