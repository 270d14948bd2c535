//! mmmq's message as JSON: `{"topic":{"name":"order.created"},"content":{"id":1}}`.
//!
//! The content is checked and never rebuilt, so its numbers, key order and spacing survive.

use std::borrow::Cow;
use std::io::{self, Write};

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

/// The paths to which mmmq posts messages: in its first releases, and in later ones.
pub const POST_PATHS: [&str; 2] = ["/messages", "/mmmq/messages"];

/// A message from a producer.
#[derive(Debug)]
pub struct Incoming<'a> {
    /// The topic's name.
    pub topic: String,
    /// JSON text.
    pub content: &'a str,
}

/// Why a text is not a message.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's message describes it")]
pub enum Malformed {
    #[error("it is not UTF-8 text")]
    NotUtf8,
    #[error(r#"it is not a JSON object such as {{"topic":{{"name":"a.b"}},"content":1}}"#)]
    NotAnObject,
    #[error("it is not valid JSON: {0}")]
    Json(#[from] serde_json::Error),
    #[error(r#"it names no topic, as "topic":{{"name":"a.b"}} would"#)]
    NoTopic,
    #[error(r#"it has no "content""#)]
    NoContent,
}

impl<'a> Incoming<'a> {
    /// Reads a message from its JSON.
    pub fn parse(json: &'a [u8]) -> Result<Self, Malformed> {
        #[derive(Deserialize)]
        struct Fields<'a> {
            #[serde(borrow)]
            topic: Option<&'a RawValue>,
            #[serde(borrow, default, deserialize_with = "even_if_null")]
            content: Option<&'a RawValue>,
        }

        let json = str::from_utf8(json).map_err(|_| Malformed::NotUtf8)?;
        let fields: Fields<'_> = object(json.trim_start_matches('\u{feff}'))?;
        let topic = fields.topic.and_then(|topic| object::<Name<'_>>(topic.get()).ok());
        Ok(Self {
            topic: topic.ok_or(Malformed::NoTopic)?.name.into(),
            content: fields.content.ok_or(Malformed::NoContent)?.get(),
        })
    }
}

/// Parses a JSON object. serde alone would also accept an array for a struct.
fn object<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, Malformed> {
    if !json.trim_start().starts_with('{') {
        return Err(Malformed::NotAnObject);
    }
    Ok(serde_json::from_str(json)?)
}

fn even_if_null<'a, D: Deserializer<'a>>(json: D) -> Result<Option<&'a RawValue>, D::Error> {
    Deserialize::deserialize(json).map(Some)
}

/// A message for a consumer. A payload that is not JSON becomes a string: base64, if not UTF-8.
#[derive(Serialize)]
pub(crate) struct Outgoing<'a> {
    topic: Name<'a>,
    content: Content<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    encoding: Option<&'static str>,
}

#[derive(Serialize, Deserialize)]
struct Name<'a> {
    name: Cow<'a, str>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Content<'a> {
    Json(&'a RawValue),
    Text(&'a str),
    Binary(#[serde(serialize_with = "as_base64")] &'a [u8]),
}

fn as_base64<S: Serializer>(bytes: &[u8], json: S) -> Result<S::Ok, S::Error> {
    json.collect_str(&Base64Display::new(bytes, &BASE64_STANDARD))
}

impl<'a> Outgoing<'a> {
    pub(crate) fn new(topic: &'a str, payload: &'a [u8]) -> Self {
        let (content, encoding) = match str::from_utf8(payload) {
            Ok(text) => {
                (serde_json::from_str(text).map_or(Content::Text(text), Content::Json), None)
            }
            Err(_) => (Content::Binary(payload), Some("base64")),
        };
        Self { topic: Name { name: topic.into() }, content, encoding }
    }

    /// As [`new`](Self::new), but JSON too becomes a string, from which the payload can be rebuilt.
    pub(crate) fn raw(topic: &'a str, payload: &'a [u8]) -> Self {
        let mut message = Self::new(topic, payload);
        if let Ok(text) = str::from_utf8(payload) {
            message.content = Content::Text(text);
        }
        message
    }
}

/// `value` as JSON.
pub fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("every key is a string")
}

/// Appends `value` as JSON.
pub fn write_json(out: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(out, value).expect("every key is a string");
}

/// The length of [`to_json`]'s result, without making it.
pub fn json_len(value: &impl Serialize) -> usize {
    struct Counter(usize);

    impl Write for Counter {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += bytes.len();
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let mut counter = Counter(0);
    serde_json::to_writer(&mut counter, value).expect("every key is a string");
    counter.0
}
