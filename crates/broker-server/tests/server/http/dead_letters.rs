//! Dead letters in the file and in the API.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use super::consumer::Consumer;
use super::{FILE, Server, contents, filed, orders, to_file, wait_until};
use crate::process::Folder;

/// Posts each number, and has the consumer turn it down once.
pub(super) fn reject(server: &mut Server, consumer: &Consumer, numbers: std::ops::Range<u64>) {
    let before = server.http.status_at("dead_letters", 0)["dead_letters"].as_u64().unwrap();
    for number in numbers.clone() {
        server.http.post("order.new", number);
        consumer.expect(number).nack();
    }
    server.http.status_at("dead_letters", before + numbers.count() as u64);
}

#[test]
fn three_nacks_make_a_dead_letter_with_its_cause_even_with_no_queue_attached() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let mut server = Server::start(&folder, &orders(&consumer.url, ""));
    (1..=2).for_each(|number| server.http.post("order.new", number));
    let key = consumer.expect(1).nack();
    assert_eq!(consumer.expect(1).nack(), key);
    let reply = r#"{"acknowledgement":"NACK","reason":"out of\nstock"}"#;
    assert_eq!(consumer.expect(1).answer("200 OK", reply), key);
    consumer.expect(2).ack();

    let [letter] = &server.http.letters()[..] else { panic!("not one letter") };
    humantime::parse_rfc3339(letter["time"].as_str().unwrap()).unwrap();
    let expected = json!({
        "id": letter["id"], "time": letter["time"], "dispatcher": "orders", "attempts": 3,
        "cause": "the consumer answered NACK: out of\nstock",
        "message": { "topic": { "name": "order.new" }, "content": 1 },
    });
    assert_eq!(*letter, expected);
    assert_eq!(server.http.api("GET", &format!("dead-letters/{}", letter["id"])).ok(), expected);
}

#[test]
fn a_counter_queue_writes_once_it_is_full_and_a_timer_queue_in_time_and_at_a_stop() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let start = |when| Server::start(&folder, &orders(&consumer.url, &to_file(when)));
    let mut server = start("count = 3");
    reject(&mut server, &consumer, 0..2);
    server.process.stop();
    assert!(!folder.path(FILE).exists());

    let mut server = start("count = 3");
    reject(&mut server, &consumer, 2..3);
    wait_until(|| contents(&filed(&folder)) == [0, 1, 2]);
    server.process.stop();

    let mut server = start("interval = '1h'");
    reject(&mut server, &consumer, 3..4);
    assert_eq!(filed(&folder).len(), 3);
    server.process.stop();
    assert_eq!(contents(&filed(&folder)), [0, 1, 2, 3]);

    let mut server = start("interval = '10ms'");
    reject(&mut server, &consumer, 4..5);
    wait_until(|| filed(&folder).len() == 5);
    assert_eq!(filed(&folder), server.http.letters());
}

#[test]
fn every_attached_queue_gets_the_letter_on_one_line_and_no_name_steers_a_path() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let second = "count = 1\n[[dead_letter]]\nname = '..'\ndir = 'dlq'\ncount = 1";
    let more = to_file(second).replace("['lost']", "['lost', '..']");
    let mut server = Server::start(&folder, &orders(&consumer.url, &more));
    server.http.post("order.new", "{\r\n\"b\":\"\\n\",\n\"a\":1.0}");
    consumer.next().nack();

    for file in [FILE, "dlq/dead-letters-...json"] {
        let read = || fs::read_to_string(folder.path(file)).unwrap_or_default();
        wait_until(|| read().ends_with('\n'));
        assert!(read().ends_with("\"content\":{  \"b\":\"\\n\", \"a\":1.0}}}\n"), "{}", read());
    }
}

#[test]
fn a_half_written_last_line_is_cut_off_and_a_whole_one_is_kept() {
    let old = r#"{"message":{"content":7}}"#;
    let torn = format!(r#"{{"id":3,"message":{{"content":"{}"#, "x".repeat(20_000));
    for (before, kept) in [
        (torn.clone(), vec![1]),
        (format!("{old}\n{torn}"), vec![7, 1]),
        (format!("{old}\n\0\0\0"), vec![7, 1]),
        (format!("{old}\r\n{old}"), vec![7, 7, 1]),
    ] {
        let (folder, consumer) = (Folder::with(FILE, before), Consumer::start());
        let mut server =
            Server::start(&folder, &orders(&consumer.url, &to_file("interval = '1h'")));
        reject(&mut server, &consumer, 1..2);
        server.process.stop();
        assert_eq!(contents(&filed(&folder)), kept);
    }
}

#[test]
fn an_unfinished_line_of_another_writer_is_never_cut_off() {
    let before = r#"{"message":{"content":"the only co"#;
    let (folder, consumer) = (Folder::with(FILE, before), Consumer::start());
    let mut server = Server::start(&folder, &orders(&consumer.url, &to_file("interval = '1h'")));
    reject(&mut server, &consumer, 1..2);
    server.process.stop();
    let after = std::fs::read_to_string(folder.path(FILE)).unwrap();
    assert!(after.starts_with(&format!("{before}\n{{\"id\":")), "{after}");
}

#[test]
fn a_file_that_cannot_be_written_is_named_and_gets_its_letters_once_it_can() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    fs::create_dir_all(folder.path(FILE)).unwrap();
    let mut server = Server::start(&folder, &orders(&consumer.url, &to_file("count = 2")));
    reject(&mut server, &consumer, 0..2);
    assert!(server.process.stderr.wait_for("cannot hand over").contains(FILE));
    fs::remove_dir_all(folder.path("dlq")).unwrap();
    wait_until(|| contents(&filed(&folder)) == [0, 1]);
}

#[test]
fn letters_are_replayed_and_purged_one_by_one_or_all_at_once() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let mut server = Server::start(&folder, &orders(&consumer.url, "attempts = 1"));
    reject(&mut server, &consumer, 0..5);
    let http = &mut server.http;
    let ids = Vec::from_iter(http.letters().iter().map(|letter| letter["id"].to_string()));

    assert_eq!(http.api("DELETE", &format!("dead-letters/{}", ids[1])).ok(), json!({"purged": 1}));
    let replay = format!("dead-letters/{}/replay", ids[3]);
    assert_eq!(http.api("POST", &replay).ok(), json!({"replayed": 1}));
    let request = consumer.expect(3);
    assert_eq!(request.topic(), "order.new");
    request.ack();
    http.api("POST", &replay).refused(404, "no dead letter");
    assert_eq!(contents(&http.list("dead-letters?limit=1")), [0, 2, 4]);

    let all = "dead-letters/replay?dispatcher=orders";
    assert_eq!(http.api("POST", all).ok(), json!({"replayed": 3}));
    for number in [0, 2, 4] {
        consumer.expect(number).nack();
    }
    http.status_at("dead_letters", 3);
    assert_eq!(http.api("DELETE", "dead-letters?dispatcher=orders").ok(), json!({"purged": 3}));
    assert_eq!(http.api("POST", all).ok(), json!({"replayed": 0}));
    assert!(http.letters().is_empty());
}

#[test]
fn the_lists_of_several_dispatchers_are_paged_as_one() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let one = orders(&consumer.url, "attempts = 1");
    let mut server = Server::start(&folder, &(one.replace("order", "refund") + &one));
    for number in 0..12 {
        server.http.post(if number % 4 == 0 { "refund.new" } else { "order.new" }, number);
        consumer.next().nack();
        wait_until(|| server.http.letters().len() == number + 1);
    }
    for limit in [1, 2, 5, 12] {
        let page = server.http.api("GET", &format!("dead-letters?limit={limit}")).ok();
        assert_eq!(page["items"].as_array().unwrap().len(), limit);
        let all = server.http.list(&format!("dead-letters?limit={limit}"));
        assert_eq!(contents(&all), Vec::from_iter(0..12));
    }
    assert_eq!(contents(&server.http.list("dead-letters?dispatcher=refunds&limit=2")), [0, 4, 8]);
    let dispatchers = server.http.list("dispatchers?limit=1");
    assert_eq!(
        Vec::from_iter(dispatchers.iter().map(|dispatcher| &dispatcher["name"])),
        ["orders", "refunds"]
    );
}

#[test]
fn a_wrong_api_request_is_refused_with_its_cause_and_changes_nothing() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let mut server = Server::start(&folder, &orders(&consumer.url, "attempts = 1"));
    reject(&mut server, &consumer, 0..1);
    server.process.stop();

    let mut server = Server::start(&folder, "");
    for (method, path, status, cause) in [
        ("DELETE", "dead-letters", 400, "dispatcher=NAME"),
        ("DELETE", "dead-letters?dispatcher=orders&topic=a", 400, "unknown field `topic`"),
        ("DELETE", "dead-letters?dispatcher=order", 404, "no dispatcher \"order\""),
        ("DELETE", "dead-letters/first", 400, "first"),
        ("DELETE", "dead-letters/18446744073709551615", 404, "no dead letter"),
        ("GET", "dead-letters/replay?dispatcher=orders", 405, "takes no GET"),
        ("GET", "dead-letters?limit=0", 400, "from 1 to 1000"),
        ("GET", "dead-letters?from=-1", 400, "from"),
        ("DELETE", "dispatchers/orders", 409, "must be purged first"),
    ] {
        server.http.api(method, path).refused(status, cause);
    }
    assert_eq!(server.http.letters().len(), 1);
}

#[test]
fn a_replay_or_purge_through_a_counted_id_spares_the_letters_that_came_later() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let mut server = Server::start(&folder, &orders(&consumer.url, "attempts = 1"));
    let count = |server: &mut Server, expected: u64| {
        let counted = server.http.api("GET", "dead-letters/count?dispatcher=orders").ok();
        assert_eq!(counted["count"], expected);
        format!("dispatcher=orders&through={}", counted["through"])
    };
    let none = count(&mut server, 0);
    reject(&mut server, &consumer, 0..1);
    let one = count(&mut server, 1);
    reject(&mut server, &consumer, 1..13);
    for (query, purged) in [(&none, 0), (&one, 1), (&one, 0)] {
        let reply = server.http.api("DELETE", &format!("dead-letters?{query}"));
        assert_eq!(reply.ok(), json!({ "purged": purged }));
    }

    let twelve = count(&mut server, 12);
    reject(&mut server, &consumer, 13..15);
    let reply = server.http.api("POST", &format!("dead-letters/replay?{twelve}"));
    assert_eq!(reply.ok(), json!({ "replayed": 12 }));
    (1..13).for_each(|number| drop(consumer.expect(number).ack()));
    assert_eq!(contents(&server.http.letters()), [13, 14]);
}

#[test]
fn each_start_names_a_removed_queue_until_its_letters_are_replayed_or_purged() {
    const WARNING: &str = "still holds letters";
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let mut server = Server::start(&folder, &orders(&consumer.url, &to_file("count = 50")));
    reject(&mut server, &consumer, 0..4);
    server.http.api("DELETE", "dead-letters?queue=lost").refused(409, "is running");
    let without = orders(&consumer.url, "");
    folder.write("broker.toml", &without);
    server.process.signal(Signal::HUP);
    assert!(server.process.stderr.wait_for(WARNING).contains("queue=\"lost\" letters=4"));
    server.kill();
    for _ in 0..2 {
        let log = Server::start(&folder, &without).process.stop().stderr;
        assert!(log.contains(WARNING) && log.contains("queue=\"lost\" letters=4"), "{log}");
    }

    let mut server = Server::start(&folder, &without);
    let http = &mut server.http;
    let queues = http.list("dead-letter-queues?");
    assert_eq!(queues, [json!({ "name": "lost", "running": false, "dead_letters": 4 })]);
    let letters = http.list("dead-letters?queue=lost");
    assert_eq!(contents(&letters), [0, 1, 2, 3]);
    http.api("DELETE", &format!("dead-letters/{}?queue=lost", letters[0]["id"])).ok();
    let first = format!("dead-letters/replay?queue=lost&through={}", letters[1]["id"]);
    assert_eq!(http.api("POST", &first).ok(), json!({ "replayed": 1 }));
    consumer.expect(1).ack();
    assert_eq!(http.api("DELETE", "dead-letters?queue=lost").ok(), json!({ "purged": 2 }));
    assert_eq!(contents(&http.letters()), [0, 2, 3]);
    server.kill();
    assert!(!Server::start(&folder, &without).process.stop().stderr.contains(WARNING));
}
