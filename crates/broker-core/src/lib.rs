#![doc = include_str!("../README.md")]
#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, unnameable_types)]

// In layers, from the top down. A module uses only those of its own group and the groups below it.

// What a driver calls. The driver is the code that does the broker's I/O.
pub mod admin;
mod broker;
pub mod dispatch;
pub mod inspect;

// Work on the whole state: backlog accounting, recovery and snapshots.
mod accounting;
mod recovery;
mod snapshot;
mod stored_text;

// What each packet does.
mod mqtt;

// Delivering messages to each kind of reader, and the connections that carry them.
mod connection;
mod context;
mod delivery;

// The write-ahead log, reading from it, and matching topics to subscribers.
mod history;
mod log;
mod reader;
mod routing;

// Plain data.
pub mod access;
mod budget;
mod event;
mod event_queue;
mod ids;
mod message;
mod pattern;
mod position;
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
pub use position::{Position, PositionError, Rfc3339};
pub use reader::{Fetch, Fetched};
pub use recovery::Replay;
pub use settings::{History, Settings, WhenFull};
pub use stats::{BrokerStats, Drops};
pub use time::Outage;
