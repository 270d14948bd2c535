//! Retained messages, in order of topic.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::extract::{Query, State};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use broker_core::admin::Topics;
use http::StatusCode;
use mqtt_codec::Topic;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::page::{Limit, Page};
use super::{Parameters, admin, seconds_until};
use crate::Error;
use crate::engine::{Engine, blocking};
use crate::http::Shared;
use crate::http::body::Arguments;
use crate::http::reply::{self, Refusal, Reply};

const PREVIEW_BYTES: usize = 256;
/// A page ends once this much has been read for it.
const FULL_PAGE_BYTES: usize = 8 << 20;
/// A longer topic might not get through a proxy as part of a URL.
const MAX_CURSOR_BYTES: usize = 1024;
const MAX_BOOKMARKS: usize = 64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ByTopic {
    #[serde(default)]
    prefix: String,
    from: Option<String>,
    #[serde(default)]
    limit: Limit,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Which {
    topic: String,
    /// The deletion is refused if the topic's message is no longer this one.
    id: Option<u64>,
}

#[derive(Serialize)]
struct Retained {
    id: u64,
    topic: String,
    qos: u8,
    payload_bytes: usize,
    preview: String,
    encoding: &'static str,
    expires_in_seconds: Option<f64>,
}

pub(super) async fn list(State(shared): State<Arc<Shared>>, query: Parameters<ByTopic>) -> Reply {
    let Query(ByTopic { prefix, from, limit }) = query?;
    let after = from.map(|cursor| shared.bookmarks.topic_at(cursor)).transpose()?;
    blocking(move || {
        let Page { items, next } = read_page(&shared.engine, &prefix, after, limit.get())?;
        Ok(reply::json(&Page { items, next: next.map(|topic| shared.bookmarks.cursor_at(topic)) }))
    })
    .await
}

pub(super) async fn delete(
    State(engine): State<Engine>,
    Arguments(Which { topic, id }): Arguments<Which>,
) -> Reply {
    let name = parse(&topic)?;
    let receipt = admin(&engine, |admin| match id.zip(admin.read_retained(name)) {
        Some((id, current)) if id != current.id() => {
            let cause = "a newer message has replaced that one; nothing was deleted";
            Err(Refusal::new(StatusCode::CONFLICT, cause))
        }
        _ => Ok(admin.delete_retained(name)),
    })??;
    let absent = || Refusal::not_found(format!("{topic:?} has no retained message"));
    engine.durable(receipt.ok_or_else(absent)?).await?;
    Ok(reply::json(&json!({ "deleted": 1 })))
}

fn parse(topic: &str) -> Result<Topic<'_>, Refusal> {
    Topic::new(topic)
        .map_err(|cause| Refusal::bad_request(format!("cannot use the topic: {cause}")))
}

/// Its `next` is the last topic that was dealt with.
fn read_page(
    engine: &Engine,
    prefix: &str,
    mut after: Option<String>,
    limit: usize,
) -> Result<Page<Retained, String>, Refusal> {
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

/// `None` if it has gone since it was listed.
fn read(engine: &Engine, topic: Topic<'_>) -> Result<Option<Retained>, Error> {
    let Some(read) = admin(engine, |admin| admin.read_retained(topic))? else { return Ok(None) };
    pollster::block_on(engine.durable(read.receipt()))?;
    let id = read.id();
    Ok(engine.read(|log| read.run(log))?.map(|message| {
        let (preview, encoding) = match str::from_utf8(&message.payload) {
            Ok(text) => (text[..text.floor_char_boundary(PREVIEW_BYTES)].into(), "utf-8"),
            Err(_) => {
                let start = &message.payload[..message.payload.len().min(PREVIEW_BYTES)];
                (BASE64_STANDARD.encode(start), "base64")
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

/// A cursor is a topic. One that is too long for a URL is remembered here, and goes by `#` and a
/// number, as no topic can. Otherwise one publisher could hide all that comes after its own topic.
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
        let found = self.0.lock().iter().find(|(own, _)| *own == cursor).cloned();
        let forgotten = || Refusal::bad_request("that page is forgotten; start the list again");
        Ok(found.ok_or_else(forgotten)?.1)
    }
}
