//! Backlogs: the messages that wait for each reader.

use std::time::Duration;

use axum::extract::{Query, State};
use broker_core::admin::{self, Admin, SessionName};
use broker_core::dispatch::BRIDGE_PREFIX;
use broker_runtime::engine::Engine;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::page::{Limit, Page};
use super::{Parameters, seconds};
use crate::Error;
use crate::http::reply::Reply;

/// How often [`await_count`] polls before it settles for old figures, so that an overloaded broker
/// still answers.
const COUNT_POLLS: u32 = 100;
const COUNT_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A message in flight for this long shows that its reader is stuck, and not just busy.
const OVERDUE_SECONDS: f64 = 60.0;

/// The messages that wait on disk. They are counted about once a second.
#[derive(Debug, Clone, Copy, Serialize, ToSchema)]
pub(in crate::http) struct Backlog {
    /// Messages not sent yet.
    pub messages: u64,
    /// Their size.
    pub bytes: u64,
    /// Messages sent, and not acknowledged yet.
    pub inflight: u64,
    /// The age of the oldest message of either kind. Null if there is none.
    #[schema(required)]
    pub oldest_age_seconds: Option<f64>,
    /// Whether more have come than gone, over the last minute at most.
    pub growing: bool,
}

/// Anything that messages wait for.
#[derive(Debug, Serialize, ToSchema)]
pub(in crate::http) struct Reader {
    /// `session`, `group`, `dispatcher` or `bridge`.
    pub kind: &'static str,
    /// For a session its client id, and for a group its filter.
    pub name: String,
    /// A session's user.
    #[schema(required)]
    pub user: Option<String>,
    /// A dispatcher has a backlog in each topic. Null for its replayed letters.
    #[schema(required)]
    pub topic: Option<String>,
    /// Whether a session is connected, or a dispatcher running. Null for other kinds.
    #[schema(required)]
    pub online: Option<bool>,
    pub backlog: Backlog,
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct BacklogQuery {
    /// `size` by default.
    #[param(inline)]
    order: Order,
    /// The most items in a page.
    #[param(inline)]
    limit: Limit,
}

/// `size` lists the most bytes first, and then the most messages in flight. `growth` lists only
/// the backlogs that are growing, the fastest first.
#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(in crate::http) enum Order {
    #[default]
    Size,
    Growth,
}

/// The readers with the most waiting, or those that are falling behind fastest
///
/// There is one page of 20 at most.
#[utoipa::path(
    get, path = "/api/v1/backlogs", operation_id = "largestBacklogs",
    params(BacklogQuery), responses(Page<Reader>)
)]
pub(super) async fn list(
    State(engine): State<Engine>,
    query: Parameters<BacklogQuery>,
) -> Reply<Page<Reader>> {
    let Query(BacklogQuery { order, limit }) = query?;
    await_count(&engine).await?;
    Ok(Page { items: Reader::first(&engine, order, limit.get())?, next: None })
}

/// Waits for current figures. The core counts backlogs only for a while after it was last asked.
pub(in crate::http) async fn await_count(engine: &Engine) -> Result<(), Error> {
    poll_until(engine, |admin| admin.are_backlogs_current()).await
}

/// Waits for figures that include every message stored so far, for somebody about to drop them.
pub(super) async fn await_full_count(engine: &Engine) -> Result<(), Error> {
    let receipt = engine.queues(|queues| queues.receipt())?;
    poll_until(engine, |admin| admin.are_backlogs_counted_to(receipt)).await
}

async fn poll_until(
    engine: &Engine,
    is_done: impl Fn(&mut Admin<'_>) -> bool,
) -> Result<(), Error> {
    for _ in 0..COUNT_POLLS {
        if super::admin(engine, &is_done)? {
            break;
        }
        tokio::time::sleep(COUNT_POLL_INTERVAL).await;
    }
    Ok(())
}

impl Reader {
    /// The `count` readers with the most bytes waiting, the largest first. A reader that only has
    /// recent messages in flight is left out, since every busy subscriber is one now and then.
    pub(in crate::http) fn largest(engine: &Engine, count: usize) -> Result<Vec<Self>, Error> {
        let mut readers = Self::first(engine, Order::Size, usize::MAX)?;
        readers.retain(|Self { backlog, .. }| {
            backlog.messages > 0 || backlog.oldest_age_seconds >= Some(OVERDUE_SECONDS)
        });
        readers.truncate(count);
        Ok(readers)
    }

    fn first(engine: &Engine, order: Order, count: usize) -> Result<Vec<Self>, Error> {
        let dispatchers = engine.queues(|queues| queues.dispatchers())?;
        let is_running =
            |name: &str| dispatchers.iter().any(|status| status.name == name && status.is_running);
        let describe = |admin: &mut Admin<'_>, reader, backlog: admin::Backlog| {
            let user = match &reader {
                admin::ReaderName::Session(_, user) => user.as_deref().map(String::from),
                _ => None,
            };
            let (kind, name, topic, online) = match reader {
                admin::ReaderName::Session(id, _) => match id.strip_prefix(BRIDGE_PREFIX) {
                    Some(name) => ("bridge", name.into(), None, None),
                    None => {
                        let client = admin.client(SessionName::exact(&id, user.as_deref()));
                        ("session", id.to_string(), None, Some(client.is_some()))
                    }
                },
                admin::ReaderName::Group(filter) => ("group", filter.as_str().into(), None, None),
                admin::ReaderName::Dispatcher { name, topic } => {
                    let online = Some(is_running(&name));
                    ("dispatcher", name, topic.map(|topic| topic.as_str().into()), online)
                }
                other => ("other", other.to_string(), None, None),
            };
            Self { kind, name, user, topic, online, backlog: backlog.into() }
        };
        super::admin(engine, |admin| {
            let readers = match order {
                Order::Size => admin.backlogs().largest,
                Order::Growth => admin.backlogs().fastest_growing,
            };
            readers
                .into_iter()
                .take(count)
                .map(|(reader, backlog)| describe(admin, reader, backlog))
                .collect()
        })
    }
}

impl From<admin::Backlog> for Backlog {
    fn from(backlog: admin::Backlog) -> Self {
        Self {
            messages: backlog.messages,
            bytes: backlog.bytes,
            inflight: backlog.in_flight,
            oldest_age_seconds: backlog.oldest_age.map(seconds),
            growing: backlog.is_growing,
        }
    }
}
