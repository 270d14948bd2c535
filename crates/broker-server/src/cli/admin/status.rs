//! The broker's statistics, as a few lines for a person.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use anyhow::Context;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::table::Kind::{Flag, Number, Seconds, Size, Text};
use super::table::{cell, printable};

/// The fields that need more than formatting.
#[derive(Deserialize)]
struct Stats {
    disk: Option<Disk>,
    dropped: BTreeMap<String, u64>,
    refused: BTreeMap<String, u64>,
    sync_seconds: Histogram,
    acknowledgement_seconds: Histogram,
}

#[derive(Deserialize)]
struct Disk {
    used_percent: u8,
}

#[derive(Deserialize)]
struct Histogram {
    count: u64,
    sum: f64,
    buckets: Vec<Bucket>,
}

#[derive(Deserialize)]
struct Bucket {
    le: f64,
    count: u64,
}

pub(super) fn print(json: &RawValue, out: &mut impl Write) -> anyhow::Result<()> {
    let stats: Stats = serde_json::from_str(json.get()).context("the reply is not a broker's")?;
    // Each part is a template, the path of the field that replaces its `_`, and the field's kind.
    let line = |parts: &[(&str, &str, _)]| {
        let show =
            |&(words, path, kind): &(&str, &str, _)| words.replace('_', &cell(json, path, kind));
        parts.iter().map(show).collect::<Vec<_>>().join(", ")
    };
    let disk = stats.disk.map_or("not measured".into(), |Disk { used_percent }| {
        let sizes = [("_ used", "disk.used_bytes", Size), ("room for _", "disk.room_bytes", Size)];
        format!("{used_percent}% full: {}", line(&sizes))
    });
    for (name, text) in [
        ("broker", line(&[("Holdfast _", "version", Text), ("up _", "uptime_seconds", Seconds)])),
        ("ready", line(&[("_", "ready", Flag)])),
        ("disk", disk),
        (
            "clients",
            line(&[
                ("_ connected", "clients_connected", Number),
                ("_ away", "clients_disconnected", Number),
            ]),
        ),
        (
            "messages",
            line(&[
                ("_ published", "publishes_received", Number),
                ("_ posted", "posts_stored", Number),
                ("_ delivered", "publishes_sent", Number),
                ("_ retained", "retained_messages", Number),
            ]),
        ),
        (
            "backlog",
            line(&[
                ("_ waiting", "backlog.messages", Number),
                ("_", "backlog.bytes", Size),
                ("_ in flight", "backlog.inflight", Number),
            ]),
        ),
        ("syncs", stats.sync_seconds.summary()),
        ("acknowledgements", stats.acknowledgement_seconds.summary()),
        ("dropped", by_cause(&stats.dropped)),
        ("refused", by_cause(&stats.refused)),
        ("dead letters", line(&[("_", "dead_letters", Number)])),
        ("damaged records", line(&[("_", "corrupt_records", Number)])),
    ] {
        writeln!(out, "{name:18}{text}")?;
    }
    Ok(())
}

fn by_cause(counts: &BTreeMap<String, u64>) -> String {
    let causes = counts.iter().filter(|(_, count)| **count > 0);
    let causes =
        Vec::from_iter(causes.map(|(cause, count)| format!("{count} {}", printable(cause))));
    if causes.is_empty() { "none".into() } else { causes.join(", ") }
}

impl Histogram {
    fn summary(&self) -> String {
        let show =
            |seconds| format!("{:.1?}", Duration::try_from_secs_f64(seconds).unwrap_or_default());
        let Some(last) = self.buckets.last().filter(|_| self.count > 0) else {
            return "none".into();
        };
        let most = self.buckets.iter().find(|bucket| bucket.count >= self.count - self.count / 100);
        let tail = match most {
            Some(bucket) => format!("99% within {}", show(bucket.le)),
            None => format!("over 1% past {}", show(last.le)),
        };
        format!("{}, {} on average, {tail}", self.count, show(self.sum / self.count as f64))
    }
}
