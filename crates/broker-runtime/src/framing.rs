//! Aligns TLS records and WebSocket frames with the MQTT packets that are written into them.
//!
//! A client can use nothing of a record or a frame until all of it has come. The packets'
//! ends are found in the byte stream, because a write may start or stop anywhere: a large
//! message is sent in pieces, and a follower relays whatever its link brings.

use std::io::{self, IoSlice};
use std::ops::{Deref, DerefMut, Range};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

/// Closing a socket with unread input resets it, which can destroy the last output before the client
/// reads it. So the broker ends its own side, and discards input for this long or until the client
/// has closed too.
pub(crate) const CLOSE_WAIT: Duration = Duration::from_millis(500);

/// The longest run, and so the most that a transport copies when its socket blocks.
const MAX_RUN_BYTES: usize = 64 << 10;

/// A packet whose Remaining Length is above this is large.
const MAX_SMALL_BYTES: usize = 4096;

const MAX_RUN_SLICES: usize = 32;
/// Room for the slices that a transport puts in front of a run.
const MAX_PREFIX_SLICES: usize = 2;

/// The bytes of one write to a transport. A run ends at a packet boundary, or lies within one
/// packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    /// Small and large packets never share a run.
    pub(crate) is_large: bool,
    /// How much of the last packet is still to come. None if the run stops inside a fixed header,
    /// where the packet's length is not known yet.
    pub(crate) missing_bytes: Option<usize>,
}

impl Run {
    /// For bytes that are not MQTT packets, such as those of a compressed connection.
    pub(crate) const OPAQUE: Self = Self { is_large: true, missing_bytes: Some(0) };
}

/// A client's connection, below MQTT.
pub(crate) trait Transport: AsyncRead + AsyncWrite + Unpin + Send + 'static {
    /// Whether it has records or frames, and so needs to be written through [`Framed`].
    const IS_FRAMED: bool;

    /// As `poll_write_vectored`, for `slices` that make up `run`.
    fn poll_write_run(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
        _run: Run,
    ) -> Poll<io::Result<usize>> {
        Pin::new(self).poll_write_vectored(cx, slices)
    }
}

/// Sends `refusal`, and closes `stream` so that the client can still read it.
pub(crate) async fn close_with(mut stream: impl AsyncRead + AsyncWrite + Unpin, refusal: &[u8]) {
    let close = async {
        stream.write_all(refusal).await?;
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    let _ = tokio::time::timeout(CLOSE_WAIT, close).await;
}

/// A short list of slices that needs no allocation.
pub(crate) struct Slices<'a> {
    all: [IoSlice<'a>; MAX_RUN_SLICES + MAX_PREFIX_SLICES],
    count: usize,
}

impl<'a> Slices<'a> {
    /// The bytes of `slices` that are in `range`, or as many of them as the list can hold.
    pub(crate) fn within(slices: &'a [IoSlice<'_>], range: Range<usize>) -> Self {
        let mut list = Self::joined([], &[]);
        let mut start = 0;
        for slice in slices {
            if start >= range.end || list.count == list.all.len() {
                break;
            }
            let end = slice.len().min(range.end - start);
            list.push(&slice[range.start.saturating_sub(start).min(end)..end]);
            start += slice.len();
        }
        list
    }

    /// A run's `slices`, with `prefix` in front.
    pub(crate) fn joined<const N: usize>(prefix: [&'a [u8]; N], slices: &'a [IoSlice<'_>]) -> Self {
        const { assert!(N <= MAX_PREFIX_SLICES) };
        let mut list = Self { all: [IoSlice::new(&[]); _], count: 0 };
        let parts = prefix.into_iter().chain(slices.iter().map(|slice| &**slice));
        parts.take(N + MAX_RUN_SLICES).for_each(|part| list.push(part));
        list
    }

    fn push(&mut self, part: &'a [u8]) {
        if !part.is_empty() {
            self.all[self.count] = IoSlice::new(part);
            self.count += 1;
        }
    }
}

impl<'a> Deref for Slices<'a> {
    type Target = [IoSlice<'a>];

    fn deref(&self) -> &Self::Target {
        &self.all[..self.count]
    }
}

impl DerefMut for Slices<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.all[..self.count]
    }
}

pub(crate) fn total_bytes(slices: &[IoSlice<'_>]) -> usize {
    slices.iter().map(|slice| slice.len()).sum()
}

/// As much of the start of `slices` as one run may hold.
pub(crate) fn longest_run<'a>(slices: &'a [IoSlice<'_>]) -> Slices<'a> {
    let mut run = Slices::within(slices, 0..MAX_RUN_BYTES);
    run.count = run.count.min(MAX_RUN_SLICES);
    run
}

/// A place in a stream of packets.
#[derive(Clone, Copy, Default)]
enum Position {
    #[default]
    Between,
    /// In a packet's Remaining Length field, of which `bits` have been decoded.
    Length {
        value: u32,
        bits: u8,
    },
    Body {
        missing_bytes: u32,
        is_large: bool,
    },
}

impl Position {
    /// Consumes `bytes` up to the end of the current packet. If it reaches that end, it returns
    /// whether the packet was large.
    fn advance(&mut self, bytes: &mut &[u8]) -> Option<bool> {
        loop {
            *self = match *self {
                Self::Between => {
                    bytes.split_off_first()?;
                    Self::Length { value: 0, bits: 0 }
                }
                Self::Length { value, bits } => {
                    let byte = *bytes.split_off_first()?;
                    let value = value | u32::from(byte & 0x7F) << bits;
                    // The fourth byte is the last that a length can have.
                    if byte & 0x80 != 0 && bits < 21 {
                        Self::Length { value, bits: bits + 7 }
                    } else {
                        let is_large = value as usize > MAX_SMALL_BYTES;
                        Self::Body { missing_bytes: value, is_large }
                    }
                }
                Self::Body { missing_bytes: 0, is_large } => {
                    *self = Self::Between;
                    return Some(is_large);
                }
                Self::Body { .. } if bytes.is_empty() => return None,
                Self::Body { missing_bytes, is_large } => {
                    let count = bytes.len().min(missing_bytes as usize);
                    *bytes = &bytes[count..];
                    Self::Body { missing_bytes: missing_bytes - count as u32, is_large }
                }
            };
        }
    }

    /// The first run in `slices`, which start at this position, and its length.
    fn first_run(mut self, slices: &[IoSlice<'_>]) -> (Run, usize) {
        let (mut whole, mut length) = (None::<(Run, usize)>, 0);
        for slice in slices {
            let mut rest = &**slice;
            length += rest.len();
            while let Some(is_large) = self.advance(&mut rest) {
                if let Some(earlier) = whole.filter(|(run, _)| run.is_large != is_large) {
                    return earlier;
                }
                whole = Some((Run { is_large, missing_bytes: Some(0) }, length - rest.len()));
            }
        }
        let part = match self {
            Self::Body { missing_bytes, is_large } => {
                Run { is_large, missing_bytes: Some(missing_bytes as usize) }
            }
            Self::Between | Self::Length { .. } => Run { is_large: false, missing_bytes: None },
        };
        whole.unwrap_or((part, length))
    }
}

/// Cuts the packets that are written to it into runs for its transport. Reads pass through.
pub(crate) struct Framed<T> {
    transport: T,
    position: Position,
}

impl<T> Framed<T> {
    /// The next byte written must be the first of a packet.
    pub(crate) fn new(transport: T) -> Self {
        Self { transport, position: Position::Between }
    }
}

impl<T: Transport> AsyncRead for Framed<T> {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_read(cx, buffer)
    }
}

impl<T: Transport> AsyncWrite for Framed<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let (run, length) = self.position.first_run(&longest_run(slices));
        if length == 0 {
            return Poll::Ready(Ok(0));
        }
        let written =
            ready!(self.transport.poll_write_run(cx, &Slices::within(slices, 0..length), run))?;
        if written == length && run.missing_bytes == Some(0) {
            self.position = Position::Between;
        } else {
            for slice in Slices::within(slices, 0..written).iter() {
                let mut rest = &**slice;
                while self.position.advance(&mut rest).is_some() {}
            }
        }
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_shutdown(cx)
    }
}
