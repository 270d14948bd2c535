//! SIGKILL at each stage of a message's way, and at any instant, with nothing lost.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use super::client::Client;
use super::consumer::{ClosedPort, Consumer};
use super::dead_letters::reject;
use super::{FILE, Server, contents, filed, orders, to_file, wait_until};
use crate::packets;
use crate::process::Folder;

#[test]
fn a_kill_before_any_dispatcher_exists_or_while_the_consumer_is_down() {
    let (folder, port) = (Folder::new(), ClosedPort::new());
    let mut server = Server::start(&folder, "");
    server.http.post("order.new", 1);
    server.kill();

    let configuration = orders(&port.url(), "");
    let mut server = Server::start(&folder, &configuration);
    server.http.post("order.new", 2);
    let mut publish = packets::retain("order.new", b"3");
    // Not retained, so that only the dispatcher makes it durable.
    publish[0] &= !1;
    packets::Client::connect(server.mqtt, "device").exchange(&publish, packets::PUBACK);
    server.http.status_at("failures", 1);
    server.kill();

    let (consumer, _server) = (port.open(None), Server::start(&folder, &configuration));
    (1..=3).for_each(|number| drop(consumer.expect(number).ack()));
}

#[test]
fn a_kill_during_a_request_or_after_a_5xx_or_a_nack_repeats_it_under_the_same_key() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let start = || Server::start(&folder, &orders(&consumer.url, ""));
    let mut server = start();
    (1..=2).for_each(|number| server.http.post("order.new", number));
    let hanging = consumer.expect(1);
    server.kill();

    let mut server = start();
    assert_eq!(consumer.expect(1).answer("500 Oops", ""), hanging.key());
    server.http.status_at("failures", 1);
    server.kill();

    let server = start();
    assert_eq!(consumer.expect(1).nack(), hanging.key());
    let _second_attempt = consumer.expect(1);
    server.kill();

    let server = start();
    assert_eq!(consumer.expect(1).ack(), hanging.key());
    let next = consumer.expect(2);
    server.kill();

    // The checkpoint is written lazily, so the first may come once more.
    let _server = start();
    let mut key = consumer.next().ack();
    if key == hanging.key() {
        key = consumer.next().ack();
    }
    assert_eq!(key, next.key());
}

#[test]
fn a_kill_while_a_dead_letter_waits_or_is_being_written_or_once_it_is_replayed_or_purged() {
    let (folder, consumer) = (Folder::with(FILE, ""), Consumer::start());
    let start = || Server::start(&folder, &orders(&consumer.url, &to_file("count = 2")));
    let mut server = start();
    reject(&mut server, &consumer, 0..1);
    let first = server.http.letters().remove(0);
    server.kill();

    // The writer waits for this lock.
    let file = File::open(folder.path(FILE)).unwrap();
    file.lock().unwrap();
    let mut server = start();
    reject(&mut server, &consumer, 1..2);
    assert_eq!(contents(&server.http.letters()), [0, 1]);
    #[cfg(target_os = "linux")]
    wait_until(|| {
        let open = std::fs::read_dir(format!("/proc/{}/fd", server.process.pid())).unwrap();
        open.flatten().any(|fd| fd.path().read_link().is_ok_and(|path| path.ends_with(FILE)))
    });
    server.kill();
    drop(file);

    let mut server = start();
    wait_until(|| contents(&filed(&folder)) == [0, 1]);
    server.http.api("POST", &format!("dead-letters/{}/replay", first["id"])).ok();
    let replayed = consumer.expect(0);
    server.kill();

    let mut server = start();
    assert_eq!(consumer.expect(0).ack(), replayed.key());
    assert_eq!(contents(&server.http.letters()), [1]);
    server.http.api("DELETE", "dead-letters?dispatcher=orders").ok();
    server.kill();
    assert!(start().http.letters().is_empty());
}

#[test]
fn kills_at_any_instant_lose_no_acknowledged_post_and_reorder_none() {
    const TOPICS: u64 = 4;
    const END: u64 = 999_999;
    let is_rejected = |number: u64| number.is_multiple_of(7) && number != END;
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let more = to_file("interval = '10ms'\n[storage]\nsegment_max_bytes = '16KiB'");
    let configuration = orders(&consumer.url, &more);

    let consuming = thread::spawn(move || {
        let (mut seen, mut ended) = (BTreeMap::<_, Vec<(u64, String)>>::new(), 0);
        while ended < TOPICS {
            let request = consumer.next();
            let (number, own) = (request.content(), seen.entry(request.topic()).or_default());
            ended += u64::from(number == END);
            let key = if is_rejected(number) { request.nack() } else { request.ack() };
            match own.iter().find(|(earlier, _)| *earlier == number) {
                Some((_, first_key)) => assert_eq!(key, *first_key),
                None => own.push((number, key)),
            }
        }
        seen
    });

    let (numbers, mut rng) = (AtomicU64::new(0), fastrand::Rng::with_seed(4));
    let mut acknowledged = BTreeSet::new();
    for _ in 0..10 {
        let server = Server::start(&folder, &configuration);
        let clients = Vec::from_iter((0..TOPICS).map(|_| Client::new(server.http.address)));
        let produce = |(mut client, topic): (Client, u64)| {
            let posts = std::iter::from_fn(|| {
                let number = numbers.fetch_add(1, Ordering::Relaxed);
                client.try_post(&format!("order.{topic}"), number).ok()?.acknowledged();
                Some(number)
            });
            Vec::from_iter(posts)
        };
        let kill_at = numbers.load(Ordering::Relaxed) + rng.u64(20..200);
        thread::scope(|scope| {
            let producers =
                clients.into_iter().zip(0..).map(|client| scope.spawn(|| produce(client)));
            let producers = Vec::from_iter(producers);
            wait_until(|| numbers.load(Ordering::Relaxed) >= kill_at);
            server.kill();
            acknowledged
                .extend(producers.into_iter().flat_map(|producer| producer.join().unwrap()));
        });
    }

    let mut server = Server::start(&folder, &configuration);
    (0..TOPICS).for_each(|topic| server.http.post(&format!("order.{topic}"), END));
    let seen = consuming.join().unwrap();
    assert!(seen.values().all(|numbers| numbers.is_sorted()), "{seen:?}");
    let seen = BTreeSet::from_iter(seen.into_values().flatten().map(|(number, _)| number));
    assert!(acknowledged.len() > 200 && seen.is_superset(&acknowledged));

    let rejected = Vec::from_iter(seen.into_iter().filter(|number| is_rejected(*number)));
    let mut listed = contents(&server.http.letters());
    listed.sort_unstable();
    assert_eq!(listed, rejected, "each is a dead letter exactly once");
    server.process.stop();
    assert_eq!(Vec::from_iter(BTreeSet::from_iter(contents(&filed(&folder)))), rejected);
}
