//! The broker's figures, which the metrics show too.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use axum::extract::State;
use broker_core::dispatch::Letters;
use broker_runtime::engine::Reading;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::backlogs::{Backlog, await_count};
use super::{admin, seconds};
use crate::Error;
use crate::http::reply::{Json, Reply};
use crate::http::{App, Shared};

/// The broker's figures. Counts are since it started, unless they say "now". A rate is the
/// difference of two readings over that of their `uptime_seconds`.
#[derive(Debug, Serialize, ToSchema)]
pub(in crate::http) struct Stats {
    pub version: &'static str,
    pub uptime_seconds: f64,
    /// Whether the broker can acknowledge messages.
    pub ready: bool,
    /// Clients that are connected now.
    pub clients_connected: u64,
    /// Persistent sessions whose client is away now.
    pub clients_disconnected: u64,
    /// The most clients that were connected at once.
    pub clients_maximum: u64,
    /// Sessions now, connected or not.
    pub sessions: u64,
    pub sessions_expired: u64,
    /// Shared groups that lost their last member, and with it their backlog.
    pub groups_abandoned: u64,
    /// Subscriptions now.
    pub subscriptions: u64,
    /// Retained messages now.
    pub retained_messages: u64,
    /// MQTT bytes received.
    pub bytes_received: u64,
    /// MQTT bytes sent.
    pub bytes_sent: u64,
    pub packets_received: u64,
    pub packets_sent: u64,
    pub publishes_received: u64,
    pub publishes_sent: u64,
    /// Messages that the consumers of dispatchers have acknowledged.
    pub messages_dispatched: u64,
    pub posts_stored: u64,
    /// Posted messages that have passed their retention.
    pub posts_expired: u64,
    /// Topic queues now.
    pub topic_queues: u64,
    /// Messages written to the log.
    pub messages_stored: u64,
    /// Messages sent from a history, for a replay or a rewind of a session or group.
    pub messages_replayed: u64,
    /// Replays and rewinds that reached past what was kept.
    pub history_gaps: u64,
    /// Deliveries that await acknowledgement now.
    pub messages_inflight: u64,
    /// Deliveries given up, by cause.
    pub dropped: BTreeMap<&'static str, u64>,
    /// Refusals, by cause.
    pub refused: BTreeMap<&'static str, u64>,
    pub corrupt_records: u64,
    /// Dead letters now.
    pub dead_letters: u64,
    /// HTTP connections now.
    pub http_connections: u64,
    /// What counts towards `max_total_body_bytes` now.
    pub http_body_bytes: u64,
    /// Readers with messages waiting now.
    pub readers_behind: u64,
    pub backlog: Backlog,
    /// Null for a store without bounds, such as memory.
    #[schema(required)]
    pub disk: Option<Disk>,
    pub sync_seconds: Histogram,
    pub acknowledgement_seconds: Histogram,
}

#[derive(Debug, Serialize, ToSchema)]
pub(in crate::http) struct Disk {
    pub used_bytes: u64,
    /// How much more fits before messages are refused.
    pub room_bytes: u64,
    pub used_percent: u8,
    /// Whether any messages are refused for lack of space.
    pub full: bool,
    /// Backlogs that may grow no further. Below 100 percent, only messages for these are refused.
    pub oversized_backlogs: u64,
}

/// Durations since the start. The difference of two readings describes the time between them.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Histogram {
    pub count: u64,
    pub sum: f64,
    /// Cumulative, in rising order. The rest of `count` took longer.
    pub buckets: Vec<Bucket>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Bucket {
    pub le: f64,
    /// How many took `le` seconds or less.
    pub count: u64,
}

/// Counters, latencies and disk use
#[utoipa::path(get, path = "/api/v1/stats", operation_id = "stats", responses(Json<Stats>))]
pub(super) async fn show(State(App(shared)): State<App>) -> Reply<Json<Stats>> {
    await_count(&shared.engine).await?;
    Ok(Json(Stats::read(&shared)?))
}

impl Stats {
    pub(in crate::http) fn read(shared: &Shared) -> Result<Self, Error> {
        let (engine, stats) = (&shared.engine, shared.engine.stats());
        let (backlogs, storage) = admin(engine, |admin| (admin.backlogs(), admin.storage()))?;
        let dead_letters = engine.queues(|queues| {
            let owners = queues.letter_owners();
            owners.iter().map(|owner| queues.count_letters(Letters::Dispatcher(owner))).sum()
        })?;
        let refusals = &shared.port.access.refusals;
        let count = |counter: &AtomicU64| counter.load(Ordering::Relaxed);
        let refused = [
            ("storage_full", stats.publishes_refused),
            ("memory_full", stats.refused_for_memory),
            ("publish_invalid", stats.publishes_invalid),
            ("publish_forbidden", stats.publishes_forbidden + count(&refusals.forbidden_posts)),
            ("delivery_forbidden", stats.deliveries_forbidden),
            ("event_not_queued", stats.events_not_queued),
            ("subscription_limit", stats.subscriptions_refused),
            ("connection_limit", shared.port.admission.refused()),
            ("login_abandoned", shared.port.admission.abandoned()),
            ("http_connection_limit", shared.port.permits.past_limit()),
            ("http_credentials", count(&refusals.wrong_credentials)),
        ];
        Ok(Self {
            version: env!("CARGO_PKG_VERSION"),
            uptime_seconds: seconds(stats.uptime),
            ready: engine.is_ready(),
            clients_connected: stats.clients_connected,
            clients_disconnected: stats.clients_disconnected,
            clients_maximum: stats.clients_maximum,
            sessions: stats.clients_total,
            sessions_expired: stats.sessions_expired,
            groups_abandoned: stats.groups_abandoned,
            subscriptions: stats.subscriptions,
            retained_messages: stats.retained_messages,
            bytes_received: stats.bytes_received,
            bytes_sent: stats.bytes_sent,
            packets_received: stats.messages_received,
            packets_sent: stats.messages_sent,
            publishes_received: stats.publishes_received,
            publishes_sent: stats.publishes_sent,
            messages_dispatched: stats.messages_dispatched,
            posts_stored: stats.posts_stored,
            posts_expired: stats.posts_expired,
            topic_queues: stats.topic_queues,
            messages_stored: stats.messages_stored,
            messages_replayed: stats.messages_replayed,
            history_gaps: stats.history_gaps,
            messages_inflight: stats.messages_inflight,
            dropped: stats.drops.by_cause().collect(),
            refused: refused.into(),
            corrupt_records: stats.corrupt_records,
            dead_letters,
            http_connections: shared.port.permits.taken() as u64,
            http_body_bytes: shared.port.bodies.held_bytes() as u64,
            readers_behind: backlogs.readers,
            backlog: backlogs.total.into(),
            disk: storage.map(|storage| Disk {
                used_bytes: storage.used_bytes,
                room_bytes: storage.room_bytes,
                used_percent: storage.used_percent,
                full: storage.is_full,
                oversized_backlogs: storage.oversized_backlogs,
            }),
            sync_seconds: engine.timings().sync.read().into(),
            acknowledgement_seconds: engine.timings().acknowledgement.read().into(),
        })
    }
}

impl From<Reading> for Histogram {
    fn from(Reading { count, sum, buckets }: Reading) -> Self {
        let buckets = buckets.into_iter().scan(0, |so_far, (bound, count)| {
            *so_far += count;
            Some(Bucket { le: bound.as_secs_f64(), count: *so_far })
        });
        Self { count, sum: sum.as_secs_f64(), buckets: buckets.collect() }
    }
}
