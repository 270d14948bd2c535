//! What a bridge needs of the core, beyond its session.

mod session;

use std::collections::BTreeMap;

use mqtt_codec::{FilterBuf, Properties};

pub use self::session::{BridgeSession, Rejection, open_replay};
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

/// What bridges write to the log, besides their sessions.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum BridgeChange<'a> {
    FarSession(&'a str, FarSession),
    /// In its bridge's list, and in that of each dead-letter queue attached.
    DeadLetter(StoredLetter<'a>, Properties<'a>),
}

/// Every bridge that has run on this store, by name.
#[derive(Debug, Default)]
pub(super) struct Bridges(BTreeMap<String, FarSession>);

impl Bridges {
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub(super) fn apply(&mut self, name: &str, far: FarSession) {
        self.0.insert(name.into(), far);
    }

    pub(super) fn restate(&self, journal: &mut Journal) {
        for (name, far) in &self.0 {
            journal.append(&Record::Bridge(BridgeChange::FarSession(name, far.clone())));
        }
    }
}
