//! PEM files of certificates, keys and revocation lists. No error quotes a file's contents.

use std::fs;
use std::path::Path;

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};

use crate::{Error, text};

/// The certificates in a file: at least one.
pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    sections(path, &read(path)?, "certificate")
}

pub(super) fn revocations(
    path: &Path,
) -> Result<Vec<CertificateRevocationListDer<'static>>, Error> {
    sections(path, &read(path)?, "revocation list")
}

/// The first private key in a file.
pub fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, Error> {
    let text = read(path)?;
    // PKCS #8 marks encryption in its label, and the older formats in a header.
    if text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("Proc-Type: 4,ENCRYPTED") {
        let reason = "the key has a passphrase; `openssl pkey -in FILE -out NEW` removes it";
        return Err(Error::file(path, reason));
    }
    Ok(sections(path, &text, "private key")?.swap_remove(0))
}

/// Trusts every certificate in a file.
pub fn add_authorities(roots: &mut RootCertStore, path: &Path) -> Result<(), Error> {
    (certificates(path)?.into_iter()).try_for_each(|certificate| {
        roots.add(certificate).map_err(|_| Error::file(path, "a certificate is damaged"))
    })
}

/// Reads the file and trims each line, since the parser misses an indented section. Text between
/// sections may be in any encoding.
fn read(path: &Path) -> Result<String, Error> {
    let bytes = fs::read(path).map_err(|cause| Error::file(path, cause))?;
    let (pem, _) = text::decode_lossy(&bytes);
    Ok(pem.split(['\r', '\n']).flat_map(|line| [text::trim(line), "\n"]).collect())
}

/// Fails if there is none.
fn sections<T: PemObject>(path: &Path, text: &str, kind: &str) -> Result<Vec<T>, Error> {
    let reason = match T::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(found) if !found.is_empty() => return Ok(found),
        Ok(_) if text.contains('\0') => {
            format!("it holds no PEM {kind}: it is binary, as DER and PKCS #12 are")
        }
        Ok(_) => format!("it holds no PEM {kind}"),
        Err(_) => "its PEM is damaged or cut short".into(),
    };
    Err(Error::file(path, reason))
}
