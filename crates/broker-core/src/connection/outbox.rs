//! The bytes that wait to be written to one connection.
//!
//! Output is first in, first out. A closed gate holds back everything queued after it, and so does
//! a payload that is still being read from the log. So nothing is ever reordered.

use std::collections::VecDeque;
use std::sync::Arc;

use segment_store::{Offset, QueueId};

use super::deferred::Deferred;
use super::pool::BufferPool;
use super::transmit::{Load, RUN_BYTES, Run};
use super::{Outgoing, SharedPayload, Transmit};
use crate::log::{Gate, StoredPayload};
use crate::reader::Ticket;

/// A `Transmit` ends at this size, so that a slow client's outbox frees room in small steps.
const TRANSMIT_BYTES: usize = 256 << 10;
const MAX_TRANSMIT_RUNS: usize = 16;

/// Output that is no longer added to.
#[derive(Debug)]
enum Queued {
    Run(Run),
    InLog(Box<PayloadInLog>),
}

/// The unread part of a payload whose packet head has already been queued.
#[derive(Debug)]
struct PayloadInLog {
    rest: StoredPayload,
    /// The read of the next piece, if under way. The piece already counts as buffered output.
    reading: Option<Ticket>,
}

#[derive(Debug, Default)]
pub(crate) struct Outbox {
    closed: VecDeque<Queued>,
    open: Run,
    /// Present while new QoS 0 messages would overtake older messages that wait in the log.
    deferred: Option<Box<Deferred>>,
    /// All output in this outbox, including the transmit that is being written.
    load: Load,
    /// The part of `load` that is in buffers, and so neither in the log nor in shared payloads.
    buffered_bytes: usize,
}

impl Outbox {
    pub(crate) fn load(&self) -> &Load {
        &self.load
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.load.bytes() == 0
    }

    /// The memory that the queued and deferred QoS 0 messages take.
    #[inline(always)]
    pub(super) fn droppable_bytes(&self) -> usize {
        self.load.droppable_bytes
            + self.deferred.as_ref().map_or(0, |deferred| deferred.overhead_bytes())
    }

    /// All output, less the payloads that are still in the log.
    pub(crate) fn bytes_in_memory(&self) -> usize {
        self.load.bytes() - self.payloads_in_log().map(StoredPayload::unread_bytes).sum::<usize>()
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
        self.count_in(
            load.bytes() - shared.as_ref().map_or(0, |payload| payload.bytes.len()),
            pool,
        );
        self.load += load;
        self.add_to_open_run(load, shared);
    }

    /// As [`Self::appended`], for the head of a packet whose payload is to be read from the log.
    pub(super) fn appended_head(
        &mut self,
        load: Load,
        payload: StoredPayload,
        pool: &mut BufferPool,
    ) {
        let head = Load { paced_bytes: load.paced_bytes - payload.unread_bytes(), ..load };
        self.appended(head, None, pool);
        self.close_run();
        self.load.paced_bytes += payload.unread_bytes();
        self.closed
            .push_back(Queued::InLog(Box::new(PayloadInLog { rest: payload, reading: None })));
    }

    /// The gate of the next bytes to leave, if there are any in memory.
    pub(crate) fn next_gate(&self) -> Option<Gate> {
        match self.closed.front() {
            Some(Queued::Run(run)) => Some(run.gate),
            Some(Queued::InLog(_)) => None,
            None => (!self.open.bytes.is_empty()).then_some(self.open.gate),
        }
    }

    pub(crate) fn take(&mut self, durable: Offset) -> Option<Transmit> {
        let mut transmit = Transmit { runs: Vec::new(), written_bytes: 0, total_bytes: 0 };
        while self.next_gate().is_some_and(|gate| gate.is_open(durable))
            && transmit.total_bytes < TRANSMIT_BYTES
            && transmit.runs.len() < MAX_TRANSMIT_RUNS
        {
            let run = match self.closed.pop_front() {
                Some(Queued::Run(run)) => run,
                Some(Queued::InLog(_)) => unreachable!("a payload in the log has no gate"),
                None => self.take_open_run(),
            };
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

    /// Discards all output. A transmit that is being written may still be passed to [`Self::sent`].
    pub(super) fn abandon(&mut self, pool: &mut BufferPool) {
        self.drop_deferred(pool);
        self.close_run();
        for queued in std::mem::take(&mut self.closed) {
            match queued {
                Queued::Run(run) => self.load -= run.load,
                Queued::InLog(payload) => self.load.paced_bytes -= payload.rest.unread_bytes(),
            }
        }
        self.count_out(self.buffered_bytes, pool);
    }

    #[inline(always)]
    fn add_to_open_run(&mut self, load: Load, shared: Option<Arc<SharedPayload>>) {
        self.open.load += load;
        if shared.is_some() || self.open.bytes.len() >= RUN_BYTES {
            self.open.shared = shared;
            self.close_run();
        }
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

    #[inline(never)]
    fn close_run(&mut self) {
        if !self.open.bytes.is_empty() {
            let run = self.take_open_run();
            self.closed.push_back(Queued::Run(run));
        }
    }

    fn take_open_run(&mut self) -> Run {
        let next = Run { gate: self.open.gate, ..Run::default() };
        std::mem::replace(&mut self.open, next)
    }
}

/// QoS 0 messages that wait for their turn.
impl Outbox {
    #[inline(always)]
    pub(crate) fn is_deferring(&self) -> bool {
        self.deferred.is_some()
    }

    /// From now on, QoS 0 messages wait for the session's stored messages below `mark`.
    #[inline]
    pub(super) fn defer_behind(&mut self, mark: Offset) {
        let deferred = self.deferred.get_or_insert_with(|| Box::new(Deferred::new(mark)));
        deferred.mark = deferred.mark.max(mark);
    }

    /// Keeps a prepared QoS 0 message back until [`Self::release_deferred`].
    #[cold]
    pub(super) fn defer(
        &mut self,
        gate: Gate,
        load: Load,
        outgoing: &mut Outgoing<'_>,
        pool: &mut BufferPool,
    ) {
        let run = self.deferred.as_mut().expect("the outbox is deferring").last_run();
        let before_bytes = run.bytes.len();
        run.shared = (!outgoing.write(None, &mut run.bytes)).then(|| outgoing.share_payload(pool));
        run.gate = run.gate.max(gate);
        run.load += load;
        let added_bytes = run.bytes.len() - before_bytes;
        self.load += load;
        self.count_in(added_bytes, pool);
    }

    /// Queues the deferred messages whose mark `is_due`, and stops deferring if the mark for new
    /// messages is due too. Returns whether it queued any.
    pub(super) fn release_deferred(
        &mut self,
        is_due: impl Fn(Offset) -> bool,
        pool: &mut BufferPool,
    ) -> bool {
        let mut has_queued = false;
        while let Some(run) = self.deferred.as_mut().and_then(|deferred| deferred.pop_due(&is_due))
        {
            self.hold(run.gate);
            self.buffer(pool).extend_from_slice(&run.bytes);
            self.add_to_open_run(run.load, run.shared);
            has_queued = true;
        }
        self.deferred.take_if(|deferred| is_due(deferred.mark));
        has_queued
    }

    pub(super) fn drop_deferred(&mut self, pool: &mut BufferPool) {
        let Some(mut deferred) = self.deferred.take() else { return };
        while let Some(run) = deferred.pop_due(|_| true) {
            self.load -= run.load;
            self.count_out(run.bytes.len(), pool);
        }
    }
}

/// Payloads that are sent from the log.
impl Outbox {
    /// The records whose payloads are still being sent, and which a snapshot must therefore pin.
    pub(crate) fn pinned_records(&self) -> impl Iterator<Item = (QueueId, Offset)> {
        self.payloads_in_log().map(|payload| payload.location)
    }

    /// Whether the next bytes to send are in the log, with no read under way. Reading only then
    /// keeps at most two pieces in memory: the one being written, and the next.
    #[inline]
    pub(super) fn needs_piece(&self) -> bool {
        matches!(self.closed.front(), Some(Queued::InLog(payload)) if payload.reading.is_none())
    }

    /// Calls `start` to begin the read of the next piece, of at most `max_bytes`.
    pub(super) fn start_piece(
        &mut self,
        max_bytes: usize,
        pool: &mut BufferPool,
        start: impl FnOnce(StoredPayload, usize) -> Ticket,
    ) {
        let Some(Queued::InLog(payload)) = self.closed.front_mut() else { return };
        let len_bytes = max_bytes.min(payload.rest.unread_bytes());
        payload.reading = Some(start(payload.rest.clone(), len_bytes));
        self.count_in(len_bytes, pool);
    }

    pub(crate) fn awaits_piece(&self, ticket: Ticket) -> bool {
        matches!(self.closed.front(), Some(Queued::InLog(payload)) if payload.reading == Some(ticket))
    }

    /// Queues the [awaited](Self::awaits_piece) piece, ahead of the `rest` of its payload.
    pub(crate) fn add_piece(&mut self, bytes: Vec<u8>, rest: StoredPayload) {
        self.closed.pop_front();
        if rest.unread_bytes() > 0 {
            self.closed.push_front(Queued::InLog(Box::new(PayloadInLog { rest, reading: None })));
        }
        let load = Load { paced_bytes: bytes.len(), ..Load::default() };
        self.closed.push_front(Queued::Run(Run { bytes, load, ..Run::default() }));
    }

    fn payloads_in_log(&self) -> impl Iterator<Item = &StoredPayload> {
        self.closed.iter().filter_map(|queued| match queued {
            Queued::InLog(payload) => Some(&payload.rest),
            Queued::Run(_) => None,
        })
    }
}
