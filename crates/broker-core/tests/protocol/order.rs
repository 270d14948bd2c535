//! A connected client gets messages in the order that they were published, whatever their QoS.

use crate::harness::*;

/// Numbered messages at QoS levels that a seed picks.
fn mixed(seed: u64, range: std::ops::Range<usize>) -> Vec<Message> {
    let mut rng = fastrand::Rng::with_seed(seed);
    range.map(|number| Message::new("t", number, rng.u8(0..=2))).collect()
}

#[test]
fn a_device_that_is_taken_over_does_not_look_dead_to_a_watcher_with_a_full_window() {
    let rig = Rig::new();
    let watcher = rig.subscriber(v5("watcher").with(receive_maximum(1)), "status", 1);
    rig.publish(qos1("status", "fills the window"));
    let _old = rig.connect(v3("device").will(qos1("status", "Offline")));
    rig.connect(v3("device")).publish(qos0("status", "Online"));
    assert_eq!(watcher.drain_payloads(), ["fills the window", "Offline", "Online"]);
}

#[test]
fn a_session_or_a_group_that_is_behind_keeps_any_mix_of_qos_in_order() {
    for (seed, filter) in (0..20).zip(["t", "$share/g/t"].into_iter().cycle()) {
        let rig = Rig::new();
        let login = v5("reader").with(receive_maximum(1 + seed as u16 % 5));
        let reader = rig.subscriber(if seed < 10 { login } else { login.persistent() }, filter, 2);
        let mut received = Vec::new();
        for round in 0..10 {
            rig.publish_all(mixed(seed + round as u64, round * 30..(round + 1) * 30));
            let messages = reader.messages();
            reader.acknowledge(&messages);
            received.extend(messages);
        }
        received.extend(reader.drain());
        assert_eq!(payloads(&received), numbers(0..300), "seed {seed}");
        assert_eq!(rig.stats().pending_bytes, 0);
    }
}

#[test]
fn live_qos_0_follows_the_resends_and_the_backlog_of_a_client_that_returns() {
    let (rig, login) = (Rig::new(), v5("reader").persistent().with(receive_maximum(2)));
    let first = rig.subscriber(login.clone(), "t", 1);
    rig.publish_all(numbered("t", 1, 0..5));
    first.vanish();
    rig.hold_fetches();
    let second = rig.resume(login);
    rig.publish(qos0("t", 5));
    second.expect_nothing();
    rig.release_fetches();
    assert_eq!(second.drain_payloads(), numbers(0..6));
}

#[test]
fn qos_0_does_not_wait_for_acknowledgements_once_no_older_message_waits() {
    let rig = Rig::new();
    let reader = rig.subscriber(v5("reader").with(receive_maximum(1)), "t", 1);
    rig.publish_all([qos1("t", 0), qos0("t", 1), qos1("t", 2), qos0("t", 3)]);
    let first = reader.messages();
    assert_eq!(payloads(&first), ["0", "1"]);
    reader.acknowledge(&first);
    rig.publish(qos0("t", 4));
    assert_eq!(payloads(&reader.messages()), ["2", "3", "4"]);
}

#[test]
fn a_reader_that_is_too_far_behind_loses_the_newest_qos_0_and_gets_the_rest_in_order() {
    for filter in ["t", "$share/g/t"] {
        let rig = Rig::with(|settings| settings.max_pending_bytes = 2000);
        let reader = rig.subscriber(v5("reader").with(receive_maximum(1)), filter, 1);
        rig.publish_all((0..1000).map(|number| Message::new("t", number, number as u8 % 2)));
        let received =
            Vec::from_iter(reader.drain().iter().map(|one| one.payload.parse::<u64>().unwrap()));
        assert!(received.is_sorted());
        assert_eq!(received.iter().filter(|number| *number % 2 == 1).count(), 500);
        assert_eq!(received.len() as u64 + rig.stats().drops.slow_client, 1000);
        assert!(rig.stats().drops.slow_client > 450, "what each waiting message costs is counted");
    }
}
