//! Clients, their sessions and subscriptions, and shared groups.

use std::net::SocketAddr;

use axum::extract::{Query, State};
use broker_core::admin::{self, Admin, SessionName};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::backlogs::{Backlog, await_count};
use super::page::{Limit, Page, Weighty, described};
use super::{Parameters, protocol_name, seconds_since, seconds_until};
use crate::engine::Engine;
use crate::http::body::Arguments;
use crate::http::reply::{self, Refusal, Reply};

/// How many of its subscriptions are shown with a session.
const FIRST_FILTERS: usize = 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ByClient {
    client_id: Option<String>,
    #[serde(default)]
    prefix: String,
    #[serde(default)]
    from: u64,
    #[serde(default)]
    limit: Limit,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct OfClient {
    client_id: String,
    user: Option<String>,
    #[serde(default)]
    from: u64,
    #[serde(default)]
    limit: Limit,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Paging {
    #[serde(default)]
    from: u64,
    #[serde(default)]
    limit: Limit,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Whom {
    client_id: String,
    user: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Ending {
    client_id: String,
    user: Option<String>,
    /// The change is refused if more shared groups than this would end with the session.
    max_groups: Option<u64>,
}

#[derive(Serialize)]
struct Loss {
    messages: u64,
    groups: u64,
    follows_disconnect: bool,
}

#[derive(Serialize)]
struct Client {
    client_id: String,
    user: Option<String>,
    address: Option<SocketAddr>,
    protocol: String,
    connected_seconds: f64,
    keep_alive_seconds: u64,
    persistent: bool,
    subscriptions: u64,
    inflight: u64,
    pending_bytes: u64,
    dropped: u64,
    backlog: Backlog,
}

#[derive(Serialize)]
struct Session {
    client_id: String,
    user: Option<String>,
    connected: bool,
    persistent: bool,
    away_seconds: Option<f64>,
    expires_in_seconds: Option<f64>,
    subscriptions: u64,
    filters: Vec<Subscription>,
    inflight: u64,
    backlog: Backlog,
}

#[derive(Serialize)]
struct Subscription {
    filter: String,
    qos: u8,
}

#[derive(Serialize)]
struct Group {
    filter: String,
    members_connected: u64,
    backlog: Backlog,
}

pub(super) async fn list_clients(
    State(engine): State<Engine>,
    query: Parameters<ByClient>,
) -> Reply {
    let Query(ByClient { client_id, prefix, from, limit }) = query?;
    await_count(&engine).await?;
    let page = Page::gather(&engine, from, limit, |admin, cursor, count| match &client_id {
        Some(id) => with_client_id(admin, id, cursor, count, |admin, name| {
            admin.client(name).map(|client| Client::new(admin, client))
        }),
        None => described(admin.clients(&prefix, cursor, count), |own| Client::new(admin, own)),
    });
    Ok(reply::json(&page.await?))
}

pub(super) async fn list(State(engine): State<Engine>, query: Parameters<ByClient>) -> Reply {
    let Query(ByClient { client_id, prefix, from, limit }) = query?;
    await_count(&engine).await?;
    let page = Page::gather(&engine, from, limit, |admin, cursor, count| match &client_id {
        Some(id) => with_client_id(admin, id, cursor, count, |admin, name| {
            admin.session(name).map(|session| Session::new(admin, session))
        }),
        None => described(admin.sessions(&prefix, cursor, count), |own| Session::new(admin, own)),
    });
    Ok(reply::json(&page.await?))
}

pub(super) async fn list_subscriptions(
    State(engine): State<Engine>,
    query: Parameters<OfClient>,
) -> Reply {
    let Query(OfClient { client_id, user, from, limit }) = query?;
    let name = SessionName { client_id: &client_id, user: user.as_deref() };
    super::admin(&engine, |admin| check_is_one(admin, name).map(|()| admin.session(name)))??
        .ok_or_else(|| no_session(&client_id))?;
    let page = Page::gather(&engine, from, limit, |admin, cursor, count| {
        subscriptions(admin, name, cursor, count)
    });
    Ok(reply::json(&page.await?))
}

pub(super) async fn list_groups(State(engine): State<Engine>, query: Parameters<Paging>) -> Reply {
    let Query(Paging { from, limit }) = query?;
    await_count(&engine).await?;
    let page = Page::gather(&engine, from, limit, |admin, cursor, count| {
        described(admin.groups(cursor, count), |group| Group {
            filter: group.filter.as_str().into(),
            members_connected: group.members_connected,
            backlog: group.backlog.into(),
        })
    });
    Ok(reply::json(&page.await?))
}

/// What goes if a session ends now.
pub(super) async fn show_loss(
    State(engine): State<Engine>,
    Arguments(Whom { client_id, user }): Arguments<Whom>,
) -> Reply {
    await_count(&engine).await?;
    let name = SessionName { client_id: &client_id, user: user.as_deref() };
    let loss = super::admin(&engine, |admin| {
        check_is_one(admin, name).map(|()| admin.session_loss(name))
    })??;
    let admin::Loss { messages, groups, follows_disconnect, .. } =
        loss.ok_or_else(|| no_session(&client_id))?;
    Ok(reply::json(&Loss { messages, groups, follows_disconnect }))
}

pub(super) async fn disconnect(
    State(engine): State<Engine>,
    Arguments(Ending { client_id, user, max_groups }): Arguments<Ending>,
) -> Reply {
    let name = SessionName { client_id: &client_id, user: user.as_deref() };
    let receipt = super::admin(&engine, |admin| {
        check_is_one(admin, name)?;
        let loss = admin.session_loss(name).filter(|loss| loss.follows_disconnect);
        spare_bridges(admin, name)
            .and(spare_groups(loss, max_groups))
            .map(|()| admin.disconnect(name))
    })??;
    let absent = || Refusal::not_found(format!("no client {client_id:?} is connected"));
    engine.durable(receipt.ok_or_else(absent)?).await?;
    Ok(reply::json(&json!({ "disconnected": 1 })))
}

pub(super) async fn drop_session(
    State(engine): State<Engine>,
    Arguments(Ending { client_id, user, max_groups }): Arguments<Ending>,
) -> Reply {
    let name = SessionName { client_id: &client_id, user: user.as_deref() };
    let receipt = super::admin(&engine, |admin| {
        check_is_one(admin, name)?;
        spare_bridges(admin, name)
            .and(spare_groups(admin.session_loss(name), max_groups))
            .map(|()| admin.drop_session(name))
    })??;
    engine.durable(receipt.ok_or_else(|| no_session(&client_id))?).await?;
    Ok(reply::json(&json!({ "dropped": 1 })))
}

/// A page of what `describe` makes of each user's session under one client id.
fn with_client_id<T>(
    admin: &mut Admin<'_>,
    client_id: &str,
    cursor: u64,
    count: usize,
    mut describe: impl FnMut(&mut Admin<'_>, SessionName<'_>) -> Option<T>,
) -> (Vec<T>, Option<u64>) {
    let users = admin.users_of(client_id);
    let page = users.iter().skip(cursor.try_into().unwrap_or(usize::MAX)).take(count);
    let items =
        page.filter_map(|user| describe(admin, SessionName::exact(client_id, user.as_deref())));
    let next = cursor.saturating_add(count as u64);
    (items.collect(), (next < users.len() as u64).then_some(next))
}

/// A client id alone names a session only while one user has it.
fn check_is_one(admin: &Admin<'_>, name: SessionName<'_>) -> Result<(), Refusal> {
    let count = if name.user.is_none() { admin.users_of(name.client_id).len() } else { 1 };
    if count > 1 {
        let cause = format!(
            "{count} users have a session {:?}; name the user too, or an empty one for an \
             anonymous client",
            name.client_id
        );
        return Err(Refusal::new(StatusCode::CONFLICT, cause));
    }
    Ok(())
}

/// A running bridge's backlog is what it is there to keep.
fn spare_bridges(admin: &mut Admin<'_>, name: SessionName<'_>) -> Result<(), Refusal> {
    if admin.session(name).is_some_and(|session| session.is_bridge && session.is_connected) {
        let cause = "that is a running bridge; take it out of the configuration first";
        return Err(Refusal::new(StatusCode::CONFLICT, cause));
    }
    Ok(())
}

/// A session becomes a group's last member when the others leave, perhaps after a confirmation.
fn spare_groups(loss: Option<admin::Loss>, max_groups: Option<u64>) -> Result<(), Refusal> {
    match loss.zip(max_groups) {
        Some((admin::Loss { groups, .. }, max)) if groups > max => {
            let cause = format!(
                "more shared groups would end with it than were confirmed ({groups}, not {max}); \
                 nothing was changed"
            );
            Err(Refusal::new(StatusCode::CONFLICT, cause))
        }
        _ => Ok(()),
    }
}

fn no_session(client_id: &str) -> Refusal {
    Refusal::not_found(format!("there is no session {client_id:?}"))
}

fn subscriptions(
    admin: &mut Admin<'_>,
    name: SessionName<'_>,
    cursor: u64,
    count: usize,
) -> (Vec<Subscription>, Option<u64>) {
    let describe = |own: admin::Subscription| Subscription {
        filter: own.filter.as_str().into(),
        qos: own.options.qos as u8,
    };
    let listing = admin.subscriptions(name, cursor, count);
    listing.map(|listing| described(listing, describe)).unwrap_or_default()
}

impl Client {
    fn new(admin: &mut Admin<'_>, client: admin::Client) -> Self {
        let session = admin.session(SessionName::exact(&client.client_id, client.user.as_deref()));
        Self {
            client_id: client.client_id.to_string(),
            user: client.user.as_deref().map(Into::into),
            address: client.address,
            protocol: protocol_name(client.version),
            connected_seconds: seconds_since(client.connected_at),
            keep_alive_seconds: client.keep_alive.unwrap_or_default().as_secs(),
            persistent: client.is_persistent,
            subscriptions: client.subscriptions,
            inflight: client.in_flight,
            pending_bytes: client.pending_bytes,
            dropped: client.dropped,
            backlog: session.map(|session| session.backlog).unwrap_or_default().into(),
        }
    }
}

impl Session {
    fn new(admin: &mut Admin<'_>, session: admin::Session) -> Self {
        let name = SessionName::exact(&session.client_id, session.user.as_deref());
        Self {
            client_id: session.client_id.to_string(),
            user: session.user.as_deref().map(Into::into),
            connected: session.is_connected,
            persistent: session.is_persistent,
            away_seconds: session.disconnected_at.map(seconds_since),
            expires_in_seconds: session.expires_at.map(seconds_until),
            subscriptions: session.subscriptions,
            filters: subscriptions(admin, name, 0, FIRST_FILTERS).0,
            inflight: session.backlog.in_flight,
            backlog: session.backlog.into(),
        }
    }
}

impl Weighty for Client {
    fn text_bytes(&self) -> usize {
        self.client_id.len() + self.user.as_ref().map_or(0, String::len)
    }
}

impl Weighty for Session {
    fn text_bytes(&self) -> usize {
        let filters: usize = self.filters.iter().map(Weighty::text_bytes).sum();
        self.client_id.len() + self.user.as_ref().map_or(0, String::len) + filters
    }
}

impl Weighty for Subscription {
    fn text_bytes(&self) -> usize {
        self.filter.len()
    }
}

impl Weighty for Group {
    fn text_bytes(&self) -> usize {
        self.filter.len()
    }
}
