//! TLS for the ports that the broker opens. Its files can be read again while it serves.

#[cfg(feature = "tls")]
mod acceptor;
#[cfg(feature = "tls")]
mod client;
#[cfg(not(feature = "tls"))]
mod disabled;
#[cfg(feature = "tls")]
pub mod pem;
#[cfg(feature = "tls")]
mod records;
#[cfg(feature = "tls")]
mod verifier;

use std::ops::RangeInclusive;
use std::path::PathBuf;

#[cfg(feature = "tls")]
pub use self::acceptor::{Acceptor, explain, provider, server_config};
#[cfg(feature = "tls")]
pub(crate) use self::client::TlsClient;
#[cfg(not(feature = "tls"))]
pub(crate) use self::disabled::{Acceptor, TlsClient, explain};

/// The values that `max_tls_record_bytes` may have.
pub const RECORD_BYTES: RangeInclusive<usize> = 256..=16 << 10;

/// The TLS settings of one port.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TlsFiles {
    /// A PEM file of the certificate chain.
    pub cert: PathBuf,
    /// A PEM file of the certificate's key.
    pub key: PathBuf,
    /// Set if clients are asked for certificates.
    pub clients: Option<ClientFiles>,
    /// The longest record to send, counted on the wire. It is within [`RECORD_BYTES`].
    pub max_record_bytes: Option<usize>,
}

/// How clients' certificates are verified.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientFiles {
    pub(crate) ca: PathBuf,
    pub(crate) crl: Option<PathBuf>,
    pub(crate) is_required: bool,
}
