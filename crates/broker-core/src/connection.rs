//! One network connection: its terms, its output, and how far it has come.
//!
//! What must outlive a connection belongs to its session.
//!
//! What runs once for each recipient of a fan-out is always inlined, and what is rare never is. Left
//! to the compiler, the calls cost about a fifth of the rate.

mod aliases;
mod outbox;
mod outgoing;
mod pool;
mod rate;
mod table;
mod terms;

use std::net::SocketAddr;
use std::num::NonZeroU16;

use mqtt_codec::{Packet, PacketId};
use segment_store::Offset;

use self::aliases::{BrokerAliases, ClientAliases, Naming};
pub use self::outbox::Transmit;
use self::outbox::{Load, Outbox};
pub(crate) use self::outgoing::{EncodeBuffers, Outgoing};
use self::pool::BufferPool;
use self::rate::Rate;
pub(crate) use self::table::Connections;
pub use self::table::{ConnectionId, Status};
pub(crate) use self::terms::Terms;
use crate::BrokerStats;
use crate::access::{Login, Rights};
use crate::fetch::{Frontier, Ticket};
use crate::journal::Gate;
use crate::message::Grant;
use crate::session::SessionId;
use crate::time::Timestamp;

/// With this many bytes of replies unread, a client is not read either.
const MAX_REPLY_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    AwaitingConnect,
    Open(SessionId),
    /// Finished as far as MQTT goes. Its last output is still leaving.
    Closing,
    /// Its last output took too long.
    Abandoned,
}

#[derive(Debug)]
pub(crate) struct Connection {
    pub(crate) phase: Phase,
    pub(crate) terms: Terms,
    /// None for a client in this process.
    pub(crate) peer: Option<SocketAddr>,
    pub(crate) login: Login,
    pub(crate) rights: Rights,
    /// A publish that it had no right to has been logged.
    pub(crate) has_trespassed: bool,
    pub(crate) opened_at: Timestamp,
    pub(crate) last_heard: Timestamp,
    pub(crate) rate: Rate,
    /// Input is not read until this gate opens, because the disk is behind.
    pub(crate) paused_until: Gate,
    /// QoS 2 publishes on this connection that await their PUBREL.
    pub(crate) unreleased: u32,
    /// The read from the log that is under way for this connection.
    pub(crate) fetch: Option<Ticket>,
    /// Only if its session has many subscriptions, and has been behind.
    pub(crate) frontier: Option<Box<Frontier>>,
    /// The socket would not take all of the current transmit.
    pub(crate) is_blocked: bool,
    /// Storage was full for one of its publishes, so all that follow are refused too.
    pub(crate) is_refused: bool,
    /// QoS 0 messages that this client was too slow for.
    pub(crate) dropped: u64,
    pub(crate) client_aliases: Option<Box<ClientAliases>>,
    pub(crate) outbox: Outbox,
    broker_aliases: Option<Box<BrokerAliases>>,
    deadline: Option<Timestamp>,
    /// What its driver holds of a packet that has begun to arrive.
    pub(crate) unfinished_bytes: u32,
    is_listed_ready: bool,
    is_listed_gated: bool,
}

impl Connection {
    fn new(peer: Option<SocketAddr>, now: Timestamp) -> Self {
        Self {
            phase: Phase::AwaitingConnect,
            terms: Terms::UNSTATED,
            peer,
            login: Login::Unchecked,
            rights: Rights::default(),
            has_trespassed: false,
            opened_at: now,
            last_heard: now,
            rate: Rate::default(),
            paused_until: Gate::OPEN,
            unreleased: 0,
            fetch: None,
            frontier: None,
            is_blocked: false,
            is_refused: false,
            dropped: 0,
            client_aliases: None,
            outbox: Outbox::default(),
            broker_aliases: None,
            deadline: None,
            unfinished_bytes: 0,
            is_listed_ready: false,
            is_listed_gated: false,
        }
    }

    /// Encodes `outgoing` for this client, and returns whether the client accepts a packet of that
    /// size [MQTT5-3.1.2-24]. If so, the packet must be queued next.
    #[inline(always)]
    pub(crate) fn prepare(&mut self, outgoing: &mut Outgoing<'_>, grant: &Grant) -> bool {
        self.terms.topic_aliases.is_some_and(|most| self.prepare_aliased(outgoing, grant, most))
            || self.prepare_unaliased(outgoing, grant)
    }

    /// As [`Self::prepare`], for a packet that may leave out of turn and so must use no alias.
    #[inline(always)]
    pub(crate) fn prepare_unaliased(&self, outgoing: &mut Outgoing<'_>, grant: &Grant) -> bool {
        fits(&self.terms, outgoing, grant, Naming::Topic)
    }

    #[inline(never)]
    fn prepare_aliased(
        &mut self,
        outgoing: &mut Outgoing<'_>,
        grant: &Grant,
        most: NonZeroU16,
    ) -> bool {
        let aliases = self.broker_aliases.get_or_insert_with(|| Box::new(BrokerAliases::new(most)));
        let naming = aliases.propose(outgoing.message.topic);
        let fits = fits(&self.terms, outgoing, grant, naming);
        if let (true, Naming::NewAlias(_)) = (fits, naming) {
            aliases.assign(outgoing.message.topic);
        }
        fits
    }

    fn status(&self, durable: Offset) -> Status {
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
fn fits(terms: &Terms, outgoing: &mut Outgoing<'_>, grant: &Grant, naming: Naming) -> bool {
    outgoing.encode(terms.version, grant, naming) && terms.accepts(outgoing.len_bytes())
}

/// Queues packets on one connection, which is already listed as ready.
pub(crate) struct Writer<'a> {
    connection: &'a mut Connection,
    pool: &'a mut BufferPool,
    stats: &'a mut BrokerStats,
}

impl Writer<'_> {
    /// Queues a packet other than PUBLISH, unless the client accepts none so large.
    #[inline]
    pub(crate) fn reply(&mut self, gate: Gate, packet: &Packet<'_>) {
        let Connection { outbox, terms, peer, .. } = self.connection;
        outbox.hold(gate);
        let buffer = outbox.buffer(self.pool);
        let start = buffer.len();
        if packet.encode(terms.version, buffer).is_err() || !terms.accepts(buffer.len() - start) {
            buffer.truncate(start);
            tracing::warn!(peer = %Peer(*peer), "{} is too large for the client", packet.name());
            return;
        }
        tracing::trace!(target: "protocol", peer = %Peer(*peer), "sending {packet}");
        let load = Load { reply_bytes: buffer.len() - start, ..Load::default() };
        outbox.appended(load, None, self.pool);
        self.stats.messages_sent += 1;
    }

    /// Queues a prepared live QoS 0 message, or defers it while retained messages are owed.
    #[inline(always)]
    pub(crate) fn publish_droppable(&mut self, gate: Gate, outgoing: &mut Outgoing<'_>) {
        let load = Load {
            droppable_bytes: outgoing.len_bytes(),
            droppable_messages: 1,
            ..Load::default()
        };
        if self.connection.outbox.is_deferring() {
            self.connection.outbox.defer(gate, load, outgoing, self.pool);
            self.count(outgoing, None);
        } else {
            self.publish(gate, outgoing, None, load);
        }
    }

    /// Queues a prepared message that was given room.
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
        let is_whole = outgoing.write(id, outbox.buffer(self.pool));
        let shared = (!is_whole).then(|| outgoing.share_payload(self.pool));
        outbox.appended(load, shared, self.pool);
        self.count(outgoing, id);
    }

    #[inline(always)]
    fn count(&mut self, outgoing: &Outgoing<'_>, packet_id: Option<PacketId>) {
        self.stats.messages_sent += 1;
        self.stats.publishes_sent += 1;
        self.stats.publish_bytes_sent += outgoing.message.payload.len() as u64;
        if tracing::enabled!(target: "protocol", tracing::Level::TRACE) {
            self.trace(outgoing, packet_id);
        }
    }

    #[cold]
    fn trace(&self, outgoing: &Outgoing<'_>, packet_id: Option<PacketId>) {
        tracing::trace!(
            target: "protocol",
            peer = %Peer(self.connection.peer),
            topic = ?outgoing.message.topic.as_str(),
            packet_id = packet_id.map(PacketId::get),
            payload_bytes = outgoing.message.payload.len(),
            "sending PUBLISH",
        );
    }
}

/// The far end of a connection, as logs name it.
pub(crate) struct Peer(pub(crate) Option<SocketAddr>);

impl std::fmt::Display for Peer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0 {
            Some(address) => address.fmt(f),
            None => f.write_str("in-process"),
        }
    }
}
