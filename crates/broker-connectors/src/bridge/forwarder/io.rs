//! The forwarder's outputs.

use std::time::Instant;

use broker_core::dispatch::{Markers, Rejection, RemoteSession};
use mqtt_client::SendError;
use mqtt_codec::{FilterBuf, Packet, PacketId, Version};
use segment_store::Offset;

/// How many SUBSCRIBEs and UNSUBSCRIBEs may be unanswered at once.
pub(crate) const SPARE_IDS: usize = 16;

/// The forwarder's side effects, apart from its packets for the core. Tests replace them.
pub(crate) trait Io {
    fn send(&mut self, packet: &Packet<'_>) -> Result<(), SendError>;

    /// Sends PINGREQ. The response shows that the remote broker has read all that was sent before.
    fn ping(&mut self);

    /// Sets how many deliveries the core may have unacknowledged.
    fn set_window(&mut self, window: u16);

    /// Packet ids for SUBSCRIBE and UNSUBSCRIBE, which no delivery has or will soon have.
    fn spare_ids(&mut self) -> [PacketId; SPARE_IDS];

    /// Whether a message of this size may go on the link, which other lanes and a budget limit.
    /// `releasing` is how many QoS 2 messages are between PUBREC and PUBCOMP.
    fn admit(&mut self, bytes: usize, releasing: usize) -> Admission;

    fn note_sent(&mut self, bytes: usize, now: Instant);

    /// Says how many of the messages that were sent are still unanswered.
    fn note_in_flight(&mut self, count: usize, now: Instant);

    /// Records the remote filters whose messages are left to more urgent lanes.
    fn cede(&mut self, filters: &[FilterBuf]);

    fn record(&mut self, remote: &RemoteSession, markers: &Markers);

    /// Requests a call of `Forwarder::pump` once everything stored so far is durable.
    fn commit(&mut self) -> Commit;

    fn is_committed(&self, commit: Commit) -> bool;

    /// Stores a dead letter and ends `delivery`, atomically. Returns whether there was room.
    fn dead_letter(&mut self, rejection: Rejection<'_>, delivery: Option<PacketId>) -> bool;

    fn dead_letter_incoming(&mut self, rejection: Rejection<'_>) -> Result<(), LetterError>;

    /// How many of these deliveries are of messages that were stored before `end`.
    fn count_stored_before(&mut self, deliveries: &[PacketId], end: Offset) -> usize;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Admission {
    Now,
    /// `Forwarder::pump` will be called when there may be room.
    Later,
    /// The message is larger than what is left of a budget.
    OverBudget,
}

/// Identifies a call of [`Io::commit`] by its number within the connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Commit(pub(crate) usize);

impl Commit {
    /// A commit that needs no waiting.
    pub(super) const NONE: Self = Self(0);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum LetterError {
    #[error("storage has no room for a dead letter")]
    NoRoomYet,
    #[error("the store is too small to keep it as a dead letter")]
    TooLarge,
    #[error("the bridge has too many dead letters to keep another; replay or purge them")]
    TooMany,
}

/// Encoded packets that the core has yet to read.
#[derive(Default)]
pub(crate) struct ToCore(pub(crate) Vec<u8>);

impl ToCore {
    pub(crate) fn push(&mut self, packet: &Packet<'_>) {
        packet
            .encode(Version::V5, &mut self.0)
            .expect("what a bridge tells the core has been checked");
    }
}
