//! A broker that keeps its log in [redb](https://www.redb.org), in `./broker.redb`.
//!
//! Each run leaves a message for a persistent session, and reads what the run before left.

use std::collections::BTreeSet;
use std::ops::{ControlFlow, Range};
use std::path::Path;

use broker_server::persistence::{Batch, Corruption, Offset, QueueId, Record, Snapshot};
use broker_server::{Broker, Message, Persistence, PersistenceError, Settings};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};

/// Each record, by its offset.
const RECORDS: TableDefinition<u64, &[u8]> = TableDefinition::new("records");
/// A queue and an offset, for each queue that a record names.
const QUEUES: TableDefinition<(u64, u64), ()> = TableDefinition::new("queues");
/// Where the latest snapshot starts, and so where replay does.
const REPLAY_FROM: TableDefinition<(), u64> = TableDefinition::new("replay_from");

type Failure = Box<dyn std::error::Error + Send + Sync>;

struct RedbPersistence(Database);

impl RedbPersistence {
    fn open(path: impl AsRef<Path>) -> Result<Self, Failure> {
        let database = Database::create(path)?;
        // A table must exist before it can be read.
        let transaction = database.begin_write()?;
        transaction.open_table(RECORDS)?;
        transaction.open_table(QUEUES)?;
        transaction.open_table(REPLAY_FROM)?;
        transaction.commit()?;
        Ok(Self(database))
    }
}

impl Persistence for RedbPersistence {
    fn replay(
        &self,
        visit: &mut dyn FnMut(Result<Record<'_>, Corruption>),
    ) -> Result<Offset, PersistenceError> {
        attempt(|| {
            let transaction = self.0.begin_read()?;
            let records = transaction.open_table(RECORDS)?;
            let mut next = transaction.open_table(REPLAY_FROM)?.get(())?.map_or(0, |at| at.value());
            for entry in records.range(next..)? {
                let (offset, bytes) = entry?;
                visit(Ok(record(offset.value(), bytes.value())?));
                next = offset.value() + 1;
            }
            Ok(Offset::new(next))
        })
    }

    fn commit(&self, batch: &Batch) -> Result<(), PersistenceError> {
        attempt(|| {
            let transaction = self.0.begin_write()?;
            let mut records = transaction.open_table(RECORDS)?;
            let mut queues = transaction.open_table(QUEUES)?;
            for record in batch.records() {
                records.insert(record.offset().get(), record.as_bytes())?;
                for queue in record.queues() {
                    queues.insert((queue.get(), record.offset().get()), ())?;
                }
            }
            drop((records, queues));
            // By default redb syncs before it returns, which is what makes an acknowledgement true.
            Ok(transaction.commit()?)
        })
    }

    fn read(
        &self,
        queues: &[QueueId],
        range: Range<Offset>,
        visit: &mut dyn FnMut(Result<Record<'_>, Corruption>) -> ControlFlow<()>,
    ) -> Result<(), PersistenceError> {
        attempt(|| {
            let transaction = self.0.begin_read()?;
            let (records, index) =
                (transaction.open_table(RECORDS)?, transaction.open_table(QUEUES)?);
            let first_in = |queue: u64, from: u64| -> Result<_, Failure> {
                let entry =
                    index.range((queue, from)..(queue, range.end.get()))?.next().transpose()?;
                Ok(entry.map(|(key, _)| (key.value().1, queue)))
            };
            // The next offset of each queue. A backlog may be huge, so it is merged as it is read.
            let mut heads = BTreeSet::new();
            for queue in queues {
                heads.extend(first_in(queue.get(), range.start.get())?);
            }
            let mut visited = None;
            while let Some((offset, queue)) = heads.pop_first() {
                if visited.replace(offset) != Some(offset) {
                    let bytes = records.get(offset)?.ok_or("a queue names a missing record")?;
                    if visit(Ok(record(offset, bytes.value())?)).is_break() {
                        break;
                    }
                }
                heads.extend(first_in(queue, offset + 1)?);
            }
            Ok(())
        })
    }

    /// redb has one writer, so commits wait while this walks the records before the snapshot.
    fn reclaim(&self, snapshot: &Snapshot) -> Result<(), PersistenceError> {
        attempt(|| {
            let start = snapshot.records().start.get();
            let transaction = self.0.begin_write()?;
            transaction.open_table(REPLAY_FROM)?.insert((), start)?;
            let (mut queues, mut pinned) = (transaction.open_table(QUEUES)?, BTreeSet::new());
            for entry in queues.iter()? {
                let (queue, offset) = entry?.0.value();
                let is_pinned = snapshot.pins().covers(QueueId::new(queue), Offset::new(offset));
                pinned.extend(is_pinned.then_some(offset));
            }
            queues.retain(|(_, offset), ()| offset >= start || pinned.contains(&offset))?;
            drop(queues);
            transaction.open_table(RECORDS)?.retain_in(..start, |at, _| pinned.contains(&at))?;
            Ok(transaction.commit()?)
        })
    }

    /// `reclaim` keeps every entry of a pinned record, and not only that of the queue which pins it.
    fn keeps_every_queue_of_a_pin(&self) -> bool {
        true
    }
}

fn attempt<T>(action: impl FnOnce() -> Result<T, Failure>) -> Result<T, PersistenceError> {
    action().map_err(PersistenceError::store)
}

fn record(offset: u64, bytes: &[u8]) -> Result<Record<'_>, Failure> {
    Ok(Record::from_bytes(Offset::new(offset), bytes).ok_or("a record is damaged")?)
}

/// Returns the number of this run, which the last one left in the session.
fn run(path: &Path) -> Result<u32, Failure> {
    let broker = Broker::start(RedbPersistence::open(path)?, Settings::default())?;
    let is_first = broker.stats().clients_total == 0;
    let mut runs = broker.subscribe_as("counter", "runs")?;
    let number = if is_first { 1 } else { String::from_utf8(runs.recv()?.payload)?.parse()? };
    broker.publish(&Message::new("runs", (number + 1).to_string()))?;
    runs.acknowledge();
    broker.stop()?;
    Ok(number)
}

fn main() -> Result<(), Failure> {
    println!("this is run {}", run(Path::new("broker.redb"))?);
    Ok(())
}

#[cfg(test)]
mod tests {
    use broker_server::persistence::check_contract;
    use tempfile::TempDir;

    use super::*;

    #[test]
    fn it_keeps_the_contract() {
        let dir = TempDir::new().unwrap();
        check_contract(|name| RedbPersistence::open(dir.path().join(name)).unwrap());
    }

    #[test]
    fn a_broker_on_it_keeps_a_session_and_its_messages() {
        let dir = TempDir::new().unwrap();
        assert_eq!([(); 3].map(|()| run(&dir.path().join("broker.redb")).unwrap()), [1, 2, 3]);
    }
}
