#![doc = include_str!("../README.md")]
#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, unnameable_types)]

pub mod auth;
#[cfg(feature = "connectors")]
pub mod bridge;
mod broker;
#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "cli")]
mod cluster;
#[cfg(feature = "cli")]
mod config;
#[cfg(feature = "connectors")]
pub mod dead_letter;
pub mod history;
#[cfg(feature = "http")]
mod http;
#[cfg(feature = "cli")]
mod import;
#[cfg(feature = "cli")]
mod logging;

pub use broker::Broker;
#[cfg(feature = "connectors")]
pub use broker_connectors::dispatcher::{AckBy, BodyFormat, Dispatcher, Sasl};
#[doc(inline)]
pub use broker_core::dispatch::Start;
pub use broker_core::{
    BrokerStats, Drops, History, MemoryPersistence, Persistence, PersistenceError, Position,
    PositionError, SegmentPersistence, Settings, WhenFull,
};
pub use broker_runtime::events::{Event, Events};
pub use broker_runtime::listener::{ConnectionLimits, ListenerSettings};
pub use broker_runtime::local::{Message, Subscription};
pub use broker_runtime::{Error, ListenError};
#[cfg(feature = "cli")]
pub use cli::run_command_line;
#[cfg(feature = "http")]
pub use http::HttpSettings;
pub use mqtt_codec::{FilterBuf, QoS, TopicError};

/// All that it takes to tune [`SegmentPersistence`], or to implement [`Persistence`] on another store.
pub mod persistence {
    pub use broker_core::check_contract;
    pub use segment_store::{
        Backup, BackupFile, Batch, Corruption, Damage, Offset, Options, Pins, QueueId, Record,
        Snapshot, Space,
    };
}

/// All that it takes to give a dispatcher a destination of your own, with [`Broker::add_sink`].
#[cfg(feature = "connectors")]
pub mod sink {
    pub use broker_connectors::dispatcher::{Batch, Item, Sink, SinkError};
    pub use broker_core::admin::Message;
}
