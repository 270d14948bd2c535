//! The broker's figures, which the metrics show too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use axum::extract::State;
use broker_core::dispatch::Letters;
use serde::Serialize;

use super::backlogs::{Backlog, await_count};
use super::{admin, seconds};
use crate::Error;
use crate::engine::Reading;
use crate::http::Shared;
use crate::http::reply::{self, Reply};

#[derive(Debug, Serialize)]
pub(in crate::http) struct Stats {
    pub version: &'static str,
    pub uptime_seconds: f64,
    pub ready: bool,
    pub clients_connected: u64,
    pub clients_disconnected: u64,
    pub clients_maximum: u64,
    pub sessions: u64,
    pub sessions_expired: u64,
    pub groups_abandoned: u64,
    pub subscriptions: u64,
    pub retained_messages: u64,
    pub bytes_received: u64,
    pub bytes_sent: u64,
    pub packets_received: u64,
    pub packets_sent: u64,
    pub publishes_received: u64,
    pub publishes_sent: u64,
    pub posts_stored: u64,
    pub posts_expired: u64,
    pub topic_queues: u64,
    pub messages_stored: u64,
    pub messages_inflight: u64,
    pub dropped: BTreeMap<&'static str, u64>,
    pub refused: BTreeMap<&'static str, u64>,
    pub corrupt_records: u64,
    pub dead_letters: u64,
    pub http_connections: u64,
    pub http_body_bytes: u64,
    pub readers_behind: u64,
    pub backlog: Backlog,
    pub disk: Option<Disk>,
    pub sync_seconds: Histogram,
    pub acknowledgement_seconds: Histogram,
}

#[derive(Debug, Serialize)]
pub(in crate::http) struct Disk {
    pub used_bytes: u64,
    pub room_bytes: u64,
    pub used_percent: u8,
    pub full: bool,
    pub oversized_backlogs: u64,
}

#[derive(Debug, Serialize)]
pub(in crate::http) struct Histogram {
    pub count: u64,
    pub sum: f64,
    pub buckets: Vec<Bucket>,
}

/// Its count includes those of the buckets before it.
#[derive(Debug, Serialize)]
pub(in crate::http) struct Bucket {
    pub le: f64,
    pub count: u64,
}

pub(super) async fn show(State(shared): State<Arc<Shared>>) -> Reply {
    await_count(&shared.engine).await?;
    Ok(reply::json(&Stats::read(&shared)?))
}

impl Stats {
    pub(in crate::http) fn read(shared: &Shared) -> Result<Self, Error> {
        let (engine, stats) = (&shared.engine, shared.engine.stats());
        let (backlogs, storage) = admin(engine, |admin| (admin.backlogs(), admin.storage()))?;
        let dead_letters = engine.queues(|queues| {
            let owners = queues.letter_owners();
            owners.iter().map(|owner| queues.count_letters(Letters::Dispatcher(owner))).sum()
        })?;
        let (own, count) = (&shared.access.refusals, |own: &AtomicU64| own.load(Ordering::Relaxed));
        let refused = [
            ("storage_full", stats.publishes_refused),
            ("memory_full", stats.refused_for_memory),
            ("publish_invalid", stats.publishes_invalid),
            ("publish_forbidden", stats.publishes_forbidden + count(&own.forbidden_posts)),
            ("delivery_forbidden", stats.deliveries_forbidden),
            ("subscription_limit", stats.subscriptions_refused),
            ("connection_limit", shared.admission.refused()),
            ("login_abandoned", shared.admission.abandoned()),
            ("http_connection_limit", shared.seats.past_limit()),
            ("http_credentials", count(&own.wrong_credentials)),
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
            posts_stored: stats.posts_stored,
            posts_expired: stats.posts_expired,
            topic_queues: stats.topic_queues,
            messages_stored: stats.messages_stored,
            messages_inflight: stats.messages_inflight,
            dropped: stats.drops.by_cause().collect(),
            refused: refused.into(),
            corrupt_records: stats.corrupt_records,
            dead_letters,
            http_connections: shared.seats.taken() as u64,
            http_body_bytes: shared.bodies.held_bytes() as u64,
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
