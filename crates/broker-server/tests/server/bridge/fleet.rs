//! What the shore sees of its sites.

use std::io::Write;

use mqtt_codec::{QoS, Version};
use serde_json::{Value, json};

use super::proxy::Proxy;
use super::site::{Kind, Site};
use super::{api, until};
use crate::mqtt::{Login, Publication};
use crate::packets::dial;

/// A ship whose only working link carries its alarms alone, so that its log waits.
fn ship(satellite: &Proxy, harbour: &Proxy) -> Site {
    let settings = format!(
        "[[bridge]]\nname = 'shore'\nclient_id = 'seven'\nusername = 'ship-7'\nout = ['ship/#']\n\
         max_retry_delay = '50ms'\nreport_interval = '1s'\n\
         [[bridge.lane]]\nname = 'alarms'\nout = ['ship/alarm/#']\n\
         [[bridge.link]]\nname = 'harbour'\nurl = 'tcp://{}'\n\
         [[bridge.link]]\nname = 'satellite'\nurl = 'tcp://{}'\nlanes = ['alarms']\n\
         budget = {{ bytes = '5MB', per = 'day' }}\n",
        harbour.address, satellite.address,
    );
    Site::new(Kind::Holdfast, settings).started()
}

fn sites(shore: &Site) -> Value {
    api(shore.http, "GET", "sites")["items"].take()
}

#[track_caller]
fn await_value(site: &Site, topic: &str, value: &str) {
    let mut client =
        Login::clean(Version::V5, "").open(site.mqtt).subscribed(topic, QoS::AtMostOnce);
    while client.receive().payload != value.as_bytes() {}
}

fn metrics(site: &Site) -> String {
    let mut stream = dial(site.http);
    write!(stream, "GET /metrics HTTP/1.0\r\nHost: {}\r\n\r\n", site.http).unwrap();
    std::io::read_to_string(stream).unwrap()
}

fn admin(site: &Site, command: &str) -> String {
    site.folder.run(&format!("admin --server {} {command}", site.http)).succeeded().stdout
}

#[test]
fn the_shore_shows_what_waits_aboard_and_remembers_it_through_a_restart() {
    let mut shore = Site::shore(Kind::Holdfast);
    let (satellite, harbour) = (Proxy::new(Some(shore.mqtt)), Proxy::new(None));
    let ship = ship(&satellite, &harbour);
    ship.publish("ship/log", 0..25);
    let site =
        until(|| sites(&shore).get(0).filter(|site| site["backlog"]["messages"] == 25).cloned());
    let named = ["user", "client_id", "bridge", "link", "connected"].map(|key| site[key].clone());
    assert_eq!(json!(named), json!(["ship-7", "seven", "shore", "satellite", true]));
    assert_eq!(
        json!([site["lanes"][0]["name"], site["lanes"][1]["name"]]),
        json!(["alarms", "default"])
    );
    assert!(site["lanes"][1]["backlog"]["oldest_age_seconds"].is_number(), "{site}");
    assert!(site["disk"]["room_bytes"].as_u64() > Some(0) && site["budget"]["bytes"] == 5_000_000);

    let series =
        "holdfast_site_backlog_messages{client_id=\"seven\",user=\"ship-7\",lane=\"default\"} 25";
    assert!(metrics(&shore).contains(series), "{}", metrics(&shore));
    assert!(
        metrics(&ship)
            .contains("holdfast_link_budget_bytes{bridge=\"shore\",link=\"satellite\"} 5000000")
    );
    assert!(
        admin(&shore, "sites").contains("ship-7") && admin(&ship, "links").contains("satellite")
    );
    assert_eq!(admin(&ship, "lanes --json").lines().count(), 2);
    await_value(&shore, "$SYS/broker/sites/ship-7/seven/lanes/default/messages", "25");
    await_value(&shore, "$SYS/broker/connection/seven/state", "1");
    await_value(&ship, "$SYS/broker/connection/shore/state", "1");
    await_value(&ship, "$SYS/broker/bridges/shore/budget/bytes", "5000000");

    satellite.cut(None);
    await_value(&shore, "$SYS/broker/connection/seven/state", "0");
    await_value(&ship, "$SYS/broker/connection/shore/state", "0");
    let last = sites(&shore)[0]["last_heard"].take();
    shore.stop();
    shore.start();
    let site = sites(&shore)[0].take();
    assert_eq!(
        json!([site["last_heard"], site["connected"], site["backlog"]["messages"]]),
        json!([last, false, 25])
    );
}

#[test]
fn a_report_counts_only_for_the_login_that_sends_it_and_one_that_is_no_report_for_none() {
    let shore = Site::shore(Kind::Holdfast);
    let report = |messages: u32| {
        json!(["shore", "link", null, null, [["default", messages, 0, null]], messages + 10])
            .to_string()
    };
    let long = "x".repeat(300);
    for (user, payload) in
        [("ship-7", report(7)), ("ship-8", report(8)), ("ship-9", "{".into()), (&*long, report(1))]
    {
        let login = Login::persistent(Version::V5, &format!("{user}-bridge")).as_user(user, "");
        let mut client = login.open(shore.mqtt).subscribed("$bridge/#", QoS::AtMostOnce);
        client.publish(&Publication::new("$bridge/report", payload, QoS::AtMostOnce));
        client.ping();
    }
    let sites = sites(&shore);
    let rows = sites
        .as_array()
        .unwrap()
        .iter()
        .map(|site| json!([site["user"], site["backlog"]["messages"], site["dead_letters"]]));
    assert_eq!(Value::from_iter(rows), json!([["ship-7", 7, 17], ["ship-8", 8, 18]]));
    assert!(admin(&shore, "sites").contains("DEAD"));
}
