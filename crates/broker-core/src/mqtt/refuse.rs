//! Refusing a PUBLISH.
//!
//! An MQTT 5 client is told why. MQTT 3 has no negative acknowledgement, so the broker either
//! closes the connection, or keeps the message and acknowledges it.

use mqtt_codec::{Ack, Packet, PacketId, QoS, ReasonCode, Version};

use super::room::NoRoom;
use super::violation::Violation;
use super::{State, events};
use crate::access::Login;
use crate::connection::{Connections, Refused};
use crate::delivery::{Client, NotKept};
use crate::log::{Gate, SessionChange};
use crate::message::Message;

const OVERSIZED: &str = "storage is full for a backlog that this message would add to";

#[inline]
pub(super) fn answer(qos: QoS, ack: Ack<'_>) -> Packet<'_> {
    if qos == QoS::ExactlyOnce { Packet::PubRec(ack) } else { Packet::PubAck(ack) }
}

/// Refuses a message with characters that make subscribers disconnect. QoS 0 has no `packet_id`.
#[cold]
pub(super) fn for_text(
    state: &mut State,
    client: Client,
    message: &Message<'_>,
    packet_id: Option<PacketId>,
    violation: Violation,
) -> Result<(), Violation> {
    let (topic, connection) = (message.topic, &state.connections[client.connection]);
    // A client may clear such a topic if an earlier release retained it. No subscriber is told.
    let is_clearing =
        message.retain && message.payload.is_empty() && connection.rights.may_publish(topic);
    if is_clearing && let Some(old) = state.retained.get(topic, state.cx.clock.now()) {
        state.retained.delete(&mut state.cx.journal, topic);
        state.cx.note_released(old.offset);
        packet_id.into_iter().for_each(|id| accept(state, client, message.qos, id));
        return Ok(());
    }
    state.cx.stats.publishes_invalid += 1;
    let (times, client_id) =
        (state.cx.stats.publishes_invalid, &state.sessions[client.session].client_id);
    if times.is_power_of_two() {
        tracing::warn!(?client_id, topic = ?topic.as_str(), cause = %violation, times, "refusing a publish");
    }
    // Closing a bridge's connection would hold up everything else that crosses it.
    let is_bridge = matches!(connection.login, Login::Bridge(_));
    events::report_refused_publish(state, client, topic, violation.why());
    if !(is_bridge || (packet_id.is_some() && can_say_no(&state.connections, client))) {
        return Err(violation);
    }
    if let Some(id) = packet_id {
        say_no(state, client, message.qos, id, violation.reason(), &violation.to_string());
    }
    Ok(())
}

/// Refuses a message that the client has no right to publish. An MQTT 3 client would only resend it
/// after a close, so its message is kept as a dead letter and acknowledged [MQTT-3.3.5-2].
#[cold]
pub(super) fn for_rights(
    state: &mut State,
    client: Client,
    message: &Message<'_>,
    packet_id: PacketId,
) -> Result<(), Violation> {
    if can_say_no(&state.connections, client) {
        let ack = Ack { reason: ReasonCode::NOT_AUTHORIZED, ..Ack::new(packet_id) };
        state.recipient(client).acknowledge(Gate::OPEN, &answer(message.qos, ack));
        return Ok(());
    }
    let sender = state.sessions[client.session].sender();
    match state.dispatching.forbidden.keep(&mut state.cx, sender, message) {
        Ok(()) => accept(state, client, message.qos, packet_id),
        Err(NotKept::TooLarge) => return Err(Violation::ForbiddenAndTooLarge),
        Err(NotKept::NoRoom) => {
            state.cx.stats.publishes_refused += 1;
            return for_room(state, client, message, packet_id, NoRoom::Store);
        }
    }
    Ok(())
}

/// Refuses a message that cannot be stored. An MQTT 3 client gets no answer, and is closed once it
/// has drained its own backlog, which may be the very thing that fills the store.
#[cold]
pub(super) fn for_room(
    state: &mut State,
    client: Client,
    message: &Message<'_>,
    packet_id: PacketId,
    cause: NoRoom,
) -> Result<(), Violation> {
    let why = if matches!(cause, NoRoom::Memory(_)) {
        Violation::NoMemory
    } else {
        Violation::StorageFull
    }
    .why();
    events::report_refused_publish(state, client, message.topic, why);
    let (qos, is_told, capacity) =
        (message.qos, can_say_no(&state.connections, client), &mut state.cx.capacity);
    let connection = &mut state.connections[client.connection];
    let never_fits = !capacity.is_full() && message.len_bytes() as u64 > capacity.size_bytes();
    let (reason, text) = match cause {
        NoRoom::Memory(_) if !is_told => return Err(Violation::NoMemory),
        NoRoom::Memory(table) => {
            state.awaiting_memory.entry(table).or_default().insert(client.connection);
            // Past the limit all topics would be refused, but existing ones must keep working.
            if !connection.refused.is_at_limit() {
                connection.refuse_topic(message.topic);
            }
            (ReasonCode::QUOTA_EXCEEDED, Violation::NoMemory.to_string())
        }
        NoRoom::AfterRefusal => (ReasonCode::QUOTA_EXCEEDED, Violation::StorageFull.to_string()),
        // A retry could never succeed, so later messages are not refused on its account.
        _ if never_fits && is_told => {
            let text = "the message is larger than the whole store";
            (ReasonCode::IMPLEMENTATION_SPECIFIC_ERROR, text.into())
        }
        NoRoom::Backlog(account) => {
            capacity.backlogs.note_refused(account, client.connection);
            connection.refuse_topic(message.topic);
            (ReasonCode::QUOTA_EXCEEDED, OVERSIZED.into())
        }
        NoRoom::Store => {
            if std::mem::replace(&mut connection.refused, Refused::All) != Refused::All {
                capacity.note_refused(client.connection);
            }
            (ReasonCode::QUOTA_EXCEEDED, Violation::StorageFull.to_string())
        }
    };
    if is_told {
        say_no(state, client, qos, packet_id, reason, &text);
    }
    Ok(())
}

/// Acknowledges an unrouted message, once the records just appended are durable.
fn accept(state: &mut State, client: Client, qos: QoS, packet_id: PacketId) {
    if qos == QoS::ExactlyOnce {
        state.sessions[client.session]
            .change(&mut state.cx.journal, SessionChange::ReceiptHeld(packet_id));
        state.connections[client.connection].unreleased += 1;
    }
    let gate = state.cx.journal.gate();
    state.recipient(client).acknowledge(gate, &answer(qos, Ack::new(packet_id)));
}

fn can_say_no(connections: &Connections, client: Client) -> bool {
    connections[client.connection].negotiated.version == Version::V5
}

fn say_no(
    state: &mut State,
    client: Client,
    qos: QoS,
    packet_id: PacketId,
    reason: ReasonCode,
    text: &str,
) {
    let properties = state.connections[client.connection].negotiated.explain_problem(text, 0);
    let ack = Ack { packet_id, reason, properties: properties.as_properties() };
    state.recipient(client).acknowledge(Gate::OPEN, &answer(qos, ack));
}
