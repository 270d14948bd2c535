//! Certificate pinning: trusting exactly the certificate that the broker's settings name.
//!
//! That certificate is issued for the broker's public name, perhaps by a private authority, while
//! `admin --config` calls it on loopback. So only possession of the key is checked.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use broker_runtime::tls::pem;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{
    WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use x509_parser::prelude::{FromDer, X509Certificate};

/// Makes `config` accept the first certificate in the PEM file `cert`, and no other.
pub(super) fn trust_only(config: &mut ClientConfig, cert: &Path) -> anyhow::Result<()> {
    let path = cert.display();
    let cert = pem::certificates(cert)?.swap_remove(0);
    let (_, parsed) = X509Certificate::from_der(&cert)
        .ok()
        .with_context(|| format!("{path}: the first certificate is damaged"))?;
    let key = parsed.public_key().raw.to_vec().into();
    let algorithms = config.crypto_provider().signature_verification_algorithms;
    config.dangerous().set_certificate_verifier(Arc::new(Pinned { cert, key, algorithms }));
    Ok(())
}

#[derive(Debug)]
struct Pinned {
    cert: CertificateDer<'static>,
    /// The public key, kept apart since rustls cannot parse X.509 version 1. Only TLS 1.3 uses it,
    /// which the broker always offers.
    key: SubjectPublicKeyInfoDer<'static>,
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
        _cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature_with_raw_key(message, &self.key, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
