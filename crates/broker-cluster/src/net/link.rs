//! A connection between two nodes, in frames: a length, a CRC32C, and that many bytes.
//!
//! The CRC catches damage that TCP's checksum misses. Only TLS stops deliberate changes.

use std::io;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{
    AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, ReadHalf, WriteHalf,
};

use crate::raft::PART_BYTES;

const HEADER_BYTES: usize = 8;

/// Well above the largest request, which is about twice [`PART_BYTES`].
pub(super) const MAX_FRAME_BYTES: usize = 3 << 20;

pub(super) trait Transport: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Transport for T {}

/// After an error, or a call that was cancelled, a link must be dropped.
pub(crate) struct Link {
    pub(crate) reader: Reader,
    pub(crate) writer: Writer,
}

pub(crate) struct Reader {
    stream: BufReader<ReadHalf<Box<dyn Transport>>>,
    buffer: Vec<u8>,
    pub(super) max_bytes: usize,
}

pub(crate) struct Writer(WriteHalf<Box<dyn Transport>>);

/// A frame being filled, with room left for its header.
pub(crate) struct Frame(Vec<u8>);

impl Link {
    pub(super) fn new(stream: impl Transport + 'static, max_bytes: usize) -> Self {
        let (reader, writer) = tokio::io::split(Box::new(stream) as Box<dyn Transport>);
        let reader = Reader { stream: BufReader::new(reader), buffer: Vec::new(), max_bytes };
        Self { reader, writer: Writer(writer) }
    }

    #[cfg(test)]
    pub(crate) fn pair() -> (Self, Self) {
        let (left, right) = tokio::io::duplex(64 << 10);
        (Self::new(left, MAX_FRAME_BYTES), Self::new(right, MAX_FRAME_BYTES))
    }

    pub(crate) async fn send(&mut self, message: &(impl Serialize + Sync)) -> io::Result<()> {
        let mut frame = Frame::new();
        postcard::to_io(message, frame.bytes()).map_err(invalid)?;
        self.writer.write(frame).await
    }

    pub(crate) async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        postcard::from_bytes(self.reader.read().await?).map_err(invalid)
    }

    /// Sends a message of any size, as frames that end with an empty one. `limit` is per frame.
    pub(crate) async fn send_long(
        &mut self,
        message: &(impl Serialize + Sync),
        limit: Duration,
    ) -> io::Result<()> {
        let bytes = postcard::to_stdvec(message).map_err(invalid)?;
        for part in bytes.chunks(PART_BYTES).chain([&[][..]]) {
            within(limit, self.writer.write(Frame::of(part))).await?;
        }
        Ok(())
    }

    pub(crate) async fn receive_long<T: DeserializeOwned>(
        &mut self,
        limit: Duration,
    ) -> io::Result<T> {
        let mut bytes = Vec::new();
        loop {
            match within(limit, self.reader.read()).await? {
                [] => return postcard::from_bytes(&bytes).map_err(invalid),
                part => bytes.extend_from_slice(part),
            }
        }
    }
}

impl Reader {
    pub(crate) async fn read(&mut self) -> io::Result<&[u8]> {
        let len_bytes = self.stream.read_u32_le().await.map_err(shorten)? as usize;
        if len_bytes > self.max_bytes {
            return Err(invalid(format!("a frame of {len_bytes} bytes is over the limit")));
        }
        let checksum = self.stream.read_u32_le().await.map_err(shorten)?;
        if self.buffer.len() < len_bytes {
            self.buffer.resize(len_bytes, 0);
        }
        let frame = &mut self.buffer[..len_bytes];
        self.stream.read_exact(frame).await.map_err(shorten)?;
        let is_intact = crc32c::crc32c(frame) == checksum;
        if is_intact { Ok(frame) } else { Err(invalid("a frame is damaged")) }
    }
}

impl Writer {
    pub(crate) async fn write(&mut self, Frame(mut bytes): Frame) -> io::Result<()> {
        let (header, body) = bytes.split_at_mut(HEADER_BYTES);
        header[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
        header[4..].copy_from_slice(&crc32c::crc32c(body).to_le_bytes());
        self.0.write_all(&bytes).await?;
        self.0.flush().await
    }
}

impl Frame {
    pub(crate) fn new() -> Self {
        Self(vec![0; HEADER_BYTES])
    }

    pub(super) fn of(bytes: &[u8]) -> Self {
        Self([&[0; HEADER_BYTES], bytes].concat())
    }

    pub(crate) fn bytes(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }

    pub(crate) fn len_bytes(&self) -> usize {
        self.0.len() - HEADER_BYTES
    }
}

pub(crate) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, "it does not answer");
    tokio::time::timeout(limit, work).await.map_err(late)?
}

/// Shortens rustls's long error for a peer that closed without `close_notify`, as nodes do.
fn shorten(cause: io::Error) -> io::Error {
    match cause.kind() {
        kind @ io::ErrorKind::UnexpectedEof => io::Error::new(kind, "it hung up"),
        _ => cause,
    }
}

pub(crate) fn invalid(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}
