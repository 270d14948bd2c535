//! Streams rows into the table, in order. A new `COPY` begins where the columns change.

use std::mem;
use std::pin::Pin;

use bytes::Bytes;
use futures_util::SinkExt;
use tokio_postgres::{Client, CopyInSink};

use super::fault::{self, unavailable};
use super::row::{Row, Source};
use super::table::Table;
use crate::dispatcher::{Item, SinkError};

/// The server works on one piece while the next is made, and other tasks run in between.
const PIECE_BYTES: usize = 32 << 10;

/// Writes every output of `items`, each of which comes with its index in the batch.
pub(super) async fn write(
    client: &Client,
    table: &Table,
    source: &Source,
    items: &[(usize, &Item)],
) -> Result<(), SinkError> {
    let mut row = Row::new(table, source)?;
    let mut current: Option<Copy> = None;
    for &(index, item) in items {
        for output in &item.outputs {
            row.read(index, output, &item.message.payload)?;
            let is_other = |copy: &mut Copy| !row.shape().eq(copy.shape.iter().copied());
            if let Some(copy) = current.take_if(is_other) {
                copy.finish(table).await?;
            }
            if !row.shape().any(|is_listed| is_listed) {
                let insert = format!("INSERT INTO {} DEFAULT VALUES", table.name);
                let inserted = client.batch_execute(&insert).await;
                inserted.map_err(|error| fault::of_rows(error, &table.bare_name, &[]))?;
                continue;
            }
            let copy = match &mut current {
                Some(copy) => copy,
                None => {
                    let shape = row.shape().collect();
                    current.insert(Copy::begin(client, table, shape).await?)
                }
            };
            row.write(&mut copy.piece)
                .map_err(|cause| SinkError::Refused { cause, item: Some(index) })?;
            copy.items.push(index);
            if copy.piece.len() >= PIECE_BYTES {
                copy.send_piece().await?;
                tokio::task::yield_now().await;
            }
        }
    }
    match current {
        Some(copy) => copy.finish(table).await,
        None => Ok(()),
    }
}

/// A statement under way. Dropping it fails the transaction.
struct Copy {
    sink: Pin<Box<CopyInSink<Bytes>>>,
    /// Whether it lists each of the table's columns.
    shape: Vec<bool>,
    piece: Vec<u8>,
    /// The item of each line.
    items: Vec<usize>,
}

impl Copy {
    async fn begin(client: &Client, table: &Table, shape: Vec<bool>) -> Result<Self, SinkError> {
        let listed = table.columns.iter().zip(&shape).filter(|(_, is_listed)| **is_listed);
        let names = Vec::from_iter(listed.map(|(column, _)| column.quoted.as_str())).join(", ");
        let statement = format!("COPY {} ({names}) FROM STDIN", table.name);
        let sink = Box::pin(client.copy_in(&statement).await.map_err(unavailable)?);
        Ok(Self { sink, shape, piece: Vec::new(), items: Vec::new() })
    }

    async fn send_piece(&mut self) -> Result<(), SinkError> {
        let piece = Bytes::from(mem::take(&mut self.piece));
        self.sink.send(piece).await.map_err(unavailable)
    }

    async fn finish(mut self, table: &Table) -> Result<(), SinkError> {
        self.send_piece().await?;
        let finished = self.sink.as_mut().finish().await;
        finished.map(drop).map_err(|error| fault::of_rows(error, &table.bare_name, &self.items))
    }
}
