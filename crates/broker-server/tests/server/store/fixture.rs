//! A store of each format version, which every later release must open. Never change their files:
//! for a new format or a new kind of record, add another folder beside them.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use broker_core::access::Login;
use broker_core::dispatch::{Answer, FORBIDDEN, Letters};
use mqtt_codec::Topic;
use serde_json::Value;

use super::driver::Driver;
use super::wire::{self, PUBREL, Packet};
use super::{VERIFY, dump, history, read_files, survivors, unpack};
use crate::process::{Folder, LOOPBACK};
use crate::{old_names, packets};

const KINDS: &str = "clock completed dead_letter dead_letter_list dispatcher dispatcher_ended \
    far_session group group_ended group_handover imported marks message presence progress \
    published receipt_held receipt_released released retained retention session_ended \
    session_opened subscribed topic_queue topic_queue_ended unsubscribed will will_cleared will_due";

const KINDS_SINCE_2: &str = "bridge_markers bridge_prefixes dead_letter_queue forbidden_listed \
    forbidden_removed narrowed text_checked";
const NEWEST: u32 = 2;

fn path(version: u32) -> PathBuf {
    let name = format!("tests/server/store/format-{version}");
    [env!("CARGO_MANIFEST_DIR"), &name].iter().collect()
}

fn copy(version: u32) -> Folder {
    unpack(&read_files(&path(version)))
}

/// Runs `test` on a copy of each version's store.
fn on_each(test: impl Fn(u32, Folder)) {
    (1..=NEWEST).for_each(|version| test(version, copy(version)));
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
    on_each(|version, folder| {
        assert!(!folder.run(VERIFY).succeeded().stdout.contains("rebuilt"));
        let lines = dump(&folder);
        let kinds = lines.iter().map(|line| line["record"]["kind"].as_str().unwrap());
        let newer = KINDS_SINCE_2.split(' ').filter(|_| version >= 2);
        assert_eq!(BTreeSet::from_iter(kinds), KINDS.split(' ').chain(newer).collect());
        for origin in
            ["receipt", "posted_at"].into_iter().chain((version == 1).then_some("will_of"))
        {
            assert!(lines.iter().any(|line| !line["record"][origin].is_null()), "{origin}");
        }
    });
}

#[test]
fn its_sessions_backlogs_and_retained_messages_are_served() {
    on_each(|_, folder| {
        assert_eq!(survivors::collect(&folder).0, survivors::all());
    });
}

#[test]
fn its_posts_dispatchers_and_dead_letters_are_there() {
    on_each(|_, folder| {
        let mut driver = Driver::open(&folder.path("data"), history::SEGMENT_BYTES);
        let names = BTreeSet::from_iter(
            driver.queues().dispatchers().into_iter().map(|dispatcher| dispatcher.name),
        );
        assert!(names.iter().eq(["alarms", "orders", "retries"]), "{names:?}");
        assert_eq!(driver.queues().import_mark(Topic::new("legacy").unwrap()), Some(history::MARK));

        for (list, causes) in [
            (Letters::Dispatcher("orders"), &["out of stock"][..]),
            (Letters::Dispatcher("$bridge/shore"), &["turned away"]),
            (Letters::Queue("filed"), &["out of stock", "not now"]),
        ] {
            let page =
                driver.queues().read_letters(list, 0..u64::MAX, 10).run(&driver.store).unwrap();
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
    });
}

/// Format 1 has no record of a dead-letter queue's name.
#[test]
fn its_dead_letter_queue_is_found_without_a_name_and_gets_one_when_it_next_runs() {
    let folder = copy(1);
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
    on_each(|version, folder| {
        let mut driver = Driver::open(&folder.path("data"), history::SEGMENT_BYTES);
        let resent = resume(&mut driver, "holder");
        assert_eq!(resent[0], Packet(PUBREL, vec![0, 2]));
        assert_eq!(resent[1].delivery(), (3, history::IN_FLIGHT.into()));

        let orders = history::register(&mut driver, "orders", "order.*");
        let turn = driver.queues().poll_lease(orders).unwrap().read(&driver.store).unwrap();
        let key =
            ["0000000000000007-31-d73ca391", "0000000000000007-32-d73ca391"][version as usize - 1];
        assert_eq!(turn.dispatch().unwrap().idempotency_key, key);
    });
}

#[test]
fn its_shared_group_has_its_backlog_and_its_delayed_will_falls_due() {
    on_each(|_, folder| {
        let mut driver = Driver::open(&folder.path("data"), history::SEGMENT_BYTES);
        let payloads =
            |packets: Vec<Packet>| Vec::from_iter(packets.iter().map(|packet| packet.delivery().1));
        assert_eq!(payloads(resume(&mut driver, "deckhand")), [history::CHORE]);
        assert_eq!(payloads(resume(&mut driver, "watcher")), ["gone"]);
        driver.pass(Duration::from_secs(200));
        assert_eq!(payloads(resume(&mut driver, "watcher")), ["gone", "gone"]);
    });
}

#[test]
fn its_sessions_go_to_their_owners_alone_and_its_bridge_gets_what_it_kept() {
    on_each(|version, folder| {
        let mut driver = Driver::open(&folder.path("data"), history::SEGMENT_BYTES);
        let mut payloads = Vec::new();
        for (login, client_id) in history::owners() {
            let mut replies = |login| {
                let id = driver.log_in(login, &[]);
                driver.send(id, &wire::resume(&client_id))
            };
            let [Packet(0x20, connack)] = &replies(Login::User("bob".into()))[..] else {
                panic!("{client_id}")
            };
            assert_eq!(connack[0], 0, "another user has resumed {client_id}");
            let replies = replies(login);
            assert_eq!(replies[0], Packet(0x20, vec![1, 0]), "{client_id}");
            payloads.extend(replies[1..].iter().map(|packet| packet.delivery().1));
        }
        assert_eq!(payloads, [history::RAISED]);
        assert_eq!(driver.queues().bridge("shore").remote_session(), history::remote_session());
        let is_bridges_letter = |line: &Value| {
            line["record"]["kind"] == "dead_letter" && line["record"]["properties"].is_array()
        };
        assert!(dump(&copy(version)).iter().any(is_bridges_letter));
    });
}

#[test]
fn format_2_keeps_narrowed_subscriptions_forbidden_publishes_and_a_bridges_markers() {
    let folder = copy(2);
    let mut driver = Driver::open(&folder.path("data"), history::SEGMENT_BYTES);
    let carol = driver.log_in(Login::User("carol".into()), &[]);
    let replies = driver.send(carol, &wire::resume("narrow"));
    assert_eq!(Vec::from_iter(replies[1..].iter().map(|packet| packet.delivery().1)), ["hers"]);

    let read = driver.queues().read_letters(Letters::Dispatcher(FORBIDDEN), 0..u64::MAX, 10);
    let page = read.run(&driver.store).unwrap();
    assert_eq!(Vec::from_iter(page.letters().map(|letter| letter.payload)), [b"kept"]);
    let mut queues = driver.queues();
    let bridge = queues.bridge("shore");
    assert_eq!((bridge.markers(), bridge.prefixes()), history::bridge_state());
}

/// Format 1 stored text that is now refused on its way in.
#[test]
fn each_start_names_a_retained_topic_that_clients_reject_until_it_is_cleared() {
    let folder = copy(1);
    old_names::store(&folder, &["plant/a\r"]);
    for _ in 0..2 {
        let mut broker = folder.start(LOOPBACK);
        let line = broker.stderr.wait_for("a retained message has text that is now refused");
        assert!(line.contains(r#""plant/a\r""#), "{line}");
        broker.stop();
    }
    let is_checked = || dump(&folder).iter().any(|line| line["record"]["kind"] == "text_checked");
    assert!(!is_checked());

    let mut driver = Driver::open(&folder.path("data"), history::SEGMENT_BYTES);
    driver.connect(&[packets::connect("c"), packets::retain("plant/a\r", b"")].concat());
    driver.stop();
    let mut driver = Driver::open(&folder.path("data"), history::SEGMENT_BYTES);
    driver.pass(Duration::ZERO);
    driver.stop();
    assert!(is_checked());
}

#[test]
#[ignore = "makes the newest fixture, if its folder is not there"]
fn generate() {
    let path = path(NEWEST);
    fs::create_dir(&path).unwrap();
    history::files().iter().for_each(|(name, bytes)| fs::write(path.join(name), bytes).unwrap());
}
