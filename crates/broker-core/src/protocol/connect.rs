//! CONNECT: taking over, resuming or starting a session.

use std::num::NonZeroU32;
use std::sync::Arc;

use mqtt_codec::{
    Ack, ConnAck, Connect, MAX_REMAINING_BYTES, Packet, PropertiesBuf, Property, ReasonCode,
    Version,
};

use super::close::{Cause, close, end_session};
use super::{Client, Violation, acknowledge, backlog, publish};
use crate::Settings;
use crate::access::{Login, Owner, Refusal};
use crate::connection::{ConnectionId, Peer, Phase, Terms};
use crate::journal::Gate;
use crate::session::{NEVER_EXPIRES, Presence, Session, SessionChange, SessionId, Stage};
use crate::state::State;
use crate::will::{Will, WillChange};

/// A CONNACK without its properties, which are too few to need a longer length.
const CONNACK_BYTES: usize = 5;
/// About what a persistent session takes in the store, besides its name and subscriptions.
const SESSION_BYTES: usize = 128;
/// A will up to this size is stored even in a full store, so that its client can come to drain it.
const SMALL_WILL_BYTES: usize = 1024;

pub(super) fn handle(
    state: &mut State,
    connection: ConnectionId,
    connect: &Connect<'_>,
) -> Result<(), Violation> {
    let terms = Terms::new(connect, &state.connections[connection].login, &state.settings);
    state.connections[connection].terms = terms;
    let owner = admit(state, connection, connect)?;
    check(connect, &state.settings)?;
    let assigned = connect.client_id.is_empty().then(|| assign_client_id(state));
    let client_id = assigned.as_deref().unwrap_or(connect.client_id);
    let expiry_secs = session_expiry_secs(connect);
    let properties = connack_properties(&state.settings, expiry_secs, assigned.as_deref());
    let properties = properties.as_properties();
    if !terms.accepts(CONNACK_BYTES + properties.as_bytes().len()) {
        return Err(Violation::NoRoomForConnAck);
    }

    let will = connect.will.as_ref().map(|will| Will::new(will, owner.clone()));
    if let Some(will) = &will {
        admit_will(state, client_id, will, connect.clean_start)?;
    }
    let is_new = expiry_secs > 0 && state.sessions.find(client_id).is_none();
    if is_new && !state.capacity.admit(&state.journal, SESSION_BYTES + 2 * client_id.len()) {
        return Err(Violation::StorageFull);
    }

    let first_record = state.journal.next_offset();
    let resumed = claim(state, client_id, &owner, connect.clean_start);
    let session = resumed.unwrap_or_else(|| {
        state.sessions.open(&mut state.journal, client_id.into(), owner.clone(), expiry_secs > 0)
    });
    state.sessions[session].pass_to(&mut state.journal, owner.clone());
    state.connections[connection].rights = state.rules.rights(&owner, client_id);
    let client = Client { connection, session };
    attach(state, client, expiry_secs);
    // A client that returns in time is not announced as gone [MQTT5-3.1.3-9].
    match will {
        Some(will) => {
            state.wills.change(&mut state.journal, client_id, WillChange::Set(Arc::new(will)))
        }
        None => publish::withdraw_will(state, client_id),
    }

    let has_recorded = state.journal.next_offset() > first_record;
    let gate =
        if has_recorded { state.journal.gate() } else { state.sessions.ending_gate(client_id) };
    let session_present = resumed.is_some();
    let connack = ConnAck { session_present, reason: ReasonCode::SUCCESS, properties };
    acknowledge::send(state, client, gate, &Packet::ConnAck(connack));
    let peer = Peer(state.connections[connection].peer);
    let user = owner.user().map(tracing::field::debug);
    tracing::info!(%peer, ?client_id, user, version = %terms.version, session_present, "connected");

    resend_pubrels(state, client);
    backlog::pump(state, connection);
    Ok(())
}

/// Returns whose the session will be. It comes first, so that a stranger learns and changes nothing.
fn admit(
    state: &mut State,
    connection: ConnectionId,
    connect: &Connect<'_>,
) -> Result<Owner, Violation> {
    let (login, client_id) = (&state.connections[connection].login, connect.client_id);
    let session = state.sessions.find(client_id).map(|id| &state.sessions[id].owner);
    // After a restart a will may be all that is left of a client.
    let owner = session.or(state.wills.get(client_id).map(|will| &will.owner));
    let violation = match login {
        // It says nothing about the client, and a whole fleet gets it at once: it earns no line.
        Login::Refused(Refusal::Unavailable) => return Err(Violation::Login(Refusal::Unavailable)),
        Login::Refused(refusal) => Violation::Login(*refusal),
        _ if owner.is_some_and(|owner| !login.may_claim(owner)) => Violation::AnothersSession,
        _ => return Ok(login.owner(connect.username)),
    };
    state.stats.logins_refused += 1;
    let (peer, user) = (Peer(state.connections[connection].peer), connect.username);
    let user = user.map(tracing::field::debug);
    tracing::warn!(%peer, ?client_id, user, cause = %violation, "refusing a login");
    Err(violation)
}

fn check(connect: &Connect<'_>, settings: &Settings) -> Result<(), Violation> {
    let can_assign_id = match connect.version {
        Version::V3_1 => false,
        // [MQTT-3.1.3-8]
        Version::V3_1_1 => connect.clean_start,
        _ => true,
    };
    if connect.client_id.is_empty() && !can_assign_id {
        Err(Violation::EmptyClientId)
    } else if connect
        .properties
        .iter()
        .any(|found| matches!(found, Property::AuthenticationMethod(_)))
    {
        // [MQTT5-4.12.0-1]
        Err(Violation::AuthenticationMethod)
    } else if connect.will.is_some_and(|will| settings.is_too_deep(will.topic.as_str())) {
        Err(Violation::TooManyLevels)
    } else {
        Ok(())
    }
}

/// A large will needs room. It may borrow only if its client resumes a subscription, whose backlog
/// may be what fills the store. A refused publisher comes back again and again, and would spend it all.
fn admit_will(
    state: &mut State,
    client_id: &str,
    will: &Will,
    clean_start: bool,
) -> Result<(), Violation> {
    let State { capacity, journal, sessions, clock, .. } = state;
    let names_bytes = client_id.len() + will.owner.user().map_or(0, str::len);
    let bytes = names_bytes + will.message(clock.now()).len_bytes();
    let subscribes = |own: &Session| own.is_persistent() && own.subscriptions().len() > 0;
    let may_borrow =
        || !clean_start && sessions.find(client_id).is_some_and(|id| subscribes(&sessions[id]));
    let fits = bytes <= SMALL_WILL_BYTES
        || capacity.has_room(journal, bytes)
        || (may_borrow() && capacity.admit(journal, bytes));
    if fits { Ok(()) } else { Err(Violation::NoRoomForWill) }
}

/// An id that no session or will has [MQTT5-3.2.2-16]. The time keeps apart those of different runs.
fn assign_client_id(state: &mut State) -> String {
    loop {
        let id = format!("auto{:x}n{:x}", state.clock.now().0, state.sessions.next_serial());
        if state.sessions.find(&id).is_none() && state.wills.get(&id).is_none() {
            return id;
        }
    }
}

fn session_expiry_secs(connect: &Connect<'_>) -> u32 {
    if connect.version != Version::V5 {
        return if connect.clean_start { 0 } else { NEVER_EXPIRES };
    }
    asked_expiry_secs(connect.properties).unwrap_or(0)
}

pub(super) fn asked_expiry_secs(properties: mqtt_codec::Properties<'_>) -> Option<u32> {
    properties.iter().find_map(|property| match property {
        Property::SessionExpiryInterval(secs) => Some(secs),
        _ => None,
    })
}

fn connack_properties(
    settings: &Settings,
    expiry_secs: u32,
    assigned: Option<&str>,
) -> PropertiesBuf {
    // The setting bounds the remaining length, and the property the whole packet.
    let remaining_bytes = settings.max_packet_bytes.clamp(1, MAX_REMAINING_BYTES) as u32;
    let header_bytes = 2 + remaining_bytes.ilog(128);
    let cap_secs = settings.session_expiry_secs();
    let properties = [
        Some(Property::ReceiveMaximum(settings.receive_maximum)),
        NonZeroU32::new(header_bytes + remaining_bytes).map(Property::MaximumPacketSize),
        Some(Property::TopicAliasMaximum(settings.topic_alias_maximum)),
        cap_secs.filter(|cap| *cap < expiry_secs).map(Property::SessionExpiryInterval),
        assigned.map(Property::AssignedClientIdentifier),
    ];
    let mut list = PropertiesBuf::new();
    for property in properties.into_iter().flatten() {
        list.push(property).expect("the broker's own properties are in range");
    }
    list
}

/// Frees `client_id` for a new connection, and returns the session to resume if there is one.
fn claim(
    state: &mut State,
    client_id: &str,
    owner: &Owner,
    clean_start: bool,
) -> Option<SessionId> {
    // [MQTT-3.1.4-2] [MQTT5-3.1.4-3]
    if let Some(old) = state.sessions[state.sessions.find(client_id)?].connection {
        close(state, old, Cause::TakenOver);
    }
    let session = state.sessions.find(client_id)?;
    let has_expired = state.sessions[session].has_expired(state.clock.now());
    // What a client has subscribed to under a bridge's name must not go over the link.
    let is_squatted = *owner == Owner::Bridge && state.sessions[session].owner != Owner::Bridge;
    if clean_start || has_expired || is_squatted {
        state.stats.sessions_expired += u64::from(has_expired);
        end_session(state, session);
        return None;
    }
    Some(session)
}

fn attach(state: &mut State, client: Client, expiry_secs: u32) {
    let State { connections, sessions, journal, router, stats, .. } = state;
    let session = &mut sessions[client.session];
    session.connection = Some(client.connection);
    session.change(journal, SessionChange::Presence(Presence { expiry_secs, closed_at: None }));
    session.reserve_sequences(journal);
    for (_, subscription) in session.subscriptions().iter() {
        router.attach(client.connection, client.session, subscription);
    }
    sessions.schedule_expiry(client.session, None);

    let connection = &mut connections[client.connection];
    connection.phase = Phase::Open(client.session);
    let deadline = connection.terms.max_silence().map(|silence| state.clock.now().after(silence));
    connections.set_deadline(client.connection, deadline);
    stats.logins_accepted += 1;
    stats.clients_connected += 1;
    stats.clients_maximum = stats.clients_maximum.max(stats.clients_connected);
}

/// [MQTT-4.4.0-1]. The PUBLISH packets follow once they have been read from the log.
fn resend_pubrels(state: &mut State, client: Client) {
    let mut writer = state.connections.writer(client.connection, &mut state.stats);
    for delivery in state.sessions[client.session].inflight.iter() {
        if delivery.stage == Stage::Released {
            // The CONNACK before it already waits for all that an acknowledgement must.
            writer.reply(Gate::OPEN, &Packet::PubRel(Ack::new(delivery.sequence.packet_id())));
        }
    }
}
