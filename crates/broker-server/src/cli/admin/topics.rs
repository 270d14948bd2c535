//! `admin topics`: what topics there are.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{Admin, views};

/// A rate needs every message counted for a second, which a busy broker does only once it is asked.
const RATE_WAIT: Duration = Duration::from_millis(1100);

#[derive(clap::Args)]
pub(super) struct Options {
    /// Only the topics that this MQTT filter matches
    filter: Option<String>,

    /// Only the topics that contain this, in any case
    #[arg(long, value_name = "TEXT", conflicts_with = "filter")]
    search: Option<String>,

    /// List this many at most
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
}

#[derive(Deserialize)]
struct Count {
    topics: u64,
    messages_per_second: Option<f64>,
    scanning: bool,
    partial: bool,
}

impl Admin {
    pub(super) fn topics(&mut self, options: &Options) -> Result<()> {
        let named = [("filter", &options.filter), ("search", &options.search)];
        let query = Vec::from_iter(
            named.into_iter().filter_map(|(key, text)| Some((key, text.as_deref()?))),
        );
        let count = loop {
            let count = self.client.get("topics/count", &query)?;
            let count: Count =
                serde_json::from_str(count.get()).context("the reply is not a count")?;
            if !count.scanning {
                break count;
            }
        };
        if count.topics > 0 && count.messages_per_second.is_none() {
            thread::sleep(RATE_WAIT);
        }
        if count.partial {
            eprintln!(
                "warning: topics may be missing: there have been more than the broker could note or keep"
            );
        }
        self.list(&views::TOPICS, query, options.limit)
    }
}
