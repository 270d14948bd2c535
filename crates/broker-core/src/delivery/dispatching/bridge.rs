//! What the broker remembers of each bridge, besides its sessions, and of each site that reports here.

use std::collections::BTreeMap;

use mqtt_codec::FilterBuf;

use crate::access::{BRIDGE_PREFIX, ClientKey, split_lane};
use crate::log::{
    BridgeChange, Journal, Markers, Prefixes, Record, RemoteSession, StoredSite, Usage,
};

const MAX_SITES: usize = 10_000;
/// So that one login cannot fill the table.
const MAX_SITES_OF_OWNER: usize = 1000;

/// The client id of the bridge called `name`, under which its session and dead letters are kept.
pub fn bridge_client_id(name: &str) -> String {
    format!("{BRIDGE_PREFIX}{name}")
}

#[derive(Debug, Default)]
pub(crate) struct Bridges {
    /// Every lane that has run on this store, by its `lane_id`.
    lanes: BTreeMap<String, StoredBridge>,
    pub(crate) sites: BTreeMap<ClientKey, StoredSite>,
}

#[derive(Debug, Default)]
pub(crate) struct StoredBridge {
    pub(crate) remote: RemoteSession,
    pub(crate) markers: Markers,
    pub(crate) prefixes: Prefixes,
    pub(crate) ceded: Vec<FilterBuf>,
    pub(crate) usage: Vec<Usage>,
}

impl Bridges {
    pub(crate) fn get(&self, name: &str) -> Option<&StoredBridge> {
        self.lanes.get(name)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.lanes.keys().map(String::as_str).filter(|name| split_lane(name).1.is_none())
    }

    /// The named lanes that `bridge` has had.
    pub(crate) fn lanes_of<'a>(&'a self, bridge: &'a str) -> impl Iterator<Item = &'a str> {
        let all = self.lanes.keys().map(|name| split_lane(name));
        all.filter_map(move |(own, lane)| lane.filter(|_| own == bridge))
    }

    pub(crate) fn has_room_for(&self, site: &StoredSite) -> bool {
        let own = || self.sites.values().filter(|other| other.owner == site.owner).count();
        self.last_report_ms(site).is_some()
            || (self.sites.len() < MAX_SITES && own() < MAX_SITES_OF_OWNER)
    }

    pub(crate) fn last_report_ms(&self, site: &StoredSite) -> Option<u64> {
        self.sites.get(&site_key(site)).map(|last| last.unix_ms)
    }

    /// Applies a change. A dead letter is ignored here, since its list is kept elsewhere.
    pub(crate) fn apply(&mut self, change: BridgeChange<'_>) {
        match change {
            BridgeChange::RemoteSession(name, remote) => self.entry(name).remote = remote,
            BridgeChange::Markers(name, markers) => self.entry(name).markers = markers,
            BridgeChange::Prefixes(name, prefixes) => self.entry(name).prefixes = prefixes,
            BridgeChange::Ceded(name, filters) => self.entry(name).ceded = filters,
            BridgeChange::Usage(name, usage) => self.entry(name).usage = usage,
            BridgeChange::Site(site) => drop(self.sites.insert(site_key(&site), site)),
            BridgeChange::DeadLetter(..) => {}
        }
    }

    pub(crate) fn write_snapshot(&self, journal: &mut Journal) {
        for (name, StoredBridge { remote, markers, prefixes, ceded, usage }) in &self.lanes {
            let mut record = |change| journal.append(&Record::Bridge(change));
            record(BridgeChange::RemoteSession(name, remote.clone()));
            if *markers != Markers::default() {
                record(BridgeChange::Markers(name, markers.clone()));
            }
            if *prefixes != Prefixes::default() {
                record(BridgeChange::Prefixes(name, prefixes.clone()));
            }
            if !ceded.is_empty() {
                record(BridgeChange::Ceded(name, ceded.clone()));
            }
            if !usage.is_empty() {
                record(BridgeChange::Usage(name, usage.clone()));
            }
        }
        for site in self.sites.values() {
            journal.append(&Record::Bridge(BridgeChange::Site(site.clone())));
        }
    }

    fn entry(&mut self, name: &str) -> &mut StoredBridge {
        self.lanes.entry(name.into()).or_default()
    }
}

fn site_key(site: &StoredSite) -> ClientKey {
    ClientKey { client_id: site.client_id.clone(), owner: site.owner.clone() }
}
