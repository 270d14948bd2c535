//! Topic queues, dispatchers and dead letters. The test plays the consumer.

mod batches;
mod dead_letters;
mod history;
mod import;
mod recovery;
mod retention;
mod schedule;

use std::iter;
use std::ops::Range;

use broker_core::dispatch::{
    Answer, DispatcherId, DispatcherSettings, DispatcherStatus, Letters, LettersPage, Pattern, Turn,
};
use mqtt_codec::Topic;

use crate::harness::Rig;

const NAME: &str = "orders";
const OWN: Letters<'_> = Letters::Dispatcher(NAME);

/// A running dispatcher, from its consumer's side.
struct Consumer {
    rig: Rig,
    id: DispatcherId,
}

/// A message that waits for its answer.
struct Request {
    rig: Rig,
    turn: Turn,
    topic: String,
    payload: String,
    key: String,
}

impl Consumer {
    /// Of every topic.
    fn start(rig: &Rig) -> Self {
        Self::with(rig, |_| {})
    }

    fn with(rig: &Rig, configure: impl FnOnce(&mut DispatcherSettings)) -> Self {
        let mut settings = DispatcherSettings::new(NAME);
        settings.patterns = vec![Pattern::new("**")];
        configure(&mut settings);
        // Another at each start, as a server's would be.
        let seed = rig.store().end().get();
        Self { rig: rig.clone(), id: rig.queues(|queues| queues.register(settings, seed)).unwrap() }
    }

    fn try_next(&self) -> Option<Request> {
        loop {
            let lease = self.rig.queues(|queues| queues.poll_lease(self.id))?;
            let turn = lease.read(&*self.rig.store()).unwrap();
            let Some(dispatch) = turn.dispatch() else {
                self.rig.queues(|queues| queues.finish(turn, Answer::Ack));
                continue;
            };
            let (topic, key) = (dispatch.topic.into(), dispatch.idempotency_key);
            let payload = String::from_utf8(dispatch.payload.into()).unwrap();
            return Some(Request { rig: self.rig.clone(), turn, topic, payload, key });
        }
    }

    #[track_caller]
    fn expect(&self, payload: &str) -> Request {
        let request = self.try_next().expect("a request");
        assert_eq!(request.payload, payload);
        request
    }

    #[track_caller]
    fn expect_nothing(&self) {
        assert_eq!(self.try_next().map(|request| request.payload), None);
    }

    /// All that may be under way at once.
    fn take_all(&self) -> Vec<Request> {
        iter::from_fn(|| self.try_next()).collect()
    }

    /// Acknowledges until nothing is left, and returns the payloads.
    fn drain(&self) -> Vec<String> {
        let acknowledge = |request: Request| (request.payload.clone(), request.ack()).0;
        iter::from_fn(|| self.try_next()).map(acknowledge).collect()
    }
}

/// Each answer returns the idempotency key.
impl Request {
    fn ack(self) -> String {
        self.answer(Answer::Ack)
    }

    fn nack(self) -> String {
        self.answer(Answer::Nack("turned down".into()))
    }

    fn fail(self) -> String {
        self.answer(Answer::Failed("unreachable".into()))
    }

    fn answer(self, answer: Answer) -> String {
        self.rig.queues(|queues| queues.finish(self.turn, answer));
        self.key
    }
}

fn post(rig: &Rig, topic: &str, payload: impl ToString) {
    let (topic, payload) = (Topic::new(topic).unwrap(), payload.to_string());
    rig.queues(|queues| queues.post(topic, payload.as_bytes())).unwrap();
}

fn post_numbers(rig: &Rig, topic: &str, numbers: Range<usize>) {
    numbers.for_each(|number| post(rig, topic, number));
}

fn status(rig: &Rig) -> DispatcherStatus {
    rig.queues(|queues| queues.dispatchers()).remove(0)
}

fn page(rig: &Rig, list: Letters<'_>, ids: Range<u64>, limit: usize) -> LettersPage {
    rig.queues(|queues| queues.read_letters(list, ids, limit)).run(&*rig.store()).unwrap()
}

/// The ids and payloads of a whole list.
fn letters(rig: &Rig, list: Letters<'_>) -> (Vec<u64>, Vec<String>) {
    let (mut all, mut next_id) = (Vec::new(), Some(0));
    while let Some(id) = next_id {
        let page = page(rig, list, id..u64::MAX, 100);
        all.extend(
            page.letters().map(|letter| (letter.id, String::from_utf8(letter.payload).unwrap())),
        );
        next_id = page.next_id();
    }
    all.into_iter().unzip()
}

/// Writes, and leaves nothing behind, until a snapshot has begun and ended.
fn churn(rig: &Rig) {
    let enough = rig.store().snapshot_count() + 2;
    while rig.store().snapshot_count() < enough {
        rig.publish(crate::harness::qos1("$churn", "x".repeat(30_000)).retained());
    }
}

#[test]
fn a_backlog_is_read_a_page_at_a_time() {
    let rig = Rig::new();
    let consumer = Consumer::start(&rig);
    rig.publish_all(crate::harness::numbered("a", 1, 0..1000));
    rig.store().take_reads();
    assert_eq!(consumer.drain(), crate::harness::numbers(0..1000));
    let reads = rig.store().take_reads();
    assert!(
        reads.queues < 10 && reads.records < 1010,
        "{} reads of {} records",
        reads.queues,
        reads.records
    );
}
