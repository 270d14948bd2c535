//! The ways in which each throughput scenario can be varied.

use super::broker::Setup;
use super::load::{Dialect, Shape, Workload};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Variant {
    Base,
    Mqtt5,
    WebSocket,
    Small,
    Large,
    AllCores,
}

impl Variant {
    pub(super) const ALL: [Self; 6] =
        [Self::Base, Self::Mqtt5, Self::WebSocket, Self::Small, Self::Large, Self::AllCores];

    /// The name of its nine scenarios together.
    pub(super) fn group(self) -> &'static str {
        match self {
            Self::Base => "rates",
            Self::Mqtt5 => "v5",
            Self::WebSocket => "ws",
            Self::Small => "16b",
            Self::Large => "64k",
            Self::AllCores => "cores",
        }
    }

    /// What sets it apart, for the report.
    pub(super) fn note(self) -> Option<&'static str> {
        Some(match self {
            Self::Base => return None,
            Self::Mqtt5 => {
                "MQTT 5, with an expiry, content type, correlation data and user property"
            }
            Self::WebSocket => "over WebSocket, with a masked frame for each packet",
            Self::Small => "payloads of 16 bytes",
            Self::Large => {
                "payloads of 64 KiB and a window of at most 4; 64 publishers, with a window of 1, fan in"
            }
            Self::AllCores => "the broker has every core, and shares one with the generator",
        })
    }

    pub(super) fn apply(self, base: Workload) -> (Workload, Setup) {
        let workload = match self {
            Self::Base | Self::AllCores => base,
            Self::Mqtt5 => Workload { dialect: Dialect::Mqtt5, ..base },
            Self::WebSocket => Workload { dialect: Dialect::WebSocket, ..base },
            Self::Small => Workload { payload_bytes: 16, ..base },
            Self::Large => {
                // At most 4 MiB is on its way to one subscriber. With much more, a broker would be
                // right to drop at QoS 0.
                let (shape, window) = match base.shape {
                    Shape::FanIn(_) => (Shape::FanIn(64), 1),
                    shape => (shape, base.window.min(4)),
                };
                Workload { shape, window, payload_bytes: 64 << 10, ..base }
            }
        };
        (
            workload,
            Setup { dialect: workload.dialect, all_cores: self == Self::AllCores, ..Setup::PLAIN },
        )
    }
}
