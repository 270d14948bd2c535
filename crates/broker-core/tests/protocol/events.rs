//! Events under `$SYS/events`.

mod floods;

use broker_core::access::{Login as Who, Refusal};
use broker_core::dispatch::{DispatcherSettings, Pattern};
use mqtt_codec::Version;
use serde_json::{Value, json};

use crate::harness::rights::{log_in, reader, ruled, user};
use crate::harness::*;
use crate::history::{configure, history};

fn watch(rig: &Rig, filter: &str) -> Client {
    let watcher = rig.subscriber(v5("watcher").persistent(), filter, 1);
    watcher.drain();
    watcher
}

fn events(watcher: &Client) -> Vec<Value> {
    watcher.drain().iter().map(|message| serde_json::from_str(&message.payload).unwrap()).collect()
}

/// These fields of each event that has come, with a space between them.
fn fields(watcher: &Client, names: &[&str]) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let line =
        |event: &Value| Vec::from_iter(names.iter().map(|name| text(&event[name]))).join(" ");
    events(watcher).iter().map(line).collect()
}

#[test]
fn a_clients_visit_is_published_step_by_step_at_qos_1() {
    let rig = Rig::new();
    let watcher = watch(&rig, "$SYS/events/+/pump");
    rig.advance(millis(1250));
    let pump = rig.subscriber(v3("pump").user("ship").keep_alive(30), "a/+", 2);
    pump.unsubscribe("a/+");
    pump.unsubscribe("never");
    pump.disconnect();

    let expected = [
        (
            "connected",
            json!({ "protocol": "3.1.1", "clean_start": true, "session_present": false, "keep_alive_seconds": 30 }),
        ),
        ("subscribed", json!({ "filter": "a/+", "qos": 2 })),
        ("unsubscribed", json!({ "filter": "a/+" })),
        (
            "disconnected",
            json!({ "cause": "client_disconnected", "reason": "the client disconnected" }),
        ),
    ];
    let messages = watcher.drain();
    assert_eq!(messages.len(), expected.len());
    for (message, (kind, mut event)) in messages.into_iter().zip(expected) {
        (event["time"], event["event"]) = ("2027-01-15T08:00:01.250Z".into(), kind.into());
        (event["client_id"], event["user"], event["address"]) =
            ("pump".into(), "ship".into(), Value::Null);
        assert_eq!((message.topic, message.qos), (format!("$SYS/events/{kind}/pump"), 1));
        assert_eq!(serde_json::from_str::<Value>(&message.payload).unwrap(), event);
    }
}

#[test]
fn each_way_of_leaving_has_its_own_cause() {
    let rig = Rig::new();
    let watcher = watch(&rig, "$SYS/events/disconnected/+");
    rig.connect(v3("lost")).vanish();
    let _twins = [rig.connect(v3("twin")), rig.connect(v3("twin"))];
    rig.connect(v3("rude")).send(v3("rude"));
    let _silent = rig.connect(v3("silent").keep_alive(2));
    rig.advance(secs(4));
    rig.broker(|broker, now| broker.admin(now).disconnect("twin"));
    assert_eq!(
        fields(&watcher, &["client_id", "cause"]),
        [
            "lost connection_lost",
            "twin taken_over",
            "rude protocol_error",
            "silent keep_alive_timeout",
            "twin administrator"
        ]
    );
}

#[test]
fn any_client_id_becomes_one_level() {
    let rig = Rig::new();
    let watcher = watch(&rig, "$SYS/events/connected/+");
    let long = "/".repeat(65_535);
    let cut = format!("{}%~", "%2F".repeat((65_535 - "$SYS/events/connected/%~".len()) / 3));
    for (client_id, level) in
        [("a/b+#%2F", "a%2Fb%2B%23%252F"), ("温度 1", "温度 1"), (&long, &cut)]
    {
        let _client = rig.connect(v5(client_id));
        let [message] = &watcher.drain()[..] else { panic!("not one event for {client_id:?}") };
        assert_eq!(message.topic, format!("$SYS/events/connected/{level}"));
        assert_eq!(
            serde_json::from_str::<Value>(&message.payload).unwrap()["client_id"],
            client_id
        );
    }
}

#[test]
fn a_refused_client_id_becomes_one_short_level() {
    let rig = Rig::new();
    let watcher = watch(&rig, "$SYS/events/refused/+");
    let (long, short, level) = ("/".repeat(65_535), "/".repeat(128), "%2F".repeat(128));
    for (sent, client_id, level) in [
        ("a\r\u{9b}\u{ffff}", "a\r\u{9b}\u{ffff}", "a%0D%C2%9B%EF%BF%BF"),
        ("", "", ""),
        (&long, &short, &level),
    ] {
        rig.dial_as(Who::Refused(Refusal::BadCredentials), v5(sent));
        let [message] = &watcher.drain()[..] else { panic!("not one event for {client_id:?}") };
        assert_eq!(message.topic, format!("$SYS/events/refused/{level}"));
        assert_eq!(
            serde_json::from_str::<Value>(&message.payload).unwrap()["client_id"],
            client_id
        );
    }
}

#[test]
fn refused_logins_subscriptions_and_publishes_say_what_and_why() {
    let rig = Rig::with(|settings| settings.max_subscriptions = 1);
    rights::enforce(&rig);
    let watcher = reader(&rig, "admin", v5("watcher"), "$SYS/events/refused/#", 1);
    rig.dial_as(Who::Refused(Refusal::BadCredentials), v3("thief").user("ann"));
    let client = reader(&rig, "ann", v5("c"), "ann/a", 0);
    client.send(Subscribe(1, vec![filter("ann/b", 0)]));
    client.send_all(numbered("bob/x", 0, 0..1000));
    rig.advance(secs(1));
    assert_eq!(
        fields(&watcher, &["client_id", "user", "action", "cause", "filter", "topic", "count"]),
        [
            "thief ann connect bad_credentials null null 1",
            "c ann subscribe subscription_limit ann/b null 1",
            "c ann publish forbidden null bob/x 1",
            "c ann publish forbidden null bob/x 999",
        ]
    );
}

#[test]
fn drops_are_summed_for_each_client_and_cause() {
    let rig = Rig::with(|settings| settings.max_pending_bytes = 100);
    let watcher = watch(&rig, "$SYS/events/dropped/+");
    let slow = rig.subscriber(v3("slow"), "a", 0);
    slow.stop_reading();
    let _small = rig.subscriber(v5("small").with(maximum_packet_size(64)), "b", 1);
    rig.subscriber(v5("late").persistent(), "c", 1).disconnect();
    rig.publish_all((0..50).map(|_| qos0("a", "x".repeat(100))));
    rig.publish_all((0..7).map(|_| qos1("b", "x".repeat(100))));
    rig.publish_all((0..3).map(|_| qos1("c", "x").with(MessageExpiryInterval(1))));
    watcher.expect_nothing();
    rig.advance(secs(2));
    let _late = rig.resume(v5("late").persistent());
    rig.advance(secs(1));
    assert_eq!(
        fields(&watcher, &["client_id", "cause", "count"]),
        ["slow slow_client 49", "small too_large 7", "late expired 3"]
    );
}

#[test]
fn a_cut_backlog_is_reported_with_its_count() {
    let rig = Rig::with(|settings| settings.max_backlog_bytes = Some(10_000));
    let watcher = watch(&rig, "$SYS/events/dropped/away");
    rig.subscriber(v3("away").persistent(), "a", 1).disconnect();
    rig.publish_all((0..100).map(|_| qos1("a", "x".repeat(1000))));
    (0..3).for_each(|_| rig.advance(secs(1)));
    let kept = rig.resume(v3("away").persistent()).drain().len();
    assert_eq!(fields(&watcher, &["cause", "count"]), [format!("backlog_cut {}", 100 - kept)]);
}

#[test]
fn dropping_an_event_causes_no_further_event() {
    let rig = Rig::with(|settings| {
        (settings.max_pending_bytes, settings.max_backlog_bytes) = (100, Some(1000));
    });
    let slow = rig.subscriber(v3("slow"), "$SYS/events/#", 0);
    slow.stop_reading();
    let _small = rig.subscriber(v5("small").with(maximum_packet_size(64)), "$SYS/events/#", 1);
    rig.subscriber(v3("away").persistent(), "$SYS/events/#", 1).disconnect();
    (0..20).for_each(|_| rig.connect(v3("visitor")).disconnect());
    (0..5).for_each(|_| rig.advance(secs(1)));

    let drops = rig.stats().drops;
    assert!(drops.slow_client > 0 && drops.too_large > 0 && drops.backlog_cut > 0, "{drops:?}");
    let recent = rig.broker(|broker, now| broker.admin(now).events(None, None, 256)).items;
    assert!(recent.iter().all(|event| event.to_json()["event"] != "dropped"), "{recent:?}");
}

#[test]
fn nobody_can_forge_an_event() {
    let rig = Rig::new();
    let watcher = watch(&rig, "$SYS/events/connected/ghost");
    let forged = || qos1("$SYS/events/connected/ghost", "{}");
    for who in [Who::Unchecked, user("ann"), Who::Embedded] {
        let client = rig.dial_as(who, v5("forger").will(forged())).accepted();
        client.send(forged());
        client.expect(PubAck(1, Reason::NOT_AUTHORIZED));
        client.vanish();
    }
    watcher.expect_nothing();
}

#[test]
fn events_reach_only_those_who_ask_for_them_and_may_read_them() {
    let rig = ruled();
    let nosy = reader(&rig, "ann", v5("nosy"), "$SYS/events/#", 1);
    let everything = reader(&rig, "admin", v5("all"), "#", 1);
    let member = reader(&rig, "admin", v5("member"), "$share/g/$SYS/events/connected/+", 1);
    log_in(&rig, "bob", v5("b"));
    assert_eq!(fields(&member, &["client_id"]), ["b"]);
    nosy.expect_nothing();
    everything.expect_nothing();
}

#[test]
fn a_dispatcher_gets_events_only_if_it_names_them() {
    let rig = Rig::new();
    let register = |name: &str, pattern: &str, filter: &str| {
        let mut settings = DispatcherSettings::new(name);
        (settings.patterns, settings.filters) =
            (vec![Pattern::new(pattern)], vec![filter.parse().unwrap()]);
        rig.queues(|queues| queues.register(settings, 1)).unwrap()
    };
    let before = register("before", "**", "#");
    let by_filter = register("by filter", "none", "$SYS/events/connected/+");
    let by_pattern = register("by pattern", "$SYS/events/*", "none");
    let _client = rig.connect(v3("c"));
    let after = register("after", "*", "#");
    let has_work = |id| rig.queues(|queues| queues.poll_lease(id).is_some());
    assert_eq!([before, by_filter, by_pattern, after].map(has_work), [false, true, true, false]);
}

#[test]
fn nothing_is_written_for_events_that_nobody_wants() {
    let rig = Rig::new();
    rig.subscriber(v3("all").persistent(), "#", 1).disconnect();
    rig.subscriber(v3("elsewhere").persistent(), "$SYS/events/+/other", 1).disconnect();
    rig.hold_syncs();
    rig.subscriber(v3("c"), "a", 1).disconnect();
    assert!(!rig.broker(|broker, _| broker.has_batch()));
}

#[test]
fn clients_that_were_connected_at_a_stop_or_a_crash_are_reported_once() {
    for is_crash in [false, true] {
        let rig = Rig::new();
        watch(&rig, "$SYS/events/disconnected/+").disconnect();
        let will = || qos1("gone", "");
        let _clients = [
            v3("kept").persistent(),
            v3("will").will(will()),
            v3("both").persistent().will(will()),
            v3("clean"),
        ]
        .map(|login| rig.connect(login));
        if is_crash {
            rig.crash()
        } else {
            rig.restart()
        }
        let mut found = fields(&rig.resume(v5("watcher").persistent()), &["client_id", "cause"]);
        found.sort();
        let mut expected = vec![
            "both broker_restarted",
            "clean broker_stopping",
            "kept broker_restarted",
            "watcher client_disconnected",
            "will broker_restarted",
        ];
        // The store has never heard of a clean session with no will.
        expected.retain(|line| !(is_crash && line.starts_with("clean")));
        assert_eq!(found, expected);
    }
}

#[test]
fn the_latest_events_are_remembered_with_no_subscriber() {
    let rig = Rig::new();
    let recent =
        |client_id, from| rig.broker(|broker, now| broker.admin(now).events(client_id, from, 2));
    rig.subscriber(v3("pump"), "a", 0).vanish();
    let _others = (rig.connect(v3("other")), rig.open(Version::V5));
    let first = recent(Some("pump"), None);
    let second = recent(Some("pump"), first.next);
    let kinds =
        first.items.iter().chain(&second.items).map(|event| event.to_json()["event"].clone());
    assert_eq!(Vec::from_iter(kinds), ["disconnected", "subscribed", "connected"]);
    assert_eq!(second.next, None);

    (0..2048).for_each(|_| rig.connect(v3("visitor")).vanish());
    assert_eq!(recent(Some("pump"), None).items, []);
}

#[test]
fn a_history_keeps_events_for_a_later_replay() {
    let rig = Rig::new();
    configure(&rig, vec![history(&["$SYS/events/#"])]);
    rig.connect(v3("dropped")).vanish();
    let _kept = rig.connect(v3("kept").persistent());
    rig.crash();
    let reader = rig.subscriber(v3("reader"), "$replay/earliest/$SYS/events/disconnected/+", 1);
    assert_eq!(
        fields(&reader, &["client_id", "cause"]),
        ["dropped connection_lost", "kept broker_restarted"]
    );
}

#[test]
fn an_mqtt_3_client_hears_from_when_the_history_is_kept_if_its_replay_reaches_further() {
    let rig = Rig::new();
    rig.advance(secs(7200));
    configure(&rig, vec![history(&["ship/#"])]);
    let client = rig.subscriber(v3("old"), "$SYS/events/dropped/old", 1);
    client.subscribe("$replay/-1h/ship/#", 1);
    assert_eq!(fields(&client, &["cause", "kept_from"]), ["history_gap 2027-01-15T10:00:00.000Z"]);
}
