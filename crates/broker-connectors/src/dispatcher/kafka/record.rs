//! What Kafka gets for a message.

use std::borrow::Cow;

use broker_core::Rfc3339;
use broker_core::admin::Message;
use mqtt_codec::Property;
use rdkafka::message::{Header, OwnedHeaders};

use crate::dispatcher::Item;

/// The most that the headers of a batch and of its one record take.
const RECORD_OVERHEAD_BYTES: usize = 100;
/// The most that the two lengths of a header take.
const HEADER_OVERHEAD_BYTES: usize = 10;
/// Each output repeats its message's topic and properties, which no limit on outputs counts.
const MAX_COPIED_BYTES: usize = 16 << 20;

/// One message's records, which differ only in their values.
pub(super) struct Records<'a> {
    pub(super) key: &'a str,
    /// One for each output, or with no transform the payload.
    pub(super) values: Vec<Cow<'a, [u8]>>,
    headers: Vec<(&'a str, Cow<'a, [u8]>)>,
    /// What each record takes besides its value.
    shared_bytes: usize,
}

impl<'a> Records<'a> {
    pub(super) fn new(Item { message, outputs, .. }: &'a Item, has_transform: bool) -> Self {
        let values = match has_transform {
            true => outputs.iter().map(|json| unquoted(json)).collect(),
            false => vec![Cow::from(&message.payload)],
        };
        let (key, headers) = (message.topic.as_str(), headers(message));
        let sizes =
            headers.iter().map(|(name, value)| HEADER_OVERHEAD_BYTES + name.len() + value.len());
        let shared_bytes = RECORD_OVERHEAD_BYTES + key.len() + sizes.sum::<usize>();
        Self { key, values, headers, shared_bytes }
    }

    /// At least the size in a request of the record with `value`.
    pub(super) fn len_bytes(&self, value: &[u8]) -> usize {
        self.shared_bytes + value.len()
    }

    /// Says why the message cannot be sent, if it is too large.
    pub(super) fn check_size(&self, max_record_bytes: usize) -> Result<(), String> {
        let mut sizes = self.values.iter().map(|value| self.len_bytes(value));
        if let Some(bytes) = sizes.find(|bytes| *bytes > max_record_bytes) {
            return Err(format!(
                "the record has {bytes} bytes, and max_record_bytes is {max_record_bytes}"
            ));
        }
        if self.shared_bytes.saturating_mul(self.values.len().saturating_sub(1)) > MAX_COPIED_BYTES
        {
            return Err(
                "its outputs' copies of its topic and properties come to over 16 MiB".into()
            );
        }
        Ok(())
    }

    pub(super) fn headers(&self) -> OwnedHeaders {
        let empty = OwnedHeaders::new_with_capacity(self.headers.len());
        (self.headers.iter())
            .fold(empty, |all, (key, value)| all.insert(Header { key, value: Some(&**value) }))
    }
}

fn unquoted(json: &str) -> Cow<'_, [u8]> {
    let text = json.starts_with('"').then(|| serde_json::from_str::<String>(json).ok()).flatten();
    text.map_or(json.as_bytes().into(), |text| text.into_bytes().into())
}

/// The broker's own come last, and a user property cannot pass for one of them.
fn headers(message: &Message) -> Vec<(&str, Cow<'_, [u8]>)> {
    let properties = message.properties.as_properties().iter().filter_map(|property| {
        Some(match property {
            Property::UserProperty(name, _) if name.starts_with("holdfast-") => return None,
            Property::UserProperty(name, value) => (name, value.as_bytes()),
            Property::ContentType(text) => ("content-type", text.as_bytes()),
            Property::ResponseTopic(topic) => ("mqtt-response-topic", topic.as_str().as_bytes()),
            Property::CorrelationData(bytes) => ("mqtt-correlation-data", bytes),
            Property::PayloadFormatIndicator(true) => ("mqtt-payload-format", &b"1"[..]),
            _ => return None,
        })
    });
    let own = [
        ("holdfast-offset", Some(message.offset.to_string())),
        ("holdfast-time", message.time.map(|time| Rfc3339(time).to_string())),
        ("holdfast-client-id", message.client_id.clone()),
        ("holdfast-user", message.user.clone()),
    ];
    let own = own.into_iter().filter_map(|(name, value)| Some((name, value?.into_bytes().into())));
    properties.map(|(name, value)| (name, value.into())).chain(own).collect()
}
