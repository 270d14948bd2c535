//! MQTT's rules: what each packet, and the passing of time, does to the broker's state.
//!
//! Every event is applied at once and in full. Output that promises durability waits behind a
//! [`Gate`] until the group commit that covers it has finished.

mod access;
mod acknowledge;
mod announce;
mod close;
mod connect;
mod events;
mod inbound;
mod memory;
mod publish;
mod read;
mod refuse;
mod replay;
mod report;
mod room;
mod route;
mod state;
mod subscribe;
mod system;
mod timer;
mod violation;

use mqtt_codec::{Packet, PropertiesBuf};

pub(crate) use self::access::{disconnect_logins, set_authorizer};
pub(crate) use self::announce::{announce_changes, announce_connectors};
pub(crate) use self::close::{Cause, close, end_session};
pub(crate) use self::events::{EventBacklogs, close_event_sums, publish_events, tick_events};
pub use self::inbound::{Inbound, Packets};
pub(crate) use self::memory::enforce_memory_limits;
pub(crate) use self::read::{handle_piece, handle_read, pump, resume_reader};
pub(crate) use self::replay::start as start_replay;
pub use self::report::REPORT_TOPIC;
pub(crate) use self::room::{handle_space, lacks_memory_to_queue, report_no_memory};
pub(crate) use self::route::{Publisher, RouteBuffers, route};
pub(crate) use self::state::State;
pub(crate) use self::subscribe::{subscribe_lane, unsubscribe};
pub(crate) use self::timer::handle_deadlines;
use self::violation::Violation;
use crate::connection::{Peer, Phase};
use crate::delivery::Client;
use crate::ids::ConnectionId;
use crate::log::Gate;

/// Buffers that are reused from one message to the next.
#[derive(Debug, Default)]
pub(crate) struct Scratch {
    properties: PropertiesBuf,
    pub(crate) route: RouteBuffers,
}

impl Scratch {
    pub(crate) fn trim(&mut self) {
        self.route.encode.trim();
    }
}

pub(crate) fn handle_packets(
    state: &mut State,
    scratch: &mut Scratch,
    connection: ConnectionId,
    packets: &Packets<'_>,
) {
    state.router.prefetch(&packets.list);
    let mut list = packets.list.iter();
    let applied = list.try_for_each(|packet| handle_packet(state, scratch, connection, packet));
    match applied.err().or_else(|| packets.error.clone()) {
        Some(violation) => close(state, connection, Cause::Violation(violation)),
        None => pump(state, connection),
    }
}

#[inline]
fn handle_packet(
    state: &mut State,
    scratch: &mut Scratch,
    connection: ConnectionId,
    packet: &Packet<'_>,
) -> Result<(), Violation> {
    let (phase, peer) = (state.connections[connection].phase, &state.connections[connection].peer);
    tracing::trace!(target: "protocol", peer = %Peer(*peer), "received {packet}");
    state.cx.stats.messages_received += 1;
    if state.connections[connection].trace.is_some() {
        state.connections.trace_received(connection, packet);
    }
    let client = match (phase, packet) {
        (Phase::Open(session), _) => Client { connection, session },
        (Phase::AwaitingConnect, Packet::Connect(connect)) => {
            state.connections[connection].trace = state.connections.traces.find(connect.client_id);
            state.connections.trace_received(connection, packet);
            return connect::handle(state, connection, connect).inspect_err(|violation| {
                events::report_refused_login(state, connection, connect, violation)
            });
        }
        // [MQTT-3.1.0-1]
        (Phase::AwaitingConnect, _) => return Err(Violation::BeforeConnect(packet.name())),
        (Phase::Closing | Phase::Abandoned, _) => return Ok(()),
    };
    let State { cx, connections, sessions, groups, .. } = state;
    match packet {
        Packet::Publish(publish) => publish::handle(state, scratch, client, publish)?,
        Packet::PubAck(ack) => acknowledge::handle_puback(cx, sessions, groups, client, ack)?,
        Packet::PubRec(ack) => acknowledge::handle_pubrec(state, client, ack)?,
        Packet::PubRel(ack) => acknowledge::handle_pubrel(state, client, ack),
        Packet::PubComp(ack) => acknowledge::handle_pubcomp(cx, sessions, client, ack)?,
        Packet::Subscribe(request) => subscribe::handle_subscribe(state, scratch, client, request)?,
        Packet::Unsubscribe(request) => subscribe::handle_unsubscribe(state, client, request),
        Packet::PingReq => {
            connections.writer(connection, &mut cx.stats).reply(Gate::OPEN, &Packet::PingResp)
        }
        Packet::Disconnect(disconnect) => close::handle_disconnect(state, client, disconnect)?,
        // [MQTT-3.1.0-2] [MQTT5-4.12.0-7]
        Packet::Connect(_)
        | Packet::Auth(_)
        | Packet::ConnAck(_)
        | Packet::SubAck(_)
        | Packet::UnsubAck(_)
        | Packet::PingResp => return Err(Violation::Unexpected(packet.name())),
    }
    Ok(())
}
