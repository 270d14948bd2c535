//! Subscriptions that ask for the past.

use super::*;
use crate::harness::rights::{admin, enforce, log_in};

const EARLIEST: &str = "$replay/earliest/ship/#";

/// Messages at each QoS in turn.
fn mixed(range: std::ops::Range<usize>) -> impl Iterator<Item = Message> {
    range.map(|number| Message::new("ship/a", number, (number % 3) as u8))
}

fn user_property(message: &Message, name: &str) -> Option<String> {
    message.properties().into_iter().find_map(|property| match property {
        UserProperty(key, value) if key == name => Some(value.into()),
        _ => None,
    })
}

#[test]
fn the_past_joins_the_live_stream_with_no_gap_and_no_repeat() {
    for (version, qos) in
        VERSIONS.into_iter().flat_map(|version| [0, 1, 2].map(|qos| (version, qos)))
    {
        let rig = keeping(Rig::with(|settings| settings.max_pending_bytes = 500));
        rig.publish_all(mixed(0..400).chain([qos1("ship/a", 400).retained()]));
        let client = rig.subscriber(version("reader"), EARLIEST, qos);
        client.stop_reading();
        rig.publish_all(mixed(401..1500));
        client.read_again();
        let mut received = client.drain();
        rig.publish_all(mixed(1500..1510));
        received.extend(client.drain());
        assert_eq!(payloads(&received), numbers(0..1510));
        assert!(received.iter().all(|message| !message.retain && message.qos <= qos));
    }
}

#[test]
fn mqtt_5_may_ask_by_property_and_gets_times_and_offsets_that_cannot_be_forged() {
    let rig = keeping(Rig::new());
    rig.publish(qos1("ship/a", "old"));
    rig.advance(secs(100));
    rig.publish(qos1("ship/a", "recent").with(UserProperty("holdfast-time", "forged")));
    let plain = rig.subscriber(v5("plain"), "ship/#", 1);
    let client = rig.connect(v5("reader"));
    client.subscribe_with(filter("ship/#", 1).with(UserProperty("replay-from", "-1m")));
    let mut received = client.drain();
    rig.publish(qos0("ship/a", "live"));
    received.extend(client.drain());

    assert_eq!(payloads(&received), ["recent", "live"]);
    for (message, stored) in received.iter().zip(run(&rig, query("#", "-1m"))) {
        assert_eq!(user_property(message, "holdfast-time").unwrap(), "2027-01-15T08:01:40.000Z");
        assert_eq!(user_property(message, "holdfast-offset").unwrap(), stored.offset.to_string());
    }
    plain.expect(qos0("ship/a", "live"));
    let offset = user_property(&received[1], "holdfast-offset").unwrap();
    let resumed = rig.subscriber(v3(""), &format!("$replay/{offset}/ship/a"), 1);
    assert_eq!(resumed.drain_payloads(), ["live"]);
}

#[test]
fn a_persistent_session_resumes_after_each_crash_and_does_not_start_again() {
    for qos in [1, 2] {
        let rig = keeping(Rig::on_disk());
        rig.publish_all(numbered("ship/a", 2 * (qos - 1), 0..300));
        let (login, mut received) =
            (v5("reader").persistent().with(receive_maximum(10)), Vec::new());
        for round in 0..8 {
            let client = rig.subscriber(login.clone(), EARLIEST, qos);
            for _ in 0..3 {
                let window = client.messages();
                client.acknowledge(&window);
                received.extend(window);
            }
            if qos == 1 {
                rig.advance(millis(300));
            }
            rig.crash();
            rig.publish_all(numbered("ship/a", 2 * (qos - 1), 300 + round..301 + round));
        }
        received.extend(rig.subscriber(login, EARLIEST, qos).drain());
        assert_eq!(payloads(&received), numbers(0..308));
    }
}

#[test]
fn another_position_or_an_unsubscribe_starts_anew() {
    let rig = keeping(Rig::new());
    rig.publish_all(mixed(0..3));
    let client = rig.subscriber(v3("reader").persistent(), EARLIEST, 1);
    assert_eq!(client.drain_payloads(), numbers(0..3));
    client.subscribe("$replay/-1h/ship/#", 1);
    assert_eq!(client.drain_payloads(), numbers(0..3));
    client.unsubscribe("$replay/-1h/ship/#");
    rig.publish_all(mixed(3..4));
    client.expect_nothing();
    client.subscribe("$replay/-1h/ship/#", 1);
    assert_eq!(client.drain_payloads(), numbers(0..4));
}

#[test]
fn the_replays_of_one_subscribe_come_in_the_order_of_the_log() {
    let rig = keeping(Rig::new());
    rig.publish_all((0..300).map(|number| qos0(["ship/a", "ship/b"][number % 2], number)));
    let client = rig.connect(v3("reader"));
    let filters = ["$replay/earliest/ship/a", "$replay/-1h/ship/+"].map(|text| filter(text, 1));
    client.send(Subscribe(1, filters.into()));
    assert!(matches!(client.try_receive(), Some(SubAck(..))));
    assert_eq!(client.drain_payloads(), numbers(0..300));
}

#[test]
fn a_backlog_from_before_the_replay_was_asked_for_is_not_lost() {
    let rig = Rig::new();
    let login = v5("reader").persistent().with(receive_maximum(1));
    rig.subscriber(login.clone(), "ship/#", 1).disconnect();
    rig.publish_all(numbered("ship/a", 1, 0..5));
    let rig = keeping(rig);
    rig.publish(qos0("ship/a", 5));
    assert_eq!(rig.subscriber(login, EARLIEST, 1).drain_payloads(), numbers(0..6));
}

#[test]
fn the_acl_applies_to_the_past_and_to_the_live_stream() {
    let rig = Rig::new();
    configure(&rig, vec![history(&["#"])]);
    enforce(&rig);
    let both = |payload| [qos0("ann/a", payload), qos1("bob/a", "secret")];
    admin(&rig).publish_all(both("past"));
    let client = log_in(&rig, "ann", v3("reader").persistent());
    client.subscribe("$replay/earliest/#", 1);
    assert_eq!(client.drain_payloads(), ["past"]);
    client.disconnect();
    admin(&rig).publish_all(both("later"));
    assert_eq!(log_in(&rig, "ann", v3("reader").persistent()).drain_payloads(), ["later"]);
}

#[test]
fn qos_0_is_not_kept_for_an_absent_plain_session_because_another_replays() {
    let (rig, mut brief) = (Rig::with_snapshots(), history(&["ship/#"]));
    brief.keep = Some(secs(1));
    configure(&rig, vec![brief]);
    rig.subscriber(v3("away").persistent(), "ship/#", 1).disconnect();
    let client = rig.subscriber(v3("reader").persistent(), EARLIEST, 1);
    rig.publish_all([qos1("ship/a", "waiting"), qos0("ship/a", "passing")]);
    assert_eq!(client.drain().len(), 2);
    rig.advance(secs(2));
    rig.force_snapshot();
    assert!(rig.store().holds("waiting") && !rig.store().holds("passing"));
}

#[test]
fn a_replay_that_cannot_be_made_is_refused_with_its_cause() {
    let rig = keeping(Rig::new());
    for (text, cause) in [
        ("$replay/yesterday/ship/#", "a position is"),
        ("$replay/earliest", "$replay/POSITION/FILTER"),
        ("$replay/earliest/shore/#", "no history keeps"),
        ("$replay/earliest/$share/g/ship/#", "rewind its group"),
        ("$share/g/$replay/earliest/ship/#", "rewind its group"),
    ] {
        let client = rig.connect(v5(""));
        client.send(Subscribe(1, vec![filter(text, 1)]));
        client.expect(SubAck(1, vec![Reason::TOPIC_FILTER_INVALID]));
        assert!(format!("{:?}", client.ack_properties()).contains(cause), "{text}");
    }
}

#[test]
fn a_replay_says_so_if_it_starts_before_what_is_kept_or_is_overtaken() {
    let (rig, mut brief) = (Rig::with_snapshots(), history(&["ship/#"]));
    brief.keep = Some(secs(100));
    configure(&rig, vec![brief]);
    rig.publish_all(numbered("ship/a", 1, 0..5));
    rig.advance(secs(60));
    rig.publish_all(numbered("ship/a", 1, 5..7));
    let login = v5("reader").persistent().with(receive_maximum(1));
    let client = rig.subscriber(login.clone(), "$replay/-1h/ship/#", 1);
    let said = format!("{:?}", client.ack_properties());
    assert!(said.contains("reaches back only to 2027-01-15T08:00:00.000Z"), "{said}");

    rig.advance(secs(60));
    rig.force_snapshot();
    rig.crash();
    let received = rig.resume(login).drain();
    assert_eq!(payloads(&received), ["0", "5", "6"]);
    let gaps = received.iter().map(|message| user_property(message, "holdfast-gap").is_some());
    assert_eq!((Vec::from_iter(gaps), rig.stats().history_gaps), (vec![false, true, false], 1));
}

#[test]
fn large_and_expired_messages_are_replayed_whole() {
    let rig = keeping(Rig::new());
    let large = "x".repeat(1 << 20);
    rig.publish_all([
        qos0("ship/a", &large),
        qos1("ship/a", "stale").with(MessageExpiryInterval(1)),
    ]);
    rig.advance(secs(5));
    assert!(rig.subscriber(v5(""), EARLIEST, 1).drain_payloads() == [&large, "stale"]);
}

#[test]
fn a_message_that_no_history_keeps_cannot_bring_a_forged_stamp() {
    let rig = keeping(Rig::new());
    let forged = || qos1("shore/a", "x").with(UserProperty("holdfast-offset", "999"));
    let client = rig.subscriber(v5("reader").persistent(), "$replay/earliest/#", 1);
    let plain = rig.subscriber(v5("plain"), "#", 1);
    rig.publish(forged());
    assert_eq!([client.message().properties().len(), plain.message().properties().len()], [0, 1]);
    client.vanish();
    rig.publish(forged());
    let later = rig.resume(v5("reader").persistent()).drain();
    assert!(later.len() == 2 && later.iter().all(|message| message.properties().is_empty()));
}

#[test]
fn a_replay_reads_nothing_of_a_history_that_its_client_may_not_read() {
    let rig = keeping(Rig::new());
    enforce(&rig);
    admin(&rig).publish_all(mixed(0..100));
    rig.store().take_reads();
    log_in(&rig, "ann", v3("reader")).subscribe("$replay/earliest/#", 1);
    assert_eq!(rig.store().take_reads().records, 0);
}

#[test]
fn another_position_just_after_a_crash_repeats_what_was_sent_at_qos_2() {
    let (rig, login) = (keeping(Rig::new()), v5("reader").persistent());
    let client = rig.subscriber(login.clone(), EARLIEST, 2);
    rig.publish_all(numbered("ship/a", 2, 0..2));
    assert_eq!(client.drain().len(), 2);
    rig.crash();
    rig.hold_fetches();
    let client = rig.subscriber(login, "$replay/-1h/ship/#", 2);
    rig.release_fetches();
    assert_eq!(client.drain_payloads(), numbers(0..2));
}
