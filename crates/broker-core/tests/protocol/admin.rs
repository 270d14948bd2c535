//! What an operator sees and does.

mod backlogs;
mod cost;
mod topics;
mod trace;

use std::time::SystemTime;

use broker_core::admin::{Admin, Listing, Topics};
use mqtt_codec::{Filter, QoS, Topic, TopicBuf, Version};

use crate::harness::*;

fn admin<T>(rig: &Rig, act: impl FnOnce(&mut Admin<'_>) -> T) -> T {
    rig.broker(|broker, now| act(&mut broker.admin(now)))
}

/// The wall clock, this long after a rig's start.
fn wall(elapsed_secs: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + secs(1_800_000_000 + elapsed_secs)
}

fn topic(name: &str) -> Topic<'_> {
    Topic::new(name).unwrap()
}

/// Every item of a list, and the number of its pages.
fn pages<T, C>(mut page: impl FnMut(Option<C>) -> Listing<T, C>) -> (Vec<T>, usize) {
    let (mut all, mut cursor, mut count) = (Vec::new(), None, 0);
    while count == 0 || cursor.is_some() {
        let Listing { items, next, .. } = page(cursor);
        all.extend(items);
        (cursor, count) = (next, count + 1);
    }
    (all, count)
}

fn retained_topics(rig: &Rig, topics: Topics<'_>, limit: usize) -> Vec<String> {
    let (all, _) = pages(|after: Option<TopicBuf>| {
        admin(rig, |admin| admin.retained(topics, after.as_ref().map(TopicBuf::as_topic), limit))
    });
    all.iter().map(|topic| topic.as_str().into()).collect()
}

#[test]
fn a_client_is_shown_with_its_terms_and_what_waits_for_it() {
    let rig = Rig::with(|settings| settings.max_pending_bytes = 1000);
    rig.advance(secs(5));
    let slow = rig.subscriber(v5("slow").user("ship").keep_alive(60).persistent(), "a", 1);
    let _silent = rig.open(Version::V5);
    slow.stop_reading();
    rig.publish_all(numbered("a", 1, 0..2));
    rig.publish_all((0..4).map(|_| qos0("a", "m".repeat(1000))));
    rig.advance(secs(1));

    let [client] = &admin(&rig, |admin| admin.clients("", 0, 10)).items[..] else { panic!() };
    assert_eq!((&*client.client_id, client.user.as_deref()), ("slow", Some("ship")));
    assert_eq!((client.version, client.keep_alive), (Version::V5, Some(secs(60))));
    assert_eq!((client.connected_at, client.is_persistent), (wall(5), true));
    assert_eq!((client.subscriptions, client.in_flight, client.dropped), (1, 2, 3));
    assert!((1000..1100).contains(&client.pending_bytes), "{client:?}");
    assert_eq!(admin(&rig, |admin| admin.client("slow")).as_ref(), Some(client));
    assert_eq!(admin(&rig, |admin| admin.clients("x", 0, 10)).items, []);
}

#[test]
fn an_absent_session_is_shown_with_its_subscriptions_and_its_expiry() {
    let rig = Rig::new();
    let away = rig.subscriber(v5("away").expiry(100), "a/#", 2);
    away.subscribe_with(filter("b", 1).id(7));
    rig.advance(secs(10));
    away.disconnect();
    rig.crash_for(secs(20));

    let session = admin(&rig, |admin| admin.session("away")).unwrap();
    assert_eq!((session.is_connected, session.subscriptions), (false, 2));
    assert_eq!((session.disconnected_at, session.expires_at), (Some(wall(10)), Some(wall(110))));
    assert_eq!(admin(&rig, |admin| admin.client("away")), None);
    let page =
        |at: Option<u64>| admin(&rig, |admin| admin.subscriptions("away", at.unwrap_or(0), 1));
    let (all, count) = pages(|at| page(at).unwrap());
    let all = all.iter().map(|subscription| {
        (subscription.filter.as_str(), subscription.options.qos, subscription.id)
    });
    let expected = [("a/#", QoS::ExactlyOnce, None), ("b", QoS::AtLeastOnce, Some(nonzero(7)))];
    assert_eq!((Vec::from_iter(all), count), (expected.into(), 2));
}

#[test]
fn pages_are_bounded_and_give_each_lasting_session_once() {
    let rig = Rig::new();
    (0..5000).for_each(|id| rig.connect(v3(&format!("d{id}")).persistent()).disconnect());
    let (all, _) = pages(|at: Option<u64>| {
        // Others come and go between pages.
        admin(&rig, |admin| admin.drop_session("passing"));
        rig.connect(v3("passing").persistent()).disconnect();
        let page = admin(&rig, |admin| admin.sessions("d", at.unwrap_or(0), usize::MAX));
        assert!(page.items.len() <= 256);
        page
    });
    assert!(
        all.iter()
            .map(|session| session.client_id.to_string())
            .eq((0..5000).map(|id| format!("d{id}")))
    );

    let search =
        |at: Option<u64>| admin(&rig, |admin| admin.sessions("d4999", at.unwrap_or(0), 10));
    assert_eq!(search(None).items, [], "one call does not search the whole table");
    assert_eq!(pages(search).0.len(), 1);
    assert_eq!(search(Some(u64::MAX)).next, None);
}

#[test]
fn retained_topics_are_listed_by_prefix_or_by_filter() {
    let rig = Rig::new();
    let names = ["$own", "a", "a/1/x", "a/2/x", "a/2/y", "ab", "b"];
    rig.publish_all(names.map(|name| qos1(name, "kept").retained()));
    rig.publish(qos1("a/15/x", "brief").retained().with(MessageExpiryInterval(1)));
    rig.advance(secs(1));
    for limit in [0, 1, 2, 100] {
        assert_eq!(retained_topics(&rig, Topics::StartingWith(""), limit), names);
        assert_eq!(retained_topics(&rig, Topics::StartingWith("a/"), limit), names[2..5]);
        let filter = Topics::Matching(Filter::new("+/+/x").unwrap());
        assert_eq!(retained_topics(&rig, filter, limit), names[2..4]);
    }
    let early = admin(&rig, |admin| admin.retained(Topics::StartingWith("b"), Some(topic("a")), 9));
    assert_eq!(early.items, [topic("b").to_buf()]);
}

#[test]
fn a_retained_message_is_read_once_it_is_durable() {
    let rig = Rig::new();
    let publisher = rig.connect(v5("publisher"));
    rig.hold_syncs();
    publisher
        .send(qos1("t", "hi").retained().with(ContentType("text")).with(MessageExpiryInterval(9)));
    let read = admin(&rig, |admin| admin.read_retained(topic("t"))).unwrap();
    assert!(!rig.queues(|queues| queues.is_durable(read.receipt())));
    rig.release_syncs();
    assert!(rig.queues(|queues| queues.is_durable(read.receipt())));

    let message = read.run(&*rig.store()).unwrap().unwrap();
    assert_eq!((message.qos, &message.payload[..]), (QoS::AtLeastOnce, &b"hi"[..]));
    assert_eq!(Vec::from_iter(message.properties.as_properties().iter()), [ContentType("text")]);
    assert_eq!(message.expires_at, Some(wall(9)));
    assert!(admin(&rig, |admin| admin.read_retained(topic("u"))).is_none());
}

#[test]
fn a_retained_message_is_deleted_for_good_and_in_silence_even_from_a_full_store() {
    let rig = Rig::new();
    rig.publish(qos1("t", "old").retained());
    let reader = rig.subscriber(v3("reader").persistent(), "t", 1);
    reader.drain();
    rig.measure(1_000_000, 0);
    rig.hold_syncs();
    let receipt = admin(&rig, |admin| admin.delete_retained(topic("t"))).unwrap();
    assert!(!rig.queues(|queues| queues.is_durable(receipt)));
    rig.sync();
    assert!(rig.queues(|queues| queues.is_durable(receipt)));
    reader.expect_nothing();

    rig.crash();
    assert_eq!(rig.retained("t"), [""; 0]);
    assert_eq!(admin(&rig, |admin| admin.delete_retained(topic("t"))), None);
}

#[test]
fn a_client_that_is_disconnected_is_told_why_and_keeps_its_session() {
    let rig = Rig::new();
    let watcher = rig.subscriber(v3("watcher"), "status", 1);
    let device = rig.connect(v5("device").persistent().will(qos1("status", "gone")));
    assert!(admin(&rig, |admin| admin.disconnect("device")).is_some());
    device.expect_disconnect(Reason::ADMINISTRATIVE_ACTION);
    assert_eq!(watcher.drain_payloads(), ["gone"]);
    assert_eq!(admin(&rig, |admin| admin.disconnect("device")), None);
    rig.resume(v5("device").persistent());
}

#[test]
fn a_session_that_is_dropped_is_gone_with_its_backlog_connected_or_not() {
    let rig = Rig::new();
    rig.subscriber(v3("away").persistent(), "a", 1).disconnect();
    let online = [v3("here").persistent(), v3("clean")].map(|login| rig.subscriber(login, "b", 1));
    rig.publish(qos1("a", "waiting"));
    for client_id in ["away", "here", "clean"] {
        assert!(admin(&rig, |admin| admin.drop_session(client_id)).is_some());
        assert_eq!(admin(&rig, |admin| admin.drop_session(client_id)), None);
    }
    online.iter().for_each(|client| client.expect_closed());
    rig.crash();
    rig.advance(secs(60));
    assert_eq!(rig.stats().clients_total, 0);
    assert!(!rig.store().holds("waiting"));
}

#[test]
fn storage_is_shown_as_it_was_measured() {
    let rig = Rig::new();
    let storage = || {
        let own = admin(&rig, |admin| admin.storage())?;
        Some((own.used_bytes, own.room_bytes, own.used_percent, own.is_full))
    };
    assert_eq!(storage(), None);
    rig.measure(300, 700);
    assert_eq!(storage(), Some((300, 700, 30, false)));
    rig.measure(1000, 0);
    assert_eq!(storage(), Some((1000, 0, 100, true)));
}
