//! A store of format 1, which every later release must open. Never change its files: for a new
//! format or a new kind of record, add another folder beside it.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use broker_core::access::Login;
use broker_core::dispatch::{Answer, Letters};
use mqtt_codec::Topic;
use serde_json::Value;

use super::driver::Driver;
use super::wire::{self, Packet};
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
    assert!(names.iter().eq(["alarms", "orders"]), "{names:?}");
    assert_eq!(driver.queues().import_mark(Topic::new("legacy").unwrap()), Some(history::MARK));

    let read = driver.queues().read_letters(Letters::Dispatcher("orders"), 0..u64::MAX, 10);
    let letters = Vec::from_iter(read.run(&driver.store).unwrap().letters());
    assert!(matches!(&letters[..], [only] if only.cause.contains("out of stock")), "{letters:?}");
    for (name, pattern, payload) in [("orders", "order.*", "waiting"), ("new", "legacy", "old")] {
        let dispatcher = history::register(&mut driver, name, pattern);
        assert_eq!(history::answer(&mut driver, dispatcher, Answer::Ack), payload.as_bytes());
    }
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
    assert_eq!(driver.queues().count_letters(Letters::Dispatcher("$bridge/shore")), 1);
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
