//! Packets made from a fuzzer's choices. They are mostly valid, and so get past the codec.

use std::num::NonZeroU16;

use arbitrary::Arbitrary;
use mqtt_codec::{
    Ack, Connect, Delivery, Disconnect, Filter, Packet, PacketId, Properties, PropertiesBuf,
    Property, Publish, QoS, ReasonCode, RetainHandling, Subscribe, SubscribeOptions, Topic,
    Unsubscribe, Version, Will,
};

use crate::{connect, encode};

const CLIENT_IDS: [&str; 4] = ["a", "b", "c", ""];
const TOPICS: [&str; 4] = ["a", "a/b", "$x", "a/b/c/d/e"];
const FILTERS: [&str; 10] = [
    "a",
    "#",
    "a/+",
    "$share/g/#",
    "$share/h/a",
    "+/+/+/+/+",
    "$replay/earliest/#",
    "$replay/-5s/#",
    "$replay/9/a/+",
    "$replay/earliest/$x",
];

#[derive(Debug, Arbitrary)]
pub enum Request<'a> {
    Connect {
        version: u8,
        id: u8,
        clean: bool,
        keep_alive: u8,
        will: Option<Body<'a>>,
        extras: Extras,
    },
    Publish {
        body: Body<'a>,
        id: u8,
        has_topic: bool,
    },
    /// For one of the packet ids that the broker has used on this connection.
    Ack {
        kind: u8,
        which: u8,
        is_refusal: bool,
    },
    Subscribe {
        filter: u8,
        options: u8,
        extras: Extras,
    },
    Unsubscribe {
        filter: u8,
    },
    Disconnect {
        keeps_will: bool,
        extras: Extras,
    },
}

#[derive(Debug, Arbitrary)]
pub struct Body<'a> {
    topic: u8,
    qos: u8,
    retain: bool,
    extras: Extras,
    payload: &'a [u8],
}

/// Properties, each a kind and a value.
type Extras = Vec<(u8, u8)>;

impl Request<'_> {
    /// Its bytes, for a connection on which the broker has used `packet_ids`.
    pub fn to_bytes(&self, version: Version, packet_ids: &[PacketId]) -> Vec<u8> {
        let bytes = |packet| encode(&packet, version);
        let filter = |choice| Filter::new(pick(&FILTERS, choice)).unwrap();
        match *self {
            Self::Connect { version, id, clean, keep_alive, ref will, ref extras } => {
                let own = will.as_ref().map(|will| properties(&will.extras)).unwrap_or_default();
                let (version, extras) = (crate::version(version), properties(extras));
                let connect = Connect {
                    clean_start: clean,
                    keep_alive_secs: keep_alive.into(),
                    will: will.as_ref().map(|will| will.to_will(own.as_properties())),
                    properties: extras.as_properties(),
                    ..connect(version, pick(&CLIENT_IDS, id))
                };
                encode(&Packet::Connect(Box::new(connect)), version)
            }
            Self::Publish { ref body, id, has_topic } => {
                let (extras, id) = (properties(&body.extras), packet_id(id));
                let Will { topic, qos, retain, properties, payload } =
                    body.to_will(extras.as_properties());
                let deliveries =
                    [Delivery::AtMostOnce, Delivery::AtLeastOnce(id), Delivery::ExactlyOnce(id)];
                let (topic, delivery) =
                    (has_topic.then_some(topic), pick(&deliveries, qos.level()));
                let publish = Publish { topic, delivery, dup: false, retain, properties, payload };
                encode(&Packet::Publish(publish), version)
            }
            Self::Ack { kind, which, is_refusal } => {
                let known = packet_ids.iter().rev().nth(usize::from(which / 8));
                let mut ack = Ack::new(known.copied().unwrap_or(packet_id(which)));
                if is_refusal {
                    ack.reason = ReasonCode::UNSPECIFIED_ERROR;
                }
                bytes(pick(
                    &[Packet::PubAck, Packet::PubRec, Packet::PubRel, Packet::PubComp],
                    kind,
                )(ack))
            }
            Self::Subscribe { filter: choice, options, ref extras } => {
                use RetainHandling::{Always, IfNew, Never};
                let options = SubscribeOptions {
                    qos: level(options & 3),
                    no_local: options & 4 != 0,
                    retain_as_published: options & 8 != 0,
                    retain_handling: pick(&[Always, IfNew, Never], options >> 4),
                };
                let (extras, filters) = (properties(extras), vec![(filter(choice), options)]);
                let (packet_id, properties) = (PacketId::FIRST, extras.as_properties());
                encode(&Packet::Subscribe(Subscribe { packet_id, properties, filters }), version)
            }
            Self::Unsubscribe { filter: choice } => {
                let (packet_id, properties) = (PacketId::FIRST, Properties::EMPTY);
                let filters = vec![filter(choice)];
                bytes(Packet::Unsubscribe(Unsubscribe { packet_id, properties, filters }))
            }
            Self::Disconnect { keeps_will, ref extras } => {
                let reasons =
                    [ReasonCode::NORMAL_DISCONNECTION, ReasonCode::DISCONNECT_WITH_WILL_MESSAGE];
                let (reason, extras) = (reasons[usize::from(keeps_will)], properties(extras));
                let last = Disconnect { reason, properties: extras.as_properties() };
                encode(&Packet::Disconnect(last), version)
            }
        }
    }
}

impl Body<'_> {
    fn to_will<'a>(&'a self, properties: Properties<'a>) -> Will<'a> {
        let (topic, qos) = (Topic::new(pick(&TOPICS, self.topic)).unwrap(), level(self.qos));
        Will { topic, qos, retain: self.retain, properties, payload: self.payload }
    }
}

fn properties(extras: &Extras) -> PropertiesBuf {
    let mut list = PropertiesBuf::new();
    for &(kind, value) in extras {
        let small = NonZeroU16::MIN.saturating_add(value.into());
        let secs = if value == u8::MAX { u32::MAX } else { value.into() };
        let choices = [
            Property::SessionExpiryInterval(secs),
            Property::MessageExpiryInterval(secs),
            Property::WillDelayInterval(secs),
            Property::ReceiveMaximum(small),
            Property::MaximumPacketSize(small.into()),
            Property::TopicAliasMaximum(value.into()),
            Property::TopicAlias(small),
            Property::SubscriptionIdentifier(small.into()),
            Property::UserProperty("name", "value"),
        ];
        list.push(pick(&choices, kind)).unwrap();
    }
    list
}

fn packet_id(choice: u8) -> PacketId {
    PacketId::new(u16::from(choice % 8) + 1).unwrap()
}

fn level(choice: u8) -> QoS {
    QoS::from_level(choice % 3).unwrap()
}

fn pick<T: Copy>(choices: &[T], choice: u8) -> T {
    choices[usize::from(choice) % choices.len()]
}
