//! The broker's statistics, as a few lines for a person.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use anyhow::Context;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::table::Kind::{Flag, Number, Seconds, Size, Text};
use super::table::{cell, printable};
use crate::http::api::Histogram;

/// The statistics that `cell` cannot print straight from the JSON.
#[derive(Deserialize)]
struct Stats {
    disk: Option<IgnoredAny>,
    dropped: BTreeMap<String, u64>,
    refused: BTreeMap<String, u64>,
    sync_seconds: Histogram,
    acknowledgement_seconds: Histogram,
}

pub(super) fn print(json: &RawValue, out: &mut impl Write) -> anyhow::Result<()> {
    let stats: Stats = serde_json::from_str(json.get()).context("the reply is not a broker's")?;
    let (number, size) = (|path| cell(json, path, Number), |path| cell(json, path, Size));
    let (version, uptime) = (cell(json, "version", Text), cell(json, "uptime_seconds", Seconds));
    let disk = stats.disk.map_or("not measured".into(), |_| {
        let (used, room) = (size("disk.used_bytes"), size("disk.room_bytes"));
        format!("{}% full: {used} used, room for {room}", number("disk.used_percent"))
    });
    let [connected, away] = ["clients_connected", "clients_disconnected"].map(number);
    let [published, posted, delivered, retained] =
        ["publishes_received", "posts_stored", "publishes_sent", "retained_messages"].map(number);
    let dispatched = number("messages_dispatched");
    let messages = format!(
        "{published} published, {posted} posted, {delivered} delivered, {dispatched} dispatched, \
         {retained} retained"
    );
    let [waiting, in_flight] = ["backlog.messages", "backlog.inflight"].map(number);
    for (name, text) in [
        ("broker", format!("Holdfast {version}, up {uptime}")),
        ("ready", cell(json, "ready", Flag)),
        ("disk", disk),
        ("clients", format!("{connected} connected, {away} away")),
        ("messages", messages),
        ("backlog", format!("{waiting} waiting, {}, {in_flight} in flight", size("backlog.bytes"))),
        ("syncs", stats.sync_seconds.summary()),
        ("acknowledgements", stats.acknowledgement_seconds.summary()),
        ("dropped", by_cause(&stats.dropped)),
        ("refused", by_cause(&stats.refused)),
        ("dead letters", number("dead_letters")),
        ("damaged records", number("corrupt_records")),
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
