//! Tests of forwarding in both directions.

use mqtt_codec::PropertiesBuf;

use super::filters::MAX_BUSY_SECS;
use super::*;

const FULL: ReasonCode = ReasonCode::QUOTA_EXCEEDED;

#[test]
fn the_core_is_acknowledged_only_when_the_remote_has_acknowledged() {
    let mut link = connect(V5);
    link.deliver(AtLeastOnce, 1..=2);
    link.deliver(ExactlyOnce, [3]).expect(&["PUBLISH 1", "PUBLISH 2", "PUBLISH 3"], &[]);
    link.remote(puback(1)).expect(&[], &["PUBACK 1"]);
    link.remote(puback(2)).remote(pubrec(3)).expect(&[], &["PUBACK 2", "PUBREC 3"]);
    link.core(pubrel(3)).expect(&["PUBREL 3"], &[]);
    link.remote(pubcomp(3)).expect(&[], &["PUBCOMP 3"]);
}

#[test]
fn a_full_remote_is_waited_for_and_then_gets_everything_in_order() {
    let mut link = connect(V5);
    link.deliver(AtLeastOnce, 1..=3).take();
    link.refuse(1, FULL).remote(puback(2)).refuse(3, FULL).expect(&[], &[]);
    assert_eq!(link.status().state, BridgeState::FarEndFull);
    for _ in 0..20 {
        link.wait().expect(&["PUBLISH 1"], &[]);
        link.refuse(1, FULL);
    }
    link.wait().remote(puback(1));
    // Message 2 was accepted out of order, so it is sent again after 1.
    link.expect(&["PUBLISH 1", "PUBLISH 2", "PUBLISH 3"], &["PUBACK 1"]);
    assert_eq!(link.status().state, BridgeState::Connected);
    assert!(link.io.letters.is_empty());
}

#[test]
fn at_qos_2_a_message_taken_out_of_turn_is_neither_released_nor_sent_again() {
    let mut link = connect(V5);
    link.deliver(ExactlyOnce, 1..=2).take();
    link.refuse(1, FULL).remote(pubrec(2)).expect(&[], &[]);
    link.wait().remote(pubrec(1)).expect(&["PUBLISH 1"], &["PUBREC 1", "PUBREC 2"]);
}

#[test]
fn a_refusal_for_good_makes_a_dead_letter_and_a_vague_one_only_at_the_third_time() {
    let mut link = connect(V5);
    link.deliver(AtLeastOnce, 1..=2).take();
    link.refuse(1, ReasonCode::NOT_AUTHORIZED).expect(&[], &["PUBACK 1"]);
    for _ in 0..2 {
        link.refuse(2, ReasonCode::UNSPECIFIED_ERROR).wait().expect(&["PUBLISH 2"], &[]);
    }
    link.refuse(2, ReasonCode::UNSPECIFIED_ERROR).expect(&[], &["PUBACK 2"]);
    assert_eq!(link.io.letters, [(1, 1), (2, 3)]);
}

#[test]
fn a_message_is_kept_until_there_is_room_for_its_dead_letter_and_holds_up_no_other() {
    let mut rig = Rig::new(|_| {});
    let remote = Negotiated { receive_maximum: 1, ..V5 };
    let mut link = rig.connect(remote);
    link.io.is_full = true;
    link.deliver(AtLeastOnce, [1]).refuse(1, ReasonCode::NOT_AUTHORIZED);
    assert_eq!(link.io.window, 2);
    link.deliver(AtLeastOnce, [2]).remote(puback(2));
    link.wait().expect(&["PUBLISH 1", "PUBLISH 2"], &["PUBACK 2"]);

    let mut link = rig.connect(remote);
    link.io.is_full = true;
    link.outgoing(Publish { dup: true, ..qos1("a", &[1]) }).expect(&[], &[]);
    link.io.is_full = false;
    link.wait().expect(&[], &["PUBACK 1"]);
    assert_eq!(link.io.letters, [(1, 1)]);
}

#[test]
fn a_message_past_the_remote_packet_size_is_a_dead_letter_unsent() {
    let mut link = connect(V5);
    link.io.too_large = Some(1);
    link.deliver(AtLeastOnce, 1..=2).expect(&["PUBLISH 2"], &["PUBACK 1"]);
    assert_eq!(link.io.letters, [(1, 0)]);
}

#[test]
fn a_trial_fetches_canaries_past_a_large_suspect_and_past_the_window() {
    let mut rig = Rig::new(|bridge| bridge.qos = ExactlyOnce);
    let large = vec![1; 2 << 20];
    let windows = [(); 4].map(|()| {
        let mut link = rig.connect(V3);
        link.outgoing(qos2("a", &large));
        link.end(&Error::Closed, Duration::ZERO);
        link.io.window
    });
    assert_eq!(windows, [20, 20, 20, 128]);
}

#[test]
fn the_core_is_held_to_the_remote_receive_maximum() {
    let mut rig = Rig::new(|bridge| bridge.qos = ExactlyOnce);
    assert_eq!(rig.connect(Negotiated { receive_maximum: 5, ..V5 }).io.window, 5);
    assert_eq!(rig.connect(V3).io.window, 20);
    assert_eq!(rig.connect(V5).io.window, 128);
}

#[test]
fn a_remote_without_qos_2_or_retain_gets_the_message_without() {
    let remote = Negotiated { max_qos: AtLeastOnce, retains: false, ..V5 };
    let mut link = connect(remote);
    link.outgoing(Publish { retain: true, ..qos2("a", &[1]) });
    assert_eq!(link.io.last_publish.unwrap(), (AtLeastOnce, false, None));
    link.remote(puback(1)).core(pubrel(1)).expect(&["PUBLISH 1"], &["PUBREC 1", "PUBCOMP 1"]);
}

#[test]
fn a_remote_with_only_qos_0_acknowledges_by_answering_a_ping() {
    let mut link = connect(Negotiated { max_qos: QoS::AtMostOnce, ..V5 });
    link.deliver(AtLeastOnce, 1..=2).deliver(AtLeastOnce, [3]);
    link.expect(&["PUBLISH 1", "PUBLISH 2", "PINGREQ", "PUBLISH 3", "PINGREQ"], &[]);
    link.pingresp().expect(&[], &["PUBACK 1", "PUBACK 2"]);
}

#[test]
fn qos_0_that_outruns_the_link_is_dropped_and_not_heaped_up() {
    let mut rig = Rig::new(|bridge| bridge.keep_qos0 = false);
    let mut link = rig.connect(V5);
    let message = qos1("a", &[1; 100_000]);
    for _ in 0..100 {
        link.outgoing(Publish { delivery: Delivery::AtMostOnce, ..message });
    }
    link.expect(&["PUBLISH 1", "PINGREQ", "PUBLISH 1", "PINGREQ"], &[]);
    assert_eq!(link.status().messages_dropped, 87);
    link.pingresp().expect(&["PUBLISH 1", "PINGREQ"], &[]);
}

#[test]
fn the_time_that_a_message_waits_counts_against_its_expiry() {
    let mut link = connect(V5);
    for (id, secs) in [(1, 100), (2, 30)] {
        let mut list = PropertiesBuf::new();
        list.push(Property::MessageExpiryInterval(secs)).unwrap();
        let (payload, properties) = ([id], list.as_properties());
        link.outgoing(Publish { properties, ..qos1("a", &payload) });
    }
    link.refuse(1, FULL).refuse(2, FULL).take();
    link.pass(Duration::from_secs(40));
    assert_eq!(link.io.last_publish.unwrap().2, Some(60));
    link.remote(puback(1)).expect(&["PUBLISH 1"], &["PUBACK 1", "PUBACK 2"]);
    assert_eq!((link.status().messages_sent, link.status().messages_dropped), (1, 1));
}

#[test]
fn on_a_compressed_link_small_messages_wait_a_moment_for_each_other() {
    let mut link = connect(Negotiated { is_compressed: true, ..V5 });
    link.deliver(AtLeastOnce, [1]).pass(Duration::from_millis(600));
    link.remote(puback(1)).take();
    link.deliver(AtLeastOnce, [2]).expect(&["PUBLISH 2"], &[]);
    link.deliver(AtLeastOnce, [3]).deliver(AtLeastOnce, [4]).expect(&[], &[]);
    link.pass(Duration::from_millis(300)).expect(&["PUBLISH 3", "PUBLISH 4"], &[]);
}

#[test]
fn what_comes_in_is_acknowledged_after_the_core_and_in_order_even_if_it_is_a_dead_letter() {
    let mut rig = Rig::new(|_| {});
    (rig.settings.max_topic_levels, rig.settings.max_packet_bytes) = (3.try_into().unwrap(), 100);
    let mut link = rig.connect(V5);
    link.incoming(qos1("in/a", &[1]));
    for (topic, payload) in [("stray", &[2][..]), ("in/a/b/c", &[3]), ("in/a", &[4; 92])] {
        link.incoming(qos1(topic, payload));
    }
    link.incoming(qos1("in/a", &[5; 91])).expect(&[], &["PUBLISH 1", "PUBLISH 5"]);
    link.core(puback(1)).expect(&["PUBACK 1", "PUBACK 2", "PUBACK 3", "PUBACK 4"], &[]);
    assert!(link.io.incoming_letters.iter().map(|(number, _)| *number).eq(2..=4));
    assert_eq!(link.status().messages_dropped, 0);
}

#[test]
fn while_this_broker_is_full_nothing_comes_in_and_all_still_goes_out() {
    let mut link = connect(V5);
    link.incoming(qos1("in/a", &[1])).take();
    link.core(Packet::PubAck(Ack { reason: FULL, ..ack(1) }));
    link.incoming(qos1("in/a", &[2]));
    link.deliver(AtLeastOnce, [7]).remote(puback(7)).expect(&["PUBLISH 7"], &["PUBACK 7"]);
}

#[test]
fn the_packet_ids_of_a_lost_session_are_released_before_anything_is_asked_for() {
    let mut rig = Rig::new(|_| {});
    let held = StoredState { receipts: vec![id(1)], ..stored_state() };
    let mut link = rig.open(Negotiated { has_session: false, ..V5 }, held);
    link.expect(&[], &["PUBREL 1"]);
    link.core(pubcomp(1)).expect(&["SUBSCRIBE in/#"], &[]);
}

#[test]
fn a_session_that_was_lost_unheard_is_known_by_its_first_new_message() {
    let mut rig = Rig::new(|_| {});
    let mut link = rig.resume(V5, StoredState { receipts: vec![id(1), id(2)], ..stored_state() });
    link.incoming(Publish { dup: true, ..qos2("in/a", &[1]) });
    link.incoming(qos2("in/a", &[2])).expect(&[], &["PUBLISH 1", "PUBREL 2", "PUBLISH 2"]);
    link.core(pubrec(1)).core(pubcomp(2)).core(pubrec(2)).expect(&["PUBREC 1", "PUBREC 2"], &[]);
}

#[test]
fn a_new_message_under_a_packet_id_that_is_still_held_is_not_taken_for_a_repeat() {
    let mut link = connect(V5);
    for dup in [false, true, false] {
        link.incoming(Publish { dup, ..qos2("in/a", &[1]) });
    }
    link.expect(&[], &["PUBLISH 1", "PUBLISH 1", "PUBREL 1", "PUBLISH 1"]);
}

#[test]
fn a_message_that_the_core_refuses_is_acknowledged_only_once_its_dead_letter_is_durable() {
    for reason in [ReasonCode::TOPIC_NAME_INVALID, ReasonCode::PAYLOAD_FORMAT_INVALID] {
        let mut link = connect(V5);
        for number in [1, 2] {
            link.incoming(qos2("in/a", &[number])).take();
        }
        link.io.hold_commits();
        link.io.is_full = true;
        link.core(Packet::PubRec(Ack { reason, ..ack(1) })).core(pubrec(2));
        link.io.is_full = false;
        link.wait().expect(&[], &[]);
        assert_eq!(link.io.incoming_letters, [(1, format!("this broker answered: {reason}"))]);
        link.io.committed = None;
        link.pump().expect(&["PUBREC 1", "PUBREC 2"], &[]);
        assert_eq!((link.status().messages_received, link.status().messages_dropped), (1, 0));
    }
}

#[test]
fn incoming_text_that_clients_must_reject_is_a_dead_letter_or_at_qos_0_is_counted() {
    let mut link = connect(V5);
    let mut list = PropertiesBuf::new();
    list.push(Property::UserProperty("a", "\u{ffff}")).unwrap();
    let in_topic = qos1("in/a\r", &[1]);
    let properties = list.as_properties();
    for message in [in_topic, Publish { properties, ..qos1("in/a", &[2]) }] {
        let delivery = Delivery::AtMostOnce;
        link.incoming(message).incoming(Publish { delivery, ..message });
    }
    link.incoming(qos1("in/a", &[3])).expect(&["PUBACK 1", "PUBACK 2"], &["PUBLISH 3"]);
    assert_eq!((link.io.incoming_letters.len(), link.status().messages_dropped), (2, 2));
}

#[test]
fn stored_text_that_the_remote_hangs_up_on_is_a_dead_letter_with_no_other_message_to_try() {
    let mut link = connect(V3);
    link.outgoing(qos1("a\r", &[1]));
    link.end(&Error::Closed, Duration::ZERO);
    link.expect(&["PUBLISH 1"], &["PUBACK 1"]);
    assert_eq!(link.io.letters, [(1, 1)]);
}

#[test]
fn neither_side_is_read_while_the_bridge_holds_its_share_of_memory() {
    let mut rig = Rig::new(|_| {});
    rig.settings.max_total_pending_bytes = state::MEMORY_SHARE * 100_000;
    let mut link = rig.connect(V5);
    for number in [1, 2] {
        assert!(link.io.window > 0 && link.forwarder.has_room());
        link.outgoing(qos1("a", &[number; 60_000]));
        link.incoming(qos1("in/a", &[number; 60_000])).take();
    }
    assert!(link.io.window == 0 && !link.forwarder.has_room());
    link.remote(puback(1)).core(puback(1));
    assert!(link.io.window > 0 && link.forwarder.has_room());
}

#[test]
fn a_removed_filter_is_unsubscribed_only_once_the_remote_has_fallen_quiet() {
    let mut rig = Rig::new(|_| {});
    let mut earlier = stored_state();
    earlier.session.filters.push("old/a".parse().unwrap());
    earlier.prefixes.remote = vec!["old/".into(), String::new()];
    let mut link = rig.resume(V5, earlier);
    link.wait().pingresp().wait().expect(&["PINGREQ", "PINGREQ"], &[]);
    link.incoming(qos1("old/a", &[1]));
    link.pingresp().core(puback(1)).pump().expect(&["PUBACK 1"], &["PUBLISH 1"]);
    link.wait().pingresp().wait().pingresp();
    link.expect(&["PINGREQ", "PINGREQ", "UNSUBSCRIBE old/a"], &[]);
}

#[test]
fn a_removed_filter_is_unsubscribed_with_a_warning_if_the_remote_never_falls_quiet() {
    let mut rig = Rig::new(|_| {});
    for is_last in [false, true] {
        let mut earlier = stored_state();
        earlier.session.filters.push("old/a".parse().unwrap());
        let mut link = rig.resume(V5, earlier);
        let mut unsubscribed_at = Vec::new();
        for second in 1..=MAX_BUSY_SECS / 2 {
            link.incoming(qos1("in/a", &[1]));
            link.core(puback(1)).pass(Duration::from_secs(1));
            if link.take().0.contains(&"UNSUBSCRIBE old/a".into()) {
                unsubscribed_at.push(second);
            }
        }
        assert_eq!(unsubscribed_at, Vec::from_iter(is_last.then_some(MAX_BUSY_SECS / 2)));
        assert_eq!(link.status().last_error.is_some_and(|text| text.contains("may drop")), is_last);
    }
}

#[test]
fn it_subscribes_again_only_if_the_session_may_be_new_or_a_filter_was_refused() {
    let mut rig = Rig::new(|_| {});
    let suback = |reason| {
        let properties = Properties::EMPTY;
        Packet::SubAck(SubAck { packet_id: id(255), properties, reasons: vec![reason] })
    };
    for reason in [ReasonCode::NOT_AUTHORIZED, ReasonCode::GRANTED_QOS_1] {
        rig.open(V3, stored_state()).remote(suback(reason)).expect(&["SUBSCRIBE in/#"], &[]);
    }
    rig.open(V3, stored_state()).expect(&[], &[]);
    rig.open(Negotiated { is_unbroken: false, ..V3 }, stored_state())
        .expect(&["SUBSCRIBE in/#"], &[]);
}

#[test]
fn a_remote_that_echoes_has_each_echo_cancelled_once() {
    let remote = Negotiated { version: Version::V3_1_1, echoes: true, ..V5 };
    let mut link = connect(remote);
    let message = Packet::Publish(qos1("in/a", &[1]));
    link.core(message.clone()).take();
    link.remote(message.clone()).expect(&["PUBACK 1"], &[]);
    link.remote(message).expect(&[], &["PUBLISH 1"]);
}
