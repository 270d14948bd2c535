//! `cargo xtask bridge-test`: real brokers, bridged over a satellite link.

pub(crate) mod client;
mod cost;
mod ship;
mod station;
mod telemetry;
mod voyage;

use std::path::PathBuf;
use std::time::Duration;
use std::{process, thread};

use anyhow::Result;
use mqtt_client::codec::QoS;

use self::ship::Way;
use self::station::{Remote, Yard};
use crate::slow_link::Shape;
use crate::workspace::{self, Profile};

const SATELLITE: Shape = Shape { round_trip: Duration::from_millis(600), bits_per_sec: 128_000 };

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Check this broker-server, in place of a new debug build
    #[arg(long, value_name = "PATH")]
    holdfast: Option<PathBuf>,
    /// Also run the faults with this earlier broker-server at each end
    #[arg(long, value_name = "PATH")]
    old: Option<PathBuf>,
    /// The size of the file that crosses a link that is cut. A megabyte takes ten minutes
    #[arg(long, value_name = "BYTES", default_value_t = 500_000)]
    file_bytes: usize,
    /// Run each fault once, and leave out what is timed
    #[arg(long)]
    short: bool,
    /// Run only the checks whose name has this
    #[arg(long, value_name = "TEXT", default_value = "")]
    only: String,
    /// Chooses the telemetry, and the moment of each fault
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

/// A name, and what gives its result in words.
type Check<'a> = (String, Box<dyn FnOnce() -> Result<String> + Send + 'a>);

/// The checks that are timed come last, so that the others do not compete with them.
pub(crate) fn run(options: &Options) -> Result<()> {
    let holdfast = match &options.holdfast {
        Some(path) => std::path::absolute(path)?,
        None => workspace::build("broker-server", Profile::Debug)?,
    };
    let yard = Yard {
        holdfast,
        old: options.old.as_ref().map(std::path::absolute).transpose()?,
        seed: options.seed,
    };
    let mut checks = checks(&yard, options.short);
    checks.extend(ship_checks(&yard, options));
    checks.retain(|(name, _)| name.contains(&options.only));
    let count = checks.len();
    let (timed, others) = checks
        .into_iter()
        .partition(|(name, _)| name.starts_with("link use") || name.starts_with("alarm"));
    let failed = run_together(others) + run_together(timed);
    println!("{} passed, {failed} failed", count - failed);
    if failed > 0 || count == 0 {
        process::exit(1);
    }
    Ok(())
}

/// They mostly wait for their links. Returns how many failed.
fn run_together(checks: Vec<Check<'_>>) -> usize {
    thread::scope(|scope| {
        let running = checks.into_iter().map(|(name, check)| (name, scope.spawn(check)));
        let mut failed = 0;
        for (name, check) in running.collect::<Vec<_>>() {
            match check.join().expect("a check reports its failure") {
                Ok(result) => println!("ok {name}: {result}"),
                Err(error) => {
                    failed += 1;
                    println!("not ok {name}: {error:#}");
                }
            }
        }
        failed
    })
}

fn checks(yard: &Yard, is_short: bool) -> Vec<Check<'_>> {
    let mut checks: Vec<Check<'_>> = Vec::new();
    for remote in [Remote::Holdfast, Remote::Mosquitto] {
        for qos in [QoS::AtLeastOnce, QoS::ExactlyOnce] {
            let (to, rounds) =
                (format!("{remote:?} at QoS {}", qos.level()), if is_short { 1 } else { 4 });
            let lanes = if is_short { &[qos == QoS::ExactlyOnce][..] } else { &[false, true] };
            for &has_lanes in lanes {
                checks.push((
                    format!(
                        "faults, {to}{}",
                        if has_lanes { ", with lanes and links" } else { "" }
                    ),
                    Box::new(move || voyage::run(yard, remote, qos, "5", rounds, has_lanes)),
                ));
            }
            if !is_short {
                let check = move || voyage::run(yard, remote, qos, "3.1.1", 1, false);
                checks.push((format!("faults, {to} and 3.1.1"), Box::new(check)));
                checks.push((
                    format!("link use, {to}"),
                    Box::new(move || cost::link_use(yard, remote, qos, "5")),
                ));
            }
        }
    }
    if yard.old.is_some() {
        let old = [
            (Remote::OldHoldfast, false),
            (Remote::OldHoldfast, true),
            (Remote::HoldfastOfOldShip, false),
        ];
        for (remote, has_lanes) in old {
            checks.push((
                format!(
                    "faults, {remote:?}{}",
                    if has_lanes { ", with lanes and links" } else { "" }
                ),
                Box::new(move || voyage::run(yard, remote, QoS::ExactlyOnce, "5", 1, has_lanes)),
            ));
        }
    }
    let count = if is_short { 600 } else { 3000 };
    checks.push(("bytes of a backlog".into(), Box::new(move || cost::bytes(yard, count, None))));
    if !is_short {
        for protocol in ["5", "3.1.1"] {
            let check =
                move || cost::link_use(yard, Remote::DefaultMosquitto, QoS::AtLeastOnce, protocol);
            checks.push((format!("link use, a default Mosquitto at {protocol}"), Box::new(check)));
        }
        for (rate, count) in [(20, 1200), (2, 240)] {
            let check = move || cost::bytes(yard, count, Some(rate));
            checks.push((format!("bytes at {rate} messages a second"), Box::new(check)));
        }
    }
    checks.push(("a Mosquitto bridge".into(), Box::new(|| voyage::mosquitto_bridge(yard))));
    checks.push(("limits of Mosquitto".into(), Box::new(|| voyage::mosquitto_limits(yard))));
    checks
}

fn ship_checks<'a>(yard: &'a Yard, options: &'a Options) -> Vec<Check<'a>> {
    let mut checks: Vec<Check<'_>> = Vec::new();
    if options.short {
        return checks;
    }
    for way in [Way::Out, Way::In] {
        for remote in [Remote::Holdfast, Remote::Mosquitto] {
            let check = move || ship::alarms(yard, remote, way, QoS::AtLeastOnce, false);
            checks.push((format!("alarm {way:?}, {remote:?}"), Box::new(check)));
            let check = move || ship::budget(yard, remote, way);
            checks.push((format!("budget {way:?}, {remote:?}"), Box::new(check)));
        }
        let check = move || ship::alarms(yard, Remote::Holdfast, way, QoS::ExactlyOnce, true);
        checks.push((format!("alarm {way:?}, Holdfast at QoS 2, full both ways"), Box::new(check)));
        let check = move || ship::cut_file(yard, way, options.file_bytes);
        checks.push((format!("cut file {way:?}"), Box::new(check)));
    }
    checks.push(("an idle day".into(), Box::new(|| ship::idle(yard))));
    checks
}
