//! `POST /messages`: ACK once the message is on disk, and NACK if it cannot be stored.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use broker_core::dispatch::{QueueError, Receipt};
use http::Request;
use mqtt_codec::Topic;
use serde::Serialize;

use super::access::Poster;
use super::reply::{self, Refusal, Reply};
use super::{Shared, body, relay};
use crate::cluster::Admitted;
use crate::engine::blocking;
use crate::envelope::Incoming;

/// Checking a larger body would delay the worker's other connections by over a millisecond.
const MAX_INLINE_BYTES: usize = 512 << 10;

#[derive(Serialize)]
#[serde(tag = "acknowledgement", rename_all = "UPPERCASE")]
enum Acknowledgement {
    Ack,
    Nack { reason: String },
}

/// A receipt, or why a sound message cannot be stored now.
type Stored = Result<Receipt, String>;

pub(super) async fn post(
    shared: &Arc<Shared>,
    peer: SocketAddr,
    request: Request<hyper::body::Incoming>,
) -> Reply {
    let poster = shared.access.admit_poster(peer, request.headers()).await?;
    match &shared.gateway {
        // Boxed, so that a single broker's posts do not carry its state.
        Some(gateway) => {
            let admitted = Admitted::Post { user: poster.0 };
            Box::pin(relay::forward(gateway, request.map(Body::new), admitted)).await
        }
        None => take(shared, poster, request).await,
    }
}

/// Stores a post that has been let in.
pub(super) async fn take(
    shared: &Arc<Shared>,
    poster: Poster,
    request: Request<impl HttpBody<Data = Bytes, Error: ToString> + Unpin>,
) -> Reply {
    let (head, body) = request.into_parts();
    body::check_is_json(&head.headers)?;
    // The headers share the connection's read buffer, which is reused only once they are gone.
    drop(head);
    // The share is held until the sync, since the open batch has a copy for that long.
    let mut share = shared.bodies.share();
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
    Ok(reply::json(&match durable {
        Ok(()) => Acknowledgement::Ack,
        Err(reason) => Acknowledgement::Nack { reason },
    }))
}

fn store(shared: &Shared, poster: &Poster, body: Vec<u8>) -> Result<Stored, Refusal> {
    let Incoming { topic, content } = Incoming::parse(&body)
        .map_err(|cause| Refusal::bad_request(format!("cannot use the body: {cause}")))?;
    let topic = Topic::new(&topic)
        .map_err(|cause| Refusal::bad_request(format!("cannot use the topic: {cause}")))?;
    shared.access.admit_topic(poster, topic)?;
    match shared.engine.queues(|queues| queues.post(topic, content.as_bytes())) {
        Ok(Err(cause @ (QueueError::TooManyLevels | QueueError::Text(_)))) => {
            Err(Refusal::bad_request(cause))
        }
        Ok(Err(cause @ QueueError::ReservedTopic)) => Err(shared.access.forbid_post(cause)),
        Ok(posted) => Ok(posted.map_err(|cause| cause.to_string())),
        Err(stopped) => Ok(Err(stopped.to_string())),
    }
}
