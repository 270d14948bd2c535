//! The statistics under `$SYS`, with Mosquitto's names and formats.
//!
//! The values act as retained QoS 0 messages but are not stored, so an idle broker writes nothing.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use crate::stats::BrokerStats;
use crate::time::Timestamp;

type Counter = fn(&BrokerStats) -> u64;

const COUNTERS: [(&str, Counter); 19] = [
    ("bytes/received", |stats| stats.bytes_received),
    ("bytes/sent", |stats| stats.bytes_sent),
    ("clients/active", |stats| stats.clients_connected),
    ("clients/connected", |stats| stats.clients_connected),
    ("clients/disconnected", |stats| stats.clients_disconnected),
    ("clients/expired", |stats| stats.sessions_expired),
    ("clients/inactive", |stats| stats.clients_disconnected),
    ("clients/maximum", |stats| stats.clients_maximum),
    ("clients/total", |stats| stats.clients_total),
    ("messages/inflight", |stats| stats.messages_inflight),
    ("messages/received", |stats| stats.messages_received),
    ("messages/sent", |stats| stats.messages_sent),
    ("publish/bytes/received", |stats| stats.publish_bytes_received),
    ("publish/bytes/sent", |stats| stats.publish_bytes_sent),
    ("publish/messages/dropped", |stats| stats.publishes_dropped),
    ("publish/messages/received", |stats| stats.publishes_received),
    ("publish/messages/sent", |stats| stats.publishes_sent),
    ("retained messages/count", |stats| stats.retained_messages),
    ("subscriptions/count", |stats| stats.subscriptions),
];

/// The counters that are also published as moving averages of their growth per minute.
const LOADS: [(&str, Counter); 9] = [
    ("bytes/received", |stats| stats.bytes_received),
    ("bytes/sent", |stats| stats.bytes_sent),
    ("connections", |stats| stats.logins_accepted),
    ("messages/received", |stats| stats.messages_received),
    ("messages/sent", |stats| stats.messages_sent),
    ("publish/dropped", |stats| stats.publishes_dropped),
    ("publish/received", |stats| stats.publishes_received),
    ("publish/sent", |stats| stats.publishes_sent),
    ("sockets", |stats| stats.connections_opened),
];
const LOAD_MINUTES: [u8; 3] = [1, 5, 15];

/// A topic and its payload.
pub(crate) type SysValue = (String, String);

#[derive(Debug, Default)]
pub(crate) struct System {
    /// The counters as of the last update, and when that was.
    last: Option<(Timestamp, BrokerStats)>,
    loads: [[f64; LOAD_MINUTES.len()]; LOADS.len()],
    announced: Vec<SysValue>,
    /// The values that the connectors have set, such as those of bridges.
    pub(crate) connectors: Arc<BTreeSet<SysValue>>,
    /// The values for new subscribers, cached until `bytes_received` shows another socket read.
    for_new_subscribers: Option<(u64, Arc<[SysValue]>)>,
}

impl System {
    pub(crate) fn is_due(&self, now: Timestamp, interval: Duration) -> bool {
        self.last.as_ref().is_none_or(|(at, _)| now.since(*at) >= interval)
    }

    /// Updates the load averages, and returns the values that have changed since the last update.
    pub(crate) fn update(&mut self, stats: BrokerStats, now: Timestamp) -> Vec<SysValue> {
        if let Some((at, before)) = self.last.take().filter(|(at, _)| *at < now) {
            let minutes = now.since(at).as_secs_f64() / 60.0;
            for (averages, (_, counter)) in self.loads.iter_mut().zip(LOADS) {
                let rate = (counter(&stats) - counter(&before)) as f64 / minutes;
                for (average, span) in averages.iter_mut().zip(LOAD_MINUTES) {
                    *average = rate + (*average - rate) * (-minutes / f64::from(span)).exp();
                }
            }
        }
        let values = self.values(&stats);
        let changed = (values.iter().enumerate())
            .filter(|(index, value)| self.announced.get(*index) != Some(value))
            .map(|(_, value)| value.clone())
            .collect();
        (self.last, self.announced) = (Some((now, stats)), values);
        changed
    }

    /// The values for a new subscriber, computed once for all subscriptions in one socket read.
    ///
    /// Other subscribers have not been sent these values, and one may change back before the next
    /// update. So the next update repeats them all.
    pub(crate) fn values_for_new_subscriber(&mut self, stats: &BrokerStats) -> Arc<[SysValue]> {
        self.announced.clear();
        let known =
            self.for_new_subscribers.take().filter(|(read, _)| *read == stats.bytes_received);
        let known = known.unwrap_or_else(|| (stats.bytes_received, self.values(stats).into()));
        self.for_new_subscribers.insert(known).1.clone()
    }

    fn values(&self, stats: &BrokerStats) -> Vec<SysValue> {
        let texts = [
            ("version".into(), format!("holdfast version {}", env!("CARGO_PKG_VERSION"))),
            ("uptime".into(), format!("{} seconds", stats.uptime.as_secs())),
        ];
        let counters = COUNTERS.map(|(name, counter)| (name.into(), counter(stats).to_string()));
        let loads = LOADS.iter().zip(&self.loads).flat_map(|((name, _), averages)| {
            let spans = LOAD_MINUTES.iter().zip(averages);
            spans.map(move |(span, load)| (format!("load/{name}/{span}min"), format!("{load:.2}")))
        });
        let all = texts.into_iter().chain(counters).chain(loads);
        all.map(|(name, value)| (format!("$SYS/broker/{name}"), value)).collect()
    }
}
