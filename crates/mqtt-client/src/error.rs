//! Why a connection ended or never began, and why a packet was not queued.

use std::io;
use std::time::Duration;

use mqtt_codec::{DecodeError, EncodeError, PacketType, QoS, ReasonCode};

use crate::TlsError;

/// Why a connection could not be opened, or is over.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The name did not resolve, or the socket failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// TLS could not be set up, or the broker's certificate was not accepted.
    #[error(transparent)]
    Tls(#[from] TlsError),
    /// The server did not agree to a WebSocket for MQTT.
    #[error("the WebSocket handshake failed: {0}")]
    WebSocket(Box<dyn std::error::Error + Send + Sync>),
    /// The options do not make a valid CONNECT.
    #[error("cannot build CONNECT: {0}")]
    Options(#[from] EncodeError),
    /// The CONNACK refused the connection.
    #[error("the broker refused the connection: {0}")]
    Refused(ReasonCode),
    /// The broker sent DISCONNECT.
    #[error("the broker ended the connection: {0}")]
    Disconnected(ReasonCode),
    /// The broker closed the socket without sending DISCONNECT.
    #[error("the broker closed the connection")]
    Closed,
    /// An answer was due, and not one byte came for this long.
    #[error("nothing came from the broker for {} s", .0.as_secs())]
    Silent(Duration),
    /// The broker's bytes are not MQTT, or are past [`max_packet_bytes`](crate::Options).
    #[error("the broker sent a bad packet: {0}")]
    Malformed(#[from] DecodeError),
    /// The broker sent a packet that is not allowed at that point.
    #[error("the broker sent an unexpected {0}")]
    Unexpected(PacketType),
}

impl Error {
    /// A TCP reset counts, since a broker causes one by closing with part of CONNECT unread.
    pub(crate) fn may_mean_wrong_version(&self) -> bool {
        match self {
            Self::Refused(reason) => *reason == ReasonCode::UNSUPPORTED_PROTOCOL_VERSION,
            Self::Io(cause) => cause.kind() == io::ErrorKind::ConnectionReset,
            other => matches!(other, Self::Closed),
        }
    }

    /// Whether the user properties of a CONNECT may be why it failed. No reason code says so.
    pub(crate) fn may_mean_unwanted_offers(&self) -> bool {
        let other_causes = [
            ReasonCode::BAD_USER_NAME_OR_PASSWORD,
            ReasonCode::NOT_AUTHORIZED,
            ReasonCode::BANNED,
            ReasonCode::SERVER_UNAVAILABLE,
            ReasonCode::SERVER_BUSY,
            ReasonCode::QUOTA_EXCEEDED,
        ];
        match self {
            Self::Refused(reason) => !other_causes.contains(reason),
            Self::Unexpected(PacketType::Disconnect) => true,
            other => other.may_mean_wrong_version(),
        }
    }
}

/// Why a packet was not queued. The connection is unharmed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SendError {
    /// The packet cannot be encoded.
    #[error(transparent)]
    Encode(#[from] EncodeError),
    /// The packet is past the broker's Maximum Packet Size.
    #[error("the packet has {bytes} bytes, and the broker takes at most {limit_bytes}")]
    TooLarge {
        /// The whole packet's length.
        bytes: usize,
        /// The broker's limit.
        limit_bytes: usize,
    },
    /// The message is above the broker's Maximum QoS, which this holds.
    #[error("the broker takes nothing above QoS {}", .0.level())]
    QosTooHigh(QoS),
    /// The message is retained, and the broker keeps none.
    #[error("the broker keeps no retained messages")]
    RetainUnavailable,
    /// The packet is a refusing PUBACK or PUBREC, which MQTT 3 would send as a success.
    #[error("MQTT 3 cannot refuse a message: close the connection instead")]
    CannotRefuse,
    /// Only the connection itself, or only a broker, sends this type of packet.
    #[error("{0} is not the caller's to send")]
    NotSendable(PacketType),
}
