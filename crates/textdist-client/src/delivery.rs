//! Getting envelopes from a sender to its receivers, once and in order.
//!
//! The protocol is in `stream`, `control` and the sender's and receiver's state machines, all free
//! of I/O. `driver` gives a machine a thread, a `link` to the broker and a `store` on disk.

mod control;
mod driver;
mod error;
mod link;
mod machine;
mod receiver;
mod sender;
mod settings;
#[cfg(test)]
mod simulation;
mod store;
mod stream;
mod topics;
#[cfg(test)]
mod vectors;

pub use error::Error;
pub use receiver::{Delivery, Item, Receiver, Text};
pub use sender::{MessageStatus, Problem, Sender, State, Status, UserStatus};
pub use settings::Settings;
pub use topics::Prefix;
