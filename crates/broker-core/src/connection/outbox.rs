//! The bytes that wait to be written to one connection.
//!
//! Output is first in, first out: a gate holds everything queued after it, so gates never reorder.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::{AddAssign, SubAssign};
use std::sync::Arc;

use bytes::Buf;
use segment_store::Offset;

use super::outgoing::Outgoing;
use super::pool::{BufferPool, SharedPayload};
use crate::journal::Gate;

/// A run is closed at this size, so that buffers stay small enough to reuse.
pub(super) const RUN_BYTES: usize = 56 << 10;
/// A transmit is closed at this size, so that a slow client's room returns a piece at a time.
const TRANSMIT_BYTES: usize = 256 << 10;
const MAX_TRANSMIT_RUNS: usize = 16;

/// How much output there is, by the limit that it counts against.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Load {
    /// Live QoS 0 messages, which are dropped past their limit.
    pub(crate) droppable_bytes: usize,
    pub(crate) droppable_messages: u32,
    /// Messages that wait in the log when there is no room for them.
    pub(crate) paced_bytes: usize,
    /// Everything but PUBLISH. Never dropped: past its limit the client is not read.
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

/// Whole packets behind one gate.
#[derive(Debug, Default)]
struct Run {
    gate: Gate,
    bytes: Vec<u8>,
    /// The last packet's payload, if it is large enough to be shared among its recipients.
    shared: Option<Arc<SharedPayload>>,
    load: Load,
}

/// Only the last run may be added to, and none is empty.
#[derive(Debug, Default)]
struct Deferred(Vec<Run>);

#[derive(Debug, Default)]
pub(crate) struct Outbox {
    closed: VecDeque<Run>,
    open: Run,
    /// Live QoS 0 messages that must not overtake retained ones.
    deferred: Option<Box<Deferred>>,
    /// Everything above, and the transmit that is being written.
    load: Load,
    /// The part of that which is not in shared payloads.
    buffered_bytes: usize,
}

impl Outbox {
    pub(crate) fn load(&self) -> &Load {
        &self.load
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.load.bytes() == 0
    }

    /// Holds all that is queued from now on until `gate` opens.
    #[inline(always)]
    pub(crate) fn hold(&mut self, gate: Gate) {
        if gate > self.open.gate {
            self.close_run();
            self.open.gate = gate;
        }
    }

    /// The buffer to append one packet to, before accounting for it with [`Self::appended`].
    #[inline(always)]
    pub(crate) fn buffer(&mut self, pool: &mut BufferPool) -> &mut Vec<u8> {
        if self.open.bytes.capacity() == 0 {
            self.open.bytes = pool.take();
        }
        &mut self.open.bytes
    }

    #[inline(always)]
    pub(crate) fn appended(
        &mut self,
        load: Load,
        shared: Option<Arc<SharedPayload>>,
        pool: &mut BufferPool,
    ) {
        self.count_in(load.bytes() - shared.as_ref().map_or(0, |own| own.bytes.len()), pool);
        self.load += load;
        self.open.load += load;
        if shared.is_some() || self.open.bytes.len() >= RUN_BYTES {
            self.open.shared = shared;
            self.close_run();
        }
    }

    pub(crate) fn is_deferring(&self) -> bool {
        self.deferred.is_some()
    }

    pub(crate) fn start_deferring(&mut self) {
        self.deferred.get_or_insert_default();
    }

    /// Keeps a prepared QoS 0 message back until [`Self::stop_deferring`].
    #[cold]
    pub(super) fn defer(
        &mut self,
        gate: Gate,
        load: Load,
        outgoing: &mut Outgoing<'_>,
        pool: &mut BufferPool,
    ) {
        let Deferred(runs) = &mut **self.deferred.get_or_insert_default();
        let mut run = runs.pop_if(|last| last.shared.is_none()).unwrap_or_default();
        let before_bytes = run.bytes.len();
        run.shared = (!outgoing.write(None, &mut run.bytes)).then(|| outgoing.share_payload(pool));
        run.gate = run.gate.max(gate);
        run.load += load;
        let added_bytes = run.bytes.len() - before_bytes;
        runs.push(run);
        self.load += load;
        self.count_in(added_bytes, pool);
    }

    /// Queues what was deferred.
    pub(crate) fn stop_deferring(&mut self) {
        for run in self.deferred.take().map(|own| own.0).unwrap_or_default() {
            self.close_run();
            self.open.gate = run.gate.max(self.open.gate);
            self.closed.push_back(Run { gate: self.open.gate, ..run });
        }
    }

    pub(super) fn drop_deferred(&mut self, pool: &mut BufferPool) {
        for run in self.deferred.take().map(|own| own.0).unwrap_or_default() {
            self.load -= run.load;
            self.count_out(run.bytes.len(), pool);
        }
    }

    /// Gives up all output. A transmit that is out may still come back.
    pub(super) fn abandon(&mut self, pool: &mut BufferPool) {
        self.drop_deferred(pool);
        self.close_run();
        std::mem::take(&mut self.closed).into_iter().for_each(|run| self.load -= run.load);
        self.count_out(self.buffered_bytes, pool);
    }

    /// The gate of the next bytes to leave, if there are any.
    pub(crate) fn next_gate(&self) -> Option<Gate> {
        self.runs().next().map(|run| run.gate)
    }

    pub(crate) fn take(&mut self, durable: Offset) -> Option<Transmit> {
        let mut transmit = Transmit { runs: Vec::new(), written_bytes: 0, total_bytes: 0 };
        while self.next_gate().is_some_and(|gate| gate.is_open(durable))
            && transmit.total_bytes < TRANSMIT_BYTES
            && transmit.runs.len() < MAX_TRANSMIT_RUNS
        {
            let run = self.closed.pop_front().unwrap_or_else(|| self.take_open_run());
            transmit.total_bytes += run.load.bytes();
            transmit.runs.push(run);
        }
        if self.closed.is_empty() {
            self.closed = VecDeque::new();
        }
        (transmit.total_bytes > 0).then_some(transmit)
    }

    /// Takes back a transmit that has been written, and returns its size.
    pub(crate) fn sent(&mut self, transmit: Transmit, pool: &mut BufferPool) -> usize {
        for run in transmit.runs {
            self.load -= run.load;
            self.count_out(run.bytes.len(), pool);
            pool.give(run.bytes);
        }
        transmit.total_bytes
    }

    #[inline]
    fn count_in(&mut self, bytes: usize, pool: &mut BufferPool) {
        self.buffered_bytes += bytes;
        pool.buffered_bytes += bytes;
    }

    fn count_out(&mut self, bytes: usize, pool: &mut BufferPool) {
        let bytes = bytes.min(self.buffered_bytes);
        self.buffered_bytes -= bytes;
        pool.buffered_bytes -= bytes;
    }

    fn runs(&self) -> impl Iterator<Item = &Run> {
        self.closed.iter().chain((!self.open.bytes.is_empty()).then_some(&self.open))
    }

    #[inline(never)]
    fn close_run(&mut self) {
        if !self.open.bytes.is_empty() {
            let run = self.take_open_run();
            self.closed.push_back(run);
        }
    }

    fn take_open_run(&mut self) -> Run {
        let next = Run { gate: self.open.gate, ..Run::default() };
        std::mem::replace(&mut self.open, next)
    }
}

/// Whole packets to write to a connection, read through [`Buf`].
///
/// Once written it goes back to [`Broker::handle_sent`](crate::Broker::handle_sent).
#[derive(Debug)]
pub struct Transmit {
    runs: Vec<Run>,
    written_bytes: usize,
    total_bytes: usize,
}

impl Transmit {
    fn unwritten(&self) -> impl Iterator<Item = &[u8]> {
        let mut skip = self.written_bytes;
        let parts = self
            .runs
            .iter()
            .flat_map(|run| [Some(&*run.bytes), run.shared.as_ref().map(|own| &*own.bytes)]);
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
