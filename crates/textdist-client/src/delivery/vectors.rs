//! Checks this implementation against the test vectors in the format's documentation.

use super::control::{Answer, Challenge, Control, ToReceiver, ToSender, Visit};
use super::stream::{ContentHash, Digest, Place};
use crate::envelope::{Header, Sealer};
use crate::gcm::Gcm;
use crate::key::Purpose;
use crate::{Dictionary, Key, Profile};

const PAGE: &str = include_str!("../../../../docs/reference/text-distribution-format.md");
const TEXT: &str = "Return to port. 返回港口。";
const PLACE: Place = Place([1, 2, 3, 4]);

fn vector(name: &str) -> Vec<u8> {
    let words = PAGE.split_once("```text").unwrap().1.split_whitespace();
    let after_name = words.skip_while(|&word| word != name).skip(1);
    after_name.map_while(|word| hex::decode(word).ok()).flatten().collect()
}

fn key() -> Key {
    "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f".parse().unwrap()
}

fn header() -> Header {
    let id = 1_800_000_000_000.try_into().unwrap();
    Header { id, text_type: "order".parse().unwrap(), place: PLACE.0 }
}

#[test]
fn every_documented_envelope_opens() {
    let sealed = (0..6).map(|encoding| (format!("sealed-{encoding}"), Profile::Sealed));
    for (name, profile) in sealed.chain([("paper".into(), Profile::Paper)]) {
        let sealer = Sealer::new(&key(), "ship-7".parse().unwrap(), profile)
            .with_dictionary(Dictionary::from_bytes(&vector("dictionary")));
        let opened = sealer.open(&vector(&name)).expect(&name);
        assert_eq!((opened.header, &opened.text[..]), (header(), TEXT.as_bytes()), "{name}");
    }
}

#[test]
fn every_documented_digest_and_control_message_matches() {
    let Header { id, text_type, .. } = header();
    let digest = Digest::of_text(id, &ContentHash::new(&text_type, TEXT.as_bytes()));
    assert_eq!(vector("text-digest"), digest.0);
    assert_eq!(vector("gap-digest"), digest.gap().0);
    assert_eq!(vector("next-place"), PLACE.after(digest).0);

    let control = Control::new(&key(), &"ship-7".parse().unwrap());
    let (challenge, visit) = (Challenge([0xcc; 8]), Visit([0xee; 8]));
    assert_eq!(control.open_as_receiver(&vector("probe")), Some(ToReceiver::Probe(challenge)));
    assert_eq!(control.open_as_receiver(&vector("gap")), Some(ToReceiver::Gap(PLACE, id, digest)));
    let longer = Gcm::new(&key(), Purpose::ControlToReceiver, 0xc1, &"ship-7".parse().unwrap())
        .seal(&[&[1], &challenge.0[..], b"a later field"].concat());
    assert_eq!(control.open_as_receiver(&longer), Some(ToReceiver::Probe(challenge)));
    let answer = Answer {
        challenge,
        visit,
        next: Some(PLACE),
        last_taken: digest,
        profile: Profile::Sealed,
        dictionary: Some(Dictionary::from_bytes(&vector("dictionary")).unwrap().id()),
    };
    for (name, message) in [
        ("login", ToSender::Login(visit)),
        ("logout", ToSender::Logout(visit)),
        ("answer", ToSender::Answer(answer)),
        ("receipt", ToSender::Receipt(PLACE, digest)),
        ("tampered", ToSender::Tampered(visit, PLACE)),
    ] {
        assert_eq!(control.open_as_sender(&vector(name)), Some(message));
    }
}
