//! Messages that wait, on either broker, while the settings change.

use mqtt_codec::{QoS, Version};
use serde_json::json;

use super::packet_link::PacketLink;
use super::site::{Kind, Site, number};
use super::{api, until};
use crate::mqtt::{Login, Publication};

/// Restarts `ship` with a bridge that has these keys, which other tables may follow.
fn configure(ship: &mut Site, link: &PacketLink, keys: &str) {
    let start = format!("[[bridge]]\nname = 'shore'\nurl = 'tcp://{}'\n", link.address);
    ship.stop();
    ship.folder.write(
        "settings",
        start + "client_id = 'ship-7'\ncompress = false\nmax_retry_delay = '20ms'\n" + keys,
    );
    ship.start();
}

fn ship_with(link: &PacketLink, keys: &str) -> Site {
    let mut ship = Site::new(Kind::Holdfast, String::new());
    configure(&mut ship, link, keys);
    ship
}

#[test]
fn what_waits_at_the_remote_broker_comes_in_after_its_filter_or_prefix_has_changed() {
    const COUNT: u32 = 300;
    let (shore, link) = (Site::shore(Kind::Holdfast), PacketLink::new());
    link.up(shore.mqtt);
    let mut ship = ship_with(&link, "out = ['ship/#']\nin = ['orders/a']\nremote_prefix = 'old/'");
    ship.add_reader("orders/#");
    ship.settle();
    link.down();
    // More than the shore's window, so that most still wait there when the ship has connected.
    shore.publish("old/orders/a", 0..COUNT);
    configure(&mut ship, &link, "out = ['ship/#']\nin = ['orders/#']\nremote_prefix = 'new/'");
    link.up(shore.mqtt);
    ship.expect_all(0..COUNT);

    let mut publisher = Login::clean(Version::V5, "office").open(shore.mqtt);
    let filters = || api(shore.http, "GET", "subscriptions?client_id=ship-7").to_string();
    until(|| (!filters().contains("old/orders/a")).then_some(()));
    for (topic, number) in [("old/orders/a", 1000), ("new/orders/b", 1001)] {
        publisher.publish(&Publication::new(topic, number.to_string(), QoS::AtLeastOnce));
    }
    let mut reader = ship.reader();
    let next = std::iter::repeat_with(|| number(&reader.receive())).find(|next| *next >= COUNT);
    assert_eq!(next, Some(1001));
    let status = ship.bridge();
    assert_eq!([&status["messages_dropped"], &status["dead_letters"]], [0, 0]);
}

#[test]
fn a_backlog_goes_out_without_the_local_prefix_that_it_was_queued_under() {
    let (shore, link) = (Site::shore(Kind::Holdfast), PacketLink::new());
    shore.add_reader("ship/log");
    let mut ship = ship_with(&link, "out = ['ship/#']\nlocal_prefix = 'a/'");
    ship.publish("a/ship/log", 0..3);
    configure(&mut ship, &link, "out = ['ship/#']");
    ship.publish("ship/log", 3..6);
    configure(&mut ship, &link, "out = ['ship/#']\nlocal_prefix = 'b/'");
    ship.publish("b/ship/log", 6..9);
    link.up(shore.mqtt);
    shore.expect_all(0..9);
}

#[test]
fn an_incoming_message_past_a_limit_is_a_dead_letter_that_can_be_replayed_once_it_fits() {
    for qos in [1, 2] {
        let (shore, link) = (Site::shore(Kind::Holdfast), PacketLink::new());
        link.up(shore.mqtt);
        let keys = format!("out = ['ship/#']\nin = ['orders/#']\nqos = {qos}\n");
        let mut ship = ship_with(&link, &format!("{keys}[mqtt]\nmax_topic_levels = 3"));
        ship.add_reader("orders/#");
        ship.settle();
        shore.publish("orders/far/too/deep", 0..1);
        shore.publish("orders/route", 1..2);
        ship.expect_all(1..2);
        let letters = || api(ship.http, "GET", "dead-letters?bridge=shore")["items"].take();
        let letter = until(|| letters().get(0).cloned());
        assert_eq!(letter["message"]["topic"]["name"], "orders/far/too/deep");
        assert!(letter["cause"].as_str().unwrap().starts_with("incoming: its topic has more"));

        // It is refused again, and is back in the list.
        let replay = |ship: &Site| api(ship.http, "POST", "dead-letters/replay?bridge=shore");
        assert_eq!(replay(&ship)["replayed"], json!(1));
        until(|| letters().get(0).filter(|again| again["id"] != letter["id"]).cloned());
        ship.settle();
        configure(&mut ship, &link, &keys);
        replay(&ship);
        ship.expect_all(0..1);
        ship.settle();
        let status = ship.bridge();
        assert_eq!([&status["messages_dropped"], &status["dead_letters"]], [0, 0]);
    }
}
