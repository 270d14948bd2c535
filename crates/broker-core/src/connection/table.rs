//! All connections, and which of them need their driver's attention.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use mqtt_codec::Packet;
use segment_store::Offset;
use slab::Slab;

use super::pool::BufferPool;
use super::{Connection, Phase, SharedPayload, TraceKind, Traced, Traces, Transmit, Writer};
use crate::ids::ConnectionId;
use crate::log::{Gate, MAX_PIECE_BYTES, MIN_PIECE_BYTES};
use crate::reader::Fetches;
use crate::settings::Settings;
use crate::stats::BrokerStats;
use crate::time::{Deadlines, Timestamp};

/// What the broker wants done with a connection's socket.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// Read from the socket.
    Reading,
    /// Apply backpressure by not reading for now: the disk is behind, or the client publishes too
    /// fast or leaves its replies unread.
    Paused,
    /// Close the socket, and release the connection.
    Closed,
}

#[derive(Debug, Default)]
pub(crate) struct Connections {
    slots: Slab<Connection>,
    /// Connections with new output or a new status.
    ready: VecDeque<ConnectionId>,
    /// Connections that wait for a gate, to write or to read.
    gated: Vec<ConnectionId>,
    /// Connections that are not read because they publish too fast.
    throttled: Vec<ConnectionId>,
    deadlines: Deadlines<ConnectionId>,
    pool: BufferPool,
    pub(crate) traces: Traces,
    unfinished_bytes: usize,
}

impl Connections {
    pub(crate) fn insert(&mut self, peer: Option<SocketAddr>, now: Timestamp) -> ConnectionId {
        let new = Connection { peer, opened_at: now, last_heard: now, ..Connection::default() };
        let index = self.slots.insert(new);
        ConnectionId(index.try_into().expect("fewer than 2^32 connections"))
    }

    pub(crate) fn remove(&mut self, id: ConnectionId) {
        self.set_deadline(id, None);
        self.free_buffers(id);
        self.slots.remove(id.index());
    }

    /// Tells the driver to close a connection at once, and discards its remaining output.
    pub(crate) fn abandon(&mut self, id: ConnectionId) {
        self[id].phase = Phase::Abandoned;
        self.free_buffers(id);
        self.mark_ready(id);
    }

    fn free_buffers(&mut self, id: ConnectionId) {
        self.set_unfinished(id, 0);
        self.slots[id.index()].outbox.abandon(&mut self.pool);
    }

    pub(crate) fn drop_deferred(&mut self, id: ConnectionId) {
        self.slots[id.index()].outbox.drop_deferred(&mut self.pool);
    }

    pub(crate) fn release_deferred(&mut self, id: ConnectionId, is_due: impl Fn(Offset) -> bool) {
        if self.slots[id.index()].outbox.release_deferred(is_due, &mut self.pool) {
            self.mark_ready(id);
        }
    }

    /// If a connection's next output is a payload in the log, starts reading its next piece.
    #[inline]
    pub(crate) fn read_ahead(
        &mut self,
        id: ConnectionId,
        fetches: &mut Fetches,
        settings: &Settings,
    ) {
        if self[id].outbox.needs_piece() {
            let max_bytes = self.piece_bytes(settings);
            let start = |payload, len_bytes| fetches.start_piece(id, payload, len_bytes);
            self.slots[id.index()].outbox.start_piece(max_bytes, &mut self.pool, start);
        }
    }

    /// A copy of `bytes` that counts as pending output for as long as it is kept.
    pub(crate) fn keep_pending(&self, bytes: &[u8]) -> Arc<SharedPayload> {
        self.pool.share(bytes)
    }

    /// One more than the highest slot index. A connection never changes its slot.
    pub(crate) fn slot_count(&self) -> usize {
        self.slots.capacity()
    }

    pub(crate) fn at(&self, index: usize) -> Option<&Connection> {
        self.slots.get(index)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (ConnectionId, &Connection)> {
        self.slots.iter().map(|(index, connection)| (ConnectionId(index as u32), connection))
    }

    #[inline]
    pub(crate) fn pending_bytes(&self) -> usize {
        self.pool.pending_bytes()
    }

    #[inline]
    pub(crate) fn unfinished_bytes(&self) -> usize {
        self.unfinished_bytes
    }

    #[inline]
    pub(crate) fn set_unfinished(&mut self, id: ConnectionId, bytes: usize) {
        let bytes = u32::try_from(bytes).expect("no packet is that large");
        let before = std::mem::replace(&mut self[id].unfinished_bytes, bytes);
        self.unfinished_bytes = self.unfinished_bytes + bytes as usize - before as usize;
    }

    /// Whether a live QoS 0 message may be queued.
    #[inline(always)]
    pub(crate) fn has_droppable_room(&self, id: ConnectionId, settings: &Settings) -> bool {
        let load = self[id].outbox.load();
        let is_deep = |depth| load.droppable_messages as usize >= usize::from(depth);
        load.droppable_messages == 0
            || (self[id].outbox.droppable_bytes() < self.allowance(settings)
                && !(self[id].is_blocked && settings.max_queue_depth.is_some_and(is_deep)))
    }

    /// Whether a message that could wait in the log may be queued.
    #[inline(always)]
    pub(crate) fn has_paced_room(&self, id: ConnectionId, settings: &Settings) -> bool {
        self[id].outbox.load().paced_bytes < self.allowance(settings).max(1)
    }

    /// The size of the pieces in which a stored payload is sent. A client holds at most two.
    #[inline]
    pub(crate) fn piece_bytes(&self, settings: &Settings) -> usize {
        (self.allowance(settings) / 2).clamp(MIN_PIECE_BYTES, MAX_PIECE_BYTES)
    }

    /// Whether a new payload of `bytes` must be sent from the log, even to clients that have room.
    #[inline]
    pub(crate) fn is_too_large_to_hold(&self, bytes: usize, settings: &Settings) -> bool {
        bytes > MIN_PIECE_BYTES
            && (bytes > settings.max_pending_bytes.max(MAX_PIECE_BYTES)
                || self.pending_bytes() + bytes > settings.max_total_pending_bytes / 2)
    }

    /// The bytes that one client may have pending. Once half of the total limit is in use, each
    /// client gets an equal share of the other half, so slow clients cannot starve fast ones.
    #[inline]
    fn allowance(&self, settings: &Settings) -> usize {
        let half_bytes = settings.max_total_pending_bytes / 2;
        if self.pending_bytes() < half_bytes {
            return settings.max_pending_bytes;
        }
        settings.max_pending_bytes.min(half_bytes / self.slots.len().max(1))
    }

    /// Stops reading a client that is ahead of its publish rate.
    pub(crate) fn throttle(&mut self, id: ConnectionId, now: Timestamp) {
        let rate = &mut self[id].rate;
        if rate.is_ahead(now) && !std::mem::replace(&mut rate.is_throttled, true) {
            self.throttled.push(id);
        }
    }

    pub(crate) fn end_throttles(&mut self, now: Timestamp) {
        let mut throttled = std::mem::take(&mut self.throttled);
        throttled.retain(|&id| {
            let listed = self.get_mut(id).filter(|connection| connection.rate.is_throttled);
            let Some(connection) = listed else { return false };
            // Time spent throttled does not count against the keep-alive.
            connection.last_heard = now;
            let is_throttled = connection.rate.is_ahead(now);
            connection.rate.is_throttled = is_throttled;
            if !is_throttled {
                self.mark_ready(id);
            }
            is_throttled
        });
        self.throttled = throttled;
    }

    pub(crate) fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.slots.get_mut(id.index())
    }

    pub(crate) fn ids(&self) -> Vec<ConnectionId> {
        self.iter().map(|(id, _)| id).collect()
    }

    #[inline(always)]
    pub(crate) fn writer<'a>(
        &'a mut self,
        id: ConnectionId,
        stats: &'a mut BrokerStats,
    ) -> Writer<'a> {
        self.mark_ready(id);
        let Self { slots, pool, traces, .. } = self;
        Writer { connection: &mut slots[id.index()], pool, stats, traces }
    }

    /// Adds a packet from a traced connection to its trace.
    #[cold]
    pub(crate) fn trace_received(&mut self, id: ConnectionId, packet: &Packet<'_>) {
        self.traces.add(
            &mut self.slots[id.index()],
            TraceKind::Received(packet.name()),
            &Traced(packet),
        );
    }

    /// Adds a note to the connection's trace, if it has one.
    pub(crate) fn trace_note(&mut self, id: ConnectionId, note: fmt::Arguments<'_>) {
        if self[id].trace.is_some() {
            self.traces.add(&mut self.slots[id.index()], TraceKind::Note, &note);
        }
    }

    #[inline]
    pub(crate) fn mark_ready(&mut self, id: ConnectionId) {
        if !std::mem::replace(&mut self[id].is_listed_ready, true) {
            self.ready.push_back(id);
        }
    }

    /// The next ready connection, skipping any that was polled or released since it was listed.
    pub(crate) fn pop_ready(&mut self) -> Option<ConnectionId> {
        loop {
            let id = self.ready.pop_front()?;
            let Some(connection) = self.get_mut(id) else { continue };
            if std::mem::take(&mut connection.is_listed_ready) {
                return Some(id);
            }
        }
    }

    pub(crate) fn take_transmit(&mut self, id: ConnectionId, durable: Offset) -> Option<Transmit> {
        let connection = &mut self[id];
        connection.is_listed_ready = false;
        let transmit = connection.outbox.take(durable);
        if connection.outbox.next_gate().is_some_and(|gate| !gate.is_open(durable)) {
            self.mark_gated(id);
        }
        transmit
    }

    /// Takes back a transmit that has been written, and returns its size.
    pub(crate) fn sent(&mut self, id: ConnectionId, transmit: Transmit) -> usize {
        let connection = &mut self.slots[id.index()];
        connection.is_blocked = false;
        connection.outbox.sent(transmit, &mut self.pool)
    }

    pub(crate) fn mark_gated(&mut self, id: ConnectionId) {
        if !std::mem::replace(&mut self[id].is_listed_gated, true) {
            self.gated.push(id);
        }
    }

    /// Lists as ready each connection that waited for a gate. One whose gate is still closed is
    /// listed as gated again when it is polled.
    pub(crate) fn open_gates(&mut self, durable: Offset) {
        let mut gated = std::mem::take(&mut self.gated);
        gated.retain(|&id| {
            let listed = self.get_mut(id).filter(|connection| connection.is_listed_gated);
            let Some(connection) = listed else { return false };
            let is_paused = !connection.paused_until.is_open(durable);
            connection.is_listed_gated = is_paused;
            self.mark_ready(id);
            is_paused
        });
        self.gated = gated;
    }

    /// Reads again from the connections that were paused until space was freed.
    pub(crate) fn resume_after_freeing(&mut self) {
        for id in self.gated.clone() {
            if let Some(paused) = self.get_mut(id).filter(|found| found.paused_until == Gate::SHUT)
            {
                paused.paused_until = Gate::OPEN;
                self.mark_ready(id);
            }
        }
    }

    pub(crate) fn set_deadline(&mut self, id: ConnectionId, deadline: Option<Timestamp>) {
        self.deadlines.set(id, &mut self.slots[id.index()].deadline, deadline);
    }

    pub(crate) fn pop_due(&mut self, now: Timestamp) -> Option<ConnectionId> {
        self.deadlines.pop_due(now)
    }

    pub(crate) fn trim_buffers(&mut self) {
        self.pool.trim();
    }
}

impl Index<ConnectionId> for Connections {
    type Output = Connection;

    #[inline]
    fn index(&self, id: ConnectionId) -> &Connection {
        &self.slots[id.index()]
    }
}

impl IndexMut<ConnectionId> for Connections {
    #[inline]
    fn index_mut(&mut self, id: ConnectionId) -> &mut Connection {
        &mut self.slots[id.index()]
    }
}
