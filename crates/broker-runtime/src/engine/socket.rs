//! Moves bytes between a socket and the core.
//!
//! Each turn is one read, and one write of all the output since the last turn. The future is written
//! by hand so that reading goes on while writing is blocked, and so that it owns no buffer.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use broker_core::Status;
use bytes::Buf;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Sleep;
use tracing::{debug, warn};

use super::Link;
use crate::framing::CLOSE_WAIT;

/// The most that one connection reads before the others get their turn.
const READ_BYTES: usize = 256 << 10;
/// The limit while the disk is behind. Each connection then gets one more read before backpressure
/// pauses it, and what all those reads bring waits in memory.
const BACKPRESSURE_READ_BYTES: usize = 16 << 10;
const MAX_WRITE_SLICES: usize = 32;

thread_local! {
    static READ_BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_BYTES]);
    /// Whether commits were lagging at this worker's last read.
    static IS_DISK_BEHIND: Cell<bool> = const { Cell::new(false) };
}

pub(super) struct Connection<S> {
    stream: S,
    link: Link,
    peer: SocketAddr,
    /// Whether an error means that the relaying follower is gone, rather than the client.
    is_link_lost: fn(&io::Error) -> bool,
    has_input_ended: bool,
    is_relay_lost: bool,
    /// Writing has failed. Reading goes on, since what the client sent before it left still counts.
    has_output_ended: bool,
    is_blocked: bool,
    is_shut_down: bool,
    close_deadline: Option<Pin<Box<Sleep>>>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Connection<S> {
    pub(super) fn new(
        stream: S,
        link: Link,
        peer: SocketAddr,
        is_link_lost: fn(&io::Error) -> bool,
    ) -> Self {
        Self {
            stream,
            link,
            peer,
            is_link_lost,
            has_input_ended: false,
            is_relay_lost: false,
            has_output_ended: false,
            is_blocked: false,
            is_shut_down: false,
            close_deadline: None,
        }
    }

    /// Ready once the core has closed the connection.
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            let was_reading = self.wants_input();
            if !(was_reading && self.read(cx)) {
                self.link.refresh(cx);
            }
            if !self.has_output_ended
                && let Err(cause) = self.write(cx)
            {
                self.log(&cause);
                self.has_output_ended = true;
            }
            while self.has_output_ended
                && let Some(unsendable) = &mut self.link.output.transmit
            {
                unsendable.advance(unsendable.remaining());
                self.link.refresh(cx);
            }
            if self.link.output.status == Status::Closed {
                return Poll::Ready(());
            }
            if was_reading || !self.wants_input() {
                return Poll::Pending;
            }
        }
    }

    fn wants_input(&self) -> bool {
        self.link.output.status == Status::Reading && !self.has_input_ended
    }

    /// Passes input to the core. Returns whether it read any bytes or reached end of file.
    fn read(&mut self, cx: &mut Context<'_>) -> bool {
        READ_BUFFER.with_borrow_mut(|buffer| {
            let max_bytes = if IS_DISK_BEHIND.get() { BACKPRESSURE_READ_BYTES } else { READ_BYTES };
            let mut buffer = ReadBuf::new(&mut buffer[..max_bytes]);
            let has_ended = self.fill(&mut buffer, cx);
            if !buffer.filled().is_empty() {
                self.link.receive(buffer.filled(), cx);
                IS_DISK_BEHIND.set(self.link.output.is_disk_behind);
            }
            if has_ended && self.is_relay_lost {
                self.link.lose_relay(cx);
            } else if has_ended {
                self.link.end_input(cx);
            }
            has_ended || !buffer.filled().is_empty()
        })
    }

    /// Reads what is available, and returns whether the input has ended. After a short read tokio knows
    /// that the socket is empty, so asking again makes no system call.
    fn fill(&mut self, buffer: &mut ReadBuf<'_>, cx: &mut Context<'_>) -> bool {
        while buffer.remaining() > 0 {
            let room = buffer.remaining();
            match Pin::new(&mut self.stream).poll_read(cx, buffer) {
                Poll::Pending => return false,
                Poll::Ready(Ok(())) if buffer.remaining() < room => continue,
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(cause)) if (self.is_link_lost)(&cause) => self.is_relay_lost = true,
                Poll::Ready(Err(cause)) => self.log(&cause),
            }
            self.has_input_ended = true;
            return true;
        }
        cx.waker().wake_by_ref();
        false
    }

    fn write(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        while self.link.output.transmit.is_some() {
            if self.poll_transmit(cx)?.is_pending() {
                if !std::mem::replace(&mut self.is_blocked, true) {
                    self.link.report_blocked(cx);
                }
                return Ok(());
            }
            self.is_blocked = false;
            self.link.refresh(cx);
        }
        // If this is pending, the stream wakes the task to try again.
        let _ = Pin::new(&mut self.stream).poll_flush(cx)?;
        Ok(())
    }

    fn poll_transmit(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Some(transmit) =
            self.link.output.transmit.as_mut().filter(|transmit| transmit.has_remaining())
        {
            let stream = Pin::new(&mut self.stream);
            let written = if transmit.chunk().len() == transmit.remaining() {
                stream.poll_write(cx, transmit.chunk())
            } else {
                let mut slices = [IoSlice::new(&[]); MAX_WRITE_SLICES];
                let count = transmit.chunks_vectored(&mut slices);
                stream.poll_write_vectored(cx, &slices[..count])
            };
            match ready!(written)? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => transmit.advance(count),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let deadline =
            self.close_deadline.get_or_insert_with(|| Box::pin(tokio::time::sleep(CLOSE_WAIT)));
        if deadline.as_mut().poll(cx).is_ready() {
            return Poll::Ready(());
        }
        if !self.is_shut_down {
            let _ = ready!(Pin::new(&mut self.stream).poll_shutdown(cx));
            self.is_shut_down = true;
        }
        let has_ended = self.has_input_ended
            || READ_BUFFER.with_borrow_mut(|discarded| self.fill(&mut ReadBuf::new(discarded), cx));
        if has_ended { Poll::Ready(()) } else { Poll::Pending }
    }

    fn log(&self, cause: &io::Error) {
        match cause.kind() {
            // The client broke the rules of the transport, such as WebSocket's.
            io::ErrorKind::InvalidData => warn!(peer = %self.peer, %cause, "bad input"),
            _ => debug!(peer = %self.peer, %cause, "socket error"),
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Future for Connection<S> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.close_deadline.is_none() {
            ready!(self.poll_turn(cx));
        }
        self.poll_close(cx)
    }
}
