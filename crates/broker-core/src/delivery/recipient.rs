//! Giving one message to one client.

use mqtt_codec::{Packet, QoS, Topic};
use segment_store::Offset;

use super::Sessions;
use crate::connection::{Connections, Outgoing, Stamp, Writer};
use crate::context::Context;
use crate::event::{Why, is_event_topic};
use crate::ids::{ConnectionId, SessionId};
use crate::log::{Gate, Source};
use crate::message::DeliveryOptions;
use crate::routing::Subscriber;
use crate::settings::Settings;
use crate::time::Timestamp;

/// An open connection and its session.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Client {
    pub(crate) connection: ConnectionId,
    pub(crate) session: SessionId,
}

impl From<&Subscriber> for Client {
    #[inline]
    fn from(subscriber: &Subscriber) -> Self {
        Self { connection: subscriber.connection, session: subscriber.session }
    }
}

impl Client {
    /// How many more messages the client can take now, of those that can wait in the log.
    #[inline(always)]
    pub(crate) fn room(
        self,
        connections: &Connections,
        sessions: &Sessions,
        settings: &Settings,
    ) -> usize {
        if !connections.has_paced_room(self.connection, settings) {
            return 0;
        }
        sessions[self.session].inflight.room(connections[self.connection].negotiated.window)
    }
}

/// A client that is about to be sent a packet. Methods take `self` by value, so that in a fan-out it
/// stays in registers.
pub(crate) struct Recipient<'a> {
    cx: &'a mut Context,
    connections: &'a mut Connections,
    sessions: &'a mut Sessions,
    client: Client,
}

impl<'a> Recipient<'a> {
    #[inline(always)]
    pub(crate) fn new(
        cx: &'a mut Context,
        connections: &'a mut Connections,
        sessions: &'a mut Sessions,
        client: Client,
    ) -> Self {
        Self { cx, connections, sessions, client }
    }

    #[inline(always)]
    fn writer(self) -> Writer<'a> {
        self.connections.writer(self.client.connection, &mut self.cx.stats)
    }

    /// Whether the client may read `topic`. If not, the message is counted as forbidden.
    #[inline(always)]
    pub(crate) fn check_read(self, topic: Topic<'_>) -> bool {
        let is_allowed = self.connections[self.client.connection].rights.may_read(topic);
        self.cx.stats.deliveries_forbidden += u64::from(!is_allowed);
        is_allowed
    }

    /// The stamp for this client's next message from a history.
    #[inline]
    pub(crate) fn stamp(self, offset: Offset, time: Option<Timestamp>) -> Option<Stamp> {
        let time = self.cx.calendar.date_of(time?);
        let follows_gap =
            std::mem::take(&mut self.connections[self.client.connection].has_untold_gap);
        Some(Stamp { offset, time, follows_gap })
    }

    /// Queues an acknowledgement of any kind, to be sent no sooner than `gate` opens.
    pub(crate) fn acknowledge(self, gate: Gate, packet: &Packet<'_>) {
        let gate = self.cx.acknowledgement_gate(gate);
        self.writer().reply(gate, packet);
    }

    /// Sends a message for which `client` has room, or drops one that is too large for it.
    #[inline(always)]
    pub(crate) fn send(
        self,
        outgoing: &mut Outgoing<'_>,
        options: DeliveryOptions,
        source: Source,
        gate: Gate,
    ) {
        if self.connections[self.client.connection].prepare(outgoing, &options) {
            self.send_prepared(outgoing, options, source, gate);
        } else {
            self.drop_too_large(outgoing);
        }
    }

    #[inline(always)]
    pub(crate) fn send_prepared(
        self,
        outgoing: &mut Outgoing<'_>,
        options: DeliveryOptions,
        source: Source,
        gate: Gate,
    ) {
        if options.qos == QoS::AtMostOnce {
            return self.writer().publish_paced(gate, outgoing, None);
        }
        let session = &mut self.sessions[self.client.session];
        let (packet_id, id_gate) = session.start_delivery(&mut self.cx.journal, options, source);
        self.sessions.note_progress(self.client.session);
        self.cx.stats.messages_inflight += 1;
        self.writer().publish_paced(gate.max(id_gate), outgoing, Some(packet_id));
    }

    /// Sends a live QoS 0 message after any older ones that wait in the log for the session, or
    /// drops it if the client is too far behind.
    #[inline(always)]
    pub(crate) fn send_in_turn(
        self,
        outgoing: &mut Outgoing<'_>,
        options: &DeliveryOptions,
        gate: Gate,
    ) {
        let is_deferred = self.connections[self.client.connection].outbox.is_deferring();
        self.send_droppable(outgoing, options, gate, is_deferred);
    }

    /// Queues a QoS 0 message, or defers it if `is_deferred`. Drops it if the client is too slow.
    #[inline(always)]
    pub(crate) fn send_droppable(
        self,
        outgoing: &mut Outgoing<'_>,
        options: &DeliveryOptions,
        gate: Gate,
        is_deferred: bool,
    ) {
        if !self.connections.has_droppable_room(self.client.connection, &self.cx.settings) {
            return self.drop_for_slowness(outgoing.message.topic);
        }
        let connection = &mut self.connections[self.client.connection];
        let fits = if is_deferred {
            connection.prepare_unaliased(outgoing, options)
        } else {
            connection.prepare(outgoing, options)
        };
        if fits {
            self.writer().publish_droppable(gate, outgoing, is_deferred);
        } else {
            self.drop_too_large(outgoing);
        }
    }

    /// Counts a QoS 0 drop, and logs a connection's first. The total is logged when it closes.
    #[cold]
    pub(crate) fn drop_for_slowness(self, topic: Topic<'_>) {
        self.cx.stats.count_drops(|drops| &mut drops.slow_client, 1);
        let connection = &mut self.connections[self.client.connection];
        connection.dropped += 1;
        // The drop of an event is not reported, since the report might be dropped in turn.
        if !is_event_topic(topic.as_str()) {
            if connection.unreported_drops == 0 {
                self.cx.events.slow_connections.push(self.client.connection);
            }
            connection.unreported_drops = connection.unreported_drops.saturating_add(1);
        }
        if connection.dropped == 1 {
            let client_id = &self.sessions[self.client.session].client_id;
            tracing::warn!(
                ?client_id,
                "dropping QoS 0 messages for a client that reads too slowly"
            );
        }
    }

    /// Counts and logs a message that exceeds the client's Maximum Packet Size [MQTT5-3.1.2-25].
    #[cold]
    pub(crate) fn drop_too_large(self, outgoing: &Outgoing<'_>) {
        self.cx.stats.count_drops(|drops| &mut drops.too_large, 1);
        if !is_event_topic(outgoing.message.topic.as_str()) {
            let address = self.connections[self.client.connection].peer;
            let subject = self.sessions[self.client.session].subject(address);
            self.cx.events.add_drops(subject, Why::TOO_LARGE, 1);
        }
        tracing::warn!(
            client_id = ?self.sessions[self.client.session].client_id,
            topic = ?outgoing.message.topic.as_str(),
            payload_bytes = outgoing.payload_bytes(),
            "dropping a message that is larger than its client accepts",
        );
    }
}
