//! Clients whose certificates stop being good while they are connected.

use std::time::Duration;

use super::authority::{Authority, Identity, TlsStream};
use super::tls::{BY_CERTIFICATE, TLS, exchange, log_in};
use super::*;
use crate::packets::{PINGREQ, PINGRESP, dial};

const CRL: &str = "client_crl = 'crl.pem'\n";

/// A broker whose own certificate is from `root`, with these `client_ca` and `client_crl` files.
fn start(root: &Authority, authorities: &[&Authority], lists: &[String]) -> Site {
    let folder = Folder::new();
    root.equip(&folder);
    folder.write("ca.pem", String::from_iter(authorities.iter().map(|one| one.pem())));
    folder.write("crl.pem", lists.concat());
    Site::start(folder, &[TLS, BY_CERTIFICATE, CRL])
}

pub(crate) fn enter(stream: &mut TlsStream) -> bool {
    log_in(stream, &Login::clean(Version::V3_1_1, "")).is_ok_and(|code| code == 0)
}

pub(crate) fn is_connected(stream: &mut TlsStream) -> bool {
    exchange(stream, PINGREQ, PINGRESP.len()).is_ok_and(|reply| reply == PINGRESP)
}

/// Connects both clients, replaces `file` and reloads. The first must be out, and the second in.
#[track_caller]
fn assert_shut_out(mut site: Site, root: &Authority, clients: [Identity; 2], file: (&str, &str)) {
    let clients = clients.map(|identity| root.client(Some(&identity)));
    let mut streams = clients.each_ref().map(|client| client(dial(site.address)));
    assert_eq!(streams.each_mut().map(enter), [true, true]);
    site.folder.write(file.0, file.1);
    site.reload();
    assert_eq!(streams.each_mut().map(is_connected), [false, true], "those that were connected");
    let again = clients.map(|client| enter(&mut client(dial(site.address))));
    assert_eq!(again, [false, true], "those that come anew");
}

#[test]
fn a_revoked_client_is_disconnected_and_refused_whichever_list_names_it() {
    let root = Authority::new("root");
    let (old, new) = (root.revoke(&[]), root.revoke(&["alice"]));
    for lists in [new.clone(), old.clone() + &new] {
        let site = start(&root, &[&root], &[root.revoke(&[])]);
        let clients = ["alice", "bob"].map(|name| root.issue(name));
        assert_shut_out(site, &root, clients, ("crl.pem", &lists));
    }
}

#[test]
fn a_revoked_intermediate_takes_all_below_it_wherever_its_certificate_is() {
    let root = Authority::new("root");
    let [lost, kept] = ["lost", "kept"].map(|name| root.delegate(name));
    let below = lost.delegate("below");
    let lists = [&lost, &kept, &below].map(|authority| authority.revoke(&[]));
    let revoked = lists.concat() + &root.revoke(&["lost"]);
    for (authorities, alice) in [
        (&[&root][..], lost.issue("alice").with_chain(&[&lost])),
        (&[&root], below.issue("alice").with_chain(&[&below, &lost])),
        (&[&root, &lost], lost.issue("alice")),
        (&[&below, &lost, &root], below.issue("alice")),
    ] {
        // The root needs no list until it has something to revoke.
        let site = start(&root, authorities, &lists);
        let bob = kept.issue("bob").with_chain(&[&kept]);
        assert_shut_out(site, &root, [alice, bob], ("crl.pem", &revoked));
    }
}

#[test]
fn revoking_the_only_authority_lets_nobody_in() {
    let root = Authority::new("root");
    let only = root.delegate("only");
    let mut site = start(&root, &[&only], &[only.revoke(&[])]);
    let alice = root.client(Some(&only.issue("alice")));
    let mut stream = alice(dial(site.address));
    assert!(enter(&mut stream));
    site.folder.write("crl.pem", only.revoke(&[]) + &root.revoke(&["only"]));
    site.reload();
    assert!(!is_connected(&mut stream) && !enter(&mut alice(dial(site.address))));
}

#[test]
fn the_clients_of_an_authority_that_is_removed_are_disconnected() {
    let [root, gone] = ["root", "gone"].map(Authority::new);
    let site = start(&root, &[&root, &gone], &[root.revoke(&[]), gone.revoke(&[])]);
    assert_shut_out(site, &root, [gone.issue("alice"), root.issue("bob")], ("ca.pem", &root.pem()));
}

#[test]
fn a_client_with_no_certificate_is_disconnected_once_one_is_needed() {
    let (folder, root) = (Folder::new(), Authority::new("root"));
    root.equip(&folder);
    let mut site = Site::start(folder, &[TLS]);
    let mut stream = root.client(None)(dial(site.address));
    assert!(enter(&mut stream));
    site.folder.write("broker.toml", [TLS, "client_ca = 'ca.pem'"].concat());
    site.reload();
    assert!(!is_connected(&mut stream));
}

#[test]
fn a_certificate_that_is_revoked_between_the_handshake_and_connect_is_refused() {
    let root = Authority::new("root");
    let mut site = start(&root, &[&root], &[root.revoke(&[])]);
    let mut stream = root.client(Some(&root.issue("alice")))(dial(site.address));
    while stream.conn.is_handshaking() || stream.conn.wants_write() {
        stream.conn.complete_io(&mut stream.sock).unwrap();
    }
    site.folder.write("crl.pem", root.revoke(&["alice"]));
    site.reload();
    assert_eq!(log_in(&mut stream, &Login::clean(Version::V3_1_1, "ship")).unwrap(), 5);
}

#[test]
fn a_client_is_disconnected_when_its_certificate_expires_and_cannot_resume() {
    let root = Authority::new("root");
    let mut site = start(&root, &[&root], &[root.revoke(&[])]);
    let mut bob = root.client(Some(&root.issue("bob")))(dial(site.address));
    let alice = root.client(Some(&root.issue_for("alice", Duration::from_secs(4))));
    let mut stream = alice(dial(site.address));
    assert!(enter(&mut stream) && enter(&mut bob));

    assert!(site.server.stderr.wait_for("disconnecting a client").contains("has expired"));
    site.server.stderr.wait_for("the client's login is no longer valid");
    assert!(!is_connected(&mut stream) && is_connected(&mut bob));
    let mut again = alice(dial(site.address));
    assert!(!enter(&mut again));
    assert_eq!(again.conn.handshake_kind(), Some(rustls::HandshakeKind::Resumed));
}
