//! What a listener does besides what its URL says.

use std::path::PathBuf;

use super::{ListenError, ListenUrl};
use crate::tls::{ClientFiles, TlsFiles};

/// TLS and the PROXY protocol for one listener. Start from the default and change fields.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ListenerSettings {
    /// A PEM file of the broker's certificate, and then any that lead to its authority.
    pub cert: Option<PathBuf>,
    /// A PEM file of that certificate's key.
    pub key: Option<PathBuf>,
    /// A PEM file of authorities. Each client must show a certificate that one of them signed.
    pub client_ca: Option<PathBuf>,
    /// A PEM file with a revocation list from each authority that signs clients' certificates.
    pub client_crl: Option<PathBuf>,
    /// Lets a client show no certificate at all.
    pub client_cert_optional: bool,
    /// Takes the common name in a client's certificate as its user, with no password.
    pub cert_as_user: bool,
    /// Expects each connection to start with a PROXY header, and believes the address in it.
    pub proxy_protocol: bool,
}

impl ListenerSettings {
    /// Refuses a setting that would have no effect, since its writer relies on it.
    pub(crate) fn tls_files(&self, url: &ListenUrl) -> Result<Option<TlsFiles>, ListenError> {
        let invalid = |reason| Err(ListenError::Invalid { url: url.to_string(), reason });
        let clients = match self.client_ca.clone() {
            Some(ca) => {
                let is_required = !self.client_cert_optional;
                Some(ClientFiles { ca, crl: self.client_crl.clone(), is_required })
            }
            None if self.client_crl.is_some() || self.client_cert_optional || self.cert_as_user => {
                return invalid(
                    "client_crl, client_cert_optional and cert_as_user need a client_ca",
                );
            }
            None => None,
        };
        match (url.is_tls(), self.cert.clone(), self.key.clone()) {
            (true, Some(cert), Some(key)) => Ok(Some(TlsFiles { cert, key, clients })),
            (true, ..) => {
                invalid("TLS needs a cert and a key, as a [[listener]] of the TOML file has")
            }
            (false, None, None) if clients.is_none() => Ok(None),
            (false, ..) => invalid("cert, key and client_ca need a tls:// or wss:// URL"),
        }
    }

    /// Whether every client that gets through has shown a certificate.
    pub(crate) fn requires_certificate(&self) -> bool {
        self.client_ca.is_some() && !self.client_cert_optional
    }
}
