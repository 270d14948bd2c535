#![doc = include_str!("../README.md")]
#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, unnameable_types)]

pub mod access;
#[doc(hidden)]
pub mod admin;
mod audit;
mod broker;
mod capacity;
mod connection;
#[doc(hidden)]
pub mod dispatch;
mod fetch;
mod inbound;
#[doc(hidden)]
pub mod inspect;
mod journal;
mod message;
mod persistence;
mod protocol;
mod record;
mod recovery;
mod retained;
mod router;
mod session;
mod settings;
mod shared_group;
mod snapshot;
mod state;
mod stats;
mod stored_text;
mod system;
mod time;
mod will;

pub use broker::Broker;
pub use connection::{ConnectionId, Status, Transmit};
pub use fetch::{Fetch, Fetched};
pub use inbound::{Inbound, Packets};
pub use persistence::{
    MemoryPersistence, Persistence, PersistenceError, SegmentPersistence, check_contract,
};
pub use recovery::Replay;
pub use settings::{Settings, WhenFull};
pub use stats::{BrokerStats, Drops};
pub use time::Outage;
