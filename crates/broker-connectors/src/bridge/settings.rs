//! A bridge's settings.

use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::time::Duration;

use mqtt_codec::QoS;

/// A link to another broker. Start from [`new`](Self::new), and give it to
/// `Broker::add_bridge`. `Debug` leaves out the URL and the credentials.
#[derive(Clone, derive_more::Debug, PartialEq, Eq)]
#[debug("Bridge {{ name: {name:?}, outbound: {outbound:?}, inbound: {inbound:?}, .. }}")]
#[non_exhaustive]
pub struct Bridge {
    /// Identifies its backlog and dead letters. Letters, digits, `.`, `_` and `-` only.
    pub name: String,
    /// The remote broker's `tcp://`, `tls://`, `ws://` or `wss://` URL, with any user and password.
    /// It is empty if there are `links`.
    pub url: String,
    /// Several ways to the same remote broker, in place of `url`. The first that is up is used.
    pub links: Vec<Link>,
    /// The lanes, the most urgent first. A message takes the first that matches. What none takes,
    /// and `outbound` or `inbound` matches, goes last, in the lane `default`.
    pub lanes: Vec<Lane>,
    /// Whether all lanes share one session, for a remote broker that allows no more. That rules out
    /// QoS 2, and all that comes in then takes the default lane.
    pub one_session: bool,
    /// A cap on the bytes of all its links together.
    pub budget: Option<Budget>,
    /// The most bytes a second in each direction, on any link.
    pub max_bytes_per_second: Option<NonZeroU32>,
    /// Filters for the topics to send, without a prefix.
    pub outbound: Vec<String>,
    /// Filters for the topics to receive, without a prefix.
    pub inbound: Vec<String>,
    /// The prefix that topics have on this broker only.
    pub local_prefix: String,
    /// The prefix that topics have on the remote broker only.
    pub remote_prefix: String,
    /// The QoS on the link.
    pub qos: QoS,
    /// Whether messages published at QoS 0 are stored for the remote broker too.
    pub keep_qos0: bool,
    /// Whether to offer compression and a trunk, which only another Holdfast accepts.
    pub compress: bool,
    /// The longest time between two reports to a remote Holdfast. With none, it does not report.
    pub report_interval: Option<Duration>,
    /// The names of the dead-letter queues that get its dead letters.
    pub dead_letters: Vec<String>,
    /// The client id at the remote broker. By default a random one, which is kept in the store.
    pub client_id: Option<String>,
    /// The user name at the remote broker.
    pub username: Option<String>,
    /// The password at the remote broker.
    pub password: Option<String>,
    /// A file that holds the password, in place of `password`.
    pub password_file: Option<PathBuf>,
    /// A PEM file of the certificate authorities to trust, in place of the system's.
    pub ca: Option<PathBuf>,
    /// A PEM file of the bridge's certificate chain.
    pub cert: Option<PathBuf>,
    /// A PEM file of the private key for `cert`.
    pub key: Option<PathBuf>,
    /// The protocol to name by ALPN in the TLS handshake. AWS IoT Core's is named by default where
    /// it is needed.
    pub alpn: Option<String>,
    /// The MQTT version to use.
    pub protocol: BridgeProtocol,
    /// The most messages in flight at once, if the remote broker allows as many.
    pub max_inflight: NonZeroU16,
    /// How long the link may be quiet before a ping, from 1 s to 18 h.
    pub keep_alive: Duration,
    /// How long a response may take, not counting the time to send the request.
    pub timeout: Duration,
    /// The slowest link speed to allow for before a link counts as dead.
    pub min_bytes_per_second: NonZeroU32,
    /// The longest wait before reconnecting, or before retrying a remote broker that was full.
    pub max_retry_delay: Duration,
}

/// The MQTT version that a bridge uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum BridgeProtocol {
    /// MQTT 5, falling back to [`V3_1_1`](Self::V3_1_1) if the remote broker refuses it.
    Auto,
    /// MQTT 5 alone.
    V5,
    /// MQTT 3.1.1 with Mosquitto's bridge bit, or without if the remote broker refuses it.
    V3_1_1,
    /// MQTT 3.1.1 without the bridge bit, for a broker that accepts the bit but still echoes.
    V3_1_1Plain,
}

/// Some of a bridge's topics, which wait in their own order and go before those of later lanes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lane {
    /// Identifies its backlog. Letters, digits, `.`, `_` and `-` only.
    pub name: String,
    /// Filters for the topics to send, without a prefix.
    pub outbound: Vec<String>,
    /// Filters for the topics to receive, without a prefix.
    pub inbound: Vec<String>,
    /// Its own prefix on this broker, in place of the bridge's.
    pub local_prefix: Option<String>,
    /// Its own prefix on the remote broker, in place of the bridge's.
    pub remote_prefix: Option<String>,
    /// Its own QoS on the link, in place of the bridge's.
    pub qos: Option<QoS>,
    /// Whether a new outgoing message replaces the one that waits on its topic.
    pub latest_only: bool,
    /// With `latest_only`, the shortest time between two messages on one topic.
    pub min_interval: Option<Duration>,
    /// Whether it still flows once a budget is spent.
    pub over_budget: bool,
}

/// One way to the remote broker. `Debug` leaves out the URL.
#[derive(Clone, derive_more::Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Link {
    /// What its budget is kept under and its status shows. By default, its URL without secrets.
    pub name: Option<String>,
    /// As [`Bridge::url`].
    #[debug(skip)]
    pub url: String,
    /// The names of the lanes that it carries. By default, all.
    pub lanes: Option<Vec<String>>,
    /// A cap on its bytes.
    pub budget: Option<Budget>,
    /// The most bytes a second in each direction.
    pub max_bytes_per_second: Option<NonZeroU32>,
}

/// How many bytes may cross in each period, in both directions together, with TLS and handshakes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Budget {
    /// The bytes.
    pub bytes: NonZeroU64,
    /// The period.
    pub per: Period,
}

/// A period of the calendar, in UTC.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Period {
    /// From midnight.
    Day,
    /// From the first of the month.
    Month,
}

impl Lane {
    /// Creates a lane with no filters yet.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

impl Link {
    /// Creates a link that carries every lane, with no limits.
    pub fn new(url: impl Into<String>) -> Self {
        Self { url: url.into(), ..Self::default() }
    }
}

impl Budget {
    /// Creates a budget of `bytes` for each period.
    pub fn new(bytes: NonZeroU64, per: Period) -> Self {
        Self { bytes, per }
    }
}

impl Period {
    /// Its name in the settings and the API.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Month => "month",
        }
    }
}

impl Bridge {
    /// Creates a bridge with no filters yet, and the defaults of a `[[bridge]]` table.
    pub fn new(name: impl Into<String>, url: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            url: url.into(),
            links: Vec::new(),
            lanes: Vec::new(),
            one_session: false,
            budget: None,
            max_bytes_per_second: None,
            outbound: Vec::new(),
            inbound: Vec::new(),
            local_prefix: String::new(),
            remote_prefix: String::new(),
            qos: QoS::AtLeastOnce,
            keep_qos0: true,
            compress: true,
            report_interval: Some(Duration::from_secs(300)),
            dead_letters: Vec::new(),
            client_id: None,
            username: None,
            password: None,
            password_file: None,
            ca: None,
            cert: None,
            key: None,
            alpn: None,
            protocol: BridgeProtocol::Auto,
            max_inflight: const { NonZeroU16::new(1024).unwrap() },
            keep_alive: Duration::from_secs(30),
            timeout: Duration::from_secs(20),
            min_bytes_per_second: const { NonZeroU32::new(250).unwrap() },
            max_retry_delay: Duration::from_secs(30),
        }
    }
}
