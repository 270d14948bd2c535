//! The limits and options of one connection, as negotiated in CONNECT.

use std::num::NonZeroU16;
use std::time::Duration;

use mqtt_codec::{Connect, PropertiesBuf, Property, Version};

use crate::access::Login;
use crate::settings::Settings;

/// An upper bound on the size of a packet with a reason string, not counting the text.
const EXPLAINED_PACKET_BYTES: usize = 16;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Negotiated {
    pub(crate) version: Version,
    /// Whether the client is a Mosquitto bridge, which implies No Local and Retain As Published.
    pub(crate) bridge: bool,
    /// Unacknowledged deliveries allowed at once.
    pub(crate) window: u16,
    pub(crate) max_packet_bytes: u32,
    pub(crate) topic_aliases: Option<NonZeroU16>,
    pub(crate) keep_alive_secs: u16,
    wants_problems: bool,
}

/// The values for a connection that has not sent its CONNECT.
impl Default for Negotiated {
    fn default() -> Self {
        Self {
            version: Version::V3_1_1,
            bridge: false,
            wants_problems: true,
            window: 0,
            max_packet_bytes: u32::MAX,
            topic_aliases: None,
            keep_alive_secs: 0,
        }
    }
}

impl Negotiated {
    pub(crate) fn new(connect: &Connect<'_>, login: &Login, settings: &Settings) -> Self {
        let Connect { version, bridge, keep_alive_secs, .. } = *connect;
        let window = match login {
            Login::Bridge(bridge) => bridge.window,
            _ => settings.max_inflight.get(),
        };
        let mut negotiated = Self { version, bridge, window, keep_alive_secs, ..Self::default() };
        for property in connect.properties.iter() {
            match property {
                Property::ReceiveMaximum(most) => {
                    negotiated.window = negotiated.window.min(most.get())
                }
                Property::MaximumPacketSize(most) => negotiated.max_packet_bytes = most.get(),
                Property::RequestProblemInformation(wanted) => negotiated.wants_problems = wanted,
                Property::TopicAliasMaximum(most) => {
                    negotiated.topic_aliases =
                        NonZeroU16::new(most.min(settings.topic_alias_maximum));
                }
                _ => {}
            }
        }
        negotiated
    }

    pub(crate) fn accepts(&self, packet_bytes: usize) -> bool {
        packet_bytes <= self.max_packet_bytes as usize
    }

    /// Properties with `text` as their reason string. They are empty if the packet, with its
    /// `more_bytes` of reason codes, would then be too large [MQTT5-3.2.2-19] [MQTT5-3.14.2-3].
    pub(crate) fn explain(&self, text: &str, more_bytes: usize) -> PropertiesBuf {
        let mut properties = PropertiesBuf::new();
        if self.accepts(EXPLAINED_PACKET_BYTES + text.len() + more_bytes) {
            properties.push(Property::ReasonString(text)).expect("the broker's texts are short");
        }
        properties
    }

    /// As [`Self::explain`], for an acknowledgement: the client may want none [MQTT5-3.1.2-29].
    pub(crate) fn explain_problem(&self, text: &str, more_bytes: usize) -> PropertiesBuf {
        if self.wants_problems { self.explain(text, more_bytes) } else { PropertiesBuf::new() }
    }

    /// One and a half times the keep-alive [MQTT-3.1.2-24], or `None` if the keep-alive is zero.
    pub(crate) fn max_silence(&self) -> Option<Duration> {
        (self.keep_alive_secs > 0)
            .then(|| Duration::from_millis(u64::from(self.keep_alive_secs) * 1500))
    }
}
