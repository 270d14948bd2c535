//! Dispatchers, dead-letter queues and events in a program's own code.

use std::num::NonZeroU32;
use std::sync::mpsc;
use std::time::Duration;

use broker_server::dead_letter::{
    CounterQueue, DeadLetter, DeadLetterQueue, FileWriter, TimerQueue,
};
use broker_server::{Broker, Dispatcher, Error, Event, HttpSettings, MemoryPersistence, Message};
use futures_util::future::join_all;

use super::client::Client;
use super::consumer::Consumer;
use super::wait_until;
use crate::embedded::{is_pending, start, wait};
use crate::faulty_store::{Call, Fault, FaultyStore};
use crate::process::PATIENCE;

fn taking_all(url: &str) -> Dispatcher {
    let mut dispatcher = Dispatcher::new("all", url);
    dispatcher.patterns.push("**".into());
    dispatcher.attempts = NonZeroU32::MIN;
    dispatcher
}

pub(super) fn dispatch_all(broker: &Broker, consumer: &Consumer) {
    broker.add_dispatcher(&taking_all(&consumer.url)).unwrap();
}

/// Has a dispatcher send `count` letters of `bytes` each to the queue called `lost`.
fn reject(broker: &Broker, count: usize, bytes: usize) -> Consumer {
    let consumer = Consumer::start();
    let mut dispatcher = taking_all(&consumer.url);
    dispatcher.dead_letters.push("lost".into());
    broker.add_dispatcher(&dispatcher).unwrap();
    for number in 0..count {
        broker.post("a", format!("{number:bytes$}")).unwrap();
        consumer.next().nack();
    }
    consumer
}

fn numbers(letters: &[DeadLetter]) -> Vec<usize> {
    letters.iter().map(|letter| serde_json::from_slice(&letter.payload).unwrap()).collect()
}

#[test]
fn a_handler_that_fails_or_panics_is_given_the_same_letters_again() {
    let (broker, (sender, calls)) = (start(MemoryPersistence::new()), mpsc::channel());
    let mut outcomes = [Some(Err("no room".into())), None, Some(Ok(()))].into_iter();
    let handler = move |letters: &[DeadLetter]| {
        sender.send(letters.to_vec())?;
        outcomes.next().flatten().expect("it is told to panic")
    };
    broker.add_dead_letter_queue("lost", CounterQueue(2), handler).unwrap();
    reject(&broker, 2, 1);

    let [first, second, third] = [(); 3].map(|()| calls.recv_timeout(PATIENCE).unwrap());
    assert_eq!(numbers(&first), [0, 1]);
    assert!(first == second && second == third);
}

#[test]
fn a_large_backlog_is_handed_over_and_replayed_in_pages() {
    struct OnceThereAre(u64);
    impl DeadLetterQueue for OnceThereAre {
        fn is_due(&mut self, waiting: u64, _: Duration) -> bool {
            waiting == self.0
        }
    }
    let (broker, (sender, calls)) = (start(MemoryPersistence::new()), mpsc::channel());
    let handler = move |letters: &[DeadLetter]| Ok(sender.send(numbers(letters))?);
    broker.add_dead_letter_queue("lost", OnceThereAre(100), handler).unwrap();
    let consumer = reject(&broker, 100, 20_000);

    let mut handed = Vec::new();
    while handed.len() < 100 {
        let page = calls.recv_timeout(PATIENCE).unwrap();
        assert!((1..20).contains(&page.len()), "{page:?}");
        handed.extend(page);
    }
    assert_eq!(handed, Vec::from_iter(0..100));

    // They come back while the replay still runs, and it does not chase them.
    let mut http =
        Client::new(broker.listen_http("127.0.0.1:0", &HttpSettings::default()).unwrap());
    http.send("POST /api/v1/dead-letters/replay?dispatcher=all", "", b"").unwrap();
    (0..100).for_each(|number| drop(consumer.expect(number).nack()));
    assert_eq!(http.reply().unwrap().ok()["replayed"], 100);
    http.status_at("dead_letters", 100);
    assert_eq!(super::contents(&http.letters()), Vec::from_iter(0..100));
}

#[test]
fn a_handler_that_hangs_delays_neither_dispatching_nor_for_ever_a_stop_and_loses_nothing() {
    let (store, (sender, calls)) = (MemoryPersistence::new(), mpsc::channel());
    let (broker, (_release, released)) = (start(store.clone()), mpsc::channel::<()>());
    let entered = sender.clone();
    let hang = move |letters: &[DeadLetter]| {
        entered.send(numbers(letters))?;
        Ok(released.recv()?)
    };
    broker.add_dead_letter_queue("lost", CounterQueue(1), hang).unwrap();
    let consumer = reject(&broker, 1, 1);
    assert_eq!(calls.recv_timeout(PATIENCE).unwrap(), [0]);
    broker.post("a", "1").unwrap();
    consumer.expect(1).nack();
    broker.stop().unwrap();

    let broker = start(store);
    let take = move |letters: &[DeadLetter]| Ok(sender.send(numbers(letters))?);
    broker.add_dead_letter_queue("lost", TimerQueue(Duration::MAX), take).unwrap();
    broker.stop().unwrap();
    assert_eq!(calls.try_recv().unwrap(), [0, 1]);
}

#[test]
fn an_api_change_is_not_reported_done_if_its_sync_fails() {
    for route in ["DELETE /api/v1/dead-letters", "POST /api/v1/dead-letters/replay"] {
        let store = FaultyStore::default();
        let broker = start(store.clone());
        broker.add_dead_letter_queue("lost", CounterQueue(9), |_: &[DeadLetter]| Ok(())).unwrap();
        reject(&broker, 1, 1);
        let address = broker.listen_http("127.0.0.1:0", &HttpSettings::default()).unwrap();
        let mut http = Client::new(address);
        wait_until(|| http.letters().len() == 1);
        store.set(Call::Commit, Fault::Fail);
        http.request(&format!("{route}?dispatcher=all"), "", "").refused(503, "stopped");
    }
}

#[test]
fn events_follow_the_sync_for_posts_and_for_what_a_dispatcher_takes() {
    let (store, consumer) = (FaultyStore::default(), Consumer::start());
    let broker = start(store.clone());
    let mut events = broker.events().unwrap();
    broker.publish(&Message::new("unwanted", "1")).unwrap();

    store.set(Call::Commit, Fault::Hold);
    let mut post = Box::pin(broker.post_async("a", "1"));
    assert!(is_pending(std::pin::pin!(&mut post)));
    assert!(is_pending(std::pin::pin!(events.recv_async())));
    store.mend();
    wait(post).unwrap();
    dispatch_all(&broker, &consumer);
    broker.publish(&Message::new("a", "2")).unwrap();

    let mut next = || wait(events.recv_async()).unwrap();
    assert!(matches!(next(), Event::TopicQueueInitialized { topic, .. } if topic == "a"));
    for _ in 0..2 {
        assert!(matches!(next(), Event::MessageArrived { topic, .. } if topic == "a"));
    }
    (1..=2).for_each(|number| drop(consumer.expect(number).ack()));
    broker.stop().unwrap();
    assert_eq!(events.next(), None);
}

#[test]
fn an_observer_that_falls_behind_is_told_how_much_it_missed() {
    let broker = start(MemoryPersistence::new());
    let (mut slow, mut quick) = (broker.events().unwrap(), broker.events().unwrap());
    for _ in 0..10 {
        wait(join_all((0..1000).map(|_| broker.post_async("a", "1"))));
        let is_arrival = |event: &Event| matches!(event, Event::MessageArrived { .. });
        assert_eq!(quick.by_ref().filter(is_arrival).take(1000).count(), 1000);
    }
    broker.stop().unwrap();
    assert_eq!(slow.next(), Some(Event::Missed(10_001 - 8192)));
    assert_eq!(slow.count(), 8192);
}

#[test]
fn a_post_from_a_program_obeys_the_limit_on_size() {
    let mut settings = broker_server::Settings::default();
    settings.max_packet_bytes = 100;
    let broker = Broker::start(broker_server::MemoryPersistence::new(), settings).unwrap();
    broker.post("a", [b'1'; 99]).unwrap();
    let refusal = broker.post("a", [b'1'; 100]).unwrap_err().to_string();
    assert!(refusal.contains("larger than max_packet_bytes, 100 bytes"), "{refusal}");
    assert_eq!(broker.stats().posts_stored, 1);
}

#[test]
fn what_cannot_be_added_is_refused_by_name_and_cause() {
    let (broker, consumer) = (start(MemoryPersistence::new()), Consumer::start());
    let refusal = |change: fn(&mut Dispatcher)| {
        let mut dispatcher = taking_all(&format!("{}/s3cret", consumer.url));
        change(&mut dispatcher);
        format!("{} {dispatcher:?}", broker.add_dispatcher(&dispatcher).unwrap_err())
    };
    dispatch_all(&broker, &consumer);
    for (text, cause) in [
        (refusal(|_| {}), "\"all\": a dispatcher of that name is already running"),
        (refusal(|dispatcher| dispatcher.name = "a/b".into()), "a name is 1 to 200"),
        (
            refusal(|dispatcher| dispatcher.dead_letters.push("lost".into())),
            "no dead-letter queue called \"lost\"",
        ),
        (
            refusal(|dispatcher| dispatcher.headers.push(("Key".into(), "s3cret\r\nA: b".into()))),
            "line break",
        ),
    ] {
        assert!(text.contains(cause) && !text.contains("s3cret"), "{text}");
    }

    let add = || broker.add_dead_letter_queue("lost", CounterQueue(1), |_: &[DeadLetter]| Ok(()));
    add().unwrap();
    assert!(matches!(add(), Err(Error::InvalidDeadLetterQueue { .. })));
    assert!(matches!(FileWriter::new("dlq", "../a"), Err(Error::InvalidDeadLetterQueue { .. })));
    assert!(matches!(broker.post("a/#", "1"), Err(Error::InvalidTopic { .. })));
}

#[cfg(target_os = "linux")]
#[test]
fn a_hundred_thousand_topics_with_a_stuck_consumer_cost_no_file_thread_or_request_each() {
    use broker_server::SegmentPersistence;

    let (folder, consumer) = (crate::process::Folder::new(), Consumer::start());
    let broker = start(SegmentPersistence::open(folder.path("data")).unwrap());
    for thousand in 0..100 {
        let topics = Vec::from_iter((0..1000).map(|n| format!("order.{thousand}-{n}")));
        let posts = wait(join_all(topics.iter().map(|topic| broker.post_async(topic, "1"))));
        assert!(posts.iter().all(Result::is_ok));
    }
    broker.stop().unwrap();

    let mut server = super::Server::start(&folder, &super::orders(&consumer.url, ""));
    let _stuck = [(); 64].map(|()| consumer.next());
    assert_eq!(server.http.status_at("topics", 100_000)["topics_behind"], 100_000);
    // Every three seconds, 32 that hang make way for other topics.
    assert!((0..1000).any(|_| consumer.is_unused()));
    let process = std::path::PathBuf::from(format!("/proc/{}", server.process.pid()));
    for (path, most) in
        [(folder.path("data"), 20), (process.join("task"), 30), (process.join("fd"), 200)]
    {
        let count = std::fs::read_dir(&path).unwrap().count();
        assert!(count <= most, "{count} in {path:?}");
    }
}
