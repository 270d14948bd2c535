//! What `[cluster]` says, and starting a node by it.

use std::collections::BTreeMap;
use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use broker_cluster::{Config, Node, NodeId, Secret};
use tracing::info;

use super::tls;
use crate::config::Storage;
use crate::listener::Address;
use crate::{Error, Settings};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ClusterSettings {
    pub(crate) node: NodeId,
    pub(crate) peers: BTreeMap<NodeId, String>,
    /// Unset, it is this node's address in `peers`.
    pub(crate) listen: Option<Address>,
    pub(crate) secret_file: PathBuf,
    pub(crate) cert: Option<PathBuf>,
    pub(crate) key: Option<PathBuf>,
    pub(crate) ca: Option<PathBuf>,
    pub(crate) election_timeout: Option<Duration>,
}

impl ClusterSettings {
    /// Finds the faults that need no other file.
    pub(crate) fn check(&self) -> Result<(), String> {
        let files = [&self.cert, &self.key, &self.ca];
        if files.iter().any(|own| own.is_some() != self.cert.is_some()) {
            return Err("TLS takes all three of cert, key and ca".into());
        }
        let any_secret = Secret::new(&[0; 32]).map_err(|cause| cause.to_string())?;
        self.with(any_secret).check().map_err(|cause| cause.to_string())
    }

    /// Reads the secret and the certificates.
    pub(crate) fn load(&self) -> Result<Config, Error> {
        let path = &self.secret_file;
        let unread = |cause| Error::file(path, format!("{cause}; it is the cluster's secret_file"));
        let bytes = fs::read(path).map_err(unread)?;
        // Nodes must agree on it, whichever editor saved it on each. It may also be random bytes.
        let text = broker_runtime::text::decode(&bytes);
        let secret = text.as_deref().map_or(&*bytes, str::as_bytes).trim_ascii();
        let advice = "`openssl rand -hex 32` makes one";
        let secret =
            Secret::new(secret).map_err(|cause| Error::file(path, format!("{cause}; {advice}")))?;
        let mut config = self.with(secret);
        if let (Some(cert), Some(key), Some(ca)) = (&self.cert, &self.key, &self.ca) {
            config.tls = Some(tls::load(cert, key, ca, &self.peers[&self.node])?);
        }
        Ok(config)
    }

    pub(crate) fn start(&self, storage: &Storage, mqtt: &Settings) -> anyhow::Result<Node> {
        let mut config = self.load()?;
        (config.store, config.standby) = (storage.log.clone(), Some(mqtt.clone()));
        let address = self.address();
        let listener = TcpListener::bind(&address).with_context(|| {
            format!(
                "cannot listen for other nodes on {address}, which listen in [cluster] overrides"
            )
        })?;
        let dir = storage.data_dir.display();
        info!(node = self.node, %address, data_dir = %dir, "starting as a node of a cluster");
        Node::start(config, &storage.data_dir, listener)
            .with_context(|| format!("cannot use the data folder {dir}"))
    }

    /// Whether what the nodes send each other crosses a network in the clear.
    pub(crate) fn is_exposed(&self) -> bool {
        let is_local = |own: &String| own.parse::<Address>().is_ok_and(|own| own.is_loopback());
        self.cert.is_none() && !self.peers.values().all(is_local)
    }

    fn address(&self) -> String {
        self.listen.as_ref().map_or_else(|| self.peers[&self.node].clone(), Address::to_string)
    }

    fn with(&self, secret: Secret) -> Config {
        let mut config = Config::new(self.node, self.peers.clone(), secret);
        config.election_timeout = self.election_timeout.unwrap_or(config.election_timeout);
        config
    }
}
