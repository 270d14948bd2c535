use std::io::{Read, Write};

use flate2::Compression;
use textdist_client::envelope::{Error, Header, SEALED_OVERHEAD_BYTES, Sealer};
use textdist_client::{Dictionary, Key, MAX_TEXT_BYTES, Profile};

const PROFILES: [Profile; 2] = [Profile::Sealed, Profile::Paper];
const CORPORA: [(&str, &str); 3] = [
    ("Chinese", include_str!("../../corpus/chinese.json")),
    ("Korean", include_str!("../../corpus/korean.json")),
    ("English", include_str!("../../corpus/english.json")),
];
const ORDER: &str = "明日 06:00 起锚，航向 135。내일 출항. Acknowledge on receipt. ⚓";

fn sealer(profile: Profile) -> Sealer {
    Sealer::new(&Key::from([7; 32]), "ship-7".parse().unwrap(), profile)
}

fn seal(sealer: &Sealer, text: impl AsRef<[u8]>) -> Vec<u8> {
    sealer.seal(&Header::default(), text.as_ref()).unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn gunzip(bytes: &[u8]) -> Vec<u8> {
    let mut member = Vec::new();
    flate2::read::GzDecoder::new(bytes).read_to_end(&mut member).unwrap();
    member
}

fn each_flip(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    (0..bytes.len() * 8).map(|bit| {
        let mut flipped = bytes.to_vec();
        flipped[bit / 8] ^= 1 << (bit % 8);
        flipped
    })
}

/// A model-written bulletin, with figures that vary.
fn bulletin(rng: &mut fastrand::Rng) -> String {
    format!(
        "GALE WARNING {} FOR SEA AREA {}. Wind south-west force {}, veering north-west later. Sea state rough \
         or very rough. Visibility moderate, occasionally poor. All vessels report position by {:02}00 UTC.",
        rng.u32(..1000),
        rng.u8(1..20),
        rng.u8(7..12),
        rng.u8(..24),
    )
}

#[test]
fn any_text_and_header_come_back_as_they_went_in() {
    let mut header = Header::new(((1 << 48) - 1).try_into().unwrap(), "命令".parse().unwrap());
    header.place = [1, 2, 3, 4];
    let texts: [&[u8]; _] =
        [b"", b"x", ORDER.as_bytes(), "\u{feff}\0\r\n𠮷".as_bytes(), b"\xff\xfe not UTF-8"];
    for sealer in PROFILES.map(sealer) {
        for text in texts {
            let opened = sealer.open(&sealer.seal(&header, text).unwrap()).unwrap();
            assert_eq!((&opened.header, &opened.text[..]), (&header, text));
        }
    }
}

#[test]
fn sealed_prose_averages_under_931_bytes_and_under_gzip() {
    let sealer = sealer(Profile::Sealed);
    for (language, corpus) in CORPORA {
        let passages: Vec<String> = serde_json::from_str(corpus).unwrap();
        assert!(passages.len() == 20 && passages.iter().all(|passage| passage.len() == 1745));
        let sealed: usize = passages.iter().map(|passage| seal(&sealer, passage).len()).sum();
        let gzipped: usize = passages.iter().map(|passage| gzip(passage.as_bytes()).len()).sum();
        println!("{language}: sealed {}, gzip {}", sealed / 20, gzipped / 20);
        assert!(sealed < 931 * 20 && sealed < gzipped);
    }
}

#[test]
fn sealed_adds_at_most_40_bytes_even_to_noise() {
    assert_eq!(SEALED_OVERHEAD_BYTES, 40);
    let (sealer, mut rng) = (sealer(Profile::Sealed), fastrand::Rng::with_seed(1));
    for bytes in [0, 1, 2, 15, 100, 1745, 70_000] {
        let noise: Vec<u8> = (0..bytes).map(|_| rng.u8(..)).collect();
        assert_eq!(seal(&sealer, &noise).len(), bytes + 40);
    }
}

#[test]
fn a_text_of_one_mebibyte_passes_and_one_byte_more_is_refused() {
    let text = "海".repeat(MAX_TEXT_BYTES / 3) + "!";
    assert_eq!(text.len(), MAX_TEXT_BYTES);
    for sealer in PROFILES.map(sealer) {
        assert!(sealer.open(&seal(&sealer, &text)).unwrap().text == text.as_bytes());
        assert_eq!(
            sealer.seal(&Header::default(), format!("{text}!").as_bytes()),
            Err(Error::TooLarge)
        );
    }
}

#[test]
fn every_flipped_bit_of_a_sealed_envelope_is_caught() {
    let sealer = sealer(Profile::Sealed);
    for text in ["", ORDER, &ORDER.repeat(9)] {
        assert!(each_flip(&seal(&sealer, text)).all(|flipped| sealer.open(&flipped).is_err()));
    }
}

#[test]
fn no_flipped_bit_of_a_paper_envelope_yields_another_text() {
    let sealer = sealer(Profile::Paper);
    let envelope = seal(&sealer, ORDER);
    let original = sealer.open(&envelope).unwrap();
    for flipped in each_flip(&envelope) {
        // Gzip does not check its own time stamp, for one.
        assert!(sealer.open(&flipped).ok().is_none_or(|opened| opened == original));
    }
}

#[test]
fn the_inner_crc_of_paper_catches_a_flip_that_gzip_was_made_to_accept() {
    let sealer = sealer(Profile::Paper);
    let member = gunzip(&seal(&sealer, "Hold position."));
    assert!(sealer.open(&gzip(&member)).is_ok());
    assert!(each_flip(&member).all(|flipped| sealer.open(&gzip(&flipped)).is_err()));
}

#[test]
fn a_cut_or_lengthened_envelope_is_refused() {
    for sealer in PROFILES.map(sealer) {
        let envelope = seal(&sealer, ORDER);
        assert!((0..envelope.len()).all(|bytes| sealer.open(&envelope[..bytes]).is_err()));
        assert_eq!(sealer.open(&[&envelope[..], &[0]].concat()), Err(Error::Damaged));
    }
}

#[test]
fn an_envelope_opens_only_with_its_key_recipient_and_profile() {
    let stranger = |profile| Sealer::new(&Key::from([8; 32]), "ship-7".parse().unwrap(), profile);
    let neighbour = |profile| Sealer::new(&Key::from([7; 32]), "ship-9".parse().unwrap(), profile);
    let [sealed, paper] = PROFILES.map(|profile| seal(&sealer(profile), ORDER));

    assert_eq!(stranger(Profile::Sealed).open(&sealed), Err(Error::Damaged));
    assert_eq!(stranger(Profile::Paper).open(&paper), Err(Error::Damaged));
    assert_eq!(neighbour(Profile::Sealed).open(&sealed), Err(Error::Damaged));
    assert_eq!(
        neighbour(Profile::Paper).open(&paper),
        Err(Error::WrongRecipient("ship-7".parse().unwrap()))
    );
    assert_eq!(
        sealer(Profile::Paper).open(&sealed),
        Err(Error::WrongProfile { found: Profile::Sealed })
    );
    assert_eq!(
        sealer(Profile::Sealed).open(&paper),
        Err(Error::WrongProfile { found: Profile::Paper })
    );
}

#[test]
fn the_same_text_never_seals_the_same_way_twice() {
    for sealer in PROFILES.map(sealer) {
        assert_ne!(seal(&sealer, ORDER), seal(&sealer, ORDER));
    }
}

#[test]
fn a_gzip_bomb_is_stopped_at_the_limit() {
    assert_eq!(
        sealer(Profile::Paper).open(&gzip(&vec![0; 2 * MAX_TEXT_BYTES])),
        Err(Error::TooLarge)
    );
}

#[test]
fn a_dictionary_halves_a_bulletin_that_it_was_not_trained_on() {
    let mut rng = fastrand::Rng::with_seed(2);
    let past: Vec<String> = (0..50).map(|_| bulletin(&mut rng)).collect();
    let dictionary = Dictionary::train(&past).unwrap();
    let with =
        sealer(Profile::Sealed).with_dictionary(Dictionary::from_bytes(&dictionary.to_bytes()));

    let text = bulletin(&mut rng);
    assert!(!past.contains(&text));
    let envelope = seal(&with, &text);
    assert!(envelope.len() * 2 < seal(&sealer(Profile::Sealed), &text).len());
    assert_eq!(with.open(&envelope).unwrap().text, text.as_bytes());
}

#[test]
fn a_missing_or_different_dictionary_is_not_called_damage() {
    let [used, other] =
        [ORDER, "Something else entirely."].map(|text| Dictionary::train(&[text, text]).unwrap());
    let envelope = seal(&sealer(Profile::Sealed).with_dictionary(Some(used.clone())), ORDER);
    for loaded in [None, Some(other)] {
        let error = sealer(Profile::Sealed).with_dictionary(loaded).open(&envelope).unwrap_err();
        assert_eq!(error, Error::DictionaryMismatch { needed: used.id() });
    }
}

#[test]
fn a_dictionary_file_that_was_changed_is_refused() {
    let bytes = Dictionary::train(&[ORDER, ORDER]).unwrap().to_bytes();
    assert!(each_flip(&bytes).all(|flipped| Dictionary::from_bytes(&flipped).is_none()));
}

#[test]
fn an_envelope_or_a_dictionary_of_a_newer_version_is_not_called_damaged() {
    let [sealed, paper] = PROFILES.map(sealer);
    let (mut frame, mut member) = (seal(&sealed, ORDER), gunzip(&seal(&paper, ORDER)));
    (frame[0], member[0]) = (0xa2, 2);
    assert_eq!(sealed.open(&frame), Err(Error::UnknownFormat));
    assert_eq!(paper.open(&gzip(&member)), Err(Error::UnknownFormat));

    let file = tempfile::NamedTempFile::new().unwrap();
    for (bytes, says) in [("TDD\x02", "of a newer release"), ("TDD\x01", "is not a dictionary")] {
        std::fs::write(&file, bytes).unwrap();
        let error = Dictionary::read(&file).unwrap_err();
        assert!(error.to_string().contains(says), "{error}");
    }
}
