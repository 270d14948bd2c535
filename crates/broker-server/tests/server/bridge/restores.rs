//! Either broker is restored, cloned or wiped, with QoS 2 exchanges half done.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use mqtt_codec::{QoS, Version};

use super::packet_link::Going::{In, Out};
use super::packet_link::{CONNACK, CONNECT, Fate, PUBLISH, PUBREL, PacketLink, SUBSCRIBE};
use super::proxy::Proxy;
use super::site::{Kind, Site, number};
use super::{table, until};
use crate::mqtt::{Login, Publication};
use crate::process::PATIENCE;

/// Runs each case against Holdfast, and on request against Mosquitto.
macro_rules! against_each_broker {
    ($($case:ident,)+) => {
        mod holdfast {
            $(#[test] fn $case() { super::$case(super::Kind::Holdfast) })+
        }
        mod mosquitto {
            $(#[test] #[ignore = "needs mosquitto"] fn $case() { super::$case(super::Kind::Mosquitto) })+
        }
    };
}

against_each_broker! {
    a_restored_remote_broker_takes_no_new_message_for_one_that_it_held,
    a_restored_remote_broker_has_no_message_taken_for_one_that_the_ship_held,
    a_wiped_remote_broker_is_noticed_and_gets_what_was_on_its_way,
    a_restored_ship_loses_nothing_to_the_packet_ids_of_its_later_self,
    clones_that_take_turns_lose_no_resend_and_are_noticed,
    clones_that_are_online_at_once_lose_nothing_and_are_noticed,
    cuts_at_every_packet_and_kills_repeat_nothing_and_raise_no_alarm,
}

#[test]
fn every_later_message_reaches_a_remote_broker_that_was_backed_up_under_load_and_restored() {
    // Enough for every packet id to come round again.
    const LATER: std::ops::Range<u32> = 1_000_000..1_066_000;
    let mut shore = Site::shore(Kind::Holdfast);
    shore.add_reader("ship/log");
    let link = Proxy::new(Some(shore.mqtt));
    let mut ship = plain_ship(&link).started();
    let (is_done, address) = (AtomicBool::new(false), ship.mqtt);
    let backup = thread::scope(|scope| {
        scope.spawn(|| {
            let mut sensor = Login::clean(Version::V5, "load").open(address);
            let message = Publication::new("ship/load", "", QoS::ExactlyOnce);
            let deadline = Instant::now() + PATIENCE;
            while !is_done.load(Relaxed) && Instant::now() < deadline {
                sensor.publish(&message);
            }
        });
        ship.await_count("messages_sent", 100);
        let backup = shore.backup_live();
        // Past the point at which the bridge replaces its token.
        ship.await_count("messages_sent", ship.bridge()["messages_sent"].as_u64().unwrap() + 600);
        is_done.store(true, Relaxed);
        backup
    });
    link.cut(None);
    shore.restore(&backup);
    link.cut(Some(shore.mqtt));

    ship.flood("ship/log", LATER);
    shore.expect_all(LATER);
    let status = ship.bridge();
    assert_eq!([&status["restores_noticed"], &status["clones_noticed"]], [1, 0]);
    assert!(ship.stop().contains("restored from a backup"));
}

#[test]
fn every_message_of_a_ship_and_of_its_copy_arrives_over_compressed_links() {
    const EACH: u32 = 2000;
    let shore = Site::shore(Kind::Holdfast);
    shore.add_reader("ship/log");
    let link = Proxy::new(Some(shore.mqtt));
    let mut ship = plain_ship(&link).started();
    ship.settle();
    let (backup, mut clone) = (ship.backup(), plain_ship(&link));
    clone.restore(&backup);
    ship.start();
    ship.flood("ship/log", 0..EACH);
    clone.flood("ship/log", EACH..2 * EACH);
    shore.expect_all(0..2 * EACH);
    for site in [&ship, &clone] {
        site.await_count("clones_noticed", 1);
    }
    assert!(clone.stop().contains("give each its own client_id"));
}

/// It sends `ship/#` at QoS 2, compressed and under a random client id. It has not been started.
fn plain_ship(link: &Proxy) -> Site {
    Site::new(Kind::Holdfast, table(link.address) + "qos = 2").patient()
}

/// A shore with a reader of `ship/log`, and a ship that has connected to it.
fn voyage(kind: Kind, keys: &str) -> (Site, PacketLink, Site) {
    let (shore, link) = (Site::shore(kind), PacketLink::new());
    shore.add_reader("ship/log");
    link.up(shore.mqtt);
    let ship = Site::ship(&link, keys).started();
    ship.add_reader("orders/#");
    ship.settle();
    (shore, link, ship)
}

/// Publishes ten messages from `first` on, and leaves the shore holding their packet ids.
fn strand(ship: &Site, link: &PacketLink, shore: &Site, first: u32) {
    link.down();
    let sent = ship.bridge()["messages_sent"].as_u64().unwrap();
    ship.publish("ship/log", first..first + 10);
    link.up_losing(shore.mqtt, Out(PUBREL), Out(PUBLISH));
    // The PUBRELs that are lost may also be for ids in doubt, so their count alone proves nothing.
    ship.await_count("messages_sent", sent + 10);
    link.await_lost(Out(PUBREL), 10);
    link.down();
}

/// Stops `ship`, and starts it and a copy of it with a link of its own, which is down.
fn clone_of(ship: &mut Site) -> (Site, PacketLink) {
    let (backup, link) = (ship.backup(), PacketLink::new());
    let mut clone = Site::ship(&link, "").patient();
    clone.restore(&backup);
    ship.start();
    (clone, link)
}

fn a_restored_remote_broker_takes_no_new_message_for_one_that_it_held(kind: Kind) {
    const END: u32 = 66_000;
    let (mut shore, link, mut ship) = voyage(kind, "");
    if kind == Kind::Mosquitto {
        // From its next start. Nagle's algorithm would delay each window of 20 messages.
        shore.folder.write("settings", "set_tcp_nodelay true\n");
    }
    strand(&ship, &link, &shore, 0);
    let backup = shore.backup();
    shore.start();
    link.up(shore.mqtt);
    ship.settle();
    link.down();
    shore.restore(&backup);
    link.up(shore.mqtt);

    // Enough for every packet id to come round again.
    ship.flood("ship/log", 10..END);
    shore.expect_all(0..END);
    assert_eq!(ship.bridge()["restores_noticed"], 1);
    assert!(ship.stop().contains("restored from a backup"));
}

fn a_restored_remote_broker_has_no_message_taken_for_one_that_the_ship_held(kind: Kind) {
    let (mut shore, link, ship) = voyage(kind, "");
    link.down();
    let backup = shore.backup();
    shore.start();
    shore.publish("orders/route", 0..10);
    link.up_losing(shore.mqtt, In(PUBREL), In(PUBLISH));
    link.await_lost(In(PUBREL), 10);
    link.down();

    // These get the same packet ids, and the ship first hears of them as resends.
    shore.restore(&backup);
    shore.publish("orders/route", 10..20);
    link.up_with(shore.mqtt, |packet| match packet {
        Out(CONNECT) | In(CONNACK) => Fate::Pass,
        _ => Fate::Lose,
    });
    link.await_lost(In(PUBLISH), 10);
    link.up(shore.mqtt);
    ship.expect_all(0..20);
    assert_eq!(ship.bridge()["restores_noticed"], 1);
}

fn a_wiped_remote_broker_is_noticed_and_gets_what_was_on_its_way(kind: Kind) {
    let (mut shore, link, ship) = voyage(kind, "");
    link.up_losing(shore.mqtt, Out(PUBLISH), Out(PUBLISH));
    ship.publish("ship/log", 0..10);
    link.await_lost(Out(PUBLISH), 10);
    link.down();
    shore.wipe();
    shore.start();
    shore.add_reader("ship/log");
    link.up(shore.mqtt);
    shore.expect_all(0..10);
    shore.publish("orders/route", 0..10);
    ship.expect_all(0..10);
    let status = ship.bridge();
    assert_eq!([&status["restores_noticed"], &status["possible_repeats"]], [1, 10]);
}

fn a_restored_ship_loses_nothing_to_the_packet_ids_of_its_later_self(kind: Kind) {
    for (keys, noticed) in [("", 1), ("protocol = '3.1.1'", 0)] {
        let (shore, link, mut ship) = voyage(kind, keys);
        link.down();
        ship.publish("ship/other", 0..3);
        let backup = ship.backup();
        ship.start();
        link.up(shore.mqtt);
        ship.await_count("messages_sent", 3);
        ship.settle();
        strand(&ship, &link, &shore, 0);

        ship.restore(&backup);
        ship.publish("ship/log", 10..30);
        link.up(shore.mqtt);
        // Mosquitto passes the first ten on only at a PUBREL, which needs the restore to be noticed.
        let first = if kind == Kind::Mosquitto && noticed == 0 { 10 } else { 0 };
        shore.expect_all(first..30);
        let status = ship.bridge();
        assert_eq!(status["restores_noticed"], noticed);
        assert!(status["possible_repeats"].as_u64() >= Some(3 * noticed), "{status}");
    }
}

fn clones_that_take_turns_lose_no_resend_and_are_noticed(kind: Kind) {
    let (shore, link, mut ship) = voyage(kind, "");
    link.down();
    let (mut clone, clone_link) = clone_of(&mut ship);
    clone.publish("ship/log", 0..10);
    clone_link.up_losing(shore.mqtt, Out(PUBLISH), Out(PUBLISH));
    clone_link.await_lost(Out(PUBLISH), 10);
    clone_link.down();

    // The shore now holds, for the ship's messages, the ids that the clone will resend under.
    strand(&ship, &link, &shore, 10);
    clone_link.up(shore.mqtt);
    shore.expect_all(0..20);
    let status = clone.bridge();
    assert_eq!([&status["clones_noticed"], &status["possible_repeats"]], [1, 10]);
    assert!(clone.stop().contains("give each its own client_id"));
    link.up(shore.mqtt);
    ship.await_count("clones_noticed", 1);
}

fn clones_that_are_online_at_once_lose_nothing_and_are_noticed(kind: Kind) {
    const EACH: u32 = 500;
    let (shore, link, ship) = voyage(kind, "");
    let mut ship = ship.patient();
    link.down();
    let (clone, clone_link) = clone_of(&mut ship);
    ship.publish("ship/log", 0..EACH);
    clone.publish("ship/log", EACH..2 * EACH);
    shore.publish("orders/route", 0..EACH);
    link.up(shore.mqtt);
    clone_link.up(shore.mqtt);
    shore.expect_all(0..2 * EACH);
    ship.await_count("clones_noticed", 1);
    clone.await_count("clones_noticed", 1);

    // They share one session, so each order reaches at least one of them.
    clone_link.down();
    shore.publish("orders/route", EACH..EACH + 1);
    let mut missing = std::collections::BTreeSet::from_iter(0..EACH);
    clone.publish("orders/route", EACH..EACH + 1);
    for site in [&ship, &clone] {
        let mut reader = site.reader();
        let numbers = std::iter::repeat_with(|| number(&reader.receive()));
        for number in numbers.take_while(|number| *number < EACH) {
            missing.remove(&number);
        }
    }
    assert!(missing.is_empty(), "{missing:?}");
}

fn cuts_at_every_packet_and_kills_repeat_nothing_and_raise_no_alarm(kind: Kind) {
    const COUNT: u32 = 600;
    let (mut shore, link, mut ship) = voyage(kind, "max_inflight = 8");
    link.down();
    ship.publish("ship/log", 0..COUNT);
    shore.publish("orders/route", 0..COUNT);
    let is_calm = |ship: &Site| {
        let status = ship.bridge();
        ["restores_noticed", "clones_noticed", "possible_repeats"].map(|key| status[key].clone())
            == [0, 0, 0]
    };
    for round in 0..4 {
        // Every other connection is cut one packet later than the last such. Those between renew
        // the markers, and are cut by the ship's 30th packet from there on. The shore's packets do
        // not count then, or its resends could cut four checks in a row, which costs exactly-once.
        let (mut connection, mut left, mut has_renewed) = (0, 0, false);
        link.up_with(shore.mqtt, move |packet| {
            if packet == Out(CONNECT) {
                (connection, has_renewed) = (connection + 1, false);
                left = if connection % 2 == 0 { 2 + connection / 2 + 8 * round } else { 30 };
            }
            has_renewed |= packet == Out(SUBSCRIBE);
            left -= i32::from(connection % 2 == 0 || (has_renewed && matches!(packet, Out(_))));
            if left == 0 { Fate::Cut } else { Fate::Pass }
        });
        let before = ship.bridge()["connections"].as_u64().unwrap();
        until(|| {
            let status = ship.bridge();
            let is_drained = status["backlog"]["oldest_age_seconds"].is_null();
            (is_drained || status["connections"].as_u64() >= Some(before + 16)).then_some(())
        });
        link.down();
        assert!(is_calm(&ship), "{}", ship.bridge());
        if round % 2 == 0 {
            ship.start();
        } else if kind == Kind::Holdfast {
            shore.start();
        }
    }
    link.up(shore.mqtt);
    ship.publish("ship/log", COUNT..COUNT + 1);
    shore.publish("orders/route", COUNT..COUNT + 1);
    for (site, name) in [(&shore, "ashore"), (&ship, "aboard")] {
        let mut reader = site.reader();
        (0..=COUNT).for_each(|expected| assert_eq!(number(&reader.receive()), expected, "{name}"));
    }
    assert!(is_calm(&ship), "{}", ship.bridge());
}
