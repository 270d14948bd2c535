//! What one client, and all together, may take of the broker.

use broker_core::access::Login as Who;
use mqtt_codec::Version;

use crate::harness::*;

const KIB: usize = 1024;

#[test]
fn a_session_at_its_limit_gets_no_new_subscription_but_may_change_or_replace_one() {
    let rig = Rig::with(|settings| settings.max_subscriptions = 2);
    let client = rig.connect(v5("c"));
    client.send(Subscribe(1, ["a", "b", "c", "a"].map(|name| filter(name, 0)).into()));
    client.expect(SubAck(1, vec![OK, OK, Reason::QUOTA_EXCEEDED, OK]));
    client.unsubscribe("b");
    client.subscribe("c", 0);
    assert_eq!(rig.stats().subscriptions_refused, 1);
}

#[test]
fn a_packet_with_more_filters_than_can_be_applied_at_once_is_refused_whole() {
    let rig = Rig::new();
    for packet in [Subscribe(1, vec![filter("a", 0); 65_536]), Unsubscribe(1, vec!["a"; 65_536])] {
        let client = rig.connect(v5("c").persistent());
        client.send(packet);
        client.expect_disconnect(Reason::PACKET_TOO_LARGE);
    }
    assert_eq!(rig.stats().subscriptions, 0);
}

fn ten_a_second() -> Rig {
    Rig::with(|settings| settings.max_publish_rate = Some(nonzero(10)))
}

#[test]
fn a_fast_publisher_is_read_at_its_rate_and_loses_nothing() {
    let rig = ten_a_second();
    let (watcher, client) = (rig.subscriber(v3("w"), "a", 1), rig.connect(v3("c").keep_alive(1)));
    client.publish_all(numbered("a", 1, 0..10));
    assert!(!client.is_paused());
    client.publish_all(numbered("a", 1, 10..50));
    for _ in 0..39 {
        rig.advance(millis(100));
        assert!(client.is_paused());
    }
    rig.advance(millis(100));
    assert!(!client.is_paused());
    client.ping();
    assert_eq!(watcher.drain_payloads(), numbers(0..50));
}

#[test]
fn a_flood_is_cut_off_and_what_is_past_the_cut_is_not_acknowledged() {
    let rig = ten_a_second();
    let client = rig.connect(v5("c"));
    client.send_all((1..=200).map(|id| qos1("a", id).id(id)));
    (1..=100).for_each(|id| client.expect(PubAck(id, Reason::NO_MATCHING_SUBSCRIBERS)));
    client.expect_disconnect(Reason::MESSAGE_RATE_TOO_HIGH);

    let program = rig.dial_as(Who::Embedded, v5("")).accepted();
    program.publish_all(numbered("a", 1, 0..200));
    assert!(!program.is_paused());
}

/// A client that has sent the first `sent_bytes` of a large packet, and the rest of that.
fn begin_packet(rig: &Rig, name: &str, sent_bytes: usize) -> (Client, Vec<u8>) {
    let client = rig.connect(v5(name));
    let mut bytes = Publish(qos1("a", "x".repeat(200 * KIB))).to_bytes(Version::V5);
    let rest = bytes.split_off(sent_bytes);
    client.send_bytes(&bytes);
    (client, rest)
}

#[test]
fn the_largest_unfinished_packets_give_way_and_not_the_latest() {
    let rig = Rig::with(|settings| settings.max_total_unfinished_bytes = 100 * KIB);
    let (hog, _) = begin_packet(&rig, "hog", 90 * KIB);
    let modest = ["a", "b"].map(|name| begin_packet(&rig, name, 6 * KIB));
    hog.expect_disconnect(Reason::QUOTA_EXCEEDED);
    assert_eq!(rig.stats().unfinished_bytes, 12 * KIB as u64);

    for (client, rest) in modest {
        client.send_bytes(&rest);
        client.expect(PubAck(1, Reason::NO_MATCHING_SUBSCRIBERS));
    }
    assert_eq!((rig.stats().unfinished_bytes, rig.stats().connections_shed), (0, 1));
}

#[test]
fn a_lone_packet_always_fits() {
    let rig = Rig::with(|settings| settings.max_total_unfinished_bytes = KIB);
    let (client, rest) = begin_packet(&rig, "c", 150 * KIB);
    client.send_bytes(&rest);
    client.expect(PubAck(1, Reason::NO_MATCHING_SUBSCRIBERS));
}

fn stalled(rig: &Rig, login: Login, topic: &str, qos: u8) -> Client {
    let client = rig.subscriber(login, topic, qos);
    client.stop_reading();
    client
}

#[test]
fn stalled_clients_together_stay_within_the_total_and_starve_nobody() {
    for qos in [0, 1] {
        let rig = Rig::with(|settings| settings.max_total_pending_bytes = 200 * KIB);
        let slow = Vec::from_iter((0..10).map(|_| stalled(&rig, v5(""), "a", qos)));
        let (quick, publisher) = (rig.subscriber(v5("quick"), "a", qos), rig.connect(v5("p")));
        for _ in 0..100 {
            publisher.publish(Message::new("a", "x".repeat(KIB), qos));
            assert_eq!(quick.drain().len(), 1);
            assert!(rig.stats().pending_bytes <= 200 * KIB as u64);
        }
        for client in slow {
            client.read_again();
            assert_eq!(client.drain().len() == 100, qos == 1);
        }
        assert_eq!(rig.stats().pending_bytes, 0);
    }
}

#[test]
fn a_payload_that_many_wait_for_counts_once() {
    let rig = Rig::with(|settings| settings.max_total_pending_bytes = 200 * KIB);
    let slow = Vec::from_iter((0..10).map(|_| stalled(&rig, v5(""), "a", 0)));
    rig.publish(qos0("a", "x".repeat(100 * KIB)));
    assert_eq!(rig.stats().pending_bytes / KIB as u64, 100);
    slow.iter().for_each(Client::read_again);
    assert!(slow.iter().all(|client| client.messages().len() == 1));
}

#[test]
fn stalled_clients_with_one_large_live_message_each_are_closed() {
    let rig = Rig::with(|settings| settings.max_total_pending_bytes = 200 * KIB);
    let _slow = Vec::from_iter(numbers(0..10).iter().map(|name| {
        let client = stalled(&rig, v3(name), name, 0);
        rig.publish(qos0(name, "x".repeat(60 * KIB)));
        rig.advance(millis(100));
        assert!(rig.stats().pending_bytes <= 200 * KIB as u64);
        client
    }));
    assert!(rig.stats().connections_shed >= 7);
}

#[test]
fn messages_that_wait_behind_retained_ones_are_shared_and_bounded_too() {
    let rig = Rig::with(|settings| settings.max_total_pending_bytes = 200 * KIB);
    rig.publish_all(["a/1", "a/2"].map(|topic| qos1(topic, "retained").retained()));
    let stuck = || rig.subscriber(v5("").with(receive_maximum(1)), "a/#", 1);
    let slow = Vec::from_iter((0..10).map(|_| stuck()));
    rig.publish(qos0("a", "x".repeat(100 * KIB)));
    assert_eq!(rig.stats().pending_bytes / KIB as u64, 100);
    for client in &slow[..5] {
        let lengths = client.drain().into_iter().map(|message| message.payload.len());
        assert!(lengths.eq([8, 8, 100 * KIB]));
    }
    slow.iter().for_each(Client::vanish);

    let _slow = Vec::from_iter((0..10).map(|index| {
        let client = stuck();
        client.subscribe(&format!("own/{index}"), 0);
        rig.publish(qos0(&format!("own/{index}"), "x".repeat(60 * KIB)));
        assert!(rig.stats().pending_bytes <= 200 * KIB as u64);
        client
    }));
}

#[test]
fn the_default_limits_on_memory_add_up_to_less_than_the_process_may_use() {
    for mib in [64, 128, 256, 512, 1024, 4096, 65_536] {
        let settings = broker_core::Settings::for_memory(mib << 20);
        let buffers_bytes = settings.max_total_pending_bytes + settings.max_total_unfinished_bytes;
        assert!(buffers_bytes + settings.max_total_state_bytes < (mib << 20) / 10 * 9, "{mib} MiB");
        assert!(settings.max_packet_bytes < settings.max_total_unfinished_bytes, "{mib} MiB");
    }
}

#[test]
fn a_flood_of_retained_topics_stops_at_its_share_of_memory_and_leaves_room_for_sessions() {
    let rig = Rig::with(|settings| settings.max_total_state_bytes = 100 * KIB);
    let flood = rig.connect(v5("flood"));
    let is_taken = |number: &usize| {
        flood.send(qos1(&format!("{number:400}"), "m").retained());
        flood.try_receive() != Some(PubAck(1, Reason::QUOTA_EXCEEDED))
    };
    let taken = (0..1000).take_while(is_taken).count();
    assert!((100..200).contains(&taken), "{taken} were taken");
    flood.publish(qos1(&format!("{:400}", 0), "a topic that exists").retained());
    let reader = rig.subscriber(v5("reader").persistent(), "new", 1);
    flood.publish(qos0("new", "live").retained());
    assert_eq!(reader.drain_payloads(), ["live"]);
    assert_eq!(rig.stats().retained_messages, taken as u64);
}

#[test]
fn nothing_overtakes_a_publish_refused_for_memory_and_its_client_is_told_when_there_is_some() {
    let rig = Rig::with(|settings| settings.max_total_state_bytes = 100 * KIB);
    let topic = |number: usize| format!("{number:400}");
    rig.publish_all((0..200).map(|number| qos0(&topic(number), "m").retained()));
    let device = rig.connect(v5("device").with(RequestProblemInformation(false)));
    for message in [qos1("new", "first").retained(), qos1("new", "overtaker")] {
        device.send(message);
        device.expect(PubAck(1, Reason::QUOTA_EXCEEDED));
    }
    // Room for a topic or two is not yet worth a reconnection.
    rig.publish_all((0..2).map(|number| qos0(&topic(number), "").retained()));
    rig.advance(secs(1));
    device.ping();
    rig.publish_all((2..10).map(|number| qos0(&topic(number), "").retained()));
    rig.advance(secs(1));
    device.expect_disconnect(Reason::QUOTA_EXCEEDED);
}

#[test]
fn topics_that_exist_go_on_however_many_new_ones_are_refused_for_memory() {
    let rig = Rig::with(|settings| settings.max_total_state_bytes = 100 * KIB);
    let gateway = rig.connect(v5("gateway").with(RequestProblemInformation(false)));
    gateway.publish(qos1("old", "first").retained());
    gateway.publish_all((0..200).map(|number| qos0(&format!("{number:400}"), "m").retained()));
    for number in 0..4100 {
        gateway.send(qos1(&format!("new/{number}"), "m").retained());
        gateway.expect(PubAck(1, Reason::QUOTA_EXCEEDED));
    }
    gateway.publish(qos1("old", "second").retained());
    assert_eq!(rig.retained("old"), ["second"]);
}

#[test]
fn one_sessions_long_filters_leave_memory_for_the_subscriptions_of_others() {
    let rig = Rig::with(|settings| settings.max_total_state_bytes = 100 * KIB);
    let hog = rig.connect(v5("hog"));
    hog.send(Subscribe(1, (0..100).map(|number| filter(&format!("{number:1000}"), 0)).collect()));
    assert!((15..30).contains(&rig.stats().subscriptions));
    rig.subscriber(v5("other").persistent(), "t", 1);
}
