//! The dashboard's sign-in: the token is traded for a cookie that no script can read, and that no
//! other site's request carries.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::HeaderMap;
use http::header::SET_COOKIE;
use serde::{Deserialize, Serialize};
use tracing::info;
use utoipa::ToSchema;

use crate::http::PortState;
use crate::http::access::{Access, Audience, cookie_name, cookies};
use crate::http::body::{Arguments, UNCOUNTED_BYTES};
use crate::http::reply::{Json, Reply};
use crate::http::site::Source;
use crate::http::token::SIGN_IN_LIFETIME;

#[derive(Deserialize, ToSchema)]
pub(super) struct Credentials {
    token: String,
}

/// Whether the API needs a sign-in, and whether this client has one.
#[derive(Serialize, ToSchema)]
#[schema(as = Access)]
pub(super) struct SignInStatus {
    /// Whether this request would be let into the API.
    signed_in: bool,
    /// Whether the broker has a token, and so a sign-in.
    token_required: bool,
}

/// Whether a sign-in is needed
#[utoipa::path(
    get, path = "/api/v1/sign-in", operation_id = "access",
    responses(Json<SignInStatus>)
)]
pub(super) async fn show(
    State(port): State<Arc<PortState>>,
    Extension(peer): Extension<SocketAddr>,
    headers: HeaderMap,
) -> Response {
    let access = &port.access;
    sign_in_status(access, access.admit(Audience::Administrators, peer, &headers).is_ok())
}

/// Trade the token for a cookie
///
/// The reply sets the cookie, which lasts 12 hours at most.
#[utoipa::path(
    post, path = "/api/v1/sign-in", operation_id = "signIn",
    request_body = Credentials, responses(Json<SignInStatus>)
)]
pub(super) async fn sign_in(
    State(port): State<Arc<PortState>>,
    Extension(peer): Extension<SocketAddr>,
    headers: HeaderMap,
    // Anybody can call this, so its body is kept too small to use up the budget for posts.
    Arguments(credentials): Arguments<Credentials, UNCOUNTED_BYTES>,
) -> Reply {
    let access = &port.access;
    let Some(token) = &access.token else { return Ok(sign_in_status(access, true)) };
    let value = token
        .sign_in(credentials.token.trim().as_bytes())
        .ok_or_else(|| access.wrong_token(peer))?;
    info!(%peer, "signed in to the dashboard");
    let cookie = cookie(access, &headers, &value, SIGN_IN_LIFETIME);
    Ok(([(SET_COOKIE, cookie)], sign_in_status(access, true)).into_response())
}

/// End the sign-in
///
/// Its cookie becomes void.
#[utoipa::path(
    post, path = "/api/v1/sign-out", operation_id = "signOut",
    responses(Json<SignInStatus>)
)]
pub(super) async fn sign_out(State(port): State<Arc<PortState>>, headers: HeaderMap) -> Response {
    let access = &port.access;
    let Some(token) = &access.token else { return sign_in_status(access, true) };
    cookies(&headers).for_each(|cookie| token.sign_out(cookie));
    let cookie = cookie(access, &headers, "", Duration::ZERO);
    ([(SET_COOKIE, cookie)], sign_in_status(access, false)).into_response()
}

fn sign_in_status(access: &Access, signed_in: bool) -> Response {
    Json(SignInStatus { signed_in, token_required: access.token.is_some() }).into_response()
}

/// The cookie has no `Path`, so the browser sends it to the API alone, under any proxy's prefix.
fn cookie(access: &Access, headers: &HeaderMap, value: &str, lifetime: Duration) -> String {
    let (name, seconds) = (cookie_name(headers), lifetime.as_secs());
    let is_secure = access.site.is_tls || Source::of(headers).is_from_secure_page();
    let secure = if is_secure { "; Secure" } else { "" };
    format!("{name}={value}; Max-Age={seconds}; HttpOnly; SameSite=Strict{secure}")
}
