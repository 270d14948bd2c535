//! One network connection: its negotiated limits, its output, and its phase.
//!
//! What must outlive a connection belongs to its session.
//!
//! Code that runs once for each recipient of a fan-out is always inlined, and rare code never is.
//! Leaving that to the compiler costs about a fifth of the message rate.

mod aliases;
mod deferred;
mod negotiated;
mod outbox;
mod outgoing;
mod pool;
mod rate;
mod table;
mod trace;
mod transmit;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::num::NonZeroU16;

use mqtt_codec::{Packet, PacketId, Topic, Version};
use segment_store::{Offset, QueueId};

use self::aliases::{BrokerAliases, ClientAliases, Naming};
pub(crate) use self::negotiated::Negotiated;
use self::outbox::Outbox;
pub(crate) use self::outgoing::{EncodeBuffers, Outgoing, Stamp};
use self::pool::BufferPool;
pub(crate) use self::pool::SharedPayload;
use self::rate::Rate;
pub(crate) use self::table::Connections;
pub use self::table::Status;
pub(crate) use self::trace::MAX_TRACES;
pub use self::trace::TraceKind;
use self::trace::{TraceId, Traced, Traces};
use self::transmit::Load;
pub use self::transmit::Transmit;
use crate::access::{Login, Rights};
use crate::ids::SessionId;
use crate::log::Gate;
use crate::message::DeliveryOptions;
use crate::stats::BrokerStats;
use crate::time::Timestamp;

/// Backpressure: the broker stops reading a client that leaves this many bytes of replies unread.
const MAX_REPLY_BYTES: usize = 1 << 20;
/// A connection that has been refused on more topics than this is refused on all.
const MAX_REFUSED_TOPICS: usize = 4096;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    AwaitingConnect,
    Open(SessionId),
    /// The connection has ended for MQTT, but its last output is still being written.
    Closing,
    /// The connection is to be closed at once, and its remaining output is discarded.
    Abandoned,
}

/// Which of a connection's publishes are being refused for lack of space. The connection is closed
/// when there is room again, so that its client resends them in order.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) enum Refused {
    #[default]
    Nothing,
    /// Publishes on the topics with these hashes. An earlier one on each would have added to a
    /// backlog too large for the store, or needed memory for a new topic.
    Topics(BTreeSet<QueueId>),
    /// Every publish, since any later one would overtake the one that was refused.
    All,
}

impl Refused {
    /// Whether refusing one more topic would refuse them all.
    pub(crate) fn is_at_limit(&self) -> bool {
        matches!(self, Self::Topics(topics) if topics.len() >= MAX_REFUSED_TOPICS)
    }

    /// Whether a publish on `topic` would overtake one that was refused.
    #[inline]
    pub(crate) fn covers(&self, topic: Topic<'_>) -> bool {
        match self {
            Self::Nothing => false,
            Self::Topics(topics) => topics.contains(&QueueId::named(topic.as_str())),
            Self::All => true,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Connection {
    pub(crate) phase: Phase,
    pub(crate) negotiated: Negotiated,
    /// The remote address, or `None` for a client in this process.
    pub(crate) peer: Option<SocketAddr>,
    pub(crate) login: Login,
    pub(crate) rights: Rights,
    pub(crate) has_logged_forbidden: bool,
    pub(crate) opened_at: Timestamp,
    pub(crate) last_heard: Timestamp,
    pub(crate) rate: Rate,
    /// Backpressure from the disk: input is not read until this gate opens.
    pub(crate) paused_until: Gate,
    /// QoS 2 publishes on this connection that await their PUBREL.
    pub(crate) unreleased: u32,
    /// The socket's send buffer filled before the current `Transmit` was all written.
    pub(crate) is_blocked: bool,
    pub(crate) refused: Refused,
    /// The broker assigned the client id, and has not yet sent it on `$SYS/session_identifier`.
    pub(crate) has_unannounced_id: bool,
    /// The history has overtaken a replay, and the next message of a replay is to say so.
    pub(crate) has_untold_gap: bool,
    /// QoS 0 messages that this client was too slow for.
    pub(crate) dropped: u64,
    /// The part of `dropped` that the next event will report.
    pub(crate) unreported_drops: u32,
    /// The trace that this connection's packets are added to.
    pub(crate) trace: Option<TraceId>,
    pub(crate) client_aliases: Option<Box<ClientAliases>>,
    pub(crate) outbox: Outbox,
    broker_aliases: Option<Box<BrokerAliases>>,
    deadline: Option<Timestamp>,
    /// The bytes of a partly received packet that the driver holds for this connection.
    pub(crate) unfinished_bytes: u32,
    is_listed_ready: bool,
    is_listed_gated: bool,
}

impl Connection {
    /// Encodes `outgoing` for this client, and returns whether the client accepts a packet of that
    /// size [MQTT5-3.1.2-24]. If so, the packet must be queued next.
    #[inline(always)]
    pub(crate) fn prepare(
        &mut self,
        outgoing: &mut Outgoing<'_>,
        options: &DeliveryOptions,
    ) -> bool {
        let aliases = self.negotiated.topic_aliases;
        aliases.is_some_and(|most| self.prepare_aliased(outgoing, options, most))
            || self.prepare_unaliased(outgoing, options)
    }

    /// As [`Self::prepare`], for a packet that may leave out of turn and so must use no alias.
    #[inline(always)]
    pub(crate) fn prepare_unaliased(
        &self,
        outgoing: &mut Outgoing<'_>,
        options: &DeliveryOptions,
    ) -> bool {
        fits(&self.negotiated, outgoing, options, Naming::Topic)
    }

    #[inline(never)]
    fn prepare_aliased(
        &mut self,
        outgoing: &mut Outgoing<'_>,
        options: &DeliveryOptions,
        most: NonZeroU16,
    ) -> bool {
        let aliases = self.broker_aliases.get_or_insert_with(|| Box::new(BrokerAliases::new(most)));
        let naming = aliases.propose(outgoing.message.topic);
        let fits = fits(&self.negotiated, outgoing, options, naming);
        if let (true, Naming::NewAlias(_)) = (fits, naming) {
            aliases.assign(outgoing.message.topic);
        }
        fits
    }

    /// Refuses later publishes on `topic`, which would overtake one that was refused. An MQTT 3
    /// client is refused on every topic. So is a bridge, which resends all that follows a refusal.
    pub(crate) fn refuse_topic(&mut self, topic: Topic<'_>) {
        let hash = QueueId::named(topic.as_str());
        let goes_on =
            self.negotiated.version == Version::V5 && !matches!(self.login, Login::Bridge(_));
        match &mut self.refused {
            Refused::Nothing if goes_on => self.refused = Refused::Topics([hash].into()),
            Refused::Topics(topics) if topics.len() < MAX_REFUSED_TOPICS => _ = topics.insert(hash),
            _ => self.refused = Refused::All,
        }
    }

    /// Makes later QoS 0 messages wait for the session's stored messages below `mark`. It does
    /// nothing for a bridge, whose link may be down for weeks.
    #[inline]
    pub(crate) fn defer_behind(&mut self, mark: Offset) {
        if !matches!(self.login, Login::Bridge(_)) {
            self.outbox.defer_behind(mark);
        }
    }

    pub(crate) fn status(&self, durable: Offset) -> Status {
        match self.phase {
            Phase::Abandoned => Status::Closed,
            Phase::Closing if self.outbox.is_empty() => Status::Closed,
            _ if !self.paused_until.is_open(durable) => Status::Paused,
            Phase::Open(_) if self.rate.is_throttled => Status::Paused,
            _ if self.outbox.load().reply_bytes > MAX_REPLY_BYTES => Status::Paused,
            _ => Status::Reading,
        }
    }
}

#[inline(always)]
fn fits(
    negotiated: &Negotiated,
    outgoing: &mut Outgoing<'_>,
    options: &DeliveryOptions,
    naming: Naming,
) -> bool {
    outgoing.encode(negotiated.version, options, naming) && negotiated.accepts(outgoing.len_bytes())
}

/// Queues packets on one connection, which is already listed as ready.
pub(crate) struct Writer<'a> {
    connection: &'a mut Connection,
    pool: &'a mut BufferPool,
    stats: &'a mut BrokerStats,
    traces: &'a mut Traces,
}

impl Writer<'_> {
    /// Queues a packet other than PUBLISH, unless the client accepts none so large.
    #[inline]
    pub(crate) fn reply(&mut self, gate: Gate, packet: &Packet<'_>) {
        let Connection { outbox, negotiated, peer, .. } = self.connection;
        outbox.hold(gate);
        let buffer = outbox.buffer(self.pool);
        let start = buffer.len();
        if packet.encode(negotiated.version, buffer).is_err()
            || !negotiated.accepts(buffer.len() - start)
        {
            buffer.truncate(start);
            tracing::warn!(peer = %Peer(*peer), "{} is too large for the client", packet.name());
            return;
        }
        tracing::trace!(target: "protocol", peer = %Peer(*peer), "sending {packet}");
        let load = Load { reply_bytes: buffer.len() - start, ..Load::default() };
        outbox.appended(load, None, self.pool);
        self.stats.messages_sent += 1;
        if self.connection.trace.is_some() {
            self.traces.add_reply(self.connection, packet);
        }
    }

    /// Queues a prepared live QoS 0 message, or if `is_deferred`, holds it behind older messages.
    #[inline(always)]
    pub(crate) fn publish_droppable(
        &mut self,
        gate: Gate,
        outgoing: &mut Outgoing<'_>,
        is_deferred: bool,
    ) {
        let load = Load {
            droppable_bytes: outgoing.len_bytes(),
            droppable_messages: 1,
            ..Load::default()
        };
        if is_deferred {
            self.connection.outbox.defer(gate, load, outgoing, self.pool);
            self.count(outgoing, None);
        } else {
            self.publish(gate, outgoing, None, load);
        }
    }

    /// Queues a prepared message that is never dropped for slowness. The client must have room.
    #[inline(always)]
    pub(crate) fn publish_paced(
        &mut self,
        gate: Gate,
        outgoing: &mut Outgoing<'_>,
        packet_id: Option<PacketId>,
    ) {
        let load = Load { paced_bytes: outgoing.len_bytes(), ..Load::default() };
        self.publish(gate, outgoing, packet_id, load);
    }

    #[inline(always)]
    fn publish(
        &mut self,
        gate: Gate,
        outgoing: &mut Outgoing<'_>,
        id: Option<PacketId>,
        load: Load,
    ) {
        let outbox = &mut self.connection.outbox;
        outbox.hold(gate);
        if outgoing.write(id, outbox.buffer(self.pool)) {
            outbox.appended(load, None, self.pool);
        } else {
            self.queue_large_payload(outgoing, load);
        }
        self.count(outgoing, id);
    }

    #[inline(never)]
    fn queue_large_payload(&mut self, outgoing: &mut Outgoing<'_>, load: Load) {
        let outbox = &mut self.connection.outbox;
        match outgoing.payload_in_log() {
            Some(payload) => outbox.appended_head(load, payload, self.pool),
            None => outbox.appended(load, Some(outgoing.share_payload(self.pool)), self.pool),
        }
    }

    #[inline(always)]
    fn count(&mut self, outgoing: &Outgoing<'_>, packet_id: Option<PacketId>) {
        self.stats.messages_sent += 1;
        self.stats.publishes_sent += 1;
        self.stats.publish_bytes_sent += outgoing.payload_bytes() as u64;
        if tracing::enabled!(target: "protocol", tracing::Level::TRACE) {
            self.log(outgoing, packet_id);
        }
        if self.connection.trace.is_some() {
            self.traces.add_publish(self.connection, outgoing, packet_id);
        }
    }

    #[cold]
    fn log(&self, outgoing: &Outgoing<'_>, packet_id: Option<PacketId>) {
        tracing::trace!(
            target: "protocol",
            peer = %Peer(self.connection.peer),
            topic = ?outgoing.message.topic.as_str(),
            packet_id = packet_id.map(PacketId::get),
            payload_bytes = outgoing.payload_bytes(),
            "sending PUBLISH",
        );
    }
}

pub(crate) struct Peer(pub(crate) Option<SocketAddr>);

impl std::fmt::Display for Peer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0 {
            Some(address) => address.fmt(f),
            None => f.write_str("in-process"),
        }
    }
}
