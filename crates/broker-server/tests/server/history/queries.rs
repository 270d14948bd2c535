//! `admin messages` and its route.

use serde_json::json;

use super::*;
use crate::http::client::in_url;
use crate::process::Process;

#[test]
fn a_query_takes_a_filter_both_ends_and_the_last_few_across_pages() {
    let folder = Folder::new();
    let server = Server::start(&folder, SHIPS);
    server.log(0..2500, QoS::AtMostOnce, 0);
    let stored = server.items("messages ship/#");
    let (offset, time) = (&stored[7]["offset"], stored[7]["time"].as_str().unwrap());
    let expected = json!({
        "offset": offset, "time": time, "topic": "ship/7", "client_id": "sensor", "user": null,
        "qos": 0, "retain": false, "properties": {}, "payload": 7,
    });
    assert_eq!(stored[7], expected);

    let to = &stored[2107]["offset"];
    for (arguments, numbers) in [
        ("ship/# --from -1h".to_owned(), all(0..2500)),
        ("ship/# --to -1h".into(), Vec::new()),
        (format!("ship/+ --from {offset} --to {to}"), all(7..2108)),
        ("ship/3 --last 2".into(), vec![2483, 2493]),
        ("ship/# --last 1500".into(), all(1000..2500)),
        ("ship/# --last 0".into(), Vec::new()),
        (format!("ship/# --to {offset} --last 99"), all(0..8)),
    ] {
        assert_eq!(server.numbers(&format!("messages {arguments}")), numbers, "{arguments}");
    }
    let backwards = server.ask(&format!("messages ship/# --from {to} --to {offset}"));
    assert!(backwards.stderr.contains("`from` is after `to`"), "{}", backwards.stderr);
    let at_that_time = server.items(&format!("messages ship/# --from {time} --to {time}"));
    assert!(at_that_time.iter().eq(stored.iter().filter(|item| item["time"] == time)));
}

#[test]
fn a_query_ends_with_what_was_stored_when_it_began_unless_it_follows() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, SHIPS);
    server.log(0..3, QoS::AtLeastOnce, 0);
    let first = server.http.api("GET", "messages?filter=ship/%23&limit=2").ok();
    let address = server.http.address;
    let arguments = format!("admin --server {address} messages ship/# --last 1 --follow --json");
    let mut following = Process::spawn(&mut folder.command(&arguments));
    let mut next_payload = || {
        let line = following.stdout.wait_for("");
        serde_json::from_str::<Value>(&line).unwrap()["payload"].clone()
    };
    assert_eq!(next_payload(), 2);
    for number in 3..6 {
        server.log(number..number + 1, QoS::AtLeastOnce, 0);
        assert_eq!(next_payload(), number);
    }

    let cursor = in_url(first["next"].as_str().unwrap());
    let rest = server.http.api("GET", &format!("messages?filter=ship/%23&cursor={cursor}")).ok();
    assert_eq!((rest["items"].as_array().unwrap().len(), &rest["next"]), (1, &Value::Null));
    assert_eq!(server.numbers("messages ship/# --follow --to -0s"), all(0..6));
}

#[test]
fn a_query_says_what_is_not_kept_and_names_what_it_cannot_use() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, SHIPS);
    server.log(0..1, QoS::AtLeastOnce, 0);
    assert_eq!(server.ask("messages ship/0").succeeded().stderr, "");
    let warning = |arguments| server.ask(arguments).succeeded().stderr;
    assert!(warning("messages ship/0 --from -1h").contains("reaches back only to 2"));
    assert!(warning("messages #").contains("keeps only some of these topics"));
    assert_eq!(server.ask("messages ship/1").succeeded().stdout, "no messages\n");

    server.ask("messages shore/#").failed_with(&["[[history]]", r#"filters = ["shore/#"]"#]);
    server.ask("messages ship/#/a").failed_with(&["cannot use the filter"]);
    server.ask("messages ship/# --from 03:10").failed_with(&["a time with its zone"]);
    server.ask("--json messages ship/# --csv").failed_with(&["not both"]);
    server.http.api("GET", "messages?filter=a&to=soon").refused(400, "`to`");
    server.http.api("GET", "messages?filter=a&cursor=7").refused(400, "`cursor`");
    server.http.api("GET", "messages/export?filter=a").refused(409, "[[history]]");
}

#[test]
fn payloads_are_harmless_in_a_terminal_and_exact_in_their_raw_form() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, SHIPS);
    let long = "x".repeat(5000);
    let payloads: [&[u8]; 5] =
        ["\x1b[2J\u{9b}1m\n".as_bytes(), b"\xff\x00", b" \"a\"", b"a", long.as_bytes()];
    server.publish(payloads.map(|payload| Publication::new("ship/a", payload, QoS::AtLeastOnce)));
    for format in ["", "--json", "--csv"] {
        let printed = server.ask(&format!("messages ship/a {format}")).succeeded().stdout;
        assert!(!printed.contains(['\x1b', '\u{9b}', '\0']), "{printed:?}");
        assert!(printed.contains("/wA="), "{printed}");
        assert_eq!(printed.contains(&long), !printed.contains("x…"), "{printed}");
    }

    let page = server.http.api("GET", "messages?filter=ship/a&max_payload_bytes=4&order=newest");
    let page = page.ok();
    let items = page["items"].as_array().unwrap().iter().take(4);
    let shown = items.map(|item| json!([item["payload"], item["encoding"], item["payload_bytes"]]));
    let expected = json!([
        ["xxxx", "utf-8", 5000],
        ["a", "utf-8", 1],
        [" \"a\"", "utf-8", 4],
        ["/wA=", "base64", 2]
    ]);
    assert_eq!(Value::from_iter(shown), expected);
}

#[test]
fn a_damaged_record_costs_one_message_and_makes_the_query_fail_after_the_rest() {
    let folder = Folder::new();
    let server = Server::start(&folder, SHIPS);
    server.log(0..100, QoS::AtLeastOnce, 20);
    server.process.stop();
    for file in std::fs::read_dir(folder.path("data")).unwrap().map(|file| file.unwrap().path()) {
        if file.extension().is_some_and(|extension| extension == "mmm") {
            let mut bytes = std::fs::read(&file).unwrap();
            if let Some(at) = bytes.windows(8).position(|part| part == b"42      ") {
                bytes[at] = b'7';
                std::fs::write(file, bytes).unwrap();
            }
        }
    }

    let server = Server::start(&folder, SHIPS);
    let ended = server.ask("messages ship/# --json").failed_with(&["incomplete"]);
    assert!(ended.stderr.contains("warning: damaged records"), "{}", ended.stderr);
    assert_eq!(ended.stdout.lines().count(), 99);
}
