//! Why a trunk ended.

use std::io;
use std::time::Duration;

/// Why a trunk ended while it still had a lane open.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The stream failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The other end closed the stream.
    #[error("the other broker closed the connection")]
    Closed,
    /// Not one byte came for this long.
    #[error("nothing came from the other broker for {} s", .0.as_secs())]
    Silent(Duration),
    /// The other end broke the protocol, in this way.
    #[error("the other broker sent {0}")]
    Malformed(&'static str),
    /// A message that was coming in pieces is no longer in memory.
    #[error(
        "a large message was given up half way, for want of memory or because a newer connection \
         has taken over"
    )]
    Evicted,
}
