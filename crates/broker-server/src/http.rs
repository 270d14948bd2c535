//! The HTTP port: posting, the API, metrics, the dashboard and health checks.

mod access;
pub(crate) mod api;
mod body;
mod connection;
mod dashboard;
mod ingest;
mod metrics;
mod permits;
#[cfg(feature = "cluster")]
mod relay;
mod reply;
mod routes;
mod site;
#[cfg(test)]
mod tests;
mod token;

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::FromRef;
use broker_connectors::Connectors;
pub(crate) use broker_connectors::envelope::POST_PATHS;
use broker_runtime::engine::Engine;
use broker_runtime::listener::{Address, Admission, Frontend, Port};
use broker_runtime::shutdown::Shutdown;
use broker_runtime::tls::{self, Acceptor, TlsFiles};
use tokio::time::timeout;
use tracing::debug;

use self::access::Access;
use self::api::Bookmarks;
use self::body::Budget;
use self::permits::Permits;
#[cfg(feature = "cluster")]
pub(crate) use self::relay::{Backend, Gateway};
use self::routes::Routes;
use self::site::Site;
use self::token::Token;
#[cfg(feature = "cli")]
pub(crate) use self::token::read_token;
use crate::Error;

/// How long a client may stall: between requests, in its headers or body, or reading a reply.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a stop waits for the requests under way.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// What an HTTP port allows. Start from the default and change fields.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct HttpSettings {
    /// Opens posting, and only posting, to anybody, as mmmq does.
    pub allow_anonymous: bool,
    /// A file with the token that opens the API, the metrics and the dashboard. Without one they
    /// answer this machine alone.
    pub admin_token_file: Option<PathBuf>,
    /// The names by which browsers may reach the port, beside addresses and `localhost`.
    pub hosts: Vec<String>,
    /// A PEM file with the certificate chain. With `key`, it makes the port HTTPS.
    pub cert: Option<PathBuf>,
    /// A PEM file with the certificate's private key.
    pub key: Option<PathBuf>,
    /// The most open connections. A few extra ones are allowed one request each, but not a post.
    pub max_connections: NonZeroUsize,
    /// The same limit, for one IPv4 address or IPv6 /64.
    pub max_connections_per_address: NonZeroUsize,
    /// The memory that bodies over 16 KiB may take together. A body on its own may exceed it.
    pub max_total_body_bytes: usize,
}

impl Default for HttpSettings {
    fn default() -> Self {
        Self {
            allow_anonymous: false,
            admin_token_file: None,
            hosts: Vec::new(),
            cert: None,
            key: None,
            max_connections: const { NonZeroUsize::new(4096).unwrap() },
            max_connections_per_address: const { NonZeroUsize::new(1024).unwrap() },
            max_total_body_bytes: ((broker_core::Settings::usable_memory_bytes() >> 20) / 12)
                .clamp(1, 256)
                << 20,
        }
    }
}

impl HttpSettings {
    pub(crate) fn tls_files(&self) -> Result<Option<TlsFiles>, Error> {
        match (&self.cert, &self.key) {
            (Some(cert), Some(key)) => {
                Ok(Some(TlsFiles { cert: cert.clone(), key: key.clone(), ..TlsFiles::default() }))
            }
            (Some(cert), None) => Err(Error::file(cert, "[http] has this cert, and no key")),
            (None, Some(key)) => Err(Error::file(key, "[http] has this key, and no cert")),
            (None, None) => Ok(None),
        }
    }

    /// Reads every file, as opening the port would.
    #[cfg(feature = "cli")]
    pub(crate) fn check_files(&self) -> Result<(), Error> {
        self.admin_token_file.as_deref().map(read_token).transpose()?;
        self.tls_files()?.map(Acceptor::load).transpose().map(drop)
    }
}

#[derive(Clone)]
pub(crate) struct HttpPort {
    address: SocketAddr,
    state: Arc<PortState>,
    tls: Option<Acceptor>,
    requests: Shutdown,
}

impl HttpPort {
    pub(crate) fn for_broker(
        frontend: &Frontend,
        engine: &Engine,
        connectors: &Arc<Connectors>,
        address: &Address,
        settings: &HttpSettings,
    ) -> Result<Self, Error> {
        let port = PortState::new(frontend, address, settings)?;
        let target = Target::Broker(Shared::new(port.clone(), engine, connectors));
        Self::open(frontend, Endpoint { port, target }, address, settings)
    }

    /// Binds `address` at once, and serves HTTP on it until the frontend's workers stop.
    fn open(
        frontend: &Frontend,
        endpoint: Endpoint,
        address: &Address,
        settings: &HttpSettings,
    ) -> Result<Self, Error> {
        frontend.workers().check_running()?;
        let tls = settings.tls_files()?.map(Acceptor::load).transpose()?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        let port = Port::bind(address, format!("{scheme}://{address}"))?;
        let (address, state, requests) =
            (port.address(), endpoint.port.clone(), Shutdown::default());
        let (opened, routes) = (Self { address, state, tls, requests }, Routes::new(endpoint));
        let Self { state, tls, requests, .. } = opened.clone();
        port.accept(frontend.workers(), format!("{scheme}://{address}"), move |socket, peer| {
            let (permit, tls) = (state.permits.take(peer), tls.clone());
            let (routes, work) = (routes.clone(), requests.work());
            async move {
                let Some(permit) = permit else { return };
                let Some(stream) = socket.register(peer) else { return };
                let Some(tls) = tls else {
                    return connection::serve(stream, peer, permit, routes, work).await;
                };
                let limit = permit.header_timeout();
                let handshake = tokio::select! {
                    handshake = Box::pin(timeout(limit, tls.accept(stream))) => handshake,
                    () = work.ending() => return,
                };
                match handshake.unwrap_or_else(|late| Err(late.into())) {
                    Ok(stream) => {
                        Box::pin(connection::serve(stream, peer, permit, routes, work)).await
                    }
                    Err(cause) => {
                        debug!(%peer, cause = tls::explain(&cause), "HTTPS handshake failed")
                    }
                }
            }
        });
        Ok(opened)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Reads the token and the TLS files again. If a file is bad, its old contents stay in force.
    pub(crate) fn reload(&self) -> Result<(), Error> {
        self.reload_token().and(self.reload_tls(None))
    }

    pub(crate) fn reload_token(&self) -> Result<(), Error> {
        self.state.access.token.as_ref().map_or(Ok(()), Token::reload)
    }

    /// If the port has TLS, reads `files`, or with `None` its own files again.
    pub(crate) fn reload_tls(&self, files: Option<TlsFiles>) -> Result<(), Error> {
        self.tls.as_ref().map_or(Ok(()), |tls| tls.reload(files))
    }
}

/// Closes the idle connections of `ports`, and gives their requests under way time to finish.
pub(crate) fn stop(ports: &[HttpPort]) {
    let deadline = Instant::now() + STOP_TIMEOUT;
    ports.iter().for_each(|port| port.requests.begin());
    for port in ports {
        port.requests.finish(deadline.saturating_duration_since(Instant::now()));
    }
}

/// The rules, limits and counters of one port.
struct PortState {
    admission: Arc<Admission>,
    access: Access,
    permits: Arc<Permits>,
    bodies: Arc<Budget>,
}

impl PortState {
    fn new(
        frontend: &Frontend,
        address: &Address,
        settings: &HttpSettings,
    ) -> Result<Arc<Self>, Error> {
        let listen = address.to_string();
        let listen_name = listen.rsplit_once(':').map(|(name, _port)| name.to_owned());
        let site = Site {
            hosts: settings.hosts.iter().cloned().chain(listen_name).collect(),
            is_tls: settings.cert.is_some(),
            is_loopback: address.is_loopback(),
        };
        let token = settings.admin_token_file.as_deref().map(Token::load).transpose()?;
        Ok(Arc::new(Self {
            admission: frontend.admission().clone(),
            access: Access {
                site,
                token,
                auth: frontend.auth().clone(),
                allows_anonymous_posts: settings.allow_anonymous,
                refusals: Default::default(),
            },
            permits: Permits::new(settings).into(),
            bodies: Budget::new(settings.max_total_body_bytes).into(),
        }))
    }
}

/// The state of the routes that every process answers itself, even a node that has no leader.
#[derive(Clone)]
struct Endpoint {
    port: Arc<PortState>,
    target: Target,
}

/// Where a port sends the requests that need the broker's state.
#[derive(Clone)]
enum Target {
    Broker(Arc<Shared>),
    #[cfg(feature = "cluster")]
    Cluster(Gateway),
}

impl Target {
    /// Whether messages can be acknowledged.
    fn is_ready(&self) -> bool {
        match self {
            Self::Broker(shared) => shared.engine.is_ready(),
            #[cfg(feature = "cluster")]
            Self::Cluster(gateway) => gateway.is_ready(),
        }
    }

    /// Whether clients can connect.
    fn is_serving(&self) -> bool {
        match self {
            Self::Broker(shared) => shared.engine.is_running(),
            #[cfg(feature = "cluster")]
            Self::Cluster(gateway) => gateway.route().is_some(),
        }
    }

    /// The broker, if it runs in this process.
    fn local(&self) -> Option<Arc<Shared>> {
        match self {
            Self::Broker(shared) => Some(shared.clone()),
            #[cfg(feature = "cluster")]
            Self::Cluster(gateway) => gateway.local().map(|leader| leader.http.shared),
        }
    }
}

/// A running broker, as the requests to one port see it.
struct Shared {
    port: Arc<PortState>,
    engine: Engine,
    connectors: Arc<Connectors>,
    bookmarks: Bookmarks,
}

impl Shared {
    fn new(port: Arc<PortState>, engine: &Engine, connectors: &Arc<Connectors>) -> Arc<Self> {
        let (engine, connectors) = (engine.clone(), connectors.clone());
        Arc::new(Self { port, engine, connectors, bookmarks: Bookmarks::default() })
    }
}

/// The state of the routes that need the broker. A handler takes all of it, or a part.
#[derive(Clone)]
struct App(Arc<Shared>);

impl FromRef<App> for Engine {
    fn from_ref(app: &App) -> Self {
        app.0.engine.clone()
    }
}

impl FromRef<App> for Arc<PortState> {
    fn from_ref(app: &App) -> Self {
        app.0.port.clone()
    }
}

impl FromRef<Endpoint> for Arc<PortState> {
    fn from_ref(endpoint: &Endpoint) -> Self {
        endpoint.port.clone()
    }
}
