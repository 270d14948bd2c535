//! Which messages cross, under what names, and how often.

use broker_server::bridge::BridgeProtocol;
use broker_server::{MemoryPersistence, Message, QoS};
use mqtt_codec::Property;
use mqtt_codec::Version::V5;

use super::proxy::Proxy;
use super::{bridge, settle, ship, status, text, until};
use crate::embedded::{receive, serve};
use crate::mqtt::{Login, Publication};

const PROTOCOLS: [BridgeProtocol; 3] =
    [BridgeProtocol::Auto, BridgeProtocol::V3_1_1, BridgeProtocol::V3_1_1Plain];

#[test]
fn a_filter_that_goes_both_ways_maps_its_prefix_and_gives_no_echo() {
    for protocol in PROTOCOLS {
        let (shore, address) = serve(MemoryPersistence::new());
        let mut bridge = bridge(address);
        (bridge.inbound, bridge.protocol) = (bridge.outbound.clone(), protocol);
        bridge.remote_prefix = "fleet/7/".into();
        let (ship, _) = ship(MemoryPersistence::new(), &bridge);
        let mut office = shore.subscribe("fleet/7/ship/chat").unwrap();
        let mut crew = ship.subscribe("ship/chat").unwrap();
        // The same words each way, so that an echo cannot be told by them alone.
        for (round, words) in ["ahoy", "ahoy", "ahoy", "over", "out"].into_iter().enumerate() {
            let (from, topic) =
                if round % 2 == 0 { (&ship, "ship/chat") } else { (&shore, "fleet/7/ship/chat") };
            from.publish(&Message::new(topic, words)).unwrap();
            assert_eq!([text(&mut office), text(&mut crew)], [words; 2], "{protocol:?}");
        }
    }
}

#[test]
fn retained_messages_cross_with_their_flag_and_not_again_at_a_reconnection() {
    for protocol in [BridgeProtocol::Auto, BridgeProtocol::V3_1_1] {
        let ((shore, address), (ship, _)) =
            (serve(MemoryPersistence::new()), serve(MemoryPersistence::new()));
        let link = Proxy::new(Some(address));
        let retained = |topic: &str, words: &str| Message::new(topic, words).retained();
        let (mut office, mut crew) =
            (shore.subscribe("ship/depth").unwrap(), ship.subscribe("orders/#").unwrap());
        let mut bridge = bridge(link.address);
        bridge.protocol = protocol;
        for words in ["from before", "after a cut"] {
            ship.publish(&retained("ship/depth", words)).unwrap();
            shore.publish(&retained("orders/route", words)).unwrap();
            if words == "from before" {
                ship.add_bridge(&bridge).unwrap();
            }
            assert_eq!([text(&mut office), text(&mut crew)], [words; 2]);
            assert_eq!(
                receive(&mut shore.subscribe("ship/depth").unwrap()),
                retained("ship/depth", words)
            );
            assert_eq!(
                receive(&mut ship.subscribe("orders/#").unwrap()),
                retained("orders/route", words)
            );
            // The second time, the acknowledgement of the order has crossed too.
            settle(&ship);
            settle(&ship);
            let connections = status(&ship, |_| true).connections;
            link.cut(Some(address));
            status(&ship, |now| now.connections > connections);
            settle(&ship);
        }
    }
}

#[test]
fn properties_cross_both_ways() {
    let (_shore, address) = serve(MemoryPersistence::new());
    let (ship, aboard) = ship(MemoryPersistence::new(), &bridge(address));
    settle(&ship);
    let list = [Property::ContentType("text/plain"), Property::UserProperty("a", "b")];
    for (from, to, topic) in [(aboard, address, "ship/log"), (address, aboard, "orders/route")] {
        let mut reader = Login::clean(V5, "reader").open(to).subscribed(topic, QoS::AtLeastOnce);
        let message = Publication::new(topic, "words", QoS::AtLeastOnce).with(list);
        Login::clean(V5, "writer").open(from).publish(&message);
        assert_eq!(reader.receive(), message);
    }
}

#[test]
fn several_bridges_each_keep_their_own_pace() {
    let ((shore, address), dead_link) = (serve(MemoryPersistence::new()), Proxy::new(None));
    let (ship, _) = ship(MemoryPersistence::new(), &bridge(address));
    let mut spare = bridge(dead_link.address);
    spare.name = "spare".into();
    ship.add_bridge(&spare).unwrap();
    assert!(ship.add_bridge(&spare).unwrap_err().to_string().contains("already running"));
    let mut office = shore.subscribe("ship/#").unwrap();
    ship.publish(&Message::new("ship/log", "words")).unwrap();
    assert_eq!(text(&mut office), "words");
    until(|| (ship.bridges().unwrap()[1].backlog.messages == 1).then_some(()));
}

#[test]
fn compression_shrinks_the_link_and_can_be_turned_off() {
    let [compressed, plain] = [true, false].map(|compress| {
        let (shore, address) = serve(MemoryPersistence::new());
        let mut bridge = bridge(address);
        bridge.compress = compress;
        let (ship, _) = ship(MemoryPersistence::new(), &bridge);
        settle(&ship);
        let (mut office, mut crew) =
            (shore.subscribe("ship/log").unwrap(), ship.subscribe("orders/#").unwrap());
        let words = "all is well ".repeat(20_000);
        ship.publish(&Message::new("ship/log", &*words)).unwrap();
        shore.publish(&Message::new("orders/route", &*words)).unwrap();
        assert!(text(&mut office) == words && text(&mut crew) == words);
        let status = status(&ship, |_| true);
        assert_eq!(status.is_compressed, compress);
        [status.link_bytes_sent, status.link_bytes_received]
    });
    assert!(compressed.iter().all(|bytes| *bytes < 5000), "{compressed:?}");
    assert!(plain.iter().all(|bytes| *bytes > 240_000), "{plain:?}");
}
