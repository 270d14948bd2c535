//! mmmq's later versions: their consumers, their `dispatchers.json` and their data folder.

use toml::{Table, toml};

use super::client::{JSON, envelope};
use super::consumer::{Consumer, Request};
use super::import::{segment, write_segment};
use super::{PORTS, Server, orders};
use crate::process::Folder;

const CHECK: &str = "check --dispatchers dispatchers.json";

fn entry(consumer_id: &str, host: &str, pattern: &str) -> String {
    format!(r#"{{"consumerId": "{consumer_id}", "host": {host}, "pattern": "{pattern}"}}"#)
}

#[track_caller]
fn expect_at(consumer: &Consumer, path: &str, content: u64) -> Request {
    let request = consumer.expect(content);
    assert_eq!(request.first_line, format!("POST {path} HTTP/1.1"));
    request
}

#[test]
fn a_url_with_no_path_finds_the_path_of_either_version_and_names_the_dispatcher() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let mut server = Server::start(&folder, &orders(&consumer.url, ""));
    (1..=3).for_each(|number| server.http.post("order.new", number));
    let key = expect_at(&consumer, "/messages", 1).answer("404 Not Found", "");
    let request = expect_at(&consumer, "/mmmq/messages", 1);
    assert_eq!(request.headers["mmmq-consumer-id"], "orders");
    assert_eq!(request.ack(), key);
    expect_at(&consumer, "/mmmq/messages", 2).ack();

    expect_at(&consumer, "/mmmq/messages", 3).answer("404 Not Found", "");
    expect_at(&consumer, "/messages", 3).ack();
    assert_eq!(server.http.status_at("acknowledged", 3)["failures"], 0);
}

#[test]
fn a_path_or_consumer_id_in_the_settings_is_kept_to() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let url = format!("{}/messages", consumer.url);
    let mut server = Server::start(&folder, &orders(&url, "headers.MMMQ-Consumer-Id = 'other'"));
    server.http.post("order.new", 1);
    expect_at(&consumer, "/messages", 1).answer("404 Not Found", "");
    assert_eq!(expect_at(&consumer, "/messages", 1).headers["mmmq-consumer-id"], "other");
}

#[test]
fn a_later_folder_moves_over_and_a_dispatcher_with_no_checkpoint_starts_at_its_tail() {
    for runs_from_the_file in [true, false] {
        let (folder, behind, new) = (Folder::new(), Consumer::start(), Consumer::start());
        let entries = [("behind", &behind), ("orders", &new)]
            .map(|(name, consumer)| entry(name, &format!("{:?}", consumer.url), "order.*"));
        folder.write("mmmq/dispatchers.json", format!("[{}]", entries.join(",")));
        let messages = segment((0..3).map(|number| envelope("order.new", number)));
        write_segment(&folder, "topics/order.new", 0, messages);
        folder.write("mmmq/topics/order.new/checkpoints/behind.checkpoint", 2u64.to_be_bytes());
        let summary = folder.run("import-mmmq mmmq --data-dir data").succeeded().stdout;
        assert!(summary.contains("--dispatchers mmmq/dispatchers.json: 2"), "{summary}");

        // What comes before they first run is kept for them.
        let mut server = Server::start(&folder, "");
        server.http.request("POST /mmmq/messages", JSON, envelope("order.new", 3)).acknowledged();
        server.kill();

        if runs_from_the_file {
            let flags = format!("--dispatchers mmmq/dispatchers.json {PORTS}");
            let _server = Server::of(folder.start(&flags));
            (2..4).for_each(|number| drop(expect_at(&behind, "/mmmq/messages", number).ack()));
            assert_eq!(expect_at(&new, "/mmmq/messages", 3).headers["mmmq-consumer-id"], "orders");
        } else {
            let _server = Server::start(&folder, &orders(&new.url, ""));
            new.expect(3);
        }
    }
}

#[test]
fn either_form_of_host_becomes_the_same_dispatcher_however_the_file_was_saved() {
    let expected = toml! {
        [[dispatcher]]
        name = "orders"
        url = "https://[::1]:8443/mmmq/messages"
        patterns = ["order.*"]
        start = "latest"
        attempts = 3
        concurrency = 64
        format = "json"
        ack = "auto"
        timeout = "30s"
    };
    for host in [
        r#""https://[::1]:8443""#,
        r#""HTTPS://[::1]:8443/""#,
        r#"{"protocol": "HTTPS", "address": "::1", "port": 8443}"#,
        r#"{"protocol": "https", "address": "[::1]", "port": "8443"}"#,
    ] {
        let text = format!("\u{feff}[\r\n{}\r\n]\r\n", entry("orders", host, "order.*"));
        let printed = Folder::with("dispatchers.json", text).run(CHECK).succeeded().stdout;
        assert_eq!(printed.parse::<Table>().unwrap()["dispatcher"], expected["dispatcher"]);
    }
}

#[test]
fn a_table_of_the_same_name_replaces_an_entry_with_a_warning() {
    let text = format!("[{}]", entry("orders", r#""http://old:1""#, "**"));
    let folder = Folder::with("dispatchers.json", text);
    folder.write("broker.toml", orders("http://new:1", ""));
    let ended = folder.run(&format!("{CHECK} --config broker.toml")).succeeded();
    assert!(ended.stdout.contains("new:1") && !ended.stdout.contains("old:1"), "{ended:#?}");
    assert!(ended.stderr.contains("\"orders\" replaces this file's"), "{ended:#?}");
}

#[test]
fn a_wrong_entry_is_refused_with_its_line_and_cause_and_no_secret() {
    let sound = entry("a", r#""http://a:1""#, "a");
    for (second, expected) in [
        (sound.clone(), "there is another called \"a\""),
        (entry("b/c", r#""http://a:1""#, "a"), "a name is"),
        (entry("b", r#""a:1""#, "a"), "write \"host\" as"),
        (entry("b", r#""http://a:1/s3cret""#, "a"), "with no path"),
        (entry("b", r#""http://me:s3cret@a:1""#, "a"), "with no path, query or user"),
        (entry("b", r#""tcp://a:1""#, "a"), "must start with http://"),
        (entry("b", r#"{"address": "a"}"#, "a"), "in \"host\": missing field `protocol`"),
        (entry("b", r#"{"protocol": "HTTP", "address": "a", "port": 70000}"#, "a"), "the port is"),
        (entry("b", r#""http://a:1""#, "a.{id}"), "has a {variable}"),
        (sound.replace("pattern", "patterns"), "unknown field `patterns`"),
        (r#"{"consumerId": "b"}"#.into(), "missing field `host`"),
        (r#"["b", "http://a:1", "a"]"#.into(), "expected an entry"),
        ("// none".into(), "not valid JSON"),
    ] {
        let folder = Folder::with("dispatchers.json", format!("[\n{sound},\n{second}\n]"));
        let ended = folder.run(CHECK).failed_with(&["dispatchers.json:3: ", expected]);
        assert!(!ended.stderr.contains("s3cret"), "{ended:#?}");
    }
    Folder::with("dispatchers.json", sound).run(CHECK).failed_with(&["expected a list"]);
}
