//! Hrotti's flag, file and environment variable.

use std::net::TcpListener;

use crate::check::{settings, urls};
use crate::packets::{Client, PINGREQ, PINGRESP};
use crate::process::{Folder, Process};

/// A file with one listener, after any `other` members.
fn file(other: &str) -> Folder {
    let listeners = r#""listeners": {"plain": {"url": "tcp://127.0.0.1:0"}}"#;
    Folder::with("config.json", format!("{{{other}{listeners}}}"))
}

#[test]
fn every_spelling_of_the_flag_reads_the_file_and_ignores_the_environment() {
    let folder = file("");
    for flag in ["-conf ", "-conf=", "--conf ", "--conf="] {
        let settings = settings(&folder, &format!("{flag}config.json"), "ws://localhost:2");
        assert_eq!(urls(&settings), ["tcp://127.0.0.1:0"]);
        assert_eq!(settings["mqtt"]["max_queue_depth"].as_integer(), Some(100));
        assert_eq!(settings["http"]["listen"].as_str(), Some("off"));
    }
}

#[test]
fn the_file_combines_with_the_other_flags() {
    let folder = file(r#""maxQueueDepth": 5,"#);
    folder.write("extra.toml", "mqtt.max_inflight = 6");
    let flags = "-conf config.json --config extra.toml --listen ws://a:1 --http localhost:2";
    let settings = settings(&folder, flags, "");
    assert_eq!(urls(&settings), ["ws://a:1"]);
    assert_eq!(settings["mqtt"]["max_queue_depth"].as_integer(), Some(5));
    assert_eq!(settings["mqtt"]["max_inflight"].as_integer(), Some(6));
    assert_eq!(settings["http"]["listen"].as_str(), Some("localhost:2"));
}

#[test]
fn by_default_info_goes_to_standard_output_and_warnings_to_standard_error() {
    let folder = file(r#""colour": "blue","#);
    let mut server = folder.start("-conf config.json");
    Client::connect(server.stdout.listening("tcp"), "ship").exchange(PINGREQ, PINGRESP);
    let ended = server.stop();

    assert!(ended.stdout.lines().all(|line| line.contains(" INFO ")), "{}", ended.stdout);
    assert_eq!(ended.stdout.matches("listening").count(), 1, "no HTTP port opens");
    assert_eq!(ended.stderr.lines().count(), 1, "{}", ended.stderr);
    assert!(ended.stderr.contains("config.json:1: colour: unknown key, ignored"));
}

#[test]
fn each_kind_of_line_follows_its_target() {
    let folder = file(
        r#""colour": "blue",
           "logging": {"info": "stderr", "protocol": "stdout", "error": "discard"},"#,
    );
    let mut server = folder.start("-conf config.json");
    Client::connect(server.stderr.listening("tcp"), "ship").exchange(PINGREQ, PINGRESP);
    let ended = server.stop();

    assert!(ended.stdout.to_uppercase().contains("PINGREQ"), "{}", ended.stdout);
    assert!(ended.stdout.lines().all(|line| line.contains(" TRACE ")), "{}", ended.stdout);
    assert!(ended.stderr.lines().all(|line| line.contains(" INFO ")), "{}", ended.stderr);
}

#[test]
fn hrotti_url_is_the_listener_when_there_is_no_file() {
    let folder = Folder::new();
    let mut server =
        Process::spawn(folder.command("--no-http").env("HROTTI_URL", "tcp://127.0.0.1:0"));
    Client::connect(server.stderr.listening("tcp"), "ship");
    server.stop();
}

#[test]
fn the_file_and_the_variable_have_assigned_client_ids_announced() {
    for (flags, url, expected) in
        [("-conf config.json", "", Some(true)), ("", "tcp://a:1", Some(true)), ("", "", None)]
    {
        let mqtt = &settings(&file(""), flags, url)["mqtt"];
        assert_eq!(mqtt.get("announce_assigned_ids").and_then(toml::Value::as_bool), expected);
    }
}

#[test]
fn every_interface_includes_ipv6_in_the_file_and_the_variable_alone() {
    for host in ["0.0.0.0", ""] {
        let url = format!("tcp://{host}:1");
        let folder =
            Folder::with("config.json", format!(r#"{{"listeners": {{"a": {{"url": "{url}"}}}}}}"#));
        assert_eq!(urls(&settings(&folder, "-conf config.json", "")), ["tcp://[::]:1"]);
        assert_eq!(urls(&settings(&folder, "", &url)), ["tcp://[::]:1"]);
        assert_eq!(urls(&settings(&folder, &format!("--listen {url}"), "")), ["tcp://0.0.0.0:1"]);
    }
}

#[test]
fn other_machines_get_in_only_if_the_file_or_the_flag_says_so() {
    let open = r#""auth": {"allowAnonymous": true},"#;
    for (auth, flags, expected) in [
        ("", "-conf config.json", None),
        ("", "", None),
        ("", "--allow-anonymous", Some(true)),
        ("", "-conf config.json --allow-anonymous", Some(true)),
        (open, "-conf config.json", Some(true)),
        (open, "-conf config.json --config locked.toml", Some(false)),
    ] {
        let folder = file(auth);
        folder.write("locked.toml", "auth.password_file = 'passwords'");
        folder.write("passwords", "");
        let auth = &settings(&folder, flags, "tcp://0.0.0.0:1")["auth"];
        assert_eq!(auth.get("allow_anonymous").and_then(toml::Value::as_bool), expected, "{flags}");
    }
}

#[test]
fn a_port_in_use_is_an_error_that_names_the_listener() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("ws://{}/mqtt", taken.local_addr().unwrap());
    let text = format!(r#"{{"listeners": {{"browsers": {{"url": "{url}"}}}}}}"#);
    let folder = Folder::with("config.json", text);
    folder.run("-conf config.json").failed_with(&["listener \"browsers\"", &url, "in use"]);
}

#[test]
fn a_doubtful_auth_section_stops_the_start() {
    let folder = file(r#""auth": {"allowed": [{"username": "ship"}]},"#);
    folder.run("-conf config.json").failed_with(&["config.json:1: auth.allowed[0]", "password"]);
    assert!(!folder.path("data").exists());
}

#[test]
fn a_file_with_no_listeners_does_not_fall_back_to_every_interface() {
    let folder = Folder::with("config.json", "{}");
    folder.run("check -conf config.json").failed_with(&["config.json: no listeners"]);
}
