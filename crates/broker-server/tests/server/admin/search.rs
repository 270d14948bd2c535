//! Searching the API's lists.

use mqtt_codec::Version;
use serde_json::Value;

use super::{Busy, message, texts};
use crate::http::Server;
use crate::http::client::in_url;
use crate::mqtt::Login;
use crate::process::Folder;

/// The `field` of every match, read in pages of seven, after checking the total.
#[track_caller]
fn search(server: &mut Server, route: &str, field: &str, text: &str) -> Vec<String> {
    let path = format!("{route}?limit=7&search={}", in_url(text));
    let found = server.http.list(&path);
    assert_eq!(server.http.api("GET", &path).ok()["total"], found.len(), "{route} {text}");
    texts(&found, field).into_iter().map(Into::into).collect()
}

#[test]
fn a_search_lists_the_exact_match_first_and_finds_parts_and_filters() {
    let folder = Folder::new();
    let mut server = Server::of(folder.start(&format!("--memory {}", crate::http::PORTS)));
    let others = ["a-sensor-1", "site", "site/7/温度", "sites/7", "Sensor-1"].map(String::from);
    let names = Vec::from_iter((0..120).rev().map(|n| format!("sensor-{n}")).chain(others));
    let _clients =
        Vec::from_iter(names.iter().map(|id| Login::clean(Version::V5, id).open(server.mqtt)));
    let mut publisher = Login::clean(Version::V5, "z").open(server.mqtt);
    names.iter().for_each(|topic| publisher.publish(&message(topic, "x").retained()));

    for (route, field) in
        [("clients", "client_id"), ("sessions", "client_id"), ("retained", "topic")]
    {
        let mut search = |text| search(&mut server, route, field, text);
        let found = search("sensor-1");
        assert_eq!(found[..4], ["sensor-1", "Sensor-1", "sensor-10", "sensor-100"], "{route}");
        assert_eq!((found.len(), found[32].as_str()), (33, "a-sensor-1"), "{route}");
        assert_eq!(search("117"), ["sensor-117"], "{route}");
        assert_eq!(search("温度"), ["site/7/温度"], "{route}");
        assert_eq!(search("site/#"), ["site", "site/7/温度"], "{route}");
        assert_eq!(search("+/7"), ["sites/7"], "{route}");
        assert!(search("site#").is_empty(), "{route}");
        assert!(search("").is_sorted(), "{route}");
        let beyond = server.http.api("GET", &format!("{route}?search=&from={}", u64::MAX)).ok();
        assert_eq!((&beyond["items"][0], &beyond["next"]), (&Value::Null, &Value::Null));
    }
}

#[test]
fn a_search_finds_sessions_by_their_filters_and_leaves_bridges_out() {
    let Busy { server, .. } = &mut Busy::start();
    assert_eq!(search(server, "sessions", "client_id", ""), ["panel", "pump", "worker"]);
    assert_eq!(search(server, "clients", "client_id", ""), ["panel"]);
    assert_eq!(search(server, "sessions", "client_id", "$share/crew/jobs"), ["worker"]);
    assert_eq!(search(server, "groups", "filter", "JOBS"), ["$share/crew/jobs"]);
    assert!(search(server, "groups", "filter", "pump").is_empty());
}
