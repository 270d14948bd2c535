//! Knowing a broker by the very certificate that its own settings name.
//!
//! That certificate is made out to the broker's public name, perhaps by a private authority, while
//! `admin --config` calls it on loopback. Whoever proves that it holds the key is that broker.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};

/// Makes `config` accept the first certificate in the PEM file `cert`, and no other.
pub(super) fn trust_only(config: &mut ClientConfig, cert: &Path) -> anyhow::Result<()> {
    let read = || {
        let text = fs::read_to_string(cert)?;
        anyhow::Ok(CertificateDer::from_pem_slice(text.trim_start_matches('\u{feff}').as_bytes())?)
    };
    let cert = read().with_context(|| format!("cannot use the certificate {}", cert.display()))?;
    let algorithms = config.crypto_provider().signature_verification_algorithms;
    config.dangerous().set_certificate_verifier(Arc::new(Pinned { cert, algorithms }));
    Ok(())
}

#[derive(Debug)]
struct Pinned {
    cert: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp_response: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if *shown == self.cert {
            return Ok(ServerCertVerified::assertion());
        }
        let cause = "its certificate is not the cert in [http]; after a renewal, send it SIGHUP";
        Err(Error::General(cause.into()))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, cert, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, cert, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
