//! The stored form of a will.

use std::sync::Arc;

use mqtt_codec::{PropertiesBuf, Property, QoS, TopicBuf};

use crate::access::Owner;
use crate::message::Message;
use crate::time::Timestamp;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Will {
    /// The will is published with the rights that this owner has at that time.
    pub(crate) owner: Owner,
    pub(crate) topic: TopicBuf,
    pub(crate) qos: QoS,
    pub(crate) retain: bool,
    pub(crate) delay_secs: u32,
    /// The message's lifetime, which starts when it is published.
    pub(crate) expiry_secs: Option<u32>,
    pub(crate) properties: PropertiesBuf,
    pub(crate) payload: Box<[u8]>,
}

impl Will {
    pub(crate) fn new(will: &mqtt_codec::Will<'_>, owner: Owner) -> Self {
        let mqtt_codec::Will { topic, qos, retain, payload, .. } = *will;
        let (mut delay_secs, mut expiry_secs, mut properties) = (0, None, PropertiesBuf::new());
        for property in will.properties.iter() {
            match property {
                Property::WillDelayInterval(secs) => delay_secs = secs,
                Property::MessageExpiryInterval(secs) => expiry_secs = Some(secs),
                _ => {}
            }
        }
        Message::keep_forwarded(will.properties, &mut properties);
        let (topic, payload) = (topic.to_buf(), payload.into());
        Self { owner, topic, qos, retain, delay_secs, expiry_secs, properties, payload }
    }

    pub(crate) fn message(&self, now: Timestamp) -> Message<'_> {
        Message {
            topic: self.topic.as_topic(),
            qos: self.qos,
            retain: self.retain,
            expires_at: self.expiry_secs.map(|secs| now.after_secs(secs)),
            properties: self.properties.as_properties(),
            payload: &self.payload,
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum WillChange {
    Set(Arc<Will>),
    /// The connection has closed, and the will is to be published at this time.
    DueAt(Timestamp),
    /// Withdrawn, or published in the same batch.
    Cleared,
}
