//! Dispatchers that start in the history, are rewound into it, or have a message skipped.

use broker_core::admin::BacklogOf;
use broker_core::dispatch::Start;

use super::*;
use crate::harness::*;
use crate::history::backlogs::{rewind, skip, waiting};
use crate::history::{configure, history, keeping};

const BACKLOG: BacklogOf<'_> = BacklogOf::Dispatcher(NAME, None);

fn from(rig: &Rig, position: &str) -> Consumer {
    Consumer::with(rig, |settings| settings.start = Start::History(position.parse().unwrap()))
}

#[test]
fn a_new_dispatcher_starts_in_the_history_once() {
    let rig = keeping(Rig::on_disk());
    rig.publish(qos1("ship/a", "too early"));
    rig.advance(secs(100));
    rig.publish_all(numbered("ship/a", 0, 0..50));
    rig.hold_fetches();
    let consumer = from(&rig, "-1m");
    rig.publish(qos1("ship/a", 50));
    consumer.expect_nothing();
    rig.crash();

    assert_eq!(from(&rig, "-1m").drain(), numbers(0..51));
    rig.restart();
    from(&rig, "-1m").expect_nothing();
}

#[test]
fn a_dispatcher_takes_nothing_from_the_history_unless_it_asks() {
    let rig = keeping(Rig::new());
    rig.publish(qos1("ship/a", "past"));
    Consumer::start(&rig).expect_nothing();
}

#[test]
fn a_rewind_sends_the_past_under_new_keys_and_pins_it() {
    let (rig, mut brief) = (Rig::with_snapshots(), history(&["ship/#"]));
    brief.keep = Some(secs(100));
    configure(&rig, vec![brief]);
    let consumer = Consumer::start(&rig);
    rig.publish_all(numbered("ship/a", 1, 0..4));
    let old_key = consumer.expect("0").ack();
    consumer.expect("1").ack();
    let under_way = consumer.expect("2");
    rig.force_snapshot();
    rewind(&rig, BACKLOG, "earliest");
    under_way.ack();

    rig.advance(secs(200));
    rig.force_snapshot();
    rig.crash();
    let consumer =
        Consumer::with(&rig, |settings| settings.patterns = vec![Pattern::new("ship/a")]);
    assert_eq!(
        waiting(&rig, BacklogOf::Dispatcher(NAME, Topic::new("ship/a").ok())),
        numbers(0..4)
    );
    assert_ne!(consumer.expect("0").ack(), old_key);
    assert_eq!(consumer.drain(), numbers(1..4));
}

#[test]
fn a_skip_unblocks_a_failing_topic_at_once_and_keeps_a_dead_letter() {
    let rig = Rig::new();
    let consumer = Consumer::start(&rig);
    rig.publish_all(numbered("ship/a", 1, 0..4));
    consumer.expect("0").fail();
    ["0", "2"].into_iter().for_each(|payload| skip(&rig, BACKLOG, payload));
    consumer.expect("1").ack();
    rig.advance(millis(300));
    rig.crash();
    assert_eq!(Consumer::start(&rig).drain(), ["3"]);
    assert_eq!(rig.queues(|queues| queues.count_letters(OWN)), 2);
}

#[test]
fn a_message_that_has_a_time_only_for_a_dispatcher_is_not_part_of_any_history() {
    let rig = keeping(Rig::new());
    let _consumer = Consumer::start(&rig);
    rig.subscriber(v5("reader").persistent(), "$replay/earliest/#", 1).disconnect();
    rig.publish_all([qos1("shore/a", "dispatched"), qos1("ship/a", "kept")]);
    rig.crash();
    let received = rig.resume(v5("reader").persistent()).drain();
    let is_stamped = |message: &Message| {
        message
            .properties()
            .into_iter()
            .any(|property| matches!(property, UserProperty("holdfast-time", _)))
    };
    assert_eq!(payloads(&received), ["dispatched", "kept"]);
    assert_eq!(Vec::from_iter(received.iter().map(is_stamped)), [false, true]);
}

#[test]
fn counting_a_rewound_backlog_drops_none_of_its_expired_past() {
    let rig = keeping(Rig::new());
    rig.publish_all([qos1("ship/a", 0), qos1("ship/a", 1).with(MessageExpiryInterval(1))]);
    rig.advance(secs(5));
    let consumer = from(&rig, "earliest");
    consumer.expect("0").ack();
    consumer.expect("1").fail();
    for _ in 0..5 {
        rig.broker(|broker, now| broker.admin(now).are_backlogs_current());
        rig.advance(secs(2));
    }
    assert_eq!(consumer.drain(), ["1"]);
}
