//! `/metrics`.

use std::collections::BTreeMap;

use mqtt_codec::{QoS, Version};

use super::{AWKWARD_NAMES, Busy, message};
use crate::http::Server;
use crate::mqtt::Login;
use crate::process::Folder;

/// Each series, with its labels as they are written. None may come twice.
fn scrape(server: &mut Server) -> BTreeMap<String, f64> {
    let (reply, mut series) = (server.http.request("GET /metrics", "", ""), BTreeMap::new());
    for line in reply.body.split_terminator('\n').filter(|line| !line.starts_with("# ")) {
        let (name, value) = line.strip_prefix("holdfast_").expect(line).rsplit_once(' ').unwrap();
        assert_eq!(series.insert(name.into(), value.parse().expect(line)), None, "{line}");
    }
    series
}

#[test]
fn the_metrics_tell_what_waits_what_was_dropped_and_how_the_disk_is_doing() {
    let Busy { server, .. } = &mut Busy::start();
    let mut slow =
        Login::clean(Version::V5, "slow").open(server.mqtt).subscribed("flood", QoS::AtMostOnce);
    let flood = || crate::mqtt::Publication::new("flood", vec![0; 1 << 20], QoS::AtMostOnce);
    server.publish((0..32).map(|_| flood()));

    let series = scrape(server);
    for (name, value) in [
        ("ready", 1),
        ("clients_connected", 3),
        ("posts_stored_total", 5),
        ("retained_messages", 1),
        ("readers_behind", 4),
        ("dead_letters", 4),
        (r#"messages_dropped_total{cause="expired"}"#, 0),
        (r#"refusals_total{cause="storage_full"}"#, 0),
        (r#"reader_backlog_messages{kind="session",name="pump"}"#, 3),
        (r#"reader_backlog_messages{kind="group",name="$share/crew/jobs"}"#, 2),
        (r#"dispatcher_dead_letters{dispatcher="orders"}"#, 4),
        (r#"bridge_connected{bridge="shore"}"#, 0),
        (r#"bridge_backlog_messages{bridge="shore"}"#, 1),
        (r#"bridge_link_sent_bytes_total{bridge="shore"}"#, 0),
    ] {
        assert_eq!(series.get(name), Some(&value.into()), "{name} in {series:#?}");
    }
    assert!(series[r#"messages_dropped_total{cause="slow_client"}"#] > 0.0);
    assert!(series["backlog_bytes"] >= 6000.0 && series["disk_used_bytes"] >= 6000.0);
    for name in ["sync_seconds", "acknowledgement_seconds"] {
        let part = |suffix: &str| series[&format!("{name}_{suffix}")];
        assert!(part("count") >= 12.0 && part("sum") > 0.0, "{name}");
        assert_eq!(part(r#"bucket{le="+Inf"}"#), part("count"));
        assert!(part(r#"bucket{le="0.001"}"#) <= part(r#"bucket{le="10"}"#));
        assert!((1.0..=part("count")).contains(&part(r#"bucket{le="10"}"#)));
    }
    slow.receive();
}

#[test]
fn clients_can_neither_forge_series_nor_multiply_them() {
    let folder = Folder::new();
    let alike = ["1", "2"].map(|end| "선".repeat(20_000) + end);
    let names = [&AWKWARD_NAMES[..], &[&alike[0], &alike[1]]].concat();
    crate::old_names::store(&folder, &names);
    let mut server = Server::start(&folder, "");
    for name in names {
        let session = Login::persistent(Version::V5, name).resume(server.mqtt);
        session.subscribed("large", QoS::AtLeastOnce).disconnect();
    }
    (0..20).for_each(|number| server.leave_session(&number.to_string(), "small"));
    server.publish([message("large", [0; 1000]), message("small", "x")]);
    server.backlogs_when(|readers| readers.len() == 20);

    let series = scrape(&mut server);
    let named = Vec::from_iter(series.keys().filter_map(|name| {
        name.strip_prefix(r#"reader_backlog_bytes{kind="session",name=""#)?.strip_suffix("\"}")
    }));
    assert_eq!((named.len(), series["readers_behind"]), (10, 29.0));
    assert!(
        named.contains(&r#"\"quoted\" \\n\\"#) && named.contains(&"two\\nlines\r"),
        "{named:?}"
    );
    assert_eq!(named.iter().filter(|name| name.starts_with('선') && name.len() < 200).count(), 2);
}
