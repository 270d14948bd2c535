//! Reading a history by filter and time.

use broker_core::Position;
use broker_core::admin::Coverage;

use super::*;

/// A message each second for 3,000 seconds, on `ship/0` to `ship/9` in turn.
fn logbook() -> Rig {
    let rig = keeping(Rig::new());
    let sensor = rig.connect(v3("sensor"));
    for number in 0..3000 {
        sensor.send(qos0(&format!("ship/{}", number % 10), number));
        rig.advance(secs(1));
    }
    rig
}

#[test]
fn both_ends_of_a_range_are_included_by_time_or_by_offset_in_either_order() {
    let rig = logbook();
    let all = run(&rig, query("#", "earliest"));
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..60 {
        let first = rng.usize(..3000);
        let last = rng.usize(first..3000);
        let mut asked = query(["ship/#", "ship/3", "+/3"][rng.usize(..3)], "earliest");
        let mut position = |index: usize| match rng.u8(..3) {
            0 => Position::Offset(all[index].offset),
            1 => Position::Time(after_start(index as u64 * 1000)),
            _ => Position::Ago(secs(3000 - index as u64)),
        };
        (asked.from, asked.to) = (position(first), Some(position(last)));
        (asked.is_newest_first, asked.limit) = (rng.bool(), rng.usize(1..400));
        let matches =
            |message: &&admin::Message| asked.filter.as_filter().matches(message.topic.as_topic());
        let mut expected = Vec::from_iter(all[first..=last].iter().filter(matches).cloned());
        if asked.is_newest_first {
            expected.reverse();
        }
        assert_eq!(texts(&run(&rig, asked.clone())), texts(&expected), "{asked:?}");
    }
}

#[test]
fn one_topic_or_a_late_start_reads_little_else() {
    let rig = logbook();
    for (filter, from, count) in [("ship/3", "earliest", 300), ("ship/#", "-5s", 5)] {
        rig.store().take_reads();
        assert_eq!(run(&rig, query(filter, from)).len(), count);
        assert!(rig.store().take_reads().records < count + 30);
    }
}

#[test]
fn following_finds_each_later_message_once_and_ends_with_its_range() {
    let rig = keeping(Rig::new());
    let has_more =
        |query: &HistoryQuery| rig.broker(|broker, now| broker.admin(now).has_more_history(query));
    let mut asked = query("ship/a", "-1h");
    asked.to = Some(Position::Time(after_start(2500)));
    for number in 0..3 {
        rig.publish(qos0("ship/a", number));
        assert!(has_more(&asked));
        let found = page(&rig, &asked);
        assert_eq!(
            (texts(&found.messages), found.is_last, found.is_closed),
            (numbers(number..number + 1), true, false)
        );
        asked = found.rest;
        assert!(!has_more(&asked));
        rig.advance(secs(1));
    }
    rig.publish(qos0("ship/a", "late"));
    let found = page(&rig, &asked);
    assert!(found.messages.is_empty() && found.is_closed);
}

#[test]
fn a_query_says_how_much_of_it_is_kept() {
    let rig = keeping(Rig::new());
    rig.advance(secs(60));
    assert_eq!(coverage(&rig, "ship/a", "-1m"), Coverage::Whole);
    assert_eq!(coverage(&rig, "ship/a", "-1h"), Coverage::Since(after_start(0)));
    assert_eq!(coverage(&rig, "#", "-1m"), Coverage::SomeTopics);
    assert_eq!(coverage(&rig, "shore/#", "-1m"), Coverage::Nothing);
}

#[test]
fn json_keeps_a_payload_as_it_was_sent_on_one_line() {
    let rig = keeping(Rig::new());
    let deep = "[".repeat(100) + &"]".repeat(100);
    let payloads = ["{\n\"v\": 10.50}\n", "on \"top\"", "", r#""\ud800""#, &deep];
    let sensor = rig.connect(v5("s\"1"));
    sensor
        .publish_all(payloads.map(|payload| qos1("ship/a", payload).with(UserProperty("k", "v"))));
    let mut found = run(&rig, query("ship/a", "earliest"));
    let start = format!(
        r#"{{"offset":{},"time":"2027-01-15T08:00:00.000Z","topic":"ship/a","client_id":"s\"1","user":null,"qos":1,"retain":false,"properties":{{"user_properties":[["k","v"]]}},"payload":"#,
        found[0].offset
    );
    assert_eq!(found[0].to_json(), start + r#"{ "v": 10.50}}"#);
    for (message, payload) in found.iter().zip(payloads).skip(1) {
        let parsed: serde_json::Value = serde_json::from_str(&message.to_json()).unwrap();
        assert_eq!(parsed["payload"], payload);
    }
    found[0].payload = vec![0xff, 0];
    assert!(found[0].to_json().ends_with(r#""payload":"/wA=","encoding":"base64"}"#));
}

#[test]
fn a_whole_second_includes_its_milliseconds_and_a_position_yet_to_come_is_reported() {
    let rig = keeping(Rig::new());
    for payload in ["inside", "after"] {
        rig.advance(millis(999));
        rig.publish(qos0("ship/a", payload));
    }
    let mut second = query("ship/a", "2027-01-15T08:00:00Z");
    second.to = Some(second.from);
    assert_eq!(texts(&run(&rig, second)), ["inside"]);
    for ahead in ["1800000000", "2030-01-01T00:00:00Z"] {
        assert_eq!(coverage(&rig, "ship/a", ahead), Coverage::Ahead);
    }
}
