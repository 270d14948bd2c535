//! What waits, and for whom.

use std::time::Duration;

use axum::extract::{Query, State};
use broker_core::admin::{self, Admin, SessionName};
use broker_core::dispatch::BRIDGE_PREFIX;
use serde::{Deserialize, Serialize};

use super::page::{Limit, Page};
use super::{Parameters, seconds};
use crate::Error;
use crate::engine::Engine;
use crate::http::reply::{self, Reply};

/// The core counts only while somebody looks. The first to look waits this often for the count, and
/// then takes what there is: a broker in trouble must still answer.
const COUNT_POLLS: u32 = 100;
const COUNT_POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Debug, Clone, Copy, Serialize)]
pub(in crate::http) struct Backlog {
    pub messages: u64,
    pub bytes: u64,
    pub inflight: u64,
    pub oldest_age_seconds: Option<f64>,
    pub growing: bool,
}

#[derive(Debug, Serialize)]
pub(in crate::http) struct Reader {
    pub kind: &'static str,
    pub name: String,
    pub user: Option<String>,
    pub topic: Option<String>,
    pub online: Option<bool>,
    pub backlog: Backlog,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct HowMany {
    #[serde(default)]
    limit: Limit,
}

pub(super) async fn list(State(engine): State<Engine>, query: Parameters<HowMany>) -> Reply {
    let Query(HowMany { limit }) = query?;
    await_count(&engine).await?;
    Ok(reply::json(&Page { items: Reader::largest(&engine, limit.get())?, next: None::<String> }))
}

pub(in crate::http) async fn await_count(engine: &Engine) -> Result<(), Error> {
    for _ in 0..COUNT_POLLS {
        if super::admin(engine, |admin| admin.are_backlogs_current())? {
            break;
        }
        tokio::time::sleep(COUNT_POLL_INTERVAL).await;
    }
    Ok(())
}

impl Reader {
    /// In bytes, and the largest first.
    pub(in crate::http) fn largest(engine: &Engine, count: usize) -> Result<Vec<Self>, Error> {
        let dispatchers = engine.queues(|queues| queues.dispatchers())?;
        let is_running =
            |name: &str| dispatchers.iter().any(|own| own.name == name && own.is_running);
        let describe = |admin: &mut Admin<'_>, reader, backlog: admin::Backlog| {
            let user = match &reader {
                admin::Reader::Session(_, user) => user.as_deref().map(String::from),
                _ => None,
            };
            let (kind, name, topic, online) = match reader {
                admin::Reader::Session(id, _) => match id.strip_prefix(BRIDGE_PREFIX) {
                    Some(name) => ("bridge", name.into(), None, None),
                    None => {
                        let client = admin.client(SessionName::exact(&id, user.as_deref()));
                        ("session", id.to_string(), None, Some(client.is_some()))
                    }
                },
                admin::Reader::Group(filter) => ("group", filter.as_str().into(), None, None),
                admin::Reader::Dispatcher { name, topic } => {
                    let online = Some(is_running(&name));
                    ("dispatcher", name, topic.map(|topic| topic.as_str().into()), online)
                }
                other => ("other", other.to_string(), None, None),
            };
            Self { kind, name, user, topic, online, backlog: backlog.into() }
        };
        super::admin(engine, |admin| {
            let largest = admin.backlogs().largest.into_iter().take(count);
            largest.map(|(reader, backlog)| describe(admin, reader, backlog)).collect()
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
