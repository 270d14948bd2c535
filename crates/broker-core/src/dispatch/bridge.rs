//! What a bridge needs of the core, beyond its session.

mod session;

use std::collections::BTreeMap;

use mqtt_codec::{FilterBuf, Properties};

pub use self::session::{BridgeSession, Rejection, is_incoming_replay, open_replay};
use super::StoredLetter;
use crate::journal::Journal;
use crate::record::Record;

/// What the client id of each bridge's session starts with. No client may publish under it.
pub const BRIDGE_PREFIX: &str = "$bridge/";

/// The client id of the session of the bridge called `name`. Its dead letters are kept under it too.
pub fn bridge_client_id(name: &str) -> String {
    format!("{BRIDGE_PREFIX}{name}")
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

/// What bridges write to the log, besides their sessions.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum BridgeChange<'a> {
    FarSession(&'a str, FarSession),
    /// In its bridge's list, and in that of each dead-letter queue attached.
    DeadLetter(StoredLetter<'a>, Properties<'a>),
    Markers(&'a str, Markers),
    Prefixes(&'a str, Prefixes),
}

/// Every bridge that has run on this store, by name.
#[derive(Debug, Default)]
pub(super) struct Bridges(BTreeMap<String, StoredBridge>);

#[derive(Debug, Default)]
struct StoredBridge {
    far: FarSession,
    markers: Markers,
    prefixes: Prefixes,
}

impl Bridges {
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Dead letters are kept elsewhere, and change nothing here.
    pub(super) fn apply(&mut self, change: BridgeChange<'_>) {
        match change {
            BridgeChange::FarSession(name, far) => self.entry(name).far = far,
            BridgeChange::Markers(name, markers) => self.entry(name).markers = markers,
            BridgeChange::Prefixes(name, prefixes) => self.entry(name).prefixes = prefixes,
            BridgeChange::DeadLetter(..) => {}
        }
    }

    pub(super) fn restate(&self, journal: &mut Journal) {
        for (name, StoredBridge { far, markers, prefixes }) in &self.0 {
            let changes = [
                Some(BridgeChange::FarSession(name, far.clone())),
                (*markers != Markers::default())
                    .then(|| BridgeChange::Markers(name, markers.clone())),
                (*prefixes != Prefixes::default())
                    .then(|| BridgeChange::Prefixes(name, prefixes.clone())),
            ];
            for change in changes.into_iter().flatten() {
                journal.append(&Record::Bridge(change));
            }
        }
    }

    fn entry(&mut self, name: &str) -> &mut StoredBridge {
        self.0.entry(name.into()).or_default()
    }
}
