//! Lanes: what goes first, what is replaced, and what becomes of a backlog when they change.
//!
//! Each case runs over a trunk, and with a connection for each lane, as to any other broker.

use std::time::Duration;

use broker_server::bridge::{Bridge, BridgeState, Lane};
use broker_server::{Broker, MemoryPersistence, Message, QoS, Subscription};

use super::proxy::Proxy;
use super::{bridge, expect_numbers, publish_noisy, publish_numbers, ship, status, text, until};
use crate::embedded::{receive, serve};

/// A lane for `ship/NAME/#` and `orders/NAME/#`, which the bridge's own filters match too.
pub(super) fn lane(name: &str) -> Lane {
    let mut lane = Lane::new(name);
    (lane.outbound, lane.inbound) =
        (vec![format!("ship/{name}/#")], vec![format!("orders/{name}/#")]);
    lane
}

/// Waits until every lane has sent a message, and so the shore has read its SUBSCRIBE.
pub(super) fn settle_lanes(ship: &Broker) {
    let before = status(ship, |now| now.state == BridgeState::Connected).lanes;
    for lane in before.iter().filter(|lane| !lane.is_removed) {
        ship.publish(&Message::new(format!("ship/{}/settled", lane.name), "")).unwrap();
        let has_sent = |now: &broker_server::bridge::LaneStatus| {
            now.name == lane.name && now.messages_sent > lane.messages_sent
        };
        status(ship, |now| now.lanes.iter().any(has_sent) && now.backlog.oldest_age.is_none());
    }
}

struct Pair {
    shore: Broker,
    ship: Broker,
    link: Proxy,
    bridge: Bridge,
    address: std::net::SocketAddr,
}

impl Pair {
    /// The ship has connected, and the link is up.
    fn each(change: impl Fn(&mut Bridge)) -> impl Iterator<Item = Self> {
        [true, false].into_iter().map(move |compress| {
            let (shore, address) = serve(MemoryPersistence::new());
            let link = Proxy::new(Some(address));
            let mut bridge = bridge(link.address);
            bridge.compress = compress;
            change(&mut bridge);
            let (ship, _) = ship(MemoryPersistence::new(), &bridge);
            settle_lanes(&ship);
            Self { shore, ship, link, bridge, address }
        })
    }

    fn go_down(&self) {
        self.link.cut(None);
        status(&self.ship, |now| now.lanes.iter().all(|lane| !lane.is_connected));
    }

    fn come_up(&self) {
        self.link.cut(Some(self.address));
    }

    fn change_lanes(&mut self, lanes: Vec<Lane>) {
        self.bridge.lanes = lanes;
        self.ship.remove_bridge("shore");
        self.ship.add_bridge(&self.bridge).unwrap();
    }
}

/// The next `count` payloads as numbers, sorted.
fn sorted(subscription: &mut Subscription, count: usize) -> Vec<u32> {
    let mut numbers = Vec::from_iter((0..count).map(|_| text(subscription).parse().unwrap()));
    numbers.sort_unstable();
    numbers
}

#[test]
fn an_alarm_passes_a_backlog_in_either_direction() {
    // The backlog would take ten minutes at this rate.
    for pair in Pair::each(|bridge| {
        bridge.lanes = vec![lane("alarm")];
        bridge.max_bytes_per_second = 2000.try_into().ok();
    }) {
        pair.go_down();
        let ends = [(&pair.ship, &pair.shore, "ship"), (&pair.shore, &pair.ship, "orders")];
        let listeners = ends.map(|(from, to, root)| {
            publish_noisy(from, &format!("{root}/log"), 0..2000, 600);
            ["log", "alarm/fire"].map(|topic| to.subscribe(&format!("{root}/{topic}")).unwrap())
        });
        pair.come_up();
        for ((from, _, root), [mut log, mut alarms]) in ends.into_iter().zip(listeners) {
            expect_numbers(&mut log, 0..1);
            from.publish(&Message::new(format!("{root}/alarm/fire"), "fire")).unwrap();
            assert_eq!(text(&mut alarms), "fire");
        }
        let lanes = status(&pair.ship, |now| now.lanes[0].messages_received == 1).lanes;
        assert!(lanes[1].messages_sent < 500 && lanes[1].messages_received < 500, "{lanes:?}");
    }
}

#[test]
fn a_message_that_two_lanes_match_crosses_once_and_neither_sends_it_back() {
    for pair in Pair::each(|bridge| {
        (bridge.outbound, bridge.inbound) = (vec!["#".into()], vec!["#".into()]);
        bridge.lanes = vec![lane("alarm")];
    }) {
        let mut ends = [&pair.shore, &pair.ship].map(|end| end.subscribe("+/+/count").unwrap());
        let mut numbers = 0..;
        // Whatever came twice would do so before the later rounds are through.
        for _ in 0..3 {
            for topic in ["ship/alarm/count", "orders/alarm/count", "other/log/count"] {
                for from in [&pair.ship, &pair.shore] {
                    let number = numbers.next().unwrap().to_string();
                    from.publish(&Message::new(topic, &*number)).unwrap();
                    ends.iter_mut().for_each(|end| assert_eq!(text(end), number, "{topic}"));
                }
            }
        }
    }
}

#[test]
fn only_the_latest_of_each_topic_crosses_and_the_rest_are_counted() {
    for pair in Pair::each(|bridge| {
        bridge.lanes = vec![lane("position")];
        bridge.lanes[0].latest_only = true;
    }) {
        let mut office = pair.shore.subscribe("ship/position/+").unwrap();
        pair.go_down();
        publish_numbers(&pair.ship, "ship/position/bow", 0..100);
        publish_numbers(&pair.ship, "ship/position/stern", 100..200);
        let waiting = status(&pair.ship, |now| now.messages_replaced == 198);
        assert_eq!([waiting.lanes[0].backlog.messages, waiting.backlog.messages], [2, 2]);
        pair.come_up();
        assert_eq!([text(&mut office), text(&mut office)], ["99", "199"]);
        publish_numbers(&pair.ship, "ship/position/bow", 200..201);
        assert_eq!(text(&mut office), "200");
    }
}

#[test]
fn the_latest_may_be_at_qos_0_even_if_the_bridge_keeps_no_other() {
    for pair in Pair::each(|bridge| {
        (bridge.lanes, bridge.keep_qos0) = (vec![lane("position")], false);
        bridge.lanes[0].latest_only = true;
    }) {
        let mut office = pair.shore.subscribe("ship/position/bow").unwrap();
        pair.go_down();
        publish_numbers(&pair.ship, "ship/position/bow", 0..1);
        let mut latest = Message::new("ship/position/bow", "1");
        latest.qos = QoS::AtMostOnce;
        pair.ship.publish(&latest).unwrap();
        status(&pair.ship, |now| now.messages_replaced == 1);
        pair.come_up();
        assert_eq!(text(&mut office), "1");
    }
}

#[test]
fn a_topic_that_rests_sends_its_latest_when_the_interval_is_over() {
    for pair in Pair::each(|bridge| {
        bridge.lanes = vec![lane("position")];
        (bridge.lanes[0].latest_only, bridge.lanes[0].min_interval) =
            (true, Some(Duration::from_millis(500)));
    }) {
        let mut office = pair.shore.subscribe("ship/position/bow").unwrap();
        publish_numbers(&pair.ship, "ship/position/bow", 0..300);
        let earlier =
            std::iter::repeat_with(|| text(&mut office)).take_while(|last| last != "299").count();
        status(&pair.ship, |now| now.messages_replaced == 299 - earlier as u64);
        assert!(earlier < 150, "{earlier}");
    }
}

#[test]
fn a_lane_has_its_own_prefix_and_may_go_at_qos_0() {
    for pair in Pair::each(|bridge| {
        (bridge.remote_prefix, bridge.qos) = ("fleet/7/".into(), QoS::ExactlyOnce);
        bridge.lanes = vec![lane("weather")];
        (bridge.lanes[0].remote_prefix, bridge.lanes[0].qos) =
            (Some("public/".into()), Some(QoS::AtMostOnce));
    }) {
        let mut office = pair.shore.subscribe("#").unwrap();
        pair.go_down();
        pair.ship.publish(&Message::new("ship/weather/wind", "9")).unwrap();
        pair.come_up();
        let message = receive(&mut office);
        assert_eq!((&*message.topic, message.qos), ("public/ship/weather/wind", QoS::AtMostOnce));
        pair.ship.publish(&Message::new("ship/log", "")).unwrap();
        assert_eq!(&*receive(&mut office).topic, "fleet/7/ship/log");
        status(&pair.ship, |now| now.backlog.oldest_age.is_none());
    }
}

#[test]
fn what_waits_aboard_crosses_once_however_the_lanes_change() {
    for mut pair in Pair::each(|bridge| bridge.qos = QoS::ExactlyOnce) {
        let mut office = pair.shore.subscribe("ship/a/count").unwrap();
        pair.go_down();
        let mut renamed = lane("a");
        renamed.name = "b".into();
        let layouts = [vec![lane("a")], vec![], vec![lane("a")], vec![renamed, lane("a")], vec![]];
        publish_numbers(&pair.ship, "ship/a/count", 0..10);
        for (round, lanes) in (1..).zip(layouts) {
            pair.change_lanes(lanes);
            publish_numbers(&pair.ship, "ship/a/count", 10 * round..10 * round + 10);
        }
        let waiting = status(&pair.ship, |now| now.backlog.messages == 60);
        let lanes =
            waiting.lanes.iter().map(|lane| (&*lane.name, lane.is_removed, lane.backlog.messages));
        assert_eq!(
            Vec::from_iter(lanes),
            [("a", true, 20), ("b", true, 10), ("default", false, 30)]
        );
        pair.come_up();
        assert_eq!(sorted(&mut office, 60), Vec::from_iter(0..60));
        status(&pair.ship, |now| now.lanes.len() == 1 && now.messages_sent == 60);
        publish_numbers(&pair.ship, "ship/a/count", 60..61);
        assert_eq!(text(&mut office), "60");
    }
}

#[test]
fn what_waits_ashore_comes_in_after_a_lane_is_added_and_after_it_is_removed() {
    for mut pair in Pair::each(|_| {}) {
        let mut crew = pair.ship.subscribe("orders/a/count").unwrap();
        pair.go_down();
        publish_numbers(&pair.shore, "orders/a/count", 0..1500);
        pair.change_lanes(vec![lane("a")]);
        pair.come_up();
        assert_eq!(expect_numbers(&mut crew, 0..1500), 0);

        // Once the default lane has ceded the topic, an order comes only on the new one.
        settle_lanes(&pair.ship);
        let mut numbers = 1500..;
        until(|| {
            let quiet = crew.recv_timeout(Duration::from_secs(3)).unwrap().is_none();
            let (before, number) = (status(&pair.ship, |_| true), quiet.then(|| numbers.next())??);
            publish_numbers(&pair.shore, "orders/a/count", number..number + 1);
            publish_numbers(&pair.shore, "orders/log", 0..1);
            let received = |now: &broker_server::bridge::BridgeStatus, lane: usize| {
                now.lanes[lane].messages_received - before.lanes[lane].messages_received
            };
            let after = status(&pair.ship, |now| received(now, 0) == 1 && received(now, 1) > 0);
            assert_eq!(text(&mut crew), number.to_string());
            (after.possible_repeats == before.possible_repeats).then_some(())
        });

        pair.go_down();
        publish_numbers(&pair.shore, "orders/a/count", 2000..2010);
        pair.change_lanes(Vec::new());
        pair.come_up();
        expect_numbers(&mut crew, 2000..2010);
        status(&pair.ship, |now| now.lanes.len() == 1);
    }
}

#[test]
fn a_removed_filter_drains_without_repeating_what_an_earlier_lane_brings() {
    for mut pair in Pair::each(|bridge| bridge.lanes = vec![lane("a")]) {
        let mut crew = pair.ship.subscribe("orders/#").unwrap();
        pair.go_down();
        publish_numbers(&pair.shore, "orders/a/count", 0..10);
        publish_numbers(&pair.shore, "orders/log", 10..11);
        pair.bridge.inbound.clear();
        pair.change_lanes(vec![lane("a")]);
        pair.come_up();
        assert_eq!(sorted(&mut crew, 11), Vec::from_iter(0..11));
        status(&pair.ship, |now| now.lanes.iter().map(|lane| lane.messages_received).eq([10, 1]));
    }
}

#[test]
fn a_large_message_goes_on_where_it_was_cut_in_either_direction() {
    let pair =
        Pair::each(|bridge| bridge.max_bytes_per_second = 200_000.try_into().ok()).next().unwrap();
    let mut file = vec![0; 400_000];
    fastrand::Rng::with_seed(1).fill(&mut file);
    for (from, to, topic) in
        [(&pair.ship, &pair.shore, "ship/chart"), (&pair.shore, &pair.ship, "orders/chart")]
    {
        let (mut listener, before) = (to.subscribe(topic).unwrap(), pair.link.bytes());
        from.publish(&Message::new(topic, file.clone())).unwrap();
        for part in [200_000, 300_000] {
            until(|| (pair.link.bytes() - before > part).then_some(()));
            pair.come_up();
        }
        assert!(receive(&mut listener).payload == file);
        let bytes = pair.link.bytes() - before;
        assert!(bytes < 590_000, "{bytes}");
    }
}
