//! With crashes, cuts, lost state and restored backups.

use super::*;
use crate::Profile;

#[test]
fn every_text_arrives_once_and_in_order_whatever_is_killed_or_cut() {
    for seed in 0..30 {
        // Order does not depend on the profile, and `paper` is quicker in a debug build.
        let profile = if seed < 2 { Profile::Sealed } else { Profile::Paper };
        let mut world = World::with(1, |settings| settings.profile = profile);
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut link = rng.fork();
        world.intercept(move |mut message| match link.u8(..40) {
            0 => None,
            1 => Some(Transmit { payload: message.payload.split_off(1), ..message }),
            _ => Some(message),
        });
        let mut sent = Vec::new();
        while sent.len() < 60 {
            match rng.u8(..20) {
                0 => world.restart_shore(),
                1 => world.restart_ship(0),
                2 => world.cut(0),
                3 | 4 => world.reconnect(0),
                5 => {
                    // The broker dies, and its wills with it.
                    world.shore.disconnect();
                    world.ships[0].station.disconnect();
                    world.shore.connect(world.now);
                    world.ships[0].station.connect(world.now);
                }
                6 => world.ships[0].attentive ^= true,
                7 => {
                    let _ = sent.last().map(|&id| world.sender().cancel(id));
                    world.shore.commit();
                }
                _ => sent.push(world.send(&noise(rng.usize(..200), &mut rng))),
            }
            world.run(Duration::from_millis(rng.u64(..1500)));
        }
        world.ships[0].attentive = true;
        world.reconnect(0);
        world.run(HOUR);

        let shown = std::mem::take(&mut world.ships[0].shown);
        assert_eq!(shown.len(), sent.len(), "seed {seed}");
        for (item, id) in shown.into_iter().zip(sent) {
            match (item, world.state(id)) {
                (Item::Text(text), State::Delivered) if text.id == id => {}
                (Item::Gap(gap), State::Cancelled) if gap == id => {}
                wrong => panic!("seed {seed}, message {id}: {wrong:?}"),
            }
        }
    }
}

#[test]
fn a_crash_in_the_hand_over_repeats_that_one_text_with_its_id() {
    let mut world = World::new(1);
    world.send("a");
    world.run(SECOND);
    world.ships[0].attentive = false;
    world.send("b");
    world.send("c");
    world.run(SECOND);
    let handed_over = world.ships[0].station.machine().peek().cloned().unwrap();

    world.ships[0].attentive = true;
    world.restart_ship(0);
    world.run(MINUTE);
    assert_eq!(world.shown(0), ["a", "b", "c"]);
    assert_eq!(world.ships[0].shown[1], handed_over);
}

#[test]
fn a_restarted_sender_knows_which_cancellations_came_too_late() {
    let mut world = World::new(1);
    world.ships[0].attentive = false;
    let ids = ["a", "b", "c"].map(|text| world.send(text));
    world.sender().cancel(ids[1]).unwrap();
    world.run(SECOND);
    world.restart_shore();
    world.sender().cancel(ids[0]).unwrap();
    world.shore.commit();
    world.restart_shore();

    world.ships[0].attentive = true;
    world.run(MINUTE);
    assert_eq!(world.shown(0), ["a", "gap", "c"]);
    assert_eq!(world.states(ids), [State::Delivered, State::Cancelled, State::Delivered]);
}

#[test]
fn an_old_gap_confirms_no_new_text_when_ids_are_rewound() {
    let mut world = World::new(1);
    let send_and_withdraw = |world: &mut World, texts: [&str; 2]| {
        let ids = texts.map(|text| world.send(text));
        world.sender().cancel(ids[1]).unwrap();
        world.run(MINUTE);
        ids
    };
    let old = send_and_withdraw(&mut world, ["a", "b"]);
    (world.shore.disk, world.unix_ms) = (Default::default(), world.unix_ms - 60_000);
    world.restart_shore();
    assert_eq!(send_and_withdraw(&mut world, ["c", "d"]), old);
    assert_eq!(world.shown(0), ["a", "gap", "c", "gap"]);
}

#[test]
fn a_text_cancelled_since_the_backup_stays_cancelled() {
    for later in [&[][..], &["later"]] {
        let mut world = World::new(1);
        let id = world.send("withdrawn");
        let backup = world.shore.disk.clone();
        world.sender().cancel(id).unwrap();
        for text in later {
            world.send(text);
        }
        world.run(MINUTE);

        world.shore.disk = backup;
        world.restart_shore();
        world.send("new");
        world.run(MINUTE);
        assert_eq!(world.shown(0), [&["gap"], later, &["new"]].concat());
        assert_eq!(world.state(id), State::Cancelled);
    }
}

#[test]
fn a_restarted_sender_finds_out_who_is_online() {
    let mut world = World::new(2);
    world.cut(1);
    world.restart_shore();
    world.run(SECOND);
    assert_eq!([0, 1].map(|ship| world.user(ship).online), [true, false]);
}

#[test]
fn texts_arrive_after_either_end_loses_its_state() {
    let mut world = World::new(1);
    world.send("a");
    world.run(MINUTE);
    // The sender's clock is lost too.
    (world.shore.disk, world.unix_ms) = (Default::default(), 0);
    world.restart_shore();
    world.send("b");
    world.run(MINUTE);
    world.ships[0].station.disk.clear();
    world.restart_ship(0);
    let id = world.send("c");
    world.run(MINUTE);
    assert_eq!((world.state(id), world.shown(0)), (State::Delivered, vec!["a", "b", "c"]));
}

#[test]
fn a_restored_sender_repeats_nothing_and_its_new_texts_arrive() {
    let mut world = World::new(1);
    let old = ["a", "b"].map(|text| world.send(text));
    let backup = world.shore.disk.clone();
    world.send("all well");
    world.run(MINUTE);

    (world.shore.disk, world.unix_ms) = (backup, 0);
    world.restart_shore();
    let new = world.send("all well");
    world.run(MINUTE);
    assert_eq!(world.shown(0), ["a", "b", "all well", "all well"]);
    assert_eq!([old[0], old[1], new].map(|id| world.state(id)), [State::Delivered; 3]);
}

#[test]
fn texts_arrive_at_a_restored_receiver() {
    let mut world = World::new(1);
    world.send("a");
    world.run(MINUTE);
    let backup = world.ships[0].station.disk.clone();
    world.send("b");
    world.run(MINUTE);

    world.ships[0].station.disk = backup;
    world.restart_ship(0);
    world.send("c");
    world.run(MINUTE);
    assert_eq!(world.shown(0), ["a", "b", "c"]);
}

#[test]
fn a_text_that_the_disk_has_lost_becomes_a_gap() {
    let mut world = World::new(1);
    let ids = ["lost", "b"].map(|text| world.send(text));
    world.shore.disk.pop_first();
    world.run(MINUTE);
    assert_eq!((world.state(ids[0]), world.shown(0)), (State::Cancelled, vec!["gap", "b"]));
}
