//! One backlog cannot take the whole store: only what would add to it is refused.

use broker_core::dispatch::QueueError;
use mqtt_codec::Topic;

use crate::harness::*;

const SIZE: u64 = 1_000_000;
const FULL: Reason = Reason::QUOTA_EXCEEDED;

fn kilobyte(topic: &str) -> Message {
    qos1(topic, " ".repeat(1000))
}

/// A broker with an empty store, an absent session on `bulk` and another on `alarm`.
fn rig(bulk: &str) -> Rig {
    let rig = Rig::new();
    rig.subscriber(v3("archive").persistent(), bulk, 1).disconnect();
    rig.subscriber(v3("pager").persistent(), "alarm", 1).disconnect();
    rig.measure(0, SIZE);
    rig
}

/// Publishes on `bulk` until that is refused, with no measure in between. Returns how many were taken.
fn fill(publisher: &Client) -> u64 {
    let is_taken = |_: &u64| {
        publisher.send(kilobyte("bulk"));
        publisher.try_receive() == Some(PubAck(1, OK))
    };
    (0..).take_while(is_taken).count() as u64
}

/// Lets the broker count its backlogs, in a store that has `messages` of those.
fn settle(rig: &Rig, messages: u64) {
    for _ in 0..4 {
        rig.measure(messages * 1070, SIZE - messages * 1070);
        rig.advance(millis(300));
    }
}

#[test]
fn an_alarm_is_taken_while_a_backlog_that_fills_the_store_is_refused() {
    for bulk in ["bulk", "$share/g/bulk"] {
        let rig = rig(bulk);
        let publisher = rig.connect(v5("gateway"));
        let taken = fill(&publisher);
        assert!((850..925).contains(&taken), "{taken} were taken");
        publisher.publish(qos1("alarm", 0));
        settle(&rig, taken);
        publisher.send(kilobyte("bulk"));
        publisher.expect(PubAck(1, FULL));
        rig.connect(v3("old")).publish(qos1("alarm", 1));
        assert!(rig.is_full(), "monitoring must hear of the refusals");

        rig.crash();
        settle(&rig, taken);
        let old = rig.connect(v3("old"));
        old.send(kilobyte("bulk"));
        old.expect_closed();
        rig.publish(qos1("alarm", 2));
        assert_eq!(rig.resume(v3("pager").persistent()).drain_payloads(), numbers(0..3));
        assert_eq!(rig.resume(v3("archive").persistent()).drain().len() as u64, taken);
        assert_eq!(rig.stats().publishes_dropped, 0);
    }
}

#[test]
fn a_refused_publisher_is_closed_to_send_again_once_the_backlog_has_drained() {
    let rig = rig("bulk");
    let publisher = rig.connect(v5("gateway"));
    let taken = fill(&publisher);
    settle(&rig, taken);
    publisher.expect_nothing();
    rig.resume(v3("archive").persistent()).drain();
    settle(&rig, 0);
    publisher.expect_disconnect(FULL);
    assert!(!rig.is_full());
    rig.publish(kilobyte("bulk"));
}

#[test]
fn a_busy_reader_that_keeps_up_is_not_taken_for_an_oversized_backlog() {
    let rig = rig("bulk");
    let taken = fill(&rig.connect(v5("gateway")));
    let (pager, publisher) = (rig.resume(v3("pager").persistent()), rig.connect(v5("alarms")));
    for _ in 0..100 {
        settle(&rig, taken);
        publisher.publish_all((0..5).map(|_| kilobyte("alarm")));
        assert_eq!(pager.drain().len(), 5);
    }
}

#[test]
fn posts_that_fill_the_store_within_their_retention_leave_room_for_mqtt() {
    let rig = rig("bulk");
    let post = || rig.queues(|queues| queues.post(Topic::new("posts").unwrap(), &[b' '; 1000]));
    assert_eq!(std::iter::repeat_with(post).find_map(Result::err), Some(QueueError::Full));
    rig.publish(qos1("alarm", "taken"));
}

#[test]
fn no_publish_overtakes_a_refused_one_on_its_topic_when_the_oversized_backlog_has_gone() {
    let rig = rig("bulk");
    let _other = rig.subscriber(v5("other"), "bulk", 0);
    let publisher = rig.connect(v5("gateway"));
    fill(&publisher);
    rig.connect(v3("archive"));
    publisher.send(kilobyte("bulk"));
    publisher.expect(PubAck(1, FULL));
    publisher.publish(qos1("alarm", 0));
}

#[test]
fn a_backlog_that_an_acl_has_closed_refuses_nothing() {
    let rig = Rig::new();
    rights::reader(&rig, "ann", v3("archive").persistent(), "#", 1).disconnect();
    rights::reader(&rig, "admin", v3("pager").persistent(), "alarm", 1).disconnect();
    rig.measure(0, SIZE);
    let taken = fill(&rig.connect(v5("gateway")));
    rights::enforce(&rig);
    settle(&rig, taken);
    rights::admin(&rig).publish(qos1("alarm", "taken"));
}

#[test]
fn a_will_waits_while_it_would_add_to_an_oversized_backlog() {
    let rig = rig("bulk");
    let taken = fill(&rig.connect(v5("gateway")));
    settle(&rig, taken);
    let stored = rig.stats().messages_stored;
    rig.connect(v3("dying").will(qos1("bulk", "gone"))).vanish();
    assert_eq!(rig.stats().messages_stored, stored);
    let archive = rig.resume(v3("archive").persistent());
    assert_eq!(archive.drain().len() as u64, taken);
    (0..2).for_each(|_| settle(&rig, 0));
    assert_eq!(archive.drain_payloads(), ["gone"]);
}

#[test]
fn monitoring_hears_of_an_oversized_backlog_before_anything_is_refused_for_it() {
    let rig = rig("bulk");
    let taken = fill(&rig.connect(v5("gateway")));
    rig.crash();
    settle(&rig, taken);
    assert!(rig.is_full());
}
