//! Logins, ACLs and the admin token, which the node that has the client checks.

use std::io::Write;
use std::process::Stdio;

use mqtt_codec::{QoS, ReasonCode, Version};
use rustix::process::Signal;

use super::Cluster;
use crate::http::client::{JSON, envelope};
use crate::mqtt::{Event, Login, Publication};
use crate::process::Folder;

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
    crate::http::wait_until(|| cluster.is_ready(follower));

    let http = &mut cluster.node(follower).http;
    let headers = format!("Host: localhost\r\nAuthorization: Bearer {}\r\n", super::SECRET);
    for route in ["sessions", "cluster"] {
        http.api("GET", route).refused(401, "admin token");
        http.request(&format!("GET /api/v1/{route}"), &headers, "").ok();
    }
}
