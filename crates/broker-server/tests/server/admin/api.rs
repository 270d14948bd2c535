//! Clients, sessions, backlogs and retained messages, through the API.

use mqtt_codec::{QoS, ReasonCode, Version};
use serde_json::{Value, json};

use super::{AWKWARD_NAMES, Busy, message, texts};
use crate::http::Server;
use crate::http::client::{JSON, in_url};
use crate::mqtt::{Event, Login};
use crate::process::Folder;

#[test]
fn the_largest_backlogs_name_each_kind_of_reader_and_say_which_is_growing() {
    let Busy { server, .. } = &mut Busy::start();
    let readers = server.http.list("backlogs?");
    let summary = |own: &Value| {
        let count = |field: &str| own["backlog"][field].as_u64().unwrap();
        json!([own["kind"], own["name"], own["online"], count("messages") + count("inflight")])
    };
    assert_eq!(
        Vec::from_iter(readers.iter().map(summary)),
        [
            json!(["session", "pump", false, 3]),
            json!(["group", "$share/crew/jobs", null, 2]),
            json!(["bridge", "shore", null, 1]),
            json!(["dispatcher", "orders", true, 1]),
        ]
    );
    assert!((3000..3600).contains(&readers[0]["backlog"]["bytes"].as_u64().unwrap()));
    assert_eq!(server.http.list("backlogs?limit=1").len(), 1);

    let mut publisher = Login::clean(Version::V5, "sensor").open(server.mqtt);
    crate::http::wait_until(|| {
        publisher.publish(&message("pump/1", "more"));
        let backlog = server.http.list("backlogs?").remove(0)["backlog"].take();
        backlog["growing"] == true && backlog["messages"].as_u64() > Some(3)
    });
    let waiting = server.http.list("sessions?client_id=pump").remove(0);
    assert_eq!(
        waiting["filters"],
        json!([{ "filter": "pump/#", "qos": 1, "replay_from": null, "replay_offset": null }])
    );
    assert!(waiting["backlog"]["messages"].as_u64() > Some(3) && waiting["away_seconds"].is_f64());

    for route in ["clients/disconnect", "sessions/drop"] {
        server
            .http
            .change(route, &json!({ "client_id": "$bridge/shore" }))
            .refused(409, "running bridge");
    }
    server.http.change("sessions/drop", &json!({ "client_id": "pump" })).ok();
    server.backlogs_when(|readers| readers[0]["kind"] == "group");
}

#[test]
fn a_small_backlog_that_grows_is_found_among_large_ones_that_do_not() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, "");
    (0..25).for_each(|number| server.leave_session(&format!("idle-{number}"), "bulk"));
    server.leave_session("small", "trickle");
    server.publish([message("bulk", vec![b'x'; 100_000])]);
    server.backlogs_when(|readers| readers.len() == 20);

    let mut publisher = Login::clean(Version::V5, "sensor").open(server.mqtt);
    crate::http::wait_until(|| {
        publisher.publish(&message("trickle", "1"));
        texts(&server.http.list("backlogs?order=growth"), "name") == ["small"]
    });
}

#[test]
fn a_subscriber_that_acknowledges_nothing_has_a_backlog() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, "");
    let _stuck =
        Login::clean(Version::V5, "stuck").open(server.mqtt).subscribed("a", QoS::AtLeastOnce);
    server.publish((0..10).map(|_| message("a", "1")));
    let readers = server.backlogs_when(|readers| {
        readers.first().is_some_and(|reader| reader["backlog"]["inflight"] == 10)
    });
    assert_eq!(
        (&readers[0]["name"], &readers[0]["backlog"]["messages"]),
        (&json!("stuck"), &json!(0))
    );
}

#[test]
fn any_client_id_or_topic_can_be_found_and_acted_on_and_a_kill_undoes_nothing() {
    let (folder, longest) = (Folder::new(), "\u{1}".repeat(65_535));
    let names = [&AWKWARD_NAMES[..], &[&longest]].concat();
    crate::old_names::store(&folder, &names);
    let mut server = Server::start(&folder, "");
    server.leave_session("bystander", "a");
    server.publish([message("bystander", "stays").retained()]);

    for name in names {
        let (login, whom) = (Login::persistent(Version::V5, name), json!({ "client_id": name }));
        let mut client = login.resume(server.mqtt);
        let start = in_url(&name[..name.len().min(100)]);
        assert_eq!(
            texts(&server.http.list(&format!("clients?prefix={start}")), "client_id"),
            [name]
        );
        assert_eq!(texts(&server.http.list(&format!("retained?prefix={start}")), "topic"), [name]);

        assert_eq!(
            server.http.change("clients/disconnect", &whom).ok(),
            json!({ "disconnected": 1 })
        );
        client.expect(Event::Disconnect(ReasonCode::ADMINISTRATIVE_ACTION));
        server.http.change("clients/disconnect", &whom).refused(404, "is connected");
        let _client = login.resume(server.mqtt);
        assert_eq!(server.http.change("sessions/drop", &whom).ok(), json!({ "dropped": 1 }));
        server.http.change("sessions/drop", &whom).refused(404, "no session");

        let which = json!({ "topic": name });
        assert_eq!(server.http.change("retained/delete", &which).ok(), json!({ "deleted": 1 }));
        server.http.change("retained/delete", &which).refused(404, "no retained message");
        if name.len() > 100 {
            server.kill();
            server = Server::start(&folder, "");
        }
    }
    assert_eq!(texts(&server.http.list("sessions?"), "client_id"), ["bystander"]);
    assert_eq!(texts(&server.http.list("retained?"), "topic"), ["bystander"]);
}

#[test]
fn pages_hold_every_item_once_however_long_its_name() {
    let folder = Folder::new();
    let mut server = Server::of(folder.start(&format!("--memory {}", crate::http::PORTS)));
    let ids =
        Vec::from_iter((0..150).map(|number| format!("{}{number:03}", ["a", "b"][number / 100])));
    let mut clients =
        Vec::from_iter(ids.iter().map(|id| Login::clean(Version::V5, id).open(server.mqtt)));
    let long = Vec::from_iter((0..3).map(|number| format!("b/{}{number}", "\"".repeat(65_000))));
    let topics = [&ids[..100], &long, &ids[100..]].concat();
    topics.iter().for_each(|topic| clients[0].publish(&message(topic, "x").retained()));
    let subscriber = clients.pop().unwrap();
    let _subscriber = ids
        .iter()
        .fold(subscriber, |client, id| client.subscribed(&format!("x/{id}"), QoS::AtMostOnce));

    for limit in [1, 70, 1000] {
        let mut list = |path: &str| server.http.list(&format!("{path}limit={limit}"));
        for (path, expected) in
            [("clients?", &ids[..]), ("sessions?", &ids), ("sessions?prefix=b&", &ids[100..])]
        {
            let items = list(path);
            let mut found = texts(&items, "client_id");
            found.sort_unstable();
            assert_eq!(found, expected, "{path} {limit}");
        }
        assert!(texts(&list("retained?"), "topic") == topics, "{limit}");
        assert_eq!(list("subscriptions?client_id=b149&").len(), 150);
    }
    assert_eq!(
        server.http.api("GET", "sessions?limit=70").ok()["items"].as_array().unwrap().len(),
        70
    );
    assert_eq!(server.http.api("GET", "stats").ok()["disk"], Value::Null);
}

#[test]
fn a_retained_payload_is_previewed_or_read_whole_as_text_or_as_base64() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, "");
    server.publish([message("a", "선".repeat(100)).retained(), message("b", [0xff, 0]).retained()]);
    let shown =
        |own: &Value| json!([own["payload_bytes"], own["encoding"], own["preview"], own["qos"]]);
    assert_eq!(
        Vec::from_iter(server.http.list("retained?").iter().map(shown)),
        [json!([300, "utf-8", "선".repeat(85), 1]), json!([2, "base64", "/wA=", 1])]
    );
    let mut read = |topic: &str| server.http.change("retained/read", &json!({ "topic": topic }));
    assert_eq!(read("a").ok()["payload"], "선".repeat(100));
    assert_eq!(read("b").ok()["payload"], "/wA=");
    read("c").refused(404, "no retained message");
}

#[test]
fn a_bad_request_is_refused_with_its_cause() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, "");
    for (path, status, cause) in [
        ("clients?limit=0", 400, "from 1 to 1000"),
        ("sessions?limit=1001", 400, "from 1 to 1000"),
        ("sessions?from=x", 400, "from"),
        ("sessions?clientid=a", 400, "unknown field `clientid`"),
        ("subscriptions", 400, "missing field `client_id`"),
        ("subscriptions?client_id=a", 404, "no session \"a\""),
        ("retained?from=%23f00", 400, "start the list again"),
        ("retained?search=a&from=a", 400, "not a `next` of this search"),
        ("sessions?search=a&prefix=a", 400, "cannot be combined"),
        ("backlogs?order=age", 400, "`size` or `growth`"),
        ("dead-letters?bridge=a", 404, "no bridge \"a\""),
        ("dead-letters?bridge=a&dispatcher=b", 400, "not both"),
    ] {
        server.http.api("GET", path).refused(status, cause);
    }
    assert!(server.http.list(&format!("sessions?from={}", u64::MAX)).is_empty());
    for (route, headers, body, status, cause) in [
        ("sessions/drop", JSON, "", 400, "cannot use the body"),
        ("sessions/drop", JSON, r#"{"id":"a"}"#, 400, "expected one of `client_id`"),
        ("sessions/drop", "", "", 415, "application/json"),
        ("retained/delete", JSON, r#"{"topic":"a/#"}"#, 400, "wildcards"),
    ] {
        server.http.request(&format!("POST /api/v1/{route}"), headers, body).refused(status, cause);
    }
}
