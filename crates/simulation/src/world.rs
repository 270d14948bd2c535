//! One run: an opening, random steps with faults, and then quiescence, when everything must drain.

mod interval;
mod opening;
mod quiescence;
mod wear;

use std::ops::Range;
use std::sync::Arc;

use broker_core::PersistenceError;
use fastrand::Rng;
use segment_store::disk::Fault;

use crate::chance::Chance;
use crate::client::Client;
use crate::consumer::{Consumers, Context, ReadResult};
use crate::disk::Cue;
use crate::machine::Machine;
use crate::model::Model;
use crate::network::SharedLink;
use crate::operator::{self, Operator};
use crate::plan::{Action, Behaviour, FILTERS, Plan};
use crate::process::{Failure, Process, StoreResult};
use crate::report::{Count, Report, note};
use crate::rules::Rules;
use crate::socket::Socket;

pub(crate) struct World {
    rng: Rng,
    plan: Plan,
    pub(crate) model: Model,
    machine: Machine,
    /// None only during a restart, or if the broker cannot start.
    process: Option<Process>,
    consumers: Consumers,
    operator: Operator,
    clients: Vec<Client>,
    /// For how many more steps the disk commits nothing.
    stall_steps: u32,
    stage: Stage,
    /// A client has seen the acknowledgement of a batch that a power cut could still lose.
    is_exposed: bool,
}

/// Faults hit a recovery only in the random stage, which includes the very first start.
#[derive(PartialEq, Eq)]
enum Stage {
    Opening,
    Random,
    Quiescence,
}

/// The run has found a violation, which is in its report.
pub(crate) struct Stop;

impl World {
    pub(crate) fn new(seed: u64, mut report: Report) -> Self {
        let mut rng = Rng::with_seed(seed);
        let plan = Plan::new(&mut rng);
        note!(report, "{plan:#?}");
        Self {
            model: Model::new(&plan, report),
            machine: Machine::new(rng.u64(..), &plan),
            process: None,
            consumers: Consumers::default(),
            operator: Operator::default(),
            clients: Vec::new(),
            stall_steps: 0,
            stage: Stage::Random,
            is_exposed: false,
            rng,
            plan,
        }
    }

    pub(crate) fn run(&mut self) -> Result<(), Stop> {
        self.start()?;
        self.stage = Stage::Opening;
        self.open()?;
        self.stage = Stage::Random;
        for behaviour in self.plan.clients.clone() {
            self.add_client(behaviour);
        }
        for _ in 0..self.plan.steps {
            let action = self.rng.pick_weighted(&self.plan.weights);
            self.stall_steps = self.stall_steps.saturating_sub(1);
            let trigger_count = self.trigger_count();
            let outcome = self.step(action);
            self.measure_disk();
            let is_triggered = self.trigger_count() > trigger_count;
            match outcome {
                Ok(()) if self.machine.disk.struck() == Some(Fault::Halt) => self.crash()?,
                Ok(()) if is_triggered && self.process().is_ahead() && self.rng.one_in(4) => {
                    self.crash()?
                }
                Ok(()) => self.check()?,
                Err(Interruption::Stop) => return Err(Stop),
                Err(Interruption::Failure(failure)) => {
                    self.check_failure(&failure)?;
                    self.crash()?;
                }
            }
        }
        self.quiesce()
    }

    fn step(&mut self, action: Action) -> Result<(), Interruption> {
        let listens = matches!(
            action,
            Action::ClientReads | Action::NetworkRuns | Action::ConsumerActs | Action::OperatorActs
        );
        let is_held_back = listens && !self.may_listen()?;
        let Self { rng, plan, model, machine, clients, .. } = self;
        let process = self.process.as_mut().ok_or(Stop)?;
        let (client, report) = (rng.usize(..clients.len()), &mut model.report);
        match action {
            Action::ClientActs => {
                if let Some(link) = clients[client].act(plan, rng, model) {
                    self.accept(client, link);
                }
            }
            Action::NetworkRuns if is_held_back => drop(process.turn_sockets(rng, report)),
            _ if is_held_back => {}
            Action::ClientReads => drop(clients[client].read(rng, model)),
            Action::SocketTurns => {
                if let Some(index) = rng.choice(0..process.sockets.len()) {
                    process.turn_socket(index, rng, report);
                }
            }
            Action::NetworkRuns => drop(self.run_network()),
            Action::LinkIsCut => clients[client].lose_link(rng, model),
            Action::CommitGoesOn if self.stall_steps > 0 => {}
            Action::CommitGoesOn => drop(process.step_commit(report)?),
            Action::FetchGoesOn => drop(process.step_fetch(rng, report)?),
            Action::Reclaim => {
                // Few disk operations belong to reclaims, so aim extra faults at them.
                if process.has_snapshot() && rng.one_in(4) {
                    plan_fault(machine, rng, &[Cue::Now, Cue::NewSegment]);
                }
                process.reclaim(report)?;
            }
            Action::ConsumerActs => self.with_consumers(Consumers::act)?,
            Action::OperatorActs => self.with_operator(Operator::act)?,
            Action::DiskStalls => self.stall_steps = rng.u32(..150),
            Action::Tick => self.pass_time(1..400)?,
            Action::TimeJumps => self.pass_time(1000..40_000)?,
            Action::WallClockRewinds => {
                note!(report, "the wall clock is set back");
                report.count(Count::ClockSteps);
                machine.clock.step(-rng.i64(2..4000));
            }
            Action::WallClockAdvances => self.advance_wall_clock()?,
            Action::WallClockIsSet => self.set_wall_clock(),
            Action::RulesChange => {
                report.count(Count::RuleChanges);
                if let Some(history) = plan.history.as_ref().filter(|_| rng.one_in(3)) {
                    model.toggle_secret(history.secret);
                }
                self.change_rules();
            }
            Action::Crash => self.crash()?,
            Action::DiskFault => {
                plan_fault(machine, rng, &[Cue::Now, Cue::Now, Cue::NewSegment, Cue::FolderSync])
            }
            Action::CleanStop => {
                note!(report, "broker stops");
                if rng.one_in(3) {
                    plan_fault(machine, rng, &[Cue::Now, Cue::FolderSync]);
                }
                process.stop(rng, report)?;
                report.count(Count::CleanStops);
                self.is_exposed = false;
                let cuts_power = self.rng.bool();
                self.restart(cuts_power, true)?;
            }
        }
        Ok(())
    }

    fn process(&self) -> &Process {
        self.process.as_ref().expect("the broker is running")
    }

    fn measure_disk(&mut self) {
        if self.plan.bound.is_some() {
            let is_all_written = self.process.as_ref().is_some_and(Process::has_written_all);
            self.model.measured(self.machine.log_bytes(), is_all_written);
        }
    }

    /// The backlog cuts that the broker has counted since it started.
    fn counted_cuts(&self) -> u64 {
        self.process().broker.stats().drops.backlog_cut
    }

    fn trigger_count(&self) -> u64 {
        self.plan.crash_after.map_or(0, |count| self.model.report.counts().get(count))
    }

    fn add_client(&mut self, behaviour: Behaviour) -> usize {
        self.clients.push(Client::new(self.model.add_client(&behaviour), behaviour));
        self.clients.len() - 1
    }

    fn accept(&mut self, client: usize, link: SharedLink) {
        let login = self.clients[client].behaviour.login.clone();
        let client = self.clients[client].id;
        let Some(process) = &mut self.process else { return };
        if process.sockets.iter().any(|socket| socket.client == client) {
            self.model.report.count(Count::Takeovers);
        }
        let id = process.broker.accept(None, self.model.report.now());
        process.broker.handle_login(id, login);
        process.sockets.push(Socket::new(id, client, link, &self.plan));
    }

    /// Runs every socket and client once. Returns whether any had work.
    fn run_network(&mut self) -> bool {
        let Self { rng, model, process: Some(process), clients, .. } = self else { return false };
        let is_busy = process.turn_sockets(rng, &mut model.report);
        clients.iter_mut().fold(is_busy, |any, client| any | client.read(rng, model))
    }

    fn with_consumers<T: Default>(
        &mut self,
        work: impl FnOnce(&mut Consumers, &mut Context<'_>) -> ReadResult<T>,
    ) -> StoreResult<T> {
        let Self { rng, plan, model, process: Some(process), consumers, .. } = self else {
            return Ok(T::default());
        };
        let (queues, store) = (process.broker.queues(model.report.now()), &process.store);
        work(consumers, &mut Context { queues, store, plan, rng, model })
            .map_err(Failure::during(Count::StruckReads))
    }

    fn with_operator<T: Default>(
        &mut self,
        work: impl FnOnce(&mut Operator, &mut operator::Context<'_>) -> ReadResult<T>,
    ) -> StoreResult<T> {
        let Self { rng, plan, model, process, operator, .. } = self;
        let (Some(Process { broker, store, .. }), Some(history)) = (process, &plan.history) else {
            return Ok(T::default());
        };
        work(operator, &mut operator::Context { broker, store, plan, history, rng, model })
            .map_err(Failure::during(Count::StruckReads))
    }

    fn change_rules(&mut self) {
        let Some(process) = &mut self.process else { return };
        let rules = Rules { split_at: self.rng.pick(&FILTERS), forbidden: self.model.forbidden() };
        note!(self.model.report, "the rules are now {rules:?}");
        process.broker.set_authorizer(Some(Arc::new(rules)));
    }

    fn pass_time(&mut self, range_ms: Range<u64>) -> StoreResult<()> {
        let Some(process) = &mut self.process else { return Ok(()) };
        let report = &mut self.model.report;
        report.now_ms += self.rng.u64(range_ms);
        note!(report, "broker ticks");
        process.broker.handle_tick(report.now(), self.machine.clock.at(report.now_ms));
        // As in the server, the store is measured only when no reclaim is pending.
        match process.has_snapshot() {
            false => process.maintain(report),
            true if self.rng.bool() => process.reclaim(report).map(drop),
            true => Ok(()),
        }
    }

    fn set_wall_clock(&mut self) {
        let report = &mut self.model.report;
        self.machine.clock.set(report.now_ms, &mut self.rng);
        note!(report, "the wall clock is set: {:?}", self.machine.clock);
        report.count(Count::ClockSteps);
    }

    /// Steps the wall clock forward by up to three days. The step is undone unless the broker
    /// commits it, since an unrecorded step looks just like an outage.
    fn advance_wall_clock(&mut self) -> StoreResult<()> {
        self.pass_time(0..1)?;
        let secs = self.rng.i64(2..3 * 86_400);
        note!(self.model.report, "the wall clock is set forward by {secs} s");
        self.machine.clock.step(secs);
        let is_noted = self.pass_time(0..1).and_then(|()| self.commit_all());
        if matches!(is_noted, Ok(true)) {
            self.model.report.count(Count::ClockSteps);
        } else {
            self.machine.clock.step(-secs);
        }
        is_noted.map(drop)
    }

    /// Commits and syncs every batch. Returns whether the disk had room.
    fn commit_all(&mut self) -> StoreResult<bool> {
        let Some(process) = &mut self.process else { return Ok(false) };
        while process.step_commit(&mut self.model.report)? {}
        let is_all = !process.is_committing();
        self.sync().map(|()| is_all)
    }

    fn crash(&mut self) -> Result<(), Stop> {
        let cuts_power = self.count_crash();
        self.restart(cuts_power, false)
    }

    /// Returns whether this crash is a power cut.
    fn count_crash(&mut self) -> bool {
        let cuts_power = self.rng.u32(..100) < self.plan.power_cut_percent && !self.is_exposed;
        self.model.report.count(if cuts_power { Count::PowerCuts } else { Count::Kills });
        if self.process.as_ref().is_some_and(Process::is_committing) {
            self.model.report.count(Count::UncommittedCrashes);
        }
        cuts_power
    }

    fn restart(&mut self, cuts_power: bool, is_clean: bool) -> Result<(), Stop> {
        self.check_no_damage()?;
        let (down_ms, counted_cuts) = (self.model.report.now_ms, self.counted_cuts());
        for socket in self.process.iter().flat_map(|process| &process.sockets) {
            socket.link.borrow_mut().cut(&mut self.rng);
        }
        self.lose_early_answers(cuts_power);
        self.end_process(cuts_power);
        self.model.report.now_ms += self.rng.pick(&[0, 10, 10, 500, 4000, 60_000]);
        if self.rng.one_in(self.plan.sets_clock_one_in) {
            self.set_wall_clock();
        }
        if self.machine.clock.is_years_off() {
            self.model.report.count(Count::WrongStarts);
        }
        self.start()?;
        self.model.restarted(down_ms, is_clean, counted_cuts);
        Ok(())
    }

    fn end_process(&mut self, cuts_power: bool) {
        let what = if cuts_power { "POWER CUT" } else { "EXIT" };
        let operations = self.machine.disk.inner.operations();
        note!(self.model.report, "==== {what} after {operations} file operations");
        // Stop the disk first, so that dropping the process writes nothing.
        self.machine.end_process(cuts_power);
        (self.process, self.consumers, self.stall_steps) = Default::default();
        self.operator.lose_work();
    }

    /// Starts the broker, retrying after each fault during recovery.
    fn start(&mut self) -> Result<(), Stop> {
        let strikes_one_in =
            if self.stage == Stage::Random { self.plan.strikes_recovery_one_in } else { 0 };
        loop {
            if self.rng.one_in(strikes_one_in) {
                plan_fault(&self.machine, &mut self.rng, &[Cue::Now, Cue::FolderSync]);
            }
            match Process::start(&self.machine, &self.plan, &self.model.report) {
                Ok(_) if self.machine.disk.struck() == Some(Fault::Halt) => {}
                // Crash again before a new write can hide a mistake in the recovery.
                Ok(_) if self.rng.one_in(2 * strikes_one_in) => self.is_exposed = false,
                Ok(mut process) => {
                    (process.is_heard_early, self.is_exposed) = (self.rng.one_in(3), false);
                    let used_bytes = self.machine.disk.inner.used_bytes();
                    note!(self.model.report, "broker starts on {used_bytes} bytes");
                    self.process = Some(process);
                    if self.model.forbidden().is_some() {
                        self.change_rules();
                    }
                    self.measure_disk();
                    return self.check_no_damage();
                }
                Err(failure) => self.check_failure(&failure)?,
            }
            let cuts_power = self.count_crash();
            self.end_process(cuts_power);
        }
    }

    /// Checks that a failure of the store is explained by a fault of the disk.
    fn check_failure(&mut self, Failure { error, during }: &Failure) -> Result<(), Stop> {
        let report = &mut self.model.report;
        note!(report, "store fails: {error}");
        report.count(*during);
        match self.machine.disk.struck() {
            Some(Fault::Error) => report.count(Count::FailedOperations),
            Some(_) => {}
            None if matches!(error, PersistenceError::Full) && self.plan.bound.is_some() => {}
            None => report.fail(format!("the store fails on a sound disk: {error}")),
        }
        self.check()
    }

    /// No run damages a byte that was synced, so the broker must never find one.
    fn check_no_damage(&mut self) -> Result<(), Stop> {
        if self.process().broker.stats().corrupt_records > 0 {
            self.model.report.fail("the broker finds damaged records".into());
        }
        self.check()
    }

    fn check(&self) -> Result<(), Stop> {
        self.model.report.violation().map_or(Ok(()), |_| Err(Stop))
    }
}

enum Interruption {
    Stop,
    Failure(Failure),
}

impl From<Stop> for Interruption {
    fn from(Stop: Stop) -> Self {
        Self::Stop
    }
}

impl From<Failure> for Interruption {
    fn from(failure: Failure) -> Self {
        Self::Failure(failure)
    }
}

fn plan_fault(machine: &Machine, rng: &mut Rng, cues: &[Cue]) {
    let (fault, cue) = (rng.pick(&[Fault::Halt, Fault::Halt, Fault::Error]), rng.pick(cues));
    let after = match cue {
        Cue::Now => rng.u64(..50),
        Cue::NewSegment => rng.u64(..25),
        Cue::FolderSync => 0,
    };
    machine.disk.plan_fault(fault, cue, after);
}
