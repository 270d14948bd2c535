//! Who gets in while nothing verifies users. A PROXY header stands in for another machine.

use broker_server::auth::AuthSettings;
use broker_server::{Broker, ListenerSettings, MemoryPersistence, Settings};

use super::authority::Authority;
use super::tls::{TLS, log_in};
use super::*;
use crate::packets::dial;

pub(super) const OPEN: &str = "auth.allow_anonymous = true\n";
pub(crate) const BALANCED: &str =
    "[[listener]]\nurl = 'tcp://127.0.0.1:0'\nproxy_protocol = true\n";

pub(crate) const ELSEWHERE: &str = "TCP4 192.0.2.7 192.0.2.9 4000 1883";
pub(crate) const HERE: &str = "TCP4 127.0.0.1 127.0.0.1 4000 1883";

/// An anonymous MQTT 5 client behind this PROXY header, and whether it got in.
pub(crate) fn arrive(address: SocketAddr, header: &str) -> Option<Connection> {
    let mut connection = Login::clean(Version::V5, "").dial(address);
    write!(connection.stream, "PROXY {header}\r\n").unwrap();
    match connection.next() {
        Event::ConnAck { .. } => Some(connection),
        Event::Refused(ReasonCode::NOT_AUTHORIZED) => None,
        other => panic!("expected CONNACK, not {other:?}"),
    }
}

#[test]
fn only_this_machine_gets_in_and_the_log_says_how_to_open_the_broker() {
    let mut site = Site::start(Folder::new(), &[BALANCED]);
    for (header, gets_in) in [
        (ELSEWHERE, false),
        ("TCP6 2001:db8::7 ::1 4000 1883", false),
        ("TCP6 ::ffff:c000:207 ::1 4000 1883", false),
        ("UNKNOWN", false),
        (HERE, true),
        ("TCP6 ::1 ::1 4000 1883", true),
        ("TCP6 ::ffff:7f00:1 ::1 4000 1883", true),
    ] {
        assert_eq!(arrive(site.address, header).is_some(), gets_in, "{header}");
    }
    let line = site.server.stderr.wait_for("refusing a login peer=192.0.2.7");
    assert!(line.contains("--allow-anonymous or allow_anonymous = true"), "{line}");
}

#[test]
fn the_flag_and_the_key_each_open_it() {
    let folder = Folder::with("broker.toml", BALANCED);
    let mut server = folder.start(&format!("{START} --allow-anonymous"));
    let address = server.stderr.listening("tcp");
    let mut flagged = Site { server, folder, address };
    let mut stranger = arrive(address, ELSEWHERE).unwrap();
    flagged.reload();
    stranger.ping();

    assert!(arrive(Site::start(Folder::new(), &[OPEN, BALANCED]).address, ELSEWHERE).is_some());
}

#[test]
fn a_reload_that_closes_it_disconnects_other_machines_and_keeps_this_one() {
    let mut site = Site::start(Folder::new(), &[OPEN, BALANCED]);
    let [stranger, mut local] = [ELSEWHERE, HERE].map(|from| arrive(site.address, from).unwrap());
    site.edit("broker.toml", OPEN, "");
    site.reload();
    assert_thrown_out(stranger);
    local.ping();
    assert!(arrive(site.address, ELSEWHERE).is_none());
}

#[test]
fn the_library_follows_the_same_rule() {
    let broker = Broker::start(MemoryPersistence::new(), Settings::default()).unwrap();
    let mut balanced = ListenerSettings::default();
    balanced.proxy_protocol = true;
    let address = broker.listen_with("tcp://127.0.0.1:0", &balanced).unwrap();
    assert!(arrive(address, ELSEWHERE).is_none() && arrive(address, HERE).is_some());

    let mut open = AuthSettings::default();
    open.allow_anonymous = Some(true);
    broker.set_auth(&open).unwrap();
    let stranger = arrive(address, ELSEWHERE).unwrap();
    broker.set_auth(&AuthSettings::default()).unwrap();
    assert_thrown_out(stranger);
}

#[test]
fn a_verified_certificate_lets_another_machine_in_and_opens_nothing_for_others() {
    for naming in ["", "cert_as_user = true"] {
        let (folder, authority) = (Folder::new(), Authority::new("first"));
        authority.equip(&folder);
        let keys = "client_ca = 'ca.pem'\nclient_cert_optional = true\nproxy_protocol = true\n";
        let site = Site::start(folder, &[TLS, keys, naming]);
        for (identity, code) in [(Some(authority.issue("alice")), 0), (None, 5)] {
            let mut socket = dial(site.address);
            write!(socket, "PROXY {ELSEWHERE}\r\n").unwrap();
            let mut stream = authority.client(identity.as_ref())(socket);
            assert_eq!(log_in(&mut stream, &Login::clean(Version::V3_1_1, "a")).unwrap(), code);
        }
    }
}
