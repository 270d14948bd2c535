//! One connection to the database, and the two ends of a transaction.
//!
//! Each transaction first takes a lock that all copies of the dispatcher share: an earlier
//! connection, a cluster's former leader, a broker that was started from a copy of the folder. So
//! it sees all that they have committed, and none of them needs to be shut out.

use std::collections::BTreeMap;
use std::time::Duration;

use broker_core::dispatch::{Commit, Identity, Provenance};
use tokio::task::{AbortHandle, spawn_blocking};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Statement};

use super::fault::{self, describe, unavailable};
use super::positions::{Bitmaps, Counts, Positions};
use super::server::Server;
use super::table::{self, Table};
use crate::dispatcher::SinkError;

/// Takes the lock `$1`, and makes the commit wait for the disk. With `$2` it takes a transaction id,
/// so that a server that has run out of them does not seem to refuse a row.
const LOCK: &str = "
    SELECT pg_advisory_xact_lock($1), CASE WHEN $2 THEN txid_current() END,
        CASE current_setting('synchronous_commit')
            WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END";

/// Ends the session that has held the lock `$1` for `$2` seconds, and waits for its client. No time
/// limit of the server's does that in the middle of a `COPY`.
const END_STALLED: &str = "
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND objsubid = 1 AND datname = current_database()
        AND (classid::int8 << 32 | objid::int8) = $1 AND wait_event = 'ClientRead'
        AND xact_start < clock_timestamp() - make_interval(secs => $2)";

/// Dropping it closes the socket, which rolls back any transaction.
pub(super) struct Connection {
    pub(super) client: Client,
    _driver: Driver,
    lock: Statement,
    describe_table: Statement,
    positions: Positions,
    table_name: String,
    timeout: Duration,
}

/// The task that reads and writes the socket.
struct Driver(AbortHandle);

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// What a transaction has found, with the lock held.
pub(super) struct Begun {
    pub(super) table: Table,
    pub(super) bitmaps: Bitmaps,
    pub(super) counts: BTreeMap<u64, Counts>,
}

impl Connection {
    pub(super) async fn open(
        server: &Server,
        table_name: &str,
        timeout: Duration,
    ) -> Result<Self, SinkError> {
        let server = server.clone();
        let read = spawn_blocking(move || server.read_files()).await;
        let (config, tls) =
            read.unwrap_or_else(|cause| Err(cause.to_string())).map_err(SinkError::Unavailable)?;
        let (client, socket) = config.connect(tls).await.map_err(|error| {
            let mut cause = format!("cannot connect to PostgreSQL: {}", describe(&error));
            if cause.contains("TLS") {
                cause += "; see the dispatcher's ca, and sslmode in its URL";
            }
            SinkError::Unavailable(cause)
        })?;
        let _driver = Driver(tokio::spawn(socket).abort_handle());
        let lock = client.prepare(LOCK).await.map_err(unavailable)?;
        let describe_table = client.prepare(table::QUERY).await.map_err(unavailable)?;
        let columns = client.query(&describe_table, &[&table_name]).await.map_err(unavailable)?;
        let table = Table::new(table_name, &columns).map_err(SinkError::Unavailable)?;
        let positions = Positions::prepare(&client, &table.schema).await?;
        let table_name = table_name.into();
        Ok(Self { client, _driver, lock, describe_table, positions, table_name, timeout })
    }

    /// Begins a transaction for `messages`, in one round trip. The table is described each time, so
    /// that a change to it counts at once.
    pub(super) async fn begin(
        &self,
        provenance: &Provenance,
        messages: &[(Identity, u64)],
    ) -> Result<Begun, SinkError> {
        let (client, key, lock_wait) =
            (&self.client, provenance.id().cast_signed(), self.timeout / 3);
        let ms = |limit: Duration| limit.as_millis().clamp(1, i32::MAX as u128);
        // At a stricter level, the snapshot would be taken before the lock is granted.
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE; SET LOCAL lock_timeout = {}; \
             SET LOCAL statement_timeout = {1}; SET LOCAL idle_in_transaction_session_timeout = {1}",
            ms(lock_wait),
            ms(self.timeout),
        );
        let (begun, locked, columns, bitmaps, counts) = tokio::join!(
            biased;
            client.batch_execute(&begin),
            async { client.execute(&self.lock, &[&key, &!messages.is_empty()]).await },
            async { client.query(&self.describe_table, &[&self.table_name]).await },
            self.positions.read_bitmaps(client, messages),
            self.positions.read_counts(client, provenance.commits()),
        );
        begun.map_err(unavailable)?;
        if locked.as_ref().is_err_and(|error| error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE)) {
            self.roll_back().await?;
            let seconds = lock_wait.as_secs_f64();
            client.execute(END_STALLED, &[&key, &seconds]).await.map_err(unavailable)?;
            let cause = "another connection of this dispatcher is in the middle of a transaction";
            return Err(SinkError::Unavailable(cause.into()));
        }
        locked.map_err(unavailable)?;
        let table = Table::new(&self.table_name, &columns.map_err(unavailable)?);
        Ok(Begun {
            table: table.map_err(SinkError::Unavailable)?,
            bitmaps: bitmaps.map_err(unavailable)?,
            counts: counts.map_err(unavailable)?,
        })
    }

    /// Writes the position and commits, in one round trip.
    pub(super) async fn commit(
        &self,
        dispatcher: &str,
        Begun { table, bitmaps, .. }: &Begun,
        commit: Commit,
    ) -> Result<(), SinkError> {
        let (written, committed) = tokio::join!(
            biased;
            self.positions.write(&self.client, dispatcher, bitmaps, commit),
            self.client.batch_execute("COMMIT"),
        );
        written.map_err(unavailable)?;
        // A deferred constraint refuses a row only now.
        committed.map_err(|error| fault::of_rows(error, &table.bare_name, &[]))
    }

    pub(super) async fn roll_back(&self) -> Result<(), SinkError> {
        self.client.batch_execute("ROLLBACK").await.map_err(unavailable)
    }
}
