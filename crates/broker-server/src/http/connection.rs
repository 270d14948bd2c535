//! HTTP connections. Their number is bounded, and each ends however its client dawdles: in sending,
//! or in reading.

use std::io;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Sleep, sleep, timeout};
use tracing::{debug, warn};

use super::CLIENT_TIMEOUT;
use super::routes::Routes;
use crate::shutdown::Work;

/// Closing a socket with unread input resets it, which can destroy a refusal before it is read. So
/// what a client still sends is discarded for this long.
const LINGER: Duration = Duration::from_secs(5);

/// Past the limit, this many connections may each make one prompt request. So a producer is told why
/// it is refused, and health checks and the operator still get through.
const SPARE_SEATS: usize = 32;
const SPARE_PATIENCE: Duration = Duration::from_secs(5);
/// The most that a request's line and headers may take, and so what a connection's buffer grows to.
const MAX_BUFFER_BYTES: usize = 64 << 10;

/// The places that a port has for connections.
pub(super) struct Seats {
    count: usize,
    ordinary: Arc<Semaphore>,
    spare: Arc<Semaphore>,
    past_limit: AtomicU64,
}

pub(super) struct Seat {
    is_spare: bool,
    _permit: OwnedSemaphorePermit,
}

impl Seats {
    pub(super) fn new(count: NonZeroUsize) -> Self {
        let count = count.get().min(Semaphore::MAX_PERMITS);
        let (ordinary, spare) = (Semaphore::new(count), Semaphore::new(SPARE_SEATS));
        Self { count, ordinary: ordinary.into(), spare: spare.into(), past_limit: 0.into() }
    }

    pub(super) fn take(&self) -> Option<Seat> {
        if let Ok(_permit) = self.ordinary.clone().try_acquire_owned() {
            return Some(Seat { is_spare: false, _permit });
        }
        let times = self.past_limit.fetch_add(1, Ordering::Relaxed) + 1;
        if times.is_power_of_two() {
            warn!(max_connections = self.count, times, "the HTTP port is at its limit");
        }
        Some(Seat { is_spare: true, _permit: self.spare.clone().try_acquire_owned().ok()? })
    }

    pub(super) fn taken(&self) -> usize {
        self.count - self.ordinary.available_permits()
    }

    /// Connections that have come while every ordinary seat was taken.
    pub(super) fn past_limit(&self) -> u64 {
        self.past_limit.load(Ordering::Relaxed)
    }
}

impl Seat {
    pub(super) fn is_spare(&self) -> bool {
        self.is_spare
    }

    /// How long its client may take over a handshake, or a request's headers.
    pub(super) fn patience(&self) -> Duration {
        if self.is_spare { SPARE_PATIENCE } else { CLIENT_TIMEOUT }
    }
}

pub(super) async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: SocketAddr,
    seat: Seat,
    routes: Routes,
    work: Work,
) {
    let mut stream = WriteTimeout { stream, stalled: None };
    let service = service_fn(|request| routes.answer(request, peer, &seat));
    let outcome = {
        let mut connection = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                // It runs from the last response, so it closes idle connections too.
                .header_read_timeout(seat.patience())
                .keep_alive(!seat.is_spare)
                .max_buf_size(MAX_BUFFER_BYTES)
                // `printf ... | nc` stops sending before it reads the answer.
                .half_close(true)
                .serve_connection(TokioIo::new(&mut stream), service)
        );
        tokio::select! {
            biased;
            outcome = &mut connection => outcome,
            () = work.ending() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    };
    drop(work);
    match outcome {
        Ok(()) => drop(timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await),
        Err(cause) => debug!(%peer, %cause, "HTTP connection closed"),
    }
}

/// Fails a write once the client has taken nothing for the timeout. Under TLS, which keeps output of
/// its own, it may be the flush or the close that waits.
struct WriteTimeout<S> {
    stream: S,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl<S> WriteTimeout<S> {
    fn watch<T>(&mut self, cx: &mut Context<'_>, poll: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if poll.is_ready() {
            self.stalled = None;
            return poll;
        }
        let stalled = self.stalled.get_or_insert_with(|| Box::pin(sleep(CLIENT_TIMEOUT)));
        ready!(stalled.as_mut().poll(cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for WriteTimeout<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WriteTimeout<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(cx, bytes);
        self.watch(cx, written)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.stream).poll_flush(cx);
        self.watch(cx, flushed)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let closed = Pin::new(&mut self.stream).poll_shutdown(cx);
        self.watch(cx, closed)
    }
}
