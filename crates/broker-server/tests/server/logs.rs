//! What the log holds, and what it can never do.

use serde_json::Value;

use crate::packets::*;
use crate::process::{Folder, LOOPBACK, Process};

fn start(folder: &Folder, rust_log: &str) -> Process {
    let mut command = folder.command(&format!("{LOOPBACK} --config broker.toml"));
    Process::spawn(command.env("RUST_LOG", rust_log))
}

/// The whole log of a run in which one client connects and pings.
fn log_of_a_visit(settings: &str, rust_log: &str, client_id: &str) -> String {
    let folder = Folder::with("broker.toml", settings);
    crate::old_names::store(&folder, &[client_id]);
    let mut server = start(&folder, rust_log);
    Client::connect(server.stderr.listening("tcp"), client_id).exchange(PINGREQ, PINGRESP);
    let ended = server.stop();
    assert_eq!(ended.stdout, "");
    ended.stderr
}

#[test]
fn packets_are_logged_at_the_protocol_level_and_rust_log_overrides_the_file() {
    for (level, rust_log, has_packets) in [
        ("info", "", false),
        ("protocol", "", true),
        ("protocol", "info", false),
        ("error", "info,protocol", true),
    ] {
        let log = log_of_a_visit(&format!("log.level = '{level}'"), rust_log, "ship-7");
        assert!(log.contains("ship-7"), "{log}");
        assert_eq!(log.to_uppercase().contains("PINGREQ"), has_packets, "{level}: {log}");
    }
}

#[test]
fn a_pipe_gets_no_colour_and_a_client_id_cannot_forge_a_line() {
    let log = log_of_a_visit("log.level = 'protocol'", "", "ship\nforged \u{1b}[31m");
    assert!(
        log.contains("forged") && !log.contains("\nforged") && !log.contains('\u{1b}'),
        "{log}"
    );
}

#[test]
fn the_json_format_is_an_object_per_line() {
    let folder = Folder::with("broker.toml", "log.format = 'json'");
    let (awkward, long) = ("a \"quoted\" \\n\n\u{202e}id", "x".repeat(2000));
    crate::old_names::store(&folder, &[awkward]);
    let mut server = start(&folder, "");
    let line: Value = server.stderr.wait_for("listening").parse().unwrap();
    assert_eq!((&line["level"], &line["message"]), (&"INFO".into(), &"listening".into()));
    let address = line["url"].as_str().unwrap().strip_prefix("tcp://").unwrap();
    for (client_id, logged) in [(awkward, awkward.into()), (&long, "x".repeat(1024) + "…")] {
        Client::connect(address.parse().unwrap(), client_id);
        let text = server.stderr.wait_for(r#""message":"connected""#);
        let line: Value = text.parse().unwrap();
        assert_eq!(line["client_id"], logged);
        assert!(line["session_present"] == false && !text.contains('\u{202e}'), "{text}");
    }
    for line in server.stop().stderr.lines() {
        assert!(line.parse::<Value>().unwrap()["timestamp"].is_string(), "{line}");
    }
}

#[test]
fn a_log_that_nobody_reads_delays_no_client_and_its_losses_are_reported() {
    let folder = Folder::with("broker.toml", "log.level = 'protocol'");
    let mut server = start(&folder, "");
    let mut client = Client::connect(server.stderr.listening("tcp"), "ship");
    // Each line holds the topic, so these come to 10 MB.
    let packet = publish(&"t".repeat(1000), b"");
    (0..10_000).for_each(|_| client.send(&packet));
    client.exchange(PINGREQ, PINGRESP);
    server.stderr.wait_for("log lines were dropped");
}

#[test]
fn a_wrong_rust_log_is_an_error() {
    let folder = Folder::with("broker.toml", "");
    start(&folder, "protocol=loud").finish().failed_with(&["RUST_LOG", "protocol=loud"]);
}

#[test]
fn a_client_of_another_protocol_is_named_as_such() {
    let folder = Folder::with("broker.toml", "");
    let mut server = start(&folder, "");
    let address = server.stderr.listening("tcp");
    for (opening, hint) in
        [(&b"GET /mqtt HTTP/1.1\r\n"[..], "ws://"), (b"\x16\x03\x01\x02\0", "TLS")]
    {
        let mut client = Client(dial(address));
        client.send(opening);
        client.expect_close();
        assert!(server.stderr.wait_for("this looks like").contains(hint));
    }
}
