//! Checkpoints across crashes, snapshots and changes of configuration.

use std::collections::{BTreeMap, BTreeSet};

use broker_core::dispatch::{Pattern, QueueError, Start};

use super::{Consumer, NAME, OWN, Request, churn, letters, post, post_numbers, status};
use crate::harness::*;

fn matching(rig: &Rig, pattern: &str) -> Consumer {
    Consumer::with(rig, |settings| settings.patterns = vec![Pattern::new(pattern)])
}

#[test]
fn a_crash_repeats_only_the_last_moments_under_the_same_keys_and_a_stop_nothing() {
    let rig = Rig::on_disk();
    let consumer = Consumer::start(&rig);
    post_numbers(&rig, "a", 0..4);
    consumer.expect("0").ack();
    rig.advance(secs(1));
    let key = consumer.expect("1").ack();
    rig.crash();

    let consumer = Consumer::with(&rig, |settings| settings.start = Start::Latest);
    assert_eq!(consumer.expect("1").ack(), key);
    let key = consumer.expect("2").key;
    rig.restart();
    let consumer = Consumer::start(&rig);
    assert_eq!(consumer.expect("2").ack(), key);
    assert_eq!(consumer.drain(), ["3"]);
}

#[test]
fn a_dispatcher_that_is_not_running_collects_its_messages_until_it_is_dropped() {
    let rig = Rig::with_snapshots();
    matching(&rig, "a.*");
    rig.crash();
    rig.publish(qos1("a.new", "collected"));
    churn(&rig);
    rig.crash();
    assert_eq!((status(&rig).is_running, status(&rig).topics_suspended), (false, 1));
    matching(&rig, "a.*").expect("collected");
    rig.crash();

    rig.queues(|queues| queues.drop_checkpoints(NAME)).unwrap();
    rig.crash();
    let again = rig.queues(|queues| queues.drop_checkpoints(NAME));
    assert_eq!(again, Err(QueueError::UnknownDispatcher));
    rig.publish(qos1("a.new", "unwanted"));
    churn(&rig);
    assert!(!rig.store().holds("collected") && !rig.store().holds("unwanted"));
    assert_eq!(rig.stats().topic_queues, 0);
}

#[test]
fn changed_patterns_take_on_new_topics_and_keep_the_place_in_old_ones() {
    let rig = Rig::with_snapshots();
    let consumer = matching(&rig, "a");
    rig.publish_all([qos1("a", "done"), qos1("a", "owed")]);
    post(&rig, "b", "posted before");
    consumer.expect("done").ack();
    rig.restart();

    assert_eq!(matching(&rig, "b").drain(), ["posted before"]);
    assert_eq!(status(&rig).topics_suspended, 1);
    churn(&rig);
    rig.restart();
    matching(&rig, "?").expect("owed");
    rig.restart();

    let consumer = matching(&rig, "b");
    post(&rig, "b", "kept");
    rig.queues(|queues| queues.drop_checkpoints(NAME)).unwrap();
    assert_eq!((status(&rig).topics, status(&rig).topics_suspended), (1, 0));
    assert_eq!(consumer.drain(), ["kept"]);
    churn(&rig);
    assert!(!rig.store().holds("owed"));
}

#[test]
fn a_crash_at_any_step_of_a_snapshot_of_many_topics_loses_no_message_or_checkpoint() {
    const TOPICS: usize = 2500;
    let mut unfinished = 0;
    for syncs in 0..8 {
        let rig = Rig::with_snapshots();
        let consumer = matching(&rig, "t.*");
        rig.publish_all((0..TOPICS).map(|number| qos0(&format!("t.{number}"), number)));
        // Every third topic runs empty, so the walk removes queues as it goes.
        let mut owed = BTreeSet::new();
        for number in 0..TOPICS {
            let request = consumer.expect(&number.to_string());
            if number % 3 == 0 {
                request.ack();
            } else {
                owed.insert(request.payload.clone());
                request.fail();
            }
        }
        rig.advance(secs(1));

        let snapshots = rig.store().snapshot_count();
        rig.hold_syncs();
        post(&rig, "large enough to make a snapshot due", "x".repeat(2 << 20));
        for step in 0..syncs {
            for number in [0, 1, 1200, 1201, 2499, TOPICS + step] {
                post(&rig, &format!("t.{number}"), format!("{number} in step {step}"));
                owed.insert(format!("{number} in step {step}"));
            }
            rig.sync();
        }
        unfinished += usize::from(rig.store().snapshot_count() == snapshots);
        rig.crash();
        churn(&rig);
        rig.crash();
        let mut sent = matching(&rig, "t.*").drain();
        sent.sort();
        assert!(sent.iter().eq(&owed), "after {syncs} syncs");
    }
    assert!((3..8).contains(&unfinished), "{unfinished} crashes came before the snapshot's end");
}

/// Posts, answers, snapshots and crashes at random, against a model.
#[test]
fn whatever_happens_each_durable_message_ends_acknowledged_or_as_one_dead_letter_in_order() {
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let rig = if seed % 10 == 0 { Rig::on_disk() } else { Rig::with_snapshots() };
        let start = || {
            Consumer::with(&rig, |settings| {
                (settings.attempts, settings.concurrency) = (nonzero(2u32), nonzero(3usize));
            })
        };
        let (mut consumer, mut under_way) = (start(), Vec::<Request>::new());
        let (mut posted, mut acknowledged, mut newest) = (0, BTreeSet::new(), BTreeMap::new());
        let mut keys = BTreeMap::new();
        for _ in 0..400 {
            match rng.u8(..40) {
                0 => {
                    under_way.clear();
                    rig.crash();
                    consumer = start();
                }
                1..4 => rig.advance(millis(rng.u64(..5000))),
                4..14 => {
                    let topic = format!("t{}", rng.u8(..5));
                    if rng.bool() {
                        post(&rig, &topic, posted)
                    } else {
                        rig.publish(qos1(&topic, posted))
                    }
                    posted += 1;
                }
                14..26 => {
                    let Some(request) = consumer.try_next() else { continue };
                    let number: usize = request.payload.parse().unwrap();
                    let newest = newest.entry(request.topic.clone()).or_insert(0);
                    assert!(keys.contains_key(&number) || number >= *newest, "seed {seed}");
                    assert_eq!(*keys.entry(number).or_insert(request.key.clone()), request.key);
                    assert!(under_way.iter().all(|other| other.topic != request.topic));
                    *newest = number.max(*newest);
                    under_way.push(request);
                }
                _ if under_way.is_empty() => {}
                roll => {
                    let request = under_way.swap_remove(rng.usize(..under_way.len()));
                    match roll {
                        ..28 => request.fail(),
                        28..34 => request.nack(),
                        _ => (acknowledged.insert(request.payload.clone()), request.ack()).1,
                    };
                }
            }
        }
        rig.crash();
        acknowledged.extend(start().drain());
        let dead = letters(&rig, OWN).1;
        assert_eq!(BTreeSet::from_iter(&dead).len(), dead.len(), "seed {seed}");
        acknowledged.extend(dead);
        assert_eq!(acknowledged, BTreeSet::from_iter(numbers(0..posted)), "seed {seed}");
    }
}
