//! Forwards messages from the remote broker to the core, and passes back the core's
//! acknowledgement, which means that the message is on disk.
//!
//! A *receipt* is the packet id of an incoming QoS 2 message, which the core holds until its PUBREL
//! in order to drop duplicates.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use broker_core::dispatch::open_replay;
use mqtt_codec::{
    Ack, Delivery, FilterBuf, Packet, PacketId, PropertiesBuf, Property, Publish, QoS, ReasonCode,
    Topic, Version,
};

use super::refused::{Incoming, Refused};
use super::{Commit, Context, Io, echo, has_unportable_text};
use crate::bridge::plan::Plan;

#[derive(Default)]
pub(super) struct Inbound {
    /// The messages that await an acknowledgement, which must be sent in order [MQTT-4.6.0-2].
    pending: VecDeque<PendingAck>,
    /// How many messages have been acknowledged: the position of the first in `pending`.
    pub(super) answered: usize,
    /// Messages that the core has yet to answer, with their positions. Kept in case it refuses one.
    at_core: VecDeque<(usize, Incoming)>,
    pub(super) at_core_bytes: usize,
    pub(super) refused: Refused,
    completed: Vec<PacketId>,
    /// Receipts from earlier connections that the remote broker has not mentioned on this one.
    unclaimed: BTreeSet<PacketId>,
    /// This connection's unreleased receipts.
    held: BTreeSet<PacketId>,
    /// For each PUBREL awaiting the core's PUBCOMP, true if the bridge originated it.
    releases: VecDeque<bool>,
    forgetting: usize,
    /// Whether the core has refused a message for lack of room. Later ones then go unanswered too.
    /// The core disconnects once it has room, and the remote broker resends them all in order.
    is_full: bool,
    receipts: Receipts,
    /// QoS 2 messages with DUP set. They count as repeats only if the old receipts are forgotten.
    resends: u64,
    has_heard: bool,
}

struct PendingAck {
    delivery: Delivery,
    /// A replayed dead letter comes from the core, and is acknowledged to it.
    is_replay: bool,
    /// The commit that the acknowledgement waits for. None until the message is stored or refused.
    due: Option<Commit>,
}

/// The state of the receipts that the core held when the connection began.
#[derive(Default, PartialEq, Eq)]
enum Receipts {
    #[default]
    Trusted,
    /// The core has dropped a message as a duplicate because of one of them.
    Used,
    Forgotten,
    /// `Used`, and then found to belong to another session. Nothing more is acknowledged, so the
    /// remote broker resends the dropped messages on the next connection.
    Misused,
}

impl Inbound {
    pub(super) fn new(receipts: Vec<PacketId>) -> Self {
        Self { unclaimed: receipts.into_iter().collect(), ..Self::default() }
    }

    pub(super) fn is_forgetting(&self) -> bool {
        self.forgetting > 0
    }

    pub(super) fn needs_resends(&self) -> bool {
        self.receipts == Receipts::Misused
    }

    /// Whether the remote broker has sent a message since the last call, or awaits an answer.
    pub(super) fn take_is_busy(&mut self) -> bool {
        let is_waiting = !self.pending.is_empty() || !self.releases.is_empty();
        std::mem::take(&mut self.has_heard) || is_waiting || self.is_full || self.needs_resends()
    }

    /// Releases the old receipts, which may belong to messages of a different remote session.
    pub(super) fn forget_receipts(&mut self, cx: &mut Context<'_>) {
        if self.receipts == Receipts::Used {
            self.receipts = Receipts::Misused;
            cx.counters.repeats += self.held.len() as u64;
            self.unclaimed.append(&mut self.held);
        } else {
            self.receipts = Receipts::Forgotten;
            cx.counters.repeats += self.resends;
        }
        self.forget_unclaimed(cx);
    }

    pub(super) fn handle_publish(&mut self, cx: &mut Context<'_>, publish: &Publish<'_>) {
        let is_answered = publish.delivery != Delivery::AtMostOnce;
        self.has_heard |= is_answered;
        if is_answered && self.needs_resends() {
            return;
        }
        if let Delivery::ExactlyOnce(id) = publish.delivery {
            self.claim(cx, id, publish.dup);
        }
        if is_answered && self.is_full {
            return;
        }
        let (delivery, is_replay) = (publish.delivery, false);
        let remote = publish.topic.map_or("", Topic::as_str);
        let is_in = |filters: &[FilterBuf]| {
            publish
                .topic
                .is_some_and(|topic| filters.iter().any(|filter| filter.as_filter().matches(topic)))
        };
        let is_unwanted = is_in(&cx.ceded) || echo::is_echo(cx, remote, publish);
        let Some(topic) = publish.topic.filter(|_| !is_unwanted) else {
            if !is_unwanted {
                self.refused.count_drop(cx, remote, "it has a topic alias, and none is allowed");
            }
            let pending = PendingAck { delivery, is_replay, due: Some(Commit::NONE) };
            return self.pending.extend(is_answered.then_some(pending));
        };
        match delivery.qos() {
            // Until this lane has ceded the filter, a more urgent one may get the same message.
            _ if is_in(&cx.plan.urgent_inbound) => cx.counters.repeats += 1,
            _ if !publish.dup => {}
            QoS::ExactlyOnce if self.receipts != Receipts::Forgotten => self.resends += 1,
            _ => cx.counters.repeats += 1,
        }
        let pending = is_answered.then_some(PendingAck { delivery, is_replay, due: None });
        self.offer(cx, topic, publish, publish.properties.iter(), pending);
    }

    /// Publishes a replayed incoming dead letter to the core, under the current settings.
    pub(super) fn handle_replay(&mut self, cx: &mut Context<'_>, replay: &Publish<'_>) {
        let (Some((topic, properties)), Some(id)) =
            (open_replay(replay.properties), replay.delivery.packet_id())
        else {
            return;
        };
        // At QoS 1 the core keeps no packet id, so this one cannot clash with the remote broker's.
        let publish = Publish { delivery: Delivery::AtLeastOnce(id), dup: false, ..*replay };
        let pending = PendingAck { delivery: replay.delivery, is_replay: true, due: None };
        self.offer(cx, topic, &publish, properties, Some(pending));
    }

    /// Handles the core's PUBACK or PUBREC. They come in the order of the messages.
    pub(super) fn handle_answer(&mut self, cx: &mut Context<'_>, ack: &Ack<'_>) {
        if ack.reason == ReasonCode::QUOTA_EXCEEDED && !self.is_full {
            self.is_full = true;
            cx.warn("storage is full, so messages wait at the remote broker".into());
        }
        let Some((position, message)) = self.at_core.pop_front() else { return };
        self.at_core_bytes -= message.len_bytes();
        if self.is_full {
            return;
        }
        cx.has_progressed = true;
        if ack.reason.is_error() {
            self.refuse(cx, position, message, refusal_cause(ack.reason));
        } else {
            (cx.counters.received, cx.forwarded) = (cx.counters.received + 1, cx.forwarded + 1);
            self.pending[position - self.answered].due = Some(Commit::NONE);
        }
    }

    pub(super) fn handle_pubrel(&mut self, cx: &mut Context<'_>, id: PacketId) {
        self.has_heard = true;
        self.unclaimed.remove(&id);
        self.held.remove(&id);
        self.release(cx, id, false);
    }

    pub(super) fn handle_pubcomp(&mut self, id: PacketId) {
        if self.releases.pop_front() == Some(true) {
            self.forgetting -= 1;
        } else {
            self.completed.push(id);
        }
    }

    /// Sends the acknowledgements that are due. Returns those for replays, which go to the core.
    pub(super) fn pump(
        &mut self,
        cx: &mut Context<'_>,
        io: &mut impl Io,
        now: Instant,
    ) -> Vec<Delivery> {
        let mut replays = Vec::new();
        if self.needs_resends() {
            return replays;
        }
        while let Some((position, commit)) = self.refused.next_done(cx, io, now) {
            self.pending[position - self.answered].due = Some(commit);
        }
        while let Some(PendingAck { delivery, is_replay, .. }) =
            self.pending.pop_front_if(|pending| pending.due.is_some_and(|due| io.is_committed(due)))
        {
            self.answered += 1;
            // Cannot fail: a packet size limit that allowed CONNECT allows four bytes.
            match delivery {
                _ if is_replay => replays.push(delivery),
                Delivery::ExactlyOnce(id) => drop(io.send(&Packet::PubRec(Ack::new(id)))),
                Delivery::AtLeastOnce(id) => drop(io.send(&Packet::PubAck(Ack::new(id)))),
                Delivery::AtMostOnce => {}
            }
        }
        for id in self.completed.drain(..) {
            let _ = io.send(&Packet::PubComp(Ack::new(id)));
        }
        replays
    }

    /// Passes a message to the core, or makes a dead letter of it. `pending` is none at QoS 0.
    fn offer<'p>(
        &mut self,
        cx: &mut Context<'_>,
        remote: Topic<'_>,
        publish: &Publish<'_>,
        all: impl Iterator<Item = Property<'p>>,
        pending: Option<PendingAck>,
    ) {
        let mut kept = PropertiesBuf::new();
        for property in all {
            if !matches!(property, Property::SubscriptionIdentifier(_) | Property::TopicAlias(_)) {
                kept.push(property).expect("a decoded property has an encoding");
            }
        }
        let properties = kept.as_properties();
        let outcome = encode_for_core(cx, remote, &Publish { properties, ..*publish });
        let Some(pending) = pending else {
            match outcome {
                Ok(()) => cx.counters.received += 1,
                Err(cause) => self.refused.count_drop(cx, remote.as_str(), cause),
            }
            return;
        };
        let position = self.answered + self.pending.len();
        let message = Incoming::new(remote, properties, publish.payload);
        self.pending.push_back(pending);
        match outcome {
            Ok(()) => {
                self.at_core_bytes += message.len_bytes();
                self.at_core.push_back((position, message));
            }
            Err(cause) => self.refuse(cx, position, message, cause.into()),
        }
    }

    fn refuse(&mut self, cx: &mut Context<'_>, position: usize, message: Incoming, cause: String) {
        if !self.refused.push(cx, position, message, cause) {
            self.pending[position - self.answered].due = Some(Commit::NONE);
        }
    }

    /// Releases any receipt that would make the core drop a new message as a duplicate.
    fn claim(&mut self, cx: &mut Context<'_>, id: PacketId, is_resend: bool) {
        let is_held = !self.held.insert(id);
        if is_resend {
            if self.unclaimed.remove(&id) {
                self.receipts = Receipts::Used;
            }
            return;
        }
        // Resends come first [MQTT-4.6.0-1], so any receipt left belongs to a lost session.
        self.forget_unclaimed(cx);
        // Mosquitto can reuse an id before releasing it, if over 65,535 messages are in flight.
        if is_held {
            self.release(cx, id, true);
        }
    }

    fn release(&mut self, cx: &mut Context<'_>, id: PacketId, is_own: bool) {
        cx.to_core.push(&Packet::PubRel(Ack::new(id)));
        self.releases.push_back(is_own);
        self.forgetting += usize::from(is_own);
    }

    fn forget_unclaimed(&mut self, cx: &mut Context<'_>) {
        for id in std::mem::take(&mut self.unclaimed) {
            self.release(cx, id, true);
        }
    }
}

fn refusal_cause(reason: ReasonCode) -> String {
    match reason {
        ReasonCode::IMPLEMENTATION_SPECIFIC_ERROR => "it is larger than this broker's store".into(),
        ReasonCode::NOT_AUTHORIZED => "its topic is reserved".into(),
        other => format!("this broker answered: {other}"),
    }
}

/// Encodes a message for the core. Fails if the core would drop it silently (at QoS 0) or
/// disconnect, which would make the remote broker resend it for ever.
fn encode_for_core(
    cx: &mut Context<'_>,
    remote: Topic<'_>,
    publish: &Publish<'_>,
) -> Result<(), &'static str> {
    let Plan { mapping, mappings, bridge, .. } = cx.plan;
    // With one session every lane's messages come here, and so does any lane's replayed letter.
    let first = || mappings.iter().find_map(|lane| lane.to_local(remote));
    let local = if bridge.one_session { first() } else { mapping.to_local(remote) }
        .or_else(|| mapping.to_local_as_before(remote, &cx.session.filters, &cx.prefixes.remote))
        .or_else(first);
    let local = local.ok_or("no filter of this bridge matches it")?;
    let topic = Topic::new(&local).map_err(|_| "its topic is too long for the local prefix")?;
    if local.split('/').count() > cx.settings.max_topic_levels.get() {
        return Err("its topic has more levels than max_topic_levels allows");
    }
    if has_unportable_text(topic, publish.properties) {
        return Err("its topic or a property has text that common clients must reject");
    }
    let packet = Packet::Publish(Publish { topic: Some(topic), ..*publish });
    let (out, limit) = (&mut cx.to_core.0, cx.settings.max_packet_bytes);
    let start = out.len();
    let fits = publish.payload.len() <= limit
        && packet.encode(Version::V5, out).is_ok()
        && (out.len() - start <= limit
            || Packet::decode(&out[start..], Version::V5, limit).is_ok());
    if !fits {
        out.truncate(start);
        return Err("it is larger than max_packet_bytes allows");
    }
    Ok(())
}
