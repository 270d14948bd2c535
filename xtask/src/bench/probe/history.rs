//! What a history costs, and how quickly it is read.

use std::time::Instant;

use anyhow::Result;

use super::reading::Unit::{Bytes, PerSecond, Seconds, Times};
use super::{Probe, Reading, Trial, costs};
use crate::bench::broker::{Kind, Setup};
use crate::bench::host;
use crate::bench::load::{self, Backlog, Shape, Workload};
use crate::bench::throughput::PAIRS_1;

const TOPICS: usize = 10_000;
const MESSAGES: u64 = 20_000_000;

/// A publisher for each topic, and one persistent subscriber of them all.
const FLEET: Workload = Workload::new(Shape::FanIn(TOPICS), 1, 64, 16);

const KEEPING: Setup = Setup { has_history: true, ..Setup::PLAIN };

pub(super) const PROBES: [Probe; 2] = [
    Probe {
        name: "history-cost",
        title: "pairs-1, with no history and with one of all its topics",
        runs: |kind| kind == Kind::Holdfast,
        measure: cost,
    },
    Probe {
        name: "history-20m",
        title: "A history of 20,000,000 64-byte messages over 10,000 topics",
        runs: |kind| kind == Kind::Holdfast,
        measure: large,
    },
];

fn cost(trial: Trial) -> Result<Vec<Reading>> {
    let none = costs::run_as(trial, PAIRS_1, Setup::PLAIN)?;
    let kept = costs::run_as(trial, PAIRS_1, KEEPING)?;
    Ok(vec![
        PerSecond.reading("Deliveries a second, with none", none.rate),
        PerSecond.reading("With the history", kept.rate),
        Times
            .reading("Time for a delivery, to that with none", none.rate / kept.rate)
            .at_most(1.0 / 0.85),
        Times.reading("The same in broker CPU", none.per_cpu_second() / kept.per_cpu_second()),
    ])
}

/// The messages are also one session's backlog, so that its drain and the replay read the same.
fn large(trial: Trial) -> Result<Vec<Reading>> {
    let few_bytes = trial.broker.serve_as(trial.host, KEEPING, |server, at, _| {
        Backlog::queue(at, FLEET, MESSAGES / 10)?;
        trial.host.on_broker_core(|| server.kill_and_restart())?;
        load::while_idle(at, 1, || host::anonymous_bytes(server.pid()))
    })?;
    trial.broker.serve_as(trial.host, KEEPING, |server, at, folder| {
        let backlog = Backlog::queue(at, FLEET, MESSAGES)?;
        let one_topic = |site| load::replay_one_topic(at, &FLEET, site, MESSAGES / TOPICS as u64);
        let [first, last] = one_topic(TOPICS / 2)?;
        let drain_seconds = || -> Result<f64> {
            let began = Instant::now();
            backlog.drain()?;
            Ok(began.elapsed().as_secs_f64())
        };
        let drained = drain_seconds()?;
        backlog.ask_for_replay()?;
        let replayed = drain_seconds()?;
        let running_bytes = host::anonymous_bytes(server.pid())?;

        trial.host.on_broker_core(|| server.kill_and_restart())?;
        let many_bytes = load::while_idle(at, 1, || host::anonymous_bytes(server.pid()))?;
        host::evict(folder)?;
        let [cold_first, _] = one_topic(TOPICS / 3)?;
        Ok(vec![
            Seconds
                .reading("One topic's last hour: the first message", first.as_secs_f64())
                .at_most(0.1),
            Seconds.reading("The last of its 2,000", last.as_secs_f64()),
            Seconds
                .reading("The first, after a kill and with a cold cache", cold_first.as_secs_f64()),
            PerSecond.reading(
                "Messages a second, draining them as a backlog",
                MESSAGES as f64 / drained,
            ),
            PerSecond.reading("Replaying them", MESSAGES as f64 / replayed),
            Times
                .reading("Time for the replay, to that for the drain", replayed / drained)
                .at_most(1.0),
            Bytes.reading("Memory after the replay", running_bytes),
            Bytes.reading("Memory after a restart", many_bytes),
            Bytes.reading("The same with a tenth of the messages", few_bytes),
        ])
    })
}
