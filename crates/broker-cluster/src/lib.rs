#![doc = include_str!("../README.md")]
#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, unnameable_types)]

mod config;
mod error;
mod ids;
mod leader;
mod membership;
mod net;
mod node;
mod raft;
mod relay;
mod replication;
mod service;
mod status;
mod storage;
mod view;

pub use config::{Config, Secret, Tls};
pub use error::Error;
pub use ids::NodeId;
pub use leader::Term;
pub use leader::epoch::LeaderEpoch;
pub use net::{ChangeError, Role};
pub use node::{Cluster, Node};
pub use relay::{LinkLost, Relay, Relayed, Stream};
pub use status::{NodeStatus, Progress, Status};
pub use storage::FOLDER;
