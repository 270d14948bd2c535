//! The receiving half of a client's session, with the rules about packet ids that it can check.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::num::NonZeroU16;

use mqtt_codec::{Ack, Delivery, Packet, PacketId, Property, Publish, Version};

use crate::model::{Arrival, ClientId, Model};
use crate::plan::{Behaviour, GROUPS};
use crate::report::{Count, note};

#[derive(Debug, Default)]
pub(super) struct Inbox {
    /// The payloads of the QoS 2 deliveries that await their PUBREL.
    held: BTreeMap<PacketId, Vec<u8>>,
    /// Acknowledgements that it has yet to send, with the payload that each PUBACK is for.
    replies: VecDeque<(Packet<'static>, Vec<u8>)>,
    /// The payloads whose PUBACKs were carried over from the last connection.
    late: BTreeMap<PacketId, Vec<u8>>,
    /// The broker's restart count when the last connection opened.
    life: u32,
    /// Deliveries on this connection that count against its Receive Maximum.
    unfinished: BTreeSet<PacketId>,
    aliases: BTreeMap<NonZeroU16, String>,
}

impl Inbox {
    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty() && self.replies.is_empty()
    }

    /// Resumes on a new connection, keeping unsent PUBACKs as a slow application would.
    pub(super) fn resume(&mut self, model: &mut Model) {
        // A restart skips a quarter of the packet ids, so a late PUBACK is safe across only one.
        let is_recent = model.life <= std::mem::replace(&mut self.life, model.life) + 1;
        let was_late = std::mem::take(&mut self.late);
        self.replies.retain(|(reply, payload)| {
            let Packet::PubAck(ack) = reply else { return false };
            let is_kept = is_recent && !was_late.contains_key(&ack.packet_id);
            if is_kept {
                model.report.count(Count::LateAcks);
                self.late.insert(ack.packet_id, payload.clone());
            }
            is_kept
        });
        (self.unfinished, self.aliases) = Default::default();
    }

    pub(super) fn owe(&mut self, reply: Packet<'static>) {
        self.replies.push_back((reply, Vec::new()));
    }

    pub(super) fn next_reply(&mut self) -> Option<Packet<'static>> {
        let (reply, _) = self.replies.pop_front()?;
        if let Packet::PubAck(ack) | Packet::PubComp(ack) = &reply {
            self.unfinished.remove(&ack.packet_id);
        }
        Some(reply)
    }

    pub(super) fn handle_pubrel(&mut self, packet_id: PacketId) {
        self.held.remove(&packet_id);
        self.owe(Packet::PubComp(Ack::new(packet_id)));
    }

    pub(super) fn handle_publish(
        &mut self,
        client: ClientId,
        behaviour: &Behaviour,
        publish: &Publish<'_>,
        model: &mut Model,
    ) {
        let Publish { delivery, payload, retain, dup, .. } = *publish;
        let label = payload.split(|byte| *byte == b' ').next().unwrap_or_default().escape_ascii();
        note!(model.report, "{client} <- {label} in {}", Packet::Publish(*publish));
        let (topic, group) = self.address(behaviour, publish);
        if let Some(id) = delivery.packet_id()
            && let Err(rule) = self.check_id(id, payload, behaviour, model.skips_for(client))
        {
            return model.report.fail(format!("{client} got {label} with packet id {id}, {rule}"));
        }
        match delivery {
            Delivery::AtMostOnce => {}
            Delivery::AtLeastOnce(id) => {
                self.replies.push_back((Packet::PubAck(Ack::new(id)), payload.to_vec()));
            }
            Delivery::ExactlyOnce(id) => {
                self.owe(Packet::PubRec(Ack::new(id)));
                // [MQTT-4.3.3-2]
                if self.held.insert(id, payload.to_vec()).is_some() {
                    return;
                }
            }
        }
        let qos = delivery.qos();
        let offset = publish.properties.iter().find_map(|property| match property {
            Property::UserProperty("holdfast-offset", digits) => digits.parse().ok(),
            _ => None,
        });
        let arrival = Arrival { topic: &topic, payload, qos, retain, dup, group, offset };
        model.delivered(client, &arrival);
    }

    fn check_id(
        &mut self,
        id: PacketId,
        payload: &[u8],
        behaviour: &Behaviour,
        skips: usize,
    ) -> Result<(), &'static str> {
        let is_other = |known: Option<&Vec<u8>>| known.is_some_and(|known| known != payload);
        let most = behaviour.receive_maximum.filter(|_| behaviour.version == Version::V5);
        self.unfinished.insert(id);
        if is_other(self.held.get(&id)) {
            Err("which it holds for another message, and so takes this one for a repeat")
        } else if is_other(self.late.get(&id)) {
            Err("which its late PUBACK for another message would retire")
        // A late PUBACK or a skip frees a Receive Maximum slot that the client has not counted.
        } else if self.late.is_empty()
            && most.is_some_and(|most| self.unfinished.len() > usize::from(most.get()) + skips)
        {
            Err("past its Receive Maximum")
        } else {
            Ok(())
        }
    }

    /// The topic of a delivery, and the group that it came through.
    fn address(
        &mut self,
        behaviour: &Behaviour,
        publish: &Publish<'_>,
    ) -> (String, Option<&'static str>) {
        let mut topic = publish.topic.map(|topic| topic.as_str().to_owned());
        let only_filter = behaviour.filters.first().filter(|_| behaviour.version != Version::V5);
        let mut group = only_filter.copied().filter(|filter| GROUPS.contains(filter));
        for property in publish.properties.iter() {
            match property {
                Property::SubscriptionIdentifier(id) => group = Some(GROUPS[id.get() as usize - 1]),
                Property::TopicAlias(alias) => {
                    self.aliases.extend(topic.take().map(|topic| (alias, topic)));
                    topic = self.aliases.get(&alias).cloned();
                }
                _ => {}
            }
        }
        (topic.unwrap_or_default(), group)
    }
}
