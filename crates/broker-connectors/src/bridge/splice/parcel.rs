//! A message on its way out, from when the core hands it over until it is acknowledged.

use std::time::{Duration, Instant};

use broker_core::dispatch::{BRIDGE_PREFIX, Rejection, open_replay};
use mqtt_client::SendError;
use mqtt_codec::{Delivery, Packet, PropertiesBuf, Property, Publish, QoS, Topic, TopicBuf};

use super::window::Flight;
use super::{Ends, Greeting, Shared, has_unportable_text};

#[derive(Debug, Clone)]
pub(super) struct Parcel {
    /// As the core sent it.
    pub(super) delivery: Delivery,
    pub(super) stage: Stage,
    /// Whether it may have been sent before.
    pub(super) dup: bool,
    /// A message that has been acknowledged, and is sent again only to see if it is taken.
    pub(super) is_copy: bool,
    /// How often the far end has turned it down for no reason that it would name.
    pub(super) refusals: u32,
    pub(super) remote_topic: String,
    pub(super) payload: Vec<u8>,
    pub(super) topic: TopicBuf,
    retain: bool,
    /// Without the expiry.
    properties: PropertiesBuf,
    expires_at: Option<Instant>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Stage {
    Unsent,
    Sent(Flight),
    Taken,
    Expired,
    /// With the cause.
    Rejected(String),
}

impl Parcel {
    pub(super) fn new(publish: &Publish<'_>, shared: &Shared<'_>, now: Instant) -> Self {
        let (mut properties, mut expires_at) = (PropertiesBuf::new(), None);
        let mut keep = |property| match property {
            Property::MessageExpiryInterval(secs) => {
                expires_at = Some(now + Duration::from_secs(secs.into()))
            }
            other => properties.push(other).expect("a decoded property has an encoding"),
        };
        let mut topic = publish.topic.expect("the core was offered no alias");
        match open_replay(publish.properties).filter(|_| topic.as_str().starts_with(BRIDGE_PREFIX))
        {
            Some((own, rest)) => {
                topic = own;
                rest.for_each(keep);
            }
            None => publish.properties.iter().for_each(&mut keep),
        }
        Self {
            delivery: publish.delivery,
            stage: Stage::Unsent,
            dup: publish.dup,
            is_copy: false,
            refusals: 0,
            remote_topic: shared.plan.mapping.to_remote(topic, &shared.prefixes.local),
            payload: publish.payload.into(),
            topic: topic.to_buf(),
            retain: publish.retain,
            properties,
            expires_at,
        }
    }

    pub(super) fn len_bytes(&self) -> usize {
        let properties = self.properties.as_properties();
        self.remote_topic.len() + properties.as_bytes().len() + self.payload.len()
    }

    pub(super) fn has_unportable_text(&self) -> bool {
        has_unportable_text(self.topic.as_topic(), self.properties.as_properties())
    }

    pub(super) fn has_expired(&self, now: Instant) -> bool {
        self.expires_at.is_some_and(|at| at <= now)
    }

    /// As near to the core's delivery as the far end allows.
    pub(super) fn link_delivery(&self, far: &Greeting) -> Delivery {
        match (self.delivery, far.max_qos) {
            (_, QoS::AtMostOnce) => Delivery::AtMostOnce,
            (Delivery::ExactlyOnce(id), QoS::AtLeastOnce) => Delivery::AtLeastOnce(id),
            (delivery, _) => delivery,
        }
    }

    /// Fails, with the cause, if it is past the far end's limits.
    pub(super) fn send(
        &self,
        far: &Greeting,
        ends: &mut impl Ends,
        now: Instant,
    ) -> Result<(), String> {
        let topic = Topic::new(&self.remote_topic);
        let topic = topic.map_err(|cause| format!("it has no topic at the far end: {cause}"))?;
        let mut properties = self.properties.clone();
        if let Some(at) = self.expires_at {
            // What is left of it [MQTT5-3.3.2-6].
            let secs = at.saturating_duration_since(now).as_secs_f64().ceil().max(1.0) as u32;
            properties.push(Property::MessageExpiryInterval(secs)).expect("any number fits");
        }
        let publish = Publish {
            topic: Some(topic),
            delivery: self.link_delivery(far),
            dup: self.dup,
            retain: self.retain && far.retains,
            properties: properties.as_properties(),
            payload: &self.payload,
        };
        ends.send(&Packet::Publish(publish)).map_err(|cause: SendError| cause.to_string())
    }

    pub(super) fn rejection<'a>(&'a self, cause: &'a str) -> Rejection<'a> {
        let (topic, properties) = (self.topic.as_topic(), self.properties.as_properties());
        Rejection { topic, properties, payload: &self.payload, cause, attempts: self.refusals }
    }
}
