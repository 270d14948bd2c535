//! Something that has happened to a client, and its form as a message under `$SYS/events`.

use std::borrow::Cow;
use std::fmt::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use mqtt_codec::{FilterBuf, QoS, TopicBuf, Version, check_text};
use serde_json::{Value, json};

use crate::position::Rfc3339;

/// The start of every event's topic. Only the broker publishes there.
const PREFIX: &str = "$SYS/events/";
const MAX_TOPIC_BYTES: usize = u16::MAX as usize;
/// Ends a client id that has been cut to fit in a topic. No escaped id contains this.
const CUT_MARK: &str = "%~";

/// Something that has happened to a client, from [`Admin::events`](crate::admin::Admin::events).
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClientEvent {
    pub(crate) time: SystemTime,
    pub(crate) subject: Subject,
    pub(crate) detail: Detail,
}

/// Whom an event is about. The default is nobody in particular.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Subject {
    pub(crate) client_id: Arc<str>,
    pub(crate) user: Option<Arc<str>>,
    pub(crate) address: Option<SocketAddr>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Detail {
    Connected {
        version: Version,
        clean_start: bool,
        session_present: bool,
        keep_alive_secs: u16,
    },
    Disconnected(Why),
    Subscribed(FilterBuf, QoS),
    Unsubscribed(FilterBuf),
    /// With how many refusals the event stands for.
    Refused(Request, Why, u64),
    /// With how many messages were dropped.
    Dropped(Why, u64),
    /// A replay reaches past what is kept. With the time from which all its topics are, if any.
    HistoryGap(Why, Option<SystemTime>),
}

/// What was refused.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Request {
    Connect,
    Subscribe(FilterBuf),
    Publish(TopicBuf),
    /// Requests of any kind, whose own events were left out.
    Any,
}

/// A cause: a code for programs, which never changes, and a sentence for people.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Why {
    pub(crate) code: &'static str,
    pub(crate) text: Cow<'static, str>,
}

impl Subject {
    /// A group's filter or a dispatcher's name, in place of a client id.
    pub(crate) fn named(name: &str) -> Self {
        Self { client_id: name.into(), ..Self::default() }
    }

    pub(crate) fn dispatcher(name: &str) -> Self {
        Self::named(&format!("$dispatcher/{name}"))
    }
}

impl Why {
    pub(crate) const SLOW_CLIENT: Self =
        Self::new("slow_client", "the client reads too slowly for its QoS 0 messages");
    pub(crate) const TOO_LARGE: Self =
        Self::new("too_large", "the messages are larger than the client accepts");
    pub(crate) const EXPIRED: Self = Self::new("expired", "the messages expired while they waited");
    pub(crate) const BACKLOG_CUT: Self =
        Self::new("backlog_cut", "the backlog was past its cap, or was cut to free space");
    pub(crate) const DAMAGED: Self = Self::new("damaged", "the messages' records are damaged");
    pub(crate) const FORBIDDEN: Self =
        Self::new("forbidden", "the client has no right to the topic");

    pub(crate) const fn new(code: &'static str, text: &'static str) -> Self {
        Self { code, text: Cow::Borrowed(text) }
    }
}

impl ClientEvent {
    /// The event as it is published.
    pub fn to_json(&self) -> Value {
        let Subject { client_id, user, address } = &self.subject;
        let mut event = json!({
            "time": Rfc3339(self.time).to_string(),
            "event": self.kind(),
            "client_id": &**client_id,
            "user": user.as_deref(),
            "address": address.map(|address| address.to_string()),
        });
        let why = match &self.detail {
            Detail::Connected { version, clean_start, session_present, keep_alive_secs } => {
                event["protocol"] = version.to_string().trim_end_matches(".0").into();
                event["clean_start"] = (*clean_start).into();
                event["session_present"] = (*session_present).into();
                event["keep_alive_seconds"] = (*keep_alive_secs).into();
                return event;
            }
            Detail::Subscribed(filter, qos) => {
                event["filter"] = filter.as_str().into();
                event["qos"] = qos.level().into();
                return event;
            }
            Detail::Unsubscribed(filter) => {
                event["filter"] = filter.as_str().into();
                return event;
            }
            Detail::Disconnected(why) => why,
            Detail::Refused(request, why, count) => {
                match request {
                    Request::Connect => event["action"] = "connect".into(),
                    Request::Subscribe(filter) => {
                        event["action"] = "subscribe".into();
                        event["filter"] = filter.as_str().into();
                    }
                    Request::Publish(topic) => {
                        event["action"] = "publish".into();
                        event["topic"] = topic.as_str().into();
                    }
                    Request::Any => {}
                }
                event["count"] = (*count).into();
                why
            }
            Detail::Dropped(why, count) => {
                event["count"] = (*count).into();
                why
            }
            Detail::HistoryGap(why, kept_from) => {
                event["kept_from"] = kept_from.map(|time| Rfc3339(time).to_string()).into();
                why
            }
        };
        event["cause"] = why.code.into();
        event["reason"] = (*why.text).into();
        event
    }

    /// `$SYS/events/KIND/CLIENT_ID`. The id is percent-encoded where a level could not hold it.
    pub(crate) fn topic(&self) -> String {
        let mut topic = format!("{PREFIX}{}/", self.kind());
        let mut cut_at = topic.len();
        for character in self.subject.client_id.chars() {
            let mut buffer = [0; 4];
            let text = character.encode_utf8(&mut buffer);
            if matches!(character, '/' | '+' | '#' | '%') || check_text(text).is_err() {
                text.bytes().for_each(|byte| _ = write!(topic, "%{byte:02X}"));
            } else {
                topic.push(character);
            }
            if topic.len() + CUT_MARK.len() <= MAX_TOPIC_BYTES {
                cut_at = topic.len();
            }
        }
        if topic.len() > MAX_TOPIC_BYTES {
            topic.replace_range(cut_at.., CUT_MARK);
        }
        topic
    }

    /// The size of the text that a client chose, which may be large.
    pub(crate) fn text_bytes(&self) -> usize {
        let name = match &self.detail {
            Detail::Subscribed(filter, _)
            | Detail::Unsubscribed(filter)
            | Detail::Refused(Request::Subscribe(filter), ..) => filter.as_str(),
            Detail::Refused(Request::Publish(topic), ..) => topic.as_str(),
            _ => "",
        };
        self.subject.client_id.len() + self.subject.user.as_deref().map_or(0, str::len) + name.len()
    }

    fn kind(&self) -> &'static str {
        match self.detail {
            Detail::Connected { .. } => "connected",
            Detail::Disconnected(_) => "disconnected",
            Detail::Subscribed(..) => "subscribed",
            Detail::Unsubscribed(_) => "unsubscribed",
            Detail::Refused(..) => "refused",
            Detail::Dropped(..) | Detail::HistoryGap(..) => "dropped",
        }
    }
}

#[inline]
pub(crate) fn is_event_topic(topic: &str) -> bool {
    topic.starts_with(PREFIX)
}

/// Whether `filter` may match the topic of some event.
pub(crate) fn may_match_events(filter: &FilterBuf) -> bool {
    let filter = filter.as_filter();
    let filter = filter.shared().map_or(filter, |(_, inner)| inner).as_str();
    let second_level = filter.strip_prefix("$SYS/").and_then(|rest| rest.split('/').next());
    matches!(second_level, Some("events" | "+" | "#"))
}
