//! The byte stream under a connection, with a buffer each way.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

use crate::websocket::WebSocket;
use crate::{Compressed, Error, Options, Tls, Traffic};

/// The most that goes into one TLS record or WebSocket frame. A broker may see nothing of either
/// until it is whole, and on a slow link a large one would outlast the keep-alive.
pub(crate) const CHUNK_BYTES: usize = 4096;
const READ_BYTES: usize = 16 << 10;
/// The capacity that a buffer shrinks to, so that one huge packet does not hold memory for good.
const KEPT_BYTES: usize = 256 << 10;

pub(crate) trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

pub(crate) struct Transport {
    stream: Box<dyn Stream>,
    /// The byte counts of this socket alone.
    traffic: Traffic,
    pub(crate) incoming: Buffer,
    pub(crate) outgoing: Buffer,
    unflushed: bool,
}

/// Bytes that are added at the back and used from the front.
#[derive(Debug, Default)]
pub(crate) struct Buffer {
    bytes: Vec<u8>,
    used: usize,
}

impl Transport {
    pub(crate) async fn over(socket: impl Stream, options: &Options) -> Result<Self, Error> {
        let traffic = Traffic::default();
        let mut stream: Box<dyn Stream> = Box::new(traffic.meter(options.traffic.meter(socket)));
        if options.url.tls {
            let tls = options.tls.clone().map_or_else(Tls::system, Ok)?;
            stream = Box::new(tls.connect(options.url.host(), stream).await?);
        }
        if options.url.websocket_path.is_some() {
            stream = Box::new(WebSocket::connect(stream, options).await?);
        }
        Ok(Self { traffic, ..Self::from_box(stream) })
    }

    /// Over a stream that needs no TLS, WebSocket or counting.
    pub(crate) fn new(stream: impl Stream) -> Self {
        Self::from_box(Box::new(stream))
    }

    fn from_box(stream: Box<dyn Stream>) -> Self {
        let (traffic, incoming, outgoing) = Default::default();
        Self { stream, traffic, incoming, outgoing, unflushed: false }
    }

    /// The stream, and what has been read from it and not used.
    pub(crate) fn into_parts(self) -> (Box<dyn Stream>, Vec<u8>) {
        (self.stream, self.incoming.unused().into())
    }

    /// Switches to compression, treating any unread input as compressed.
    pub(crate) fn compressed(self) -> Self {
        let stream = Box::new(Compressed::new(self.stream, self.incoming));
        Self { stream, incoming: Buffer::default(), ..self }
    }

    pub(crate) fn received_bytes(&self) -> u64 {
        self.traffic.received_bytes()
    }

    /// Ready once all of `outgoing` has been handed to the socket.
    pub(crate) fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        while !self.outgoing.unused().is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, self.outgoing.unused()))? {
                0 => return Poll::Ready(Err(Error::Closed)),
                written => self.outgoing.take(written),
            };
            self.unflushed = true;
        }
        if self.unflushed {
            ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
            self.unflushed = false;
        }
        Poll::Ready(Ok(()))
    }

    /// Ready once `incoming` has grown.
    pub(crate) fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let mut space = [const { std::mem::MaybeUninit::uninit() }; READ_BYTES];
        let mut read = ReadBuf::uninit(&mut space);
        Poll::Ready(match ready!(Pin::new(&mut self.stream).poll_read(cx, &mut read)) {
            // rustls reports this when a peer closes without `close_notify`, as many brokers do.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(Error::Closed),
            Err(error) => Err(error.into()),
            Ok(()) if read.filled().is_empty() => Err(Error::Closed),
            Ok(()) => {
                self.incoming.back().extend_from_slice(read.filled());
                Ok(())
            }
        })
    }

    /// Shuts down writing, and waits for the broker to hang up. Closing a socket with unread bytes
    /// resets it, which can lose the last bytes written.
    pub(crate) async fn shut_down(&mut self) -> io::Result<()> {
        self.stream.shutdown().await?;
        let _ = tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await;
        Ok(())
    }
}

impl Buffer {
    pub(crate) fn unused(&self) -> &[u8] {
        &self.bytes[self.used..]
    }

    /// Consumes and returns the next `count` bytes.
    pub(crate) fn take(&mut self, count: usize) -> &[u8] {
        self.used += count;
        &self.bytes[self.used - count..self.used]
    }

    /// The vector to append to. Used bytes are dropped once they are over half of it, so the cost
    /// of moving the rest is amortised.
    pub(crate) fn back(&mut self) -> &mut Vec<u8> {
        if self.used > self.bytes.len() / 2 {
            self.bytes.drain(..self.used);
            self.bytes.shrink_to(KEPT_BYTES);
            self.used = 0;
        }
        &mut self.bytes
    }
}
