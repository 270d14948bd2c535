//! A blocking client for any MQTT version, which does nothing that a test does not tell it to.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};

use mqtt_codec::{
    Ack, Connect, Delivery, Disconnect, Filter, Packet, PacketId, Properties, PropertiesBuf,
    Property, Publish, QoS, ReasonCode, Subscribe, SubscribeOptions, Topic, Unsubscribe, Version,
    Will,
};

use crate::packets::dial;
use crate::process::PATIENCE;

pub(crate) const VERSIONS: [Version; 2] = [Version::V3_1_1, Version::V5];
pub(crate) const HOUR_SECS: u32 = 3600;

/// The packet id of every request that is the only one in flight.
pub(crate) const ID: PacketId = PacketId::FIRST;

pub(crate) fn properties<'a>(list: impl IntoIterator<Item = Property<'a>>) -> PropertiesBuf {
    let mut buffer = PropertiesBuf::new();
    list.into_iter().for_each(|property| buffer.push(property).unwrap());
    buffer
}

/// A PUBLISH in either direction, or a will.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Publication {
    pub(crate) topic: String,
    pub(crate) payload: Vec<u8>,
    pub(crate) qos: QoS,
    pub(crate) id: PacketId,
    pub(crate) dup: bool,
    pub(crate) retain: bool,
    pub(crate) properties: PropertiesBuf,
}

impl Publication {
    pub(crate) fn new(topic: &str, payload: impl Into<Vec<u8>>, qos: QoS) -> Self {
        let (topic, payload, properties) = (topic.into(), payload.into(), PropertiesBuf::new());
        Self { topic, payload, qos, id: ID, dup: false, retain: false, properties }
    }

    pub(crate) fn retained(self) -> Self {
        Self { retain: true, ..self }
    }

    pub(crate) fn with<'a>(self, list: impl IntoIterator<Item = Property<'a>>) -> Self {
        Self { properties: properties(list), ..self }
    }

    pub(crate) fn packet(&self) -> Packet<'_> {
        Packet::Publish(Publish {
            topic: Some(Topic::new(&self.topic).unwrap()),
            delivery: match self.qos {
                QoS::AtMostOnce => Delivery::AtMostOnce,
                QoS::AtLeastOnce => Delivery::AtLeastOnce(self.id),
                QoS::ExactlyOnce => Delivery::ExactlyOnce(self.id),
            },
            dup: self.dup,
            retain: self.retain,
            properties: self.properties.as_properties(),
            payload: &self.payload,
        })
    }
}

/// What a CONNECT says.
#[derive(Debug, Clone)]
pub(crate) struct Login {
    pub(crate) version: Version,
    pub(crate) client_id: String,
    /// With 0 the session is clean. MQTT 3 takes any other value as for ever.
    pub(crate) expiry_secs: u32,
    pub(crate) keep_alive_secs: u16,
    pub(crate) receive_maximum: u16,
    pub(crate) will: Option<Publication>,
    /// The user and the password.
    pub(crate) credentials: Option<(String, String)>,
}

impl Login {
    pub(crate) fn clean(version: Version, client_id: &str) -> Self {
        let (client_id, receive_maximum) = (client_id.into(), u16::MAX);
        let (expiry_secs, keep_alive_secs, will, credentials) = Default::default();
        Self {
            version,
            client_id,
            expiry_secs,
            keep_alive_secs,
            receive_maximum,
            will,
            credentials,
        }
    }

    pub(crate) fn persistent(version: Version, client_id: &str) -> Self {
        Self { expiry_secs: 24 * HOUR_SECS, ..Self::clean(version, client_id) }
    }

    pub(crate) fn with_will(self, will: Publication) -> Self {
        Self { will: Some(will), ..self }
    }

    #[allow(clippy::wrong_self_convention, reason = "one logs in as a user; nothing is converted")]
    pub(crate) fn as_user(self, user: &str, password: &str) -> Self {
        Self { credentials: Some((user.into(), password.into())), ..self }
    }

    /// Connects to a new session.
    #[track_caller]
    pub(crate) fn open(&self, address: SocketAddr) -> Connection {
        self.dial(address).accepted(false)
    }

    /// Connects to a session that the broker must have.
    #[track_caller]
    pub(crate) fn resume(&self, address: SocketAddr) -> Connection {
        self.dial(address).accepted(true)
    }

    /// Opens a socket and queues the CONNECT.
    pub(crate) fn dial(&self, address: SocketAddr) -> Connection {
        let stream = dial(address);
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Connection {
            stream,
            version: self.version,
            input: Vec::new(),
            taken: 0,
            output: self.bytes(),
        }
    }

    /// The CONNECT.
    pub(crate) fn bytes(&self) -> Vec<u8> {
        let (version, mut bytes) = (self.version, Vec::new());
        let properties = properties([
            Property::SessionExpiryInterval(self.expiry_secs),
            Property::ReceiveMaximum(self.receive_maximum.try_into().unwrap()),
        ]);
        let connect = Packet::Connect(Box::new(Connect {
            version,
            bridge: false,
            clean_start: self.expiry_secs == 0,
            keep_alive_secs: self.keep_alive_secs,
            client_id: &self.client_id,
            will: self.will.as_ref().map(|will| Will {
                topic: Topic::new(&will.topic).unwrap(),
                payload: &will.payload,
                qos: will.qos,
                retain: will.retain,
                properties: will.properties.as_properties(),
            }),
            username: self.credentials.as_ref().map(|(user, _)| user.as_str()),
            password: self.credentials.as_ref().map(|(_, password)| password.as_bytes()),
            properties: properties.as_properties(),
        }));
        connect.encode(version, &mut bytes).unwrap();
        bytes
    }
}

/// What comes from the broker. Any other reply that reports a failure panics instead.
#[derive(Debug, PartialEq)]
pub(crate) enum Event {
    ConnAck {
        session_present: bool,
    },
    /// A CONNACK or PUBACK that says no.
    Refused(ReasonCode),
    Publish(Publication),
    PubAck(PacketId),
    PubRec(PacketId),
    PubRel(PacketId),
    PubComp(PacketId),
    SubAck,
    UnsubAck,
    PingResp,
    Disconnect(ReasonCode),
    Closed,
}

impl From<Packet<'_>> for Event {
    fn from(packet: Packet<'_>) -> Self {
        match packet {
            Packet::ConnAck(ack) if !ack.reason.is_error() => {
                Self::ConnAck { session_present: ack.session_present }
            }
            Packet::ConnAck(ack) => Self::Refused(ack.reason),
            Packet::Publish(publish) => Self::Publish(Publication {
                topic: publish.topic.unwrap().as_str().into(),
                payload: publish.payload.into(),
                qos: publish.delivery.qos(),
                id: publish.delivery.packet_id().unwrap_or(ID),
                dup: publish.dup,
                retain: publish.retain,
                properties: properties(publish.properties.iter()),
            }),
            Packet::PubAck(ack) if !ack.reason.is_error() => Self::PubAck(ack.packet_id),
            Packet::PubAck(ack) => Self::Refused(ack.reason),
            Packet::PubRec(ack) if !ack.reason.is_error() => Self::PubRec(ack.packet_id),
            // After a crash these may rightly say that the id is not known.
            Packet::PubRel(ack) => Self::PubRel(ack.packet_id),
            Packet::PubComp(ack) => Self::PubComp(ack.packet_id),
            Packet::SubAck(ack) if !ack.reasons.iter().any(|reason| reason.is_error()) => {
                Self::SubAck
            }
            Packet::UnsubAck(_) => Self::UnsubAck,
            Packet::PingResp => Self::PingResp,
            Packet::Disconnect(disconnect) => Self::Disconnect(disconnect.reason),
            other => panic!("the broker sent {other}"),
        }
    }
}

/// Packets are queued, and written when the connection is flushed or has to wait for input.
pub(crate) struct Connection {
    pub(crate) stream: TcpStream,
    version: Version,
    input: Vec<u8>,
    taken: usize,
    output: Vec<u8>,
}

impl Connection {
    pub(crate) fn queue(&mut self, packet: &Packet<'_>) {
        packet.encode(self.version, &mut self.output).unwrap();
    }

    pub(crate) fn queue_subscribe(
        &mut self,
        filter: &str,
        options: SubscribeOptions,
        id: Option<u32>,
    ) {
        let id = properties(id.map(|id| Property::SubscriptionIdentifier(id.try_into().unwrap())));
        let (properties, filters) =
            (id.as_properties(), vec![(Filter::new(filter).unwrap(), options)]);
        self.queue(&Packet::Subscribe(Subscribe { packet_id: ID, properties, filters }));
    }

    pub(crate) fn queue_unsubscribe(&mut self, filter: &str) {
        let (properties, filters) = (Properties::EMPTY, vec![Filter::new(filter).unwrap()]);
        self.queue(&Packet::Unsubscribe(Unsubscribe { packet_id: ID, properties, filters }));
    }

    /// If the broker has hung up, the next read says so, after whatever it sent first.
    pub(crate) fn flush(&mut self) {
        let _ = self.stream.write_all(&std::mem::take(&mut self.output));
    }

    pub(crate) fn send(&mut self, packet: &Packet<'_>) {
        self.queue(packet);
        self.flush();
    }

    /// The next event, or an error if none comes in time.
    pub(crate) fn try_next(&mut self) -> io::Result<Event> {
        loop {
            let decoded = Packet::decode(&self.input[self.taken..], self.version, usize::MAX);
            if let Some((packet, length)) = decoded.unwrap() {
                self.taken += length;
                return Ok(packet.into());
            }
            self.flush();
            self.input.drain(..std::mem::take(&mut self.taken));
            let mut chunk = [0; 64 << 10];
            match self.stream.read(&mut chunk) {
                Ok(0) => return Ok(Event::Closed),
                Ok(count) => self.input.extend_from_slice(&chunk[..count]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::ConnectionReset => {
                    return Ok(Event::Closed);
                }
                Err(error) => return Err(error),
            }
        }
    }

    #[track_caller]
    pub(crate) fn next(&mut self) -> Event {
        self.try_next().expect("the broker is silent")
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, expected: Event) {
        assert_eq!(self.next(), expected);
    }

    /// Checks that nothing has arrived so far.
    #[track_caller]
    pub(crate) fn expect_nothing_yet(&mut self) {
        self.stream.set_nonblocking(true).unwrap();
        assert_eq!(self.try_next().ok(), None);
        self.stream.set_nonblocking(false).unwrap();
    }

    #[track_caller]
    fn accepted(mut self, session_present: bool) -> Self {
        assert_eq!(self.next(), Event::ConnAck { session_present }, "the session's presence");
        self
    }

    #[track_caller]
    pub(crate) fn subscribed(mut self, filter: &str, qos: QoS) -> Self {
        self.queue_subscribe(filter, SubscribeOptions::new(qos), None);
        self.expect(Event::SubAck);
        self
    }

    /// Publishes, and waits for the whole of the acknowledgement.
    #[track_caller]
    pub(crate) fn publish(&mut self, message: &Publication) {
        self.send(&message.packet());
        match message.qos {
            QoS::AtMostOnce => {}
            QoS::AtLeastOnce => self.expect(Event::PubAck(message.id)),
            QoS::ExactlyOnce => {
                self.expect(Event::PubRec(message.id));
                self.send(&Packet::PubRel(Ack::new(message.id)));
                self.expect(Event::PubComp(message.id));
            }
        }
    }

    /// The next message, acknowledged. The rest of a QoS 2 exchange is done by later calls.
    #[track_caller]
    pub(crate) fn receive(&mut self) -> Publication {
        let message = match self.next_but_releases() {
            Event::Publish(message) => message,
            other => panic!("expected a message, not {other:?}"),
        };
        match message.qos {
            QoS::AtMostOnce => {}
            QoS::AtLeastOnce => self.send(&Packet::PubAck(Ack::new(message.id))),
            QoS::ExactlyOnce => self.send(&Packet::PubRec(Ack::new(message.id))),
        }
        message
    }

    /// Returns once the broker has applied all that was sent, and checks that no message came.
    #[track_caller]
    pub(crate) fn ping(&mut self) {
        self.send(&Packet::PingReq);
        assert_eq!(self.next_but_releases(), Event::PingResp);
    }

    #[track_caller]
    pub(crate) fn disconnect(mut self) {
        self.send(&Packet::Disconnect(Disconnect::default()));
        assert_eq!(self.next_but_releases(), Event::Closed);
    }

    #[track_caller]
    fn next_but_releases(&mut self) -> Event {
        loop {
            match self.next() {
                Event::PubRel(id) => self.send(&Packet::PubComp(Ack::new(id))),
                event => return event,
            }
        }
    }
}
