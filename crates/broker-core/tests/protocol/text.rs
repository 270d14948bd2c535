//! Text that common clients disconnect for is refused on its way in, and `$SYS/session_identifier`.

use broker_core::dispatch::QueueError;
use mqtt_codec::Topic;

use crate::harness::*;

const BAD: [&str; 5] = ["plant/a\r", "a\tb", "\u{7f}", "x\u{85}", "end\u{ffff}"];

fn bad_messages(text: &str) -> [(Message, Reason); 5] {
    let with = |property| (qos1("t", "m").with(property), Reason::PAYLOAD_FORMAT_INVALID);
    [
        (qos1(text, "m"), Reason::TOPIC_NAME_INVALID),
        with(UserProperty(text, "v")),
        with(UserProperty("k", text)),
        with(ContentType(text)),
        with(ResponseTopic(Topic::new(text).unwrap())),
    ]
}

#[test]
fn no_string_of_a_publish_a_will_or_a_post_takes_it_to_a_subscriber() {
    let rig = Rig::new();
    let watcher = rig.subscriber(v5("watcher"), "#", 1);
    for text in BAD {
        for (message, reason) in bad_messages(text) {
            let publisher = rig.connect(v5("publisher"));
            publisher.send(message.clone().retained());
            publisher.expect(PubAck(1, reason));
            publisher.send(Message { qos: 0, ..message.clone() });
            publisher.expect_disconnect(reason);
            rig.dial(v5("device").will(message)).expect_refusal(reason);
        }
        let old = rig.connect(v3("old"));
        old.send(qos1(text, "m").retained());
        old.expect_closed();
        rig.dial(v3("device").will(qos1(text, "gone"))).expect_closed();
        let posted = rig.queues(|queues| queues.post(Topic::new(text).unwrap(), b"1"));
        assert!(matches!(posted, Err(QueueError::Text(_))));
    }
    watcher.expect_nothing();
    assert_eq!(rig.stats().retained_messages, 0);
    rig.publish(
        qos1("温度/\u{a0}🚢", "payloads are\r\nnot text").with(UserProperty("é", "\u{feff}")),
    );
    assert_eq!(watcher.drain().len(), 1);
}

#[test]
fn an_alias_is_no_way_round_the_check() {
    let publisher = Rig::new().connect(v5("publisher"));
    for topic in [BAD[0], ""] {
        publisher.send(qos1(topic, "m").with(TopicAlias(nonzero(1))));
        publisher.expect(PubAck(1, Reason::TOPIC_NAME_INVALID));
    }
}

#[test]
fn client_ids_user_names_and_filters_are_held_to_the_same_rule() {
    let rig = Rig::new();
    for (text, version) in BAD.into_iter().flat_map(|text| VERSIONS.map(|version| (text, version)))
    {
        rig.dial(version(text)).expect_refusal(Reason::CLIENT_IDENTIFIER_NOT_VALID);
        rig.dial(version("c").user(text)).expect_refusal(Reason::BAD_USER_NAME_OR_PASSWORD);
        let client = rig.connect(v5("c"));
        client.send(Subscribe(1, vec![filter(text, 0), filter("t", 0)]));
        client.expect(SubAck(1, vec![Reason::TOPIC_FILTER_INVALID, OK]));
    }
}

#[test]
fn an_mqtt_3_1_connect_may_have_its_unused_flags_set() {
    let client = Rig::new().open(mqtt_codec::Version::V3_1);
    let mut bytes = Packet::from(v31("old")).to_bytes(mqtt_codec::Version::V3_1);
    bytes[0] = 0x12;
    client.send_bytes(&bytes);
    client.accepted().ping();
}

#[test]
fn a_client_with_an_empty_id_is_sent_the_one_it_was_given_unasked_only_as_in_hrotti() {
    const TOPIC: &str = "$SYS/session_identifier";
    for is_unasked in [true, false] {
        let rig = Rig::with(|settings| settings.announces_assigned_ids = is_unasked);
        rig.subscriber(v3("named"), TOPIC, 1).expect_nothing();
        let nameless = rig.connect(v3(""));
        if !is_unasked {
            nameless.expect_nothing();
            nameless.subscribe(TOPIC, 1);
        }
        let [message] = &nameless.drain()[..] else { panic!("expected one message") };
        assert_eq!(message.topic, TOPIC);
        rig.connect(v3(&message.payload));
        nameless.expect_closed();
    }
}
