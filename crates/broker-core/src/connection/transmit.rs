//! Queued output: the runs of bytes that hold it, and the transmit that hands them to the driver.

use std::io::IoSlice;
use std::ops::{AddAssign, SubAssign};
use std::sync::Arc;

use bytes::Buf;

use super::SharedPayload;
use crate::log::Gate;

/// A run is closed at this size, so that buffers stay small enough to reuse.
pub(super) const RUN_BYTES: usize = 56 << 10;

/// The size of some output, split by the limit that each part counts against.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Load {
    /// Live QoS 0 messages, which are dropped past their limit.
    pub(crate) droppable_bytes: usize,
    pub(crate) droppable_messages: u32,
    /// *Paced* messages, which wait in the log instead when there is no room for them.
    pub(crate) paced_bytes: usize,
    /// Every packet but PUBLISH. These are never dropped: past their limit the client is not read.
    pub(crate) reply_bytes: usize,
}

impl Load {
    pub(crate) fn bytes(&self) -> usize {
        self.droppable_bytes + self.paced_bytes + self.reply_bytes
    }
}

impl AddAssign for Load {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.droppable_bytes += other.droppable_bytes;
        self.droppable_messages += other.droppable_messages;
        self.paced_bytes += other.paced_bytes;
        self.reply_bytes += other.reply_bytes;
    }
}

impl SubAssign for Load {
    fn sub_assign(&mut self, other: Self) {
        self.droppable_bytes -= other.droppable_bytes;
        self.droppable_messages -= other.droppable_messages;
        self.paced_bytes -= other.paced_bytes;
        self.reply_bytes -= other.reply_bytes;
    }
}

/// Consecutive bytes of output behind one gate.
#[derive(Debug, Default)]
pub(super) struct Run {
    pub(super) gate: Gate,
    pub(super) bytes: Vec<u8>,
    /// The last packet's payload, if it is large enough to be shared among its recipients.
    pub(super) shared: Option<Arc<SharedPayload>>,
    pub(super) load: Load,
}

/// Bytes to write to a connection, read through [`Buf`].
///
/// The bytes are whole packets, except that a large message from the log is spread over several
/// transmits. Pass a written transmit to [`Broker::handle_sent`](crate::Broker::handle_sent).
#[derive(Debug)]
pub struct Transmit {
    pub(super) runs: Vec<Run>,
    pub(super) written_bytes: usize,
    pub(super) total_bytes: usize,
}

impl Transmit {
    fn unwritten(&self) -> impl Iterator<Item = &[u8]> {
        let mut skip = self.written_bytes;
        let parts = self.runs.iter().flat_map(|run| {
            [Some(&*run.bytes), run.shared.as_ref().map(|payload| &*payload.bytes)]
        });
        parts.flatten().filter_map(move |part| {
            let skipped = skip.min(part.len());
            skip -= skipped;
            (skipped < part.len()).then(|| &part[skipped..])
        })
    }
}

impl Buf for Transmit {
    fn remaining(&self) -> usize {
        self.total_bytes - self.written_bytes
    }

    fn chunk(&self) -> &[u8] {
        self.unwritten().next().unwrap_or_default()
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let pairs = slices.iter_mut().zip(self.unwritten());
        pairs.map(|(slice, part)| *slice = IoSlice::new(part)).count()
    }

    fn advance(&mut self, count: usize) {
        assert!(count <= self.remaining(), "advanced past the end of a transmit");
        self.written_bytes += count;
    }
}
