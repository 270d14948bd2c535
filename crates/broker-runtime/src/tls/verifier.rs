//! Decides whether a client's certificate is trusted.
//!
//! Rustls verifies the chain, but checks revocation only for the leaf, and only in its issuer's
//! first list. Here a certificate is revoked if *any* list names it, whether it is in the client's
//! chain or in `client_ca`, and so are all the certificates below it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, RootCertStore, SignatureScheme,
};
use x509_parser::prelude::{CertificateRevocationList, FromDer, X509Certificate, X509Version};

use super::{ClientFiles, pem, provider};
use crate::Error;

#[derive(Debug)]
pub(super) struct Verifier {
    chains: Arc<dyn ClientCertVerifier>,
    revoked: Revoked,
    pub(super) trust: Arc<Trust>,
}

/// All that a verdict depends on, besides the time and the revoked serial numbers. While it stays
/// the same, a connected client's signatures need not be verified again.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Trust {
    /// The certificates in `client_ca` that are not revoked.
    authorities: Vec<CertificateDer<'static>>,
    list_issuers: BTreeSet<Vec<u8>>,
}

/// Serial numbers, by the encoded name of their issuer.
#[derive(Debug, Default)]
struct Revoked(BTreeMap<Vec<u8>, HashSet<Vec<u8>>>);

impl Verifier {
    pub(super) fn load(files: &ClientFiles) -> Result<Self, Error> {
        let listed = pem::certificates(&files.ca)?;
        let (mut lists, mut revoked) = (Vec::new(), Revoked::default());
        if let Some(path) = &files.crl {
            lists = pem::revocations(path)?;
            lists.iter().try_for_each(|list| revoked.add(list, path))?;
        }
        let authorities = revoked
            .unrevoked(&listed)
            .ok_or_else(|| Error::file(&files.ca, "a certificate is damaged"))?;

        // Rustls needs a root. If every one is revoked, `check_revocation` refuses all clients.
        let mut roots = RootCertStore::empty();
        for authority in if authorities.is_empty() { &listed } else { &authorities } {
            let added = roots.add(authority.clone());
            added.map_err(|_| Error::file(&files.ca, "a certificate is damaged"))?;
        }
        let mut chains = WebPkiClientVerifier::builder_with_provider(roots.into(), provider())
            .with_crls(lists)
            .only_check_end_entity_revocation();
        if !files.is_required {
            chains = chains.allow_unauthenticated();
        }
        let chains = chains.build().map_err(|_| {
            let reason = "a revocation list is damaged, or is a delta or indirect list; give each \
                          authority's complete list";
            Error::file(files.crl.as_ref().unwrap_or(&files.ca), reason)
        })?;
        let list_issuers = revoked.0.keys().cloned().collect();
        Ok(Self { chains, revoked, trust: Arc::new(Trust { authorities, list_issuers }) })
    }

    /// Checks `chain` against the revocation lists, without verifying signatures.
    pub(super) fn check_revocation<'a>(
        &self,
        chain: impl IntoIterator<Item = &'a CertificateDer<'a>>,
    ) -> Result<(), rustls::Error> {
        let is_revoked = |der: &CertificateDer<'_>| {
            X509Certificate::from_der(der).is_ok_and(|(_, parsed)| self.revoked.has(&parsed))
        };
        let has_lists = !self.revoked.0.is_empty();
        if self.trust.authorities.is_empty() || (has_lists && chain.into_iter().any(is_revoked)) {
            return Err(CertificateError::Revoked.into());
        }
        Ok(())
    }
}

impl Revoked {
    fn add(&mut self, list: &CertificateRevocationListDer<'_>, path: &Path) -> Result<(), Error> {
        let (_, list) = CertificateRevocationList::from_der(list)
            .map_err(|_| Error::file(path, "a revocation list is damaged"))?;
        if list.version() != Some(X509Version::V2) {
            let reason = "a revocation list is of version 1; give `openssl ca` a crlnumber file in \
                          its settings, and it writes version 2";
            return Err(Error::file(path, reason));
        }
        let serials = list.iter_revoked_certificates().map(|entry| entry.raw_serial().to_vec());
        self.0.entry(list.issuer().as_raw().into()).or_default().extend(serials);
        Ok(())
    }

    /// A root is never revoked by its own list, where its serial number may well be a client's too.
    fn has(&self, certificate: &X509Certificate<'_>) -> bool {
        let serials = self.0.get(certificate.issuer().as_raw());
        certificate.subject().as_raw() != certificate.issuer().as_raw()
            && serials.is_some_and(|serials| serials.contains(certificate.raw_serial()))
    }

    /// The `authorities` that are neither revoked nor below one that is. None if one is damaged.
    fn unrevoked(
        &self,
        authorities: &[CertificateDer<'static>],
    ) -> Option<Vec<CertificateDer<'static>>> {
        let parse =
            |der| Some((der, X509Certificate::from_der(CertificateDer::as_ref(der)).ok()?.1));
        let all: Vec<_> = authorities.iter().map(parse).collect::<Option<_>>()?;
        let (mut revoked, mut kept): (Vec<_>, Vec<_>) =
            all.iter().partition(|(_, authority)| self.has(authority));
        while let Some((_, parent)) = revoked.pop() {
            let name = parent.subject().as_raw();
            // If the authority was reissued under the same name, the certificates below it stay valid.
            if kept.iter().all(|(_, other)| other.subject().as_raw() != name) {
                revoked.extend(kept.extract_if(.., |(_, child)| child.issuer().as_raw() == name));
            }
        }
        Some(kept.into_iter().map(|&(der, _)| CertificateDer::clone(der)).collect())
    }
}

impl ClientCertVerifier for Verifier {
    fn verify_client_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.check_revocation([end_entity].into_iter().chain(intermediates))?;
        self.chains.verify_client_cert(end_entity, intermediates, now)
    }

    fn client_auth_mandatory(&self) -> bool {
        self.chains.client_auth_mandatory()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.chains.root_hint_subjects()
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
