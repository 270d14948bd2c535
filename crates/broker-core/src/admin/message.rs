//! A stored message as users see it, and its one form as JSON.

use std::fmt::{self, Write};
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use mqtt_codec::{PropertiesBuf, Property, QoS, TopicBuf};
use serde_core::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Value, json};

use crate::log::{LoggedMessage, Origin, StoredMessage};
use crate::message::Sender;
use crate::position::Rfc3339;
use crate::time::{Calendar, Timestamp};

/// A payload that is nested deeper counts as text, since many JSON parsers would refuse it, and
/// with it every other message of an export.
const MAX_JSON_DEPTH: u8 = 64;

/// A message from a history or a backlog.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// Its place in the log. Offsets rise with time, in steps of any size.
    pub offset: u64,
    /// When the broker received it. Known for posts, and for all that a history or dispatcher takes.
    pub time: Option<SystemTime>,
    /// The topic.
    pub topic: TopicBuf,
    /// The publisher's client id. Known for all that a history or dispatcher takes, except posts and events.
    pub client_id: Option<String>,
    /// The publisher's user name, if it is known to have had one.
    pub user: Option<String>,
    /// The QoS that it was published at.
    pub qos: QoS,
    /// Whether it was published with the retain flag.
    pub retain: bool,
    /// The MQTT 5 properties that are forwarded to subscribers.
    pub properties: PropertiesBuf,
    /// The payload.
    pub payload: Vec<u8>,
    /// `time` on the broker's timeline.
    received_at: Option<Timestamp>,
    /// The path of [`Origin::Republished`], or nothing.
    pub(super) path: Vec<u8>,
}

impl Message {
    pub(crate) fn new(
        LoggedMessage { record, stored, .. }: LoggedMessage<'_>,
        calendar: &Calendar,
    ) -> Self {
        let posted_at = if let Origin::Posted(at) = stored.origin { Some(at) } else { None };
        let mut properties = PropertiesBuf::new();
        properties.extend_from(stored.message.properties);
        Self {
            offset: record.offset().get(),
            time: stored.time.or(posted_at).map(|time| calendar.date_of(time)),
            topic: stored.message.topic.to_buf(),
            client_id: stored.publisher.map(|sender| sender.client_id.into()),
            user: stored.publisher.and_then(|sender| sender.named_user()).map(Into::into),
            qos: stored.message.qos,
            retain: stored.message.retain,
            properties,
            payload: stored.message.payload.into(),
            received_at: stored.time.or(posted_at),
            path: stored.origin.path().into(),
        }
    }

    pub(super) fn as_stored(&self) -> StoredMessage<'_> {
        let Self { qos, retain, .. } = *self;
        let plain = crate::message::Message::plain(self.topic.as_topic(), &self.payload);
        let properties = self.properties.as_properties();
        let user = Some(self.user.as_deref().unwrap_or_default());
        StoredMessage {
            origin: Origin::Republished(&self.path),
            time: self.received_at,
            publisher: self.client_id.as_deref().map(|client_id| Sender { client_id, user }),
            message: crate::message::Message { qos, retain, properties, ..plain },
        }
    }

    /// The payload, if [`to_json`](Self::to_json) counts it as JSON.
    pub fn json_payload(&self) -> Option<&str> {
        str::from_utf8(&self.payload).ok().filter(|text| is_json(text))
    }

    pub(crate) fn len_bytes(&self) -> usize {
        self.topic.as_str().len()
            + self.properties.as_properties().as_bytes().len()
            + self.payload.len()
    }

    /// The message as one line of JSON, with `offset`, `time`, `topic`, `client_id`, `user`, `qos`,
    /// `retain`, `properties` and `payload`.
    ///
    /// A payload that is JSON stands there as it was sent, apart from line breaks, so its numbers
    /// keep their digits. Other text is a string. Anything else is a string of base64, and the
    /// object then has `"encoding": "base64"`.
    pub fn to_json(&self) -> String {
        let mut line = format!(
            r#"{{"offset":{},"time":{},"topic":{},"client_id":{},"user":{},"qos":{},"retain":{},"properties":{},"payload":"#,
            self.offset,
            json!(self.time.map(|time| Rfc3339(time).to_string())),
            json!(self.topic.as_str()),
            json!(self.client_id),
            json!(self.user),
            self.qos.level(),
            self.retain,
            self.properties_json(),
        );
        let written = match str::from_utf8(&self.payload) {
            Ok(text) if is_json(text) => {
                write!(line, "{}}}", text.trim().replace(['\n', '\r'], " "))
            }
            Ok(text) => write!(line, "{}}}", json!(text)),
            Err(_) => {
                write!(line, r#""{}","encoding":"base64"}}"#, BASE64_STANDARD.encode(&self.payload))
            }
        };
        written.expect("a string takes any text");
        line
    }

    /// An object with any of `content_type`, `response_topic`, `correlation_data` (in base64),
    /// `payload_is_text` and `user_properties` (pairs, since a name may repeat).
    pub fn properties_json(&self) -> String {
        properties_json(&self.properties)
    }
}

pub(super) fn properties_json(properties: &PropertiesBuf) -> String {
    let (mut object, mut pairs) = (json!({}), Vec::new());
    for property in properties.as_properties().iter() {
        match property {
            Property::PayloadFormatIndicator(is_text) => object["payload_is_text"] = json!(is_text),
            Property::ContentType(text) => object["content_type"] = json!(text),
            Property::ResponseTopic(topic) => object["response_topic"] = json!(topic.as_str()),
            Property::CorrelationData(bytes) => {
                object["correlation_data"] = json!(BASE64_STANDARD.encode(bytes))
            }
            Property::UserProperty(name, value) => pairs.push(json!([name, value])),
            _ => {}
        }
    }
    if !pairs.is_empty() {
        object["user_properties"] = Value::Array(pairs);
    }
    object.to_string()
}

/// Whether a strict parser takes `text`. Building a `Value` would take many times its memory.
fn is_json(text: &str) -> bool {
    let mut parser = serde_json::Deserializer::from_str(text);
    Within(MAX_JSON_DEPTH).deserialize(&mut parser).and_then(|()| parser.end()).is_ok()
}

/// Accepts and discards any value that has no more than this many levels.
#[derive(Clone, Copy)]
struct Within(u8);

impl Within {
    fn deeper<E: Error>(self) -> Result<Self, E> {
        self.0.checked_sub(1).map(Self).ok_or_else(|| E::custom("too deep"))
    }
}

impl<'de> DeserializeSeed<'de> for Within {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

macro_rules! accept {
    ($($visit:ident($($type:ty)?),)+) => {$(
        fn $visit<E>(self $(, _: $type)?) -> Result<(), E> {
            Ok(())
        }
    )+};
}

impl<'de> Visitor<'de> for Within {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    accept! {
        visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str),
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let inner = self.deeper()?;
        while items.next_element_seed(inner)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let inner = self.deeper()?;
        while entries.next_entry_seed(inner, inner)?.is_some() {}
        Ok(())
    }
}
