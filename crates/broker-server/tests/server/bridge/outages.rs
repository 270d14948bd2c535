//! The link goes, and comes back.

use std::time::Duration;

use broker_server::bridge::BridgeState;
use broker_server::{MemoryPersistence, Message, QoS};
use mqtt_codec::Version::V5;

use super::proxy::Proxy;
use super::{
    bridge, expect_numbers, publish_noisy, publish_numbers, settle, ship, status, table, text,
    until,
};
use crate::embedded::serve;
use crate::faulty_store::{Call, Fault, FaultyStore};
use crate::mqtt::{Login, Publication};
use crate::process::{Folder, LOOPBACK};

#[test]
fn a_backlog_survives_kills_and_drains_by_itself_exactly_once() {
    let ((shore, address), link) = (serve(MemoryPersistence::new()), Proxy::new(None));
    let mut office = shore.subscribe("ship/#").unwrap();
    let folder = Folder::with("ship.toml", table(link.address) + "qos = 2\ncompress = false");
    let start = || folder.start(&format!("{LOOPBACK} --config ship.toml"));
    let mut ship = start();
    let mut sensor = Login::clean(V5, "sensor").open(ship.stderr.listening("tcp"));
    for number in 0..300 {
        let qos = QoS::from_level((number % 3) as u8).unwrap();
        sensor.publish(&Publication::new("ship/log", format!("{number:100}"), qos));
    }
    for _ in 0..3 {
        drop(ship);
        link.cut(None);
        ship = start();
        link.stall_after(9000, address);
    }
    link.cut(Some(address));
    assert_eq!(expect_numbers(&mut office, 0..300), 0);
}

#[test]
fn a_link_that_goes_silent_in_mid_drain_loses_nothing_whether_or_not_its_connection_survives() {
    for survives in [true, false] {
        let ((shore, address), link) = (serve(MemoryPersistence::new()), Proxy::new(None));
        let mut office = shore.subscribe("ship/#").unwrap();
        let mut bridge = bridge(link.address);
        if !survives {
            bridge.timeout = Duration::from_millis(300);
            bridge.min_bytes_per_second = 100_000.try_into().unwrap();
        }
        let (ship, _) = ship(MemoryPersistence::new(), &bridge);
        publish_noisy(&ship, "ship/log", 0..2000, 8);
        link.stall_after(2000, address);
        link.resume(survives);
        expect_numbers(&mut office, 0..2000);
        let status = status(&ship, |now| now.messages_sent >= 2000);
        assert_eq!(status.connections == 1, survives, "{status:?}");
    }
}

#[test]
fn the_status_tells_of_the_backlog_and_then_of_the_link() {
    let ((_shore, address), link) = (serve(MemoryPersistence::new()), Proxy::new(None));
    let (ship, _) = ship(MemoryPersistence::new(), &bridge(link.address));
    publish_numbers(&ship, "ship/log", 0..50);
    let down = status(&ship, |now| now.backlog.messages == 50 && now.last_error.is_some());
    assert_eq!(
        (down.state, down.connections, down.backlog.in_flight),
        (BridgeState::Connecting, 0, 0)
    );
    assert!(down.backlog.oldest_age.is_some() && down.backlog.bytes > 0, "{down:?}");

    link.cut(Some(address));
    let up = status(&ship, |now| now.messages_sent == 50 && now.backlog.oldest_age.is_none());
    assert_eq!((up.state, up.version, up.is_compressed), (BridgeState::Connected, Some(V5), true));
    assert!(up.link_bytes_sent > down.link_bytes_sent && up.link_bytes_received > 0, "{up:?}");
}

#[test]
fn qos_0_waits_out_an_outage_unless_the_bridge_is_told_otherwise() {
    for keeps in [true, false] {
        let ((shore, address), link) = (serve(MemoryPersistence::new()), Proxy::new(None));
        let mut office = shore.subscribe("ship/log").unwrap();
        let mut bridge = bridge(link.address);
        bridge.keep_qos0 = keeps;
        let (ship, _) = ship(MemoryPersistence::new(), &bridge);
        let publish =
            |text: &str| ship.publish(&Message::new("ship/log", text).with_qos(QoS::AtMostOnce));
        publish("while down").unwrap();
        let attempts = status(&ship, |_| true).link_bytes_sent;
        status(&ship, |now| now.link_bytes_sent > attempts);
        link.cut(Some(address));
        settle(&ship);
        publish("while up").unwrap();
        assert_eq!(text(&mut office), if keeps { "while down" } else { "while up" });
    }
}

#[test]
fn what_comes_in_is_acknowledged_only_once_it_is_on_disk() {
    let ((shore, address), store) = (serve(MemoryPersistence::new()), FaultyStore::default());
    let (first, _) = ship(store.clone(), &bridge(address));
    settle(&first);
    let mut crew = first.subscribe("orders/#").unwrap();
    store.set(Call::Commit, Fault::Hold);
    shore.publish(&Message::new("orders/route", "Busan")).unwrap();
    assert_eq!(text(&mut crew), "Busan");
    store.set(Call::Commit, Fault::Fail);
    until(|| (!first.is_ready()).then_some(()));
    first.stop().unwrap_err();

    store.mend();
    let (second, _) = serve(store);
    let mut crew = second.subscribe("orders/#").unwrap();
    second.add_bridge(&bridge(address)).unwrap();
    assert_eq!(text(&mut crew), "Busan");
}
