//! Tests over a slow link that comes and goes, with no other faults.

use super::*;
use crate::{Dictionary, Error, MAX_TEXT_BYTES, Problem, Profile};

#[test]
fn a_text_is_sent_then_delivered_in_either_profile() {
    for profile in [Profile::Sealed, Profile::Paper] {
        let mut world = World::with(1, |settings| settings.profile = profile);
        let id = world.send("明日起锚");
        assert_eq!(world.state(id), State::Sent);
        world.run(SECOND);
        assert_eq!((world.state(id), world.shown(0)), (State::Delivered, vec!["明日起锚"]));
    }
}

#[test]
fn texts_for_an_absent_user_wait_and_go_at_login() {
    let mut world = World::new(1);
    world.cut(0);
    world.run(SECOND);
    assert!(!world.user(0).online);
    let ids = ["a", "b"].map(|text| world.send(text));
    world.run(HOUR);
    assert_eq!((world.state(ids[0]), world.envelope_times().len()), (State::Offline, 0));

    world.reconnect(0);
    world.run(5 * SECOND);
    assert!(world.user(0).online);
    assert_eq!((world.state(ids[1]), world.shown(0)), (State::Delivered, vec!["a", "b"]));
}

#[test]
fn an_idle_pair_spends_no_bytes() {
    let mut world = World::new(2);
    world.cut(1);
    world.send("a");
    world.run(MINUTE);
    let published = world.published.len();
    world.run(24 * HOUR);
    assert_eq!(world.published.len(), published);
}

#[test]
fn a_text_that_takes_minutes_crosses_once_whoever_else_restarts() {
    let mut world = World::with(1, |settings| settings.profile = Profile::Paper);
    let id = world.send(&noise(200_000, &mut fastrand::Rng::with_seed(1)));
    world.run(MINUTE);
    world.restart_shore();
    world.run(MINUTE);
    assert!(world.shown(0).is_empty());
    world.run(HOUR);
    assert_eq!((world.state(id), world.envelope_times().len()), (State::Delivered, 1));
    assert!(world.published.len() < 30, "probes are few");
}

#[test]
fn a_backlog_keeps_the_link_busy_and_shares_its_receipts() {
    let mut world = World::new(1);
    let ids: Vec<_> = (0..500).map(|number| world.send(&format!("{number:03}"))).collect();
    // Each envelope is 43 bytes, in a packet of 67.
    world.run(SECOND * 500 * 67 / 1200 + 3 * SECOND);
    assert_eq!((world.state(ids[499]), world.envelope_times().len()), (State::Delivered, 500));
    assert!(world.published.iter().filter(|(_, message)| is_from_ship(message)).count() < 25);
}

#[test]
fn nothing_is_confirmed_or_sent_again_while_the_app_is_busy() {
    let mut world = World::new(1);
    world.ships[0].attentive = false;
    let ids = ["a", "b"].map(|text| world.send(text));
    world.run(HOUR);
    world.reconnect(0);
    world.run(HOUR);
    assert_eq!(world.states(ids), [State::Sent; 2]);

    world.ships[0].attentive = true;
    world.send("c");
    world.run(5 * SECOND);
    assert_eq!((world.shown(0), world.envelope_times().len()), (vec!["a", "b", "c"], 3));
    assert_eq!(world.states(ids), [State::Delivered; 2]);
}

#[test]
fn a_text_goes_to_several_or_all_and_an_absent_user_delays_nobody() {
    let mut world = World::new(3);
    world.cut(0);
    let [a, b] = [0, 1].map(|ship| world.ships[ship].name.clone());
    let sent =
        world.sender().send(Some(&[b.clone(), a, b]), &TextType::default(), "two", 1).unwrap();
    assert_eq!(sent.len(), 2);
    world.sender().send(None, &TextType::default(), "all", 1).unwrap();
    world.run(5 * SECOND);
    assert_eq!([0, 1, 2].map(|ship| world.shown(ship)), [vec![], vec!["two", "all"], vec!["all"]]);
}

#[test]
fn a_refused_send_stores_nothing_for_anyone() {
    let mut world = World::new(1);
    let to = [world.ships[0].name.clone(), "nobody".parse().unwrap()];
    let mut send = |to, text| world.sender().send(Some(to), &TextType::default(), text, 1);
    let too_long = "x".repeat(MAX_TEXT_BYTES + 1);
    assert!(matches!(send(&to, "a"), Err(Error::UnknownUser(name)) if name == to[1]));
    assert!(matches!(send(&[], "a"), Err(Error::NoRecipients)));
    assert!(matches!(send(&to[..1], &too_long), Err(Error::TooLarge)));
    assert!(world.sender().status().messages.is_empty());
}

#[test]
fn a_cancelled_text_leaves_a_gap_and_later_ones_flow() {
    let mut world = World::new(1);
    world.cut(0);
    let ids = ["a", "b", "c"].map(|text| world.send(text));
    world.sender().cancel(ids[1]).unwrap();
    world.reconnect(0);
    world.run(MINUTE);
    assert_eq!(world.shown(0), ["a", "gap", "c"]);
    assert_eq!(world.ships[0].shown[1], Item::Gap(ids[1]));
    assert_eq!(world.states(ids), [State::Delivered, State::Cancelled, State::Delivered]);
    assert!(matches!(world.sender().cancel(ids[0]), Err(Error::AlreadyDelivered(_))));
}

#[test]
fn a_text_cancelled_on_its_way_is_delivered_and_says_so() {
    let mut world = World::new(1);
    let ids = ["a", "b", "c"].map(|text| world.send(text));
    world.run(SECOND / 10);
    ids.iter().for_each(|&id| world.sender().cancel(id).unwrap());
    world.run(MINUTE);
    assert_eq!(world.shown(0), ["a", "b", "c"]);
    assert_eq!(world.states(ids), [State::Delivered; 3]);
}

#[test]
fn a_revoked_user_gets_nothing_until_given_a_new_key() {
    let mut world = World::new(1);
    let (name, id) = (world.ships[0].name.clone(), world.send("a"));
    world.sender().revoke(&name);
    world.reconnect(0);
    world.run(HOUR);
    assert_eq!(world.state(id), State::Offline);

    world.sender().add_user(name, Key::from([99; 32]));
    world.run(MINUTE);
    assert_eq!((world.user(0).problem, world.shown(0).len()), (Some(Problem::WrongKey), 0));

    world.ships[0].key = Key::from([99; 32]);
    world.restart_ship(0);
    world.run(5 * SECOND);
    assert_eq!((world.user(0).problem, world.shown(0)), (None, vec!["a"]));
}

#[test]
fn texts_are_held_from_a_receiver_of_the_other_profile() {
    let mut world = World::new(1);
    world.ships[0].settings.profile = Profile::Paper;
    world.restart_ship(0);
    world.run(MINUTE);
    let id = world.send("a");
    world.run(HOUR);
    assert_eq!(world.user(0).problem, Some(Problem::OtherProfile(Profile::Paper)));
    assert_eq!((world.state(id), world.envelope_times().len()), (State::Offline, 0));
}

#[test]
fn the_dictionary_is_used_only_for_those_who_have_it() {
    let text = noise(200, &mut fastrand::Rng::with_seed(2));
    let mut world =
        World::with(2, |s| s.dictionary = Some(Dictionary::train(&[&text, &text]).unwrap()));
    world.ships[1].settings.dictionary = None;
    world.restart_ship(1);
    world.run(MINUTE);
    world.sender().send(None, &TextType::default(), &text, 1).unwrap();
    world.run(MINUTE);

    assert_eq!([0, 1].map(|ship| world.shown(ship)), [[&text], [&text]]);
    assert_eq!(
        [0, 1].map(|ship| world.user(ship).problem),
        [None, Some(Problem::DictionaryMismatch(None))]
    );
    let messages = world.sender().status().messages;
    assert!(messages[0].envelope_bytes < Some(60) && messages[1].envelope_bytes > Some(180));
}

#[test]
fn a_text_too_large_for_the_broker_is_named_and_can_be_cancelled() {
    let mut world = World::new(1);
    world.shore.max_packet_bytes = 500;
    world.restart_shore();
    let ids =
        ["a", &noise(1000, &mut fastrand::Rng::with_seed(3)), "c"].map(|text| world.send(text));
    world.run(HOUR);
    assert_eq!(
        (world.user(0).problem, world.shown(0)),
        (Some(Problem::TooLargeForBroker(ids[1])), vec!["a"])
    );

    world.sender().cancel(ids[1]).unwrap();
    world.run(5 * SECOND);
    assert_eq!((world.user(0).problem, world.shown(0)), (None, vec!["a", "gap", "c"]));
}
