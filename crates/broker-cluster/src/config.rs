//! A node's settings, and the timeouts that follow from them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use broker_core::Settings;
use ring::hmac;
use segment_store::Options;

use crate::{Error, NodeId};

/// A recorded handshake allows offline guessing, so the secret must be longer than a password.
const MIN_SECRET_BYTES: usize = 32;

const MIN_ELECTION_TIMEOUT: Duration = Duration::from_millis(60);
const MAX_ELECTION_TIMEOUT: Duration = Duration::from_secs(60);

/// A node's settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// This node.
    pub node: NodeId,
    /// `HOST:PORT` of each node, this one included.
    ///
    /// A new cluster is formed of these. From then on the cluster keeps its own list of members,
    /// and this one only overrides their addresses.
    pub peers: BTreeMap<NodeId, String>,
    /// Authenticates the nodes to each other.
    pub secret: Secret,
    /// Without TLS, traffic between the nodes can be read and changed on the way.
    pub tls: Option<Tls>,
    /// The layout of the store. Its `sync_interval` is not used: the Raft log is what is synced.
    pub store: Options,
    /// How long a leader must be silent before another can be elected: 600 ms unless set. Every
    /// other timeout is a multiple of it.
    pub election_timeout: Duration,
    /// Enables hot standby, given the settings of the broker that this node would run as leader. A
    /// follower then keeps that broker's state in memory, and takes over sooner.
    pub standby: Option<Settings>,
}

/// A cluster's shared secret.
#[derive(Clone, derive_more::Debug)]
#[debug("Secret(..)")]
pub struct Secret(pub(crate) hmac::Key);

/// TLS between nodes, as rustls 0.23 configurations. A certificate must name its node's host.
#[derive(Clone, Debug)]
pub struct Tls {
    pub(crate) server: Arc<rustls::ServerConfig>,
    pub(crate) client: Arc<rustls::ClientConfig>,
}

impl Config {
    /// The settings of `node`, with defaults for all that can have one.
    pub fn new(node: NodeId, peers: BTreeMap<NodeId, String>, secret: Secret) -> Self {
        let election_timeout = Duration::from_millis(600);
        let store = Options::default();
        Self { node, peers, secret, tls: None, store, election_timeout, standby: None }
    }

    /// Finds what would stop a node from starting, without touching the disk or the network.
    pub fn check(&self) -> Result<(), Error> {
        let reason = if self.peers.contains_key(&0) {
            "nodes are numbered from 1".to_owned()
        } else if !self.peers.contains_key(&self.node) {
            format!("peers has no address for this node, {}", self.node)
        } else if let Some(address) = self.peers.values().find(|peer| host_of(peer).is_none()) {
            format!("the address {address:?} is not HOST:PORT")
        } else if let Some(address) = self.repeated_address() {
            format!("two peers have the address {address:?}")
        } else if !(MIN_ELECTION_TIMEOUT..=MAX_ELECTION_TIMEOUT).contains(&self.election_timeout) {
            format!(
                "election_timeout must be from {MIN_ELECTION_TIMEOUT:?} to {MAX_ELECTION_TIMEOUT:?}"
            )
        } else {
            return Ok(());
        };
        Err(Error::InvalidConfig { reason })
    }

    fn repeated_address(&self) -> Option<&String> {
        let addresses = || self.peers.values();
        addresses().find(|one| addresses().filter(|other| other == one).count() > 1)
    }

    pub(crate) fn heartbeat(&self) -> Duration {
        self.election_timeout / 6
    }

    /// How long a leader serves without hearing from a majority.
    pub(crate) fn majority_timeout(&self) -> Duration {
        self.election_timeout * 5 / 2
    }

    /// For a handshake, or a request that waits for no disk.
    pub(crate) fn reply_timeout(&self) -> Duration {
        self.election_timeout * 3
    }

    /// How long a relay link may be silent. Longer than `majority_timeout`, so that a leader that
    /// is cut off stops serving first.
    pub(crate) fn relay_timeout(&self) -> Duration {
        self.election_timeout * 4
    }

    /// For a request with entries, which waits for a sync.
    pub(crate) fn append_timeout(&self) -> Duration {
        self.election_timeout * 8
    }

    /// For one message of a snapshot transfer, and for an idle link.
    pub(crate) fn idle_timeout(&self) -> Duration {
        self.election_timeout * 50
    }
}

/// The host in `HOST:PORT`, without the brackets of an IPv6 address.
pub(crate) fn host_of(address: &str) -> Option<&str> {
    let (host, port) = address.rsplit_once(':')?;
    port.parse::<u16>().ok().filter(|port| *port != 0)?;
    let host = match host.strip_prefix('[') {
        Some(bracketed) => bracketed.strip_suffix(']')?,
        None => Some(host).filter(|host| !host.contains(':'))?,
    };
    rustls::pki_types::ServerName::try_from(host).is_ok().then_some(host)
}

impl Secret {
    /// Takes 32 bytes or more, which should be random.
    pub fn new(bytes: &[u8]) -> Result<Self, Error> {
        if bytes.len() < MIN_SECRET_BYTES {
            let reason = format!(
                "the secret has {} bytes, and needs {MIN_SECRET_BYTES} or more",
                bytes.len()
            );
            return Err(Error::InvalidConfig { reason });
        }
        Ok(Self(hmac::Key::new(hmac::HMAC_SHA256, bytes)))
    }
}

impl Tls {
    /// `server` answers other nodes, and `client` dials them.
    pub fn new(server: Arc<rustls::ServerConfig>, client: Arc<rustls::ClientConfig>) -> Self {
        Self { server, client }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port() {
        assert_eq!(host_of("10.0.0.1:7883"), Some("10.0.0.1"));
        assert_eq!(host_of("[fd00::1]:7883"), Some("fd00::1"));
        assert_eq!(host_of("engine-room.ship:1"), Some("engine-room.ship"));
        for bad in ["", "a", ":1", "a:", "a:0", "a:65536", "fd00::1:7883", "tcp://a:1", "a b:1"] {
            assert_eq!(host_of(bad), None, "{bad}");
        }
    }

    #[test]
    fn each_mistake_is_named() {
        let check = |node, peers: &[(NodeId, &str)]| {
            let peers = peers.iter().map(|(id, address)| (*id, address.to_string())).collect();
            let config = Config::new(node, peers, Secret::new(&[7; 32]).unwrap());
            config.check().unwrap_err().to_string()
        };
        assert_eq!(check(0, &[(0, "a:1")]), "nodes are numbered from 1");
        assert_eq!(check(2, &[(1, "a:1")]), "peers has no address for this node, 2");
        assert_eq!(check(1, &[(1, "a")]), "the address \"a\" is not HOST:PORT");
        assert_eq!(check(1, &[(1, "a:1"), (2, "a:1")]), "two peers have the address \"a:1\"");
        assert!(Secret::new(&[7; 31]).unwrap_err().to_string().contains("31 bytes"));
    }
}
