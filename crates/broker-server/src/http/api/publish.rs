//! Publishing a message as an administrator, to whom no ACL applies.

use axum::extract::State;
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use broker_core::dispatch::QueueError;
use broker_runtime::engine::Engine;
use http::StatusCode;
use mqtt_codec::QoS;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::retained::{Encoding, parse_topic};
use crate::http::body::Arguments;
use crate::http::reply::{Json, Refusal, Reply};

const MAX_BODY_BYTES: usize = 16 << 20;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Publication {
    topic: String,
    payload: String,
    /// `utf-8` by default.
    #[serde(default)]
    encoding: Encoding,
    /// 1 by default.
    #[schema(maximum = 2, nullable = false)]
    qos: Option<u8>,
    /// With an empty payload, this deletes the topic's retained message.
    #[serde(default)]
    retain: bool,
}

/// How many messages were published.
#[derive(Serialize, ToSchema)]
pub(super) struct Published {
    published: u64,
}

/// Publish an MQTT message
///
/// It is answered once the message is on disk, at any QoS. The body may take 16 MiB. A QoS 0
/// message that is refused for lack of room has still gone to the subscribers that are online.
#[utoipa::path(
    post, path = "/api/v1/publish", operation_id = "publish",
    request_body = Publication, responses(Json<Published>)
)]
pub(super) async fn publish(
    State(engine): State<Engine>,
    Arguments(publication): Arguments<Publication, MAX_BODY_BYTES>,
) -> Reply<Json<Published>> {
    let Publication { topic, payload, encoding, qos, retain } = publication;
    let topic = parse_topic(&topic)?;
    let payload = match encoding {
        Encoding::Utf8 => payload.into_bytes(),
        Encoding::Base64 => BASE64_STANDARD
            .decode(payload)
            .map_err(|cause| Refusal::bad_request(format!("the payload is not base64: {cause}")))?,
    };
    let qos = match qos {
        Some(0) => QoS::AtMostOnce,
        Some(1) | None => QoS::AtLeastOnce,
        Some(2) => QoS::ExactlyOnce,
        Some(_) => return Err(Refusal::bad_request("qos must be 0, 1 or 2")),
    };
    let max_bytes = engine.settings().max_packet_bytes;
    if topic.as_str().len() + payload.len() > max_bytes {
        let cause = format!("the message is larger than max_packet_bytes, {max_bytes} bytes");
        return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, cause));
    }
    let receipt = match engine.queues(|queues| queues.publish(topic, &payload, qos, retain))? {
        Ok(receipt) => receipt,
        Err(full @ QueueError::Full) => return Err(full.into()),
        Err(cause) => return Err(Refusal::bad_request(cause)),
    };
    tracing::info!(topic = ?topic.as_str(), retain, "an administrator has published a message");
    engine.durable(receipt).await?;
    Ok(Json(Published { published: 1 }))
}
