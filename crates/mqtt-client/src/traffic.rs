//! Counts bytes at the socket, beneath TLS and WebSocket. That is what a link bills for, and it
//! lets a partly received record or frame show that the link is alive.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tokio_util::io::{InspectReader, InspectWriter};

use crate::transport::Stream;

/// Bytes written to and read from sockets, without TCP's own headers. Clones share their counts.
#[derive(Debug, Clone, Default)]
pub struct Traffic(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    sent: AtomicU64,
    received: AtomicU64,
}

impl Traffic {
    /// Bytes written.
    pub fn sent_bytes(&self) -> u64 {
        self.0.sent.load(Relaxed)
    }

    /// Bytes read.
    pub fn received_bytes(&self) -> u64 {
        self.0.received.load(Relaxed)
    }

    pub(crate) fn meter<S: Stream>(&self, stream: S) -> impl Stream + use<S> {
        let (reads, writes) = (Arc::clone(&self.0), Arc::clone(&self.0));
        let stream = InspectReader::new(stream, move |bytes| {
            reads.received.fetch_add(bytes.len() as u64, Relaxed);
        });
        InspectWriter::new(stream, move |bytes| {
            writes.sent.fetch_add(bytes.len() as u64, Relaxed);
        })
    }
}
