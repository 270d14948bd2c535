//! Clients, their sessions and their subscriptions.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use mqtt_codec::{FilterBuf, SubscribeOptions, Version};
use segment_store::QueueId;

use super::backlog::Backlog;
use crate::access::{ClientKey, Owner};
use crate::connection::{Connection, Phase};
use crate::delivery::Sessions;
use crate::ids::SessionId;
use crate::log::Replay;
use crate::mqtt::State;
use crate::position::Position;
use crate::subscription::Purpose;
use crate::time::Clock;

/// Names a session. Each user has separate client ids, so several sessions may share one id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(clippy::exhaustive_structs, reason = "callers write it as a literal")]
pub struct SessionName<'a> {
    /// The client id.
    pub client_id: &'a str,
    /// The user, or `Some("")` for a session without one. `None` matches any user.
    pub user: Option<&'a str>,
}

impl<'a> From<&'a str> for SessionName<'a> {
    fn from(client_id: &'a str) -> Self {
        Self { client_id, user: None }
    }
}

impl<'a> SessionName<'a> {
    /// Names exactly the session that a listing shows with this client id and user.
    pub fn exact(client_id: &'a str, user: Option<&'a str>) -> Self {
        Self { client_id, user: Some(user.unwrap_or_default()) }
    }

    pub(super) fn find(self, sessions: &Sessions) -> Option<SessionId> {
        let of = |owner| sessions.find(&ClientKey { client_id: self.client_id.into(), owner });
        match self.user {
            None => of(Owner::Bridge).or_else(|| sessions.with_client_id(self.client_id).next()),
            Some("") => [Owner::Bridge, Owner::Anybody, Owner::Program, Owner::User("".into())]
                .into_iter()
                .find_map(of),
            Some(user) => of(Owner::User(user.into())),
        }
    }
}

/// A client that is connected.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Client {
    /// The client id, chosen by the client or assigned.
    pub client_id: Arc<str>,
    /// The user, or `None` for an anonymous client.
    pub user: Option<Arc<str>>,
    /// The remote address, or `None` for a client in this process.
    pub address: Option<SocketAddr>,
    /// The MQTT version.
    pub version: Version,
    /// When the connection was opened.
    pub connected_at: SystemTime,
    /// The keep-alive, or `None` if the client may stay silent for ever.
    pub keep_alive: Option<Duration>,
    /// Whether the client's session is stored in the log.
    pub is_persistent: bool,
    /// How many subscriptions the client has.
    pub subscriptions: u64,
    /// QoS 1 and 2 deliveries that the client has not finished acknowledging.
    pub in_flight: u64,
    /// Bytes of output that wait in memory for the client.
    pub pending_bytes: u64,
    /// QoS 0 messages dropped on this connection because the client was too slow.
    pub dropped: u64,
}

/// What the broker remembers of a client, connected or not.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Session {
    /// The client id.
    pub client_id: Arc<str>,
    /// The user that the session belongs to, if any.
    pub user: Option<Arc<str>>,
    /// Whether the client is connected.
    pub is_connected: bool,
    /// Whether the session is stored in the log.
    pub is_persistent: bool,
    /// Whether the session belongs to one of this broker's bridges.
    pub is_bridge: bool,
    /// When the client disconnected, or the restart time if the broker stopped first.
    pub disconnected_at: Option<SystemTime>,
    /// When the session will end, unless its client returns.
    pub expires_at: Option<SystemTime>,
    /// How many subscriptions the session has.
    pub subscriptions: u64,
    /// Whether a replay or a rewind has yet to send it messages, which `backlog` does not count.
    pub is_replaying: bool,
    /// The session's backlog, without those of its shared groups.
    pub backlog: Backlog,
}

/// One of a session's subscriptions.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Subscription {
    /// The topic filter.
    pub filter: FilterBuf,
    /// The QoS, and the MQTT 5 subscription options.
    pub options: SubscribeOptions,
    /// The subscription identifier, if any.
    pub id: Option<NonZeroU32>,
    /// The position that it asked to be replayed from, if any.
    pub replay_from: Option<Position>,
    /// The offset that its replay has reached, while that is under way.
    pub replay_offset: Option<u64>,
}

impl Client {
    /// Returns `None` unless the connection is open and its client id starts with `prefix`.
    pub(super) fn new(state: &State, connection: &Connection, prefix: &str) -> Option<Self> {
        let Phase::Open(id) = connection.phase else { return None };
        let session = &state.sessions[id];
        let keep_alive_secs = connection.negotiated.keep_alive_secs;
        session.client_id.starts_with(prefix).then(|| Self {
            client_id: session.client_id.clone(),
            user: session.user().map(Arc::from),
            address: connection.peer,
            version: connection.negotiated.version,
            connected_at: state.cx.clock.wall_at(connection.opened_at),
            keep_alive: (keep_alive_secs > 0).then(|| Duration::from_secs(keep_alive_secs.into())),
            is_persistent: session.is_persistent(),
            subscriptions: session.subscriptions().len() as u64,
            in_flight: session.inflight.len() as u64,
            pending_bytes: connection.outbox.bytes_in_memory() as u64,
            dropped: connection.dropped,
        })
    }
}

impl Session {
    pub(super) fn new(clock: &Clock, session: &crate::delivery::Session, backlog: Backlog) -> Self {
        Self {
            client_id: session.client_id.clone(),
            user: session.user().map(Arc::from),
            is_connected: session.connection.is_some(),
            is_persistent: session.is_persistent(),
            is_bridge: session.owner == Owner::Bridge,
            disconnected_at: session.presence().closed_at.map(|at| clock.wall_at(at)),
            expires_at: session.expires_at().map(|at| clock.wall_at(at)),
            subscriptions: session.subscriptions().len() as u64,
            is_replaying: !session.reader.replays().is_empty(),
            backlog,
        }
    }
}

impl Subscription {
    pub(super) fn new(stored: &crate::subscription::Subscription, replays: &[Replay]) -> Self {
        let queue = Some(QueueId::named(stored.filter.as_str()));
        let replay = replays.iter().find(|replay| replay.subscription == queue);
        Self {
            filter: stored.filter.clone(),
            options: stored.options,
            id: stored.id,
            replay_from: if let Purpose::Replay(from) = &stored.purpose {
                Some(**from)
            } else {
                None
            },
            replay_offset: replay.map(|replay| replay.range.start.get()),
        }
    }
}
