//! Queries of the histories, a page at a time.

pub(crate) mod csv;
pub(super) mod export;
pub(super) mod form;

use axum::extract::{Query, State};
use broker_core::Position;
use broker_core::admin::HistoryQuery;
use broker_runtime::engine::{Engine, blocking};
use broker_runtime::history::read_page;
use mqtt_codec::{Filter, FilterBuf};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use self::form::{Form, StoredMessage};
use super::histories::Coverage;
use super::page::Limit;
use super::{Parameters, admin};
use crate::http::reply::{Json, Refusal, Reply};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct MessageQuery {
    /// An MQTT filter.
    filter: String,
    /// The first position: `earliest` (the default), an RFC 3339 time, a span back from now such as
    /// `-1h`, or an offset.
    from: Option<String>,
    /// The last position. By default, the newest message at the time of the first page.
    to: Option<String>,
    /// `oldest` by default.
    #[serde(default)]
    #[param(inline)]
    order: Order,
    /// Goes on to what is published later: `next` is null only past `to`.
    #[serde(default)]
    follow: bool,
    /// The previous page's `next`, which takes the place of `from` and `to`.
    cursor: Option<String>,
    /// The most items in a page.
    #[serde(default)]
    #[param(inline)]
    limit: Limit,
    /// Gives each `payload` as a string that holds the very payload, even if that is JSON.
    #[serde(default)]
    raw: bool,
    /// As `raw`, with no more than this much of each payload.
    max_payload_bytes: Option<usize>,
}

/// Which messages come first.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Order {
    #[default]
    Oldest,
    Newest,
}

/// Some messages of a query. A page may be empty, and yet not the last.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct MessagePage {
    #[schema(value_type = Vec<StoredMessage>)]
    pub items: Vec<Box<RawValue>>,
    /// The next page's `cursor`, or null at the end.
    #[schema(required)]
    pub next: Option<String>,
    /// Whether nothing more is stored for now. To follow, wait a little before the next request.
    pub caught_up: bool,
    /// For the first page, of the whole query. For a later page it is `whole`, unless `gap` is set.
    pub coverage: Coverage,
    /// Why messages that the query had yet to reach are missing from this page: a history has
    /// given them up meanwhile, or records are damaged. Null if none is.
    #[schema(required)]
    pub gap: Option<String>,
}

/// Messages that the histories keep
#[utoipa::path(
    get, path = "/api/v1/messages", operation_id = "listMessages",
    params(MessageQuery), responses(Json<MessagePage>)
)]
pub(super) async fn list(
    State(engine): State<Engine>,
    asked: Parameters<MessageQuery>,
) -> Reply<Json<MessagePage>> {
    let Query(asked) = asked?;
    let mut query = parse_query(&asked.filter, asked.from.as_deref(), asked.to.as_deref())?;
    (query.is_newest_first, query.limit) = (asked.order == Order::Newest, asked.limit.get());
    let (query, coverage) = match &asked.cursor {
        Some(cursor) => {
            let foreign = || Refusal::bad_request("`cursor` is not the `next` of a page");
            (resume(query, cursor).ok_or_else(foreign)?, None)
        }
        None => {
            let (query, coverage) =
                admin(&engine, |admin| admin.begin_query(&query, asked.follow))?;
            (query, Some(coverage))
        }
    };
    let (form, follows) = (Form::new(asked.raw, asked.max_payload_bytes), asked.follow);
    blocking(move || {
        let page = read_page(&engine, &query)?;
        let is_over = page.is_closed || (page.is_last && !follows);
        Ok(Json(MessagePage {
            items: page.messages.iter().map(|message| form.write(message, None)).collect(),
            next: (!is_over).then(|| cursor_of(&page.rest)),
            caught_up: page.is_last,
            coverage: coverage.unwrap_or(page.coverage).into(),
            gap: page.gap(),
        }))
    })
    .await
}

fn parse_query(filter: &str, from: Option<&str>, to: Option<&str>) -> Reply<HistoryQuery> {
    let mut query = HistoryQuery::new(parse_filter(filter)?);
    query.from = from.map_or(Ok(Position::Earliest), |from| parse_position("from", from))?;
    query.to = to.map(|to| parse_position("to", to)).transpose()?;
    // A range that begins just after its end is merely empty.
    let is_backwards = match (query.from, query.to) {
        (Position::Offset(from), Some(Position::Offset(to))) => from > to.saturating_add(1),
        (Position::Ago(from), Some(Position::Ago(to))) => from < to,
        (Position::Time(from), Some(Position::Time(to))) => {
            from > to + std::time::Duration::from_secs(1)
        }
        _ => false,
    };
    if is_backwards {
        return Err(Refusal::bad_request("`from` is after `to`; give the earlier position first"));
    }
    Ok(query)
}

/// Parses a filter that stands for topics, which a shared one does not.
pub(super) fn parse_filter(text: &str) -> Reply<FilterBuf> {
    match Filter::new(text) {
        Ok(filter) if filter.shared().is_none() => Ok(filter.to_buf()),
        Ok(_) => {
            Err(Refusal::bad_request("cannot use the filter: leave out $share/ and the group"))
        }
        Err(cause) => Err(Refusal::bad_request(format!("cannot use the filter: {cause}"))),
    }
}

pub(super) fn parse_position(key: &str, text: &str) -> Reply<Position> {
    text.parse().map_err(|cause| Refusal::bad_request(format!("cannot use `{key}`: {cause}")))
}

/// A cursor holds both ends of its query, since a span back from now would move between pages.
fn cursor_of(rest: &HistoryQuery) -> String {
    let to = rest.to.map(|to| to.to_string()).unwrap_or_default();
    format!("{}_{}_{to}", rest.cursor.unwrap_or_default(), rest.from)
}

fn resume(mut query: HistoryQuery, cursor: &str) -> Option<HistoryQuery> {
    let [offset, from, to] = cursor.split('_').collect::<Vec<_>>()[..] else { return None };
    (query.cursor, query.from) = (Some(offset.parse().ok()?), from.parse().ok()?);
    query.to = if to.is_empty() { None } else { Some(to.parse().ok()?) };
    Some(query)
}
