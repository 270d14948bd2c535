//! From the remote broker to the core. The core's acknowledgement, which means on disk, is passed back.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use broker_core::dispatch::open_replay;
use mqtt_codec::{
    Ack, Delivery, Packet, PacketId, PropertiesBuf, Property, Publish, QoS, ReasonCode, Topic,
    Version,
};

use super::refused::{Incoming, Refused};
use super::{Commit, Ends, Shared, has_unportable_text};

#[derive(Default)]
pub(super) struct Inbound {
    /// The messages that await an answer, which must keep their order [MQTT-4.6.0-2].
    owed: VecDeque<Owed>,
    /// How many have been answered, and so the place of the first that is owed.
    answered: usize,
    /// Those that the core has yet to answer, with their places. It may refuse any of them.
    at_core: VecDeque<(usize, Incoming)>,
    at_core_bytes: usize,
    refused: Refused,
    completed: Vec<PacketId>,
    /// Packet ids that the core holds from earlier connections, and this one has not spoken of.
    unclaimed: BTreeSet<PacketId>,
    /// Those that this connection has brought, and not yet released.
    held: BTreeSet<PacketId>,
    /// For each PUBREL that the core has yet to answer, whether it is the bridge's own.
    releases: VecDeque<bool>,
    forgetting: usize,
    /// The core has refused a message, so all that follow stay unanswered too. It closes the
    /// connection when it has room, and the remote broker then sends them again in order.
    is_full: bool,
    receipts: Receipts,
    /// QoS 2 messages that came marked as resends while the receipts were trusted.
    resends: u64,
    has_heard: bool,
}

struct Owed {
    delivery: Delivery,
    /// A replayed dead letter, which came from the core and is acknowledged to it.
    is_replay: bool,
    /// What the answer waits for, once the message has been dealt with.
    due: Option<Commit>,
}

/// What has become of the packet ids that the core held when the connection began.
#[derive(Default, PartialEq, Eq)]
enum Receipts {
    #[default]
    Trusted,
    /// The core has taken a message for a repeat on the strength of one.
    Used,
    Forgotten,
    /// They were used, and then proved to be of another session. Nothing more is acknowledged, so
    /// the remote broker sends it all again on the next connection.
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

    pub(super) fn at_core_bytes(&self) -> usize {
        self.at_core_bytes
    }

    /// How many messages this connection has finished with.
    pub(super) fn answered(&self) -> usize {
        self.answered
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.refused.deadline()
    }

    /// Whether the remote broker has sent a message since the last call, or awaits an answer.
    pub(super) fn take_is_busy(&mut self) -> bool {
        let is_waiting = !self.owed.is_empty() || !self.releases.is_empty();
        std::mem::take(&mut self.has_heard) || is_waiting || self.is_full || self.needs_resends()
    }

    /// The ids that the core holds may be of other messages than the remote broker's.
    pub(super) fn forget_receipts(&mut self, shared: &mut Shared<'_>) {
        if self.receipts == Receipts::Used {
            self.receipts = Receipts::Misused;
            shared.news.repeats += self.held.len() as u64;
            self.unclaimed.append(&mut self.held);
        } else {
            self.receipts = Receipts::Forgotten;
            shared.news.repeats += self.resends;
        }
        self.forget_unclaimed(shared);
    }

    pub(super) fn handle_publish(&mut self, shared: &mut Shared<'_>, publish: &Publish<'_>) {
        let is_answered = publish.delivery != Delivery::AtMostOnce;
        self.has_heard |= is_answered;
        if is_answered && self.needs_resends() {
            return;
        }
        if let Delivery::ExactlyOnce(id) = publish.delivery {
            self.claim(shared, id, publish.dup);
        }
        if is_answered && self.is_full {
            return;
        }
        let (delivery, is_replay) = (publish.delivery, false);
        let remote = publish.topic.map_or("", Topic::as_str);
        let is_echo = shared.memory.echoes.take(remote, publish.payload);
        let Some(topic) = publish.topic.filter(|_| !is_echo) else {
            if !is_echo {
                self.refused.count_drop(
                    shared,
                    remote,
                    "it has a topic alias, and none is allowed",
                );
            }
            let due = Some(Commit::NONE);
            return self.owed.extend(is_answered.then_some(Owed { delivery, is_replay, due }));
        };
        match delivery.qos() {
            _ if !publish.dup => {}
            QoS::ExactlyOnce if self.receipts != Receipts::Forgotten => self.resends += 1,
            _ => shared.news.repeats += 1,
        }
        let owed = is_answered.then_some(Owed { delivery, is_replay, due: None });
        self.offer(shared, topic, publish, publish.properties.iter(), owed);
    }

    /// Offers the core a dead letter again, under the bridge's present settings.
    pub(super) fn handle_replay(&mut self, shared: &mut Shared<'_>, replay: &Publish<'_>) {
        let (Some((topic, properties)), Some(id)) =
            (open_replay(replay.properties), replay.delivery.packet_id())
        else {
            return;
        };
        // At QoS 1 the core keeps no packet id, so this one cannot clash with the remote broker's.
        let publish = Publish { delivery: Delivery::AtLeastOnce(id), dup: false, ..*replay };
        let owed = Owed { delivery: replay.delivery, is_replay: true, due: None };
        self.offer(shared, topic, &publish, properties, Some(owed));
    }

    /// The core answers in the order that it was asked.
    pub(super) fn handle_answer(&mut self, shared: &mut Shared<'_>, ack: &Ack<'_>) {
        if ack.reason == ReasonCode::QUOTA_EXCEEDED && !self.is_full {
            self.is_full = true;
            shared.complain("storage is full, so messages wait at the far end".into());
        }
        let Some((place, message)) = self.at_core.pop_front() else { return };
        self.at_core_bytes -= message.len_bytes();
        if self.is_full {
            return;
        }
        shared.has_carried = true;
        if ack.reason.is_error() {
            self.refuse(shared, place, message, explain(ack.reason));
        } else {
            (shared.news.received, shared.crossed) = (shared.news.received + 1, shared.crossed + 1);
            self.owed[place - self.answered].due = Some(Commit::NONE);
        }
    }

    pub(super) fn handle_pubrel(&mut self, shared: &mut Shared<'_>, id: PacketId) {
        self.has_heard = true;
        self.unclaimed.remove(&id);
        self.held.remove(&id);
        self.release(shared, id, false);
    }

    pub(super) fn handle_pubcomp(&mut self, id: PacketId) {
        if self.releases.pop_front() == Some(true) {
            self.forgetting -= 1;
        } else {
            self.completed.push(id);
        }
    }

    /// Sends the answers that are due, and returns the deliveries of the replays that are done.
    pub(super) fn pump(
        &mut self,
        shared: &mut Shared<'_>,
        ends: &mut impl Ends,
        now: Instant,
    ) -> Vec<Delivery> {
        let mut replays = Vec::new();
        if self.needs_resends() {
            return replays;
        }
        while let Some((place, commit)) = self.refused.next_done(shared, ends, now) {
            self.owed[place - self.answered].due = Some(commit);
        }
        while let Some(Owed { delivery, is_replay, .. }) =
            self.owed.pop_front_if(|owed| owed.due.is_some_and(|due| ends.is_committed(due)))
        {
            self.answered += 1;
            // No limit is so low that it refuses four bytes and allows a CONNECT.
            match delivery {
                _ if is_replay => replays.push(delivery),
                Delivery::ExactlyOnce(id) => drop(ends.send(&Packet::PubRec(Ack::new(id)))),
                Delivery::AtLeastOnce(id) => drop(ends.send(&Packet::PubAck(Ack::new(id)))),
                Delivery::AtMostOnce => {}
            }
        }
        for id in self.completed.drain(..) {
            let _ = ends.send(&Packet::PubComp(Ack::new(id)));
        }
        replays
    }

    /// Passes a message to the core, or else makes a dead letter of it. One at QoS 0 is owed nothing.
    fn offer<'p>(
        &mut self,
        shared: &mut Shared<'_>,
        remote: Topic<'_>,
        publish: &Publish<'_>,
        all: impl Iterator<Item = Property<'p>>,
        owed: Option<Owed>,
    ) {
        let mut kept = PropertiesBuf::new();
        for property in all {
            if !matches!(property, Property::SubscriptionIdentifier(_) | Property::TopicAlias(_)) {
                kept.push(property).expect("a decoded property has an encoding");
            }
        }
        let properties = kept.as_properties();
        let outcome = pass(shared, remote, &Publish { properties, ..*publish });
        let Some(owed) = owed else {
            match outcome {
                Ok(()) => shared.news.received += 1,
                Err(cause) => self.refused.count_drop(shared, remote.as_str(), cause),
            }
            return;
        };
        let place = self.answered + self.owed.len();
        let message = Incoming::new(remote, properties, publish.payload);
        self.owed.push_back(owed);
        match outcome {
            Ok(()) => {
                self.at_core_bytes += message.len_bytes();
                self.at_core.push_back((place, message));
            }
            Err(cause) => self.refuse(shared, place, message, cause.into()),
        }
    }

    fn refuse(&mut self, shared: &mut Shared<'_>, place: usize, message: Incoming, cause: String) {
        if !self.refused.push(shared, place, message, cause) {
            self.owed[place - self.answered].due = Some(Commit::NONE);
        }
    }

    /// Sees to it that the core does not take a new message for a repeat.
    fn claim(&mut self, shared: &mut Shared<'_>, id: PacketId, is_resend: bool) {
        let is_held = !self.held.insert(id);
        if is_resend {
            if self.unclaimed.remove(&id) {
                self.receipts = Receipts::Used;
            }
            return;
        }
        // Resends come first [MQTT-4.6.0-1], so any id left is of a session that has been lost.
        self.forget_unclaimed(shared);
        // Mosquitto can have more messages on their way than there are packet ids.
        if is_held {
            self.release(shared, id, true);
        }
    }

    fn release(&mut self, shared: &mut Shared<'_>, id: PacketId, is_own: bool) {
        shared.to_core.push(&Packet::PubRel(Ack::new(id)));
        self.releases.push_back(is_own);
        self.forgetting += usize::from(is_own);
    }

    fn forget_unclaimed(&mut self, shared: &mut Shared<'_>) {
        for id in std::mem::take(&mut self.unclaimed) {
            self.release(shared, id, true);
        }
    }
}

/// Why the core has refused a message.
fn explain(reason: ReasonCode) -> String {
    match reason {
        ReasonCode::IMPLEMENTATION_SPECIFIC_ERROR => "it is larger than this broker's store".into(),
        ReasonCode::NOT_AUTHORIZED => "its topic is reserved".into(),
        other => format!("this broker answered: {other}"),
    }
}

/// Fails for what the core would hang up on, since that would only be sent again for ever, and for
/// what it would drop at QoS 0 without a word to the bridge.
fn pass(
    shared: &mut Shared<'_>,
    remote: Topic<'_>,
    publish: &Publish<'_>,
) -> Result<(), &'static str> {
    let mapping = &shared.plan.mapping;
    let local = mapping.to_local(remote).or_else(|| {
        mapping.to_local_as_before(remote, &shared.session.filters, &shared.prefixes.remote)
    });
    let local = local.ok_or("no filter of this bridge matches it")?;
    let topic = Topic::new(&local).map_err(|_| "its topic is too long for the local prefix")?;
    if local.split('/').count() > shared.own.max_topic_levels.get() {
        return Err("its topic has more levels than max_topic_levels allows");
    }
    if has_unportable_text(topic, publish.properties) {
        return Err("its topic or a property has text that common clients must reject");
    }
    let packet = Packet::Publish(Publish { topic: Some(topic), ..*publish });
    let (out, limit) = (&mut shared.to_core.0, shared.own.max_packet_bytes);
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
