//! A history's limits, and how it gives way to the store.

use broker_core::admin::Coverage;

use super::*;

fn limited(limit: impl FnOnce(&mut History)) -> Rig {
    let (rig, mut ship) = (Rig::with_snapshots(), history(&["ship/#"]));
    limit(&mut ship);
    configure(&rig, vec![ship]);
    rig
}

fn kilobytes(topic: &str, range: std::ops::Range<usize>) -> impl Iterator<Item = Message> {
    range.map(move |number| qos1(topic, format!("{number:<1000}")))
}

fn kept_bytes(rig: &Rig) -> Vec<u64> {
    rig.broker(|broker, now| broker.admin(now).histories())
        .iter()
        .map(|status| status.bytes)
        .collect()
}

#[test]
fn a_message_is_kept_for_its_time_and_then_freed() {
    let rig = limited(|history| history.keep = Some(secs(100)));
    rig.publish(qos0("ship/a", "older"));
    rig.advance(secs(50));
    rig.publish(qos0("ship/a", "newer"));
    rig.advance(secs(50));
    assert_eq!(kept(&rig, "#"), ["older", "newer"]);
    rig.advance(secs(1));
    assert_eq!(kept(&rig, "ship/a"), ["newer"]);
    assert_eq!(coverage(&rig, "ship/a", "-1h"), Coverage::Since(after_start(1)));
    rig.force_snapshot();
    assert!(!rig.store().holds("older") && rig.store().holds("newer"));
}

#[test]
fn the_oldest_go_at_max_bytes_but_a_session_still_gets_them() {
    let rig = limited(|history| history.max_bytes = Some(100_000));
    rig.subscriber(v3("away").persistent(), "ship/#", 1).disconnect();
    rig.publish_all(kilobytes("ship/a", 0..500));
    rig.force_snapshot();
    rig.crash();
    rig.advance(millis(100));
    let left = kept(&rig, "ship/a");
    assert!((85..100).contains(&left.len()) && left.last().unwrap().starts_with("499"));
    assert_eq!(rig.resume(v3("away").persistent()).drain().len(), 500);
}

#[test]
fn the_largest_history_gives_way_first_and_all_are_gone_before_the_store_is_full() {
    let rig = Rig::with(|settings| settings.max_packet_bytes = 2000);
    configure(&rig, vec![history(&["ship/#"]), history(&["alarm"])]);
    rig.publish_all(kilobytes("alarm", 0..10).chain(kilobytes("ship/a", 0..700)));
    let before = kept_bytes(&rig);
    rig.measure(740_000, 260_000);
    assert_eq!(kept_bytes(&rig), before);

    rig.measure(850_000, 150_000);
    let after = kept_bytes(&rig);
    assert!((100_000..110_000).contains(&(before[0] - after[0])) && after[1] == before[1]);
    for _ in 0..20 {
        rig.advance(secs(20));
        rig.measure(930_000, 70_000);
    }
    assert_eq!(kept_bytes(&rig), [0, 0]);
    rig.publish(qos1("ship/a", "still acknowledged"));
}

#[test]
fn a_publisher_that_outruns_the_freeing_is_paused_and_not_refused() {
    let rig = keeping(Rig::with(|settings| settings.max_packet_bytes = 2000));
    rig.measure(0, 1_000_000);
    let sensor = rig.connect(v5("sensor"));
    let sent = kilobytes("ship/a", 0..1000).position(|message| {
        sensor.publish(message);
        sensor.is_paused()
    });
    assert!(sent.is_some_and(|count| count > 700), "{sent:?}");
    assert_eq!((rig.store().snapshot_count(), rig.stats().publishes_refused), (1, 0));
    rig.measure(750_000, 250_000);
    assert!(!sensor.is_paused());
}

#[test]
fn qos_0_that_finds_no_room_is_a_gap_that_queries_report() {
    let rig = keeping(Rig::new());
    rig.advance(secs(10));
    rig.measure(1_000_000, 0);
    rig.publish(qos0("ship/a", "missed"));
    assert_eq!(coverage(&rig, "ship/a", "-5s"), Coverage::Since(after_start(10_001)));
}

fn brief(filter: &str, keep_secs: u64) -> History {
    let mut brief = history(&[filter]);
    brief.keep = Some(secs(keep_secs));
    brief
}

#[test]
fn a_query_says_so_if_it_is_overtaken_between_pages_or_within_one() {
    for (is_newest_first, is_within_page) in [(false, false), (true, false), (false, true)] {
        let rig = Rig::with_snapshots();
        configure(&rig, vec![brief("ship/#", 100), history(&["alarm"])]);
        rig.publish_all(numbered("ship/a", 1, 0..4));
        let mut asked = query("ship/#", "-0s");
        (asked.is_newest_first, asked.limit) = (is_newest_first, 2);
        let first = page(&rig, &asked);
        assert_eq!((first.messages.len(), first.coverage), (2, Coverage::Whole));

        let plan = || rig.broker(|broker, now| broker.admin(now).read_history(&first.rest));
        let early = is_within_page.then(plan);
        rig.advance(secs(200));
        rig.force_snapshot();
        let second = early.unwrap_or_else(plan).run(&*rig.store()).unwrap();
        assert_eq!((second.messages.len(), second.coverage), (0, Coverage::Since(after_start(1))));
    }
}

#[test]
fn a_replay_is_told_of_a_gap_exactly_if_no_other_history_fills_it() {
    let cases = [
        // The longer history has all that the shorter gives up.
        (vec![brief("ship/#", 1000), brief("ship/#", 100)], 0),
        // The shorter had nothing left when the replay began.
        (vec![brief("ship/a", 100), brief("ship/b", 1)], 1),
    ];
    for (histories, gaps) in cases {
        let rig = Rig::new();
        configure(&rig, histories);
        rig.publish_all(numbered("ship/a", 1, 0..4).into_iter().chain([qos1("ship/b", 4)]));
        rig.advance(secs(10));
        let login = v5("reader").persistent().with(receive_maximum(1));
        let client = rig.subscriber(login, "$replay/earliest/ship/#", 1);
        let before = rig.stats().history_gaps;
        rig.advance(secs(200));
        assert_eq!(client.drain().len(), if gaps == 0 { 5 } else { 1 });
        assert_eq!(rig.stats().history_gaps - before, gaps);
    }
}
