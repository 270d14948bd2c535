//! A text comes out of its envelope as it went in, or not at all. Even a sender who has the key
//! cannot get more out of the decompressors than the limit.

#![no_main]

use std::sync::LazyLock;

use aes_gcm::aead::{Aead, Payload};
use aes_gcm::{Aes256Gcm, KeyInit};
use arbitrary::Arbitrary;
use hkdf::Hkdf;
use libfuzzer_sys::fuzz_target;
use sha2::Sha256;
use textdist_client::envelope::{Error, Header, SEALED_OVERHEAD_BYTES, Sealer};
use textdist_client::{Dictionary, Key, MAX_TEXT_BYTES, Profile};

const KEY: [u8; 32] = [7; 32];
const RECIPIENT: &str = "ship-7";
const SEALED_FORMAT: u8 = 0xa1;

static DICTIONARY: LazyLock<Dictionary> = LazyLock::new(|| {
    let texts = Vec::from_iter(
        (0..40).map(|n| format!("GALE WARNING {n}: 明日 {n}:00 起锚, report position")),
    );
    Dictionary::train(&texts).unwrap()
});

#[derive(Debug, Arbitrary)]
struct Input<'a> {
    is_paper: bool,
    has_dictionary: bool,
    case: Case,
    bytes: &'a [u8],
}

/// What the bytes are.
#[derive(Debug, Arbitrary)]
enum Case {
    /// A text, whose envelope is then changed at one place.
    Text { id: u32, place: [u8; 4], position: u16, flipped: u8 },
    /// An envelope, from somebody without the key.
    Forged,
    /// The plaintext of a `sealed` envelope, from somebody with it.
    Authentic,
}

fuzz_target!(|input: Input<'_>| {
    let Input { is_paper, has_dictionary, case, bytes } = input;
    let profile = if is_paper { Profile::Paper } else { Profile::Sealed };
    let sealer = |recipient: &str, profile| {
        Sealer::new(&Key::from(KEY), recipient.parse().unwrap(), profile)
            .with_dictionary(has_dictionary.then(|| DICTIONARY.clone()))
    };
    match case {
        Case::Text { id, place, position, flipped } => {
            let mut header = Header::default();
            (header.id, header.place) = (u64::from(id).try_into().unwrap(), place);
            let (own, other) = (sealer(RECIPIENT, profile), sealer("ship-9", profile));
            let mut envelope = own.seal(&header, bytes).unwrap();
            let opened = own.open(&envelope).unwrap();
            assert_eq!((&opened.header, &opened.text[..]), (&header, bytes));
            assert!(is_paper || envelope.len() <= bytes.len() + SEALED_OVERHEAD_BYTES);
            assert!(other.open(&envelope).is_err());

            let position = usize::from(position) % envelope.len();
            envelope[position] ^= flipped.max(1);
            // A gzip member has bytes that mean nothing, such as its time.
            assert!(own.open(&envelope).ok().is_none_or(|again| is_paper && again == opened));
        }
        Case::Forged => assert!(sealer(RECIPIENT, profile).open(bytes).is_err()),
        Case::Authentic => match sealer(RECIPIENT, Profile::Sealed).open(&authenticate(bytes)) {
            Ok(opened) => {
                assert!(opened.text.len() <= MAX_TEXT_BYTES);
                let is_stored_as_is = bytes[0] >> 5 == 0;
                assert!(!is_stored_as_is || bytes.ends_with(&opened.text));
            }
            Err(error) => assert_ne!(error, Error::Damaged),
        },
    }
});

/// The frame of `docs/reference/text-distribution-format.md`.
fn authenticate(plaintext: &[u8]) -> Vec<u8> {
    let (mut key, nonce) = ([0; 32], [0; 12]);
    Hkdf::<Sha256>::new(None, &KEY).expand(b"textdist 1 sealed", &mut key).unwrap();
    let associated = [&[SEALED_FORMAT], RECIPIENT.as_bytes()].concat();
    let payload = Payload { msg: plaintext, aad: &associated };
    let sealed = Aes256Gcm::new(&key.into()).encrypt(&nonce.into(), payload).unwrap();
    [&[SEALED_FORMAT][..], &nonce, &sealed].concat()
}
