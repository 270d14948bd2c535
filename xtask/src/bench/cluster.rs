//! What three nodes cost, beside one node and Mosquitto.
//!
//! All share this machine's cores and its one disk, and the generator shares them too. So the rates
//! are a floor, and the CPU times say more about three machines.

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Context, Result};

use super::Options;
use super::broker::{Broker, Kind, Setup};
use super::host::{self, Host};
use super::load::{self, Backlog, Generator, Shape, Workload};
use super::report::show_rate;
use super::throughput;
use crate::cluster::nodes::{Nodes, PLACES, wait_for};

pub(super) const NAME: &str = "cluster";

const SCENARIOS: [&str; 2] = ["pairs-1", "ping-1"];
const IDLE_CLIENTS: usize = 10_000;
const SESSIONS: usize = 1_000_000;
const BACKLOG: Workload = Workload::new(Shape::Pairs(100), 1, 256, 64);
const BACKLOG_MESSAGES: u64 = 4_000_000;

/// Deliveries a second, and each process's CPU time for one, in microseconds.
type Measure = (f64, Vec<f64>);

pub(super) fn run(host: &Host, brokers: &[Broker], options: &Options) -> Result<()> {
    let find = |kind| brokers.iter().find(|broker| broker.kind == kind);
    let holdfast = find(Kind::Holdfast).context("the cluster's scenarios need Holdfast")?;
    let start = |has_tls: bool| {
        let mut nodes = Nodes::new(holdfast.program(), "")?;
        if has_tls {
            nodes.use_tls()?;
        }
        host.on_cores(&host.cores, || nodes.start_all())?;
        let leader = nodes.leader()?;
        // Followers connect to a new leader a moment after it has been elected.
        thread::sleep(Duration::from_millis(500));
        anyhow::Ok((nodes, [0, 1, 2].map(|step| (leader + step) % PLACES)))
    };
    let duration = options.seconds;

    println!(
        "| Scenario | Broker | Deliveries a second | CPU for each, leader first |\n|---|---|---|---|"
    );
    for scenario in
        throughput::scenarios().filter(|scenario| SCENARIOS.contains(&scenario.name.as_str()))
    {
        let workload = &scenario.workload;
        let alone = |broker: &Broker| {
            let setup = Setup { all_cores: broker.kind == Kind::Holdfast, ..Setup::PLAIN };
            broker.serve_as(host, setup, |server, at, _| {
                measure(&[server.pid()], at, workload, duration)
            })
        };
        let through = |step: usize, has_tls| {
            let (nodes, places) = start(has_tls)?;
            let pids = places.iter().map(|place| nodes.pid(*place)).collect::<Result<Vec<_>>>()?;
            measure(&pids, nodes.mqtt_ports()[places[step]], workload, duration)
        };
        let mut rows: [(&str, Vec<Measure>); 5] = [
            "Mosquitto, in memory",
            "One node",
            "Three nodes, clients on the leader",
            "Three nodes, clients on a follower",
            "The same, with TLS between the nodes",
        ]
        .map(|name| (name, Vec::new()));
        for _ in 0..options.repeats.get() {
            rows[0].1.extend(find(Kind::Mosquitto).map(alone).transpose()?);
            rows[1].1.push(alone(holdfast)?);
            rows[2].1.push(through(0, false)?);
            rows[3].1.push(through(1, false)?);
            rows[4].1.push(through(1, true)?);
        }
        for (name, mut runs) in rows {
            runs.sort_by(|a, b| a.0.total_cmp(&b.0));
            let Some((rate, times)) = runs.get(runs.len() / 2) else { continue };
            let times = Vec::from_iter(times.iter().map(|time| format!("{time:.1}"))).join(" + ");
            println!("| {} | {name} | {} | {times} µs |", scenario.name, show_rate(*rate));
        }
    }

    let (nodes, places) = start(false)?;
    idle(&nodes, places)?;
    drop(nodes);
    let (nodes, places) = start(false)?;
    sessions(nodes, places)?;
    let (nodes, places) = start(false)?;
    host.on_cores(&host.cores, || catch_up(nodes, places))
}

fn measure(
    pids: &[u32],
    at: SocketAddr,
    workload: &Workload,
    duration: Duration,
) -> Result<Measure> {
    let cpu = || pids.iter().map(|pid| host::cpu_seconds(*pid)).collect::<Result<Vec<_>>>();
    let mut generator = Generator::connect(at, workload)?;
    generator.run_for(duration / 4)?;
    let (before, began) = (cpu()?, Instant::now());
    let deliveries = generator.run_for(duration)? as f64;
    let (rate, after) = (deliveries / began.elapsed().as_secs_f64(), cpu()?);
    generator.finish_after(0)?;
    Ok((
        rate,
        before
            .iter()
            .zip(after)
            .map(|(before, after)| (after - before) * 1e6 / deliveries)
            .collect(),
    ))
}

fn idle(nodes: &Nodes, [leader, follower, _]: [usize; PLACES]) -> Result<()> {
    let memory = |place| host::anonymous_bytes(nodes.pid(place)?);
    let before = (memory(leader)?, memory(follower)?);
    let at = nodes.mqtt_ports()[follower];
    let after = load::while_idle(at, IDLE_CLIENTS, || Ok((memory(leader)?, memory(follower)?)))?;
    let [leader, follower] =
        [after.0 - before.0, after.1 - before.1].map(|all| all / IDLE_CLIENTS as f64);
    println!(
        "\nEach of {IDLE_CLIENTS} idle subscribed clients on a follower takes {follower:.0} bytes there, \
         and {leader:.0} on the leader."
    );
    Ok(())
}

/// A follower misses a large backlog and catches up. Then the backlog is drained through it.
fn catch_up(mut nodes: Nodes, [leader, away, _]: [usize; PLACES]) -> Result<()> {
    nodes.kill(away);
    let at = nodes.mqtt_ports()[leader];
    Backlog::queue(at, BACKLOG, BACKLOG_MESSAGES)?;
    let began = Instant::now();
    nodes.start(away)?;
    let pids = [nodes.pid(leader)?, nodes.pid(away)?];
    let (mut peaks, mut seconds) = ([0.0f64; 2], 0.0);
    thread::scope(|scope| {
        let level = scope.spawn(|| nodes.wait_until_level());
        while !level.is_finished() {
            for (peak, pid) in peaks.iter_mut().zip(pids) {
                *peak = peak.max(host::anonymous_bytes(pid)? / f64::from(1 << 20));
            }
            thread::sleep(Duration::from_millis(20));
        }
        seconds = began.elapsed().as_secs_f64();
        level.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    })?;
    let snapshots = nodes.snapshots()? - (PLACES - 1);
    let failover = fail_over(&mut nodes, leader, away)?;
    let each = BACKLOG_MESSAGES / BACKLOG.shape.publishers() as u64;
    Backlog::of_absent(nodes.mqtt_ports()[away], BACKLOG).filled_with(each).drain()?;
    println!(
        "A follower that missed {BACKLOG_MESSAGES} queued messages of 256 bytes catches up in {seconds:.1} s, \
         by {snapshots} snapshot. Memory peaks at {:.0} MiB on the leader and {:.0} MiB there. \
         The leader is then killed: publishing resumes in {failover:.2} s, and every message is delivered.",
        peaks[0], peaks[1]
    );
    Ok(())
}

/// A new leader has the sessions ready, and builds their routes.
fn sessions(mut nodes: Nodes, [leader, follower, _]: [usize; PLACES]) -> Result<()> {
    load::abandon_sessions(nodes.mqtt_ports()[leader], SESSIONS, &BACKLOG)?;
    let each = |place| anyhow::Ok(host::anonymous_bytes(nodes.pid(place)?)? / SESSIONS as f64);
    let (leading, following) = (each(leader)?, each(follower)?);
    let failover = fail_over(&mut nodes, leader, follower)?;
    println!(
        "With {SESSIONS} absent sessions, at {leading:.0} bytes each on the leader and {following:.0} on a \
         follower, publishing resumes {failover:.2} s after the leader is killed."
    );
    Ok(())
}

/// The seconds from killing `leader` until a new client of `survivor` has an acknowledgement.
fn fail_over(nodes: &mut Nodes, leader: usize, survivor: usize) -> Result<f64> {
    let (at, began) = (nodes.mqtt_ports()[survivor], Instant::now());
    nodes.kill(leader);
    let probe = Workload { fleet: "probe", ..Workload::new(Shape::Pairs(1), 1, 256, 1) };
    let publish = || Generator::publishers(at, &probe)?.finish_after(1);
    wait_for("publishing to resume", || Ok(publish().ok()))?;
    Ok(began.elapsed().as_secs_f64())
}
