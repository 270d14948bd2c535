//! The real core and the real store, in one thread, on a disk and a network that fail.
//!
//! A seed decides the settings, the clients, the order of events and every fault. A model that sees
//! only what clients see checks the broker's guarantees. See `docs/internals/simulation.md`.
//!
//! ```
//! let report = simulation::run(7);
//! assert_eq!(report.violation(), None);
//! assert!(report.counts().crashes() > 0);
//! ```

mod chance;
mod client;
mod clock;
mod consumer;
mod disk;
mod machine;
mod model;
mod network;
mod operator;
mod plan;
mod process;
mod report;
mod rules;
mod socket;
mod world;

use std::panic::{self, AssertUnwindSafe};

pub use report::{Counts, Report};
use world::World;

/// Runs one seed, up to its first violation.
pub fn run(seed: u64) -> Report {
    run_with(seed, Report::default())
}

/// The same run as [`run`], with a line of trace for each event.
pub fn trace(seed: u64) -> Report {
    run_with(seed, Report::tracing())
}

fn run_with(seed: u64, report: Report) -> Report {
    let mut world = World::new(seed, report);
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| world.run()));
    let mut report = world.model.report;
    if let Err(panic) = outcome {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
        report.fail(format!("panic: {text}"));
    }
    report
}
