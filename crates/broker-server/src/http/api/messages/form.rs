//! The two forms of a stored message in a reply: with its payload as JSON, or as it was sent.

use broker_core::admin::Message;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::http::api::histories::date;
use crate::http::api::retained::{Encoding, encode};

/// A message from a history or a backlog.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct StoredMessage {
    /// Its place in the log. Offsets rise with time, in steps of any size.
    pub(crate) offset: u64,
    /// When the broker received it. Null in a backlog, unless it was posted or a history keeps it.
    #[schema(required, format = DateTime)]
    pub(super) time: Option<String>,
    pub(super) topic: String,
    /// The publisher's. Null for posts and events, and unless a history keeps the message.
    #[schema(required)]
    pub(super) client_id: Option<String>,
    /// The publisher's, if it is known to have had one.
    #[schema(required)]
    pub(super) user: Option<String>,
    /// The QoS that it was published at.
    pub(super) qos: u8,
    /// Whether it was published with the retain flag.
    pub(super) retain: bool,
    /// Any of `content_type`, `response_topic`, `correlation_data` (in base64), `payload_is_text`
    /// and `user_properties` (pairs, since a name may repeat).
    #[schema(value_type = Object)]
    pub(super) properties: Box<RawValue>,
    /// The payload's value if it is JSON, and otherwise a string. With `raw`, always a string.
    #[schema(value_type = Value)]
    pub(super) payload: String,
    /// Without `raw`, present only for base64.
    #[schema(required = false)]
    pub(super) encoding: Encoding,
    /// The size of the whole payload. Present only with `raw`.
    #[schema(required = false)]
    payload_bytes: usize,
    /// Whether it has been sent, and not acknowledged. Present only in a backlog.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    in_flight: Option<bool>,
}

impl StoredMessage {
    pub(super) fn raw(message: &Message, max_payload_bytes: usize) -> Self {
        let (payload, encoding) = encode(&message.payload, max_payload_bytes);
        Self {
            offset: message.offset,
            time: message.time.map(date),
            topic: message.topic.as_str().into(),
            client_id: message.client_id.clone(),
            user: message.user.clone(),
            qos: message.qos.level(),
            retain: message.retain,
            properties: RawValue::from_string(message.properties_json()).expect("it is JSON"),
            payload,
            encoding,
            payload_bytes: message.payload.len(),
            in_flight: None,
        }
    }
}

#[derive(Clone, Copy)]
pub(in crate::http::api) enum Form {
    Json,
    Raw { max_payload_bytes: usize },
}

impl Form {
    pub(in crate::http::api) fn new(is_raw: bool, max_payload_bytes: Option<usize>) -> Self {
        let max_payload_bytes = max_payload_bytes.or(is_raw.then_some(usize::MAX));
        max_payload_bytes.map_or(Self::Json, |max_payload_bytes| Self::Raw { max_payload_bytes })
    }

    pub(in crate::http::api) fn write(
        self,
        message: &Message,
        in_flight: Option<bool>,
    ) -> Box<RawValue> {
        let written = match (self, in_flight) {
            (Self::Raw { max_payload_bytes }, _) => {
                serde_json::value::to_raw_value(&StoredMessage {
                    in_flight,
                    ..StoredMessage::raw(message, max_payload_bytes)
                })
            }
            (Self::Json, None) => RawValue::from_string(message.to_json()),
            // The text is extended, since parsing it would round the payload's numbers.
            (Self::Json, Some(in_flight)) => {
                let mut object = message.to_json();
                object.pop();
                RawValue::from_string(format!(r#"{object},"in_flight":{in_flight}}}"#))
            }
        };
        written.expect("a message is valid JSON")
    }
}
