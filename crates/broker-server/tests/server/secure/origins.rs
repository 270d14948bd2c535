//! Web pages and reverse proxies in front of a WebSocket listener.

use std::io::Read;
use std::net::TcpStream;

use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::http::HeaderName;
use tokio_tungstenite::tungstenite::{self, HandshakeError, Message, WebSocket};

use super::authority::Authority;
use super::default::OPEN;
use super::tls::{BY_CERTIFICATE, TLS};
use super::*;
use crate::packets::{PINGREQ, PINGRESP, dial};

const WS: &str = "[[listener]]\nurl = 'ws://127.0.0.1:0'\n";
const APP_ONLY: &str = "origins = ['https://app.example']\n";
const APP: &str = "origin=https://app.example";
const OTHER: &str = "origin=https://other-site.example";

/// CONNACK's return code for a client that is not authorized.
const REFUSED: u16 = 5;

/// The connection, or the HTTP status or the return code of its refusal. `headers` are `NAME=VALUE`.
fn enter<S: Read + Write>(
    stream: S,
    headers: &str,
    user: Option<&str>,
) -> Result<WebSocket<S>, u16> {
    let mut request = "ws://127.0.0.1:9001/".into_client_request().unwrap();
    for (name, value) in headers.split_whitespace().filter_map(|pair| pair.split_once('=')) {
        request.headers_mut().insert(name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
    }
    let mut socket = match tungstenite::client(request, stream) {
        Ok((socket, _)) => socket,
        Err(HandshakeError::Failure(tungstenite::Error::Http(reply))) => {
            return Err(reply.status().as_u16());
        }
        Err(other) => panic!("the handshake broke off: {other}"),
    };
    let login = Login::clean(Version::V3_1_1, "");
    socket.send(user.map_or(login.clone(), |user| signed(login, user)).bytes().into()).unwrap();
    match socket.read().unwrap().into_data()[3] {
        0 => Ok(socket),
        code => Err(code.into()),
    }
}

fn refusal(site: &Site, headers: &str, user: Option<&str>) -> Option<u16> {
    enter(dial(site.address), headers, user).err()
}

fn is_connected(socket: &mut WebSocket<TcpStream>) -> bool {
    let _ = socket.send(Message::binary(PINGREQ));
    socket.read().is_ok_and(|reply| reply.into_data() == PINGRESP)
}

#[test]
fn another_sites_page_a_rebound_name_and_a_proxy_are_not_this_machine() {
    let mut site = Site::start(Folder::new(), &[WS]);
    for (headers, expected) in [
        (OTHER, Some(REFUSED)),
        ("origin=null", Some(REFUSED)),
        ("host=rebound.example:9001 origin=http://rebound.example:9001", Some(REFUSED)),
        ("x-forwarded-for=192.0.2.7", Some(REFUSED)),
        ("forwarded=for=192.0.2.7 origin=http://localhost:3000", Some(REFUSED)),
        ("host=broker.example", Some(REFUSED)),
        ("", None),
        ("origin=http://localhost:3000 user-agent=Mozilla/5.0", None),
        ("origin=https://127.0.0.1:9001", None),
    ] {
        assert_eq!(refusal(&site, headers, None), expected, "{headers}");
    }
    assert_eq!(refusal(&site, OTHER, Some("unverified")), Some(REFUSED));
    assert!(site.server.stderr.wait_for("refusing a login").contains("listener's origins"));
}

#[test]
fn another_sites_page_gets_in_with_a_password_or_to_an_open_broker_until_that_closes() {
    let guarded = Site::start(with_users(&["alice"]), &[PASSWORDS, WS]);
    assert_eq!(refusal(&guarded, OTHER, Some("alice")), None);
    assert_eq!(refusal(&guarded, OTHER, None), Some(REFUSED));

    let mut open = Site::start(Folder::new(), &[OPEN, WS]);
    let mut clients = [OTHER, ""].map(|headers| enter(dial(open.address), headers, None).unwrap());
    open.edit("broker.toml", OPEN, "");
    open.reload();
    assert_eq!(clients.each_mut().map(is_connected), [false, true]);
}

#[test]
fn origins_let_their_pages_in_as_programs_and_keep_all_other_pages_out() {
    let closed = Site::start(Folder::new(), &[WS, APP_ONLY]);
    assert_eq!(refusal(&closed, APP, None), None);
    assert_eq!(refusal(&closed, &format!("{APP} x-real-ip=192.0.2.7"), None), Some(REFUSED));

    let mut open = Site::start(with_users(&["alice"]), &[PASSWORDS, OPEN, WS, APP_ONLY]);
    let library = "host=broker.example:9001 origin=http://broker.example:9001";
    let rebound = format!("{library} user-agent=Mozilla/5.0");
    for (headers, expected) in
        [(OTHER, Some(403)), (&rebound, Some(403)), (APP, None), (library, None), ("", None)]
    {
        for user in [None, Some("alice")] {
            assert_eq!(refusal(&open, headers, user), expected, "{headers}");
        }
    }
    open.server.stderr.wait_for("\"https://other-site.example\", is not among");
}

#[test]
fn a_reload_changes_origins_for_connected_pages_and_cannot_drop_them() {
    let mut site = Site::start(with_users(&["alice"]), &[PASSWORDS, WS]);
    let mut pages =
        [APP, OTHER].map(|page| enter(dial(site.address), page, Some("alice")).unwrap());
    site.folder.write("broker.toml", [PASSWORDS, WS, APP_ONLY].concat());
    site.reload();
    assert_eq!(pages.each_mut().map(is_connected), [true, false]);

    site.edit("broker.toml", APP_ONLY, "");
    assert!(site.fail_to_reload().contains("they drop origins"));
    assert_eq!(refusal(&site, OTHER, Some("alice")), Some(403));
}

#[test]
fn another_sites_page_never_gets_in_on_the_browsers_certificate_alone() {
    let (wss, authority) = (TLS.replace("tls:", "wss:"), Authority::new("first"));
    let browser = authority.client(Some(&authority.issue("alice")));
    let own = "host=broker.example:8884 origin=https://broker.example user-agent=Mozilla/5.0";
    for (auth, keys, headers, user, expected) in [
        ("", BY_CERTIFICATE, OTHER, None, Some(REFUSED)),
        ("", "client_ca = 'ca.pem'", OTHER, Some("alice"), Some(REFUSED)),
        (OPEN, BY_CERTIFICATE, OTHER, None, Some(REFUSED)),
        (PASSWORDS, BY_CERTIFICATE, OTHER, Some("alice"), Some(4)),
        (PASSWORDS, BY_CERTIFICATE, OTHER, Some("bob"), None),
        (PASSWORDS, BY_CERTIFICATE, own, None, None),
        (PASSWORDS, &[BY_CERTIFICATE, APP_ONLY].concat(), APP, None, None),
    ] {
        let folder = with_users(&["bob"]);
        authority.equip(&folder);
        let site = Site::start(folder, &[auth, &wss, keys]);
        let found = enter(browser(dial(site.address)), headers, user).err();
        assert_eq!(found, expected, "{auth} {keys} {headers} {user:?}");
    }
}

#[test]
fn origins_that_could_not_work_stop_the_start() {
    for (listener, origins, cause) in [
        (WS, "['app.example']", "SCHEME://HOST[:PORT]"),
        (WS, "['null']", "any site's page can have that origin"),
        (TCP, "['https://app.example']", "origins needs a ws:// or wss:// URL"),
    ] {
        let folder = Folder::with("broker.toml", format!("{listener}origins = {origins}"));
        folder.run(&format!("check {START}")).failed_with(&["broker.toml:", cause]);
    }
}
