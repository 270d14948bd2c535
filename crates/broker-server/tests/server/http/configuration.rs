//! `[[dispatcher]]` and `[[dead_letter]]`, through `check`.

use toml::{Table, toml};

use super::{PORTS, orders, to_file};
use crate::process::Folder;

const URL: &str = "http://localhost:8081";

#[test]
fn check_prints_the_defaults_and_what_it_prints_loads_again() {
    let text = orders(URL, &to_file("interval = '90s'\n[http]\nallow_anonymous = true"));
    let folder = Folder::with("etc/broker.toml", text);
    let printed = folder.run("check --config etc/broker.toml --http 0.0.0.0:1").succeeded();
    assert!(printed.stderr.contains("anybody who can reach http://0.0.0.0:1 can post"));
    let (settings, dir) = (printed.stdout.parse::<Table>().unwrap(), folder.path("etc/dlq"));
    let dir = dir.to_str().unwrap();
    let expected = toml! {
        [[dispatcher]]
        name = "orders"
        url = "http://localhost:8081"
        patterns = ["order.*"]
        dead_letters = ["lost"]
        attempts = 1
        concurrency = 64
        format = "json"
        ack = "auto"
        timeout = "30s"
        [[dead_letter]]
        name = "lost"
        dir = dir
        interval = "90s"
    };
    expected.iter().for_each(|(name, tables)| assert_eq!(settings[name], *tables));
    assert!(!folder.path("etc/dlq").exists());

    folder.write("again.toml", &printed.stdout);
    assert_eq!(folder.run("check --config again.toml").succeeded().stdout, printed.stdout);
}

#[test]
fn a_hidden_secret_is_never_taken_for_the_real_one() {
    for text in [orders(&format!("{URL}/s3cret"), ""), orders(URL, "headers.Key = 's3cret'")] {
        let folder = Folder::with("broker.toml", text);
        folder.write("again.toml", folder.run("check --config broker.toml").succeeded().stdout);
        folder.run("check --config again.toml").failed_with(&["write the real value"]);
    }
}

#[test]
fn a_wrong_table_is_refused_with_its_line_and_cause_and_no_secret() {
    let with = |more: &str| orders(URL, more);
    let queue = "[[dead_letter]]\nname = 'a'\ndir = 'a'\n";
    for (text, expected) in [
        (with("").replace("'orders'", "'a/b'"), ":2: dispatcher.name: a name is"),
        (orders("localhost/s3cret", ""), ":3: dispatcher.url: the URL must start with http://"),
        (with("").replace("url", "#"), ":1: dispatcher.url: this key is missing"),
        (with("").replace("patterns", "#"), ":1: dispatcher: \"orders\": it needs patterns or"),
        (with("").replace("['order.*']", "'a'"), ":4: dispatcher.patterns: expected a list"),
        (with("").replace("order.*", "a/#"), "has an MQTT wildcard, which belongs in filters"),
        (with("").replace("order.*", "a.{id}"), "has a {variable}"),
        (with("filters = ['a#']"), ":5: dispatcher.filters: cannot use the filter \"a#\""),
        (with("filters = ['$share/g/a']"), "is shared"),
        (with("attempts = 0"), ":5: dispatcher.attempts: must be from 1"),
        (with("dead_letters = ['a']"), "no [[dead_letter]] is called \"a\""),
        (with("").repeat(2), ":6: dispatcher: there is another called \"orders\""),
        (with("headers = ['Key: s3cret']"), "expected a table"),
        (with("headers = { 'Key: s3cret' = '' }"), "a header's name"),
        (with("headers = { Content-Length = '1' }"), "content-length is the broker's to set"),
        (with("[dispatcher.headers]\nKey: s3cret=="), ":6: "),
        (with("ca = 'ca.pem'"), "its URL is not https://"),
        (orders("https://localhost", "ca = 'broker.toml'"), "it holds no PEM certificate"),
        (queue.into(), ":1: dead_letter: \"a\" needs either a count or an interval"),
        (format!("{queue}count = 1\ninterval = '1s'"), "needs either a count or an interval"),
        (format!("{queue}count = 1\n").repeat(2), ":5: dead_letter: there is another"),
        ("[dispatcher]".into(), "write each dispatcher as [[dispatcher]]"),
    ] {
        let ended = Folder::with("broker.toml", text).run("check --config broker.toml");
        assert!(!ended.failed_with(&["broker.toml:", expected]).stderr.contains("s3cret"));
    }
}

#[test]
fn a_dispatcher_that_posts_to_its_own_broker_is_refused() {
    let folder = Folder::with("broker.toml", orders("http://localhost:8080", ""));
    folder.run("check -c broker.toml").failed_with(&["\"orders\"", "broker's own HTTP port"]);
    folder.run("check -c broker.toml --http 127.0.0.1:8081").succeeded();
}

#[test]
fn a_file_without_its_flag_is_pointed_to_it() {
    let folder = Folder::with("broker.toml", "");
    for arguments in ["broker.toml", "check broker.toml", "check -config broker.toml"] {
        let stderr = folder.run(arguments).failed_with(&["broker.toml"]).stderr;
        assert!(stderr.contains("given with --config FILE"), "{stderr}");
    }
    assert!(!folder.run("chek").failed_with(&["chek"]).stderr.contains("--config"));
}

#[test]
fn a_dead_letter_folder_that_cannot_be_made_stops_the_start_before_any_port_opens() {
    let folder = Folder::with("dlq", "a file");
    folder.write("broker.toml", orders(URL, &to_file("count = 1")));
    let ended = folder.run(&format!("--config broker.toml {PORTS}"));
    assert!(!ended.failed_with(&["\"lost\"", "cannot create dlq"]).stderr.contains("listening"));
}
