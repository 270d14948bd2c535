//! Wills: when they are published, how they wait, and what a restart does to them.

use itertools::iproduct;

use crate::harness::*;

/// A broker, and a client that hears of wills even across restarts.
struct Watch(Rig);

impl Watch {
    fn over(rig: &Rig) -> Self {
        rig.subscriber(v3("watcher").persistent(), "will", 2).disconnect();
        Self(rig.clone())
    }

    fn heard(&self) -> Vec<String> {
        let watcher = self.0.resume(v3("watcher").persistent());
        let payloads = watcher.drain_payloads();
        watcher.disconnect();
        payloads
    }

    #[track_caller]
    fn expect_will_after(&self, delay_secs: u64) {
        self.0.advance(secs(delay_secs) - millis(1));
        assert!(self.heard().is_empty(), "the will came early");
        self.0.advance(millis(1));
        assert_eq!(self.heard(), ["gone"]);
    }

    #[track_caller]
    fn expect_none_ever(&self) {
        for _ in 0..2 {
            self.0.advance(secs(86_400));
            assert!(self.heard().is_empty(), "a will came");
            self.0.crash();
        }
    }
}

fn watched() -> (Rig, Watch) {
    let rig = Rig::new();
    (rig.clone(), Watch::over(&rig))
}

fn will() -> Message {
    qos1("will", "gone")
}

fn delayed(delay_secs: u32) -> Login {
    v5("a").will(will().with(WillDelayInterval(delay_secs)))
}

/// [MQTT-3.1.2-8] [MQTT-3.1.2-10] [MQTT5-3.1.2-7] [MQTT5-3.1.2-10]
#[test]
fn a_will_is_published_once_when_a_connection_ends_badly() {
    let ends: [fn(&Rig, &Client); 4] = [
        |_, client| client.vanish(),
        |_, client| client.stop_sending(),
        |_, client| client.send_bytes(&[0, 0]),
        |rig, _| rig.connect(v3("a")).vanish(),
    ];
    for (version, end) in iproduct!(VERSIONS, ends) {
        for login in [version("a"), version("a").persistent()] {
            let (rig, watch) = watched();
            end(&rig, &rig.connect(login.will(will())));
            assert_eq!(watch.heard(), ["gone"]);
            watch.expect_none_ever();
        }
    }
}

/// [MQTT-3.14.4-3] [MQTT5-3.14.4-3]
#[test]
fn a_normal_disconnect_withdraws_the_will() {
    for version in VERSIONS {
        let (rig, watch) = watched();
        let client = rig.connect(version("a").persistent().will(will()));
        client.disconnect_with(OK, None);
        client.expect_closed();
        watch.expect_none_ever();
    }
}

#[test]
fn a_disconnect_with_any_other_reason_publishes_the_will() {
    for reason in [Reason::DISCONNECT_WITH_WILL_MESSAGE, Reason::UNSPECIFIED_ERROR] {
        let (rig, watch) = watched();
        rig.connect(v5("a").will(will())).disconnect_with(reason, None);
        assert_eq!(watch.heard(), ["gone"]);
    }
}

/// [MQTT-3.1.2-12]
#[test]
fn a_will_does_not_pass_to_a_later_connection_that_sets_none() {
    let (rig, watch) = watched();
    rig.connect(v3("a").persistent().will(will()));
    rig.crash();
    rig.resume(v3("a").persistent()).vanish();
    watch.expect_none_ever();
}

/// [MQTT-3.1.2-16] [MQTT-3.1.2-17] [MQTT5-3.1.2-14] [MQTT5-3.1.2-15] [MQTT5-3.2.2-12]
/// [MQTT5-3.2.2-13]
#[test]
fn a_will_has_its_own_qos_and_retain_flag() {
    for (version, qos, retain) in iproduct!(VERSIONS, 0..3, [false, true]) {
        let rig = Rig::new();
        let watcher = rig.subscriber(v3("watcher"), "will", 2);
        let will = Message::new("will", "gone", qos);
        rig.connect(version("a").will(Message { retain, ..will.clone() })).vanish();
        assert_eq!(watcher.drain(), [will]);
        assert_eq!(rig.retained("will").len(), usize::from(retain));
    }
}

/// [MQTT5-3.1.3-10]
#[test]
fn will_properties_survive_a_crash_in_order_and_expiry_starts_at_publication() {
    let rig = Rig::new();
    let passed_on = [UserProperty("z", "1"), ContentType("text/plain"), UserProperty("a", "2")];
    let will = qos0("will", "gone").with(WillDelayInterval(100)).with(MessageExpiryInterval(60));
    rig.connect(v5("a").persistent().will(passed_on.into_iter().fold(will, Message::with)))
        .vanish();
    rig.crash();
    let watcher = rig.subscriber(v5("watcher"), "will", 0);
    rig.advance(secs(100));
    assert_eq!(
        watcher.message().properties(),
        [&[MessageExpiryInterval(60)], &passed_on[..]].concat()
    );
}

/// [MQTT5-3.1.2-8]
#[test]
fn a_will_waits_for_its_delay_or_the_end_of_its_session_whichever_is_first() {
    for (delay_secs, expiry_secs) in [(20, 50), (50, 20)] {
        let (rig, watch) = watched();
        rig.connect(delayed(delay_secs).expiry(expiry_secs)).vanish();
        watch.expect_will_after(20);
        watch.expect_none_ever();
    }
}

#[test]
fn a_delayed_will_goes_at_once_if_its_session_ends_at_once() {
    let ends: [fn(&Rig); 3] = [
        |rig| rig.connect(delayed(50)).vanish(),
        |rig| {
            let client = rig.connect(delayed(50).persistent());
            client.disconnect_with(Reason::DISCONNECT_WITH_WILL_MESSAGE, Some(0));
        },
        |rig| {
            rig.connect(delayed(50).persistent()).vanish();
            rig.connect(v5("a"));
        },
    ];
    for end in ends {
        let (rig, watch) = watched();
        end(&rig);
        assert_eq!(watch.heard(), ["gone"]);
    }
}

/// [MQTT5-3.1.3-9]
#[test]
fn returning_within_the_delay_withdraws_the_will() {
    let (rig, watch) = watched();
    rig.connect(delayed(20).persistent());
    rig.resume(delayed(20).persistent()).vanish();
    rig.advance(secs(19));
    rig.resume(v5("a").persistent());
    watch.expect_none_ever();
}

#[test]
fn a_delay_runs_on_while_the_broker_is_down() {
    let (rig, watch) = watched();
    rig.connect(delayed(100).persistent()).vanish();
    rig.advance(secs(10));
    rig.crash_for(secs(30));
    watch.expect_will_after(60);
}

#[test]
fn after_a_restart_a_will_waits_for_the_grace() {
    for (login, restart) in iproduct!([v3("a"), v5("a").expiry(1)], [Rig::crash, Rig::restart]) {
        let rig = Rig::with(|settings| settings.will_grace = secs(7));
        let watch = Watch::over(&rig);
        rig.connect(login.will(will()));
        restart(&rig);
        watch.expect_will_after(7);
        watch.expect_none_ever();
    }
}

#[test]
fn after_a_restart_a_delay_that_is_longer_than_the_grace_applies() {
    for (expiry_secs, expected_secs) in [(1000, 100), (60, 60), (0, 30)] {
        let (rig, watch) = watched();
        rig.connect(delayed(100).expiry(expiry_secs));
        rig.crash_for(secs(5000));
        watch.expect_will_after(expected_secs);
    }
}

#[test]
fn after_a_restart_the_brokers_own_session_expiry_cuts_a_delay_short() {
    let rig = Rig::with(|settings| settings.session_expiry = Some(secs(60)));
    rig.connect(delayed(1000).persistent());
    rig.crash();
    let watcher = rig.subscriber(v3("watcher"), "will", 1);
    rig.advance(secs(59));
    watcher.expect_nothing();
    rig.advance(secs(1));
    assert_eq!(watcher.drain_payloads(), ["gone"]);
}

#[test]
fn each_restart_grants_the_whole_grace_again() {
    let rig = Rig::with_snapshots();
    let watch = Watch::over(&rig);
    rig.connect(v3("a").will(will()));
    for _ in 0..3 {
        rig.crash();
        rig.advance(secs(29));
    }
    rig.crash();
    watch.expect_will_after(30);
}

#[test]
fn connack_waits_for_the_end_of_the_previous_will() {
    for leave in [Client::disconnect, Client::vanish] {
        let rig = Rig::new();
        let first = rig.connect(v3("a").will(qos1("gone", "a")));
        rig.hold_syncs();
        leave(&first);
        let (second, other) = (rig.dial(v3("a")), rig.dial(v3("b")));
        second.expect_nothing();
        other.accepted();
        rig.release_syncs();
        second.accepted();
    }
}

#[test]
fn a_client_whose_relay_is_lost_has_the_grace_of_a_restart() {
    let rig = Rig::new();
    let watcher = rig.subscriber(v3("watcher"), "gone", 1);
    for name in ["returns", "stays away"] {
        rig.connect(v3(name).will(qos1("gone", name))).lose_relay();
    }
    rig.advance(secs(29));
    let _back = rig.connect(v3("returns"));
    watcher.expect_nothing();
    rig.advance(secs(1));
    assert_eq!(watcher.drain_payloads(), ["stays away"]);
}
