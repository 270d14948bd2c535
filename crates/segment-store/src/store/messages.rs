//! Reading a topic's messages in order.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::TopicQueue;
use super::entry::{Change, Entry};
use crate::{Offset, Result};

/// A durable message of a topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    offset: Offset,
    payload: Vec<u8>,
}

/// A cursor over a topic, from [`TopicQueue::messages`]. It neither commits nor pins messages.
///
/// Iteration can continue after [`Corrupt`](crate::Error::Corrupt), and after `None` once more
/// messages are offered. After any other error it retries the same message.
#[derive(Clone, Debug)]
pub struct Messages {
    topic: TopicQueue,
    next: Offset,
}

impl Message {
    /// What to give [`TopicQueue::commit`]. Offsets rise within a topic, with gaps.
    pub fn offset(&self) -> Offset {
        self.offset
    }

    /// The bytes that were offered.
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// The bytes that were offered, without a copy.
    pub fn into_payload(self) -> Vec<u8> {
        self.payload
    }
}

impl Messages {
    pub(super) fn new(topic: TopicQueue, next: Offset) -> Self {
        Self { topic, next }
    }

    /// The next message, waiting up to `timeout` for one. [`Duration::MAX`] is no limit.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Message>> {
        let deadline = Instant::now().checked_add(timeout);
        loop {
            let message = self.read_next()?;
            let is_late = deadline.is_some_and(|deadline| deadline <= Instant::now());
            if message.is_some() || is_late || !self.topic.shared.wait_past(self.next, deadline)? {
                return Ok(message);
            }
        }
    }

    fn read_next(&mut self) -> Result<Option<Message>> {
        let log = &self.topic.shared.log;
        let (mut next, mut found) = (log.next_offset(), Ok(None));
        log.read(&[self.topic.queue], self.next..next, |visited| {
            let entry = visited.map(|record| (record.offset(), Entry::decode(record.body())));
            (next, found) = match entry {
                Ok((offset, Some(Entry { topic, change: Change::Offer { payload } })))
                    if topic == self.topic.name() =>
                {
                    (offset.next(), Ok(Some(Message { offset, payload: payload.into() })))
                }
                // Another topic's name has the same hash.
                Ok(_) => return ControlFlow::Continue(()),
                Err(corruption) => (corruption.offsets().end, Err(corruption.into())),
            };
            ControlFlow::Break(())
        })?;
        self.next = next;
        found
    }
}

impl Iterator for Messages {
    type Item = Result<Message>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_next().transpose()
    }
}
