//! Tests of poison detection, against a remote broker that refuses messages by disconnecting.

use super::*;

#[derive(Debug, Default)]
struct Outcome {
    /// The messages that the remote broker accepted, in order and with duplicates.
    accepted: Vec<u8>,
    letters: Vec<u8>,
    connections: u64,
}

/// Sends five messages. `hangs_up` gets the connection's number and the message's, and may return
/// an error to disconnect with and a delay in seconds.
fn run(qos: QoS, hangs_up: impl Fn(u64, u8) -> Option<(Error, u64)>) -> Outcome {
    let (mut rig, mut outcome) = (Rig::new(|bridge| bridge.qos = qos), Outcome::default());
    let mut backlog = VecDeque::from([1, 2, 3, 4, 5]);
    while let Some(&oldest) = backlog.front() {
        outcome.connections += 1;
        assert!(outcome.connections < 500, "{outcome:?}");
        let mut link = rig.connect(V3);
        link.deliver(qos, backlog.clone());
        if link.is_waiting() {
            link.wait();
        }
        let (mut arriving, mut is_open) = (VecDeque::new(), true);
        loop {
            let (to_remote, to_core) = link.take();
            arriving.extend(to_remote.iter().map(|text| text[8..].parse::<u8>().unwrap()));
            backlog.drain(..to_core.len());
            let Some(number) = arriving.pop_front().filter(|_| is_open) else { break };
            if let Some((cause, secs)) = hangs_up(outcome.connections, number) {
                link.end(&cause, Duration::from_secs(secs));
                is_open = false;
            } else {
                outcome.accepted.push(number);
                // A repeated canary has the packet id of the oldest message.
                link.remote(puback(number.max(oldest)));
            }
        }
        outcome.letters.extend(link.io.letters.iter().map(|(number, _)| number));
    }
    outcome
}

fn closed(is_closing: bool) -> Option<(Error, u64)> {
    is_closing.then_some((Error::Closed, 1))
}

#[test]
fn a_message_that_always_ends_the_connection_is_a_dead_letter_once_another_gets_through() {
    let outcome = run(AtLeastOnce, |_, number| closed(number == 3));
    assert_eq!((outcome.letters, outcome.accepted), (vec![3], vec![1, 2, 2, 4, 5]));
    assert_eq!(outcome.connections, 7);
}

#[test]
fn with_nothing_to_repeat_a_later_message_is_the_canary() {
    for qos in [AtLeastOnce, ExactlyOnce] {
        let outcome = run(qos, |_, number| closed(number <= 2));
        assert_eq!(outcome.letters, [1, 2]);
        assert!(outcome.accepted.ends_with(&[3, 4, 5]), "{outcome:?}");
    }
}

#[test]
fn a_full_remote_costs_no_message_and_no_order_whenever_it_has_room_again() {
    for room_at in 2..100 {
        let is_full = |connection, number| connection < room_at && (connection, number) != (1, 1);
        let mut outcome =
            run(AtLeastOnce, |connection, number| closed(is_full(connection, number)));
        outcome.accepted.dedup();
        assert_eq!((outcome.letters, outcome.accepted), (vec![], vec![1, 2, 3, 4, 5]), "{room_at}");
    }
}

#[test]
fn a_link_that_drops_under_a_long_message_is_not_held_against_it() {
    let uneven = |connection: u64| (Error::Closed, [5u64, 40, 12, 90][connection as usize % 4]);
    let silent = |_: u64| (Error::Silent(Duration::ZERO), 30u64);
    for failure in [&uneven as &dyn Fn(u64) -> (Error, u64), &silent] {
        let cut =
            |connection, number| (number == 3 && connection < 100).then(|| failure(connection));
        let outcome = run(AtLeastOnce, cut);
        assert_eq!((outcome.letters, outcome.accepted), (vec![], vec![1, 2, 3, 4, 5]));
    }
}

#[test]
fn a_disconnect_that_names_the_fault_needs_only_that_the_message_was_alone() {
    let fault = || (Error::Disconnected(ReasonCode::TOPIC_NAME_INVALID), 0);
    let outcome = run(ExactlyOnce, |_, number| (number == 3).then(fault));
    assert_eq!(
        (outcome.letters, outcome.accepted, outcome.connections),
        (vec![3], vec![1, 2, 4, 5], 3)
    );
}

#[test]
fn a_link_that_ends_every_connection_at_the_same_age_is_not_held_against_a_long_message() {
    let (mut rig, age) = (Rig::new(|_| {}), Duration::from_secs(3));
    for _ in 0..30 {
        let mut link = rig.connect(V5);
        let began = link.now;
        link.deliver(AtLeastOnce, 1..=2);
        if link.is_waiting() {
            link.wait();
        }
        assert_eq!(link.take().0[0], "PUBLISH 1", "there was a trial");
        let left = age - (link.now - began);
        link.end(&Error::Closed, left);
    }
}
