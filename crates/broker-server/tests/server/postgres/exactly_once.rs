//! No row is lost or written twice, whatever happens to either side.

use std::collections::HashSet;

use rustix::process::Signal;
use serde_json::json;

use super::database::Database;
use super::proxy::{COMMIT, END_OF_COPY, Proxy};
use super::{NUMBERS, READINGS, writing_to};
use crate::cluster::Cluster;
use crate::fleet::{Load, drained, failing_with, message, publish, publish_all, status_when};
use crate::http::{Server, wait_until};
use crate::process::Folder;

const HISTORY: &str = "[[history]]\nfilters = ['ship/#']\nkeep = '1h'\n";

#[test]
#[ignore = "needs PostgreSQL"]
fn kills_of_either_side_under_load_lose_and_repeat_nothing() {
    let (mut database, folder) = (Database::with(READINGS), Folder::new());
    let (settings, mut acknowledged) = (writing_to(database.address(), NUMBERS), Vec::new());
    for round in 0..5 {
        let server = Server::start(&folder, &settings);
        let (load, first) = (Load::start(server.mqtt, round << 20), round << 20);
        let wait_for_rows = |database: &Database| {
            let highest = database.numbers().into_iter().max().unwrap_or(0).max(first);
            wait_until(|| database.numbers().into_iter().any(|number| number > highest));
        };
        wait_for_rows(&database);
        match round {
            1 => database.kill_backend(),
            3 => {
                database.crash();
                load.run_on();
                database.start();
            }
            _ => {}
        }
        wait_for_rows(&database);
        server.kill();
        acknowledged.extend(load.stop());
    }
    let status = drained(&mut Server::start(&folder, &settings));
    let written = HashSet::<u64>::from_iter(database.numbers());
    assert_eq!(acknowledged.iter().find(|number| !written.contains(number)), None);
    database.assert_rises_in_each_topic();
    assert_eq!([&status["dead_letters"], &status["lost_by_destination"]], [0, 0]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_commit_whose_answer_is_lost_is_not_repeated() {
    let (database, folder) = (Database::with(READINGS), Folder::new());
    let proxy = Proxy::new(database.address());
    let mut server = Server::start(&folder, &writing_to(proxy.address, NUMBERS));
    let catch = proxy.hold_at(COMMIT);
    publish(server.mqtt, 0..50);
    catch.wait().deliver_unanswered();
    assert!(drained(&mut server)["failures"] != 0);
    database.assert_has_once(0..50);
    // A transaction that is rolled back leaves a gap in the ids.
    assert_eq!(database.query("SELECT min(id) FROM readings"), "1");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_link_that_hangs_in_a_copy_is_noticed_and_its_session_ended() {
    let (database, folder) = (Database::with(READINGS), Folder::new());
    let proxy = Proxy::new(database.address());
    let settings = writing_to(proxy.address, &format!("{NUMBERS}\ntimeout = '3s'"));
    let mut server = Server::start(&folder, &settings);
    let catch = proxy.hold_at(END_OF_COPY);
    publish(server.mqtt, 0..50);
    let _held = catch.wait();
    server.process.stderr.wait_for("PostgreSQL has not answered in 3s");
    drained(&mut server);
    database.assert_has_once(0..50);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_former_leaders_late_commit_is_not_repeated_by_the_new_one() {
    let database = Database::with(READINGS);
    let proxy = Proxy::new(database.address());
    let mut cluster = Cluster::new(&writing_to(proxy.address, NUMBERS)).started();
    let [old, ..] = cluster.leader();
    let catch = proxy.hold_at(COMMIT);
    publish(cluster.node(old).mqtt, 0..50);
    let (held, old) = (catch.wait(), cluster.take(old));
    old.process.signal(Signal::STOP);

    let waiting = "SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted)";
    wait_until(|| database.query(waiting) == "t" || !database.numbers().is_empty());
    held.deliver_unanswered();
    old.process.signal(Signal::CONT);
    let [new, ..] = cluster.leader();
    publish(cluster.node(new).mqtt, 50..100);
    drained(cluster.node(new));
    database.assert_has_once(0..100);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_rewind_writes_each_row_once_more_even_across_a_kill() {
    let (database, folder) = (Database::with(READINGS), Folder::new());
    let proxy = Proxy::new(database.address());
    let settings = format!("{HISTORY}{}", writing_to(proxy.address, NUMBERS));
    let mut server = Server::start(&folder, &settings);
    publish(server.mqtt, 0..50);
    for _ in 0..2 {
        drained(&mut server);
        database.query("TRUNCATE readings");
        let catch = proxy.hold_at(COMMIT);
        let rewind = json!({"kind": "dispatcher", "name": "fleet", "position": "earliest"});
        server.http.change("backlogs/rewind", &rewind).ok();
        let held = catch.wait();
        server.kill();
        held.deliver_unanswered();
        server = Server::start(&folder, &settings);
        drained(&mut server);
        database.assert_has_once(0..50);
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_rewind_repeats_nothing_that_is_under_way_in_a_topic_with_no_history() {
    let (database, folder) = (Database::with(READINGS), Folder::new());
    let proxy = Proxy::new(database.address());
    let settings = HISTORY.replace("ship/#", "ship/0") + &writing_to(proxy.address, NUMBERS);
    let mut server = Server::start(&folder, &settings);
    publish(server.mqtt, 0..1);
    drained(&mut server);
    let catch = proxy.hold_at(COMMIT);
    publish(server.mqtt, 1..2);
    let held = catch.wait();
    let rewind = json!({"kind": "dispatcher", "name": "fleet", "position": "earliest"});
    server.http.change("backlogs/rewind", &rewind).ok();
    held.deliver_unanswered();
    drained(&mut server);
    assert_eq!(database.numbers(), [0, 1, 0]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn brokers_restored_from_one_backup_write_their_new_messages_and_not_the_old() {
    let (database, folder) = (Database::with(READINGS), Folder::new());
    let settings = writing_to(database.address(), NUMBERS);
    let mut original = Server::start(&folder, &settings);
    publish(original.mqtt, 0..50);
    drained(&mut original);
    // The backups have a backlog, which the original then writes.
    database.query("ALTER TABLE readings RENAME TO away");
    publish(original.mqtt, 50..100);
    let copies = [Folder::new(), Folder::new()];
    for copy in &copies {
        copy.run(&format!("admin --server {} backup data", original.http.address)).succeeded();
    }
    database.query("ALTER TABLE away RENAME TO readings");
    publish(original.mqtt, 100..300);
    drained(&mut original);

    // These take offsets that the original has used, and do so before their dispatcher runs.
    let undispatched = Server::start(&copies[0], "");
    publish(undispatched.mqtt, 300..350);
    undispatched.kill();
    let mut copies = copies.each_ref().map(|copy| Server::start(copy, &settings));
    publish(copies[0].mqtt, 350..400);
    publish(copies[1].mqtt, 400..500);
    publish(original.mqtt, 500..550);
    for server in copies.iter_mut().chain([&mut original]) {
        assert_eq!(drained(server)["lost_by_destination"], 0);
    }
    database.assert_has_once(0..550);
}

/// Writes 0 to 49, backs the database up, and writes 50 to 119. Then the broker's log moves on until
/// only a history can have those.
fn outrun_backup(database: &mut Database, folder: &Folder, history: &str) -> (Server, String) {
    let dispatcher = writing_to(database.address(), NUMBERS);
    let settings = format!("[storage]\nsegment_max_bytes = '1MiB'\n{history}{dispatcher}");
    let mut server = Server::start(folder, &settings);
    publish(server.mqtt, 0..50);
    drained(&mut server);
    database.back_up();
    publish(server.mqtt, 50..120);
    drained(&mut server);
    wait_until(|| {
        publish_all(server.mqtt, [message("filler", [0; 100_000]).retained()]);
        drained(&mut server)["topics"] == 0
    });
    (server, settings)
}

#[test]
#[ignore = "needs PostgreSQL"]
fn what_a_restored_database_lacks_comes_again_from_the_history() {
    let (mut database, folder) = (Database::with(READINGS), Folder::new());
    let (server, settings) = outrun_backup(&mut database, &folder, HISTORY);
    server.process.stop();
    database.restore();
    // No new message is needed for it to be noticed.
    let mut server = Server::start(&folder, &settings);
    status_when(&mut server, |status| status["recovered"] == 70);
    assert_eq!(drained(&mut server)["lost_by_destination"], 70);
    database.assert_has_once(0..120);

    database.restore();
    publish(server.mqtt, 120..130);
    drained(&mut server);
    database.assert_has_once(0..130);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn with_no_history_the_log_gives_what_it_has_and_the_rest_is_counted_as_lost() {
    let (mut database, folder) = (Database::with(READINGS), Folder::new());
    let (mut server, _) = outrun_backup(&mut database, &folder, "");
    publish(server.mqtt, 120..150);
    drained(&mut server);
    database.restore();
    publish(server.mqtt, 150..160);
    let line = server.process.stderr.wait_for("the database has lost 100 messages");
    assert!(line.contains("ERROR") && line.contains("no history keeps"), "{line}");
    let status = drained(&mut server);
    assert_eq!([&status["lost_by_destination"], &status["recovered"]], [100, 30]);
    let mut numbers = database.numbers();
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter((0..50).chain(120..160)));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_restored_broker_finds_a_bad_row_again_among_those_that_are_written() {
    let (database, folder, copy) = (Database::with(READINGS), Folder::new(), Folder::new());
    database.query("ALTER TABLE readings ADD CHECK (n <> 20); ALTER TABLE readings RENAME TO away");
    let settings = writing_to(database.address(), NUMBERS);
    let mut server = Server::start(&folder, &settings);
    publish(server.mqtt, 0..50);
    failing_with(&mut server, "does not exist");
    copy.run(&format!("admin --server {} backup data", server.http.address)).succeeded();
    database.query("ALTER TABLE away RENAME TO readings");
    assert_eq!(drained(&mut server)["dead_letters"], 1);
    assert_eq!(drained(&mut Server::start(&copy, &settings))["dead_letters"], 1);
    assert_eq!(database.numbers().len(), 49);
    database.assert_rises_in_each_topic();
}
