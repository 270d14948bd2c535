//! Stream compression of a whole connection, between peers that both support it.
//!
//! CONNECT offers it with a user property, and CONNACK agrees with the same. Those two packets are
//! plain. All that follows is raw DEFLATE (RFC 1951), so a message is coded against the 32 KiB that
//! came before it, and a stream is flushed for each burst, not each packet.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress, Status};
use mqtt_codec::{ConnAck, Packet, Properties, PropertiesBuf, Property, Version};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::transport::{Buffer, CHUNK_BYTES};

pub(crate) const OFFER: Property<'static> = Property::UserProperty("holdfast-compress", "deflate");

/// The most that one read inflates or one write deflates. It also bounds the write buffer.
const STEP_BYTES: usize = 32 << 10;
/// The lowest DEFLATE level with lazy matching. Higher ones gain little.
const LEVEL: u32 = 7;

/// The compressed stream of [`Options::compress`](crate::Options::compress). A broker that supports
/// it wraps its side of the connection with [`Compressed::accept`].
///
/// It holds under 512 KiB whatever the peer sends, since it expands only into its reader's buffer.
/// One byte received yields 1,032 at most, and bytes that do not compress grow by under 1%.
#[derive(Debug)]
pub struct Compressed<S> {
    stream: S,
    /// The CONNACK written so far, held back until the agreement can be added to it.
    connack: Option<Vec<u8>>,
    deflate: Compress,
    inflate: Decompress,
    unwritten: Buffer,
    unread: Buffer,
    is_flush_due: bool,
}

pub(crate) fn is_named_in(properties: Properties<'_>) -> bool {
    properties.iter().any(|property| property == OFFER)
}

impl<S> Compressed<S> {
    /// For a broker that has read `connect` from `stream`. Wraps the stream if `connect` is exactly
    /// one CONNECT that offers compression, and otherwise gives the stream back.
    ///
    /// The first packet written must be the CONNACK, to which this adds the agreement.
    pub fn accept(stream: S, connect: &[u8]) -> Result<Self, S> {
        match Packet::decode(connect, Version::V5, connect.len()) {
            Ok(Some((Packet::Connect(offer), bytes)))
                if bytes == connect.len() && is_named_in(offer.properties) =>
            {
                Ok(Self { connack: Some(Vec::new()), ..Self::new(stream, Buffer::default()) })
            }
            _ => Err(stream),
        }
    }

    /// `unread` holds compressed bytes that were already read from `stream`.
    pub(crate) fn new(stream: S, unread: Buffer) -> Self {
        Self {
            stream,
            connack: None,
            deflate: Compress::new(Compression::new(LEVEL), false),
            inflate: Decompress::new(false),
            unwritten: Buffer::default(),
            unread,
            is_flush_due: false,
        }
    }

    /// Buffers the CONNACK until it is whole, then queues it with the agreement added.
    fn buffer_connack(&mut self, written: Vec<u8>) -> io::Result<()> {
        let decoded =
            Packet::decode(&written, Version::V5, usize::MAX).map_err(io::Error::other)?;
        let (connack, bytes) = match decoded {
            Some((Packet::ConnAck(connack), bytes)) => (connack, bytes),
            Some(_) => return Err(io::Error::other("the first packet is not CONNACK")),
            None => {
                self.connack = Some(written);
                return Ok(());
            }
        };
        let mut properties = PropertiesBuf::new();
        properties.extend_from(connack.properties);
        properties.push(OFFER).map_err(io::Error::other)?;
        let connack =
            Packet::ConnAck(ConnAck { properties: properties.as_properties(), ..connack });
        connack.encode(Version::V5, self.unwritten.back()).map_err(io::Error::other)?;
        self.compress(&written[bytes..])
    }

    fn compress(&mut self, input: &[u8]) -> io::Result<()> {
        if !input.is_empty() {
            self.is_flush_due = true;
            self.run_deflate(input, FlushCompress::None)?;
        }
        Ok(())
    }

    fn run_deflate(&mut self, mut input: &[u8], flush: FlushCompress) -> io::Result<()> {
        let output = self.unwritten.back();
        loop {
            output.reserve(CHUNK_BYTES);
            let before = self.deflate.total_in();
            self.deflate.compress_vec(input, output, flush)?;
            input = &input[(self.deflate.total_in() - before) as usize..];
            // The encoder has finished when it leaves output space unused.
            if input.is_empty() && output.len() < output.capacity() {
                return Ok(());
            }
        }
    }
}

impl<S: AsyncWrite + Unpin> Compressed<S> {
    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unwritten.unused().is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, self.unwritten.unused()))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.unwritten.take(written),
            };
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Compressed<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, inflate, unread, .. } = &mut *self;
        while buffer.remaining() > 0 {
            let output = buffer.initialize_unfilled_to(buffer.remaining().min(STEP_BYTES));
            let (read, expanded) = (inflate.total_in(), inflate.total_out());
            let status = inflate.decompress(unread.unused(), output, FlushDecompress::None);
            let status =
                status.map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))?;
            unread.take((inflate.total_in() - read) as usize);
            buffer.advance((inflate.total_out() - expanded) as usize);
            if inflate.total_out() > expanded || status == Status::StreamEnd {
                break;
            }
            let mut space = [0; CHUNK_BYTES];
            let mut more = ReadBuf::new(&mut space);
            ready!(Pin::new(&mut *stream).poll_read(cx, &mut more))?;
            if more.filled().is_empty() {
                break;
            }
            unread.back().extend_from_slice(more.filled());
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Compressed<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.unwritten.unused().len() >= CHUNK_BYTES {
            ready!(self.poll_drain(cx))?;
        }
        let step = &bytes[..bytes.len().min(STEP_BYTES)];
        match self.connack.take() {
            Some(begun) => self.buffer_connack([&begun, step].concat())?,
            None => self.compress(step)?,
        }
        Poll::Ready(Ok(step.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.is_flush_due) {
            // A partial flush costs 10 bits, where a flush to a byte boundary costs 5 bytes.
            self.run_deflate(&[], FlushCompress::Partial)?;
        }
        ready!(self.poll_drain(cx))?;
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    fn wrap<S>(stream: S) -> Compressed<S> {
        Compressed::new(stream, Buffer::default())
    }

    async fn compressed(bytes: &[u8]) -> Vec<u8> {
        let mut writer = wrap(Vec::new());
        writer.write_all(bytes).await.unwrap();
        writer.flush().await.unwrap();
        writer.stream
    }

    #[tokio::test(start_paused = true)]
    async fn each_burst_can_be_read_in_full_once_it_is_flushed() {
        let mut random = fastrand::Rng::with_seed(1);
        let (near, far) = duplex(61);
        let (mut near, mut far) = (wrap(near), wrap(far));
        for round in 0..600 {
            let (length, alphabet) = (random.usize(1..=2 << (round % 16)), random.u8(..));
            let burst: Vec<_> = (0..length).map(|_| random.u8(..=alphabet)).collect();
            let mut came = vec![0; length];
            let writing = async { near.write_all(&burst).await.and(near.flush().await) };
            let both = async { tokio::try_join!(writing, far.read_exact(&mut came)) };
            tokio::time::timeout(std::time::Duration::from_secs(1), both).await.unwrap().unwrap();
            assert_eq!(came, burst);
        }
    }

    #[tokio::test]
    async fn noise_grows_by_under_one_percent() {
        let mut noise = vec![0; 100_000];
        fastrand::Rng::with_seed(2).fill(&mut noise);
        assert!(compressed(&noise).await.len() < 101_000);
    }

    #[tokio::test]
    async fn a_long_run_is_expanded_a_step_at_a_time() {
        let small = compressed(&vec![0; 2 << 20]).await;
        let (mut reader, mut space, mut total) = (wrap(&small[..]), vec![0; 1 << 20], 0);
        while let count @ 1.. = reader.read(&mut space).await.unwrap() {
            assert!(count <= STEP_BYTES && reader.unread.unused().len() <= CHUNK_BYTES);
            total += count;
        }
        assert_eq!(total, 2 << 20);
    }

    #[tokio::test]
    async fn bytes_that_are_not_deflate_are_bad_input() {
        let error = wrap(&[0xff; 9][..]).read(&mut [0; 9]).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }
}
