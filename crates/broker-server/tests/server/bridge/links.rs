//! Several links to one remote broker, and their budgets.

use std::time::Instant;

use broker_server::bridge::{BridgeState, Budget, Link, Period};
use broker_server::{MemoryPersistence, Message, QoS};

use super::lanes::{lane, settle_lanes};
use super::proxy::Proxy;
use super::site::{Kind, Site};
use super::{
    bridge, expect_numbers, publish_noisy, publish_numbers, ship, status, table, text, until,
};
use crate::embedded::serve;

fn link(proxy: &Proxy) -> Link {
    Link::new(format!("tcp://{}", proxy.address))
}

fn budget(bytes: u64) -> Option<Budget> {
    Some(Budget::new(bytes.try_into().unwrap(), Period::Month))
}

#[test]
fn the_next_link_carries_its_own_lanes_until_the_better_one_is_back() {
    for compress in [true, false] {
        let (shore, address) = serve(MemoryPersistence::new());
        let (harbour, satellite) = (Proxy::new(None), Proxy::new(Some(address)));
        let mut bridge = bridge(address);
        (bridge.url, bridge.links) = (String::new(), vec![link(&harbour), link(&satellite)]);
        (bridge.lanes, bridge.links[1].lanes) = (vec![lane("alarm")], Some(vec!["alarm".into()]));
        (bridge.compress, bridge.qos) = (compress, QoS::ExactlyOnce);
        let [mut log, mut alarms] =
            ["ship/log", "ship/alarm/fire"].map(|topic| shore.subscribe(topic).unwrap());
        let (ship, _) = ship(MemoryPersistence::new(), &bridge);
        for round in 0..3 {
            let numbers = 100 * round..100 * (round + 1);
            status(&ship, |now| now.links[1].is_in_use && !now.lanes[1].is_connected);
            publish_numbers(&ship, "ship/log", numbers.clone());
            publish_numbers(&ship, "ship/alarm/fire", numbers.clone());
            assert_eq!(expect_numbers(&mut alarms, numbers.clone()), 0);
            status(&ship, |now| now.lanes[1].backlog.messages == 100);
            harbour.cut(Some(address));
            assert_eq!(expect_numbers(&mut log, numbers), 0);
            assert!(status(&ship, |_| true).links[0].is_in_use);
            harbour.cut(None);
        }
    }
}

#[test]
fn a_spent_budget_holds_all_but_the_alarms_and_loses_nothing() {
    const BYTES: u64 = 200_000;
    for (compress, root) in [(true, "ship"), (true, "orders"), (false, "ship")] {
        let (shore, address) = serve(MemoryPersistence::new());
        let proxy = Proxy::new(Some(address));
        let mut bridge = bridge(proxy.address);
        (bridge.lanes, bridge.budget, bridge.compress) =
            (vec![lane("alarm")], budget(BYTES), compress);
        bridge.lanes[0].over_budget = true;
        let (ship, _) = ship(MemoryPersistence::new(), &bridge);
        settle_lanes(&ship);
        let (from, to) = if root == "ship" { (&ship, &shore) } else { (&shore, &ship) };
        let [log, alarm] = ["log", "alarm/fire"].map(|topic| format!("{root}/{topic}"));
        let [mut logs, mut alarms] = [&log, &alarm].map(|topic| to.subscribe(topic).unwrap());
        publish_noisy(from, &log, 0..3000, 100);
        let spent =
            status(&ship, |now| now.state == BridgeState::OverBudget && !now.lanes[1].is_connected);
        assert!(spent.is_connected && spent.budget.unwrap().is_spent);
        let bytes = proxy.bytes();
        assert!(
            (BYTES * 95 / 100..BYTES * 101 / 100).contains(&bytes),
            "{bytes} {compress} {root}"
        );
        from.publish(&Message::new(&*alarm, "fire")).unwrap();
        assert_eq!(text(&mut alarms), "fire");

        bridge.budget = budget(100 * BYTES);
        ship.remove_bridge("shore");
        ship.add_bridge(&bridge).unwrap();
        expect_numbers(&mut logs, 0..3000);
        assert!(status(&ship, |_| true).budget.unwrap().used_bytes > 300_000);
    }
}

#[test]
fn the_next_link_takes_over_from_one_whose_budget_is_spent() {
    let (shore, address) = serve(MemoryPersistence::new());
    let [cheap, dear] = [(); 2].map(|()| Proxy::new(Some(address)));
    let mut bridge = bridge(address);
    (bridge.url, bridge.links) = (String::new(), vec![link(&cheap), link(&dear)]);
    (bridge.links[0].budget, bridge.qos) = (budget(50_000), QoS::ExactlyOnce);
    let mut office = shore.subscribe("ship/log").unwrap();
    let (ship, _) = ship(MemoryPersistence::new(), &bridge);
    publish_noisy(&ship, "ship/log", 0..1000, 100);
    assert_eq!(expect_numbers(&mut office, 0..1000), 0);
    assert!((45_000..50_500).contains(&cheap.bytes()), "{}", cheap.bytes());
    status(&ship, |now| now.links[1].is_in_use && now.state == BridgeState::Connected);
}

#[test]
fn a_link_that_is_taken_out_and_put_back_keeps_its_count() {
    let (shore, address) = serve(MemoryPersistence::new());
    let [first, second] = [(); 2].map(|()| Proxy::new(Some(address)));
    let mut bridge = bridge(address);
    (bridge.url, bridge.links) = (String::new(), vec![link(&first)]);
    (bridge.budget, bridge.links[0].budget) = (budget(5_000_000), budget(1_000_000));
    let mut office = shore.subscribe("ship/log").unwrap();
    let (ship, _) = ship(MemoryPersistence::new(), &bridge);
    publish_noisy(&ship, "ship/log", 0..100, 200);
    expect_numbers(&mut office, 0..100);
    first.cut(None);
    for links in [vec![link(&second)], bridge.links.clone()] {
        bridge.links = links;
        ship.remove_bridge("shore");
        ship.add_bridge(&bridge).unwrap();
    }
    status(&ship, |now| now.links[0].budget.as_ref().is_some_and(|own| own.used_bytes > 15_000));
}

#[test]
fn a_kill_forgets_nothing_that_was_spent() {
    let shore = Site::shore(Kind::Holdfast);
    let proxy = Proxy::new(Some(shore.mqtt));
    let keys = "compress = false\nbudget = { bytes = '20kB', per = 'month' }";
    let mut ship = Site::new(Kind::Holdfast, table(proxy.address) + keys).started();
    ship.flood("ship/log", 0..3000);
    until(|| {
        (ship.bridge()["state"] == "over-budget" && ship.bridge()["connected"] == false)
            .then_some(())
    });
    // This is on disk once it is acknowledged, and so is all before it.
    ship.publish("ship/log", 3000..3001);
    let bytes = proxy.bytes();
    ship.start();
    let status = until(|| Some(ship.bridge()).filter(|status| status["state"] == "over-budget"));
    assert!(status["budget"]["used_bytes"].as_u64() >= Some(19_000) && bytes < 20_200, "{status}");
    assert_eq!((&status["connections"], &status["link_bytes_sent"]), (&0.into(), &0.into()));
}

#[test]
fn a_rate_cap_holds_in_either_direction() {
    let (shore, address) = serve(MemoryPersistence::new());
    let mut bridge = bridge(address);
    bridge.max_bytes_per_second = 20_000.try_into().ok();
    let (ship, _) = ship(MemoryPersistence::new(), &bridge);
    settle_lanes(&ship);
    for (from, to, topic) in [(&ship, &shore, "ship/log"), (&shore, &ship, "orders/log")] {
        let (mut listener, began) = (to.subscribe(topic).unwrap(), Instant::now());
        publish_noisy(from, topic, 0..100, 200);
        expect_numbers(&mut listener, 0..100);
        assert!(began.elapsed().as_millis() > 700, "{:?}", began.elapsed());
    }
}
