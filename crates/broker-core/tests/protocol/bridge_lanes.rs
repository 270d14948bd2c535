//! The sessions of a bridge's lanes, and the reports of other brokers' bridges.

use broker_core::access::{BridgeOptions, Login as Who, Scope};
use broker_core::admin::BacklogOf;
use broker_core::dispatch::{Intake, REPORT_TOPIC, bridge_client_id, lane_id};
use mqtt_codec::QoS;

use crate::harness::*;
use crate::history::backlogs::skip;

/// Connects with a window of zero, as a lane whose link is down.
fn connect(rig: &Rig, lane: &str) -> Client {
    let client_id = bridge_client_id(&lane_id("shore", lane));
    rig.dial_as(Who::Bridge(BridgeOptions::new(0)), v5(&client_id).persistent()).accepted()
}

fn intake(lane: &str, filter: &str, except: &[&str]) -> Intake {
    let scope = Scope::new(
        filter.parse().unwrap(),
        except.iter().map(|text| text.parse().unwrap()).collect(),
    );
    let (name, qos) = (lane_id("shore", lane), QoS::AtLeastOnce);
    Intake { name, scopes: vec![scope], qos, latest_only: None, has_siblings: true }
}

fn latest(rig: &Rig, interval_secs: Option<u64>) -> Client {
    let client = connect(rig, "position");
    let intake = Intake { latest_only: interval_secs.map(secs), ..intake("position", "p/#", &[]) };
    rig.queues(|queues| queues.set_intakes(&[intake])).unwrap();
    client
}

fn open(rig: &Rig, lane: &str) {
    rig.queues(|queues| queues.bridge(&lane_id("shore", lane)).set_window(100));
}

fn replaced(rig: &Rig) -> u64 {
    rig.queues(|queues| queues.bridge("shore:lane:position").replaced())
}

#[test]
fn each_message_is_in_one_lane_whenever_they_change() {
    let rig = Rig::with_snapshots();
    let both = [intake("alarm", "s/alarm", &[]), intake("default", "s/#", &["s/alarm"])];
    let one = [Intake { scopes: Vec::new(), ..both[0].clone() }, intake("default", "s/#", &[])];
    for (round, intakes) in [&one, &both, &one, &both, &one].into_iter().enumerate() {
        let _lanes = ["alarm", "default"].map(|lane| connect(&rig, lane));
        rig.queues(|queues| queues.set_intakes(intakes)).unwrap();
        rig.publish_all([qos1("s/alarm", format!("a{round}")), qos0("s/log", round)]);
        rig.force_snapshot();
        rig.crash();
    }
    let [alarm, default] = ["alarm", "default"].map(|lane| connect(&rig, lane));
    rig.queues(|queues| queues.set_intakes(&both)).unwrap();
    ["alarm", "default"].into_iter().for_each(|lane| open(&rig, lane));
    assert_eq!(alarm.drain_payloads(), ["a1", "a3"]);
    assert_eq!(default.drain_payloads(), ["a0", "0", "1", "a2", "2", "3", "a4", "4"]);
    rig.publish(qos1("s/alarm", "live"));
    assert_eq!((alarm.drain_payloads(), default.drain_payloads()), (vec!["live".into()], vec![]));
}

#[test]
fn a_replaced_message_leaves_the_disk_and_the_latest_outlasts_a_crash() {
    let rig = Rig::with_snapshots();
    latest(&rig, Some(0));
    rig.publish_all([qos1("p/bow", "stale"), qos1("p/stern", "only"), qos0("p/bow", "fresh")]);
    assert_eq!(replaced(&rig), 1);
    (0..3).for_each(|_| rig.force_snapshot());
    assert!(!rig.store().holds("stale") && rig.store().holds("only"));
    rig.crash();
    rig.publish_all([qos1("p/mast", "missed"), qos1("p/mast", "last")]);
    let lane = latest(&rig, Some(0));
    open(&rig, "position");
    assert_eq!(lane.drain_payloads(), ["fresh", "only", "last"]);
    rig.restart();
    let lane = latest(&rig, Some(0));
    open(&rig, "position");
    lane.expect_nothing();
}

#[test]
fn a_message_that_was_in_flight_is_resent_only_if_it_is_still_the_latest() {
    let rig = Rig::new();
    let lane = latest(&rig, Some(0));
    open(&rig, "position");
    rig.publish_all([qos1("p/bow", "stale"), qos1("p/stern", "only")]);
    assert_eq!(payloads(&lane.messages()), ["stale", "only"]);
    lane.vanish();
    rig.publish(qos1("p/bow", "fresh"));
    let lane = latest(&rig, Some(0));
    open(&rig, "position");
    assert_eq!((lane.drain_payloads(), replaced(&rig)), (vec!["only".into(), "fresh".into()], 1));
}

#[test]
fn a_message_that_is_skipped_while_it_is_read_is_not_sent() {
    let rig = Rig::new();
    let lane = latest(&rig, Some(0));
    rig.publish_all([qos1("p/bow", "skipped"), qos1("p/stern", "kept")]);
    rig.hold_fetches();
    open(&rig, "position");
    rig.start_fetches();
    let client_id = bridge_client_id("shore:lane:position");
    skip(&rig, BacklogOf::Session(client_id.as_str().into()), "skipped");
    rig.release_fetches();
    assert_eq!((lane.drain_payloads(), replaced(&rig)), (vec!["kept".into()], 0));
}

#[test]
fn a_topic_is_sent_at_most_once_in_its_interval() {
    let rig = Rig::new();
    let lane = latest(&rig, Some(60));
    open(&rig, "position");
    let mut sent = Vec::new();
    for number in 0..13 {
        rig.publish(qos1("p/bow", number));
        sent.extend(lane.drain_payloads());
        rig.advance(secs(10));
    }
    assert_eq!((sent, replaced(&rig)), (vec!["0".into(), "6".into(), "12".into()], 10));
}

#[test]
fn a_lane_that_stops_replacing_sends_what_it_held_first() {
    let rig = Rig::new();
    latest(&rig, Some(0)).disconnect();
    let lane = latest(&rig, Some(0));
    rig.publish_all(numbered("p/bow", 1, 0..2));
    lane.disconnect();
    let lane = latest(&rig, None);
    rig.publish_all(numbered("p/bow", 1, 2..4));
    open(&rig, "position");
    assert_eq!(lane.drain_payloads(), numbers(1..4));
}

#[test]
fn two_users_with_one_client_id_are_two_sites_and_each_goes_with_its_session() {
    let rig = Rig::with_snapshots();
    for name in ["ann", "bob"] {
        let site =
            rig.dial_as(Who::User(name.into()), v5("ship:lane:alarms").persistent()).accepted();
        site.publish(qos0(REPORT_TOPIC, name));
    }
    rig.force_snapshot();
    rig.crash();
    let sites = || {
        let sites = rig.queues(|queues| queues.sites()).into_iter();
        Vec::from_iter(sites.map(|site| (site.user.unwrap(), site.client_id, site.report)))
    };
    let site = |name: &str| (name.into(), "ship".into(), name.into());
    assert_eq!(sites(), [site("ann"), site("bob")]);
    rig.dial_as(Who::User("ann".into()), v5("ship:lane:alarms").clean_start())
        .accepted()
        .disconnect();
    assert_eq!(sites(), [site("bob")]);
}
