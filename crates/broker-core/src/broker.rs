//! The state machine's face: `handle_*` takes events and the time, and `poll_*` hands back work.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use segment_store::{Batch, Offset, Snapshot, Space};

use crate::access::{Authorizer, Login};
use crate::admin::Admin;
use crate::audit::Audit;
use crate::dispatch::Queues;
use crate::fetch::Outcome;
use crate::journal::Gate;
use crate::protocol::{self, Cause, Scratch};
use crate::record::Record;
use crate::snapshot::Snapshots;
use crate::state::State;
use crate::time::Timestamp;
use crate::{
    BrokerStats, ConnectionId, Fetch, Fetched, Packets, Persistence, PersistenceError, Replay,
    Settings, Status, Transmit, recovery, stored_text,
};

/// How long QoS 1 progress stays unrecorded. What a crash then repeats is about this much traffic.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// While the disk is behind, a client that has sent this much of one packet is paused.
const LARGE_PACKET_BYTES: usize = 256 << 10;

/// An MQTT broker that does no I/O and reads no clock.
///
/// After any event its driver has four things to poll:
///
/// | Poll | Do | Report |
/// |---|---|---|
/// | [`poll_ready`](Self::poll_ready), [`poll_transmit`](Self::poll_transmit) | write to the socket | [`handle_sent`](Self::handle_sent) |
/// | [`poll_batch`](Self::poll_batch) | [`Persistence::commit`] | [`handle_durable`](Self::handle_durable) |
/// | [`poll_fetch`](Self::poll_fetch) | [`Fetch::run`] | [`handle_fetched`](Self::handle_fetched) |
/// | [`poll_snapshot`](Self::poll_snapshot) | [`Persistence::reclaim`] | |
///
/// None of that work needs the broker, so it can run on other threads, outside any lock.
///
/// # Panics
///
/// Methods that take a [`ConnectionId`] panic if it has been released.
pub struct Broker {
    state: State,
    scratch: Scratch,
    snapshots: Snapshots,
    audit: Audit,
    progress_due: Timestamp,
    is_stopped: bool,
}

impl Broker {
    /// How often to call [`handle_tick`](Self::handle_tick), and so how late a deadline may be met.
    pub const TICK: Duration = Duration::from_millis(100);

    /// Rebuilds the broker that `persistence` holds, or starts a new one if it is empty.
    pub fn recover(
        persistence: &dyn Persistence,
        settings: Settings,
        now: Instant,
        wall: SystemTime,
    ) -> Result<Self, PersistenceError> {
        Self::resume(Replay::read(persistence, &settings)?, persistence, settings, now, wall)
    }

    /// As [`recover`](Self::recover), from a replay of `persistence` that has been made already.
    pub fn resume(
        replay: Replay,
        persistence: &dyn Persistence,
        settings: Settings,
        now: Instant,
        wall: SystemTime,
    ) -> Result<Self, PersistenceError> {
        let (state, snapshots) = recovery::recover(replay, persistence, settings, now, wall)?;
        let (scratch, audit, progress_due) = Default::default();
        Ok(Self { state, scratch, snapshots, audit, progress_due, is_stopped: false })
    }

    /// Takes on a new connection. `peer` is for logs, and is none for a client in this process.
    pub fn accept(&mut self, peer: Option<SocketAddr>, now: Instant) -> ConnectionId {
        let State { clock, connections, settings, stats, .. } = &mut self.state;
        clock.advance(now);
        stats.connections_opened += 1;
        let id = connections.insert(peer, clock.now());
        connections.set_deadline(id, Some(clock.now().after(settings.connect_timeout)));
        if self.is_stopped {
            protocol::close(&mut self.state, id, Cause::Stopping);
        }
        id
    }

    /// Says who the client is, before its CONNECT is handled. Otherwise it is [`Login::Unchecked`].
    pub fn handle_login(&mut self, id: ConnectionId, login: Login) {
        self.state.connections[id].login = login;
    }

    /// Puts rules in force, at once and for every client. With none, all topics are open.
    pub fn set_authorizer(&mut self, authorizer: Option<Arc<dyn Authorizer>>) {
        protocol::set_authorizer(&mut self.state, authorizer);
    }

    /// Closes the connections whose login `is_revoked`, and returns how many. Their sessions stay.
    pub fn disconnect_logins(&mut self, is_revoked: impl FnMut(&Login) -> bool) -> usize {
        protocol::disconnect_logins(&mut self.state, is_revoked)
    }

    /// Applies everything that one read brought.
    pub fn handle_packets(&mut self, id: ConnectionId, packets: &Packets<'_>, now: Instant) {
        let state = &mut self.state;
        state.clock.advance(now);
        state.stats.bytes_received += packets.read_bytes as u64;
        // Any bytes count: on a slow link one packet may take longer than the keep-alive.
        state.connections[id].last_heard = state.clock.now();
        let first_record = state.journal.next_offset();
        protocol::handle_packets(state, &mut self.scratch, id, packets);

        // A large packet that is arriving will be appended too.
        let is_adding = state.journal.next_offset() > first_record
            || packets.unfinished_bytes > LARGE_PACKET_BYTES;
        if is_adding && state.is_disk_behind() {
            state.connections[id].paused_until = state.journal.gate();
            state.connections.mark_gated(id);
        } else {
            state.connections[id].paused_until = Gate::OPEN;
        }
        state.connections.set_unfinished(id, packets.unfinished_bytes);
        protocol::enforce_memory_limits(state);
    }

    /// The client will send no more. What is queued for it may still be written.
    pub fn handle_input_end(&mut self, id: ConnectionId, now: Instant) {
        self.state.clock.advance(now);
        protocol::close(&mut self.state, id, Cause::Lost);
    }

    /// The connection has ended through no fault of the client's, because the node that relayed it
    /// was lost. Its will waits for `will_grace`, as after a restart.
    #[doc(hidden)]
    pub fn handle_relay_lost(&mut self, id: ConnectionId, now: Instant) {
        self.state.clock.advance(now);
        protocol::close(&mut self.state, id, Cause::RelayLost);
    }

    /// The socket would not take all of a transmit.
    pub fn handle_blocked(&mut self, id: ConnectionId) {
        self.state.connections[id].is_blocked = true;
    }

    /// A transmit has been written in full.
    pub fn handle_sent(&mut self, id: ConnectionId, transmit: Transmit) {
        self.state.stats.bytes_sent += self.state.connections.sent(id, transmit) as u64;
        protocol::pump(&mut self.state, id);
    }

    /// The socket is gone, whether or not the broker asked for that. Frees the id.
    pub fn release(&mut self, id: ConnectionId, now: Instant) {
        self.handle_input_end(id, now);
        self.state.connections.remove(id);
    }

    /// A connection that may have something to transmit, or a new status.
    pub fn poll_ready(&mut self) -> Option<ConnectionId> {
        self.state.connections.pop_ready()
    }

    /// The next bytes to write. Poll again after each has been sent, until there are none.
    pub fn poll_transmit(&mut self, id: ConnectionId) -> Option<Transmit> {
        let State { connections, journal, fetches, settings, .. } = &mut self.state;
        let transmit = connections.take_transmit(id, journal.durable());
        connections.read_ahead(id, fetches, settings);
        transmit
    }

    /// What to do with the socket. It may change with any event of the connection's own, and
    /// whenever the connection is ready.
    pub fn status(&self, id: ConnectionId) -> Status {
        self.state.connections.status(id, self.state.journal.durable())
    }

    /// Whether so much waits for the disk that connections are paused as soon as they add to it. Each
    /// read until then is held in memory, so a driver should read less at a time meanwhile.
    pub fn is_disk_behind(&self) -> bool {
        self.state.is_disk_behind()
    }

    /// Whether to call [`poll_batch`](Self::poll_batch), which may still find nothing to write.
    pub fn has_batch(&self) -> bool {
        self.state.journal.has_open_records()
            || (!self.is_stopped && self.snapshots.has_work(&self.state))
    }

    /// The records appended since the last batch. Commit batches in the order that they come.
    pub fn poll_batch(&mut self) -> Option<Batch> {
        let state = &mut self.state;
        if !self.is_stopped {
            self.snapshots.step(state);
        }
        if !state.journal.has_open_records() {
            return None;
        }
        if state.journal.open_offset() == Offset::ZERO {
            state.journal.append(&Record::TextChecked);
        }
        if let Some(marks) = state.marks.note_batch(state.journal.open_offset(), state.clock.now())
        {
            state.journal.append(&Record::Marks(marks));
        }
        if state.clock.is_note_stale() {
            state.journal.append(&Record::Clock(state.clock.note()));
        }
        Some(state.journal.take_batch())
    }

    /// A batch has been committed, which lets out all that waited for it.
    ///
    /// # Panics
    ///
    /// If it is not the oldest batch that is still out.
    pub fn handle_durable(&mut self, batch: Batch) {
        let state = &mut self.state;
        state.journal.mark_durable(batch);
        let durable = state.journal.durable();
        state.connections.open_gates(durable);
        state.fetches.open_gates(durable);
        state.sessions.forget_ended(durable);
    }

    /// Whether [`poll_fetch`](Self::poll_fetch) has anything.
    pub fn has_fetch(&self) -> bool {
        self.state.fetches.has_ready()
    }

    /// A read of durable records. Reads may run and be reported in any order.
    pub fn poll_fetch(&mut self) -> Option<Fetch> {
        self.state.fetches.pop_ready()
    }

    /// A read has been done.
    pub fn handle_fetched(&mut self, fetched: Fetched, now: Instant) {
        self.state.clock.advance(now);
        match fetched.into_outcome() {
            Outcome::Read(read) => protocol::handle_read(&mut self.state, &mut self.scratch, read),
            Outcome::Piece(id, ticket, piece) => {
                protocol::handle_piece(&mut self.state, id, ticket, piece)
            }
            Outcome::TextScan(scan) if !self.is_stopped => {
                stored_text::handle_run(&mut self.state, *scan)
            }
            Outcome::TextScan(_) => {}
            Outcome::Survey(survey) => {
                self.audit.handle_survey(&mut self.state, &self.snapshots, *survey)
            }
        }
    }

    /// A snapshot that has become durable. A later one makes it unnecessary.
    pub fn poll_snapshot(&mut self) -> Option<Snapshot> {
        self.snapshots.take_durable(self.state.journal.durable())
    }

    /// The store has been measured, by [`Persistence::maintain`]. That is due after each
    /// reclaim, and a few times a second.
    pub fn handle_space(&mut self, space: Space) {
        let state = &mut self.state;
        protocol::handle_space(state, space);
        let backlog_bytes = self.audit.findings().map_or(0, |findings| findings.total.bytes);
        let post_bytes = state.dispatching.retained_post_bytes();
        self.snapshots.note_measure(state, backlog_bytes + post_bytes);
        self.audit.handle_measure(&self.snapshots);
    }

    /// Whether messages are being refused for lack of space: all that need the store, or those that
    /// would add to an oversized backlog.
    pub fn is_full(&self) -> bool {
        self.state.capacity.is_refusing()
    }

    /// Time has passed. Deadlines follow `now`. `wall` only serves the next start, to tell how long
    /// the broker was down.
    pub fn handle_tick(&mut self, now: Instant, wall: SystemTime) {
        let state = &mut self.state;
        state.clock.advance(now);
        if self.is_stopped {
            return;
        }
        if state.clock.observe_wall(wall) {
            state.journal.append(&Record::Clock(state.clock.note()));
        }
        self.scratch.trim();
        protocol::handle_deadlines(state);
        protocol::enforce_memory_limits(state);
        protocol::announce_changes(state, &mut self.scratch);
        self.audit.begin_if_due(state, &self.snapshots);
        if state.clock.now() >= self.progress_due {
            self.progress_due = state.clock.now().after(PROGRESS_INTERVAL);
            state.sessions.record_progress(&mut state.journal);
            state.groups.record_progress(&mut state.journal);
            state.dispatching.record_progress(&mut state.journal);
            state.connections.trim_buffers();
        }
    }

    /// Closes every connection and records all progress, so that the next start repeats nothing
    /// that was acknowledged. No will is published. There is a last batch to commit afterwards.
    pub fn stop(&mut self, now: Instant) {
        if std::mem::replace(&mut self.is_stopped, true) {
            return;
        }
        let state = &mut self.state;
        state.clock.advance(now);
        for id in state.connections.ids() {
            protocol::close(state, id, Cause::Stopping);
        }
        state.groups.record_progress(&mut state.journal);
        state.dispatching.record_progress(&mut state.journal);
        state.journal.append(&Record::Clock(state.clock.note()));
    }

    /// The topic queues, dispatchers and dead letters, as of `now`.
    #[doc(hidden)]
    pub fn queues(&mut self, now: Instant) -> Queues<'_> {
        self.state.clock.advance(now);
        Queues { state: &mut self.state, scratch: &mut self.scratch }
    }

    /// The clients, sessions, backlogs and retained messages, as of `now`.
    #[doc(hidden)]
    pub fn admin(&mut self, now: Instant) -> Admin<'_> {
        self.state.clock.advance(now);
        Admin { state: &mut self.state, scratch: &mut self.scratch, audit: &mut self.audit }
    }

    /// The counters.
    pub fn stats(&self) -> BrokerStats {
        self.state.stats()
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker").field("stats", &self.state.stats).finish_non_exhaustive()
    }
}
