//! Which messages are kept to be replayed and queried, and for how long.

use std::time::Duration;

use mqtt_codec::FilterBuf;

/// Keeps every message that matches, at any QoS, so that it can be replayed and queried.
///
/// Whatever its limits, a history gives up its oldest messages when the store needs their space.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct History {
    /// The topics to keep. `#` leaves out those that start with `$`.
    pub filters: Vec<FilterBuf>,
    /// How long a message is kept. `None` sets no limit.
    pub keep: Option<Duration>,
    /// The most of the store that its messages may take. `None` sets no limit.
    pub max_bytes: Option<u64>,
}

impl History {
    /// A history of `filters`, with no limit of its own.
    pub fn new(filters: impl IntoIterator<Item = FilterBuf>) -> Self {
        Self { filters: filters.into_iter().collect(), keep: None, max_bytes: None }
    }

    /// Checks that it could keep something.
    pub fn check(&self) -> Result<(), String> {
        let is_for_subscribers = |filter: &&FilterBuf| {
            filter.as_filter().shared().is_some() || filter.as_str().starts_with("$replay/")
        };
        if self.filters.is_empty() {
            Err("it needs filters; \"#\" takes every topic that does not start with $".into())
        } else if let Some(filter) = self.filters.iter().find(is_for_subscribers) {
            let filter = filter.as_str();
            Err(format!("{filter:?} is only for subscribing; give the filter of the topics alone"))
        } else if self.keep == Some(Duration::ZERO) || self.max_bytes == Some(0) {
            Err("with a limit of zero it would keep nothing; leave a limit out to have none".into())
        } else {
            Ok(())
        }
    }
}
