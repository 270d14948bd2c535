//! `Broker`, as a program that embeds it uses it.

mod asynchronous;
mod errors;

use std::net::TcpListener;
use std::pin::pin;
use std::thread;
use std::time::{Duration, Instant};

use broker_server::{
    Broker, Error, MemoryPersistence, Message, Persistence, QoS, SegmentPersistence,
};
use mqtt_codec::ReasonCode;
use mqtt_codec::Version::V5;

use crate::embedded::{is_pending, receive, serve, start, wait};
use crate::mqtt::{Event, Login, Publication};
use crate::packets::{CONNACK, Client, SUBACK, connect, dial, publish, subscribe};
use crate::process::{Folder, PATIENCE};

const EVERY_QOS: [QoS; 3] = [QoS::AtMostOnce, QoS::AtLeastOnce, QoS::ExactlyOnce];

fn start_in(folder: &Folder) -> Broker {
    start(SegmentPersistence::open(folder.path("data")).unwrap())
}

#[test]
fn the_program_and_its_clients_hear_each_other_at_every_qos() {
    let (broker, address) = serve(MemoryPersistence::new());
    let mut ship = Login::clean(V5, "ship").open(address).subscribed("orders", QoS::ExactlyOnce);
    let mut reports = broker.subscribe("reports/+").unwrap();
    for qos in EVERY_QOS {
        ship.publish(&Publication::new("reports/7", "all well", qos));
        let expected = Message::new("reports/7", "all well").with_qos(qos.min(QoS::AtLeastOnce));
        assert_eq!(receive(&mut reports), expected);
    }
    for qos in EVERY_QOS {
        broker.publish(&Message::new("orders", "return").with_qos(qos)).unwrap();
        let order = ship.receive();
        assert_eq!((order.qos, &*order.payload), (qos, &b"return"[..]));
    }
}

#[test]
fn a_retained_message_outlives_the_broker_until_an_empty_one_clears_it() {
    let (folder, depth) = (Folder::new(), Message::new("depth", "12 m").retained());
    start_in(&folder).publish(&depth).unwrap();
    let broker = start_in(&folder);
    assert_eq!(receive(&mut broker.subscribe("#").unwrap()), depth);

    broker.publish(&Message::new("depth", "").retained()).unwrap();
    broker.stop().unwrap();
    assert_eq!(start_in(&folder).stats().retained_messages, 0);
}

#[test]
fn many_threads_publish_at_once_and_each_keeps_its_order() {
    const THREADS: u8 = 8;
    const EACH: u8 = 250;
    let folder = Folder::new();
    let broker = start_in(&folder);
    let subscriptions = [broker.subscribe_as("live", "#"), broker.subscribe("#")];
    let unread = [broker.subscribe_as("late", "#"), broker.subscribe("#")];
    let read_all = |subscription: Result<_, Error>| {
        let (mut subscription, mut next) = (subscription.unwrap(), [0; THREADS as usize]);
        while next != [EACH; _] {
            let [thread, number] = receive(&mut subscription).payload[..] else { panic!() };
            assert_eq!(number, next[usize::from(thread)], "from thread {thread}");
            next[usize::from(thread)] += 1;
        }
    };
    let publish_all = |thread: u8| {
        let qos = [QoS::AtLeastOnce, QoS::ExactlyOnce][usize::from(thread % 2)];
        let messages =
            (0..EACH).map(|number| Message::new("count", [thread, number]).with_qos(qos));
        messages.for_each(|message| broker.publish(&message).unwrap());
    };
    thread::scope(|scope| {
        subscriptions
            .into_iter()
            .for_each(|subscription| drop(scope.spawn(move || read_all(subscription))));
        (0..THREADS).for_each(|thread| drop(scope.spawn(move || publish_all(thread))));
    });
    unread.into_iter().for_each(read_all);
}

#[test]
fn a_named_subscription_resumes_after_a_restart_at_the_first_unacknowledged_message() {
    let folder = Folder::new();
    let publish =
        |broker: &Broker, text: &str| broker.publish(&Message::new("orders", text)).unwrap();
    let broker = start_in(&folder);
    broker.publish(&Message::new("orders", "0").retained()).unwrap();
    let mut orders = broker.subscribe_as("clerk", "orders").unwrap();
    ["1", "2"].iter().for_each(|text| publish(&broker, text));
    assert_eq!([(); 2].map(|()| receive(&mut orders).payload), [b"0", b"1"]);
    drop(orders);
    publish(&broker, "3");
    broker.stop().unwrap();

    let broker = start_in(&folder);
    publish(&broker, "4");
    let mut orders = broker.subscribe_as("clerk", "orders").unwrap();
    assert_eq!([(); 4].map(|()| receive(&mut orders).payload), [b"1", b"2", b"3", b"4"]);
    orders.acknowledge();
    broker.stop().unwrap();

    // The subscription that outlived its broker does not keep the folder locked.
    let broker = start_in(&folder);
    publish(&broker, "5");
    assert_eq!(receive(&mut broker.subscribe_as("clerk", "orders").unwrap()).payload, b"5");
    drop(orders);
}

#[test]
fn ending_a_session_ends_its_subscription_and_its_backlog_for_good() {
    let folder = Folder::new();
    let broker = start_in(&folder);
    let mut orders = broker.subscribe_as("clerk", "orders").unwrap();
    broker.publish(&Message::new("orders", "old")).unwrap();
    broker.end_session("clerk").unwrap();
    broker.end_session("nobody").unwrap();
    assert!(matches!(orders.recv(), Err(Error::TakenOver)));
    broker.stop().unwrap();

    let broker = start_in(&folder);
    assert_eq!(broker.stats().clients_total, 0);
    let mut orders = broker.subscribe_as("clerk", "orders").unwrap();
    broker.publish(&Message::new("orders", "new")).unwrap();
    assert_eq!(receive(&mut orders).payload, b"new");
}

#[test]
fn a_receive_with_a_timeout_gives_none_a_message_or_the_end() {
    let persistence: Box<dyn Persistence> = Box::new(MemoryPersistence::new());
    let (broker, message) = (start(persistence), Message::new("orders", "1"));
    let mut orders = broker.subscribe("orders").unwrap();
    for timeout in [Duration::ZERO, Duration::from_millis(1)] {
        assert_eq!(orders.recv_timeout(timeout).unwrap(), None);
    }
    broker.publish(&message).unwrap();
    assert_eq!(orders.recv_timeout(Duration::ZERO).unwrap(), Some(message));
    let stopping = thread::spawn(move || broker.stop());
    assert!(matches!(orders.recv_timeout(Duration::MAX), Err(Error::Stopped)));
    stopping.join().unwrap().unwrap();
}

#[test]
fn members_of_a_shared_group_take_turns_and_take_over_what_one_leaves() {
    let broker = start(MemoryPersistence::new());
    let [mut first, mut second] = [(); 2].map(|()| broker.subscribe("$share/crew/jobs").unwrap());
    ["a", "b"].iter().for_each(|job| broker.publish(&Message::new("jobs", *job)).unwrap());
    let (abandoned, done) = (receive(&mut first), receive(&mut second));
    assert_ne!(abandoned, done);
    drop(first);
    assert_eq!(receive(&mut second), abandoned);
}

#[test]
fn the_counters_follow_clients_and_messages() {
    let (broker, address) = serve(MemoryPersistence::new());
    let sent = [connect("ship"), subscribe("echo"), publish("echo", b"1")].concat();
    let received = [CONNACK, SUBACK, &publish("echo", b"1")].concat();
    let mut ship = Client(dial(address));
    ship.exchange(&sent, &received);
    let stats = broker.stats();
    assert_eq!(stats.bytes_received, sent.len() as u64);
    assert_eq!([stats.messages_received, stats.messages_sent], [3, 3]);
    assert_eq!([stats.publishes_received, stats.publishes_sent, stats.messages_stored], [1, 1, 0]);

    let subscriptions = [broker.subscribe("echo"), broker.subscribe_as("clerk", "orders")];
    let stats = broker.stats();
    assert_eq!(
        [stats.clients_connected, stats.clients_disconnected, stats.subscriptions],
        [3, 0, 3]
    );
    drop(subscriptions);
    let stats = broker.stats();
    assert_eq!(
        [stats.clients_connected, stats.clients_disconnected, stats.subscriptions],
        [1, 1, 2]
    );
    assert_eq!([stats.clients_total, stats.clients_maximum], [2, 3]);

    broker.publish(&Message::new("orders", "1").retained()).unwrap();
    let stats = broker.stats();
    assert_eq!([stats.messages_stored, stats.retained_messages], [1, 1]);
    assert_eq!([stats.clients_connected, stats.clients_total], [1, 2]);
}

#[test]
fn stopping_and_dropping_both_tell_clients_end_subscriptions_and_free_the_port() {
    for end in [|broker: Broker| broker.stop().unwrap(), drop] {
        let (broker, address) = serve(MemoryPersistence::new());
        let mut ship = Login::clean(V5, "ship").open(address);
        let subscription = broker.subscribe("#").unwrap();
        let reader = thread::spawn(move || subscription.collect::<Vec<_>>());
        broker.publish(&Message::new("last", "words")).unwrap();
        end(broker);

        // A child that another test is starting may hold a copy of the socket for a moment.
        let ended = Instant::now();
        while TcpListener::bind(address).is_err() {
            assert!(ended.elapsed() < PATIENCE, "the port is still taken");
            thread::yield_now();
        }
        ship.expect(Event::Disconnect(ReasonCode::SERVER_SHUTTING_DOWN));
        ship.expect(Event::Closed);
        assert_eq!(reader.join().unwrap(), [Message::new("last", "words")]);
    }
}

#[test]
fn two_brokers_in_one_process_share_nothing() {
    let [(first, first_address), (second, second_address)] =
        [(); 2].map(|()| serve(MemoryPersistence::new()));
    let login = Login::persistent(V5, "ship");
    let mut ships = [login.open(first_address), login.open(second_address)];
    let (mut from_first, mut from_second) =
        (first.subscribe("#").unwrap(), second.subscribe("#").unwrap());

    ships[0].publish(&Publication::new("log", "1", QoS::AtLeastOnce));
    let message = receive(&mut from_first);
    assert!(is_pending(pin!(from_second.recv_async())));
    first.stop().unwrap();
    assert!(matches!(wait(from_first.recv_async()), Err(Error::Stopped)));

    ships[1].ping();
    second.publish(&message).unwrap();
    assert_eq!(receive(&mut from_second), message);
}

#[test]
fn the_manual_shows_the_example_as_it_is() {
    let (_, code) = include_str!("../../examples/embed.rs").split_once("\n\n").unwrap();
    assert!(include_str!("../../../../docs/embedding.md").contains(code));
}
