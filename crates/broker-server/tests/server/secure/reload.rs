//! SIGHUP, with clients connected.

use super::*;

#[test]
fn a_removed_user_and_a_changed_password_are_disconnected_and_nobody_else() {
    let mut site = Site::start(with_users(&["alice", "bob", "carol"]), &[PASSWORDS, TCP]);
    let [mut alice, bob, carol] = ["alice", "bob", "carol"].map(|user| site.connect(user));
    passwd(&site.folder, "--delete passwords bob", "").succeeded();
    passwd(&site.folder, "passwords carol", "changed").succeeded();
    passwd(&site.folder, "passwords dave", password("dave")).succeeded();
    site.reload();

    [bob, carol].into_iter().for_each(assert_thrown_out);
    alice.ping();
    for user in ["bob", "carol"] {
        let login = signed(Login::clean(Version::V5, user), user);
        assert_refused(&login, site.address, ReasonCode::BAD_USER_NAME_OR_PASSWORD);
    }
    Login::clean(Version::V5, "carol").as_user("carol", "changed").open(site.address);
    site.connect("dave");
}

#[test]
fn a_revoked_read_stops_at_once_also_for_what_is_queued() {
    let mut site = Site::with_acl("user alice\ntopic #\nuser bob\ntopic read a\ntopic read b\n");
    let away = signed(Login::persistent(Version::V5, "away"), "bob");
    away.open(site.address).subscribed("#", QoS::AtLeastOnce).disconnect();
    let (mut alice, mut bob) =
        (site.connect("alice"), site.connect("bob").subscribed("#", QoS::AtMostOnce));
    alice.publish(&message("a"));
    assert_eq!(bob.receive().topic, "a");

    site.edit("acl", "topic read a\n", "");
    site.reload();
    ["a", "b"].into_iter().for_each(|topic| alice.publish(&message(topic)));
    assert_eq!(bob.receive().topic, "b");
    assert_eq!(away.resume(site.address).receive().topic, "b");
}

#[test]
fn a_bad_file_leaves_the_old_rules_in_force_and_says_so() {
    let mut site = Site::with_acl("user alice\ntopic a\n");
    let mut alice = site.connect("alice");
    site.folder.write("acl", "user alice\ntopic b\ntopik c\n");
    assert!(site.fail_to_reload().contains("acl:3: a line starts with"));
    assert!(may_publish(&mut alice, "a") && !may_publish(&mut alice, "b"));

    site.edit("acl", "topik", "topic");
    fs::rename(site.folder.path("passwords"), site.folder.path("moved")).unwrap();
    assert!(site.fail_to_reload().contains("passwords: No such file"));
    site.connect("bob");

    // The files that the old settings name are still read.
    fs::rename(site.folder.path("moved"), site.folder.path("passwords")).unwrap();
    site.edit("broker.toml", "acl_file", "acl_flie");
    assert!(site.fail_to_reload().contains("broker.toml:2: auth.acl_flie: unknown key"));
    assert!(!may_publish(&mut alice, "a") && may_publish(&mut alice, "b"));
}

#[test]
fn locking_an_open_broker_disconnects_names_that_were_taken_on_trust() {
    let mut site = Site::start(with_users(&["alice"]), &[TCP]);
    let trusted = Login::clean(Version::V5, "ship").as_user("alice", "guess").open(site.address);
    site.folder.write("broker.toml", [PASSWORDS, "auth.allow_anonymous = true\n", TCP].concat());
    site.reload();
    assert_thrown_out(trusted);

    let (anonymous, mut alice) =
        (Login::clean(Version::V5, "ship").open(site.address), site.connect("alice"));
    site.edit("broker.toml", "true", "false");
    site.reload();
    assert_thrown_out(anonymous);
    alice.ping();
}

#[test]
fn settings_that_were_cut_short_do_not_unlock_the_broker() {
    let mut site = Site::with_acl("user alice\ntopic a\n");
    for settings in ["", PASSWORDS, ACL] {
        site.folder.write("broker.toml", settings);
        assert!(site.fail_to_reload().contains("only a restart may do"));
        assert_refused(
            &Login::clean(Version::V5, "ship"),
            site.address,
            ReasonCode::NOT_AUTHORIZED,
        );
    }
    assert!(!may_publish(&mut site.connect("alice"), "b"));
}

#[test]
fn settings_that_need_a_restart_are_named() {
    let mut site = Site::start(Folder::new(), &[TCP]);
    site.folder
        .write("broker.toml", ["mqtt.max_inflight = 9\n", TCP, "proxy_protocol = true"].concat());
    site.server.signal(Signal::HUP);
    let line = site.server.stderr.wait_for("only at a restart");
    assert!(line.contains("mqtt.max_inflight, listener tcp://127.0.0.1:0"), "{line}");
    Login::clean(Version::V5, "ship").open(site.address);
}

#[test]
fn anonymous_clients_are_let_in_by_a_key_that_says_so_and_not_by_one_that_is_gone() {
    let mut site = Site::start(Folder::new(), &["auth.allow_anonymous = false\n", TCP]);
    let login = Login::clean(Version::V5, "ship");
    site.folder.write("broker.toml", TCP);
    assert!(site.fail_to_reload().contains("they drop allow_anonymous = false"));
    assert_refused(&login, site.address, ReasonCode::NOT_AUTHORIZED);
    site.folder.write("broker.toml", ["auth.allow_anonymous = true\n", TCP].concat());
    site.reload();
    login.open(site.address);
}
