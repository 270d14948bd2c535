//! The keys of `[cluster]`.

use std::collections::BTreeMap;
use std::time::Duration;

use broker_cluster::NodeId;

use super::Config;
use super::keys::{Key, Section};
use super::value::{Checked, Value, show_duration, show_path};
use crate::cluster::ClusterSettings;

const MAX_NODE: NodeId = u32::MAX as NodeId;

pub(super) const NEEDED: [&str; 3] = ["node", "peers", "secret_file"];

pub(super) const CLUSTER: Section<ClusterSettings> = Section {
    name: "cluster",
    keys: &[
        Key {
            name: "node",
            read: |own, value| value.number(1..=MAX_NODE).map(|id| own.node = id),
            show: |own| Some((own.node as i64).into()),
        },
        Key {
            name: "peers",
            read: |own, value| peers(value).map(|peers| own.peers = peers),
            show: |own| {
                let pairs = own.peers.iter().map(|(id, at)| (id.to_string(), at.as_str().into()));
                Some(toml::Table::from_iter(pairs).into())
            },
        },
        Key {
            name: "listen",
            read: |own, value| value.endpoint().map(|address| own.listen = Some(address)),
            show: |own| own.listen.as_ref().map(|address| address.to_string().into()),
        },
        Key {
            name: "secret_file",
            read: |own, value| value.path().map(|path| own.secret_file = path),
            show: |own| Some(show_path(&own.secret_file).into()),
        },
        Key {
            name: "cert",
            read: |own, value| value.path().map(|path| own.cert = Some(path)),
            show: |own| Some(show_path(own.cert.as_ref()?).into()),
        },
        Key {
            name: "key",
            read: |own, value| value.path().map(|path| own.key = Some(path)),
            show: |own| Some(show_path(own.key.as_ref()?).into()),
        },
        Key {
            name: "ca",
            read: |own, value| value.path().map(|path| own.ca = Some(path)),
            show: |own| Some(show_path(own.ca.as_ref()?).into()),
        },
        Key {
            name: "election_timeout",
            read: |own, value| {
                let range = Duration::from_millis(60)..=Duration::from_secs(60);
                value.duration(range).map(|timeout| own.election_timeout = Some(timeout))
            },
            show: |own| own.election_timeout.map(|timeout| show_duration(timeout).into()),
        },
    ],
};

fn peers(value: &Value<'_>) -> Checked<BTreeMap<NodeId, String>> {
    if value.raw.as_table().is_none() {
        return Err("write it as { 1 = \"10.0.0.1:7883\", 2 = \"10.0.0.2:7883\" }".into());
    }
    let mut peers = BTreeMap::new();
    for (name, address) in value.pairs()? {
        let id = name.parse().ok().filter(|id| (1..=MAX_NODE).contains(id));
        let id = id.ok_or_else(|| format!("{name:?} is not a node's number, from 1 up"))?;
        if peers.insert(id, address.trim().to_owned()).is_some() {
            return Err(format!("node {id} is named twice"));
        }
    }
    Ok(peers)
}

impl Config {
    /// Flags can change the storage after the file has been read, so this comes last.
    pub(super) fn check_cluster(&self) -> anyhow::Result<()> {
        let (Some(cluster), storage) = (&self.cluster, &self.storage) else { return Ok(()) };
        anyhow::ensure!(
            !storage.memory && storage.log.sync_interval.is_none(),
            "a node of a [cluster] syncs every commit, so it cannot run in memory or with a sync interval"
        );
        Ok(cluster.load().map(drop)?)
    }

    pub(super) fn cluster_warnings(&self) -> Vec<String> {
        let Some(cluster) = &self.cluster else { return Vec::new() };
        let exposed =
            "what the nodes send each other is not encrypted; set cert, key and ca in [cluster]";
        let fragile = "a cluster of fewer than three nodes stops when any one does";
        let warnings = [(cluster.is_exposed(), exposed), (cluster.peers.len() < 3, fragile)];
        warnings.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.into()).collect()
    }
}
