//! What a bridge stores besides its sessions, and what is kept of the sites that report here.

use std::sync::Arc;

use mqtt_codec::{FilterBuf, Properties};

use crate::access::Owner;
use crate::log::StoredLetter;

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum BridgeChange<'a> {
    RemoteSession(&'a str, RemoteSession),
    /// A dead letter, which enters its bridge's list and that of each attached dead-letter queue.
    DeadLetter(StoredLetter<'a>, Properties<'a>),
    Markers(&'a str, Markers),
    Prefixes(&'a str, Prefixes),
    /// The remote filters whose messages this lane leaves to more urgent ones.
    Ceded(&'a str, Vec<FilterBuf>),
    Usage(&'a str, Vec<Usage>),
    Site(StoredSite),
}

/// How much of one of a bridge's budgets is spent.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[expect(clippy::exhaustive_structs, reason = "callers write it as a literal")]
pub struct Usage {
    /// The name of the link whose budget it is, or empty for the bridge's own.
    pub link: String,
    /// When the budget renews, in seconds since the Unix epoch.
    pub period_end_secs: u64,
    /// The bytes that have crossed since it last renewed.
    pub bytes: u64,
}

/// The last report of another broker's bridge.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct StoredSite {
    pub(crate) client_id: Arc<str>,
    pub(crate) owner: Owner,
    /// The lane whose session sent it, unless that was the default one.
    pub(crate) lane: Option<String>,
    pub(crate) unix_ms: u64,
    pub(crate) report: Box<[u8]>,
}

/// What is known of a bridge's session on the remote broker.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RemoteSession {
    /// The remote broker's URL, without credentials or query.
    pub url: String,
    /// The bridge's client id on the remote broker.
    pub client_id: String,
    /// Whether every QoS 2 packet id that the remote session holds was issued from this store.
    pub has_own_ids: bool,
    /// Every filter that the remote session may be subscribed to.
    pub filters: Vec<FilterBuf>,
}

/// The marker subscriptions by which a bridge recognises its remote session when it reconnects.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Markers {
    /// Every token that may be in the session, oldest first.
    pub tokens: Vec<Token>,
    /// A number kept in the markers. Changing it tells another bridge that they share the session.
    pub generation: u32,
    /// How many times the bridge has begun to check the markers.
    pub probes: u32,
}

/// A random number that names a set of marker subscriptions in a remote session.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// The random number.
    pub value: u32,
    /// How many more times the token can be checked. Each check uses up one of its subscriptions.
    pub reads_left: u32,
    /// Whether the remote broker is known to have received the token.
    pub is_placed: bool,
}

/// The topic prefixes that a bridge has had, under which messages may still wait.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prefixes {
    /// The prefixes on this broker, oldest first.
    pub local: Vec<String>,
    /// The prefixes on the remote broker, oldest first.
    pub remote: Vec<String>,
}
