//! Listening sockets: binding them, accepting from them, and handing connections to workers.

mod url;

use std::io;
use std::net::{self, SocketAddr};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tracing::{error, info, warn};

pub(crate) use self::url::Address;
pub(crate) use self::url::ListenUrl;
use self::url::Transport;
use crate::engine::Engine;
use crate::websocket;

/// A whole fleet reconnects at once after an outage. The kernel lowers this to its own limit.
const BACKLOG: i32 = 65_535;

/// How long to leave a listener alone once accepting has failed for want of a resource.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Why a listener could not be opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ListenError {
    /// The text does not say where to listen.
    #[error("cannot listen on {url:?}: {reason}")]
    #[non_exhaustive]
    Invalid {
        /// The text as it was given.
        url: String,
        /// What is wrong with it.
        reason: &'static str,
    },
    /// The host is unknown, or the system refused the address.
    #[error("cannot listen on {url}")]
    #[non_exhaustive]
    Bind {
        /// The listener's URL.
        url: String,
        /// The system's reason.
        source: io::Error,
    },
}

/// Binds `url` at once, and serves MQTT on it until the engine stops.
pub(crate) fn listen(engine: &Engine, url: &ListenUrl) -> Result<SocketAddr, ListenError> {
    let port = Port::bind(url.address())
        .map_err(|source| ListenError::Bind { url: url.to_string(), source })?;
    let bound = port.address();
    let name = url.bound_to(bound).to_string();
    match url.transport().clone() {
        Transport::Tcp => port.accept(engine, name, serve_tcp),
        Transport::WebSocket { path } => port.accept(engine, name, move |engine, socket, peer| {
            serve_websocket(engine, socket, peer, path.clone())
        }),
    }
    Ok(bound)
}

/// An idle connection costs this future and its socket, so nothing else may be held across the await.
async fn serve_tcp(engine: Engine, socket: Accepted, peer: SocketAddr) {
    let Some(stream) = socket.register(peer) else { return };
    engine.serve(stream, peer).await;
}

async fn serve_websocket(engine: Engine, socket: Accepted, peer: SocketAddr, path: Option<String>) {
    let Some(stream) = socket.register(peer) else { return };
    // Boxed, so that the handshake's state is freed when it ends rather than with the task.
    let stream =
        match Box::pin(websocket::accept(stream, path, engine.settings().connect_timeout)).await {
            Ok(stream) => stream,
            Err(cause) => return warn!(%peer, %cause, "WebSocket handshake failed"),
        };
    engine.serve(stream, peer).await;
}

/// A socket that is bound and listening, and belongs to no runtime yet.
pub(crate) struct Port {
    socket: net::TcpListener,
    address: SocketAddr,
}

impl Port {
    pub(crate) fn bind(address: &Address) -> io::Result<Self> {
        let address = address.resolve()?;
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        // A restart must not wait for the last run's connections to leave TIME_WAIT.
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            // `[::]` takes IPv4 clients too, whatever the system's default.
            socket.set_only_v6(false)?;
        }
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let socket = net::TcpListener::from(socket);
        Ok(Self { address: socket.local_addr()?, socket })
    }

    /// The address with its real port.
    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Announces the port as `url`, and runs `serve` on a worker for each connection until the engine stops.
    pub(crate) fn accept<F>(
        self,
        engine: &Engine,
        url: String,
        serve: impl Fn(Engine, Accepted, SocketAddr) -> F + Send + 'static,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        info!(%url, "listening");
        let workers = engine.clone();
        engine.spawn(async move {
            let listener = match TcpListener::from_std(self.socket) {
                Ok(listener) => listener,
                Err(cause) => return error!(%url, %cause, "cannot accept connections"),
            };
            let mut stopping = std::pin::pin!(workers.stopping());
            loop {
                let (socket, peer) = tokio::select! {
                    biased;
                    () = &mut stopping => return,
                    connection = next_connection(&listener, &url) => connection,
                };
                workers.spawn(serve(workers.clone(), socket, peer));
            }
        });
    }
}

/// Waits for a connection, outlasting any error.
async fn next_connection(listener: &TcpListener, url: &str) -> (Accepted, SocketAddr) {
    let mut reported = false;
    loop {
        match listener.accept().await.and_then(|(stream, peer)| Ok((stream.into_std()?, peer))) {
            Ok((socket, peer)) => {
                return (Accepted(socket), SocketAddr::new(peer.ip().to_canonical(), peer.port()));
            }
            // The client gave up while it waited in the backlog.
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
            // Out of descriptors or memory. The listener stays readable, so trying at once would spin.
            Err(cause) => {
                if !std::mem::replace(&mut reported, true) {
                    warn!(%url, %cause, "cannot accept connections for now");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// A connection on its way to the worker that will serve it.
pub(crate) struct Accepted(net::TcpStream);

impl Accepted {
    /// Ties the socket to the calling worker's runtime, or logs why it cannot be.
    pub(crate) fn register(self, peer: SocketAddr) -> Option<TcpStream> {
        self.0
            .set_nodelay(true)
            .and_then(|()| TcpStream::from_std(self.0))
            .inspect_err(|cause| warn!(%peer, %cause, "cannot serve a connection"))
            .ok()
    }
}

#[cfg(test)]
mod tests {
    use broker_core::{MemoryPersistence, Settings};

    use super::*;
    use crate::Broker;

    #[tokio::test]
    async fn a_tcp_task_holds_little_more_than_its_connection() {
        let broker = Broker::start(MemoryPersistence::new(), Settings::default()).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let peer = listener.local_addr().unwrap();
        let connect = || Accepted(net::TcpStream::connect(peer).unwrap());

        let task = serve_tcp(broker.engine().clone(), connect(), peer);
        let connection = broker.engine().serve(TcpStream::connect(peer).await.unwrap(), peer);

        let (task, connection) = (size_of_val(&task), size_of_val(&connection));
        assert!(task <= connection + 96, "{task} bytes of task for {connection} of connection");
    }
}
