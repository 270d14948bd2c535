//! The two tables in which the database records what it has been given.
//!
//! `holdfast_positions` has one bit for each offset of the log, which the transaction that writes a
//! message's rows sets. Unlike one position for each topic, that costs little however many topics a
//! batch has, and leaves a gap at a refused message, so that no crash loses its dead letter.
//!
//! `holdfast_commits` counts each writer's transactions, by which a restore is noticed.

use std::collections::BTreeMap;

use broker_core::dispatch::{Commit, Identity};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Error, Statement};

use super::fault::unavailable;
use crate::dispatcher::SinkError;

/// A row's bitmap is at most 1 KiB, which PostgreSQL stores in place.
const OFFSETS_PER_ROW: u64 = 8192;

/// The prepared statements of one connection.
pub(super) struct Positions {
    read_bitmaps: Statement,
    read_commits: Statement,
    write: Statement,
}

/// Epoch, rewind or 0, and first offset.
type RowKey = (u64, u64, u64);

/// The rows of `holdfast_positions` that a batch needs.
pub(super) struct Bitmaps(BTreeMap<RowKey, Vec<u8>>);

/// What the database has of one writer.
#[derive(Clone, Copy)]
pub(super) struct Counts {
    pub(super) commits: u64,
    pub(super) messages: u64,
}

impl Positions {
    /// Makes the tables in the quoted `schema`, unless they are there.
    pub(super) async fn prepare(client: &Client, schema: &str) -> Result<Self, SinkError> {
        let (positions, commits) =
            (format!("{schema}.holdfast_positions"), format!("{schema}.holdfast_commits"));
        create(client, &positions, &commits).await?;
        let read_bitmaps = format!(
            "SELECT epoch, rewind, first_offset, written FROM {positions}
             JOIN unnest($1::int8[], $2::int8[], $3::int8[]) AS wanted (epoch, rewind, first_offset)
             USING (epoch, rewind, first_offset)"
        );
        let read_commits =
            format!("SELECT writer, commits, messages FROM {commits} WHERE writer = ANY($1)");
        let write = format!(
            "WITH bitmaps AS (
                INSERT INTO {positions} (dispatcher, epoch, rewind, first_offset, written)
                SELECT $1::text, * FROM unnest($2::int8[], $3::int8[], $4::int8[], $5::bytea[])
                ON CONFLICT (epoch, rewind, first_offset) DO UPDATE SET written = excluded.written)
             INSERT INTO {commits} (dispatcher, writer, commits, messages) VALUES ($1, $6, $7, $8)
             ON CONFLICT (writer) DO UPDATE SET commits = $7, messages = $8"
        );
        Ok(Self {
            read_bitmaps: client.prepare(&read_bitmaps).await.map_err(unavailable)?,
            read_commits: client.prepare(&read_commits).await.map_err(unavailable)?,
            write: client.prepare(&write).await.map_err(unavailable)?,
        })
    }

    pub(super) async fn read_bitmaps(
        &self,
        client: &Client,
        messages: &[(Identity, u64)],
    ) -> Result<Bitmaps, Error> {
        let mut bitmaps = Bitmaps(BTreeMap::new());
        for &(identity, offset) in messages {
            for rewind in [0].into_iter().chain(identity.rewind) {
                bitmaps.0.entry(row_key(identity, rewind, offset)).or_default();
            }
        }
        let (epochs, rewinds, offsets) = bitmaps.keys();
        for row in client.query(&self.read_bitmaps, &[&epochs, &rewinds, &offsets]).await? {
            let number = |index: usize| row.try_get(index).map(i64::cast_unsigned);
            bitmaps.0.insert((number(0)?, number(1)?, number(2)?), row.try_get(3)?);
        }
        Ok(bitmaps)
    }

    /// The counts of each writer of `commits` that the database knows.
    pub(super) async fn read_counts(
        &self,
        client: &Client,
        commits: &[Commit],
    ) -> Result<BTreeMap<u64, Counts>, Error> {
        let writers = Vec::from_iter(commits.iter().map(|commit| commit.writer.cast_signed()));
        let rows = client.query(&self.read_commits, &[&writers]).await?;
        Result::from_iter(rows.iter().map(|row| {
            let number = |index: usize| row.try_get(index).map(i64::cast_unsigned);
            Ok((number(0)?, Counts { commits: number(1)?, messages: number(2)? }))
        }))
    }

    pub(super) async fn write(
        &self,
        client: &Client,
        dispatcher: &str,
        bitmaps: &Bitmaps,
        commit: Commit,
    ) -> Result<u64, Error> {
        let ((epochs, rewinds, offsets), written) =
            (bitmaps.keys(), Vec::from_iter(bitmaps.0.values()));
        let [writer, number, messages] =
            [commit.writer, commit.number, commit.messages].map(u64::cast_signed);
        client
            .execute(
                &self.write,
                &[&dispatcher, &epochs, &rewinds, &offsets, &written, &writer, &number, &messages],
            )
            .await
    }
}

async fn create(client: &Client, positions: &str, commits: &str) -> Result<(), SinkError> {
    let question = "SELECT to_regclass($1) IS NOT NULL AND to_regclass($2) IS NOT NULL, \
                    quote_ident(current_user)";
    let answer = client.query_one(question, &[&positions, &commits]).await.map_err(unavailable)?;
    if answer.get(0) {
        return Ok(());
    }
    let sql = format!(
        "CREATE TABLE IF NOT EXISTS {positions} (dispatcher text, epoch bigint, rewind bigint, \
         first_offset bigint, written bytea NOT NULL, PRIMARY KEY (epoch, rewind, first_offset)); \
         CREATE TABLE IF NOT EXISTS {commits} (dispatcher text, writer bigint PRIMARY KEY, \
         commits bigint NOT NULL, messages bigint NOT NULL);"
    );
    client.batch_execute(&sql).await.map_err(|error| match error.code() {
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => SinkError::Unavailable(format!(
            "this user may not create the tables for the position; have them made with: {sql} \
             GRANT SELECT, INSERT, UPDATE ON {positions}, {commits} TO {};",
            answer.get::<_, &str>(1)
        )),
        _ => unavailable(error),
    })
}

fn row_key(identity: Identity, rewind: u64, offset: u64) -> RowKey {
    (identity.epoch, rewind, offset - offset % OFFSETS_PER_ROW)
}

impl Bitmaps {
    /// Marks a message as written. Returns whether its rows have yet to be.
    pub(super) fn mark(&mut self, identity: Identity, offset: u64) -> bool {
        // A broker that is restored to before a rewind looks for the message outside it.
        let is_new = self.set(identity, 0, offset);
        identity.rewind.map_or(is_new, |rewind| self.set(identity, rewind, offset))
    }

    fn set(&mut self, identity: Identity, rewind: u64, offset: u64) -> bool {
        let bitmap = self.0.entry(row_key(identity, rewind, offset)).or_default();
        let (index, bit) = ((offset % OFFSETS_PER_ROW / 8) as usize, 1 << (offset % 8));
        bitmap.resize(bitmap.len().max(index + 1), 0);
        let was_clear = bitmap[index] & bit == 0;
        bitmap[index] |= bit;
        was_clear
    }

    fn keys(&self) -> (Vec<i64>, Vec<i64>, Vec<i64>) {
        let signed = |&(a, b, c): &RowKey| (a.cast_signed(), b.cast_signed(), c.cast_signed());
        self.0.keys().map(signed).collect()
    }
}
