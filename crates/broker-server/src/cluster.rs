//! This process as a node of a cluster.
//!
//! A node's frontend has its ports, TLS and logins, and lasts as long as the process. The leader also
//! runs an engine, with the sessions, dispatchers and bridges, for one leader epoch. The gateway takes
//! each client from a frontend to that engine.
//!
//! Without the `cluster` feature only the settings remain, so that a `[cluster]` section gets a clear
//! error.

#[cfg(feature = "cluster")]
mod gateway;
#[cfg(feature = "cluster")]
mod header;
mod settings;
#[cfg(feature = "cluster")]
mod start;
#[cfg(feature = "cluster")]
mod tls;

#[cfg(feature = "cluster")]
pub(crate) use self::gateway::{Gateway, HttpBackend, Leader, Route};
#[cfg(feature = "cluster")]
pub(crate) use self::header::{Admitted, Header};
pub(crate) use self::settings::{ClusterSettings, NodeId};

/// The folder that a node adds to its data folder.
pub(crate) const FOLDER: &str = "cluster";

#[cfg(all(test, feature = "cluster"))]
#[test]
fn a_build_without_the_cluster_knows_a_nodes_folder() {
    assert_eq!(FOLDER, broker_cluster::FOLDER);
}
