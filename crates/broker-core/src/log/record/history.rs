//! The stored forms of histories, and of the replays, rewinds and skips of readers.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use mqtt_codec::{FilterBuf, Properties};
use segment_store::{Offset, QueueId};

use super::dispatch::StoredLetter;
use crate::access::Owner;
use crate::ids::{DispatcherId, SessionNumber};
use crate::time::{Mark, Timestamp};

/// One history: what it takes, its limits, and what it has.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct StoredHistory {
    pub(crate) queue: QueueId,
    /// The filters that it takes, each with when it began to. None once it has left the settings.
    pub(crate) filters: Vec<(FilterBuf, Mark)>,
    /// Filters that it no longer takes, each with the offset at which that ended.
    pub(crate) former_filters: Vec<(FilterBuf, Offset)>,
    pub(crate) keep_ms: Option<u64>,
    pub(crate) max_bytes: Option<u64>,
    /// Its checkpoint: it has given up every message below this offset.
    pub(crate) start: Offset,
    /// No message from here on has been given up or missed.
    pub(crate) whole_from: Mark,
    /// Its messages, oldest first.
    pub(crate) slices: Vec<Slice>,
}

/// A run of a history's messages, which are given up together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Slice {
    pub(crate) first_at: Timestamp,
    pub(crate) last_at: Timestamp,
    /// The offset after its last message.
    pub(crate) end: Offset,
    pub(crate) messages: u64,
    /// The space that they take in the store.
    pub(crate) bytes: u64,
}

/// The part of the history that a reader has yet to go through, before it goes on with its queues.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Replay {
    /// The queue of the one subscription that it is for, or `None` for all that the reader takes.
    pub(crate) subscription: Option<QueueId>,
    /// For a subscription: the session's own messages below the end of this range go first, and the
    /// others afterwards.
    pub(crate) range: Range<Offset>,
    /// Messages from before this time are left out.
    pub(crate) since: Timestamp,
    /// What the histories had given up below this offset has been reported already.
    pub(crate) reported_below: Offset,
}

impl Replay {
    /// Whether it has yet to reach the message of this offset and time.
    pub(crate) fn awaits(&self, offset: Offset, time: Option<Timestamp>) -> bool {
        self.range.contains(&offset) && time >= Some(self.since)
    }
}

/// How replays, rewinds and skips change what a reader takes. Most readers have none.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Detour {
    /// The messages that the reader is to pass over.
    pub(crate) skipped: BTreeSet<Offset>,
    /// A session's replays, or the one of a shared group.
    pub(crate) replays: Vec<Replay>,
    /// For a group: the history's queue of each replayed message that no member has acknowledged.
    pub(crate) replayed: BTreeMap<Offset, QueueId>,
    /// For a dispatcher: below this offset it also takes what histories have of its topic.
    pub(crate) rewound_below: Offset,
}

/// Names a reader in the log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StoredReader {
    Session(SessionNumber),
    Group(QueueId),
    Dispatcher(DispatcherId, QueueId),
}

/// The dead letter of a message that was skipped in the backlog of a session or group.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct SkippedLetter<'a> {
    pub(crate) reader: SkippedFor<'a>,
    pub(crate) properties: Properties<'a>,
    pub(crate) letter: StoredLetter<'a>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum SkippedFor<'a> {
    /// The session of this client id and owner.
    Session(&'a str, Owner),
    Group(FilterBuf),
}
