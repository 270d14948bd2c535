//! The bodies of a store's records.
//!
//! Each names its topic and checkpoint in full, so that losing one never spoils another.

use crate::{Batch, Offset, QueueId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Entry<'a> {
    pub(super) topic: &'a str,
    pub(super) change: Change<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Change<'a> {
    /// Adds a message.
    Offer { payload: &'a [u8] },
    /// Makes a checkpoint at the oldest message kept.
    Subscribe { name: &'a str },
    /// Drops a checkpoint.
    Unsubscribe { name: &'a str },
    /// Moves a checkpoint forward, never back.
    Commit { name: &'a str, next: Offset },
    /// In a snapshot: where the topic starts while it has no checkpoint.
    Topic { start: Offset },
    /// In a snapshot: where a checkpoint stands.
    Checkpoint { name: &'a str, next: Offset },
}

impl<'a> Entry<'a> {
    pub(super) fn push_to(self, batch: &mut Batch) {
        let (kind, offset, rest) = match self.change {
            Change::Offer { payload } => (1, None, payload),
            Change::Subscribe { name } => (2, None, name.as_bytes()),
            Change::Unsubscribe { name } => (3, None, name.as_bytes()),
            Change::Commit { name, next } => (4, Some(next), name.as_bytes()),
            Change::Topic { start } => (5, Some(start), &[][..]),
            Change::Checkpoint { name, next } => (6, Some(next), name.as_bytes()),
        };
        let queue = matches!(self.change, Change::Offer { .. }).then(|| QueueId::named(self.topic));
        batch.push(queue.as_slice(), |body| {
            body.push(kind);
            body.extend((self.topic.len() as u32).to_le_bytes());
            body.extend_from_slice(self.topic.as_bytes());
            body.extend(offset.iter().flat_map(|offset| offset.get().to_le_bytes()));
            body.extend_from_slice(rest);
        });
    }

    pub(super) fn decode(body: &'a [u8]) -> Option<Self> {
        let (kind, rest) = body.split_first()?;
        let (topic_bytes, rest) = rest.split_first_chunk()?;
        let (topic, rest) = rest.split_at_checked(u32::from_le_bytes(*topic_bytes) as usize)?;
        let text = |bytes| str::from_utf8(bytes).ok();
        let numbered =
            rest.split_first_chunk().map(|(n, rest)| (Offset::new(u64::from_le_bytes(*n)), rest));
        let change = match (kind, numbered) {
            (1, _) => Change::Offer { payload: rest },
            (2, _) => Change::Subscribe { name: text(rest)? },
            (3, _) => Change::Unsubscribe { name: text(rest)? },
            (4, Some((next, name))) => Change::Commit { name: text(name)?, next },
            (5, Some((start, []))) => Change::Topic { start },
            (6, Some((next, name))) => Change::Checkpoint { name: text(name)?, next },
            _ => return None,
        };
        Some(Self { topic: text(topic)?, change })
    }
}
