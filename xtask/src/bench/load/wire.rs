//! The bytes that the generator sends and reads.
//!
//! What is sent once is encoded by the codec. What comes for every message is only framed, and then
//! compared with the bytes that are expected, which is both stricter and cheaper than decoding it.

use anyhow::{Result, bail, ensure};
use mqtt_codec::{
    Connect, Delivery, Filter, MAX_REMAINING_BYTES, Packet, PacketId, Properties, PropertiesBuf,
    Property, Publish, QoS, Subscribe, SubscribeOptions, Topic, Version,
};

use super::{Dialect, PASSWORD, Workload};

/// What each MQTT 5 message carries.
const PROPERTIES: [Property; 4] = [
    Property::MessageExpiryInterval(86_400),
    Property::ContentType("application/cbor"),
    Property::CorrelationData(b"0123456789abcdef"),
    Property::UserProperty("firmware", "4.2.1"),
];
/// The clients send no PINGREQ, and rumqttd refuses a keep-alive of 0.
const KEEP_ALIVE_SECS: u16 = 7200;

pub(super) const CONNACK: u8 = 0x20;
pub(super) const PUBLISH: u8 = 0x30;
pub(super) const PUBACK: u8 = 0x40;
pub(super) const PUBREC: u8 = 0x50;
pub(super) const PUBREL: u8 = 0x62;
pub(super) const PUBCOMP: u8 = 0x70;
pub(super) const DISCONNECT: [u8; 2] = [0xe0, 0];

/// What a client asks of its session.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Session {
    Clean,
    New,
    Resumed,
}

/// A packet's first byte, and what follows its length.
#[derive(Clone, Copy)]
pub(super) struct Frame<'a> {
    pub(super) first: u8,
    pub(super) body: &'a [u8],
}

impl Frame<'_> {
    /// The packet id of an acknowledgement that reports success, in any of its forms.
    #[inline]
    pub(super) fn acknowledged_id(self) -> Option<[u8; 2]> {
        match *self.body {
            [high, low] | [high, low, 0] | [high, low, 0, 0] => Some([high, low]),
            _ => None,
        }
    }
}

/// Takes one whole packet off the front of `bytes`, if there is one.
#[inline]
pub(super) fn take_frame<'a>(bytes: &mut &'a [u8]) -> Result<Option<Frame<'a>>> {
    let Some((&first, mut rest)) = bytes.split_first() else { return Ok(None) };
    let mut length = 0;
    for shift in [0, 7, 14, 21] {
        let Some(&digit) = rest.split_off_first() else { return Ok(None) };
        length |= usize::from(digit & 0x7f) << shift;
        if digit < 0x80 {
            let Some((body, after)) = rest.split_at_checked(length) else { return Ok(None) };
            *bytes = after;
            return Ok(Some(Frame { first, body }));
        }
    }
    bail!("a packet's length has more than four bytes")
}

/// Appends one of the four packets that hold only a packet id.
#[inline]
pub(super) fn put_ack(out: &mut Vec<u8>, first: u8, id: [u8; 2]) {
    out.extend_from_slice(&[first, 2, id[0], id[1]]);
}

pub(super) fn connect(dialect: Dialect, client_id: &str, session: Session) -> Result<Vec<u8>> {
    let clean_start = session == Session::Clean;
    let mut properties = PropertiesBuf::new();
    if !clean_start {
        properties.push(Property::SessionExpiryInterval(86_400))?;
    }
    encode(
        dialect,
        &Packet::Connect(Box::new(Connect {
            version: version(dialect),
            bridge: false,
            clean_start,
            keep_alive_secs: KEEP_ALIVE_SECS,
            client_id,
            will: None,
            username: (dialect == Dialect::LoggedIn).then_some(client_id),
            password: (dialect == Dialect::LoggedIn).then_some(PASSWORD.as_bytes()),
            properties: properties.as_properties(),
        })),
    )
}

pub(super) fn check_connack(packet: &Packet, session: Session) -> Result<()> {
    let fits = matches!(packet, Packet::ConnAck(ack)
        if ack.reason.get() == 0 && ack.session_present == (session == Session::Resumed));
    ensure!(fits, "a CONNECT was answered with {packet:?}");
    Ok(())
}

pub(super) fn subscribe(dialect: Dialect, filters: &[String], qos: QoS) -> Result<Vec<u8>> {
    let filters = filters.iter().map(|text| Ok((Filter::new(text)?, SubscribeOptions::new(qos))));
    let filters = filters.collect::<Result<_>>()?;
    let (packet_id, properties) = (PacketId::FIRST, Properties::EMPTY);
    encode(dialect, &Packet::Subscribe(Subscribe { packet_id, properties, filters }))
}

pub(super) fn check_suback(packet: &Packet, filters: usize, qos: QoS) -> Result<()> {
    let fits = matches!(packet, Packet::SubAck(ack)
        if ack.reasons.len() == filters && ack.reasons.iter().all(|r| r.get() == qos.level()));
    ensure!(fits, "a SUBSCRIBE was answered with {packet:?}");
    Ok(())
}

/// A PUBLISH up to its payload, and where its packet id is, if it has one.
pub(super) fn publish_head(
    workload: &Workload,
    topic: &str,
    payload: &[u8],
) -> Result<(Vec<u8>, Option<usize>)> {
    let mut properties = PropertiesBuf::new();
    PROPERTIES.into_iter().try_for_each(|property| properties.push(property))?;
    let publish = Publish {
        topic: Some(Topic::new(topic)?),
        delivery: match workload.qos {
            QoS::AtMostOnce => Delivery::AtMostOnce,
            QoS::AtLeastOnce => Delivery::AtLeastOnce(PacketId::FIRST),
            QoS::ExactlyOnce => Delivery::ExactlyOnce(PacketId::FIRST),
        },
        dup: false,
        retain: workload.retain,
        properties: properties.as_properties(),
        payload,
    };
    let mut head = Vec::new();
    let id_at = publish.encode_head(version(workload.dialect), &mut head)?;
    Ok((head, id_at))
}

/// Whether these are the properties that were sent. A broker may reorder them, and count down the
/// expiry.
pub(super) fn are_properties_intact(bytes: &[u8]) -> bool {
    let Ok(got) = Properties::from_bytes(bytes) else { return false };
    let has = |sent| {
        got.iter().any(|property| match (sent, property) {
            (Property::MessageExpiryInterval(_), Property::MessageExpiryInterval(_)) => true,
            _ => property == sent,
        })
    };
    PROPERTIES.into_iter().all(has)
}

/// The first packet in `bytes` and its length, if it is whole.
pub(super) fn decode(dialect: Dialect, bytes: &[u8]) -> Result<Option<(Packet<'_>, usize)>> {
    Ok(Packet::decode(bytes, version(dialect), MAX_REMAINING_BYTES)?)
}

fn encode(dialect: Dialect, packet: &Packet) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    packet.encode(version(dialect), &mut out)?;
    Ok(out)
}

/// Below MQTT 5, the codec leaves properties out.
fn version(dialect: Dialect) -> Version {
    if dialect == Dialect::Mqtt5 { Version::V5 } else { Version::V3_1_1 }
}
