//! From the far end to the core. The core's acknowledgement, which means on disk, is passed back.

use std::collections::{BTreeSet, VecDeque};

use mqtt_codec::{
    Ack, Delivery, Packet, PacketId, PropertiesBuf, Property, Publish, ReasonCode, Topic, Version,
};

use super::{Ends, Shared};

#[derive(Default)]
pub(super) struct Inbound {
    /// The messages that the far end awaits an answer to, which must keep their order
    /// [MQTT-4.6.0-2], and whether each has been dealt with.
    owed: VecDeque<(Delivery, bool)>,
    /// How many of those, from the first on, are known to have been.
    dealt_with: usize,
    completed: Vec<PacketId>,
    /// Packet ids that the core holds from earlier connections, and this one has not spoken of.
    unclaimed: BTreeSet<PacketId>,
    /// Those that this connection has brought, and not yet released.
    held: BTreeSet<PacketId>,
    /// For each PUBREL that the core has yet to answer, whether it is the bridge's own.
    releases: VecDeque<bool>,
    forgetting: usize,
    /// The core has refused a message, so all that follow stay unanswered too. It closes the
    /// connection when it has room, and the far end then sends them again in order.
    is_full: bool,
    dropped: u64,
}

impl Inbound {
    pub(super) fn new(shared: &mut Shared<'_>, receipts: Vec<PacketId>) -> Self {
        let mut inbound = Self { unclaimed: receipts.into_iter().collect(), ..Self::default() };
        if !shared.far.has_session {
            inbound.forget_unclaimed(shared);
        }
        inbound
    }

    pub(super) fn is_forgetting(&self) -> bool {
        self.forgetting > 0
    }

    pub(super) fn handle_publish(&mut self, shared: &mut Shared<'_>, publish: &Publish<'_>) {
        if let Delivery::ExactlyOnce(id) = publish.delivery {
            self.claim(shared, id, publish.dup);
        }
        let is_answered = publish.delivery != Delivery::AtMostOnce;
        if self.is_full && is_answered {
            return;
        }
        let remote = publish.topic.map_or("", Topic::as_str);
        let is_echo = shared.memory.echoes.take(remote, publish.payload);
        let is_passed = !is_echo
            && pass(shared, publish)
                .map_err(|cause| self.count_drop(shared, remote, cause))
                .is_ok();
        if is_answered {
            self.owed.push_back((publish.delivery, !is_passed));
        } else {
            shared.news.received += u64::from(is_passed);
        }
    }

    /// The core answers in the order that it was asked.
    pub(super) fn handle_answer(&mut self, shared: &mut Shared<'_>, ack: &Ack<'_>) {
        if ack.reason == ReasonCode::QUOTA_EXCEEDED && !self.is_full {
            self.is_full = true;
            shared.complain("storage is full, so messages wait at the far end".into());
        }
        while self.owed.get(self.dealt_with).is_some_and(|(_, is_done)| *is_done) {
            self.dealt_with += 1;
        }
        let waiting = self.owed.get_mut(self.dealt_with);
        let Some((_, is_done)) = waiting.filter(|_| !self.is_full) else { return };
        (*is_done, shared.has_carried) = (true, true);
        if ack.reason == ReasonCode::IMPLEMENTATION_SPECIFIC_ERROR {
            self.count_drop(shared, "", "it is larger than this broker's store");
        } else if ack.reason.is_error() {
            self.count_drop(shared, "", "its topic is reserved");
        } else {
            shared.news.received += 1;
        }
    }

    pub(super) fn handle_pubrel(&mut self, shared: &mut Shared<'_>, id: PacketId) {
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

    pub(super) fn pump(&mut self, ends: &mut impl Ends) {
        self.dealt_with = 0;
        let answers =
            std::iter::from_fn(|| match self.owed.pop_front_if(|(_, is_done)| *is_done)? {
                (Delivery::ExactlyOnce(id), _) => Some(Packet::PubRec(Ack::new(id))),
                (delivery, _) => Some(Packet::PubAck(Ack::new(delivery.packet_id()?))),
            });
        for packet in
            answers.chain(self.completed.drain(..).map(|id| Packet::PubComp(Ack::new(id))))
        {
            // No limit is so low that it refuses four bytes and allows a CONNECT.
            let _ = ends.send(&packet);
        }
    }

    /// Sees to it that the core does not take a new message for a repeat.
    fn claim(&mut self, shared: &mut Shared<'_>, id: PacketId, is_resend: bool) {
        let is_held = !self.held.insert(id);
        if is_resend {
            self.unclaimed.remove(&id);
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

    fn count_drop(&mut self, shared: &mut Shared<'_>, topic: &str, cause: &str) {
        (self.dropped, shared.news.dropped) = (self.dropped + 1, shared.news.dropped + 1);
        if self.dropped.is_power_of_two() {
            let topic = Some(topic).filter(|own| !own.is_empty()).map(tracing::field::debug);
            tracing::warn!(
                topic,
                cause,
                so_far = self.dropped,
                "dropping a message from the far end"
            );
            shared.news.error = Some(format!("dropped a message from the far end: {cause}"));
        }
    }
}

/// Fails for what the core would hang up on, since that would only be sent again for ever.
fn pass(shared: &mut Shared<'_>, publish: &Publish<'_>) -> Result<(), &'static str> {
    let local = publish.topic.and_then(|topic| shared.plan.mapping.to_local(topic));
    let local = local.ok_or("no filter of this bridge matches it")?;
    let topic = Topic::new(&local).map_err(|_| "its topic is too long for the local prefix")?;
    if local.split('/').count() > shared.own.max_topic_levels.get() {
        return Err("its topic has more levels than max_topic_levels allows");
    }
    let mut properties = PropertiesBuf::new();
    for property in publish.properties.iter() {
        if !matches!(property, Property::SubscriptionIdentifier(_) | Property::TopicAlias(_)) {
            properties.push(property).expect("a decoded property has an encoding");
        }
    }
    let properties = properties.as_properties();
    let packet = Packet::Publish(Publish { topic: Some(topic), properties, ..*publish });
    let (out, limit) = (&mut shared.to_core.0, shared.own.max_packet_bytes);
    let start = out.len();
    let fits = packet.encode(Version::V5, out).is_ok()
        && (out.len() - start <= limit
            || Packet::decode(&out[start..], Version::V5, limit).is_ok());
    if !fits {
        out.truncate(start);
        return Err("it is larger than max_packet_bytes allows");
    }
    Ok(())
}
