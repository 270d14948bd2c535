//! `/metrics`, in Prometheus's text format.
//!
//! Only the few largest backlogs get series of their own, so clients cannot add series at will.
//!
//! In a cluster every node reports the state of the nodes, but only the leader reports the broker's
//! figures. So a sum over all nodes counts nothing twice, and a leaderless node still answers.

mod bridges;
#[cfg(feature = "cluster")]
mod cluster;

use std::collections::BTreeMap;
use std::{fmt, mem};

use axum::extract::State;
use axum::response::IntoResponse;
use http::header::CONTENT_TYPE;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;
use ring::digest::{SHA256, digest};

use super::Endpoint;
use super::api::{
    Backlog, Bridge, Disk, Dispatcher, Histogram, History, Reader, Site, Stats, await_count,
};
use super::reply::Reply;

const NAMED_READERS: usize = 10;
const MAX_LABEL_BYTES: usize = 128;

type Labels = Vec<(&'static str, String)>;
/// A metric's name (without a counter's `_total`), type and help, and how to read it from a `T`.
type Metric<T> = (&'static str, MetricType, &'static str, fn(&T) -> u64);

#[rustfmt::skip]
const BROKER: &[Metric<Stats>] = &[
    ("uptime_seconds", Gauge, "Time since the start", |s| s.uptime_seconds as u64),
    ("clients_connected", Gauge, "Clients that are connected", |s| s.clients_connected),
    ("clients_disconnected", Gauge, "Sessions whose client is away", |s| s.clients_disconnected),
    ("clients_maximum", Gauge, "The most clients at once", |s| s.clients_maximum),
    ("sessions", Gauge, "Sessions, connected or not", |s| s.sessions),
    ("sessions_expired", Counter, "Sessions whose client stayed away", |s| s.sessions_expired),
    ("groups_abandoned", Counter, "Shared groups that lost all members", |s| s.groups_abandoned),
    ("subscriptions", Gauge, "Subscriptions of all sessions", |s| s.subscriptions),
    ("retained_messages", Gauge, "Topics with a retained message", |s| s.retained_messages),
    ("received_bytes", Counter, "MQTT bytes received", |s| s.bytes_received),
    ("sent_bytes", Counter, "MQTT bytes sent", |s| s.bytes_sent),
    ("packets_received", Counter, "MQTT packets received", |s| s.packets_received),
    ("packets_sent", Counter, "MQTT packets sent", |s| s.packets_sent),
    ("publishes_received", Counter, "PUBLISH packets received", |s| s.publishes_received),
    ("publishes_sent", Counter, "PUBLISH packets sent", |s| s.publishes_sent),
    ("posts_stored", Counter, "Messages posted", |s| s.posts_stored),
    ("posts_expired", Counter, "Posts that have passed their retention", |s| s.posts_expired),
    ("topic_queues", Gauge, "Topic queues", |s| s.topic_queues),
    ("messages_stored", Counter, "Messages written to the log", |s| s.messages_stored),
    ("messages_replayed", Counter, "Messages sent from a history", |s| s.messages_replayed),
    ("history_gaps", Counter, "Replays that reached past what was kept", |s| s.history_gaps),
    ("messages_inflight", Gauge, "Deliveries to be acknowledged", |s| s.messages_inflight),
    ("corrupt_records", Counter, "Times that a damaged record was met", |s| s.corrupt_records),
    ("dead_letters", Gauge, "Dead letters of all dispatchers and bridges", |s| s.dead_letters),
    ("readers_behind", Gauge, "Readers with messages waiting", |s| s.readers_behind),
    ("http_connections", Gauge, "Open HTTP connections", |s| s.http_connections),
    ("http_body_bytes", Gauge, "Memory in large HTTP bodies", |s| s.http_body_bytes),
];

#[rustfmt::skip]
const DISK: &[Metric<Disk>] = &[
    ("disk_used_bytes", Gauge, "What the store takes", |disk| disk.used_bytes),
    ("disk_room_bytes", Gauge, "What fits before messages are refused", |disk| disk.room_bytes),
    ("disk_full", Gauge, "Whether messages are refused for space", |disk| disk.full.into()),
    ("disk_oversized_backlogs", Gauge, "Backlogs that may grow no further", |disk| disk.oversized_backlogs),
];

#[rustfmt::skip]
const BACKLOG: &[Metric<Backlog>] = &[
    ("backlog_messages", Gauge, "Messages that wait to be sent", |backlog| backlog.messages),
    ("backlog_bytes", Gauge, "The size of the messages that wait", |backlog| backlog.bytes),
    ("backlog_inflight_messages", Gauge, "Messages sent and unacknowledged", |backlog| backlog.inflight),
    ("backlog_oldest_age_seconds", Gauge, "The age of the oldest unacknowledged message", |backlog| {
        backlog.oldest_age_seconds.unwrap_or_default() as u64
    }),
];

#[rustfmt::skip]
const HISTORY: &[Metric<History>] = &[
    ("messages", Gauge, "Messages that it keeps", |history| history.messages),
    ("bytes", Gauge, "About what they take of the store", |history| history.bytes),
    ("oldest_age_seconds", Gauge, "How far back it reaches", |history| {
        history.oldest_age_seconds.unwrap_or_default() as u64
    }),
];

#[rustfmt::skip]
const DISPATCHER: &[Metric<Dispatcher>] = &[
    ("running", Gauge, "Whether it is in the configuration", |status| status.running.into()),
    ("topics", Gauge, "Topics in which it has a checkpoint", |status| status.topics),
    ("topics_behind", Gauge, "Topics with messages waiting", |status| status.topics_behind),
    ("topics_failing", Gauge, "Topics whose last request failed", |status| status.topics_failing),
    ("topics_suspended", Gauge, "Topics in which it only keeps its place", |status| status.topics_suspended),
    ("acknowledged", Counter, "Messages that its consumer acknowledged", |status| status.acknowledged),
    ("failures", Counter, "Requests that got neither ACK nor NACK", |status| status.failures),
    ("dead_letters", Gauge, "Its dead letters", |status| status.dead_letters),
    ("loops_cut", Counter, "Messages passed over because they were made from its own outputs", |status| status.loops_cut),
    ("lost_by_destination", Counter, "Messages that its database had committed and was found to lack", |status| status.lost_by_destination),
    ("recovered", Counter, "Lost messages that it has written again", |status| status.recovered),
];

/// Metrics for Prometheus
#[utoipa::path(
    get, path = "/metrics", operation_id = "metrics",
    responses((status = 200, body = String, description = "The metrics."))
)]
pub(super) async fn scrape(State(endpoint): State<Endpoint>) -> Reply {
    let (mut registry, mut text) = (Registry::with_prefix("holdfast"), String::new());
    registry.register_collector(Box::new(Process { is_ready: endpoint.target.is_ready() }));
    #[cfg(feature = "cluster")]
    if let super::Target::Cluster(gateway) = &endpoint.target {
        let status = gateway.cluster().status().await.map_err(super::reply::Refusal::busy)?;
        registry.register_collector(Box::new(cluster::Nodes(status)));
    }
    if let Some(shared) = endpoint.target.local() {
        await_count(&shared.engine).await?;
        registry.register_collector(Box::new(Scrape {
            stats: Stats::read(&shared)?,
            readers: Reader::largest(&shared.engine, NAMED_READERS)?,
            histories: History::all(&shared.engine)?,
            dispatchers: Dispatcher::find(&shared.engine, None)?,
            bridges: Bridge::all(&shared)?,
            sites: Site::all(&shared)?,
        }));
    }
    prometheus_text::encode(&mut text, &registry).expect("a string takes any text");
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}

/// What every process reports, whether or not it leads.
#[derive(Debug)]
struct Process {
    is_ready: bool,
}

#[derive(Debug)]
struct Scrape {
    stats: Stats,
    readers: Vec<Reader>,
    histories: Vec<History>,
    dispatchers: Vec<Dispatcher>,
    bridges: Vec<Bridge>,
    sites: Vec<Site>,
}

impl Collector for Process {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let mut out = Exposition(encoder);
        let version = [(vec![("version", env!("CARGO_PKG_VERSION").into())], &())];
        out.table("", &[("build_info", Gauge, "The release that is running", |()| 1)], version)?;
        let help = "Whether the broker can acknowledge messages";
        out.single("", &[("ready", Gauge, help, |process: &Self| process.is_ready.into())], self)
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (mut out, stats) = (Exposition(encoder), &self.stats);
        out.single("", BROKER, stats)?;
        stats.disk.iter().try_for_each(|disk| out.single("", DISK, disk))?;
        out.single("", BACKLOG, &stats.backlog)?;
        out.by_cause("messages_dropped", "Deliveries given up", &stats.dropped)?;
        out.by_cause("refusals", "What a limit or a rule has refused", &stats.refused)?;
        out.histogram("sync_seconds", "Writing and syncing a batch", &stats.sync_seconds)?;
        let help = "The longest wait of an acknowledgement in each batch";
        out.histogram("acknowledgement_seconds", help, &stats.acknowledgement_seconds)?;

        let readers = self.readers.iter().map(|reader| {
            let mut labels = vec![("kind", reader.kind.into()), ("name", label(&reader.name))];
            labels.extend(reader.topic.as_deref().map(|topic| ("topic", label(topic))));
            labels.extend(reader.user.as_deref().map(|user| ("user", label(user))));
            (labels, &reader.backlog)
        });
        out.table("reader_", BACKLOG, readers)?;
        // Two histories may have the same filters, so each also has its number.
        let histories = self.histories.iter().zip(1_u64..).map(|(history, number)| {
            let filters = label(&history.filters.join(" "));
            (vec![("history", number.to_string()), ("filters", filters)], history)
        });
        out.table("history_", HISTORY, histories)?;
        out.named("dispatcher", DISPATCHER, &self.dispatchers, |dispatcher| {
            (&dispatcher.name, &dispatcher.backlog)
        })?;
        let states = self.dispatchers.iter().map(|status| {
            // A dead letter's cause may quote its payload, and each new label is a new series.
            let error = match status.is_last_failure_a_letter {
                true => "dead letter".into(),
                false => label(status.last_failure.as_deref().unwrap_or_default()),
            };
            let (name, state) = (label(&status.name), status.state.into());
            (vec![("dispatcher", name), ("state", state), ("last_failure", error)], &())
        });
        let help = "What it is doing, and why it last failed";
        out.table("dispatcher_", &[("info", Gauge, help, |()| 1)], states)?;
        out.bridges(&self.bridges)?;
        out.sites(&self.sites)
    }
}

struct Exposition<'a>(DescriptorEncoder<'a>);

impl Exposition<'_> {
    fn single<T>(&mut self, prefix: &str, metrics: &[Metric<T>], row: &T) -> fmt::Result {
        self.table(prefix, metrics, [(Vec::new(), row)])
    }

    /// Writes each metric, with a series for each of `rows`.
    fn table<'a, T: 'a>(
        &mut self,
        prefix: &str,
        metrics: &[Metric<T>],
        rows: impl IntoIterator<Item = (Labels, &'a T)>,
    ) -> fmt::Result {
        let rows = Vec::from_iter(rows);
        for (name, kind, help, read) in metrics.iter().filter(|_| !rows.is_empty()) {
            let name = format!("{prefix}{name}");
            let mut family = self.0.encode_descriptor(&name, help, None, *kind)?;
            for (labels, row) in &rows {
                let mut series = family.encode_family(labels)?;
                match kind {
                    Counter => series.encode_counter::<NoLabelSet, _, u64>(&read(row), None)?,
                    _ => series.encode_gauge(&read(row))?,
                }
            }
        }
        Ok(())
    }

    /// Writes the metrics and backlog of each of `items`, with its name as the label `kind`.
    fn named<T>(
        &mut self,
        kind: &'static str,
        metrics: &[Metric<T>],
        items: &[T],
        parts: fn(&T) -> (&String, &Backlog),
    ) -> fmt::Result {
        let (prefix, labels) = (format!("{kind}_"), |item| vec![(kind, label(parts(item).0))]);
        self.table(&prefix, metrics, items.iter().map(|item| (labels(item), item)))?;
        self.table(&prefix, BACKLOG, items.iter().map(|item| (labels(item), parts(item).1)))
    }

    fn by_cause(
        &mut self,
        name: &'static str,
        help: &'static str,
        counts: &BTreeMap<&str, u64>,
    ) -> fmt::Result {
        let rows = counts.iter().map(|(cause, count)| (vec![("cause", (*cause).into())], count));
        self.table("", &[(name, Counter, help, |count| *count)], rows)
    }

    fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) -> fmt::Result {
        let buckets = histogram.buckets.iter().scan(0, |before, bucket| {
            Some((bucket.le, bucket.count - mem::replace(before, bucket.count)))
        });
        let buckets = Vec::from_iter(buckets);
        self.0
            .encode_descriptor(name, help, None, MetricType::Histogram)?
            .encode_histogram::<NoLabelSet>(histogram.sum, histogram.count, &buckets, None)
    }
}

/// Cuts a long name and appends its digest, since two series with equal labels fail a scrape.
fn label(name: &str) -> String {
    if name.len() <= MAX_LABEL_BYTES {
        return name.into();
    }
    let sum = digest(&SHA256, name.as_bytes());
    let sum = u64::from_be_bytes(*sum.as_ref().first_chunk().expect("a digest is longer"));
    format!("{}…{sum:016x}", &name[..name.ceil_char_boundary(MAX_LABEL_BYTES)])
}
