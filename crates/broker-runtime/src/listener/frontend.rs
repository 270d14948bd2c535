//! The MQTT ports of a process, with the limits and logins that they share.

use std::net::SocketAddr;
use std::sync::Arc;

use broker_core::Settings;
use parking_lot::Mutex;

use super::handshake::{self, Listener, Shared};
use super::{Admission, ConnectionLimits, Gateway, ListenUrl, ListenerSettings, Port};
use crate::Error;
use crate::auth::Auth;
use crate::engine::Engine;
use crate::origin::Origins;
use crate::tls::Acceptor;
use crate::workers::Workers;

/// Accepts MQTT clients, decides their logins, and passes them to a [`Gateway`].
///
/// It keeps no sessions or messages, so on a node of a cluster it outlasts each leader's engine.
pub struct Frontend {
    workers: Workers,
    shared: Arc<Shared>,
    listeners: Mutex<Vec<(SocketAddr, Arc<Listener>)>>,
}

impl Frontend {
    /// A frontend with no port yet, whose connections run on `workers`. [`Auth::enforce_on`] must be
    /// given each engine that `gateway` leads to.
    pub fn new(workers: Workers, settings: &Settings, gateway: impl Gateway) -> Self {
        let shared = Shared {
            auth: Auth::default(),
            admission: Arc::default(),
            gateway: Box::new(gateway),
            connect_timeout: settings.connect_timeout,
            max_packet_bytes: settings.max_packet_bytes,
            #[cfg(feature = "compression")]
            trunk_memory: mqtt_trunk::Memory::new(settings.max_total_pending_bytes / 2),
        };
        Self { workers, shared: Arc::new(shared), listeners: Mutex::default() }
    }

    /// The frontend of a single broker, which shares the workers of `engine`.
    pub fn for_engine(engine: &Engine) -> Self {
        let frontend = Self::new(engine.workers().clone(), engine.settings(), engine.clone());
        // It fails only if the engine has stopped, which every later call then reports.
        let _ = frontend.auth().enforce_on(Some(engine.clone()));
        frontend
    }

    /// The workers that its connections run on.
    pub fn workers(&self) -> &Workers {
        &self.workers
    }

    /// The access rules.
    pub fn auth(&self) -> &Auth {
        &self.shared.auth
    }

    /// The counts of connections.
    pub fn admission(&self) -> &Arc<Admission> {
        &self.shared.admission
    }

    /// Sets the limits for new connections. Open ones are not affected.
    pub fn set_connection_limits(&self, limits: ConnectionLimits) {
        self.shared.admission.set_limits(limits);
    }

    /// Binds `url` at once, serves MQTT on it until the workers stop, and returns the bound address.
    pub fn listen(
        &self,
        url: &ListenUrl,
        settings: &ListenerSettings,
    ) -> Result<SocketAddr, Error> {
        self.workers.check_running()?;
        let tls = settings.tls_files(url)?.map(Acceptor::load).transpose()?;
        if settings.cert_as_user {
            self.auth().expect_certified_users();
        }
        let port = Port::bind(url.address(), url)?;
        if tls.is_some() {
            self.workers.spawn(self.auth().clone().watch_expiry());
        }
        let (address, origins) = (port.address(), Origins::default());
        origins.set(settings.origins.clone());
        let (shared, url, settings) =
            (self.shared.clone(), url.bound_to(address), settings.clone());
        let listener = Arc::new(Listener { shared, url, tls, origins, settings });
        self.listeners.lock().push((address, listener.clone()));
        port.accept(&self.workers, listener.url.to_string(), move |socket, peer| {
            handshake::start(listener.clone(), socket, peer)
        });
        Ok(address)
    }

    /// Reads the password, ACL and certificate files again, and disconnects the clients that they
    /// no longer admit. After a bad file the others are still read, and the first error is returned.
    pub fn reload(&self) -> Result<(), Error> {
        let (auth, listeners) = (self.auth().reload(), self.listeners.lock().clone());
        let acceptors = listeners.iter().filter_map(|(_, listener)| listener.tls.as_ref());
        let outcome = acceptors.map(|tls| tls.reload(None)).fold(auth, Result::and);
        self.auth().review_sources();
        outcome
    }

    /// Gives the listener on `address` the origins and TLS files of `new`, or with `None` reads its
    /// own files again. Call [`Auth::review_sources`] afterwards, to apply that to its clients.
    pub fn reload_listener(
        &self,
        address: SocketAddr,
        new: Option<&ListenerSettings>,
    ) -> Result<(), Error> {
        let Some(listener) = self.listener(address) else { return Ok(()) };
        if let Some(new) = new {
            listener.origins.set(new.origins.clone());
        }
        let files = new.and_then(|new| new.tls_files(&listener.url).ok()?);
        listener.tls.as_ref().map_or(Ok(()), |tls| tls.reload(files))
    }

    /// Names a setting that protects the listener on `address` now, and that `new` lacks.
    pub fn protection_dropped_by(
        &self,
        address: SocketAddr,
        new: &ListenerSettings,
    ) -> Option<&'static str> {
        let listener = self.listener(address)?;
        if listener.origins.is_set() && new.origins.is_none() {
            return Some("origins");
        }
        listener.tls.as_ref()?.protection_dropped_by(&new.tls_files(&listener.url).ok()??)
    }

    fn listener(&self, address: SocketAddr) -> Option<Arc<Listener>> {
        let listeners = self.listeners.lock();
        listeners.iter().find(|(bound, _)| *bound == address).map(|(_, found)| found.clone())
    }
}
