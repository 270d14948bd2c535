//! The broker's address, the client's identity, and the timeouts.

use std::num::NonZeroU32;
use std::time::Duration;

use mqtt_codec::{
    Connect, DEFAULT_MAX_REMAINING_BYTES, EncodeError, Packet, Properties, PropertiesBuf, Property,
    QoS, TopicBuf, Version,
};

use crate::{BrokerUrl, Tls, Traffic, compression};

/// Everything that [`Connection::open`](crate::Connection::open) needs. Keep it for the next
/// attempt: it carries the TLS session to resume, and the byte counts.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Options {
    /// The broker.
    pub url: BrokerUrl,
    /// The name of the session.
    pub client_id: String,
    /// The version to speak. The default, `None`, is MQTT 5, and 3.1.1 if the broker refuses that
    /// or hangs up on it.
    pub version: Option<Version>,
    /// Whether to set Mosquitto's bridge flag at MQTT 3. A broker that knows the flag sends no
    /// echo, and leaves retain flags as they were published. If the broker refuses it, the client
    /// retries without. Off by default.
    pub bridge: bool,
    /// Whether to offer, at MQTT 5, to compress the connection as one stream each way. Holdfast
    /// agrees, and any other broker gets plain MQTT. Off by default.
    pub compress: bool,
    /// User properties that offer an extension, at MQTT 5. Some brokers refuse a CONNECT that has
    /// any. The client then retries without these, and without the offer to compress.
    pub offers: Vec<(String, String)>,
    /// Whether to discard the session that the broker holds. On by default.
    pub clean_start: bool,
    /// How long an MQTT 5 session outlives its connection. The default, `None`, is as in MQTT 3:
    /// not at all after a clean start, and otherwise for ever.
    pub session_expiry_secs: Option<u32>,
    /// The user name and password. They start as those of the URL.
    pub credentials: Option<Credentials>,
    /// What the broker is to publish if the connection is lost.
    pub will: Option<Will>,
    /// Further properties of an MQTT 5 CONNECT, such as Receive Maximum.
    pub properties: PropertiesBuf,
    /// Whom to trust, for `tls://` and `wss://`. The default is the system's authorities.
    pub tls: Option<Tls>,
    /// The longest packet to accept: 64 MiB by default. At MQTT 5 it is sent as Maximum Packet
    /// Size, unless `properties` has one, which overrides it.
    pub max_packet_bytes: usize,
    /// How long either direction may be quiet before a ping: 60 by default. With 0 there are no
    /// pings, and a dead link goes unnoticed.
    pub keep_alive_secs: u16,
    /// How long an answer may take, beyond the time to send the request: 30 s by default.
    pub patience: Duration,
    /// How long the broker may be silent while it owes an acknowledgement, before a ping asks
    /// whether it is there. The default, `None`, leaves that to the keep-alive.
    pub probe_after: Option<Duration>,
    /// The slowest link that must not be taken for dead: 250 by default, which is 2 kbit/s.
    pub slowest_bytes_per_sec: NonZeroU32,
    /// Counts the bytes of every connection opened with these options, or a clone of them.
    pub traffic: Traffic,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct ProtocolLevel {
    pub(crate) version: Version,
    pub(crate) bridge: bool,
    pub(crate) makes_offers: bool,
}

/// A user name, and perhaps a password. `Debug` hides the password.
#[derive(derive_more::Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Credentials {
    /// The user name.
    pub username: String,
    /// The password.
    #[debug(skip)]
    pub password: Option<Vec<u8>>,
}

/// The message that the broker publishes for a client that is gone.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Will {
    /// Where it goes.
    pub topic: TopicBuf,
    /// At most 65,535 bytes.
    pub payload: Vec<u8>,
    /// The QoS to publish it at.
    pub qos: QoS,
    /// Whether to retain it.
    pub retain: bool,
}

impl Options {
    /// The defaults, for this broker and client id.
    pub fn new(url: BrokerUrl, client_id: impl Into<String>) -> Self {
        Self {
            credentials: url.credentials.clone(),
            url,
            client_id: client_id.into(),
            version: None,
            bridge: false,
            compress: false,
            offers: Vec::new(),
            clean_start: true,
            session_expiry_secs: None,
            will: None,
            properties: PropertiesBuf::new(),
            tls: None,
            max_packet_bytes: DEFAULT_MAX_REMAINING_BYTES,
            keep_alive_secs: 60,
            patience: Duration::from_secs(30),
            probe_after: None,
            slowest_bytes_per_sec: const { NonZeroU32::new(250).unwrap() },
            traffic: Traffic::default(),
        }
    }

    pub(crate) fn levels(&self) -> impl Iterator<Item = ProtocolLevel> + use<> {
        let (first, last) = self.version.map_or((Version::V5, Version::V3_1_1), |set| (set, set));
        let plain = |version| ProtocolLevel { version, bridge: false, makes_offers: false };
        let has_offers = first == Version::V5 && (self.compress || !self.offers.is_empty());
        let is_bridge = self.bridge && last < Version::V5;
        [
            has_offers.then_some(ProtocolLevel { makes_offers: true, ..plain(first) }),
            (first != last).then_some(plain(first)),
            is_bridge.then_some(ProtocolLevel { bridge: true, ..plain(last) }),
            Some(plain(last)),
        ]
        .into_iter()
        .flatten()
    }

    pub(crate) fn stated_packet_bytes(&self) -> Option<usize> {
        self.properties.as_properties().iter().find_map(|property| match property {
            Property::MaximumPacketSize(bytes) => Some(bytes.get() as usize),
            _ => None,
        })
    }

    pub(crate) fn encode_connect(&self, level: ProtocolLevel) -> Result<Vec<u8>, EncodeError> {
        let ProtocolLevel { version, bridge, makes_offers } = level;
        let mut properties = self.properties.clone();
        if self.compress && makes_offers {
            properties.push(compression::OFFER)?;
        }
        for (key, value) in self.offers.iter().filter(|_| makes_offers) {
            properties.push(Property::UserProperty(key, value))?;
        }
        match self.session_expiry_secs.unwrap_or(if self.clean_start { 0 } else { u32::MAX }) {
            0 => {}
            secs => properties.push(Property::SessionExpiryInterval(secs))?,
        }
        if self.stated_packet_bytes().is_none()
            && let Some(bytes) = u32::try_from(self.max_packet_bytes).ok().and_then(NonZeroU32::new)
        {
            properties.push(Property::MaximumPacketSize(bytes))?;
        }
        let credentials = self.credentials.as_ref();
        let connect = Connect {
            version,
            bridge,
            clean_start: self.clean_start,
            keep_alive_secs: self.keep_alive_secs,
            client_id: &self.client_id,
            will: self.will.as_ref().map(Will::borrowed),
            username: credentials.map(|credentials| &*credentials.username),
            password: credentials.and_then(|credentials| credentials.password.as_deref()),
            properties: properties.as_properties(),
        };
        let mut bytes = Vec::new();
        Packet::Connect(Box::new(connect)).encode(version, &mut bytes)?;
        Ok(bytes)
    }
}

impl Credentials {
    /// A user name, with a password or without.
    pub fn new(username: impl Into<String>, password: Option<Vec<u8>>) -> Self {
        Self { username: username.into(), password }
    }
}

impl Will {
    /// A will at QoS 0 that is not retained.
    pub fn new(topic: TopicBuf, payload: impl Into<Vec<u8>>) -> Self {
        Self { topic, payload: payload.into(), qos: QoS::AtMostOnce, retain: false }
    }

    fn borrowed(&self) -> mqtt_codec::Will<'_> {
        mqtt_codec::Will {
            topic: self.topic.as_topic(),
            payload: &self.payload,
            qos: self.qos,
            retain: self.retain,
            properties: Properties::EMPTY,
        }
    }
}
