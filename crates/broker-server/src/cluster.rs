//! This process as a node of a cluster.
//!
//! Two brokers share the work. The *front* lasts as long as the process, and has the ports, TLS and
//! logins, but keeps nothing. The other lasts for one term of office on the leader, and has the
//! sessions, dispatchers and bridges. The [`Gateway`] takes each client from a front to that one.

mod gateway;
mod header;
mod settings;
mod tls;

pub(crate) use self::gateway::{Gateway, Route};
pub(crate) use self::header::{Admitted, Header};
pub(crate) use self::settings::ClusterSettings;
