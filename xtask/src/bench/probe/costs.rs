//! Holdfast beside itself and beside its disk. The two sides of each ratio are measured one right
//! after the other, since the machine drifts by more than they differ.

use anyhow::Result;

use super::reading::Unit::{PerSecond, Times};
use super::{Probe, Reading, Trial};
use crate::bench::broker::{Kind, Setup};
use crate::bench::limits;
use crate::bench::load::{Dialect, Workload};
use crate::bench::throughput::{PAIRS_1, PING_1, Run};
use crate::workspace;

pub(super) const PROBES: [Probe; 3] = [
    Probe {
        name: "acl",
        title: "pairs-1, open and with a password and three ACL lines for each of 20,000 users",
        runs: |kind| kind == Kind::Holdfast,
        measure: acl,
    },
    Probe {
        name: "dispatchers",
        title: "pairs-1, with no dispatcher and with 500 that match none of its messages",
        runs: |kind| kind == Kind::Holdfast,
        measure: dispatchers,
    },
    Probe {
        name: "one-at-a-time",
        title: "ping-1, and the disk's own syncs of 4 KiB",
        runs: |kind| kind == Kind::Holdfast,
        measure: one_at_a_time,
    },
];

fn acl(trial: Trial) -> Result<Vec<Reading>> {
    let open = run(trial, PAIRS_1)?;
    let locked = run(trial, Workload { dialect: Dialect::LoggedIn, ..PAIRS_1 })?;
    Ok(vec![
        PerSecond.reading("Deliveries a second, open", open.rate),
        PerSecond.reading("With passwords and ACLs", locked.rate),
        Times
            .reading("Time for a delivery, to the open broker's", open.rate / locked.rate)
            .at_most(1.15),
        Times.reading("The same in broker CPU", open.per_cpu_second() / locked.per_cpu_second()),
    ])
}

fn dispatchers(trial: Trial) -> Result<Vec<Reading>> {
    let none = run(trial, PAIRS_1)?;
    let many = run_as(trial, PAIRS_1, Setup { dispatchers: 500, ..Setup::PLAIN })?;
    Ok(vec![
        PerSecond.reading("Deliveries a second, with none", none.rate),
        PerSecond.reading("With 500", many.rate),
        Times.reading("Time for a delivery, to that with none", none.rate / many.rate),
        Times.reading("The same in broker CPU", none.per_cpu_second() / many.per_cpu_second()),
    ])
}

/// A sync is quicker from the core that takes the disk's interrupts, so both are given.
fn one_at_a_time(trial: Trial) -> Result<Vec<Reading>> {
    let folder = workspace::scratch()?;
    let sync_rate = || limits::sync_rate(folder.path(), 4 << 10);
    let own_core = trial.host.on_broker_core(sync_rate)?;
    let (rate, other_core) = (run(trial, PING_1)?.rate, sync_rate()?);
    Ok(vec![
        PerSecond.reading("Messages a second", rate),
        Times.reading("To the disk's syncs, from the broker's core", rate / own_core),
        Times.reading("To the disk's syncs, from the generator's core", rate / other_core),
    ])
}

fn run(trial: Trial, workload: Workload) -> Result<Run> {
    run_as(trial, workload, Setup { dialect: workload.dialect, ..Setup::PLAIN })
}

pub(super) fn run_as(trial: Trial, workload: Workload, setup: Setup) -> Result<Run> {
    trial.broker.serve_as(trial.host, setup, |server, at, _| {
        Run::of_workload(server.pid(), at, &workload, trial.duration)
    })
}
