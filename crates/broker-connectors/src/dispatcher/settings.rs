//! A dispatcher's settings, and their validation.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use broker_core::dispatch::{DispatcherSettings, Pattern, Start};
use broker_runtime::listener::Address;
use mqtt_codec::{Filter, FilterBuf};

use super::destination::Destination;
use super::endpoint::Endpoint;
use super::transform::Transform;

/// Short enough to be part of a file's name on any system.
const MAX_NAME_BYTES: usize = 200;

/// What to send where, and how. Start from [`new`](Self::new), and give it to
/// `Broker::add_dispatcher`. `Debug` leaves out the URL and the headers, which may hold secrets.
#[derive(Clone, derive_more::Debug, PartialEq, Eq)]
#[debug("Dispatcher {{ name: {name:?}, patterns: {patterns:?}, filters: {filters:?}, .. }}")]
#[non_exhaustive]
pub struct Dispatcher {
    /// Identifies its checkpoints and dead letters. Letters, digits, `.`, `_` and `-` only.
    pub name: String,
    /// The destination: `postgres://USER@HOST/DATABASE`, `kafka://HOST:PORT/TOPIC` (`kafkas://` for
    /// TLS), an HTTP URL, or `local:`, which publishes the transform's outputs in this broker.
    ///
    /// In an `http://` or `https://` URL, a user and password are sent as Basic authentication.
    /// Without `transform`, `batch` or `format` the requests are mmmq's, and the default path is
    /// `/messages`, with a fallback to `/mmmq/messages` unless `ack` is [`AckBy::Status`].
    pub url: String,
    /// Ant patterns for the topics to send, such as `order.*`.
    pub patterns: Vec<String>,
    /// MQTT filters for more topics to send, such as `plant/+/alarm`.
    pub filters: Vec<String>,
    /// A jq program. Its input is the message as JSON, and its outputs are what is sent.
    pub transform: Option<String>,
    /// The most messages that are sent together. `None` leaves that to the destination.
    pub batch: Option<NonZeroUsize>,
    /// How outputs are written in an HTTP body.
    pub format: BodyFormat,
    /// The names of the dead-letter queues that get its dead letters.
    pub dead_letters: Vec<String>,
    /// Where it starts in a topic that has messages already.
    pub start: Start,
    /// How many NACKs in a row make a message a dead letter.
    pub attempts: NonZeroU32,
    /// How many requests or batches may be under way at once, each for other topics.
    pub concurrency: NonZeroUsize,
    /// How the consumer says ACK or NACK.
    pub ack: AckBy,
    /// The time allowed for one request, from connecting to the reply's last byte.
    pub timeout: Duration,
    /// Names and values to add to each request.
    pub headers: Vec<(String, String)>,
    /// A PEM file of certificate authorities to trust besides the system's, or for PostgreSQL and
    /// Kafka in their place.
    pub ca: Option<PathBuf>,
    /// A PEM file of the certificate chain to show PostgreSQL or Kafka.
    pub cert: Option<PathBuf>,
    /// A PEM file of the private key for `cert`.
    pub key: Option<PathBuf>,
    /// A file that holds the password for PostgreSQL or Kafka.
    pub password_file: Option<PathBuf>,
    /// The PostgreSQL table, spelled as in SQL.
    pub table: Option<String>,
    /// How to log in to Kafka.
    pub sasl: Option<Sasl>,
    /// The largest record to send to Kafka, or else 1 MiB. A larger one is a dead letter.
    pub max_record_bytes: Option<usize>,
}

/// How a consumer says ACK or NACK. In both modes 400 and 422 are also NACK, and so is 413 without
/// `Retry-After`. Any other reply is a failure, retried for ever and no sooner than it asks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum AckBy {
    /// `Body` for mmmq's requests, and `Status` for any other.
    Auto,
    /// As in mmmq: a 2xx reply with `{"acknowledgement":"ACK"}` or `"NACK"`.
    Body,
    /// As a plain webhook does: 2xx is ACK, and 409 without `Retry-After` is NACK.
    Status,
}

/// How a transform's outputs are written in an HTTP body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum BodyFormat {
    /// As JSON: one output, or with `batch` an array of them.
    Json,
    /// One output on each line. A string is written without its quotes.
    Lines,
}

/// How a dispatcher proves its user and password to Kafka.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sasl {
    /// Sends the password itself.
    Plain,
    /// SCRAM-SHA-256.
    ScramSha256,
    /// SCRAM-SHA-512.
    ScramSha512,
}

impl Dispatcher {
    /// Creates a dispatcher that matches no topic yet. It starts at the earliest message, makes 3
    /// attempts, serves 64 topics at once, and times out after 30 s.
    pub fn new(name: impl Into<String>, url: impl Into<String>) -> Self {
        let DispatcherSettings { name, start, attempts, concurrency, .. } =
            DispatcherSettings::new(name);
        let (patterns, filters, dead_letters, headers, ca) = Default::default();
        Self {
            name,
            url: url.into(),
            patterns,
            filters,
            dead_letters,
            start,
            attempts,
            concurrency,
            transform: None,
            batch: None,
            format: BodyFormat::Json,
            ack: AckBy::Auto,
            timeout: Duration::from_secs(30),
            headers,
            ca,
            cert: None,
            key: None,
            password_file: None,
            table: None,
            sasl: None,
            max_record_bytes: None,
        }
    }

    /// Checks that the dispatcher could start. The error never quotes a secret.
    pub fn check(&self) -> Result<(), String> {
        self.prepare().and_then(|_| Destination::open(self)).map(drop)
    }

    /// Whether its consumer is a broker that listens on `address` of this machine.
    pub fn posts_to(&self, address: &Address) -> bool {
        self.url.parse::<Endpoint>().is_ok_and(|mut endpoint| {
            if !self.is_mmmq() {
                endpoint.default_to_root();
            }
            endpoint.is_ingest_at(address)
        })
    }

    /// Whether its requests, if it makes any, are those of mmmq's protocol.
    pub(super) fn is_mmmq(&self) -> bool {
        self.transform.is_none() && self.batch.is_none() && self.format == BodyFormat::Json
    }

    /// Checks the settings that do not depend on the destination.
    pub(super) fn prepare(&self) -> Result<(DispatcherSettings, Option<Transform>), String> {
        check_name(&self.name)?;
        if self.timeout.is_zero() {
            return Err("its timeout is zero".into());
        }
        if self.patterns.is_empty() && self.filters.is_empty() {
            return Err("it needs patterns or filters; the pattern \"**\" takes every topic".into());
        }
        let mut settings = DispatcherSettings::new(&self.name);
        settings.patterns =
            self.patterns.iter().map(|text| pattern(text)).collect::<Result<_, _>>()?;
        settings.filters =
            self.filters.iter().map(|text| filter(text)).collect::<Result<_, _>>()?;
        settings.dead_letters = self.dead_letters.clone();
        (settings.start, settings.attempts) = (self.start, self.attempts);
        settings.concurrency = self.concurrency;
        Ok((settings, self.transform.as_deref().map(Transform::new).transpose()?))
    }
}

/// Checks the name of a dispatcher, a bridge or a dead-letter queue.
pub fn check_name(name: &str) -> Result<(), String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    Err(format!("a name is 1 to {MAX_NAME_BYTES} of the characters A-Z, a-z, 0-9, ., _ and -"))
}

/// Parses an Ant pattern, and refuses one that would silently match less than was meant.
pub fn pattern(text: &str) -> Result<Pattern, String> {
    let fault = match text {
        "" => "is empty",
        _ if text.contains(['+', '#']) => "has an MQTT wildcard, which belongs in filters",
        _ if text.contains('{') && text.contains('}') => "has a {variable}; write * in its place",
        _ => return Ok(Pattern::new(text)),
    };
    Err(format!("the pattern {text:?} {fault}"))
}

/// Parses a dispatcher's MQTT filter.
pub fn filter(text: &str) -> Result<FilterBuf, String> {
    match Filter::new(text) {
        Ok(filter) if filter.shared().is_none() => Ok(filter.to_buf()),
        Ok(_) => Err(format!("the filter {text:?} is shared, which a dispatcher's cannot be")),
        Err(cause) => Err(format!("cannot use the filter {text:?}: {cause}")),
    }
}
