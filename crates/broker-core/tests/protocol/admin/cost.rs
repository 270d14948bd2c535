//! What sizing and cutting backlogs costs, in records read and written.

use super::admin;
use super::backlogs::{backlog_of, look};
use crate::harness::*;

const READERS: usize = 2000;
const STEP: usize = 10;
const MESSAGES: usize = READERS * STEP;

/// Sessions that each left at a different place in one queue, and have a queue of their own too.
fn scattered_fleet() -> Rig {
    let rig = Rig::new();
    for id in 0..READERS {
        let own = format!("own/{id:04}");
        let client = rig.subscriber(v3(&id.to_string()).persistent(), "fleet/al", 1);
        client.subscribe(&own, 1);
        client.disconnect();
        rig.publish_all(vec![qos1("fleet/al", "m"); STEP].into_iter().chain([qos1(&own, "m")]));
    }
    rig
}

fn records_read(rig: &Rig) -> usize {
    rig.store().take_reads().records
}

#[test]
fn one_pass_serves_all_the_readers_of_a_queue_and_later_sweeps_read_only_what_is_new() {
    let rig = scattered_fleet();
    rig.advance(secs(600));
    assert_eq!(records_read(&rig), 0, "nobody has looked");

    let total = look(&rig).total.messages as usize;
    assert_eq!(total, (1..=READERS).map(|later| later * STEP + 1).sum::<usize>());
    let reads = rig.store().take_reads();
    // Each reader's first message, and then every record once.
    assert!(reads.records <= READERS + MESSAGES + READERS, "{reads:?}");
    assert!(reads.queues <= 10 * READERS && reads.most_records_at_once <= 16_384, "{reads:?}");

    look(&rig);
    assert_eq!(records_read(&rig), 0);
    rig.publish_all(numbered("fleet/al", 1, 0..7));
    assert_eq!(look(&rig).total.messages as usize, total + 7 * READERS);
    assert_eq!(records_read(&rig), 7);

    rig.advance(secs(121));
    rig.publish(qos1("fleet/al", "unwatched"));
    rig.advance(secs(10));
    assert_eq!(records_read(&rig), 0, "nobody is looking any more");
    assert!(!admin(&rig, |admin| admin.are_backlogs_current()));
}

#[test]
fn readers_at_different_places_are_cut_to_their_cap_in_one_more_pass() {
    let rig = scattered_fleet();
    let message_bytes = look(&rig).largest[0].1.bytes / (MESSAGES as u64 + 1);
    rig.restart_with(|settings| settings.max_backlog_bytes = Some(100 * message_bytes));
    records_read(&rig);
    rig.advance(secs(1));

    let reads = rig.store().take_reads();
    assert!(reads.records <= 3 * MESSAGES && reads.queues <= 30 * READERS, "{reads:?}");
    for id in [0, 1000, READERS - 11] {
        assert_eq!(backlog_of(&rig, &id.to_string()).messages, 100);
    }
    assert_eq!(backlog_of(&rig, &(READERS - 1).to_string()).messages, STEP as u64 + 1);
}

#[test]
fn readers_far_apart_are_followed_without_reading_what_lies_between() {
    let rig = Rig::new();
    let readers = ["early", "late"].map(|name| {
        let client = rig.subscriber(v5(name).with(receive_maximum(1)), "a", 1);
        rig.publish_all(numbered("a", 1, 0..5000));
        client
    });
    look(&rig);
    readers.iter().for_each(|client| client.acknowledge(&client.messages()));
    records_read(&rig);
    assert_eq!(look(&rig).total.messages, 9998 + 4998);
    assert_eq!(records_read(&rig), 2);
}

#[test]
fn a_store_that_stays_pressed_reads_again_only_when_a_message_may_have_expired() {
    let rig = Rig::new();
    rig.subscriber(v3("away").persistent(), "a", 1).disconnect();
    rig.publish_all([qos1("a", "brief").with(MessageExpiryInterval(60)), qos1("a", "lasting")]);
    rig.measure(900_000, 100_000);
    rig.advance(secs(1));
    records_read(&rig);
    (0..58).for_each(|_| rig.advance(secs(1)));
    assert_eq!((records_read(&rig), rig.stats().drops.expired), (0, 0));
    rig.advance(secs(1));
    assert_eq!(rig.stats().drops.expired, 1);
}

#[test]
fn looking_writes_nothing_and_drops_nothing() {
    let rig = Rig::new();
    rig.subscriber(v3("away").persistent(), "a", 1).disconnect();
    rig.subscriber(v3("member").persistent(), "$share/g/a", 1).disconnect();
    rig.publish(qos1("a", "brief").with(MessageExpiryInterval(1)));
    (0..3).for_each(|_| rig.advance(secs(60)));
    let end = rig.store().end();
    for _ in 0..100 {
        assert_eq!(look(&rig).total.messages, 2);
    }
    assert_eq!((rig.store().end(), rig.stats().publishes_dropped), (end, 0));
}
