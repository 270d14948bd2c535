//! Choosing a dispatcher's sink by its `url`.

use broker_core::dispatch::DispatcherId;
use broker_runtime::engine::Engine;

use super::consumer::Consumer;
use super::endpoint::Endpoint;
#[cfg(feature = "kafka")]
use super::kafka;
use super::local::{self, Local};
use super::login::Url;
use super::postgres::{self, Postgres};
use super::sink::{AnySink, Sink};
use super::webhook::Webhook;
use super::{AckBy, BodyFormat, Dispatcher};

/// The messages in a batch for PostgreSQL or Kafka, each of which costs a sync there.
const STORE_BATCH: usize = 5000;

/// What a running dispatcher sends to.
pub(super) enum Outlet {
    /// mmmq's protocol, whose one request is written straight from the message's record.
    Mmmq(Box<Consumer>),
    Sink(Box<dyn AnySink>),
}

type Attach = Box<dyn FnOnce(&Engine, DispatcherId) -> Outlet>;

/// A sink whose settings have been checked, and what it asks of its dispatcher.
pub(crate) struct Destination {
    /// Makes the sink, once its dispatcher is registered.
    pub(super) attach: Attach,
    /// The URL without its secrets.
    pub(super) shown: String,
    /// The messages in a batch, unless the settings say.
    pub(super) batch: usize,
    pub(super) max_concurrency: usize,
    /// Whether an item has its message as its output, if there is no transform. If not, it has none.
    pub(super) outputs_message: bool,
    /// Whether the sink applies `timeout` to each of its requests itself.
    pub(super) has_own_timeout: bool,
    /// Whether [`Sink::check`] may be worth calling.
    pub(super) has_check: bool,
    /// Whether all topics share one way there, so that abandoning a batch would help no other.
    pub(super) is_one_lane: bool,
}

impl Destination {
    pub(crate) fn new<S: Sink>(make: impl FnOnce(&Engine, DispatcherId) -> S + 'static) -> Self {
        Self::attaching(Box::new(|engine, id| Outlet::Sink(Box::new(make(engine, id)))))
    }

    fn attaching(attach: Attach) -> Self {
        Self {
            attach,
            shown: "the program's own sink".into(),
            batch: 1,
            max_concurrency: usize::MAX,
            outputs_message: true,
            has_own_timeout: false,
            has_check: true,
            is_one_lane: false,
        }
    }

    fn store<S: Sink>(make: impl FnOnce(&Engine, DispatcherId) -> S + 'static) -> Self {
        Self { batch: STORE_BATCH, has_own_timeout: true, is_one_lane: true, ..Self::new(make) }
    }

    /// One batch at a time, since Kafka would refuse the records of two together.
    #[cfg(feature = "kafka")]
    fn kafka(dispatcher: &Dispatcher) -> Result<Self, String> {
        let sink = kafka::Kafka::new(kafka::Settings::new(dispatcher)?);
        Ok(Self { max_concurrency: 1, outputs_message: false, ..Self::store(|_, _| sink) })
    }

    #[cfg(not(feature = "kafka"))]
    fn kafka(_: &Dispatcher) -> Result<Self, String> {
        Err("this build has no Kafka; build the broker with `--features kafka`".into())
    }

    /// This connects to nothing, and its error never quotes a secret.
    pub(crate) fn open(dispatcher: &Dispatcher) -> Result<Self, String> {
        let (shown, scheme) = (show_url(&dispatcher.url)?, scheme(&dispatcher.url));
        refuse_foreign_keys(dispatcher, &scheme)?;
        let destination = match &*scheme {
            "local" => {
                local::check(dispatcher)?;
                let local = Self::new(Local::new);
                Self { batch: local::BATCH, max_concurrency: 4, has_check: false, ..local }
            }
            "postgres" | "postgresql" => {
                let settings = postgres::Settings::new(dispatcher)?;
                // One batch is read and transformed while another is written.
                let postgres = Self::store(|engine, _| Postgres::new(settings, engine.clone()));
                Self { max_concurrency: 2, ..postgres }
            }
            "kafka" | "kafkas" => Self::kafka(dispatcher)?,
            _ => {
                let http = match Consumer::new(dispatcher)? {
                    consumer if dispatcher.is_mmmq() => {
                        Self::attaching(Box::new(|_, _| Outlet::Mmmq(consumer.into())))
                    }
                    consumer => {
                        let webhook = Webhook::new(consumer, dispatcher);
                        Self::new(|_, _| webhook)
                    }
                };
                Self { has_own_timeout: true, has_check: false, ..http }
            }
        };
        Ok(Self { shown, ..destination })
    }
}

/// Checks a dispatcher's URL, and returns it with its secrets hidden.
pub fn show_url(url: &str) -> Result<String, String> {
    match &*scheme(url) {
        "http" | "https" => Ok(url.parse::<Endpoint>()?.to_string()),
        "local" if url.trim().eq_ignore_ascii_case(local::URL) => Ok(local::URL.into()),
        "local" => Err("the URL is just \"local:\"; the transform chooses each topic".into()),
        "postgres" | "postgresql" | "kafka" | "kafkas" => Ok(Url::new(url)?.shown()),
        _ => {
            Err("the URL must start with http:// or https://, postgres://, kafka:// or kafkas://, \
                  or be \"local:\""
                .into())
        }
    }
}

fn scheme(url: &str) -> String {
    url.trim().split_once(':').map_or("", |(scheme, _)| scheme).to_ascii_lowercase()
}

/// Refuses a key that only another kind of destination would heed.
fn refuse_foreign_keys(dispatcher: &Dispatcher, scheme: &str) -> Result<(), String> {
    let http = (matches!(scheme, "http" | "https"), "an http:// or https://");
    let postgres = (matches!(scheme, "postgres" | "postgresql"), "a postgres://");
    let kafka = (matches!(scheme, "kafka" | "kafkas"), "a kafka:// or kafkas://");
    let either = (postgres.0 || kafka.0, "a PostgreSQL or Kafka");
    let keys = [
        ("ack", dispatcher.ack != AckBy::Auto, http),
        ("format", dispatcher.format != BodyFormat::Json, http),
        ("headers", !dispatcher.headers.is_empty(), http),
        ("table", dispatcher.table.is_some(), postgres),
        ("sasl", dispatcher.sasl.is_some(), kafka),
        ("max_record_bytes", dispatcher.max_record_bytes.is_some(), kafka),
        ("password_file", dispatcher.password_file.is_some(), either),
        ("cert", dispatcher.cert.is_some(), either),
        ("key", dispatcher.key.is_some(), either),
    ];
    match keys.into_iter().find(|(_, is_set, (is_heeded, _))| *is_set && !is_heeded) {
        Some((key, _, (_, kind))) => Err(format!("`{key}` is only for {kind} URL")),
        None => Ok(()),
    }
}
