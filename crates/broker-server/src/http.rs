//! The HTTP port: posting, the API, metrics, the dashboard and health checks.

mod access;
mod api;
mod body;
mod connection;
mod dashboard;
mod ingest;
mod metrics;
mod permits;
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
use std::time::Duration;

use axum::extract::FromRef;
use broker_connectors::Connectors;
pub(crate) use broker_connectors::envelope::POST_PATHS;
use tokio::time::timeout;
use tracing::debug;

use self::access::Access;
use self::api::Bookmarks;
use self::body::Budget;
use self::permits::Permits;
pub(crate) use self::relay::Backend;
use self::routes::Routes;
use self::site::Site;
use self::token::Token;
pub(crate) use self::token::read_token;
use crate::cluster::Gateway;
use crate::engine::Engine;
use crate::listener::{Address, Admission, Port};
use crate::shutdown::Shutdown;
use crate::tls::{self, Acceptor, TlsFiles};
use crate::{Broker, Error};

/// How long a client may stall: between requests, in its headers or body, or reading a reply.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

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
    /// Connections that may be open at once. A few more may each make one request, but no post.
    pub max_connections: NonZeroUsize,
    /// The same limit, for one IPv4 address or IPv6 /64.
    pub max_connections_per_address: NonZeroUsize,
    /// The memory that bodies over 16 KiB may take together. A single body always fits.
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
    pub(crate) fn check_files(&self) -> Result<(), Error> {
        self.admin_token_file.as_deref().map(read_token).transpose()?;
        self.tls_files()?.map(Acceptor::load).transpose().map(drop)
    }
}

/// A port that is being served.
#[derive(Clone)]
pub(crate) struct HttpPort {
    address: SocketAddr,
    shared: Arc<Shared>,
}

impl HttpPort {
    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Reads the token's file again. After an error the old token stays in force.
    pub(crate) fn reload(&self) -> Result<(), Error> {
        self.shared.access.token.as_ref().map_or(Ok(()), Token::reload)
    }
}

/// Binds `address` at once, and serves HTTP on it until the engine stops.
pub(crate) fn open(
    broker: &Broker,
    address: &Address,
    settings: &HttpSettings,
    shutdown: Shutdown,
    tls: Option<Acceptor>,
) -> Result<HttpPort, Error> {
    let scheme = if tls.is_some() { "https" } else { "http" };
    let shared = Arc::new(Shared::new(broker, address, settings)?);
    let port = Port::bind(address, format!("{scheme}://{address}"))?;
    let opened = HttpPort { address: port.address(), shared: shared.clone() };
    let (url, routes) = (format!("{scheme}://{}", opened.address), Routes::new(shared.clone()));
    port.accept(broker.engine(), url, move |_, socket, peer| {
        let (permit, tls) = (shared.permits.take(peer), tls.clone());
        let (routes, work) = (routes.clone(), shutdown.work());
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
                Ok(stream) => Box::pin(connection::serve(stream, peer, permit, routes, work)).await,
                Err(cause) => debug!(%peer, cause = tls::explain(&cause), "HTTPS handshake failed"),
            }
        }
    });
    Ok(opened)
}

/// What all the requests to one port have in common.
struct Shared {
    engine: Engine,
    connectors: Arc<Connectors>,
    admission: Arc<Admission>,
    /// In a cluster, the route to the leader's engine.
    gateway: Option<Gateway>,
    access: Arc<Access>,
    permits: Arc<Permits>,
    bodies: Arc<Budget>,
    bookmarks: Bookmarks,
}

impl Shared {
    fn is_ready(&self) -> bool {
        self.gateway.as_ref().map_or_else(|| self.engine.is_ready(), Gateway::is_ready)
    }

    fn new(broker: &Broker, address: &Address, settings: &HttpSettings) -> Result<Self, Error> {
        let listen = address.to_string();
        let listen_name = listen.rsplit_once(':').map(|(name, _port)| name.to_owned());
        let site = Site {
            hosts: settings.hosts.iter().cloned().chain(listen_name).collect(),
            is_tls: settings.cert.is_some(),
            is_loopback: address.is_loopback(),
        };
        let token = settings.admin_token_file.as_deref().map(Token::load).transpose()?;
        Ok(Self {
            engine: broker.engine().clone(),
            connectors: broker.connectors.clone(),
            admission: broker.admission().clone(),
            gateway: broker.gateway().cloned(),
            access: Arc::new(Access {
                site,
                token,
                auth: broker.auth().clone(),
                allows_anonymous_posts: settings.allow_anonymous,
                refusals: Default::default(),
            }),
            permits: Permits::new(settings).into(),
            bodies: Budget::new(settings.max_total_body_bytes).into(),
            bookmarks: Bookmarks::default(),
        })
    }
}

/// The routers' state, from which a handler takes the [`Shared`] or only its [`Engine`].
#[derive(Clone)]
struct App(Arc<Shared>);

impl FromRef<App> for Arc<Shared> {
    fn from_ref(app: &App) -> Self {
        app.0.clone()
    }
}

impl FromRef<App> for Engine {
    fn from_ref(app: &App) -> Self {
        app.0.engine.clone()
    }
}
