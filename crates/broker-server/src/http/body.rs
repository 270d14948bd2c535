//! Reading JSON bodies, within a bound on the memory that all of them take together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::{FromRef, FromRequest, Request};
use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};

use super::reply::Refusal;
use super::{CLIENT_TIMEOUT, PortState};

/// The lowest average rate allowed once a body outlasts the timeout. A 2,400 bit/s link meets it.
const SLOWEST_BYTES_PER_SECOND: u64 = 256;
/// Bodies up to this size do not count against the budget, so large ones cannot crowd them out.
pub(super) const UNCOUNTED_BYTES: usize = 16 << 10;
/// The longest client id or topic, with every byte escaped, and room to spare.
const MAX_ARGUMENTS_BYTES: usize = 512 << 10;

pub(super) struct Budget {
    max_bytes: usize,
    held_bytes: AtomicUsize,
}

/// One body's share of the budget, until it is dropped.
pub(super) struct Share<'a> {
    budget: &'a Budget,
    bytes: usize,
}

impl Budget {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self { max_bytes, held_bytes: 0.into() }
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.held_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn share(&self) -> Share<'_> {
        Share { budget: self, bytes: 0 }
    }
}

impl Share<'_> {
    /// Allocates as bytes arrive, never for the declared length. `limit` names the setting behind
    /// `max_bytes`, for the error message.
    pub(super) async fn read(
        &mut self,
        mut body: impl HttpBody<Data = Bytes, Error: ToString> + Unpin,
        (limit, max_bytes): (&str, usize),
    ) -> Result<Vec<u8>, Refusal> {
        let (mut bytes, start) = (Vec::new(), Instant::now());
        let check_length = |length: u64| {
            if length <= max_bytes as u64 {
                return Ok(());
            }
            let cause = format!("the body is larger than {limit}, {max_bytes} bytes");
            Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, cause))
        };
        check_length(body.size_hint().lower())?;
        let most_bytes = body.size_hint().exact().map_or(max_bytes, |length| length as usize);
        while !body.is_end_stream() {
            let earned = start + Duration::from_secs(bytes.len() as u64 / SLOWEST_BYTES_PER_SECOND);
            let frame = timeout_at(earned.min(Instant::now()) + CLIENT_TIMEOUT, body.frame()).await;
            let too_slow =
                |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body came too slowly");
            let Some(frame) = frame.map_err(too_slow)? else { break };
            let data = frame.map_err(Refusal::bad_request)?.into_data().unwrap_or_default();
            let length = bytes.len() + data.len();
            check_length(length as u64)?;
            if length > bytes.capacity() {
                let capacity = (bytes.capacity() * 2).min(most_bytes).max(length);
                self.grow_to(capacity)?;
                bytes.reserve_exact(capacity - bytes.len());
            }
            bytes.extend_from_slice(&data);
        }
        Ok(bytes)
    }

    /// A body on its own may exceed the budget, or a legal size could be refused for ever.
    fn grow_to(&mut self, bytes: usize) -> Result<(), Refusal> {
        if bytes <= UNCOUNTED_BYTES {
            return Ok(());
        }
        let Budget { max_bytes, held_bytes } = self.budget;
        let grow = |held: usize| {
            let others = held - self.bytes;
            (others == 0 || others + bytes <= *max_bytes).then_some(others + bytes)
        };
        if held_bytes.try_update(Ordering::Relaxed, Ordering::Relaxed, grow).is_err() {
            let cause = format!("bodies under way take max_total_body_bytes, {max_bytes} bytes");
            return Err(Refusal::busy(cause));
        }
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.budget.held_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
        }
    }
}

/// Extracts an API request's JSON body.
pub(super) struct Arguments<T, const MAX_BYTES: usize = MAX_ARGUMENTS_BYTES>(pub(super) T);

impl<S: Send + Sync, T: DeserializeOwned, const MAX_BYTES: usize> FromRequest<S>
    for Arguments<T, MAX_BYTES>
where
    Arc<PortState>: FromRef<S>,
{
    type Rejection = Refusal;

    async fn from_request(request: Request, state: &S) -> Result<Self, Refusal> {
        check_is_json(request.headers())?;
        let port = Arc::<PortState>::from_ref(state);
        let mut share = port.bodies.share();
        let body = share.read(request.into_body(), ("the API takes", MAX_BYTES)).await?;
        serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body))
            .map(Self)
            .map_err(|cause| Refusal::bad_request(format!("cannot use the body: {cause}")))
    }
}

pub(super) fn check_is_json(headers: &HeaderMap) -> Result<(), Refusal> {
    let unsupported = |cause| Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, cause));
    let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let media_type = content_type.and_then(|value| value.split(';').next()).unwrap_or_default();
    let media_type = media_type.trim().to_ascii_lowercase();
    let subtype = media_type.strip_prefix("application/").unwrap_or_default();
    if subtype != "json" && !subtype.ends_with("+json") {
        return unsupported("the Content-Type must be application/json");
    }
    if headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return unsupported("the body must have no Content-Encoding");
    }
    Ok(())
}
