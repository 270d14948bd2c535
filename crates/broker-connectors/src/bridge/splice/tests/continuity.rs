//! Telling an ordinary cut from a restore or a clone, and the packet ids that are then released.

use mqtt_client::Error;
use mqtt_codec::{Ack, Packet, PacketId, Publish, QoS, ReasonCode};

use super::rig::*;
use crate::bridge::splice::handshake::{TOKEN_AGE, TOKEN_MESSAGES};
use crate::bridge::splice::marker::COPIES;
use crate::bridge::splice::{Greeting, Resumption};

const NEW: Greeting = Greeting { has_session: false, ..V5 };

/// A QoS 2 bridge that has begun its remote session.
fn rig() -> Rig {
    let mut rig = Rig::new(|bridge| bridge.qos = QoS::ExactlyOnce);
    rig.connect(NEW, resumption());
    rig
}

/// Delivery 1 awaits its PUBREC, and the core holds the remote broker's id 2.
fn half_done() -> Resumption {
    Resumption { deliveries: vec![(id(1), true)], receipts: vec![id(2)], ..resumption() }
}

/// Connects. Gives whether both half-done exchanges were given up, and the restores and clones seen.
fn check(rig: &mut Rig) -> (bool, u64, u64) {
    // A compressed link is not swept, which would take most of a test's time.
    let mut link = rig.greet(Greeting { is_compressed: true, ..V5 }, half_done());
    let is_forgotten = link.take().1 == ["PUBREL 2"];
    if is_forgotten {
        assert_eq!(link.ends.window, 0, "it went on before the core had forgotten");
        let sent = link.core(Packet::PubComp(ack(2))).take().0;
        assert_eq!(sent[0], "PUBREL 1");
    }
    let status = link.status();
    assert_eq!(status.possible_repeats, u64::from(is_forgotten));
    (is_forgotten, status.restores_noticed, status.clones_noticed)
}

const INTACT: (bool, u64, u64) = (false, 0, 0);
const RESTORED: (bool, u64, u64) = (true, 1, 0);
const CLONED: (bool, u64, u64) = (true, 0, 1);

fn send_one(link: &mut Link<'_>, number: u8) {
    link.deliver(QoS::ExactlyOnce, [number]).far(Packet::PubRec(ack(number)));
    link.core(Packet::PubRel(ack(number))).far(Packet::PubComp(ack(number)));
}

#[test]
fn lost_answers_are_no_restore_and_cost_exactly_once_only_when_every_copy_is_spent() {
    for lost in 0..=COPIES + 1 {
        let mut rig = rig();
        rig.world.loses_answers = true;
        for _ in 0..lost {
            assert_eq!(rig.connect(V5, half_done()).ends.window, 0);
            rig.restart();
        }
        rig.world.loses_answers = false;
        assert_eq!(check(&mut rig), (lost >= COPIES, 0, 0), "{lost}");
        assert_eq!(check(&mut rig), INTACT);
    }
}

#[test]
fn a_restore_of_either_side_is_noticed_once_even_if_the_first_answers_are_lost() {
    for (is_remote, lost) in [(true, 0), (true, COPIES - 1), (false, 0), (false, COPIES - 1)] {
        let mut rig = rig();
        let backup = rig.world.clone();
        assert_eq!(check(&mut rig), INTACT);
        if is_remote {
            rig.world.subscriptions = backup.subscriptions;
        } else {
            rig.world.markers = backup.markers;
        }
        rig.world.loses_answers = true;
        (0..lost).for_each(|_| drop(rig.connect(V5, half_done())));
        rig.world.loses_answers = false;
        assert_eq!([check(&mut rig), check(&mut rig)], [RESTORED, INTACT]);
    }
}

#[test]
fn among_any_number_of_clones_each_notices_whether_another_came_since_it_did() {
    let mut rng = fastrand::Rng::with_seed(1);
    for count in [2, 3, 40] {
        let mut rig = rig();
        let mut stores = vec![(rig.world.markers.clone(), false); count];
        // The first cannot know that it has been copied.
        assert_eq!(check(&mut rig), INTACT);
        stores[0] = (rig.world.markers.clone(), true);
        let mut last = 0;
        for _ in 0..200 {
            let turn = rng.usize(..count);
            rig.world.markers = stores[turn].0.clone();
            let expected = match stores[turn].1 {
                _ if turn == last => INTACT,
                true => CLONED,
                false => RESTORED,
            };
            assert_eq!(check(&mut rig), expected);
            (stores[turn], last) = ((rig.world.markers.clone(), true), turn);
        }
    }
}

#[test]
fn a_token_is_placed_only_once_it_is_on_record() {
    let mut rig = rig();
    let mut link = rig.connect(V5, resumption());
    let before = link.ends.world.subscriptions.clone();
    send_one(&mut link, 1);
    link.ends.hold_commits();
    assert_eq!(link.pass(TOKEN_AGE).ends.world.subscriptions, before);
    link.ends.committed = None;
    let after = &link.pump().ends.world.subscriptions;
    assert!(after.is_disjoint(&before) && after.len() == before.len());
    assert!(!link.is_waiting(), "an idle link needs no new token");
}

#[test]
fn a_backup_from_within_a_connection_is_noticed_or_else_has_its_packet_ids_released() {
    for count in [3, TOKEN_MESSAGES] {
        let mut rig = rig();
        let mut link = rig.connect(V5, resumption());
        let backup = link.ends.world.subscriptions.clone();
        (0..count).for_each(|number| send_one(&mut link, 11 + (number % 3) as u8));
        rig.world.subscriptions = backup;
        if count == TOKEN_MESSAGES {
            assert_eq!(check(&mut rig), RESTORED);
        } else {
            let sent = rig.greet(V5, resumption()).take().0;
            assert_eq!(sent[..3], ["PUBREL 11", "PUBREL 12", "PUBREL 13"]);
        }
    }
}

#[test]
fn the_core_gives_out_no_doubted_packet_id_until_its_release_is_answered() {
    let mut rig = rig();
    rig.restart();
    let mut link = rig.connect(V5, resumption());
    assert!(link.ends.released_ahead.iter().copied().eq(1024..=1280));
    link.ends.loses_pubcomps = true;
    for finished in 1..=257 {
        send_one(&mut link, 1);
        assert_eq!(link.ends.window, (257 - finished).min(128));
    }
    link.far(Packet::PubComp(Ack::new(PacketId::new(1281).unwrap())));
    assert_eq!(link.ends.window, 1);
}

#[test]
fn an_ordinary_reconnection_releases_no_packet_id_ahead() {
    assert_eq!(rig().connect(V5, half_done()).ends.released_ahead, [0; 0]);
}

#[test]
fn a_foreign_session_is_swept_unless_holdfast_has_it_and_the_sweep_spares_ids_in_use() {
    for (is_compressed, last) in [(false, u16::MAX), (true, 1280)] {
        let mut rig = Rig::new(|bridge| bridge.qos = QoS::ExactlyOnce);
        let in_use = PacketId::new(1100).unwrap();
        let foreign = Resumption {
            far: Default::default(),
            deliveries: vec![(in_use, false)],
            ..resumption()
        };
        let mut link = rig.connect(Greeting { is_compressed, ..V5 }, foreign);
        let expected = (1024..=last).filter(|id| *id != 1100);
        assert!(link.ends.released_ahead.iter().copied().filter(|id| *id >= 1024).eq(expected));
        assert_eq!((link.ends.window, link.status().restores_noticed), (128, 0));
        assert!(link.ends.recorded.unwrap().has_own_ids);
    }
}

#[test]
fn without_markers_resends_stay_exactly_once_and_every_new_packet_id_is_released_first() {
    let reasons = [ReasonCode::NOT_AUTHORIZED, ReasonCode::SUCCESS];
    for (far, reason) in [(V3, None), (V5, Some(reasons[0])), (V5, Some(reasons[1]))] {
        let mut rig = rig();
        rig.world.reason = reason;
        for _ in 0..2 * COPIES {
            let mut link = rig.greet(far, half_done());
            let (to_far, to_core) = link.take();
            assert!(to_core.is_empty() && !to_far.contains(&"PUBREL 1".into()));
            assert!(link.ends.window > 0 && link.ends.released_ahead.starts_with(&[1024]));
        }
    }
}

#[test]
fn a_remote_broker_that_hangs_up_on_markers_is_used_without_them() {
    let mut rig = Rig::new(|_| {});
    rig.world.loses_answers = true;
    let is_open = [(); 5].map(|()| {
        let mut link = rig.connect(V5, resumption());
        link.end(&Error::Closed, std::time::Duration::ZERO);
        link.ends.window > 0
    });
    assert_eq!(is_open, [false, false, false, true, true]);
}

#[test]
fn nothing_is_acknowledged_before_the_verdict() {
    let mut rig = rig();
    rig.world.loses_answers = true;
    let mut link = rig.connect(V5, half_done());
    link.far(Packet::Publish(Publish { dup: true, ..publish("in/a", QoS::ExactlyOnce, &[2]) }));
    link.core(Packet::PubRec(ack(2))).expect(&[], &["PUBLISH 2"]);
}
