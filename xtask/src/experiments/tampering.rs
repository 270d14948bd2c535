//! Experiment 3: what a changed envelope does, by accident and on purpose.

use std::io::Read;

use anyhow::{Context, Result};
use flate2::read::GzDecoder;
use textdist_client::Profile;

use super::sizes::gzip;
use super::{PROFILES, delivery, seal, sealer, table};
use crate::textdist::{Programs, corpus};

const ORDER: &str = "Steer course 090.";
const FORGED: &str = "Steer course 270.";
/// Where a `paper` member's ciphertext starts, with the CRC: after the version and the counter.
const CRC_AT: usize = 17;

pub(super) fn run(programs: &Programs) -> Result<String> {
    let headings = [
        "One-bit changes tried",
        "Refused",
        "Opened to the same text",
        "Opened to another text",
        "`090` changed to `270` without the key",
        "One bit flipped on a live link",
    ];
    let mut rows = headings.map(|heading| vec![heading.to_owned()]);
    for profile in PROFILES {
        let [refused, same, other] = flip_every_bit(profile)?;
        let counts = [refused + same + other, refused, same, other].map(|count| count.to_string());
        let cells =
            counts.into_iter().chain([forge(profile)?, delivery::damaged(programs, profile)?]);
        rows.iter_mut().zip(cells).for_each(|(row, cell)| row.push(cell));
    }
    Ok(table(&["", "`paper`", "`sealed`"], rows))
}

/// How many flips are refused, change nothing, and change the text, in a passage of each language.
fn flip_every_bit(profile: Profile) -> Result<[usize; 3]> {
    let (sealer, mut counts) = (sealer(profile)?, [0; 3]);
    for language in corpus::LANGUAGES {
        let mut envelope = seal(&sealer, &corpus::passages(language)?[0])?;
        let original = sealer.open(&envelope)?;
        for bit in 0..envelope.len() * 8 {
            envelope[bit / 8] ^= 1 << (bit % 8);
            counts[sealer
                .open(&envelope)
                .map_or(0, |opened| if opened == original { 1 } else { 2 })] += 1;
            envelope[bit / 8] ^= 1 << (bit % 8);
        }
    }
    Ok(counts)
}

/// Under a counter mode, changing the ciphertext changes the plaintext by the same bits. CRC32 is
/// affine, so the change to it follows from those bits alone.
fn forge(profile: Profile) -> Result<String> {
    let sealer = sealer(profile)?;
    let mut envelope = seal(&sealer, ORDER)?;
    let change: Vec<u8> = ORDER.bytes().zip(FORGED.bytes()).map(|(a, b)| a ^ b).collect();
    let apply =
        |bytes: &mut [u8], change: &[u8]| bytes.iter_mut().zip(change).for_each(|(a, b)| *a ^= b);
    match profile {
        Profile::Paper => {
            let mut member = Vec::new();
            GzDecoder::new(&envelope[..]).read_to_end(&mut member)?;
            let checked_bytes = member.len() - CRC_AT - 4;
            let change = [vec![0; checked_bytes - change.len()], change].concat();
            let crc_change = crc32(&change) ^ crc32(&vec![0; checked_bytes]);
            apply(&mut member[CRC_AT..], &[&crc_change.to_be_bytes()[..], &change].concat());
            envelope = gzip(&member)?;
        }
        // So short a text is not compressed, and stands just before the tag.
        Profile::Sealed => {
            let start =
                envelope.len().checked_sub(16 + ORDER.len()).context("no room for the text")?;
            apply(&mut envelope[start..], &change);
        }
        other => anyhow::bail!("there is no forgery for `{other}`"),
    }
    Ok(match sealer.open(&envelope) {
        Ok(opened) => format!("**accepted**, as \"{}\"", String::from_utf8(opened.text)?),
        Err(_) => "refused".into(),
    })
}

fn crc32(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}
