//! Whom a TLS connection trusts, and how it proves who it is.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::transport::CHUNK_BYTES;

/// TLS settings. Clones share sessions, so a reconnection need not fetch the certificates again.
#[derive(derive_more::Debug, Clone)]
#[debug("Tls(..)")]
pub struct Tls(Arc<ClientConfig>);

/// Why TLS could not be set up.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TlsError {
    /// A file of certificates or a key could not be used.
    #[error("cannot use {} for TLS: {cause}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// No authority was given, and the system has none.
    #[error("this system trusts no certificate authority: name the broker's in a file")]
    NoAuthorities,
    /// The handshake failed, as it does when the broker's certificate is not accepted.
    #[error("the TLS handshake failed: {0}")]
    Handshake(io::Error),
}

impl Tls {
    /// Trusts only the authorities in the PEM file `ca`, or without one, the system's.
    ///
    /// `identity` names the PEM files of a certificate chain and its key, for a broker that asks
    /// clients for one.
    pub fn new(ca: Option<&Path>, identity: Option<(&Path, &Path)>) -> Result<Self, TlsError> {
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds anywhere")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .expect("ring supports the default versions")
            .with_root_certificates(authorities(ca)?);
        let mut config = match identity {
            None => builder.with_no_client_auth(),
            Some((chain, key)) => {
                let secret = PrivateKeyDer::from_pem_file(key).map_err(unusable(key))?;
                builder
                    .with_client_auth_cert(certificates(chain)?, secret)
                    .map_err(unusable(key))?
            }
        };
        config.max_fragment_size = Some(CHUNK_BYTES);
        Ok(Self(Arc::new(config)))
    }

    /// Offers `protocol` by ALPN, as AWS IoT Core needs for a client certificate on port 443.
    #[must_use]
    pub fn with_alpn(mut self, protocol: &str) -> Self {
        Arc::make_mut(&mut self.0).alpn_protocols = vec![protocol.into()];
        self
    }

    /// The system's authorities, read once.
    pub(crate) fn system() -> Result<Self, TlsError> {
        static SYSTEM: OnceLock<Tls> = OnceLock::new();
        let tls = SYSTEM.get().cloned().map_or_else(|| Self::new(None, None), Ok)?;
        Ok(SYSTEM.get_or_init(|| tls).clone())
    }

    pub(crate) async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        self,
        host: &str,
        stream: S,
    ) -> Result<TlsStream<S>, TlsError> {
        let name = ServerName::try_from(host.to_owned())
            .map_err(|cause| TlsError::Handshake(io::Error::other(cause)))?;
        TlsConnector::from(self.0).connect(name, stream).await.map_err(TlsError::Handshake)
    }
}

fn authorities(ca: Option<&Path>) -> Result<RootCertStore, TlsError> {
    let mut roots = RootCertStore::empty();
    if let Some(path) = ca {
        for certificate in certificates(path)? {
            roots.add(certificate).map_err(unusable(path))?;
        }
    } else {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    if roots.is_empty() { Err(TlsError::NoAuthorities) } else { Ok(roots) }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let bytes = std::fs::read(path).map_err(unusable(path))?;
    let (pem, ..) = encoding_rs::UTF_8.decode(&bytes);
    let found = CertificateDer::pem_slice_iter(pem.as_bytes());
    match found.collect::<Result<Vec<_>, _>>().map_err(unusable(path))? {
        found if found.is_empty() => Err(unusable(path)("it holds no PEM certificate")),
        found => Ok(found),
    }
}

fn unusable<E: fmt::Display>(path: &Path) -> impl FnOnce(E) -> TlsError {
    |cause| TlsError::File { path: path.into(), cause: cause.to_string() }
}
