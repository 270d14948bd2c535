//! One end has no room.

use broker_server::bridge::{BridgeProtocol, BridgeState};
use broker_server::persistence::Options;
use broker_server::{Broker, MemoryPersistence, Message, QoS, SegmentPersistence};

use super::{bridge, expect_numbers, publish_numbers, settle, ship, status};
use crate::embedded::serve;
use crate::process::Folder;

const COUNT: u32 = 400;

fn small_store(folder: &Folder) -> SegmentPersistence {
    let mut options = Options::default();
    options.max_bytes = Some(4 << 20);
    SegmentPersistence::open_with(folder.path("data"), options).unwrap()
}

/// More than a small store holds.
fn flood(broker: &Broker, topic: &str) {
    (0..COUNT).for_each(|number| {
        broker.publish(&Message::new(topic, format!("{number:16000}"))).unwrap()
    });
}

#[test]
fn a_full_remote_broker_is_waited_for_at_either_version() {
    for protocol in [BridgeProtocol::V5, BridgeProtocol::V3_1_1] {
        let folder = Folder::new();
        let (shore, address) = serve(small_store(&folder));
        drop(shore.subscribe_as("office", "ship/#").unwrap());
        let mut bridge = bridge(address);
        (bridge.protocol, bridge.compress) = (protocol, false);
        let (ship, _) = ship(MemoryPersistence::new(), &bridge);
        flood(&ship, "ship/log");
        assert!(
            status(&ship, |now| now.state == BridgeState::FarEndFull).messages_sent
                < u64::from(COUNT)
        );
        expect_numbers(&mut shore.subscribe_as("office", "ship/#").unwrap(), 0..COUNT);
        assert_eq!(status(&ship, |now| now.state == BridgeState::Connected).dead_letters, 0);
    }
}

#[test]
fn a_message_larger_than_the_remote_brokers_whole_store_is_set_aside_and_holds_up_no_other() {
    for qos in [QoS::AtLeastOnce, QoS::ExactlyOnce] {
        let folder = Folder::new();
        let (shore, address) = serve(small_store(&folder));
        let mut office = shore.subscribe_as("office", "ship/#").unwrap();
        let mut bridge = bridge(address);
        (bridge.protocol, bridge.qos, bridge.compress) = (BridgeProtocol::V5, qos, false);
        let (ship, _) = ship(MemoryPersistence::new(), &bridge);
        publish_numbers(&ship, "ship/log", 0..20);
        ship.publish(&Message::new("ship/video", vec![0; 5 << 20])).unwrap();
        publish_numbers(&ship, "ship/log", 20..40);

        expect_numbers(&mut office, 0..40);
        let end = status(&ship, |now| now.dead_letters == 1 && now.backlog.in_flight == 0);
        assert_eq!(end.state, BridgeState::Connected);
        let cause = end.last_error.unwrap();
        assert!(cause.contains("Implementation specific error"), "{cause}");
    }
}

#[test]
fn while_this_end_is_full_messages_wait_at_the_remote_broker() {
    let ((shore, address), folder) = (serve(MemoryPersistence::new()), Folder::new());
    let mut bridge = bridge(address);
    bridge.compress = false;
    let (ship, _) = ship(small_store(&folder), &bridge);
    drop(ship.subscribe_as("crew", "orders/#").unwrap());
    settle(&ship);
    flood(&shore, "orders/route");
    status(&ship, |now| {
        now.last_error.as_ref().is_some_and(|error| error.contains("storage is full"))
    });
    expect_numbers(&mut ship.subscribe_as("crew", "orders/#").unwrap(), 0..COUNT);
}
