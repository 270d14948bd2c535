//! Where the listeners' clients go: to a single broker's engine, or to the leader of a cluster.

use std::net::SocketAddr;
use std::pin::Pin;

use broker_core::access::Login;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::engine::Engine;

/// Chooses where each client goes once its login has been decided.
pub trait Gateway: Send + Sync + 'static {
    /// Where the next client goes. It is called on a worker, and must not block.
    fn route(&self) -> Route;
}

impl Gateway for Engine {
    fn route(&self) -> Route {
        Route::Local(self.clone())
    }
}

/// Where a client goes.
pub enum Route {
    /// To an engine in this process.
    Local(Engine),
    /// To another node. The function spawns a task that carries the client's bytes there.
    Relay(Box<dyn FnOnce(RelayedClient)>),
    /// Nowhere: its CONNECT is answered with "server unavailable".
    Unavailable,
}

/// A client whose login this node has decided, and that another node is to serve.
pub struct RelayedClient {
    /// Its MQTT byte stream, above any TLS and WebSocket.
    pub socket: Box<dyn ByteStream>,
    /// Its address.
    pub peer: SocketAddr,
    /// Who it is, or why it is refused.
    pub login: Login,
    /// What has been read from `socket` already, starting with the CONNECT.
    pub first_bytes: Vec<u8>,
    /// Resolves once the login no longer holds, and the client must be disconnected.
    pub revoked: Pin<Box<dyn Future<Output = ()> + Send>>,
}

/// Any two-way stream of bytes.
pub trait ByteStream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> ByteStream for S {}
