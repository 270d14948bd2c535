//! Replies, which are all JSON. A refusal is `{"error":"the cause"}`.

use std::error::Error as StdError;

use axum::body::Body;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::response::{IntoResponse, Response};
use broker_core::dispatch::QueueError;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, StatusCode};
use serde::Serialize;
use serde_json::json;

use crate::{Error, envelope};

pub(super) type Reply = Result<Response, Refusal>;

pub(super) fn json(value: &impl Serialize) -> Response {
    let headers = [
        (CONTENT_TYPE, HeaderValue::from_static("application/json")),
        (X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
    ];
    let mut body = envelope::to_json(value);
    body.push(b'\n');
    (headers, Body::from(body)).into_response()
}

#[derive(Debug)]
pub(super) struct Refusal {
    status: StatusCode,
    cause: String,
    challenge: Option<Challenge>,
}

/// The kind of credentials that would do.
#[derive(Debug, Clone, Copy)]
pub(super) enum Challenge {
    Basic,
    Bearer,
}

impl Refusal {
    pub(super) fn new(status: StatusCode, cause: impl ToString) -> Self {
        Self { status, cause: cause.to_string(), challenge: None }
    }

    pub(super) fn unauthorized(challenge: Challenge, cause: &str) -> Self {
        Self { challenge: Some(challenge), ..Self::new(StatusCode::UNAUTHORIZED, cause) }
    }

    /// For what may well succeed later.
    pub(super) fn busy(cause: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, cause)
    }

    pub(super) fn bad_request(cause: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, cause)
    }

    pub(super) fn not_found(cause: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, cause)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let challenge = self.challenge.map(|challenge| match challenge {
            Challenge::Basic => [(WWW_AUTHENTICATE, r#"Basic realm="Holdfast", charset="UTF-8""#)],
            Challenge::Bearer => [(WWW_AUTHENTICATE, r#"Bearer realm="Holdfast""#)],
        });
        let retry =
            (self.status == StatusCode::SERVICE_UNAVAILABLE).then_some([(RETRY_AFTER, "1")]);
        (self.status, challenge, retry, json(&json!({ "error": self.cause }))).into_response()
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::busy(error)
    }
}

impl From<QueueError> for Refusal {
    fn from(error: QueueError) -> Self {
        let status = match error {
            QueueError::UnknownDispatcher => StatusCode::NOT_FOUND,
            QueueError::Full => StatusCode::INSUFFICIENT_STORAGE,
            _ => StatusCode::CONFLICT,
        };
        Self::new(status, error)
    }
}

impl From<PathRejection> for Refusal {
    fn from(rejection: PathRejection) -> Self {
        Self::bad_request(format!("cannot use the path: {}", root_cause(&rejection)))
    }
}

impl From<QueryRejection> for Refusal {
    fn from(rejection: QueryRejection) -> Self {
        Self::bad_request(format!("cannot use the query: {}", root_cause(&rejection)))
    }
}

/// Without the words that axum puts before it.
fn root_cause<'a>(rejection: &'a (dyn StdError + 'static)) -> &'a (dyn StdError + 'static) {
    rejection.source().unwrap_or(rejection)
}
