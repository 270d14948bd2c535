//! `cargo xtask cluster-test`: three real brokers on loopback, under load, while nodes are killed,
//! paused, cut off and wiped. Any loss, repeat at QoS 2 or reordering fails it. Times are only reported.

mod faults;
mod ledger;
mod load;
pub(crate) mod nodes;
mod outlets;
mod proxy;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use self::faults::{Fault, Trial};
use self::load::Load;
use self::nodes::Nodes;
use self::outlets::Outlets;
use self::proxy::Proxies;
use crate::workspace::{self, Profile};

/// Small, so that the Raft log is trimmed all the time, and an absent node soon needs a snapshot.
const SETTINGS: &str = "[storage]\nsegment_max_bytes = \"256KiB\"\n";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Strike once with each of the main faults, on a debug build
    #[arg(long, conflicts_with = "rounds")]
    short: bool,
    /// How often to go through all the faults, each time in another order
    #[arg(long, default_value = "5")]
    rounds: usize,
    /// Fixes the order of the faults and their victims, though not the timing
    #[arg(long, default_value = "1")]
    seed: u64,
    /// Test this broker-server, in place of a new build
    #[arg(long, value_name = "PATH")]
    holdfast: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let profile = if options.short { Profile::Debug } else { Profile::Release };
    let build = || workspace::build("broker-server", profile);
    let program = options.holdfast.clone().map_or_else(build, Ok)?;
    let mut rng = fastrand::Rng::with_seed(options.seed);
    let mut faults = Vec::new();
    for _ in 0..if options.short { 1 } else { options.rounds } {
        let mut round = if options.short { Fault::SHORT.to_vec() } else { Fault::ALL.to_vec() };
        rng.shuffle(&mut round);
        faults.extend(round);
    }

    let outlets = Outlets::start(&program)?;
    let mut nodes = Nodes::new(&program, &[SETTINGS, &outlets.settings()?].concat())?;
    let proxies = Proxies::start(nodes.cluster_ports())?;
    nodes.reach_through(proxies.addresses());
    nodes.start_all()?;
    let load = Load::start(nodes.mqtt_ports(), &outlets)?;
    let mut trial = Trial { nodes, proxies, load, rng };
    let outcome = strike(&mut trial, &faults);
    if outcome.is_err() {
        eprintln!("The nodes' folders and logs are kept in {}", trial.nodes.keep().display());
    }
    outcome
}

fn strike(trial: &mut Trial, faults: &[Fault]) -> Result<()> {
    let mut pauses = BTreeMap::<Fault, Vec<Duration>>::new();
    for &fault in faults {
        let pause = trial.strike(fault).with_context(|| format!("after this fault: {fault}"))?;
        eprintln!("{fault}: publishing paused for {:.2} s", pause.as_secs_f64());
        pauses.entry(fault).or_default().push(pause);
    }
    trial.load.finish()?;

    println!("| Fault | Times | Median pause | Longest |\n|---|---|---|---|");
    for (fault, mut times) in pauses {
        times.sort();
        let [median, longest] =
            [times.len() / 2, times.len() - 1].map(|at| times[at].as_secs_f64());
        println!("| {fault} | {} | {median:.2} s | {longest:.2} s |", times.len());
    }
    println!("\n{}\n{} snapshots were installed.", trial.load.ledger(), trial.nodes.snapshots()?);
    Ok(())
}
