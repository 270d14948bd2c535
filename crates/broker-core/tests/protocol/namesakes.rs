//! Users who give the same client id neither shut out nor see each other.

use broker_core::access::Login as Who;
use broker_core::admin::SessionName;

use crate::harness::rights::*;
use crate::harness::*;

#[test]
fn users_with_one_client_id_each_keep_their_own_session_also_after_a_crash_and_a_snapshot() {
    let rig = Rig::with_snapshots();
    let everybody = [user("ann"), user("bob"), Who::Embedded, Who::Anonymous];
    let connect_all =
        || everybody.clone().map(|who| rig.dial_as(who, v5("c").persistent()).accepted());
    for (index, client) in connect_all().iter().enumerate() {
        assert!(!client.session_present);
        client.subscribe(&format!("to/{index}"), 1);
        client.disconnect();
    }
    for interruption in [Rig::restart, Rig::crash, |rig: &Rig| {
        rig.force_snapshot();
        rig.crash();
    }] {
        rig.publish_all((0..4).map(|index| qos1(&format!("to/{index}"), index)));
        interruption(&rig);
        let clients = connect_all();
        for (index, client) in clients.iter().enumerate() {
            assert_eq!(client.drain_payloads(), [index.to_string()]);
        }
        clients.iter().for_each(Client::disconnect);
    }
}

#[test]
fn a_clean_start_or_a_takeover_touches_only_the_users_own_session() {
    let rig = Rig::new();
    let [ann, bob, eve] =
        ["ann", "bob", "eve"].map(|name| reader(&rig, name, v5("c").persistent(), "t", 1));
    log_in(&rig, "ann", v5("c")).disconnect();
    ann.expect_disconnect(Reason::SESSION_TAKEN_OVER);
    rig.publish(qos1("t", "m"));
    assert_eq!([bob.drain_payloads(), eve.drain_payloads()], [["m"], ["m"]]);
    assert!(log_in(&rig, "eve", v5("c").persistent()).session_present);
    bob.ping();
}

#[test]
fn a_namesake_neither_withdraws_nor_replaces_a_will_in_its_grace() {
    let rig = Rig::with_snapshots();
    rig.subscriber(v5("watcher").persistent(), "gone", 1).disconnect();
    let _clients = ["ann", "bob"].map(|name| log_in(&rig, name, v5("c").will(qos1("gone", name))));
    rig.force_snapshot();
    rig.crash();
    log_in(&rig, "bob", v5("c")).disconnect();
    log_in(&rig, "eve", v5("c").will(qos1("gone", "eve"))).disconnect();
    rig.advance(secs(31));
    rig.crash();
    rig.advance(secs(31));
    assert_eq!(rig.resume(v5("watcher").persistent()).drain_payloads(), ["ann"]);
}

#[test]
fn no_local_does_not_hide_what_a_namesake_published() {
    let rig = Rig::new();
    log_in(&rig, "ann", v5("c")).publish(qos1("t/ann", "ann").retained());
    rig.dial_as(broker_core::access::Login::Anonymous, v5("c"))
        .accepted()
        .publish(qos1("t/nobody", "nobody").retained());
    let bob = log_in(&rig, "bob", v5("c"));
    bob.publish(qos1("t/bob", "bob").retained());
    bob.subscribe_with(filter("t/#", 1).no_local());
    assert_eq!(bob.drain_payloads(), ["ann", "nobody"]);
}

#[test]
fn a_device_keeps_its_session_when_passwords_come_in() {
    let rig = Rig::new();
    rig.subscriber(v3("nameless").persistent(), "a", 1).disconnect();
    rig.subscriber(v3("named").persistent().user("ann"), "a", 1).disconnect();

    assert!(!log_in(&rig, "bob", v3("named").persistent()).session_present);
    assert!(log_in(&rig, "ann", v3("named").persistent()).session_present);
    assert!(log_in(&rig, "ann", v3("nameless").persistent()).session_present);
    rig.crash();
    assert!(!rig.dial_as(Who::Anonymous, v3("nameless").persistent()).accepted().session_present);
    assert!(log_in(&rig, "ann", v3("nameless").persistent()).session_present);
}

#[test]
fn while_nothing_verifies_users_a_client_id_is_one_session_under_any_name() {
    let rig = Rig::new();
    let watcher = rig.subscriber(v3("watcher"), "gone", 1);
    let login = || v5("c").persistent().will(qos1("gone", "c").with(WillDelayInterval(10)));
    let first = rig.connect(login().user("old name"));
    let _second = rig.resume(login().user("new name"));
    first.expect_disconnect(Reason::SESSION_TAKEN_OVER);
    rig.advance(secs(11));
    watcher.expect_nothing();
}

#[test]
fn a_packet_id_that_a_stranger_left_held_swallows_no_message_of_the_users() {
    let rig = Rig::new();
    let watcher = rig.subscriber(v3("watcher"), "a", 2);
    let stranger = rig.dial_as(Who::Anonymous, v3("c").persistent()).accepted();
    stranger.send(qos2("elsewhere", "").id(1));
    stranger.vanish();
    log_in(&rig, "ann", v3("c").persistent()).publish(qos2("a", "real"));
    assert_eq!(watcher.drain_payloads(), ["real"]);
}

#[test]
fn an_administrator_drops_the_session_of_the_user_that_is_named() {
    let rig = Rig::new();
    let [ann, bob] = ["ann", "bob"].map(|name| log_in(&rig, name, v5("c").persistent()));
    let dropped = rig
        .broker(|broker, now| broker.admin(now).drop_session(SessionName::exact("c", Some("ann"))));
    assert!(dropped.is_some());
    ann.expect_disconnect(Reason::ADMINISTRATIVE_ACTION);
    bob.ping();
    assert_eq!(rig.broker(|broker, now| broker.admin(now).users_of("c")), [Some("bob".into())]);
}
