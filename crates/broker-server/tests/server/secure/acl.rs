//! ACL files, on every way that a message can take.

use super::*;

const RULES: &str = "user alice\ntopic #\nuser bob\ntopic read open/#\npattern write own/%u\n";

#[test]
fn a_forbidden_publish_reaches_nobody_and_is_not_retained() {
    let site = Site::with_acl(RULES);
    let mut alice = site.connect("alice").subscribed("#", QoS::AtMostOnce);
    assert!(!may_publish(&mut site.connect("bob"), "own/alice"));
    let mut old = signed(Login::clean(Version::V3_1_1, "old"), "bob").open(site.address);
    old.publish(&message("open/1").retained());
    old.publish(&message("own/bob"));
    assert_eq!(alice.receive().topic, "own/bob");
    alice.subscribed("open/#", QoS::AtMostOnce).ping();
}

#[test]
fn live_retained_and_shared_deliveries_keep_to_what_may_be_read() {
    let site = Site::with_acl(RULES);
    let mut alice = site.connect("alice");
    for (filter, is_retained) in [("#", false), ("$share/g/#", false), ("#", true)] {
        let subscribe = || site.connect("bob").subscribed(filter, QoS::AtLeastOnce);
        let early = (!is_retained).then(subscribe);
        for topic in ["closed/1", "open/1"] {
            alice.publish(&Publication { retain: is_retained, ..message(topic) });
        }
        let mut bob = early.unwrap_or_else(subscribe);
        assert_eq!(bob.receive().topic, "open/1", "{filter}");
        bob.disconnect();
    }
}

#[test]
fn sys_is_read_only_by_a_rule_that_names_it() {
    let site = Site::with_acl("user alice\ntopic #\nuser bob\ntopic $SYS/#\n");
    let mut bob = site.connect("bob").subscribed("$SYS/broker/version", QoS::AtMostOnce);
    assert_eq!(bob.receive().topic, "$SYS/broker/version");
    assert!(!may_publish(&mut bob, "$SYS/broker/version"));
    site.connect("alice").subscribed("$SYS/#", QoS::AtMostOnce).ping();
}

#[test]
fn a_session_with_its_own_rules_collects_messages_after_a_restart() {
    let (site, bob) =
        (Site::with_acl(RULES), signed(Login::persistent(Version::V3_1_1, "b"), "bob"));
    bob.open(site.address).subscribed("#", QoS::AtLeastOnce).disconnect();
    let site = site.kill_and_restart();
    let mut alice = site.connect("alice");
    ["closed/1", "open/1"].into_iter().for_each(|topic| alice.publish(&message(topic)));
    assert_eq!(bob.resume(site.address).receive().topic, "open/1");
}

#[test]
fn a_will_on_a_forbidden_topic_is_never_delivered() {
    let mut site = Site::with_acl(RULES);
    let mut alice = site.connect("alice").subscribed("#", QoS::AtMostOnce);
    for (client_id, topic) in [("first", "open/will"), ("second", "own/bob")] {
        let login = Login::clean(Version::V3_1_1, client_id).with_will(message(topic));
        signed(login, "bob").dial(site.address).next();
        while !site.server.stderr.wait_for(client_id).contains("closed") {}
    }
    assert_eq!(alice.receive().topic, "own/bob");
}

#[test]
fn a_bad_file_stops_the_start_before_the_store_is_opened() {
    let folder = with_users(&["alice"]);
    folder.write("broker.toml", [PASSWORDS, ACL, TCP].concat());
    for command in ["", "check"].map(|word| format!("{word} {START}")) {
        folder.write("acl", "user alice\ntopic raed a\n");
        folder.run(&command).failed_with(&["acl:2: \"raed\" is not read"]);
        fs::remove_file(folder.path("acl")).unwrap();
        folder.run(&command).failed_with(&["acl: No such file"]);
    }
    assert!(!folder.path("data").exists());
}
