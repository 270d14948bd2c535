//! Topics, events and traces, through the API and the command.

use mqtt_codec::{QoS, Version};
use serde_json::{Value, json};

use super::{message, texts};
use crate::http::Server;
use crate::mqtt::Login;
use crate::process::{Folder, Process};
use crate::secure::with_users;

/// Starts `admin trace`, and waits until the trace is running.
fn trace(server: &Server, folder: &Folder, arguments: &str) -> Process {
    let mut watcher =
        folder.start(&format!("admin --server {} trace {arguments}", server.http.address));
    watcher.stdout.wait_for("tracing");
    watcher
}

#[test]
fn topics_are_listed_with_their_last_values_with_no_history_set() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, "");
    server.publish([
        message("ship/1/rpm", "900"),
        message("ship/1/rpm", "10.50"),
        message("ship/2/log", "温".repeat(30_000)),
        message("ship/2/name", "Ada").retained(),
        message("shore", [0xff]),
    ]);
    let all = server.http.list("topics?limit=3");
    assert_eq!(texts(&all, "topic"), ["ship/1/rpm", "ship/2/log", "ship/2/name", "shore"]);
    let last =
        |topic: &Value| json!(["payload", "encoding", "cut"].map(|name| &topic["last"][name]));
    assert_eq!(last(&all[0]), json!(["10.50", "utf-8", false]));
    assert_eq!(last(&all[1]), json!(["温".repeat(85), "utf-8", true]));
    assert_eq!(last(&all[2]), json!(["Ada", "utf-8", false]));
    assert_eq!(last(&all[3]), json!(["/w==", "base64", false]));
    let whole = server.http.api("GET", "topics/value?topic=ship/2/log").ok();
    assert_eq!(last(&whole), json!(["温".repeat(21_845), "utf-8", true]));

    let ships = server.http.list("topics/children?parent=ship&limit=1");
    assert_eq!((texts(&ships, "name"), &ships[1]["topics"]), (vec!["1", "2"], &json!(2)));
    assert_eq!(server.http.api("GET", "topics/count?search=SHIP").ok()["topics"], 3);
    server.http.api("GET", "topics/value?topic=ship").refused(404, "no message has been seen");

    let table = server.admin(&folder, &["topics", "ship/+/rpm"]).succeeded().stdout;
    assert!(table.lines().count() == 2 && table.trim_end().ends_with("10.50"), "{table}");
    assert_eq!(server.admin(&folder, &["topics", "--json"]).stdout.lines().count(), 4);
    server.admin(&folder, &["topics", "a/#/b"]).failed_with(&["cannot use the filter"]);
}

#[test]
fn a_wrong_password_is_an_event_and_is_traced_and_neither_shows_it() {
    let folder = with_users(&["ann"]);
    let mut server =
        Server::start(&folder, "[auth]\npassword_file = 'passwords'\nallow_anonymous = true");
    let subscriber = Login::clean(Version::V3_1_1, "log").open(server.mqtt);
    let mut subscriber = subscriber.subscribed("$SYS/events/refused/+", QoS::AtLeastOnce);
    let mut watchers =
        ["pump/7", "pump/7 --json"].map(|arguments| trace(&server, &folder, arguments));

    let mut refused =
        Login::clean(Version::V5, "pump/7").as_user("ann", "hunter2").dial(server.mqtt);
    refused.flush();
    let published = subscriber.receive();
    let event: Value = serde_json::from_slice(&published.payload).unwrap();
    assert_eq!(published.topic.as_str(), "$SYS/events/refused/pump%2F7");
    assert_eq!((&event["user"], &event["cause"]), (&json!("ann"), &json!("bad_credentials")));
    assert!(event["address"].as_str().unwrap().starts_with("127.0.0.1:"), "{event}");
    assert!(!event.to_string().contains("hunter2"));
    assert_eq!(server.http.list("events?client_id=pump/7"), [event]);
    assert!(server.admin(&folder, &["events", "pump/7"]).stdout.contains("bad_credentials"));

    for watcher in &mut watchers {
        let connect = watcher.stdout.wait_for("CONNECT");
        assert!(connect.contains("password=<hidden>") && !connect.contains("hunter2"), "{connect}");
        watcher.stdout.wait_for("closed: the user name or password is wrong");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_follower_traces_the_client_of_another_follower() {
    let mut cluster = crate::cluster::Cluster::new("").started();
    let ([_, asked, other], folder) = (cluster.leader(), Folder::new());
    let mut watcher = trace(cluster.node(asked), &folder, "pump --json");
    Login::clean(Version::V5, "pump").open(cluster.node(other).mqtt).publish(&message("a", "hi"));
    for (packet, direction) in
        [("CONNECT", "in"), ("CONNACK", "out"), ("PUBLISH", "in"), ("PUBACK", "out")]
    {
        let line: Value = serde_json::from_str(&watcher.stdout.wait_for(packet)).unwrap();
        assert_eq!((&line["packet"], &line["direction"]), (&json!(packet), &json!(direction)));
    }
}
