//! Nodes whose wall clocks disagree. These tests need `faketime`.

use mqtt_codec::{QoS, Version};

use super::Cluster;
use crate::clock::{lasting, start_with_clock};
use crate::http::wait_until;
use crate::mqtt::{Login, Publication};
use crate::process::Folder;

const DAY_SECS: u32 = 86_400;

impl Cluster {
    fn restart_with_clock(&mut self, index: usize, clock: &str) {
        self.nodes[index] = None;
        let text = self.configuration(index);
        self.nodes[index] = Some(start_with_clock(&self.folders[index], &text, clock));
    }
}

#[test]
#[ignore = "needs faketime"]
fn followers_two_days_ahead_are_shown_and_expire_nothing_when_they_come_to_lead() {
    let mut cluster = Cluster::new("").started();
    let [leader, followers @ ..] = cluster.leader();
    let (away, mqtt) = (lasting("away", DAY_SECS), cluster.mqtt(leader));
    away.open(mqtt).subscribed("t", QoS::AtLeastOnce).disconnect();
    Login::clean(Version::V5, "sender").open(mqtt).publish(&Publication::new(
        "t",
        "kept",
        QoS::AtLeastOnce,
    ));
    for follower in followers {
        cluster.restart_with_clock(follower, "+2d");
        assert_eq!(cluster.leader()[0], leader);
    }

    let status = cluster.status(followers[0]);
    for (index, expected_secs) in
        [(leader, 0), (followers[0], 2 * DAY_SECS), (followers[1], 2 * DAY_SECS)]
    {
        let skew_ms = status["nodes"][index]["progress"]["clock_skew_ms"].as_i64().unwrap();
        assert!((skew_ms - 1000 * i64::from(expected_secs)).abs() < 10_000, "{status}");
    }
    let server = cluster.node(leader).http.address;
    let table = Folder::new().run(&format!("admin --server {server} cluster")).succeeded().stdout;
    assert_eq!(table.matches("+2d00h").count() + table.matches("+1d23h").count(), 2, "{table}");

    cluster.nodes[leader] = None;
    wait_until(|| cluster.status(followers[0])["leader"] != leader + 1);
    let [new, ..] = cluster.leader();
    cluster.node(new).process.stderr.wait_for("this node's clock disagrees with the last leader's");
    assert_eq!(away.resume(cluster.mqtt(new)).receive().payload, b"kept");
}

#[test]
#[ignore = "needs faketime"]
fn the_outage_of_a_whole_cluster_counts_by_the_slowest_clock() {
    let mut cluster = Cluster::new("").started();
    let (hour, day) = (lasting("hour", 3600), lasting("day", DAY_SECS));
    for login in [&hour, &day] {
        login.open(cluster.mqtt(0)).subscribed("t", QoS::AtLeastOnce).disconnect();
    }
    let is_away = |session: &&serde_json::Value| session["connected"] == false;
    wait_until(|| cluster.node(0).http.list("sessions").iter().filter(is_away).count() == 2);
    Login::clean(Version::V5, "sender").open(cluster.mqtt(0)).publish(&Publication::new(
        "t",
        "kept",
        QoS::AtLeastOnce,
    ));

    cluster.nodes = Default::default();
    for (index, clock) in ["+2h", "+2d", "+2d"].into_iter().enumerate() {
        cluster.restart_with_clock(index, clock);
    }
    let [leader, ..] = cluster.leader();
    assert_eq!(day.resume(cluster.mqtt(leader)).receive().payload, b"kept");
    hour.open(cluster.mqtt(leader)).expect_nothing_yet();
}
