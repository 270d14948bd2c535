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
use mqtt_client::Compressed;
use mqtt_codec::{Connect, Packet, Version};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{debug, warn};

use super::admission::{Limit, Seat};
use super::descriptors::Share;
use super::socket::ClientSocket;
use super::url::Transport;
use super::{Accepted, Front, ListenerSettings, canonical, proxy};
use crate::auth::{Claim, Credentials};
use crate::tls::{self, Acceptor};
use crate::websocket;

const READ_BYTES: usize = 4096;

/// A login that has waited this long is given up if its client has left.
const LONG_WAIT: Duration = Duration::from_secs(1);
/// How much that follows its CONNECT is read to find that out.
const READ_AHEAD_BYTES: usize = 8 << 10;

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

/// What the greetings of one listener share.
pub(super) struct Listener {
    pub(super) front: Front,
    pub(super) transport: Transport,
    pub(super) tls: Option<Acceptor>,
    pub(super) settings: ListenerSettings,
}

struct Greeting {
    listener: Arc<Listener>,
    peer: SocketAddr,
    deadline: Instant,
    /// The client's certificate with its name, where that takes the place of what CONNECT says.
    certificate: Option<Option<Arc<str>>>,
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
    let mut greeting = Greeting { listener, peer, deadline, certificate: None };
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
        let Some(stream) = socket.register(self.peer) else { return Ok(()) };
        let mut socket = ClientSocket { seat, stream, allowance: Arc::downgrade(&allowance) };

        if self.listener.settings.proxy_protocol {
            let source = self.step("PROXY header", Box::pin(proxy::read(&mut socket))).await?;
            self.peer = source.map_or(self.peer, canonical);
        }
        socket.seat.assign(self.peer.ip()).map_err(Failure::Limit)?;
        match self.listener.tls.clone() {
            // Boxed, so that a fleet of plain connections does not pay for TLS's state.
            Some(acceptor) => Box::pin(self.secure(acceptor, socket)).await,
            None => self.upgrade(socket).await,
        }
    }

    async fn secure(&mut self, acceptor: Acceptor, socket: ClientSocket) -> Result<(), Failure> {
        let stream = self.step("TLS handshake", Box::pin(acceptor.accept(socket))).await?;
        if self.listener.settings.cert_as_user {
            self.certificate = tls::client_name(&stream);
        }
        self.upgrade(Box::new(stream)).await
    }

    async fn upgrade(&mut self, stream: impl Stream) -> Result<(), Failure> {
        let Transport::WebSocket { path } = &self.listener.transport else {
            return self.log_in(stream).await;
        };
        let handshake = Box::pin(websocket::accept(stream, path.clone()));
        let stream = self.step("WebSocket handshake", handshake).await?;
        Box::pin(self.log_in(stream)).await
    }

    async fn log_in(&mut self, mut stream: impl Stream) -> Result<(), Failure> {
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
                decision = auth.decide(&claim) => decision,
                () = abandoned(&mut stream, &mut bytes, length) => {
                    self.listener.front.admission.report_abandoned(self.peer, client_id(&bytes));
                    return Ok(());
                }
            };
            if decision.forbids(client_id(&bytes)) {
                warn!(peer = %self.peer, "bind_client_ids keeps this client id for another user");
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
        stream: &mut impl Stream,
        bytes: &mut Vec<u8>,
    ) -> io::Result<Option<(Claim, usize)>> {
        let limit =
            self.listener.front.engine.settings().max_packet_bytes.min(Inbound::MAX_CONNECT_BYTES);
        loop {
            read_more(stream, bytes).await?;
            match Packet::decode(bytes, Version::V3_1_1, limit) {
                Ok(None) => {}
                Ok(Some((Packet::Connect(connect), length))) => {
                    return Ok(Some((claim_of(&connect, self.peer), length)));
                }
                Ok(Some(_)) | Err(_) => return Ok(None),
            }
        }
    }

    /// The connection stays on this worker, whose runtime its socket is tied to. A bridge's offer of
    /// compression is taken up only once it has logged in.
    fn hand_over(&self, stream: impl Stream, login: Login, first_bytes: Vec<u8>) {
        let compressed = match login {
            Login::Refused(_) => Err(stream),
            _ => Compressed::accept(stream, &first_bytes),
        };
        match compressed {
            Ok(stream) => self.serve(Box::new(stream), login, first_bytes),
            Err(stream) => self.serve(stream, login, first_bytes),
        }
    }

    fn serve(&self, stream: impl Stream, login: Login, first_bytes: Vec<u8>) {
        let (front, peer) = (&self.listener.front, self.peer);
        match &front.gateway {
            Some(gateway) => gateway.serve(front, stream, peer, login, first_bytes),
            None => drop(tokio::spawn(front.engine.serve(stream, peer, login, first_bytes))),
        }
    }

    fn certified(&mut self) -> Option<Claim> {
        Some(self.certificate.take()?.map_or_else(
            || {
                warn!(peer = %self.peer, "the client's certificate has no common name");
                Claim::Nameless
            },
            Claim::Certified,
        ))
    }

    fn report(&self, failure: Failure) {
        let (admission, peer) = (&self.listener.front.admission, self.peer);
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
async fn abandoned(stream: &mut impl Stream, bytes: &mut Vec<u8>, length: usize) {
    sleep(LONG_WAIT).await;
    while bytes.len() - length < READ_AHEAD_BYTES {
        if read_more(stream, bytes).await.is_err() {
            return;
        }
    }
    future::pending().await
}

/// Memory is taken only for bytes that have come.
async fn read_more(stream: &mut impl Stream, bytes: &mut Vec<u8>) -> io::Result<()> {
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
