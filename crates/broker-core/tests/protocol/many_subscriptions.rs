//! Sessions with so many subscriptions that a page of their backlog cannot read them all.

use std::collections::{BTreeMap, VecDeque};

use crate::harness::*;

const FILTERS: usize = 3000;

fn wide_client(rig: &Rig, login: Login) -> Client {
    let client = rig.connect(login);
    (0..FILTERS).for_each(|number| client.subscribe(&format!("unit/{number}"), 1));
    client
}

fn one_for_each(rounds: usize) -> impl Iterator<Item = Message> {
    (0..rounds * FILTERS).map(|number| qos1(&format!("unit/{}", number * 7 % FILTERS), number))
}

#[test]
fn draining_costs_no_more_than_the_messages() {
    let rig = Rig::new();
    wide_client(&rig, v3("wide").persistent()).disconnect();
    rig.publish_all(one_for_each(3));
    rig.crash();

    let drained = rig.resume(v3("wide").persistent()).drain_payloads();
    assert_eq!(drained, numbers(0..3 * FILTERS));
    let reads = rig.store().take_reads();
    assert!(reads.queues <= 3 * drained.len() && reads.records <= 3 * drained.len(), "{reads:?}");
}

#[test]
fn subscriptions_made_while_behind_are_counted_and_drained_from_their_own_starts() {
    let rig = Rig::new();
    rig.subscriber(v3("other").persistent(), "unit/2999", 1).disconnect();
    let slow = rig.subscriber(v5("slow").with(receive_maximum(1)).persistent(), "first", 1);
    rig.publish_all([qos1("first", "sent"), qos1("first", "waiting")]);
    rig.publish_all(vec![qos1("unit/2999", "too early"); 2000]);
    (0..FILTERS).for_each(|number| slow.subscribe(&format!("unit/{number}"), 1));
    rig.publish_all(one_for_each(1));
    let backlog = || rig.broker(|broker, now| broker.admin(now).session("slow")).unwrap().backlog;
    backlog();
    rig.advance(secs(1));
    assert_eq!(backlog().messages, 1 + FILTERS as u64);
    let reads = rig.store().take_reads();
    assert!(reads.queues <= 3 * FILTERS, "{reads:?}");

    assert_eq!(slow.drain_payloads()[2..], numbers(0..FILTERS));
    let reads = rig.store().take_reads();
    assert!(reads.queues <= 20 * FILTERS && reads.records <= 3 * FILTERS, "{reads:?}");
}

#[test]
fn damage_that_a_seek_passes_is_reported_and_costs_that_message_alone() {
    let rig = Rig::new();
    wide_client(&rig, v3("wide").persistent()).disconnect();
    rig.publish(qos1("unit/5", "damaged"));
    rig.publish_all(one_for_each(1));
    rig.damage("damaged");
    assert_eq!(rig.resume(v3("wide").persistent()).drain_payloads(), numbers(0..FILTERS));
    assert!(rig.stats().corrupt_records > 0);
}

#[test]
fn every_message_arrives_once_and_in_order_as_subscriptions_and_connections_change() {
    // Each topic matches 32 of these, which is more queues than one read takes.
    let name = |wild: u8, bits: u8| {
        let level = |bit: u8| {
            if wild >> bit & 1 == 1 { "+" } else { ["a", "b"][usize::from(bits >> bit & 1)] }
        };
        (0..5).map(level).collect::<Vec<_>>().join("/")
    };
    let matches = |filter: &str, topic: &str| {
        filter.split('/').zip(topic.split('/')).all(|(wanted, own)| wanted == "+" || wanted == own)
    };
    for seed in 0..12 {
        let (rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let login = v5("wide").with(receive_maximum([1, 5, 100][seed as usize % 3])).persistent();
        let mut client = rig.connect(login.clone());
        // Each filter with the first message that it takes, and the messages not yet received.
        let (mut filters, mut waiting) = (BTreeMap::new(), VecDeque::new());
        let (mut published, mut received) = (0, Vec::new());
        for round in 0..900 {
            let filter =
                name(rng.u8(..) & if seed % 2 == 0 { rng.u8(..) } else { u8::MAX }, rng.u8(..));
            match if round < 300 { 0 } else { rng.u8(..20) } {
                0..3 => {
                    client.subscribe(&filter, 1);
                    filters.entry(filter).or_insert(published);
                }
                3..6 if filters.remove(&filter).is_some() => client.unsubscribe(filter.leak()),
                6 => {
                    client.disconnect();
                    waiting.push_back((published, name(0, 0)));
                    rig.publish(qos1(&name(0, 0), published));
                    published += 1;
                    client = rig.resume(login.clone());
                    received.clear();
                }
                7..13 => client.acknowledge(&std::mem::take(&mut received)),
                _ => {
                    let topics = Vec::from_iter((0..rng.usize(..4)).map(|_| name(0, rng.u8(..))));
                    let numbered = Vec::from_iter((published..).zip(topics));
                    published += numbered.len();
                    rig.publish_all(numbered.iter().map(|(number, topic)| qos1(topic, number)));
                    waiting.extend(numbered);
                }
            }
            waiting.retain(|(number, topic)| {
                filters.iter().any(|(filter, first)| first <= number && matches(filter, topic))
            });
            let messages = client.messages();
            for message in messages.iter().filter(|message| !message.dup) {
                let expected = waiting.pop_front().map(|(number, _)| number.to_string());
                assert_eq!(Some(&message.payload), expected.as_ref(), "seed {seed}");
            }
            received.extend(messages);
        }
        client.acknowledge(&received);
        let rest = Vec::from_iter(waiting.iter().map(|(number, _)| number.to_string()));
        assert_eq!(client.drain_payloads(), rest, "seed {seed}");
    }
}
