//! Replies, which are all JSON. A refusal is `{"error":"the cause"}`.

use std::collections::BTreeMap;
use std::error::Error as StdError;

use axum::body::Body;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::response::{IntoResponse, Response};
use broker_connectors::envelope;
use broker_core::dispatch::QueueError;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, StatusCode};
use serde::Serialize;
use utoipa::openapi::{self, Content, Ref, RefOr, ResponseBuilder, Schema};
use utoipa::{IntoResponses, ToResponse, ToSchema};

use crate::Error;

pub(super) type Reply<T = Response> = Result<T, Refusal>;

/// An operation's replies in the OpenAPI description, by status.
pub(super) type Responses = BTreeMap<String, RefOr<openapi::Response>>;

/// A 200 reply. In the OpenAPI description, the doc comment of `T` describes it.
pub(super) struct Json<T>(pub(super) T);

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        let headers = [
            (CONTENT_TYPE, HeaderValue::from_static("application/json")),
            (X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
        ];
        let mut body = envelope::to_json(&self.0);
        body.push(b'\n');
        (headers, Body::from(body)).into_response()
    }
}

impl<T: ToSchema> IntoResponses for Json<T> {
    fn responses() -> Responses {
        let schema = serde_json::json!(T::schema());
        let text = schema["description"].as_str().expect("every reply has a doc comment");
        describe_json(text, Ref::from_schema_name(T::name()))
    }
}

pub(super) fn describe_json(text: &str, schema: impl Into<RefOr<Schema>>) -> Responses {
    let content = Content::new(Some(schema));
    let response = ResponseBuilder::new().description(text).content("application/json", content);
    [("200".into(), response.into())].into()
}

/// 400: bad input. 401: credentials are missing or wrong. 403: not allowed. 404: there is no such
/// thing. 409: not in its present state. 503: the broker is busy or stopping. 507: storage is full.
#[derive(Debug, Serialize, ToResponse)]
pub(super) struct Refusal {
    #[serde(skip)]
    status: StatusCode,
    /// The cause.
    error: String,
    #[serde(skip)]
    challenge: Option<Challenge>,
}

/// The authentication scheme that a 401 asks for.
#[derive(Debug, Clone, Copy)]
pub(super) enum Challenge {
    Basic,
    Bearer,
}

impl Refusal {
    pub(super) fn new(status: StatusCode, cause: impl ToString) -> Self {
        Self { status, error: cause.to_string(), challenge: None }
    }

    pub(super) fn unauthorized(challenge: Challenge, cause: &str) -> Self {
        Self { challenge: Some(challenge), ..Self::new(StatusCode::UNAUTHORIZED, cause) }
    }

    /// A 503, for a request that may succeed if it is repeated.
    pub(super) fn busy(cause: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, cause)
    }

    pub(super) fn bad_request(cause: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, cause)
    }

    pub(super) fn not_found(cause: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, cause)
    }

    pub(super) fn conflict(cause: impl ToString) -> Self {
        Self::new(StatusCode::CONFLICT, cause)
    }

    pub(super) fn forbidden(cause: impl ToString) -> Self {
        Self::new(StatusCode::FORBIDDEN, cause)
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
        (self.status, challenge, retry, Json(self)).into_response()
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
            QueueError::UnknownDispatcher | QueueError::UnknownReader => StatusCode::NOT_FOUND,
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

/// The cause of a rejection, without axum's prefix.
fn root_cause<'a>(rejection: &'a (dyn StdError + 'static)) -> &'a (dyn StdError + 'static) {
    rejection.source().unwrap_or(rejection)
}
