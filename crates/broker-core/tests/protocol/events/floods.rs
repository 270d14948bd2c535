//! More events than the broker should keep.

use broker_core::access::{Login as Who, Refusal};
use broker_core::dispatch::DispatcherSettings;

use super::{events, fields, watch};
use crate::harness::*;

const SIZE: u64 = 1_000_000;

/// Measures the store as holding `base_bytes` and every event that has been stored, and ticks.
fn measure(rig: &Rig, base_bytes: u64) -> u64 {
    let used_bytes = SIZE.min(base_bytes + 250 * rig.stats().messages_stored);
    rig.measure(used_bytes, SIZE - used_bytes);
    rig.advance(secs(1));
    used_bytes
}

fn visit(rig: &Rig, times: usize) {
    (0..times).for_each(|_| rig.connect(v3("visitor")).disconnect());
}

#[test]
fn a_flood_of_refused_logins_is_mostly_counted_and_hides_no_other_refusal() {
    let rig = Rig::new();
    let watcher = watch(&rig, "$SYS/events/refused/+");
    for number in 0..2000 {
        rig.dial_as(Who::Refused(Refusal::BadCredentials), v3(&number.to_string()));
    }
    assert_eq!(events(&watcher).len(), 500);
    rig.connect(v3("c")).send(qos0("$SYS/x", ""));
    rig.advance(secs(1));
    assert_eq!(
        fields(&watcher, &["client_id", "cause", "count"]),
        ["c forbidden 1", " events_left_out 1500"]
    );
}

#[test]
fn events_for_an_absent_subscriber_stop_near_half_of_the_store_and_are_counted() {
    let rig = Rig::new();
    watch(&rig, "$SYS/events/#").disconnect();
    rig.subscriber(v3("away").persistent(), "a", 1).disconnect();
    for _ in 0..40 {
        measure(&rig, 0);
        visit(&rig, 100);
    }
    assert!((SIZE * 45 / 100..SIZE * 60 / 100).contains(&measure(&rig, 0)));
    rig.publish(qos1("a", "x".repeat(100_000)));
    assert_eq!((rig.stats().publishes_refused, rig.is_full()), (0, false));

    let watcher = rig.resume(v5("watcher").persistent());
    let visits = events(&watcher).iter().filter(|event| event["client_id"] == "visitor").count();
    (0..3).for_each(|_| _ = measure(&rig, 0));
    let [report] = &events(&watcher)[..] else { panic!("not one report") };
    assert_eq!(report["cause"], "events_not_queued");
    assert_eq!(report["count"], rig.stats().events_not_queued);
    // Besides the visits, the publisher came and went, and the watcher came.
    assert_eq!(visits as u64 + rig.stats().events_not_queued, 8000 + 3);
}

#[test]
fn a_subscriber_that_keeps_up_gets_every_event_in_a_store_that_others_have_mostly_filled() {
    let rig = Rig::new();
    let watcher = watch(&rig, "$SYS/events/connected/+");
    for _ in 0..30 {
        rig.measure(SIZE / 10 * 7, SIZE / 10 * 3);
        rig.advance(secs(1));
        visit(&rig, 20);
        assert_eq!(Vec::from_iter(watcher.drain().iter().map(|message| message.qos)), [1; 20]);
    }
}

#[test]
fn a_full_store_takes_no_event_and_a_connected_subscriber_still_hears_it() {
    let rig = Rig::new();
    let watcher = watch(&rig, "$SYS/events/connected/+");
    rig.measure(SIZE, 0);
    let before = rig.stats();
    visit(&rig, 1);
    assert_eq!(watcher.message().qos, 0);
    assert_eq!(
        (rig.stats().messages_stored, rig.stats().publishes_refused),
        (before.messages_stored, 0)
    );
}

#[test]
fn events_for_a_dispatcher_leave_memory_for_users_topics() {
    let rig = Rig::with(|settings| settings.max_total_state_bytes = 200_000);
    let mut settings = DispatcherSettings::new("down");
    settings.filters = ["$SYS/events/#", "a"].map(|filter| filter.parse().unwrap()).into();
    rig.queues(|queues| queues.register(settings, 1)).unwrap();
    (0..2000).for_each(|number| rig.connect(v3(&number.to_string())).vanish());
    assert!(rig.stats().events_not_queued > 0);
    rig.publish(qos1("a", "on a new topic"));
    assert_eq!(rig.stats().refused_for_memory, 0);
}
