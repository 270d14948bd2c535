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

pub(super) struct Record<'a> {
    pub(super) key: &'a str,
    pub(super) value: Cow<'a, [u8]>,
    headers: Vec<(&'a str, Cow<'a, [u8]>)>,
}

impl<'a> Record<'a> {
    /// One for each output, or with no transform one for the payload.
    pub(super) fn all_of(item: &'a Item, has_transform: bool) -> impl Iterator<Item = Self> {
        let payload = (!has_transform).then_some(Cow::from(&item.message.payload));
        let outputs = item.outputs.iter().filter(move |_| has_transform).map(|json| unquoted(json));
        payload.into_iter().chain(outputs).map(move |value| Self {
            key: item.message.topic.as_str(),
            value,
            headers: headers(&item.message),
        })
    }

    /// At least its size in a request.
    pub(super) fn len_bytes(&self) -> usize {
        let headers = self.headers.iter();
        let headers = headers.map(|(name, value)| HEADER_OVERHEAD_BYTES + name.len() + value.len());
        RECORD_OVERHEAD_BYTES + self.key.len() + self.value.len() + headers.sum::<usize>()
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
