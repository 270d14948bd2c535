//! How long messages stay in topic queues, and that their space comes back.

use broker_core::dispatch::Pattern;

use super::{Consumer, churn, post};
use crate::harness::*;

const DAY: u64 = 24 * 3600;

fn latecomer(rig: &Rig, name: &str) -> Vec<String> {
    Consumer::with(rig, |settings| {
        (settings.name, settings.patterns) = (name.into(), vec![Pattern::new("a")])
    })
    .drain()
}

#[test]
fn a_post_that_nobody_needs_is_kept_for_the_retention_downtime_included_and_then_reclaimed() {
    for rig in [Rig::with_snapshots(), Rig::on_disk()] {
        post(&rig, "a", "older");
        rig.advance(secs(3 * DAY));
        post(&rig, "a", "newer");
        churn(&rig);
        rig.crash_for(secs(4 * DAY - 1));
        rig.advance(millis(0));
        assert_eq!(latecomer(&rig, "first"), ["older", "newer"]);

        rig.advance(secs(3601));
        assert_eq!(latecomer(&rig, "second"), ["newer"]);
        rig.advance(secs(3 * DAY));
        churn(&rig);
        assert_eq!(rig.stats().topic_queues, 0);
        rig.crash();
        assert_eq!(latecomer(&rig, "third"), [""; 0]);
    }
}

#[test]
fn an_idle_broker_lets_expired_posts_go() {
    let rig = Rig::with_snapshots();
    post(&rig, "a", "expiring");
    churn(&rig);
    (0..8 * 24).for_each(|_| rig.advance(secs(3600)));
    assert!(!rig.store().holds("expiring"));
}

#[test]
fn what_a_dispatcher_needs_outlasts_the_retention_and_goes_once_it_is_acknowledged() {
    let rig = Rig::with_snapshots();
    let start = || Consumer::with(&rig, |settings| settings.patterns = vec![Pattern::new("a")]);
    start();
    post(&rig, "a", "needed");
    rig.advance(secs(400 * DAY));
    churn(&rig);
    rig.crash();

    let consumer = start();
    assert_eq!(consumer.drain(), ["needed"]);
    churn(&rig);
    assert!(!rig.store().holds("needed") && rig.stats().topic_queues == 0);
    post(&rig, "a", "in a new queue");
    assert_eq!(consumer.drain(), ["in a new queue"]);
}

#[test]
fn an_mqtt_message_is_kept_only_until_its_dispatchers_have_it() {
    let rig = Rig::with_snapshots();
    let consumer = Consumer::with(&rig, |settings| settings.patterns = vec![Pattern::new("a")]);
    rig.publish(qos1("a", "published"));
    assert_eq!(consumer.drain(), ["published"]);
    churn(&rig);
    assert!(!rig.store().holds("published"));
}

#[test]
fn with_no_retention_limit_a_post_stays_for_ever() {
    let rig = Rig::with_snapshots();
    rig.restart_with(|settings| settings.retention = None);
    post(&rig, "a", "kept");
    rig.advance(secs(10_000 * DAY));
    churn(&rig);
    rig.crash();
    assert_eq!(latecomer(&rig, "first"), ["kept"]);
}
