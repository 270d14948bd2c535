//! The stored forms of what a dispatcher needs to write each message exactly once.

use std::ops::Range;

use segment_store::Offset;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum ProvenanceChange {
    Whole(Provenance),
    Confirmed(Commit),
}

/// Where a dispatcher's messages come from, and what its destination has confirmed of them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Provenance {
    /// Random. Only copies of the data folder share it.
    pub(crate) id: u64,
    /// Oldest first. The first also takes every offset before its start.
    pub(crate) epochs: Vec<Epoch>,
    /// The start of an epoch that has yet to get its id.
    pub(crate) unnamed_from: Option<Offset>,
    /// What administrators have asked for again, oldest first. Each ends where the log did then.
    pub(crate) rewinds: Vec<Range<Offset>>,
    /// The log's end when the destination was last found to have lost data. A rewind clears it.
    pub(crate) resent_below: Offset,
    /// Oldest first, and thinned as they age.
    pub(crate) commits: Vec<Commit>,
}

/// The part of the log from one start of the broker to the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Epoch {
    pub(crate) start: Offset,
    pub(crate) id: u64,
}

/// A transaction that a destination has confirmed. It also stands for those since the one before.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[expect(clippy::exhaustive_structs, reason = "its stored form is fixed")]
pub struct Commit {
    /// A random number under which the destination counts one writer's transactions.
    pub writer: u64,
    /// That count, with this transaction.
    pub number: u64,
    /// How many messages the dispatcher has written in all, with this transaction.
    pub messages: u64,
    /// The lowest offset of a message in the transactions that it stands for.
    pub lowest: u64,
}
