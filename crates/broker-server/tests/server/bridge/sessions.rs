//! What changes between runs, or between connections: the filters, the store, the remote broker.

use broker_server::bridge::{Bridge, BridgeState};
use broker_server::{MemoryPersistence, Message, QoS, SegmentPersistence};
use mqtt_codec::Version::V5;

use super::proxy::Proxy;
use super::{bridge, expect_numbers, publish_numbers, settle, ship, status, table, text, until};
use crate::embedded::serve;
use crate::faulty_store::{Call, FaultyStore};
use crate::mqtt::{Event, ID, Login, Publication};
use crate::process::{Folder, LOOPBACK};

/// The subscriptions that a bridge recognises its remote session by.
const MARKERS: u64 = 4;

fn with_filters(mut bridge: Bridge, outbound: &[&str], inbound: &str) -> Bridge {
    bridge.outbound = outbound.iter().map(|filter| filter.to_string()).collect();
    bridge.inbound = vec![inbound.into()];
    bridge
}

#[test]
fn a_filter_that_is_removed_delivers_its_backlog_and_takes_nothing_new() {
    let ((shore, address), link) = (serve(MemoryPersistence::new()), Proxy::new(None));
    let (mut office, folder) = (shore.subscribe("ship/+/#").unwrap(), Folder::new());
    let run = |outbound: &[&str]| {
        let store = SegmentPersistence::open(folder.path("data")).unwrap();
        ship(store, &with_filters(bridge(link.address), outbound, "orders/#")).0
    };
    publish_numbers(&run(&["ship/#"]), "ship/old", 0..5);
    for numbers in [5..10, 10..15] {
        let ship = run(&["ship/new"]);
        publish_numbers(&ship, "ship/old", 100..101);
        publish_numbers(&ship, "ship/new", numbers);
    }
    link.cut(Some(address));
    let ship = run(&["ship/new"]);
    assert_eq!(expect_numbers(&mut office, 0..15), 0);
    publish_numbers(&ship, "ship/old", 100..101);
    publish_numbers(&ship, "ship/new", 15..16);
    assert_eq!(expect_numbers(&mut office, 15..16), 0);
    drop(ship);

    // Once it has drained it is gone, and can be had again.
    assert_eq!(run(&["ship/new"]).stats().subscriptions, 2);
    let ship = run(&["ship/#"]);
    publish_numbers(&ship, "ship/old", 16..17);
    expect_numbers(&mut office, 16..17);
}

#[test]
fn the_remote_session_keeps_its_name_through_snapshots_and_loses_a_removed_filter() {
    let ((shore, address), store) = (serve(MemoryPersistence::new()), FaultyStore::default());
    let (first, _) = ship(store.clone(), &with_filters(bridge(address), &["ship/#"], "old/#"));
    settle(&first);
    until(|| {
        first.publish(&Message::new("filler", [0; 20_000]).retained()).unwrap();
        store.has_seen(Call::Reclaim).then_some(())
    });
    first.stop().unwrap();

    let (second, _) = ship(store, &with_filters(bridge(address), &["ship/#"], "new/#"));
    settle(&second);
    assert_eq!(shore.stats().clients_total, 1);
    until(|| (shore.stats().subscriptions == 1 + MARKERS).then_some(()));
    let mut crew = second.subscribe("new/#").unwrap();
    shore.publish(&Message::new("new/route", "Busan")).unwrap();
    assert_eq!(text(&mut crew), "Busan");
}

#[test]
fn a_bridge_that_is_taken_out_of_the_file_is_warned_of_and_goes_on_collecting() {
    let ((shore, address), link) = (serve(MemoryPersistence::new()), Proxy::new(None));
    let mut office = shore.subscribe("ship/#").unwrap();
    let folder = Folder::with("ship.toml", table(link.address));
    for (number, flags) in ["--config ship.toml", ""].into_iter().enumerate() {
        let mut ship = folder.start(&format!("{LOOPBACK} {flags}"));
        let mut sensor = Login::clean(V5, "sensor").open(ship.stderr.listening("tcp"));
        sensor.publish(&Publication::new("ship/log", number.to_string(), QoS::AtLeastOnce));
        assert_eq!(ship.stop().stderr.contains("this bridge is not configured"), flags.is_empty());
    }
    let (ship, _) = serve(SegmentPersistence::open(folder.path("data")).unwrap());
    assert_eq!(status(&ship, |now| now.backlog.messages == 2).state, BridgeState::Removed);
    ship.add_bridge(&bridge(address)).unwrap();
    assert_eq!(expect_numbers(&mut office, 0..2), 0);
}

#[test]
fn a_new_store_loses_nothing_to_the_session_that_the_old_one_left() {
    let (shore, address) = serve(MemoryPersistence::new());
    let mut old =
        Login::persistent(V5, "ship-7").open(address).subscribed("orders/#", QoS::ExactlyOnce);
    old.send(&Publication::new("ship/log", "unreleased", QoS::ExactlyOnce).packet());
    old.expect(Event::PubRec(ID));
    old.disconnect();
    shore.publish(&Message::new("orders/route", "Busan")).unwrap();

    let (ship, _) = serve(MemoryPersistence::new());
    let (mut office, mut crew) =
        (shore.subscribe("ship/#").unwrap(), ship.subscribe("orders/#").unwrap());
    let mut bridge = bridge(address);
    (bridge.client_id, bridge.qos) = (Some("ship-7".into()), QoS::ExactlyOnce);
    ship.add_bridge(&bridge).unwrap();
    publish_numbers(&ship, "ship/log", 0..3);
    assert_eq!((expect_numbers(&mut office, 0..3), &*text(&mut crew)), (0, "Busan"));
}

#[test]
fn a_remote_broker_that_has_lost_its_session_is_subscribed_to_again_and_has_nothing_swallowed() {
    let ((old, address), (new, new_address)) =
        (serve(MemoryPersistence::new()), serve(MemoryPersistence::new()));
    let link = Proxy::new(Some(address));
    let mut bridge = bridge(link.address);
    bridge.qos = QoS::ExactlyOnce;
    let (ship, _) = ship(MemoryPersistence::new(), &bridge);
    let mut crew = ship.subscribe("orders/#").unwrap();
    let order = |words| Message::new("orders/route", words).with_qos(QoS::ExactlyOnce);
    settle(&ship);
    until(|| (ship.stats().messages_inflight == 0).then_some(()));
    // The stall comes with the PUBREC, so the ship is left holding the first packet id.
    link.limit(1);
    old.publish(&order("Busan")).unwrap();
    assert_eq!(text(&mut crew), "Busan");

    link.cut(Some(new_address));
    until(|| (new.stats().subscriptions == 1 + MARKERS).then_some(()));
    new.publish(&order("Kobe")).unwrap();
    assert_eq!(text(&mut crew), "Kobe");
}

#[test]
fn a_remote_broker_that_is_gone_back_to_holds_no_packet_id_from_before() {
    let [(main, main_address), (_standby, standby_address)] =
        [(); 2].map(|()| serve(MemoryPersistence::new()));
    let (ship, _) = serve(MemoryPersistence::new());
    let mut office = main.subscribe("ship/log").unwrap();
    let visit = |address| {
        let mut bridge = bridge(address);
        (bridge.client_id, bridge.qos) = (Some("ship-7".into()), QoS::ExactlyOnce);
        ship.add_bridge(&bridge).unwrap();
        settle(&ship);
    };
    for address in [main_address, standby_address] {
        visit(address);
        ship.remove_bridge("shore");
    }
    // As if their PUBRELs had gone to the standby, and their turn had come round again.
    let mut ghost = Login::persistent(V5, "ship-7").resume(main_address);
    for id in (1..=9).filter_map(mqtt_codec::PacketId::new) {
        ghost.send(&Publication { id, ..Publication::new("ghost", "", QoS::ExactlyOnce) }.packet());
        ghost.expect(Event::PubRec(id));
    }
    visit(main_address);
    publish_numbers(&ship, "ship/log", 0..3);
    expect_numbers(&mut office, 0..3);
}
