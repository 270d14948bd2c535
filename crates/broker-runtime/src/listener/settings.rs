//! What a listener does besides what its URL says.

use std::path::PathBuf;

use super::{ListenError, ListenUrl};
use crate::origin::check_origin;
use crate::tls::{ClientFiles, RECORD_BYTES, TlsFiles};

/// TLS, origins and the PROXY protocol for one listener. Start from the default and change fields.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ListenerSettings {
    /// A PEM file of the broker's certificate, followed by any intermediates.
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
    /// The only other sites whose web pages may connect, as in `https://app.example`. With `None`,
    /// such a page needs a password, unless `allow_anonymous` is explicitly true.
    pub origins: Option<Vec<String>>,
    /// The longest TLS record that is sent, from 256 to 16,384 bytes on the wire. With none, small
    /// packets share records of 4 KiB at most, and larger ones fill whole records.
    pub max_tls_record_bytes: Option<usize>,
}

impl ListenerSettings {
    /// Checks the settings against `url`, and gives the TLS files if it has TLS. A setting that would
    /// have no effect is refused, since whoever wrote it relies on it.
    pub fn tls_files(&self, url: &ListenUrl) -> Result<Option<TlsFiles>, ListenError> {
        let invalid = |reason| Err(ListenError::Invalid { url: url.to_string(), reason });
        if url.is_tls() && !cfg!(feature = "tls") {
            return invalid("this program was built without the tls feature");
        }
        if url.is_websocket() && !cfg!(feature = "websocket") {
            return invalid("this program was built without the websocket feature");
        }
        if let Some(origins) = &self.origins {
            if !url.is_websocket() {
                return invalid("origins needs a ws:// or wss:// URL");
            }
            if let Err(reason) = origins.iter().try_for_each(|origin| check_origin(origin)) {
                return invalid(reason);
            }
        }
        let max_record_bytes = self.max_tls_record_bytes;
        if max_record_bytes.is_some_and(|max| !url.is_tls() || !RECORD_BYTES.contains(&max)) {
            return invalid(
                "max_tls_record_bytes is from 256 to 16384, and needs a tls:// or wss:// URL",
            );
        }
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
            (true, Some(cert), Some(key)) => {
                Ok(Some(TlsFiles { cert, key, clients, max_record_bytes }))
            }
            (true, ..) => {
                invalid("TLS needs a cert and a key, as a [[listener]] of the TOML file has")
            }
            (false, None, None) if clients.is_none() => Ok(None),
            (false, ..) => invalid("cert, key and client_ca need a tls:// or wss:// URL"),
        }
    }

    /// Whether every client that gets through has shown a certificate.
    pub fn requires_certificate(&self) -> bool {
        self.client_ca.is_some() && !self.client_cert_optional
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transport_is_refused_exactly_when_its_feature_is_off() {
        for (url, feature, is_built) in [
            ("tls://localhost", "tls", cfg!(feature = "tls")),
            ("ws://localhost", "websocket", cfg!(feature = "websocket")),
        ] {
            let outcome = ListenerSettings::default().tls_files(&url.parse().unwrap());
            let cause = format!("built without the {feature} feature");
            assert_eq!(outcome.is_err_and(|error| error.to_string().contains(&cause)), !is_built);
        }
    }
}
