//! Disk use under steady traffic, while old records that must stay lie scattered through the log.

use std::fs;
use std::path::Path;
use std::time::Duration;

use super::driver::Driver;
use super::read_files;
use super::wire::{self, PUBACK, PUBCOMP, PUBREC, PUBREL, ack, answer, publish};
use crate::packets::retain;

const SEGMENT_BYTES: u64 = 64 << 10;
const PAYLOAD: [u8; 256] = [b'x'; 256];
const ABSENT: [&str; 3] = ["ship-1", "ship-2", "ship-3"];

/// The reserve holds nothing, and is counted apart.
fn disk_bytes(dir: &Path) -> u64 {
    let files = fs::read_dir(dir).unwrap().map(Result::unwrap);
    files
        .filter(|file| file.file_name() != "reserve")
        .map(|file| file.metadata().unwrap().len())
        .sum()
}

#[test]
fn with_no_live_data_four_segments_are_enough_for_messages_of_any_size_and_qos() {
    for (qos, len_bytes, at_once) in [(1, 0, 50), (2, 0, 25), (1, 256, 20), (2, 4000, 1)] {
        let dir = tempfile::tempdir().unwrap();
        let mut driver = Driver::open(dir.path(), SEGMENT_BYTES);
        let reader = driver.subscribe("reader", "t", qos);
        let sender = driver.connect(&wire::resume("sender"));
        let ids = || 1..=at_once;
        for round in 0..200 {
            let packets = ids().flat_map(|id| publish("t", qos, id, vec![b'x'; len_bytes]));
            driver.send(sender, &Vec::from_iter(packets));
            let deliveries = driver.send(reader, &[]);
            assert_eq!(deliveries.len(), usize::from(at_once));
            if qos == 2 {
                driver.send(sender, &Vec::from_iter(ids().flat_map(|id| ack(PUBREL, id))));
                driver.send(reader, &answer(PUBREC, &deliveries));
            }
            driver.send(reader, &answer(if qos == 2 { PUBCOMP } else { PUBACK }, &deliveries));
            driver.pass(Duration::from_millis(1));
            let used = disk_bytes(dir.path());
            assert!(used <= 4 * SEGMENT_BYTES, "{used} in round {round}: QoS {qos}, {len_bytes} B");
        }
    }
}

#[test]
fn disk_use_settles_within_twice_the_live_data_and_four_segments() {
    const ROUNDS: usize = 1200;
    let dir = tempfile::tempdir().unwrap();
    let mut driver = Driver::open(dir.path(), SEGMENT_BYTES);
    for ship in ABSENT {
        let id = driver.subscribe(ship, ship, 1);
        driver.hang_up(id);
    }
    let reader = driver.subscribe("reader", "busy", 1);
    let sender = driver.connect(&wire::resume("sender"));

    let mut live_bytes = 0;
    for round in 0..ROUNDS {
        let mut packets = publish("busy", 1, 1, PAYLOAD).repeat(30);
        packets.extend(publish(ABSENT[round % 3], 1, 1, PAYLOAD));
        live_bytes += PAYLOAD.len() as u64;
        // Half of the topics keep their first value, and half get a new one much later.
        if round % 4 == 0 {
            let topic = if round % 8 == 0 { round } else { round % 200 };
            packets.extend(retain(&format!("state/{topic}"), &PAYLOAD));
            live_bytes += if topic == round { PAYLOAD.len() as u64 } else { 0 };
        }
        driver.send(sender, &packets);
        let deliveries = driver.send(reader, &[]);
        assert_eq!(deliveries.len(), 30);
        driver.send(reader, &answer(PUBACK, &deliveries));
        driver.pass(Duration::from_millis(100));
        let (used, bound) = (disk_bytes(dir.path()), 2 * live_bytes + 4 * SEGMENT_BYTES);
        assert!(used <= bound, "{used} > {bound} in round {round}");
    }

    for ship in ABSENT {
        let (id, mut count) = (driver.connect(&[]), 0);
        let mut deliveries = driver.send(id, &wire::resume(ship)).split_off(1);
        while !deliveries.is_empty() {
            count += deliveries.len();
            deliveries = driver.send(id, &answer(PUBACK, &deliveries));
        }
        assert_eq!(count, ROUNDS / 3);
    }

    (0..10).for_each(|_| driver.pass(Duration::from_secs(60)));
    let idle = read_files(dir.path());
    (0..100).for_each(|_| driver.pass(Duration::from_secs(60)));
    assert!(read_files(dir.path()) == idle, "an idle broker wrote");
}
