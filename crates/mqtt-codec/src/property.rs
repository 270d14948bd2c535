//! One MQTT 5 property: its identifier, its value, and the packets that may carry it.

use std::fmt;
use std::num::{NonZeroU16, NonZeroU32};

use nom::Parser;
use nom::number::complete::{be_u16, be_u32, u8};

use crate::wire::read::{self, Fault, Parsed};
use crate::wire::write::{self, Written};
use crate::{DecodeError, EncodeError, MAX_REMAINING_BYTES, QoS, Topic};

/// An MQTT 5 property and its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Property<'a> {
    /// Whether the payload is UTF-8 text.
    PayloadFormatIndicator(bool),
    /// The seconds that the message has left to live.
    MessageExpiryInterval(u32),
    /// What the payload is, in the application's terms.
    ContentType(&'a str),
    /// Where to publish the answer to this request.
    ResponseTopic(Topic<'a>),
    /// What ties an answer to its request.
    CorrelationData(&'a [u8]),
    /// The subscriber's number for a subscription, at most 268,435,455.
    SubscriptionIdentifier(NonZeroU32),
    /// The seconds that the session outlives its connection. `u32::MAX` is for ever.
    SessionExpiryInterval(u32),
    /// The id that the server chose for a client that gave none.
    AssignedClientIdentifier(&'a str),
    /// The keep-alive, in seconds, that replaces the client's own.
    ServerKeepAlive(u16),
    /// The name of the method of extended authentication.
    AuthenticationMethod(&'a str),
    /// What the method of extended authentication exchanges.
    AuthenticationData(&'a [u8]),
    /// Whether the client wants reason strings and user properties with failures.
    RequestProblemInformation(bool),
    /// The seconds to wait before publishing the will.
    WillDelayInterval(u32),
    /// Whether the client wants Response Information in the CONNACK.
    RequestResponseInformation(bool),
    /// What the client should build its response topics from.
    ResponseInformation(&'a str),
    /// Another server to use.
    ServerReference(&'a str),
    /// The reason, for people to read.
    ReasonString(&'a str),
    /// How many unacknowledged QoS 1 and 2 messages the sender will take.
    ReceiveMaximum(NonZeroU16),
    /// The highest topic alias that the sender will take.
    TopicAliasMaximum(u16),
    /// A number that stands for the topic on this connection.
    TopicAlias(NonZeroU16),
    /// The highest QoS that the server takes: 0 or 1, since absence means 2.
    MaximumQoS(QoS),
    /// Whether the server keeps retained messages.
    RetainAvailable(bool),
    /// A name and a value of the application's own. Names may repeat, and order matters.
    UserProperty(&'a str, &'a str),
    /// The longest packet that the sender will take, in bytes, fixed header included.
    MaximumPacketSize(NonZeroU32),
    /// Whether the server takes filters with wildcards.
    WildcardSubscriptionAvailable(bool),
    /// Whether the server takes subscription identifiers.
    SubscriptionIdentifierAvailable(bool),
    /// Whether the server takes shared subscriptions.
    SharedSubscriptionAvailable(bool),
}

impl<'a> Property<'a> {
    #[inline]
    pub(crate) fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
        // An identifier is a variable byte integer, but all that exist fit its first byte.
        let (input, code) = u8(input)?;
        let id = PropertyId::from_code(code).ok_or(DecodeError::UnknownProperty(code))?;
        Self::decode_value(id, input)
    }

    fn decode_value(id: PropertyId, input: &'a [u8]) -> Parsed<'a, Self> {
        use PropertyId as Id;

        let flag = legal(u8, id, |byte| (byte <= 1).then_some(byte == 1));
        let topic = legal(read::string, id, |name| Topic::new(name).ok());
        let identifier = legal(read::minimal_var_int, id, NonZeroU32::new);
        let count = legal(be_u16, id, NonZeroU16::new);
        let size = legal(be_u32, id, NonZeroU32::new);
        match id {
            Id::PayloadFormatIndicator => value(input, flag, Self::PayloadFormatIndicator),
            Id::MessageExpiryInterval => value(input, be_u32, Self::MessageExpiryInterval),
            Id::ContentType => value(input, read::string, Self::ContentType),
            Id::ResponseTopic => value(input, topic, Self::ResponseTopic),
            Id::CorrelationData => value(input, read::binary, Self::CorrelationData),
            Id::SubscriptionIdentifier => value(input, identifier, Self::SubscriptionIdentifier),
            Id::SessionExpiryInterval => value(input, be_u32, Self::SessionExpiryInterval),
            Id::AssignedClientIdentifier => {
                value(input, read::string, Self::AssignedClientIdentifier)
            }
            Id::ServerKeepAlive => value(input, be_u16, Self::ServerKeepAlive),
            Id::AuthenticationMethod => value(input, read::string, Self::AuthenticationMethod),
            Id::AuthenticationData => value(input, read::binary, Self::AuthenticationData),
            Id::RequestProblemInformation => value(input, flag, Self::RequestProblemInformation),
            Id::WillDelayInterval => value(input, be_u32, Self::WillDelayInterval),
            Id::RequestResponseInformation => value(input, flag, Self::RequestResponseInformation),
            Id::ResponseInformation => value(input, read::string, Self::ResponseInformation),
            Id::ServerReference => value(input, read::string, Self::ServerReference),
            Id::ReasonString => value(input, read::string, Self::ReasonString),
            Id::ReceiveMaximum => value(input, count, Self::ReceiveMaximum),
            Id::TopicAliasMaximum => value(input, be_u16, Self::TopicAliasMaximum),
            Id::TopicAlias => value(input, topic_alias, Self::TopicAlias),
            Id::MaximumQoS => value(input, legal(u8, id, maximum_qos), Self::MaximumQoS),
            Id::RetainAvailable => value(input, flag, Self::RetainAvailable),
            Id::UserProperty => (read::string, read::string)
                .map(|(name, value)| Self::UserProperty(name, value))
                .parse_complete(input),
            Id::MaximumPacketSize => value(input, size, Self::MaximumPacketSize),
            Id::WildcardSubscriptionAvailable => {
                value(input, flag, Self::WildcardSubscriptionAvailable)
            }
            Id::SubscriptionIdentifierAvailable => {
                value(input, flag, Self::SubscriptionIdentifierAvailable)
            }
            Id::SharedSubscriptionAvailable => {
                value(input, flag, Self::SharedSubscriptionAvailable)
            }
        }
    }

    /// Appends the property. On error, part of it may have been written.
    pub(crate) fn encode(self, out: &mut Vec<u8>) -> Written {
        let illegal = EncodeError::InvalidPropertyValue(self.id());
        out.push(self.id() as u8);
        match self {
            Self::PayloadFormatIndicator(flag)
            | Self::RequestProblemInformation(flag)
            | Self::RequestResponseInformation(flag)
            | Self::RetainAvailable(flag)
            | Self::WildcardSubscriptionAvailable(flag)
            | Self::SubscriptionIdentifierAvailable(flag)
            | Self::SharedSubscriptionAvailable(flag) => out.push(flag.into()),
            Self::ServerKeepAlive(number) | Self::TopicAliasMaximum(number) => {
                write::u16(out, number)
            }
            Self::ReceiveMaximum(number) | Self::TopicAlias(number) => {
                write::u16(out, number.get())
            }
            Self::MessageExpiryInterval(secs)
            | Self::SessionExpiryInterval(secs)
            | Self::WillDelayInterval(secs) => out.extend(secs.to_be_bytes()),
            Self::MaximumPacketSize(bytes) => out.extend(bytes.get().to_be_bytes()),
            Self::ContentType(text)
            | Self::AssignedClientIdentifier(text)
            | Self::AuthenticationMethod(text)
            | Self::ResponseInformation(text)
            | Self::ServerReference(text)
            | Self::ReasonString(text) => write::string(out, text)?,
            Self::CorrelationData(data) | Self::AuthenticationData(data) => {
                write::binary(out, data)?
            }
            Self::ResponseTopic(topic) => write::string(out, topic.as_str())?,
            Self::UserProperty(name, value) => {
                write::string(out, name)?;
                write::string(out, value)?;
            }
            Self::MaximumQoS(QoS::ExactlyOnce) => return Err(illegal),
            Self::MaximumQoS(qos) => out.push(qos.level()),
            Self::SubscriptionIdentifier(number) => match number.get() as usize {
                number @ ..=MAX_REMAINING_BYTES => write::var_int(out, number),
                _ => return Err(illegal),
            },
        }
        Ok(())
    }
}

impl PropertyId {
    /// The length of the value that `input` starts with.
    #[inline]
    pub(crate) fn value_bytes(self, input: &[u8]) -> Option<usize> {
        let prefixed = |at: usize| {
            Some(at + 2 + usize::from(u16::from_be_bytes(*input.get(at..)?.first_chunk()?)))
        };
        match self {
            Self::MessageExpiryInterval => Some(4),
            Self::TopicAlias => Some(2),
            Self::PayloadFormatIndicator => Some(1),
            Self::ContentType | Self::ResponseTopic | Self::CorrelationData => prefixed(0),
            Self::UserProperty => prefixed(prefixed(0)?),
            // The other properties are rare, so they are measured by decoding them.
            _ => Some(input.len() - Property::decode_value(self, input).ok()?.0.len()),
        }
    }
}

fn value<'a, T>(
    input: &'a [u8],
    parser: impl Parser<&'a [u8], Output = T, Error = Fault>,
    variant: impl Fn(T) -> Property<'a>,
) -> Parsed<'a, Property<'a>> {
    parser.map(variant).parse_complete(input)
}

/// Narrows what `parser` yields to the values that the property `id` may have.
fn legal<'a, T, U>(
    parser: impl Parser<&'a [u8], Output = T, Error = Fault>,
    id: PropertyId,
    narrow: impl Fn(T) -> Option<U>,
) -> impl Parser<&'a [u8], Output = U, Error = Fault> {
    parser.map_res(move |raw| narrow(raw).ok_or(DecodeError::InvalidPropertyValue(id)))
}

/// Alias 0 `[MQTT5-3.3.2-8]` gets a separate error, since it has its own reason code.
fn topic_alias(input: &[u8]) -> Parsed<'_, NonZeroU16> {
    let (input, alias) = be_u16(input)?;
    Ok((input, NonZeroU16::new(alias).ok_or(DecodeError::TopicAliasZero)?))
}

fn maximum_qos(level: u8) -> Option<QoS> {
    QoS::from_level(level).filter(|&qos| qos < QoS::ExactlyOnce)
}

/// The packets, and the will, that can carry a list of properties.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Connect,
    Will,
    ConnAck,
    Publish,
    /// The four acknowledgements of a PUBLISH, SUBACK and UNSUBACK.
    Ack,
    Subscribe,
    Unsubscribe,
    Disconnect,
    Auth,
}

macro_rules! property_ids {
    ($($code:literal $variant:ident $name:literal in $places:pat,)+) => {
        /// Which property, without its value. It displays as the standard's name.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum PropertyId {
            $(#[doc = concat!($name, ".")] $variant = $code,)+
        }

        impl PropertyId {
            #[inline]
            pub(crate) const fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)+
                    _ => None,
                }
            }

            pub(crate) const fn is_allowed_in(self, place: Place) -> bool {
                use Place::*;
                matches!((self, place), $((Self::$variant, $places))|+)
            }
        }

        impl fmt::Display for PropertyId {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name,)+
                })
            }
        }

        impl Property<'_> {
            /// Which property this is.
            #[inline]
            pub const fn id(&self) -> PropertyId {
                match self {
                    $(Self::$variant(..) => PropertyId::$variant,)+
                }
            }
        }
    };
}

// MQTT 5.0, section 2.2.2.2.
property_ids! {
    0x01 PayloadFormatIndicator "Payload Format Indicator" in Publish | Will,
    0x02 MessageExpiryInterval "Message Expiry Interval" in Publish | Will,
    0x03 ContentType "Content Type" in Publish | Will,
    0x08 ResponseTopic "Response Topic" in Publish | Will,
    0x09 CorrelationData "Correlation Data" in Publish | Will,
    0x0B SubscriptionIdentifier "Subscription Identifier" in Publish | Subscribe,
    0x11 SessionExpiryInterval "Session Expiry Interval" in Connect | ConnAck | Disconnect,
    0x12 AssignedClientIdentifier "Assigned Client Identifier" in ConnAck,
    0x13 ServerKeepAlive "Server Keep Alive" in ConnAck,
    0x15 AuthenticationMethod "Authentication Method" in Connect | ConnAck | Auth,
    0x16 AuthenticationData "Authentication Data" in Connect | ConnAck | Auth,
    0x17 RequestProblemInformation "Request Problem Information" in Connect,
    0x18 WillDelayInterval "Will Delay Interval" in Will,
    0x19 RequestResponseInformation "Request Response Information" in Connect,
    0x1A ResponseInformation "Response Information" in ConnAck,
    0x1C ServerReference "Server Reference" in ConnAck | Disconnect,
    0x1F ReasonString "Reason String" in ConnAck | Ack | Disconnect | Auth,
    0x21 ReceiveMaximum "Receive Maximum" in Connect | ConnAck,
    0x22 TopicAliasMaximum "Topic Alias Maximum" in Connect | ConnAck,
    0x23 TopicAlias "Topic Alias" in Publish,
    0x24 MaximumQoS "Maximum QoS" in ConnAck,
    0x25 RetainAvailable "Retain Available" in ConnAck,
    0x26 UserProperty "User Property" in _,
    0x27 MaximumPacketSize "Maximum Packet Size" in Connect | ConnAck,
    0x28 WildcardSubscriptionAvailable "Wildcard Subscription Available" in ConnAck,
    0x29 SubscriptionIdentifierAvailable "Subscription Identifier Available" in ConnAck,
    0x2A SharedSubscriptionAvailable "Shared Subscription Available" in ConnAck,
}
