//! A connection's way from being accepted to the core: the PROXY header, TLS, WebSocket, CONNECT and
//! the login. None of it takes the core's lock, and no session is touched before it is over.
//!
//! A greeting is a task of its own, so that an idle connection pays for none of its state.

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
use http::HeaderMap;
use mqtt_client::Compressed;
use mqtt_codec::{Connect, Packet, Version};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{debug, warn};

use super::admission::{Limit, Seat};
use super::descriptors::Share;
use super::socket::ClientSocket;
use super::{Accepted, Front, ListenerSettings, RelayedClient, Route, canonical, proxy, url};
use crate::auth::{Claim, Credentials, Source};
use crate::framing::{Framed, Transport};
use crate::tls::{self, Acceptor};
use crate::websocket::{self, Listing, Origins};

const READ_BYTES: usize = 4096;

/// A login that has waited this long is given up if its client has left.
const LONG_WAIT: Duration = Duration::from_secs(1);
/// How much that follows its CONNECT is read to find that out.
const READ_AHEAD_BYTES: usize = 8 << 10;

/// What the greetings of one listener share.
pub(super) struct Listener {
    pub(super) front: Front,
    pub(super) transport: url::Transport,
    pub(super) tls: Option<Acceptor>,
    pub(super) origins: Origins,
    pub(super) settings: ListenerSettings,
}

struct Greeting {
    listener: Arc<Listener>,
    source: Source,
    deadline: Instant,
}

enum Failure {
    Limit(Limit),
    Step(&'static str, io::Error),
}

/// A socket past a limit is closed before this returns, and so before the next is accepted.
pub(super) fn greet(
    listener: Arc<Listener>,
    socket: Accepted,
    peer: SocketAddr,
) -> impl Future<Output = ()> {
    let Front { engine, admission, .. } = &listener.front;
    let seat = if Share::Mqtt.holds(&socket.0) { admission.seat() } else { Err(Limit::OpenFiles) };
    let admitted = seat.map(|seat| (seat, socket)).map_err(|limit| admission.report(limit, peer));
    let deadline = Instant::now() + engine.settings().connect_timeout;
    let mut greeting = Greeting { listener, source: Source::of(peer), deadline };
    async move {
        if let Ok((seat, socket)) = admitted
            && let Err(failure) = greeting.run(seat, socket).await
        {
            greeting.report(failure);
        }
    }
}

impl Greeting {
    async fn run(&mut self, seat: Seat, socket: Accepted) -> Result<(), Failure> {
        let allowance = self.listener.front.admission.allowance();
        let Some(stream) = socket.register(self.source.peer) else { return Ok(()) };
        let mut socket = ClientSocket { seat, stream, allowance: Arc::downgrade(&allowance) };

        if self.listener.settings.proxy_protocol {
            let client = self.step("PROXY header", Box::pin(proxy::read(&mut socket))).await?;
            // Any machine can write a header, and one with no address could stand for anybody.
            let client = client.map(canonical);
            self.source.is_this_machine &= client.is_some_and(|client| client.ip().is_loopback());
            self.source.peer = client.unwrap_or(self.source.peer);
        }
        socket.seat.assign(self.source.peer.ip()).map_err(Failure::Limit)?;
        match self.listener.tls.clone() {
            // Boxed, so that a fleet of plain connections does not pay for TLS's state.
            Some(acceptor) => Box::pin(self.secure(acceptor, socket)).await,
            None => self.upgrade(socket).await,
        }
    }

    async fn secure(&mut self, acceptor: Acceptor, socket: ClientSocket) -> Result<(), Failure> {
        let handshake = Box::pin(acceptor.accept_client(socket));
        let (stream, client) = self.step("TLS handshake", handshake).await?;
        self.source.tls = Some(Arc::new(client));
        self.upgrade(Box::new(stream)).await
    }

    async fn upgrade(&mut self, stream: impl Transport) -> Result<(), Failure> {
        match self.listener.transport {
            url::Transport::Tcp => self.log_in(stream).await,
            url::Transport::WebSocket { ref path } => {
                let path = path.clone();
                Box::pin(self.log_in_over_websocket(stream, path)).await
            }
        }
    }

    async fn log_in_over_websocket(
        &mut self,
        stream: impl Transport,
        path: Option<String>,
    ) -> Result<(), Failure> {
        let mut source = self.source.clone();
        let admit = |headers: &HeaderMap| {
            source.is_this_machine &= websocket::is_direct(headers);
            let (is_local, is_tls) = (source.is_this_machine, source.tls.is_some());
            source.page = self.listener.origins.page(headers, is_local, is_tls).map(Arc::new);
            match &source.page {
                Some(page) if page.listing() == Listing::Excluded => Err(page.exclusion()),
                _ => Ok(()),
            }
        };
        let handshake = Box::pin(websocket::accept(stream, path, admit));
        let stream = self.step("WebSocket handshake", handshake).await?;
        self.source = source;
        self.log_in(stream).await
    }

    async fn log_in(&self, mut stream: impl Transport) -> Result<(), Failure> {
        let mut bytes = Vec::new();
        let connect = self.step("wait for CONNECT", self.read_connect(&mut stream, &mut bytes));
        let Some((claim, length)) = connect.await? else {
            // The core says what is wrong with it, to the log and if it can to the client.
            self.hand_over(stream, Login::Refused(Refusal::NotAuthorized), bytes);
            return Ok(());
        };
        let (claim, auth) = (self.certified().unwrap_or(claim), &self.listener.front.auth);
        loop {
            let mut decision = tokio::select! {
                biased;
                decision = auth.decide(&claim, &self.source) => decision,
                () = abandoned(&mut stream, &mut bytes, length) => {
                    let admission = &self.listener.front.admission;
                    admission.report_abandoned(self.source.peer, client_id(&bytes));
                    return Ok(());
                }
            };
            if decision.forbids(client_id(&bytes)) {
                let peer = self.source.peer;
                warn!(%peer, "bind_client_ids keeps this client id for another user");
                decision.refuse();
            }
            if let Some((login, _unchanging)) = auth.confirm(decision) {
                self.hand_over(stream, login, bytes);
                return Ok(());
            }
        }
    }

    /// What the CONNECT claims, and its length. None if the client sent anything else.
    async fn read_connect(
        &self,
        stream: &mut impl Transport,
        bytes: &mut Vec<u8>,
    ) -> io::Result<Option<(Claim, usize)>> {
        let limit =
            self.listener.front.engine.settings().max_packet_bytes.min(Inbound::MAX_CONNECT_BYTES);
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

    /// The connection stays on this worker, whose runtime its socket is tied to. A bridge's offer of
    /// compression is taken up only once it has logged in.
    fn hand_over<T: Transport>(&self, stream: T, login: Login, first_bytes: Vec<u8>) {
        let compressed = match login {
            Login::Refused(_) => Err(stream),
            _ => Compressed::accept(stream, &first_bytes),
        };
        match compressed {
            Ok(stream) => self.serve(Box::new(stream), login, first_bytes),
            Err(stream) if T::HAS_UNITS => self.serve(Framed::new(stream), login, first_bytes),
            Err(stream) => self.serve(stream, login, first_bytes),
        }
    }

    fn serve(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        login: Login,
        first_bytes: Vec<u8>,
    ) {
        let (front, source) = (&self.listener.front, self.source.clone());
        let (engine, login) = match front.gateway.as_ref().map(|gateway| gateway.route()) {
            None => (front.engine.clone(), login),
            Some(Route::Local(engine)) => (engine, login),
            // The front's own core says "server unavailable", in the client's version of MQTT.
            Some(Route::Unavailable) => {
                (front.engine.clone(), Login::Refused(Refusal::Unavailable))
            }
            Some(Route::Relay(relay)) => {
                let (socket, peer) = (Box::new(stream), source.peer);
                let revoked = Box::pin(front.auth.revocation(source, login.clone()));
                return relay(RelayedClient { socket, peer, login, first_bytes, revoked });
            }
        };
        front.auth.serve(&engine, stream, source, login, first_bytes, |_| false);
    }

    /// Who the client's certificate says that it is, where that takes the place of what CONNECT says.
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
        let (admission, peer) = (&self.listener.front.admission, self.source.peer);
        match failure {
            Failure::Limit(limit) => admission.report(limit, peer),
            Failure::Step(step, cause) => match cause.kind() {
                ErrorKind::QuotaExceeded => admission.report(Limit::GreetingBytes, peer),
                // As health checks and port scans do.
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                    debug!(%peer, "the client left during the {step}");
                }
                _ => warn!(%peer, cause = %tls::explain(&cause), "{step} failed"),
            },
        }
    }

    /// All the steps together get one `connect_timeout`.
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

/// Of the CONNECT that `bytes` start with.
fn client_id(bytes: &[u8]) -> &str {
    match Packet::decode(bytes, Version::V3_1_1, Inbound::MAX_CONNECT_BYTES) {
        Ok(Some((Packet::Connect(connect), _))) => connect.client_id,
        _ => "",
    }
}

/// Resolves if a waiting client leaves. Hashing for those who have gone would make a crowded broker
/// late for all who stay.
async fn abandoned(stream: &mut impl Transport, bytes: &mut Vec<u8>, length: usize) {
    sleep(LONG_WAIT).await;
    while bytes.len() - length < READ_AHEAD_BYTES {
        if read_more(stream, bytes).await.is_err() {
            return;
        }
    }
    future::pending().await
}

/// Memory is taken only for bytes that have come.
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

    /// A fleet that comes at once leaves the heap as large as all its greetings together.
    #[test]
    fn a_plain_greeting_is_small() {
        fn size<F>(_: fn(Arc<Listener>, Accepted, SocketAddr) -> F) -> usize {
            size_of::<F>()
        }
        assert!(size(greet) <= 1024, "{} bytes", size(greet));
    }
}
