//! A store that fills up, and the caps on backlogs.

use broker_core::WhenFull;

use crate::harness::*;

const SIZE: u64 = 1_000_000;
const FULL: Reason = Reason::QUOTA_EXCEEDED;

/// A broker with the absent subscriber "away" on `a`, and no room.
fn full_rig() -> Rig {
    let rig = Rig::new();
    rig.subscriber(v3("away").persistent(), "a", 2).disconnect();
    rig.measure(SIZE, 0);
    rig
}

fn publisher() -> Login {
    v5("publisher").with(RequestProblemInformation(false))
}

/// Messages of a little over 1,000 bytes each, numbered in their first four.
fn kilobytes(topic: &str, range: std::ops::Range<usize>) -> impl Iterator<Item = Message> {
    range.map(move |number| qos1(topic, format!("{number:04}{:996}", "")))
}

fn drained_numbers(client: &Client) -> Vec<usize> {
    client.drain().iter().map(|message| message.payload[..4].parse().unwrap()).collect()
}

/// Lets the broker sweep for a few seconds, with the store measuring the same throughout.
fn stay_at(rig: &Rig, used_bytes: u64, rounds: usize) {
    for _ in 0..rounds {
        rig.measure(used_bytes, SIZE - used_bytes);
        rig.advance(millis(300));
    }
}

#[test]
fn mqtt_5_is_told_of_a_refusal_and_mqtt_3_is_closed_unacknowledged() {
    let rig = full_rig();
    let new = rig.connect(publisher());
    new.send_all([qos1("a", "one"), qos2("a", "two").id(2)]);
    new.expect(PubAck(1, FULL));
    new.expect(PubRec(2, FULL));
    let old = rig.connect(v3("old"));
    old.send(qos1("a", "three"));
    old.expect_closed();

    assert_eq!(rig.stats().publishes_refused, 3);
    assert_eq!(rig.resume(v3("away").persistent()).drain(), []);
}

#[test]
fn an_mqtt_3_client_that_is_refused_drains_its_own_backlog_before_it_is_closed() {
    let rig = full_rig();
    rig.measure(0, SIZE);
    rig.publish_all(kilobytes("a", 0..128));
    rig.measure(SIZE, 0);
    let device = rig.open(mqtt_codec::Version::V3_1_1);
    device.send_all([v3("away").persistent().into(), Publish(qos1("telemetry", "resent").dup())]);
    let device = device.accepted();
    let backlog = device.messages();
    assert_eq!(backlog.len(), 128);
    device.acknowledge(&backlog);
    device.expect_closed();
}

#[test]
fn nothing_is_acknowledged_past_the_room_that_was_measured() {
    // A backlog stops where it becomes oversized, and retained messages where the room ends.
    for (topic, expected) in [("a", 85..90), ("retained", 90..100)] {
        let rig = full_rig();
        rig.measure(SIZE - 100_000, 100_000);
        let client = rig.connect(publisher());
        let messages = kilobytes(topic, 0..200).zip(1..).map(|(message, id)| message.id(id));
        client.send_all(
            messages.map(|message| if topic == "a" { message } else { message.retained() }),
        );
        let replies = std::iter::from_fn(|| client.try_receive());
        let accepted = replies
            .take_while(|reply| matches!(reply, PubAck(_, reason) if !reason.is_error()))
            .count();

        assert!(expected.contains(&accepted), "{accepted} were accepted");
        assert!(rig.is_full());
        let queued = if topic == "a" { 0..accepted } else { 0..0 };
        assert_eq!(drained_numbers(&rig.resume(v3("away").persistent())), Vec::from_iter(queued));
    }
}

#[test]
fn after_one_refusal_a_connection_gets_only_refusals_and_is_closed_when_room_returns() {
    let rig = full_rig();
    rig.measure(SIZE / 2, SIZE / 2);
    let (client, other) = (rig.connect(publisher()), rig.connect(v5("other")));
    client.send_all([qos1("a", "m".repeat(SIZE as usize / 2)), qos1("a", "overtaker").id(2)]);
    client.expect(PubAck(1, FULL));
    client.expect(PubAck(2, FULL));
    // One message that is too large does not make the store full.
    other.publish(qos1("a", "fits"));

    rig.measure(0, SIZE);
    client.expect_disconnect(FULL);
    other.expect_nothing();
    assert_eq!(rig.resume(v3("away").persistent()).drain_payloads(), ["fits"]);
}

#[test]
fn a_repeat_at_qos_2_is_recognised_before_any_refusal() {
    let rig = full_rig();
    rig.measure(0, SIZE);
    let client = rig.connect(publisher().persistent());
    client.send(qos2("a", "once"));
    client.expect(PubRec(1, OK));
    rig.measure(SIZE, 0);
    client.send_all([qos2("a", "refused").id(2), qos2("a", "once").dup()]);
    client.expect(PubRec(2, FULL));
    client.expect(PubRec(1, OK));
    client.send(PubRel(1, OK));
    client.expect(PubComp(1, OK));
    assert_eq!(rig.resume(v3("away").persistent()).drain_payloads(), ["once"]);
}

#[test]
fn publishing_resumes_only_once_a_twentieth_is_free() {
    let rig = full_rig();
    rig.measure(SIZE - 49_000, 49_000);
    assert!(rig.is_full());
    rig.measure(SIZE - 50_000, 50_000);
    rig.publish(qos1("a", "again"));
}

#[test]
fn what_needs_no_storage_flows_on() {
    let rig = full_rig();
    let reader = rig.subscriber(v3("reader"), "live", 1);
    rig.publish_all([qos1("live", "one"), qos0("live", "two").retained()]);
    assert_eq!(reader.drain_payloads(), ["one", "two"]);
    assert_eq!(rig.retained("live"), [""; 0]);
    assert_eq!(rig.stats().publishes_refused, 1);
}

#[test]
fn a_retained_value_does_not_outlive_a_newer_one_that_there_is_no_room_for() {
    let rig = Rig::new();
    rig.publish(qos1("t", "old").retained());
    rig.measure(SIZE, 0);
    rig.publish(qos0("t", "new").retained());
    rig.crash();
    assert_eq!(rig.retained("t"), [""; 0]);
}

#[test]
fn a_message_that_a_slow_clean_session_would_have_to_pull_is_refused() {
    let rig = full_rig();
    let slow = rig.subscriber(v5("slow").with(receive_maximum(1)), "live", 1);
    let client = rig.connect(publisher());
    client.send_all([qos1("live", "one"), qos1("live", "two").id(2)]);
    client.expect(PubAck(1, OK));
    client.expect(PubAck(2, FULL));
    assert_eq!(slow.drain_payloads(), ["one"]);
}

#[test]
fn wills_and_the_clearing_of_retained_messages_come_out_of_the_reserve() {
    let rig = full_rig();
    rig.measure(0, SIZE);
    rig.publish(qos1("kept", "old").retained());
    rig.measure(SIZE, 0);
    rig.publish(qos1("kept", "").retained());
    rig.connect(v3("device").will(qos1("a", "gone"))).vanish();

    assert_eq!(rig.retained("kept"), [""; 0]);
    assert_eq!(rig.resume(v3("away").persistent()).drain_payloads(), ["gone"]);
}

#[test]
fn a_device_that_is_closed_for_a_full_store_is_announced_dead_only_if_it_stays_away() {
    let rig = full_rig();
    for _ in 0..3 {
        let device = rig.connect(v3("device").will(qos1("a", "gone")));
        device.send(qos1("a", "refused"));
        device.expect_closed();
        rig.advance(secs(29));
    }
    let away = rig.resume(v3("away").persistent());
    away.expect_nothing();
    rig.advance(secs(1));
    assert_eq!(away.drain_payloads(), ["gone"]);
}

#[test]
fn past_a_small_overdraft_wills_wait_and_new_sessions_and_subscriptions_are_refused() {
    let rig = full_rig();
    let known = rig.connect(v5("known").persistent());
    for will in kilobytes("a", 0..30) {
        rig.connect(v3(&will.payload[..4]).will(will)).vanish();
    }
    let published = rig.stats().messages_stored;
    assert!((15..20).contains(&published), "{published} wills took 2% of the store");
    let name = "n".repeat(1000);
    rig.dial(v3(&name).persistent()).expect_refusal(Reason::SERVER_UNAVAILABLE);
    known.send(Subscribe(1, vec![filter(&name, 1)]));
    known.expect(SubAck(1, vec![FULL]));

    rig.measure(0, SIZE);
    rig.advance(secs(1));
    assert_eq!(rig.resume(v3("away").persistent()).drain().len(), 30);
}

#[test]
fn a_large_will_is_refused_without_room_while_others_connect_and_drain() {
    let rig = full_rig();
    rig.measure(0, SIZE);
    rig.publish(qos1("a", "waiting"));
    let large = |login: Login| login.will(qos1("wills", "w".repeat(1024)));
    let device = rig.connect(large(v5("device")));
    rig.measure(SIZE, 0);
    let end = rig.store().end();
    for _ in 0..50 {
        rig.dial(large(v5("device"))).expect_refusal(FULL);
        rig.dial(large(v3("new").persistent())).expect_refusal(Reason::SERVER_UNAVAILABLE);
        rig.dial(large(v5("away"))).expect_refusal(FULL);
    }
    assert_eq!(rig.store().end(), end);
    device.ping();

    let small = |login: Login| login.persistent().will(qos1("wills", "w".repeat(1000)));
    rig.subscriber(small(v3("new")), "b", 1);
    assert_eq!(rig.resume(small(v3("away"))).drain_payloads(), ["waiting"]);
    rig.measure(0, SIZE);
    rig.connect(large(v5("device")));
}

#[test]
fn a_large_will_borrows_from_the_overdraft_if_its_client_resumes_a_subscription() {
    let rig = full_rig();
    rig.connect(v5("publisher").persistent()).disconnect();
    for _ in 0..100 {
        let will = qos1("wills", "w".repeat(1500));
        rig.dial(v5("publisher").persistent().will(will)).expect_refusal(FULL);
    }
    let away = v5("away").persistent().will(qos1("wills", "w".repeat(8000)));
    (0..2).for_each(|_| rig.resume(away.clone()).disconnect());
    rig.dial(away).expect_refusal(FULL);
    rig.resume(v5("away").persistent().will(qos1("wills", "gone")));
}

#[test]
fn expired_messages_make_room_though_their_reader_never_returns() {
    let rig = full_rig();
    rig.measure(0, SIZE);
    rig.publish_all(kilobytes("a", 0..5).map(|message| message.with(MessageExpiryInterval(1))));
    rig.publish_all(kilobytes("a", 5..7));
    stay_at(&rig, SIZE, 10);
    assert_eq!(rig.stats().publishes_dropped, 5);
    assert!(!rig.store().holds("0004"));
    assert_eq!(drained_numbers(&rig.resume(v3("away").persistent())), [5, 6]);
}

#[test]
fn a_drained_backlog_is_freed_within_a_second_when_the_store_is_full() {
    let rig = full_rig();
    rig.measure(0, SIZE);
    rig.publish_all(kilobytes("a", 0..10));
    stay_at(&rig, SIZE, 4);
    assert!(rig.store().holds("0009"));
    assert_eq!(rig.resume(v3("away").persistent()).drain().len(), 10);
    stay_at(&rig, SIZE, 3);
    assert!(!rig.store().holds("0009"));

    let end = rig.store().end();
    stay_at(&rig, SIZE, 10);
    assert_eq!(rig.store().end(), end, "a full store that has nothing to free is left alone");
}

#[test]
fn refusing_never_cuts_a_backlog() {
    let rig = full_rig();
    rig.measure(0, SIZE);
    rig.publish_all(kilobytes("a", 0..500));
    stay_at(&rig, SIZE, 20);
    assert_eq!(drained_numbers(&rig.resume(v3("away").persistent())), Vec::from_iter(0..500));
}

#[test]
fn drop_oldest_cuts_the_largest_backlog_and_nothing_else() {
    let rig = Rig::with(|settings| settings.when_full = WhenFull::DropOldest);
    rig.subscriber(v3("large").persistent(), "a", 1).disconnect();
    rig.subscriber(v3("small").persistent(), "b", 1).disconnect();
    rig.publish(qos1("kept", "retained").retained());
    rig.publish_all(kilobytes("b", 0..100).chain(kilobytes("a", 0..800)));
    stay_at(&rig, 890_000, 10);
    assert_eq!(rig.stats().publishes_dropped, 0);
    stay_at(&rig, 910_000, 1);
    stay_at(&rig, 700_000, 10);
    rig.crash();

    assert_eq!(drained_numbers(&rig.resume(v3("large").persistent())), Vec::from_iter(200..800));
    assert_eq!(drained_numbers(&rig.resume(v3("small").persistent())), Vec::from_iter(0..100));
    assert_eq!(rig.retained("kept"), ["retained"]);
}

#[test]
fn drop_oldest_waits_to_see_what_a_cut_has_freed() {
    let rig = Rig::with(|settings| settings.when_full = WhenFull::DropOldest);
    rig.subscriber(v3("member").persistent(), "$share/g/a", 1).disconnect();
    rig.publish_all(kilobytes("a", 0..800));
    rig.measure(950_000, 50_000);
    (0..30).for_each(|_| rig.advance(millis(300)));
    // Each of the three snapshots that free it is followed by a measure.
    stay_at(&rig, 950_000, 2);
    assert_eq!(rig.stats().publishes_dropped, 200);
    stay_at(&rig, 950_000, 1);
    assert_eq!(rig.stats().publishes_dropped, 350);
    assert_eq!(drained_numbers(&rig.resume(v3("member").persistent())), Vec::from_iter(350..800));
}

#[test]
fn drop_oldest_spares_backlogs_that_are_not_what_fills_the_store() {
    let rig = Rig::with(|settings| settings.when_full = WhenFull::DropOldest);
    rig.subscriber(v3("away").persistent(), "a", 1).disconnect();
    rig.publish_all(kilobytes("a", 0..40));
    stay_at(&rig, SIZE, 20);
    assert_eq!(rig.resume(v3("away").persistent()).drain().len(), 40);
}

#[test]
fn a_session_keeps_the_newest_of_its_backlog_that_fit_its_cap() {
    let rig = Rig::with(|settings| settings.max_backlog_bytes = Some(102_000));
    rig.subscriber(v3("away").persistent(), "a", 1).disconnect();
    rig.subscriber(v3("within").persistent(), "b", 1).disconnect();
    rig.publish_all(kilobytes("b", 0..100));
    for first in [0, 60, 120] {
        rig.publish_all(kilobytes("a", first..first + 60));
        rig.advance(secs(1));
    }
    assert_eq!(rig.stats().publishes_dropped, 80);
    // What waited from before a restart counts too, and there is more than one read of it.
    rig.publish_all(kilobytes("a", 180..5000));
    rig.crash();
    rig.advance(secs(1));

    assert_eq!(drained_numbers(&rig.resume(v3("away").persistent())), Vec::from_iter(4900..5000));
    assert_eq!(rig.resume(v3("within").persistent()).drain().len(), 100);
}

#[test]
fn sessions_that_stand_at_the_same_place_are_sized_and_cut_in_the_same_reads() {
    let rig = Rig::with(|settings| settings.max_backlog_bytes = Some(1_020_000));
    (0..100).for_each(|id| rig.subscriber(v3(&id.to_string()).persistent(), "a", 1).disconnect());
    rig.publish_all(kilobytes("a", 0..5000));
    rig.hold_fetches();
    rig.advance(secs(1));
    (0..5).for_each(|_| rig.fetch());
    let dropped = rig.stats().publishes_dropped;
    assert!((399_000..=400_000).contains(&dropped), "{dropped}");
}

#[test]
fn what_a_session_has_taken_or_unsubscribed_from_does_not_count_against_its_cap() {
    let rig = Rig::with(|settings| settings.max_backlog_bytes = Some(102_000));
    let slow = rig.subscriber(v5("slow").with(receive_maximum(10)), "a", 1);
    slow.subscribe("b", 1);
    rig.publish_all(kilobytes("a", 0..60).chain(kilobytes("b", 0..50)));
    rig.advance(secs(1));
    (0..2).for_each(|_| slow.acknowledge(&slow.messages()));
    rig.publish_all(kilobytes("a", 60..80));
    rig.advance(secs(1));
    slow.unsubscribe("b");
    rig.publish_all(kilobytes("a", 80..130));
    rig.advance(secs(1));

    assert_eq!(rig.stats().publishes_dropped, 0);
    assert_eq!(drained_numbers(&slow), Vec::from_iter(20..130));
}

#[test]
fn a_cut_that_races_with_a_read_delivers_or_counts_each_message_once() {
    let rig = Rig::with(|settings| settings.max_backlog_bytes = Some(10_200));
    let slow = rig.subscriber(v5("slow").with(receive_maximum(2)), "a", 1);
    rig.publish_all(kilobytes("a", 0..50));
    rig.hold_fetches();
    rig.advance(secs(1));
    rig.fetch();
    let (first, second) = (slow.message(), slow.message());
    rig.start_fetches();
    slow.acknowledge(&[first]);
    rig.release_fetches();
    slow.acknowledge(&[second]);

    let rest = drained_numbers(&slow);
    assert!(rest.is_sorted() && rest.ends_with(&Vec::from_iter(40..50)), "{rest:?}");
    assert_eq!(2 + rest.len() as u64 + rig.stats().publishes_dropped, 50);
}

#[test]
fn a_store_that_fills_with_what_is_out_of_date_frees_it_once() {
    let rig = Rig::new();
    rig.connect(v3("device").will(qos1("a", "stale"))).disconnect();
    stay_at(&rig, 900_000, 10);
    assert!(rig.store().holds("stale"));
    stay_at(&rig, SIZE, 10);
    assert!(!rig.store().holds("stale"));

    // Nor do those snapshots call for more, if they are what fills it.
    let end = rig.store().end();
    (0..10).for_each(|round| stay_at(&rig, SIZE - round % 2 * 100_000, 1));
    assert_eq!(rig.store().end(), end);
}

#[test]
fn a_message_larger_than_the_whole_store_is_refused_for_good_and_holds_up_no_other() {
    let rig = full_rig();
    rig.measure(0, SIZE);
    let client = rig.connect(publisher());
    client.send(qos1("a", "x".repeat(SIZE as usize)));
    client.expect(PubAck(1, Reason::IMPLEMENTATION_SPECIFIC_ERROR));
    client.publish(qos1("a", "next"));
    assert_eq!(rig.resume(v3("away").persistent()).drain_payloads(), ["next"]);
}

#[test]
fn a_group_has_a_cap_of_its_own() {
    let rig = Rig::with(|settings| settings.max_group_backlog_bytes = Some(10_500));
    rig.subscriber(v3("member").persistent(), "$share/g/a", 1).disconnect();
    rig.subscriber(v3("away").persistent(), "a", 1).disconnect();
    rig.publish_all(kilobytes("a", 0..30));
    stay_at(&rig, 0, 3);
    assert_eq!(drained_numbers(&rig.resume(v3("member").persistent())), Vec::from_iter(20..30));
    assert_eq!(rig.resume(v3("away").persistent()).drain().len(), 30);
}

#[test]
fn a_full_store_gets_no_further_snapshot_until_it_has_dealt_with_the_last() {
    let rig = full_rig();
    rig.connect(v3("away")).disconnect();
    let before = rig.store().snapshot_count();
    (0..20).for_each(|_| rig.advance(millis(300)));
    assert_eq!(rig.store().snapshot_count(), before + 1);
    stay_at(&rig, SIZE, 1);
    assert_eq!(rig.store().snapshot_count(), before + 2);
}
