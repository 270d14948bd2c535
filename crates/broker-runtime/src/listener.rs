//! Listening sockets: binding them, accepting from them, and handing connections to workers.

mod admission;
mod descriptors;
mod gateway;
mod greeting;
mod proxy;
mod settings;
mod socket;
mod url;

use std::io;
use std::net::{self, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tracing::{error, info, warn};

pub use self::admission::{Admission, ConnectionLimits};
pub use self::descriptors::Reserved;
use self::descriptors::Share;
pub use self::gateway::{ByteStream, Gateway, RelayedClient, Route};
use self::greeting::Listener;
pub use self::settings::ListenerSettings;
pub use self::url::{Address, ListenUrl};
use crate::auth::Auth;
use crate::engine::Engine;
pub use crate::error::ListenError;
use crate::throttle::Throttle;
use crate::tls::Acceptor;
use crate::websocket::Origins;

/// A whole fleet reconnects at once after an outage. The kernel lowers this to its own limit.
const BACKLOG: i32 = 65_535;

/// How long to leave a listener alone once accepting has failed for want of a resource.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// All that a broker's MQTT listeners share.
#[derive(Clone)]
pub struct Front {
    /// Its workers run the connections.
    pub engine: Engine,
    /// Decides the logins.
    pub auth: Auth,
    /// Counts the connections.
    pub admission: Arc<Admission>,
    /// In a cluster, it takes the clients in place of the engine.
    pub gateway: Option<Arc<dyn Gateway>>,
}

impl Front {
    /// Binds `url` at once, and serves MQTT on it until the engine stops.
    pub fn listen(
        &self,
        url: &ListenUrl,
        settings: &ListenerSettings,
        tls: Option<Acceptor>,
        origins: Origins,
    ) -> Result<SocketAddr, ListenError> {
        let port = Port::bind(url.address(), url)?;
        let (bound, transport, settings) =
            (port.address(), url.transport().clone(), settings.clone());
        if tls.is_some() {
            self.engine.spawn(self.auth.clone().watch_expiry());
        }
        let front = self.clone();
        let listener = Arc::new(Listener { front, transport, tls, origins, settings });
        port.accept(&self.engine, url.bound_to(bound).to_string(), move |_, socket, peer| {
            greeting::greet(listener.clone(), socket, peer)
        });
        Ok(bound)
    }
}

/// A socket that is bound and listening, and belongs to no runtime yet.
pub struct Port {
    socket: net::TcpListener,
    address: SocketAddr,
}

impl Port {
    /// Binds `address`. An error names the port as `url`.
    pub fn bind(address: &Address, url: impl ToString) -> Result<Self, ListenError> {
        (address.resolve().and_then(|address| or_ipv4(address, Self::bind_exactly)))
            .map_err(|source| ListenError::Bind { url: url.to_string(), source })
    }

    fn bind_exactly(address: SocketAddr) -> io::Result<Self> {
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
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Announces the port as `url`, and runs `serve` on a worker for each connection until the engine stops.
    pub fn accept<F>(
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
            let (mut stopping, reports) = (std::pin::pin!(workers.stopping()), Throttle::default());
            loop {
                let (socket, peer) = tokio::select! {
                    biased;
                    () = &mut stopping => return,
                    connection = next_connection(&listener, &url) => connection,
                };
                if Share::AnyPort.holds(&socket.0) {
                    workers.spawn(serve(workers.clone(), socket, peer));
                } else if let Some(refused) = reports.due() {
                    warn!(%url, refused, "refusing connections: the limit on open files has been reached");
                }
            }
        });
    }
}

/// Binds `address`. `[::]` is every interface, so on a machine without IPv6 it is `0.0.0.0`.
fn or_ipv4<T>(address: SocketAddr, bind: impl Fn(SocketAddr) -> io::Result<T>) -> io::Result<T> {
    bind(address).or_else(|cause| {
        // Systems differ in how they say that they have no IPv6, but not in this.
        if address.ip() != Ipv6Addr::UNSPECIFIED || cause.kind() == io::ErrorKind::AddrInUse {
            return Err(cause);
        }
        let bound = bind((Ipv4Addr::UNSPECIFIED, address.port()).into())?;
        info!(%address, %cause, "IPv6 is not available, so this port takes IPv4 alone");
        Ok(bound)
    })
}

/// Waits for a connection, outlasting any error.
async fn next_connection(listener: &TcpListener, url: &str) -> (Accepted, SocketAddr) {
    let mut reported = false;
    loop {
        match listener.accept().await.and_then(|(stream, peer)| Ok((stream.into_std()?, peer))) {
            Ok((socket, peer)) => return (Accepted(socket), canonical(peer)),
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

/// An IPv4 client of an IPv6 socket gets its IPv4 address back.
fn canonical(peer: SocketAddr) -> SocketAddr {
    SocketAddr::new(peer.ip().to_canonical(), peer.port())
}

/// A connection on its way to the worker that will serve it.
pub struct Accepted(net::TcpStream);

impl Accepted {
    /// Ties the socket to the calling worker's runtime, or logs why it cannot be.
    pub fn register(self, peer: SocketAddr) -> Option<TcpStream> {
        self.0
            .set_nodelay(true)
            .and_then(|()| TcpStream::from_std(self.0))
            .inspect_err(|cause| warn!(%peer, %cause, "cannot serve a connection"))
            .ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gos_wildcard_takes_clients_of_each_kind_that_the_machine_has() {
        let url = "tcp://0.0.0.0:0".parse::<ListenUrl>().unwrap().into_dual_stack();
        let port = Port::bind(url.address(), &url).unwrap();
        let reaches =
            |ip: net::IpAddr| net::TcpStream::connect((ip, port.address().port())).is_ok();
        assert!(reaches(Ipv4Addr::LOCALHOST.into()));
        let has_ipv6 = net::TcpListener::bind("[::1]:0").is_ok();
        assert_eq!(reaches(Ipv6Addr::LOCALHOST.into()), has_ipv6);
    }

    #[test]
    fn only_the_wildcard_falls_back_to_ipv4_and_not_from_a_port_in_use() {
        let bound = |address: &str, failure: io::ErrorKind| {
            let bind = |at: SocketAddr| if at.is_ipv6() { Err(failure.into()) } else { Ok(at) };
            or_ipv4(address.parse().unwrap(), bind).ok().map(|at| at.to_string())
        };
        assert_eq!(bound("[::]:7", io::ErrorKind::Unsupported).unwrap(), "0.0.0.0:7");
        assert_eq!(bound("[::]:7", io::ErrorKind::AddrInUse), None);
        assert_eq!(bound("[::1]:7", io::ErrorKind::Unsupported), None);
    }
}
