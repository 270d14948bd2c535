//! The histories, and how much of a query or rewind they cover.

use std::time::SystemTime;

use axum::extract::{Query, State};
use broker_core::Rfc3339;
use broker_core::admin::{self, HistoryStatus};
use broker_runtime::engine::Engine;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::page::{Limit, Page};
use super::{Parameters, seconds, seconds_since};
use crate::Error;
use crate::http::reply::Reply;

/// The messages that one `[[history]]` keeps.
#[derive(Debug, Serialize, ToSchema)]
pub(in crate::http) struct History {
    /// The topics that it takes, or took.
    pub filters: Vec<String>,
    /// False if it has left the settings, and only keeps what it has within its limits.
    configured: bool,
    /// How long it keeps a message. Null for no limit.
    #[schema(required)]
    keep_seconds: Option<f64>,
    /// The most that it may take. Null for no limit.
    #[schema(required)]
    max_bytes: Option<u64>,
    /// How many messages it has.
    pub messages: u64,
    /// About how much of the store they take.
    pub bytes: u64,
    /// The time of its oldest message. Null if it is empty.
    #[schema(required, format = DateTime)]
    oldest: Option<String>,
    /// The time of its newest message. Null if it is empty.
    #[schema(required, format = DateTime)]
    newest: Option<String>,
    /// How far back it reaches. Null if it is empty.
    #[schema(required)]
    pub oldest_age_seconds: Option<f64>,
}

/// How much of what was asked for the histories have.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Coverage {
    pub kind: Extent,
    /// For `since`, the time from which on no message is missing.
    #[schema(required, format = DateTime)]
    since: Option<String>,
    /// The same in a sentence.
    pub text: String,
}

/// All of it, all from some time on, only some of its topics, or none of them.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Extent {
    Whole,
    Since,
    SomeTopics,
    Nothing,
    Ahead,
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct HistoryPaging {
    /// The previous page's `next`.
    from: usize,
    /// The most items in a page.
    #[param(inline)]
    limit: Limit,
}

/// The histories, in the order of the settings
#[utoipa::path(
    get, path = "/api/v1/histories", operation_id = "listHistories",
    params(HistoryPaging), responses(Page<History, usize>)
)]
pub(super) async fn list(
    State(engine): State<Engine>,
    paging: Parameters<HistoryPaging>,
) -> Reply<Page<History, usize>> {
    let (Query(HistoryPaging { from, limit }), all) = (paging?, History::all(&engine)?);
    let next = Some(from.saturating_add(limit.get())).filter(|next| *next < all.len());
    Ok(Page { items: all.into_iter().skip(from).take(limit.get()).collect(), next })
}

impl History {
    pub(in crate::http) fn all(engine: &Engine) -> Result<Vec<Self>, Error> {
        let describe = |status: HistoryStatus| Self {
            filters: status.filters.iter().map(|filter| filter.as_str().into()).collect(),
            configured: status.is_configured,
            keep_seconds: status.keep.map(seconds),
            max_bytes: status.max_bytes,
            messages: status.messages,
            bytes: status.bytes,
            oldest: status.oldest.map(date),
            newest: status.newest.map(date),
            oldest_age_seconds: status.oldest.map(seconds_since),
        };
        Ok(super::admin(engine, |admin| admin.histories())?.into_iter().map(describe).collect())
    }
}

impl From<admin::Coverage> for Coverage {
    fn from(coverage: admin::Coverage) -> Self {
        let (kind, since) = match coverage {
            admin::Coverage::Whole => (Extent::Whole, None),
            admin::Coverage::Since(time) => (Extent::Since, Some(date(time))),
            admin::Coverage::Nothing => (Extent::Nothing, None),
            admin::Coverage::Ahead => (Extent::Ahead, None),
            _ => (Extent::SomeTopics, None),
        };
        Self { kind, since, text: coverage.to_string() }
    }
}

pub(super) fn date(time: SystemTime) -> String {
    Rfc3339(time).to_string()
}
