#![doc = include_str!("../README.md")]
#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, unnameable_types)]

mod campaign;
mod clock;
mod config;
mod damage;
mod error;
mod formation;
mod link;
mod membership;
mod network;
mod node;
mod peers;
mod raft;
mod relay;
mod rpc;
mod service;
mod standby;
mod status;
mod storage;
mod term;
mod transfer;
mod upkeep;

#[doc(hidden)]
pub use config::Tls;
pub use config::{Config, NodeId, Secret};
pub use error::Error;
pub use membership::ChangeError;
pub use node::{Cluster, Node};
pub use relay::{LinkLost, Relay, Relayed, Stream};
pub use status::{NodeStatus, Progress, Role, Status};
#[doc(hidden)]
pub use storage::FOLDER;
pub use term::{LeaderEpoch, LeaderLog};
