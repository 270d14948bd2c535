//! What a bridge stores besides its session.

use mqtt_codec::{FilterBuf, Properties};

use crate::log::StoredLetter;

/// What bridges write to the log, besides their sessions.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum BridgeChange<'a> {
    FarSession(&'a str, FarSession),
    /// In its bridge's list, and in that of each dead-letter queue attached.
    DeadLetter(StoredLetter<'a>, Properties<'a>),
    Markers(&'a str, Markers),
    Prefixes(&'a str, Prefixes),
}

/// What is known of a bridge's session at the far end.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FarSession {
    /// The far end, without any credentials or query.
    pub url: String,
    /// The client id there.
    pub client_id: String,
    /// Whether every QoS 2 packet id that it holds is one that this store gave out.
    pub has_own_ids: bool,
    /// Every filter that it may be subscribed to.
    pub filters: Vec<FilterBuf>,
}

/// The subscriptions that a bridge keeps in its remote session to recognise it by.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Markers {
    /// Every token that may be in the session, oldest first.
    pub tokens: Vec<Token>,
    /// The number that the bridge last wrote there for other users of the session to find.
    pub generation: u32,
    /// How many times the bridge has set out to read them.
    pub probes: u32,
}

/// A random number that names some subscriptions of a remote session.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// The number.
    pub value: u32,
    /// How many more times it can be looked for. Each time uses up one of its subscriptions.
    pub reads_left: u32,
    /// Whether the remote broker is known to have had it.
    pub is_placed: bool,
}

/// The topic prefixes that a bridge has had, under which messages may still wait.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prefixes {
    /// On this broker, oldest first.
    pub local: Vec<String>,
    /// On the remote broker, oldest first.
    pub remote: Vec<String>,
}
