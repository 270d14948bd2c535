//! An application message, and the options with which it is delivered to one subscriber.

use std::borrow::Cow;
use std::num::NonZeroU32;

use mqtt_codec::{
    DisallowedCharacter, Properties, PropertiesBuf, PropertyId, QoS, SubscribeOptions, Topic,
};
use segment_store::QueueId;

use crate::access::Owner;
use crate::time::Timestamp;

/// An application message, borrowed from a packet, a record or a will.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Message<'a> {
    pub(crate) topic: Topic<'a>,
    pub(crate) qos: QoS,
    pub(crate) retain: bool,
    pub(crate) expires_at: Option<Timestamp>,
    /// The properties that pass to subscribers unchanged and in order [MQTT5-3.3.2-18].
    pub(crate) properties: Properties<'a>,
    pub(crate) payload: &'a [u8],
}

impl<'a> Message<'a> {
    /// A QoS 1 message with only a topic and a payload, such as one posted over HTTP.
    pub(crate) fn plain(topic: Topic<'a>, payload: &'a [u8]) -> Self {
        let (qos, properties) = (QoS::AtLeastOnce, Properties::EMPTY);
        Self { topic, qos, retain: false, expires_at: None, properties, payload }
    }

    /// Fills `buffer` with the properties of a publish or will that are forwarded to subscribers.
    pub(crate) fn keep_forwarded(properties: Properties<'_>, buffer: &mut PropertiesBuf) {
        use PropertyId::{MessageExpiryInterval, TopicAlias, WillDelayInterval};
        buffer.clear();
        for (id, property) in properties.split() {
            if !matches!(id, MessageExpiryInterval | TopicAlias | WillDelayInterval) {
                buffer.extend_from(property);
            }
        }
    }

    #[inline]
    pub(crate) fn len_bytes(&self) -> usize {
        self.topic.as_str().len() + self.properties.as_bytes().len() + self.payload.len()
    }

    /// Fails if the topic or a property has a character that makes clients disconnect.
    pub(crate) fn check_text(&self) -> Result<(), DisallowedCharacter> {
        mqtt_codec::check_text(self.topic.as_str()).and(self.properties.check_text())
    }

    pub(crate) fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|at| at <= now)
    }
}

/// The client that published a stored message, for No Local and for the history.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Sender<'a> {
    pub(crate) client_id: &'a str,
    /// Empty for an anonymous client. None in format version 1, which did not record the user.
    pub(crate) user: Option<&'a str>,
}

impl<'a> Sender<'a> {
    pub(crate) fn new(client_id: &'a str, owner: &'a Owner) -> Self {
        Self { client_id, user: Some(owner.user().unwrap_or_default()) }
    }

    /// The sender's user name, if it is known to have had one.
    pub(crate) fn named_user(self) -> Option<&'a str> {
        self.user.filter(|user| !user.is_empty())
    }
}

/// A stored message has at most about this much of its publisher's client id, and of its user name.
/// Otherwise a burst of tiny messages from a client with a long name could become gigabytes.
const MAX_NAME_BYTES: usize = 256;

/// `name`, or if that is too long to repeat in every message, its start and a hash of it all.
pub(crate) fn shortened(name: &str) -> Cow<'_, str> {
    if name.len() <= MAX_NAME_BYTES {
        return name.into();
    }
    format!("{}…{}", &name[..name.floor_char_boundary(MAX_NAME_BYTES)], QueueId::named(name)).into()
}

/// The subscription identifiers of one delivery. The usual none or one need no allocation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct SubscriptionIds {
    first: Option<NonZeroU32>,
    rest: Option<Box<[NonZeroU32]>>,
}

impl SubscriptionIds {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &NonZeroU32> + Clone {
        self.first.iter().chain(self.rest.iter().flatten())
    }
}

impl FromIterator<NonZeroU32> for SubscriptionIds {
    #[inline]
    fn from_iter<Ids: IntoIterator<Item = NonZeroU32>>(ids: Ids) -> Self {
        let mut ids = ids.into_iter().fuse();
        let first = ids.next();
        Self { first, rest: ids.next().map(|second| [second].into_iter().chain(ids).collect()) }
    }
}

/// The options of one subscription, without its filter, cheap to copy in a fan-out.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SubscriptionOptions {
    pub(crate) options: SubscribeOptions,
    pub(crate) id: Option<NonZeroU32>,
    pub(crate) raises_from: Option<QoS>,
    pub(crate) is_replay: bool,
}

impl SubscriptionOptions {
    /// Whether a message published at `qos` may wait in the log for this subscription.
    #[inline]
    pub(crate) fn waits_at(self, qos: QoS) -> bool {
        qos > QoS::AtMostOnce || self.raises_from == Some(QoS::AtMostOnce)
    }

    #[inline]
    fn delivery_qos(self, published: QoS) -> QoS {
        let is_raised = self.raises_from.is_some_and(|from| from <= published);
        if is_raised { self.options.qos } else { self.options.qos.min(published) }
    }
}

/// How a message is delivered to one session, given all its matching subscriptions.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct DeliveryOptions {
    pub(crate) qos: QoS,
    pub(crate) retain: bool,
    pub(crate) subscription_ids: SubscriptionIds,
}

impl DeliveryOptions {
    /// Overlapping subscriptions give one copy, at the highest QoS, with all their identifiers
    /// [MQTT-3.3.5-1] [MQTT5-3.3.4-4].
    #[inline]
    pub(crate) fn new(
        message: &Message<'_>,
        subscriptions: impl IntoIterator<Item = SubscriptionOptions, IntoIter: Clone>,
    ) -> Self {
        let subscriptions = subscriptions.into_iter();
        let levels = subscriptions.clone().map(|wanted| wanted.delivery_qos(message.qos));
        Self {
            qos: levels.fold(QoS::AtMostOnce, QoS::max),
            retain: message.retain
                && subscriptions.clone().any(|wanted| wanted.options.retain_as_published),
            subscription_ids: subscriptions.filter_map(|wanted| wanted.id).collect(),
        }
    }
}
