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
use serde::Deserialize;
use serde_json::json;
use tracing::info;

use crate::http::Shared;
use crate::http::access::{Access, Audience, cookie_name, cookies};
use crate::http::body::{Arguments, UNCOUNTED_BYTES};
use crate::http::reply::{self, Reply};
use crate::http::site::Visit;
use crate::http::token::SIGN_IN_LIFETIME;

#[derive(Deserialize)]
pub(super) struct Offer {
    token: String,
}

pub(super) async fn show(
    State(shared): State<Arc<Shared>>,
    Extension(peer): Extension<SocketAddr>,
    headers: HeaderMap,
) -> Response {
    let access = &shared.access;
    standing(access, access.admit(Audience::Administrators, peer, &headers).is_ok())
}

/// Strangers can call it, so its body is too small to count towards the posters' budget.
pub(super) async fn sign_in(
    State(shared): State<Arc<Shared>>,
    Extension(peer): Extension<SocketAddr>,
    headers: HeaderMap,
    Arguments(offer): Arguments<Offer, UNCOUNTED_BYTES>,
) -> Reply {
    let access = &shared.access;
    let Some(token) = &access.token else { return Ok(standing(access, true)) };
    let value =
        token.sign_in(offer.token.trim().as_bytes()).ok_or_else(|| access.wrong_token(peer))?;
    info!(%peer, "signed in to the dashboard");
    let cookie = cookie(access, &headers, &value, SIGN_IN_LIFETIME);
    Ok(([(SET_COOKIE, cookie)], standing(access, true)).into_response())
}

pub(super) async fn sign_out(State(shared): State<Arc<Shared>>, headers: HeaderMap) -> Response {
    let access = &shared.access;
    let Some(token) = &access.token else { return standing(access, true) };
    cookies(&headers).for_each(|cookie| token.sign_out(cookie));
    let cookie = cookie(access, &headers, "", Duration::ZERO);
    ([(SET_COOKIE, cookie)], standing(access, false)).into_response()
}

fn standing(access: &Access, signed_in: bool) -> Response {
    reply::json(&json!({ "token_required": access.token.is_some(), "signed_in": signed_in }))
}

/// It names no path, so the browser sends it to the API alone, wherever a proxy has put that.
fn cookie(access: &Access, headers: &HeaderMap, value: &str, lifetime: Duration) -> String {
    let (name, seconds) = (cookie_name(headers), lifetime.as_secs());
    let is_secure = access.site.is_tls || Visit::of(headers).is_from_secure_page();
    let secure = if is_secure { "; Secure" } else { "" };
    format!("{name}={value}; Max-Age={seconds}; HttpOnly; SameSite=Strict{secure}")
}
