//! Bridges to mocks of Azure Event Grid and AWS IoT Core, written from their documentation.

mod mock;

use std::time::Duration;

use broker_server::bridge::{BridgeProtocol, BridgeState};
use broker_server::{MemoryPersistence, Message, QoS};

use self::mock::{Cloud, Vendor};
use super::lanes::lane;
use super::{bridge, publish_numbers, ship, status, text, until};

#[test]
fn azure_gets_a_connect_with_no_user_properties_and_its_short_sessions_are_warned_of() {
    let cloud = Cloud::start(Vendor::Azure);
    let (ship, _) = ship(MemoryPersistence::new(), &bridge(cloud.address));
    publish_numbers(&ship, "ship/log", 0..3);
    let sent = status(&ship, |now| now.messages_sent == 3);
    assert_eq!(sent.version, Some(mqtt_codec::Version::V5));
    assert!(sent.last_error.unwrap().contains("keeps this bridge's session for only 1h"));

    // It ends a session at 100 queued messages. That is noticed, and the bridge subscribes again.
    let (mut crew, refusals) = (ship.subscribe("orders/#").unwrap(), cloud.refusals());
    cloud.overflow_sessions();
    status(&ship, |now| now.restores_noticed == 1);
    until(|| cloud.publish("orders/route", "Busan").then_some(()));
    assert_eq!(text(&mut crew), "Busan");
    assert_eq!(cloud.refusals(), refusals, "the offers are not made again");
}

#[test]
fn aws_gets_eight_filters_at_a_time_and_no_qos_2() {
    for protocol in [BridgeProtocol::V5, BridgeProtocol::V3_1_1Plain] {
        let cloud = Cloud::start(Vendor::Aws);
        let mut bridge = bridge(cloud.address);
        bridge.inbound = Vec::from_iter((0..20).map(|number| format!("orders/{number}")));
        (bridge.qos, bridge.protocol, bridge.timeout) =
            (QoS::ExactlyOnce, protocol, Duration::from_secs(2));
        let (ship, _) = ship(MemoryPersistence::new(), &bridge);
        let mut crew = ship.subscribe("orders/#").unwrap();
        publish_numbers(&ship, "ship/log", 0..3);
        for number in 0..20 {
            until(|| cloud.publish(&format!("orders/{number}"), "go").then_some(()));
            assert_eq!(text(&mut crew), "go");
        }
        status(&ship, |now| now.messages_sent == 3 && now.backlog.oldest_age.is_none());
        let connections = status(&ship, |now| now.state == BridgeState::Connected).connections;
        cloud.hang_up();
        status(&ship, |now| now.connections > connections);
        publish_numbers(&ship, "ship/log", 3..4);
        status(&ship, |now| now.messages_sent == 4);
        assert_eq!(cloud.refusals(), 0, "{protocol:?}");
    }
}

#[test]
fn a_broker_that_ignores_no_local_gives_no_echo_and_loses_no_equal_message() {
    let cloud = Cloud::start(Vendor::Aws);
    let mut bridge = bridge(cloud.address);
    bridge.inbound = vec!["ship/#".into()];
    let (ship, _) = ship(MemoryPersistence::new(), &bridge);
    let mut crew = ship.subscribe("ship/#").unwrap();
    ship.publish(&Message::new("ship/lamp", "on")).unwrap();
    status(&ship, |now| now.messages_sent == 1);
    assert!(cloud.publish("ship/lamp", "on") && cloud.publish("ship/lamp", "off"));
    assert_eq!([(); 3].map(|()| text(&mut crew)), ["on", "on", "off"]);
}

#[test]
fn lanes_work_with_either_and_share_a_session_where_only_one_is_allowed() {
    for (vendor, protocol) in [
        (Vendor::Aws, BridgeProtocol::V5),
        (Vendor::Azure, BridgeProtocol::V5),
        (Vendor::Azure, BridgeProtocol::V3_1_1Plain),
    ] {
        let cloud = Cloud::start(vendor);
        let mut bridge = bridge(cloud.address);
        (bridge.lanes, bridge.protocol) = (vec![lane("alarm"), lane("weather")], protocol);
        (bridge.lanes[0].local_prefix, bridge.lanes[1].qos) =
            (Some("bridge/".into()), Some(QoS::AtMostOnce));
        let (ship, _) = ship(MemoryPersistence::new(), &bridge);
        if vendor == Vendor::Azure {
            status(&ship, |now| {
                now.last_error.as_ref().is_some_and(|text| text.contains("set one_session = true"))
            });
            ship.remove_bridge("shore");
            bridge.one_session = true;
            ship.add_bridge(&bridge).unwrap();
        }
        let mut crew = ship.subscribe("bridge/orders/#").unwrap();
        for (topic, count) in
            [("ship/log", 300), ("bridge/ship/alarm/fire", 200), ("ship/weather/wind", 100)]
        {
            publish_numbers(&ship, topic, 0..count);
        }
        status(&ship, |now| now.lanes.iter().map(|lane| lane.messages_sent).eq([200, 100, 300]));
        assert!(cloud.publish("orders/alarm/turn", "now"));
        assert_eq!(text(&mut crew), "now");
        cloud.hang_up();
        publish_numbers(&ship, "bridge/ship/alarm/fire", 200..201);
        status(&ship, |now| now.lanes[0].messages_sent == 201 && now.backlog.oldest_age.is_none());
    }
}
