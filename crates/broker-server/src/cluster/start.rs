//! Checking the `[cluster]` settings, and starting a node from them.

use std::fs;
use std::net::TcpListener;
use std::path::Path;

use anyhow::Context;
use broker_cluster::{Config, Node, Secret};
use broker_core::Settings;
use broker_runtime::Error;
use broker_runtime::listener::Address;
use segment_store::Options;
use tracing::info;

use super::{ClusterSettings, tls};

impl ClusterSettings {
    /// Checks what can be checked without reading a file.
    pub(crate) fn check(&self) -> Result<(), String> {
        let files = [&self.cert, &self.key, &self.ca];
        if files.iter().any(|file| file.is_some() != self.cert.is_some()) {
            return Err("TLS takes all three of cert, key and ca".into());
        }
        let any_secret = Secret::new(&[0; 32]).map_err(|cause| cause.to_string())?;
        self.config(any_secret).check().map_err(|cause| cause.to_string())
    }

    pub(crate) fn load(&self) -> Result<Config, Error> {
        let path = &self.secret_file;
        let unread = |cause| Error::file(path, format!("{cause}; it is the cluster's secret_file"));
        let bytes = fs::read(path).map_err(unread)?;
        // Text is decoded and trimmed, so that editors cannot make nodes differ. Binary works too.
        let text = broker_runtime::text::decode(&bytes);
        let secret = text.as_deref().map_or(&*bytes, str::as_bytes).trim_ascii();
        let advice = "`openssl rand -hex 32` makes one";
        let secret =
            Secret::new(secret).map_err(|cause| Error::file(path, format!("{cause}; {advice}")))?;
        let mut config = self.config(secret);
        if let (Some(cert), Some(key), Some(ca)) = (&self.cert, &self.key, &self.ca) {
            config.tls = Some(tls::load(cert, key, ca, &self.peers[&self.node])?);
        }
        Ok(config)
    }

    pub(crate) fn start(
        &self,
        data_dir: &Path,
        store: &Options,
        mqtt: &Settings,
    ) -> anyhow::Result<Node> {
        let mut config = self.load()?;
        (config.store, config.standby) = (store.clone(), Some(mqtt.clone()));
        let address = self.address();
        let listener = TcpListener::bind(&address).with_context(|| {
            format!(
                "cannot listen for other nodes on {address}, which listen in [cluster] overrides"
            )
        })?;
        let dir = data_dir.display();
        info!(node = self.node, %address, data_dir = %dir, "starting as a node of a cluster");
        Node::start(config, data_dir, listener)
            .with_context(|| format!("cannot use the data folder {dir}"))
    }

    fn address(&self) -> String {
        self.listen.as_ref().map_or_else(|| self.peers[&self.node].clone(), Address::to_string)
    }

    fn config(&self, secret: Secret) -> Config {
        let mut config = Config::new(self.node, self.peers.clone(), secret);
        config.election_timeout = self.election_timeout.unwrap_or(config.election_timeout);
        config
    }
}
