//! Forwards packets between the core and the remote broker, as a state machine with no I/O.
//!
//! Each broker's acknowledgement is passed to the other, so neither deletes a message before the
//! other has it. A crash here loses nothing: both brokers resend on the next connection.

mod echo;
mod filters;
mod handshake;
mod inbound;
mod io;
mod marker;
mod message;
mod outbound;
mod parked;
mod poison;
mod refused;
mod requests;
mod stale_ids;
mod state;
#[cfg(test)]
mod tests;
mod window;

use std::time::{Duration, Instant};

use broker_core::Settings;
use broker_core::dispatch::{BRIDGE_PREFIX, is_incoming_replay};
use mqtt_codec::{
    Packet, Properties, Publish, QoS, RetainHandling, SubscribeOptions, Topic, Version,
};

use self::filters::Filters;
use self::handshake::Handshake;
use self::inbound::Inbound;
pub(super) use self::io::{Admission, Commit, Io, LetterError, SPARE_IDS, ToCore};
pub(super) use self::marker::invalidate;
use self::outbound::Outbound;
use self::requests::{Request, Requests};
use self::stale_ids::IdReleaser;
use self::state::{Context, Counters, Ping};
pub(super) use self::state::{Negotiated, RunState, Siblings, StoredState};
pub(super) use self::window::{Flight, Window};
use super::plan::Plan;
use super::status::{BridgeState, BridgeStatus};

/// Reading from the remote broker pauses while this many bytes wait for the core.
const MAX_UNREAD_BYTES: usize = 256 << 10;

pub(super) struct Forwarder<'a> {
    cx: Context<'a>,
    handshake: Handshake,
    filters: Filters,
    outbound: Outbound,
    inbound: Inbound,
}

impl<'a> Forwarder<'a> {
    pub(super) fn new(
        plan: &'a Plan,
        settings: &'a Settings,
        run: &'a mut RunState,
        mut remote: Negotiated,
        stored: StoredState,
        now: Instant,
    ) -> Self {
        if run.has_qos2 == Some(false) {
            remote.max_qos = remote.max_qos.min(QoS::AtLeastOnce);
        }
        let uses_qos2 = plan.bridge.qos.min(remote.max_qos) == QoS::ExactlyOnce;
        let mut cx = Context {
            plan,
            settings,
            remote,
            run,
            session: stored.session,
            markers: stored.markers,
            is_unrecorded: false,
            prefixes: stored.prefixes,
            ceded: stored.ceded,
            carried: stored.carried,
            releaser: IdReleaser::new(uses_qos2, stored.next_sequence, stored.deliveries),
            log_end: stored.log_end,
            pings: Default::default(),
            requests: Requests::new(&remote),
            to_core: ToCore::default(),
            counters: Counters::default(),
            forwarded: 0,
            has_progressed: false,
            is_cloned: false,
        };
        warn_of_expiry(&mut cx);
        Self {
            handshake: Handshake::new(&mut cx, now),
            filters: Filters::default(),
            outbound: Outbound::new(&mut cx, stored.releases, now),
            inbound: Inbound::new(stored.receipts),
            cx,
        }
    }

    pub(super) fn handle_remote(&mut self, packet: &Packet<'_>, now: Instant) {
        let Self { cx, handshake, filters, outbound, inbound } = self;
        match packet {
            Packet::Publish(publish) => inbound.handle_publish(cx, publish),
            Packet::PubRel(ack) => inbound.handle_pubrel(cx, ack.packet_id),
            Packet::PubAck(ack) | Packet::PubRec(ack) => outbound.handle_answer(cx, ack, now),
            Packet::PubComp(ack) => outbound.handle_pubcomp(cx, ack.packet_id),
            Packet::SubAck(ack) | Packet::UnsubAck(ack) => match cx.requests.take(ack) {
                Some((Request::Probe, reasons)) => handshake.handle_probe(cx, inbound, &reasons),
                Some((Request::PlaceMarkers, reasons)) => handshake.handle_placed(cx, &reasons),
                Some((Request::EraseMarkers, _)) => handshake.handle_erased(cx),
                Some((Request::AddFilters, reasons)) => filters.handle_suback(cx, &reasons),
                Some((Request::RemoveFilters, _)) => filters.handle_unsuback(cx),
                None => {}
            },
            _ => {}
        }
    }

    pub(super) fn handle_pingresp(&mut self, now: Instant) {
        match self.cx.pings.pop_front() {
            Some(Ping::Outbound) => self.outbound.handle_pingresp(&mut self.cx, now),
            Some(Ping::Filters) => self.filters.handle_pingresp(),
            Some(Ping::Qos2) if self.cx.requests.awaits(Request::AddFilters) => {
                self.cx.run.has_qos2 = Some(false)
            }
            Some(Ping::Qos2) | None => {}
        }
    }

    pub(super) fn handle_core(&mut self, packet: &Packet<'_>, now: Instant) {
        let Self { cx, outbound, inbound, .. } = self;
        match packet {
            Packet::Publish(publish) if is_for_this_broker(publish) => {
                inbound.handle_replay(cx, publish)
            }
            Packet::Publish(publish) => outbound.handle_publish(cx, publish, now),
            Packet::PubRel(ack) => outbound.releases.push(ack.packet_id),
            Packet::PubAck(ack) | Packet::PubRec(ack) => inbound.handle_answer(cx, ack),
            Packet::PubComp(ack) => inbound.handle_pubcomp(ack.packet_id),
            _ => {}
        }
    }

    /// Handles the end of the remote connection, which a poison message may have caused.
    pub(super) fn handle_end(
        &mut self,
        cause: &mqtt_client::Error,
        io: &mut impl Io,
        now: Instant,
    ) {
        // Holdfast says why it ends a lane, so a trunk that just closes was cut.
        let cut = mqtt_client::Error::Silent(Duration::ZERO);
        let is_cut =
            self.cx.remote.is_trunk && !matches!(cause, mqtt_client::Error::Disconnected(_));
        let cause = if is_cut { &cut } else { cause };
        self.handshake.handle_end(&mut self.cx, cause);
        self.outbound.handle_end(&mut self.cx, cause, io, now);
    }

    /// Sends and stores whatever is now due.
    pub(super) fn pump(&mut self, io: &mut impl Io, now: Instant) {
        let Self { cx, handshake, filters, outbound, inbound } = self;
        if let Err(cause) = cx.requests.send(io) {
            cx.warn(format!("cannot change the subscriptions at the remote broker: {cause}"));
        }
        handshake.pump(cx, inbound, io, now);
        if handshake.is_open {
            filters.begin(cx, io, now);
            filters.pump(cx, inbound, io, now);
            // Store the session before any delivery that relies on it, so that it is durable first.
            cx.record(io);
            for replay in inbound.pump(cx, io, now) {
                outbound.acknowledge(cx, replay);
            }
            // A lane subscribes before it sends, so that no answer to a message is missed.
            if filters.has_begun {
                outbound.pump(cx, io, now);
            }
            // Forwarding may have made the session's token (see `marker`) due for renewal.
            handshake.pump(cx, inbound, io, now);
        }
        cx.record(io);
    }

    /// When to pump even if nothing has happened.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let Self { handshake, filters, outbound, inbound, .. } = self;
        let all = [
            handshake.deadline,
            filters.ping_at,
            filters.doubt_at,
            outbound.deadline(),
            inbound.refused.retry_at,
        ];
        all.into_iter().flatten().min()
    }

    pub(super) fn has_room(&self) -> bool {
        self.cx.to_core.0.len() < MAX_UNREAD_BYTES
            && self.inbound.at_core_bytes < self.cx.held_bytes()
    }

    /// Whether to disconnect, so that the remote broker resends its unacknowledged messages.
    fn needs_resends(&self) -> bool {
        self.inbound.needs_resends() && self.handshake.is_open && self.cx.session.has_own_ids
    }

    /// Why to disconnect and connect again, if there is a reason.
    pub(super) fn needs_new_connection(&self) -> Option<&'static str> {
        if self.cx.run.has_qos2 == Some(false) && self.cx.remote.max_qos == QoS::ExactlyOnce {
            return Some(
                "the remote broker does not answer at QoS 2, so this bridge goes on at QoS 1",
            );
        }
        self.needs_resends()
            .then_some("reconnecting so that the remote broker resends its messages")
    }

    /// Whether any message that it has sent is unfinished.
    pub(super) fn is_sending(&self) -> bool {
        self.outbound.is_sending()
    }

    /// Whether the remote session is known to have no filter left, and so no message waiting.
    pub(super) fn has_no_filters(&self) -> bool {
        self.handshake.is_open && self.cx.session.filters.is_empty()
    }

    pub(super) fn for_core(&mut self) -> &mut ToCore {
        &mut self.cx.to_core
    }

    /// Whether to reset the backoff. Not if a clone shares the session, so takeovers slow down.
    pub(super) fn has_worked(&self) -> bool {
        self.cx.has_progressed && !self.cx.is_cloned
    }

    /// Whether the remote broker disconnects on every message, as a full MQTT 3 broker does.
    pub(super) fn seems_full(&self) -> bool {
        self.cx.run.poison.seems_full()
    }

    /// Whether to reconnect at once, for a poison trial.
    pub(super) fn is_trial_due(&self) -> bool {
        self.cx.run.poison.is_trial_due()
    }

    pub(super) fn report(&mut self, status: &mut BridgeStatus) {
        let Counters { sent, received, dropped, repeats, restores, clones, error } =
            std::mem::take(&mut self.cx.counters);
        status.messages_sent += sent;
        status.messages_received += received;
        status.messages_dropped += dropped;
        status.possible_repeats += repeats;
        status.restores_noticed += restores;
        status.clones_noticed += clones;
        status.last_error = error.or(status.last_error.take());
        let is_full = self.outbound.is_remote_full || self.seems_full();
        status.state = if is_full { BridgeState::FarEndFull } else { BridgeState::Connected };
    }
}

fn warn_of_expiry(cx: &mut Context<'_>) {
    let matters =
        !cx.plan.mapping.remote_filters.is_empty() || cx.plan.bridge.qos == QoS::ExactlyOnce;
    if let Some(secs) = cx.remote.session_expiry_secs.filter(|_| matters)
        && !std::mem::replace(&mut cx.run.has_warned_of_expiry, true)
    {
        cx.warn(format!(
            "the remote broker keeps this bridge's session for only {}, so a longer outage loses \
             what waits there; raise its limit on session expiry",
            humantime::format_duration(Duration::from_secs(secs.into())),
        ));
    }
}

/// Asks for No Local, Retain As Published, and retained messages only for a new filter.
fn subscription_options(qos: QoS, version: Version) -> SubscribeOptions {
    if version < Version::V5 {
        return SubscribeOptions::new(qos);
    }
    let retain_handling = RetainHandling::IfNew;
    SubscribeOptions { qos, no_local: true, retain_as_published: true, retain_handling }
}

/// Whether a delivery from the core is a replayed dead letter of an incoming message.
fn is_for_this_broker(publish: &Publish<'_>) -> bool {
    publish.topic.is_some_and(|topic| topic.as_str().starts_with(BRIDGE_PREFIX))
        && is_incoming_replay(publish.properties)
}

/// Whether a message has a control character or a noncharacter in any string, for which a receiver
/// may close the connection [MQTT5-1.5.4].
fn has_unportable_text(topic: Topic<'_>, properties: Properties<'_>) -> bool {
    mqtt_codec::check_text(topic.as_str()).and(properties.check_text()).is_err()
}
