//! Batches: what they hold, and how a bad message or a bad topic is found in one.

use std::collections::BTreeMap;

use broker_core::dispatch::DispatcherState;
use mqtt_codec::{Property, QoS};

use super::*;
use crate::harness::*;

fn batching(rig: &Rig, batch: usize, concurrency: usize) -> Consumer {
    Consumer::with(rig, |settings| {
        (settings.batch, settings.concurrency) = (nonzero(batch), nonzero(concurrency));
    })
}

impl Consumer {
    fn next_turn(&self) -> Option<Turn> {
        let lease = self.rig.queues(|queues| queues.poll_lease(self.id))?;
        Some(lease.read(&*self.rig.store()).unwrap())
    }

    fn finish(&self, turn: Turn, answer: Answer) {
        self.rig.queues(|queues| queues.finish(turn, answer));
    }

    /// Answers every turn that is due. Returns the payloads of each, with its answer.
    fn answer_all(&self, answer: impl Fn(&[String]) -> Answer) -> Vec<(Vec<String>, Answer)> {
        let answer_one = |turn: Turn| {
            let (sent, given) = (payloads(&turn), answer(&payloads(&turn)));
            self.finish(turn, given.clone());
            (sent, given)
        };
        iter::from_fn(|| self.next_turn()).map(answer_one).collect()
    }
}

fn payloads(turn: &Turn) -> Vec<String> {
    turn.dispatches().map(|sent| String::from_utf8(sent.payload.into()).unwrap()).collect()
}

fn taken(turns: &[(Vec<String>, Answer)]) -> Vec<String> {
    let acknowledged = turns.iter().filter(|(_, answer)| *answer == Answer::Ack);
    acknowledged.flat_map(|(sent, _)| sent.clone()).collect()
}

fn unless_it_has(bad: &'static str, answer: Answer) -> impl Fn(&[String]) -> Answer {
    move |sent| if sent.iter().any(|payload| payload == bad) { answer.clone() } else { Answer::Ack }
}

fn publish_one_each(rig: &Rig, topics: Range<usize>) {
    rig.publish_all(topics.map(|number| qos0(&format!("t/{number}"), number)));
}

#[test]
fn one_hot_topic_or_many_quiet_ones_fill_every_batch_and_each_record_is_read_once() {
    let rig = Rig::new();
    let consumer = batching(&rig, 1500, 4);
    for is_hot in [true, false] {
        match is_hot {
            true => rig.publish_all(numbered("hot", 0, 0..3000)),
            false => publish_one_each(&rig, 0..3000),
        }
        rig.store().take_reads();
        let turns = consumer.answer_all(|_| Answer::Ack);
        assert_eq!((turns.len(), taken(&turns)), (2, numbers(0..3000)));
        assert_eq!(rig.store().take_reads().records, 3000);
    }
}

#[test]
fn topics_that_each_fill_a_batch_come_to_be_sent_side_by_side() {
    let rig = Rig::new();
    let consumer = batching(&rig, 8, 4);
    (0..6).for_each(|topic| rig.publish_all(numbered(&format!("t/{topic}"), 0, 0..80)));
    for _ in 0..6 {
        consumer.finish(consumer.next_turn().unwrap(), Answer::Ack);
    }
    assert_eq!(Vec::from_iter(iter::from_fn(|| consumer.next_turn())).len(), 4);
}

#[test]
fn a_batch_keeps_within_its_bytes_and_a_larger_message_goes_first_in_its_own() {
    let rig = Rig::new();
    let consumer = Consumer::with(&rig, |settings| {
        (settings.batch, settings.batch_bytes) = (nonzero(100usize), 1000);
    });
    let large = "x".repeat(5000);
    for (topic, payload) in [("a", "1"), ("b", &large), ("c", "2")] {
        post(&rig, topic, payload);
    }
    let turns = consumer.answer_all(|_| Answer::Ack).into_iter().map(|(sent, _)| sent);
    assert_eq!(Vec::from_iter(turns), [["1"], [large.as_str()], ["2"]]);
}

#[test]
fn a_refused_batch_is_narrowed_to_its_bad_message_and_the_rest_keep_their_order() {
    for topics in [1, 7, 200] {
        let rig = Rig::new();
        let consumer = batching(&rig, 500, 4);
        rig.publish_all((0..200).map(|number| qos0(&format!("t/{}", number % topics), number)));
        let turns = consumer.answer_all(unless_it_has("137", Answer::Nack("no".into())));
        assert!(turns.len() < 25, "{} requests", turns.len());
        let mut sent = Vec::from_iter(taken(&turns).iter().map(|n| n.parse::<usize>().unwrap()));
        sent.sort_by_key(|number| number % topics);
        let mut expected = Vec::from_iter((0..200).filter(|number| *number != 137));
        expected.sort_by_key(|number| number % topics);
        assert_eq!((sent, letters(&rig, OWN).1), (expected, vec!["137".into()]));
    }
}

#[test]
fn a_rejected_message_is_one_dead_letter_across_a_crash_and_a_shortened_turn_loses_nothing() {
    let rig = Rig::new();
    let consumer = batching(&rig, 10, 1);
    post_numbers(&rig, "a", 0..3);
    post_numbers(&rig, "b", 3..6);
    let mut turn = consumer.next_turn().unwrap();
    let causes = BTreeMap::from([(turn.dispatches().nth(1).unwrap().offset, "bad".into())]);
    rig.queues(|queues| queues.reject(&mut turn, &causes)).unwrap();
    assert_eq!(payloads(&turn), ["0", "2", "3", "4", "5"]);
    rig.crash();

    let consumer = batching(&rig, 10, 1);
    let mut turn = consumer.next_turn().unwrap();
    turn.truncate(3);
    assert_eq!(payloads(&turn), ["0", "2", "3"]);
    consumer.finish(turn, Answer::Ack);
    assert_eq!(taken(&consumer.answer_all(|_| Answer::Ack)), ["4", "5"]);
    assert_eq!((letters(&rig, OWN).1, status(&rig).acknowledged), (vec!["1".into()], 5));
}

#[test]
fn a_topic_that_fails_its_batches_is_soon_alone() {
    let rig = Rig::new();
    let consumer = batching(&rig, 500, 4);
    publish_one_each(&rig, 0..500);
    let mut count = 0;
    for delay in [0, 1, 2, 4] {
        rig.advance(secs(delay));
        count += taken(&consumer.answer_all(unless_it_has("3", Answer::Failed("no".into())))).len();
    }
    assert_eq!((count, status(&rig).topics_failing), (499, 1));
    assert_eq!(status(&rig).state, DispatcherState::Retrying);
}

#[test]
fn a_batch_that_fails_is_retried_smaller_and_then_grows_again() {
    let rig = Rig::new();
    let consumer = batching(&rig, 64, 4);
    rig.publish_all(numbered("a", 0, 0..200));
    for (size, delay) in [(64, 1), (16, 2)] {
        let turns = consumer.answer_all(|_| Answer::Failed("too slow".into()));
        assert_eq!(turns[0].0, numbers(0..size));
        rig.advance(secs(delay));
    }
    let turns = consumer.answer_all(|_| Answer::Ack);
    assert_eq!(
        Vec::from_iter(turns.iter().map(|(sent, _)| sent.len())),
        [4, 8, 16, 32, 64, 64, 12]
    );
    assert_eq!(taken(&turns), numbers(0..200));
}

#[test]
fn a_dispatcher_backs_off_and_recovers_as_a_whole() {
    for batch in [1, 100] {
        let rig = Rig::new();
        let consumer = batching(&rig, batch, 64);
        publish_one_each(&rig, 0..3000);
        let mut attempts = 0;
        for _ in 0..300 {
            attempts += consumer.answer_all(|_| Answer::Failed("down".into())).len();
            rig.advance(secs(1));
        }
        assert!(attempts < 120, "{attempts} attempts in five minutes");
        assert_eq!(status(&rig).state, DispatcherState::Down);
        rig.advance(secs(60));
        assert_eq!(taken(&consumer.answer_all(|_| Answer::Ack)).len(), 3000);
        rig.advance(secs(1));
        assert_eq!(status(&rig).state, DispatcherState::Idle);
        assert_eq!(status(&rig).messages_per_second(), 600.0);
    }
}

#[test]
fn a_sound_topic_does_not_wait_behind_many_that_fail() {
    let rig = Rig::new();
    let consumer = Consumer::start(&rig);
    publish_one_each(&rig, 0..1000);
    let answer = |sent: &[String]| match sent[0] == "sound" {
        true => Answer::Ack,
        false => Answer::Failed("no".into()),
    };
    consumer.answer_all(answer);
    post(&rig, "sound", "sound");
    rig.advance(secs(1));
    assert_eq!(taken(&consumer.answer_all(answer)), ["sound"]);
}

#[test]
fn requests_that_hang_give_up_half_the_places_but_only_while_others_wait() {
    let rig = Rig::new();
    let consumer = batching(&rig, 1, 4);
    publish_one_each(&rig, 0..4);
    let hanging = Vec::from_iter(iter::from_fn(|| consumer.next_turn()));
    let in_the_way = |turn: &Turn, waited| rig.queues(|queues| queues.is_in_the_way(turn, waited));
    assert!(!in_the_way(&hanging[3], secs(20)));
    publish_one_each(&rig, 4..50);
    post(&rig, "sound", "sound");
    assert!(!in_the_way(&hanging[3], secs(2)));
    let (yielding, patient): (Vec<_>, Vec<_>) =
        hanging.into_iter().partition(|turn| in_the_way(turn, secs(3)));
    assert_eq!((yielding.len(), patient.len()), (2, 2));
    yielding.into_iter().for_each(|turn| consumer.finish(turn, Answer::Abandoned));
    assert_eq!(payloads(&consumer.next_turn().unwrap()), ["sound"]);
}

#[test]
fn a_slow_consumer_is_not_taken_for_one_that_hangs() {
    let rig = Rig::new();
    let consumer = batching(&rig, 2, 1);
    publish_one_each(&rig, 0..10);
    let in_the_way = |turn: &Turn| rig.queues(|queues| queues.is_in_the_way(turn, secs(10)));
    let first = consumer.next_turn().unwrap();
    assert!(in_the_way(&first));
    rig.advance(secs(5));
    consumer.finish(first, Answer::Ack);
    assert!(!in_the_way(&consumer.next_turn().unwrap()));
}

#[test]
fn a_message_has_its_time_sender_and_properties_even_as_a_replayed_dead_letter() {
    let rig = Rig::new();
    let consumer = Consumer::with(&rig, |settings| settings.attempts = nonzero(1u32));
    let sensor = rig.connect(v5("sensor"));
    sensor.send(qos1("a", "1").id(1).with(Property::ContentType("text/csv")));
    let turn = consumer.next_turn().unwrap();
    let (_, first) = turn.messages().next().unwrap();
    assert_eq!((first.client_id.as_deref(), first.time.is_some()), (Some("sensor"), true));
    consumer.finish(turn, Answer::Nack("no".into()));
    rig.advance(secs(100));
    let letters = page(&rig, OWN, 0..u64::MAX, 10);
    rig.queues(|queues| queues.replay_letters(&letters)).unwrap();

    let (_, mut again) = consumer.next_turn().unwrap().messages().next().unwrap();
    again.offset = first.offset;
    assert_eq!(again, first);
    assert_eq!(again.properties_json(), r#"{"content_type":"text/csv"}"#);
}

#[test]
fn a_qos_0_output_that_finds_no_room_is_not_refused() {
    let roomy = Rig::new();
    let consumer = Consumer::start(&roomy);
    post(&roomy, "t", "1");
    let (_, source) = consumer.next_turn().unwrap().messages().next().unwrap();

    let rig = Rig::with(|settings| settings.max_total_state_bytes = 0);
    let (id, topic) = (Consumer::start(&rig).id, Topic::new("copy").unwrap());
    let retain = |qos| rig.queues(|queues| queues.republish(id, &source, topic, b"1", qos, true));
    assert!(retain(QoS::AtLeastOnce).is_err());
    assert_eq!(retain(QoS::AtMostOnce), Ok(()));
}

#[test]
fn a_loop_through_two_dispatchers_is_cut_where_it_closes() {
    let rig = Rig::new();
    let start = |name: &str| Consumer::with(&rig, |settings| settings.name = name.into());
    let (consumers, mut published) = ([start("a"), start("b")], Vec::new());
    post(&rig, "t", "");
    for _ in 0..5 {
        for (consumer, name) in consumers.iter().zip(["a", "b"]) {
            while let Some(turn) = consumer.next_turn() {
                for (_, source) in turn.messages() {
                    let payload = String::from_utf8(source.payload.clone()).unwrap() + name;
                    let (topic, bytes, qos) =
                        (source.topic.as_topic(), payload.as_bytes(), QoS::AtLeastOnce);
                    rig.queues(|queues| {
                        queues.republish(consumer.id, &source, topic, bytes, qos, false)
                    })
                    .unwrap();
                    published.push(payload);
                }
                consumer.finish(turn, Answer::Ack);
            }
        }
    }
    assert_eq!(published, ["a", "b", "ab", "ba"]);
    assert_eq!(status(&rig).loops_cut, 3);
}
