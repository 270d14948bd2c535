//! What a broker has done since it started, and what it holds now.

use std::fmt::Display;
use std::time::Duration;

use segment_store::Corruption;

/// What a broker has done since it started, and what it holds now.
///
/// A *message* here is any MQTT packet and a *publish* is a PUBLISH packet, except in
/// `messages_inflight` and `messages_stored`, which count application messages.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BrokerStats {
    /// MQTT bytes received.
    pub bytes_received: u64,
    /// MQTT bytes written to clients.
    pub bytes_sent: u64,
    /// Connections opened, whether or not their CONNECT came.
    pub connections_opened: u64,
    /// CONNECT packets accepted.
    pub logins_accepted: u64,
    /// CONNECT packets refused for their login.
    pub logins_refused: u64,
    /// Connections closed for their publish rate, or for holding too much of the memory for
    /// unfinished packets or pending output.
    pub connections_shed: u64,
    /// Bytes that wait in memory to be written to clients.
    pub pending_bytes: u64,
    /// Bytes of packets that have begun to arrive.
    pub unfinished_bytes: u64,
    /// Clients connected now.
    pub clients_connected: u64,
    /// Persistent sessions whose client is away.
    pub clients_disconnected: u64,
    /// The most clients that were connected at once.
    pub clients_maximum: u64,
    /// Sessions, connected or not.
    pub clients_total: u64,
    /// Sessions that ended because their client stayed away too long.
    pub sessions_expired: u64,
    /// Shared groups that lost their last member, and with it the messages that still waited.
    pub groups_abandoned: u64,
    /// Packets received.
    pub messages_received: u64,
    /// Packets queued for clients.
    pub messages_sent: u64,
    /// QoS 1 and 2 deliveries that their clients have not finished acknowledging.
    pub messages_inflight: u64,
    /// Application messages written to the log.
    pub messages_stored: u64,
    /// PUBLISH packets received.
    pub publishes_received: u64,
    /// PUBLISH packets queued for clients.
    pub publishes_sent: u64,
    /// Payload bytes of the PUBLISH packets received.
    pub publish_bytes_received: u64,
    /// Payload bytes of the PUBLISH packets queued for clients.
    pub publish_bytes_sent: u64,
    /// Deliveries dropped, for any cause.
    pub publishes_dropped: u64,
    /// Deliveries dropped, by cause.
    pub drops: Drops,
    /// Publishes and posts that were refused because there was no room to store them.
    pub publishes_refused: u64,
    /// Publishes refused for a character that makes subscribers disconnect.
    pub publishes_invalid: u64,
    /// Sessions, subscriptions, wills and topics that were refused for `max_total_state_bytes`.
    pub refused_for_memory: u64,
    /// Publishes and wills that their client had no right to publish.
    pub publishes_forbidden: u64,
    /// Messages that matched a subscription of a client with no right to read them.
    pub deliveries_forbidden: u64,
    /// Subscriptions refused for a limit or an invalid filter.
    pub subscriptions_refused: u64,
    /// Events that were kept out of backlogs, to leave room for other messages.
    pub events_not_queued: u64,
    /// Topics with a retained message.
    pub retained_messages: u64,
    /// Subscriptions of all sessions.
    pub subscriptions: u64,
    /// Messages that the consumers of dispatchers have acknowledged.
    pub messages_dispatched: u64,
    /// Messages posted.
    pub posts_stored: u64,
    /// Posted messages that have passed their retention. A dispatcher that needs one still gets it.
    pub posts_expired: u64,
    /// Topic queues.
    pub topic_queues: u64,
    /// Messages sent from a history, for a replay or a rewind of a session or group.
    pub messages_replayed: u64,
    /// Replays and rewinds that reached past what was kept.
    pub history_gaps: u64,
    /// Damaged records met, during recovery or by a reader.
    pub corrupt_records: u64,
    /// Time since the start.
    pub uptime: Duration,
}

/// Deliveries dropped, by cause.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drops {
    /// QoS 0 for a client that reads too slowly.
    pub slow_client: u64,
    /// The message was larger than its client accepts.
    pub too_large: u64,
    /// The message expired while it waited.
    pub expired: u64,
    /// Cut from a backlog, by its cap or to make room in a full store.
    pub backlog_cut: u64,
    /// The message's record was damaged.
    pub damaged: u64,
    /// A forbidden MQTT 3 publish that did not fit, or no longer fits, in `max_forbidden_bytes`.
    pub forbidden: u64,
}

impl BrokerStats {
    pub(crate) fn count_drops(&mut self, cause: fn(&mut Drops) -> &mut u64, count: u64) {
        *cause(&mut self.drops) += count;
        self.publishes_dropped += count;
    }
}

impl Drops {
    /// Each count with the name of its field.
    pub fn by_cause(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        let Self { slow_client, too_large, expired, backlog_cut, damaged, forbidden } = *self;
        let names = ["slow_client", "too_large", "expired", "backlog_cut", "damaged", "forbidden"];
        names.into_iter().zip([slow_client, too_large, expired, backlog_cut, damaged, forbidden])
    }
}

/// Counts and logs a damaged record. `cost` says what was lost with it, as far as is known.
pub(crate) fn report_damage(stats: &mut BrokerStats, damage: &Corruption, cost: impl Display) {
    stats.corrupt_records += 1;
    tracing::error!(%cost, %damage, "skipping damaged data");
}
