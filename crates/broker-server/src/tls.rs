//! TLS for the ports that the broker opens. Its files can be read again while it serves.

pub(crate) mod pem;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{RootCertStore, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tracing::warn;
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::Error;

/// The files of one port.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct TlsFiles {
    pub(crate) cert: PathBuf,
    pub(crate) key: PathBuf,
    pub(crate) clients: Option<ClientFiles>,
}

/// How clients' certificates are verified.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ClientFiles {
    pub(crate) ca: PathBuf,
    pub(crate) crl: Option<PathBuf>,
    pub(crate) is_required: bool,
}

/// Answers handshakes with whatever was last loaded. Clones share that.
#[derive(Clone)]
pub(crate) struct Acceptor(Arc<Mutex<(TlsFiles, Arc<ServerConfig>)>>);

impl Acceptor {
    pub(crate) fn load(files: TlsFiles) -> Result<Self, Error> {
        let config = server_config(&files)?;
        Ok(Self(Arc::new(Mutex::new((files, config)))))
    }

    /// Reads `files`, or with none the same files again. If one is bad, nothing changes. No TLS
    /// session from before can be resumed, so none gets past a new revocation.
    pub(crate) fn reload(&self, files: Option<TlsFiles>) -> Result<(), Error> {
        let files = files.unwrap_or_else(|| self.0.lock().0.clone());
        let config = server_config(&files)?;
        *self.0.lock() = (files, config);
        Ok(())
    }

    /// A check of clients that is in force, and that `new` lacks.
    pub(crate) fn lock_missing_from(&self, new: &TlsFiles) -> Option<&'static str> {
        match (self.0.lock().0.clients.as_ref()?, &new.clients) {
            (_, None) => Some("client_ca"),
            (old, Some(new)) if old.crl.is_some() && new.crl.is_none() => Some("client_crl"),
            (old, Some(new)) if old.is_required && !new.is_required => {
                Some("the need for a client certificate")
            }
            _ => None,
        }
    }

    /// It has no timeout of its own.
    pub(crate) async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
    ) -> io::Result<TlsStream<S>> {
        let config = self.0.lock().1.clone();
        TlsAcceptor::from(config).accept(stream).await
    }
}

/// The common name of the client's verified certificate. The outer option is the certificate.
pub(crate) fn client_name<S>(stream: &TlsStream<S>) -> Option<Option<Arc<str>>> {
    let certificate = stream.get_ref().1.peer_certificates()?.first()?;
    Some(X509Certificate::from_der(certificate).ok().and_then(|(_, parsed)| {
        let name = parsed.subject().iter_common_name().next()?.as_str().ok()?;
        (!name.is_empty() && !name.contains('\0')).then(|| name.into())
    }))
}

pub(crate) fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds anywhere")]
    Arc::new(rustls::crypto::ring::default_provider())
}

pub(crate) fn server_config(files: &TlsFiles) -> Result<Arc<ServerConfig>, Error> {
    let identity = SingleCertAndKey::from(identity(&files.cert, &files.key)?);
    let verifier = files.clients.as_ref().map(client_verifier).transpose()?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring has them all")
        .with_client_cert_verifier(verifier.unwrap_or_else(WebPkiClientVerifier::no_client_auth))
        .with_cert_resolver(Arc::new(identity));
    Ok(Arc::new(config))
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

fn client_verifier(files: &ClientFiles) -> Result<Arc<dyn ClientCertVerifier>, Error> {
    let mut roots = RootCertStore::empty();
    pem::add_authorities(&mut roots, &files.ca)?;
    let mut verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
    if let Some(path) = &files.crl {
        verifier = verifier.with_crls(pem::revocations(path)?).only_check_end_entity_revocation();
    }
    if !files.is_required {
        verifier = verifier.allow_unauthenticated();
    }
    verifier.build().map_err(|cause| Error::file(files.crl.as_ref().unwrap_or(&files.ca), cause))
}

/// Why a handshake failed, in an operator's words where rustls has none.
pub(crate) fn explain(failure: &io::Error) -> String {
    match failure.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType)) => {
            "the client does not speak TLS, and this port does".into()
        }
        // The cause comes from another crate, of which rustls passes on no more than the text.
        Some(cause) if cause.to_string().contains("UnsupportedCertVersion") => {
            "the client's certificate is X.509 version 1; issue it again with an extension, which \
             makes it version 3"
                .into()
        }
        _ => failure.to_string(),
    }
}
