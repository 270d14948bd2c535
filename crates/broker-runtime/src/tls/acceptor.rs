//! The server's side of a TLS handshake, and why one failed.

use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tracing::warn;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::verifier::Verifier;
use super::{TlsClient, TlsFiles, pem, records};
use crate::Error;

/// Each handshake leaves two, so a fleet of a thousand can resume after a cut. Rustls keeps 256.
const RESUMABLE_SESSIONS: usize = 2048;

/// Answers TLS handshakes with the files that were last loaded. A reload reaches every clone.
#[derive(Clone)]
pub struct Acceptor(Arc<Mutex<Loaded>>);

struct Loaded {
    files: TlsFiles,
    config: Arc<ServerConfig>,
    /// The verifier inside `config`, if clients are asked for certificates.
    verifier: Option<Arc<Verifier>>,
}

impl Acceptor {
    /// Reads `files`.
    pub fn load(files: TlsFiles) -> Result<Self, Error> {
        Ok(Self(Arc::new(Mutex::new(Loaded::from_files(files)?))))
    }

    /// Reads `files`, or with `None` the same files again. If one is bad, nothing changes. Earlier
    /// TLS sessions can no longer be resumed, so none bypasses a new revocation.
    pub fn reload(&self, files: Option<TlsFiles>) -> Result<(), Error> {
        let files = files.unwrap_or_else(|| self.0.lock().files.clone());
        let loaded = Loaded::from_files(files)?;
        *self.0.lock() = loaded;
        Ok(())
    }

    /// Names a check of clients' certificates that is in force and that `new` lacks.
    pub(crate) fn protection_dropped_by(&self, new: &TlsFiles) -> Option<&'static str> {
        match (self.0.lock().files.clients.as_ref()?, &new.clients) {
            (_, None) => Some("client_ca"),
            (old, Some(new)) if old.crl.is_some() && new.crl.is_none() => Some("client_crl"),
            (old, Some(new)) if old.is_required && !new.is_required => {
                Some("the need for a client certificate")
            }
            _ => None,
        }
    }

    /// Runs the server's side of a handshake, with no timeout.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
    ) -> io::Result<TlsStream<S>> {
        let config = self.0.lock().config.clone();
        TlsAcceptor::from(config).accept(stream).await
    }

    /// As [`accept`](Self::accept), and also returns the client's certificates.
    pub(crate) async fn accept_client<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
    ) -> io::Result<(TlsStream<S>, TlsClient)> {
        let (config, verifier) = {
            let loaded = self.0.lock();
            (loaded.config.clone(), loaded.verifier.clone())
        };
        let stream = TlsAcceptor::from(config).accept(stream).await?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        Ok((stream, TlsClient::new(self.clone(), chain, verifier.as_deref())))
    }

    pub(super) fn verifier(&self) -> Option<Arc<Verifier>> {
        self.0.lock().verifier.clone()
    }
}

impl Loaded {
    fn from_files(files: TlsFiles) -> Result<Self, Error> {
        let identity = SingleCertAndKey::from(identity(&files.cert, &files.key)?);
        let verifier = files.clients.as_ref().map(Verifier::load).transpose()?.map(Arc::new);
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("ring has them all")
            .with_client_cert_verifier(match verifier.clone() {
                Some(verifier) => verifier,
                None => WebPkiClientVerifier::no_client_auth(),
            })
            .with_cert_resolver(Arc::new(identity));
        config.session_storage = rustls::server::ServerSessionMemoryCache::new(RESUMABLE_SESSIONS);
        // Rustls counts a record's header, and not what encryption adds.
        config.max_fragment_size = files.max_record_bytes.map(|max| max - records::CIPHER_BYTES);
        Ok(Self { files, config: Arc::new(config), verifier })
    }
}

/// The cryptography that all TLS in the broker uses.
pub fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds anywhere")]
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Reads `files` once, for a port that does not reload them.
pub fn server_config(files: &TlsFiles) -> Result<Arc<ServerConfig>, Error> {
    Ok(Loaded::from_files(files.clone())?.config)
}

/// Reads a certificate chain and its key. It checks the pair itself, since rustls's check refuses
/// X.509 version 1, which older releases of `openssl x509 -req` write.
fn identity(cert: &Path, key: &Path) -> Result<CertifiedKey, Error> {
    let chain = pem::certificates(cert)?;
    let (_, leaf) = X509Certificate::from_der(&chain[0])
        .map_err(|_| Error::file(cert, "the first certificate is damaged"))?;
    let signer =
        provider().key_provider.load_private_key(pem::private_key(key)?).map_err(|_| {
            Error::file(
                key,
                "the key is damaged, or is not RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519",
            )
        })?;
    if signer.public_key().is_some_and(|public| *public != *leaf.public_key().raw) {
        let reason = format!("this is not the key of the first certificate in {}", cert.display());
        return Err(Error::file(key, reason));
    }
    if !leaf.validity().is_valid() {
        let (from, until) = (leaf.validity().not_before, leaf.validity().not_after);
        warn!(file = %cert.display(), %from, %until, "the certificate is not valid at this time");
    }
    Ok(CertifiedKey::new(chain, signer))
}

/// Why a handshake failed, with rustls's common errors reworded for an operator.
pub fn explain(failure: &io::Error) -> String {
    let fault = failure.get_ref().and_then(|cause| cause.downcast_ref());
    fault.map_or_else(|| failure.to_string(), describe)
}

pub(super) fn describe(fault: &rustls::Error) -> String {
    use rustls::Error::{InvalidCertificate, InvalidMessage, NoCertificatesPresented};
    match fault {
        InvalidMessage(rustls::InvalidMessage::InvalidContentType) => {
            "the client does not speak TLS, and this port does"
        }
        NoCertificatesPresented => "the client has shown no certificate, and client_ca needs one",
        InvalidCertificate(CertificateError::Revoked) => {
            "the client's certificate, or an authority above it, is revoked"
        }
        InvalidCertificate(CertificateError::Expired | CertificateError::ExpiredContext { .. }) => {
            "the client's certificate, or an authority above it, has expired by this machine's clock"
        }
        InvalidCertificate(CertificateError::UnknownIssuer) => {
            "the client's certificate is not from an authority in client_ca, or from a revoked one"
        }
        InvalidCertificate(CertificateError::UnknownRevocationStatus) => {
            "client_crl has no list from the authority that signed the client's certificate"
        }
        // This error is webpki's, and rustls passes on only its text.
        _ if fault.to_string().contains("UnsupportedCertVersion") => {
            "the client's certificate is X.509 version 1; issue it again with an extension, which \
             makes it version 3"
        }
        _ => return fault.to_string(),
    }
    .into()
}
