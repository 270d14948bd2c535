//! A client's socket, together with the permit that counts it against the connection limits.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Weak;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::admission::{Permit, ReadBudget};
use crate::framing::Transport;

pub(super) struct ClientSocket {
    /// Dropped before the stream, so that a client which sees the close can reconnect at once.
    pub(super) permit: Permit,
    pub(super) stream: TcpStream,
    /// Reads are charged to this until the handshake ends and drops it.
    pub(super) read_budget: Weak<ReadBudget>,
}

impl Transport for ClientSocket {
    const IS_FRAMED: bool = false;
}

impl AsyncRead for ClientSocket {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Some(read_budget) = self.read_budget.upgrade() else {
            self.read_budget = Weak::new();
            return Pin::new(&mut self.stream).poll_read(cx, buffer);
        };
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        // `AsyncRead` must not fill the buffer when it returns an error.
        let charged = read_budget.charge(buffer.filled().len() - before);
        Poll::Ready(charged.inspect_err(|_| buffer.set_filled(before)))
    }
}

impl AsyncWrite for ClientSocket {
    #[inline]
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
