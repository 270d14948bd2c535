//! Telling subscribers the figures under `$SYS`.

use mqtt_codec::{QoS, Topic};

use super::{Client, Scratch, access, deliver, route};
use crate::connection::Outgoing;
use crate::journal::Gate;
use crate::message::{Grant, Message};
use crate::session::Subscription;
use crate::state::State;
use crate::system::Figure;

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
            deliver::send_droppable(state, client, outgoing, &grant, Gate::OPEN);
        }
    }
}

fn message((topic, payload): &Figure) -> Message<'_> {
    let topic = Topic::new(topic).expect("the names have no wildcards");
    Message { qos: QoS::AtMostOnce, retain: true, ..Message::plain(topic, payload.as_bytes()) }
}
