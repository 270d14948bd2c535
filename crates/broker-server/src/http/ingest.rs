//! `POST /messages`: ACK once the message is on disk, and NACK if it cannot be stored.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::body::{Bytes, HttpBody};
use axum::response::IntoResponse;
use broker_connectors::envelope::Incoming;
use broker_core::dispatch::{QueueError, Receipt};
use broker_runtime::engine::blocking;
use http::Request;
use mqtt_codec::Topic;
use serde::Serialize;
use utoipa::ToSchema;

use super::access::Poster;
use super::api::Message;
use super::reply::{Json, Refusal, Reply};
use super::{Endpoint, Shared, Target, body};

/// A larger body is parsed off the worker, which it would block for over a millisecond.
const MAX_INLINE_BYTES: usize = 512 << 10;

/// ACK once the message is on disk, or NACK if it cannot be stored now.
#[derive(Serialize, ToSchema)]
#[serde(tag = "acknowledgement", rename_all = "UPPERCASE")]
pub(super) enum Acknowledgement {
    Ack,
    Nack { reason: String },
}

/// A receipt, or why a valid message cannot be stored now.
type Stored = Result<Receipt, String>;

/// Store and publish a message
#[utoipa::path(
    post, path = "/messages", operation_id = "post",
    security(("user" = []), ()), request_body = Message, responses(Json<Acknowledgement>)
)]
pub(super) async fn post(
    endpoint: &Endpoint,
    peer: SocketAddr,
    request: Request<hyper::body::Incoming>,
) -> Reply {
    let poster = endpoint.port.access.admit_poster(peer, request.headers()).await?;
    match &endpoint.target {
        Target::Broker(shared) => take(shared, poster, request).await,
        // Boxed, to keep this future small on a broker that is not in a cluster.
        #[cfg(feature = "cluster")]
        Target::Cluster(gateway) => Box::pin(super::relay::post(gateway, poster, request)).await,
    }
}

/// Stores a post whose sender has been authenticated.
pub(super) async fn take(
    shared: &Arc<Shared>,
    poster: Poster,
    request: Request<impl HttpBody<Data = Bytes, Error: ToString> + Unpin>,
) -> Reply {
    let (head, body) = request.into_parts();
    body::check_is_json(&head.headers)?;
    // The headers share the connection's read buffer, which is reused only once they are gone.
    drop(head);
    // The body counts against the budget until the sync, since the batch holds a copy until then.
    let mut share = shared.port.bodies.share();
    let limit = ("max_packet_bytes", shared.engine.settings().max_packet_bytes);
    let body = share.read(body, limit).await?;
    let stored = if body.len() <= MAX_INLINE_BYTES {
        store(shared, &poster, body)?
    } else {
        let shared = shared.clone();
        blocking(move || store(&shared, &poster, body)).await?
    };
    let durable = match stored {
        Ok(receipt) => shared.engine.durable(receipt).await.map_err(|error| error.to_string()),
        Err(reason) => Err(reason),
    };
    let acknowledgement = match durable {
        Ok(()) => Acknowledgement::Ack,
        Err(reason) => Acknowledgement::Nack { reason },
    };
    Ok(Json(acknowledgement).into_response())
}

fn store(shared: &Shared, poster: &Poster, body: Vec<u8>) -> Result<Stored, Refusal> {
    let Incoming { topic, content } = Incoming::parse(&body)
        .map_err(|cause| Refusal::bad_request(format!("cannot use the body: {cause}")))?;
    let topic = Topic::new(&topic)
        .map_err(|cause| Refusal::bad_request(format!("cannot use the topic: {cause}")))?;
    shared.port.access.admit_topic(poster, topic)?;
    match shared.engine.queues(|queues| queues.post(topic, content.as_bytes())) {
        Ok(Err(cause @ (QueueError::TooManyLevels | QueueError::Text(_)))) => {
            Err(Refusal::bad_request(cause))
        }
        Ok(Err(cause @ QueueError::ReservedTopic)) => Err(shared.port.access.forbid_post(cause)),
        Ok(posted) => Ok(posted.map_err(|cause| cause.to_string())),
        Err(stopped) => Ok(Err(stopped.to_string())),
    }
}
