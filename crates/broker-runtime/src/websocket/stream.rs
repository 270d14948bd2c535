//! An upgraded connection as a byte stream.
//!
//! Reads decode in the caller's buffer, and writes go out from the caller's slices. Only the rest
//! of a frame that the socket took in part is copied, so that frames never interleave.
//!
//! A frame ends at an MQTT packet boundary, since some clients parse each message alone. A packet
//! written in pieces still gets one frame, whose length comes from the packet's fixed header.

use std::io::{self, Cursor, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Control, Data, OpCode};

use super::decoder::{Decoder, End};
use crate::framing::{Run, Slices, Transport, longest_run, total_bytes};

/// Client libraries commonly refuse a longer frame. A longer packet is split into several WebSocket
/// messages, since some of them cannot read continuation frames.
const MAX_FRAME_BYTES: usize = 16 << 20;

/// The server's end of a WebSocket. Reading answers pings, so one task must do both the reading
/// and the writing. Shutting down sends the Close frame.
pub(crate) struct WebSocket<S> {
    socket: S,
    decoder: Decoder,
    /// What the socket has not taken of the last write, which must leave before anything else.
    unsent: Bytes,
    is_unsent_large: bool,
    /// The payload that the current frame still needs, after `unsent`.
    missing_bytes: usize,
    /// An incomplete fixed header, held until the packet's length is known.
    held: Vec<u8>,
    /// The Close frame is sent, or is in `unsent`. No frame may follow it.
    closing: bool,
}

impl<S: Transport> WebSocket<S> {
    pub(super) fn new(socket: S) -> Self {
        Self {
            socket,
            decoder: Decoder::default(),
            unsent: Bytes::new(),
            is_unsent_large: false,
            missing_bytes: 0,
            held: Vec::new(),
            closing: false,
        }
    }

    /// Sends the pending output: the rest of the last write, and then a pong if no frame is open.
    fn poll_pending(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            while !self.unsent.is_empty() {
                let run = Run { is_large: self.is_unsent_large, ..Run::OPAQUE };
                match ready!(self.socket.poll_write_run(cx, &[IoSlice::new(&self.unsent)], run))? {
                    0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                    sent if sent == self.unsent.len() => self.unsent = Bytes::new(),
                    sent => self.unsent.advance(sent),
                }
            }
            if self.missing_bytes > 0 {
                return Poll::Ready(Ok(()));
            }
            match self.decoder.take_ping() {
                Some(ping) if !self.closing => self.unsent = control_frame(Control::Pong, &ping),
                _ => return Poll::Ready(Ok(())),
            }
        }
    }
}

impl<S: Transport> Transport for WebSocket<S> {
    const IS_FRAMED: bool = true;

    fn poll_write_run(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
        run: Run,
    ) -> Poll<io::Result<usize>> {
        if self.closing {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        ready!(self.poll_pending(cx))?;
        if self.missing_bytes > 0 {
            let part = Slices::within(slices, 0..self.missing_bytes);
            let sent = ready!(self.socket.poll_write_run(cx, &part, run))?;
            self.missing_bytes -= sent;
            return Poll::Ready(Ok(sent));
        }

        let length = total_bytes(slices);
        let Some(missing_bytes) = run.missing_bytes.filter(|_| length > 0) else {
            slices.iter().for_each(|slice| self.held.extend_from_slice(slice));
            return Poll::Ready(Ok(length));
        };
        let present_bytes = self.held.len() + length;
        let frame_bytes = (present_bytes + missing_bytes).min(MAX_FRAME_BYTES);
        let header = Header::new(OpCode::Data(Data::Binary), frame_bytes);
        let mut frame = Slices::joined([header.as_bytes(), &self.held], slices);
        let sent = ready!(self.socket.poll_write_run(cx, &frame, run))?;
        let mut rest = &mut *frame;
        IoSlice::advance_slices(&mut rest, sent);
        if !rest.is_empty() {
            self.unsent = rest.iter().map(|slice| &**slice).collect::<Vec<_>>().concat().into();
            self.is_unsent_large = run.is_large;
        }
        (self.missing_bytes, self.held) = (frame_bytes - present_bytes, Vec::new());
        Poll::Ready(Ok(length))
    }
}

impl<S: Transport> AsyncRead for WebSocket<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let start = buf.filled().len();
        loop {
            // Reading goes on when writing is blocked or broken; the next write reports the error.
            let _ = this.poll_pending(cx);
            // Return decoded data before reporting a Close frame or an error.
            if buf.filled().len() > start {
                return Poll::Ready(Ok(()));
            }
            match this.decoder.end() {
                Some(End::Closed) => return Poll::Ready(Ok(())),
                Some(End::Failed(cause)) => {
                    return Poll::Ready(Err(io::Error::new(io::ErrorKind::InvalidData, cause)));
                }
                None => {}
            }
            ready!(Pin::new(&mut this.socket).poll_read(cx, buf))?;
            if buf.filled().len() == start {
                return Poll::Ready(Ok(()));
            }
            let kept = this.decoder.decode(&mut buf.filled_mut()[start..]);
            buf.set_filled(start + kept);
        }
    }
}

impl<S: Transport> AsyncWrite for WebSocket<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().poll_write_run(cx, &longest_run(bufs), Run::OPAQUE)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        ready!(this.poll_pending(cx))?;
        Pin::new(&mut this.socket).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        ready!(this.poll_pending(cx))?;
        // A Close frame cannot interrupt a packet that was cut short.
        if !std::mem::replace(&mut this.closing, true) && this.missing_bytes == 0 {
            let code = u16::from(this.decoder.end().unwrap_or(End::Closed).close_code());
            this.unsent = control_frame(Control::Close, &code.to_be_bytes());
            ready!(this.poll_pending(cx))?;
        }
        Pin::new(&mut this.socket).poll_shutdown(cx)
    }
}

fn control_frame(control: Control, payload: &[u8]) -> Bytes {
    [Header::new(OpCode::Control(control), payload.len()).as_bytes(), payload].concat().into()
}

/// The encoded header of a final, unmasked frame.
struct Header(Cursor<[u8; 10]>);

impl Header {
    fn new(opcode: OpCode, length: usize) -> Self {
        let mut bytes = Cursor::new([0; 10]);
        FrameHeader { opcode, ..FrameHeader::default() }
            .format(length as u64, &mut bytes)
            .expect("an unmasked header is at most 10 bytes");
        Self(bytes)
    }

    fn as_bytes(&self) -> &[u8] {
        &self.0.get_ref()[..self.0.position() as usize]
    }
}
