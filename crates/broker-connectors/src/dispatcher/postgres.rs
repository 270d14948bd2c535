//! The sink that writes each message to a PostgreSQL table exactly once.
//!
//! A transaction writes the rows together with their messages' identities, and passes over the
//! messages that the database has already. So the broker may send anything any number of times.

mod connection;
mod copy;
mod fault;
mod keys;
mod positions;
mod row;
mod server;
mod table;
mod tls;
mod value;

use std::collections::BTreeMap;
use std::time::Duration;

use broker_core::dispatch::{Commit, ExactlyOnce};
use broker_runtime::engine::Engine;
use tokio::sync::Mutex;
use tokio::time::timeout;

use self::connection::Connection;
use self::positions::Counts;
use self::row::{Row, Source};
use self::server::Server;
use super::{Batch, Dispatcher, Item, Sink, SinkError, random_seed};

/// A dispatcher's settings for PostgreSQL, once they have been checked.
pub(super) struct Settings {
    name: String,
    server: Server,
    table: String,
    source: Source,
    timeout: Duration,
}

impl Settings {
    pub(super) fn new(dispatcher: &Dispatcher) -> Result<Self, String> {
        let table = dispatcher.table.clone().filter(|table| !table.is_empty());
        let table = table.ok_or("it needs a table, since its URL is PostgreSQL's")?;
        let server = Server::new(dispatcher)?;
        server.read_files()?;
        let keys = dispatcher.transform.as_deref().map(keys::spelled_out);
        let source = keys.map_or(Source::Message, Source::Transform);
        Ok(Self {
            name: dispatcher.name.clone(),
            server,
            table,
            source,
            timeout: dispatcher.timeout,
        })
    }
}

pub(super) struct Postgres {
    settings: Settings,
    engine: Engine,
    idle: Mutex<Idle>,
}

/// A transaction takes these out, and puts each back only when it knows that it is fit for use.
/// So neither outlives a future that is dropped.
#[derive(Default)]
struct Idle {
    connection: Option<Connection>,
    /// The last commit. After one whose fate is unknown, counting goes on under a new writer.
    last: Option<Commit>,
}

impl Sink for Postgres {
    async fn send(&self, batch: &Batch) -> Result<(), SinkError> {
        self.write(&batch.items).await
    }

    async fn check(&self) -> Result<(), String> {
        self.write(&[]).await.map_err(|error| error.to_string())
    }
}

impl Postgres {
    pub(super) fn new(settings: Settings, engine: Engine) -> Self {
        Self { settings, engine, idle: Mutex::default() }
    }

    async fn write(&self, items: &[Item]) -> Result<(), SinkError> {
        let (mut idle, limit) = (self.idle.lock().await, self.settings.timeout);
        timeout(limit, self.connect_and_write(&mut idle, items)).await.unwrap_or_else(|_| {
            let limit = humantime::format_duration(limit);
            Err(SinkError::Unavailable(format!("PostgreSQL has not answered in {limit}")))
        })
    }

    async fn connect_and_write(&self, idle: &mut Idle, items: &[Item]) -> Result<(), SinkError> {
        let connection = match idle.connection.take().filter(|idle| !idle.client.is_closed()) {
            Some(connection) => connection,
            None => {
                self.core(|core| core.name_epoch(random_seed()))?;
                self.sync_log().await?;
                let Settings { server, table, timeout, .. } = &self.settings;
                Connection::open(server, table, *timeout).await?
            }
        };
        let outcome = self.transact(&connection, &mut idle.last, items).await;
        let is_reusable = match outcome {
            Ok(()) => true,
            Err(SinkError::Refused { .. }) => connection.roll_back().await.is_ok(),
            Err(_) => false,
        };
        idle.connection = is_reusable.then_some(connection);
        outcome
    }

    async fn transact(
        &self,
        connection: &Connection,
        last: &mut Option<Commit>,
        items: &[Item],
    ) -> Result<(), SinkError> {
        let (provenance, messages) = self.core(|core| {
            let provenance = core.provenance().expect("the epoch was named before connecting");
            let messages = Vec::from_iter(items.iter().map(|Item { message, queue, .. }| {
                (core.identity(&provenance, *queue, message.offset), message.offset)
            }));
            (provenance, messages)
        })?;
        let mut begun = connection.begin(&provenance, &messages).await?;
        if let Some(loss) = Loss::find(provenance.commits(), &begun.counts) {
            *last = None;
            return Err(SinkError::Unavailable(self.resend(loss).await?));
        }
        let Some(lowest) = messages.iter().map(|(_, offset)| *offset).min() else {
            Row::new(&begun.table, &self.settings.source)?;
            return connection.roll_back().await;
        };

        let (mut unwritten, mut recovered) = (Vec::new(), 0);
        for (index, &(identity, offset)) in messages.iter().enumerate() {
            if begun.bitmaps.mark(identity, offset) {
                unwritten.push((index, &items[index]));
                recovered += u64::from(identity.is_resent);
            }
        }
        copy::write(&connection.client, &begun.table, &self.settings.source, &unwritten).await?;

        let before = last.take().unwrap_or_else(|| {
            let messages = provenance.commits().last().map_or(0, |commit| commit.messages);
            Commit { writer: random_seed(), messages, ..Commit::default() }
        });
        let first_sent = messages.iter().filter(|(identity, _)| !identity.is_resent).count() as u64;
        let messages = before.messages + first_sent + recovered;
        let commit = Commit { number: before.number + 1, messages, lowest, ..before };
        connection.commit(&self.settings.name, &begun, commit).await?;
        *last = Some(commit);
        self.core(|core| {
            core.confirm(commit);
            core.count_recovered(recovered);
        })
    }

    /// Has the broker send again what the database has lost. Returns what there is to say about it.
    async fn resend(&self, Loss { surviving, messages }: Loss) -> Result<String, SinkError> {
        let coverage = self.core(|core| core.resend(surviving, messages))?;
        let cause = format!(
            "the database has lost {messages} messages that it had committed, as after a restore or \
             a failover; those that are still kept are written again, and {coverage}"
        );
        tracing::error!(dispatcher = ?self.settings.name, "{cause}");
        self.sync_log().await?;
        Ok(cause)
    }

    fn core<T>(&self, action: impl FnOnce(&mut ExactlyOnce<'_>) -> T) -> Result<T, SinkError> {
        let done = self.engine.queues(|queues| {
            queues.exactly_once(&self.settings.name).map(|mut core| action(&mut core))
        });
        done.map_err(stopped)?.map_err(stopped)
    }

    async fn sync_log(&self) -> Result<(), SinkError> {
        let receipt = self.engine.queues(|queues| queues.receipt()).map_err(stopped)?;
        self.engine.durable(receipt).await.map_err(stopped)
    }
}

fn stopped(cause: impl ToString) -> SinkError {
    SinkError::Unavailable(cause.to_string())
}

/// Commits that the broker remembers and the database does not.
struct Loss {
    /// How many of the broker's commits come before the first that is lost.
    surviving: usize,
    messages: u64,
}

impl Loss {
    fn find(commits: &[Commit], counts: &BTreeMap<u64, Counts>) -> Option<Self> {
        let stored = |commit: &Commit| counts.get(&commit.writer);
        let is_lost =
            |commit: &Commit| stored(commit).is_none_or(|stored| stored.commits < commit.number);
        let surviving = commits.iter().position(is_lost)?;
        // The database may have a part of the transactions that the first lost one stands for.
        let kept = match stored(&commits[surviving]) {
            Some(stored) => stored.messages,
            None => commits[..surviving].last().map_or(0, |commit| commit.messages),
        };
        Some(Self { surviving, messages: commits.last()?.messages.saturating_sub(kept) })
    }
}
