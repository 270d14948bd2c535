//! The calls that set and query the histories.

use std::time::Instant;

use broker_core::History;
use broker_core::admin::{HistoryQuery, HistoryStatus};
use broker_runtime::Error;
use broker_runtime::history::{self, Messages};

use super::Broker;

impl Broker {
    /// Replaces the histories, and waits for that to be on disk. One that is left out stops growing,
    /// and keeps what it has within its limits.
    ///
    /// Each start applies [`Settings::history`](crate::Settings::history), so put a history there
    /// if it is to be whole across restarts.
    pub fn set_history(&self, histories: impl IntoIterator<Item = History>) -> Result<(), Error> {
        pollster::block_on(history::set(&self.engine, histories.into_iter().collect()))
    }

    /// What each history holds now.
    pub fn histories(&self) -> Result<Vec<HistoryStatus>, Error> {
        self.engine.core(|core| core.admin(Instant::now()).histories())
    }

    /// The messages of `query` that are stored now. It fails if no history keeps any of its topics.
    pub fn query(&self, query: &HistoryQuery) -> Result<Messages, Error> {
        Messages::new(&self.engine, query, false)
    }

    /// As [`query`](Self::query), and then each later message once it is on disk, up to the query's
    /// `to` if it has one.
    pub fn follow(&self, query: &HistoryQuery) -> Result<Messages, Error> {
        Messages::new(&self.engine, query, true)
    }
}
