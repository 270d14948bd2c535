//! What the broker itself publishes under `$SYS`: its figures, and the id that it gave a client.

use mqtt_codec::{QoS, Topic};

use super::{Client, Scratch, access, deliver, route};
use crate::connection::{EncodeBuffers, Outgoing};
use crate::journal::Gate;
use crate::message::{Grant, Message};
use crate::session::{Source, Subscription};
use crate::state::State;
use crate::system::Figure;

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
    let can_await = !session.is_persistent() && deliver::room(state, client) > 0;
    let qos = if can_await { qos.min(QoS::AtLeastOnce) } else { QoS::AtMostOnce };
    let (client_id, mut buffers) = (session.client_id.clone(), EncodeBuffers::default());
    let topic = Topic::new(SESSION_IDENTIFIER).expect("it has no wildcards");
    let outgoing = &mut Outgoing::new(
        Message::plain(topic, client_id.as_bytes()),
        &mut buffers,
        state.clock.now(),
    );
    let grant = Grant { qos, retain: false, subscription_ids: [].into_iter().collect() };
    deliver::send(state, client, outgoing, grant, Source::Unstored, Gate::OPEN);
}

pub(crate) fn announce_changes(state: &mut State, scratch: &mut Scratch) {
    let now = state.clock.now();
    if state.settings.sys_interval.is_some_and(|interval| state.system.is_due(now, interval)) {
        for figure in state.system.update(state.stats(), now) {
            route::announce(state, &mut scratch.route, message(&figure));
        }
    }
}

/// Sends the figures that a new subscription matches, as retained messages.
pub(super) fn greet(state: &mut State, scratch: &mut Scratch, client: Client, new: &Subscription) {
    if state.settings.sys_interval.is_none() {
        return;
    }
    for figure in state.system.figures_for_newcomer(&state.stats()).iter() {
        let message = message(figure);
        if new.filter.as_filter().matches(message.topic)
            && access::check_read(state, client, message.topic)
        {
            let grant = Grant::new(&message, [new.wish()]);
            let grant = Grant { qos: QoS::AtMostOnce, retain: true, ..grant };
            let outgoing =
                &mut Outgoing::new(message, &mut scratch.route.encode, state.clock.now());
            deliver::send_in_turn(state, client, outgoing, &grant, Gate::OPEN);
        }
    }
}

fn message((topic, payload): &Figure) -> Message<'_> {
    let topic = Topic::new(topic).expect("the names have no wildcards");
    Message { qos: QoS::AtMostOnce, retain: true, ..Message::plain(topic, payload.as_bytes()) }
}
