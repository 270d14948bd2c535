//! The results page, and the API behind it.

mod access;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::Html;
use axum::routing::{delete, get, post};
use axum::{Json, Router, middleware};
use textdist_client::{Error, MAX_TEXT_BYTES, MessageId, MessageStatus, Sender};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::api::{NewText, Overview, Selection};
use crate::keys::KeyFolder;

const INDEX: Html<&str> = Html(include_str!("page/index.html"));

/// JSON may spell one byte as six, and there is the list of recipients besides.
const MAX_BODY_BYTES: usize = 7 * MAX_TEXT_BYTES;
/// How long a long poll waits before it is answered with the unchanged status.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
struct PageState {
    sender: Sender,
    keys: Arc<Mutex<KeyFolder>>,
}

/// A status, and a line that says why.
type Refusal = (StatusCode, String);

pub(crate) fn routes(sender: Sender, keys: Arc<Mutex<KeyFolder>>, token: Option<&str>) -> Router {
    let file =
        |kind: &'static str, body: &'static str| get(async move || ([(CONTENT_TYPE, kind)], body));
    Router::new()
        .route("/", get(async || INDEX))
        .route("/page.css", file("text/css; charset=utf-8", include_str!("page/page.css")))
        .route("/page.js", file("text/javascript; charset=utf-8", include_str!("page/page.js")))
        .route("/api/status", get(status))
        .route("/api/messages", post(send))
        .route("/api/messages/{id}", delete(cancel))
        .with_state(PageState { sender, keys })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(access::Access::new(token), access::guard))
}

async fn status(
    State(page): State<PageState>,
    Query(selection): Query<Selection>,
) -> Result<Json<Overview>, Refusal> {
    if let Some(seen) = selection.after {
        // A timeout is no error: the current status is returned either way.
        let _ = timeout(LONGEST_WAIT, page.sender.changed(seen)).await;
    }
    let status = page.sender.status().await.map_err(refusal)?;
    let key_errors = page.keys.lock().await.complaints.clone();
    Ok(Json(Overview::new(status, key_errors, &selection)))
}

async fn send(
    State(page): State<PageState>,
    Json(new): Json<NewText>,
) -> Result<Json<Vec<MessageStatus>>, Refusal> {
    // Reload, so that a key just added or removed counts. `watch_keys` logs any failure.
    let mut keys = page.keys.lock().await;
    let _ = keys.reload(&page.sender).await;
    let folder = keys.path.clone();
    drop(keys);

    let sent = match (new.all, new.to.is_empty()) {
        (true, true) => page.sender.send_to_all(new.text_type, new.text).await,
        (false, false) => page.sender.send(&new.to, new.text_type, new.text).await,
        _ => return Err((StatusCode::BAD_REQUEST, "give either `to` or `all`".into())),
    };
    sent.map(Json).map_err(|error| match error {
        Error::UnknownUser(_) | Error::NoRecipients => {
            (StatusCode::BAD_REQUEST, format!("{error} in {}", folder.display()))
        }
        _ => refusal(error),
    })
}

async fn cancel(
    State(page): State<PageState>,
    Path(id): Path<MessageId>,
) -> Result<StatusCode, Refusal> {
    page.sender.cancel(id).await.map(|()| StatusCode::NO_CONTENT).map_err(refusal)
}

fn refusal(error: Error) -> Refusal {
    let status = match error {
        Error::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Error::UnknownMessage(_) => StatusCode::NOT_FOUND,
        Error::AlreadyDelivered(_) => StatusCode::CONFLICT,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    (status, error.to_string())
}
