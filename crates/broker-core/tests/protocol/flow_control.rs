//! Windows, packet ids and packet sizes, in both directions.

use itertools::Itertools;

use crate::harness::*;

const PACKET_IDS: usize = 65535;

/// [MQTT5-3.3.4-9] [MQTT5-4.9.0-1] [MQTT5-4.9.0-2]
#[test]
fn the_window_is_the_lower_of_max_inflight_and_the_clients_receive_maximum() {
    let cases = [
        (v3("a"), 5),
        (v5("a").with(receive_maximum(9)), 5),
        (v5("a").with(receive_maximum(2)), 2),
    ];
    for (login, window) in cases {
        let rig = Rig::with(|settings| settings.max_inflight = nonzero(5));
        let reader = rig.subscriber(login, "t", 1);
        rig.publish_all(numbered("t", 1, 0..20));
        let first = reader.messages();
        assert_eq!(payloads(&first), numbers(0..window));
        reader.acknowledge(&first[1..2]);
        assert_eq!(payloads(&reader.messages()), [window.to_string()]);
    }
}

#[test]
fn qos_2_holds_its_place_in_the_window_until_pubcomp_or_a_refusal() {
    let rig = Rig::new();
    let reader = rig.subscriber(v5("a").with(receive_maximum(1)), "t", 2);
    rig.publish_all(numbered("t", 2, 0..3));
    reader.send(PubRec(reader.message().id, OK));
    reader.expect(PubRel(1, OK));
    reader.expect_nothing();
    reader.send(PubComp(1, OK));
    reader.send(PubRec(reader.message().id, Reason::QUOTA_EXCEEDED));
    assert_eq!(reader.drain_payloads(), ["2"]);
}

/// [MQTT5-3.3.4-10] [MQTT5-4.9.0-3]
#[test]
fn a_full_window_holds_back_only_deliveries() {
    let rig = Rig::new();
    let client = rig.subscriber(v5("a").with(receive_maximum(1)), "t", 1);
    rig.publish_all([qos1("t", "sent"), qos1("t", "waiting"), qos0("t", "last")]);
    let sent = client.messages();
    assert_eq!(payloads(&sent), ["sent"]);
    client.ping();
    client.subscribe("u", 1);
    client.publish(qos2("v", "m"));
    client.acknowledge(&sent);
    assert_eq!(client.drain_payloads(), ["waiting", "last"]);
}

#[test]
fn resends_obey_the_window_of_the_new_connection() {
    let (rig, login) = (Rig::new(), v5("a").persistent());
    rig.subscriber(login.clone(), "t", 1);
    rig.publish_all(numbered("t", 1, 0..5));
    let reader = rig.resume(login.with(receive_maximum(2)));
    rig.publish(qos1("t", 5));
    for expected in numbers(0..6).chunks(2) {
        let messages = reader.messages();
        assert_eq!(payloads(&messages), expected);
        reader.acknowledge(&messages);
    }
}

/// [MQTT5-3.3.4-7]
#[test]
fn a_publisher_past_the_brokers_receive_maximum_is_closed() {
    let rig = Rig::with(|settings| settings.receive_maximum = nonzero(3));
    let writer = rig.connect(v5("a").persistent());
    (0..3).for_each(|_| writer.publish_all(numbered("t", 2, 0..3)));
    writer.send_all((1..=4).map(|id| qos2("t", "m").id(id)));
    (0..3).for_each(|_| assert!(matches!(writer.try_receive(), Some(PubRec(..)))));
    writer.expect_disconnect(Reason::RECEIVE_MAXIMUM_EXCEEDED);
}

#[test]
fn pubacks_that_wait_for_the_disk_do_not_count_against_the_publisher() {
    let rig = Rig::with(|settings| settings.receive_maximum = nonzero(3));
    let writer = rig.connect(v5("a").persistent());
    rig.hold_syncs();
    writer.send_all((1..=10).map(|id| qos1("other", "m").id(id)));
    rig.release_syncs();
    (1..=10).for_each(|id| writer.expect(PubAck(id, Reason::NO_MATCHING_SUBSCRIBERS)));
}

#[test]
fn qos_0_repeats_and_version_3_spend_no_quota() {
    let rig = Rig::with(|settings| settings.receive_maximum = nonzero(1));
    rig.connect(v3("a").persistent()).publish_all(numbered("t", 2, 0..10));
    let writer = rig.connect(v5("b"));
    writer.send_all([qos2("t", "m"), qos2("t", "m").dup(), qos0("t", "m")]);
    assert!(writer.is_open());
}

/// [MQTT-2.3.1-1] [MQTT-2.3.1-4] [MQTT5-2.2.1-4] [MQTT5-4.3.2-1] [MQTT5-4.3.3-1]
#[test]
fn with_every_packet_id_in_use_delivery_waits_for_one() {
    let rig = Rig::with(|settings| settings.max_inflight = nonzero(65535));
    let reader = rig.subscriber(v3("a"), "t", 2);
    rig.publish_all(numbered("t", 1, 0..PACKET_IDS).into_iter().chain([qos2("t", "late")]));
    let sent = reader.messages();
    assert!(sent.iter().map(|message| message.id).sorted().eq(1..=65535));
    reader.acknowledge(&sent[..1]);
    assert_eq!(reader.messages(), [qos2("t", "late").id(sent[0].id)]);
}

#[test]
fn an_id_that_is_never_acknowledged_is_not_used_again() {
    let (rig, login) =
        (Rig::with(|settings| settings.max_inflight = nonzero(2000)), v3("a").persistent());
    let reader = rig.subscriber(login.clone(), "t", 1);
    rig.publish(qos1("t", "stuck"));
    let stuck = reader.message();
    rig.publish_all(numbered("t", 1, 0..PACKET_IDS + 10));
    let before = reader.drain();
    assert!(before.iter().all(|message| message.id != stuck.id));
    rig.restart();
    let after = rig.resume(login).drain();
    assert_eq!(after[0], stuck.dup());
    assert!([payloads(&before), payloads(&after[1..])].concat() == numbers(0..PACKET_IDS + 10));
}

/// [MQTT5-3.1.2-24] [MQTT5-3.1.2-25]
#[test]
fn a_message_too_large_for_its_client_is_passed_over_as_if_delivered() {
    // Eight bytes of such a packet are not payload.
    let (fits, too_large) = ("x".repeat(42), "x".repeat(43));
    let messages = [&too_large, &fits].map(|payload| qos1("t", payload));
    let login = v5("a").persistent().with(maximum_packet_size(50)).with(receive_maximum(1));
    let rig = Rig::new();
    let (reader, other) = (rig.subscriber(login.clone(), "t", 1), rig.subscriber(v5("b"), "t", 1));
    rig.publish_all(messages.clone());
    assert_eq!(reader.drain_payloads(), [&*fits]);
    assert_eq!(other.drain().len(), 2);
    reader.disconnect();
    rig.publish_all(messages);
    assert_eq!(rig.resume(login).drain_payloads(), [fits]);
    rig.resume(v5("a").persistent()).expect_nothing();
    assert_eq!(rig.stats().publishes_dropped, 2);
}

#[test]
fn a_resend_too_large_for_the_new_connection_is_given_up_and_its_id_freed() {
    let (rig, login) = (Rig::new(), v5("a").persistent());
    rig.subscriber(login.clone(), "t", 2);
    rig.publish_all([qos1("t", "x".repeat(50)), qos2("t", "x".repeat(50)), qos1("t", "small")]);
    let reader = rig.resume(login.with(maximum_packet_size(50)));
    reader.expect(PubRel(2, OK));
    reader.send(PubComp(2, OK));
    assert_eq!(reader.drain_payloads(), ["small"]);
    assert_eq!(rig.stats().messages_inflight, 0);
}

#[test]
fn a_message_that_fits_only_without_an_alias_goes_without() {
    let rig = Rig::new();
    let reader =
        rig.subscriber(v5("a").with(maximum_packet_size(50)).with(TopicAliasMaximum(1)), "t", 0);
    rig.publish(qos0("t", "x".repeat(44)));
    reader.expect(qos0("t", "x".repeat(44)));
}
