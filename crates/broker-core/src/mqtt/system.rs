//! The figures under `$SYS`, by the names and in the forms that Mosquitto gives them.
//!
//! They behave as retained messages at QoS 0, and yet are never stored: an idle broker writes nothing.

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

/// Each is given as a moving average of its growth in a minute.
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
pub(crate) type Figure = (String, String);

#[derive(Debug, Default)]
pub(crate) struct System {
    /// The counters as of the last update, and when that was.
    last: Option<(Timestamp, BrokerStats)>,
    loads: [[f64; LOAD_MINUTES.len()]; LOADS.len()],
    announced: Vec<Figure>,
    /// With the count of bytes received, which tells one read from the next.
    for_newcomers: Option<(u64, Arc<[Figure]>)>,
}

impl System {
    pub(crate) fn is_due(&self, now: Timestamp, interval: Duration) -> bool {
        self.last.as_ref().is_none_or(|(at, _)| now.since(*at) >= interval)
    }

    /// Returns the figures that have changed since the last update.
    pub(crate) fn update(&mut self, stats: BrokerStats, now: Timestamp) -> Vec<Figure> {
        if let Some((at, before)) = self.last.take().filter(|(at, _)| *at < now) {
            let minutes = now.since(at).as_secs_f64() / 60.0;
            for (averages, (_, counter)) in self.loads.iter_mut().zip(LOADS) {
                let rate = (counter(&stats) - counter(&before)) as f64 / minutes;
                for (average, span) in averages.iter_mut().zip(LOAD_MINUTES) {
                    *average = rate + (*average - rate) * (-minutes / f64::from(span)).exp();
                }
            }
        }
        let figures = self.figures(&stats);
        let changed = (figures.iter().enumerate())
            .filter(|(index, figure)| self.announced.get(*index) != Some(figure))
            .map(|(_, figure)| figure.clone())
            .collect();
        (self.last, self.announced) = (Some((now, stats)), figures);
        changed
    }

    /// The figures as of the current read, which may bring any number of subscriptions.
    ///
    /// The others have not been told these, and one may go back to what it was. So the next update
    /// repeats them all.
    pub(crate) fn figures_for_newcomer(&mut self, stats: &BrokerStats) -> Arc<[Figure]> {
        self.announced.clear();
        let known = self.for_newcomers.take().filter(|(read, _)| *read == stats.bytes_received);
        let known = known.unwrap_or_else(|| (stats.bytes_received, self.figures(stats).into()));
        self.for_newcomers.insert(known).1.clone()
    }

    fn figures(&self, stats: &BrokerStats) -> Vec<Figure> {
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
