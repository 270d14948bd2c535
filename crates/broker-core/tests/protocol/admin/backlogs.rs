//! The size, age and trend of backlogs.

use std::collections::BTreeSet;
use std::time::Duration;

use broker_core::access::{self, BridgeOptions};
use broker_core::admin::{Backlog, Backlogs, ReaderName};
use broker_core::dispatch::{DispatcherSettings, Pattern};

use super::{admin, topic};
use crate::harness::*;

const DAY: Duration = secs(86_400);

/// Looks, and gives the broker a second to count.
pub(super) fn look(rig: &Rig) -> Backlogs {
    admin(rig, |admin| admin.backlogs());
    rig.advance(millis(1100));
    admin(rig, |admin| admin.backlogs())
}

pub(super) fn backlog_of(rig: &Rig, client_id: &str) -> Backlog {
    admin(rig, |admin| admin.session(client_id)).unwrap().backlog
}

fn age_of(rig: &Rig, client_id: &str) -> Duration {
    look(rig);
    backlog_of(rig, client_id).oldest_age.unwrap()
}

#[test]
fn every_kind_of_reader_is_sized_and_ranked() {
    let rig = Rig::new();
    rig.subscriber(v3("away").persistent(), "a", 1).disconnect();
    rig.subscriber(v3("member").persistent(), "$share/g/b", 1).disconnect();
    let _live = rig.subscriber(v3("live").persistent(), "quiet", 1);
    let mut settings = DispatcherSettings::new("orders");
    settings.patterns = vec![Pattern::new("order.*")];
    rig.queues(|queues| queues.register(settings, 1)).unwrap();
    let counts = [("a", 30), ("b", 40), ("order.new", 20), ("order.paid", 10)];
    rig.publish_all(
        counts.iter().flat_map(|&(name, count)| vec![qos1(name, "m".repeat(1000)); count]),
    );

    assert!(!admin(&rig, |admin| admin.are_backlogs_current()));
    let Backlogs { total, readers, largest, .. } = look(&rig);
    assert!(admin(&rig, |admin| admin.are_backlogs_current()));
    assert_eq!((total.messages, readers, total.oldest_age), (100, 4, Some(millis(1100))));
    assert!((100_000..105_000).contains(&total.bytes), "{total:?}");
    let orders =
        |name| ReaderName::Dispatcher { name: "orders".into(), topic: Some(topic(name).to_buf()) };
    let expected = [
        (ReaderName::Group("$share/g/b".parse().unwrap()), 40),
        (ReaderName::Session("away".into(), None), 30),
        (orders("order.new"), 20),
        (orders("order.paid"), 10),
    ];
    assert_eq!(Vec::from_iter(largest.into_iter().map(|(who, own)| (who, own.messages))), expected);
    assert_eq!(admin(&rig, |admin| admin.dispatcher_backlog("orders")).messages, 30);
    let group = &admin(&rig, |admin| admin.groups(0, 10)).items[0];
    assert_eq!((group.members_connected, group.backlog.messages), (0, 40));
    assert_eq!(backlog_of(&rig, "live"), Backlog::default());
}

#[test]
fn what_is_in_flight_is_told_apart_and_sets_the_age() {
    let rig = Rig::new();
    let slow = rig.subscriber(v5("slow").with(receive_maximum(2)).persistent(), "a", 1);
    rig.publish_all(numbered("a", 1, 0..2));
    rig.advance(secs(100));
    rig.publish_all(numbered("a", 1, 2..7));
    look(&rig);
    let seen = || {
        let own = backlog_of(&rig, "slow");
        (own.messages, own.in_flight, own.oldest_age.map(|age| age.as_secs()))
    };
    assert_eq!(seen(), (5, 2, Some(101)));
    slow.acknowledge(&slow.messages());
    assert_eq!(seen(), (3, 2, Some(1)));
    slow.drain();
    assert_eq!(seen(), (0, 0, None));
}

#[test]
fn a_reader_that_drains_while_it_is_counted_or_cut_is_still_right() {
    for (cap_bytes, left) in [(None, 96), (Some(10 * 1020), 10)] {
        let rig = Rig::with(|settings| settings.max_backlog_bytes = cap_bytes);
        let slow = rig.subscriber(v5("slow").with(receive_maximum(1)), "a", 1);
        rig.publish_all(vec![qos1("a", "m".repeat(1000)); 100]);
        rig.hold_fetches();
        look(&rig);
        // It takes a message during each of the three reads: for its head, to count and to cut.
        for _ in 0..3 {
            slow.acknowledge(&slow.messages());
            rig.fetch();
        }
        rig.release_fetches();
        assert_eq!(backlog_of(&rig, "slow").messages, left);
        assert_eq!(3 + slow.drain().len() as u64 + rig.stats().drops.backlog_cut, 100);
    }
}

#[test]
fn sizes_and_cuts_are_those_of_a_plain_count_whatever_the_filters_and_places() {
    const FILTERS: [&str; 6] = ["#", "a/#", "+/x", "a/x", "b/x", "b/y"];
    const TOPICS: [&str; 5] = ["a/x", "a/y", "b/x", "b/y", "c"];
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        // A record takes up to 50 bytes more than its payload, so the cap is 20 messages.
        let cap = (seed % 2 == 1).then_some(20);
        let rig = Rig::with(|settings| settings.max_backlog_bytes = cap.map(|_| 20 * 2100));
        let mut sessions: Vec<(BTreeSet<&str>, Vec<String>)> = Vec::new();
        for number in 0..300 {
            if rng.u8(..8) == 0 {
                let client = rig.connect(v3(&sessions.len().to_string()).persistent());
                let filters = BTreeSet::from_iter((0..3).filter_map(|_| rng.choice(FILTERS)));
                filters.iter().for_each(|filter| client.subscribe(filter, 1));
                client.disconnect();
                sessions.push((filters, Vec::new()));
            }
            let (name, payload) = (rng.choice(TOPICS).unwrap(), format!("{number:2020}"));
            rig.publish(qos1(name, &payload));
            for (filters, owed) in &mut sessions {
                let matches =
                    |own: &&str| mqtt_codec::Filter::new(own).unwrap().matches(topic(name));
                owed.extend(filters.iter().any(matches).then(|| payload.clone()));
            }
            if rng.u8(..100) == 0 {
                look(&rig);
            }
        }
        look(&rig);
        for (id, (_, owed)) in sessions.iter().enumerate() {
            let kept = &owed[cap.map_or(0, |cap| owed.len().saturating_sub(cap))..];
            assert_eq!(
                backlog_of(&rig, &id.to_string()).messages,
                kept.len() as u64,
                "seed {seed}"
            );
            assert!(
                rig.resume(v3(&id.to_string()).persistent()).drain_payloads() == kept,
                "seed {seed}"
            );
        }
    }
}

#[test]
fn a_backlog_is_growing_while_more_comes_than_goes() {
    let rig = Rig::new();
    let slow = rig.subscriber(v5("slow").with(receive_maximum(5)), "a", 1);
    rig.publish_all(numbered("a", 1, 0..1000));
    let is_growing_after = |seconds, published, is_taking| {
        for _ in 0..seconds {
            rig.publish_all(numbered("a", 1, 0..published));
            if is_taking {
                slow.acknowledge(&slow.messages());
            }
            look(&rig);
        }
        let is_growing = backlog_of(&rig, "slow").is_growing;
        assert_eq!(admin(&rig, |admin| admin.backlogs()).total.is_growing, is_growing);
        is_growing
    };
    assert!(!is_growing_after(1, 0, false), "being counted is not growing");
    assert!(is_growing_after(1, 1, false));
    assert!(!is_growing_after(60, 0, false));
    assert!(is_growing_after(40, 6, true));
    assert!(!is_growing_after(40, 4, true));
}

#[test]
fn the_age_is_that_of_the_message_and_not_of_the_absence() {
    let rig = Rig::new();
    rig.subscriber(v3("away").persistent(), "a", 1).disconnect();
    rig.advance(DAY);
    rig.publish(qos1("a", "first"));
    rig.advance(secs(60));
    rig.publish(qos1("a", "second"));
    assert_eq!(age_of(&rig, "away").as_secs(), 61);
}

#[test]
fn ages_are_right_after_weeks_of_traffic_snapshots_crashes_and_downtime() {
    let rig = Rig::with_snapshots();
    let mut elapsed = Duration::ZERO;
    let mut published_at = Vec::new();
    for day in 0..20 {
        let name = day.to_string();
        rig.subscriber(v3(&name).persistent(), &name, 1).disconnect();
        rig.publish(qos1(&name, "waiting"));
        published_at.push(elapsed);
        for _ in 0..144 {
            rig.advance(secs(600));
            rig.publish(qos1("other", "traffic").retained());
        }
        rig.force_snapshot();
        let downtime = DAY * (day % 3);
        rig.crash_for(downtime);
        elapsed += DAY + downtime;
    }
    look(&rig);
    for (day, at) in published_at.into_iter().enumerate() {
        let (age, told) = (elapsed - at, backlog_of(&rig, &day.to_string()).oldest_age.unwrap());
        assert!((age..age + age / 50).contains(&told), "day {day}: {told:?} for {age:?}");
    }
}

#[test]
fn a_crash_makes_an_age_ten_seconds_too_high_at_most() {
    let rig = Rig::new();
    for second in 0..30 {
        let name = second.to_string();
        rig.subscriber(v3(&name).persistent(), &name, 1).disconnect();
        rig.publish(qos1(&name, "waiting"));
        rig.advance(secs(1));
    }
    rig.crash();
    look(&rig);
    for second in 0..30 {
        let told = backlog_of(&rig, &second.to_string()).oldest_age.unwrap().as_secs();
        assert!((31 - second..41 - second).contains(&told), "second {second}: {told}");
    }
}

#[test]
fn qos_0_that_waits_for_a_bridge_is_no_part_of_another_backlog_on_the_same_filter() {
    let rig = Rig::new();
    let login = v5("$bridge/shore").persistent();
    let bridge = rig.dial_as(access::Login::Bridge(BridgeOptions::new(10)), login).accepted();
    bridge.subscribe("a", 1);
    bridge.disconnect();
    let slow = rig.subscriber(v5("slow").with(receive_maximum(1)), "a", 1);
    rig.publish_all((0..10).flat_map(|number| [qos0("a", number), qos1("a", number)]));
    look(&rig);
    assert_eq!(backlog_of(&rig, "$bridge/shore").messages, 20);
    assert_eq!(backlog_of(&rig, "slow").messages, 9);
    slow.acknowledge(&slow.messages());
    assert_eq!(backlog_of(&rig, "slow").messages, 8);
}
