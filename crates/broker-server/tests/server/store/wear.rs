//! The bytes that reach the disk for slow traffic, beside a large state and at any fill.

use std::time::Duration;

use broker_core::{ConnectionId, Persistence, Settings};
use segment_store::disk::SimDisk;
use segment_store::{Log, Options};

use super::driver::Driver;
use super::wire::{self, PUBACK, Packet, answer, publish};
use crate::packets::{connect, retain};

/// A snapshot takes about a thirtieth of the store.
const MAX_BYTES: u64 = 16 << 20;
const RETAINED_TOPICS: usize = 6000;

/// Five a second, and enough to include a snapshot at any fill.
const MESSAGES: u64 = 5000;
const PAYLOAD: [u8; 100] = [b'x'; 100];

/// A store with many retained topics, and a backlog on `bulk` for the session `absent`.
struct Plant {
    disk: SimDisk,
    driver: Driver,
}

impl Plant {
    fn filled_to(percent: u64, settings: Settings) -> Self {
        let (disk, mut options) = (SimDisk::new(0), Options::default());
        options.max_bytes = Some(MAX_BYTES);
        let log = Log::open_on(disk.clone(), "data", options).unwrap();
        let mut plant = Self { disk, driver: Driver::on(log.into(), settings) };
        let absent = plant.driver.subscribe("absent", "bulk", 1);
        plant.driver.hang_up(absent);
        let topics = (0..RETAINED_TOPICS).flat_map(|index| retain(&format!("state/{index}"), b"1"));
        plant.send(&Vec::from_iter(topics));
        while plant.used_percent() < percent && !plant.driver.broker.is_full() {
            plant.send(&publish("bulk", 1, 1, [0; 100]).repeat(500));
            plant.wait(5);
        }
        plant.wait(100);
        plant
    }

    fn used_percent(&self) -> u64 {
        let space = self.driver.store.maintain().unwrap().unwrap();
        space.used_bytes * 100 / (space.used_bytes + space.room_bytes)
    }

    /// On a connection of its own, since a full store closes it.
    fn send(&mut self, packets: &[u8]) -> Vec<Packet> {
        let sender = self.driver.connect(&connect("sender"));
        let replies = self.driver.send(sender, packets);
        self.driver.hang_up(sender);
        replies
    }

    fn wait(&mut self, periods: u64) {
        (0..periods).for_each(|_| self.driver.pass(Duration::from_millis(200)));
    }

    fn bytes_for_each(&mut self, mut message: impl FnMut(&mut Self)) -> u64 {
        let before_bytes = self.disk.written_bytes();
        for _ in 0..MESSAGES {
            message(self);
            self.wait(1);
        }
        (self.disk.written_bytes() - before_bytes) / MESSAGES
    }

    /// Returns the connection of `absent`, and what it has been sent.
    fn resume_absent(&mut self) -> (ConnectionId, Vec<Packet>) {
        let id = self.driver.connect(&[]);
        (id, self.driver.send(id, &wire::resume("absent")).split_off(1))
    }

    #[track_caller]
    fn expect_room_within_three_seconds(&mut self) {
        self.wait(15);
        assert_eq!(self.send(&publish("bulk", 1, 1, PAYLOAD)), [Packet(PUBACK, vec![0, 1])]);
    }
}

/// The store is not spared the rewrites that keep it dense, so a full one may write somewhat more.
#[track_caller]
fn expect_about_the_same(what: &str, percents: &[u64], measure: impl Fn(u64) -> u64) {
    let bytes = Vec::from_iter(percents.iter().map(|percent| measure(*percent)));
    let found = format!("{bytes:?} bytes for each {what} at {percents:?} percent");
    println!("{found}");
    assert!(bytes.iter().all(|each| *each <= 4 * bytes[0] && *each < 10_000), "{found}");
}

#[test]
fn an_idle_broker_writes_nothing_at_any_fill() {
    for percent in [20, 84, 100] {
        assert_eq!(Plant::filled_to(percent, Settings::default()).bytes_for_each(|_| {}), 0);
    }
}

#[test]
fn a_message_that_is_delivered_at_once_writes_about_the_same_at_any_fill() {
    expect_about_the_same("delivered message", &[20, 60, 84, 95], |percent| {
        let mut plant = Plant::filled_to(percent, Settings::default());
        let reader = plant.driver.subscribe("reader", "live", 1);
        plant.bytes_for_each(|plant| {
            plant.send(&publish("live", 1, 1, PAYLOAD));
            let deliveries = plant.driver.send(reader, &[]);
            assert_eq!(deliveries.len(), 1);
            plant.driver.send(reader, &answer(PUBACK, &deliveries));
        })
    });
}

#[test]
fn a_retained_message_that_replaces_another_writes_about_the_same_at_any_fill() {
    expect_about_the_same("retained message", &[20, 60, 84, 95], |percent| {
        let replace = |plant: &mut Plant| drop(plant.send(&retain("state/7", &PAYLOAD)));
        Plant::filled_to(percent, Settings::default()).bytes_for_each(replace)
    });
}

#[test]
fn a_backlog_that_is_cut_for_each_message_writes_about_the_same_at_any_fill() {
    expect_about_the_same("cut message", &[20, 84], |percent| {
        let mut settings = Settings::default();
        settings.max_group_backlog_bytes = Some(1000);
        let mut plant = Plant::filled_to(percent, settings);
        let member = plant.driver.subscribe("member", "$share/g/capped", 1);
        plant.driver.hang_up(member);
        let cut = plant.bytes_for_each(|plant| drop(plant.send(&publish("capped", 1, 1, PAYLOAD))));
        assert!(plant.driver.broker.stats().drops.backlog_cut > MESSAGES - 20);
        cut
    });
}

#[test]
fn a_full_store_writes_nothing_for_what_it_refuses() {
    let mut plant = Plant::filled_to(100, Settings::default());
    let refused = |plant: &mut Plant| assert_eq!(plant.send(&publish("bulk", 1, 1, PAYLOAD)), []);
    assert_eq!(plant.bytes_for_each(refused), 0);
}

#[test]
fn a_slow_drain_writes_about_the_same_at_any_fill_and_leaves_room_once_it_is_over() {
    expect_about_the_same("drained message", &[20, 84, 100], |percent| {
        let mut plant = Plant::filled_to(percent, Settings::default());
        let (reader, mut deliveries) = plant.resume_absent();
        let drained = plant.bytes_for_each(|plant| {
            let first = [deliveries.remove(0)];
            deliveries.extend(plant.driver.send(reader, &answer(PUBACK, &first)));
        });
        while !deliveries.is_empty() {
            deliveries = plant.driver.send(reader, &answer(PUBACK, &deliveries));
        }
        plant.expect_room_within_three_seconds();
        drained
    });
}

#[test]
fn small_releases_back_off_in_a_full_store_and_do_not_delay_a_large_one() {
    let mut plant = Plant::filled_to(100, Settings::default());
    let before = plant.disk.written_bytes();
    // Once a second for five minutes, which would be over 100 MB if each had its snapshots.
    for index in 0..300 {
        plant.send(&retain(&format!("state/{index}"), b""));
        plant.wait(5);
    }
    let written_bytes = plant.disk.written_bytes() - before;
    println!("{written_bytes} bytes for 300 small releases");
    assert!(written_bytes < MAX_BYTES && plant.driver.broker.is_full(), "{written_bytes}");
    let clean_start = plant.driver.connect(&connect("absent"));
    plant.driver.hang_up(clean_start);
    plant.expect_room_within_three_seconds();
}
