//! MQTT's rules: what each packet, and the passing of time, does to the broker's state.
//!
//! Every event is applied at once and in full. What must be durable before it is seen leaves
//! behind a gate.

mod access;
mod acknowledge;
mod announce;
mod backlog;
mod close;
mod connect;
mod deliver;
mod group;
mod memory;
mod narrow;
mod piece;
mod publish;
mod refuse;
mod room;
mod route;
mod subscribe;
mod timer;
mod violation;

use mqtt_codec::{Packet, PropertiesBuf};

pub(crate) use self::access::{disconnect_logins, set_authorizer};
pub(crate) use self::announce::announce_changes;
pub(crate) use self::backlog::pump;
pub(crate) use self::close::{Cause, close, end_session};
pub(crate) use self::group::pump as pump_group;
pub(crate) use self::memory::enforce_memory_limits;
pub(crate) use self::piece::handle_piece;
pub(crate) use self::publish::{post, replay};
pub(crate) use self::room::{NoRoom, handle_space};
use self::route::RouteBuffers;
pub(crate) use self::timer::handle_deadlines;
pub(crate) use self::violation::Violation;
use crate::audit::Holder;
use crate::connection::{ConnectionId, Peer, Phase};
use crate::fetch::{Need, Purpose, Read};
use crate::inbound::Packets;
use crate::journal::Gate;
use crate::router::Subscriber;
use crate::session::SessionId;
use crate::state::{State, report_damage};

/// An open connection and its session.
#[derive(Debug, Clone, Copy)]
struct Client {
    connection: ConnectionId,
    session: SessionId,
}

impl From<&Subscriber> for Client {
    #[inline]
    fn from(subscriber: &Subscriber) -> Self {
        Self { connection: subscriber.connection, session: subscriber.session }
    }
}

/// Buffers that are reused from one message to the next.
#[derive(Debug, Default)]
pub(crate) struct Scratch {
    properties: PropertiesBuf,
    route: RouteBuffers,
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
    let applied = packets
        .list
        .iter()
        .try_for_each(|packet| handle_packet(state, scratch, connection, packet));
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
    state.stats.messages_received += 1;
    let client = match (phase, packet) {
        (Phase::Open(session), _) => Client { connection, session },
        (Phase::AwaitingConnect, Packet::Connect(connect)) => {
            return connect::handle(state, connection, connect);
        }
        // [MQTT-3.1.0-1]
        (Phase::AwaitingConnect, _) => return Err(Violation::BeforeConnect(packet.name())),
        (Phase::Closing | Phase::Abandoned, _) => return Ok(()),
    };
    match packet {
        Packet::Publish(publish) => publish::handle(state, scratch, client, publish)?,
        Packet::PubAck(ack) => acknowledge::handle_puback(state, client, ack)?,
        Packet::PubRec(ack) => acknowledge::handle_pubrec(state, client, ack)?,
        Packet::PubRel(ack) => acknowledge::handle_pubrel(state, client, ack),
        Packet::PubComp(ack) => acknowledge::handle_pubcomp(state, client, ack)?,
        Packet::Subscribe(request) => subscribe::handle_subscribe(state, scratch, client, request)?,
        Packet::Unsubscribe(request) => subscribe::handle_unsubscribe(state, client, request),
        Packet::PingReq => state.writer(connection).reply(Gate::OPEN, &Packet::PingResp),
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

pub(crate) fn handle_read(state: &mut State, scratch: &mut Scratch, read: Read) {
    let Read { ticket, purpose, page } = read;
    for damage in &page.damage {
        let cost = describe_loss(state, &purpose);
        report_damage(&mut state.stats, damage, cost);
    }
    if matches!(purpose, Purpose::Session(_, Need::Backlog) | Purpose::Group(_)) {
        state.note_passed(&page);
    }
    let buffers = &mut scratch.route.encode;
    match purpose {
        Purpose::Session(connection, need) => {
            if let Some(found) = state.connections.get_mut(connection)
                && found.fetch.take_if(|own| *own == ticket).is_some()
                && let Phase::Open(session) = found.phase
            {
                backlog::handle_page(state, buffers, Client { connection, session }, need, &page);
                pump(state, connection);
            }
        }
        Purpose::Group(queue) => {
            if let Some(found) = state.groups.get_mut(queue)
                && found.fetch.take_if(|own| *own == ticket).is_some()
            {
                group::handle_page(state, buffers, queue, &page);
                group::pump(state, queue);
            }
        }
    }
}

fn describe_loss(state: &mut State, purpose: &Purpose) -> String {
    let reader = match *purpose {
        Purpose::Session(_, Need::Retained(..)) => return "a retained message".into(),
        Purpose::Session(id, _) => match state.connections.get_mut(id).map(|found| found.phase) {
            Some(Phase::Open(session)) => Some(Holder::Session(session)),
            _ => None,
        },
        Purpose::Group(queue) => state.groups.get(queue).map(|_| Holder::Group(queue)),
    };
    reader.map_or("a message".into(), |reader| format!("a message for {}", reader.describe(state)))
}
