//! Keeps TLS records short where they carry small packets.
//!
//! A client must hold a whole record to decrypt it, and a small device has a buffer for its own
//! messages, not for the 16 KiB that TLS allows. Large packets still fill whole records.

use std::io::{self, IoSlice, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::AsyncWrite;
use tokio_rustls::server::TlsStream;

use crate::framing::{Run, Slices, Transport, total_bytes};

const HEADER_BYTES: usize = 5;
/// The most that encryption adds to a record: the nonce and the tag of AES-GCM in TLS 1.2.
pub(super) const CIPHER_BYTES: usize = 8 + 16;
/// What fits in a record that takes 4 KiB on the wire.
const SHARED_RECORD_PAYLOAD_BYTES: usize = 4096 - HEADER_BYTES - CIPHER_BYTES;

impl<S: Transport> Transport for Box<TlsStream<S>> {
    const IS_FRAMED: bool = true;

    fn poll_write_run(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
        run: Run,
    ) -> Poll<io::Result<usize>> {
        let length = total_bytes(slices);
        if run.is_large || length <= SHARED_RECORD_PAYLOAD_BYTES {
            return Pin::new(self).poll_write_vectored(cx, slices);
        }
        // Each write to rustls starts a record. All are queued first, to leave in one system call.
        let mut queued = 0;
        while queued == 0 {
            ready!(Pin::new(&mut *self).poll_flush(cx))?;
            let mut writer = self.get_mut().1.writer();
            while queued < length {
                let record = Slices::within(slices, queued..queued + SHARED_RECORD_PAYLOAD_BYTES);
                match writer.write_vectored(&record)? {
                    0 => break,
                    count => queued += count,
                }
            }
        }
        // What the socket does not take now leaves with the next write or flush.
        let _ = Pin::new(self).poll_flush(cx)?;
        Poll::Ready(Ok(queued))
    }
}
