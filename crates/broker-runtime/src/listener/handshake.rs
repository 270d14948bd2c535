//! The handshake: every step from accept to the core, namely the PROXY header, TLS, WebSocket, CONNECT
//! and the login. None of it takes the core's lock, and no session is touched before it is over.
//!
//! A handshake is a task of its own, so that an idle connection pays for none of its state.

#[cfg(feature = "compression")]
mod trunk;

use std::future::{self, Future};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use broker_core::Inbound;
use broker_core::access::{Login, Refusal};
use mqtt_codec::{Connect, Packet, Version};
use tokio::io::ReadBuf;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{debug, warn};

use super::admission::{Limit, Permit};
use super::descriptors::PortKind;
use super::socket::ClientSocket;
use super::{
    Accepted, Admission, ByteStream, Gateway, ListenUrl, ListenerSettings, RelayedClient, Route,
    canonical, proxy, unavailable,
};
use crate::auth::{Auth, Claim, Credentials, Source};
use crate::framing::{Framed, Transport};
use crate::origin::Origins;
use crate::tls::{self, Acceptor};

const READ_BYTES: usize = 4096;

/// After a login has waited this long, it is cancelled if its client disconnects.
const LONG_WAIT: Duration = Duration::from_secs(1);
/// The most that is read past a CONNECT to find out whether its client has left.
const READ_AHEAD_BYTES: usize = 8 << 10;

/// What all the listeners of a [`Frontend`](super::Frontend) share.
pub(super) struct Shared {
    pub(super) auth: Auth,
    pub(super) admission: Arc<Admission>,
    pub(super) gateway: Box<dyn Gateway>,
    pub(super) connect_timeout: Duration,
    pub(super) max_packet_bytes: usize,
    #[cfg(feature = "compression")]
    pub(super) trunk_memory: mqtt_trunk::Memory,
}

/// One MQTT port.
pub(super) struct Listener {
    pub(super) shared: Arc<Shared>,
    pub(super) url: ListenUrl,
    pub(super) tls: Option<Acceptor>,
    pub(super) origins: Origins,
    pub(super) settings: ListenerSettings,
}

struct Handshake {
    listener: Arc<Listener>,
    source: Source,
    deadline: Instant,
}

enum Failure {
    Limit(Limit),
    Step(&'static str, io::Error),
}

/// Returns the task for one connection's handshake. A socket past a limit is closed before this
/// returns, and so before the next is accepted.
pub(super) fn start(
    listener: Arc<Listener>,
    socket: Accepted,
    peer: SocketAddr,
) -> impl Future<Output = ()> {
    let Shared { admission, connect_timeout, .. } = &*listener.shared;
    let permit = if PortKind::Mqtt.has_room_for(&socket.0) {
        admission.permit()
    } else {
        Err(Limit::OpenFiles)
    };
    let admitted =
        permit.map(|permit| (permit, socket)).map_err(|limit| admission.report(limit, peer));
    let deadline = Instant::now() + *connect_timeout;
    let mut handshake = Handshake { listener, source: Source::of(peer), deadline };
    async move {
        if let Ok((permit, socket)) = admitted
            && let Err(failure) = handshake.run(permit, socket).await
        {
            handshake.report(failure);
        }
    }
}

impl Handshake {
    async fn run(&mut self, permit: Permit, socket: Accepted) -> Result<(), Failure> {
        let read_budget = self.listener.shared.admission.read_budget();
        let Some(stream) = socket.register(self.source.peer) else { return Ok(()) };
        let mut socket = ClientSocket { permit, stream, read_budget: Arc::downgrade(&read_budget) };

        if self.listener.settings.proxy_protocol {
            let client = self.step("PROXY header", Box::pin(proxy::read(&mut socket))).await?;
            // The client is local only if both the proxy and the address in its header are.
            let client = client.map(canonical);
            self.source.is_this_machine &= client.is_some_and(|client| client.ip().is_loopback());
            self.source.peer = client.unwrap_or(self.source.peer);
        }
        socket.permit.assign(self.source.peer.ip()).map_err(Failure::Limit)?;
        #[cfg(feature = "tls")]
        if let Some(acceptor) = self.listener.tls.clone() {
            // Boxed, so that a fleet of plain connections does not pay for TLS's state.
            return Box::pin(self.secure(acceptor, socket)).await;
        }
        self.upgrade(socket).await
    }

    #[cfg(feature = "tls")]
    async fn secure(&mut self, acceptor: Acceptor, socket: ClientSocket) -> Result<(), Failure> {
        let handshake = Box::pin(acceptor.accept_client(socket));
        let (stream, client) = self.step("TLS handshake", handshake).await?;
        self.source.tls = Some(Arc::new(client));
        self.upgrade(Box::new(stream)).await
    }

    async fn upgrade(&mut self, stream: impl Transport) -> Result<(), Failure> {
        #[cfg(feature = "websocket")]
        if self.listener.url.is_websocket() {
            return Box::pin(self.log_in_over_websocket(stream)).await;
        }
        self.log_in(stream).await
    }

    #[cfg(feature = "websocket")]
    async fn log_in_over_websocket(&mut self, stream: impl Transport) -> Result<(), Failure> {
        use crate::origin::{self, Listing};

        let (mut source, path) = (self.source.clone(), self.listener.url.path().map(String::from));
        let admit = |headers: &http::HeaderMap| {
            source.is_this_machine &= origin::is_direct(headers);
            let (is_local, is_tls) = (source.is_this_machine, source.tls.is_some());
            source.page = self.listener.origins.page(headers, is_local, is_tls).map(Arc::new);
            match &source.page {
                Some(page) if page.listing() == Listing::Excluded => Err(page.exclusion()),
                _ => Ok(()),
            }
        };
        let handshake = Box::pin(crate::websocket::accept(stream, path, admit));
        let stream = self.step("WebSocket handshake", handshake).await?;
        self.source = source;
        self.log_in(stream).await
    }

    async fn log_in(&self, mut stream: impl Transport) -> Result<(), Failure> {
        let mut bytes = Vec::new();
        let connect = self.step("wait for CONNECT", self.read_connect(&mut stream, &mut bytes));
        let Some((claim, length)) = connect.await? else {
            // It sent no valid CONNECT. The core logs what is wrong, and tells the client if it can.
            self.hand_over(stream, Login::Refused(Refusal::NotAuthorized), bytes);
            return Ok(());
        };
        let (claim, auth) = (self.certified().unwrap_or(claim), &self.listener.shared.auth);
        loop {
            let mut decision = tokio::select! {
                biased;
                decision = auth.decide(&claim, &self.source) => decision,
                () = abandoned(&mut stream, &mut bytes, length) => {
                    let admission = &self.listener.shared.admission;
                    admission.report_abandoned(self.source.peer, client_id(&bytes));
                    return Ok(());
                }
            };
            if decision.forbids(client_id(&bytes)) {
                let peer = self.source.peer;
                warn!(%peer, "bind_client_ids keeps this client id for another user");
                decision.refuse();
            }
            if let Some((login, _rules_guard)) = auth.confirm(decision) {
                self.hand_over(stream, login, bytes);
                return Ok(());
            }
        }
    }

    /// Returns the CONNECT's claimed identity and length, or `None` for any other input.
    async fn read_connect(
        &self,
        stream: &mut impl Transport,
        bytes: &mut Vec<u8>,
    ) -> io::Result<Option<(Claim, usize)>> {
        let limit = self.listener.shared.max_packet_bytes.min(Inbound::MAX_CONNECT_BYTES);
        loop {
            read_more(stream, bytes).await?;
            match Packet::decode(bytes, Version::V3_1_1, limit) {
                Ok(None) => {}
                Ok(Some((Packet::Connect(connect), length))) => {
                    return Ok(Some((claim_of(&connect, self.source.peer), length)));
                }
                Ok(Some(_)) | Err(_) => return Ok(None),
            }
        }
    }

    /// Passes a client on once its login is decided. It stays on this worker, whose runtime its
    /// socket is tied to. A bridge's offers are accepted only if it has logged in.
    fn hand_over<T: Transport>(&self, stream: T, login: Login, first_bytes: Vec<u8>) {
        #[cfg(feature = "compression")]
        let Err(stream) = self.accept_trunk(stream, &login, &first_bytes) else { return };
        #[cfg(feature = "compression")]
        let stream = match login {
            Login::Refused(_) => stream,
            _ => match mqtt_client::Compressed::accept(stream, &first_bytes) {
                Ok(compressed) => return self.serve(Box::new(compressed), login, first_bytes),
                Err(stream) => stream,
            },
        };
        if T::IS_FRAMED {
            self.serve(Framed::new(stream), login, first_bytes);
        } else {
            self.serve(stream, login, first_bytes);
        }
    }

    fn serve(&self, stream: impl ByteStream, login: Login, first_bytes: Vec<u8>) {
        let (Shared { auth, gateway, .. }, source) = (&*self.listener.shared, self.source.clone());
        match gateway.route() {
            Route::Local(engine) => {
                auth.serve(&engine, stream, source, login, first_bytes, |_| false)
            }
            Route::Relay(relay) => {
                let (socket, peer) = (Box::new(stream), source.peer);
                let revoked = Box::pin(auth.revocation(source, login.clone()));
                relay(RelayedClient { socket, peer, login, first_bytes, revoked });
            }
            Route::Unavailable => drop(tokio::spawn(unavailable::refuse(stream, first_bytes))),
        }
    }

    /// The identity in the client's certificate, if `cert_as_user` makes it replace the CONNECT's.
    fn certified(&self) -> Option<Claim> {
        let tls = self.source.tls.as_ref().filter(|tls| tls.has_certificate())?;
        if !self.listener.settings.cert_as_user || self.source.is_other_site() {
            return None;
        }
        Some(tls.common_name().map_or_else(
            || {
                warn!(peer = %self.source.peer, "the client's certificate has no common name");
                Claim::Nameless
            },
            Claim::Certified,
        ))
    }

    fn report(&self, failure: Failure) {
        let (admission, peer) = (&self.listener.shared.admission, self.source.peer);
        match failure {
            Failure::Limit(limit) => admission.report(limit, peer),
            Failure::Step(step, cause) => match cause.kind() {
                ErrorKind::QuotaExceeded => admission.report(Limit::HandshakeBytes, peer),
                // Health checks and port scans do this, so it is not worth a warning.
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                    debug!(%peer, "the client left during the {step}");
                }
                _ => warn!(%peer, cause = %tls::explain(&cause), "{step} failed"),
            },
        }
    }

    /// Runs one step of the handshake. All the steps together get one `connect_timeout`.
    async fn step<T>(
        &self,
        name: &'static str,
        step: impl Future<Output = io::Result<T>>,
    ) -> Result<T, Failure> {
        let late = |_| Err(io::Error::new(ErrorKind::TimedOut, "connect_timeout has passed"));
        timeout_at(self.deadline, step)
            .await
            .unwrap_or_else(late)
            .map_err(|cause| Failure::Step(name, cause))
    }
}

fn claim_of(connect: &Connect<'_>, peer: SocketAddr) -> Claim {
    // Some clients always send the field, and leave it empty for no user.
    let Some(user) = connect.username.filter(|user| !user.is_empty()) else { return Claim::Nobody };
    let password = connect.password.unwrap_or_default().into();
    Claim::Named(Credentials {
        user: user.into(),
        password,
        client_id: connect.client_id.into(),
        peer,
    })
}

fn client_id(bytes: &[u8]) -> &str {
    match Packet::decode(bytes, Version::V3_1_1, Inbound::MAX_CONNECT_BYTES) {
        Ok(Some((Packet::Connect(connect), _))) => connect.client_id,
        _ => "",
    }
}

/// Resolves if a client leaves while its login is queued. Hashing the passwords of clients that have
/// gone would delay all the others.
async fn abandoned(stream: &mut impl Transport, bytes: &mut Vec<u8>, length: usize) {
    sleep(LONG_WAIT).await;
    while bytes.len() - length < READ_AHEAD_BYTES {
        if read_more(stream, bytes).await.is_err() {
            return;
        }
    }
    future::pending().await
}

/// Appends what can be read to `bytes`, which grows only by what has arrived.
async fn read_more(stream: &mut impl Transport, bytes: &mut Vec<u8>) -> io::Result<()> {
    future::poll_fn(|cx| {
        let mut room = [MaybeUninit::uninit(); READ_BYTES];
        let mut buffer = ReadBuf::uninit(&mut room);
        ready!(Pin::new(&mut *stream).poll_read(cx, &mut buffer))?;
        bytes.extend_from_slice(buffer.filled());
        Poll::Ready(if buffer.filled().is_empty() {
            Err(ErrorKind::UnexpectedEof.into())
        } else {
            Ok(())
        })
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When a fleet connects at once, the heap grows to hold every handshake and never shrinks.
    #[test]
    fn a_plain_handshake_is_small() {
        fn size<F>(_: fn(Arc<Listener>, Accepted, SocketAddr) -> F) -> usize {
            size_of::<F>()
        }
        assert!(size(start) <= 1024, "{} bytes", size(start));
    }
}
