//! What the broker remembers of each bridge, besides its session.

use std::collections::BTreeMap;

use crate::access::BRIDGE_PREFIX;
use crate::log::{BridgeChange, Journal, Markers, Prefixes, Record, RemoteSession};

/// The client id of the bridge called `name`, under which its session and dead letters are kept.
pub fn bridge_client_id(name: &str) -> String {
    format!("{BRIDGE_PREFIX}{name}")
}

/// Every bridge that has run on this store, by name.
#[derive(Debug, Default)]
pub(crate) struct Bridges(BTreeMap<String, StoredBridge>);

#[derive(Debug, Default)]
pub(crate) struct StoredBridge {
    pub(crate) remote: RemoteSession,
    pub(crate) markers: Markers,
    pub(crate) prefixes: Prefixes,
}

impl Bridges {
    pub(crate) fn get(&self, name: &str) -> Option<&StoredBridge> {
        self.0.get(name)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Applies a change. A dead letter is ignored here, since its list is kept elsewhere.
    pub(crate) fn apply(&mut self, change: BridgeChange<'_>) {
        match change {
            BridgeChange::RemoteSession(name, remote) => self.entry(name).remote = remote,
            BridgeChange::Markers(name, markers) => self.entry(name).markers = markers,
            BridgeChange::Prefixes(name, prefixes) => self.entry(name).prefixes = prefixes,
            BridgeChange::DeadLetter(..) => {}
        }
    }

    pub(crate) fn write_snapshot(&self, journal: &mut Journal) {
        for (name, StoredBridge { remote, markers, prefixes }) in &self.0 {
            let mut record = |change| journal.append(&Record::Bridge(change));
            record(BridgeChange::RemoteSession(name, remote.clone()));
            if *markers != Markers::default() {
                record(BridgeChange::Markers(name, markers.clone()));
            }
            if *prefixes != Prefixes::default() {
                record(BridgeChange::Prefixes(name, prefixes.clone()));
            }
        }
    }

    fn entry(&mut self, name: &str) -> &mut StoredBridge {
        self.0.entry(name.into()).or_default()
    }
}
