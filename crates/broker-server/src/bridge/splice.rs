//! One connection's traffic between the core and the far end, as a state machine with no I/O.
//!
//! Each side's acknowledgement is passed to the other, so neither lets a message go before the other
//! has it. A splice holds nothing that a crash could lose: both sides resend on the next connection.

mod echo;
mod handshake;
mod inbound;
mod outbound;
mod parcel;
mod parked;
mod suspicion;
#[cfg(test)]
mod tests;
mod window;

use std::time::{Duration, Instant};

use broker_core::Settings;
use broker_core::dispatch::{FarSession, Rejection};
use mqtt_client::{Backoff, SendError};
use mqtt_codec::{Packet, PacketId, QoS, RetainHandling, SubscribeOptions, Version};

use self::echo::Echoes;
use self::handshake::Handshake;
use self::inbound::Inbound;
use self::outbound::Outbound;
use self::parked::Verdicts;
use self::suspicion::Suspicion;
use super::settings::{Bridge, Plan};
use super::status::{BridgeState, BridgeStatus};

const FIRST_RETRY: Duration = Duration::from_millis(500);

/// What a splice acts on, besides its packets for the core.
pub(super) trait Ends {
    /// Queues a packet for the far end.
    fn send(&mut self, packet: &Packet<'_>) -> Result<(), SendError>;

    /// Asks for [`Splice::handle_confirmed`], once the far end has read all that has been sent.
    fn confirm(&mut self);

    /// Sets how many deliveries the core may have unacknowledged.
    fn set_window(&mut self, window: u16);

    fn record(&mut self, far: &FarSession);

    /// Returns whether there was room for the dead letter.
    fn set_aside(&mut self, rejection: Rejection<'_>, delivery: Option<PacketId>) -> bool;
}

/// What the far end's CONNACK has said.
#[derive(Debug, Clone, Copy)]
pub(super) struct Greeting {
    pub(super) version: Version,
    pub(super) has_session: bool,
    /// Whether a session that it has is sure to be the one of the last connection, on the same terms.
    pub(super) is_unbroken: bool,
    /// Whether it sends the bridge's own messages back.
    pub(super) echoes: bool,
    pub(super) is_compressed: bool,
    pub(super) receive_maximum: u16,
    pub(super) max_qos: QoS,
    pub(super) retains: bool,
}

/// What the core holds from earlier connections.
pub(super) struct Resumption {
    pub(super) far: FarSession,
    pub(super) receipts: Vec<PacketId>,
    pub(super) releases: Vec<PacketId>,
    pub(super) spare_ids: [PacketId; 2],
}

/// What a bridge carries from one connection to the next. Losing it costs only time and repeats.
pub(super) struct Memory {
    pub(super) backoff: Backoff,
    /// Its client id was drawn in this run, so no other store can have used it.
    pub(super) has_new_id: bool,
    /// How many packet ids a sweep has released.
    swept: u32,
    is_subscribed: bool,
    has_warned_of_window: bool,
    suspicion: Suspicion,
    verdicts: Verdicts,
    echoes: Echoes,
}

/// Encoded packets that the core has yet to read.
#[derive(Default)]
pub(super) struct ToCore(pub(super) Vec<u8>);

pub(super) struct Splice<'a> {
    shared: Shared<'a>,
    handshake: Handshake,
    outbound: Outbound,
    inbound: Inbound,
}

/// What the parts of a splice have in common.
struct Shared<'a> {
    plan: &'a Plan,
    own: &'a Settings,
    far: Greeting,
    memory: &'a mut Memory,
    to_core: ToCore,
    news: News,
    has_carried: bool,
}

/// What has happened since the last report.
#[derive(Default)]
struct News {
    sent: u64,
    received: u64,
    dropped: u64,
    error: Option<String>,
}

impl<'a> Splice<'a> {
    pub(super) fn new(
        plan: &'a Plan,
        own: &'a Settings,
        memory: &'a mut Memory,
        far: Greeting,
        resumption: Resumption,
        now: Instant,
    ) -> Self {
        let (to_core, news) = Default::default();
        let mut shared = Shared { plan, own, far, memory, to_core, news, has_carried: false };
        Self {
            handshake: Handshake::new(&mut shared, resumption.far, resumption.spare_ids),
            outbound: Outbound::new(&mut shared, resumption.releases, now),
            inbound: Inbound::new(&mut shared, resumption.receipts),
            shared,
        }
    }

    pub(super) fn handle_far(&mut self, packet: &Packet<'_>, now: Instant) {
        let Self { shared, handshake, outbound, inbound } = self;
        match packet {
            Packet::Publish(publish) => inbound.handle_publish(shared, publish),
            Packet::PubRel(ack) => inbound.handle_pubrel(shared, ack.packet_id),
            Packet::PubAck(ack) | Packet::PubRec(ack) => outbound.handle_answer(shared, ack, now),
            Packet::PubComp(_) if handshake.is_sweeping() => handshake.handle_swept(shared),
            Packet::PubComp(ack) => outbound.handle_pubcomp(shared, ack.packet_id),
            Packet::SubAck(ack) => handshake.handle_suback(shared, ack),
            Packet::UnsubAck(_) => handshake.handle_unsuback(shared),
            _ => {}
        }
    }

    pub(super) fn handle_confirmed(&mut self, now: Instant) {
        self.outbound.handle_confirmed(&mut self.shared, now);
    }

    pub(super) fn handle_core(&mut self, packet: &Packet<'_>, now: Instant) {
        let Self { shared, outbound, inbound, .. } = self;
        match packet {
            Packet::Publish(publish) => outbound.handle_publish(shared, publish, now),
            Packet::PubRel(ack) => outbound.handle_pubrel(ack.packet_id),
            Packet::PubAck(ack) | Packet::PubRec(ack) => inbound.handle_answer(shared, ack),
            Packet::PubComp(ack) => inbound.handle_pubcomp(ack.packet_id),
            _ => {}
        }
    }

    /// The far end is gone, perhaps on account of the message that it was sent.
    pub(super) fn handle_end(
        &mut self,
        cause: &mqtt_client::Error,
        ends: &mut impl Ends,
        now: Instant,
    ) {
        self.outbound.handle_end(&mut self.shared, cause, ends, now);
    }

    /// Does all that the events so far, or the time, have made due.
    pub(super) fn pump(&mut self, ends: &mut impl Ends, now: Instant) {
        let Self { shared, handshake, outbound, inbound } = self;
        inbound.pump(ends);
        if handshake.pump(shared, inbound.is_forgetting(), ends) {
            outbound.pump(shared, ends, now);
        }
    }

    /// When to pump even if nothing has happened.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.outbound.deadline()
    }

    pub(super) fn for_core(&mut self) -> &mut ToCore {
        &mut self.shared.to_core
    }

    /// Whether any message has been dealt with.
    pub(super) fn has_carried(&self) -> bool {
        self.shared.has_carried
    }

    /// Whether the far end hangs up on any message, which is how MQTT 3 says that it is full.
    pub(super) fn seems_full(&self) -> bool {
        self.shared.memory.suspicion.seems_full()
    }

    pub(super) fn report(&mut self, status: &mut BridgeStatus) {
        let News { sent, received, dropped, error } = std::mem::take(&mut self.shared.news);
        status.messages_sent += sent;
        status.messages_received += received;
        status.messages_dropped += dropped;
        status.last_error = error.or(status.last_error.take());
        let is_full = self.outbound.is_far_end_full() || self.seems_full();
        status.state = if is_full { BridgeState::FarEndFull } else { BridgeState::Connected };
    }
}

impl Shared<'_> {
    /// Logs it, and keeps it as the last error.
    fn complain(&mut self, what: String) {
        tracing::warn!("{what}");
        self.news.error = Some(what);
    }
}

impl Memory {
    pub(super) fn new(bridge: &Bridge) -> Self {
        Self {
            backoff: backoff(bridge),
            has_new_id: false,
            swept: 0,
            is_subscribed: false,
            has_warned_of_window: false,
            suspicion: Suspicion::default(),
            verdicts: Verdicts::default(),
            echoes: Echoes::default(),
        }
    }

    /// How long to wait after a connection.
    pub(super) fn next_delay(&mut self, has_worked: bool) -> Duration {
        if has_worked {
            self.backoff.reset();
        }
        if self.suspicion.is_trial_due() { Duration::ZERO } else { self.backoff.next_delay() }
    }

    pub(super) fn doubt_subscriptions(&mut self) {
        self.is_subscribed = false;
    }
}

impl ToCore {
    pub(super) fn push(&mut self, packet: &Packet<'_>) {
        packet
            .encode(Version::V5, &mut self.0)
            .expect("what a bridge tells the core has been checked");
    }
}

/// No echo, retain flags as they were published, and retained messages only the first time.
pub(super) fn subscription_options(qos: QoS, version: Version) -> SubscribeOptions {
    if version < Version::V5 {
        return SubscribeOptions::new(qos);
    }
    let retain_handling = RetainHandling::IfNew;
    SubscribeOptions { qos, no_local: true, retain_as_published: true, retain_handling }
}

fn backoff(bridge: &Bridge) -> Backoff {
    Backoff::new(FIRST_RETRY, bridge.max_retry_delay)
}
