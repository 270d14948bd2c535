//! The memory that output takes: buffers to reuse, payloads to share, and how much is in use.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::transmit::RUN_BYTES;

/// Reuses output buffers, so that a busy broker allocates none. An idle broker frees them.
#[derive(Debug, Default)]
pub(crate) struct BufferPool {
    buffers: Vec<Vec<u8>>,
    /// How many buffers have stayed in the pool since the last trim.
    unused: usize,
    /// The bytes of output in the buffers that outboxes hold.
    pub(super) buffered_bytes: usize,
    shared_bytes: Arc<AtomicUsize>,
}

impl BufferPool {
    /// All output that has not been written, with a shared payload counted once.
    #[inline]
    pub(super) fn pending_bytes(&self) -> usize {
        self.buffered_bytes + self.shared_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn trim(&mut self) {
        self.buffers.drain(..self.unused);
        self.unused = self.buffers.len();
    }

    pub(super) fn take(&mut self) -> Vec<u8> {
        let buffer = self.buffers.pop().unwrap_or_default();
        self.unused = self.unused.min(self.buffers.len());
        buffer
    }

    pub(super) fn give(&mut self, mut buffer: Vec<u8>) {
        if buffer.capacity() <= 2 * RUN_BYTES {
            buffer.clear();
            self.buffers.push(buffer);
        }
    }

    pub(super) fn share(&self, payload: &[u8]) -> Arc<SharedPayload> {
        self.shared_bytes.fetch_add(payload.len(), Ordering::Relaxed);
        Arc::new(SharedPayload { bytes: payload.into(), total: self.shared_bytes.clone() })
    }
}

/// A large payload, which counts as pending until its last recipient has been sent it.
#[derive(Debug)]
pub(crate) struct SharedPayload {
    pub(crate) bytes: Box<[u8]>,
    total: Arc<AtomicUsize>,
}

impl Drop for SharedPayload {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes.len(), Ordering::Relaxed);
    }
}
