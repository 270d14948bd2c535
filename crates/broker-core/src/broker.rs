//! The broker's interface: `handle_*` takes events and the time, and `poll_*` hands back work.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use segment_store::{Batch, Offset, Snapshot, Space};

use crate::access::{Authorizer, Login};
use crate::accounting::Accounting;
use crate::admin::Admin;
use crate::connection::{Status, Transmit};
use crate::dispatch::{Queues, rewind};
use crate::ids::{ConnectionId, DispatcherId};
use crate::log::{Gate, Persistence, PersistenceError, Record};
use crate::mqtt::{self, Cause, Packets, Scratch, State};
use crate::reader::{Fetch, Fetched, Outcome};
use crate::recovery::{self, Replay};
use crate::settings::{History, Settings};
use crate::snapshot::Snapshots;
use crate::stats::BrokerStats;
use crate::stored_text;
use crate::time::Timestamp;

/// How often QoS 1 progress is recorded. A crash repeats about this much traffic.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// While the disk is behind, a client is paused once its unfinished packet is this large.
const LARGE_PACKET_BYTES: usize = 256 << 10;

/// An MQTT broker that does no I/O and reads no clock.
///
/// The code that does the I/O is the *driver*. After any event it has four things to poll:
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
    accounting: Accounting,
    progress_due: Timestamp,
    ticked_at: Timestamp,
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

    /// As [`recover`](Self::recover), from a finished replay of `persistence`.
    pub fn resume(
        replay: Replay,
        persistence: &dyn Persistence,
        settings: Settings,
        now: Instant,
        wall: SystemTime,
    ) -> Result<Self, PersistenceError> {
        let (mut state, snapshots) = recovery::recover(replay, persistence, settings, now, wall)?;
        rewind::start_scans(&mut state.cx, &mut state.dispatching);
        let (scratch, accounting, progress_due) = Default::default();
        let ticked_at = state.cx.clock.now();
        Ok(Self {
            state,
            scratch,
            snapshots,
            accounting,
            progress_due,
            ticked_at,
            is_stopped: false,
        })
    }

    /// Adds a connection. `peer` is for logs, and is `None` for a client in this process.
    pub fn accept(&mut self, peer: Option<SocketAddr>, now: Instant) -> ConnectionId {
        self.state.advance(now);
        let State { cx, connections, .. } = &mut self.state;
        cx.stats.connections_opened += 1;
        let id = connections.insert(peer, cx.clock.now());
        connections.set_deadline(id, Some(cx.clock.now().after(cx.settings.connect_timeout)));
        if self.is_stopped {
            mqtt::close(&mut self.state, id, Cause::Stopping);
        }
        id
    }

    /// Says who the client is, before its CONNECT is handled. Otherwise it is [`Login::Unchecked`].
    pub fn handle_login(&mut self, id: ConnectionId, login: Login) {
        self.state.connections[id].login = login;
    }

    /// Sets the access rules, at once and for every client. With `None`, all topics are open.
    pub fn set_authorizer(&mut self, authorizer: Option<Arc<dyn Authorizer>>) {
        mqtt::set_authorizer(&mut self.state, authorizer);
    }

    /// Replaces [`Settings::history`]. A history that is left out stops growing, and keeps what it
    /// has within its limits.
    pub fn set_history(&mut self, history: Vec<History>) {
        self.state.cx.settings.history = history;
        self.state.configure_histories();
    }

    /// Closes the connections whose login `is_revoked`, and returns how many. Their sessions stay.
    pub fn disconnect_logins(&mut self, is_revoked: impl FnMut(&Login) -> bool) -> usize {
        mqtt::disconnect_logins(&mut self.state, is_revoked)
    }

    /// Applies the packets that one read from the socket produced.
    pub fn handle_packets(&mut self, id: ConnectionId, packets: &Packets<'_>, now: Instant) {
        let state = &mut self.state;
        state.advance(now);
        state.cx.stats.bytes_received += packets.read_bytes as u64;
        // Any bytes restart the keep-alive, since on a slow link one packet may outlast it.
        state.connections[id].last_heard = state.cx.clock.now();
        let first_record = state.cx.journal.next_offset();
        mqtt::handle_packets(state, &mut self.scratch, id, packets);
        mqtt::publish_events(state, &mut self.scratch.route);

        // Backpressure applies to a client that appended records, or is sending a large packet.
        let is_adding = state.cx.journal.next_offset() > first_record
            || packets.unfinished_bytes > LARGE_PACKET_BYTES;
        if is_adding {
            state.enforce_history_limits();
        }
        if is_adding && state.cx.histories.is_space_awaited() {
            state.connections[id].paused_until = Gate::SHUT;
            state.connections.mark_gated(id);
        } else if is_adding && state.cx.is_disk_behind() {
            state.connections[id].paused_until = state.cx.journal.gate();
            state.connections.mark_gated(id);
        } else {
            state.connections[id].paused_until = Gate::OPEN;
        }
        state.connections.set_unfinished(id, packets.unfinished_bytes);
        mqtt::enforce_memory_limits(state);
    }

    /// The client will send no more. What is queued for it may still be written.
    pub fn handle_input_end(&mut self, id: ConnectionId, now: Instant) {
        self.state.advance(now);
        mqtt::close(&mut self.state, id, Cause::Lost);
        mqtt::publish_events(&mut self.state, &mut self.scratch.route);
    }

    /// The connection has ended through no fault of the client's, because the node that relayed it
    /// was lost. Its will waits for `will_grace`, as after a restart.
    pub fn handle_relay_lost(&mut self, id: ConnectionId, now: Instant) {
        self.state.advance(now);
        mqtt::close(&mut self.state, id, Cause::RelayLost);
        mqtt::publish_events(&mut self.state, &mut self.scratch.route);
    }

    /// Reports that the socket took only part of a transmit.
    pub fn handle_blocked(&mut self, id: ConnectionId) {
        self.state.connections[id].is_blocked = true;
    }

    /// A transmit has been written in full.
    pub fn handle_sent(&mut self, id: ConnectionId, transmit: Transmit) {
        self.state.cx.stats.bytes_sent += self.state.connections.sent(id, transmit) as u64;
        mqtt::pump(&mut self.state, id);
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
        let State { cx, connections, .. } = &mut self.state;
        let transmit = connections.take_transmit(id, cx.journal.durable());
        connections.read_ahead(id, &mut cx.fetches, &cx.settings);
        transmit
    }

    /// What to do with the socket. Check it after each event on this connection, and whenever
    /// [`poll_ready`](Self::poll_ready) returns the connection.
    pub fn status(&self, id: ConnectionId) -> Status {
        self.state.connections[id].status(self.state.cx.journal.durable())
    }

    /// Whether the disk is so far behind that publishers get backpressure. Everything read before a
    /// connection is paused stays in memory, so a driver should use smaller reads meanwhile.
    pub fn is_disk_behind(&self) -> bool {
        self.state.cx.is_disk_behind()
    }

    /// Whether to call [`poll_batch`](Self::poll_batch), which may still find nothing to write.
    pub fn has_batch(&self) -> bool {
        self.state.cx.journal.has_open_records()
            || (!self.is_stopped && self.snapshots.has_work(&self.state.cx))
    }

    /// The next group commit: all records appended since the last batch. Commit batches in order.
    pub fn poll_batch(&mut self) -> Option<Batch> {
        if !self.is_stopped {
            self.state.enforce_history_limits();
            self.snapshots.step(&mut self.state);
        }
        let cx = &mut self.state.cx;
        if !cx.journal.has_open_records() {
            return None;
        }
        if cx.journal.open_offset() == Offset::ZERO {
            cx.journal.append(&Record::TextChecked);
        }
        if let Some(marks) = cx.marks.note_batch(cx.journal.open_offset(), cx.clock.now()) {
            cx.journal.append(&Record::Marks(marks));
        }
        self.state.dispatching.provenances.record_changes(&mut cx.journal);
        if cx.clock.is_note_stale() {
            cx.record_clock();
        }
        if let Some(eras) = cx.calendar.take_change() {
            cx.journal.append(&Record::Calendar(eras));
        }
        Some(cx.journal.take_batch())
    }

    /// Reports that a batch has been committed, which releases all output that waited for it.
    ///
    /// # Panics
    ///
    /// If `batch` is not the oldest batch that has yet to be reported.
    pub fn handle_durable(&mut self, batch: Batch) {
        let state = &mut self.state;
        state.cx.journal.mark_durable(batch);
        let durable = state.cx.journal.durable();
        state.connections.open_gates(durable);
        state.cx.fetches.open_gates(durable);
        state.sessions.forget_ended(durable);
        rewind::start_scans(&mut state.cx, &mut state.dispatching);
    }

    /// Whether no topic of a dispatcher waits for a turn. Until it finishes one or is named by
    /// [`poll_scheduled`](Self::poll_scheduled), it has no lease to poll for.
    pub fn is_dispatcher_idle(&self, id: DispatcherId) -> bool {
        let dispatcher = self.state.dispatching.dispatchers.get(id);
        dispatcher.is_none_or(|dispatcher| dispatcher.schedule.is_empty())
    }

    /// The next dispatcher that has been given something to send since it was last named here.
    pub fn poll_scheduled(&mut self) -> Option<DispatcherId> {
        self.state.dispatching.dispatchers.scheduled.pop_first()
    }

    /// Whether [`poll_fetch`](Self::poll_fetch) has anything.
    pub fn has_fetch(&self) -> bool {
        self.state.cx.fetches.has_ready()
    }

    /// A read of durable records. Reads may run and be reported in any order.
    pub fn poll_fetch(&mut self) -> Option<Fetch> {
        self.state.cx.fetches.pop_ready()
    }

    /// Reports the result of a [`Fetch`].
    pub fn handle_fetched(&mut self, fetched: Fetched, now: Instant) {
        let state = &mut self.state;
        state.advance(now);
        match fetched.0 {
            Outcome::Read(read, page) => mqtt::handle_read(state, &mut self.scratch, read, page),
            Outcome::Piece(id, ticket, piece) => mqtt::handle_piece(state, id, ticket, piece),
            Outcome::TextScan(scan) if !self.is_stopped => stored_text::handle_run(state, *scan),
            Outcome::TopicScan(scan) if !self.is_stopped => rewind::handle_scan(state, scan),
            Outcome::TextScan(_) | Outcome::TopicScan(_) => {}
            Outcome::BacklogScan(scan) => {
                self.accounting.handle_scan(&mut state.readers(), &self.snapshots, *scan);
                resume_moved_readers(state, &mut self.accounting);
            }
        }
        mqtt::publish_events(state, &mut self.scratch.route);
    }

    /// A snapshot that has become durable, for [`Persistence::reclaim`]. A later one supersedes it.
    pub fn poll_snapshot(&mut self) -> Option<Snapshot> {
        self.snapshots.take_durable(self.state.cx.journal.durable())
    }

    /// Reports a measurement from [`Persistence::maintain`]. Call this after each reclaim, and a
    /// few times a second.
    pub fn handle_space(&mut self, space: Space) {
        let state = &mut self.state;
        mqtt::handle_space(state, space);
        if let Some(start) = self.snapshots.reclaiming_for() {
            state.cx.histories.note_reclaimed(start);
        }
        state.enforce_history_limits();
        let backlog_bytes = self.accounting.report().map_or(0, |report| report.total.bytes);
        let post_bytes = state.dispatching.retention.bytes();
        self.snapshots.note_measure(&state.cx, backlog_bytes + post_bytes);
        self.accounting.handle_measure(&self.snapshots);
    }

    /// Whether messages are being refused for lack of space: all that need the store, or those that
    /// would add to an oversized backlog.
    pub fn is_full(&self) -> bool {
        self.state.cx.capacity.is_refusing()
    }

    /// Handles the deadlines that are due at `now`. `wall` is only recorded, so that the next start
    /// can tell how long the broker was down.
    pub fn handle_tick(&mut self, now: Instant, wall: SystemTime) {
        let state = &mut self.state;
        state.advance(now);
        if self.is_stopped {
            return;
        }
        if state.cx.clock.observe_wall(wall) {
            state.cx.record_clock();
        }
        state.cx.calendar.observe(state.cx.clock.timestamp_of(now), wall);
        state.enforce_history_limits();
        let elapsed = state.cx.clock.now().since(self.ticked_at);
        self.ticked_at = state.cx.clock.now();
        state.seen.tick(self.ticked_at, elapsed);
        state.connections.traces.tick(elapsed);
        self.scratch.trim();
        mqtt::handle_deadlines(state);
        mqtt::enforce_memory_limits(state);
        mqtt::announce_changes(state, &mut self.scratch);
        count_event_backlogs(state, &mut self.accounting);
        mqtt::tick_events(state, elapsed);
        mqtt::publish_events(state, &mut self.scratch.route);
        self.accounting.begin_if_due(&mut state.readers(), &self.snapshots);
        resume_moved_readers(state, &mut self.accounting);
        if state.cx.clock.now() >= self.progress_due {
            self.progress_due = state.cx.clock.now().after(PROGRESS_INTERVAL);
            state.sessions.record_progress(&mut state.cx.journal);
            state.groups.record_progress(&mut state.cx.journal);
            state.dispatching.topics.record_progress(&mut state.cx.journal);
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
        state.advance(now);
        for id in state.connections.ids() {
            mqtt::close(state, id, Cause::Stopping);
        }
        mqtt::close_event_sums(state);
        mqtt::publish_events(state, &mut self.scratch.route);
        state.groups.record_progress(&mut state.cx.journal);
        state.dispatching.topics.record_progress(&mut state.cx.journal);
        state.cx.record_clock();
    }

    /// The topic queues, dispatchers and dead letters, as of `now`.
    pub fn queues(&mut self, now: Instant) -> Queues<'_> {
        self.state.advance(now);
        Queues { state: &mut self.state, scratch: &mut self.scratch }
    }

    /// The clients, sessions, backlogs and retained messages, as of `now`.
    pub fn admin(&mut self, now: Instant) -> Admin<'_> {
        self.state.advance(now);
        Admin { state: &mut self.state, accounting: &mut self.accounting }
    }

    /// The broker's counters and gauges.
    pub fn stats(&self) -> BrokerStats {
        self.state.stats()
    }
}

fn count_event_backlogs(state: &mut State, accounting: &mut Accounting) {
    if let Some(gate) = state.event_backlogs.count_wanted(&state.cx)
        && accounting.watch(state.cx.clock.now())
        && accounting.has_counted(gate)
    {
        state.event_backlogs.recount(accounting.report().map_or(0, |report| report.event_bytes));
    }
}

fn resume_moved_readers(state: &mut State, accounting: &mut Accounting) {
    accounting.moved.drain(..).for_each(|reader| mqtt::resume_reader(state, reader));
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker").field("stats", &self.state.cx.stats).finish_non_exhaustive()
    }
}
