//! One relayed stream, and the copying between it and a client's socket.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use super::mux::{Mux, WINDOW_BYTES};

/// How long a client has to take its last bytes, once the leader has closed its stream.
const LINGER: Duration = Duration::from_secs(5);

/// Closing a socket with unread input resets it, which can destroy those last bytes. So the client
/// then has this long to end its side, and what it sends meanwhile is discarded.
const CLOSE_WAIT: Duration = Duration::from_millis(500);

thread_local! {
    static READ_BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; WINDOW_BYTES]);
}

/// A stream of bytes between a follower and the leader. Dropping it closes it, after what has been
/// written.
#[derive(derive_more::Debug)]
pub struct Stream {
    #[debug(skip)]
    pub(super) mux: Arc<Mux>,
    pub(super) id: u64,
}

struct Carrier<S> {
    stream: Stream,
    socket: S,
    unwritten: BytesMut,
    has_input_ended: bool,
    has_output_ended: bool,
    deadline: Option<Pin<Box<Sleep>>>,
}

impl Stream {
    /// Copies both ways between this and `socket`, until the other end closes the stream or the link
    /// is lost. It holds no buffer while idle, and needs a tokio runtime.
    pub fn carry<S: AsyncRead + AsyncWrite + Unpin>(self, socket: S) -> impl Future<Output = ()> {
        let mut carrier = Carrier {
            stream: self,
            socket,
            unwritten: BytesMut::new(),
            has_input_ended: false,
            has_output_ended: false,
            deadline: None,
        };
        poll_fn(move |cx| carrier.poll(cx))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Carrier<S> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.has_input_ended && self.poll_input(cx).is_ready() {
            self.has_input_ended = true;
            self.stream.mux.finish(self.stream.id);
        }
        if !self.has_output_ended && self.poll_output(cx).is_ready() {
            (self.has_output_ended, self.deadline) = (true, None);
        }
        if self.has_input_ended && self.has_output_ended {
            return Poll::Ready(());
        }
        if ready!(self.stream.mux.poll_closed(self.stream.id, cx)).is_err() {
            return Poll::Ready(());
        }
        let limit = if self.has_output_ended { CLOSE_WAIT } else { LINGER };
        self.deadline.get_or_insert_with(|| Box::pin(sleep(limit))).as_mut().poll(cx)
    }

    /// Ready once the client can send no more.
    fn poll_input(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Stream { mux, id } = &self.stream;
        READ_BUFFER.with_borrow_mut(|buffer| {
            loop {
                let room_bytes = ready!(mux.poll_room(*id, cx)).ok();
                let mut buffer = ReadBuf::new(&mut buffer[..room_bytes.unwrap_or(WINDOW_BYTES)]);
                ready!(Pin::new(&mut self.socket).poll_read(cx, &mut buffer))?;
                if buffer.filled().is_empty() {
                    return Poll::Ready(Ok(()));
                } else if room_bytes.is_some() {
                    mux.send(*id, buffer.filled());
                }
            }
        })
    }

    /// Ready once the client can be sent no more.
    fn poll_output(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut socket = Pin::new(&mut self.socket);
        loop {
            if self.unwritten.is_empty() {
                self.unwritten = BytesMut::new();
                let Poll::Ready(taken) = self.stream.mux.poll_take(self.stream.id, usize::MAX, cx)
                else {
                    ready!(socket.poll_flush(cx))?;
                    return Poll::Pending;
                };
                self.unwritten = taken?;
                if self.unwritten.is_empty() {
                    return socket.poll_shutdown(cx);
                }
            }
            match ready!(socket.as_mut().poll_write(cx, &self.unwritten))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.unwritten.advance(count),
            }
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let taken = ready!(self.mux.poll_take(self.id, buffer.remaining(), cx));
        Poll::Ready(taken.map(|bytes| buffer.put_slice(&bytes)))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let count = ready!(self.mux.poll_room(self.id, cx))?.min(bytes.len());
        self.mux.send(self.id, &bytes[..count]);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.mux.finish(self.id);
        Poll::Ready(Ok(()))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.mux.close(self.id);
    }
}
