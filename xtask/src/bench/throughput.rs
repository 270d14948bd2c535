//! The scenarios that measure deliveries a second, their targets, and how rates are compared.

use std::net::SocketAddr;
use std::process;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mqtt_codec::QoS;

use super::Figures;
use super::broker::{Broker, Kind, Setup};
use super::host::{self, Host};
use super::load::Shape::{FanIn, FanOut, Pairs};
use super::load::{Generator, Workload};
use super::lock::LockUse;
use super::variant::Variant;

/// Above this share of its core, the generator may be what limits a rate.
const GENERATOR_BUSY: f64 = 0.9;
/// Without a synced peer, the share of the disk's sync rate that stands in for [`Target::Synced`].
const SHARE_OF_DISK: f64 = 0.55;

pub(super) const PAIRS_1: Workload = Workload::new(Pairs(100), 1, 256, 64);
pub(super) const PING_1: Workload = Workload::new(Pairs(1), 1, 256, 1);

const NINE: [(&str, Workload, Target); 9] = [
    ("pairs-0", Workload::new(Pairs(100), 0, 64, 100), Target::Best(2.0)),
    ("fanout-0", Workload::new(FanOut(500), 0, 64, 100), Target::Best(2.5)),
    ("fanin-0", Workload::new(FanIn(500), 0, 64, 20), Target::Best(1.5)),
    ("trickle-0", Workload::new(Pairs(1000), 0, 64, 1), Target::Best(1.0)),
    ("ping-0", Workload::new(Pairs(1), 0, 64, 1), Target::Best(0.95)),
    ("pairs-1", PAIRS_1, Target::Best(1.5)),
    ("fanout-1", Workload::new(FanOut(500), 1, 256, 64), Target::Best(2.0)),
    ("pairs-2", Workload::new(Pairs(100), 2, 256, 16), Target::Best(1.0)),
    ("ping-1", PING_1, Target::Synced(1.5)),
];

/// The nine scenarios, and then each variant of them.
pub(super) fn scenarios() -> impl Iterator<Item = Scenario> {
    Variant::ALL.into_iter().flat_map(|variant| {
        NINE.map(|(name, base, target)| {
            let (workload, setup) = variant.apply(base);
            let (name, target) = match variant {
                Variant::Base => (name.to_owned(), Some(target)),
                _ => (format!("{name}/{}", variant.group()), None),
            };
            Scenario { name, variant, workload, setup, target }
        })
    })
}

pub(super) struct Scenario {
    pub(super) name: String,
    pub(super) variant: Variant,
    pub(super) workload: Workload,
    setup: Setup,
    /// Variants have none.
    pub(super) target: Option<Target>,
}

impl Scenario {
    /// At QoS 0 nothing is stored, so synced Mosquitto would only repeat the plain one.
    pub(super) fn applies_to(&self, kind: Kind) -> bool {
        self.workload.qos != QoS::AtMostOnce || kind != Kind::MosquittoSynced
    }

    pub(super) fn measure(&self, host: &Host, broker: &Broker, duration: Duration) -> Result<Run> {
        broker.serve_as(host, self.setup, |server, at, folder| {
            let began = Instant::now();
            let mut run = Run::of_workload(server.pid(), at, &self.workload, duration)?;
            if self.setup.all_cores && broker.kind == Kind::Holdfast {
                run.lock = Some(LockUse::at_stop(server, folder, began)?);
            }
            Ok(run)
        })
    }
}

/// One broker's result in one scenario. CPU use is a share of one core.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub(super) rate: f64,
    pub(super) broker_cpu: f64,
    pub(super) generator_cpu: f64,
    pub(super) lock: Option<LockUse>,
}

impl Run {
    /// Warms up for a quarter of `duration`, measures, and then checks that nothing is missing.
    pub(super) fn of_workload(
        pid: u32,
        broker: SocketAddr,
        workload: &Workload,
        duration: Duration,
    ) -> Result<Self> {
        let mut generator = Generator::connect(broker, workload)?;
        generator.run_for(duration / 4)?;
        let run = Self::measure(pid, || generator.run_for(duration))?;
        generator.finish_after(0)?;
        Ok(run)
    }

    /// Times `work`, which returns how many messages it saw through the broker `pid`.
    pub(super) fn measure(pid: u32, work: impl FnOnce() -> Result<u64>) -> Result<Self> {
        let broker_before = host::cpu_seconds(pid)?;
        let generator_before = host::cpu_seconds(process::id())?;
        let began = Instant::now();
        let messages = work()?;
        let seconds = began.elapsed().as_secs_f64();
        let run = Self {
            rate: messages as f64 / seconds,
            broker_cpu: (host::cpu_seconds(pid)? - broker_before) / seconds,
            generator_cpu: (host::cpu_seconds(process::id())? - generator_before) / seconds,
            lock: None,
        };
        ensure!(messages > 0 && run.broker_cpu > 0.0, "the run was too short to measure");
        Ok(run)
    }

    pub(super) fn is_generator_bound(self) -> bool {
        self.generator_cpu > GENERATOR_BUSY
    }

    pub(super) fn per_cpu_second(self) -> f64 {
        self.rate / self.broker_cpu
    }
}

/// Holdfast's result over a peer's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Ratio {
    pub(super) peer: Kind,
    pub(super) of_rates: f64,
    /// Of deliveries per second of broker CPU, where the generator limited either run.
    pub(super) per_cpu_second: Option<f64>,
}

impl Ratio {
    pub(super) fn to(peer: Kind, runs: &Figures<Run>) -> Option<Self> {
        let (ours, theirs) = (runs.of(Kind::Holdfast)?, runs.of(peer)?);
        let bound = ours.is_generator_bound() || theirs.is_generator_bound();
        let per_cpu_second = bound.then(|| ours.per_cpu_second() / theirs.per_cpu_second());
        Some(Self { peer, of_rates: ours.rate / theirs.rate, per_cpu_second })
    }

    /// The ratio to whichever peer leaves Holdfast the smallest.
    pub(super) fn to_best(runs: &Figures<Run>) -> Option<Self> {
        let peers = runs.0.iter().map(|&(kind, _)| kind).filter(|&kind| kind != Kind::Holdfast);
        let ratios = peers.filter_map(|peer| Self::to(peer, runs));
        ratios.min_by(|a, b| a.judged().total_cmp(&b.judged()))
    }

    fn judged(self) -> f64 {
        self.per_cpu_second.unwrap_or(self.of_rates)
    }
}

/// The multiple of a peer's result that Holdfast should reach.
#[derive(Clone, Copy)]
pub(super) enum Target {
    Best(f64),
    Synced(f64),
}

impl Target {
    /// The target in words, and whether Holdfast met it.
    pub(super) fn judge(self, runs: &Figures<Run>, syncs_per_second: f64) -> (String, String) {
        let verdict = |met: bool| if met { "yes" } else { "no" };
        let ours = runs.of(Kind::Holdfast);
        match (self, Ratio::to(Kind::MosquittoSynced, runs)) {
            (Self::Best(times), _) => {
                let met = match (ours, runs.of(Kind::Flashmq)) {
                    (None, _) => "no result",
                    (_, None) => "no: needs FlashMQ",
                    _ => verdict(Ratio::to_best(runs).is_some_and(|best| best.judged() >= times)),
                };
                (format!("{times} × best"), met.to_owned())
            }
            (Self::Synced(times), Some(ratio)) => {
                let met = verdict(ratio.of_rates >= times);
                (format!("{times} × synced"), format!("{met}: {:.2}×", ratio.of_rates))
            }
            (Self::Synced(_), None) => {
                let met = ours.map_or("no result".to_owned(), |run| {
                    let share = run.rate / syncs_per_second;
                    format!("{}: {:.0}%", verdict(share >= SHARE_OF_DISK), share * 100.0)
                });
                (format!("{:.0}% of the disk's syncs", SHARE_OF_DISK * 100.0), met)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Kind::{Flashmq, Holdfast, Mosquitto, MosquittoSynced, Rumqttd};
    use super::*;

    fn runs(rates: &[(Kind, f64)]) -> Figures<Run> {
        let run = |rate| Ok(Run { rate, broker_cpu: 1.0, generator_cpu: 0.5, lock: None });
        Figures(rates.iter().map(|&(kind, rate)| (kind, run(rate))).collect())
    }

    fn met(target: Target, runs: &Figures<Run>) -> String {
        target.judge(runs, 1000.0).1
    }

    #[test]
    fn the_best_peer_is_whichever_is_fastest() {
        let runs = runs(&[(Holdfast, 300.0), (Flashmq, 100.0), (Rumqttd, 200.0)]);
        assert_eq!(met(Target::Best(1.5), &runs), "yes");
        assert_eq!(met(Target::Best(2.0), &runs), "no");
    }

    #[test]
    fn no_best_target_is_met_without_a_result_from_flashmq() {
        let mut runs = runs(&[(Holdfast, 900.0), (Mosquitto, 1.0)]);
        assert_eq!(met(Target::Best(1.0), &runs), "no: needs FlashMQ");
        runs.0.push((Flashmq, Err("lost a message".to_owned())));
        assert_eq!(met(Target::Best(1.0), &runs), "no: needs FlashMQ");
    }

    #[test]
    fn a_busy_generator_turns_the_comparison_to_broker_cpu() {
        let mut runs = runs(&[(Flashmq, 100.0)]);
        runs.0.push((
            Holdfast,
            Ok(Run { rate: 150.0, broker_cpu: 0.5, generator_cpu: 0.95, lock: None }),
        ));
        let expected = Ratio { peer: Flashmq, of_rates: 1.5, per_cpu_second: Some(3.0) };
        assert_eq!(Ratio::to_best(&runs), Some(expected));
        assert_eq!(met(Target::Best(2.0), &runs), "yes");
    }

    #[test]
    fn the_disk_stands_in_for_a_missing_synced_peer() {
        let target = Target::Synced(1.5);
        assert_eq!(met(target, &runs(&[(Holdfast, 600.0)])), "yes: 60%");
        assert_eq!(met(target, &runs(&[(Holdfast, 500.0)])), "no: 50%");
        assert_eq!(met(target, &runs(&[(Holdfast, 600.0), (MosquittoSynced, 500.0)])), "no: 1.20×");
    }
}
