//! The broker as a library. The calls that need a Cargo feature are in a module of that name.

#[cfg(feature = "connectors")]
mod connectors;
mod history;
#[cfg(feature = "http")]
mod http;

use std::fmt;
use std::net::SocketAddr;

use broker_core::{BrokerStats, Persistence, Settings};
use broker_runtime::Error;
use broker_runtime::auth::AuthSettings;
use broker_runtime::engine::{Engine, Threads};
use broker_runtime::events::{Events, Observers};
use broker_runtime::listener::{ConnectionLimits, Frontend, ListenerSettings};
use broker_runtime::local::{self, Message, Publishers, Subscription};

/// A running broker.
///
/// It has threads of its own, and needs no async runtime. Publishing and receiving have `_async`
/// versions, which run on any executor. Dropping the broker stops it.
pub struct Broker {
    pub(crate) engine: Engine,
    pub(crate) frontend: Frontend,
    #[cfg(feature = "connectors")]
    pub(crate) connectors: std::sync::Arc<broker_connectors::Connectors>,
    #[cfg(feature = "http")]
    http_ports: parking_lot::Mutex<Vec<crate::http::HttpPort>>,
    publishers: Publishers,
    observers: Observers,
    /// `None` once the broker has been stopped.
    threads: Option<Threads>,
}

impl Broker {
    /// Recovers whatever `persistence` holds, and starts to serve, as yet with no listener.
    pub fn start(persistence: impl Persistence, settings: Settings) -> Result<Self, Error> {
        let (engine, threads) = Engine::start(persistence, settings, None)?;
        Ok(Self {
            frontend: Frontend::for_engine(&engine),
            #[cfg(feature = "connectors")]
            connectors: broker_connectors::Connectors::new(engine.clone()).into(),
            #[cfg(feature = "http")]
            http_ports: Default::default(),
            engine,
            publishers: Publishers::default(),
            observers: Observers::default(),
            threads: Some(threads),
        })
    }

    /// Serves MQTT on `tcp://HOST:PORT` or `ws://HOST:PORT/PATH`, and returns the bound address.
    /// Port 0 picks a free one.
    ///
    /// Only this machine's clients get in, until [`set_auth`](Self::set_auth) says who else may.
    pub fn listen(&self, url: &str) -> Result<SocketAddr, Error> {
        self.listen_with(url, &ListenerSettings::default())
    }

    /// As [`listen`](Self::listen), and also on `tls://` and `wss://`.
    pub fn listen_with(&self, url: &str, settings: &ListenerSettings) -> Result<SocketAddr, Error> {
        self.frontend.listen(&url.parse()?, settings)
    }

    /// Reads the files that `settings` names, and applies them at once, to connected clients too.
    /// Those whose login no longer holds are disconnected. After an error, nothing has changed.
    ///
    /// Call it before opening a listener. This process's own publishes and subscriptions are exempt.
    pub fn set_auth(&self, settings: &AuthSettings) -> Result<(), Error> {
        self.frontend.workers().check_running()?;
        self.frontend.auth().set(settings)
    }

    /// Disconnects every client that has logged in as `user`. Their sessions stay.
    pub fn disconnect_user(&self, user: &str) -> Result<(), Error> {
        self.frontend.workers().check_running()?;
        self.frontend.auth().disconnect(user);
        Ok(())
    }

    /// Bounds the MQTT connections that come from now on.
    pub fn set_connection_limits(&self, limits: ConnectionLimits) {
        self.frontend.set_connection_limits(limits);
    }

    /// Reads the password, ACL, certificate and token files again, and asks an
    /// [`Authorizer`](crate::auth::Authorizer) anew about each client. Clients whose password or
    /// certificate no longer holds are disconnected.
    ///
    /// If a file is bad, its old contents stay in force. The others are still read, and the first
    /// error is returned.
    pub fn reload(&self) -> Result<(), Error> {
        self.frontend.workers().check_running()?;
        let outcome = self.frontend.reload();
        #[cfg(feature = "http")]
        let outcome =
            self.http_ports.lock().iter().map(|port| port.reload()).fold(outcome, Result::and);
        outcome
    }

    /// Publishes a message, and at QoS 1 and 2 waits for its acknowledgement, with the same
    /// guarantees as a network client gets. Calls from several threads share their disk syncs.
    pub fn publish(&self, message: &Message) -> Result<(), Error> {
        pollster::block_on(self.publish_async(message))
    }

    /// As [`publish`](Self::publish). If it is cancelled, the message may have been published.
    pub async fn publish_async(&self, message: &Message) -> Result<(), Error> {
        self.publishers.publish(&self.engine, message).await
    }

    /// Subscribes to `filter` at QoS 1, until the subscription is dropped.
    pub fn subscribe(&self, filter: &str) -> Result<Subscription, Error> {
        pollster::block_on(local::subscribe(&self.engine, None, filter))
    }

    /// Subscribes to `filter` at QoS 1 in the persistent session `client_id`, and waits for that to
    /// be on disk. Messages wait for the session while it is away, also across restarts.
    pub fn subscribe_as(&self, client_id: &str, filter: &str) -> Result<Subscription, Error> {
        pollster::block_on(local::subscribe(&self.engine, Some(client_id), filter))
    }

    /// Ends the session `client_id`, if there is one, with its subscriptions and all that waits for
    /// it. A client that is connected to it is disconnected.
    pub fn end_session(&self, client_id: &str) -> Result<(), Error> {
        pollster::block_on(local::end_session(&self.engine, client_id))
    }

    /// Does what `POST /messages` does: stores a message in its topic's queue whether or not anybody
    /// wants it yet, publishes it at QoS 1, and waits for it to be on disk.
    pub fn post(&self, topic: &str, content: impl AsRef<[u8]>) -> Result<(), Error> {
        pollster::block_on(self.post_async(topic, content))
    }

    /// As [`post`](Self::post). If it is cancelled, the message may have been posted.
    pub async fn post_async(&self, topic: &str, content: impl AsRef<[u8]>) -> Result<(), Error> {
        local::post(&self.engine, topic, content.as_ref()).await
    }

    /// Observes the topic queues from now on.
    pub fn events(&self) -> Result<Events, Error> {
        self.observers.add(&self.engine)
    }

    /// The counters, as they are now. A subscription counts as a client, and so does a publish
    /// while it lasts.
    pub fn stats(&self) -> BrokerStats {
        self.publishers.leave_out_idle(|| self.engine.stats())
    }

    /// Whether the broker can acknowledge messages: it is running, and its storage is not full.
    pub fn is_ready(&self) -> bool {
        self.engine.is_ready()
    }

    /// Resolves if the broker stops serving because its storage failed. [`stop`](Self::stop) then
    /// gives the cause.
    pub async fn failed(&self) {
        self.engine.stopping().await;
    }

    /// Closes the listeners and connections, makes all progress durable, and waits for the threads.
    /// No will is published. HTTP requests under way first get 2 s to finish, and then dead-letter
    /// handlers get 5 s.
    pub fn stop(mut self) -> Result<(), Error> {
        self.stop_threads()
    }

    fn stop_threads(&mut self) -> Result<(), Error> {
        let Some(threads) = self.threads.take() else { return Ok(()) };
        #[cfg(feature = "connectors")]
        self.connectors.begin_stop();
        #[cfg(feature = "http")]
        crate::http::stop(&self.http_ports.lock());
        #[cfg(feature = "connectors")]
        self.connectors.stop();
        threads.stop(&self.engine)
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        if let Err(cause) = self.stop_threads() {
            tracing::error!(%cause, "the broker did not stop cleanly");
        }
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker").finish_non_exhaustive()
    }
}
