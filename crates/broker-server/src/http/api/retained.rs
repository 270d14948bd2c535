//! Retained messages, in order of topic.

use std::collections::VecDeque;

use axum::extract::{Query, State};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use broker_core::admin::{RetainedMessage, Topics};
use broker_runtime::engine::{Engine, blocking};
use mqtt_codec::{Topic, TopicBuf};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use super::page::{Found, Limit, Page};
use super::search::{self, Ranking, Search};
use super::{Parameters, admin, seconds_until};
use crate::Error;
use crate::http::App;
use crate::http::body::Arguments;
use crate::http::reply::{Json, Refusal, Reply};

const PREVIEW_BYTES: usize = 256;
/// A page ends once this much has been read for it.
const FULL_PAGE_BYTES: usize = 8 << 20;
/// A longer topic might not get through a proxy as part of a URL.
const MAX_CURSOR_BYTES: usize = 1024;
const MAX_BOOKMARKS: usize = 64;

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct RetainedQuery {
    /// Only the topics that start with this.
    prefix: String,
    /// Only the topics that contain this in any case, or that it matches as a filter. An exact
    /// match comes first, and then the topics that start with it.
    search: Option<String>,
    /// The previous page's `next`.
    from: Option<String>,
    /// The most items in a page.
    #[param(inline)]
    limit: Limit,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Deletion {
    topic: String,
    /// 409 if the topic's message is no longer the one with this id.
    id: Option<u64>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RetainedTopic {
    topic: String,
}

/// A retained message, with all of its payload.
#[derive(Serialize, ToSchema)]
pub(super) struct WholeRetained {
    /// Differs for each message that the topic has had.
    id: u64,
    topic: String,
    qos: u8,
    payload_bytes: usize,
    /// Any of `content_type`, `response_topic`, `correlation_data` (in base64), `payload_is_text`
    /// and `user_properties` (pairs, since a name may repeat).
    #[schema(value_type = Object)]
    properties: Box<RawValue>,
    payload: String,
    encoding: Encoding,
    #[schema(required)]
    expires_in_seconds: Option<f64>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Retained {
    /// Differs for each message that the topic has had.
    id: u64,
    topic: String,
    qos: u8,
    payload_bytes: usize,
    /// The first 256 bytes of the payload at most.
    preview: String,
    encoding: Encoding,
    #[schema(required)]
    expires_in_seconds: Option<f64>,
}

/// How a payload is written as text.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub(super) enum Encoding {
    #[default]
    #[serde(rename = "utf-8")]
    Utf8,
    #[serde(rename = "base64")]
    Base64,
}

/// How many messages were deleted.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Deleted {
    pub deleted: u64,
}

/// Retained messages, by topic
#[utoipa::path(
    get, path = "/api/v1/retained", operation_id = "listRetained",
    params(RetainedQuery), responses(Found<Retained>)
)]
pub(super) async fn list(
    State(App(shared)): State<App>,
    query: Parameters<RetainedQuery>,
) -> Reply<Found<Retained>> {
    let Query(RetainedQuery { prefix, search, from, limit }) = query?;
    if let Some(search) = search::from_query(search, !prefix.is_empty())? {
        let from = from.map_or(Ok(0), |from| from.parse());
        let from =
            from.map_err(|_| Refusal::bad_request("`from` is not a `next` of this search"))?;
        return blocking(move || find(&shared.engine, &search, Ranking::new(from, limit))).await;
    }
    let after = from.map(|cursor| shared.bookmarks.topic_at(cursor)).transpose()?;
    blocking(move || {
        let Page { items, next } = read_page(&shared.engine, &prefix, after, limit.get())?;
        Ok(Page { items, next: next.map(|topic| shared.bookmarks.cursor_at(topic)) }.into())
    })
    .await
}

/// A topic's whole retained message
///
/// This changes nothing.
#[utoipa::path(
    post, path = "/api/v1/retained/read", operation_id = "readRetained",
    request_body = RetainedTopic, responses(Json<WholeRetained>)
)]
pub(super) async fn show(
    State(engine): State<Engine>,
    Arguments(RetainedTopic { topic }): Arguments<RetainedTopic>,
) -> Reply<Json<WholeRetained>> {
    blocking(move || {
        let (id, message) = read(&engine, parse_topic(&topic)?)?.ok_or_else(|| absent(&topic))?;
        let (payload, encoding) = encode(&message.payload, usize::MAX);
        Ok(Json(WholeRetained {
            id,
            topic,
            qos: message.qos as u8,
            payload_bytes: message.payload.len(),
            properties: RawValue::from_string(message.properties_json()).expect("it is JSON"),
            payload,
            encoding,
            expires_in_seconds: message.expires_at.map(seconds_until),
        }))
    })
    .await
}

/// Delete a topic's retained message
#[utoipa::path(
    post, path = "/api/v1/retained/delete", operation_id = "deleteRetained",
    request_body = Deletion, responses(Json<Deleted>)
)]
pub(super) async fn delete(
    State(engine): State<Engine>,
    Arguments(Deletion { topic, id }): Arguments<Deletion>,
) -> Reply<Json<Deleted>> {
    let name = parse_topic(&topic)?;
    let receipt = admin(&engine, |admin| match id.zip(admin.read_retained(name)) {
        Some((id, current)) if id != current.id() => {
            let cause = "a newer message has replaced that one; nothing was deleted";
            Err(Refusal::conflict(cause))
        }
        _ => Ok(admin.delete_retained(name)),
    })??;
    engine.durable(receipt.ok_or_else(|| absent(&topic))?).await?;
    Ok(Json(Deleted { deleted: 1 }))
}

fn absent(topic: &str) -> Refusal {
    Refusal::not_found(format!("{topic:?} has no retained message"))
}

pub(super) fn parse_topic(topic: &str) -> Result<Topic<'_>, Refusal> {
    Topic::new(topic)
        .map_err(|cause| Refusal::bad_request(format!("cannot use the topic: {cause}")))
}

/// Reads the messages whose topics follow `after`. The page's `next` is the last topic examined.
fn read_page(
    engine: &Engine,
    prefix: &str,
    mut after: Option<String>,
    limit: usize,
) -> Reply<Page<Retained>> {
    let (mut items, mut read_bytes) = (Vec::new(), 0);
    loop {
        let (start, wanted) = (after.as_deref().map(parse_topic).transpose()?, limit - items.len());
        let found =
            admin(engine, |admin| admin.retained(Topics::StartingWith(prefix), start, wanted))?;
        for topic in found.items {
            let Some(item) = preview(engine, topic.as_topic())? else { continue };
            read_bytes += item.topic.len() + item.payload_bytes;
            items.push(item);
            if read_bytes >= FULL_PAGE_BYTES {
                return Ok(Page { items, next: Some(topic.as_str().into()) });
            }
        }
        after = found.next.map(|topic| topic.as_str().into());
        if after.is_none() || items.len() == limit {
            return Ok(Page { items, next: after });
        }
    }
}

fn find(
    engine: &Engine,
    search: &Search,
    mut ranking: Ranking<TopicBuf>,
) -> Reply<Found<Retained>> {
    // No topic contains a wildcard, so a search with one can only match as a filter.
    let topics = search.filter().map_or(Topics::StartingWith(""), Topics::Matching);
    let mut after: Option<TopicBuf> = None;
    loop {
        let start = after.as_ref().map(TopicBuf::as_topic);
        let found = admin(engine, |admin| admin.retained(topics, start, usize::MAX))?;
        for topic in found.items {
            if let Some(rank) = search.rank(topic.as_str()) {
                ranking.add(rank, topic);
            }
        }
        after = found.next;
        if after.is_none() {
            break;
        }
    }
    let (ranked, mut items, mut taken, mut read_bytes) = (ranking.finish(), Vec::new(), 0, 0);
    while let Some(topic) = ranked.names.get(taken).filter(|_| read_bytes < FULL_PAGE_BYTES) {
        taken += 1;
        if let Some(item) = preview(engine, topic.as_topic())? {
            read_bytes += item.topic.len() + item.payload_bytes;
            items.push(item);
        }
    }
    Ok(Found { page: Page { items, next: ranked.next_after(taken) }, total: Some(ranked.total) })
}

/// The topic's message with its id, if it has one.
pub(super) fn read(
    engine: &Engine,
    topic: Topic<'_>,
) -> Result<Option<(u64, RetainedMessage)>, Error> {
    let Some(read) = admin(engine, |admin| admin.read_retained(topic))? else { return Ok(None) };
    pollster::block_on(engine.durable(read.receipt()))?;
    let id = read.id();
    Ok(engine.read(|log| read.run(log))?.map(|message| (id, message)))
}

/// Returns `None` if the message was deleted after its topic was listed.
fn preview(engine: &Engine, topic: Topic<'_>) -> Result<Option<Retained>, Error> {
    Ok(read(engine, topic)?.map(|(id, message)| {
        let (preview, encoding) = encode(&message.payload, PREVIEW_BYTES);
        Retained {
            id,
            topic: topic.as_str().into(),
            qos: message.qos as u8,
            payload_bytes: message.payload.len(),
            preview,
            encoding,
            expires_in_seconds: message.expires_at.map(seconds_until),
        }
    }))
}

/// The first `max_bytes` of a payload at most: as they are if all of it is UTF-8, else in base64.
pub(super) fn encode(payload: &[u8], max_bytes: usize) -> (String, Encoding) {
    match str::from_utf8(payload) {
        Ok(text) => (text[..text.floor_char_boundary(max_bytes)].into(), Encoding::Utf8),
        Err(_) => {
            (BASE64_STANDARD.encode(&payload[..payload.len().min(max_bytes)]), Encoding::Base64)
        }
    }
}

/// Short cursors for topics that are too long for a URL. Without them, one long topic would make
/// the pages after it unreachable. A cursor is `#` and a random number, which no topic can be.
#[derive(Default)]
pub(in crate::http) struct Bookmarks(Mutex<VecDeque<(String, String)>>);

impl Bookmarks {
    pub(super) fn cursor_at(&self, topic: String) -> String {
        if topic.len() <= MAX_CURSOR_BYTES {
            return topic;
        }
        let cursor = format!("#{:x}", getrandom::u64().expect("the system has randomness"));
        let mut marks = self.0.lock();
        marks.truncate(MAX_BOOKMARKS - 1);
        marks.push_front((cursor.clone(), topic));
        cursor
    }

    pub(super) fn topic_at(&self, cursor: String) -> Result<String, Refusal> {
        if !cursor.starts_with('#') {
            return Ok(cursor);
        }
        let found = self.0.lock().iter().find(|(name, _)| *name == cursor).cloned();
        let forgotten = || Refusal::bad_request("that page is forgotten; start the list again");
        Ok(found.ok_or_else(forgotten)?.1)
    }
}
