//! Logins, and rights to topics.

use broker_core::access::{Login as Who, Refusal};

use crate::harness::rights::*;
use crate::harness::*;

#[test]
fn a_refused_login_is_told_why_and_disturbs_nothing() {
    for (version, busy) in
        [(v3 as fn(&str) -> Login, Reason::SERVER_UNAVAILABLE), (v5, Reason::SERVER_BUSY)]
    {
        let rig = Rig::new();
        let owner = reader(&rig, "ann", version("c").persistent(), "#", 1);
        for (refusal, reason) in [
            (Refusal::BadCredentials, Reason::BAD_USER_NAME_OR_PASSWORD),
            (Refusal::NotAuthorized, Reason::NOT_AUTHORIZED),
            (Refusal::Busy, busy),
            (Refusal::Unavailable, Reason::SERVER_UNAVAILABLE),
        ] {
            let stranger = rig.open_as(Who::Refused(refusal), version("c").version);
            let connect = Packet::from(version("c").will(qos1("a", "will")));
            stranger.send_all([connect, qos1("a", "sneaked").into()]);
            stranger.expect_refusal(reason);
        }
        owner.expect_nothing();
        assert_eq!(rig.stats().logins_refused, 3);
    }
}

/// [MQTT-3.3.5-2]
#[test]
fn a_forbidden_publish_goes_nowhere_and_only_mqtt_5_is_told() {
    for (version, reason) in [(v3 as fn(&str) -> Login, OK), (v5, Reason::NOT_AUTHORIZED)] {
        let rig = ruled();
        let watcher = reader(&rig, "admin", v5("watcher"), "#", 2);
        let ann = log_in(&rig, "ann", version("c"));
        ann.send_all([qos0("bob", 0), qos1("bob", 1).retained(), qos2("bob", 2).id(2)]);
        ann.expect(PubAck(1, reason));
        ann.expect(PubRec(2, reason));
        ann.publish(qos2("ann", "allowed"));

        assert_eq!(watcher.drain_payloads(), ["allowed"]);
        let stats = rig.stats();
        assert_eq!((stats.publishes_forbidden, stats.retained_messages), (3, 0));
    }
}

#[test]
fn an_alias_is_no_way_round_the_rules() {
    let rig = ruled();
    let ann = log_in(&rig, "ann", v5("c"));
    for topic in ["bob", ""] {
        ann.send(qos1(topic, "").with(TopicAlias(nonzero(1))));
        ann.expect(PubAck(1, Reason::NOT_AUTHORIZED));
    }
}

#[test]
fn live_queued_and_retained_messages_reach_only_those_who_may_read_them() {
    let rig = ruled();
    let publish = |qos, label: &str| {
        let both = ["bob", "ann"].map(|to| Message::new(to, format!("{to} {label}"), qos));
        admin(&rig).publish_all(both.map(Message::retained));
    };
    publish(1, "retained");
    let ann = reader(&rig, "ann", v5("c").persistent(), "#", 2);
    (0..=2).for_each(|qos| publish(qos, "live"));
    assert_eq!(ann.drain_payloads(), ["ann retained", "ann live", "ann live", "ann live"]);
    ann.disconnect();

    rig.crash();
    enforce(&rig);
    publish(1, "queued");
    assert_eq!(log_in(&rig, "ann", v5("c").persistent()).drain_payloads(), ["ann queued"]);
}

#[test]
fn a_revoked_read_stops_at_once_for_what_is_queued_and_in_flight_too() {
    let rig = ruled();
    let login = || v5("c").persistent().with(receive_maximum(2));
    let ann = reader(&rig, "ann", login(), "ann", 2);
    admin(&rig).publish_all([qos1("ann", 0), qos1("ann", 1), qos1("ann", 2)]);
    let sent = ann.messages();
    assert_eq!(sent.len(), 2);

    revoke(&rig, "ann");
    ann.acknowledge(&sent[..1]);
    admin(&rig).publish(qos0("ann", 3));
    ann.expect_nothing();
    ann.vanish();
    let ann = log_in(&rig, "ann", login());
    ann.expect_nothing();

    enforce(&rig);
    admin(&rig).publish(qos1("ann", 4));
    assert_eq!(ann.drain_payloads(), ["4"]);
}

#[test]
fn a_will_needs_the_right_at_the_time_that_it_is_published() {
    let rig = ruled();
    let watcher = reader(&rig, "admin", v5("watcher").persistent(), "#", 1);
    log_in(&rig, "ann", v3("a").will(qos1("bob", "forbidden").retained())).vanish();
    log_in(&rig, "ann", v3("b").will(qos1("ann", "allowed"))).vanish();
    assert_eq!(watcher.drain_payloads(), ["allowed"]);

    let _ann = log_in(&rig, "ann", v3("c").will(qos1("ann", "revoked")));
    let _bob = log_in(&rig, "bob", v3("d").will(qos1("bob", "kept")));
    rig.restart();
    revoke(&rig, "ann");
    rig.advance(secs(31));
    assert_eq!(log_in(&rig, "admin", v5("watcher").persistent()).drain_payloads(), ["kept"]);
}

#[test]
fn a_removed_user_is_disconnected_even_in_mid_login_and_keeps_the_session() {
    let rig = Rig::new();
    let [ann, bob] = ["ann", "bob"].map(|name| log_in(&rig, name, v5(name).persistent()));
    let late = rig.open_as(user("ann"), mqtt_codec::Version::V5);
    assert_eq!(rig.broker(|broker, _| broker.disconnect_logins(|who| *who == user("ann"))), 2);

    ann.expect_disconnect(Reason::NOT_AUTHORIZED);
    late.send(v5("late"));
    late.expect_refusal(Reason::NOT_AUTHORIZED);
    bob.ping();
    assert!(log_in(&rig, "ann", v5("ann").persistent()).session_present);
}

const GROUP: &str = "$share/g/#";

#[test]
fn a_group_gives_each_message_to_a_member_who_may_read_it_or_passes_it_over() {
    for qos in 0..=2 {
        let rig = ruled();
        let [ann, bob] = ["ann", "bob"].map(|name| reader(&rig, name, v5(name), GROUP, 2));
        let topics = ["ann", "ann", "nobody", "bob", "bob", "ann"];
        admin(&rig).publish_all(topics.map(|topic| Message::new(topic, topic, qos)));
        assert_eq!(ann.drain_payloads(), ["ann"; 3]);
        assert_eq!(bob.drain_payloads(), ["bob"; 2]);
    }
}

#[test]
fn a_stranger_cannot_empty_a_group_by_joining_it() {
    for is_persistent in [true, false] {
        let rig = ruled();
        let login = || if is_persistent { v5("ann").persistent() } else { v5("ann") };
        let _ann = reader(&rig, "ann", login(), GROUP, 1);
        rig.restart();
        enforce(&rig);
        admin(&rig).publish(qos1("ann", "before"));
        let eve = reader(&rig, "eve", v5("eve"), GROUP, 1);
        admin(&rig).publish(qos1("ann", "after"));
        eve.ping();
        assert_eq!(reader(&rig, "ann", login(), GROUP, 1).drain_payloads(), ["before", "after"]);
    }
}

#[test]
fn a_group_stops_waiting_once_no_member_may_read_its_next_message() {
    let endings: [fn(&Rig); 2] =
        [|rig| revoke(rig, "ann"), |rig| log_in(rig, "ann", v5("ann")).disconnect()];
    for end in endings {
        let rig = ruled();
        reader(&rig, "ann", v5("ann").persistent(), GROUP, 1).disconnect();
        let bob = reader(&rig, "bob", v5("bob"), GROUP, 1);
        admin(&rig).publish_all([qos1("ann", "ann"), qos1("bob", "bob")]);
        bob.expect_nothing();
        end(&rig);
        assert_eq!(bob.drain_payloads(), ["bob"]);
    }
}

#[test]
fn a_group_waits_for_the_one_member_who_may_read_to_make_room() {
    let rig = ruled();
    let ann = reader(&rig, "ann", v5("ann").with(receive_maximum(1)), GROUP, 1);
    let _bob = reader(&rig, "bob", v5("bob"), GROUP, 1);
    admin(&rig).publish_all(numbered("ann", 1, 0..5));
    assert_eq!(ann.drain_payloads(), numbers(0..5));
}

#[test]
fn the_figures_under_sys_need_the_right_to_read_them() {
    let rig = ruled();
    let [ann, admin] = ["ann", "admin"].map(|name| reader(&rig, name, v5(name), "$SYS/#", 0));
    rig.advance(secs(10));
    ann.expect_nothing();
    assert!(!admin.messages().is_empty());
}
