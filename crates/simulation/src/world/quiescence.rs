//! Quiescence, the end of a run: faults stop, all guaranteed messages must arrive, and the log must
//! shrink.

use mqtt_codec::QoS;

use super::{Stage, Stop, World};
use crate::client::Client;
use crate::consumer::Consumers;
use crate::operator::Operator;
use crate::plan::LONGEST_WAIT_SECS;
use crate::process::StoreResult;
use crate::report::{Count, note};

/// Far more rounds than any run needs to drain.
const MAX_ROUNDS: u32 = 200_000;

const MAX_RETURNS: u32 = 20;

/// The longest wait, the minute that a wall clock which was set back may add, and a margin.
const OUTWAIT_SECS: u64 = LONGEST_WAIT_SECS as u64 + 60 + 20;
/// The clock's step while waiting, short enough that no keep-alive expires.
const STRIDE_MS: u64 = 5000;

/// The log has settled once it has kept within its bound while five segments were written.
const SETTLED_ROUNDS: u64 = 20;

/// Generous estimates of what is needed on disk for each retained topic and each session.
const TOPIC_BYTES: u64 = 250;
const SESSION_BYTES: u64 = 1000;

impl World {
    pub(super) fn quiesce(&mut self) -> Result<(), Stop> {
        note!(self.model.report, "==== faults stop");
        self.stage = Stage::Quiescence;
        if self.machine.disk.has_fault_planned() || self.rng.bool() {
            let cuts_power = self.count_crash();
            self.restart(cuts_power, false)?;
        }
        for socket in &self.process().sockets {
            socket.link.borrow_mut().to_broker.time_out();
        }
        self.clients.iter_mut().for_each(|client| client.stop_misbehaving());
        if self.rng.bool() {
            self.wait_for_wills()?;
        }
        // A full broker closes the connections of publishers, who come back.
        for _ in 0..MAX_RETURNS {
            self.reconnect_and_settle()?;
            self.wait()?;
            if self.clients.iter().all(Client::is_finished) && !self.has_dispatch_backlog() {
                break;
            }
        }
        self.check_drained()?;
        self.check_log_shrinks()?;

        // What is left of the log must still hold the sessions and the retained messages.
        self.model.report.count(Count::PowerCuts);
        self.restart(true, false)?;
        let checker = self.add_plain_client()?;
        for filter in ["#", "$aside/#"] {
            self.subscribe(checker, filter, QoS::AtLeastOnce);
            self.settle()?;
        }
        self.check_drained()
    }

    /// Keeps disconnected clients away until their wills are due. A will needs space, so while the
    /// store is full the clients return one at a time to drain it.
    fn wait_for_wills(&mut self) -> Result<(), Stop> {
        for index in 0..self.clients.len() {
            self.settle()?;
            let was_full = self.is_full();
            self.wait()?;
            if !was_full && !self.is_full() {
                self.model.waited();
                break;
            }
            self.reconnect(index);
        }
        Ok(())
    }

    /// Reconnects every client that is disconnected, or whose link turns out to be dead.
    pub(super) fn reconnect_and_settle(&mut self) -> Result<(), Stop> {
        // Twice, since a client may only now find that its old link is dead.
        for _ in 0..2 {
            self.settle()?;
            self.reconnect_clients();
        }
        self.settle()
    }

    pub(super) fn reconnect_clients(&mut self) {
        (0..self.clients.len()).for_each(|index| self.reconnect(index));
    }

    fn reconnect(&mut self, index: usize) {
        if self.clients[index].is_away() {
            let link = self.clients[index].reconnect(&self.plan, &mut self.rng, &mut self.model);
            self.accept(index, link);
        }
    }

    /// Runs everything but the clock until nothing is left to do.
    pub(super) fn settle(&mut self) -> Result<(), Stop> {
        for _ in 0..MAX_ROUNDS {
            match self.run_round() {
                Ok(true) => self.check()?,
                Ok(false) => return self.check(),
                Err(failure) => self.check_failure(&failure)?,
            }
        }
        self.model.report.fail("the broker never comes to rest".into());
        Err(Stop)
    }

    fn run_round(&mut self) -> StoreResult<bool> {
        self.sync()?;
        let mut is_busy = self.run_network();
        for client in self.clients.iter_mut().filter(|client| !client.behaviour.is_lazy) {
            is_busy |= client.acknowledge(usize::MAX, &mut self.model);
        }
        if let Some(process) = &mut self.process {
            let report = &mut self.model.report;
            is_busy |= process.step_commit(report)? | process.reclaim(report)?;
            is_busy |= process.step_fetch(&mut self.rng, report)?;
        }
        // An opening leaves the dispatchers for the random steps to start.
        if self.plan.attempts.is_some() && self.stage == Stage::Quiescence {
            is_busy |= self.with_consumers(Consumers::drain)?;
        }
        if self.stage == Stage::Quiescence {
            is_busy |= self.with_operator(Operator::drain)?;
        }
        self.measure_disk();
        Ok(is_busy)
    }

    fn wait(&mut self) -> Result<(), Stop> {
        self.settle()?;
        for _ in 0..OUTWAIT_SECS * 1000 / STRIDE_MS {
            self.clients.iter_mut().for_each(|client| client.ping(&mut self.model));
            self.settle_and_pass(STRIDE_MS)?;
        }
        self.settle()
    }

    pub(super) fn settle_and_pass(&mut self, millis: u64) -> Result<(), Stop> {
        self.settle()?;
        self.pass_time(millis..millis + 1).or_else(|failure| self.check_failure(&failure))
    }

    fn is_idle_for(&mut self, waits: u32) -> Result<bool, Stop> {
        let operations = self.machine.disk.inner.operations();
        (0..waits).try_for_each(|_| self.wait())?;
        Ok(self.machine.disk.inner.operations() == operations)
    }

    pub(super) fn is_full(&self) -> bool {
        self.process().broker.is_full()
    }

    fn has_dispatch_backlog(&mut self) -> bool {
        let Some(process) = &mut self.process else { return false };
        Consumers::has_backlog(&process.broker.queues(self.model.report.now()))
    }

    fn check_drained(&mut self) -> Result<(), Stop> {
        if let Some(client) = self.clients.iter().find(|client| !client.is_finished()) {
            self.model.report.fail(format!("{} is left waiting for the broker", client.id));
        }
        if self.is_full() {
            self.model.report.fail("the broker stays full".into());
        }
        if self.has_dispatch_backlog() {
            self.model.report.fail("a dispatcher is left with a backlog".into());
        }
        self.with_operator(|_, cx| Operator::query_everything(cx))
            .or_else(|failure| self.check_failure(&failure))?;
        self.model.drained(self.counted_cuts());
        if self.process().broker.stats().messages_inflight > 0 {
            self.model.report.fail("the broker is left with deliveries in flight".into());
        }
        self.check_no_damage()
    }

    /// Extra space allowed when a snapshot exceeds a quarter of a segment: three snapshots, and two
    /// gaps of twice a snapshot's size.
    fn large_state_bytes(&self) -> u64 {
        let snapshot_bytes = self.process().snapshot_bytes;
        if snapshot_bytes > self.plan.segment_bytes / 4 { 7 * snapshot_bytes } else { 0 }
    }

    /// Checks that under steady traffic disk use settles within twice the live data, four segments
    /// and `large_state_bytes`, and that an idle broker stops writing.
    fn check_log_shrinks(&mut self) -> Result<(), Stop> {
        let publisher = self.add_plain_client()?;
        let padding = self.plan.segment_bytes / 4;
        let live_bytes = self.model.retained_bytes(TOPIC_BYTES)
            + self.model.history_bytes()
            + SESSION_BYTES * self.clients.len() as u64
            + padding;
        let bound_bytes = 2 * live_bytes + 4 * self.plan.segment_bytes;
        let (mut rounds_within, mut excess) = (0, (0, 0));
        for _ in 0..8 * bound_bytes / padding + SETTLED_ROUNDS {
            self.retain(publisher, "$aside/steady", padding as usize);
            self.settle()?;
            let used_bytes = self.machine.log_bytes();
            let limit_bytes = bound_bytes + self.large_state_bytes();
            rounds_within += 1;
            if used_bytes > limit_bytes {
                (rounds_within, excess) = (0, (used_bytes, limit_bytes));
            }
            if rounds_within == SETTLED_ROUNDS {
                break;
            }
        }
        self.wait()?;
        // An idle broker may still write twice: to record a clock that was set back minutes ago,
        // and for a postponed snapshot.
        let is_idle = self.is_idle_for(1)? || self.is_idle_for(6)? || self.is_idle_for(6)?;
        let report = &mut self.model.report;
        if rounds_within < SETTLED_ROUNDS {
            let (used_bytes, limit_bytes) = excess;
            report.fail(format!("the log keeps reaching {used_bytes} bytes, over {limit_bytes}"));
        } else if !is_idle {
            report.fail("an idle broker goes on using its disk".into());
        } else {
            report.count(Count::SettledLogs);
        }
        self.check()
    }
}
