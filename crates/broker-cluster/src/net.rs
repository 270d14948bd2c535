//! Talking to other nodes: authenticated links, the requests on them, and who has answered lately.

mod handshake;
mod link;
mod peers;
mod rpc;
#[cfg(test)]
mod tests;

pub(crate) use self::handshake::{Caller, Purpose, Target, accept, dial, is_wrong_folder};
pub(crate) use self::link::{Frame, Link, Reader, Writer, invalid, within};
pub(crate) use self::peers::Peers;
pub use self::rpc::*;
