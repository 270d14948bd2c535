//! What was published, what was acknowledged, and what each reader has had.
//!
//! Each publisher numbers its messages, so a count is all that a reader needs to be checked by.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{array, fmt};

use anyhow::{Context, Result, bail, ensure};

use super::nodes::PLACES;

/// One at QoS 1 and one at QoS 2 start on each node.
pub(super) const PUBLISHERS: usize = 2 * PLACES;

/// The first readers are a subscriber that starts on each node. This one is away until the end, so
/// that it gets nothing but what the cluster has kept.
pub(super) const AWAY: usize = PLACES;
/// A subscriber of another broker, which the cluster has a bridge to.
pub(super) const ASHORE: usize = PLACES + 1;
/// A dispatcher's consumer, which takes the first publisher's messages.
pub(super) const CONSUMER: usize = PLACES + 2;

#[derive(Default)]
pub(super) struct Ledger {
    pub(super) sent: Counts,
    pub(super) acknowledged: Counts,
    /// Without repeats.
    received: [Counts; CONSUMER + 1],
    repeats: AtomicU64,
    failure: OnceLock<String>,
}

pub(super) type Counts = [AtomicU64; PUBLISHERS];

pub(super) fn counts(all: &Counts) -> [u64; PUBLISHERS] {
    array::from_fn(|index| all[index].load(Relaxed))
}

pub(super) fn is_qos_2(publisher: usize) -> bool {
    publisher >= PLACES
}

pub(super) fn topic(publisher: usize) -> String {
    format!("load/{publisher}")
}

/// 128 bytes of text that is not JSON, so that a dispatcher sends it as a string.
pub(super) fn payload(number: u64) -> String {
    format!("#{number:0>15}").repeat(8)
}

impl Ledger {
    /// Each message must be the next, or at QoS 1 one that has come before.
    pub(super) fn take(&self, reader: usize, topic: &str, text: &str) -> Result<()> {
        let publisher: usize = topic.trim_start_matches("load/").parse()?;
        let number = text.get(1..16).context("a payload is cut")?.parse()?;
        ensure!(text == payload(number), "a payload is damaged");
        let received = &self.received[reader][publisher];
        match received.compare_exchange(number, number + 1, Relaxed, Relaxed) {
            Ok(_) => {}
            Err(expected) if number < expected && !is_qos_2(publisher) => {
                self.repeats.fetch_add(1, Relaxed);
            }
            Err(expected) => {
                bail!("message {number} of publisher {publisher} came where {expected} was due")
            }
        }
        Ok(())
    }

    /// Keeps the first failure.
    pub(super) fn note(&self, outcome: Result<()>) {
        outcome.unwrap_or_else(|cause| drop(self.failure.set(format!("{cause:#}"))));
    }

    /// Fails if any client has seen the promise broken.
    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| bail!("{cause}"))
    }

    /// Whether all that was sent has been acknowledged, and has reached every reader.
    pub(super) fn is_settled(&self) -> bool {
        let (sent, [subscribers @ .., consumer]) = (counts(&self.sent), &self.received);
        subscribers.iter().chain([&self.acknowledged]).all(|seen| counts(seen) == sent)
            && counts(consumer)[0] == sent[0]
    }
}

impl fmt::Display for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let acknowledged: u64 = counts(&self.acknowledged).iter().sum();
        let (dispatched, repeats) =
            (counts(&self.received[CONSUMER])[0], self.repeats.load(Relaxed));
        write!(
            f,
            "{acknowledged} messages were acknowledged. Each reached {ASHORE} subscribers and one past a \
             bridge, and {dispatched} a dispatcher's consumer, all in order: once at QoS 2, and with \
             {repeats} repeats in all at QoS 1."
        )
    }
}
