//! What the broker itself publishes under `$SYS`: its figures, and the id that it gave a client.

use mqtt_codec::{QoS, Topic};

use super::system::Figure;
use super::{Scratch, State, route};
use crate::connection::{EncodeBuffers, Outgoing};
use crate::delivery::Client;
use crate::log::{Gate, Source};
use crate::message::{DeliveryOptions, Message};
use crate::subscription::Subscription;

/// Where a client that gave no id is told the one that it was given, as in Hrotti.
pub(super) const SESSION_IDENTIFIER: &str = "$SYS/session_identifier";

/// Tells a client the id that it was given, unless it has been told or chose its own. The id is its
/// own, so no right to the topic is needed.
pub(super) fn announce_assigned_id(state: &mut State, client: Client, qos: QoS) {
    if !std::mem::take(&mut state.connections[client.connection].has_unannounced_id) {
        return;
    }
    let session = &state.sessions[client.session];
    // Only a session that ends with its connection can await the acknowledgement of what is not stored.
    let can_await = !session.is_persistent() && state.room(client) > 0;
    let qos = if can_await { qos.min(QoS::AtLeastOnce) } else { QoS::AtMostOnce };
    let (client_id, mut buffers) = (session.client_id.clone(), EncodeBuffers::default());
    let topic = Topic::new(SESSION_IDENTIFIER).expect("it has no wildcards");
    let outgoing = &mut Outgoing::new(
        Message::plain(topic, client_id.as_bytes()),
        &mut buffers,
        state.cx.clock.now(),
    );
    let options =
        DeliveryOptions { qos, retain: false, subscription_ids: [].into_iter().collect() };
    state.recipient(client).send(outgoing, options, Source::Unstored, Gate::OPEN);
}

pub(crate) fn announce_changes(state: &mut State, scratch: &mut Scratch) {
    let now = state.cx.clock.now();
    if state.cx.settings.sys_interval.is_some_and(|interval| state.system.is_due(now, interval)) {
        for figure in state.system.update(state.stats(), now) {
            route::announce(state, &mut scratch.route, message(&figure));
        }
    }
}

/// Sends the figures that a new subscription matches, as retained messages.
pub(super) fn send_figures(
    state: &mut State,
    scratch: &mut Scratch,
    client: Client,
    new: &Subscription,
) {
    if state.cx.settings.sys_interval.is_none() {
        return;
    }
    for figure in state.system.figures_for_newcomer(&state.stats()).iter() {
        let message = message(figure);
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

fn message((topic, payload): &Figure) -> Message<'_> {
    let topic = Topic::new(topic).expect("the names have no wildcards");
    Message { qos: QoS::AtMostOnce, retain: true, ..Message::plain(topic, payload.as_bytes()) }
}
