//! SUBSCRIBE and UNSUBSCRIBE.
//!
//! A session's progress is recorded before its subscriptions change. So replay never judges, by
//! new subscriptions, a message that was delivered under the old ones.

use std::collections::BTreeSet;
use std::num::NonZeroU32;

use mqtt_codec::{
    Filter, Packet, Properties, PropertiesBuf, Property, QoS, ReasonCode, RetainHandling, SubAck,
    Subscribe, SubscribeOptions, Unsubscribe,
};
use segment_store::QueueId;

use super::{Client, Scratch, acknowledge, announce, backlog, group};
use crate::connection::Phase;
use crate::fetch::Position;
use crate::retained::RetainedCursor;
use crate::session::{SessionChange, SessionId, Subscription};
use crate::state::State;

const TOO_DEEP: &str = "the filter has more levels than max_topic_levels allows";

pub(super) fn handle_subscribe(
    state: &mut State,
    scratch: &mut Scratch,
    client: Client,
    request: &Subscribe<'_>,
) {
    let id = request.properties.iter().find_map(|property| match property {
        Property::SubscriptionIdentifier(id) => Some(id),
        _ => None,
    });
    state.sessions[client.session].record_progress(&mut state.journal);
    let (mut reasons, mut system) = (Vec::new(), BTreeSet::new());
    for &(filter, options) in &request.filters {
        let queue = QueueId::named(filter.as_str());
        let wants_figures = filter.as_str().starts_with("$SYS/")
            && wants_retained(options, state.sessions[client.session].subscriptions().get(queue));
        let reason = subscribe(state, client, filter, options, id);
        state.stats.subscriptions_refused += u64::from(reason.is_error());
        system.extend((wants_figures && !reason.is_error()).then_some(queue));
        reasons.push(reason);
    }
    let properties = if reasons.contains(&ReasonCode::TOPIC_FILTER_INVALID) {
        state.connections[client.connection].terms.explain_problem(TOO_DEEP, reasons.len())
    } else {
        PropertiesBuf::new()
    };
    let suback =
        SubAck { packet_id: request.packet_id, properties: properties.as_properties(), reasons };
    reply(state, client, &Packet::SubAck(suback));
    for queue in system {
        if state.connections[client.connection].phase == Phase::Open(client.session)
            && let Some(new) = state.sessions[client.session].subscriptions().get(queue).cloned()
        {
            announce::greet(state, scratch, client, &new);
        }
    }
}

pub(super) fn handle_unsubscribe(state: &mut State, client: Client, request: &Unsubscribe<'_>) {
    state.sessions[client.session].record_progress(&mut state.journal);
    let reasons =
        request.filters.iter().map(|&filter| unsubscribe(state, client, filter)).collect();
    let unsuback = SubAck { packet_id: request.packet_id, properties: Properties::EMPTY, reasons };
    reply(state, client, &Packet::UnsubAck(unsuback));
}

/// Takes out of the router a subscription that has ended, and ends its group if it was the last.
pub(super) fn forget(
    state: &mut State,
    session: SessionId,
    subscription: &Subscription,
    is_persistent: bool,
) {
    let was_last = state.router.remove(&subscription.filter, subscription.keeps(is_persistent));
    if subscription.is_shared() {
        state.router.members.leave(subscription.queue(), session);
        if was_last {
            group::end(state, &subscription.filter);
        }
    }
}

pub(super) fn give_up_backlog(state: &mut State, subscription: &Subscription, position: Position) {
    let checkpoint = position.checkpoint(&state.journal);
    if state.router.has_backlog(subscription, checkpoint) {
        state.note_dropped(checkpoint);
    }
}

fn reply(state: &mut State, client: Client, packet: &Packet<'_>) {
    acknowledge::send(state, client, state.sessions[client.session].gate(), packet);
    // At once, since the next packet of this read may be a message for the new subscription.
    backlog::pump(state, client.connection);
}

fn subscribe(
    state: &mut State,
    client: Client,
    filter: Filter<'_>,
    mut options: SubscribeOptions,
    id: Option<NonZeroU32>,
) -> ReasonCode {
    if state.settings.is_too_deep(filter.as_str()) {
        let client_id = &state.sessions[client.session].client_id;
        tracing::warn!(?client_id, cause = TOO_DEEP, "refusing a subscription");
        return ReasonCode::TOPIC_FILTER_INVALID;
    }
    if state.connections[client.connection].terms.bridge {
        options.no_local = filter.shared().is_none();
        options.retain_as_published = true;
    }
    let (session, now) = (&state.sessions[client.session], state.journal.next_offset());
    let old = session.subscriptions().get(QueueId::named(filter.as_str())).cloned();
    let login = &state.connections[client.connection].login;
    if old.is_none()
        && session.subscriptions().len() >= state.settings.max_subscriptions
        && !login.is_trusted()
    {
        let (client_id, cause) = (&session.client_id, "the session is at max_subscriptions");
        tracing::warn!(?client_id, cause, "refusing a subscription");
        return ReasonCode::QUOTA_EXCEEDED;
    }
    let is_recorded = session.is_persistent() || filter.shared().is_some();
    if old.is_none() && is_recorded && !state.capacity.admit(&state.journal, filter.as_str().len())
    {
        return ReasonCode::QUOTA_EXCEEDED;
    }
    let new = Subscription {
        filter: state.router.intern(filter),
        options,
        id,
        raises_from: login.raises_from().filter(|_| {
            session.is_persistent() && filter.shared().is_none() && options.qos > QoS::AtMostOnce
        }),
        span: Subscription::span(old.as_ref(), options.qos, session.position, now),
        retained: retained_cursor(state, filter, options, old.as_ref()),
    };

    // The new one is counted first, so that replacing a subscription never ends its route.
    let is_persistent = session.is_persistent();
    state.router.add(&new.filter, new.keeps(is_persistent));
    if let Some(old) = &old {
        state.router.detach(client.connection, old);
        forget(state, client.session, old, is_persistent);
    }
    state.router.attach(client.connection, client.session, &new);
    if new.is_shared() {
        state.router.members.join(new.queue(), client.session);
        state.groups.open(&mut state.journal, &new.filter, now);
    }
    state.sessions[client.session].change(&mut state.journal, SessionChange::Subscribed(new));
    ReasonCode::granted(options.qos)
}

/// The retained messages that a new or replaced subscription is owed, if there may be any.
fn retained_cursor(
    state: &State,
    filter: Filter<'_>,
    options: SubscribeOptions,
    old: Option<&Subscription>,
) -> Option<Box<RetainedCursor>> {
    if filter.shared().is_some() {
        return None;
    }
    if !wants_retained(options, old) {
        return old?.retained.clone();
    }
    let cursor = RetainedCursor { as_of: state.journal.next_offset(), after: None };
    let first = state.retained.step(filter, &cursor, 1, state.clock.now());
    first.resume_after.is_some().then(|| Box::new(cursor))
}

/// [MQTT-3.8.4-3] [MQTT5-3.3.1-9] [MQTT5-3.3.1-10] [MQTT5-3.3.1-11]
fn wants_retained(options: SubscribeOptions, old: Option<&Subscription>) -> bool {
    match options.retain_handling {
        RetainHandling::Always => true,
        RetainHandling::IfNew => old.is_none(),
        RetainHandling::Never => false,
    }
}

/// Deliveries in flight stay as they are [MQTT-3.10.4-3]. What waited in the log is given up.
fn unsubscribe(state: &mut State, client: Client, filter: Filter<'_>) -> ReasonCode {
    let (queue, session) = (QueueId::named(filter.as_str()), &mut state.sessions[client.session]);
    let Some(old) = session.subscriptions().get(queue).cloned() else {
        return ReasonCode::NO_SUBSCRIPTION_EXISTED;
    };
    session.change(&mut state.journal, SessionChange::Unsubscribed(queue));
    let (is_persistent, position) = (session.is_persistent(), session.position);
    give_up_backlog(state, &old, position);
    state.router.detach(client.connection, &old);
    forget(state, client.session, &old, is_persistent);
    if is_persistent {
        state.note_state_shrunk();
    }
    // A group may have been waiting for this very member.
    group::pump(state, queue);
    ReasonCode::SUCCESS
}
