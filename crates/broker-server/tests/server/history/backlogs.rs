//! `admin backlogs show`, `skip` and `rewind`, and deleting retained messages by filter.

use serde_json::json;

use super::*;
use crate::http::consumer::{ClosedPort, Consumer};

/// The filter that makes each kind of reader, and its name for `admin backlogs`.
const READERS: [(&str, &str); 2] =
    [("ship/#", "session service"), ("$share/crew/ship/#", "group $share/crew/ship/#")];

#[test]
fn a_skipped_message_stays_skipped_after_a_kill_and_is_replayed_or_purged_as_a_dead_letter() {
    for (filter, reader) in READERS {
        let folder = Folder::new();
        let server = Server::start(&folder, "");
        server.leave_session("service", filter);
        server.log(0..600, QoS::AtLeastOnce, 0);
        let waiting = server.items(&format!("backlogs show {reader}"));
        assert_eq!((waiting.len(), &waiting[0]["in_flight"]), (600, &json!(false)));
        let skip = format!("backlogs skip {reader} {}", waiting[2]["offset"]);
        assert!(server.ask(&skip).succeeded().stdout.contains("dead-letters --skipped"));
        server.ask(&skip).failed_with(&["no message with the offset"]);
        server.ask(&format!("backlogs skip {reader}")).succeeded();
        server.kill();

        let server = Server::start(&folder, "");
        assert_eq!(server.numbers(&format!("backlogs show {reader} --limit 3")), [1, 3, 4]);
        let mut client = Login::persistent(Version::V5, "service").resume(server.mqtt);
        assert_eq!(receive_through(&mut client, 599), [vec![1], all(3..600)].concat());
        let letters = server.items("dead-letters --skipped");
        assert_eq!(
            Value::from_iter(letters.iter().map(|l| l["message"]["content"].clone())),
            json!([2, 0])
        );
        server.ask(&format!("dead-letters purge {}", letters[1]["id"])).succeeded();
        assert_eq!(server.items("dead-letters replay --skipped"), [json!({ "replayed": 1 })]);
        assert_eq!(client.receive().payload, b"2");
        assert!(server.items("dead-letters").is_empty());
    }
}

#[test]
fn a_rewound_session_or_group_gets_what_the_dry_run_counted_with_its_backlog_once() {
    for (filter, reader) in READERS {
        let folder = Folder::new();
        let mut server = Server::start(&folder, SHIPS);
        server.log(0..20, QoS::AtMostOnce, 0);
        server.leave_session("service", filter);
        server.log(20..25, QoS::AtLeastOnce, 0);
        let rewind = format!("backlogs rewind {reader} -1h");
        let dry = server.ask(&format!("{rewind} --dry-run")).succeeded();
        assert!(dry.stdout.starts_with("would rewind") && dry.stdout.ends_with("by 25 messages\n"));
        assert!(dry.stderr.contains("reaches back only to"));
        assert_eq!(server.numbers(&format!("backlogs show {reader}")), all(20..25));

        assert_eq!(server.items(&rewind)[0]["messages"], 25);
        let list = if reader.starts_with("group") { "groups?" } else { "sessions?prefix=service" };
        assert_eq!(server.http.list(list)[0]["replaying"], true);
        server.kill();
        let server = Server::start(&folder, SHIPS);
        let mut client = Login::persistent(Version::V5, "service").resume(server.mqtt);
        assert_eq!(receive_through(&mut client, 24), all(0..25));
    }
}

#[test]
fn a_dispatcher_can_be_looked_into_skipped_and_rewound_with_new_keys() {
    let (folder, port) = (Folder::new(), ClosedPort::new());
    let dispatcher =
        format!("[[dispatcher]]\nname = 'd'\nurl = '{}'\nfilters = ['ship/1']", port.url());
    let server = Server::start(&folder, &format!("{SHIPS}{dispatcher}"));
    server.log(0..30, QoS::AtLeastOnce, 0);
    assert_eq!(server.numbers("backlogs show dispatcher d"), [1, 11, 21]);
    server.ask("backlogs skip dispatcher d --topic ship/1").succeeded();
    assert_eq!(server.items("dead-letters --dispatcher d")[0]["message"]["content"], 1);

    let consumer: Consumer = port.open(None);
    let first_key = consumer.expect(11).ack();
    consumer.expect(21).ack();
    crate::http::wait_until(|| server.items("backlogs show dispatcher d").is_empty());
    let from = &server.items("messages ship/1")[1]["offset"];
    assert_eq!(server.items(&format!("backlogs rewind dispatcher d {from}"))[0]["messages"], 2);
    assert_ne!(consumer.expect(11).ack(), first_key);
    consumer.expect(21).ack();
}

#[test]
fn a_bridge_is_named_as_the_list_of_backlogs_names_it() {
    let (folder, port) = (Folder::new(), ClosedPort::new());
    let url = port.url().replace("http", "tcp");
    let bridge = format!("[[bridge]]\nname = 'shore'\nurl = '{url}'\nout = ['ship/#']");
    let server = Server::start(&folder, &bridge);
    server.log(0..3, QoS::AtLeastOnce, 0);
    server.ask("backlogs skip bridge shore").succeeded();
    assert_eq!(server.numbers("backlogs show bridge shore"), [1, 2]);
    assert_eq!(server.items("dead-letters --bridge shore")[0]["message"]["content"], 0);
    server.ask("backlogs rewind bridge shore earliest").failed_with(&["[[history]]"]);
}

#[test]
fn a_reader_that_is_misnamed_is_refused_with_the_cause() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, SHIPS);
    server.leave_session("service", "ship/#");
    for (body, status, cause) in [
        (json!({ "kind": "session", "name": "x" }), 404, "no session \"x\""),
        (json!({ "kind": "group", "name": "$share/g/x" }), 404, "no shared group"),
        (json!({ "kind": "group", "name": "g" }), 400, "$share/GROUP/FILTER"),
        (json!({ "kind": "dispatcher", "name": "x" }), 404, "no dispatcher \"x\""),
        (json!({ "kind": "bridge", "name": "service" }), 404, "no bridge"),
        (json!({ "kind": "session", "name": "service", "topic": "a" }), 400, "only a dispatcher"),
        (json!({ "kind": "session", "name": "service", "form": 1 }), 400, "unknown field"),
    ] {
        server.http.change("backlogs/show", &body).refused(status, cause);
    }
    server.ask("backlogs skip session service").failed_with(&["nothing waits"]);
}

#[test]
fn retained_messages_are_deleted_by_filter_up_to_those_that_were_counted() {
    let folder = Folder::new();
    let server = Server::start(&folder, "");
    let retained = |topic: &str, qos| Publication::new(topic, "1", qos).retained();
    let old = (0..700).map(|number| retained(&format!("old/{number}/state"), QoS::AtMostOnce));
    server.publish(old.chain(["old/1", "other"].map(|topic| retained(topic, QoS::AtLeastOnce))));
    let counted = &server.items("retained delete old/+/state --dry-run")[0];
    assert_eq!(counted["count"], 700);

    server.publish([retained("old/5/state", QoS::AtLeastOnce)]);
    let confirmed = format!("retained delete old/+/state --through {}", counted["through"]);
    assert_eq!(server.items(&confirmed), [json!({ "deleted": 699 })]);
    server.ask("retained delete other --dry-run").succeeded();
    server.kill();
    let server = Server::start(&folder, "");
    let topics =
        Value::from_iter(server.items("retained").iter().map(|item| item["topic"].clone()));
    assert_eq!(topics, json!(["old/1", "old/5/state", "other"]));
    let deleted = server.ask("retained delete old/#").succeeded().stdout;
    assert_eq!(deleted, "deleted 2 retained messages of \"old/#\"\n");
}
