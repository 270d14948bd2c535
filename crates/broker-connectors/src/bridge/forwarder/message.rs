//! An outgoing message, from its delivery by the core until it is acknowledged.

use std::time::{Duration, Instant};

use broker_core::dispatch::{BRIDGE_PREFIX, Rejection, open_replay};
use mqtt_codec::{Delivery, Packet, PropertiesBuf, Property, Publish, QoS, Topic, TopicBuf};

use super::echo::TAG_KEY;
use super::window::Flight;
use super::{Context, Io, Negotiated, has_unportable_text};

#[derive(Debug, Clone)]
pub(super) struct Message {
    /// The QoS and packet id that the core gave it.
    pub(super) delivery: Delivery,
    pub(super) stage: Stage,
    /// Whether it may have been sent before.
    pub(super) dup: bool,
    /// Whether this repeats an acknowledged message, as the canary of a poison trial.
    pub(super) is_copy: bool,
    /// How many times the remote broker has refused it, other than for lack of room.
    pub(super) refusals: u32,
    pub(super) remote_topic: String,
    pub(super) payload: Vec<u8>,
    pub(super) topic: TopicBuf,
    /// The value that marks it as this bridge's, if it may come back.
    pub(super) tag: Option<String>,
    /// Whether its lane is at QoS 0.
    is_unacknowledged: bool,
    retain: bool,
    /// Without the expiry.
    properties: PropertiesBuf,
    expires_at: Option<Instant>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Stage {
    Unsent,
    Sent(Flight),
    Accepted,
    Expired,
    /// It is to become a dead letter, with this cause.
    Rejected(String),
}

impl Message {
    pub(super) fn new(publish: &Publish<'_>, cx: &Context<'_>, now: Instant) -> Self {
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
            Some((original, rest)) => {
                topic = original;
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
            remote_topic: cx.plan.mapping.to_remote(topic, &cx.prefixes.local),
            payload: publish.payload.into(),
            topic: topic.to_buf(),
            tag: None,
            is_unacknowledged: cx.plan.bridge.qos == QoS::AtMostOnce,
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

    pub(super) fn is_sent(&self) -> bool {
        matches!(self.stage, Stage::Sent(_))
    }

    pub(super) fn has_expired(&self, now: Instant) -> bool {
        self.expires_at.is_some_and(|at| at <= now)
    }

    /// The delivery on the link: the core's, lowered to the lane's QoS 0 or the remote broker's
    /// Maximum QoS.
    pub(super) fn link_delivery(&self, remote: &Negotiated) -> Delivery {
        match (self.delivery, remote.max_qos) {
            (_, QoS::AtMostOnce) => Delivery::AtMostOnce,
            (Delivery::AtLeastOnce(_), _) if self.is_unacknowledged => Delivery::AtMostOnce,
            (Delivery::ExactlyOnce(id), QoS::AtLeastOnce) => Delivery::AtLeastOnce(id),
            (delivery, _) => delivery,
        }
    }

    /// Sends the PUBLISH, or says which of the remote broker's limits it exceeds.
    pub(super) fn send(
        &self,
        remote: &Negotiated,
        io: &mut impl Io,
        now: Instant,
    ) -> Result<(), String> {
        let topic = Topic::new(&self.remote_topic);
        let topic = topic.map_err(|cause| format!("its remote topic is invalid: {cause}"))?;
        let mut properties = self.properties.clone();
        if let Some(at) = self.expires_at {
            // The expiry that is sent is the time remaining [MQTT5-3.3.2-6].
            let secs = at.saturating_duration_since(now).as_secs_f64().ceil().max(1.0) as u32;
            properties.push(Property::MessageExpiryInterval(secs)).expect("any number fits");
        }
        if let Some(tag) = &self.tag {
            properties.push(Property::UserProperty(TAG_KEY, tag)).expect("both texts are short");
        }
        let publish = Publish {
            topic: Some(topic),
            delivery: self.link_delivery(remote),
            dup: self.dup,
            retain: self.retain && remote.retains,
            properties: properties.as_properties(),
            payload: &self.payload,
        };
        io.send(&Packet::Publish(publish)).map_err(|cause| cause.to_string())
    }

    pub(super) fn rejection<'a>(&'a self, cause: &'a str) -> Rejection<'a> {
        let (topic, properties) = (self.topic.as_topic(), self.properties.as_properties());
        Rejection { topic, properties, payload: &self.payload, cause, attempts: self.refusals }
    }
}
