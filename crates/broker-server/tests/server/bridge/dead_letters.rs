//! Messages that the remote broker will never take.

use std::net::SocketAddr;

use broker_server::bridge::BridgeProtocol;
use broker_server::{Broker, MemoryPersistence, Message, QoS, Settings};
use mqtt_codec::Property;
use mqtt_codec::Version::V5;
use serde_json::json;

use super::proxy::Proxy;
use super::{api, bridge, expect_numbers, publish_numbers, settle, ship, status, table, until};
use crate::embedded::serve;
use crate::mqtt::{Login, Publication};
use crate::process::Folder;

fn strict_shore() -> (Broker, SocketAddr) {
    let mut settings = Settings::default();
    (settings.max_packet_bytes, settings.max_topic_levels) = (1000, 3.try_into().unwrap());
    let shore = Broker::start(MemoryPersistence::new(), settings).unwrap();
    let address = shore.listen("tcp://127.0.0.1:0").unwrap();
    (shore, address)
}

#[test]
fn an_incoming_message_past_max_packet_bytes_is_a_dead_letter_at_either_version() {
    for protocol in [BridgeProtocol::V5, BridgeProtocol::V3_1_1] {
        let ((shore, address), (ship, _)) = (serve(MemoryPersistence::new()), strict_shore());
        let mut bridge = bridge(address);
        bridge.protocol = protocol;
        ship.add_bridge(&bridge).unwrap();
        let mut crew = ship.subscribe("orders/#").unwrap();
        settle(&ship);
        shore.publish(&Message::new("orders/chart", vec![0; 100_000])).unwrap();
        publish_numbers(&shore, "orders/route", 0..3);
        expect_numbers(&mut crew, 0..3);
        let end = status(&ship, |now| now.dead_letters == 1);
        assert_eq!(end.messages_dropped, 0);
    }
}

#[test]
fn what_the_remote_broker_will_never_take_is_set_aside_and_the_rest_arrives() {
    for protocol in [BridgeProtocol::V5, BridgeProtocol::V3_1_1] {
        let (shore, address) = strict_shore();
        let mut office = shore.subscribe("ship/#").unwrap();
        let mut bridge = bridge(address);
        bridge.protocol = protocol;
        let (ship, _) = ship(MemoryPersistence::new(), &bridge);
        publish_numbers(&ship, "ship/log", 0..20);
        ship.publish(&Message::new("ship/photo", [0; 2000])).unwrap();
        ship.publish(&Message::new("ship/far/too/deep", "")).unwrap();
        publish_numbers(&ship, "ship/log", 20..40);
        expect_numbers(&mut office, 0..40);
        assert_eq!(status(&ship, |now| now.messages_sent == 40).dead_letters, 2);
    }
}

#[test]
fn a_dead_letter_survives_a_kill_reaches_its_queue_and_is_replayed_or_purged() {
    let ((_strict, strict), (_lenient, lenient)) =
        (strict_shore(), serve(MemoryPersistence::new()));
    let link = Proxy::new(Some(strict));
    let queue =
        "dead_letters = ['refused']\n[[dead_letter]]\nname = 'refused'\ndir = 'dlq'\ncount = 2";
    let folder = Folder::with("ship.toml", table(link.address) + queue);
    let start = || {
        let mut ship =
            folder.start("--listen tcp://127.0.0.1:0 --http 127.0.0.1:0 --config ship.toml");
        (ship.stderr.listening("tcp"), ship.stderr.listening("http"), ship)
    };
    let (mqtt, _, ship) = start();
    let photo = |topic| {
        Publication::new(topic, "x".repeat(2000), QoS::AtLeastOnce)
            .with([Property::ContentType("image/png")])
    };
    let mut camera = Login::clean(V5, "camera").open(mqtt);
    ["ship/bow", "ship/stern"].into_iter().for_each(|topic| camera.publish(&photo(topic)));
    let file = folder.path("dlq/dead-letters-refused.json");
    until(|| std::fs::read_to_string(&file).ok().filter(|text| text.lines().count() == 2));
    drop(ship);

    link.cut(Some(lenient));
    let mut office = Login::clean(V5, "office").open(lenient).subscribed("#", QoS::AtLeastOnce);
    let (mqtt, http, _ship) = start();
    let mut aboard = Login::clean(V5, "crew").open(mqtt).subscribed("#", QoS::AtLeastOnce);
    let letters = api(http, "GET", "dead-letters?bridge=shore")["items"].take();
    assert_eq!(letters.as_array().unwrap().len(), 2, "{letters}");
    assert_eq!(letters[0]["message"]["topic"]["name"], "ship/bow");
    assert!(letters[0]["cause"].as_str().unwrap().contains("takes at most"), "{letters}");
    api(http, "POST", &format!("dead-letters/{}/replay", letters[1]["id"]));
    let replayed = office.receive();
    assert_eq!(replayed, Publication { id: replayed.id, ..photo("ship/stern") });
    aboard.ping();
    assert_eq!(api(http, "DELETE", "dead-letters?bridge=shore"), json!({ "purged": 1 }));
    assert_eq!(api(http, "GET", "bridges")["items"][0]["dead_letters"], 0);
}
