//! What topics there are, as a list or level by level, with their last values and rates.

use std::time::{Duration, Instant, SystemTime};

use axum::extract::{Query, State};
use broker_core::admin::{self as core, Admin, TopicLevel, TopicSearch, TopicTotals};
use broker_runtime::engine::{Engine, blocking};
use mqtt_codec::{Filter, TopicBuf};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::page::Limit;
use super::retained::{self, Encoding, encode, parse_topic};
use super::{Parameters, admin, rfc3339};
use crate::Error;
use crate::http::App;
use crate::http::reply::{Json, Refusal, Reply};

const PREVIEW_BYTES: usize = 256;
/// A page ends once its topics take this much.
const FULL_PAGE_BYTES: usize = 1 << 20;
/// Once this much has been read from the log for a page, its other retained topics get no `last`.
const MAX_READ_BYTES: usize = 64 << 20;
/// After a start, each request spends this long on finding the topics of the histories.
const HISTORY_SCAN_TIME: Duration = Duration::from_secs(1);

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ListQuery {
    /// Only the topics that this MQTT filter matches.
    filter: Option<String>,
    /// Only the topics that contain this, in any case.
    search: Option<String>,
    /// The previous page's `next`.
    from: Option<String>,
    /// The most items in a page.
    #[param(inline)]
    limit: Limit,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct CountQuery {
    /// Only the topics that this MQTT filter matches.
    filter: Option<String>,
    /// Only the topics that contain this, in any case.
    search: Option<String>,
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ChildrenQuery {
    /// A branch's `path`. Left out, it is the root. Empty, it is the first level of `/a`.
    parent: Option<String>,
    /// The previous page's `next`.
    from: Option<String>,
    /// The most items in a page.
    #[param(inline)]
    limit: Limit,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ValueQuery {
    /// The topic.
    topic: String,
}

/// A topic that has been published on.
#[derive(Serialize, ToSchema)]
pub(super) struct TopicStatus {
    topic: String,
    /// Whether it has a retained message.
    retained: bool,
    /// The messages seen since the start. A busy broker sees only some while nobody is asking.
    messages: u64,
    /// The mean of the last 5 to 10 seconds. Null until every message has been counted for one.
    #[schema(required)]
    messages_per_second: Option<f64>,
    #[schema(required)]
    last: Option<LastMessage>,
}

#[derive(Serialize, ToSchema)]
struct LastMessage {
    /// Null if the topic is known only by its retained message.
    #[schema(required, format = DateTime)]
    time: Option<String>,
    qos: u8,
    payload_bytes: usize,
    /// In a list, the first 256 bytes at most.
    payload: String,
    encoding: Encoding,
    /// Whether `payload` is only the start.
    cut: bool,
    /// Whether the broker has been too busy to look at every message since this one.
    sampled: bool,
}

/// A page of topics.
#[derive(Serialize, ToSchema)]
pub(super) struct TopicPage {
    items: Vec<TopicStatus>,
    /// The next page's `from`, or null at the end.
    #[schema(required)]
    next: Option<String>,
    /// Whether topics may be missing.
    partial: bool,
}

/// How many topics there are.
#[derive(Serialize, ToSchema)]
pub(super) struct TopicCount {
    topics: u64,
    #[schema(required)]
    messages_per_second: Option<f64>,
    /// Whether the histories have yet to be searched for topics. Each request goes on with that.
    scanning: bool,
    /// Whether topics may be missing.
    partial: bool,
}

/// A page of a node's children.
#[derive(Serialize, ToSchema)]
pub(super) struct BranchPage {
    items: Vec<Branch>,
    /// The next page's `from`, or null at the end.
    #[schema(required)]
    next: Option<String>,
    /// Whether topics may be missing.
    partial: bool,
}

#[derive(Serialize, ToSchema)]
struct Branch {
    /// The last level of `path`.
    name: String,
    path: String,
    /// The topics at or below it.
    topics: u64,
    /// The sum of those topics' rates.
    #[schema(required)]
    messages_per_second: Option<f64>,
    has_children: bool,
    /// The topic that `path` names, if there is one.
    #[schema(required)]
    topic: Option<TopicStatus>,
}

/// Topics, in order, with last values and rates
#[utoipa::path(
    get, path = "/api/v1/topics", operation_id = "listTopics",
    params(ListQuery), responses(Json<TopicPage>)
)]
pub(super) async fn list(
    State(App(shared)): State<App>,
    query: Parameters<ListQuery>,
) -> Reply<Json<TopicPage>> {
    let Query(ListQuery { filter, search, from, limit }) = query?;
    let after = from.map(|cursor| shared.bookmarks.topic_at(cursor)).transpose()?;
    let mut next =
        after.map(|topic| parse_topic(&topic).map(|topic| topic.to_buf())).transpose()?;
    blocking(move || {
        let (engine, search) = (&shared.engine, parse_search(&filter, &search)?);
        scan_histories(engine)?;
        let (mut found, mut bytes) = (Vec::new(), 0);
        loop {
            let (after, wanted) =
                (next.as_ref().map(TopicBuf::as_topic), limit.get() - found.len());
            let step = step(engine, |admin| admin.topics(search, after, wanted))?;
            bytes += step.items.iter().map(|status| status.topic.as_str().len()).sum::<usize>();
            found.extend(step.items);
            next = step.next;
            if next.is_none() || found.len() == limit.get() || bytes >= FULL_PAGE_BYTES {
                break;
            }
        }
        let mut describer = Describer::new(engine, PREVIEW_BYTES);
        Ok(Json(TopicPage {
            items: found
                .into_iter()
                .map(|status| describer.describe(status))
                .collect::<Result<_, _>>()?,
            next: next.map(|topic| shared.bookmarks.cursor_at(topic.as_str().into())),
            partial: admin(engine, |admin| admin.are_topics_partial())?,
        }))
    })
    .await
}

/// The number of topics, and their total rate
#[utoipa::path(
    get, path = "/api/v1/topics/count", operation_id = "countTopics",
    params(CountQuery), responses(Json<TopicCount>)
)]
pub(super) async fn count(
    State(engine): State<Engine>,
    query: Parameters<CountQuery>,
) -> Reply<Json<TopicCount>> {
    let Query(CountQuery { filter, search }) = query?;
    blocking(move || {
        let search = parse_search(&filter, &search)?;
        let scanning = scan_histories(&engine)?;
        let (mut totals, mut next) = (TopicTotals::default(), None::<TopicBuf>);
        loop {
            let after = next.as_ref().map(TopicBuf::as_topic);
            next = step(&engine, |admin| admin.count_topics(search, after, &mut totals))?;
            if next.is_none() {
                let TopicTotals { topics, messages_per_second, .. } = totals;
                let partial = admin(&engine, |admin| admin.are_topics_partial())?;
                return Ok(Json(TopicCount { topics, messages_per_second, scanning, partial }));
            }
        }
    })
    .await
}

/// One level of the topic tree, with the totals below each branch
#[utoipa::path(
    get, path = "/api/v1/topics/children", operation_id = "listTopicChildren",
    params(ChildrenQuery), responses(Json<BranchPage>)
)]
pub(super) async fn list_children(
    State(App(shared)): State<App>,
    query: Parameters<ChildrenQuery>,
) -> Reply<Json<BranchPage>> {
    let Query(ChildrenQuery { parent, from, limit }) = query?;
    let after = from.map(|cursor| shared.bookmarks.topic_at(cursor)).transpose()?;
    let after = after.as_deref().map(parse_topic).transpose()?;
    let mut level = TopicLevel::new(parent.as_deref(), after, limit.get());
    blocking(move || {
        let engine = &shared.engine;
        scan_histories(engine)?;
        let page = loop {
            if let Some(page) = step(engine, |admin| admin.read_topic_level(&mut level))? {
                break page;
            }
        };
        let (mut describer, mut items) = (Describer::new(engine, PREVIEW_BYTES), Vec::new());
        for core::Branch { path, topic, totals, .. } in page.items {
            items.push(Branch {
                name: path.rsplit('/').next().unwrap_or_default().into(),
                path,
                topics: totals.topics,
                messages_per_second: totals.messages_per_second,
                has_children: totals.topics > u64::from(topic.is_some()),
                topic: topic.map(|status| describer.describe(status)).transpose()?,
            });
        }
        let next = page.next.map(|topic| shared.bookmarks.cursor_at(topic.as_str().into()));
        Ok(Json(BranchPage {
            items,
            next,
            partial: admin(engine, |admin| admin.are_topics_partial())?,
        }))
    })
    .await
}

/// One topic, with up to 64 KiB of its last payload
#[utoipa::path(
    get, path = "/api/v1/topics/value", operation_id = "showTopic",
    params(ValueQuery), responses(Json<TopicStatus>)
)]
pub(super) async fn show(
    State(engine): State<Engine>,
    query: Parameters<ValueQuery>,
) -> Reply<Json<TopicStatus>> {
    let Query(ValueQuery { topic }) = query?;
    blocking(move || {
        let name = parse_topic(&topic)?;
        scan_histories(&engine)?;
        let status = admin(&engine, |admin| admin.topic(name))?;
        let unknown = || Refusal::not_found(format!("no message has been seen on {topic:?}"));
        Ok(Json(Describer::new(&engine, usize::MAX).describe(status.ok_or_else(unknown)?)?))
    })
    .await
}

/// Adds topics from the histories to the topic table for a while. Returns whether more are left.
fn scan_histories(engine: &Engine) -> Result<bool, Error> {
    let started = Instant::now();
    while let Some(read) = admin(engine, |admin| admin.read_stored_topics())? {
        if started.elapsed() >= HISTORY_SCAN_TIME {
            return Ok(true);
        }
        let mut found = engine.read(|log| read.run(log))?;
        while !step(engine, |admin| admin.add_stored_topics(&mut found))? {}
    }
    Ok(false)
}

/// One of many steps under the core's lock. A thread that waits for the lock gets its turn first.
fn step<T>(engine: &Engine, action: impl FnOnce(&mut Admin<'_>) -> T) -> Result<T, Error> {
    std::thread::yield_now();
    admin(engine, action)
}

fn parse_search<'a>(
    filter: &'a Option<String>,
    search: &'a Option<String>,
) -> Reply<TopicSearch<'a>> {
    match (filter, search) {
        (Some(_), Some(_)) => Err(Refusal::bad_request("give a filter or a search, not both")),
        (Some(filter), None) => Filter::new(filter)
            .map(TopicSearch::Matching)
            .map_err(|cause| Refusal::bad_request(format!("cannot use the filter: {cause}"))),
        (None, text) => Ok(TopicSearch::Containing(text.as_deref().unwrap_or_default())),
    }
}

/// Converts topics for the API. The last value of one that is only retained is read from the log.
struct Describer<'a> {
    engine: &'a Engine,
    max_payload_bytes: usize,
    read_bytes: usize,
}

impl<'a> Describer<'a> {
    fn new(engine: &'a Engine, max_payload_bytes: usize) -> Self {
        Self { engine, max_payload_bytes, read_bytes: 0 }
    }

    fn describe(&mut self, status: core::TopicStatus) -> Result<TopicStatus, Error> {
        let last = match status.last {
            Some(last) => Some(LastMessage {
                sampled: last.may_be_outdated,
                ..self.message(Some(last.time), last.qos.level(), &last.payload, last.payload_bytes)
            }),
            None if self.read_bytes >= MAX_READ_BYTES => None,
            None => retained::read(self.engine, status.topic.as_topic())?.map(|(_, message)| {
                self.read_bytes += message.payload.len();
                self.message(None, message.qos.level(), &message.payload, message.payload.len())
            }),
        };
        Ok(TopicStatus {
            topic: status.topic.as_str().into(),
            retained: status.is_retained,
            messages: status.messages,
            messages_per_second: status.messages_per_second,
            last,
        })
    }

    fn message(
        &self,
        time: Option<SystemTime>,
        qos: u8,
        start: &[u8],
        payload_bytes: usize,
    ) -> LastMessage {
        // Text that was cut inside a character is still text.
        let start = match str::from_utf8(start) {
            Err(error) if start.len() < payload_bytes && error.error_len().is_none() => {
                &start[..error.valid_up_to()]
            }
            _ => start,
        };
        let (payload, encoding) = encode(start, self.max_payload_bytes);
        let cut = start.len().min(self.max_payload_bytes) < payload_bytes;
        LastMessage {
            time: time.map(rfc3339),
            qos,
            payload_bytes,
            payload,
            encoding,
            cut,
            sampled: false,
        }
    }
}
