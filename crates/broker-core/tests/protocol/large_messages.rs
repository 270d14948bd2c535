//! A large stored message is sent from the log, at its reader's pace.

use crate::harness::*;

const MIB: usize = 1 << 20;

/// Text in which no two stretches are alike, so that a misplaced piece shows.
fn file(seed: usize, bytes: usize) -> String {
    (0..bytes / 16).map(|line| format!("{seed:4}{line:12}")).collect()
}

fn tight() -> Rig {
    Rig::with(|settings| settings.max_total_pending_bytes = 2 * MIB)
}

#[test]
fn devices_that_return_to_a_file_each_all_get_it_within_the_memory_limit() {
    let (rig, names) = (tight(), numbers(0..12));
    for (seed, name) in names.iter().enumerate() {
        rig.subscriber(v3(name).persistent(), name, 1).disconnect();
        rig.publish_all([qos1(name, file(seed, MIB)), qos1(name, "next")]);
    }
    rig.hold_fetches();
    let devices = Vec::from_iter(names.iter().map(|name| rig.resume(v3(name).persistent())));
    devices.iter().for_each(Client::stop_reading);
    rig.release_fetches();
    for _ in 0..10 {
        devices.iter().for_each(Client::read_once);
        rig.advance(millis(100));
        assert!(rig.stats().pending_bytes <= 2 * MIB as u64);
    }
    for (seed, device) in devices.iter().enumerate() {
        device.read_again();
        assert!(device.drain_payloads() == [file(seed, MIB), "next".into()]);
    }
    assert_eq!((rig.stats().connections_shed, rig.stats().pending_bytes), (0, 0));
}

#[test]
fn a_file_for_readers_that_are_online_or_in_a_group_waits_on_disk_too() {
    for (login, filter) in [(v5("r"), "t"), (v5("r").persistent(), "t"), (v5("r"), "$share/g/t")] {
        let rig = tight();
        let reader = rig.subscriber(login, filter, 2);
        reader.stop_reading();
        rig.publish_all([qos2("t", file(0, 3 * MIB)), qos0("t", "after")]);
        assert!(rig.stats().pending_bytes < MIB as u64);
        reader.read_again();
        assert!(reader.drain_payloads() == [file(0, 3 * MIB), "after".into()], "{filter}");
    }
}

#[test]
fn a_retained_file_that_is_replaced_while_it_is_sent_still_arrives_whole() {
    for rig in [Rig::with_snapshots(), Rig::on_disk()] {
        rig.publish(qos0("t", file(0, MIB)).retained());
        rig.hold_fetches();
        let reader = rig.subscriber(v3("reader"), "t", 0);
        reader.stop_reading();
        rig.release_fetches();
        rig.publish(qos0("t", "").retained());
        (0..4).for_each(|_| rig.force_snapshot());
        reader.read_again();
        assert!(reader.drain_payloads() == [file(0, MIB), String::new()]);
    }
}

#[test]
fn a_file_that_is_cut_off_is_sent_again_from_its_start() {
    let (rig, login) = (Rig::on_disk(), v3("reader").persistent());
    rig.subscriber(login.clone(), "t", 2).disconnect();
    rig.publish(qos2("t", file(0, MIB)));
    rig.hold_fetches();
    let first = rig.resume(login.clone());
    (0..3).for_each(|_| rig.fetch());
    assert!((MIB / 4..MIB).contains(&first.received_bytes()));
    first.vanish();
    rig.release_fetches();
    assert!(rig.resume(login).drain() == [qos2("t", file(0, MIB)).dup()]);
    assert_eq!(rig.stats().pending_bytes, 0);
}

#[test]
fn a_file_that_is_damaged_while_it_is_sent_never_arrives_whole_and_holds_up_nothing() {
    let (rig, login) = (Rig::new(), v3("reader").persistent());
    rig.subscriber(login.clone(), "t", 1).disconnect();
    rig.publish_all([qos1("t", file(0, MIB) + "the end"), qos1("t", "next")]);
    rig.hold_fetches();
    let first = rig.resume(login.clone());
    (0..2).for_each(|_| rig.fetch());
    rig.damage("the end");
    rig.release_fetches();
    first.expect_closed();
    assert_eq!(rig.resume(login).drain_payloads(), ["next"]);
    assert_eq!(rig.stats().drops.damaged, 1);
}
