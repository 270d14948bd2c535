//! One reader's backlog: looking into it, skipping a message, and rewinding into the history.

use std::time::{Duration, Instant};

use axum::extract::State;
use axum::response::IntoResponse;
use broker_core::admin::{Admin, BacklogOf, Listing, SessionName, Waiting};
use broker_core::dispatch::{QueueError, bridge_client_id};
use broker_runtime::engine::{Engine, blocking};
use mqtt_codec::Filter;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::admin;
use super::histories::Coverage;
use super::messages::form::{Form, StoredMessage};
use super::messages::parse_position;
use super::page::{Limit, Page};
use super::retained::parse_topic;
use super::sessions::{no_session, with_session};
use crate::http::body::Arguments;
use crate::http::reply::{Json, Refusal, Reply};

/// A rewind's messages are counted for no longer than this.
const COUNT_TIME: Duration = Duration::from_secs(2);

/// What a backlog belongs to.
#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum ReaderKind {
    Session,
    Group,
    Dispatcher,
    Bridge,
}

struct ReaderName {
    kind: ReaderKind,
    name: String,
    user: Option<String>,
    topic: Option<String>,
}

/// Declares a request's body that begins with the name of a reader. Serde's `flatten` cannot refuse
/// unknown fields, and a misspelt `dry_run` must be refused.
macro_rules! naming_a_reader {
    ($($body:ident { $($fields:tt)* })*) => {$(
        #[derive(Deserialize, ToSchema)]
        #[serde(deny_unknown_fields)]
        pub(super) struct $body {
            kind: ReaderKind,
            /// For a session its client id, and for a group its whole `$share/` filter.
            name: String,
            /// A session's user, if several have that client id. Empty for an anonymous client.
            user: Option<String>,
            /// Only this topic of a dispatcher. A rewind is of all its topics in any case.
            topic: Option<String>,
            $($fields)*
        }

        impl $body {
            fn reader(&self) -> ReaderName {
                let (name, user, topic) = (self.name.clone(), self.user.clone(), self.topic.clone());
                ReaderName { kind: self.kind, name, user, topic }
            }
        }
    )*};
}

naming_a_reader! {
    BacklogLook {
        /// The previous page's `next`, or any offset.
        #[serde(default)]
        from: u64,
        /// The most items in a page.
        #[serde(default)]
        #[schema(inline)]
        limit: Limit,
        /// Gives each `payload` as a string that holds the very payload, even if that is JSON.
        #[serde(default)]
        raw: bool,
        /// As `raw`, with no more than this much of each payload.
        max_payload_bytes: Option<usize>,
    }

    BacklogSkip {
        /// The message's offset. 409 if it no longer waits for this reader.
        offset: u64,
    }

    BacklogRewind {
        /// `earliest`, an RFC 3339 time, a span back from now such as `-1h`, or an offset.
        position: String,
        /// Only counts the messages.
        #[serde(default)]
        dry_run: bool,
    }
}

/// How many messages were skipped.
#[derive(Serialize, ToSchema)]
pub(super) struct Skipped {
    skipped: u64,
}

/// What the reader gets from the histories.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Rewound {
    /// False for a dry run.
    pub rewound: bool,
    /// The messages of its topics from the position on. For a session or group, those that are
    /// older than its backlog.
    pub messages: u64,
    /// False if there were too many to count, and `messages` is a lower bound.
    pub counted_all: bool,
    pub coverage: Coverage,
}

/// The messages that wait for a reader, oldest first
///
/// They include those in flight, and those that a replay has yet to reach. This changes nothing.
#[utoipa::path(
    post, path = "/api/v1/backlogs/show", operation_id = "showBacklog",
    request_body = BacklogLook, responses(Page<StoredMessage, u64>)
)]
pub(super) async fn show(
    State(engine): State<Engine>,
    Arguments(look): Arguments<BacklogLook>,
) -> Reply {
    blocking(move || {
        let Listing { items, next, .. } =
            look.reader().read(&engine, look.from, look.limit.get())?;
        let form = Form::new(look.raw, look.max_payload_bytes);
        let write = |waiting: &Waiting| form.write(&waiting.message, Some(waiting.is_in_flight));
        Ok(Page { items: items.iter().map(write).collect(), next }.into_response())
    })
    .await
}

/// Take one message out of a reader's backlog
///
/// It becomes a dead letter of its dispatcher or bridge, or else of `$skipped`. Other readers still
/// get it.
#[utoipa::path(
    post, path = "/api/v1/backlogs/skip", operation_id = "skipMessage",
    request_body = BacklogSkip, responses(Json<Skipped>)
)]
pub(super) async fn skip(
    State(engine): State<Engine>,
    Arguments(skip): Arguments<BacklogSkip>,
) -> Reply<Json<Skipped>> {
    blocking(move || {
        let (reader, offset) = (skip.reader(), skip.offset);
        let first = reader.read(&engine, offset, 1)?.items.pop();
        let waiting = first.filter(|first| first.message.offset == offset).ok_or_else(|| {
            Refusal::conflict(format!("no message with the offset {offset} waits for that reader"))
        })?;
        let receipt = reader.with(&engine, |admin, of| admin.skip(of, &waiting))?;
        pollster::block_on(engine.durable(receipt))?;
        Ok(Json(Skipped { skipped: 1 }))
    })
    .await
}

/// Give a reader again what the histories have of its topics from a position on
///
/// It then goes on with its backlog. 409 if no history keeps any of its topics.
#[utoipa::path(
    post, path = "/api/v1/backlogs/rewind", operation_id = "rewindReader",
    request_body = BacklogRewind, responses(Json<Rewound>)
)]
pub(super) async fn rewind(
    State(engine): State<Engine>,
    Arguments(rewind): Arguments<BacklogRewind>,
) -> Reply<Json<Rewound>> {
    let position = parse_position("position", &rewind.position)?;
    blocking(move || {
        let (mut count, receipt) = rewind.reader().with(&engine, |admin, of| {
            let count = admin.count_rewind(of, position)?;
            let done = (!rewind.dry_run).then(|| admin.rewind(of, position)).transpose()?;
            Ok((count, done.map(|(_, receipt)| receipt)))
        })?;
        if let Some(receipt) = receipt {
            pollster::block_on(engine.durable(receipt))?;
        }
        let started = Instant::now();
        while !count.is_done() && started.elapsed() < COUNT_TIME {
            engine.read(|log| count.step(log))?;
        }
        Ok(Json(Rewound {
            rewound: receipt.is_some(),
            messages: count.messages(),
            counted_all: count.is_done(),
            coverage: count.coverage().into(),
        }))
    })
    .await
}

impl ReaderName {
    fn read(&self, engine: &Engine, from: u64, limit: usize) -> Reply<Listing<Waiting, u64>> {
        let read = self.with(engine, |admin, of| admin.read_backlog(of, from, limit))?;
        pollster::block_on(engine.durable(read.receipt()))?;
        Ok(engine.read(|log| read.run(log))?)
    }

    /// Runs `action` on the reader's backlog, under the core's lock.
    fn with<T>(
        &self,
        engine: &Engine,
        action: impl FnOnce(&mut Admin<'_>, BacklogOf<'_>) -> Result<T, QueueError>,
    ) -> Reply<T> {
        let bridge_id = bridge_client_id(&self.name);
        let of = self.backlog(&bridge_id)?;
        let act = |admin: &mut Admin<'_>| {
            action(admin, of).map_err(|error| match error {
                QueueError::UnknownReader | QueueError::UnknownDispatcher => self.absent(),
                other => other.into(),
            })
        };
        match of {
            BacklogOf::Session(name) => with_session(engine, name, act),
            _ => admin(engine, act)?,
        }
    }

    fn backlog<'a>(&'a self, bridge_id: &'a str) -> Reply<BacklogOf<'a>> {
        if self.user.is_some() && self.kind != ReaderKind::Session {
            return Err(Refusal::bad_request("only a session has a user"));
        }
        if self.topic.is_some() && self.kind != ReaderKind::Dispatcher {
            return Err(Refusal::bad_request("only a dispatcher has a backlog for each topic"));
        }
        Ok(match self.kind {
            ReaderKind::Session => BacklogOf::Session(self.session()),
            ReaderKind::Bridge => BacklogOf::Session(SessionName::exact(bridge_id, None)),
            ReaderKind::Group => {
                let filter = Filter::new(&self.name).ok().filter(|name| name.shared().is_some());
                let advice = "a group's name is its whole filter, $share/GROUP/FILTER";
                BacklogOf::Group(filter.ok_or_else(|| Refusal::bad_request(advice))?)
            }
            ReaderKind::Dispatcher => BacklogOf::Dispatcher(
                &self.name,
                self.topic.as_deref().map(parse_topic).transpose()?,
            ),
        })
    }

    fn session(&self) -> SessionName<'_> {
        SessionName { client_id: &self.name, user: self.user.as_deref() }
    }

    fn absent(&self) -> Refusal {
        let kind = match self.kind {
            ReaderKind::Session => return no_session(self.session()),
            ReaderKind::Group => "shared group",
            ReaderKind::Dispatcher => "dispatcher",
            ReaderKind::Bridge => "bridge",
        };
        Refusal::not_found(format!("there is no {kind} {:?}", self.name))
    }
}
