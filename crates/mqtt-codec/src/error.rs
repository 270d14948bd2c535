//! Why bytes are not a packet, and why a packet cannot become bytes.

use thiserror::Error;

use crate::{MAX_REMAINING_BYTES, PacketType, PropertyId, ReasonCode, TopicError};

/// The rule that a peer's bytes broke. The stream cannot be read any further.
///
/// No error message quotes the peer's text, so each is safe to log.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// Type 0, or type 15 below version 5.
    #[error("packet type {0} is reserved")]
    ReservedPacketType(u8),
    /// The low four bits of the first byte are not those that the type prescribes.
    #[error("{packet} has reserved header flags {flags:#06b}")]
    ReservedFlags {
        /// The type of the packet.
        packet: PacketType,
        /// The four bits.
        flags: u8,
    },
    /// A variable byte integer goes on past its fourth byte.
    #[error("a length takes more than 4 bytes")]
    LengthTooLong,
    /// A variable byte integer takes more bytes than its value needs, at version 5.
    #[error("a length is not in its shortest form")]
    LengthNotMinimal,
    /// The remaining length is above the caller's limit.
    #[error("a remaining length of {remaining_bytes} bytes is above the limit of {limit_bytes}")]
    PacketTooLarge {
        /// What the fixed header declares.
        remaining_bytes: u32,
        /// What the caller allows.
        limit_bytes: u32,
    },
    /// A field runs past the end of its packet or property list.
    #[error("the packet ends in the middle of a field")]
    Truncated,
    /// The remaining length covers more than the packet's fields.
    #[error("the packet goes on after its last field")]
    TrailingBytes,
    /// A string is not UTF-8.
    #[error("a string is not valid UTF-8")]
    InvalidUtf8,
    /// A string contains U+0000.
    #[error("a string contains a null character")]
    NullCharacter,
    /// The topic of a PUBLISH or of a will is not a topic name.
    #[error("invalid topic name: {0}")]
    InvalidTopic(TopicError),
    /// A SUBSCRIBE or UNSUBSCRIBE names something that is not a topic filter.
    #[error("invalid topic filter: {0}")]
    InvalidFilter(TopicError),
    /// A packet id is 0.
    #[error("the packet id is 0")]
    PacketIdZero,
    /// Both QoS bits of a PUBLISH or of a will are set.
    #[error("QoS 3 does not exist")]
    InvalidQoS,
    /// A PUBLISH at QoS 0 claims to be a repeat.
    #[error("DUP is set at QoS 0")]
    DupAtQoS0,
    /// A version 5 PUBLISH does not say where it goes.
    #[error("PUBLISH has neither a topic name nor a topic alias")]
    MissingTopic,
    /// A CONNECT names a protocol other than `MQTT` or `MQIsdp`.
    #[error("the protocol name is neither MQTT nor MQIsdp")]
    UnknownProtocol,
    /// A CONNECT has a known protocol name with an unknown level.
    #[error("protocol level {level} is not supported")]
    UnsupportedVersion {
        /// The level as it was sent.
        level: u8,
    },
    /// The lowest bit of the connect flags is set.
    #[error("the reserved connect flag is set")]
    ReservedConnectFlag,
    /// A CONNECT with no will has a will QoS.
    #[error("will QoS is set without a will")]
    WillQoSWithoutWill,
    /// A CONNECT with no will has will retain.
    #[error("will retain is set without a will")]
    WillRetainWithoutWill,
    /// A CONNECT below version 5 has a password alone.
    #[error("a password is given without a user name")]
    PasswordWithoutUsername,
    /// A CONNACK has flags other than Session Present.
    #[error("reserved CONNACK flags are set")]
    ReservedConnAckFlags,
    /// A CONNACK refuses the connection and yet reports a session.
    #[error("a refusing CONNACK has Session Present set")]
    SessionPresentInRefusal,
    /// A reason or return code that this packet cannot carry.
    #[error("{packet} cannot carry reason code {code:#04x}")]
    InvalidReasonCode {
        /// The type of the packet.
        packet: PacketType,
        /// The code as it was sent.
        code: u8,
    },
    /// A SUBSCRIBE or UNSUBSCRIBE has no filter, or its answer no reason code.
    #[error("{0} has an empty list")]
    EmptyList(PacketType),
    /// Subscription options have bits set that the version reserves.
    #[error("reserved subscription options are set")]
    ReservedSubscribeOptions,
    /// A subscription asks for QoS 3.
    #[error("a subscription asks for QoS 3")]
    InvalidSubscribeQoS,
    /// A subscription asks for Retain Handling 3.
    #[error("a subscription asks for Retain Handling 3")]
    InvalidRetainHandling,
    /// A shared subscription asks for No Local.
    #[error("No Local is set on a shared subscription")]
    NoLocalOnShared,
    /// A property identifier that the standard does not define.
    #[error("property {0:#04x} is unknown")]
    UnknownProperty(u8),
    /// A property that belongs in other packets.
    #[error("the property {0} is not allowed here")]
    PropertyNotAllowed(PropertyId),
    /// A property that may appear once appears again.
    #[error("the property {0} is given twice")]
    DuplicateProperty(PropertyId),
    /// A property has a value outside its range.
    #[error("the property {0} has an illegal value")]
    InvalidPropertyValue(PropertyId),
    /// A topic alias is 0.
    #[error("the topic alias is 0")]
    TopicAliasZero,
    /// A CONNECT has Authentication Data but no Authentication Method.
    #[error("authentication data is given without a method")]
    AuthenticationDataWithoutMethod,
}

impl DecodeError {
    /// The MQTT 5 reason to close the connection with, in a CONNACK or a DISCONNECT.
    pub fn reason_code(&self) -> ReasonCode {
        match self {
            Self::PacketTooLarge { .. } => ReasonCode::PACKET_TOO_LARGE,
            Self::InvalidTopic(_) => ReasonCode::TOPIC_NAME_INVALID,
            Self::InvalidFilter(_) => ReasonCode::TOPIC_FILTER_INVALID,
            Self::TopicAliasZero => ReasonCode::TOPIC_ALIAS_INVALID,
            Self::UnknownProtocol | Self::UnsupportedVersion { .. } => {
                ReasonCode::UNSUPPORTED_PROTOCOL_VERSION
            }
            Self::ReservedPacketType(_)
            | Self::ReservedFlags { .. }
            | Self::LengthTooLong
            | Self::LengthNotMinimal
            | Self::Truncated
            | Self::TrailingBytes
            | Self::InvalidUtf8
            | Self::NullCharacter
            | Self::InvalidQoS
            | Self::DupAtQoS0
            | Self::ReservedConnectFlag
            | Self::WillQoSWithoutWill
            | Self::WillRetainWithoutWill
            | Self::PasswordWithoutUsername
            | Self::ReservedConnAckFlags
            | Self::ReservedSubscribeOptions
            | Self::UnknownProperty(_)
            | Self::PropertyNotAllowed(_) => ReasonCode::MALFORMED_PACKET,
            Self::PacketIdZero
            | Self::MissingTopic
            | Self::SessionPresentInRefusal
            | Self::InvalidReasonCode { .. }
            | Self::EmptyList(_)
            | Self::InvalidSubscribeQoS
            | Self::InvalidRetainHandling
            | Self::NoLocalOnShared
            | Self::DuplicateProperty(_)
            | Self::InvalidPropertyValue(_)
            | Self::AuthenticationDataWithoutMethod => ReasonCode::PROTOCOL_ERROR,
        }
    }
}

/// Why a packet or a property has no encoding.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum EncodeError {
    /// The remaining length would be above [`MAX_REMAINING_BYTES`].
    #[error("the packet is longer than MQTT's limit of {MAX_REMAINING_BYTES} bytes")]
    PacketTooLarge,
    /// A string or binary field does not fit its two-byte length.
    #[error("a field is longer than 65535 bytes")]
    FieldTooLong,
    /// A string contains U+0000.
    #[error("a string contains a null character")]
    NullCharacter,
    /// A PUBLISH has no topic, and no alias can stand in for it.
    #[error("PUBLISH needs a topic name or, at version 5, a topic alias")]
    MissingTopic,
    /// A CONNECT below version 5 has a password alone.
    #[error("a password needs a user name below version 5")]
    PasswordWithoutUsername,
    /// A SUBSCRIBE or UNSUBSCRIBE has no filter, or its answer no reason code.
    #[error("{0} has an empty list")]
    EmptyList(PacketType),
    /// A reason that this packet cannot carry, and for which it has no substitute.
    #[error("{packet} cannot carry the reason {reason}")]
    InvalidReasonCode {
        /// The type of the packet.
        packet: PacketType,
        /// The reason that it was given.
        reason: ReasonCode,
    },
    /// A property has a value outside its range.
    #[error("the property {0} has an illegal value")]
    InvalidPropertyValue(PropertyId),
    /// AUTH exists only at version 5.
    #[error("AUTH needs version 5")]
    AuthBelowVersion5,
}
