//! A second store of format version 2, with the records of histories, lanes and sinks. Every later
//! release must open it, so never change its files.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use broker_core::access::{BridgeOptions, Login, Scope};
use broker_core::admin::{BacklogOf, HistoryQuery, Waiting};
use broker_core::dispatch::{
    Answer, Commit, Intake, Letters, SKIPPED, Usage, bridge_client_id, lane_id,
};
use broker_core::{History, Position};
use mqtt_codec::{Filter, QoS};

use super::driver::Driver;
use super::history::{SEGMENT_BYTES, answer, register};
use super::wire::{self, PUBACK, frame, publish, text};
use super::{VERIFY, dump, read_files, unpack};
use crate::process::Folder;

const KINDS: &str = "bridge_ceded bridge_usage calendar detour histories latest provenance \
    rewinding site";

const GROUP: &str = "$share/crew/ship/#";
const REPLAY: &str = "$replay/earliest/ship/#";
const COMMIT: Commit = Commit { writer: 3, number: 4, messages: 5, lowest: 6 };

fn path() -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/server/store/format-2-history"].iter().collect()
}

fn open() -> (Folder, Driver) {
    let folder = unpack(&read_files(&path()));
    let driver = Driver::open(&folder.path("data"), SEGMENT_BYTES);
    (folder, driver)
}

fn usage() -> Vec<Usage> {
    vec![Usage { link: "satellite".into(), period_end_secs: 1 << 31, bytes: 1234 }]
}

fn backlog(driver: &mut Driver, of: BacklogOf<'_>) -> Vec<Waiting> {
    let read = driver.admin().read_backlog(of, 0, 100).unwrap();
    read.run(&driver.store).unwrap().items
}

fn payloads(driver: &mut Driver, of: BacklogOf<'_>) -> Vec<String> {
    let waiting = backlog(driver, of).into_iter();
    waiting.map(|found| String::from_utf8(found.message.payload).unwrap()).collect()
}

fn group() -> BacklogOf<'static> {
    BacklogOf::Group(Filter::new(GROUP).unwrap())
}

/// Connects the lane `position` of the bridge `shore`, which keeps one message of each topic.
fn open_lane(driver: &mut Driver, window: u16) -> broker_core::ConnectionId {
    let name = lane_id("shore", "position");
    let login = Login::Bridge(BridgeOptions::new(0));
    let lane = driver.log_in(login, &wire::resume(&bridge_client_id(&name)));
    let intake = Intake {
        name: name.clone(),
        scopes: vec![Scope::new("position".parse().unwrap(), Vec::new())],
        qos: QoS::AtLeastOnce,
        latest_only: Some(Duration::ZERO),
        has_siblings: true,
    };
    driver.queues().set_intakes(&[intake]).unwrap();
    driver.queues().bridge(&name).set_window(window);
    lane
}

fn live(dir: &Path) {
    let mut driver = Driver::open(dir, SEGMENT_BYTES);
    driver.set_clock(Duration::from_secs(1_800_000_000));
    driver.broker.set_history(vec![History::new(["ship/#".parse().unwrap()])]);
    let sender = driver.log_in(Login::User("ann".into()), &wire::resume("sensor"));
    driver.send(sender, &frame(0x30, &[text("ship/log"), "first".into()].concat()));
    driver.pass(Duration::from_secs(1));
    driver.send(sender, &publish("ship/log", 1, 1, "second"));
    for (client_id, filter) in [("replaying", REPLAY), ("member", GROUP), ("away", "ship/#")] {
        let id = driver.subscribe(client_id, filter, 1);
        driver.hang_up(id);
    }
    let orders = register(&mut driver, "orders", "ship/*");
    driver.queues().exactly_once("orders").unwrap().name_epoch(9);
    driver.queues().exactly_once("orders").unwrap().confirm(COMMIT);
    for payload in ["refused", "last"] {
        driver.send(sender, &publish("ship/log", 1, 1, payload));
    }
    answer(&mut driver, orders, Answer::Nack("no".into()));
    for of in [group(), BacklogOf::Dispatcher("orders", None)] {
        driver.admin().rewind(of, Position::Earliest).unwrap();
    }
    let away = BacklogOf::Session("away".into());
    let skipped = backlog(&mut driver, away).remove(0);
    driver.admin().skip(away, &skipped).unwrap();

    open_lane(&mut driver, 0);
    for payload in ["replaced", "newest"] {
        driver.send(sender, &publish("position", 1, 1, payload));
    }
    driver.queues().bridge("shore").set_usage(&usage());
    driver.queues().bridge("shore").set_ceded(&["orders/urgent".parse().unwrap()]);
    driver.send(sender, &frame(0x30, &[text("$bridge/report"), "{}".into()].concat()));
    driver.pass(Duration::from_secs(1));
    driver.stop();
}

#[test]
fn its_records_can_be_read() {
    let folder = unpack(&read_files(&path()));
    folder.run(VERIFY).succeeded();
    let lines = dump(&folder);
    let kinds =
        BTreeSet::from_iter(lines.iter().filter_map(|line| line["record"]["kind"].as_str()));
    assert!(KINDS.split(' ').all(|kind| kinds.contains(kind)), "{kinds:?}");
}

#[test]
fn its_history_has_every_message_with_its_time_and_sender() {
    let (_folder, mut driver) = open();
    let read = driver.admin().read_history(&HistoryQuery::new("ship/log".parse().unwrap()));
    let lines =
        Vec::from_iter(read.run(&driver.store).unwrap().messages.iter().map(|one| one.to_json()));
    let first =
        r#""time":"2027-01-15T08:00:00.000Z","topic":"ship/log","client_id":"sensor","user":"ann""#;
    assert!(lines.len() == 4 && lines[0].contains(first), "{lines:?}");
}

#[test]
fn its_replay_rewinds_and_skip_go_on() {
    let (_folder, mut driver) = open();
    let all = ["first", "second", "refused", "last"];
    for of in
        [BacklogOf::Session("replaying".into()), group(), BacklogOf::Dispatcher("orders", None)]
    {
        assert_eq!(payloads(&mut driver, of), all, "{of:?}");
    }
    assert_eq!(payloads(&mut driver, BacklogOf::Session("away".into())), ["last"]);
    for owner in [SKIPPED, "orders"] {
        let read = driver.queues().read_letters(Letters::Dispatcher(owner), 0..u64::MAX, 10);
        let page = read.run(&driver.store).unwrap();
        assert_eq!(Vec::from_iter(page.letters().map(|letter| letter.payload)), [b"refused"]);
    }

    let id = driver.connect(&[]);
    let resent = driver.send(id, &wire::resume("replaying")).split_off(1);
    driver.send(id, &wire::answer(PUBACK, &resent));
    assert_eq!(driver.send(id, &wire::subscribe(REPLAY, 1)).len(), 1, "the replay began again");
}

#[test]
fn its_lane_budget_site_and_commits_are_there() {
    let (_folder, mut driver) = open();
    let lane = open_lane(&mut driver, 8);
    let sent = driver.send(lane, &[]);
    assert_eq!(Vec::from_iter(sent.iter().map(|packet| packet.delivery().1)), ["newest"]);
    assert_eq!(driver.queues().bridge("shore").usage(), usage());
    assert_eq!(driver.queues().bridge("shore").ceded()[0].as_str(), "orders/urgent");
    assert_eq!(driver.queues().sites()[0].report, b"{}");

    driver.queues().exactly_once("orders").unwrap().name_epoch(10);
    let provenance = driver.queues().exactly_once("orders").unwrap().provenance().unwrap();
    assert_eq!(provenance.commits().last(), Some(&COMMIT));
}

#[test]
#[ignore = "makes the fixture, if its folder is not there"]
fn generate() {
    let dir = tempfile::tempdir().unwrap();
    live(dir.path());
    fs::create_dir(path()).unwrap();
    for (name, bytes) in read_files(dir.path()) {
        if !["lock", "reserve"].contains(&name.as_str()) {
            fs::write(path().join(name), bytes).unwrap();
        }
    }
}
