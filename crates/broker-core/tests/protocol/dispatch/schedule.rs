//! What is sent, in what order, and when it is sent again.

use std::collections::BTreeSet;

use broker_core::dispatch::{Answer, Event, Pattern, QueueError, Start};
use mqtt_codec::{Filter, Topic};

use super::{Consumer, OWN, Request, letters, post, post_numbers, status};
use crate::harness::*;

#[test]
fn a_post_is_receipted_announced_and_dispatched_only_once_it_is_durable() {
    let rig = Rig::new();
    let (consumer, topic) = (Consumer::start(&rig), Topic::new("a").unwrap());
    rig.queues(|queues| queues.enable_events());
    rig.hold_syncs();
    let first = rig.queues(|queues| queues.post(topic, b"1")).unwrap();
    rig.start_sync();
    let second = rig.queues(|queues| queues.post(topic, b"2")).unwrap();
    let durable = || rig.queues(|queues| [first, second].map(|receipt| queues.is_durable(receipt)));
    let events = || rig.queues(|queues| Vec::from_iter(std::iter::from_fn(|| queues.poll_event())));
    assert_eq!((durable(), events()), ([false, false], vec![]));
    consumer.expect_nothing();

    rig.sync();
    assert_eq!(durable(), [true, false]);
    let arrived = Event::MessageArrived(topic.to_buf());
    assert_eq!(events(), [Event::TopicQueueInitialized(topic.to_buf()), arrived.clone()]);
    assert_eq!(consumer.drain(), ["1"]);
    rig.sync();
    assert_eq!((durable(), events()), ([true, true], vec![arrived]));
    assert_eq!(consumer.drain(), ["2"]);
}

#[test]
fn posts_reach_subscribers_and_only_the_mqtt_messages_that_match_are_queued() {
    let rig = Rig::new();
    let consumer = Consumer::with(&rig, |settings| {
        settings.patterns = vec![Pattern::new("order.*")];
        settings.filters = vec![Filter::new("plant/+").unwrap().to_buf()];
    });
    let away = rig.subscriber(v3("away").persistent(), "order.new", 1);
    away.disconnect();
    post(&rig, "order.new", "posted");
    rig.publish_all([qos0("order.new", 0), qos1("plant/7", 1), qos2("plant/7", 2)]);
    rig.publish_all([qos1("order.new.eu", "no"), qos1("Order.new", "no"), qos1("plant/7/a", "no")]);

    assert_eq!(rig.stats().topic_queues, 2);
    assert_eq!(consumer.drain(), ["posted", "1", "0", "2"]);
    assert_eq!(rig.resume(v3("away").persistent()).drain_payloads(), ["posted"]);
}

#[test]
fn a_puback_waits_for_the_sync_when_only_a_dispatcher_wants_the_message() {
    let rig = Rig::new();
    let (_consumer, publisher) = (Consumer::start(&rig), rig.connect(v3("")));
    rig.hold_syncs();
    publisher.send(qos1("a", 1).id(1));
    publisher.expect_nothing();
    rig.sync();
    assert!(publisher.try_receive().is_some());
}

#[test]
fn each_topic_has_one_message_under_way_and_topics_take_turns() {
    let rig = Rig::new();
    let consumer = Consumer::with(&rig, |settings| settings.concurrency = nonzero(2usize));
    post_numbers(&rig, "long", 0..4);
    let first = consumer.expect("0");
    consumer.expect_nothing();
    post_numbers(&rig, "b", 10..12);
    post_numbers(&rig, "c", 20..22);
    let second = consumer.expect("10");
    consumer.expect_nothing();

    assert_ne!(first.ack(), second.ack());
    assert_eq!(consumer.drain(), ["20", "1", "11", "21", "2", "3"]);
}

#[test]
fn a_failure_is_retried_after_a_second_doubling_to_a_minute_for_ever() {
    let rig = Rig::new();
    let consumer = Consumer::start(&rig);
    post_numbers(&rig, "a", 0..2);
    let key = consumer.expect("0").fail();
    for delay in [1, 2, 4, 8, 16, 32].into_iter().chain([60; 100]) {
        rig.advance(secs(delay) - millis(1));
        consumer.expect_nothing();
        rig.advance(millis(1));
        assert_eq!(consumer.expect("0").fail(), key);
    }
    assert_eq!((status(&rig).failures, status(&rig).dead_letters), (107, 0));

    rig.advance(secs(60));
    consumer.expect("0").ack();
    consumer.expect("1").fail();
    rig.advance(secs(1));
    consumer.expect("1");
}

#[test]
fn a_pause_holds_every_topic_for_the_longest_time_asked_and_never_shortens_a_retry() {
    let rig = Rig::new();
    let consumer = Consumer::start(&rig);
    let pause = |request: Request, time| request.answer(Answer::Paused("busy".into(), time));
    ["a", "b"].into_iter().for_each(|topic| post(&rig, topic, topic));
    let (a, b) = (consumer.expect("a"), consumer.expect("b"));
    pause(a, secs(600));
    pause(b, secs(5));
    post(&rig, "c", "c");
    rig.advance(secs(600) - millis(1));
    consumer.expect_nothing();
    rig.advance(millis(1));
    assert_eq!(BTreeSet::from_iter(consumer.drain()), ["a", "b", "c"].map(String::from).into());

    post(&rig, "a", "again");
    pause(consumer.expect("again"), secs(0));
    consumer.expect_nothing();
    rig.advance(secs(1));
    assert_eq!((consumer.drain(), status(&rig).dead_letters), (vec!["again".into()], 0));
}

#[test]
fn nacks_are_retried_at_once_and_a_failure_or_the_next_message_starts_their_count_again() {
    let rig = Rig::new();
    let consumer = Consumer::start(&rig);
    post_numbers(&rig, "a", 0..3);
    let nack =
        |payload, times| BTreeSet::from_iter((0..times).map(|_| consumer.expect(payload).nack()));
    nack("0", 2);
    consumer.expect("0").ack();
    nack("1", 2);
    consumer.expect("1").fail();
    rig.advance(secs(1));
    assert_eq!(nack("1", 3).len(), 1);
    nack("2", 3);
    consumer.expect_nothing();
    assert_eq!(letters(&rig, OWN).1, ["1", "2"]);
}

#[test]
fn failing_topics_take_half_the_places_at_most_and_none_is_starved() {
    let rig = Rig::new();
    let consumer = Consumer::with(&rig, |settings| settings.concurrency = nonzero(4usize));
    for number in 0..50 {
        post(&rig, &format!("stuck.{number}"), "stuck");
        consumer.expect("stuck").fail();
    }
    rig.advance(secs(1));
    let mut hanging = consumer.take_all();
    assert_eq!(hanging.len(), 2);
    post_numbers(&rig, "sound", 0..20);
    assert_eq!(consumer.drain(), numbers(0..20));

    let mut retried = BTreeSet::new();
    for _ in 0..25 {
        retried.extend(hanging.iter().map(|request| request.topic.clone()));
        hanging.into_iter().map(Request::fail).for_each(drop);
        rig.advance(secs(30));
        hanging = consumer.take_all();
    }
    assert_eq!((retried.len(), status(&rig).topics_failing), (50, 50));
}

#[test]
fn dispatchers_keep_their_own_places_and_keys_and_start_earliest_or_latest() {
    let rig = Rig::new();
    post(&rig, "a", "old");
    let earliest = Consumer::start(&rig);
    let latest = Consumer::with(&rig, |settings| {
        (settings.name, settings.start) = ("b".into(), Start::Latest)
    });
    post(&rig, "a", "new");
    let (stuck, key) = (earliest.expect("old"), latest.expect("new").ack());
    post(&rig, "b", "first of its topic");
    assert_eq!(latest.drain(), ["first of its topic"]);

    earliest.expect("first of its topic").ack();
    stuck.ack();
    assert_ne!(earliest.expect("new").ack(), key);
    let again = rig.queues(|queues| queues.register(super::DispatcherSettings::new("b"), 0));
    assert_eq!(again, Err(QueueError::AlreadyRunning));
}

#[test]
fn only_a_dispatcher_that_has_been_given_a_message_is_named_to_the_driver() {
    let rig = Rig::new();
    let consumer = Consumer::with(&rig, |settings| settings.patterns = vec![Pattern::new("a")]);
    let poll = || {
        rig.broker(|broker, _| (broker.poll_scheduled(), broker.is_dispatcher_idle(consumer.id)))
    };
    poll();
    post(&rig, "b", "unwanted");
    assert_eq!(poll(), (None, true));
    post(&rig, "a", "wanted");
    assert_eq!([poll(), poll()], [(Some(consumer.id), false), (None, false)]);
    consumer.expect("wanted").fail();
    assert_eq!(poll(), (None, false));
    rig.advance(secs(60));
    assert_eq!(consumer.drain(), ["wanted"]);
    assert_eq!(poll(), (None, true));
}

#[test]
fn damage_is_counted_once_however_often_the_message_before_it_is_retried() {
    let rig = Rig::new();
    let consumer = Consumer::start(&rig);
    ["sound", "rotten", "last"].into_iter().for_each(|payload| post(&rig, "a", payload));
    rig.damage("rotten");
    consumer.expect("sound").fail();
    rig.advance(secs(60));
    assert_eq!(consumer.drain(), ["sound", "last"]);
    assert_eq!(rig.stats().corrupt_records, 1);
}

#[test]
fn an_expired_or_damaged_message_is_passed_over_and_counted() {
    let rig = Rig::new();
    let consumer = Consumer::start(&rig);
    rig.publish(qos1("a", "expires").with(MessageExpiryInterval(5)));
    ["rotten", "sound", "mouldy"].into_iter().for_each(|payload| post(&rig, "a", payload));
    rig.damage("rotten");
    rig.damage("mouldy");
    rig.advance(secs(5));
    assert_eq!(consumer.drain(), ["sound"]);
    assert_eq!((rig.stats().publishes_dropped, status(&rig).topics_behind), (1, 0));
}
