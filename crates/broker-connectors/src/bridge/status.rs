//! A bridge's state and counters, for the API, the metrics and the dashboard.

use std::num::NonZeroU32;
use std::time::Duration;

use broker_core::admin::Backlog;
use mqtt_codec::Version;

use super::Budget;

/// A bridge's current status. Counts are since it was started, unless they say otherwise.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct BridgeStatus {
    /// Its name.
    pub name: String,
    /// The link in use or else the first, without credentials. None for a removed bridge.
    pub url: Option<String>,
    /// What it is doing.
    pub state: BridgeState,
    /// Whether the remote broker can be reached, as it may be over budget too.
    pub is_connected: bool,
    /// How long it has been in that state.
    pub state_age: Duration,
    /// What last went wrong, even if all is well again.
    pub last_error: Option<String>,
    /// The MQTT version of its connection, while it has one.
    pub version: Option<Version>,
    /// Whether its connection is compressed.
    pub is_compressed: bool,
    /// The messages that are unsent or unacknowledged, in all its lanes.
    pub backlog: Backlog,
    /// Bytes written to the socket, after compression and TLS.
    pub link_bytes_sent: u64,
    /// Bytes read from the socket.
    pub link_bytes_received: u64,
    /// Messages that the remote broker has accepted.
    pub messages_sent: u64,
    /// Messages from the remote broker that this broker has accepted.
    pub messages_received: u64,
    /// Messages dropped in either direction without a dead letter, such as those that expired.
    pub messages_dropped: u64,
    /// Messages that a newer one replaced in a `latest_only` lane, since the broker started.
    pub messages_replaced: u64,
    /// Messages sent or received that may be duplicates.
    pub possible_repeats: u64,
    /// Times that the remote session was found lost, or not as the bridge had left it: either broker
    /// was restored, wiped or replaced, or this store was copied.
    pub restores_noticed: u64,
    /// Times that another bridge was found to have used the same remote session.
    pub clones_noticed: u64,
    /// Connections that the remote broker has accepted.
    pub connections: u64,
    /// Dead letters that are kept now, from this run or before.
    pub dead_letters: u64,
    /// Its lanes, the most urgent first.
    pub lanes: Vec<LaneStatus>,
    /// Its links, the best first.
    pub links: Vec<LinkStatus>,
    /// The budget of all its links together, if it has one.
    pub budget: Option<BudgetStatus>,
}

/// The status of one of a bridge's lanes.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct LaneStatus {
    /// Its name.
    pub name: String,
    /// Whether it has left the settings. It is listed until it has drained.
    pub is_removed: bool,
    /// Whether it has a connection.
    pub is_connected: bool,
    /// The messages that are unsent or unacknowledged.
    pub backlog: Backlog,
    /// Messages that the remote broker has accepted.
    pub messages_sent: u64,
    /// Messages from the remote broker that this broker has accepted.
    pub messages_received: u64,
    /// Messages that a newer one replaced, since the broker started.
    pub messages_replaced: u64,
}

/// The status of one of a bridge's links.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct LinkStatus {
    /// Its name, or else its URL.
    pub name: String,
    /// Its URL, without credentials.
    pub url: String,
    /// Whether the bridge is connected over it.
    pub is_in_use: bool,
    /// The names of the lanes that it carries.
    pub lanes: Vec<String>,
    /// Its own budget, if it has one.
    pub budget: Option<BudgetStatus>,
    /// Its rate cap, if it has one.
    pub max_bytes_per_second: Option<NonZeroU32>,
    /// Bytes written to its sockets, after compression and TLS.
    pub bytes_sent: u64,
    /// Bytes read from its sockets.
    pub bytes_received: u64,
    /// What last went wrong on it, even if all is well again.
    pub last_error: Option<String>,
}

/// How much of a budget is spent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct BudgetStatus {
    /// The budget.
    pub budget: Budget,
    /// The bytes that have crossed in this period, through restarts too.
    pub used_bytes: u64,
    /// The time until the next period.
    pub renews_in: Duration,
    /// Whether only the lanes with `over_budget` still flow.
    pub is_spent: bool,
}

/// What a bridge is doing. In every state it collects its messages on disk.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BridgeState {
    /// It has no connection, and keeps trying.
    Connecting,
    /// Messages flow.
    Connected,
    /// The remote broker is reachable but accepts no messages, so the bridge waits.
    FarEndFull,
    /// A budget is spent, so only the lanes with `over_budget` flow, if there are any.
    OverBudget,
    /// It is not running, but has left a session or dead letters.
    #[default]
    Removed,
}

impl BridgeState {
    /// Its name in the API.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Connecting => "connecting",
            Self::Connected => "connected",
            Self::FarEndFull => "far-end-full",
            Self::OverBudget => "over-budget",
            Self::Removed => "removed",
        }
    }

    /// Whether this state means that the remote broker can be reached.
    pub fn is_connected(self) -> bool {
        matches!(self, Self::Connected | Self::FarEndFull)
    }
}
