//! Nothing is kept, or counted against a cap, for a reader that may not read it.

use crate::harness::rights::*;
use crate::harness::*;

fn ann() -> Login {
    v5("ann").persistent()
}

/// Rules that survive as a server's would, by being set again after each start.
fn crash(rig: &Rig) {
    rig.crash();
    enforce(rig);
}

fn ruled_with_snapshots() -> Rig {
    let rig = Rig::with_snapshots();
    enforce(&rig);
    rig
}

fn force_snapshots(rig: &Rig) {
    for _ in 0..3 {
        admin(rig)
            .publish_all([100_000, 0].map(|bytes| qos0("filler", "x".repeat(bytes)).retained()));
    }
}

#[test]
fn others_traffic_is_not_stored_for_an_absent_session_or_group() {
    for filter in ["#", "+/x", "bob/x", "$share/g/#"] {
        let rig = ruled();
        reader(&rig, "ann", ann(), filter, 1).disconnect();
        for _ in 0..2 {
            admin(&rig).publish(qos1("bob/x", "not for ann"));
            assert_eq!(rig.stats().messages_stored, 0, "{filter}");
            crash(&rig);
            // Until then a group keeps everything, for members whose rights it no longer knows.
            rig.advance(secs(31));
        }
    }
}

#[test]
fn what_another_subscriber_of_the_same_filter_has_taken_is_freed() {
    let rig = ruled_with_snapshots();
    reader(&rig, "ann", ann(), "#", 1).disconnect();
    let logger = reader(&rig, "admin", v5("logger").persistent(), "#", 1);
    admin(&rig).publish_all([
        qos1("ann/x", "first"),
        qos1("bob/x", "not for ann"),
        qos1("ann", "last"),
    ]);
    assert_eq!(logger.drain().len(), 3);
    logger.disconnect();
    force_snapshots(&rig);
    assert!(!rig.store().holds("not for ann"));
    crash(&rig);
    assert_eq!(log_in(&rig, "ann", ann()).drain_payloads(), ["first", "last"]);
}

#[test]
fn others_traffic_does_not_push_a_sessions_own_messages_past_its_cap() {
    let rig = Rig::with(|settings| settings.max_backlog_bytes = Some(10_000));
    enforce(&rig);
    reader(&rig, "ann", ann(), "#", 1).disconnect();
    let logger = reader(&rig, "admin", v5("logger").persistent(), "#", 1);
    admin(&rig).publish(qos1("ann/x", "own"));
    admin(&rig).publish_all((0..100).map(|_| qos1("bob/x", "x".repeat(1000))));
    assert_eq!(logger.drain().len(), 101);
    rig.advance(secs(1));
    assert_eq!(rig.stats().publishes_dropped, 0);
    assert_eq!(log_in(&rig, "ann", ann()).drain_payloads(), ["own"]);
}

#[test]
fn a_stalled_clean_session_holds_only_what_it_may_read() {
    let rig = ruled_with_snapshots();
    let stalled = reader(&rig, "ann", v5("ann").with(receive_maximum(1)), "+/x", 1);
    let logger = reader(&rig, "admin", v5("logger").persistent(), "+/x", 1);
    admin(&rig).publish_all([qos1("ann/x", 0), qos1("ann/x", 1), qos1("bob/x", "not for ann")]);
    assert_eq!(logger.drain().len(), 3);
    force_snapshots(&rig);
    assert!(!rig.store().holds("not for ann"));
    assert_eq!(stalled.drain_payloads(), numbers(0..2));
}

#[test]
fn rules_that_come_in_later_keep_the_old_backlog_and_stop_it_growing() {
    let rig = Rig::with_snapshots();
    reader(&rig, "ann", ann(), "+/x", 1).disconnect();
    let logger = reader(&rig, "admin", v5("logger").persistent(), "+/x", 1);
    admin(&rig).publish_all([qos1("ann/x", "before"), qos1("bob/x", "open")]);
    enforce(&rig);
    admin(&rig).publish_all([qos1("bob/x", "not for ann"), qos1("ann/x", "after")]);
    assert_eq!(logger.drain().len(), 4);
    force_snapshots(&rig);
    assert!(!rig.store().holds("not for ann"));
    crash(&rig);
    let ann = log_in(&rig, "ann", ann());
    assert_eq!(ann.drain_payloads(), ["before", "after"]);
    force_snapshots(&rig);
    assert!(!rig.store().holds("before"));
}

#[test]
fn a_right_that_is_taken_and_given_back_loses_nothing_that_was_queued() {
    let rig = ruled_with_snapshots();
    reader(&rig, "ann", ann(), "+/x", 2).disconnect();
    admin(&rig).publish(qos2("ann/x", "before"));
    revoke(&rig, "ann");
    admin(&rig).publish(qos2("ann/x", "while revoked"));
    force_snapshots(&rig);
    enforce(&rig);
    admin(&rig).publish(qos2("ann/x", "after"));
    assert_eq!(log_in(&rig, "ann", ann()).drain_payloads(), ["before", "after"]);
}

#[test]
fn a_start_without_the_rules_widens_a_subscription_before_the_first_message() {
    let rig = ruled();
    reader(&rig, "ann", ann(), "#", 1).disconnect();
    admin(&rig).publish(qos1("ann", "narrow"));
    rig.restart();
    rig.publish(qos1("bob", "wide"));
    assert_eq!(log_in(&rig, "ann", ann()).drain_payloads(), ["narrow", "wide"]);
}

#[test]
fn many_narrowed_subscriptions_give_one_copy_in_order_and_end_cleanly() {
    let rig = ruled();
    let client = log_in(&rig, "ann", ann().with(receive_maximum(3)));
    (0..40).for_each(|index| client.subscribe(&format!("+/{index}"), 1));
    client.subscribe_with(filter("#", 1).id(7));
    let topics = (0..200).map(|number| format!("ann/{}", number % 50));
    admin(&rig).publish_all(topics.zip(0..).map(|(topic, number)| qos1(&topic, number)));
    let received = client.drain();
    assert_eq!(payloads(&received), numbers(0..200));
    assert!(received.iter().all(|one| one.properties() == [SubscriptionIdentifier(nonzero(7))]));

    log_in(&rig, "ann", v5("ann")).disconnect();
    let stored = rig.stats().messages_stored;
    admin(&rig).publish(qos1("ann/1", "for nobody"));
    assert_eq!((rig.stats().messages_stored, rig.stats().subscriptions), (stored, 0));
}

#[test]
fn the_scopes_that_one_subscribe_brings_count_against_the_sessions_memory() {
    let rig = Rig::with(|settings| settings.max_total_state_bytes = 1 << 20);
    enforce(&rig);
    let greedy = log_in(&rig, &"a".repeat(60_000), ann());
    let filters = Vec::from_iter((0..100).map(|number| format!("+/{number}").leak() as &str));
    greedy.send(Subscribe(1, filters.iter().map(|text| filter(text, 1)).collect()));
    let Some(SubAck(1, reasons)) = greedy.try_receive() else { panic!("no SUBACK") };
    let granted = reasons.iter().filter(|reason| !reason.is_error()).count();
    assert!((1..5).contains(&granted), "{granted} were granted");
    reader(&rig, "bob", v5("bob").persistent(), "#", 1);
}
