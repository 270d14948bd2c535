//! A certificate authority for tests, and TLS clients that trust it.

use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer,
    DistinguishedName, DnType, IsCa, KeyIdMethod, KeyPair, RevokedCertParams, SerialNumber,
    date_time_ymd,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::process::Folder;

pub(crate) type TlsStream = StreamOwned<ClientConnection, TcpStream>;

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

/// In PEM.
pub(crate) struct Identity {
    pub(crate) cert: String,
    pub(crate) key: String,
}

impl Authority {
    pub(crate) fn new(name: &str) -> Self {
        let mut params = named(name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// An intermediate authority below this one.
    pub(crate) fn delegate(&self, name: &str) -> Self {
        let mut params = named(name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::signed_by(params, KeyPair::generate().unwrap(), &self.0).unwrap())
    }

    pub(crate) fn pem(&self) -> String {
        self.0.pem()
    }

    /// Writes `ca.pem`, and `server.pem` and `server.key`.
    pub(crate) fn equip(&self, folder: &Folder) {
        folder.write("ca.pem", self.0.pem());
        self.issue("server").save(folder, "server");
    }

    /// An empty name gives a certificate with no common name.
    pub(crate) fn issue(&self, name: &str) -> Identity {
        self.sign(&named(name))
    }

    /// A certificate that expires `lifetime` from now.
    pub(crate) fn issue_for(&self, name: &str, lifetime: Duration) -> Identity {
        let mut params = named(name);
        params.not_after = (SystemTime::now() + lifetime).into();
        self.sign(&params)
    }

    fn sign(&self, params: &CertificateParams) -> Identity {
        let key = KeyPair::generate().unwrap();
        Identity { cert: params.signed_by(&key, &self.0).unwrap().pem(), key: key.serialize_pem() }
    }

    pub(crate) fn revoke(&self, names: &[&str]) -> String {
        let revoked = names.iter().map(|name| RevokedCertParams {
            serial_number: serial(name),
            revocation_time: date_time_ymd(2020, 1, 1),
            reason_code: None,
            invalidity_date: None,
        });
        let list = CertificateRevocationListParams {
            this_update: date_time_ymd(2020, 1, 1),
            next_update: date_time_ymd(2120, 1, 1),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: revoked.collect(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        list.signed_by(&self.0).unwrap().pem().unwrap()
    }

    /// Its connections resume each other's sessions.
    pub(crate) fn client(
        &self,
        identity: Option<&Identity>,
    ) -> impl Fn(TcpStream) -> TlsStream + use<> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        #[allow(deprecated, reason = "it is the one provider that is built in")]
        let builder = ClientConfig::builder().with_root_certificates(roots);
        let config = Arc::new(match identity {
            None => builder.with_no_client_auth(),
            Some(Identity { cert, key }) => {
                let chain =
                    CertificateDer::pem_slice_iter(cert.as_bytes()).map(Result::unwrap).collect();
                let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap();
                builder.with_client_auth_cert(chain, key).unwrap()
            }
        });
        move |socket| {
            let name = "127.0.0.1".try_into().unwrap();
            StreamOwned::new(ClientConnection::new(config.clone(), name).unwrap(), socket)
        }
    }
}

impl Identity {
    /// Shows these authorities' certificates after its own.
    pub(crate) fn with_chain(mut self, authorities: &[&Authority]) -> Self {
        self.cert.extend(authorities.iter().map(|authority| authority.pem()));
        self
    }

    pub(crate) fn save(&self, folder: &Folder, name: &str) {
        folder.write(&format!("{name}.pem"), &self.cert);
        folder.write(&format!("{name}.key"), &self.key);
    }
}

fn named(name: &str) -> CertificateParams {
    let mut params = CertificateParams::new(["127.0.0.1".into()]).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "Fleet");
    if !name.is_empty() {
        params.distinguished_name.push(DnType::CommonName, name);
    }
    params.serial_number = Some(serial(name));
    params
}

fn serial(name: &str) -> SerialNumber {
    format!("1{name}").into_bytes().into()
}
