//! `cargo xtask bench`: Holdfast and its peers in turn, in one run, so that the ratios hold even
//! where the machine's speed drifts. Progress goes to standard error and the report to standard
//! output. A missed target is only reported; a run that Holdfast fails is an error.

mod access;
mod broker;
mod chart;
mod cluster;
mod dispatchers;
mod host;
mod limits;
mod load;
mod lock;
mod posts;
mod probe;
mod report;
mod throughput;
mod variant;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, iter};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use clap::builder::PossibleValuesParser;

use self::broker::{Broker, Kind};
use self::chart::Chart;
use self::host::Host;
use self::probe::{Reading, Trial};
use self::report::Report;
use self::variant::Variant;
use crate::workspace::{self, Profile};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// What to run: scenarios, or groups of them. `rates` is the nine from pairs-0 to ping-1, and
    /// posts. `v5`, `ws`, `16b`, `64k` and `cores` vary the nine. `costs` sets pairs-1 with ACLs
    /// or dispatchers beside the plain broker, and ping-1 beside the disk. `latency`, `scale` and
    /// `memory` are slow, and the last needs 7 GiB of disk, as does `history`. `cluster` measures three nodes
    #[arg(long, value_delimiter = ',', default_value = Variant::Base.group(), value_parser = scenario_names())]
    scenarios: Vec<String>,
    /// The brokers to run [default: Holdfast, and each peer found on PATH]
    #[arg(long, value_delimiter = ',')]
    brokers: Vec<Kind>,
    /// How long each rate is measured for
    #[arg(long, default_value = "2", value_parser = parse_seconds)]
    seconds: Duration,
    /// How often each scenario is run; the median is reported
    #[arg(long, default_value = "1")]
    repeats: NonZeroUsize,
    /// Measure this broker-server, in place of a new release build
    #[arg(long, value_name = "PATH")]
    holdfast: Option<PathBuf>,
    /// Also draw the scenarios of `rates` as a bar chart
    #[arg(long, value_name = "FILE.svg")]
    chart: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let wanted = throughput::scenarios().filter(|s| options.wants(&s.name, s.variant.group()));
    let scenarios: Vec<_> = wanted.collect();
    let can_draw = scenarios.iter().any(|scenario| scenario.variant == Variant::Base);
    ensure!(can_draw || options.chart.is_none(), "--chart needs a scenario of `rates`");
    let brokers = options.find_brokers()?;
    let host = Host::prepare()?;
    if options.wants(cluster::NAME, cluster::NAME) {
        ensure!(
            options.scenarios.len() == 1,
            "`cluster` has a report of its own, so ask for it alone"
        );
        return cluster::run(&host, &brokers, options);
    }
    let mut report = Report::default();
    let (began, stolen_before) = (Instant::now(), host::stolen_seconds()?);
    for scenario in scenarios {
        let entrants = brokers.iter().filter(|broker| scenario.applies_to(broker.kind));
        let measure = |broker: &Broker| {
            let run = scenario.measure(&host, broker, options.seconds)?;
            eprintln!("{}: {} {}", scenario.name, broker.kind.name(), report::show_rate(run.rate));
            Ok(run)
        };
        let runs = Figures::medians(entrants, options.repeats, measure, |run| run.rate);
        report.throughput.push((scenario, runs));
    }
    if options.wants(posts::NAME, Variant::Base.group()) {
        let entrants = brokers.iter().filter(|broker| broker.kind == Kind::Holdfast);
        let measure = |broker: &Broker| {
            let run = posts::measure(&host, broker, options.seconds)?;
            eprintln!("{}: {} {}", posts::NAME, broker.kind.name(), report::show_rate(run.rate));
            Ok(run)
        };
        report.posts = Some(Figures::medians(entrants, options.repeats, measure, |run| run.rate));
    }
    let probes = probe::GROUPS.iter().flat_map(|&(group, _, all)| iter::repeat(group).zip(all));
    for (_, probe) in probes.filter(|(group, probe)| options.wants(probe.name, group)) {
        let entrants = brokers.iter().filter(|broker| (probe.runs)(broker.kind));
        let measure = |broker: &Broker| {
            let readings =
                (probe.measure)(Trial { host: &host, broker, duration: options.seconds })?;
            let shown: Vec<_> = readings.iter().map(Reading::show).collect();
            eprintln!("{}: {} {}", probe.name, broker.kind.name(), shown.join(", "));
            Ok(readings)
        };
        let readings = Figures::gather(entrants, options.repeats, measure, median_of_each);
        report.probes.push((probe, readings));
    }
    report.stolen_cores = (host::stolen_seconds()? - stolen_before) / began.elapsed().as_secs_f64();
    report.print(&host, &brokers, options);
    if let Some(path) = &options.chart {
        let nine = report.throughput.iter().filter(|(s, _)| s.variant == Variant::Base);
        fs::write(path, Chart(nine.collect()).to_string())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    ensure!(report.failures().all(|(_, kind, _)| kind != Kind::Holdfast), "Holdfast failed a run");
    Ok(())
}

impl Options {
    fn wants(&self, scenario: &str, group: &str) -> bool {
        self.scenarios.iter().any(|wanted| wanted == scenario || wanted == group)
    }

    /// A broker that was asked for by name must be there. Others are left out, with a word.
    fn find_brokers(&self) -> Result<Vec<Broker>> {
        let all = self.brokers.is_empty();
        let mut found = Vec::new();
        for &kind in Kind::value_variants().iter().filter(|k| all || self.brokers.contains(k)) {
            match self.find(kind) {
                Err(why) if all && kind != Kind::Holdfast => {
                    eprintln!("Leaving out {}: {why}.", kind.name());
                }
                outcome => found.push(outcome?),
            }
        }
        Ok(found)
    }

    fn find(&self, kind: Kind) -> Result<Broker> {
        match (kind, &self.holdfast) {
            (Kind::Holdfast, Some(path)) => Ok(Broker::holdfast(path.clone())),
            (Kind::Holdfast, None) => {
                workspace::build("broker-server", Profile::Release).map(Broker::holdfast)
            }
            _ => Broker::find(kind),
        }
    }
}

fn scenario_names() -> PossibleValuesParser {
    let groups = Variant::ALL.map(Variant::group).into_iter().chain(probe::GROUPS.map(|g| g.0));
    let rates = throughput::scenarios().map(|scenario| &*scenario.name.leak()).chain([posts::NAME]);
    let probes = probe::GROUPS.iter().flat_map(|group| group.2).map(|probe| probe.name);
    PossibleValuesParser::new(groups.chain([cluster::NAME]).chain(rates).chain(probes))
}

fn parse_seconds(text: &str) -> Result<Duration> {
    let seconds: f64 = text.parse()?;
    ensure!((0.1..=3600.0).contains(&seconds), "it must be from 0.1 to 3600");
    Ok(Duration::from_secs_f64(seconds))
}

/// Each broker's result in one scenario, or why it has none.
struct Figures<T>(Vec<(Kind, Result<T, String>)>);

impl<T: Clone> Figures<T> {
    fn medians<'a>(
        brokers: impl Iterator<Item = &'a Broker>,
        repeats: NonZeroUsize,
        measure: impl Fn(&Broker) -> Result<T>,
        key: impl Fn(T) -> f64,
    ) -> Self {
        Self::gather(brokers, repeats, measure, |outcomes| median(outcomes, &key))
    }

    /// Brokers take turns within each repeat, so that drift touches them alike.
    fn gather<'a>(
        brokers: impl Iterator<Item = &'a Broker>,
        repeats: NonZeroUsize,
        measure: impl Fn(&Broker) -> Result<T>,
        sum_up: impl Fn(Vec<Result<T, String>>) -> Result<T, String>,
    ) -> Self {
        let mut samples: Vec<_> = brokers.map(|broker| (broker, Vec::new())).collect();
        for _ in 0..repeats.get() {
            for (broker, outcomes) in &mut samples {
                outcomes.push(measure(broker).map_err(|error| format!("{error:#}")));
            }
        }
        Self(samples.into_iter().map(|(broker, all)| (broker.kind, sum_up(all))).collect())
    }

    fn of(&self, kind: Kind) -> Option<T> {
        self.0.iter().find(|(other, _)| *other == kind)?.1.as_ref().ok().cloned()
    }

    fn failures<'a>(&'a self, scenario: &'a str) -> impl Iterator<Item = (&'a str, Kind, &'a str)> {
        self.0.iter().filter_map(move |(kind, outcome)| {
            outcome.as_ref().err().map(|cause| (scenario, *kind, cause.as_str()))
        })
    }
}

/// The middle outcome, or the lower of the middle two. One failure spoils them all.
fn median<T: Clone>(outcomes: Vec<Result<T, String>>, key: impl Fn(T) -> f64) -> Result<T, String> {
    let mut samples = outcomes.into_iter().collect::<Result<Vec<_>, _>>()?;
    samples.sort_by(|a, b| key(a.clone()).total_cmp(&key(b.clone())));
    Ok(samples.swap_remove((samples.len() - 1) / 2))
}

/// The median of each figure by itself.
fn median_of_each(outcomes: Vec<Result<Vec<Reading>, String>>) -> Result<Vec<Reading>, String> {
    let runs = outcomes.into_iter().collect::<Result<Vec<_>, _>>()?;
    let samples = |row: usize| runs.iter().map(|run| Ok(run[row].clone())).collect();
    (0..runs[0].len()).map(|row| median(samples(row), |reading| reading.value)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_ignores_outliers_but_not_failures() {
        assert_eq!(median(vec![Ok(90.0), Ok(1.0), Ok(5.0)], |x| x), Ok(5.0));
        assert_eq!(median(vec![Ok(1.0), Err("lost".into()), Ok(5.0)], |x| x), Err("lost".into()));
    }
}
