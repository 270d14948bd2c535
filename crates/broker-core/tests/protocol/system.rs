//! The figures under `$SYS`.

use broker_core::dispatch::QueueError;
use mqtt_codec::Topic;

use crate::harness::*;

const CONNECTED: &str = "$SYS/broker/clients/connected";

#[test]
fn a_figure_comes_at_once_as_retained_and_then_when_it_has_changed() {
    let rig = Rig::new();
    let watcher = rig.subscriber(v3("w"), CONNECTED, 1);
    watcher.expect(qos0(CONNECTED, 1).retained());
    rig.advance(secs(10));
    watcher.messages();
    rig.advance(secs(10));
    watcher.expect_nothing();

    let _other = rig.connect(v3("other"));
    rig.advance(secs(9));
    watcher.expect_nothing();
    rig.advance(secs(1));
    watcher.expect(qos0(CONNECTED, 2));
}

#[test]
fn a_load_settles_at_the_count_in_a_minute() {
    let rig = Rig::new();
    let publisher = rig.connect(v3("p"));
    for _ in 0..100 {
        publisher.publish_all(numbered("a", 0, 0..5));
        rig.advance(secs(10));
    }
    assert_eq!(rig.retained("$SYS/broker/load/publish/received/1min"), ["30.00"]);
    assert_eq!(rig.retained("$SYS/broker/uptime"), ["1000 seconds"]);
}

#[test]
fn the_figures_are_never_written_and_no_wildcard_at_the_start_matches_them() {
    let rig = Rig::new();
    let watcher = rig.subscriber(v3("w").persistent(), "$SYS/#", 1);
    let everything = rig.subscriber(v3("all"), "#", 1);
    rig.advance(secs(60));
    watcher.messages();
    rig.hold_syncs();
    rig.advance(secs(60));
    assert!(!rig.broker(|broker, _| broker.has_batch()));
    assert!(!watcher.messages().is_empty());
    everything.expect_nothing();
}

#[test]
fn no_client_speaks_for_the_broker_but_a_mosquitto_bridge_of_its_own_state() {
    let rig = Rig::with(|settings| settings.sys_interval = None);
    let (watcher, client) = (rig.subscriber(v3("w"), "$SYS/#", 0), rig.connect(v5("c")));
    for topic in [CONNECTED, "$SYS", "$bridge/shore"] {
        client.send(qos1(topic, 1).retained());
        client.expect(PubAck(1, Reason::NOT_AUTHORIZED));
    }
    client.publish_all([qos1("$SYSTEM", ""), qos1("$SYS/broker/connection/ship/state", "up")]);
    rig.advance(secs(10));
    let mut messages = watcher.drain();
    messages.retain(|message| !message.topic.starts_with("$SYS/events/"));
    assert_eq!(payloads(&messages), ["up"]);
}

#[test]
fn no_post_speaks_for_the_broker_or_for_a_bridge() {
    let rig = Rig::new();
    let post = |topic| rig.queues(|queues| queues.post(Topic::new(topic).unwrap(), b"").err());
    for topic in [CONNECTED, "$SYS", "$bridge/shore", "$SYS/broker/connection/ship/state"] {
        assert_eq!(post(topic), Some(QueueError::ReservedTopic), "{topic}");
    }
    assert_eq!(["$SYSTEM", "$bridges"].map(post), [None, None]);
}
