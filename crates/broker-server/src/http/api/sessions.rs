//! Clients, their sessions and their subscriptions.

mod matching;

use std::net::SocketAddr;

use axum::extract::{Query, State};
use broker_core::admin::{self, Admin, SessionName};
use broker_runtime::engine::{Engine, blocking};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::backlogs::{Backlog, await_count, await_full_count};
use super::page::{Found, Limit, Page, TextSize, map_listing};
use super::schemas::Protocol;
use super::search::{self, Ranking};
use super::{Parameters, protocol_name, seconds_since, seconds_until};
use crate::http::body::Arguments;
use crate::http::reply::{Json, Refusal, Reply};

/// How many of its subscriptions are shown with a session.
const FIRST_FILTERS: usize = 10;

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ClientQuery {
    /// Only those with this client id.
    client_id: Option<String>,
    /// Only those whose client id starts with this.
    prefix: String,
    /// Only those whose client id or user contains this in any case, or is matched by it as a topic
    /// filter, and those with a subscription to exactly this filter, if it has a `/`, `+` or `#`.
    /// They come sorted, with an exact match first. Bridges are left out.
    search: Option<String>,
    /// The previous page's `next`.
    #[param(value_type = String)]
    from: u64,
    /// The most items in a page.
    #[param(inline)]
    limit: Limit,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct SubscriptionQuery {
    /// The session's client id.
    client_id: String,
    /// The session's user, if several have that client id. Empty for an anonymous client.
    user: Option<String>,
    /// The previous page's `next`.
    #[serde(default)]
    #[param(value_type = String)]
    from: u64,
    /// The most items in a page.
    #[serde(default)]
    #[param(inline)]
    limit: Limit,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ClientId {
    client_id: String,
    /// The session's user, if several have that client id. Empty for an anonymous client.
    user: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Ending {
    client_id: String,
    /// The session's user, if several have that client id. Empty for an anonymous client.
    user: Option<String>,
    /// 409 if more shared groups than this would end with the session.
    max_groups: Option<u64>,
}

/// What would be lost with the session.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Loss {
    /// Messages waiting or in flight, for the session and for `groups`.
    pub messages: u64,
    /// Shared groups whose last member it is.
    pub groups: u64,
    /// Whether a disconnect is enough to end the session.
    pub follows_disconnect: bool,
}

/// An open MQTT connection.
#[derive(Serialize, ToSchema)]
pub(super) struct Client {
    client_id: String,
    #[schema(required)]
    user: Option<String>,
    /// Null for a client inside the broker's process.
    #[schema(required, value_type = Option<String>)]
    address: Option<SocketAddr>,
    #[schema(value_type = Protocol)]
    protocol: String,
    connected_seconds: f64,
    keep_alive_seconds: u64,
    persistent: bool,
    subscriptions: u64,
    /// Deliveries that it has not finished acknowledging.
    inflight: u64,
    /// Output that waits in memory for its socket.
    pending_bytes: u64,
    /// Deliveries given up on this connection.
    dropped: u64,
    backlog: Backlog,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Session {
    client_id: String,
    #[schema(required)]
    user: Option<String>,
    connected: bool,
    persistent: bool,
    #[schema(required)]
    away_seconds: Option<f64>,
    /// Null while it is connected, or if it never expires.
    #[schema(required)]
    expires_in_seconds: Option<f64>,
    subscriptions: u64,
    /// Its first 10 subscriptions at most.
    filters: Vec<Subscription>,
    inflight: u64,
    /// Whether a replay or a rewind has yet to send it messages, which `backlog` does not count.
    replaying: bool,
    backlog: Backlog,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Subscription {
    filter: String,
    qos: u8,
    /// The position that it asked to be replayed from, if any.
    #[schema(required)]
    replay_from: Option<String>,
    /// The offset that its replay has reached. Null unless that is under way.
    #[schema(required)]
    replay_offset: Option<u64>,
}

/// How many connections were closed.
#[derive(Serialize, ToSchema)]
pub(super) struct Disconnected {
    disconnected: u64,
}

/// How many sessions were dropped.
#[derive(Serialize, ToSchema)]
pub(super) struct Dropped {
    dropped: u64,
}

/// Open connections
#[utoipa::path(
    get, path = "/api/v1/clients", operation_id = "listClients",
    params(ClientQuery), responses(Found<Client>)
)]
pub(super) async fn list_clients(
    State(engine): State<Engine>,
    query: Parameters<ClientQuery>,
) -> Reply<Found<Client>> {
    let Query(ClientQuery { client_id, prefix, search, from, limit }) = query?;
    let search = search::from_query(search, client_id.is_some() || !prefix.is_empty())?;
    await_count(&engine).await?;
    if let Some(search) = search {
        return blocking(move || {
            let is_connected = |session: &admin::Session| session.is_connected;
            let ranked = matching::rank(&engine, &search, Ranking::new(from, limit), is_connected)?;
            Ok(Found::describe(&engine, &ranked, |admin, (id, user)| {
                Client::find(admin, SessionName::exact(id, user.as_deref()))
            })?)
        })
        .await;
    }
    let page = Page::gather(&engine, from, limit, |admin, cursor, count| match &client_id {
        Some(id) => with_client_id(admin, id, cursor, count, Client::find),
        None => {
            map_listing(admin.clients(&prefix, cursor, count), |client| Client::new(admin, client))
        }
    });
    Ok(page.await?.into())
}

/// Sessions, connected or not
#[utoipa::path(
    get, path = "/api/v1/sessions", operation_id = "listSessions",
    params(ClientQuery), responses(Found<Session>)
)]
pub(super) async fn list(
    State(engine): State<Engine>,
    query: Parameters<ClientQuery>,
) -> Reply<Found<Session>> {
    let Query(ClientQuery { client_id, prefix, search, from, limit }) = query?;
    let search = search::from_query(search, client_id.is_some() || !prefix.is_empty())?;
    await_count(&engine).await?;
    if let Some(search) = search {
        return blocking(move || {
            let ranked = matching::rank(&engine, &search, Ranking::new(from, limit), |_| true)?;
            Ok(Found::describe(&engine, &ranked, |admin, (id, user)| {
                Session::find(admin, SessionName::exact(id, user.as_deref()))
            })?)
        })
        .await;
    }
    let page = Page::gather(&engine, from, limit, |admin, cursor, count| match &client_id {
        Some(id) => with_client_id(admin, id, cursor, count, Session::find),
        None => map_listing(admin.sessions(&prefix, cursor, count), |session| {
            Session::new(admin, session)
        }),
    });
    Ok(page.await?.into())
}

/// A session's subscriptions
#[utoipa::path(
    get, path = "/api/v1/subscriptions", operation_id = "listSubscriptions",
    params(SubscriptionQuery), responses(Page<Subscription>)
)]
pub(super) async fn list_subscriptions(
    State(engine): State<Engine>,
    query: Parameters<SubscriptionQuery>,
) -> Reply<Page<Subscription>> {
    let Query(SubscriptionQuery { client_id, user, from, limit }) = query?;
    let name = SessionName { client_id: &client_id, user: user.as_deref() };
    with_session(&engine, name, |admin| admin.session(name).ok_or_else(|| no_session(name)))?;
    let page = Page::gather(&engine, from, limit, |admin, cursor, count| {
        subscriptions(admin, name, cursor, count)
    });
    Ok(page.await?)
}

/// What would be lost if a session ended now
///
/// This changes nothing.
#[utoipa::path(
    post, path = "/api/v1/sessions/loss", operation_id = "showLoss",
    request_body = ClientId, responses(Json<Loss>)
)]
pub(super) async fn show_loss(
    State(engine): State<Engine>,
    Arguments(ClientId { client_id, user }): Arguments<ClientId>,
) -> Reply<Json<Loss>> {
    await_full_count(&engine).await?;
    let name = SessionName { client_id: &client_id, user: user.as_deref() };
    let admin::Loss { messages, groups, follows_disconnect, .. } =
        with_session(&engine, name, |admin| {
            admin.session_loss(name).ok_or_else(|| no_session(name))
        })?;
    Ok(Json(Loss { messages, groups, follows_disconnect }))
}

/// Close a client's connection
///
/// As if its link had failed: a persistent session stays, and its will is published.
#[utoipa::path(
    post, path = "/api/v1/clients/disconnect", operation_id = "disconnectClient",
    request_body = Ending, responses(Json<Disconnected>)
)]
pub(super) async fn disconnect(
    State(engine): State<Engine>,
    Arguments(Ending { client_id, user, max_groups }): Arguments<Ending>,
) -> Reply<Json<Disconnected>> {
    let name = SessionName { client_id: &client_id, user: user.as_deref() };
    let absent = || Refusal::not_found(format!("no client {client_id:?} is connected"));
    let receipt = with_session(&engine, name, |admin| {
        check_not_bridge(admin, name)?;
        check_max_groups(
            admin.session_loss(name).filter(|loss| loss.follows_disconnect),
            max_groups,
        )?;
        admin.disconnect(name).ok_or_else(absent)
    })?;
    engine.durable(receipt).await?;
    Ok(Json(Disconnected { disconnected: 1 }))
}

/// End a session, and drop all that waits for it
#[utoipa::path(
    post, path = "/api/v1/sessions/drop", operation_id = "dropSession",
    request_body = Ending, responses(Json<Dropped>)
)]
pub(super) async fn drop_session(
    State(engine): State<Engine>,
    Arguments(Ending { client_id, user, max_groups }): Arguments<Ending>,
) -> Reply<Json<Dropped>> {
    let name = SessionName { client_id: &client_id, user: user.as_deref() };
    let receipt = with_session(&engine, name, |admin| {
        check_not_bridge(admin, name)?;
        check_max_groups(admin.session_loss(name), max_groups)?;
        admin.drop_session(name).ok_or_else(|| no_session(name))
    })?;
    engine.durable(receipt).await?;
    Ok(Json(Dropped { dropped: 1 }))
}

/// Pages through the sessions that different users have under one client id.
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

/// Runs `action` under the core's lock, unless `name` has no user and several have its client id.
pub(super) fn with_session<T>(
    engine: &Engine,
    SessionName { client_id, user }: SessionName<'_>,
    action: impl FnOnce(&mut Admin<'_>) -> Reply<T>,
) -> Reply<T> {
    super::admin(engine, |admin| match admin.users_of(client_id).len() {
        count @ 2.. if user.is_none() => Err(Refusal::conflict(format!(
            "{count} users have a session {client_id:?}; name one with `user` or --user, which is \
             empty for an anonymous client"
        ))),
        _ => action(admin),
    })?
}

/// Refuses to end a running bridge's session, which holds the bridge's backlog.
fn check_not_bridge(admin: &mut Admin<'_>, name: SessionName<'_>) -> Result<(), Refusal> {
    if admin.session(name).is_some_and(|session| session.is_bridge && session.is_connected) {
        let cause = "that is a running bridge; take it out of the configuration first";
        return Err(Refusal::conflict(cause));
    }
    Ok(())
}

/// Refuses if more groups would end than the operator confirmed. Other members may have left since.
fn check_max_groups(loss: Option<admin::Loss>, max_groups: Option<u64>) -> Result<(), Refusal> {
    match loss.zip(max_groups) {
        Some((admin::Loss { groups, .. }, max)) if groups > max => Err(Refusal::conflict(format!(
            "more shared groups would end with it than were confirmed ({groups}, not {max}); \
             nothing was changed"
        ))),
        _ => Ok(()),
    }
}

pub(super) fn no_session(SessionName { client_id, user }: SessionName<'_>) -> Refusal {
    let whose = user.map(|user| format!(" of the user {user:?}")).unwrap_or_default();
    Refusal::not_found(format!("there is no session {client_id:?}{whose}"))
}

fn subscriptions(
    admin: &mut Admin<'_>,
    name: SessionName<'_>,
    cursor: u64,
    count: usize,
) -> (Vec<Subscription>, Option<u64>) {
    let describe = |subscription: admin::Subscription| Subscription {
        filter: subscription.filter.as_str().into(),
        qos: subscription.options.qos as u8,
        replay_from: subscription.replay_from.map(|position| position.to_string()),
        replay_offset: subscription.replay_offset,
    };
    let listing = admin.subscriptions(name, cursor, count);
    listing.map(|listing| map_listing(listing, describe)).unwrap_or_default()
}

impl Client {
    fn find(admin: &mut Admin<'_>, name: SessionName<'_>) -> Option<Self> {
        admin.client(name).map(|client| Self::new(admin, client))
    }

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
    fn find(admin: &mut Admin<'_>, name: SessionName<'_>) -> Option<Self> {
        admin.session(name).map(|session| Self::new(admin, session))
    }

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
            replaying: session.is_replaying,
            backlog: session.backlog.into(),
        }
    }
}

impl TextSize for Client {
    fn text_bytes(&self) -> usize {
        self.client_id.len() + self.user.as_ref().map_or(0, String::len)
    }
}

impl TextSize for Session {
    fn text_bytes(&self) -> usize {
        let filters: usize = self.filters.iter().map(TextSize::text_bytes).sum();
        self.client_id.len() + self.user.as_ref().map_or(0, String::len) + filters
    }
}

impl TextSize for Subscription {
    fn text_bytes(&self) -> usize {
        self.filter.len()
    }
}
