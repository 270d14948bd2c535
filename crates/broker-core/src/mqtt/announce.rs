//! What the broker itself publishes under `$SYS`: statistics, and assigned client ids.

use std::collections::BTreeSet;

use mqtt_codec::{QoS, Topic};

use super::system::SysValue;
use super::{Scratch, State, route};
use crate::connection::{EncodeBuffers, Outgoing};
use crate::delivery::Client;
use crate::log::{Gate, Source};
use crate::message::{DeliveryOptions, Message};
use crate::subscription::Subscription;

/// The topic on which a client is told its assigned id, as in the Hrotti broker.
pub(super) const SESSION_IDENTIFIER: &str = "$SYS/session_identifier";

/// Tells a client its assigned id, unless it has been told or chose its own. The client needs no
/// right to the topic.
pub(super) fn announce_assigned_id(state: &mut State, client: Client, qos: QoS) {
    if !std::mem::take(&mut state.connections[client.connection].has_unannounced_id) {
        return;
    }
    let session = &state.sessions[client.session];
    // This message is not stored, so a persistent session could not resend it at QoS 1.
    let can_await = !session.is_persistent() && state.room(client) > 0;
    let qos = if can_await { qos.min(QoS::AtLeastOnce) } else { QoS::AtMostOnce };
    let (client_id, mut buffers) = (session.client_id.clone(), EncodeBuffers::default());
    let topic = Topic::new(SESSION_IDENTIFIER).expect("it has no wildcards");
    let message = Message::plain(topic, client_id.as_bytes());
    let outgoing = &mut Outgoing::new(message, &mut buffers, state.cx.clock.now());
    let options =
        DeliveryOptions { qos, retain: false, subscription_ids: [].into_iter().collect() };
    state.recipient(client).send(outgoing, options, Source::Unstored, Gate::OPEN);
}

pub(crate) fn announce_changes(state: &mut State, scratch: &mut Scratch) {
    let now = state.cx.clock.now();
    if state.cx.settings.sys_interval.is_some_and(|interval| state.system.is_due(now, interval)) {
        for value in state.system.update(state.stats(), now) {
            route::announce(state, &mut scratch.route, message(&value));
        }
    }
}

/// Replaces the connectors' values, and announces those that have changed.
pub(crate) fn announce_connectors(
    state: &mut State,
    scratch: &mut Scratch,
    new: BTreeSet<SysValue>,
) {
    if state.cx.settings.sys_interval.is_some() {
        let old = std::mem::replace(&mut state.system.connectors, new.into());
        for value in state.system.connectors.clone().difference(&old) {
            route::announce(state, &mut scratch.route, message(value));
        }
    }
}

/// Sends the `$SYS` values that a new subscription matches, as retained messages.
pub(super) fn send_sys_values(
    state: &mut State,
    scratch: &mut Scratch,
    client: Client,
    new: &Subscription,
) {
    if state.cx.settings.sys_interval.is_none() {
        return;
    }
    let connectors = state.system.connectors.clone();
    for value in state.system.values_for_new_subscriber(&state.stats()).iter().chain(&*connectors) {
        let message = message(value);
        if new.filter.as_filter().matches(message.topic)
            && state.recipient(client).check_read(message.topic)
        {
            let options = DeliveryOptions::new(&message, [new.wanted()]);
            let options = DeliveryOptions { qos: QoS::AtMostOnce, retain: true, ..options };
            let outgoing =
                &mut Outgoing::new(message, &mut scratch.route.encode, state.cx.clock.now());
            state.recipient(client).send_in_turn(outgoing, &options, Gate::OPEN);
        }
    }
}

fn message((topic, payload): &SysValue) -> Message<'_> {
    let topic = Topic::new(topic).expect("the names have no wildcards");
    Message { qos: QoS::AtMostOnce, retain: true, ..Message::plain(topic, payload.as_bytes()) }
}
