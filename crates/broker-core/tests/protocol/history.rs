//! Histories: what they keep, replays to clients, queries, rewinds and skips.

pub(crate) mod backlogs;
mod clock;
mod limits;
mod queries;
mod replay;

use std::time::SystemTime;

use broker_core::History;
use broker_core::admin::{self, Coverage, HistoryPage, HistoryQuery};

use crate::harness::*;

pub(crate) fn history(filters: &[&str]) -> History {
    History::new(filters.iter().map(|filter| filter.parse().unwrap()))
}

/// Sets the histories, as a reload would: for this run, and for the next.
pub(crate) fn configure(rig: &Rig, histories: Vec<History>) {
    rig.reload(|settings| settings.history = histories.clone());
    rig.broker(|broker, _| broker.set_history(histories));
}

/// `rig`, with a history of `ship/#`.
pub(crate) fn keeping(rig: Rig) -> Rig {
    configure(&rig, vec![history(&["ship/#"])]);
    rig
}

fn query(filter: &str, from: &str) -> HistoryQuery {
    let mut query = HistoryQuery::new(filter.parse().unwrap());
    query.from = from.parse().unwrap();
    query
}

fn page(rig: &Rig, query: &HistoryQuery) -> HistoryPage {
    let read = rig.broker(|broker, now| broker.admin(now).read_history(query));
    read.run(&*rig.store()).unwrap()
}

/// Every page of a query.
fn run(rig: &Rig, mut query: HistoryQuery) -> Vec<admin::Message> {
    let mut all = Vec::new();
    loop {
        let page = page(rig, &query);
        all.extend(page.messages);
        if page.is_last {
            return all;
        }
        query = page.rest;
    }
}

fn texts(messages: &[admin::Message]) -> Vec<String> {
    messages.iter().map(|message| String::from_utf8(message.payload.clone()).unwrap()).collect()
}

fn kept(rig: &Rig, filter: &str) -> Vec<String> {
    texts(&run(rig, query(filter, "earliest")))
}

fn coverage(rig: &Rig, filter: &str, from: &str) -> Coverage {
    page(rig, &query(filter, from)).coverage
}

/// The wall clock, this many milliseconds after a new rig's start.
fn after_start(ms: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + secs(1_800_000_000) + millis(ms)
}

#[test]
fn every_matching_message_is_kept_once_with_its_time_client_and_user() {
    let rig = Rig::new();
    configure(&rig, vec![history(&["ship/#", "ship/+"]), history(&["+/engine"])]);
    rig.subscriber(v3("away").persistent(), "ship/#", 1).disconnect();
    let sensor = rig.connect(v3("sensor").user("ann"));
    rig.advance(millis(1234));
    sensor.publish_all([
        qos0("ship/engine", "cold"),
        qos0("shore/x", "no"),
        qos2("ship/a", "warm"),
    ]);
    rig.crash();

    let found = run(&rig, query("#", "earliest"));
    assert_eq!(texts(&found), ["cold", "warm"]);
    for message in &found {
        let sender = (message.client_id.as_deref(), message.user.as_deref());
        assert_eq!(
            (message.time, sender),
            (Some(after_start(1234)), (Some("sensor"), Some("ann")))
        );
    }
    assert_eq!([rig.store().find("cold").len(), rig.store().find("warm").len()], [1, 1]);
    assert_eq!(rig.resume(v3("away").persistent()).drain_payloads(), ["warm"]);
}

#[test]
fn an_acknowledgement_waits_for_the_disk_though_only_a_history_wants_the_message() {
    let rig = keeping(Rig::new());
    let sensor = rig.connect(v5("sensor"));
    rig.hold_syncs();
    sensor.send(qos1("ship/a", "x"));
    sensor.expect_nothing();
    rig.sync();
    sensor.expect(PubAck(1, OK));
}

#[test]
fn a_history_outlasts_snapshots_and_restarts_on_real_files() {
    let rig = keeping(Rig::on_disk());
    for round in 0..6 {
        for number in round * 50..(round + 1) * 50 {
            rig.publish(qos0(["ship/a", "ship/b"][number % 2], number));
        }
        if round % 2 == 0 { rig.crash() } else { rig.restart() }
    }
    assert!(rig.store().snapshot_count() > 5);
    assert_eq!(kept(&rig, "ship/#"), numbers(0..300));
    assert_eq!(kept(&rig, "ship/b"), Vec::from_iter(numbers(1..300).into_iter().step_by(2)));
    let status = rig.broker(|broker, now| broker.admin(now).histories());
    assert_eq!(status[0].messages, 300);
}

#[test]
fn changing_or_removing_a_history_loses_nothing_that_it_has() {
    let rig = keeping(Rig::with_snapshots());
    rig.publish(qos0("ship/a", "first"));
    rig.advance(secs(10));
    configure(&rig, vec![history(&["#"])]);
    rig.publish(qos0("shore/a", "second"));
    rig.advance(secs(1));
    assert_eq!(coverage(&rig, "ship/#", "-11s"), Coverage::Whole);
    assert_eq!(coverage(&rig, "#", "-11s"), Coverage::Since(after_start(10_000)));

    configure(&rig, Vec::new());
    rig.publish(qos0("ship/a", "not kept"));
    rig.force_snapshot();
    rig.restart();
    assert_eq!(kept(&rig, "+/a"), ["first", "second"]);
    assert_eq!(coverage(&rig, "ship/#", "earliest"), Coverage::SomeTopics);
}

#[test]
fn splitting_or_reordering_tables_never_gives_messages_a_shorter_life() {
    let kept_for = |filters: &[&str], seconds| {
        let mut history = history(filters);
        history.keep = Some(secs(seconds));
        history
    };
    let (long, short) = (kept_for(&["ship/#"], 1000), kept_for(&["ship/#"], 1));
    for (before, after) in [
        (vec![kept_for(&["ship/#", "log"], 1000)], vec![kept_for(&["log"], 1), long.clone()]),
        (vec![kept_for(&["ship/#", "log"], 1000)], vec![kept_for(&["log"], 1)]),
        (vec![long.clone(), short.clone()], vec![short.clone(), long.clone()]),
    ] {
        let rig = Rig::new();
        configure(&rig, before);
        rig.publish(qos0("ship/a", "precious"));
        rig.advance(secs(10));
        configure(&rig, after);
        rig.advance(secs(10));
        assert_eq!(kept(&rig, "ship/a"), ["precious"]);
    }
}

#[test]
fn a_very_long_name_is_not_stored_whole_with_every_message_and_no_local_still_knows_it() {
    let rig = keeping(Rig::new());
    let [own, other] = ["a", "b"].map(|last| rig.connect(v5(&("x".repeat(60_000) + last))));
    own.publish(qos1("ship/a", "own"));
    other.publish(qos1("ship/a", "other"));
    let found = run(&rig, query("#", "earliest"));
    assert!(found.iter().all(|message| message.client_id.as_ref().unwrap().len() < 300));
    own.subscribe_with(filter("$replay/earliest/#", 1).no_local());
    assert_eq!(own.drain_payloads(), ["other"]);
}
