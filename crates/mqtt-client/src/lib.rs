#![doc = include_str!("../README.md")]
#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, unnameable_types)]

mod backoff;
mod compression;
mod connection;
mod dial;
mod error;
mod keep_alive;
mod limits;
mod options;
mod tls;
mod traffic;
mod transport;
mod url;
mod websocket;

pub use backoff::Backoff;
pub use compression::Compressed;
pub use connection::{Connection, Event};
pub use dial::{dial, dial_with};
pub use error::{Error, SendError};
pub use limits::Limits;
pub use mqtt_codec as codec;
pub use options::{Credentials, Options, Will};
pub use tls::{Tls, TlsError};
pub use traffic::Traffic;
pub use url::{BrokerUrl, UrlError};
