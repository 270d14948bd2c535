//! Looking into the backlog of a session or group, skipping a message, and rewinding.

use broker_core::admin::{BacklogOf, Waiting};
use broker_core::dispatch::{Letters, QueueError, SKIPPED};
use mqtt_codec::Filter;

use super::*;

const GROUP: &str = "$share/g/ship/#";

pub(crate) fn look(rig: &Rig, of: BacklogOf<'_>) -> Vec<Waiting> {
    let (mut all, mut next) = (Vec::new(), Some(0));
    while let Some(from) = next {
        let read = rig.broker(|broker, now| broker.admin(now).read_backlog(of, from, 3));
        let page = read.unwrap().run(&*rig.store()).unwrap();
        all.extend(page.items);
        next = page.next;
    }
    all
}

pub(crate) fn waiting(rig: &Rig, of: BacklogOf<'_>) -> Vec<String> {
    texts(&Vec::from_iter(look(rig, of).into_iter().map(|waiting| waiting.message)))
}

pub(crate) fn skip(rig: &Rig, of: BacklogOf<'_>, payload: &str) {
    let found = look(rig, of).into_iter().find(|found| found.message.payload == payload.as_bytes());
    let skip =
        || rig.broker(|broker, now| broker.admin(now).skip(of, found.as_ref().unwrap()).err());
    assert_eq!([skip(), skip()], [None, Some(QueueError::NotWaiting)]);
}

pub(crate) fn rewind(rig: &Rig, of: BacklogOf<'_>, position: &str) {
    rig.broker(|broker, now| broker.admin(now).rewind(of, position.parse().unwrap())).unwrap();
}

fn replay_skipped(rig: &Rig) -> Result<usize, QueueError> {
    let read =
        rig.queues(|queues| queues.read_letters(Letters::Dispatcher(SKIPPED), 0..u64::MAX, 10));
    let page = read.run(&*rig.store()).unwrap();
    rig.queues(|queues| queues.replay_letters(&page))
}

/// The filter of a session's own subscription and of a group's, with the name of each backlog.
fn readers() -> [(&'static str, BacklogOf<'static>); 2] {
    let group = BacklogOf::Group(Filter::new(GROUP).unwrap());
    [("ship/#", BacklogOf::Session("reader".into())), (GROUP, group)]
}

fn login() -> Login {
    v5("reader").persistent().with(receive_maximum(2))
}

#[test]
fn a_backlog_shows_what_is_in_flight_and_what_waits() {
    for (filter, of) in readers() {
        let rig = Rig::new();
        let _client = rig.subscriber(login(), filter, 1);
        rig.publish_all(numbered("ship/a", 1, 0..8).into_iter().chain([qos1("shore", "other")]));
        assert_eq!(waiting(&rig, of), numbers(0..8));
        assert!(
            look(&rig, of).iter().map(|found| found.is_in_flight).eq((0..8).map(|index| index < 2))
        );
    }
}

#[test]
fn a_skipped_message_becomes_a_dead_letter_of_that_reader_alone_and_can_be_replayed() {
    for (filter, of) in readers() {
        let rig = Rig::with_snapshots();
        rig.subscriber(v3("other").persistent(), "ship/#", 1).disconnect();
        let client = rig.subscriber(login(), filter, 1);
        rig.publish_all(numbered("ship/a", 1, 0..6));
        client.vanish();
        ["0", "4"].into_iter().for_each(|payload| skip(&rig, of, payload));
        rig.force_snapshot();
        rig.crash();
        assert_eq!(waiting(&rig, of), ["1", "2", "3", "5"]);
        let client = rig.resume(login());
        assert_eq!(client.drain_payloads(), ["1", "2", "3", "5"]);

        client.disconnect();
        rig.advance(millis(300));
        assert_eq!(replay_skipped(&rig), Ok(2));
        rig.force_snapshot();
        rig.crash();
        assert_eq!(rig.resume(login()).drain_payloads(), ["0", "4"]);
        assert_eq!(rig.resume(v3("other").persistent()).drain_payloads(), numbers(0..6));
    }
}

#[test]
fn skipping_a_qos_2_message_in_flight_releases_its_packet_id() {
    let (rig, of) = (Rig::new(), readers()[0].1);
    let client = rig.subscriber(login(), "ship/#", 2);
    rig.publish(qos2("ship/a", "poison"));
    let sent = client.message();
    client.vanish();
    skip(&rig, of, "poison");
    let client = rig.resume(login());
    client.expect(PubRel(sent.id, OK));
    client.expect_nothing();

    rig.broker(|broker, now| broker.admin(now).drop_session("reader"));
    assert_eq!(replay_skipped(&rig), Err(QueueError::ReaderEnded));
}

#[test]
fn a_rewound_reader_gets_the_past_and_then_its_backlog_across_crashes() {
    for ((filter, of), qos) in readers().into_iter().flat_map(|reader| [(reader, 1), (reader, 2)]) {
        let rig = keeping(Rig::on_disk());
        rig.publish(qos1("ship/a", "too early"));
        rig.advance(secs(100));
        let client = rig.subscriber(login(), filter, qos);
        rig.publish_all(numbered("ship/a", 2 * (qos - 1), 0..20));
        assert_eq!(client.drain().len(), 20);
        client.disconnect();
        rig.publish_all(numbered("ship/a", qos, 20..25));
        rewind(&rig, of, "-1m");
        assert_eq!(waiting(&rig, of), numbers(0..25));

        let mut received = Vec::new();
        for _ in 0..4 {
            rig.crash();
            let client = rig.resume(login());
            let window = client.messages();
            client.acknowledge(&window);
            received.extend(window);
            rig.advance(millis(300));
        }
        rig.crash();
        received.extend(rig.resume(login()).drain());
        assert_eq!(payloads(&received), numbers(0..25), "{filter} at QoS {qos}");
    }
}

#[test]
fn a_rewind_needs_a_history_and_starts_at_once_for_a_connected_client() {
    for (filter, of) in readers() {
        let rig = Rig::new();
        let client = rig.subscriber(v3("reader"), filter, 1);
        let refused =
            rig.broker(|broker, now| broker.admin(now).rewind(of, "-1h".parse().unwrap()));
        assert_eq!(refused.err(), Some(QueueError::NoHistory));
        let rig = keeping(rig);
        rig.publish_all(numbered("ship/a", 0, 0..3));
        rewind(&rig, of, "earliest");
        rig.publish(qos1("ship/a", 3));
        assert_eq!(client.drain_payloads(), [numbers(0..3), numbers(0..4)].concat());
    }
}

#[test]
fn a_rewind_adds_what_the_backlog_lacks_in_its_place() {
    for ((filter, of), qos) in readers().into_iter().flat_map(|reader| [(reader, 1), (reader, 2)]) {
        let rig = keeping(Rig::new());
        rig.subscriber(login(), filter, qos).disconnect();
        rig.publish_all([qos1("ship/a", 0), qos0("ship/a", "too early")]);
        rig.advance(secs(100));
        rig.publish_all((1..20).map(|number| Message::new("ship/a", number, (number % 3) as u8)));
        rewind(&rig, of, "-1m");
        rig.publish(qos1("ship/a", 20));
        rig.crash();
        assert_eq!(rig.resume(login()).drain_payloads(), numbers(0..21), "{filter} at QoS {qos}");
    }
}

#[test]
fn a_rewind_just_after_a_crash_repeats_what_was_sent_at_qos_2() {
    for (filter, of) in readers() {
        let rig = keeping(Rig::new());
        let client = rig.subscriber(login(), filter, 2);
        rig.publish_all(numbered("ship/a", 2, 0..2));
        assert_eq!(client.drain().len(), 2);
        rig.crash();
        rewind(&rig, of, "earliest");
        assert_eq!(rig.resume(login()).drain_payloads(), numbers(0..2), "{filter}");
    }
}

#[test]
fn a_skip_ends_both_deliveries_of_a_message_that_a_rewind_has_sent_again() {
    let (rig, of) = (keeping(Rig::new()), readers()[0].1);
    let client = rig.subscriber(login(), "ship/#", 1);
    rig.publish(qos1("ship/a", "poison"));
    rewind(&rig, of, "earliest");
    assert_eq!(payloads(&client.messages()), ["poison", "poison"]);
    client.vanish();
    skip(&rig, of, "poison");
    rig.resume(login()).expect_nothing();
}
