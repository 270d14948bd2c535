//! The session through which a bridge reads its own broker's log.

use broker_core::access::{BridgeOptions, Login as Who};
use broker_core::dispatch::{Letters, Rejection};
use mqtt_codec::{Properties, Topic};

use crate::harness::*;

const ID: &str = "$bridge/shore";

fn connect(rig: &Rig, keeps_qos0: bool) -> Client {
    let mut options = BridgeOptions::new(1000);
    options.keeps_qos0 = keeps_qos0;
    rig.dial_as(Who::Bridge(options), v5(ID).persistent()).accepted()
}

fn levels(client: &Client) -> Vec<(String, u8)> {
    client.drain().into_iter().map(|message| (message.payload, message.qos)).collect()
}

fn publish_each_qos(rig: &Rig) {
    rig.publish_all((0..=2).map(|qos| Message::new("a", qos, qos)));
}

#[test]
fn it_gets_every_message_at_its_own_qos_live_or_after_a_crash() {
    for qos in [1, 2] {
        let rig = Rig::with_snapshots();
        let all = Vec::from_iter(numbers(0..3).into_iter().map(|payload| (payload, qos)));
        let bridge = connect(&rig, true);
        bridge.subscribe("a", qos);
        publish_each_qos(&rig);
        assert_eq!(levels(&bridge), all);
        bridge.disconnect();
        rig.crash();
        publish_each_qos(&rig);
        rig.force_snapshot();
        rig.crash();
        assert_eq!(levels(&connect(&rig, true)), all);
    }
}

#[test]
fn told_not_to_keep_qos_0_it_gets_that_only_live() {
    let rig = Rig::new();
    let bridge = connect(&rig, false);
    bridge.subscribe("a", 2);
    publish_each_qos(&rig);
    assert_eq!(levels(&bridge), [("0".into(), 0), ("1".into(), 2), ("2".into(), 2)]);
    bridge.disconnect();
    publish_each_qos(&rig);
    assert_eq!(connect(&rig, false).drain_payloads(), ["1", "2"]);
}

#[test]
fn the_qos_0_that_it_keeps_waits_for_no_other_session_on_its_filter() {
    let rig = Rig::new();
    connect(&rig, true).subscribe("a", 1);
    rig.subscriber(v3("other").persistent(), "a", 2).disconnect();
    publish_each_qos(&rig);
    assert_eq!(rig.resume(v3("other").persistent()).drain_payloads(), ["1", "2"]);
}

#[test]
fn a_full_store_keeps_no_qos_0_for_it() {
    let rig = Rig::new();
    let bridge = connect(&rig, true);
    bridge.subscribe("a", 1);
    rig.measure(1_000_000, 0);
    rig.publish(qos0("a", "live"));
    assert_eq!(levels(&bridge), [("live".into(), 0)]);
    assert_eq!((rig.stats().messages_stored, rig.stats().publishes_refused), (0, 1));
}

#[test]
fn what_a_full_store_did_not_keep_does_not_overtake_what_it_did() {
    let rig = Rig::new();
    let bridge = connect(&rig, true);
    bridge.subscribe("a", 1);
    rig.publish_all(numbered("a", 0, 0..1001));
    rig.measure(1_000_000, 0);
    rig.publish(qos0("a", "refused"));
    assert_eq!(bridge.drain_payloads(), numbers(0..1001));
}

#[test]
fn it_has_its_own_window_and_outlasts_the_cap_on_expiry() {
    let rig = Rig::with(|settings| settings.session_expiry = Some(secs(60)));
    let bridge = connect(&rig, true);
    bridge.subscribe("a", 1);
    bridge.disconnect();
    rig.publish_all(numbered("a", 1, 0..1001));
    rig.advance(secs(61));
    assert_eq!(connect(&rig, true).messages().len(), 1000);
}

#[test]
fn no_client_can_take_it_or_leave_it_a_subscription() {
    let rig = Rig::new();
    rig.dial(v5(ID).persistent()).expect_refusal(Reason::NOT_AUTHORIZED);
    assert!(!connect(&rig, true).session_present);
    rig.crash();
    rig.dial(v5(ID)).expect_refusal(Reason::NOT_AUTHORIZED);
}

#[test]
fn a_replayed_letter_reaches_a_bridge_that_has_many_filters() {
    let rig = Rig::new();
    let bridge = connect(&rig, true);
    (0..20).for_each(|number| bridge.subscribe(&number.to_string(), 1));
    bridge.subscribe(ID, 1);
    bridge.disconnect();
    let bridge = connect(&rig, true);
    let (topic, properties) = (Topic::new("a").unwrap(), Properties::EMPTY);
    let rejection = Rejection { topic, properties, payload: b"again", cause: "no", attempts: 1 };
    rig.queues(|queues| queues.bridge("shore").set_aside(rejection, &[])).unwrap();
    let read = rig.queues(|queues| queues.read_letters(Letters::Dispatcher(ID), 0..u64::MAX, 1));
    let page = read.run(&*rig.store()).unwrap();
    assert_eq!(rig.queues(|queues| queues.replay_letters(&page)), Ok(1));
    assert_eq!(bridge.drain_payloads(), ["again"]);
}
