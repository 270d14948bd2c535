//! The limits that a broker announces.

use mqtt_codec::{Properties, Property, QoS};

/// The limits in a CONNACK. MQTT 3 states none, so there each is the most that the protocol allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// How many QoS 1 and 2 messages may be unacknowledged at once. The caller counts them.
    pub receive_maximum: u16,
    /// The longest packet, fixed header included.
    pub max_packet_bytes: usize,
    /// The highest QoS of a message.
    pub max_qos: QoS,
    /// Whether a message may be retained.
    pub retain_available: bool,
    /// The keep-alive in force: the broker's, if it gave one `[MQTT5-3.2.2-21]`.
    pub keep_alive_secs: u16,
}

impl Limits {
    pub(crate) fn new(connack: Properties<'_>, keep_alive_secs: u16) -> Self {
        let mut limits = Self {
            receive_maximum: u16::MAX,
            max_packet_bytes: usize::MAX,
            max_qos: QoS::ExactlyOnce,
            retain_available: true,
            keep_alive_secs,
        };
        for property in connack.iter() {
            match property {
                Property::ReceiveMaximum(count) => limits.receive_maximum = count.get(),
                Property::MaximumPacketSize(size) => limits.max_packet_bytes = size.get() as usize,
                Property::MaximumQoS(qos) => limits.max_qos = qos,
                Property::RetainAvailable(available) => limits.retain_available = available,
                Property::ServerKeepAlive(secs) => limits.keep_alive_secs = secs,
                _ => {}
            }
        }
        limits
    }
}
