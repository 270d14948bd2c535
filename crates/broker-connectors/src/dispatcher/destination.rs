//! Choosing a dispatcher's sink by its `url`.

use broker_core::dispatch::DispatcherId;
use broker_runtime::engine::Engine;

use super::consumer::Consumer;
use super::endpoint::Endpoint;
use super::local::{self, Local};
use super::sink::{AnySink, Sink};
use super::webhook::Webhook;
use super::{AckBy, BodyFormat, Dispatcher};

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
        }
    }

    /// This connects to nothing, and its error never quotes a secret.
    pub(crate) fn open(dispatcher: &Dispatcher) -> Result<Self, String> {
        let (shown, scheme) = (show_url(&dispatcher.url)?, scheme(&dispatcher.url));
        if !matches!(&*scheme, "http" | "https") {
            refuse_http_keys(dispatcher)?;
        }
        let destination = match &*scheme {
            "local" => {
                local::check(dispatcher)?;
                let local = Self::new(Local::new);
                Self { batch: local::BATCH, max_concurrency: 4, has_check: false, ..local }
            }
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
        _ => Err("the URL must start with http:// or https://, or be \"local:\"".into()),
    }
}

fn scheme(url: &str) -> String {
    url.trim().split_once(':').map_or("", |(scheme, _)| scheme).to_ascii_lowercase()
}

fn refuse_http_keys(dispatcher: &Dispatcher) -> Result<(), String> {
    let keys = [
        ("ack", dispatcher.ack != AckBy::Auto),
        ("format", dispatcher.format != BodyFormat::Json),
        ("headers", !dispatcher.headers.is_empty()),
    ];
    match keys.into_iter().find(|(_, is_set)| *is_set) {
        Some((key, _)) => Err(format!("`{key}` is only for an http:// or https:// URL")),
        None => Ok(()),
    }
}
