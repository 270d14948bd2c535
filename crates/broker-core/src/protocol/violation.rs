//! Why the broker refuses or ends a connection on account of what its client sent.

use mqtt_codec::{DecodeError, PacketId, ReasonCode};

use crate::access::Refusal;

/// No message quotes the client's text, so each is safe to log and to send back.
#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum Violation {
    #[error(transparent)]
    Malformed(DecodeError),
    #[error("this looks like TLS, and the listener is for plain MQTT")]
    Tls,
    #[error("this looks like HTTP or WebSocket, which needs a ws:// listener")]
    Http,
    #[error("{0} came before CONNECT")]
    BeforeConnect(&'static str),
    #[error("{0} is not expected from a connected client")]
    Unexpected(&'static str),
    #[error("no authentication method is supported")]
    AuthenticationMethod,
    #[error("the client id is empty, and none can be assigned")]
    EmptyClientId,
    #[error("the client's Maximum Packet Size is too small for CONNACK")]
    NoRoomForConnAck,
    #[error("the topic has more levels than max_topic_levels allows")]
    TooManyLevels,
    #[error("the packet has more than {0} filters")]
    TooManyFilters(usize),
    #[error("topic alias {0} is above the maximum")]
    TopicAliasTooHigh(u16),
    #[error("topic alias {0} has not been set")]
    TopicAliasUnset(u16),
    #[error("a client's PUBLISH has a subscription identifier")]
    SubscriptionIdInPublish,
    #[error("more publishes are unacknowledged than the Receive Maximum allows")]
    ReceiveMaximumExceeded,
    #[error("{0} is not what the delivery with packet id {1} awaits")]
    WrongAcknowledgement(&'static str, PacketId),
    #[error("DISCONNECT gives an expiry to a session that had none")]
    LateSessionExpiry,
    #[error("storage is full")]
    StorageFull,
    #[error("storage has no room for so large a will")]
    NoRoomForWill,
    #[error(transparent)]
    Login(Refusal),
    #[error("the client id belongs to another user")]
    AnothersSession,
    #[error("the client publishes faster than max_publish_rate allows")]
    PublishRate,
    #[error(
        "unfinished packets are past max_total_unfinished_bytes, and this is among the largest"
    )]
    UnfinishedMemory,
    #[error("output is past max_total_pending_bytes, and this client has left the most unread")]
    PendingMemory,
}

impl Violation {
    pub(super) fn reason(&self) -> ReasonCode {
        match self {
            Self::Malformed(error) => error.reason_code(),
            Self::AuthenticationMethod => ReasonCode::BAD_AUTHENTICATION_METHOD,
            Self::EmptyClientId => ReasonCode::CLIENT_IDENTIFIER_NOT_VALID,
            Self::NoRoomForConnAck | Self::TooManyFilters(_) => ReasonCode::PACKET_TOO_LARGE,
            Self::TooManyLevels => ReasonCode::TOPIC_NAME_INVALID,
            Self::TopicAliasTooHigh(_) => ReasonCode::TOPIC_ALIAS_INVALID,
            Self::StorageFull
            | Self::NoRoomForWill
            | Self::UnfinishedMemory
            | Self::PendingMemory => ReasonCode::QUOTA_EXCEEDED,
            Self::Login(Refusal::BadCredentials) => ReasonCode::BAD_USER_NAME_OR_PASSWORD,
            Self::Login(Refusal::NotAuthorized | Refusal::OtherMachine | Refusal::OtherSite)
            | Self::AnothersSession => ReasonCode::NOT_AUTHORIZED,
            Self::Login(Refusal::Busy) => ReasonCode::SERVER_BUSY,
            Self::Login(Refusal::Unavailable) => ReasonCode::SERVER_UNAVAILABLE,
            Self::PublishRate => ReasonCode::MESSAGE_RATE_TOO_HIGH,
            Self::ReceiveMaximumExceeded => ReasonCode::RECEIVE_MAXIMUM_EXCEEDED,
            Self::Tls
            | Self::Http
            | Self::BeforeConnect(_)
            | Self::Unexpected(_)
            | Self::TopicAliasUnset(_)
            | Self::SubscriptionIdInPublish
            | Self::WrongAcknowledgement(..)
            | Self::LateSessionExpiry => ReasonCode::PROTOCOL_ERROR,
        }
    }

    /// Whether MQTT 3 has a return code for it. If not, no CONNACK is sent [MQTT-3.2.2-6].
    pub(super) fn has_return_code(&self) -> bool {
        matches!(
            self,
            Self::EmptyClientId
                | Self::StorageFull
                | Self::NoRoomForWill
                | Self::Login(_)
                | Self::AnothersSession
                | Self::Malformed(DecodeError::UnsupportedVersion { .. })
        )
    }
}
