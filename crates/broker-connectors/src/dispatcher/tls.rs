//! The certificate authorities that a dispatcher trusts.

use std::path::Path;

use broker_runtime::tls::{pem, provider};
use rustls::{ClientConfig, RootCertStore};

/// Trusts the system's authorities and those in the PEM file `ca`, or none for plain HTTP.
pub fn client_config(is_tls: bool, ca: Option<&Path>) -> Result<ClientConfig, String> {
    let mut roots = RootCertStore::empty();
    if is_tls {
        if let Some(path) = ca {
            pem::add_authorities(&mut roots, path)
                .map_err(|cause| format!("cannot use the ca file {cause}"))?;
        }
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        if roots.is_empty() {
            return Err("this system trusts no certificate authority; name one with ca".into());
        }
    } else if ca.is_some() {
        return Err("it has a ca file, but its URL is not https://".into());
    }
    let versions =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    Ok(versions.expect("ring has them all").with_root_certificates(roots).with_no_client_auth())
}
