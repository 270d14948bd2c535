//! Markers, by which a bridge recognises its session at the remote broker.
//!
//! A marker is a subscription to a topic that nobody publishes to. Any MQTT 5 broker stores it with
//! the session, and a *probe* reads it by unsubscribing: UNSUBACK says whether it was there.
//!
//! - The *token* is a random name, replaced on each connection and as messages are forwarded. It is
//!   missing if either broker was restored, or a copy of this store has replaced it.
//! - The *generation* is a number, with one marker for each bit. A bridge that finds the session
//!   changed cannot remove the other bridge's token, so it raises the generation to tell that one.
//!
//! A probe removes what it reads, and its answer may be lost. So each marker has several copies,
//! and each probe reads the next. A probe or a new token is stored before it is sent, so a crash is
//! never mistaken for a restore.

use broker_core::dispatch::{Markers, Token};
use mqtt_codec::{FilterBuf, ReasonCode};

const NAMESPACE: &str = "_holdfast";
/// After this many probes in a row whose answers are lost, the session cannot be recognised.
pub(super) const COPIES: u32 = 4;
const GENERATION_BITS: u32 = 8;
/// One bit is always clear, to expose a broker whose UNSUBACK says that every filter existed.
const LAST_GENERATION: u32 = (1 << GENERATION_BITS) - 2;
/// Tokens pile up only while connections are cut between a probe and the new token's SUBACK.
const MAX_TOKENS: usize = 8;

/// What the answer to a probe says of the session.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Finding {
    /// The session is as this store left it.
    Intact,
    /// The token that was placed in the session is gone.
    Missing,
    /// Another bridge has changed the generation.
    Overwritten,
    /// Earlier probes have used up every copy of the token.
    Spent,
    /// No token is known to have been placed.
    Unmarked,
    /// The remote broker does not say which subscriptions existed.
    Unreadable,
}

pub(super) struct Probe {
    copy: u32,
    sought: Vec<Token>,
    has_spent_token: bool,
}

impl Probe {
    /// Starts a probe. The changed `markers` must be durable before it is sent.
    pub(super) fn begin(markers: &mut Markers) -> Self {
        let (sought, spent): (Vec<_>, Vec<_>) =
            markers.tokens.iter().copied().partition(|token| token.reads_left > 0);
        for token in &mut markers.tokens {
            token.reads_left = token.reads_left.saturating_sub(1);
        }
        let copy = markers.probes % COPIES;
        markers.probes = markers.probes.wrapping_add(1);
        Self { copy, sought, has_spent_token: spent.iter().any(|token| token.is_placed) }
    }

    pub(super) fn filters(&self) -> Vec<FilterBuf> {
        let bits = (0..GENERATION_BITS).map(|bit| bit_filter(bit, self.copy));
        bits.chain(self.sought.iter().map(|token| token_filter(token, self.copy))).collect()
    }

    /// Interprets the UNSUBACK, and also returns the generation that it shows.
    pub(super) fn read(&self, markers: &mut Markers, reasons: &[ReasonCode]) -> (Finding, u32) {
        let is_there = |reason: &ReasonCode| *reason == ReasonCode::SUCCESS;
        if reasons.len() != GENERATION_BITS as usize + self.sought.len()
            || reasons.iter().any(|reason| reason.is_error())
            || reasons.iter().all(is_there)
        {
            return (Finding::Unreadable, 0);
        }
        let (bits, tokens) = reasons.split_at(GENERATION_BITS as usize);
        let generation =
            bits.iter().rev().fold(0, |high, bit| high << 1 | u32::from(is_there(bit)));
        let found = self.sought.iter().zip(tokens).rfind(|(_, reason)| is_there(reason));
        let is_same = generation == markers.generation;
        let finding = match found {
            Some((found, _)) if is_same => {
                for token in &mut markers.tokens {
                    token.is_placed |= token.value == found.value;
                }
                Finding::Intact
            }
            Some(_) => Finding::Overwritten,
            None if self.sought.iter().any(|token| token.is_placed) => Finding::Missing,
            None if self.has_spent_token => Finding::Spent,
            // Zero means that the SUBSCRIBE with the generation and the token never arrived.
            None if is_same || generation == 0 => Finding::Unmarked,
            None => Finding::Overwritten,
        };
        (finding, generation)
    }
}

/// Invalidates every token, and picks a generation that differs from the one `seen` in the session.
pub(super) fn raise_generation(markers: &mut Markers, seen: u32, random: u64) {
    invalidate(&mut markers.tokens);
    // Another bridge's probe may have removed the copy that was read, and hidden its generation.
    let is_hidden = seen == 0 && markers.generation != 0;
    let mut next = if is_hidden { random as u32 % LAST_GENERATION } else { seen };
    while [0, seen, markers.generation].contains(&next) {
        next = next % LAST_GENERATION + 1;
    }
    markers.generation = next;
}

/// Adds the token that is to replace the others. `markers` must be durable before it is placed.
pub(super) fn add_token(markers: &mut Markers, random: u64) {
    if markers.tokens.len() >= MAX_TOKENS {
        let unplaced = markers.tokens.iter().position(|token| !token.is_placed);
        markers.tokens.remove(unplaced.unwrap_or(0));
    }
    let mut token = Token::default();
    (token.value, token.reads_left) = (random as u32, COPIES);
    markers.tokens.push(token);
}

/// What to subscribe to: the generation's set bits, and the newest token. That is last, so that
/// finding it proves that all were placed, even if they went in several packets.
pub(super) fn filters_to_place(markers: &Markers) -> Vec<FilterBuf> {
    let token = markers.tokens.last().into_iter().flat_map(token_copies);
    bit_copies(markers.generation).chain(token).collect()
}

/// What to unsubscribe from next: the older tokens, and the clear bits of a raised generation.
pub(super) fn filters_to_erase(markers: &Markers, is_raised: bool) -> Vec<FilterBuf> {
    let tokens = markers.tokens.iter().rev().skip(1).flat_map(token_copies);
    tokens.chain(bit_copies(if is_raised { !markers.generation } else { 0 })).collect()
}

/// Records the SUBACK for the newest token, and invalidates the older ones.
pub(super) fn note_answer(markers: &mut Markers, is_granted: bool) {
    let Some((newest, older)) = markers.tokens.split_last_mut() else { return };
    invalidate(older);
    (newest.is_placed, newest.reads_left) = (is_granted, if is_granted { COPIES } else { 0 });
}

/// Forgets the older tokens, once they have been unsubscribed.
pub(super) fn note_erased(markers: &mut Markers) {
    markers.tokens.drain(..markers.tokens.len().saturating_sub(1));
}

/// Stops probes from looking for these tokens. They are kept only to be unsubscribed.
pub(crate) fn invalidate(tokens: &mut [Token]) {
    tokens.iter_mut().for_each(|token| (token.reads_left, token.is_placed) = (0, false));
}

fn token_copies(token: &Token) -> impl Iterator<Item = FilterBuf> {
    (0..COPIES).map(move |copy| token_filter(token, copy))
}

fn bit_copies(bits: u32) -> impl Iterator<Item = FilterBuf> {
    let set = (0..GENERATION_BITS).filter(move |bit| bits >> bit & 1 == 1);
    set.flat_map(|bit| (0..COPIES).map(move |copy| bit_filter(bit, copy)))
}

// No `$` prefix: Mosquitto 2.0's UNSUBACK says that a filter under an unknown `$` level existed.
fn token_filter(token: &Token, copy: u32) -> FilterBuf {
    format!("{NAMESPACE}/{:08x}{copy}", token.value).parse().expect("it has no wildcard")
}

fn bit_filter(bit: u32, copy: u32) -> FilterBuf {
    format!("{NAMESPACE}/g{bit}{copy}").parse().expect("it has no wildcard")
}
