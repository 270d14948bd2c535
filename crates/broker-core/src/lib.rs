#![doc = include_str!("../README.md")]
#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, unnameable_types)]

// In layers, from the top down. A module uses only those of its own group and the groups below it.

// What a driver calls.
pub mod admin;
mod broker;
pub mod dispatch;
pub mod inspect;

// Upkeep of the whole state.
mod accounting;
mod recovery;
mod snapshot;
mod stored_text;

// What each packet does.
mod mqtt;

// What each kind of reader does with its messages, and the connections that they go to.
mod connection;
mod context;
mod delivery;

// Reading the log, finding who wants a topic, and the log itself.
mod log;
mod reader;
mod routing;

// Plain data.
pub mod access;
mod ids;
mod message;
mod pattern;
mod settings;
mod stats;
mod subscription;
mod time;

pub use broker::Broker;
pub use connection::{Status, Transmit};
pub use ids::ConnectionId;
pub use log::{
    MemoryPersistence, Persistence, PersistenceError, SegmentPersistence, check_contract,
};
pub use mqtt::{Inbound, Packets};
pub use reader::{Fetch, Fetched};
pub use recovery::Replay;
pub use settings::{Settings, WhenFull};
pub use stats::{BrokerStats, Drops};
pub use time::Outage;
