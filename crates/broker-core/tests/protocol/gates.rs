//! Output that reports durable state leaves only after its sync, and other output does not wait.

use mqtt_codec::Version;

use crate::harness::*;

/// Gives the topic `t` something durable that wants it, and returns how to log in and publish.
type Taker = fn(&Rig, Message) -> (Login, Message);

const TAKERS: [Taker; 5] = [
    |_, message| (v3("writer").persistent(), message),
    |_, message| (v3("writer"), message.retained()),
    |rig, message| {
        rig.subscriber(v3("online").persistent(), "t", 1);
        (v3("writer"), message)
    },
    |rig, message| {
        rig.subscriber(v3("away").persistent(), "#", 2).disconnect();
        (v3("writer"), message)
    },
    |rig, message| {
        rig.subscriber(v3("member"), "$share/g/t", 1);
        (v3("writer"), message)
    },
];

/// With syncs held: `packet` has not come, and comes with the next sync.
#[track_caller]
fn expect_after_sync(rig: &Rig, client: &Client, packet: impl Into<Packet>) {
    client.expect_nothing();
    rig.sync();
    client.expect(packet);
}

#[track_caller]
fn accepted_after_sync(rig: &Rig, login: Login) -> Client {
    let client = rig.dial(login);
    client.expect_nothing();
    rig.sync();
    client.accepted()
}

#[test]
fn puback_and_pubrec_wait_for_the_message_if_anything_durable_wants_it() {
    for taker in TAKERS {
        for (qos, ack) in [(1, PubAck(1, OK)), (2, PubRec(1, OK))] {
            let rig = Rig::new();
            let (login, message) = taker(&rig, Message::new("t", "precious", qos));
            let writer = rig.connect(login);
            rig.hold_syncs();
            writer.send(message);
            expect_after_sync(&rig, &writer, ack);
            assert!(rig.store().holds("precious"));
        }
    }
}

#[test]
fn a_sync_that_began_before_a_message_came_does_not_acknowledge_it() {
    let rig = Rig::new();
    let writer = rig.connect(v3("a").persistent());
    rig.hold_syncs();
    writer.send(qos1("t", "m"));
    rig.start_sync();
    writer.send_all([qos1("t", "m").id(2), qos1("t", "m").id(3)]);
    expect_after_sync(&rig, &writer, PubAck(1, OK));
    expect_after_sync(&rig, &writer, PubAck(2, OK));
    writer.expect(PubAck(3, OK));
}

#[test]
fn with_nothing_durable_at_either_end_nothing_waits_or_is_stored() {
    let rig = Rig::new();
    rig.subscriber(v3("at qos 0").persistent(), "t", 0);
    rig.hold_syncs();
    let reader = rig.subscriber(v3("a"), "t", 2);
    rig.publish_all([qos1("t", 0), qos2("t", 1)]);
    assert_eq!(reader.drain_payloads(), numbers(0..2));
    reader.unsubscribe("t");
    assert_eq!(rig.stats().messages_stored, 0);
}

#[test]
fn other_clients_flow_on_while_syncs_are_held() {
    let rig = Rig::new();
    let (reader, waiting) =
        (rig.subscriber(v3("a").persistent(), "t", 1), rig.connect(v3("b").persistent()));
    rig.hold_syncs();
    waiting.send(qos1("u", "m"));
    rig.publish_all(numbered("t", 0, 0..100));
    assert_eq!(reader.drain_payloads(), numbers(0..100));
    reader.ping();
    waiting.expect_nothing();
}

#[test]
fn what_was_published_at_qos_0_or_1_is_delivered_before_its_sync() {
    for filter in ["t", "$share/g/t"] {
        let rig = Rig::new();
        let reader = rig.subscriber(v3("a").persistent(), filter, 2);
        rig.hold_syncs();
        rig.connect(v3("b")).send_all([qos0("t", 0).retained(), qos1("t", 1)]);
        assert_eq!(reader.drain_payloads(), numbers(0..2));
    }
}

#[test]
fn what_was_published_at_qos_2_is_delivered_after_its_sync_at_any_qos() {
    for (filter, qos) in itertools::iproduct!(["t", "$share/g/t"], 0..3) {
        let rig = Rig::new();
        let (reader, writer) =
            (rig.subscriber(v3("a"), filter, qos), rig.connect(v3("b").persistent()));
        rig.hold_syncs();
        writer.send(qos2("t", "m"));
        expect_after_sync(&rig, &reader, Message::new("t", "m", qos));
    }
}

#[test]
fn a_stored_qos_2_message_waits_for_the_packet_id_that_it_is_given() {
    for (filter, is_retained) in [("t", false), ("$share/g/t", false), ("t", true)] {
        let (rig, login) = (Rig::new(), v3("a").persistent());
        let message = Message { retain: is_retained, ..qos2("t", "m") };
        if !is_retained {
            rig.subscriber(login.clone(), filter, 2).disconnect();
        }
        rig.publish(message.clone());
        rig.hold_fetches();
        let reader = rig.connect(login);
        reader.subscribe(filter, 2);
        rig.hold_syncs();
        rig.release_fetches();
        expect_after_sync(&rig, &reader, message);
    }
}

#[test]
fn pubcomp_waits_for_the_release_of_the_packet_id() {
    let rig = Rig::new();
    let writer = rig.connect(v3("a").persistent());
    writer.send(qos2("t", "m"));
    writer.expect(PubRec(1, OK));
    rig.hold_syncs();
    writer.send(PubRel(1, OK));
    expect_after_sync(&rig, &writer, PubComp(1, OK));
}

#[test]
fn pubrel_waits_for_the_record_that_pubrec_came() {
    let rig = Rig::new();
    let reader = rig.subscriber(v3("a").persistent(), "t", 2);
    rig.publish(qos2("t", "m"));
    rig.hold_syncs();
    reader.send(PubRec(reader.message().id, OK));
    expect_after_sync(&rig, &reader, PubRel(1, OK));
}

#[test]
fn connack_suback_and_unsuback_wait_for_a_persistent_sessions_change() {
    let rig = Rig::new();
    rig.hold_syncs();
    let client = accepted_after_sync(&rig, v3("a").persistent());
    client.send(Subscribe(1, vec![filter("t", 0)]));
    expect_after_sync(&rig, &client, SubAck(1, vec![OK]));
    client.send(Unsubscribe(2, vec!["t"]));
    expect_after_sync(&rig, &client, UnsubAck(2, vec![]));
}

#[test]
fn connack_waits_for_the_will() {
    let rig = Rig::new();
    rig.hold_syncs();
    accepted_after_sync(&rig, v3("a").will(qos0("will", "last words")));
    assert!(rig.store().holds("last words"));
}

#[test]
fn connack_waits_for_the_end_of_a_session_whoever_ended_it() {
    let ends: [fn(&Rig, Client); 3] = [
        |_, _| {},
        |rig, _| drop(rig.dial(v5("a"))),
        |_, client| client.disconnect_with(OK, Some(0)),
    ];
    for end in ends {
        let rig = Rig::new();
        let client = rig.connect(v5("a").persistent());
        rig.hold_syncs();
        end(&rig, client);
        rig.start_sync();
        let clean = rig.dial(v5("a"));
        clean.expect_nothing();
        rig.release_syncs();
        assert!(!clean.accepted().session_present);
    }
}

#[test]
fn a_duplicates_pubrec_waits_for_what_the_old_connection_appended() {
    let (rig, login) = (Rig::new(), v3("a").persistent());
    let old = rig.connect(login.clone());
    rig.hold_syncs();
    old.send(qos2("t", "precious"));
    let new = rig.dial(login);
    new.send(qos2("t", "precious").dup());
    new.expect_nothing();
    rig.sync();
    new.accepted().expect(PubRec(1, OK));
    assert_eq!(rig.store().find("precious").len(), 1);
}

#[test]
fn a_resent_publish_or_pubrel_waits_for_what_the_old_connection_appended() {
    let (rig, login) = (Rig::new(), v3("a").persistent());
    let old = rig.subscriber(login.clone(), "t", 2);
    rig.publish(qos2("t", 0));
    rig.hold_syncs();
    old.send(PubRec(1, OK));
    rig.connect(v3("b")).send(qos2("t", 1));
    let new = accepted_after_sync(&rig, login);
    new.expect(PubRel(1, OK));
    new.expect(qos2("t", 1).id(2).dup());
}

#[test]
fn a_gate_holds_all_that_is_queued_behind_it() {
    let rig = Rig::new();
    let client = rig.subscriber(v3("a").persistent(), "t", 0);
    rig.hold_syncs();
    client.send_all([PingReq, qos1("u", "m").into(), PingReq, qos0("t", "m").into()]);
    client.expect(PingResp);
    expect_after_sync(&rig, &client, PubAck(1, OK));
    client.expect(PingResp);
    client.expect(qos0("t", "m"));
}

#[test]
fn a_client_that_has_stopped_sending_still_gets_its_acknowledgement() {
    let rig = Rig::new();
    let writer = rig.connect(v3("a").persistent());
    rig.hold_syncs();
    writer.send(qos1("t", "m"));
    writer.stop_sending();
    expect_after_sync(&rig, &writer, PubAck(1, OK));
    writer.expect_closed();
}

#[test]
fn what_a_crash_undoes_was_never_acknowledged() {
    let (rig, login) = (Rig::new(), v3("a").persistent());
    rig.hold_syncs();
    let client = rig.dial(login.clone());
    client.send_all([Subscribe(1, vec![filter("t", 1)]), qos1("t", "m").retained().into()]);
    rig.crash();
    client.expect_closed();
    assert!(!rig.connect(login).session_present);
    assert!(rig.retained("t").is_empty());
}

#[test]
fn when_the_disk_falls_behind_only_those_who_feed_it_are_paused_and_they_do_not_time_out() {
    let rig = Rig::new();
    let (writer, other) = (rig.connect(v3("a").persistent().keep_alive(10)), rig.connect(v3("b")));
    rig.hold_syncs();
    writer.send(qos1("t", "m"));
    assert!(!writer.is_paused());
    writer.send(qos1("t", "x".repeat(17 << 20)).id(2));
    other.publish(qos1("t", "m"));
    assert!(writer.is_paused() && !other.is_paused());
    (0..4).for_each(|_| rig.advance(secs(15)));
    rig.sync();
    assert!(!writer.is_paused());
    writer.expect(PubAck(1, OK));
    writer.expect(PubAck(2, OK));
    (0..2).for_each(|_| rig.advance(secs(15)));
    writer.expect_closed();
}

fn replicated() -> Rig {
    Rig::with(|settings| settings.acknowledges_only_by_commit = true)
}

/// Sends `request` while a commit is under way, and checks that only the next brings the answer.
#[track_caller]
fn ask_in_a_commit(rig: &Rig, client: &Client, request: impl Into<Packet>) -> Option<Packet> {
    rig.hold_syncs();
    rig.queues(|queues| queues.receipt());
    rig.start_sync();
    client.send(request);
    rig.sync();
    client.expect_nothing();
    rig.release_syncs();
    client.try_receive()
}

#[test]
fn over_a_replicated_log_every_acknowledgement_waits_for_a_commit_that_begins_after_it() {
    for login in [v3("c"), v5("c"), v3("c").persistent(), v5("c").persistent()] {
        let (rig, is_v5) = (replicated(), login.version == Version::V5);
        let told = |reason| if is_v5 { reason } else { OK };
        let (unheard, forbidden) = (Reason::NO_MATCHING_SUBSCRIBERS, Reason::NOT_AUTHORIZED);
        let unknown = told(Reason::PACKET_IDENTIFIER_NOT_FOUND);
        let absent = Vec::from_iter(is_v5.then_some(Reason::NO_SUBSCRIPTION_EXISTED));
        let client = rig.open(login.version);
        assert!(matches!(ask_in_a_commit(&rig, &client, login), Some(ConnAck(false, OK, _))));
        for (request, answer) in [
            (Subscribe(1, vec![filter("a", 2)]), SubAck(1, vec![Reason::GRANTED_QOS_2])),
            (Unsubscribe(1, vec!["b"]), UnsubAck(1, absent)),
            (Publish(qos1("b", "")), PubAck(1, told(unheard))),
            (Publish(qos2("b", "")), PubRec(1, told(unheard))),
            (Publish(qos2("b", "").dup()), PubRec(1, OK)),
            (PubRel(1, OK), PubComp(1, OK)),
            (PubRel(1, OK), PubComp(1, unknown)),
            (PubRec(7, OK), PubRel(7, unknown)),
            (Publish(qos1("$SYS/x", "")), PubAck(1, told(forbidden))),
            (Publish(qos2("$SYS/x", "")), PubRec(1, told(forbidden))),
            (PubRel(1, OK), PubComp(1, unknown)),
        ] {
            assert_eq!(ask_in_a_commit(&rig, &client, request), Some(answer));
        }

        let Some(Publish(delivery)) = ask_in_a_commit(&rig, &client, qos2("a", "once")) else {
            panic!("there was no delivery");
        };
        client.expect(PubRec(1, OK));
        for _ in 0..2 {
            let answer = ask_in_a_commit(&rig, &client, PubRec(delivery.id, OK));
            assert_eq!(answer, Some(PubRel(delivery.id, OK)));
        }
    }
}

#[test]
fn over_a_replicated_log_the_refusal_of_a_publish_waits_for_a_commit_too() {
    let rig = replicated();
    let client = rig.connect(v5("c").persistent());
    rig.measure(0, 100_000);
    let answer = ask_in_a_commit(&rig, &client, qos1("a", "x".repeat(200_000)));
    assert_eq!(answer, Some(PubAck(1, Reason::IMPLEMENTATION_SPECIFIC_ERROR)));
    rig.measure(100_000, 0);
    for _ in 0..2 {
        let answer = ask_in_a_commit(&rig, &client, qos1("a", ""));
        assert_eq!(answer, Some(PubAck(1, Reason::QUOTA_EXCEEDED)));
    }
}

#[test]
fn over_a_replicated_log_a_receipt_waits_for_a_commit_that_begins_after_it() {
    let rig = replicated();
    let is_durable = |receipt| rig.queues(|queues| queues.is_durable(receipt));
    rig.hold_syncs();
    let first = rig.queues(|queues| queues.receipt());
    rig.start_sync();
    let second = rig.queues(|queues| queues.receipt());
    assert_eq!([first, second].map(is_durable), [false, false]);
    rig.sync();
    assert_eq!([first, second].map(is_durable), [true, false]);
    rig.sync();
    assert!(is_durable(second));
}
