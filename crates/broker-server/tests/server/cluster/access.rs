//! Logins, ACLs and the admin token, which the node that has the client checks.

use std::fs;
use std::io::Write;
use std::net::SocketAddr;
use std::process::Stdio;

use mqtt_codec::{QoS, ReasonCode, Version};
use rustix::process::Signal;

use super::Cluster;
use crate::http::client::{JSON, envelope};
use crate::http::{Server, wait_until};
use crate::mqtt::{Event, Login, Publication};
use crate::packets::dial;
use crate::process::Folder;
use crate::secure::authority::Authority;
use crate::secure::default::{BALANCED, ELSEWHERE, HERE, arrive};
use crate::secure::revocation::{enter, is_connected};
use crate::secure::tls::TLS;

fn set_password(folder: &Folder, password: &str) {
    let mut command = folder.command("passwd passwords alice --iterations 100");
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(password.as_bytes()).unwrap();
    assert!(child.wait().unwrap().success());
}

#[test]
fn every_node_enforces_passwords_and_acls_and_revokes_on_reload() {
    let cluster = Cluster::new("[auth]\npassword_file = 'passwords'\nacl_file = 'acl'");
    for folder in &cluster.folders {
        set_password(folder, "old");
        folder.write("acl", "user alice\ntopic open\n");
    }
    let mut cluster = cluster.started();
    let [leader, follower, _] = cluster.leader();
    for node in [follower, leader] {
        let mut stranger =
            Login::clean(Version::V5, "a").as_user("alice", "wrong").dial(cluster.mqtt(node));
        stranger.flush();
        assert!(matches!(stranger.next(), Event::Refused(_)));

        let mut alice =
            Login::clean(Version::V5, "a").as_user("alice", "old").open(cluster.mqtt(node));
        alice.publish(&Publication::new("open", "x", QoS::AtLeastOnce));
        alice.send(&Publication::new("shut", "x", QoS::AtLeastOnce).packet());
        alice.expect(Event::Refused(ReasonCode::NOT_AUTHORIZED));

        let http = &mut cluster.node(node).http;
        let headers = format!("{JSON}Authorization: Basic YWxpY2U6b2xk\r\n");
        http.request("POST /messages", &headers, envelope("open", 1)).acknowledged();
        http.request("POST /messages", &headers, envelope("shut", 1)).refused(403, "ACL");
        http.try_post("open", 1).unwrap().refused(401, "password");

        set_password(&cluster.folders[node], "new");
        cluster.node(node).process.signal(Signal::HUP);
        assert!(matches!(alice.next(), Event::Closed | Event::Disconnect(_)));
    }
}

#[test]
fn a_follower_with_a_token_relays_no_request_without_it() {
    let mut cluster = Cluster::new("").started();
    let [_, follower, _] = cluster.leader();
    cluster.nodes[follower] = None;
    cluster.settings = "[http]\nadmin_token_file = 'token'".into();
    cluster.folders[follower].write("token", super::SECRET);
    cluster.start(follower);
    wait_until(|| cluster.is_ready(follower));

    let http = &mut cluster.node(follower).http;
    let headers = format!("Host: localhost\r\nAuthorization: Bearer {}\r\n", super::SECRET);
    for route in ["sessions", "cluster"] {
        http.api("GET", route).refused(401, "admin token");
        http.request(&format!("GET /api/v1/{route}"), &headers, "").ok();
    }
}

impl Cluster {
    /// Restarts a node with `listeners` in its file, of which the first has TLS and the second not.
    /// Returns the address of the first.
    fn restart_with(&mut self, node: usize, listeners: &str) -> SocketAddr {
        self.nodes[node] = None;
        let folder = &self.folders[node];
        folder.write(
            "broker.toml",
            fs::read_to_string(folder.path("broker.toml")).unwrap() + listeners,
        );
        let mut process = folder.start("--config broker.toml --http 127.0.0.1:0");
        let tls = process.stderr.listening("tls");
        self.nodes[node] = Some(Server::of(process));
        wait_until(|| self.is_ready(node));
        tls
    }

    fn reload(&mut self, node: usize) {
        let process = &mut self.node(node).process;
        process.signal(Signal::HUP);
        process.stderr.wait_for("reloaded faults=0");
    }
}

#[test]
fn a_follower_keeps_other_machines_and_revoked_certificates_out() {
    let (mut cluster, authority) = (Cluster::new("").started(), Authority::new("root"));
    let [leader, follower, _] = cluster.leader();
    authority.equip(&cluster.folders[follower]);
    cluster.folders[follower].write("crl.pem", authority.revoke(&[]));
    let certified = "client_ca = 'ca.pem'\nclient_crl = 'crl.pem'\n";
    let open = "[auth]\nallow_anonymous = true\n";
    let tls = cluster.restart_with(follower, &[TLS, certified, BALANCED, open].concat());
    let balanced = cluster.mqtt(follower);

    let clients = ["alice", "bob"].map(|name| authority.client(Some(&authority.issue(name))));
    let mut streams = clients.each_ref().map(|client| client(dial(tls)));
    assert_eq!(streams.each_mut().map(enter), [true, true]);
    let [mut stranger, mut local] = [ELSEWHERE, HERE].map(|from| arrive(balanced, from).unwrap());

    let folder = &cluster.folders[follower];
    folder.write("crl.pem", authority.revoke(&["alice"]));
    folder.write(
        "broker.toml",
        fs::read_to_string(folder.path("broker.toml")).unwrap().replace(open, ""),
    );
    cluster.reload(follower);
    assert_eq!(streams.each_mut().map(is_connected), [false, true]);
    assert_eq!(clients.map(|client| enter(&mut client(dial(tls)))), [false, true]);
    stranger.expect(Event::Closed);
    local.ping();

    assert!(arrive(balanced, ELSEWHERE).is_none());
    for node in [follower, leader] {
        let line = cluster.node(node).process.stderr.wait_for("refusing a login peer=192.0.2.7");
        assert!(line.contains("--allow-anonymous"), "{line}");
    }
}
