//! Topic queues, the dispatchers that read them, dead letters, and the stored state of bridges.
//!
//! Start from [`Broker::queues`](crate::Broker::queues), which returns a [`Queues`].
//!
//! A *topic queue* holds every message that was posted to its topic, and every MQTT message on it
//! that a dispatcher matches. A *dispatcher* pushes messages to a consumer. It has a checkpoint in
//! each queue that it matches, and at most one batch of each under way. The broker decides what
//! is sent and when it is retried. Sending is the driver's job:
//!
//! 1. [`Queues::poll_lease`] gives the turn of one or more topics to the driver.
//! 2. [`Lease::read`] gets their next messages, from an earlier turn's page or else from the log.
//! 3. [`Queues::finish`] takes the consumer's answer.

mod bridge;
mod forbidden;
mod lanes;
mod provenance;
mod queues;
pub(crate) mod rewind;
mod sending;
mod sites;
mod skipped;

pub use self::bridge::{BridgeSession, Rejection, is_incoming_replay, open_replay};
pub use self::lanes::Intake;
pub use self::provenance::ExactlyOnce;
pub use self::queues::{QueueError, Queues, Receipt};
pub use self::sites::Site;
pub use crate::access::{BRIDGE_PREFIX, DEFAULT_LANE, lane_id, split_lane};
pub use crate::delivery::{
    Answer, DeadLetter, Dispatch, DispatcherSettings, DispatcherState, DispatcherStatus, Event,
    FORBIDDEN, Identity, Import, Lease, LetterQueueStatus, Letters, LettersPage, LettersRead,
    SKIPPED, Start, Turn, bridge_client_id, idempotency_key,
};
pub use crate::ids::DispatcherId;
pub use crate::log::{
    Commit, ImportMark, Markers, Prefixes, Provenance, RemoteSession, Token, Usage,
};
pub use crate::mqtt::REPORT_TOPIC;
pub use crate::pattern::Pattern;
