//! HTTP connections. A client that is too slow, in sending or in reading, is disconnected.

use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use broker_runtime::shutdown::Work;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep, timeout};
use tracing::debug;

use super::CLIENT_TIMEOUT;
use super::permits::Permit;
use super::routes::Routes;

/// Closing a socket with unread input resets it, which can destroy a refusal before it is read. So
/// what a client still sends is discarded for this long.
const LINGER: Duration = Duration::from_secs(5);

/// The most that a request's line and headers may take, and so what a connection's buffer grows to.
const MAX_BUFFER_BYTES: usize = 64 << 10;

pub(super) async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: SocketAddr,
    permit: Permit,
    routes: Routes,
    work: Work,
) {
    let mut stream = WriteTimeout { stream, stalled: None };
    let service = service_fn(|request| routes.answer(request, peer, &permit));
    let outcome = {
        let mut connection = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                // This timeout runs from the last response, so it closes idle connections too.
                .header_read_timeout(permit.header_timeout())
                .keep_alive(permit.past_limit().is_none())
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

/// Fails a write once the client has read nothing for the timeout. TLS buffers output, so a flush
/// or a shutdown can stall too.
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
