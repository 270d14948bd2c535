//! A splice between a scripted core and far end, on a clock that the test moves.

mod continuity;
mod hangups;
mod rig;

use mqtt_codec::{Ack, Property, Publish, QoS, ReasonCode, SubAck, Version};

use self::rig::*;
use super::*;

const FULL: ReasonCode = ReasonCode::QUOTA_EXCEEDED;

#[test]
fn the_core_lets_go_only_when_the_far_end_has_acknowledged() {
    let mut rig = Rig::new(|_| {});
    let mut link = rig.connect(V5, resumption());
    link.deliver(QoS::AtLeastOnce, 1..=2);
    link.deliver(QoS::ExactlyOnce, [3]);
    link.expect(&["PUBLISH 1", "PUBLISH 2", "PUBLISH 3"], &[]);
    link.far(Packet::PubAck(ack(1)));
    link.expect(&[], &["PUBACK 1"]);
    link.far(Packet::PubAck(ack(2))).far(Packet::PubRec(ack(3)));
    link.expect(&[], &["PUBACK 2", "PUBREC 3"]);
    link.core(Packet::PubRel(ack(3))).expect(&["PUBREL 3"], &[]);
    link.far(Packet::PubComp(ack(3))).expect(&[], &["PUBCOMP 3"]);
}

#[test]
fn a_full_far_end_is_waited_for_and_then_gets_everything_in_order() {
    let mut rig = Rig::new(|_| {});
    let mut link = rig.connect(V5, resumption());
    link.deliver(QoS::AtLeastOnce, 1..=3).take();
    link.refuse(1, FULL).far(Packet::PubAck(ack(2))).refuse(3, FULL).expect(&[], &[]);
    assert_eq!(link.status().state, BridgeState::FarEndFull);
    for _ in 0..20 {
        link.wait().expect(&["PUBLISH 1"], &[]);
        link.refuse(1, FULL);
    }
    link.wait().far(Packet::PubAck(ack(1)));
    // 2 was taken out of turn, and goes again so that it is the newer.
    link.expect(&["PUBLISH 1", "PUBLISH 2", "PUBLISH 3"], &["PUBACK 1"]);
    assert_eq!(link.status().state, BridgeState::Connected);
    assert!(link.ends.letters.is_empty());
}

#[test]
fn at_qos_2_a_message_taken_out_of_turn_is_neither_released_nor_sent_again() {
    let mut rig = Rig::new(|_| {});
    let mut link = rig.connect(V5, resumption());
    link.deliver(QoS::ExactlyOnce, 1..=2).take();
    link.refuse(1, FULL).far(Packet::PubRec(ack(2))).expect(&[], &[]);
    link.wait().far(Packet::PubRec(ack(1))).expect(&["PUBLISH 1"], &["PUBREC 1", "PUBREC 2"]);
}

#[test]
fn a_refusal_for_good_makes_a_dead_letter_and_a_vague_one_only_at_the_third_time() {
    let mut rig = Rig::new(|_| {});
    let mut link = rig.connect(V5, resumption());
    link.deliver(QoS::AtLeastOnce, 1..=2).take();
    link.refuse(1, ReasonCode::NOT_AUTHORIZED).expect(&[], &["PUBACK 1"]);
    for _ in 0..2 {
        link.refuse(2, ReasonCode::UNSPECIFIED_ERROR).wait().expect(&["PUBLISH 2"], &[]);
    }
    link.refuse(2, ReasonCode::UNSPECIFIED_ERROR).expect(&[], &["PUBACK 2"]);
    assert_eq!(link.ends.letters, [(1, 1), (2, 3)]);
}

#[test]
fn a_message_is_kept_until_there_is_room_for_its_dead_letter_and_holds_up_no_other() {
    let mut rig = Rig::new(|_| {});
    let far = Greeting { receive_maximum: 1, ..V5 };
    let mut link = rig.connect(far, resumption());
    link.ends.is_full = true;
    link.deliver(QoS::AtLeastOnce, [1]).refuse(1, ReasonCode::NOT_AUTHORIZED);
    assert_eq!(link.ends.window, 2);
    link.deliver(QoS::AtLeastOnce, [2]).far(Packet::PubAck(ack(2)));
    link.wait().expect(&["PUBLISH 1", "PUBLISH 2"], &["PUBACK 2"]);

    let mut link = rig.connect(far, resumption());
    link.ends.is_full = true;
    link.core(Packet::Publish(Publish { dup: true, ..publish("a", QoS::AtLeastOnce, &[1]) }));
    link.expect(&[], &[]);
    link.ends.is_full = false;
    link.wait().expect(&[], &["PUBACK 1"]);
    assert_eq!(link.ends.letters, [(1, 1)]);
}

#[test]
fn a_message_past_the_far_ends_packet_size_is_set_aside_unsent() {
    let mut rig = Rig::new(|_| {});
    let mut link = rig.connect(V5, resumption());
    link.ends.too_large = Some(1);
    link.deliver(QoS::AtLeastOnce, 1..=2).expect(&["PUBLISH 2"], &["PUBACK 1"]);
    assert_eq!(link.ends.letters, [(1, 0)]);
}

#[test]
fn a_trial_fetches_witnesses_past_a_large_suspect_and_past_the_window() {
    let mut rig = Rig::new(|bridge| bridge.qos = QoS::ExactlyOnce);
    let large = vec![1; 2 << 20];
    let windows = [(); 4].map(|()| {
        let mut link = rig.connect(V3, resumption());
        link.core(Packet::Publish(publish("a", QoS::ExactlyOnce, &large)));
        link.end(&mqtt_client::Error::Closed, Duration::ZERO);
        link.ends.window
    });
    assert_eq!(windows, [20, 20, 20, 128]);
}

#[test]
fn the_core_is_held_to_the_far_ends_receive_maximum() {
    let mut rig = Rig::new(|bridge| bridge.qos = QoS::ExactlyOnce);
    assert_eq!(rig.connect(Greeting { receive_maximum: 5, ..V5 }, resumption()).ends.window, 5);
    assert_eq!(rig.connect(V3, resumption()).ends.window, 20);
    assert_eq!(rig.connect(V5, resumption()).ends.window, 128);
}

#[test]
fn a_far_end_without_qos_2_or_retain_gets_the_message_without() {
    let mut rig = Rig::new(|_| {});
    let far = Greeting { max_qos: QoS::AtLeastOnce, retains: false, ..V5 };
    let mut link = rig.connect(far, resumption());
    link.core(Packet::Publish(Publish { retain: true, ..publish("a", QoS::ExactlyOnce, &[1]) }));
    assert_eq!(link.ends.last_publish(), (QoS::AtLeastOnce, false, None));
    link.far(Packet::PubAck(ack(1))).core(Packet::PubRel(ack(1)));
    link.expect(&["PUBLISH 1"], &["PUBREC 1", "PUBCOMP 1"]);
}

#[test]
fn a_far_end_with_only_qos_0_acknowledges_by_answering_a_ping() {
    let mut rig = Rig::new(|_| {});
    let mut link = rig.connect(Greeting { max_qos: QoS::AtMostOnce, ..V5 }, resumption());
    link.deliver(QoS::AtLeastOnce, 1..=2).deliver(QoS::AtLeastOnce, [3]);
    link.expect(&["PUBLISH 1", "PUBLISH 2", "PINGREQ", "PUBLISH 3", "PINGREQ"], &[]);
    link.confirmed().expect(&[], &["PUBACK 1", "PUBACK 2"]);
}

#[test]
fn qos_0_that_outruns_the_link_is_dropped_and_not_heaped_up() {
    let mut rig = Rig::new(|bridge| bridge.keep_qos0 = false);
    let mut link = rig.connect(V5, resumption());
    let message = publish("a", QoS::AtLeastOnce, &[1; 100_000]);
    for _ in 0..100 {
        link.core(Packet::Publish(Publish {
            delivery: mqtt_codec::Delivery::AtMostOnce,
            ..message
        }));
    }
    link.expect(&["PUBLISH 1", "PINGREQ", "PUBLISH 1", "PINGREQ"], &[]);
    assert_eq!(link.status().messages_dropped, 87);
    link.confirmed().expect(&["PUBLISH 1", "PINGREQ"], &[]);
}

#[test]
fn the_time_that_a_message_waits_counts_against_its_expiry() {
    let mut rig = Rig::new(|_| {});
    let mut link = rig.connect(V5, resumption());
    for (id, secs) in [(1, 100), (2, 30)] {
        let mut list = mqtt_codec::PropertiesBuf::new();
        list.push(Property::MessageExpiryInterval(secs)).unwrap();
        let (payload, properties) = ([id], list.as_properties());
        link.core(Packet::Publish(Publish {
            properties,
            ..publish("a", QoS::AtLeastOnce, &payload)
        }));
    }
    link.refuse(1, FULL).refuse(2, FULL).take();
    link.pass(Duration::from_secs(40));
    assert_eq!(link.ends.last_publish().2, Some(60));
    link.far(Packet::PubAck(ack(1))).expect(&["PUBLISH 1"], &["PUBACK 1", "PUBACK 2"]);
    assert_eq!((link.status().messages_sent, link.status().messages_dropped), (1, 1));
}

#[test]
fn on_a_compressed_link_small_messages_wait_a_moment_for_each_other() {
    let mut rig = Rig::new(|_| {});
    let mut link = rig.connect(Greeting { is_compressed: true, ..V5 }, resumption());
    link.deliver(QoS::AtLeastOnce, [1]).pass(Duration::from_millis(600));
    link.far(Packet::PubAck(ack(1))).take();
    link.deliver(QoS::AtLeastOnce, [2]).expect(&["PUBLISH 2"], &[]);
    link.deliver(QoS::AtLeastOnce, [3]).deliver(QoS::AtLeastOnce, [4]).expect(&[], &[]);
    link.pass(Duration::from_millis(300)).expect(&["PUBLISH 3", "PUBLISH 4"], &[]);
}

#[test]
fn what_comes_in_is_acknowledged_after_the_core_and_in_order_even_if_it_is_set_aside() {
    let mut rig = Rig::new(|_| {});
    (rig.own.max_topic_levels, rig.own.max_packet_bytes) = (3.try_into().unwrap(), 100);
    let mut link = rig.connect(V5, resumption());
    link.far(Packet::Publish(publish("in/a", QoS::AtLeastOnce, &[1])));
    for (topic, payload) in [("stray", &[2][..]), ("in/a/b/c", &[3]), ("in/a", &[4; 92])] {
        link.far(Packet::Publish(publish(topic, QoS::AtLeastOnce, payload)));
    }
    link.far(Packet::Publish(publish("in/a", QoS::AtLeastOnce, &[5; 91])));
    link.expect(&[], &["PUBLISH 1", "PUBLISH 5"]);
    link.core(Packet::PubAck(ack(1)))
        .expect(&["PUBACK 1", "PUBACK 2", "PUBACK 3", "PUBACK 4"], &[]);
    assert!(link.ends.incoming_letters.iter().map(|(number, _)| *number).eq(2..=4));
    assert_eq!(link.status().messages_dropped, 0);
}

#[test]
fn while_this_broker_is_full_nothing_comes_in_and_all_still_goes_out() {
    let mut rig = Rig::new(|_| {});
    let mut link = rig.connect(V5, resumption());
    link.far(Packet::Publish(publish("in/a", QoS::AtLeastOnce, &[1]))).take();
    link.core(Packet::PubAck(Ack { reason: FULL, ..ack(1) }));
    link.far(Packet::Publish(publish("in/a", QoS::AtLeastOnce, &[2])));
    link.deliver(QoS::AtLeastOnce, [7]).far(Packet::PubAck(ack(7)));
    link.expect(&["PUBLISH 7"], &["PUBACK 7"]);
}

#[test]
fn the_packet_ids_of_a_lost_session_are_released_before_anything_is_asked_for() {
    let mut rig = Rig::new(|_| {});
    let held = Resumption { receipts: vec![id(1)], ..resumption() };
    let mut link = rig.greet(Greeting { has_session: false, ..V5 }, held);
    link.expect(&[], &["PUBREL 1"]);
    link.core(Packet::PubComp(ack(1))).expect(&["SUBSCRIBE in/#"], &[]);
}

#[test]
fn a_session_that_was_lost_unheard_is_known_by_its_first_new_message() {
    let mut rig = Rig::new(|_| {});
    let mut link = rig.connect(V5, Resumption { receipts: vec![id(1), id(2)], ..resumption() });
    link.far(Packet::Publish(Publish { dup: true, ..publish("in/a", QoS::ExactlyOnce, &[1]) }));
    link.far(Packet::Publish(publish("in/a", QoS::ExactlyOnce, &[2])));
    link.expect(&[], &["PUBLISH 1", "PUBREL 2", "PUBLISH 2"]);
    link.core(Packet::PubRec(ack(1))).core(Packet::PubComp(ack(2))).core(Packet::PubRec(ack(2)));
    link.expect(&["PUBREC 1", "PUBREC 2"], &[]);
}

#[test]
fn a_new_message_under_a_packet_id_that_is_still_held_is_not_taken_for_a_repeat() {
    let mut rig = Rig::new(|_| {});
    let mut link = rig.connect(V5, resumption());
    for dup in [false, true, false] {
        link.far(Packet::Publish(Publish { dup, ..publish("in/a", QoS::ExactlyOnce, &[1]) }));
    }
    link.expect(&[], &["PUBLISH 1", "PUBLISH 1", "PUBREL 1", "PUBLISH 1"]);
}

#[test]
fn a_message_that_the_core_refuses_is_acknowledged_only_once_its_dead_letter_is_durable() {
    for reason in [ReasonCode::TOPIC_NAME_INVALID, ReasonCode::PAYLOAD_FORMAT_INVALID] {
        let mut rig = Rig::new(|_| {});
        let mut link = rig.connect(V5, resumption());
        for number in [1, 2] {
            link.far(Packet::Publish(publish("in/a", QoS::ExactlyOnce, &[number]))).take();
        }
        link.ends.hold_commits();
        link.ends.is_full = true;
        link.core(Packet::PubRec(Ack { reason, ..ack(1) })).core(Packet::PubRec(ack(2)));
        link.ends.is_full = false;
        link.wait().expect(&[], &[]);
        assert_eq!(link.ends.incoming_letters, [(1, format!("this broker answered: {reason}"))]);
        link.ends.committed = None;
        link.pump().expect(&["PUBREC 1", "PUBREC 2"], &[]);
        assert_eq!((link.status().messages_received, link.status().messages_dropped), (1, 0));
    }
}

#[test]
fn incoming_text_that_clients_must_reject_is_a_dead_letter_or_at_qos_0_is_counted() {
    let mut rig = Rig::new(|_| {});
    let mut link = rig.connect(V5, resumption());
    let mut list = mqtt_codec::PropertiesBuf::new();
    list.push(Property::UserProperty("a", "\u{ffff}")).unwrap();
    let in_topic = publish("in/a\r", QoS::AtLeastOnce, &[1]);
    let properties = list.as_properties();
    for message in [in_topic, Publish { properties, ..publish("in/a", QoS::AtLeastOnce, &[2]) }] {
        let delivery = mqtt_codec::Delivery::AtMostOnce;
        link.far(Packet::Publish(message)).far(Packet::Publish(Publish { delivery, ..message }));
    }
    link.far(Packet::Publish(publish("in/a", QoS::AtLeastOnce, &[3])));
    link.expect(&["PUBACK 1", "PUBACK 2"], &["PUBLISH 3"]);
    assert_eq!((link.ends.incoming_letters.len(), link.status().messages_dropped), (2, 2));
}

#[test]
fn stored_text_that_the_far_end_hangs_up_on_is_a_dead_letter_with_no_other_message_to_try() {
    let mut rig = Rig::new(|_| {});
    let mut link = rig.connect(V3, resumption());
    link.core(Packet::Publish(publish("a\r", QoS::AtLeastOnce, &[1])));
    link.end(&mqtt_client::Error::Closed, Duration::ZERO);
    link.expect(&["PUBLISH 1"], &["PUBACK 1"]);
    assert_eq!(link.ends.letters, [(1, 1)]);
}

#[test]
fn neither_side_is_read_while_the_bridge_holds_its_share_of_memory() {
    let mut rig = Rig::new(|_| {});
    rig.own.max_total_pending_bytes = MEMORY_SHARE * 100_000;
    let mut link = rig.connect(V5, resumption());
    for number in [1, 2] {
        assert!(link.ends.window > 0 && link.has_room());
        link.core(Packet::Publish(publish("a", QoS::AtLeastOnce, &[number; 60_000])));
        link.far(Packet::Publish(publish("in/a", QoS::AtLeastOnce, &[number; 60_000]))).take();
    }
    assert!(link.ends.window == 0 && !link.has_room());
    link.far(Packet::PubAck(ack(1))).core(Packet::PubAck(ack(1)));
    assert!(link.ends.window > 0 && link.has_room());
}

#[test]
fn a_removed_filter_is_unsubscribed_only_once_the_far_end_has_fallen_quiet() {
    let mut rig = Rig::new(|_| {});
    let mut earlier = resumption();
    earlier.far.filters.push("old/a".parse().unwrap());
    earlier.prefixes.remote = vec!["old/".into(), String::new()];
    let mut link = rig.connect(V5, earlier);
    link.wait().confirmed().wait().expect(&["PINGREQ", "PINGREQ"], &[]);
    link.far(Packet::Publish(publish("old/a", QoS::AtLeastOnce, &[1])));
    link.confirmed().core(Packet::PubAck(ack(1))).pump().expect(&["PUBACK 1"], &["PUBLISH 1"]);
    link.wait().confirmed().wait().confirmed();
    link.expect(&["PINGREQ", "PINGREQ", "UNSUBSCRIBE old/a"], &[]);
}

#[test]
fn a_removed_filter_is_unsubscribed_with_a_warning_if_the_far_end_never_falls_quiet() {
    let mut rig = Rig::new(|_| {});
    for is_last in [false, true] {
        let mut earlier = resumption();
        earlier.far.filters.push("old/a".parse().unwrap());
        let mut link = rig.connect(V5, earlier);
        let mut unsubscribed_at = Vec::new();
        for second in 1..=filters::MAX_BUSY_SECS / 2 {
            link.far(Packet::Publish(publish("in/a", QoS::AtLeastOnce, &[1])));
            link.core(Packet::PubAck(ack(1))).pass(Duration::from_secs(1));
            if link.take().0.contains(&"UNSUBSCRIBE old/a".into()) {
                unsubscribed_at.push(second);
            }
        }
        assert_eq!(unsubscribed_at, Vec::from_iter(is_last.then_some(filters::MAX_BUSY_SECS / 2)));
        assert_eq!(link.status().last_error.is_some_and(|text| text.contains("may drop")), is_last);
    }
}

#[test]
fn it_subscribes_again_only_if_the_session_may_be_new_or_a_filter_was_refused() {
    let mut rig = Rig::new(|_| {});
    let suback = |reason| {
        let properties = mqtt_codec::Properties::EMPTY;
        Packet::SubAck(SubAck { packet_id: id(255), properties, reasons: vec![reason] })
    };
    for reason in [ReasonCode::NOT_AUTHORIZED, ReasonCode::GRANTED_QOS_1] {
        rig.greet(V3, resumption()).far(suback(reason)).expect(&["SUBSCRIBE in/#"], &[]);
    }
    rig.greet(V3, resumption()).expect(&[], &[]);
    rig.greet(Greeting { is_unbroken: false, ..V3 }, resumption()).expect(&["SUBSCRIBE in/#"], &[]);
}

#[test]
fn a_far_end_that_echoes_has_each_echo_cancelled_once() {
    let mut rig = Rig::new(|_| {});
    let far = Greeting { version: Version::V3_1_1, echoes: true, ..V5 };
    let mut link = rig.connect(far, resumption());
    let message = Packet::Publish(publish("in/a", QoS::AtLeastOnce, &[1]));
    link.core(message.clone()).take();
    link.far(message.clone()).expect(&["PUBACK 1"], &[]);
    link.far(message).expect(&[], &["PUBLISH 1"]);
}
