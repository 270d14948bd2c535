#![doc = include_str!("../README.md")]

mod delivery;
mod error;
mod header;
mod packet;
mod properties;
mod property;
mod reason;
mod text;
mod topic;
mod version;
mod wire;

pub use delivery::{Delivery, PacketId, QoS};
pub use error::{DecodeError, EncodeError};
pub use header::{DEFAULT_MAX_REMAINING_BYTES, MAX_REMAINING_BYTES, PacketType};
pub use packet::{
    Ack, Auth, ConnAck, Connect, Disconnect, Packet, Publish, RetainHandling, SubAck, Subscribe,
    SubscribeOptions, Unsubscribe, Will,
};
pub use properties::{Properties, PropertiesBuf};
pub use property::{Property, PropertyId};
pub use reason::ReasonCode;
pub use text::{DisallowedCharacter, check_text};
pub use topic::{Filter, FilterBuf, Topic, TopicBuf, TopicError};
pub use version::Version;
