//! Where messages come from: PUBLISH with its acknowledgement, wills, and posts.

use std::num::{NonZeroU16, NonZeroU32};
use std::time::Duration;

use mqtt_codec::{
    Ack, Packet, Properties, PropertiesBuf, Property, PropertyId, Publish, QoS, ReasonCode,
    TopicBuf, Version,
};

use super::refuse::{self, answer};
use super::route::{Publisher, RouteBuffers, route};
use super::{Client, NoRoom, Scratch, Violation, access, acknowledge};
use crate::access::{ClientKey, Login};
use crate::journal::Gate;
use crate::message::{Message, Sender};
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
        if let Err(violation) = Violation::check_message(topic, message.properties) {
            return refuse::for_text(state, client, &message, None, violation);
        }
        if access::check_publish(state, client, topic) {
            // QoS 0 is never refused.
            let _ = route(state, buffers, message, Publisher::Client(client.session, None));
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
    if state.connections[client.connection].refused.covers(topic) {
        state.stats.publishes_refused += 1;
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
    // Routing has given an acknowledgement's gate already, since QoS 2 deliveries wait for it too.
    state.writer(client.connection).reply(gate, &answer(message.qos, ack));
    Ok(())
}

pub(crate) fn post(
    state: &mut State,
    scratch: &mut Scratch,
    message: Message<'_>,
) -> Result<Gate, NoRoom> {
    route(state, &mut scratch.route, message, Publisher::Post)
}

/// Publishes a message that `sender` had no right to when it was sent.
pub(crate) fn replay(
    state: &mut State,
    scratch: &mut Scratch,
    message: Message<'_>,
    sender: Sender<'_>,
) -> Result<Gate, NoRoom> {
    route(state, &mut scratch.route, message, Publisher::Replay(sender))
}

/// Publishes the will of `client` and clears it, in one batch, as soon as there is room.
pub(super) fn publish_will(state: &mut State, client: &ClientKey) {
    let Some(will) = state.wills.get(client).cloned() else { return };
    let (now, message) = (state.clock.now(), will.message(state.clock.now()));
    let (client_id, topic) = (&*client.client_id, will.topic.as_str());
    if !state.rules.rights(&will.owner, client_id).may_publish(message.topic) {
        tracing::warn!(?client_id, ?topic, "discarding a forbidden will");
        state.stats.publishes_forbidden += 1;
        return withdraw_will(state, client);
    }
    if !state.capacity.admit(&state.journal, message.len_bytes()) {
        return state.wills.apply(client, &WillChange::DueAt(now.after(WILL_RETRY)));
    }
    tracing::info!(?client_id, ?topic, "publishing a will");
    withdraw_will(state, client);
    let sender = Sender { client_id, user: client.owner.user() };
    // It has been admitted above, so it is not refused.
    let _ = route(state, &mut RouteBuffers::default(), message, Publisher::Will(sender));
}

pub(super) fn withdraw_will(state: &mut State, client: &ClientKey) {
    if state.wills.get(client).is_some() {
        state.wills.change(&mut state.journal, client, WillChange::Cleared);
        state.sessions.note_ending(client.client_id.clone(), state.journal.gate());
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
