//! CONNECT: taking over, resuming or starting a session.

use std::num::NonZeroU32;
use std::sync::Arc;

use mqtt_codec::{
    Ack, ConnAck, Connect, MAX_REMAINING_BYTES, Packet, PropertiesBuf, Property, QoS, ReasonCode,
    Version, check_text,
};

use super::violation::{TextField, Violation};
use super::{Cause, State, announce, close, end_session, events, publish, pump, room};
use crate::access::{BRIDGE_PREFIX, ClientKey, Login, Owner, Refusal};
use crate::connection::{Connection, Negotiated, Peer, Phase, Writer};
use crate::context::Context;
use crate::delivery::{Client, NEVER_EXPIRES, Session, Sessions};
use crate::event::Detail;
use crate::ids::{ConnectionId, SessionId};
use crate::log::{Gate, Presence, SessionChange, Stage, Will, WillChange};
use crate::routing::Wills;
use crate::settings::Settings;

/// The size of a CONNACK without its properties. They are short, so both lengths take one byte.
const CONNACK_BYTES: usize = 5;
/// About what a persistent session takes in the store, besides its name and subscriptions.
const SESSION_BYTES: usize = 128;
/// A will this small is stored even in a full store, so its client can drain its backlog.
const SMALL_WILL_BYTES: usize = 1024;

pub(super) fn handle(
    state: &mut State,
    connection: ConnectionId,
    connect: &Connect<'_>,
) -> Result<(), Violation> {
    let negotiated =
        Negotiated::new(connect, &state.connections[connection].login, &state.cx.settings);
    state.connections[connection].negotiated = negotiated;
    let owner = admit(&mut state.cx, &state.connections[connection], connect)?;
    check(connect, &state.cx.settings)?;
    let needs_id = connect.client_id.is_empty();
    let assigned = needs_id.then(|| assign_client_id(&state.cx, &mut state.sessions, &state.wills));
    let client_id = assigned.as_deref().unwrap_or(connect.client_id);
    let expiry_secs = session_expiry_secs(connect);
    let properties = connack_properties(&state.cx.settings, expiry_secs, assigned.as_deref());
    let properties = properties.as_properties();
    if !negotiated.accepts(CONNACK_BYTES + properties.as_bytes().len()) {
        return Err(Violation::NoRoomForConnAck);
    }

    let key = ClientKey { client_id: client_id.into(), owner: owner.clone() };
    let login = &state.connections[connection].login;
    let previous = find_previous(&state.sessions, &state.wills, login, &key);
    check_strings(connect, previous.as_ref())?;
    let existing = previous.as_ref().and_then(|previous| state.sessions.find(previous));
    let will = connect.will.as_ref().map(|will| Will::new(will, owner.clone()));
    if let Some(will) = &will {
        admit_will(state, client_id, will, existing.filter(|_| !connect.clean_start))?;
    }
    if expiry_secs > 0 && existing.is_none() {
        admit_session(state, &key)?;
    }

    let first_record = state.cx.journal.next_offset();
    let resumed =
        previous.as_ref().and_then(|previous| claim(state, previous, connect.clean_start));
    let session = resumed.unwrap_or_else(|| {
        state.sessions.open(&mut state.cx.journal, key.clone(), expiry_secs > 0)
    });
    state.sessions.pass_to(&mut state.cx.journal, session, &owner);
    state.connections[connection].rights = state.rules.rights(&owner, client_id);
    state.connections[connection].has_unannounced_id = assigned.is_some();
    let client = Client { connection, session };
    attach(state, client, expiry_secs);
    let State { cx, sessions, rules, router, wills, .. } = state;
    sessions[session].apply_rules(session, rules, router, &mut cx.journal);
    // A client that returns in time cancels its delayed will [MQTT5-3.1.3-9].
    if let Some(previous) = previous.filter(|previous| will.is_none() || *previous != key) {
        publish::withdraw_will(cx, sessions, wills, &previous);
    }
    if let Some(will) = will {
        wills.change(&mut cx.journal, &key, WillChange::Set(Arc::new(will)));
    }

    let has_recorded = cx.journal.next_offset() > first_record;
    let gate = if has_recorded { cx.journal.gate() } else { sessions.ending_gate(client_id) };
    let session_present = resumed.is_some();
    let connack = ConnAck { session_present, reason: ReasonCode::SUCCESS, properties };
    state.recipient(client).acknowledge(gate, &Packet::ConnAck(connack));
    let peer = Peer(state.connections[connection].peer);
    let user = owner.user().map(tracing::field::debug);
    // A bridge logs its remote link, and a line for its local side would be mistaken for that.
    if !matches!(state.connections[connection].login, Login::Bridge(_)) {
        tracing::info!(%peer, ?client_id, user, version = %negotiated.version, session_present, "connected");
    }
    let Connect { version, clean_start, keep_alive_secs, .. } = *connect;
    events::report(
        state,
        client,
        Detail::Connected { version, clean_start, session_present, keep_alive_secs },
    );

    let writer = state.connections.writer(connection, &mut state.cx.stats);
    resend_pubrels(writer, &state.sessions[session]);
    if state.cx.settings.announces_assigned_ids && negotiated.version != Version::V5 {
        announce::announce_assigned_id(state, client, QoS::AtLeastOnce);
    }
    pump(state, connection);
    Ok(())
}

/// Checks the login and returns the owner. It runs first, so a refused client learns nothing.
fn admit(
    cx: &mut Context,
    connection: &Connection,
    connect: &Connect<'_>,
) -> Result<Owner, Violation> {
    let (login, client_id) = (&connection.login, connect.client_id);
    let violation = match login {
        // This refusal is not logged, since a whole fleet gets it at once.
        Login::Refused(Refusal::Unavailable) => return Err(Violation::Login(Refusal::Unavailable)),
        Login::Refused(refusal) => Violation::Login(*refusal),
        _ if client_id.starts_with(BRIDGE_PREFIX) && !login.is_trusted() => {
            Violation::ReservedClientId
        }
        _ => return Ok(login.owner(connect.username)),
    };
    cx.stats.logins_refused += 1;
    let (peer, user) = (Peer(connection.peer), connect.username);
    let is_nameless = user.is_none() && matches!(login, Login::Refused(Refusal::NotAuthorized));
    let (user, hint) =
        (user.map(tracing::field::debug), is_nameless.then_some("it gave no user name"));
    tracing::warn!(%peer, ?client_id, user, cause = %violation, hint, "refusing a login");
    Err(violation)
}

/// The key of the session that a client returns to: its own, or else one that its login inherits.
/// After a restart, only the session's will may be left.
fn find_previous(
    sessions: &Sessions,
    wills: &Wills,
    login: &Login,
    key: &ClientKey,
) -> Option<ClientKey> {
    let exists = |key: &ClientKey| sessions.find(key).is_some() || wills.get(key).is_some();
    if exists(key) {
        Some(key.clone())
    } else if *login == Login::Unchecked {
        let others = sessions.with_client_id(&key.client_id).map(|id| sessions[id].key());
        let mut others = others.chain(wills.with_client_id(&key.client_id).cloned());
        others.find(|other| login.inherits_from(&other.owner))
    } else {
        let anonymous = ClientKey { owner: Owner::Anybody, ..key.clone() };
        (login.inherits_from(&anonymous.owner) && exists(&anonymous)).then_some(anonymous)
    }
}

/// Refuses characters that make clients disconnect. A session that an earlier release stored with
/// such a client id or user name can still be resumed.
fn check_strings(connect: &Connect<'_>, previous: Option<&ClientKey>) -> Result<(), Violation> {
    if previous.is_none() {
        check_text(connect.client_id)
            .map_err(|character| Violation::Text(TextField::ClientId, character))?;
    }
    if let Some(user) = connect.username
        && previous.and_then(|previous| previous.owner.user()) != Some(user)
    {
        check_text(user).map_err(|character| Violation::Text(TextField::UserName, character))?;
    }
    Violation::check_properties(connect.properties)?;
    connect.will.map_or(Ok(()), |will| Violation::check_message(will.topic, will.properties))
}

/// Refuses a new persistent session if memory or the store has no room for it.
fn admit_session(state: &mut State, key: &ClientKey) -> Result<(), Violation> {
    let client_id = &key.client_id;
    if key.owner != Owner::Bridge && state.free_memory_bytes() <= client_id.len() {
        room::report_no_memory(&mut state.cx, "a new session");
        return Err(Violation::NoMemory);
    }
    if !state.cx.capacity.admit(&state.cx.journal, SESSION_BYTES + 2 * client_id.len()) {
        return Err(Violation::StorageFull);
    }
    if let Some(other) = state.sessions.with_client_id(client_id).next() {
        let [user, other_user] = [&key.owner, &state.sessions[other].owner].map(Owner::user);
        tracing::warn!(
            ?client_id,
            user = user.map(tracing::field::debug),
            other_user = other_user.map(tracing::field::debug),
            "starting a session beside another user's of the same client id; if the device has only \
             been given a new user name, drop the old session"
        );
    }
    Ok(())
}

fn check(connect: &Connect<'_>, settings: &Settings) -> Result<(), Violation> {
    let can_assign_id = match connect.version {
        Version::V3_1 => false,
        // [MQTT-3.1.3-8]
        Version::V3_1_1 => connect.clean_start,
        _ => true,
    };
    let is_method = |property| matches!(property, Property::AuthenticationMethod(_));
    if connect.client_id.is_empty() && !can_assign_id {
        Err(Violation::EmptyClientId)
    } else if connect.properties.iter().any(is_method) {
        // [MQTT5-4.12.0-1]
        Err(Violation::AuthenticationMethod)
    } else if connect.will.is_some_and(|will| settings.is_too_deep(will.topic.as_str())) {
        Err(Violation::TooManyLevels)
    } else {
        Ok(())
    }
}

/// Refuses a large will that does not fit. It may borrow from the store's reserve only if its
/// client resumes a subscription, whose backlog may be what fills the store. Otherwise a refused
/// publisher would use up the reserve by reconnecting.
fn admit_will(
    state: &mut State,
    client_id: &str,
    will: &Will,
    resumed: Option<SessionId>,
) -> Result<(), Violation> {
    let names_bytes = client_id.len() + will.owner.user().map_or(0, str::len);
    let bytes = names_bytes + will.message(state.cx.clock.now()).len_bytes();
    if bytes > SMALL_WILL_BYTES.max(state.free_memory_bytes() / 2) {
        room::report_no_memory(&mut state.cx, "a large will");
        return Err(Violation::NoMemory);
    }
    let Context { capacity, journal, .. } = &mut state.cx;
    let subscribes =
        |session: &Session| session.is_persistent() && session.subscriptions().len() > 0;
    let may_borrow = || resumed.is_some_and(|id| subscribes(&state.sessions[id]));
    let fits = bytes <= SMALL_WILL_BYTES
        || capacity.has_room(journal, bytes)
        || (may_borrow() && capacity.admit(journal, bytes));
    if fits { Ok(()) } else { Err(Violation::NoRoomForWill) }
}

/// A client id that no session or will has [MQTT5-3.2.2-16]. The time makes it unique across runs.
fn assign_client_id(cx: &Context, sessions: &mut Sessions, wills: &Wills) -> String {
    loop {
        let id = format!("auto{:x}n{:x}", cx.clock.now().0, sessions.next_serial());
        let has_will = wills.with_client_id(&id.as_str().into()).next().is_some();
        if !has_will && sessions.with_client_id(&id).next().is_none() {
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
    // `max_packet_bytes` is a remaining length, but Maximum Packet Size includes the header.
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

/// Takes over the session of `client`, and returns it if it is to be resumed.
fn claim(state: &mut State, client: &ClientKey, clean_start: bool) -> Option<SessionId> {
    // [MQTT-3.1.4-2] [MQTT5-3.1.4-3]
    if let Some(old) = state.sessions[state.sessions.find(client)?].connection {
        close(state, old, Cause::TakenOver);
    }
    let session = state.sessions.find(client)?;
    let has_expired = state.sessions[session].has_expired(state.cx.clock.now());
    if clean_start || has_expired {
        state.cx.stats.sessions_expired += u64::from(has_expired);
        end_session(state, session);
        return None;
    }
    Some(session)
}

fn attach(state: &mut State, client: Client, expiry_secs: u32) {
    let now = state.cx.clock.now();
    let State { cx: Context { journal, stats, .. }, connections, sessions, router, .. } = state;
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
    if sessions[client.session].is_persistent() {
        connection.defer_behind(journal.next_offset());
    }
    let deadline = connection.negotiated.max_silence().map(|silence| now.after(silence));
    connections.set_deadline(client.connection, deadline);
    stats.logins_accepted += 1;
    stats.clients_connected += 1;
    stats.clients_maximum = stats.clients_maximum.max(stats.clients_connected);
}

/// Resends PUBRELs [MQTT-4.4.0-1]. The PUBLISH packets follow once they are read from the log.
fn resend_pubrels(mut writer: Writer<'_>, session: &Session) {
    for delivery in session.inflight.iter() {
        if delivery.stage == Stage::Released {
            // No gate is needed, since the CONNACK ahead of it holds back all later output.
            writer.reply(Gate::OPEN, &Packet::PubRel(Ack::new(delivery.sequence.packet_id())));
        }
    }
}
