//! Where messages come from: PUBLISH with its acknowledgement, wills, and posts.

use std::num::{NonZeroU16, NonZeroU32};
use std::time::Duration;

use mqtt_codec::{
    Ack, Packet, PacketId, Properties, PropertiesBuf, Property, PropertyId, Publish, QoS,
    ReasonCode, TopicBuf, Version,
};

use super::route::{Publisher, RouteBuffers, route};
use super::{Client, Scratch, Violation, access, acknowledge};
use crate::access::Login;
use crate::journal::Gate;
use crate::message::Message;
use crate::state::State;
use crate::will::WillChange;

/// How long a will that there is no room for waits before it is tried again.
const WILL_RETRY: Duration = Duration::from_secs(1);

#[inline]
pub(super) fn handle(
    state: &mut State,
    scratch: &mut Scratch,
    client: Client,
    publish: &Publish<'_>,
) -> Result<(), Violation> {
    state.stats.publishes_received += 1;
    state.stats.publish_bytes_received += publish.payload.len() as u64;
    if let Some(per_sec) = state.settings.max_publish_rate {
        check_rate(state, client, per_sec)?;
    }
    let sorted = sort_properties(publish.properties, &mut scratch.properties)?;
    let aliased =
        sorted.alias.map(|alias| resolve_alias(state, client, alias, publish)).transpose()?;
    let topic = publish.topic.or(aliased.as_ref().map(TopicBuf::as_topic));
    let topic = topic.expect("the codec admits no PUBLISH without a topic or an alias");
    if state.settings.is_too_deep(topic.as_str()) {
        return Err(Violation::TooManyLevels);
    }
    let message = Message {
        topic,
        qos: publish.delivery.qos(),
        retain: publish.retain,
        expires_at: sorted.expiry_secs.map(|secs| state.clock.now().after_secs(secs)),
        properties: sorted.forwarded,
        payload: publish.payload,
    };

    let buffers = &mut scratch.route;
    let Some(packet_id) = publish.delivery.packet_id() else {
        if access::check_publish(state, client, topic) {
            route(state, buffers, message, Publisher::Client(client.session, None));
        }
        return Ok(());
    };
    let receipt = (message.qos == QoS::ExactlyOnce).then_some(packet_id);
    let session = &state.sessions[client.session];
    // A repeat is acknowledged and goes no further [MQTT-4.3.3-2], even when storage is full.
    if receipt.is_some_and(|id| session.holds_receipt(id)) {
        acknowledge::send(state, client, session.gate(), &Packet::PubRec(Ack::new(packet_id)));
        return Ok(());
    }
    check_quota(state, client)?;
    // Were a later message taken, it would overtake the one that is tried again.
    if state.connections[client.connection].is_refused {
        state.stats.publishes_refused += 1;
        refuse(state, client, message.qos, packet_id);
        return Ok(());
    }
    if !access::check_publish(state, client, topic) {
        forbid(state, client, message.qos, packet_id);
        return Ok(());
    }
    let Some(gate) = route(state, buffers, message, Publisher::Client(client.session, receipt))
    else {
        refuse_misfit(state, client, message.qos, packet_id, message.len_bytes());
        return Ok(());
    };
    if let Some(id) = receipt {
        state.sessions[client.session].hold_receipt(id, gate);
        state.connections[client.connection].unreleased += 1;
    }
    let is_unheard = !buffers.was_wanted();
    let reason = if is_unheard { ReasonCode::NO_MATCHING_SUBSCRIBERS } else { ReasonCode::SUCCESS };
    let ack = Ack { reason, ..Ack::new(packet_id) };
    // Routing has given an acknowledgement's gate already, since QoS 2 deliveries wait for it too.
    state.writer(client.connection).reply(gate, &answer(message.qos, ack));
    Ok(())
}

/// Gives none if storage is full.
pub(crate) fn post(state: &mut State, scratch: &mut Scratch, message: Message<'_>) -> Option<Gate> {
    route(state, &mut scratch.route, message, Publisher::Post)
}

/// Publishes the will of `client_id` and clears it, in one record, as soon as there is room.
pub(super) fn publish_will(state: &mut State, client_id: &str) {
    let Some(will) = state.wills.get(client_id).cloned() else { return };
    let (now, message) = (state.clock.now(), will.message(state.clock.now()));
    if !state.rules.rights(&will.owner, client_id).may_publish(message.topic) {
        tracing::warn!(?client_id, topic = ?will.topic.as_str(), "discarding a forbidden will");
        state.stats.publishes_forbidden += 1;
        return withdraw_will(state, client_id);
    }
    if !state.capacity.admit(&state.journal, message.len_bytes()) {
        return state.wills.apply(client_id, &WillChange::DueAt(now.after(WILL_RETRY)));
    }
    tracing::info!(?client_id, topic = ?will.topic.as_str(), "publishing a will");
    state.wills.apply(client_id, &WillChange::Cleared);
    route(state, &mut RouteBuffers::default(), message, Publisher::Will(client_id));
    state.sessions.note_ending(client_id.into(), state.journal.gate());
}

pub(super) fn withdraw_will(state: &mut State, client_id: &str) {
    if state.wills.get(client_id).is_some() {
        state.wills.change(&mut state.journal, client_id, WillChange::Cleared);
        state.sessions.note_ending(client_id.into(), state.journal.gate());
    }
}

/// A publish's properties, by who they are for.
#[derive(Default)]
struct Sorted<'a> {
    alias: Option<NonZeroU16>,
    expiry_secs: Option<u32>,
    forwarded: Properties<'a>,
}

#[inline]
fn sort_properties<'a>(
    properties: Properties<'a>,
    buffer: &'a mut PropertiesBuf,
) -> Result<Sorted<'a>, Violation> {
    let mut sorted = Sorted { forwarded: properties, ..Sorted::default() };
    let own = properties.split().filter(|(id, _)| {
        use PropertyId::{MessageExpiryInterval, SubscriptionIdentifier, TopicAlias};
        matches!(id, TopicAlias | MessageExpiryInterval | SubscriptionIdentifier)
    });
    for property in own.flat_map(|(_, one)| one.iter()) {
        match property {
            Property::TopicAlias(alias) => sorted.alias = Some(alias),
            Property::MessageExpiryInterval(secs) => sorted.expiry_secs = Some(secs),
            // [MQTT5-3.3.4-6]
            Property::SubscriptionIdentifier(_) => return Err(Violation::SubscriptionIdInPublish),
            _ => {}
        }
    }
    if sorted.alias.is_some() || sorted.expiry_secs.is_some() {
        Message::keep_forwarded(properties, buffer);
        sorted.forwarded = buffer.as_properties();
    }
    Ok(sorted)
}

fn resolve_alias(
    state: &mut State,
    client: Client,
    alias: NonZeroU16,
    publish: &Publish<'_>,
) -> Result<TopicBuf, Violation> {
    // [MQTT5-3.3.2-9]
    if alias.get() > state.settings.topic_alias_maximum {
        return Err(Violation::TopicAliasTooHigh(alias.get()));
    }
    let aliases = state.connections[client.connection].client_aliases.get_or_insert_default();
    if let Some(topic) = publish.topic {
        aliases.set(alias, topic);
    }
    aliases.get(alias).cloned().ok_or(Violation::TopicAliasUnset(alias.get()))
}

fn check_rate(state: &mut State, client: Client, per_sec: NonZeroU32) -> Result<(), Violation> {
    let (now, connection) = (state.clock.now(), &mut state.connections[client.connection]);
    if !connection.login.is_trusted() && !connection.rate.admit(per_sec, now) {
        state.stats.connections_shed += 1;
        return Err(Violation::PublishRate);
    }
    state.connections.throttle(client.connection, now);
    Ok(())
}

/// [MQTT5-3.3.4-7]. A PUBACK that only waits for the disk is not held against the client: with
/// brokers that answer at once, many clients get away with ignoring the limit at QoS 1.
#[inline]
fn check_quota(state: &State, client: Client) -> Result<(), Violation> {
    let connection = &state.connections[client.connection];
    if connection.terms.version == Version::V5
        && connection.unreleased >= state.settings.receive_maximum.get().into()
        // A bridge passes on whatever its far end sends, which packet ids bound.
        && !matches!(connection.login, Login::Bridge(_))
    {
        return Err(Violation::ReceiveMaximumExceeded);
    }
    Ok(())
}

#[inline]
fn answer(qos: QoS, ack: Ack<'_>) -> Packet<'_> {
    if qos == QoS::ExactlyOnce { Packet::PubRec(ack) } else { Packet::PubAck(ack) }
}

/// MQTT 3 has no way to say it but closing, after which the client would only send the same again.
/// So there it is acknowledged, as a message that nobody wants is [MQTT-3.3.5-2].
#[cold]
fn forbid(state: &mut State, client: Client, qos: QoS, packet_id: PacketId) {
    let reason =
        if can_say_no(state, client) { ReasonCode::NOT_AUTHORIZED } else { ReasonCode::SUCCESS };
    let ack = Ack { reason, ..Ack::new(packet_id) };
    acknowledge::send(state, client, Gate::OPEN, &answer(qos, ack));
}

/// Answers a message of `bytes` that there was no room for.
#[cold]
fn refuse_misfit(state: &mut State, client: Client, qos: QoS, packet_id: PacketId, bytes: usize) {
    let never_fits = !state.capacity.is_full() && bytes as u64 > state.capacity.size_bytes();
    if never_fits && can_say_no(state, client) {
        // It is no use trying again, so the messages after it need not wait for that.
        let text = "the message is larger than the whole store";
        answer_no(state, client, qos, packet_id, ReasonCode::IMPLEMENTATION_SPECIFIC_ERROR, text);
    } else {
        refuse(state, client, qos, packet_id);
    }
}

/// MQTT 3 cannot say no. There the message goes unanswered, and the connection is closed once it
/// has drained its own backlog, which may be the very thing that fills the store.
#[cold]
fn refuse(state: &mut State, client: Client, qos: QoS, packet_id: PacketId) {
    if !std::mem::replace(&mut state.connections[client.connection].is_refused, true) {
        state.capacity.note_refused(client.connection);
    }
    if can_say_no(state, client) {
        let text = Violation::StorageFull.to_string();
        answer_no(state, client, qos, packet_id, ReasonCode::QUOTA_EXCEEDED, &text);
    }
}

fn can_say_no(state: &State, client: Client) -> bool {
    state.connections[client.connection].terms.version == Version::V5
}

#[cold]
fn answer_no(
    state: &mut State,
    client: Client,
    qos: QoS,
    packet_id: PacketId,
    reason: ReasonCode,
    text: &str,
) {
    let properties = state.connections[client.connection].terms.explain_problem(text, 0);
    let ack = Ack { packet_id, reason, properties: properties.as_properties() };
    acknowledge::send(state, client, Gate::OPEN, &answer(qos, ack));
}
