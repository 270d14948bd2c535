//! A bridge's state and counters, for the API, the metrics and the dashboard.

use std::sync::Arc;
use std::time::{Duration, Instant};

use broker_core::admin::Backlog;
use mqtt_client::{Options, Traffic};
use mqtt_codec::Version;
use parking_lot::Mutex;

/// A bridge's current status. Counts are since it was started, unless they say otherwise.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct BridgeStatus {
    /// Its name.
    pub name: String,
    /// The remote broker, without credentials. None for a bridge that has been removed.
    pub url: Option<String>,
    /// What it is doing.
    pub state: BridgeState,
    /// How long it has been in that state.
    pub state_age: Duration,
    /// What last went wrong, even if all is well again.
    pub last_error: Option<String>,
    /// The MQTT version of its connection, while it has one.
    pub version: Option<Version>,
    /// Whether its connection is compressed.
    pub is_compressed: bool,
    /// The messages that are unsent or unacknowledged.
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
            Self::Removed => "removed",
        }
    }

    /// Whether the remote broker can be reached.
    pub fn is_connected(self) -> bool {
        matches!(self, Self::Connected | Self::FarEndFull)
    }
}

/// A bridge's status, written by its task and read by the API.
#[derive(Clone)]
pub(super) struct SharedStatus {
    /// The status, and when its state last changed.
    status: Arc<Mutex<(BridgeStatus, Instant)>>,
    traffic: Traffic,
}

impl SharedStatus {
    pub(super) fn new(options: &Options) -> Self {
        let (url, state) = (Some(super::without_query(&options.url)), BridgeState::Connecting);
        let status = BridgeStatus { url, state, ..BridgeStatus::default() };
        let status = Arc::new(Mutex::new((status, Instant::now())));
        Self { status, traffic: options.traffic.clone() }
    }

    pub(super) fn update<T>(&self, change: impl FnOnce(&mut BridgeStatus) -> T) -> T {
        let (status, since) = &mut *self.status.lock();
        let before = status.state;
        let result = change(status);
        if status.state != before {
            *since = Instant::now();
        }
        result
    }

    pub(super) fn read(&self, now: Instant) -> BridgeStatus {
        let (status, since) = self.status.lock().clone();
        BridgeStatus {
            state_age: now.saturating_duration_since(since),
            link_bytes_sent: self.traffic.sent_bytes(),
            link_bytes_received: self.traffic.received_bytes(),
            ..status
        }
    }
}
