#![doc = include_str!("../README.md")]
#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, unnameable_types)]

mod backup;
mod batch;
mod corruption;
pub mod disk;
mod error;
mod folder;
mod header;
mod index;
mod inspection;
mod log;
mod manifest;
mod offset;
mod record;
mod segment;
mod snapshot;
mod store;

pub use backup::{Backup, BackupFile};
pub use batch::Batch;
pub use corruption::{Corruption, Damage};
pub use error::Error;
use error::Result;
pub use inspection::{Finding, Inspection, Loss};
pub use log::{Log, Options, ReplayCursor, Space};
pub use offset::{Offset, QueueId};
pub use record::Record;
pub use snapshot::{Pins, Snapshot};
pub use store::{Checkpoint, Message, Messages, Store, TopicQueue};
