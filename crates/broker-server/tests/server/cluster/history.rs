//! Histories across a failover.

use std::io;

use mqtt_codec::{QoS, Version};

use super::Cluster;
use crate::history::{SHIPS, all, receive_through};
use crate::mqtt::Login;

#[test]
fn a_history_added_by_a_reload_goes_on_under_the_next_leader_with_its_replays() {
    let mut cluster = Cluster::new("").started();
    cluster.settings = SHIPS.into();
    for index in 0..3 {
        let text = cluster.configuration(index);
        cluster.nodes[index].as_mut().unwrap().reload_with(&cluster.folders[index], &text);
    }
    let [leader, near, far] = cluster.leader();
    cluster.node(near).log(0..1500, QoS::AtMostOnce, 0);
    let before = cluster.node(far).items("messages ship/#");
    let login = Login::persistent(Version::V3_1_1, "service");
    let client = login.open(cluster.mqtt(far));
    let mut client = client.subscribed("$replay/-1h/ship/#", QoS::AtLeastOnce);
    assert_eq!(receive_through(&mut client, 499), all(0..500));

    cluster.nodes[leader] = None;
    crate::http::wait_until(|| cluster.status(near)["leader"] != leader + 1);
    let [next, ..] = cluster.leader();
    let follower = if next == near { far } else { near };
    cluster.node(follower).log(1500..1510, QoS::AtMostOnce, 0);
    let rest = receive_through(&mut login.resume(cluster.mqtt(follower)), 1509);
    assert!(rest[0] <= 500);
    assert_eq!(rest, all(rest[0]..1510));
    let after = cluster.node(follower).items("messages ship/#");
    assert!(after.len() == 1510 && after[..1500] == before);
    let exported = io::read_to_string(cluster.node(follower).export("filter=ship/%23").1).unwrap();
    assert_eq!(exported.lines().count(), 1510);
    let log = cluster.nodes[next].take().unwrap().process.stop().stderr;
    assert!(!log.contains("[[history]]"), "{log}");
}

#[test]
fn a_lost_leader_breaks_off_a_relayed_export_and_a_successor_with_other_settings_warns() {
    let mut cluster = Cluster::new(SHIPS).started();
    let [leader, near, far] = cluster.leader();
    cluster.settings = SHIPS.replace("7d", "1d");
    for index in [near, far] {
        let text = cluster.configuration(index);
        cluster.nodes[index].as_mut().unwrap().reload_with(&cluster.folders[index], &text);
    }
    // More than the sockets on the way can hold.
    cluster.node(leader).log(0..384, QoS::AtLeastOnce, 64 << 10);
    let (_, body) = cluster.node(near).export("filter=ship/%23&format=csv");

    cluster.nodes[leader] = None;
    assert!(io::read_to_string(body).is_err());
    crate::http::wait_until(|| cluster.status(near)["leader"] != leader + 1);
    let [next, ..] = cluster.leader();
    cluster.node(next).process.stderr.wait_for("[[history]] settings differ");
}
