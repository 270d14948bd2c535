//! Tracks the clients that may have to be disconnected for their address, certificate or origin.
//!
//! The core knows a client's login, and closes those that a new password file revokes. It does not
//! know a client's [`Source`], and on a follower it does not know the client at all.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use broker_core::ConnectionId;
use broker_core::access::{Login, Refusal};
use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::Notify;
use tracing::warn;

use super::Source;
use crate::engine::Engine;

const REVOKED: Login = Login::Refused(Refusal::NotAuthorized);

pub(super) struct ConnectedClients {
    clients: Mutex<Slab<Arc<Client>>>,
    /// No client's certificate expires before the end of this second since the Unix epoch.
    valid_until_secs: AtomicU64,
}

pub(super) struct Client {
    pub(super) source: Source,
    pub(super) login: Login,
    pub(super) connection: Connection,
}

/// Where a client is served, and so how it is disconnected.
pub(super) enum Connection {
    Core(Engine, ConnectionId),
    /// On the leader. The task that relays the client ends when this is notified.
    Relay(Arc<Notify>),
}

/// Keeps a client in [`ConnectedClients`], until it is dropped.
pub(super) struct Entry {
    all: Arc<ConnectedClients>,
    key: usize,
}

pub(super) struct TrackedConnection<F> {
    /// Declared first, so that it is dropped before the core can reuse the connection's id.
    pub(super) _entry: Option<Entry>,
    pub(super) connection: F,
}

impl Default for ConnectedClients {
    fn default() -> Self {
        Self { clients: Mutex::default(), valid_until_secs: u64::MAX.into() }
    }
}

impl ConnectedClients {
    pub(super) fn enter(self: &Arc<Self>, client: Client) -> Entry {
        let valid_until_secs = client.source.valid_until_secs();
        let key = self.clients.lock().insert(Arc::new(client));
        self.valid_until_secs.fetch_min(valid_until_secs, Ordering::SeqCst);
        Entry { all: self.clone(), key }
    }

    pub(super) fn disconnect_expired(&self, now_secs: u64) {
        if now_secs > self.valid_until_secs.load(Ordering::SeqCst) {
            self.disconnect(|Client { source, .. }| {
                (now_secs > source.valid_until_secs()).then(|| source.reason_to_refuse()).flatten()
            });
        }
    }

    /// Disconnects each client for which `reason_to_refuse` gives a reason. That may verify
    /// signatures, so it runs with no lock held.
    pub(super) fn disconnect(&self, reason_to_refuse: impl Fn(&Client) -> Option<String>) {
        self.valid_until_secs.store(u64::MAX, Ordering::SeqCst);
        let all =
            Vec::from_iter(self.clients.lock().iter().map(|(key, client)| (key, client.clone())));
        let mut unwanted = Vec::new();
        for (key, client) in all {
            if let Some(cause) = reason_to_refuse(&client) {
                unwanted.push((key, client, cause));
            } else {
                self.valid_until_secs.fetch_min(client.source.valid_until_secs(), Ordering::SeqCst);
            }
        }

        // The core closes connections by login, so each of these first gets the login `REVOKED`. A call
        // fails only if the engine has stopped, which has closed every connection.
        let mut engines = Vec::<&Engine>::new();
        for (key, client, cause) in &unwanted {
            // This lock keeps the client's entry alive, so its connection id cannot be reused.
            let clients = self.clients.lock();
            if !clients.get(*key).is_some_and(|present| Arc::ptr_eq(present, client)) {
                continue;
            }
            warn!(peer = %client.source.peer, %cause, "disconnecting a client");
            match &client.connection {
                Connection::Core(engine, id) => {
                    let _ = engine.core(|core| core.handle_login(*id, REVOKED));
                    if !engines.contains(&engine) {
                        engines.push(engine);
                    }
                }
                Connection::Relay(revoked) => revoked.notify_one(),
            }
        }
        for engine in engines {
            let _ = engine.core(|core| core.disconnect_logins(|login| *login == REVOKED));
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.all.clients.lock().remove(self.key);
    }
}

impl<F: Future + Unpin> Future for TrackedConnection<F> {
    type Output = F::Output;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        Pin::new(&mut self.connection).poll(cx)
    }
}
