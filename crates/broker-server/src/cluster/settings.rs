//! The `[cluster]` section of the settings.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use broker_runtime::listener::Address;

pub(crate) type NodeId = u64;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ClusterSettings {
    pub(crate) node: NodeId,
    pub(crate) peers: BTreeMap<NodeId, String>,
    /// Where to listen for other nodes, if not at this node's address in `peers`.
    pub(crate) listen: Option<Address>,
    pub(crate) secret_file: PathBuf,
    pub(crate) cert: Option<PathBuf>,
    pub(crate) key: Option<PathBuf>,
    pub(crate) ca: Option<PathBuf>,
    pub(crate) election_timeout: Option<Duration>,
}

impl ClusterSettings {
    /// Whether what the nodes send each other crosses a network in the clear.
    pub(crate) fn is_exposed(&self) -> bool {
        let is_local = |peer: &String| peer.parse::<Address>().is_ok_and(|peer| peer.is_loopback());
        self.cert.is_none() && !self.peers.values().all(is_local)
    }
}

#[cfg(not(feature = "cluster"))]
impl ClusterSettings {
    pub(crate) fn check(&self) -> Result<(), String> {
        Err("this program was built without the cluster feature".into())
    }

    pub(crate) fn load(&self) -> anyhow::Result<()> {
        self.check().map_err(anyhow::Error::msg)
    }
}
