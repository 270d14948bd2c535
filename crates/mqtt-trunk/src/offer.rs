//! How two brokers agree on a trunk: by a user property in CONNECT, and another in CONNACK.

use std::collections::BTreeSet;
use std::num::NonZeroU16;

use mqtt_codec::{
    ConnAck, Connect, Packet, Properties, PropertiesBuf, Property, ReasonCode, Version,
};

/// The most lanes in one trunk.
pub const MAX_LANES: usize = 16;

const KEY: &str = "holdfast-trunk";
const VERSION: &str = "1";
const MAX_NAME_BYTES: usize = 255;

/// The lanes that the dialing end asks for.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// The lanes' names, the most urgent first. A name has no space.
    pub lanes: Vec<String>,
    /// Each lane's Receive Maximum, in place of the one in CONNECT.
    pub receive_maximum: NonZeroU16,
}

impl Offer {
    /// An offer of these lanes.
    pub fn new(lanes: Vec<String>, receive_maximum: NonZeroU16) -> Self {
        Self { lanes, receive_maximum }
    }

    /// The key and the value of the user property that makes this offer.
    pub fn user_property(&self) -> (String, String) {
        (KEY.into(), format!("{VERSION} {} {}", self.receive_maximum, self.lanes.join(" ")))
    }

    /// Whether a CONNACK with these properties agrees to an offer.
    pub fn is_agreed(connack: Properties<'_>) -> bool {
        connack.iter().any(|property| property == Property::UserProperty(KEY, VERSION))
    }

    /// The offer in a CONNECT, if it has one that this release can agree to.
    pub fn read(connect: &Connect<'_>) -> Option<Self> {
        let text = connect.properties.iter().find_map(|property| match property {
            Property::UserProperty(KEY, text) => text.strip_prefix(VERSION)?.strip_prefix(' '),
            _ => None,
        })?;
        let mut words = text.split(' ');
        let receive_maximum = words.next()?.parse().ok()?;
        let lanes = Vec::from_iter(words.take(MAX_LANES + 1).map(String::from));
        let is_valid = (1..=MAX_LANES).contains(&lanes.len())
            && lanes.iter().all(|name| (1..=MAX_NAME_BYTES).contains(&name.len()))
            && BTreeSet::from_iter(&lanes).len() == lanes.len()
            && connect.will.is_none()
            && !connect.client_id.is_empty();
        is_valid.then_some(Self { lanes, receive_maximum })
    }

    /// The CONNECT that opens one lane's session, or none if `client_id` is too long. It has no
    /// keep-alive, since the trunk has one for all its lanes.
    pub fn lane_connect(&self, connect: &Connect<'_>, client_id: &str) -> Option<Vec<u8>> {
        let is_kept = |property: &Property<'_>| {
            matches!(property, Property::SessionExpiryInterval(_) | Property::MaximumPacketSize(_))
        };
        let mut properties = PropertiesBuf::new();
        for property in connect.properties.iter().filter(is_kept) {
            properties.push(property).ok()?;
        }
        properties.push(Property::ReceiveMaximum(self.receive_maximum)).ok()?;
        let properties = properties.as_properties();
        let lane = Connect { client_id, keep_alive_secs: 0, properties, ..connect.clone() };
        let mut bytes = Vec::new();
        Packet::Connect(Box::new(lane)).encode(Version::V5, &mut bytes).ok()?;
        Some(bytes)
    }
}

/// The CONNACK that agrees to an offer. Each lane then starts with a CONNACK of its own.
pub(crate) fn agreement() -> Vec<u8> {
    let (mut properties, mut bytes) = (PropertiesBuf::new(), Vec::new());
    properties.push(Property::UserProperty(KEY, VERSION)).expect("both texts are short");
    let (reason, properties) = (ReasonCode::SUCCESS, properties.as_properties());
    let connack = Packet::ConnAck(ConnAck { session_present: false, reason, properties });
    connack.encode(Version::V5, &mut bytes).expect("it is short");
    bytes
}
