//! Listening sockets: binding them, accepting from them, and handing connections to workers.

mod admission;
mod descriptors;
mod frontend;
mod gateway;
mod handshake;
mod proxy;
mod settings;
mod socket;
mod unavailable;
mod url;

use std::io;
use std::net::{self, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tracing::{error, info, warn};

pub use self::admission::{Admission, ConnectionLimits};
use self::descriptors::PortKind;
pub use self::descriptors::Reserved;
pub use self::frontend::Frontend;
pub use self::gateway::{ByteStream, Gateway, RelayedClient, Route};
pub use self::settings::ListenerSettings;
pub use self::url::{Address, ListenUrl};
pub use crate::error::ListenError;
use crate::throttle::Throttle;
use crate::workers::Workers;

/// The listen backlog. It is large since a whole fleet reconnects at once after an outage. The kernel
/// lowers it to its own limit.
const BACKLOG: i32 = 65_535;

/// The pause after `accept` fails for lack of descriptors or memory.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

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

    /// The bound address, with the port that the system chose if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Logs the port as `url`, and runs `serve` on a worker for each connection until the workers stop.
    pub fn accept<F>(
        self,
        workers: &Workers,
        url: String,
        serve: impl Fn(Accepted, SocketAddr) -> F + Send + 'static,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        info!(%url, "listening");
        let (spawner, workers) = (workers, workers.clone());
        spawner.spawn(async move {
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
                if PortKind::Any.has_room_for(&socket.0) {
                    workers.spawn(serve(socket, peer));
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
        // The error for missing IPv6 varies by system, so any but `AddrInUse` counts as that.
        if address.ip() != Ipv6Addr::UNSPECIFIED || cause.kind() == io::ErrorKind::AddrInUse {
            return Err(cause);
        }
        let bound = bind((Ipv4Addr::UNSPECIFIED, address.port()).into())?;
        info!(%address, %cause, "IPv6 is not available, so this port takes IPv4 alone");
        Ok(bound)
    })
}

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

/// Turns the IPv4-mapped address that an IPv6 socket reports into the plain IPv4 address.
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
    fn the_dual_stack_wildcard_takes_clients_of_each_kind_that_the_machine_has() {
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
