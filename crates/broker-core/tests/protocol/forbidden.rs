//! An MQTT 3 publish that the ACL forbids is acknowledged, so it is kept, and can be replayed.

use broker_core::dispatch::{DeadLetter, FORBIDDEN, Letters, LettersPage};

use crate::harness::rights::*;
use crate::harness::*;

const LIST: Letters<'_> = Letters::Dispatcher(FORBIDDEN);

fn page(rig: &Rig, from: u64, limit: usize) -> LettersPage {
    let read = rig.queues(|queues| queues.read_letters(LIST, from..u64::MAX, limit));
    read.run(&*rig.store()).unwrap()
}

/// Read in small pages.
fn letters(rig: &Rig) -> Vec<DeadLetter> {
    let pages =
        std::iter::successors(Some(page(rig, 0, 3)), |last| Some(page(rig, last.next_id()?, 3)));
    pages.flat_map(|page| Vec::from_iter(page.letters())).collect()
}

fn contents(rig: &Rig) -> Vec<String> {
    letters(rig).into_iter().map(|letter| String::from_utf8(letter.payload).unwrap()).collect()
}

fn replay(rig: &Rig) -> usize {
    let page = page(rig, 0, 1000);
    rig.queues(|queues| queues.replay_letters(&page)).unwrap()
}

#[test]
fn it_is_on_disk_before_its_acknowledgement_and_replayed_once_the_rule_is_mended() {
    let rig = Rig::with_snapshots();
    revoke(&rig, "ann");
    reader(&rig, "admin", v5("logger").persistent(), "ann", 2).disconnect();
    let ann = log_in(&rig, "ann", v3("device"));
    rig.hold_syncs();
    ann.send(qos1("ann", 0));
    ann.expect_nothing();
    rig.release_syncs();
    ann.expect(PubAck(1, OK));
    ann.publish_all([qos0("ann", "not acknowledged"), qos2("ann", 1)]);
    rig.crash();
    rig.force_snapshot();
    rig.crash();
    revoke(&rig, "ann");
    assert_eq!(
        letters(&rig)[0].cause,
        r#"the ACL forbids the topic to user "ann", client "device""#
    );
    assert_eq!((replay(&rig), contents(&rig)), (0, numbers(0..2)));

    enforce(&rig);
    assert_eq!(replay(&rig), 2);
    rig.crash();
    assert_eq!(letters(&rig), []);
    let received = log_in(&rig, "admin", v5("logger").persistent()).drain();
    assert_eq!(
        Vec::from_iter(received.iter().map(|one| (&*one.payload, one.qos))),
        [("0", 1), ("1", 2)]
    );
}

#[test]
fn a_repeat_at_qos_2_makes_no_second_letter() {
    let rig = ruled();
    log_in(&rig, "ann", v3("device").persistent()).send(qos2("bob", "once"));
    rig.crash();
    enforce(&rig);
    let ann = log_in(&rig, "ann", v3("device").persistent());
    ann.send(qos2("bob", "once").dup());
    ann.expect(PubRec(1, OK));
    assert_eq!(contents(&rig), ["once"]);
}

#[test]
fn a_flood_is_bounded_and_counted_and_leaves_other_users_their_share() {
    let rig = Rig::with(|settings| settings.max_forbidden_bytes = 10 << 10);
    enforce(&rig);
    log_in(&rig, "ann", v3("device")).publish(qos1("mistyped", "ann's"));
    log_in(&rig, "eve", v3("flood")).publish_all(numbered("bob", 1, 0..1000));
    assert_eq!(rig.stats().drops.forbidden, 991);
    rig.crash();
    assert_eq!(contents(&rig), [vec!["ann's".into()], numbers(991..1000)].concat());
    let first = page(&rig, 0, 4);
    assert_eq!(rig.queues(|queues| queues.remove_letters(&first)), 4);
    assert_eq!(contents(&rig), numbers(994..1000));
}

#[test]
fn a_replay_does_not_put_an_old_retained_value_over_a_newer_one() {
    let rig = Rig::new();
    revoke(&rig, "ann");
    let ann = log_in(&rig, "ann", v3("device"));
    ann.publish_all(
        [("ann/a", 0), ("ann/a", 1), ("ann/b", 2)].map(|(topic, n)| qos1(topic, n).retained()),
    );
    enforce(&rig);
    ann.publish(qos1("ann/b", 3).retained());
    assert_eq!(replay(&rig), 3);
    assert_eq!(reader(&rig, "admin", v5(""), "ann/#", 1).drain_payloads(), ["1", "3"]);
}

#[test]
fn with_no_room_to_keep_it_it_is_not_acknowledged() {
    let rig = ruled();
    rig.measure(1_000_000, 0);
    let ann = log_in(&rig, "ann", v3("device"));
    ann.send(qos1("bob", "m"));
    ann.expect_closed();
}

#[test]
fn a_replay_does_not_bring_back_a_retained_value_that_has_been_cleared_since() {
    let rig = Rig::new();
    revoke(&rig, "ann");
    let ann = log_in(&rig, "ann", v3("device"));
    ann.publish_all(["ann/alarm", "ann/mode"].map(|topic| qos1(topic, topic).retained()));
    enforce(&rig);
    ann.publish(qos1("ann/alarm", "").retained());
    rig.crash();
    enforce(&rig);
    assert_eq!(replay(&rig), 2);
    assert_eq!(reader(&rig, "admin", v5(""), "ann/#", 1).drain_payloads(), ["ann/mode"]);
}

#[test]
fn a_replay_retains_its_value_after_a_restart_and_after_an_older_value_has_expired() {
    let rig = Rig::with_snapshots();
    enforce(&rig);
    let expiring = qos1("ann/mode", "old").retained().with(MessageExpiryInterval(5));
    log_in(&rig, "ann", v5("other")).publish(expiring);
    revoke(&rig, "ann");
    let ann = log_in(&rig, "ann", v3("device"));
    ann.publish_all(["ann/alarm", "ann/mode"].map(|topic| qos1(topic, topic).retained()));
    rig.crash();
    rig.force_snapshot();
    rig.crash();
    rig.advance(secs(10));
    rig.force_snapshot();
    enforce(&rig);
    assert_eq!(replay(&rig), 2);
    let retained = reader(&rig, "admin", v5(""), "ann/#", 1).drain_payloads();
    assert_eq!(retained, ["ann/alarm", "ann/mode"]);
}

#[test]
fn one_that_is_larger_than_the_whole_list_is_not_acknowledged() {
    let rig = Rig::with(|settings| settings.max_forbidden_bytes = 10 << 10);
    enforce(&rig);
    let ann = log_in(&rig, "ann", v3("device"));
    ann.send(qos1("bob", "m".repeat(11 << 10)));
    ann.expect_closed();
}
