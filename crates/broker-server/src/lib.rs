#![doc = include_str!("../README.md")]
#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, unnameable_types)]

pub mod auth;
pub mod bridge;
mod broker;
mod cli;
mod cluster;
mod config;
pub mod dead_letter;
mod dispatcher;
mod engine;
mod envelope;
mod error;
mod events;
mod framing;
mod http;
mod import;
mod listener;
mod local;
mod logging;
mod shutdown;
mod tls;
mod websocket;

pub use broker::Broker;
#[doc(inline)]
pub use broker_core::dispatch::Start;
pub use broker_core::{
    BrokerStats, Drops, MemoryPersistence, Persistence, PersistenceError, SegmentPersistence,
    Settings, WhenFull,
};
#[doc(hidden)]
pub use cli::run_command_line;
pub use dispatcher::{AckBy, Dispatcher};
pub use error::Error;
pub use events::{Event, Events};
pub use http::HttpSettings;
pub use listener::{ConnectionLimits, ListenError, ListenerSettings};
pub use local::{Message, Subscription};
pub use mqtt_codec::{QoS, TopicError};

/// All that it takes to tune [`SegmentPersistence`], or to implement [`Persistence`] on another store.
pub mod persistence {
    pub use broker_core::check_contract;
    pub use segment_store::{
        Backup, BackupFile, Batch, Corruption, Damage, Offset, Options, Pins, QueueId, Record,
        Snapshot, Space,
    };
}
