//! Retained messages, in order of topic.

use std::collections::VecDeque;

use axum::extract::{Query, State};
use axum::response::IntoResponse;
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use broker_core::admin::Topics;
use broker_runtime::engine::{Engine, blocking};
use mqtt_codec::Topic;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::page::{Limit, Page};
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

/// How `preview` is encoded.
#[derive(Serialize, ToSchema)]
enum Encoding {
    #[serde(rename = "utf-8")]
    Utf8,
    #[serde(rename = "base64")]
    Base64,
}

/// How many messages were deleted.
#[derive(Serialize, ToSchema)]
pub(super) struct Deleted {
    deleted: u64,
}

/// Retained messages, by topic
#[utoipa::path(
    get, path = "/api/v1/retained", operation_id = "listRetained",
    params(RetainedQuery), responses(Page<Retained>)
)]
pub(super) async fn list(
    State(App(shared)): State<App>,
    query: Parameters<RetainedQuery>,
) -> Reply {
    let Query(RetainedQuery { prefix, from, limit }) = query?;
    let after = from.map(|cursor| shared.bookmarks.topic_at(cursor)).transpose()?;
    blocking(move || {
        let Page { items, next } = read_page(&shared.engine, &prefix, after, limit.get())?;
        Ok(Page { items, next: next.map(|topic| shared.bookmarks.cursor_at(topic)) }
            .into_response())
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
    let name = parse(&topic)?;
    let receipt = admin(&engine, |admin| match id.zip(admin.read_retained(name)) {
        Some((id, current)) if id != current.id() => {
            let cause = "a newer message has replaced that one; nothing was deleted";
            Err(Refusal::conflict(cause))
        }
        _ => Ok(admin.delete_retained(name)),
    })??;
    let absent = || Refusal::not_found(format!("{topic:?} has no retained message"));
    engine.durable(receipt.ok_or_else(absent)?).await?;
    Ok(Json(Deleted { deleted: 1 }))
}

fn parse(topic: &str) -> Result<Topic<'_>, Refusal> {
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
        let (start, wanted) = (after.as_deref().map(parse).transpose()?, limit - items.len());
        let found =
            admin(engine, |admin| admin.retained(Topics::StartingWith(prefix), start, wanted))?;
        for topic in found.items {
            let Some(item) = read(engine, topic.as_topic())? else { continue };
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

/// Returns `None` if the message was deleted after its topic was listed.
fn read(engine: &Engine, topic: Topic<'_>) -> Result<Option<Retained>, Error> {
    let Some(read) = admin(engine, |admin| admin.read_retained(topic))? else { return Ok(None) };
    pollster::block_on(engine.durable(read.receipt()))?;
    let id = read.id();
    Ok(engine.read(|log| read.run(log))?.map(|message| {
        let (preview, encoding) = match str::from_utf8(&message.payload) {
            Ok(text) => (text[..text.floor_char_boundary(PREVIEW_BYTES)].into(), Encoding::Utf8),
            Err(_) => {
                let start = &message.payload[..message.payload.len().min(PREVIEW_BYTES)];
                (BASE64_STANDARD.encode(start), Encoding::Base64)
            }
        };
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

/// Short cursors for topics that are too long for a URL. Without them, one long topic would make
/// the pages after it unreachable. A cursor is `#` and a random number, which no topic can be.
#[derive(Default)]
pub(in crate::http) struct Bookmarks(Mutex<VecDeque<(String, String)>>);

impl Bookmarks {
    fn cursor_at(&self, topic: String) -> String {
        if topic.len() <= MAX_CURSOR_BYTES {
            return topic;
        }
        let cursor = format!("#{:x}", getrandom::u64().expect("the system has randomness"));
        let mut marks = self.0.lock();
        marks.truncate(MAX_BOOKMARKS - 1);
        marks.push_front((cursor.clone(), topic));
        cursor
    }

    fn topic_at(&self, cursor: String) -> Result<String, Refusal> {
        if !cursor.starts_with('#') {
            return Ok(cursor);
        }
        let found = self.0.lock().iter().find(|(name, _)| *name == cursor).cloned();
        let forgotten = || Refusal::bad_request("that page is forgotten; start the list again");
        Ok(found.ok_or_else(forgotten)?.1)
    }
}
