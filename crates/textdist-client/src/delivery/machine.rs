//! What the sender and the receiver have in common: each is a state machine with no I/O and no
//! clock, run by the driver or by the simulation.
//!
//! The caller makes [`Saved::unsaved`] durable before answering the app, before calling
//! [`Machine::poll_transmit`], and again before sending what that returned. So a crash never undoes
//! anything that the app or the peer has been told.

use std::time::Instant;

use mqtt_client::codec::{FilterBuf, TopicBuf};
use segment_store::{Batch, Offset, Pins};

use super::error::Result;

#[derive(Debug, Clone)]
pub(crate) struct Transmit {
    pub(crate) topic: TopicBuf,
    pub(crate) payload: Vec<u8>,
}

/// Gives the body of a durable record, or `None` if the disk has lost it.
pub(crate) type ReadRecord<'a> = &'a dyn Fn(Offset) -> Result<Option<Vec<u8>>>;

pub(crate) trait Machine {
    type Saved: Saved;

    fn saved(&mut self) -> &mut Self::Saved;

    fn filters(&self) -> Vec<FilterBuf>;

    /// The will of the next connection.
    fn will(&self) -> Option<Transmit> {
        None
    }

    /// The broker has accepted the connection and the subscriptions.
    fn handle_connected(&mut self, max_packet_bytes: usize, now: Instant);

    /// A connection, or an attempt at one, is over.
    fn handle_disconnected(&mut self, cause: &str);

    fn handle_message(&mut self, topic: &str, payload: &[u8], now: Instant);

    /// The messages to publish, in order, before a clean stop.
    fn final_messages(&mut self) -> Vec<Transmit> {
        Vec::new()
    }

    /// The next message to publish. Called only while connected.
    fn poll_transmit(&mut self, now: Instant, read: ReadRecord<'_>) -> Result<Option<Transmit>>;

    /// When to call [`poll_transmit`](Self::poll_transmit) again if nothing else happens.
    fn poll_timeout(&self) -> Option<Instant>;

    /// Rises whenever something changes that the app can see.
    fn revision(&self) -> u64;
}

/// The part of a machine that outlives its process, as records in a log.
pub(crate) trait Saved: Default {
    /// The log's own folder within the state folder, which may hold other things too.
    const FOLDER: &str;

    /// Applies a record from an earlier run, or gives `None` if it is not one of this type's.
    fn replay(&mut self, body: &[u8]) -> Option<()>;

    /// The records written since the last commit.
    fn unsaved(&mut self) -> &mut Batch;

    /// Writes a snapshot of the whole state, and returns pins for the older records that it needs.
    fn write_snapshot(&mut self) -> Pins;

    /// About how many bytes of the log are still needed.
    fn live_bytes(&self) -> usize;
}
