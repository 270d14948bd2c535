//! TLS between nodes. The dialling node has no client certificate: it authenticates with the
//! cluster's secret.

use std::path::Path;

use broker_cluster::Tls;
use broker_runtime::tls::{self, TlsFiles, pem};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::{ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, RootCertStore};
use tracing::warn;

use crate::Error;

/// Only `ca` is trusted. `address` is this node's own, as the others dial it.
pub(super) fn load(cert: &Path, key: &Path, ca: &Path, address: &str) -> Result<Tls, Error> {
    let files = TlsFiles { cert: cert.into(), key: key.into(), ..TlsFiles::default() };
    let server = tls::server_config(&files)?;
    let mut roots = RootCertStore::empty();
    pem::add_authorities(&mut roots, ca)?;
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), tls::provider());
    let verifier = verifier.build().map_err(|cause| Error::file(ca, cause))?;
    check_certificate(&verifier, cert, address)?;
    let client = ClientConfig::builder_with_provider(tls::provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("ring has TLS 1.3")
        .with_webpki_verifier(verifier)
        .with_no_client_auth();
    Ok(Tls::new(server, client.into()))
}

/// Verifies this node's certificate as the others will, since a fault would show only in their logs.
fn check_certificate(
    verifier: &WebPkiServerVerifier,
    cert: &Path,
    address: &str,
) -> Result<(), Error> {
    let chain = pem::certificates(cert)?;
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host.trim_matches(['[', ']']));
    let name = ServerName::try_from(host).map_err(|cause| Error::file(cert, cause))?;
    let Err(rustls::Error::InvalidCertificate(fault)) =
        verifier.verify_server_cert(&chain[0], &chain[1..], &name, &[], UnixTime::now())
    else {
        return Ok(());
    };
    let cause = match fault {
        // The clock may not have been set yet, which must not keep the node from starting.
        CertificateError::ExpiredContext { .. } | CertificateError::NotValidYetContext { .. } => {
            warn!(?cert, %fault, "other nodes will refuse this one's certificate");
            return Ok(());
        }
        CertificateError::UnknownIssuer => "it is not signed by the cluster's ca".into(),
        CertificateError::NotValidForNameContext { .. } => {
            format!("it lacks {host}, this node's host in peers, as a subjectAltName")
        }
        other => format!(
            "other nodes would refuse it ({other}); it must be of X.509 version 3, with {host} as a \
             subjectAltName, and not an authority's own"
        ),
    };
    Err(Error::file(cert, cause))
}
