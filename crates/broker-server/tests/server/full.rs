//! The real process on a store with `max_bytes`, filled to the brim and drained.

use std::fs;
use std::net::SocketAddr;

use mqtt_codec::QoS::AtLeastOnce;
use mqtt_codec::Version::V3_1_1;

use crate::mqtt::{Event, ID, Login, Publication};
use crate::packets::get;
use crate::process::{Folder, Process};

const MAX_BYTES: usize = 8 << 20;
const PAYLOAD_BYTES: usize = 8 << 10;

struct Server {
    process: Process,
    mqtt: SocketAddr,
    http: SocketAddr,
}

fn folder(when_full: &str) -> Folder {
    let settings = format!("[storage]\nmax_bytes = {MAX_BYTES}\nwhen_full = '{when_full}'");
    Folder::with("broker.toml", settings)
}

fn start(folder: &Folder) -> Server {
    let arguments = "--listen tcp://127.0.0.1:0 --http 127.0.0.1:0 --config broker.toml";
    let mut process = folder.start(arguments);
    let (mqtt, http) = (process.stderr.listening("tcp"), process.stderr.listening("http"));
    Server { process, mqtt, http }
}

fn ship() -> Login {
    Login::persistent(V3_1_1, "ship-7")
}

fn message(number: usize) -> Publication {
    Publication::new("orders", number.to_be_bytes().repeat(PAYLOAD_BYTES / 8), AtLeastOnce)
}

/// Publishes from `first` on until `end` or until it is disconnected, and returns where it got to.
fn publish(server: &Server, folder: &Folder, first: usize, end: usize) -> usize {
    let mut publisher = Login::clean(V3_1_1, "publisher").open(server.mqtt);
    let refused = (first..end).find(|number| {
        // Files come and go while they are listed.
        let files = fs::read_dir(folder.path("data")).unwrap().flatten();
        let used_bytes: u64 =
            files.filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum();
        assert!(used_bytes <= MAX_BYTES as u64, "the folder takes {used_bytes} bytes");
        publisher.queue(&message(*number).packet());
        publisher.try_next().ok() != Some(Event::PubAck(ID))
    });
    refused.unwrap_or(end)
}

#[test]
fn a_full_broker_refuses_names_the_reader_lets_it_drain_and_resumes() {
    let folder = folder("refuse");
    let mut server = start(&folder);
    drop(ship().open(server.mqtt).subscribed("orders", AtLeastOnce));
    let count = publish(&server, &folder, 0, usize::MAX);
    assert!(count * PAYLOAD_BYTES > MAX_BYTES / 2, "only {count} messages fitted");

    // It comes back from a kill as full as it was, or all but.
    drop(server);
    server = start(&folder);
    let count = publish(&server, &folder, count, usize::MAX);
    let warning = server.process.stderr.wait_for("storage is filling up");
    assert!(warning.contains(r#"session "ship-7""#), "{warning}");
    assert!(get(server.http, "/readyz").starts_with("HTTP/1.1 503"));
    assert!(get(server.http, "/servingz").starts_with("HTTP/1.1 200"));

    let mut ship = ship().resume(server.mqtt);
    (0..count).for_each(|number| assert!(ship.receive().payload == message(number).payload));
    ship.ping();
    server.process.stderr.wait_for("storage has room again");
    assert!(get(server.http, "/readyz").starts_with("HTTP/1.1 200"));
    assert_eq!(publish(&server, &folder, count, count + 1), count + 1);
    assert!(ship.receive().payload == message(count).payload);
}

#[test]
fn an_alarm_for_another_session_is_taken_while_one_backlog_fills_the_store() {
    let folder = folder("refuse");
    let mut server = start(&folder);
    let pager = Login::persistent(V3_1_1, "pager");
    drop(ship().open(server.mqtt).subscribed("orders", AtLeastOnce));
    drop(pager.open(server.mqtt).subscribed("alarm", AtLeastOnce));
    let (mut count, alarm) = (0, Publication::new("alarm", "fire", AtLeastOnce));
    for _ in 0..2 {
        count = publish(&server, &folder, count, usize::MAX);
        assert!(server.process.stderr.wait_for("oversized backlog").contains(r#"filter "orders""#));
        let mut publisher = Login::clean(V3_1_1, "sensor").open(server.mqtt);
        (0..100).for_each(|_| publisher.publish(&alarm));
        server.process.stop();
        server = start(&folder);
        // By the time that it names the reader, it has counted what the last run left.
        server.process.stderr.wait_for("storage is filling up");
    }
    let (mut pager, mut ship) = (pager.resume(server.mqtt), ship().resume(server.mqtt));
    (0..200).for_each(|_| assert_eq!(pager.receive().payload, alarm.payload));
    (0..count).for_each(|number| assert!(ship.receive().payload == message(number).payload));
}

#[test]
fn with_drop_oldest_the_newest_messages_are_kept_in_order() {
    let folder = folder("drop-oldest");
    let mut server = start(&folder);
    drop(ship().open(server.mqtt).subscribed("orders", AtLeastOnce));
    let (mut next, end) = (0, 3 * MAX_BYTES / 2 / PAYLOAD_BYTES);
    while next < end {
        next = publish(&server, &folder, next, end);
        if next < end {
            server.process.stderr.wait_for("storage has room again");
        }
    }
    let mut ship = ship().resume(server.mqtt);
    let mut numbers = Vec::new();
    while numbers.last() != Some(&(end - 1)) {
        numbers.push(usize::from_be_bytes(ship.receive().payload[..8].try_into().unwrap()));
    }
    assert!(numbers[0] > 0 && numbers.is_sorted_by(|a, b| a < b), "{numbers:?}");
    assert!(numbers.len() * PAYLOAD_BYTES > MAX_BYTES / 4, "only {} were kept", numbers.len());
    assert!(server.process.stop().stderr.contains("dropped the oldest"));
}
