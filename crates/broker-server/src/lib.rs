#![doc = include_str!("../README.md")]
#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, unnameable_types)]

pub mod auth;
pub mod bridge;
mod broker;
mod cli;
mod cluster;
mod config;
pub mod dead_letter;
mod http;
mod import;
mod logging;

use broker_connectors::{dispatcher, envelope};
use broker_runtime::{engine, listener, shutdown, tls, websocket};

pub use broker::Broker;
pub use broker_connectors::dispatcher::{AckBy, Dispatcher};
#[doc(inline)]
pub use broker_core::dispatch::Start;
pub use broker_core::{
    BrokerStats, Drops, MemoryPersistence, Persistence, PersistenceError, SegmentPersistence,
    Settings, WhenFull,
};
pub use broker_runtime::events::{Event, Events};
pub use broker_runtime::listener::{ConnectionLimits, ListenerSettings};
pub use broker_runtime::local::{Message, Subscription};
pub use broker_runtime::{Error, ListenError};
pub use cli::run_command_line;
pub use http::HttpSettings;
pub use mqtt_codec::{QoS, TopicError};

/// All that it takes to tune [`SegmentPersistence`], or to implement [`Persistence`] on another store.
pub mod persistence {
    pub use broker_core::check_contract;
    pub use segment_store::{
        Backup, BackupFile, Batch, Corruption, Damage, Offset, Options, Pins, QueueId, Record,
        Snapshot, Space,
    };
}
