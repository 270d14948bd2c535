//! `[[history]]` and a dispatcher's `start`, in `check` and in a reload.

use serde_json::json;

use super::*;
use crate::http::consumer::Consumer;

fn dispatcher(name: &str, url: &str, start: &str) -> String {
    format!("[[dispatcher]]\nname = '{name}'\nurl = '{url}'\nfilters = ['ship/1']\n{start}\n")
}

#[test]
fn check_prints_histories_and_starts_so_that_they_load_again() {
    let starts = ["'Earliest'", "'-90m'", "2030-01-31T03:10:00+01:00", "48213", "'latest'"];
    let dispatchers = starts.iter().enumerate().map(|(index, start)| {
        dispatcher(&format!("d{index}"), "http://localhost:8081", &format!("start = {start}"))
    });
    let text = format!("{SHIPS}max_bytes = '10GiB'\n{}", String::from_iter(dispatchers));
    let folder = Folder::with("broker.toml", text);
    let printed = folder.run("check --config broker.toml").succeeded().stdout;
    let table = "[[history]]\nfilters = [\"ship/#\"]\nkeep = \"7d\"\nmax_bytes = \"10GiB\"\n";
    assert!(printed.contains(table), "{printed}");
    let shown = Vec::from_iter(printed.lines().filter_map(|line| line.strip_prefix("start = ")));
    let expected = ["earliest", "-5400s", "2030-01-31T02:10:00.000Z", "48213", "latest"];
    assert_eq!(shown, expected.map(|start| format!("{start:?}")));
    folder.write("again.toml", &printed);
    assert_eq!(folder.run("check --config again.toml").succeeded().stdout, printed);
}

#[test]
fn a_history_that_could_keep_nothing_is_an_error_that_names_its_line() {
    for (keys, parts) in [
        ("keep = '1d'", [":1: history.filters", "missing"]),
        ("filters = []", [":1: history", "needs filters"]),
        ("filters = ['a/#/b']", [":2: history.filters", "a/#/b"]),
        ("filters = ['$share/g/a']", [":1: history", "\"$share/g/a\""]),
        ("filters = ['$replay/-1h/a']", [":1: history", "\"$replay/-1h/a\""]),
        ("filters = ['a']\nkeep = '0s'", [":3: history.keep", "must be from 1s"]),
        ("filters = ['a']\nmax_bytes = 0", [":3: history.max_bytes", "must be from 1KiB"]),
    ] {
        let folder = Folder::with("broker.toml", format!("[[history]]\n{keys}"));
        folder.run("check --config broker.toml").failed_with(&parts);
    }
    let start = |start| {
        let text = dispatcher("d", "http://localhost:8081", start);
        Folder::with("broker.toml", text).run("check --config broker.toml")
    };
    start("start = '1h'").failed_with(&["dispatcher.start", "-1h", "latest"]);
    assert!(start("start = '-1h'").succeeded().stderr.contains("there is no [[history]]"));
}

#[test]
fn a_reload_adds_changes_and_removes_a_history_which_keeps_what_it_has() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, "");
    server.log(0..10, QoS::AtLeastOnce, 0);
    server.reload_with(&folder, "[[history]]\nfilters = ['ship/1']\nkeep = '1d'");
    server.log(10..20, QoS::AtLeastOnce, 0);
    server.reload_with(&folder, SHIPS);
    server.log(20..23, QoS::AtLeastOnce, 0);
    server.reload_with(&folder, "");
    server.log(23..30, QoS::AtLeastOnce, 0);
    assert!(!server.process.stop().stderr.contains("only at a restart"));

    let server = Server::start(&folder, "");
    assert_eq!(server.numbers("messages ship/#"), [11, 20, 21, 22]);
    let [history] = &server.items("histories")[..] else { panic!("there is one history") };
    let shown = json!([history["configured"], history["messages"], history["keep_seconds"]]);
    assert_eq!(shown, json!([false, 4, 604_800.0]));
    assert!(server.ask("histories").succeeded().stdout.contains("ship/#"));
}

#[test]
fn a_history_is_applied_before_a_dispatcher_of_the_same_reload() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let mut server = Server::start(&folder, "");
    let tables = format!("{}{SHIPS}", dispatcher("d", &consumer.url, "start = '-1h'"));
    server.reload_with(&folder, &tables);
    // Only a dispatcher that found the history can have asked it for more than it has.
    assert_eq!(server.http.api("GET", "stats").ok()["history_gaps"], 1);
}

#[test]
fn a_new_dispatcher_starts_in_the_history_only_if_it_is_told_to() {
    let (folder, consumers) = (Folder::new(), [(); 3].map(|()| Consumer::start()));
    let mut server = Server::start(&folder, SHIPS);
    server.log(0..30, QoS::AtMostOnce, 0);
    let second = format!("start = {}", server.items("messages ship/1")[1]["offset"]);
    let tables =
        [("a", "start = 'earliest'"), ("b", &second), ("c", "")].into_iter().zip(&consumers);
    let tables = tables.map(|((name, start), consumer)| dispatcher(name, &consumer.url, start));
    server.reload_with(&folder, &format!("{}{SHIPS}", String::from_iter(tables)));
    server.log(31..32, QoS::AtLeastOnce, 0);
    for (consumer, numbers) in consumers.iter().zip([&[1, 11, 21, 31][..], &[11, 21, 31], &[31]]) {
        numbers.iter().for_each(|number| drop(consumer.expect(*number).ack()));
    }
}
