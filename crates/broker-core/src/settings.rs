//! The limits and timeouts that a broker runs with.

mod history;
mod memory;

use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::time::Duration;

pub use self::history::History;

const MIB: usize = 1 << 20;

/// The limits and timeouts that a broker runs with. Start from the default and change fields.
///
/// The default limits on memory are [shares](Self::for_memory) of what the process may use.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The largest remaining length accepted from a client. Until its CONNECT, 1 MiB at most.
    pub max_packet_bytes: usize,
    /// Unacknowledged deliveries to each client, or its Receive Maximum if that is lower.
    pub max_inflight: NonZeroU16,
    /// Unacknowledged publishes from each MQTT 5 client. Only QoS 2 holds state and is counted.
    pub receive_maximum: NonZeroU16,
    /// Bytes of messages that wait in memory for one slow client. Past this limit QoS 0 is dropped,
    /// and QoS 1 and 2 wait in the log. One message always fits.
    pub max_pending_bytes: usize,
    /// The most QoS 0 messages that may wait for a client whose socket is full.
    pub max_queue_depth: Option<NonZeroUsize>,
    /// Bytes that wait in memory for all clients together. Past half of this limit each client gets
    /// an equal share of the rest. Past all of it, the clients that hold the most are closed.
    pub max_total_pending_bytes: usize,
    /// Bytes of partly received packets, from all clients together. Past this limit the clients
    /// that hold the most are closed. Keep it well above `max_packet_bytes`.
    pub max_total_unfinished_bytes: usize,
    /// The estimated memory of sessions, subscriptions, wills, retained topics and topic queues
    /// together. Past this limit new ones are refused, and existing ones keep working.
    pub max_total_state_bytes: usize,
    /// The estimated memory of the topic table, which lists topics and their last values for
    /// operators. Past this limit it forgets the topics that have long had no message.
    pub max_topic_table_bytes: usize,
    /// Bytes of dead letters kept for MQTT 3 publishes that an ACL forbids, each counted as at
    /// least 1 KiB. Past this limit the user with the most bytes loses their oldest letter.
    pub max_forbidden_bytes: u64,
    /// The most subscriptions in one session.
    pub max_subscriptions: usize,
    /// Publishes per second on one connection, in bursts of up to a second's worth. A faster client
    /// is throttled, and is closed if it gets ten seconds ahead.
    pub max_publish_rate: Option<NonZeroU32>,
    /// The most levels in a topic or filter.
    pub max_topic_levels: NonZeroUsize,
    /// Topic aliases on each MQTT 5 connection, in each direction.
    pub topic_alias_maximum: u16,
    /// How long a new connection has to send its CONNECT.
    pub connect_timeout: Duration,
    /// After a restart, how long a client has to return before its will is published.
    pub will_grace: Duration,
    /// The longest that a session outlives its connection. If `None`, an MQTT 3 session never
    /// expires and an MQTT 5 session gets what it asks for.
    pub session_expiry: Option<Duration>,
    /// How long a posted message is kept when no dispatcher needs it. `None` means for ever.
    pub retention: Option<Duration>,
    /// The messages that are kept to be replayed and queried.
    pub history: Vec<History>,
    /// Whether a full store refuses new messages or drops old ones.
    pub when_full: WhenFull,
    /// The largest backlog of one session in the log. Past it, the oldest messages are dropped.
    pub max_backlog_bytes: Option<u64>,
    /// The largest backlog of one shared group. Past it, the oldest messages are dropped.
    pub max_group_backlog_bytes: Option<u64>,
    /// How often the statistics under `$SYS` are updated. `None` turns them off.
    pub sys_interval: Option<Duration>,
    /// Sends an MQTT 3 client its assigned id on `$SYS/session_identifier` unasked, as the Hrotti
    /// broker does. If false, the client gets the id only by subscribing to that topic.
    pub announces_assigned_ids: bool,
    /// Makes every acknowledgement wait for a commit, even if it needs nothing stored. For a
    /// replicated log, where only a commit shows that this broker still leads.
    pub acknowledges_only_by_commit: bool,
}

/// Whether a full store refuses new messages or drops old ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenFull {
    /// New messages are refused until there is room.
    Refuse,
    /// The largest backlogs lose their oldest messages. Sessions, retained messages and dead
    /// letters are never dropped, so if they fill the store, new messages are refused.
    DropOldest,
}

impl Default for Settings {
    fn default() -> Self {
        Self::for_memory(Self::usable_memory_bytes())
    }
}

impl Settings {
    /// The memory that this process may use: the least of the machine's RAM, its control group's
    /// limit, and its own resource limits.
    pub fn usable_memory_bytes() -> usize {
        *memory::USABLE_BYTES
    }

    /// The defaults for a broker that may use `bytes` of memory.
    pub fn for_memory(bytes: usize) -> Self {
        let share =
            |divisor: usize, most_mib: usize| (bytes / divisor / MIB).clamp(1, most_mib) * MIB;
        Self {
            // A packet is in memory up to three times: as input, in its batch, and as output.
            max_packet_bytes: share(12, 64),
            max_inflight: const { NonZeroU16::new(128).unwrap() },
            receive_maximum: const { NonZeroU16::new(1024).unwrap() },
            max_pending_bytes: share(64, 8),
            max_queue_depth: None,
            max_total_pending_bytes: share(8, 1024),
            max_total_unfinished_bytes: share(8, 512),
            // Half of the memory, less what a small machine needs for the buffers above.
            max_total_state_bytes: share(8, 64).max((bytes / 2 / MIB).saturating_sub(96) * MIB),
            max_topic_table_bytes: share(32, 512),
            max_forbidden_bytes: 16 << 20,
            max_subscriptions: 100_000,
            max_publish_rate: None,
            max_topic_levels: const { NonZeroUsize::new(256).unwrap() },
            topic_alias_maximum: 64,
            connect_timeout: Duration::from_secs(10),
            will_grace: Duration::from_secs(30),
            session_expiry: None,
            retention: Some(Duration::from_secs(7 * 24 * 3600)),
            history: Vec::new(),
            when_full: WhenFull::Refuse,
            max_backlog_bytes: None,
            max_group_backlog_bytes: None,
            sys_interval: Some(Duration::from_secs(10)),
            announces_assigned_ids: false,
            acknowledges_only_by_commit: false,
        }
    }

    /// The backpressure limit: with more bytes waiting for a sync, publishers are paused.
    pub(crate) fn max_unsynced_bytes(&self) -> usize {
        (self.max_total_unfinished_bytes / 4).clamp(MIB, 16 * MIB)
    }

    /// The cap on session expiry, if it fits MQTT's four-byte interval.
    pub(crate) fn session_expiry_secs(&self) -> Option<u32> {
        self.session_expiry?.as_secs().try_into().ok()
    }

    pub(crate) fn is_too_deep(&self, name: &str) -> bool {
        let max = self.max_topic_levels.get();
        // A name needs `max` separators to be too deep, so short ones are not scanned.
        name.len() >= max && name.split('/').nth(max).is_some()
    }
}
