//! TLS for the ports that the broker opens. Its files can be read again while it serves.

mod client;
pub mod pem;
mod records;
mod verifier;

use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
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

pub(crate) use self::client::TlsClient;
use self::verifier::Verifier;
use crate::Error;

/// What a listener may set as the size of its largest record.
pub const RECORD_BYTES: RangeInclusive<usize> = 256..=16 << 10;

/// The files of one port, and the one setting that is loaded with them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TlsFiles {
    /// A PEM file of the certificate chain.
    pub cert: PathBuf,
    /// A PEM file of the certificate's key.
    pub key: PathBuf,
    /// Set if clients are asked for certificates.
    pub clients: Option<ClientFiles>,
    /// Within [`RECORD_BYTES`], and counted on the wire.
    pub max_record_bytes: Option<usize>,
}

/// How clients' certificates are verified.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientFiles {
    pub(crate) ca: PathBuf,
    pub(crate) crl: Option<PathBuf>,
    pub(crate) is_required: bool,
}

/// Answers handshakes with whatever was last loaded. Clones share that.
#[derive(Clone)]
pub struct Acceptor(Arc<Mutex<Loaded>>);

struct Loaded {
    files: TlsFiles,
    config: Arc<ServerConfig>,
    /// The one in `config`, if clients' certificates are asked for.
    verifier: Option<Arc<Verifier>>,
}

impl Acceptor {
    /// Reads `files`.
    pub fn load(files: TlsFiles) -> Result<Self, Error> {
        Ok(Self(Arc::new(Mutex::new(Loaded::from_files(files)?))))
    }

    /// Reads `files`, or with none the same files again. If one is bad, nothing changes. No TLS
    /// session from before can be resumed, so none gets past a new revocation.
    pub fn reload(&self, files: Option<TlsFiles>) -> Result<(), Error> {
        let files = files.unwrap_or_else(|| self.0.lock().files.clone());
        let loaded = Loaded::from_files(files)?;
        *self.0.lock() = loaded;
        Ok(())
    }

    /// A check of clients that is in force, and that `new` lacks.
    pub fn lock_missing_from(&self, new: &TlsFiles) -> Option<&'static str> {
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

    /// As [`accept`](Self::accept), and keeps what the client showed.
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

    fn verifier(&self) -> Option<Arc<Verifier>> {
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

/// Rustls's own check of the pair refuses X.509 version 1, which `openssl x509 -req` long wrote.
fn identity(cert: &Path, key: &Path) -> Result<CertifiedKey, Error> {
    let chain = pem::certificates(cert)?;
    let (_, own) = X509Certificate::from_der(&chain[0])
        .map_err(|_| Error::file(cert, "the first certificate is damaged"))?;
    let signer =
        provider().key_provider.load_private_key(pem::private_key(key)?).map_err(|_| {
            Error::file(
                key,
                "the key is damaged, or is not RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519",
            )
        })?;
    if signer.public_key().is_some_and(|public| *public != *own.public_key().raw) {
        let reason = format!("this is not the key of the first certificate in {}", cert.display());
        return Err(Error::file(key, reason));
    }
    if !own.validity().is_valid() {
        let (from, until) = (own.validity().not_before, own.validity().not_after);
        warn!(file = %cert.display(), %from, %until, "the certificate is not valid at this time");
    }
    Ok(CertifiedKey::new(chain, signer))
}

/// Why a handshake failed, in an operator's words where rustls has none.
pub fn explain(failure: &io::Error) -> String {
    let fault = failure.get_ref().and_then(|cause| cause.downcast_ref());
    fault.map_or_else(|| failure.to_string(), describe)
}

/// The same, for a fault that rustls has found.
pub(crate) fn describe(fault: &rustls::Error) -> String {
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
        // The cause comes from another crate, of which rustls passes on no more than the text.
        _ if fault.to_string().contains("UnsupportedCertVersion") => {
            "the client's certificate is X.509 version 1; issue it again with an extension, which \
             makes it version 3"
        }
        _ => return fault.to_string(),
    }
    .into()
}
