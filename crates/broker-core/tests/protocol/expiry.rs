//! Sessions and messages that last only so long, and clocks that stop, jump or run backwards.

use std::time::SystemTime;

use crate::harness::*;

const DAY_SECS: u64 = 86_400;
const YEAR_SECS: u64 = 365 * DAY_SECS;

/// The only session there is lasts exactly this much longer.
#[track_caller]
fn expect_expiry_after(rig: &Rig, left_secs: u64) {
    rig.advance(secs(left_secs) - millis(1));
    assert_eq!(rig.stats().clients_total, 1, "the session expired early");
    rig.advance(millis(1));
    assert_eq!(rig.stats().clients_total, 0, "the session is still there");
}

fn expiring(message: Message, lifetime_secs: u32) -> Message {
    message.with(MessageExpiryInterval(lifetime_secs))
}

/// [MQTT5-4.1.0-2]
#[test]
fn a_session_expires_for_good_when_its_client_has_been_away_that_long() {
    let (rig, login) = (Rig::new(), v5("a").expiry(60));
    rig.subscriber(login.clone(), "t", 1).disconnect();
    rig.publish(qos1("t", "m"));
    expect_expiry_after(&rig, 60);
    rig.step_wall_clock(|wall| wall - secs(1000));
    rig.crash();
    let client = rig.connect(login);
    assert!(!client.session_present);
    client.expect_nothing();
}

/// [MQTT-4.1.0-2] [MQTT5-4.1.0-1]
#[test]
fn a_session_never_expires_while_its_client_is_connected() {
    for version in VERSIONS {
        let (rig, login) = (
            Rig::with(|settings| settings.session_expiry = Some(secs(60))),
            version("a").expiry(60),
        );
        rig.connect(login.clone()).disconnect();
        rig.advance(secs(59));
        let client = rig.resume(login);
        rig.advance(secs(YEAR_SECS));
        client.vanish();
        expect_expiry_after(&rig, 60);
    }
}

#[test]
fn a_session_with_no_limit_is_kept_for_ever() {
    let rig = Rig::new();
    VERSIONS
        .iter()
        .zip(["a", "b"])
        .for_each(|(version, id)| rig.connect(version(id).persistent()).vanish());
    rig.advance(secs(200 * YEAR_SECS));
    assert_eq!(rig.stats().clients_total, 2);
}

#[test]
fn a_session_that_expired_while_the_broker_was_down_is_not_resumed_before_the_first_tick() {
    let rig = Rig::new();
    rig.connect(v5("a").expiry(60)).disconnect();
    rig.crash_for(secs(60));
    assert!(!rig.connect(v5("a").expiry(60)).session_present);
}

#[test]
fn disconnect_may_change_the_expiry_and_the_change_is_durable() {
    for new_secs in [5, 500] {
        let rig = Rig::new();
        rig.connect(v5("a").expiry(60)).disconnect_with(OK, Some(new_secs));
        rig.crash();
        expect_expiry_after(&rig, new_secs.into());
    }
}

#[test]
fn an_expiry_of_zero_at_disconnect_or_on_resuming_ends_the_session() {
    let ends: [fn(&Rig); 3] = [
        |rig| rig.resume(v5("a").persistent()).disconnect_with(OK, Some(0)),
        |rig| rig.resume(v5("a").expiry(0)).vanish(),
        |rig| {
            rig.resume(v5("a").expiry(0));
            rig.crash();
        },
    ];
    for end in ends {
        let rig = Rig::new();
        rig.connect(v5("a").persistent()).disconnect();
        end(&rig);
        assert!(!rig.connect(v5("a").persistent()).session_present);
    }
}

#[test]
fn disconnect_cannot_give_an_expiry_to_a_session_that_had_none() {
    let rig = Rig::new();
    let client = rig.connect(v5("a").will(qos0("will", "gone").retained()));
    client.disconnect_with(OK, Some(60));
    client.expect_disconnect(Reason::PROTOCOL_ERROR);
    assert_eq!(rig.stats().clients_total, 0);
    assert_eq!(rig.retained("will"), ["gone"]);
}

#[test]
fn the_session_expiry_setting_caps_every_version_and_version_5_is_told() {
    let capped = Some(SessionExpiryInterval(100));
    let cases = [
        (v3("a").persistent(), None, 100),
        (v5("a").expiry(101), capped, 100),
        (v5("a").expiry(99), None, 99),
    ];
    for (login, told, expected_secs) in cases {
        let rig = Rig::with(|settings| settings.session_expiry = Some(secs(100)));
        let client = rig.connect(login);
        let mut properties = client.connack_properties().into_iter();
        assert_eq!(properties.find(|one| matches!(one, SessionExpiryInterval(_))), told);
        client.vanish();
        expect_expiry_after(&rig, expected_secs);
    }
}

#[test]
fn a_new_session_expiry_setting_applies_to_sessions_that_are_already_away() {
    let rig = Rig::new();
    rig.connect(v3("a").persistent()).disconnect();
    rig.advance(secs(40));
    rig.restart_with(|settings| settings.session_expiry = Some(secs(100)));
    expect_expiry_after(&rig, 60);
}

#[test]
fn time_spent_down_counts_against_a_session_that_was_away() {
    let rig = Rig::new();
    rig.connect(v5("a").expiry(100)).disconnect();
    rig.advance(secs(10));
    rig.crash_for(secs(30));
    expect_expiry_after(&rig, 60);
}

#[test]
fn a_session_that_was_connected_starts_to_expire_when_service_resumes() {
    let rig = Rig::new();
    rig.connect(v5("a").expiry(100));
    rig.crash_for(secs(YEAR_SECS));
    rig.advance(secs(40));
    rig.crash();
    expect_expiry_after(&rig, 60);
}

#[test]
fn a_step_of_the_wall_clock_expires_nothing_early_even_after_a_crash() {
    let steps: [fn(SystemTime) -> _; 2] =
        [|wall| wall + secs(YEAR_SECS), |_| SystemTime::UNIX_EPOCH];
    for step in steps {
        let rig = Rig::new();
        rig.connect(v5("a").expiry(100)).disconnect();
        rig.step_wall_clock(step);
        rig.crash();
        expect_expiry_after(&rig, 100);
    }
}

#[test]
fn a_board_that_boots_with_no_clock_and_then_finds_the_time_expires_nothing_early() {
    let rig = Rig::new();
    rig.connect(v5("a").expiry(100)).disconnect();
    rig.advance(secs(40));
    rig.step_wall_clock(|_| SystemTime::UNIX_EPOCH);
    rig.restart();
    rig.step_wall_clock(|wall| wall + secs(100 * YEAR_SECS));
    rig.crash();
    expect_expiry_after(&rig, 60);
}

/// [MQTT5-3.3.2-5] [MQTT5-3.3.2-6]
#[test]
fn a_waiting_message_counts_down_across_a_restart_and_is_dropped_at_zero() {
    for filter in ["t", "$share/g/t"] {
        let (rig, login) = (Rig::new(), v5("a").persistent());
        rig.subscriber(login.clone(), filter, 1).disconnect();
        rig.publish_all([expiring(qos1("t", 0), 40), expiring(qos1("t", 1), 100), qos1("t", 2)]);
        rig.advance(secs(10));
        rig.crash_for(secs(30));
        assert_eq!(rig.resume(login).drain(), [expiring(qos1("t", 1), 60), qos1("t", 2).id(2)]);
        assert_eq!(rig.stats().publishes_dropped, 1);
    }
}

#[test]
fn a_message_that_does_not_wait_keeps_its_whole_interval() {
    let rig = Rig::new();
    let reader = rig.subscriber(v5("a"), "t", 0);
    for lifetime_secs in [0, 1, u32::MAX] {
        rig.publish(expiring(qos0("t", "m"), lifetime_secs));
        reader.expect(expiring(qos0("t", "m"), lifetime_secs));
    }
}

#[test]
fn a_message_expires_for_a_version_3_subscriber_too() {
    let (rig, login) = (Rig::new(), v3("a").persistent());
    rig.subscriber(login.clone(), "t", 1).disconnect();
    rig.publish_all([expiring(qos1("t", "stale"), 5), expiring(qos1("t", "fresh"), 6)]);
    rig.advance(secs(5));
    assert_eq!(rig.resume(login).drain_payloads(), ["fresh"]);
}

/// [MQTT5-4.3.3-7]
#[test]
fn a_delivery_that_has_begun_is_finished_though_its_message_expires() {
    let (rig, login) = (Rig::new(), v5("a").persistent());
    let old = rig.subscriber(login.clone(), "t", 2);
    rig.publish_all([expiring(qos1("t", 0), 5), expiring(qos2("t", 1), 5)]);
    old.vanish();
    rig.advance(secs(10));
    assert_eq!(rig.resume(login).drain_payloads(), numbers(0..2));
}

/// [MQTT5-4.3.3-13]
#[test]
fn a_publishers_qos_2_exchange_is_finished_though_its_message_expires() {
    let rig = Rig::new();
    rig.subscriber(v5("a").persistent(), "t", 2).disconnect();
    let writer = rig.connect(v5("b"));
    writer.send(expiring(qos2("t", "m"), 5));
    writer.expect(PubRec(1, OK));
    rig.advance(secs(10));
    writer.send(PubRel(1, OK));
    writer.expect(PubComp(1, OK));
}

#[test]
fn a_retained_message_counts_down_and_expires() {
    let rig = Rig::with_snapshots();
    rig.publish(expiring(qos0("t", "m"), 100).retained());
    rig.crash_for(secs(40));
    rig.subscriber(v5("a"), "t", 0).expect(expiring(qos0("t", "m"), 60).retained());
    rig.advance(secs(60));
    assert!(rig.retained("t").is_empty());
}

#[test]
fn a_retained_message_that_expires_while_it_is_being_read_is_not_sent() {
    let rig = Rig::new();
    rig.publish(expiring(qos0("t", "m"), 5).retained());
    rig.hold_fetches();
    let reader = rig.subscriber(v5("a"), "t", 0);
    rig.advance(secs(6));
    rig.release_fetches();
    reader.expect_nothing();
}

#[test]
fn an_expired_retained_message_is_forgotten_by_a_quiet_broker() {
    let rig = Rig::new();
    rig.publish(expiring(qos0("t", "short-lived"), 5).retained());
    (0..10).for_each(|_| rig.advance(secs(60)));
    assert_eq!(rig.stats().retained_messages, 0);
}

#[test]
fn time_spent_down_counts_again_once_a_wrong_clock_has_been_put_right() {
    let (rig, year) = (Rig::new(), secs(365 * 86_400));
    rig.step_wall_clock(|wall| wall + year);
    rig.step_wall_clock(|wall| wall - year);
    rig.advance(secs(600));
    rig.connect(v5("a").expiry(60)).disconnect();
    rig.crash_for(secs(61));
    assert!(!rig.connect(v5("a").expiry(60)).session_present);
}

/// A clock that is right, one that was never set, and one that is ten years ahead.
const CLOCKS_SECS: [u64; 3] = [1_800_000_000, 0, 1_800_000_000 + 10 * YEAR_SECS];

fn start_at(rig: &Rig, unix_secs: u64) {
    rig.crash_and_set_clock(|_| SystemTime::UNIX_EPOCH + secs(unix_secs));
}

#[test]
fn nothing_expires_when_the_clock_is_years_from_where_it_was_at_the_last_run() {
    const MONTH_SECS: u32 = 30 * DAY_SECS as u32;
    for (first, second) in itertools::iproduct!(CLOCKS_SECS, CLOCKS_SECS) {
        let (rig, login) = (Rig::new(), v5("a").expiry(MONTH_SECS));
        start_at(&rig, first);
        let will = qos0("will", "gone").retained().with(WillDelayInterval(60));
        rig.subscriber(login.clone().will(will), "t", 1).vanish();
        rig.publish(expiring(qos1("t", "waiting"), MONTH_SECS));
        rig.publish(expiring(qos0("kept", "retained"), MONTH_SECS).retained());
        rig.queues(|queues| queues.post(mqtt_codec::Topic::new("order").unwrap(), b"1").unwrap());
        for unix_secs in [second, first, second] {
            start_at(&rig, unix_secs);
        }
        assert_eq!(rig.retained("#"), ["retained"], "{first} {second}");
        assert_eq!(rig.resume(login).drain(), [expiring(qos1("t", "waiting"), MONTH_SECS)]);
        assert_eq!(rig.stats().posts_expired, 0);
    }
}

#[test]
fn an_outage_of_up_to_28_days_counts_and_a_longer_one_does_not() {
    for (down_secs, counted_secs) in [
        (3600, 3600),
        (3 * DAY_SECS, 3 * DAY_SECS),
        (28 * DAY_SECS, 28 * DAY_SECS),
        (28 * DAY_SECS + 1, 0),
    ] {
        let rig = Rig::new();
        rig.connect(v5("a").expiry(30 * DAY_SECS as u32)).disconnect();
        rig.crash_for(secs(down_secs));
        expect_expiry_after(&rig, 30 * DAY_SECS - counted_secs);
    }
}

#[test]
fn the_outage_after_a_wrong_start_counts_whether_a_restart_or_ntp_put_the_clock_right() {
    let [right, wrong @ ..] = CLOCKS_SECS;
    for (wrong, is_stepped) in itertools::iproduct!(wrong, [false, true]) {
        let rig = Rig::new();
        rig.connect(v5("a").expiry(10_000)).disconnect();
        start_at(&rig, wrong);
        rig.advance(secs(60));
        if is_stepped {
            rig.step_wall_clock(|_| SystemTime::UNIX_EPOCH + secs(right + DAY_SECS));
        } else {
            rig.restart();
            start_at(&rig, right + DAY_SECS);
        }
        rig.stop();
        rig.crash_for(secs(3600));
        expect_expiry_after(&rig, 10_000 - 60 - 3600);
    }
}

#[test]
fn a_clock_that_is_set_back_and_put_right_during_an_outage_expires_nothing_early() {
    let rig = Rig::new();
    rig.step_wall_clock(|wall| wall - secs(3600));
    rig.connect(v5("a").expiry(100)).disconnect();
    rig.crash_and_set_clock(|wall| wall + secs(3600));
    expect_expiry_after(&rig, 100);
}

#[test]
fn months_of_idle_running_are_not_taken_for_an_implausible_outage() {
    let rig = Rig::new();
    rig.connect(v5("a").expiry(100 * DAY_SECS as u32)).disconnect();
    (0..120).for_each(|_| rig.advance(secs(DAY_SECS / 2)));
    rig.crash_for(secs(DAY_SECS));
    expect_expiry_after(&rig, 39 * DAY_SECS);
}
