use std::num::NonZeroU32;
use std::sync::Arc;

use mqtt_codec::{Properties, PropertiesBuf, Property, QoS, RetainHandling, SubscribeOptions};

use super::*;
use crate::ids::{DispatcherId, Sequence};
use crate::pattern::Pattern;

const NUMBER: SessionNumber = SessionNumber(Offset::new(300));
const QUEUE: QueueId = QueueId::new(0x0807_0605_0403_0201);
const AT: Offset = Offset::new(9);

fn delivery(stage: Stage, source: Source) -> Delivery {
    let subscription_ids = NonZeroU32::new(5).into_iter().collect();
    let options = DeliveryOptions { qos: QoS::ExactlyOnce, retain: true, subscription_ids };
    Delivery { sequence: Sequence(7), stage, source, options }
}

/// Every tag, with the bytes that it is stored as. These bytes never change.
fn samples(properties: &PropertiesBuf) -> Vec<(Record<'_>, &'static [u8])> {
    let topic = Topic::new("a/b").unwrap();
    let message = Message {
        topic,
        qos: QoS::AtLeastOnce,
        retain: true,
        expires_at: Some(Timestamp(128)),
        properties: properties.as_properties(),
        payload: b"hi",
    };
    let stored = |origin, publisher| {
        Record::Message(StoredMessage { origin, time: None, publisher, message })
    };
    let sender = |user| Some(Sender { client_id: "c", user });
    let session = |change| Record::Session(NUMBER, change);
    let subscription = Subscription {
        filter: "a/+".parse().unwrap(),
        options: SubscribeOptions {
            no_local: true,
            retain_handling: RetainHandling::Never,
            ..SubscribeOptions::new(QoS::AtLeastOnce)
        },
        id: NonZeroU32::new(5),
        purpose: Purpose::Bridge(QoS::AtMostOnce),
        span: AT..Offset::MAX,
        retained: Some(Box::new(RetainedCursor { as_of: AT, after: Some(topic.to_buf()) })),
    };
    let plain = |retain_handling| {
        session(SessionChange::Subscribed(Subscription {
            filter: "a".parse().unwrap(),
            options: SubscribeOptions {
                retain_as_published: true,
                retain_handling,
                ..SubscribeOptions::new(QoS::AtMostOnce)
            },
            id: None,
            purpose: Purpose::Plain,
            span: AT..AT,
            retained: None,
        }))
    };
    let progress = Progress {
        checkpoint: AT,
        qos2_end: Offset::new(4),
        next_sequence: Sequence(8),
        deliveries: vec![
            delivery(Stage::ToResend, Source::Retained(AT)),
            delivery(Stage::Released, Source::Group(QUEUE, AT)),
        ],
    };
    let will = Will {
        owner: Owner::User("u".into()),
        topic: topic.to_buf(),
        qos: QoS::AtMostOnce,
        retain: false,
        delay_secs: 3,
        expiry_secs: Some(4),
        properties: properties.clone(),
        payload: b"hi"[..].into(),
    };
    let filter = "$share/g/a".parse().unwrap();
    let group = GroupProgress { filter, checkpoint: AT, unsettled: vec![AT], handed_over: vec![] };
    let presence = Presence { expiry_secs: 60, closed_at: Some(Timestamp(2)) };
    let published = delivery(Stage::Published, Source::Subscription(QUEUE, AT));
    let scope = Scope::new("a".parse().unwrap(), vec!["b".parse().unwrap()]);
    let feed = Feed { queue: QUEUE, scope: Some(scope), span: Offset::new(4)..AT };
    let id = PacketId::FIRST;
    vec![
        (stored(Origin::Plain, None), b"\x01\0\0\x01\x01\x01\x80\x01\x03a/b\x02\x01\x01\x02hi"),
        (
            stored(Origin::Receipt(NUMBER, id), sender(None)),
            b"\x01\x01\xac\x02\x01\x01\x01c\x01\x01\x01\x80\x01\x03a/b\x02\x01\x01\x02hi",
        ),
        (
            stored(Origin::Will("c"), None),
            b"\x01\x02\x01c\0\x01\x01\x01\x80\x01\x03a/b\x02\x01\x01\x02hi",
        ),
        (Record::SessionOpened(NUMBER, "c", Owner::Anybody), b"\x02\xac\x02\x01c\0"),
        (
            Record::SessionOpened(NUMBER, "c", Owner::User("u".into())),
            b"\x02\xac\x02\x01c\x01\x01u",
        ),
        (Record::SessionOpened(NUMBER, "c", Owner::Program), b"\x02\xac\x02\x01c\x02"),
        (Record::SessionOpened(NUMBER, "c", Owner::Bridge), b"\x02\xac\x02\x01c\x03"),
        (Record::SessionEnded(NUMBER), b"\x03\xac\x02"),
        (session(SessionChange::Presence(presence)), b"\x04\xac\x02\x01\x3c\x01\x02"),
        (
            session(SessionChange::Subscribed(subscription)),
            b"\x04\xac\x02\x02\x03a/+\x01\x01\0\x02\x01\x05\x01\0\
              \x09\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01\x01\x09\x01\x03a/b",
        ),
        (plain(RetainHandling::Always), b"\x04\xac\x02\x02\x01a\0\0\x01\0\0\0\x09\x09\0"),
        (plain(RetainHandling::IfNew), b"\x04\xac\x02\x02\x01a\0\0\x01\x01\0\0\x09\x09\0"),
        (
            session(SessionChange::Unsubscribed(QUEUE)),
            b"\x04\xac\x02\x03\x01\x02\x03\x04\x05\x06\x07\x08",
        ),
        (
            session(SessionChange::Progress(progress)),
            b"\x04\xac\x02\x04\x09\x04\x08\x02\x07\0\x02\x09\x02\x01\x01\x05\
              \x07\x02\x03\x01\x02\x03\x04\x05\x06\x07\x08\x09\x02\x01\x01\x05",
        ),
        (
            session(SessionChange::Published(published)),
            b"\x04\xac\x02\x05\x07\x01\x01\x01\x02\x03\x04\x05\x06\x07\x08\x09\x02\x01\x01\x05",
        ),
        (
            session(SessionChange::Published(delivery(Stage::Published, Source::Unstored))),
            b"\x04\xac\x02\x05\x07\x01\0\x02\x01\x01\x05",
        ),
        (session(SessionChange::Released(Sequence(7))), b"\x04\xac\x02\x06\x07"),
        (session(SessionChange::Completed(Sequence(7))), b"\x04\xac\x02\x07\x07"),
        (session(SessionChange::ReceiptHeld(id)), b"\x04\xac\x02\x08\x01"),
        (session(SessionChange::ReceiptReleased(id)), b"\x04\xac\x02\x09\x01"),
        (
            Record::Retained(topic, RetainedMessage { offset: AT, expires_at: None }),
            b"\x05\x03a/b\x09\0",
        ),
        (Record::WillByClientId("c", WillChange::Cleared), b"\x06\x01c\0"),
        (
            Record::WillByClientId("c", WillChange::Set(Arc::new(will))),
            b"\x06\x01c\x01\x01\x01u\0\0\x03\x01\x04\x03a/b\x02\x01\x01\x02hi",
        ),
        (Record::WillByClientId("c", WillChange::DueAt(Timestamp(2))), b"\x06\x01c\x02\x02"),
        (Record::Will("c", Owner::User("u".into()), WillChange::Cleared), b"\x0e\x01c\x01\x01u\0"),
        (
            stored(Origin::Plain, sender(Some("u"))),
            b"\x01\0\x01\x03c\0u\x01\x01\x01\x80\x01\x03a/b\x02\x01\x01\x02hi",
        ),
        (
            session(SessionChange::Narrowed(QUEUE, Some(vec![feed]))),
            b"\x04\xac\x02\x0a\x01\x02\x03\x04\x05\x06\x07\x08\x01\x01\
              \x01\x02\x03\x04\x05\x06\x07\x08\x01\x01a\x01\x01b\x04\x09",
        ),
        (
            session(SessionChange::Latest(
                "a".parse().unwrap(),
                LatestMessage {
                    source: Source::Retained(AT),
                    options: DeliveryOptions {
                        qos: QoS::AtLeastOnce,
                        retain: true,
                        subscription_ids: [].into_iter().collect(),
                    },
                    bytes: 5,
                },
            )),
            b"\x04\xac\x02\x14\x01a\x02\x09\x01\x01\0\x05",
        ),
        (session(SessionChange::LatestTaken("a".parse().unwrap())), b"\x04\xac\x02\x15\x01a"),
        (
            Record::Bridge(BridgeChange::Ceded("b", vec!["#".parse().unwrap()])),
            b"\x0d\x05\x01b\x01\x01#",
        ),
        (
            Record::Bridge(BridgeChange::Usage(
                "b",
                vec![Usage { link: "l".into(), period_end_secs: 2, bytes: 3 }],
            )),
            b"\x0d\x06\x01b\x01\x01l\x02\x03",
        ),
        (
            Record::Bridge(BridgeChange::Site(StoredSite {
                client_id: "c".into(),
                owner: Owner::User("u".into()),
                lane: Some("l".into()),
                unix_ms: 4,
                report: [7].into(),
            })),
            b"\x0d\x07\x01c\x01\x01u\x01\x01l\x04\x01\x07",
        ),
        (Record::TextChecked, b"\x10"),
        (Record::Group(group), b"\x07\x0a$share/g/a\x09\x01\x09\0"),
        (Record::GroupHandover(QUEUE, AT), b"\x08\x01\x02\x03\x04\x05\x06\x07\x08\x09"),
        (Record::GroupEnded(QUEUE), b"\x09\x01\x02\x03\x04\x05\x06\x07\x08"),
        (Record::Marks(vec![Mark { offset: AT, at: Timestamp(2) }]), b"\x0c\x01\x09\x02"),
        (Record::Clock(ClockNote { now: Timestamp(2), wall_ahead_ms: 3 }), b"\x0a\x02\x03"),
        (
            Record::Clock(ClockNote { now: Timestamp(2), wall_ahead_ms: -2 }),
            b"\x0a\x02\xfe\xff\xff\xff\xff\xff\xff\xff\xff\x01",
        ),
    ]
}

fn dispatch_samples() -> Vec<(Record<'static>, &'static [u8])> {
    let (topic, id) = (Topic::new("a.b").unwrap(), DispatcherId(Offset::new(2)));
    let (origin, message) = (Origin::Posted(Timestamp(3)), Message::plain(topic, b"hi"));
    let progress = TopicProgress {
        queue: QUEUE,
        name: Some(topic.to_buf()),
        start: Offset::new(4),
        end: AT,
        posted_end: Offset::new(8),
        checkpoints: vec![Checkpoint { dispatcher: id, offset: Offset::new(5) }],
    };
    let (patterns, filters) = (vec![Pattern::new("a.*")], vec!["#".parse().unwrap()]);
    let definition = Definition { id, name: "d".into(), seed: 7, patterns, filters };
    let remote = RemoteSession {
        url: "u".into(),
        client_id: "c".into(),
        has_own_ids: true,
        filters: vec!["#".parse().unwrap()],
    };
    let letter = StoredLetter {
        dispatcher: "d",
        cause: "no",
        attempts: 3,
        unix_ms: 4,
        topic,
        payload: b"hi",
    };
    let list = LetterList { range: Offset::new(4)..AT, count: 2, removed: [Offset::new(6)].into() };
    let periods = vec![Period { ends_at: Timestamp(5), end: AT, posts: 2, bytes: 6 }];
    let changes: [(_, &[u8]); _] = [
        (
            DispatchChange::Topic(progress),
            b"\x0b\x01\x01\x02\x03\x04\x05\x06\x07\x08\x01\x03a.b\x04\x09\x08\x01\x02\x05",
        ),
        (DispatchChange::TopicEnded(QUEUE), b"\x0b\x02\x01\x02\x03\x04\x05\x06\x07\x08"),
        (DispatchChange::Dispatcher(definition), b"\x0b\x03\x02\x01d\x07\x01\x03a.*\x01\x01#"),
        (DispatchChange::DispatcherEnded(id), b"\x0b\x04\x02"),
        (DispatchChange::DeadLetter(letter), b"\x0b\x05\x01d\x02no\x03\x04\x03a.b\x02hi"),
        (
            DispatchChange::Letters(QUEUE, list),
            b"\x0b\x06\x01\x02\x03\x04\x05\x06\x07\x08\x04\x09\x02\x01\x06",
        ),
        (
            DispatchChange::Retention(Retention { horizon: Offset::new(4), periods }),
            b"\x0b\x07\x04\x01\x05\x09\x02\x06",
        ),
        (
            DispatchChange::Imported(topic, ImportMark { position: 1, fingerprint: 2 }),
            b"\x0b\x08\x03a.b\x01\x02",
        ),
    ];
    let post = Record::Message(StoredMessage { origin, time: None, publisher: None, message });
    let changes = changes.into_iter().map(|(change, bytes)| (Record::Dispatch(change), bytes));
    let others: [(_, &[u8]); _] = [
        (Record::DeadLetterQueue("q"), b"\x11\x01q"),
        (
            Record::Forbidden(ForbiddenChange::Letter(ForbiddenLetter {
                letter,
                sender: Sender { client_id: "c", user: None },
                qos: QoS::ExactlyOnce,
                retain: true,
            })),
            b"\x0f\x01\x01c\x02\x01\x01d\x02no\x03\x04\x03a.b\x02hi",
        ),
        (Record::Forbidden(ForbiddenChange::Removed(vec![AT])), b"\x0f\x02\x01\x09"),
        (
            Record::Forbidden(ForbiddenChange::Listed(
                Some("u"),
                vec![ListedLetter { offset: AT, bytes: 5 }],
            )),
            b"\x0f\x03\x01\x01u\x01\x09\x05",
        ),
        (post, b"\x01\x03\x03\0\x01\0\0\x03a.b\0\x02hi"),
        (
            Record::Bridge(BridgeChange::RemoteSession("b", remote)),
            b"\x0d\x01\x01b\x01u\x01c\x01\x01\x01#",
        ),
        (
            Record::Bridge(BridgeChange::Markers(
                "b",
                Markers {
                    tokens: vec![Token { value: 300, reads_left: 4, is_placed: true }],
                    generation: 5,
                    probes: 6,
                },
            )),
            b"\x0d\x03\x01b\x01\xac\x02\x04\x01\x05\x06",
        ),
        (
            Record::Bridge(BridgeChange::Prefixes(
                "b",
                Prefixes { local: vec!["".into()], remote: vec!["r/".into()] },
            )),
            b"\x0d\x04\x01b\x01\0\x01\x02r/",
        ),
        (
            Record::Bridge(BridgeChange::DeadLetter(letter, Properties::EMPTY)),
            b"\x0d\x02\x01d\x02no\x03\x04\x03a.b\x02hi\0",
        ),
    ];
    changes.chain(others).collect()
}

fn history_samples() -> Vec<(Record<'static>, &'static [u8])> {
    let (topic, at) = (Topic::new("a").unwrap(), Timestamp(5));
    let (message, mark) = (Message::plain(topic, b"hi"), Mark { offset: AT, at });
    let history = StoredHistory {
        queue: QUEUE,
        filters: vec![("#".parse().unwrap(), mark)],
        former_filters: vec![("+".parse().unwrap(), AT)],
        keep_ms: Some(7),
        max_bytes: None,
        start: Offset::new(4),
        whole_from: mark,
        slices: vec![Slice { first_at: at, last_at: Timestamp(6), end: AT, messages: 2, bytes: 3 }],
    };
    let replay = Replay {
        subscription: None,
        range: Offset::new(4)..AT,
        since: at,
        reported_below: Offset::new(3),
    };
    let detour = Detour {
        skipped: [AT].into(),
        replays: vec![replay.clone()],
        replayed: [(AT, QUEUE)].into(),
        rewound_below: Offset::new(6),
    };
    let subscription = Subscription {
        filter: "a".parse().unwrap(),
        options: SubscribeOptions::new(QoS::AtLeastOnce),
        id: None,
        purpose: Purpose::Replay(Box::new("-1h".parse().unwrap())),
        span: AT..AT,
        retained: None,
    };
    let letter = StoredLetter {
        dispatcher: "d",
        cause: "no",
        attempts: 0,
        unix_ms: 4,
        topic,
        payload: b"hi",
    };
    let origin = Origin::Republished(b"\x09\0\0\0\0\0\0\0");
    let plain = StoredMessage::plain(Message::plain(letter.topic, letter.payload));
    let republished = StoredMessage { origin, ..plain };
    let skipped =
        |reader| Record::Skipped(SkippedLetter { reader, properties: Properties::EMPTY, letter });
    let (id, none) = (DispatcherId(AT), Detour::default);
    vec![
        (
            Record::Message(StoredMessage { time: Some(at), ..StoredMessage::plain(message) }),
            b"\x01\x04\x05\0\0\x01\0\0\x01a\0\x02hi",
        ),
        (
            Record::Histories(vec![history]),
            b"\x12\x01\x01\x02\x03\x04\x05\x06\x07\x08\x01\x01#\x09\x05\x01\x01+\x09\x01\x07\0\x04\x09\x05\x01\x05\x06\x09\x02\x03",
        ),
        (Record::Calendar(vec![Era { from: at, ahead_ms: 6 }]), b"\x13\x01\x05\x06"),
        (
            Record::Detour(StoredReader::Session(NUMBER), detour),
            b"\x14\x01\xac\x02\x01\x09\x01\0\x04\x09\x05\x03\x01\x09\x01\x02\x03\x04\x05\x06\x07\x08\x06",
        ),
        (Record::Detour(StoredReader::Group(QUEUE), none()), b"\x14\x02\x01\x02\x03\x04\x05\x06\x07\x08\0\0\0\0"),
        (
            Record::Detour(StoredReader::Dispatcher(id, QUEUE), none()),
            b"\x14\x03\x09\x01\x02\x03\x04\x05\x06\x07\x08\0\0\0\0",
        ),
        (skipped(SkippedFor::Session("c", Owner::Anybody)), b"\x15\x01\x01c\0\0\x01d\x02no\0\x04\x01a\x02hi"),
        (skipped(SkippedFor::Group("g".parse().unwrap())), b"\x15\x02\x01g\0\x01d\x02no\0\x04\x01a\x02hi"),
        (
            Record::Dispatch(DispatchChange::DeadMessage(DeadMessage::new("d", "no", 1, 4, republished))),
            b"\x0b\x0a\x01d\x02no\x01\x04\x05\x08\x09\0\0\0\0\0\0\0\0\x01\0\0\x01a\0\x02hi",
        ),
        (Record::Dispatch(DispatchChange::Rewinding(id, Some(replay))), b"\x0b\x09\x09\x01\0\x04\x09\x05\x03"),
        (
            Record::Session(NUMBER, SessionChange::Subscribed(subscription)),
            b"\x04\xac\x02\x02\x01a\x01\0\0\0\0\x02\x06-3600s\x09\x09\0",
        ),
    ]
}

fn properties() -> PropertiesBuf {
    let mut properties = PropertiesBuf::new();
    properties.push(Property::PayloadFormatIndicator(true)).unwrap();
    properties
}

#[test]
fn every_record_keeps_its_stored_form() {
    for (record, bytes) in
        samples(&properties()).into_iter().chain(dispatch_samples()).chain(history_samples())
    {
        let mut encoded = Vec::new();
        record.encode(&mut encoded);
        assert_eq!(encoded, bytes, "{record:?}");
        assert_eq!(Record::decode(bytes), Some(record));
    }
}

#[test]
fn a_body_that_is_shorter_longer_or_of_another_tag_is_no_record() {
    for (record, bytes) in
        samples(&properties()).into_iter().chain(dispatch_samples()).chain(history_samples())
    {
        for length in 0..bytes.len() {
            assert_eq!(Record::decode(&bytes[..length]), None, "{length} bytes of {record:?}");
        }
        assert_eq!(Record::decode(&[bytes, &[0]].concat()), None, "{record:?}");
        assert_eq!(Record::decode(&[&[0x7f], &bytes[1..]].concat()), None, "{record:?}");
    }
}

#[test]
fn provenance_keeps_its_stored_form() {
    let (at, commit) = (Offset::new, Commit { writer: 1, number: 2, messages: 3, lowest: 4 });
    let provenance = Provenance {
        id: 5,
        epochs: vec![Epoch { start: at(6), id: 7 }],
        unnamed_from: Some(at(8)),
        rewinds: vec![at(10)..at(11)],
        resent_below: at(12),
        commits: vec![commit],
    };
    for (change, bytes) in [
        (ProvenanceChange::Confirmed(commit), &b"\x1a\x09\x02\x01\x02\x03\x04"[..]),
        (
            ProvenanceChange::Whole(provenance),
            b"\x1a\x09\x01\x05\x01\x06\x07\x01\x08\x01\x0a\x0b\x0c\x01\x01\x02\x03\x04",
        ),
    ] {
        let (record, mut encoded) = (Record::Provenance(DispatcherId(at(9)), change), Vec::new());
        record.encode(&mut encoded);
        assert_eq!(encoded, bytes, "{record:?}");
        assert_eq!(Record::decode(bytes), Some(record));
    }
}
