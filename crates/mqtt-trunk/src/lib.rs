#![doc = include_str!("../README.md")]

mod error;
mod frame;
mod item;
mod memory;
mod model;
mod offer;
mod outbox;
mod receiver;
mod sender;
mod shares;
mod trunk;
mod window;

pub use error::Error;
pub use memory::Memory;
pub use offer::{MAX_LANES, Offer};
pub use trunk::{Budget, Control, Dialed, Stream, Trunk};
