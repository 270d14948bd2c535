//! The end of a connection, and of a session.

use std::time::Duration;

use mqtt_codec::{ConnAck, Disconnect, Packet, PropertiesBuf, ReasonCode, Version};

use super::connect::asked_expiry_secs;
use super::violation::Violation;
use super::{State, events, publish, subscribe};
use crate::access::Login;
use crate::connection::{Connection, Connections, Peer, Phase};
use crate::context::Context;
use crate::delivery::{Client, Session};
use crate::event::{Detail, Why};
use crate::ids::{ConnectionId, SessionId};
use crate::log::{Gate, Presence, SessionChange, WillChange};

/// How long a closing connection has to write its queued output.
const LINGER: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("the client disconnected")]
    Disconnected { keeps_will: bool },
    #[error("the connection was lost")]
    Lost,
    #[error("the node that relayed the connection was lost")]
    RelayLost,
    #[error("no CONNECT came in time")]
    ConnectTimeout,
    #[error("the client was silent past its keep-alive")]
    KeepAliveTimeout,
    #[error("another connection took over the session")]
    TakenOver,
    #[error("the client's login is no longer valid")]
    Revoked,
    #[error("an administrator closed the connection")]
    Administrator,
    #[error("storage has room again: reconnect, and send again what was refused")]
    RoomReturned,
    #[error("a message that was being sent could not be read from the store to its end")]
    PayloadUnreadable,
    #[error("the broker is stopping")]
    Stopping,
    #[error(transparent)]
    Violation(Violation),
}

impl Cause {
    fn why(&self) -> Why {
        let code = match self {
            Self::Disconnected { .. } => "client_disconnected",
            Self::Lost => "connection_lost",
            Self::RelayLost => "relay_lost",
            Self::ConnectTimeout => "connect_timeout",
            Self::KeepAliveTimeout => "keep_alive_timeout",
            Self::TakenOver => "taken_over",
            Self::Revoked => "login_revoked",
            Self::Administrator => "administrator",
            Self::RoomReturned => "room_returned",
            Self::PayloadUnreadable => "damaged",
            Self::Stopping => "broker_stopping",
            Self::Violation(violation) => return violation.why(),
        };
        Why { code, text: self.to_string().into() }
    }

    fn reason(&self) -> Option<ReasonCode> {
        match self {
            Self::Disconnected { .. }
            | Self::Lost
            | Self::RelayLost
            | Self::ConnectTimeout
            | Self::PayloadUnreadable => None,
            Self::KeepAliveTimeout => Some(ReasonCode::KEEP_ALIVE_TIMEOUT),
            Self::TakenOver => Some(ReasonCode::SESSION_TAKEN_OVER),
            Self::Revoked => Some(ReasonCode::NOT_AUTHORIZED),
            Self::Administrator => Some(ReasonCode::ADMINISTRATIVE_ACTION),
            Self::RoomReturned => Some(ReasonCode::QUOTA_EXCEEDED),
            Self::Stopping => Some(ReasonCode::SERVER_SHUTTING_DOWN),
            Self::Violation(violation) => Some(violation.reason()),
        }
    }
}

pub(super) fn handle_disconnect(
    state: &mut State,
    client: Client,
    disconnect: &Disconnect<'_>,
) -> Result<(), Violation> {
    if let Some(expiry_secs) = asked_expiry_secs(disconnect.properties) {
        let session = &mut state.sessions[client.session];
        // MQTT 5.0, section 3.14.2.2.2.
        if expiry_secs > 0 && session.presence().expiry_secs == 0 {
            return Err(Violation::LateSessionExpiry);
        }
        let presence = Presence { expiry_secs, closed_at: None };
        session.change(&mut state.cx.journal, SessionChange::Presence(presence));
    }
    // [MQTT-3.14.4-3] [MQTT5-3.14.4-3]
    let keeps_will = disconnect.reason != ReasonCode::NORMAL_DISCONNECTION;
    close(state, client.connection, Cause::Disconnected { keeps_will });
    Ok(())
}

/// Stops handling a connection's packets. The driver still writes its queued output.
pub(crate) fn close(state: &mut State, id: ConnectionId, cause: Cause) {
    let connection = &mut state.connections[id];
    let session = match connection.phase {
        Phase::AwaitingConnect => None,
        Phase::Open(session) => Some(session),
        Phase::Closing | Phase::Abandoned => return,
    };
    connection.phase = Phase::Closing;
    state.connections.drop_deferred(id);
    log(&state.connections[id], session.map(|session| &state.sessions[session]), &cause);
    send_last_packet(&mut state.cx, &mut state.connections, id, session.is_some(), &cause);
    state.connections.set_deadline(id, Some(state.cx.clock.now().after(LINGER)));
    state.connections.mark_ready(id);
    state.connections.trace_note(id, format_args!("closed: {cause}"));

    let Some(session) = session else { return };
    let client = Client { connection: id, session };
    report(state, client, &cause);
    let affected = detach(state, client);
    // When the broker stops, the log keeps the connection as open, and recovery closes it.
    if !matches!(cause, Cause::Stopping) {
        leave(state, session, &cause);
    }
    affected.into_iter().for_each(|queue| state.group_reader().pump(queue));
}

fn report(state: &mut State, client: Client, cause: &Cause) {
    events::report_slowness(state, client);
    let session = &state.sessions[client.session];
    // The next start reports every client that the log shows as connected.
    let is_in_log = || session.is_persistent() || state.wills.get(&session.key()).is_some();
    if !(matches!(cause, Cause::Stopping) && is_in_log()) {
        events::report(state, client, Detail::Disconnected(cause.why()));
    }
}

fn log(connection: &Connection, session: Option<&Session>, cause: &Cause) {
    let peer = Peer(connection.peer);
    let client_id = session.map(|session| tracing::field::debug(&session.client_id));
    let user = session.and_then(Session::user).map(tracing::field::debug);
    let dropped = Some(connection.dropped).filter(|count| *count > 0);
    match cause {
        // The refusal has been logged already, with the user name that was tried.
        Cause::Violation(Violation::Login(_) | Violation::ReservedClientId) => {}
        Cause::Violation(_) | Cause::PayloadUnreadable => {
            tracing::warn!(%peer, client_id, user, dropped, %cause, "closed")
        }
        // A connection lost before CONNECT is often just a load balancer's health check.
        Cause::Lost if session.is_none() => tracing::debug!(%peer, %cause, "closed"),
        _ if matches!(connection.login, Login::Bridge(_)) => {}
        _ => tracing::info!(%peer, client_id, user, dropped, %cause, "closed"),
    }
}

fn send_last_packet(
    cx: &mut Context,
    connections: &mut Connections,
    id: ConnectionId,
    is_accepted: bool,
    cause: &Cause,
) {
    let Some(reason) = cause.reason() else { return };
    let negotiated = connections[id].negotiated;
    let is_explained = matches!(cause, Cause::Violation(_) | Cause::RoomReturned);
    let properties =
        if is_explained { negotiated.explain(&cause.to_string(), 0) } else { PropertiesBuf::new() };
    let (properties, is_v5) = (properties.as_properties(), negotiated.version == Version::V5);
    let packet = match cause {
        _ if is_accepted && is_v5 => Packet::Disconnect(Disconnect { reason, properties }),
        Cause::Violation(violation) if !is_accepted && (is_v5 || violation.has_return_code()) => {
            Packet::ConnAck(ConnAck { session_present: false, reason, properties })
        }
        _ => return,
    };
    connections.writer(id, &mut cx.stats).reply(Gate::OPEN, &packet);
}

/// Takes a session offline. Returns the groups that have lost it as a member or got messages back.
fn detach(state: &mut State, client: Client) -> Vec<segment_store::QueueId> {
    let State { cx: Context { journal, stats, .. }, sessions, router, groups, .. } = state;
    let session = &mut sessions[client.session];
    session.connection = None;
    session.reader.suspend(journal);
    for (_, subscription) in session.subscriptions().iter() {
        router.detach(client.connection, subscription);
    }
    let mut affected: Vec<_> = session.subscriptions().groups().collect();
    session.inflight.suspend(|queue, offset| {
        groups.take_back(queue, offset);
        affected.push(queue);
        stats.messages_inflight -= 1;
    });
    session.record_progress(journal);
    stats.clients_connected -= 1;
    affected
}

/// After a connection closes, starts its session's expiry and its will's delay.
fn leave(state: &mut State, id: SessionId, cause: &Cause) {
    let (now, session) = (state.cx.clock.now(), &mut state.sessions[id]);
    let (client, expiry_secs) = (session.key(), session.presence().expiry_secs);
    if expiry_secs == 0 {
        end_session(state, id);
    } else {
        let presence = Presence { expiry_secs, closed_at: Some(now) };
        session.change(&mut state.cx.journal, SessionChange::Presence(presence));
        state.sessions.schedule_expiry(id, state.cx.settings.session_expiry);
    }

    let Some(will) = state.wills.get(&client) else { return };
    let delay = Duration::from_secs(if expiry_secs == 0 { 0 } else { will.delay_secs.into() });
    let delay = match cause {
        Cause::Disconnected { keeps_will: false } => {
            let State { cx, sessions, wills, .. } = state;
            return publish::withdraw_will(cx, sessions, wills, &client);
        }
        // The client is not at fault and will be back, so its will waits for `will_grace`.
        Cause::RelayLost
        | Cause::RoomReturned
        | Cause::PayloadUnreadable
        | Cause::Violation(Violation::StorageFull) => delay.max(state.cx.settings.will_grace),
        _ => delay,
    };
    if delay.is_zero() {
        publish::publish_will(state, &client);
    } else {
        state.wills.change(&mut state.cx.journal, &client, WillChange::DueAt(now.after(delay)));
    }
}

/// Ends an offline session, and drops its backlog.
pub(crate) fn end_session(state: &mut State, id: SessionId) {
    let session = state.sessions.end(&mut state.cx.journal, id);
    if session.is_persistent() {
        state.cx.note_state_shrunk();
    }
    for (queue, subscription) in session.subscriptions().iter() {
        subscribe::release_backlog(&mut state.cx, &state.router, &session, queue);
        let feeds = session.subscriptions().narrowing(queue);
        subscribe::forget(state, id, subscription, feeds, session.is_persistent());
    }
    session.inflight.iter().for_each(|delivery| state.cx.note_delivered(delivery.source));
    state.cx.stats.messages_inflight -= session.inflight.len() as u64;
    // A group's next message may have been held for this member alone.
    session.subscriptions().groups().for_each(|queue| state.group_reader().pump(queue));
    // A will's delay ends with its session [MQTT5-3.1.2-8].
    if state.wills.is_delayed(&session.key()) {
        publish::publish_will(state, &session.key());
    }
}
