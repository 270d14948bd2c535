//! What one user can and cannot do to another, and the operator's commands for it.

use super::*;

/// With the HTTP port, and its address.
fn site_with_api(rules: &str) -> (Site, SocketAddr) {
    let folder = with_users(&["alice", "bob"]);
    folder.write("acl", rules);
    folder.write("broker.toml", [PASSWORDS, ACL, TCP].concat());
    let mut server = folder.start("--config broker.toml --http 127.0.0.1:0");
    let (address, api) = (server.stderr.listening("tcp"), server.stderr.listening("http"));
    (Site { server, folder, address }, api)
}

fn admin(site: &Site, api: SocketAddr, arguments: &str) -> Ended {
    site.folder.run(&format!("admin --server {api} {arguments}"))
}

#[test]
fn two_users_share_a_client_id_and_an_operator_must_say_whose_session_to_drop() {
    let (site, api) = site_with_api("pattern readwrite %u/#\n");
    let login = |user| signed(Login::persistent(Version::V5, "pump"), user);
    let mut clients = ["alice", "bob"]
        .map(|user| login(user).open(site.address).subscribed("#", QoS::AtLeastOnce));
    clients.iter_mut().for_each(Connection::ping);
    assert_eq!(admin(&site, api, "sessions --json").succeeded().stdout.lines().count(), 2);

    admin(&site, api, "sessions drop pump").failed_with(&["2 users have a session \"pump\""]);
    admin(&site, api, "sessions drop pump --user alice").succeeded();
    clients[1].ping();
    login("alice").open(site.address);
    login("bob").resume(site.address);
}

#[test]
fn the_backlogs_of_two_users_with_one_client_id_are_separate_series() {
    let (site, api) = site_with_api("pattern readwrite #\n");
    for user in ["alice", "bob"] {
        let login = signed(Login::persistent(Version::V5, "pump"), user);
        login.open(site.address).subscribed("a", QoS::AtLeastOnce).disconnect();
    }
    site.connect("alice").publish(&message("a"));
    let metrics = crate::packets::get(api, "/metrics");
    for user in ["alice", "bob"] {
        let series = format!(r#"backlog_messages{{kind="session",name="pump",user="{user}"}} 1"#);
        assert!(metrics.contains(&series), "{metrics}");
    }
}

#[test]
fn what_a_mistyped_acl_forbade_an_mqtt_3_client_is_replayed_once_the_acl_is_mended() {
    let (mut site, api) =
        site_with_api("user alice\ntopic plant/#\nuser bob\ntopic write plnat/#\n");
    let mut alice = site.connect("alice").subscribed("plant/#", QoS::AtLeastOnce);
    signed(Login::clean(Version::V3_1_1, "pump"), "bob")
        .open(site.address)
        .publish(&message("plant/1"));
    let listed = admin(&site, api, "dead-letters --json").succeeded().stdout;
    let letter: serde_json::Value = serde_json::from_str(&listed).unwrap();
    assert_eq!(letter["message"]["topic"]["name"], "plant/1");
    admin(&site, api, &format!("dead-letters replay {}", letter["id"]))
        .failed_with(&["still forbids"]);
    alice.ping();

    site.edit("acl", "plnat", "plant");
    site.reload();
    assert!(
        admin(&site, api, "dead-letters replay --forbidden")
            .succeeded()
            .stdout
            .contains("replayed: 1")
    );
    assert_eq!(alice.receive().topic, "plant/1");
    assert_eq!(admin(&site, api, "dead-letters --json").succeeded().stdout, "");
}

#[test]
fn a_session_on_everything_keeps_only_what_its_patterns_and_denials_let_it_read() {
    let (site, api) =
        site_with_api("user alice\ntopic #\npattern read dev/%u/#\npattern deny dev/+/secret\n");
    let bob = signed(Login::persistent(Version::V3_1_1, "b"), "bob");
    bob.open(site.address).subscribed("#", QoS::AtLeastOnce).disconnect();
    let mut alice = site.connect("alice");
    for topic in ["dev/alice/1", "dev/bob/secret", "dev/bob/1", "elsewhere"] {
        alice.publish(&message(topic));
    }
    let stats = admin(&site, api, "status --json").succeeded().stdout;
    assert_eq!(serde_json::from_str::<serde_json::Value>(&stats).unwrap()["messages_stored"], 1);
    let mut bob = bob.resume(site.address);
    assert_eq!(bob.receive().topic, "dev/bob/1");
    bob.ping();
}
