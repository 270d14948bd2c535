//! Why the broker refuses or ends a connection on account of what its client sent.

use mqtt_codec::{
    DecodeError, DisallowedCharacter, PacketId, Properties, ReasonCode, Topic, check_text,
};

use crate::access::Refusal;
use crate::event::Why;

/// A reason to close a connection. None quotes the client's text, so each is safe to log and send.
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
    #[error("client ids that start with $bridge/ are those of the broker's own bridges")]
    ReservedClientId,
    #[error("the ACL forbids a publish that is too large to keep within max_forbidden_bytes")]
    ForbiddenAndTooLarge,
    #[error("cannot use {0}: {1}")]
    Text(TextField, DisallowedCharacter),
    #[error(
        "sessions, subscriptions and topics take all the memory that max_total_state_bytes allows"
    )]
    NoMemory,
    #[error("the client publishes faster than max_publish_rate allows")]
    PublishRate,
    #[error(
        "unfinished packets are past max_total_unfinished_bytes, and this is among the largest"
    )]
    UnfinishedMemory,
    #[error("output is past max_total_pending_bytes, and this client has left the most unread")]
    PendingMemory,
}

/// Which of a packet's strings is meant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum TextField {
    #[error("the client id")]
    ClientId,
    #[error("the user name")]
    UserName,
    #[error("the topic")]
    Topic,
    #[error("a property")]
    Property,
}

impl Violation {
    /// Checks a message's topic and properties for characters that its subscribers would reject.
    #[inline]
    pub(super) fn check_message(topic: Topic<'_>, properties: Properties<'_>) -> Result<(), Self> {
        check_text(topic.as_str()).map_err(|character| Self::Text(TextField::Topic, character))?;
        Self::check_properties(properties)
    }

    #[inline]
    pub(super) fn check_properties(properties: Properties<'_>) -> Result<(), Self> {
        if properties.is_empty() {
            return Ok(());
        }
        properties.check_text().map_err(|character| Self::Text(TextField::Property, character))
    }

    /// The cause that events give.
    pub(super) fn why(&self) -> Why {
        let code = match self {
            Self::Malformed(_) | Self::Tls | Self::Http => "malformed_packet",
            Self::Login(Refusal::BadCredentials) => "bad_credentials",
            Self::Login(Refusal::Busy | Refusal::Unavailable) => "broker_busy",
            Self::Login(_) | Self::AuthenticationMethod => "not_authorized",
            Self::EmptyClientId | Self::ReservedClientId => "bad_client_id",
            Self::Text(..) => "bad_text",
            Self::TooManyLevels => "too_many_levels",
            Self::ForbiddenAndTooLarge => Why::FORBIDDEN.code,
            Self::StorageFull | Self::NoRoomForWill => "storage_full",
            Self::NoMemory | Self::UnfinishedMemory => "memory_full",
            Self::PendingMemory => Why::SLOW_CLIENT.code,
            Self::PublishRate => "publish_rate",
            _ => "protocol_error",
        };
        Why { code, text: self.to_string().into() }
    }

    pub(super) fn reason(&self) -> ReasonCode {
        match self {
            Self::Malformed(error) => error.reason_code(),
            Self::AuthenticationMethod => ReasonCode::BAD_AUTHENTICATION_METHOD,
            Self::Text(TextField::UserName, _) => ReasonCode::BAD_USER_NAME_OR_PASSWORD,
            Self::Text(TextField::Property, _) => ReasonCode::PAYLOAD_FORMAT_INVALID,
            Self::EmptyClientId | Self::Text(TextField::ClientId, _) => {
                ReasonCode::CLIENT_IDENTIFIER_NOT_VALID
            }
            Self::NoRoomForConnAck | Self::TooManyFilters(_) => ReasonCode::PACKET_TOO_LARGE,
            Self::TooManyLevels | Self::Text(TextField::Topic, _) => ReasonCode::TOPIC_NAME_INVALID,
            Self::TopicAliasTooHigh(_) => ReasonCode::TOPIC_ALIAS_INVALID,
            Self::StorageFull
            | Self::NoRoomForWill
            | Self::NoMemory
            | Self::UnfinishedMemory
            | Self::PendingMemory => ReasonCode::QUOTA_EXCEEDED,
            Self::Login(Refusal::BadCredentials) => ReasonCode::BAD_USER_NAME_OR_PASSWORD,
            Self::Login(Refusal::NotAuthorized | Refusal::OtherMachine | Refusal::OtherSite)
            | Self::ForbiddenAndTooLarge
            | Self::ReservedClientId => ReasonCode::NOT_AUTHORIZED,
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

    /// Whether MQTT 3 has a return code for this. If not, no CONNACK is sent [MQTT-3.2.2-6].
    pub(super) fn has_return_code(&self) -> bool {
        matches!(
            self,
            Self::EmptyClientId
                | Self::StorageFull
                | Self::NoRoomForWill
                | Self::Login(_)
                | Self::NoMemory
                | Self::ReservedClientId
                | Self::Text(TextField::ClientId | TextField::UserName, _)
                | Self::Malformed(DecodeError::UnsupportedVersion { .. })
        )
    }
}
