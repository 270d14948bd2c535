//! A store of format 1, which every later release must open. Never change its files: for a new
//! format or a new kind of record, add another folder beside it.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use broker_core::access::Login;
use broker_core::dispatch::{Answer, Letters};
use mqtt_codec::Topic;
use serde_json::Value;

use super::driver::Driver;
use super::wire::{self, PUBREL, Packet};
use super::{VERIFY, dump, history, read_files, survivors, unpack};
use crate::process::Folder;

const KINDS: &str = "clock completed dead_letter dead_letter_list dispatcher dispatcher_ended \
    far_session group group_ended group_handover imported marks message presence progress \
    published receipt_held receipt_released released retained retention session_ended \
    session_opened subscribed topic_queue topic_queue_ended unsubscribed will will_cleared will_due";

fn path() -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/server/store/format-1"].iter().collect()
}

fn copy() -> Folder {
    unpack(&read_files(&path()))
}

/// What a session is sent after its CONNACK, before it leaves again.
fn resume(driver: &mut Driver, client_id: &str) -> Vec<Packet> {
    let id = driver.connect(&[]);
    let mut replies = driver.send(id, &wire::resume(client_id));
    assert_eq!(replies.remove(0), Packet(0x20, vec![1, 0]), "{client_id}");
    driver.hang_up(id);
    replies
}

#[test]
fn every_kind_of_record_in_it_can_be_read() {
    let folder = copy();
    assert!(!folder.run(VERIFY).succeeded().stdout.contains("rebuilt"));
    let lines = dump(&folder);
    let kinds = lines.iter().map(|line| line["record"]["kind"].as_str().unwrap());
    assert_eq!(BTreeSet::from_iter(kinds), KINDS.split(' ').collect());
    for origin in ["receipt", "will_of", "posted_at"] {
        assert!(lines.iter().any(|line| !line["record"][origin].is_null()), "{origin}");
    }
}

#[test]
fn its_sessions_backlogs_and_retained_messages_are_served() {
    assert_eq!(survivors::collect(&copy()).0, survivors::all());
}

#[test]
fn its_posts_dispatchers_and_dead_letters_are_there() {
    let folder = copy();
    let mut driver = Driver::open(&folder.path("data"), history::SEGMENT_BYTES);
    let names = BTreeSet::from_iter(driver.queues().dispatchers().into_iter().map(|own| own.name));
    assert!(names.iter().eq(["alarms", "orders", "retries"]), "{names:?}");
    assert_eq!(driver.queues().import_mark(Topic::new("legacy").unwrap()), Some(history::MARK));

    for (list, causes) in [
        (Letters::Dispatcher("orders"), &["out of stock"][..]),
        (Letters::Dispatcher("$bridge/shore"), &["turned away"]),
        (Letters::Queue("filed"), &["out of stock", "not now"]),
    ] {
        let page = driver.queues().read_letters(list, 0..u64::MAX, 10).run(&driver.store).unwrap();
        assert_eq!(Vec::from_iter(page.letters().map(|letter| letter.cause)), causes);
    }
    for (name, pattern, payload) in [
        ("orders", "order.*", "waiting"),
        ("retries", "retry", "replayed"),
        ("new", "legacy", "old"),
    ] {
        let dispatcher = history::register(&mut driver, name, pattern);
        assert_eq!(history::answer(&mut driver, dispatcher, Answer::Ack), payload.as_bytes());
    }
}

/// Format 1 has no record of a dead-letter queue's name.
#[test]
fn its_dead_letter_queue_is_found_without_a_name_and_gets_one_when_it_next_runs() {
    let folder = copy();
    let mut driver = Driver::open(&folder.path("data"), history::SEGMENT_BYTES);
    let [queue] = &driver.queues().letter_queues()[..] else { panic!("not one queue") };
    assert!(queue.name.starts_with("unnamed:") && queue.dead_letters == 2, "{queue:?}");
    let read = driver.queues().read_letters(Letters::Queue(&queue.name), 0..u64::MAX, 10);
    assert_eq!(read.run(&driver.store).unwrap().letters().count(), 2);

    driver.queues().register_letter_queue("filed");
    driver.stop();
    let mut driver = Driver::open(&folder.path("data"), history::SEGMENT_BYTES);
    let [queue] = &driver.queues().letter_queues()[..] else { panic!("not one queue") };
    assert_eq!((&*queue.name, queue.dead_letters), ("filed", 2));
}

/// Clients and consumers know a repeat by these, so an upgrade must not change them.
#[test]
fn what_was_under_way_comes_again_with_the_same_packet_ids_and_idempotency_key() {
    let folder = copy();
    let mut driver = Driver::open(&folder.path("data"), history::SEGMENT_BYTES);
    let resent = resume(&mut driver, "holder");
    assert_eq!(resent[0], Packet(PUBREL, vec![0, 2]));
    assert_eq!(resent[1].delivery(), (3, history::IN_FLIGHT.into()));

    let orders = history::register(&mut driver, "orders", "order.*");
    let turn = driver.queues().poll_lease(orders).unwrap().read(&driver.store).unwrap();
    assert_eq!(turn.dispatch().unwrap().idempotency_key, "0000000000000007-31-d73ca391");
}

#[test]
fn its_shared_group_has_its_backlog_and_its_delayed_will_falls_due() {
    let folder = copy();
    let mut driver = Driver::open(&folder.path("data"), history::SEGMENT_BYTES);
    let payloads =
        |packets: Vec<Packet>| Vec::from_iter(packets.iter().map(|own| own.delivery().1));
    assert_eq!(payloads(resume(&mut driver, "deckhand")), [history::CHORE]);
    assert_eq!(payloads(resume(&mut driver, "watcher")), ["gone"]);
    driver.pass(Duration::from_secs(200));
    assert_eq!(payloads(resume(&mut driver, "watcher")), ["gone", "gone"]);
}

#[test]
fn its_sessions_go_to_their_owners_alone_and_its_bridge_gets_what_it_kept() {
    let folder = copy();
    let mut driver = Driver::open(&folder.path("data"), history::SEGMENT_BYTES);
    let mut payloads = Vec::new();
    for (login, client_id) in history::owners() {
        let mut replies = |login| {
            let id = driver.log_in(login, &[]);
            driver.send(id, &wire::resume(&client_id))
        };
        assert_ne!(replies(Login::User("bob".into()))[0].1[1], 0, "{client_id}");
        let replies = replies(login);
        assert_eq!(replies[0], Packet(0x20, vec![1, 0]), "{client_id}");
        payloads.extend(replies[1..].iter().map(|packet| packet.delivery().1));
    }
    assert_eq!(payloads, [history::RAISED]);
    assert_eq!(driver.queues().bridge("shore").far_session(), history::far_session());
    let is_bridges_letter = |line: &Value| {
        line["record"]["kind"] == "dead_letter" && line["record"]["properties"].is_array()
    };
    assert!(dump(&copy()).iter().any(is_bridges_letter));
}

#[test]
#[ignore = "makes the fixture, if its folder is not there"]
fn generate() {
    fs::create_dir(path()).unwrap();
    history::files().iter().for_each(|(name, bytes)| fs::write(path().join(name), bytes).unwrap());
}
