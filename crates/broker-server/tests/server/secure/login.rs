//! Who gets in, and as whom.

use super::*;
use crate::mqtt::VERSIONS;
use crate::packets::{CONNACK, Client, PINGREQ, PINGRESP, dial};

#[test]
fn only_the_right_password_gets_in_and_no_log_line_holds_one() {
    let site = Site::start(with_users(&["alice"]), &[PASSWORDS, "log.level = 'protocol'\n", TCP]);
    for version in VERSIONS {
        let (login, wrong) = (Login::clean(version, "ship"), ReasonCode::BAD_USER_NAME_OR_PASSWORD);
        signed(login.clone(), "alice").open(site.address).disconnect();
        assert_refused(&login.clone().as_user("alice", "hunter2"), site.address, wrong);
        assert_refused(&login.clone().as_user("alice", ""), site.address, wrong);
        assert_refused(
            &login.clone().as_user("x\nforged", &password("alice")),
            site.address,
            wrong,
        );
        assert_refused(&login, site.address, ReasonCode::NOT_AUTHORIZED);
    }
    let hash = fs::read_to_string(site.folder.path("passwords")).unwrap();
    let checked = site.folder.run(&format!("check {START}")).succeeded();
    let said = [site.server.stop().stderr, checked.stdout, checked.stderr].concat();
    for secret in ["hunter2", "\nforged", hash.trim().rsplit('$').next().unwrap()] {
        assert!(!said.contains(secret), "{said}");
    }
}

#[test]
fn no_client_disturbs_or_reads_a_session_that_is_not_its_users() {
    let settings = [PASSWORDS, "auth.allow_anonymous = true\n", TCP];
    let site = Site::start(with_users(&["alice", "bob"]), &settings);
    let login = || Login::persistent(Version::V5, "ship");
    let mut alice = signed(login(), "alice").open(site.address).subscribed("a", QoS::AtLeastOnce);
    let guesser = login().as_user("alice", "guess");
    assert!(matches!(guesser.dial(site.address).next(), Event::Refused(_)));
    let mut namesakes = [signed(login(), "bob"), login()].map(|other| other.open(site.address));
    Login::clean(Version::V5, "visitor").open(site.address).publish(&message("a"));
    namesakes.iter_mut().for_each(Connection::ping);
    assert_eq!(alice.receive().topic, "a");
}

#[test]
fn what_follows_connect_counts_only_if_the_login_does() {
    let site = Site::start(with_users(&["alice", "bob"]), &[PASSWORDS, TCP]);
    let mut bob = site.connect("bob").subscribed("#", QoS::AtMostOnce);
    for (topic, password) in [("refused", "guess".into()), ("accepted", password("alice"))] {
        let mut hasty =
            Login::clean(Version::V5, "hasty").as_user("alice", &password).dial(site.address);
        hasty.send(&message(topic).packet());
        hasty.stream.shutdown(std::net::Shutdown::Write).unwrap();
        hasty.next();
    }
    assert_eq!(bob.receive().topic, "accepted");
}

#[test]
fn a_connect_may_come_a_byte_at_a_time_and_a_wrong_one_is_still_explained() {
    let site = Site::start(with_users(&["alice"]), &[PASSWORDS, TCP]);
    let mut bytes = signed(Login::clean(Version::V3_1_1, "ship"), "alice").bytes();
    let mut client = Client(dial(site.address));
    client.0.set_nodelay(true).unwrap();
    bytes.chunks(1).for_each(|byte| client.send(byte));
    client.expect(CONNACK);
    client.exchange(PINGREQ, PINGRESP);

    bytes[8] = 9;
    Client(dial(site.address)).exchange(&bytes, &[0x20, 2, 0, 1]);
    // A CONNECT that declares 2 MiB.
    let mut oversized = Client(dial(site.address));
    oversized.send(&[0x10, 0x80, 0x80, 0x80, 1]);
    oversized.expect_close();
}

#[test]
fn a_crowd_that_logs_in_at_once_all_gets_through() {
    let folder = Folder::new();
    passwd(&folder, "passwords alice --iterations 100", password("alice")).succeeded();
    let line = fs::read_to_string(folder.path("passwords")).unwrap();
    let users = Vec::from_iter((0..100).map(|number| format!("ship-{number}")));
    folder.write(
        "passwords",
        String::from_iter(users.iter().map(|user| line.replace("alice", user))),
    );
    let site = Site::start(folder, &[PASSWORDS, TCP]);
    let crowd = Vec::from_iter(users.iter().map(|user| {
        let login = Login::clean(Version::V5, user).as_user(user, &password("alice"));
        let mut connection = login.dial(site.address);
        connection.flush();
        connection
    }));
    crowd.into_iter().for_each(|mut own| own.expect(Event::ConnAck { session_present: false }));
}

#[test]
fn hrottis_users_get_their_passwords_and_topics() {
    let text = r##"{"listeners": {"a": {"url": "tcp://127.0.0.1:0"}}, "auth": {"allowed": [
        {"username": "alice", "password": "hunter2-alice", "pubTopics": ["a/+", "b"]},
        {"username": "bob", "password": "hunter2-bob", "subTopics": ["a/#"]}]}}"##;
    let folder = Folder::with("config.json", text);
    let checked = folder.run("check -conf config.json").succeeded().stdout;
    assert!(checked.contains("allow_anonymous = false") && !checked.contains("hunter2"));
    let mut server = folder.start("-conf config.json");
    let address = server.stdout.listening("tcp");
    let mut site = Site { server, folder, address };

    assert_refused(&Login::clean(Version::V5, "ship"), address, ReasonCode::NOT_AUTHORIZED);
    let (mut alice, mut bob) =
        (site.connect("alice"), site.connect("bob").subscribed("#", QoS::AtMostOnce));
    assert!(!may_publish(&mut bob, "a/1") && !may_publish(&mut alice, "a/1/2"));
    assert!(may_publish(&mut alice, "b") && may_publish(&mut alice, "a/1"));
    assert_eq!(bob.receive().topic, "a/1");

    site.edit("config.json", "hunter2-bob", "other");
    site.server.signal(Signal::HUP);
    site.server.stdout.wait_for("reloaded");
    assert_thrown_out(bob);
    alice.ping();
}

#[test]
fn a_refusal_of_huge_names_is_a_short_line_with_the_address_first_and_the_cause_last() {
    let mut site = Site::start(with_users(&["alice"]), &[PASSWORDS, TCP]);
    let huge = "x".repeat(65_535);
    let login = Login::clean(Version::V5, &huge).as_user(&huge, "guess");
    assert_refused(&login, site.address, ReasonCode::BAD_USER_NAME_OR_PASSWORD);
    let line = site.server.stderr.wait_for("Z  WARN refusing a login peer=127.0.0.1:");
    let (cut, cause) = ("x".repeat(1024) + "…", "the user name or password is wrong");
    assert!(line.ends_with(&format!(" client_id={cut:?} user={cut:?} cause={cause}")), "{line}");
}

#[test]
fn a_guess_that_does_not_wait_for_its_answer_is_logged_whatever_follows_it() {
    // Which of the two lines it gets depends on how long this hash takes.
    let hash = format!("$7$1000000$c2FsdHNhbHRzYWx0${}==", "A".repeat(86));
    let mut site =
        Site::start(Folder::with("passwords", format!("alice:{hash}")), &[PASSWORDS, TCP]);
    for extra in [&b""[..], b"\x30"] {
        let guess = Login::clean(Version::V5, "guesser").as_user("alice", "guess").bytes();
        Client(dial(site.address)).send(&[&guess, extra].concat());
    }
    for _ in 0..2 {
        let line = site.server.stderr.wait_for("guesser");
        assert!(line.contains("WARN a login was abandoned") || line.contains("WARN refusing"));
    }
}

#[test]
fn bound_client_ids_are_their_users_alone_even_while_unused() {
    let settings = [PASSWORDS, "auth.allow_anonymous = true\nauth.bind_client_ids = true\n", TCP];
    let mut site = Site::start(with_users(&["ship", "ship-7"]), &settings);
    let login = |user: &str, client_id: &str| match user {
        "" => Login::clean(Version::V5, client_id),
        _ => signed(Login::clean(Version::V5, client_id), user),
    };
    for (user, id) in [("ship", "ship-7"), ("ship", "ship-7:a"), ("ship", ":a"), ("", "ship")] {
        assert_refused(&login(user, id), site.address, ReasonCode::NOT_AUTHORIZED);
        site.server.stderr.wait_for("bind_client_ids keeps this client id");
    }
    for (user, id) in [("ship-7", "ship-7"), ("ship", "ship:a"), ("ship", ""), ("", ":a"), ("", "")]
    {
        login(user, id).open(site.address);
    }
    site.edit("broker.toml", "auth.bind_client_ids = true", "");
    assert!(site.fail_to_reload().contains("they drop bind_client_ids"));
}
