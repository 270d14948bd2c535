//! The scenarios whose result is a few named figures, where a smaller one is mostly the better.

mod costs;
mod footprint;
mod history;
mod latency;
mod postgres;
mod reading;
mod scale;
mod segments;
mod sinks;

use std::time::Duration;

use anyhow::Result;

pub(super) use self::reading::Reading;
use super::broker::{Broker, Kind};
use super::host::Host;
use super::load::{Shape, Workload};

/// What fills a large backlog.
const BACKLOG: Workload = Workload::new(Shape::Pairs(100), 1, 256, 64);

/// Each group's name, the title of its table, and its scenarios.
pub(super) const GROUPS: [(&str, &str, &[Probe]); 6] = [
    ("costs", "What access control, dispatchers and syncing cost", &costs::PROBES),
    ("latency", "Latency at a fixed rate, from when each message was due", &latency::PROBES),
    ("scale", "Many subscriptions, clients and messages", &scale::PROBES),
    ("sinks", "A dispatcher's transform and batches", &sinks::PROBES),
    ("memory", "Anonymous resident memory, and restart", &footprint::PROBES),
    ("history", "Keeping a history, and reading it", &history::PROBES),
];

pub(super) struct Probe {
    pub(super) name: &'static str,
    pub(super) title: &'static str,
    pub(super) runs: fn(Kind) -> bool,
    pub(super) measure: fn(Trial) -> Result<Vec<Reading>>,
}

/// One broker's turn at a scenario.
#[derive(Clone, Copy)]
pub(super) struct Trial<'a> {
    pub(super) host: &'a Host,
    pub(super) broker: &'a Broker,
    /// How long to measure a steady state for.
    pub(super) duration: Duration,
}

/// Synced Mosquitto holds the same in memory as the plain one, and takes far longer to fill.
fn all_but_synced(kind: Kind) -> bool {
    kind != Kind::MosquittoSynced
}

/// rumqttd reserves room for 1,024 messages for each filter, and compares each new topic with every
/// filter. It also sends a new subscriber only the first few hundred retained messages.
fn holds_a_million(kind: Kind) -> bool {
    all_but_synced(kind) && kind != Kind::Rumqttd
}
