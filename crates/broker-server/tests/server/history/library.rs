//! Histories in a program that embeds the broker.

use std::time::Duration;

use broker_server::history::{Coverage, Messages, Query};
use broker_server::{Broker, Error, History, MemoryPersistence, Message, Position, Settings};

use super::*;
use crate::http::wait_until;
use crate::process::PATIENCE;

fn ships() -> History {
    History::new(["ship/#".parse().unwrap()])
}

fn keeping(numbers: Range<u64>) -> (Broker, Query) {
    let broker = Broker::start(MemoryPersistence::new(), Settings::default()).unwrap();
    broker.set_history([ships()]).unwrap();
    numbers.for_each(|number| publish(&broker, number));
    (broker, Query::new("ship/a".parse().unwrap()))
}

fn publish(broker: &Broker, number: u64) {
    broker.publish(&Message::new("ship/a", format!("{number:<100}"))).unwrap();
}

fn numbers(messages: Messages) -> Vec<u64> {
    messages.map(|message| number_of(&message.unwrap().payload)).collect()
}

#[test]
fn a_query_gives_what_was_stored_when_it_began_in_either_order() {
    let (broker, mut query) = keeping(0..10);
    query.limit = 3;
    let messages = broker.query(&query).unwrap();
    publish(&broker, 10);
    assert_eq!(messages.coverage(), Coverage::Whole);
    assert_eq!(numbers(messages), all(0..10));
    query.is_newest_first = true;
    assert_eq!(numbers(broker.query(&query).unwrap()), Vec::from_iter((0..11).rev()));
    assert_eq!(broker.histories().unwrap()[0].messages, 11);
}

#[test]
fn following_waits_for_each_message_on_any_executor_and_says_when_the_broker_stops() {
    let (broker, query) = keeping(0..1);
    let mut messages = broker.follow(&query).unwrap();
    assert_eq!(number_of(&messages.recv().unwrap().unwrap().payload), 0);
    assert_eq!(messages.recv_timeout(Duration::from_millis(1)).unwrap(), None);
    std::thread::scope(|scope| {
        scope.spawn(|| (1..50).for_each(|number| publish(&broker, number)));
        for number in 1..50 {
            let message = pollster::block_on(messages.recv_async()).unwrap().unwrap();
            assert_eq!(number_of(&message.payload), number);
        }
    });
    broker.stop().unwrap();
    assert!(matches!(messages.next(), Some(Err(Error::Stopped))));
    assert!(messages.next().is_none());
}

#[test]
fn following_ends_when_its_last_time_passes_though_nothing_is_published() {
    let (broker, mut query) = keeping(0..1);
    let (started, end) = (std::time::Instant::now(), Duration::from_millis(300));
    query.to = Some(Position::Time(std::time::SystemTime::now() + end));
    let mut messages = broker.follow(&query).unwrap();
    assert!(messages.recv().unwrap().is_some());
    assert_eq!(messages.recv_timeout(PATIENCE).unwrap(), None);
    assert!(started.elapsed() < PATIENCE);
}

#[test]
fn a_query_that_the_history_overtakes_reports_the_gap_and_goes_on() {
    let (broker, mut query) = keeping(0..200);
    query.limit = 1;
    let mut messages = broker.query(&query).unwrap();
    messages.recv().unwrap();
    let mut smaller = ships();
    smaller.max_bytes = Some(4096);
    broker.set_history([smaller]).unwrap();
    wait_until(|| broker.histories().unwrap()[0].messages < 100);
    assert!(matches!(messages.recv(), Err(Error::HistoryGap { .. })));
    let rest = numbers(messages);
    assert_eq!(rest, all(rest[0]..200));
}

#[test]
fn a_bad_history_and_a_filter_that_none_keeps_are_errors() {
    let (broker, _) = keeping(0..0);
    let mut settings = Settings::default();
    settings.history = vec![History::new([])];
    let refused = broker.set_history(settings.history.clone());
    assert!(matches!(refused, Err(Error::InvalidHistory { .. })));
    let refused = Broker::start(MemoryPersistence::new(), settings);
    assert!(matches!(refused, Err(Error::InvalidHistory { .. })));
    let refused = broker.query(&Query::new("shore/#".parse().unwrap()));
    assert!(matches!(refused, Err(Error::NoHistory { .. })));
}
