//! A damaged record costs that record alone. One that cannot be understood stops the start.

use std::time::{Instant, SystemTime};

use broker_core::{Broker, MemoryPersistence, Persistence, PersistenceError, Settings};
use segment_store::{Batch, Offset};

use crate::harness::*;

fn three(qos: u8) -> [Message; 3] {
    ["before", "damaged", "after"].map(|payload| Message::new("t", payload, qos))
}

#[test]
fn replay_counts_a_damaged_message_and_keeps_all_around_it() {
    let (rig, login) = (Rig::new(), v3("a").persistent());
    rig.subscriber(login.clone(), "t", 1).disconnect();
    rig.publish_all(three(1));
    rig.publish(qos1("u", "kept").retained());
    rig.damage("damaged");
    rig.crash();
    assert_eq!(rig.stats().corrupt_records, 1);
    assert_eq!(rig.resume(login).drain_payloads(), ["before", "after"]);
    assert_eq!(rig.retained("u"), ["kept"]);
}

#[test]
fn a_reader_counts_a_damaged_message_once_and_goes_on() {
    for (filter, window) in itertools::iproduct!(["t", "$share/g/t"], [1, 10]) {
        let (rig, login) = (Rig::new(), v5("a").persistent().with(receive_maximum(window)));
        rig.subscriber(login.clone(), filter, 2).disconnect();
        rig.publish_all(three(2));
        rig.damage("damaged");
        assert_eq!(rig.resume(login).drain_payloads(), ["before", "after"]);
        assert_eq!(rig.stats().corrupt_records, 1);
    }
}

#[test]
fn damage_that_the_audit_moves_an_absent_reader_past_is_counted() {
    let rig = Rig::with(|settings| settings.max_backlog_bytes = Some(1 << 20));
    rig.subscriber(v3("a").persistent(), "t", 1).disconnect();
    rig.publish_all([qos1("t", "damaged"), qos1("t", "after")]);
    rig.damage("damaged");
    rig.advance(secs(1));
    assert_eq!(rig.resume(v3("a").persistent()).drain_payloads(), ["after"]);
    assert_eq!(rig.stats().corrupt_records, 1);
}

#[test]
fn a_backlog_that_ends_in_damage_gives_way_to_live_messages() {
    let (rig, login) = (Rig::new(), v3("a").persistent());
    rig.subscriber(login.clone(), "t", 1).disconnect();
    rig.publish(qos1("t", "damaged"));
    rig.damage("damaged");
    let reader = rig.resume(login);
    rig.hold_fetches();
    rig.publish(qos1("t", "live"));
    assert_eq!(reader.drain_payloads(), ["live"]);
}

#[test]
fn a_damaged_qos_1_message_in_flight_is_given_up() {
    for filter in ["t", "$share/g/t"] {
        let (rig, login) = (Rig::new(), v3("a").persistent());
        rig.subscriber(login.clone(), filter, 1);
        rig.publish_all(three(1));
        rig.damage("damaged");
        assert_eq!(rig.resume(login).drain_payloads(), ["before", "after"]);
        assert_eq!((rig.stats().corrupt_records, rig.stats().messages_inflight), (1, 0));
    }
}

#[test]
fn a_damaged_qos_2_message_in_flight_has_its_id_released() {
    let (rig, login) = (Rig::new(), v3("a").persistent());
    rig.subscriber(login.clone(), "t", 2);
    rig.publish_all(three(2));
    rig.damage("damaged");
    let reader = rig.resume(login);
    reader.expect(qos2("t", "before").dup());
    reader.expect(PubRel(2, OK));
    reader.expect(qos2("t", "after").id(3).dup());
}

#[test]
fn the_retained_cursor_passes_over_a_damaged_message() {
    let rig = Rig::new();
    rig.publish_all(
        [("a", "before"), ("b", "damaged"), ("c", "after")]
            .map(|(topic, payload)| qos1(topic, payload).retained()),
    );
    rig.damage("damaged");
    assert_eq!(rig.retained("#"), ["before", "after"]);
    assert_eq!(rig.stats().corrupt_records, 1);
}

/// A log with most kinds of record in it, in which `a` is owed two messages.
fn busy_log() -> Rig {
    let rig = Rig::new();
    rig.subscriber(v3("bystander").persistent(), "t", 1).disconnect();
    let client = rig.subscriber(v5("a").persistent().will(qos1("will", "gone")), "t", 2);
    client.subscribe("$share/g/t", 2);
    client.publish_all([qos1("t", 0).retained(), qos2("t", 1)]);
    client.drain();
    rig.advance(secs(1));
    client.publish_all([qos1("t", 2), qos2("t", 3)]);
    client.vanish();
    rig.connect(v3("ended").persistent());
    rig.connect(v3("ended"));
    rig
}

#[test]
fn whichever_record_is_damaged_the_broker_starts_and_serves() {
    let end = busy_log().store().end();
    for offset in (0..end.get()).map(Offset::new) {
        let rig = busy_log();
        rig.damage_at(offset);
        rig.crash();
        assert_eq!(rig.stats().corrupt_records, 1);
        let client = rig.connect(v5("a").persistent());
        client.send(Subscribe(1, vec![filter("new", 1)]));
        rig.publish(qos1("new", "served"));
        let packets = Vec::from_iter(std::iter::from_fn(|| client.try_receive()));
        let is_served = |packet: &Packet| matches!(packet, Publish(one) if one.payload == "served");
        assert!(packets.iter().any(is_served), "with {offset} damaged: {packets:?}");
        rig.advance(secs(60));
        rig.restart();
    }
}

#[test]
fn damage_to_the_record_that_opened_a_session_does_not_cost_its_backlog() {
    let (rig, login) = (Rig::new(), v3("ship-7").persistent());
    rig.subscriber(login.clone(), "t", 1).disconnect();
    rig.publish(qos1("t", "acknowledged"));
    let opened = rig.store().find("ship-7").pop_first().unwrap();
    rig.damage_at(opened);
    rig.crash();
    assert_eq!(rig.resume(login).drain_payloads(), ["acknowledged"]);
}

#[test]
fn damage_to_the_record_that_names_a_session_in_a_snapshot_does_not_cost_its_backlog() {
    let (rig, login) = (Rig::with_snapshots(), v3("ship-7").persistent());
    rig.subscriber(login.clone(), "t", 1).disconnect();
    rig.publish(qos1("t", "acknowledged"));
    rig.force_snapshot();
    let restated = rig.store().find("ship-7").pop_first().unwrap();
    rig.damage_at(restated);
    rig.crash();
    assert_eq!(rig.resume(login).drain_payloads(), ["acknowledged"]);
}

#[test]
fn a_record_of_an_unknown_kind_refuses_the_start_and_names_its_offset() {
    let clock = [10, 1, 1];
    // An unknown tag, a known one with more fields, one with fewer, and nothing at all.
    for body in [&[200, 1][..], &[10, 1, 1, 1], &[10, 1], &[]] {
        let (store, mut batch) = (MemoryPersistence::new(), Batch::new(Offset::ZERO));
        for body in [&clock, body, &clock, body] {
            batch.push(&[], |out| out.extend(body));
        }
        store.commit(&batch).unwrap();
        let started =
            Broker::recover(&store, Settings::default(), Instant::now(), SystemTime::UNIX_EPOCH);
        assert!(
            matches!(started, Err(PersistenceError::UnknownRecord { offset, .. }) if offset.get() == 1),
            "{body:?} gave {started:?}"
        );
    }
}
