//! `tls://` and `wss://`, and clients' certificates.

use std::io::{self, Read};

use tokio_tungstenite::tungstenite;

use super::authority::{Authority, TlsStream};
use super::*;
use crate::packets::{self, CONNACK, Client, PINGREQ, PINGRESP, dial};

pub(crate) const TLS: &str =
    "[[listener]]\nurl = 'tls://127.0.0.1:0'\ncert = 'server.pem'\nkey = 'server.key'\n";
pub(super) const BY_CERTIFICATE: &str = "client_ca = 'ca.pem'\ncert_as_user = true\n";

fn start(folder: Folder, settings: &[&str]) -> (Site, Authority) {
    let authority = Authority::new("first");
    authority.equip(&folder);
    folder.write("crl.pem", authority.revoke(&[]));
    (Site::start(folder, settings), authority)
}

pub(super) fn exchange(stream: &mut TlsStream, bytes: &[u8], length: usize) -> io::Result<Vec<u8>> {
    let mut reply = vec![0; length];
    stream.write_all(bytes)?;
    stream.read_exact(&mut reply).map(|()| reply)
}

fn anonymous(client_id: &str) -> Login {
    Login::clean(Version::V3_1_1, client_id)
}

/// CONNACK's return code.
pub(super) fn log_in(stream: &mut TlsStream, login: &Login) -> io::Result<u8> {
    exchange(stream, &login.bytes(), CONNACK.len()).map(|connack| connack[3])
}

/// Checks who the client counts as, by the one topic that the ACL lets it publish to.
#[track_caller]
fn assert_user(site: &Site, stream: &mut TlsStream, user: &str) {
    let mut watcher = site.connect("watcher").subscribed("#", QoS::AtMostOnce);
    for topic in ["alice", "bob", "nobody"] {
        exchange(stream, &packets::publish(topic, b""), 0).unwrap();
    }
    assert_eq!(watcher.receive().topic, user);
}

#[test]
fn a_large_message_goes_both_ways_to_a_client_that_reads_late() {
    let (site, authority) = start(Folder::new(), &[TLS]);
    let mut stream = authority.client(None)(dial(site.address));
    assert_eq!(log_in(&mut stream, &anonymous("ship")).unwrap(), 0);
    exchange(&mut stream, &packets::subscribe("t"), packets::SUBACK.len()).unwrap();
    let packet =
        packets::publish("t", &Vec::from_iter((0..6 << 20).map(|at: u32| (at % 251) as u8)));
    assert!(exchange(&mut stream, &packet, packet.len()).unwrap() == packet);
}

#[test]
fn a_proxy_header_tls_and_websocket_stack_up() {
    let listener = TLS.replace("tls:", "wss:") + "proxy_protocol = true\n";
    let (mut site, authority) = start(with_users(&["alice"]), &[PASSWORDS, &listener]);
    let mut socket = dial(site.address);
    socket
        .write_all(b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x07\xc0\0\x02\x09\0\x50\x01\xbb")
        .unwrap();
    let (mut browser, _) =
        tungstenite::client("wss://127.0.0.1/", authority.client(None)(socket)).unwrap();
    browser.send(signed(anonymous("page"), "alice").bytes().into()).unwrap();
    assert_eq!(browser.read().unwrap().into_data(), CONNACK);
    site.server.stderr.wait_for("connected peer=192.0.2.7:80");
}

#[test]
fn a_client_that_stalls_or_speaks_no_tls_is_closed_and_the_log_says_why() {
    let (mut site, _) = start(Folder::new(), &["mqtt.connect_timeout = '500ms'\n", TLS]);
    for (opening, cause) in
        [(vec![0x16, 3, 1], "connect_timeout"), (packets::connect("ship"), "does not speak TLS")]
    {
        let mut client = Client(dial(site.address));
        client.send(&opening);
        let _ = client.0.read_to_end(&mut Vec::new());
        assert!(site.server.stderr.wait_for("TLS handshake failed").contains(cause));
    }
}

#[test]
fn a_required_certificate_must_come_from_the_authority_and_replaces_no_password() {
    let (site, authority) =
        start(with_users(&["alice"]), &[PASSWORDS, TLS, "client_ca = 'ca.pem'"]);
    let attempt =
        |identity, login| log_in(&mut authority.client(identity)(dial(site.address)), login);
    let (own, foreign) = (authority.issue("alice"), Authority::new("first").issue("alice"));
    let (with_password, without) = (signed(anonymous("ship"), "alice"), anonymous("ship"));
    assert!(attempt(None, &with_password).is_err());
    assert!(attempt(Some(&foreign), &with_password).is_err());
    assert_eq!(attempt(Some(&own), &without).unwrap(), 5);
    assert_eq!(attempt(Some(&own), &with_password).unwrap(), 0);
}

#[test]
fn the_certificate_names_the_user_and_a_name_without_one_counts_for_nobody() {
    let folder = Folder::with("acl", "topic write nobody\ntopic read #\npattern write %u\n");
    let (mut site, authority) =
        start(folder, &[ACL, TCP, TLS, BY_CERTIFICATE, "client_cert_optional = true"]);
    let tls = site.server.stderr.listening("tls");
    let bob = signed(anonymous("ship"), "bob");
    for (identity, user) in [(None, "nobody"), (Some(authority.issue("alice")), "alice")] {
        let mut stream = authority.client(identity.as_ref())(dial(tls));
        assert_eq!(log_in(&mut stream, &bob).unwrap(), 0);
        assert_user(&site, &mut stream, user);
    }
    assert!(!may_publish(&mut site.connect("alice"), "alice"));
    let mut nameless = authority.client(Some(&authority.issue("")))(dial(tls));
    assert_eq!(log_in(&mut nameless, &bob).unwrap(), 4);
}

#[test]
fn a_reload_renews_the_certificate_and_keeps_the_clients() {
    let (mut site, first) = start(Folder::new(), &[TLS]);
    let (second, address) = (Authority::new("second"), site.address);
    let is_trusted_by =
        |own: &Authority| log_in(&mut own.client(None)(dial(address)), &anonymous("")).is_ok();
    let mut early = first.client(None)(dial(address));
    log_in(&mut early, &anonymous("early")).unwrap();

    let renewed = second.issue("server");
    site.folder.write("server.pem", &renewed.cert);
    assert!(site.fail_to_reload().contains("server.key: this is not the key of"));
    assert!(is_trusted_by(&first));
    renewed.save(&site.folder, "server");
    site.reload();
    assert!(is_trusted_by(&second) && !is_trusted_by(&first));

    first.issue("server").save(&site.folder, "other");
    site.edit("broker.toml", "'server.", "'other.");
    site.reload();
    assert!(is_trusted_by(&first));
    assert_eq!(exchange(&mut early, PINGREQ, 2).unwrap(), PINGRESP);
}

#[test]
fn a_reload_renews_the_http_ports_certificate_and_token() {
    let (folder, token) = (Folder::new(), |letter: &str| letter.repeat(32));
    Authority::new("first").equip(&folder);
    folder.write("token", token("a"));
    let http = "http = { cert = 'server.pem', key = 'server.key', admin_token_file = 'token' }\n";
    folder.write("broker.toml", [http, TCP].concat());
    let mut server = folder.start("--config broker.toml --http 127.0.0.1:0");
    let address = server.stderr.listening("https");
    let (mut site, second) = (Site { server, folder, address }, Authority::new("second"));
    second.equip(&site.folder);
    site.folder.write("token", token("b"));
    site.reload();
    for (letter, status) in [("a", b"HTTP/1.1 401"), ("b", b"HTTP/1.1 200")] {
        let headers = format!("Host: {address}\r\nAuthorization: Bearer {}", token(letter));
        let request = format!("GET /metrics HTTP/1.1\r\n{headers}\r\n\r\n");
        let mut stream = second.client(None)(dial(address));
        assert_eq!(exchange(&mut stream, request.as_bytes(), status.len()).unwrap(), status);
    }
}

#[test]
fn a_revoked_certificate_cannot_come_back_by_resuming() {
    let (mut site, authority) =
        start(Folder::new(), &[TLS, BY_CERTIFICATE, "client_crl = 'crl.pem'"]);
    let [alice, bob] = ["alice", "bob"].map(|name| authority.client(Some(&authority.issue(name))));
    for kind in [rustls::HandshakeKind::Full, rustls::HandshakeKind::Resumed] {
        let mut stream = alice(dial(site.address));
        assert_eq!(log_in(&mut stream, &anonymous("ship")).unwrap(), 0);
        assert_eq!(stream.conn.handshake_kind(), Some(kind));
    }
    site.folder.write("crl.pem", authority.revoke(&["alice"]));
    site.reload();
    assert!(log_in(&mut alice(dial(site.address)), &anonymous("ship")).is_err());
    assert_eq!(log_in(&mut bob(dial(site.address)), &anonymous("other")).unwrap(), 0);
}

#[test]
fn a_file_that_cannot_serve_is_named_with_its_cause_and_no_key_is_quoted() {
    let (folder, authority) = (Folder::new(), Authority::new("first"));
    folder.write("broker.toml", [TLS, BY_CERTIFICATE].concat());
    let other = authority.issue("server");
    let secret = other.key.lines().nth(1).unwrap();
    for (file, text, cause) in [
        ("server.key", other.key.clone(), "not the key of the first certificate in server.pem"),
        ("server.key", other.cert.clone(), "it holds no PEM private key"),
        ("server.key", other.key.replace("PRIVATE", "ENCRYPTED PRIVATE"), "has a passphrase"),
        (
            "server.key",
            other.key.replacen('\n', "\nProc-Type: 4,ENCRYPTED\n", 1),
            "has a passphrase",
        ),
        ("server.key", other.key[..100].into(), "damaged or cut short"),
        ("server.key", other.key.replace(secret, ""), "the key is damaged"),
        ("server.pem", other.key.clone(), "it holds no PEM certificate"),
        ("server.pem", other.key.replace("PRIVATE KEY", "CERTIFICATE"), "certificate is damaged"),
        ("server.pem", "0\u{2}\0".into(), "it is binary"),
        ("ca.pem", String::new(), "it holds no PEM certificate"),
    ] {
        authority.equip(&folder);
        folder.write(file, text);
        let ended =
            folder.run(&format!("check {START}")).failed_with(&[&format!("{file}: "), cause]);
        assert!(!ended.stderr.contains(secret));
    }

    authority.equip(&folder);
    let joined = format!("\u{feff}{}Bag Attributes\n\u{feff}{}", other.key, other.cert);
    for file in ["server.pem", "server.key"] {
        folder.write(file, joined.replace('\n', " \r\n  "));
    }
    folder.run(&format!("check {START}")).succeeded();
}

#[test]
fn a_reload_can_add_checks_of_certificates_and_cannot_drop_them() {
    let (mut site, authority) = start(Folder::new(), &[TLS]);
    let (ca, crl) = ("client_ca = 'ca.pem'\n", "client_crl = 'crl.pem'\n");
    site.folder.write("crl.pem", authority.revoke(&["alice"]));
    site.folder.write("broker.toml", [TLS, ca, crl].concat());
    site.reload();
    for (keys, lock) in [
        (["", "", ""], "client_ca"),
        ([ca, "", ""], "client_crl"),
        ([ca, crl, "client_cert_optional = true"], "the need for a client certificate"),
    ] {
        site.folder.write("broker.toml", TLS.to_owned() + &keys.concat());
        assert!(site.fail_to_reload().contains(&format!("they drop {lock}")));
        let gets_in = |name: Option<&str>| {
            let client = authority.client(name.map(|name| authority.issue(name)).as_ref());
            log_in(&mut client(dial(site.address)), &anonymous("ship")).is_ok()
        };
        assert_eq!([None, Some("alice"), Some("bob")].map(gets_in), [false, false, true]);
    }
}

#[test]
fn admin_knows_its_broker_by_a_version_1_certificate() {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use rustls::pki_types::{CertificateDer, pem::PemObject};

    let (folder, authority) = (Folder::new(), Authority::new("first"));
    let mut identity = authority.issue("server");
    let mut der = CertificateDer::from_pem_slice(identity.cert.as_bytes()).unwrap().to_vec();
    let version = der.windows(5).position(|window| window == [0xa0, 3, 2, 1, 2]).unwrap() + 4;
    der[version] = 0;
    let body = BASE64_STANDARD.encode(der);
    identity.cert = format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n");
    identity.save(&folder, "server");
    folder.write(
        "broker.toml",
        ["http = { cert = 'server.pem', key = 'server.key' }\n", TCP].concat(),
    );
    let mut server = folder.start("--config broker.toml --http 127.0.0.1:0");
    let admin =
        format!("admin clients --config broker.toml --server {}", server.stderr.listening("https"));
    folder.run(&admin).succeeded();
    authority.equip(&folder);
    folder.run(&admin).failed_with(&["is not the cert in [http]"]);
}
