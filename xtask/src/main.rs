//! Holdfast's benchmarks and checks, run as `cargo xtask`.

#[cfg(target_os = "linux")]
mod bench;
mod bridge;
#[cfg(target_os = "linux")]
mod cluster;
mod experiments;
mod fuzz;
mod interop;
mod layers;
mod node;
mod program;
mod python;
mod server;
mod sim;
mod slow_link;
mod textdist;
mod workspace;

use anyhow::Result;
use clap::Parser;

/// Holdfast's benchmarks and checks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Measure Holdfast beside each other broker found on PATH
    #[cfg(target_os = "linux")]
    Bench(bench::Options),
    /// Check the built broker with Mosquitto's clients, Paho, and MQTT.js in Chromium; then textdist
    Interop(interop::Options),
    /// Run bridges over a slow link that is cut and stalled, and measure them
    BridgeTest(bridge::Options),
    /// Run three nodes under load, and kill, pause, cut off and wipe them
    #[cfg(target_os = "linux")]
    ClusterTest(cluster::Options),
    /// Repeat the text distribution experiments, and write the results into their manual
    Experiments(experiments::Options),
    /// Run the core and the store on a seeded disk and network that fail
    Sim(sim::Options),
    /// Fuzz the codec, the core, recovery, the envelope and the matchers
    Fuzz(fuzz::Options),
    /// Check the types of the Python and JavaScript scripts
    CheckScripts,
    /// Check that the modules of each broker crate form no circle
    CheckLayers,
}

fn main() -> Result<()> {
    match Task::parse() {
        #[cfg(target_os = "linux")]
        Task::Bench(options) => workspace::optimised("", || bench::run(&options)),
        Task::Interop(options) => interop::run(&options),
        Task::BridgeTest(options) => bridge::run(&options),
        #[cfg(target_os = "linux")]
        Task::ClusterTest(options) => cluster::run(&options),
        Task::Experiments(options) => {
            workspace::optimised("ciphers", || experiments::run(&options))
        }
        Task::Sim(options) => sim::run(&options),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::CheckLayers => layers::run(),
        Task::CheckScripts => {
            python::Python::prepare()?.check_types()?;
            node::Node::prepare()?.check_types()
        }
    }
}
