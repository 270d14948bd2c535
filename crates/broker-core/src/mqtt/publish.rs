//! Where messages come from: PUBLISH with its acknowledgement, and wills.

use std::num::{NonZeroU16, NonZeroU32};
use std::time::Duration;

use mqtt_codec::{
    Ack, Packet, Properties, PropertiesBuf, Property, PropertyId, Publish, QoS, ReasonCode,
    TopicBuf, Version,
};

use super::refuse::{self, answer};
use super::room::NoRoom;
use super::route::{Publisher, RouteBuffers, route, would_add_to_oversized};
use super::violation::Violation;
use super::{Scratch, State, access, report};
use crate::access::{ClientKey, Login};
use crate::connection::Connections;
use crate::context::Context;
use crate::delivery::{Client, Sessions};
use crate::log::WillChange;
use crate::message::{Message, Sender};
use crate::routing::Wills;

/// How long a will waits before it is tried again, when the store has no room for it.
const WILL_RETRY: Duration = Duration::from_secs(1);

#[inline]
pub(super) fn handle(
    state: &mut State,
    scratch: &mut Scratch,
    client: Client,
    publish: &Publish<'_>,
) -> Result<(), Violation> {
    state.cx.stats.publishes_received += 1;
    state.cx.stats.publish_bytes_received += publish.payload.len() as u64;
    if let Some(per_sec) = state.cx.settings.max_publish_rate {
        check_rate(&mut state.cx, &mut state.connections, client, per_sec)?;
    }
    let sorted = sort_properties(publish.properties, &mut scratch.properties)?;
    let aliased = sorted
        .alias
        .map(|alias| resolve_alias(&state.cx, &mut state.connections, client, alias, publish))
        .transpose()?;
    let topic = publish.topic.or(aliased.as_ref().map(TopicBuf::as_topic));
    let topic = topic.expect("the codec admits no PUBLISH without a topic or an alias");
    if state.cx.settings.is_too_deep(topic.as_str()) {
        return Err(Violation::TooManyLevels);
    }
    let message = Message {
        topic,
        qos: publish.delivery.qos(),
        retain: publish.retain,
        expires_at: sorted.expiry_secs.map(|secs| state.cx.clock.now().after_secs(secs)),
        properties: sorted.forwarded,
        payload: publish.payload,
    };

    let buffers = &mut scratch.route;
    let Some(packet_id) = publish.delivery.packet_id() else {
        if let Err(violation) = Violation::check_message(topic, message.properties) {
            return refuse::for_text(state, client, &message, None, violation);
        }
        if topic.as_str() == report::REPORT_TOPIC {
            report::handle(state, client, message.payload);
        } else if access::check_publish(state, client, topic) {
            // QoS 0 is never refused.
            let _ = route(state, buffers, message, Publisher::Client(client.session, None));
        }
        return Ok(());
    };
    let receipt = (message.qos == QoS::ExactlyOnce).then_some(packet_id);
    let session = &state.sessions[client.session];
    // A repeat is acknowledged and goes no further [MQTT-4.3.3-2], even when storage is full.
    if receipt.is_some_and(|id| session.holds_receipt(id)) {
        let gate = session.gate();
        state.recipient(client).acknowledge(gate, &Packet::PubRec(Ack::new(packet_id)));
        return Ok(());
    }
    check_quota(&state.cx, &state.connections, client)?;
    // Accepting this message would let it overtake a refused one that will be resent.
    if state.connections[client.connection].refused.covers(topic) {
        state.cx.stats.publishes_refused += 1;
        return refuse::for_room(state, client, &message, packet_id, NoRoom::AfterRefusal);
    }
    if let Err(violation) = Violation::check_message(topic, message.properties) {
        return refuse::for_text(state, client, &message, Some(packet_id), violation);
    }
    if !access::check_publish(state, client, topic) {
        return refuse::for_rights(state, client, &message, packet_id);
    }
    let gate = match route(state, buffers, message, Publisher::Client(client.session, receipt)) {
        Ok(gate) => gate,
        Err(cause) => return refuse::for_room(state, client, &message, packet_id, cause),
    };
    if let Some(id) = receipt {
        state.sessions[client.session].hold_receipt(id, gate);
        state.connections[client.connection].unreleased += 1;
    }
    let is_unheard = !buffers.was_wanted();
    let reason = if is_unheard { ReasonCode::NO_MATCHING_SUBSCRIBERS } else { ReasonCode::SUCCESS };
    let ack = Ack { reason, ..Ack::new(packet_id) };
    // `route` has already passed this gate through `acknowledgement_gate`.
    let mut writer = state.connections.writer(client.connection, &mut state.cx.stats);
    writer.reply(gate, &answer(message.qos, ack));
    Ok(())
}

/// Publishes and clears a will in one batch, or schedules a retry if there is no room.
pub(super) fn publish_will(state: &mut State, client: &ClientKey) {
    let Some(will) = state.wills.get(client).cloned() else { return };
    let (now, message) = (state.cx.clock.now(), will.message(state.cx.clock.now()));
    let (client_id, topic) = (&*client.client_id, will.topic.as_str());
    if !state.rules.rights(&will.owner, client_id).may_publish(message.topic) {
        tracing::warn!(?client_id, ?topic, "discarding a forbidden will");
        state.cx.stats.publishes_forbidden += 1;
        return withdraw_will(&mut state.cx, &mut state.sessions, &mut state.wills, client);
    }
    if would_add_to_oversized(state, &message)
        || !state.cx.capacity.admit(&state.cx.journal, message.len_bytes())
    {
        return state.wills.apply(client, &WillChange::DueAt(now.after(WILL_RETRY)));
    }
    tracing::info!(?client_id, ?topic, "publishing a will");
    withdraw_will(&mut state.cx, &mut state.sessions, &mut state.wills, client);
    let sender = Sender::new(client_id, &client.owner);
    // The will has been admitted above, so routing cannot refuse it.
    let _ = route(state, &mut RouteBuffers::default(), message, Publisher::Will(sender));
}

pub(super) fn withdraw_will(
    cx: &mut Context,
    sessions: &mut Sessions,
    wills: &mut Wills,
    client: &ClientKey,
) {
    if wills.get(client).is_some() {
        wills.change(&mut cx.journal, client, WillChange::Cleared);
        sessions.note_ending(client.client_id.clone(), cx.journal.gate());
    }
}

/// A publish's properties, split into the broker's and the subscribers'.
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
    let for_broker = properties.split().filter(|(id, _)| {
        use PropertyId::{MessageExpiryInterval, SubscriptionIdentifier, TopicAlias};
        matches!(id, TopicAlias | MessageExpiryInterval | SubscriptionIdentifier)
    });
    for property in for_broker.flat_map(|(_, one)| one.iter()) {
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
    cx: &Context,
    connections: &mut Connections,
    client: Client,
    alias: NonZeroU16,
    publish: &Publish<'_>,
) -> Result<TopicBuf, Violation> {
    // [MQTT5-3.3.2-9]
    if alias.get() > cx.settings.topic_alias_maximum {
        return Err(Violation::TopicAliasTooHigh(alias.get()));
    }
    let aliases = connections[client.connection].client_aliases.get_or_insert_default();
    if let Some(topic) = publish.topic {
        aliases.set(alias, topic);
    }
    aliases.get(alias).cloned().ok_or(Violation::TopicAliasUnset(alias.get()))
}

fn check_rate(
    cx: &mut Context,
    connections: &mut Connections,
    client: Client,
    per_sec: NonZeroU32,
) -> Result<(), Violation> {
    let (now, connection) = (cx.clock.now(), &mut connections[client.connection]);
    if !connection.login.is_trusted() && !connection.rate.admit(per_sec, now) {
        cx.stats.connections_shed += 1;
        return Err(Violation::PublishRate);
    }
    connections.throttle(client.connection, now);
    Ok(())
}

/// Enforces Receive Maximum [MQTT5-3.3.4-7], counting only QoS 2. Many clients ignore the limit at
/// QoS 1, which works with brokers that send PUBACK without waiting for the disk.
#[inline]
fn check_quota(cx: &Context, connections: &Connections, client: Client) -> Result<(), Violation> {
    let connection = &connections[client.connection];
    if connection.negotiated.version == Version::V5
        && connection.unreleased >= cx.settings.receive_maximum.get().into()
        // A bridge relays whatever the remote broker sends, bounded only by packet ids.
        && !matches!(connection.login, Login::Bridge(_))
    {
        return Err(Violation::ReceiveMaximumExceeded);
    }
    Ok(())
}
