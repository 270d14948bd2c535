//! One connection's traffic between the core and the far end, as a state machine with no I/O.
//!
//! Each side's acknowledgement is passed to the other, so neither lets a message go before the other
//! has it. A splice holds nothing that a crash could lose: both sides resend on the next connection.

mod echo;
mod filters;
mod handshake;
mod inbound;
mod marker;
mod outbound;
mod parcel;
mod parked;
mod refused;
mod requests;
mod stale_ids;
mod suspicion;
#[cfg(test)]
mod tests;
mod window;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use broker_core::Settings;
use broker_core::dispatch::{
    BRIDGE_PREFIX, FarSession, Markers, Prefixes, Rejection, is_incoming_replay,
};
use mqtt_client::{Backoff, SendError};
use mqtt_codec::{
    Packet, PacketId, Properties, Publish, QoS, RetainHandling, SubAck, SubscribeOptions, Topic,
    Version,
};
use segment_store::Offset;

use self::echo::Echoes;
use self::filters::{Filters, Removal};
use self::handshake::{Handshake, MarkerSupport};
use self::inbound::Inbound;
pub(super) use self::marker::disown;
use self::outbound::Outbound;
use self::parked::Verdicts;
use self::requests::{Request, Requests};
use self::stale_ids::{Doubt, StaleIds};
use self::suspicion::Suspicion;
use super::settings::{Bridge, Plan};
use super::status::{BridgeState, BridgeStatus};

const FIRST_RETRY: Duration = Duration::from_millis(500);
/// A bridge holds at most this fraction of `max_total_pending_bytes` in each direction.
const MEMORY_SHARE: usize = 16;
/// With this much that the core has yet to read, the remote broker is not read either.
const MAX_UNREAD_BYTES: usize = 256 << 10;

/// What a splice acts on, besides its packets for the core.
pub(super) trait Ends {
    /// Queues a packet for the far end.
    fn send(&mut self, packet: &Packet<'_>) -> Result<(), SendError>;

    /// Asks for [`Splice::handle_confirmed`], once the far end has read all that has been sent.
    fn confirm(&mut self);

    /// Sets how many deliveries the core may have unacknowledged.
    fn set_window(&mut self, window: u16);

    /// Packet ids that no delivery has or will soon have.
    fn spare_ids(&mut self) -> [PacketId; 4];

    fn record(&mut self, far: &FarSession, markers: &Markers);

    /// Asks to be pumped once all that has been recorded or set aside is durable.
    fn commit(&mut self) -> Commit;

    fn is_committed(&self, commit: Commit) -> bool;

    /// Returns whether there was room for the dead letter.
    fn set_aside(&mut self, rejection: Rejection<'_>, delivery: Option<PacketId>) -> bool;

    fn set_aside_incoming(&mut self, rejection: Rejection<'_>) -> Result<(), NoLetter>;

    /// How many of these deliveries are of messages that were stored before `end`.
    fn count_stored_before(&mut self, deliveries: &[PacketId], end: Offset) -> usize;
}

/// Counts a connection's calls of [`Ends::commit`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Commit(pub(super) usize);

impl Commit {
    /// It is committed from the start.
    const NONE: Self = Self(0);
}

/// Why an incoming message has not become a dead letter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(super) enum NoLetter {
    #[error("storage has no room for a dead letter")]
    NoRoomYet,
    #[error("the store is too small to keep it as a dead letter")]
    TooLarge,
    #[error("the bridge has too many dead letters to keep another; replay or purge them")]
    TooMany,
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
    pub(super) markers: Markers,
    pub(super) prefixes: Prefixes,
    pub(super) receipts: Vec<PacketId>,
    pub(super) releases: Vec<PacketId>,
    /// Each unfinished delivery, and whether it is to be resent at QoS 2.
    pub(super) deliveries: Vec<(PacketId, bool)>,
    pub(super) next_sequence: u64,
    pub(super) log_end: Offset,
}

/// What a bridge carries from one connection to the next. Losing it costs only time and repeats.
pub(super) struct Memory {
    pub(super) backoff: Backoff,
    /// Its client id was drawn in this run, so no other store can have used it.
    pub(super) has_new_id: bool,
    doubt: Doubt,
    /// Messages stored before this may have been sent by a copy of this store, or an earlier life.
    repeats_end: Option<Offset>,
    marker_support: MarkerSupport,
    is_subscribed: bool,
    removal: Removal,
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
    requests: Requests,
    handshake: Handshake,
    filters: Filters,
    outbound: Outbound,
    inbound: Inbound,
}

/// What the parts of a splice have in common.
struct Shared<'a> {
    plan: &'a Plan,
    own: &'a Settings,
    far: Greeting,
    memory: &'a mut Memory,
    session: FarSession,
    markers: Markers,
    /// Whether either of those has changed since it was recorded.
    is_unrecorded: bool,
    prefixes: Prefixes,
    stale_ids: StaleIds,
    /// The end of the log when the connection began.
    log_end: Offset,
    /// Who asked for each unanswered ping.
    pings: VecDeque<Ping>,
    to_core: ToCore,
    news: News,
    /// Messages that this connection has carried at QoS 1 or 2, either way.
    crossed: u64,
    has_carried: bool,
    is_cloned: bool,
}

enum Ping {
    Outbound,
    Filters,
}

/// What has happened since the last report.
#[derive(Default)]
struct News {
    sent: u64,
    received: u64,
    dropped: u64,
    repeats: u64,
    restores: u64,
    clones: u64,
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
        let uses_qos2 = plan.bridge.qos.min(far.max_qos) == QoS::ExactlyOnce;
        let mut shared = Shared {
            plan,
            own,
            far,
            memory,
            session: resumption.far,
            markers: resumption.markers,
            is_unrecorded: false,
            prefixes: resumption.prefixes,
            stale_ids: StaleIds::new(uses_qos2, resumption.next_sequence, resumption.deliveries),
            log_end: resumption.log_end,
            pings: VecDeque::new(),
            to_core: ToCore::default(),
            news: News::default(),
            crossed: 0,
            has_carried: false,
            is_cloned: false,
        };
        Self {
            requests: Requests::default(),
            handshake: Handshake::new(&mut shared, now),
            filters: Filters::default(),
            outbound: Outbound::new(&mut shared, resumption.releases, now),
            inbound: Inbound::new(resumption.receipts),
            shared,
        }
    }

    pub(super) fn handle_far(&mut self, packet: &Packet<'_>, now: Instant) {
        let Self { shared, outbound, inbound, .. } = self;
        match packet {
            Packet::Publish(publish) => inbound.handle_publish(shared, publish),
            Packet::PubRel(ack) => inbound.handle_pubrel(shared, ack.packet_id),
            Packet::PubAck(ack) | Packet::PubRec(ack) => outbound.handle_answer(shared, ack, now),
            Packet::PubComp(ack) => outbound.handle_pubcomp(shared, ack.packet_id),
            Packet::SubAck(ack) | Packet::UnsubAck(ack) => self.handle_request_answer(ack),
            _ => {}
        }
    }

    fn handle_request_answer(&mut self, ack: &SubAck<'_>) {
        let Self { shared, requests, handshake, filters, inbound, .. } = self;
        match requests.take(ack.packet_id) {
            Some(Request::Probe) => handshake.handle_probe(shared, inbound, ack),
            Some(Request::PlaceMarkers) => handshake.handle_placed(shared, ack),
            Some(Request::EraseMarkers) => handshake.handle_erased(shared),
            Some(Request::AddFilters) => filters.handle_suback(shared, ack),
            Some(Request::RemoveFilters) => filters.handle_unsuback(shared),
            None => {}
        }
    }

    pub(super) fn handle_confirmed(&mut self, now: Instant) {
        match self.shared.pings.pop_front() {
            Some(Ping::Outbound) => self.outbound.handle_confirmed(&mut self.shared, now),
            Some(Ping::Filters) => self.filters.handle_confirmed(),
            None => {}
        }
    }

    pub(super) fn handle_core(&mut self, packet: &Packet<'_>, now: Instant) {
        let Self { shared, outbound, inbound, .. } = self;
        match packet {
            Packet::Publish(publish) if is_for_this_broker(publish) => {
                inbound.handle_replay(shared, publish)
            }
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
        self.handshake.handle_end(&mut self.shared, &self.requests, cause);
        self.outbound.handle_end(&mut self.shared, cause, ends, now);
    }

    /// Does all that the events so far, or the time, have made due.
    pub(super) fn pump(&mut self, ends: &mut impl Ends, now: Instant) {
        let Self { shared, requests, handshake, filters, outbound, inbound } = self;
        handshake.pump(shared, requests, inbound, ends, now);
        if handshake.is_open() {
            filters.begin(shared, requests, ends);
            filters.pump(shared, requests, inbound, ends, now);
            // Before any delivery that relies on it, and so durable no later.
            shared.record(ends);
            for replay in inbound.pump(shared, ends, now) {
                outbound.acknowledge(shared, replay);
            }
            outbound.pump(shared, ends, now);
            // What has just crossed may have made a new token due.
            handshake.pump(shared, requests, inbound, ends, now);
        }
        shared.record(ends);
    }

    /// When to pump even if nothing has happened.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let Self { handshake, filters, outbound, inbound, .. } = self;
        let all =
            [handshake.deadline(), filters.deadline(), outbound.deadline(), inbound.deadline()];
        all.into_iter().flatten().min()
    }

    /// Whether more may be read from the remote broker.
    pub(super) fn has_room(&self) -> bool {
        self.shared.to_core.0.len() < MAX_UNREAD_BYTES
            && self.inbound.at_core_bytes() < self.shared.held_bytes()
    }

    /// Whether to hang up, so that the remote broker resends what it has not had an answer to.
    pub(super) fn needs_resends(&self) -> bool {
        self.inbound.needs_resends() && self.handshake.is_open() && self.shared.session.has_own_ids
    }

    /// Whether another bridge has been found to use the same session.
    pub(super) fn is_cloned(&self) -> bool {
        self.shared.is_cloned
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
        let News { sent, received, dropped, repeats, restores, clones, error } =
            std::mem::take(&mut self.shared.news);
        status.messages_sent += sent;
        status.messages_received += received;
        status.messages_dropped += dropped;
        status.possible_repeats += repeats;
        status.restores_noticed += restores;
        status.clones_noticed += clones;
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

    fn record(&mut self, ends: &mut impl Ends) {
        if std::mem::take(&mut self.is_unrecorded) {
            ends.record(&self.session, &self.markers);
        }
    }

    fn ping(&mut self, asker: Ping, ends: &mut impl Ends) {
        self.pings.push_back(asker);
        ends.confirm();
    }

    /// The most bytes of messages to hold for one direction. One message always fits.
    fn held_bytes(&self) -> usize {
        (self.own.max_total_pending_bytes / MEMORY_SHARE).max(1)
    }
}

impl Memory {
    pub(super) fn new(bridge: &Bridge) -> Self {
        Self {
            backoff: backoff(bridge),
            has_new_id: false,
            doubt: Doubt::default(),
            repeats_end: None,
            marker_support: MarkerSupport::default(),
            is_subscribed: false,
            removal: Removal::default(),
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

/// Whether a delivery from the core is the replay of a dead letter that was coming in.
fn is_for_this_broker(publish: &Publish<'_>) -> bool {
    publish.topic.is_some_and(|topic| topic.as_str().starts_with(BRIDGE_PREFIX))
        && is_incoming_replay(publish.properties)
}

/// Whether a message has a control character or a noncharacter in any string, for which a receiver
/// may close the connection [MQTT5-1.5.4].
fn has_unportable_text(topic: Topic<'_>, properties: Properties<'_>) -> bool {
    mqtt_codec::check_text(topic.as_str()).and(properties.check_text()).is_err()
}

fn backoff(bridge: &Bridge) -> Backoff {
    Backoff::new(FIRST_RETRY, bridge.max_retry_delay)
}
