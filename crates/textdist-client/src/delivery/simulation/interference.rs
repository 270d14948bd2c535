//! With a broker or a link that damages, drops, forges and replays.

use super::*;
use crate::Profile;
use crate::delivery::control::{Control, ToSender};
use crate::delivery::stream::{ContentHash, Digest, Place};

fn damage(mut message: Transmit) -> Transmit {
    let middle = message.payload.len() / 2;
    message.payload[middle] ^= 1;
    message
}

fn assert_backs_off(times: &[Instant]) {
    let waits: Vec<_> = times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs()).collect();
    assert!(
        waits.is_sorted() && waits[0] < 15 && (300..330).contains(&waits[waits.len() - 1]),
        "{waits:?}"
    );
}

fn replay_all(world: &mut World, which: fn(&Transmit) -> bool) {
    for (_, message) in world.published.clone().iter().filter(|(_, message)| which(message)) {
        world.inject(message);
    }
}

#[test]
fn a_damaged_text_is_not_shown_is_marked_and_is_sent_again_with_backoff() {
    for profile in [Profile::Sealed, Profile::Paper] {
        let mut world = World::with(1, |settings| settings.profile = profile);
        world.intercept(|message| {
            Some(if is_envelope(&message) { damage(message) } else { message })
        });
        let id = world.send("a");
        world.run(SECOND);
        assert_eq!(world.state(id), State::Tampered);
        world.run(HOUR);
        assert!(world.shown(0).is_empty());
        assert_backs_off(&world.envelope_times());

        world.intercept(Some);
        world.run(6 * MINUTE);
        assert_eq!((world.state(id), world.shown(0)), (State::Delivered, vec!["a"]));
    }
}

#[test]
fn only_the_damaged_text_is_marked_and_order_holds() {
    let mut world = World::new(1);
    let mut count = 0;
    world.intercept(move |message| {
        count += u32::from(is_envelope(&message));
        Some(if count == 2 && is_envelope(&message) { damage(message) } else { message })
    });
    let ids = ["a", "b", "c"].map(|text| world.send(text));
    world.run(SECOND);
    assert_eq!(world.states(ids), [State::Delivered, State::Tampered, State::Sent]);
    world.run(10 * SECOND);
    assert_eq!(world.shown(0), ["a", "b", "c"]);
}

#[test]
fn a_link_that_damages_even_probes_shows_as_tampering() {
    let mut world = World::new(1);
    world.intercept(|message| Some(if is_from_ship(&message) { message } else { damage(message) }));
    world.reconnect(0);
    world.run(MINUTE);
    let id = world.send("a");
    world.run(5 * SECOND);
    assert_eq!(world.state(id), State::Tampered);
}

#[test]
fn a_text_that_vanishes_is_sent_again_with_backoff_until_it_is_cancelled() {
    let mut world = World::new(1);
    world.intercept(|message| (!is_envelope(&message)).then_some(message));
    let id = world.send("a");
    world.run(HOUR);
    assert_backs_off(&world.envelope_times());
    world.sender().cancel(id).unwrap();
    world.run(6 * MINUTE);
    assert_eq!(world.shown(0), ["gap"]);
}

#[test]
fn a_lost_receipt_costs_a_probe_and_not_a_second_copy() {
    let mut world = World::new(1);
    let mut lost = false;
    world.intercept(move |message| {
        (!is_from_ship(&message) || std::mem::replace(&mut lost, true)).then_some(message)
    });
    let id = world.send("a");
    world.run(5 * SECOND);
    assert_eq!(world.state(id), State::Sent);
    world.run(10 * SECOND);
    assert_eq!((world.state(id), world.envelope_times().len()), (State::Delivered, 1));
}

#[test]
fn a_replayed_text_is_not_shown_even_to_a_receiver_that_lost_its_state() {
    for profile in [Profile::Sealed, Profile::Paper] {
        let mut world = World::with(1, |settings| settings.profile = profile);
        world.send("a");
        world.run(MINUTE);
        replay_all(&mut world, |_| true);
        world.run(MINUTE);
        world.ships[0].station.disk.clear();
        world.restart_ship(0);
        replay_all(&mut world, |_| true);
        world.run(MINUTE);
        world.send("b");
        world.run(5 * SECOND);
        assert_eq!(world.shown(0), ["a", "b"]);
    }
}

#[test]
fn a_text_for_someone_else_is_not_shown_even_under_the_same_key() {
    for profile in [Profile::Sealed, Profile::Paper] {
        let mut world = World::with(2, |settings| settings.profile = profile);
        world.ships[1].key = world.ships[0].key.clone();
        world.restart_ship(1);
        let topic = world.settings.prefix.user(&world.ships[1].name);
        world.intercept(move |m| {
            Some(if is_envelope(&m) { Transmit { topic: topic.clone(), ..m } } else { m })
        });
        world.send("a");
        world.run(MINUTE);
        assert!(!world.envelope_times().is_empty() && world.shown(1).is_empty());
    }
}

#[test]
fn a_replayed_or_reflected_receipt_deletes_nothing() {
    let mut world = World::new(1);
    let backup = world.shore.disk.clone();
    let old = world.send("same");
    world.run(MINUTE);
    world.ships[0].attentive = false;
    // With the disk and the clock both put back, the next text takes the same id.
    (world.shore.disk, world.unix_ms) = (backup, world.unix_ms - 60_000);
    world.restart_shore();
    let new = world.send("different");
    assert_eq!(new, old);
    world.run(MINUTE);

    replay_all(&mut world, is_from_ship);
    let topic = world.settings.prefix.receipt(&world.ships[0].name);
    for (_, message) in world.published.clone() {
        world.inject(&Transmit { topic: topic.clone(), ..message });
    }
    world.run(HOUR);
    assert_eq!(world.state(new), State::Sent);

    world.ships[0].attentive = true;
    world.run(5 * SECOND);
    assert_eq!((world.state(new), world.shown(0)), (State::Delivered, vec!["same", "different"]));
}

#[test]
fn a_receipt_that_is_right_in_all_but_its_key_deletes_nothing() {
    let mut world = World::new(1);
    world.ships[0].attentive = false;
    let id = world.send("a");
    world.run(SECOND);
    let (name, key) = (world.ships[0].name.clone(), world.ships[0].key.clone());
    let envelope = &world.published.last().unwrap().1.payload;
    let header = Sealer::new(&key, name.clone(), Profile::Sealed).open(envelope).unwrap().header;
    let digest = Digest::of_text(id, &ContentHash::new(&header.text_type, b"a"));
    let receipt = ToSender::Receipt(Place(header.place), digest);

    for (key, state) in [(Key::from([99; 32]), State::Sent), (key, State::Delivered)] {
        let payload = Control::new(&key, &name).seal_for_sender(receipt);
        world.inject(&Transmit { topic: world.settings.prefix.receipt(&name), payload });
        world.run(SECOND);
        assert_eq!(world.state(id), state);
    }
}

#[test]
fn a_replayed_login_or_will_does_not_change_who_is_online() {
    let mut world = World::new(1);
    world.cut(0);
    world.run(SECOND);
    let will = world.published.pop().unwrap().1;
    replay_all(&mut world, is_from_ship);
    world.run(MINUTE);
    assert!(!world.user(0).online);

    world.reconnect(0);
    world.run(MINUTE);
    world.inject(&will);
    world.run(MINUTE);
    assert!(world.user(0).online);
}

#[test]
fn a_replayed_answer_does_not_bring_back_a_user_who_left_while_busy() {
    let mut world = World::new(1);
    world.ships[0].attentive = false;
    world.send("a");
    world.run(MINUTE);
    world.cut(0);
    world.run(SECOND);
    replay_all(&mut world, |message| message.topic.as_str().contains("/receipt/"));
    world.run(MINUTE);
    assert!(!world.user(0).online);
}

#[test]
fn a_flood_of_rubbish_gets_few_reports_and_stops_nothing() {
    let mut world = World::new(1);
    let (mut rng, prefix) = (fastrand::Rng::with_seed(4), world.settings.prefix.clone());
    let (name, before) = (world.ships[0].name.clone(), world.published.len());
    for _ in 0..300 {
        let payload: Vec<u8> = (0..rng.usize(..40)).map(|_| rng.u8(..)).collect();
        world.inject(&prefix.login(&name, payload.clone()));
        for topic in [prefix.user(&name), prefix.receipt(&name)] {
            world.inject(&Transmit { topic, payload: payload.clone() });
        }
    }
    world.send("a");
    world.run(MINUTE);
    assert_eq!((world.shown(0), world.envelope_times().len()), (vec!["a"], 1));
    assert!(world.published.len() - before < 15);
}

#[test]
fn an_envelope_that_needs_another_dictionary_is_not_reported_as_damage() {
    let text = noise(200, &mut fastrand::Rng::with_seed(5));
    let dictionary = crate::Dictionary::train(&[&text, &text]).unwrap();
    let mut world = World::with(1, |settings| settings.dictionary = Some(dictionary));
    world.send(&text);
    world.run(MINUTE);
    world.ships[0].settings.dictionary = None;
    world.restart_ship(0);
    world.run(MINUTE);

    let published = world.published.len();
    replay_all(&mut world, is_envelope);
    world.run(MINUTE);
    assert_eq!((world.published.len(), world.shown(0).len()), (published, 1));
}
