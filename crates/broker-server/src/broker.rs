//! The broker as a library.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use broker_connectors::Connectors;
use broker_core::{BrokerStats, MemoryPersistence, Persistence, Settings};
use broker_runtime::auth::{Auth, AuthSettings, Policy};
use broker_runtime::events::Observers;
use broker_runtime::local::{self, Publishers};
use parking_lot::Mutex;

use crate::bridge::{Bridge, BridgeStatus};
use crate::cluster::Gateway;
use crate::dead_letter::{DeadLetterHandler, DeadLetterQueue};
use crate::engine::{Engine, Leadership, Threads};
use crate::http::HttpPort;
use crate::listener::{Admission, ConnectionLimits, Front, ListenerSettings};
use crate::shutdown::Shutdown;
use crate::tls::{Acceptor, TlsFiles};
use crate::websocket::Origins;
use crate::{Dispatcher, Error, Events, HttpSettings, Message, Subscription, http};

/// How long a stop waits for HTTP requests under way.
const REQUEST_PATIENCE: Duration = Duration::from_secs(2);

/// A running broker.
///
/// It has threads of its own, and needs no async runtime. Publishing and receiving have `_async`
/// twins, which run on any executor. Dropping the broker stops it.
pub struct Broker {
    engine: Engine,
    front: Front,
    /// Of each port with TLS, by its address.
    acceptors: Mutex<Vec<(SocketAddr, Acceptor)>>,
    /// Of each MQTT listener, by its address.
    origins: Mutex<Vec<(SocketAddr, Origins)>>,
    http_ports: Mutex<Vec<HttpPort>>,
    publishers: Publishers,
    pub(crate) connectors: Arc<Connectors>,
    gateway: Option<Gateway>,
    requests: Shutdown,
    observers: Observers,
    threads: Option<Threads>,
}

impl Broker {
    /// Recovers whatever `persistence` holds, and starts to serve, as yet with no listener.
    pub fn start(persistence: impl Persistence, settings: Settings) -> Result<Self, Error> {
        Self::resume(persistence, settings, None)
    }

    /// As [`start`](Self::start), and for the leader of a cluster too.
    pub(crate) fn resume(
        persistence: impl Persistence,
        settings: Settings,
        leadership: Option<Leadership>,
    ) -> Result<Self, Error> {
        let (engine, threads) = Engine::start(persistence, settings, leadership)?;
        let (auth, admission, acceptors, origins, http_ports) = Default::default();
        let (publishers, requests, observers) = Default::default();
        Ok(Self {
            front: Front { engine: engine.clone(), auth, admission, gateway: None },
            connectors: Connectors::new(engine.clone()).into(),
            engine,
            acceptors,
            origins,
            http_ports,
            publishers,
            gateway: None,
            requests,
            observers,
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
        if !self.engine.is_running() {
            return Err(Error::Stopped);
        }
        let url = url.parse()?;
        let tls = settings.tls_files(&url)?.map(Acceptor::load).transpose()?;
        if settings.cert_as_user {
            self.front.auth.expect_certified_users(&self.engine)?;
        }
        let origins = Origins::default();
        origins.set(settings.origins.clone());
        let address = self.front.listen(&url, settings, tls.clone(), origins.clone())?;
        self.origins.lock().push((address, origins));
        self.acceptors.lock().extend(tls.map(|tls| (address, tls)));
        Ok(address)
    }

    /// Reads the files that `settings` names, and applies them at once, to connected clients too.
    /// Those whose login no longer holds are disconnected. After an error, nothing has changed.
    ///
    /// Call it before opening a listener. This process's own publishes and subscriptions are exempt.
    pub fn set_auth(&self, settings: &AuthSettings) -> Result<(), Error> {
        self.front.auth.replace(&self.engine, Policy::load(settings)?)
    }

    /// Disconnects every client that has logged in as `user`. Their sessions stay.
    pub fn disconnect_user(&self, user: &str) -> Result<(), Error> {
        self.front.auth.disconnect(&self.engine, user)
    }

    /// Bounds the MQTT connections that come from now on.
    pub fn set_connection_limits(&self, limits: ConnectionLimits) {
        self.front.admission.set_limits(limits);
    }

    /// Reads the password, ACL, certificate and token files again, and asks an
    /// [`Authorizer`](crate::auth::Authorizer) anew about each client. Clients whose password or
    /// certificate no longer holds are disconnected.
    ///
    /// What a bad file would have replaced stays in force. The others are still read, and the first
    /// error is returned.
    pub fn reload(&self) -> Result<(), Error> {
        let access = self.front.auth.reload(&self.engine).and(self.reload_tokens());
        let outcome =
            self.acceptors.lock().iter().map(|(_, tls)| tls.reload(None)).fold(access, Result::and);
        self.front.auth.review_sources();
        outcome
    }

    /// Serves posting, the API and the health checks on `HOST:PORT`, and returns the bound address.
    pub fn listen_http(&self, address: &str, settings: &HttpSettings) -> Result<SocketAddr, Error> {
        if !self.engine.is_running() {
            return Err(Error::Stopped);
        }
        let tls = settings.tls_files()?.map(Acceptor::load).transpose()?;
        let port =
            http::open(self, &address.parse()?, settings, self.requests.clone(), tls.clone())?;
        let address = port.address();
        self.acceptors.lock().extend(tls.map(|tls| (address, tls)));
        self.http_ports.lock().push(port);
        Ok(address)
    }

    /// Publishes a message, and at QoS 1 and 2 waits for its acknowledgement, which means what it
    /// does to any client. Calls from several threads share their syncs.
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

    /// Starts a dispatcher, from its checkpoints if it has run before, and waits for that to be on
    /// disk. Its dead-letter queues must have been added.
    ///
    /// From then on its messages are kept for it, even in runs that do not add it, until it is
    /// dropped through the API.
    pub fn add_dispatcher(&self, dispatcher: &Dispatcher) -> Result<(), Error> {
        self.connectors.add_dispatcher(dispatcher)
    }

    /// Stops a dispatcher, and returns whether it was running. Its requests under way get 2 s to
    /// finish. Its messages are still kept for it, and it may be added again with other settings.
    pub fn remove_dispatcher(&self, name: &str) -> bool {
        self.connectors.remove_dispatcher(name)
    }

    /// Starts a bridge, from its backlog if it has run before, and waits for its subscriptions to be
    /// on disk. Its dead-letter queues must have been added.
    ///
    /// From then on its messages are kept for it, even in runs that do not add it, until its session
    /// is dropped.
    pub fn add_bridge(&self, bridge: &Bridge) -> Result<(), Error> {
        bridge.check().map_err(|reason| Error::invalid_bridge(&bridge.name, reason))?;
        self.connectors.add_bridge(bridge)
    }

    /// Stops a bridge, if it is running. Its messages are still kept for it, and it may be added
    /// again with other settings.
    pub fn remove_bridge(&self, name: &str) {
        self.connectors.remove_bridge(name);
    }

    /// Every bridge, by name, with those of earlier runs that still collect messages.
    pub fn bridges(&self) -> Result<Vec<BridgeStatus>, Error> {
        self.connectors.bridges()
    }

    /// Starts a dead-letter queue, with any letters that earlier runs left under its name.
    pub fn add_dead_letter_queue(
        &self,
        name: &str,
        queue: impl DeadLetterQueue,
        handler: impl DeadLetterHandler,
    ) -> Result<(), Error> {
        self.connectors.add_dead_letter_queue(name, queue, handler)
    }

    /// Stops a dead-letter queue as [`stop`](Self::stop) would, and returns whether it was running.
    /// Its letters wait for a queue of that name to be added.
    pub fn remove_dead_letter_queue(&self, name: &str) -> bool {
        self.connectors.remove_dead_letter_queue(name)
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

    /// One that keeps nothing, and whose ports lead to `gateway`.
    pub(crate) fn fronting(gateway: Gateway, settings: Settings) -> Result<Self, Error> {
        let mut broker = Self::start(MemoryPersistence::new(), settings)?;
        broker.front.gateway = Some(Arc::new(gateway.clone()));
        broker.gateway = Some(gateway);
        Ok(broker)
    }

    pub(crate) fn gateway(&self) -> Option<&Gateway> {
        self.gateway.as_ref()
    }

    pub(crate) fn http_port(&self) -> Option<HttpPort> {
        self.http_ports.lock().first().cloned()
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.engine
    }

    pub(crate) fn auth(&self) -> &Auth {
        &self.front.auth
    }

    pub(crate) fn admission(&self) -> &Arc<Admission> {
        &self.front.admission
    }

    /// Gives the port on `address`, if it has TLS, other files, or with none reads its own again.
    pub(crate) fn reload_tls(
        &self,
        address: SocketAddr,
        files: Option<TlsFiles>,
    ) -> Result<(), Error> {
        self.acceptor(address).map_or(Ok(()), |tls| tls.reload(files))
    }

    pub(crate) fn acceptor(&self, address: SocketAddr) -> Option<Acceptor> {
        self.acceptors.lock().iter().find(|(own, _)| *own == address).map(|(_, tls)| tls.clone())
    }

    pub(crate) fn origins(&self, address: SocketAddr) -> Option<Origins> {
        self.origins.lock().iter().find(|(at, _)| *at == address).map(|(_, list)| list.clone())
    }

    pub(crate) fn reload_tokens(&self) -> Result<(), Error> {
        self.http_ports.lock().iter().map(HttpPort::reload).fold(Ok(()), Result::and)
    }

    fn stop_threads(&mut self) -> Result<(), Error> {
        let Some(threads) = self.threads.take() else { return Ok(()) };
        self.connectors.begin_stop();
        self.requests.finish(REQUEST_PATIENCE);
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
