//! One topic of a store: offering messages, and consuming them through named checkpoints.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::Shared;
use super::entry::{Change, Entry};
use super::messages::{Message, Messages};
use crate::log::MAX_BATCH_BYTES;
use crate::{Batch, Corruption, Error, Offset, QueueId, Result};

/// The messages of one topic, in the order in which they became durable. Clones are cheap.
///
/// Each checkpoint sees every message. A message is kept until all of them have committed it, and
/// for as long as the topic has no checkpoint.
#[derive(Clone, Debug)]
pub struct TopicQueue {
    pub(super) shared: Arc<Shared>,
    pub(super) queue: QueueId,
    name: Arc<str>,
}

/// A named, durable position in a topic.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The name that it was subscribed under.
    pub name: String,
    /// Every message below this offset has been committed.
    pub next: Offset,
}

impl TopicQueue {
    pub(super) fn new(shared: Arc<Shared>, name: &str) -> Self {
        Self { shared, queue: QueueId::named(name), name: name.into() }
    }

    /// The topic's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Adds a message, and returns its offset once it is durable.
    ///
    /// Threads that offer or commit at the same time share one sync. [`Error::Full`] leaves room
    /// for commits, and offers succeed again once enough has been consumed.
    pub fn offer(&self, payload: impl AsRef<[u8]>) -> Result<Offset> {
        Ok(self.offer_all([payload])?.start)
    }

    /// Adds several messages with one sync, all or none, and returns their consecutive offsets.
    pub fn offer_all(
        &self,
        payloads: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<Range<Offset>> {
        let mut batch = Batch::new(Offset::ZERO);
        for payload in payloads {
            let payload = payload.as_ref();
            let len_bytes = batch.len_bytes() + payload.len();
            if len_bytes as u64 > MAX_BATCH_BYTES {
                let path = self.shared.log.path().into();
                return Err(Error::BatchTooLarge { path, len_bytes });
            }
            Entry { topic: &self.name, change: Change::Offer { payload } }.push_to(&mut batch);
        }
        let count = batch.len_records() as u64;
        self.shared.make_room(batch.len_bytes())?;
        let first = self.shared.write(batch)?;
        Ok(first..Offset::new(first.get() + count))
    }

    /// Makes a durable checkpoint at the oldest message kept. One that exists stays where it is.
    pub fn subscribe(&self, checkpoint: &str) -> Result<()> {
        match self.position(checkpoint) {
            Ok(_) => Ok(()),
            Err(_) => self.write(Change::Subscribe { name: checkpoint }),
        }
    }

    /// Drops a checkpoint, and with it the messages that only it was keeping.
    ///
    /// If it was the last, what it had not committed stays for the next to subscribe.
    pub fn unsubscribe(&self, checkpoint: &str) -> Result<()> {
        self.position(checkpoint)?;
        self.write(Change::Unsubscribe { name: checkpoint })
    }

    /// The topic's checkpoints, in order of name.
    pub fn checkpoints(&self) -> Vec<Checkpoint> {
        let topics = self.shared.topics.lock();
        let checkpoints = topics.checkpoints(&self.name);
        checkpoints.map(|(name, &next)| Checkpoint { name: name.clone(), next }).collect()
    }

    /// The first message that the checkpoint has not committed. Only durable messages are seen.
    ///
    /// # Errors
    ///
    /// [`Error::Corrupt`] if that message is lost. [`TopicQueue::skip`] steps over it.
    pub fn peek(&self, checkpoint: &str) -> Result<Option<Message>> {
        self.messages(checkpoint)?.next().transpose()
    }

    /// Like [`TopicQueue::peek`], but waits up to `timeout`. [`Duration::MAX`] is no limit.
    pub fn wait(&self, checkpoint: &str, timeout: Duration) -> Result<Option<Message>> {
        self.messages(checkpoint)?.wait(timeout)
    }

    /// Iterates from the checkpoint on, without moving it.
    pub fn messages(&self, checkpoint: &str) -> Result<Messages> {
        Ok(Messages::new(self.clone(), self.position(checkpoint)?))
    }

    /// Moves the checkpoint past the message at `offset` and all before it, durably. It never
    /// moves back.
    pub fn commit(&self, checkpoint: &str, offset: Offset) -> Result<()> {
        let (position, next) = (self.position(checkpoint)?, self.shared.log.next_offset());
        if offset >= next {
            return Err(Error::CommitPastEnd { path: self.shared.log.path().into(), offset, next });
        }
        if offset < position {
            return Ok(());
        }
        self.write(Change::Commit { name: checkpoint, next: offset.next() })
    }

    /// Commits everything up to and including messages that were reported lost.
    pub fn skip(&self, checkpoint: &str, lost: &Corruption) -> Result<()> {
        self.commit(checkpoint, Offset::new(lost.offsets().end.get().saturating_sub(1)))
    }

    fn position(&self, checkpoint: &str) -> Result<Offset> {
        let position = self.shared.topics.lock().checkpoint(&self.name, checkpoint);
        position.ok_or_else(|| Error::UnknownCheckpoint {
            topic: self.name().into(),
            name: checkpoint.into(),
        })
    }

    fn write(&self, change: Change<'_>) -> Result<()> {
        let mut batch = Batch::new(Offset::ZERO);
        Entry { topic: &self.name, change }.push_to(&mut batch);
        self.shared.write(batch).map(drop)
    }
}
