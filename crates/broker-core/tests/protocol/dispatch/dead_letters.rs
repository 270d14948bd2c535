//! The lists that a dead letter is in, and how it leaves them.

use std::ops::Range;

use broker_core::dispatch::{Letters, Pattern, QueueError};

use super::{Consumer, NAME, OWN, churn, letters, page, post, post_numbers};
use crate::harness::*;

const QUEUES: [Letters<'_>; 2] = [Letters::Queue("file"), Letters::Queue(NAME)];

fn start(rig: &Rig) -> Consumer {
    Consumer::with(rig, |settings| {
        (settings.attempts, settings.patterns) = (nonzero(1u32), vec![Pattern::new("a")]);
        settings.dead_letters = vec!["file".into(), NAME.into(), "file".into()];
    })
}

fn reject(rig: &Rig, range: Range<usize>) -> Consumer {
    let consumer = start(rig);
    post_numbers(rig, "a", range.clone());
    numbers(range).iter().for_each(|payload| drop(consumer.expect(payload).nack()));
    consumer
}

fn remove(rig: &Rig, list: Letters<'_>, ids: Range<u64>) -> usize {
    let page = page(rig, list, ids, usize::MAX);
    rig.queues(|queues| queues.remove_letters(&page))
}

#[test]
fn a_letter_and_the_checkpoint_past_it_survive_a_crash_together_or_not_at_all() {
    for is_synced in [false, true] {
        let rig = Rig::new();
        let consumer = start(&rig);
        post(&rig, "a", "bad");
        rig.hold_syncs();
        consumer.expect("bad").nack();
        assert!(letters(&rig, OWN).1.is_empty(), "it is shown before it is durable");
        if is_synced {
            rig.crash_after_sync()
        } else {
            rig.crash()
        }

        let (sent, dead) = (start(&rig).drain(), letters(&rig, OWN).1);
        assert_eq!((sent.len(), dead.len()), if is_synced { (0, 1) } else { (1, 0) });
    }
}

#[test]
fn a_letter_stays_in_each_list_until_it_leaves_that_one_and_then_is_reclaimed() {
    let rig = Rig::with_snapshots();
    let consumer = start(&rig);
    rig.publish(qos1("a", "unwelcome"));
    consumer.expect("unwelcome").nack();
    for list in [QUEUES[0], OWN, QUEUES[1]] {
        rig.advance(secs(100 * 24 * 3600));
        churn(&rig);
        rig.crash();
        assert_eq!(rig.queues(|queues| queues.count_letters(list)), 1);
        assert_eq!(letters(&rig, list).1, ["unwelcome"]);
        assert_eq!([(); 2].map(|()| remove(&rig, list, 0..u64::MAX)), [1, 0]);
    }
    churn(&rig);
    assert!(!rig.store().holds("unwelcome"));
}

#[test]
fn letters_taken_out_of_the_middle_stay_out_however_many() {
    let rig = Rig::with_snapshots();
    reject(&rig, 0..2400);
    let (ids, payloads) = letters(&rig, OWN);
    assert_eq!(payloads, numbers(0..2400));
    for &id in ids.iter().skip(1).step_by(2) {
        assert_eq!(remove(&rig, OWN, id..id + 1), 1);
    }
    let even = Vec::from_iter(payloads.into_iter().step_by(2));
    for _ in 0..2 {
        rig.crash();
        assert_eq!(letters(&rig, OWN).1, even);
        assert_eq!(rig.queues(|queues| queues.count_letters(OWN)), 1200);
        churn(&rig);
    }
    assert_eq!(letters(&rig, QUEUES[0]).1.len(), 2400);
}

#[test]
fn a_replayed_letter_goes_once_to_its_own_dispatcher_alone_even_if_that_is_away() {
    let rig = Rig::with_snapshots();
    let consumer = start(&rig);
    post(&rig, "a", "bad");
    let key = consumer.expect("bad").nack();
    rig.restart();
    let other = Consumer::with(&rig, |settings| {
        (settings.name, settings.patterns) = ("other".into(), vec![Pattern::new("a")]);
    });
    assert_eq!(other.drain(), ["bad"]);
    let subscriber = rig.subscriber(v3(""), "a", 1);
    let refusal = rig.queues(|queues| queues.drop_checkpoints(NAME));
    assert_eq!(refusal, Err(QueueError::HasDeadLetters(1)));

    let page = page(&rig, OWN, 0..u64::MAX, 10);
    assert_eq!([(); 2].map(|()| rig.queues(|queues| queues.replay_letters(&page))), [Ok(1), Ok(0)]);
    other.expect_nothing();
    subscriber.expect_nothing();
    churn(&rig);
    rig.crash();

    let consumer = start(&rig);
    let request = consumer.expect("bad");
    assert!(request.topic == "a" && request.nack() != key);
    consumer.expect_nothing();
    churn(&rig);
    let page = super::page(&rig, OWN, 0..u64::MAX, 10);
    rig.queues(|queues| queues.replay_letters(&page)).unwrap();
    assert_eq!(consumer.drain(), ["bad"]);
}

#[test]
fn a_damaged_letter_costs_only_itself_and_does_not_keep_its_list_from_emptying() {
    let rig = Rig::new();
    reject(&rig, 0..3);
    let ids = letters(&rig, OWN).0;
    rig.damage_at(segment_store::Offset::new(ids[1]));
    assert_eq!(letters(&rig, OWN).1, ["0", "2"]);
    assert_eq!(remove(&rig, OWN, 0..u64::MAX), 2);
    assert_eq!(rig.queues(|queues| queues.count_letters(OWN)), 0);
}

/// The name of each dead-letter queue, whether it is running, and its letters.
fn letter_queues(rig: &Rig) -> Vec<(String, bool, u64)> {
    let all = rig.queues(|queues| queues.letter_queues()).into_iter();
    all.map(|queue| (queue.name, queue.is_running, queue.dead_letters)).collect()
}

#[test]
fn a_queue_keeps_its_name_through_crashes_and_snapshots_for_as_long_as_it_holds_letters() {
    let rig = Rig::with_snapshots();
    rig.queues(|queues| queues.register_letter_queue("file"));
    assert_eq!(letter_queues(&rig), [("file".into(), true, 0)]);
    reject(&rig, 0..2);
    remove(&rig, QUEUES[0], 0..u64::MAX);
    rig.restart();
    reject(&rig, 2..3);
    for _ in 0..2 {
        rig.crash();
        assert_eq!(letter_queues(&rig), [("file".into(), false, 1), (NAME.into(), false, 3)]);
        churn(&rig);
    }
    remove(&rig, QUEUES[1], 0..u64::MAX);
    rig.crash();
    assert_eq!(letter_queues(&rig), [("file".into(), false, 1)]);
}

#[test]
fn a_letter_that_is_replayed_from_a_queue_leaves_its_dispatchers_list_too() {
    let rig = Rig::new();
    reject(&rig, 0..3);
    let ids = letters(&rig, OWN).0;
    remove(&rig, OWN, ids[0]..ids[0] + 1);
    let page = page(&rig, QUEUES[0], 0..ids[2], 10);
    assert_eq!(rig.queues(|queues| queues.replay_letters(&page)), Ok(2));
    rig.crash();
    for list in [OWN, QUEUES[0]] {
        assert_eq!(letters(&rig, list).1, ["2"]);
        assert_eq!(rig.queues(|queues| queues.count_letters(list)), 1);
    }
    assert_eq!(start(&rig).drain(), ["0", "1"]);
}

#[test]
fn a_queue_keeps_a_letter_whose_dispatcher_is_gone_when_a_replay_is_asked_for() {
    let rig = Rig::new();
    reject(&rig, 0..1);
    remove(&rig, OWN, 0..u64::MAX);
    rig.restart();
    rig.queues(|queues| queues.drop_checkpoints(NAME)).unwrap();
    let page = page(&rig, QUEUES[0], 0..u64::MAX, 10);
    let refusal = rig.queues(|queues| queues.replay_letters(&page));
    assert_eq!(refusal, Err(QueueError::DroppedDispatcher(NAME.into())));
    assert_eq!(letters(&rig, QUEUES[0]).1, ["0"]);
}
