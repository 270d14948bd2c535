//! Setting the histories, and reading them from inside the process.

use std::time::{Duration, Instant};
use std::vec;

use broker_core::History;
use broker_core::admin::{Coverage, HistoryPage, HistoryQuery, Message};
use tokio::task::JoinHandle;

use crate::Error;
use crate::engine::{Engine, joined};
use crate::local::block_on_for;

/// Replaces the engine's histories, and waits for that to be on disk.
pub async fn set(engine: &Engine, histories: Vec<History>) -> Result<(), Error> {
    histories.iter().try_for_each(Error::check_history)?;
    let receipt = engine.core(|core| {
        core.set_history(histories);
        core.queues(Instant::now()).receipt()
    })?;
    engine.durable(receipt).await
}

/// The messages of a query, as an iterator that reads a page at a time.
///
/// [`Error::HistoryGap`] stands where messages are missing, and the rest follow it. Any other error
/// is the last item.
#[derive(derive_more::Debug)]
#[debug("Messages {{ .. }}")]
pub struct Messages {
    engine: Engine,
    follows: bool,
    coverage: Coverage,
    page: vec::IntoIter<Message>,
    /// The query for the next page.
    rest: HistoryQuery,
    progress: Progress,
}

enum Progress {
    /// More is stored, and no read of it has begun.
    Behind,
    /// Kept here, so that a call which is cancelled or times out wastes no read.
    Reading(JoinHandle<Result<HistoryPage, Error>>),
    CaughtUp,
    Ended,
}

impl Messages {
    /// Begins a query. If it `follows`, it also takes what is published later.
    pub fn new(engine: &Engine, query: &HistoryQuery, follows: bool) -> Result<Self, Error> {
        let now = Instant::now();
        let (rest, coverage) = engine.core(|core| core.admin(now).begin_query(query, follows))?;
        if coverage == Coverage::Nothing {
            return Err(Error::NoHistory { filter: query.filter.as_str().into() });
        }
        let (engine, page, progress) = (engine.clone(), Default::default(), Progress::Behind);
        Ok(Self { engine, follows, coverage, page, rest, progress })
    }

    /// How much of the query the histories had when it began.
    pub fn coverage(&self) -> Coverage {
        self.coverage
    }

    /// Waits for the next message. `None` means that the query has ended.
    pub fn recv(&mut self) -> Result<Option<Message>, Error> {
        match self.page.next() {
            Some(message) => Ok(Some(message)),
            None => pollster::block_on(self.recv_async()),
        }
    }

    /// As [`recv`](Self::recv), but also returns `None` if no message arrives within `timeout`.
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Option<Message>, Error> {
        block_on_for(self.recv_async(), timeout).unwrap_or(Ok(None))
    }

    /// As [`recv`](Self::recv). Cancelling it loses no message.
    pub async fn recv_async(&mut self) -> Result<Option<Message>, Error> {
        while self.page.len() == 0 && !matches!(self.progress, Progress::Ended) {
            if let Err(error) = self.advance().await {
                if !matches!(error, Error::HistoryGap { .. }) {
                    self.progress = Progress::Ended;
                }
                return Err(error);
            }
        }
        Ok(self.page.next())
    }

    async fn advance(&mut self) -> Result<(), Error> {
        match &mut self.progress {
            Progress::CaughtUp => {
                let rest = &self.rest;
                self.engine.until_admin(|admin| admin.has_more_history(rest).then_some(())).await?;
                self.progress = Progress::Behind;
            }
            Progress::Behind => {
                self.engine.workers().check_running()?;
                let (engine, query) = (self.engine.clone(), self.rest.clone());
                let worker = &self.engine.workers().handles()[0];
                self.progress =
                    Progress::Reading(worker.spawn_blocking(move || read_page(&engine, &query)));
            }
            Progress::Reading(read) => {
                let page = joined(read.await)??;
                return self.accept(page);
            }
            Progress::Ended => {}
        }
        Ok(())
    }

    fn accept(&mut self, page: HistoryPage) -> Result<(), Error> {
        let gap = page.gap();
        self.progress = match page.is_last {
            false => Progress::Behind,
            true if self.follows && !page.is_closed => Progress::CaughtUp,
            true => Progress::Ended,
        };
        (self.page, self.rest) = (page.messages.into_iter(), page.rest);
        gap.map_or(Ok(()), |reason| Err(Error::HistoryGap { reason }))
    }
}

impl Iterator for Messages {
    type Item = Result<Message, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.recv().transpose()
    }
}

/// Reads a query's next page on the calling thread, which may wait for the disk.
pub fn read_page(engine: &Engine, query: &HistoryQuery) -> Result<HistoryPage, Error> {
    let now = Instant::now();
    let read = engine.core(|core| core.admin(now).read_history(query))?;
    engine.read(|log| read.run(log))
}
