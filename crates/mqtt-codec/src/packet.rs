//! The fifteen packets. Each module below has a packet's fields, its decoder and its encoder.

mod ack;
mod connack;
mod connect;
mod disconnect;
mod display;
mod outcome;
mod publish;
mod suback;
mod subscribe;

pub use ack::Ack;
pub use connack::ConnAck;
pub use connect::{Connect, Will};
pub use disconnect::{Auth, Disconnect};
pub use publish::Publish;
pub use suback::SubAck;
pub use subscribe::{RetainHandling, Subscribe, SubscribeOptions, Unsubscribe};

use crate::header::FixedHeader;
use crate::wire::read::{self, whole};
use crate::wire::write;
use crate::{DecodeError, EncodeError, PacketType, Version};

/// An MQTT control packet, which borrows its strings, properties and payload.
///
/// `Display` gives one line for a protocol log. It escapes the peer's text, and shows neither
/// payloads nor passwords.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Packet<'a> {
    /// A client asks to connect. Boxed, as it is large and rare.
    Connect(Box<Connect<'a>>),
    /// The server answers CONNECT.
    ConnAck(ConnAck<'a>),
    /// A message.
    Publish(Publish<'a>),
    /// The answer to a PUBLISH at QoS 1.
    PubAck(Ack<'a>),
    /// The answer to a PUBLISH at QoS 2.
    PubRec(Ack<'a>),
    /// The answer to PUBREC.
    PubRel(Ack<'a>),
    /// The answer to PUBREL.
    PubComp(Ack<'a>),
    /// A client asks for messages.
    Subscribe(Subscribe<'a>),
    /// The server answers SUBSCRIBE.
    SubAck(SubAck<'a>),
    /// A client ends subscriptions.
    Unsubscribe(Unsubscribe<'a>),
    /// The server answers UNSUBSCRIBE.
    UnsubAck(SubAck<'a>),
    /// A client shows that it is alive.
    PingReq,
    /// The server answers PINGREQ.
    PingResp,
    /// The last packet of a connection. Below version 5, only clients send it.
    Disconnect(Disconnect<'a>),
    /// A step of extended authentication, at version 5.
    Auth(Auth<'a>),
}

impl<'a> Packet<'a> {
    /// Decodes the packet at the start of `input`, and tells how many bytes it took. Gives `None`
    /// while the packet is incomplete: call again with more.
    ///
    /// A CONNECT is decoded by its own version, whatever `version` says. A reserved type, a
    /// remaining length above `max_remaining_bytes`, and any other packet's reserved flags are
    /// refused from the fixed header alone. Nothing is allocated before the whole packet is there,
    /// and never for PUBLISH and its acknowledgements.
    #[inline]
    pub fn decode(
        input: &'a [u8],
        version: Version,
        max_remaining_bytes: usize,
    ) -> Result<Option<(Self, usize)>, DecodeError> {
        if max_remaining_bytes >= 2
            && let Some(ack) = Ack::decode_plain(input)
        {
            return Ok(Some((ack, ack::PLAIN_BYTES)));
        }
        let (rest, header) = match FixedHeader::decode(input, version, max_remaining_bytes) {
            Ok(parsed) => parsed,
            Err(nom::Err::Incomplete(_)) => return Ok(None),
            Err(error) => return Err(read::cause(error)),
        };
        let Some((body, rest)) = rest.split_at_checked(header.remaining_bytes) else {
            return Ok(None);
        };
        let packet = match header.packet {
            PacketType::Publish => Self::decode_publish(header, body, version)?,
            _ => Self::decode_body(header, body, version)?,
        };
        Ok(Some((packet, input.len() - rest.len())))
    }

    /// The PUBLISH arm of `decode_body`, the only one worth inlining into a read loop.
    #[inline]
    fn decode_publish(
        header: FixedHeader,
        body: &'a [u8],
        version: Version,
    ) -> Result<Self, DecodeError> {
        whole(Publish::decode(body, header.first_byte, version)).map(Self::Publish)
    }

    fn decode_body(
        header: FixedHeader,
        body: &'a [u8],
        version: Version,
    ) -> Result<Self, DecodeError> {
        let packet = header.packet;
        Ok(match packet {
            PacketType::Connect => {
                let connect = whole(Connect::decode(body))?;
                header.check_connect(connect.version)?;
                Self::Connect(Box::new(connect))
            }
            PacketType::ConnAck => Self::ConnAck(whole(ConnAck::decode(body, version))?),
            PacketType::Publish => Self::decode_publish(header, body, version)?,
            PacketType::PubAck => Self::PubAck(whole(Ack::decode(body, packet, version))?),
            PacketType::PubRec => Self::PubRec(whole(Ack::decode(body, packet, version))?),
            PacketType::PubRel => Self::PubRel(whole(Ack::decode(body, packet, version))?),
            PacketType::PubComp => Self::PubComp(whole(Ack::decode(body, packet, version))?),
            PacketType::Subscribe => Self::Subscribe(whole(Subscribe::decode(body, version))?),
            PacketType::SubAck => Self::SubAck(whole(SubAck::decode(body, packet, version))?),
            PacketType::Unsubscribe => {
                Self::Unsubscribe(whole(Unsubscribe::decode(body, version))?)
            }
            PacketType::UnsubAck => Self::UnsubAck(whole(SubAck::decode(body, packet, version))?),
            PacketType::PingReq => whole(Ok((body, Self::PingReq)))?,
            PacketType::PingResp => whole(Ok((body, Self::PingResp)))?,
            PacketType::Disconnect => Self::Disconnect(whole(Disconnect::decode(body, version))?),
            PacketType::Auth => Self::Auth(whole(Auth::decode(body))?),
        })
    }

    /// Appends the packet to `out`, which is left as it was on error.
    ///
    /// A CONNECT is encoded by its own version. Properties, reasons and options that `version`
    /// lacks are left out, so below version 5 a refusing [`Ack`] reads as a success. At version 5,
    /// a failure that the packet has no code for is written as an unspecified error.
    #[inline]
    pub fn encode(&self, version: Version, out: &mut Vec<u8>) -> Result<(), EncodeError> {
        let packet = self.packet_type();
        match self {
            Self::Connect(connect) => connect.encode(out),
            Self::ConnAck(connack) => connack.encode(version, out),
            Self::Publish(publish) => publish.encode(version, out),
            Self::PubAck(ack) | Self::PubRec(ack) | Self::PubRel(ack) | Self::PubComp(ack) => {
                ack.encode(packet, version, out)
            }
            Self::Subscribe(subscribe) => subscribe.encode(version, out),
            Self::SubAck(suback) | Self::UnsubAck(suback) => suback.encode(packet, version, out),
            Self::Unsubscribe(unsubscribe) => unsubscribe.encode(version, out),
            Self::PingReq | Self::PingResp => write::packet(out, packet.first_byte(), |_| Ok(())),
            Self::Disconnect(disconnect) => disconnect.encode(version, out),
            Self::Auth(auth) => auth.encode(version, out),
        }
    }

    /// The standard's name for the packet, such as `"PUBLISH"`.
    pub const fn name(&self) -> &'static str {
        self.packet_type().name()
    }

    /// Which packet this is.
    #[inline]
    pub const fn packet_type(&self) -> PacketType {
        match self {
            Self::Connect(_) => PacketType::Connect,
            Self::ConnAck(_) => PacketType::ConnAck,
            Self::Publish(_) => PacketType::Publish,
            Self::PubAck(_) => PacketType::PubAck,
            Self::PubRec(_) => PacketType::PubRec,
            Self::PubRel(_) => PacketType::PubRel,
            Self::PubComp(_) => PacketType::PubComp,
            Self::Subscribe(_) => PacketType::Subscribe,
            Self::SubAck(_) => PacketType::SubAck,
            Self::Unsubscribe(_) => PacketType::Unsubscribe,
            Self::UnsubAck(_) => PacketType::UnsubAck,
            Self::PingReq => PacketType::PingReq,
            Self::PingResp => PacketType::PingResp,
            Self::Disconnect(_) => PacketType::Disconnect,
            Self::Auth(_) => PacketType::Auth,
        }
    }
}
