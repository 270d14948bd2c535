//! The certificates that a client presented in its TLS handshake, kept to be checked again.
//!
//! A handshake's verdict does not last: files are reloaded and certificates expire. A resumed
//! handshake even repeats an old verdict without looking at the certificate.

use std::sync::Arc;

use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::acceptor::{Acceptor, describe};
use super::verifier::{Trust, Verifier};

pub(crate) struct TlsClient {
    acceptor: Acceptor,
    /// The client's own certificate comes first. Empty if it showed none.
    chain: Vec<CertificateDer<'static>>,
    verified: Mutex<Verified>,
}

/// The trust settings under which the chain's signatures and dates last passed verification.
struct Verified {
    trust: Option<Arc<Trust>>,
    /// The Unix time after which that verification lapses.
    until_secs: u64,
}

impl TlsClient {
    /// `verifier` is the one that the handshake used.
    pub(super) fn new(
        acceptor: Acceptor,
        chain: Vec<CertificateDer<'static>>,
        verifier: Option<&Verifier>,
    ) -> Self {
        let trust = verifier.map(|verifier| verifier.trust.clone());
        let verified = Verified { trust, until_secs: first_expiry_secs(&chain, 0) };
        Self { acceptor, chain, verified: Mutex::new(verified) }
    }

    pub(crate) fn has_certificate(&self) -> bool {
        !self.chain.is_empty()
    }

    /// Whether the listener lets nobody in without a certificate.
    pub(crate) fn needs_certificate(&self) -> bool {
        self.acceptor.verifier().is_some_and(|verifier| verifier.client_auth_mandatory())
    }

    pub(crate) fn common_name(&self) -> Option<Arc<str>> {
        let (_, certificate) = X509Certificate::from_der(self.chain.first()?).ok()?;
        let name = certificate.subject().iter_common_name().next()?.as_str().ok()?;
        (!name.is_empty() && !name.contains('\0')).then(|| name.into())
    }

    /// The Unix time after which the client must be checked again.
    pub(crate) fn valid_until_secs(&self) -> u64 {
        self.verified.lock().until_secs
    }

    /// Fails, with the reason, if a new handshake would fail now under the files that are in force.
    pub(crate) fn check(&self) -> Result<(), String> {
        self.verify().map_err(|fault| describe(&fault))
    }

    fn verify(&self) -> Result<(), rustls::Error> {
        let Some(verifier) = self.acceptor.verifier() else { return Ok(()) };
        let Some((leaf, intermediates)) = self.chain.split_first() else {
            let is_required = verifier.client_auth_mandatory();
            return if is_required { Err(rustls::Error::NoCertificatesPresented) } else { Ok(()) };
        };
        let (mut verified, now) = (self.verified.lock(), UnixTime::now());
        if verified.trust.as_ref() == Some(&verifier.trust) && now.as_secs() <= verified.until_secs
        {
            return verifier.check_revocation(&self.chain);
        }
        verifier.verify_client_cert(leaf, intermediates, now)?;
        // The client may also have sent an expired certificate that its chain does not need.
        let until_secs = first_expiry_secs(&self.chain, now.as_secs());
        *verified = Verified { trust: Some(verifier.trust.clone()), until_secs };
        Ok(())
    }
}

/// The earliest `notAfter` in `chain` that is not before `from_secs`.
fn first_expiry_secs(chain: &[CertificateDer<'_>], from_secs: u64) -> u64 {
    (chain.iter().filter_map(|der| X509Certificate::from_der(der).ok()))
        .map(|(_, parsed)| u64::try_from(parsed.validity().not_after.timestamp()).unwrap_or(0))
        .filter(|expiry| *expiry >= from_secs)
        .min()
        .unwrap_or(u64::MAX)
}
