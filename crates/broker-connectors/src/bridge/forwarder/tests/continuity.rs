//! Tests of telling a cut link from a restore or a clone, and of releasing stale packet ids.

use super::handshake::{TOKEN_AGE, TOKEN_MESSAGES};
use super::marker::COPIES;
use super::*;

const NEW: Negotiated = Negotiated { has_session: false, ..V5 };

/// A QoS 2 bridge that has created its remote session.
fn rig() -> Rig {
    let mut rig = Rig::new(|bridge| bridge.qos = ExactlyOnce);
    rig.connect(NEW);
    rig
}

/// Delivery 1 awaits its PUBREC, and the core holds the remote broker's id 2.
fn half_done() -> StoredState {
    StoredState { deliveries: vec![(id(1), true)], receipts: vec![id(2)], ..stored_state() }
}

/// Connects. Returns whether `half_done`'s ids were released, and the restore and clone counts.
fn check(rig: &mut Rig) -> (bool, u64, u64) {
    // Without compression a restore releases all 65,535 ids, which makes these tests far slower.
    let mut link = rig.open(Negotiated { is_compressed: true, ..V5 }, half_done());
    let is_forgotten = link.take().1 == ["PUBREL 2"];
    if is_forgotten {
        assert_eq!(link.io.window, 0, "it went on before the core had forgotten");
        let sent = link.core(pubcomp(2)).take().0;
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
    link.deliver(ExactlyOnce, [number]).remote(pubrec(number));
    link.core(pubrel(number)).remote(pubcomp(number));
}

#[test]
fn lost_answers_are_no_restore_and_cost_exactly_once_only_when_every_copy_is_spent() {
    for lost in 0..=COPIES + 1 {
        let mut rig = rig();
        rig.io.world.loses_answers = true;
        for _ in 0..lost {
            assert_eq!(rig.resume(V5, half_done()).io.window, 0);
            rig.restart();
        }
        rig.io.world.loses_answers = false;
        assert_eq!(check(&mut rig), (lost >= COPIES, 0, 0), "{lost}");
        assert_eq!(check(&mut rig), INTACT);
    }
}

#[test]
fn a_restore_of_either_side_is_noticed_once_even_if_the_first_answers_are_lost() {
    for (is_remote, lost) in [(true, 0), (true, COPIES - 1), (false, 0), (false, COPIES - 1)] {
        let mut rig = rig();
        let backup = rig.io.world.clone();
        assert_eq!(check(&mut rig), INTACT);
        if is_remote {
            rig.io.world.subscriptions = backup.subscriptions;
        } else {
            rig.io.world.markers = backup.markers;
        }
        rig.io.world.loses_answers = true;
        (0..lost).for_each(|_| drop(rig.resume(V5, half_done())));
        rig.io.world.loses_answers = false;
        assert_eq!([check(&mut rig), check(&mut rig)], [RESTORED, INTACT]);
    }
}

#[test]
fn among_any_number_of_clones_each_notices_whether_another_came_since_it_did() {
    let mut rng = fastrand::Rng::with_seed(1);
    for count in [2, 3, 40] {
        let mut rig = rig();
        let mut stores = vec![(rig.io.world.markers.clone(), false); count];
        // The first clone to connect cannot know that it has been copied.
        assert_eq!(check(&mut rig), INTACT);
        stores[0] = (rig.io.world.markers.clone(), true);
        let mut last = 0;
        for _ in 0..200 {
            let turn = rng.usize(..count);
            rig.io.world.markers = stores[turn].0.clone();
            let expected = match stores[turn].1 {
                _ if turn == last => INTACT,
                true => CLONED,
                false => RESTORED,
            };
            assert_eq!(check(&mut rig), expected);
            (stores[turn], last) = ((rig.io.world.markers.clone(), true), turn);
        }
    }
}

#[test]
fn a_token_is_placed_only_once_it_is_on_record() {
    let mut rig = rig();
    let mut link = rig.connect(V5);
    let before = link.io.world.subscriptions.clone();
    send_one(&mut link, 1);
    link.io.hold_commits();
    assert_eq!(link.pass(TOKEN_AGE).io.world.subscriptions, before);
    link.io.committed = None;
    let after = &link.pump().io.world.subscriptions;
    assert!(after.is_disjoint(&before) && after.len() == before.len());
    assert!(!link.is_waiting(), "an idle link needs no new token");
}

#[test]
fn a_backup_from_within_a_connection_is_noticed_or_else_has_its_packet_ids_released() {
    for count in [3, TOKEN_MESSAGES] {
        let mut rig = rig();
        let mut link = rig.connect(V5);
        let backup = link.io.world.subscriptions.clone();
        (0..count).for_each(|number| send_one(&mut link, 11 + (number % 3) as u8));
        rig.io.world.subscriptions = backup;
        if count == TOKEN_MESSAGES {
            assert_eq!(check(&mut rig), RESTORED);
        } else {
            let sent = rig.open(V5, stored_state()).take().0;
            assert_eq!(sent[..3], ["PUBREL 11", "PUBREL 12", "PUBREL 13"]);
        }
    }
}

#[test]
fn the_core_gives_out_no_stale_packet_id_until_its_release_is_answered() {
    let mut rig = rig();
    rig.restart();
    let mut link = rig.connect(V5);
    assert!(link.io.released_ahead.iter().copied().eq(1024..=1280));
    link.io.loses_pubcomps = true;
    for finished in 1..=257 {
        send_one(&mut link, 1);
        assert_eq!(link.io.window, (257 - finished).min(128));
    }
    link.remote(Packet::PubComp(Ack::new(PacketId::new(1281).unwrap())));
    assert_eq!(link.io.window, 1);
}

#[test]
fn an_ordinary_reconnection_releases_no_packet_id_ahead() {
    assert_eq!(rig().resume(V5, half_done()).io.released_ahead, [0; 0]);
}

#[test]
fn a_foreign_session_has_every_unused_id_released_unless_it_is_on_a_holdfast() {
    for (is_compressed, last) in [(false, u16::MAX), (true, 1280)] {
        let mut rig = Rig::new(|bridge| bridge.qos = ExactlyOnce);
        let in_use = PacketId::new(1100).unwrap();
        let foreign = StoredState {
            session: Default::default(),
            deliveries: vec![(in_use, false)],
            ..stored_state()
        };
        let mut link = rig.resume(Negotiated { is_compressed, ..V5 }, foreign);
        let expected = (1024..=last).filter(|id| *id != 1100);
        assert!(link.io.released_ahead.iter().copied().filter(|id| *id >= 1024).eq(expected));
        assert_eq!((link.io.window, link.status().restores_noticed), (128, 0));
        assert!(link.io.recorded.as_ref().unwrap().has_own_ids);
    }
}

#[test]
fn without_markers_resends_stay_exactly_once_and_every_new_packet_id_is_released_first() {
    let reasons = [ReasonCode::NOT_AUTHORIZED, ReasonCode::SUCCESS];
    for (remote, reason) in [(V3, None), (V5, Some(reasons[0])), (V5, Some(reasons[1]))] {
        let mut rig = rig();
        rig.io.world.reason = reason;
        for _ in 0..2 * COPIES {
            let mut link = rig.open(remote, half_done());
            let (to_remote, to_core) = link.take();
            assert!(to_core.is_empty() && !to_remote.contains(&"PUBREL 1".into()));
            assert!(link.io.window > 0 && link.io.released_ahead.starts_with(&[1024]));
        }
    }
}

#[test]
fn a_remote_that_hangs_up_on_markers_is_used_without_them() {
    let mut rig = Rig::new(|_| {});
    rig.io.world.loses_answers = true;
    let is_open = [(); 5].map(|()| {
        let mut link = rig.connect(V5);
        link.end(&Error::Closed, Duration::ZERO);
        link.io.window > 0
    });
    assert_eq!(is_open, [false, false, false, true, true]);
}

#[test]
fn nothing_is_acknowledged_before_the_session_is_checked() {
    let mut rig = rig();
    rig.io.world.loses_answers = true;
    let mut link = rig.resume(V5, half_done());
    link.incoming(Publish { dup: true, ..qos2("in/a", &[2]) });
    link.core(pubrec(2)).expect(&[], &["PUBLISH 2"]);
}
