//! A whole query as one download, read from the disk as fast as the client takes it.

use std::io::{self, Write};

use axum::body::Body;
use axum::extract::{Query, State};
use axum::response::IntoResponse;
use broker_core::admin::{HistoryQuery, Message};
use broker_runtime::engine::{Engine, blocking};
use broker_runtime::history::read_page;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::HeaderName;
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use serde::Deserialize;
use tracing::warn;
use utoipa::{IntoParams, ToSchema};

use super::form::StoredMessage;
use super::{csv, parse_query};
use crate::Error;
use crate::http::api::{Parameters, admin};
use crate::http::reply::{Refusal, Reply};

const COVERAGE: HeaderName = HeaderName::from_static("holdfast-coverage");

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(in crate::http::api) struct ExportQuery {
    /// An MQTT filter.
    filter: String,
    /// The first position: `earliest` (the default), an RFC 3339 time, a span back from now such as
    /// `-1h`, or an offset.
    from: Option<String>,
    /// The last position. By default, the newest message at the time of the request.
    to: Option<String>,
    /// `jsonl` by default.
    #[serde(default)]
    #[param(inline)]
    format: Format,
    /// Goes on past damaged records, and past messages that a history gives up meanwhile.
    #[serde(default)]
    allow_gaps: bool,
}

/// A line of JSON for each message, or CSV with a header.
#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Format {
    #[default]
    Jsonl,
    Csv,
}

#[derive(Debug, thiserror::Error)]
enum Cut {
    #[error(transparent)]
    Broker(#[from] Error),
    #[error("{0}")]
    Gap(String),
}

/// Messages that the histories keep, as one file
///
/// The header `Holdfast-Coverage` says in a sentence how much of the query is kept. A reply that
/// cannot be completed breaks off without its last chunk, which HTTP clients report as a failure.
#[utoipa::path(
    get, path = "/api/v1/messages/export", operation_id = "exportMessages", params(ExportQuery),
    responses((
        status = 200, description = "The messages, oldest first.",
        content((String = "application/jsonl"), (String = "text/csv")),
    ))
)]
pub(in crate::http::api) async fn export(
    State(engine): State<Engine>,
    asked: Parameters<ExportQuery>,
) -> Reply {
    let Query(ExportQuery { filter, from, to, format, allow_gaps }) = asked?;
    let query = parse_query(&filter, from.as_deref(), to.as_deref())?;
    let (query, coverage) = admin(&engine, |admin| admin.begin_query(&query, false))?;
    if coverage == broker_core::admin::Coverage::Nothing {
        return Err(Refusal::conflict(coverage));
    }
    let (media_type, extension, header) = match format {
        Format::Jsonl => ("application/jsonl", "jsonl", ""),
        Format::Csv => ("text/csv; charset=utf-8", "csv", csv::HEADER),
    };
    let pages = stream::try_unfold(Some(query), move |rest| {
        let engine = engine.clone();
        blocking(move || {
            rest.map(|rest| next_chunk(&engine, &rest, format, allow_gaps)).transpose()
        })
    });
    let chunks = stream::iter([Ok(header.as_bytes().to_vec())])
        .chain(pages)
        .inspect_err(|cause| warn!(%cause, "an export was cut short"));
    let headers = [
        (CONTENT_TYPE, media_type.to_owned()),
        (CONTENT_DISPOSITION, format!("attachment; filename=holdfast-messages.{extension}")),
        (X_CONTENT_TYPE_OPTIONS, "nosniff".to_owned()),
        (COVERAGE, coverage.to_string()),
    ];
    Ok((headers, Body::from_stream(chunks)).into_response())
}

/// One page as text, and the query for the rest if there is any.
fn next_chunk(
    engine: &Engine,
    query: &HistoryQuery,
    format: Format,
    allows_gaps: bool,
) -> Result<(Vec<u8>, Option<HistoryQuery>), Cut> {
    let (page, mut chunk) = (read_page(engine, query)?, Vec::new());
    if let Some(gap) = page.gap().filter(|_| !allows_gaps) {
        return Err(Cut::Gap(gap));
    }
    format.write(&page.messages, &mut chunk).expect("memory takes any text");
    Ok((chunk, (!page.is_last).then_some(page.rest)))
}

impl Format {
    fn write(self, messages: &[Message], out: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::Jsonl => messages.iter().try_for_each(|one| writeln!(out, "{}", one.to_json())),
            Self::Csv => {
                let rows = messages.iter().map(|message| StoredMessage::raw(message, usize::MAX));
                csv::write_rows(&Vec::from_iter(rows), out)
            }
        }
    }
}
