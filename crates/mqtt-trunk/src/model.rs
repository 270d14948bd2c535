//! Compresses records by predicting each byte, chiefly from the last message on the same topic.
//!
//! A *record* is a head and a body. For a message the head has its topic, so records with the same
//! head are usually alike. Each byte is first guessed. One bit says whether the guess was right, and
//! only a wrong guess is followed by the byte itself. Both ends learn the same from each record, so
//! any change to how they predict needs a new version of the protocol.

mod mixer;
mod range;
mod reference;

use self::mixer::{CONTEXTS, Mixer};
pub(crate) use self::range::{Coder, Decoder, Encoder};
use self::reference::{Reference, is_word};

/// The symbol that follows the last byte of a head or a body.
const END: u32 = 256;
/// The last body is remembered for this many heads, up to `KEPT_BYTES` of each.
const KEPT_BODIES: usize = 1024;
const KEPT_BYTES: usize = 1024;
const FOLLOWER_BITS: u32 = 15;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) head: Vec<u8>,
    pub(crate) body: Vec<u8>,
}

/// One direction's memory of the records so far. It takes 0.6 MiB, and up to 1 MiB for bodies.
pub(crate) struct Model {
    symbols: Symbols,
    last_head: u32,
    last_body: Vec<u8>,
    /// By the hash of a head: that hash, and the last body.
    bodies: Vec<(u32, Vec<u8>)>,
}

struct Symbols {
    mixer: Mixer,
    /// By the hash of some bytes, the symbol that last followed them.
    followers: Vec<u16>,
}

fn hash<const N: usize>(parts: [u32; N]) -> u32 {
    parts.iter().fold(0x811c_9dc5, |hash, part| {
        let mixed = (hash ^ part).wrapping_mul(0x9e37_79b1);
        mixed ^ mixed >> 15
    })
}

impl Model {
    pub(crate) fn new() -> Self {
        let symbols = Symbols { mixer: Mixer::new(), followers: vec![0; 1 << FOLLOWER_BITS] };
        let bodies = vec![(0, Vec::new()); KEPT_BODIES];
        Self { symbols, last_head: 0, last_body: Vec::new(), bodies }
    }

    /// Encodes `record`, or decodes one, for which `record` is ignored. None if it would have more
    /// than `max_bytes`.
    pub(crate) fn code(
        &mut self,
        coder: &mut impl Coder,
        record: &Record,
        max_bytes: usize,
    ) -> Option<Record> {
        let (head, key) = self.code_head(coder, &record.head, max_bytes)?;
        self.last_head = key;
        // An empty head ends a frame, and has no body.
        if head.is_empty() {
            return Some(Record::default());
        }
        let body = self.code_body(coder, &record.body, key, max_bytes - head.len())?;
        if !body.is_empty() {
            self.last_body = body[..body.len().min(KEPT_BYTES)].to_vec();
        }
        self.bodies[key as usize % KEPT_BODIES] =
            (key, body[..body.len().min(KEPT_BYTES)].to_vec());
        Some(Record { head, body })
    }

    /// Also returns the head's hash.
    fn code_head(
        &mut self,
        coder: &mut impl Coder,
        known: &[u8],
        max_bytes: usize,
    ) -> Option<(Vec<u8>, u32)> {
        let (mut head, mut whole, mut recent) = (Vec::new(), 1, 0u32);
        loop {
            let after = hash([whole, self.last_head]);
            let guess = self.symbols.follower(whole);
            let contexts = [whole, after, 1, recent & 0xff, recent & 0xffff, recent, guess];
            let contexts = contexts.map(|context| !context);
            let symbol = self.symbols.code(coder, known.get(head.len()), guess, &contexts, 0);
            self.symbols.note_follower(whole, symbol);
            let Ok(byte) = u8::try_from(symbol) else { return Some((head, whole)) };
            (head.len() < max_bytes).then(|| head.push(byte))?;
            (whole, recent) = (hash([whole, symbol]), recent << 8 | symbol);
        }
    }

    fn code_body(
        &mut self,
        coder: &mut impl Coder,
        known: &[u8],
        key: u32,
        max_bytes: usize,
    ) -> Option<Vec<u8>> {
        let (owner, earlier) = &self.bodies[key as usize % KEPT_BODIES];
        let mut same = Reference::new(if *owner == key { earlier } else { &self.last_body });
        let mut last = Reference::new(&self.last_body);
        // `name` is a hash of the last word with a letter, which in JSON is a key. `place` counts
        // the bytes since then, and `step` is by how much the last of them differed from `same`.
        let (mut body, mut recent, mut name, mut place, mut step) = (Vec::new(), 0u32, 0, 0, 0);
        loop {
            let is_lost = same.is_lost();
            let guess = if is_lost { self.symbols.follower(recent) } else { same.symbol(0) };
            let (field, order) = (hash([name, place]), same.order());
            let contexts = if is_lost {
                let position = hash([key, body.len() as u32]);
                [0, recent & 0xff, recent & 0xffff, recent & 0xff_ffff, recent, field, position]
                    .map(|context| hash([context, 1]))
            } else {
                [
                    hash([field, order]),
                    hash([field, order, same.symbol(0)]),
                    hash([field, step, same.symbol(0), same.symbol(1)]),
                    hash([field, last.order(), last.symbol(0)]),
                    hash([field, last.order(), last.symbol(0), last.symbol(1)]),
                    hash([order, step, same.symbol(0), u32::from(same.has_just_missed())]),
                    hash([recent & 0xff_ffff, name]),
                ]
            };
            let kind = match is_lost {
                true => 1,
                false => 2 + 2 * order as usize + usize::from(last.symbol(0) == guess),
            };
            let symbol = self.symbols.code(coder, known.get(body.len()), guess, &contexts, kind);
            self.symbols.note_follower(recent, symbol);
            let Ok(byte) = u8::try_from(symbol) else { return Some(body) };
            (body.len() < max_bytes).then(|| body.push(byte))?;
            if byte.is_ascii_alphabetic() {
                let goes_on = place == 0 && is_word(recent as u8);
                (name, place) = (hash([if goes_on { name } else { 0 }, symbol]), 0);
            } else if byte != b'_' {
                place += 1;
            }
            if byte != b'.' {
                step = symbol.wrapping_sub(same.symbol(0));
            }
            recent = recent << 8 | symbol;
            same.advance(byte);
            last.advance(byte);
        }
    }
}

impl Symbols {
    fn follower(&self, context: u32) -> u32 {
        self.followers[hash([context]) as usize >> (32 - FOLLOWER_BITS)].into()
    }

    fn note_follower(&mut self, context: u32, symbol: u32) {
        self.followers[hash([context]) as usize >> (32 - FOLLOWER_BITS)] = symbol as u16;
    }

    /// Codes a byte, or `END` for none. Each `kind` of situation has its own weights.
    fn code(
        &mut self,
        coder: &mut impl Coder,
        byte: Option<&u8>,
        guess: u32,
        contexts: &[u32; CONTEXTS],
        kind: usize,
    ) -> u32 {
        let symbol = byte.map_or(END, |byte| u32::from(*byte));
        let mut ask =
            |bit, question, part| self.mixer.code(coder, bit, contexts, question, 4 * kind + part);
        if ask(symbol == guess, 512 + guess, 0) {
            return guess;
        }
        if guess != END && ask(symbol == END, 0, 1) {
            return END;
        }
        let mut bits = 1;
        for shift in (0..8).rev() {
            bits = bits << 1 | u32::from(ask(symbol >> shift & 1 == 1, bits, 2 + shift / 4));
        }
        bits & 0xff
    }
}
