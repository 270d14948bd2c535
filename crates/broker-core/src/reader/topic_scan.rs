//! A search of the history for the topics in which a dispatcher is to be rewound. It runs outside
//! the lock.

use std::ops::{ControlFlow, Range};

use foldhash::HashSet;
use mqtt_codec::TopicBuf;
use segment_store::Offset;

use crate::ids::DispatcherId;
use crate::log::{LoggedMessage, MAX_PAGE_MESSAGES, Persistence, PersistenceError, Selection};

#[derive(Debug)]
pub(crate) struct TopicScan {
    pub(crate) dispatcher: DispatcherId,
    /// The dispatcher's seed. Each rewind changes it, which makes an earlier scan stale.
    pub(crate) seed: u64,
    pub(crate) selection: Selection,
    pub(crate) unread: Range<Offset>,
    /// The topics that the last run was the first to meet, each with its first message's offset.
    pub(crate) found: Vec<(TopicBuf, Offset)>,
    pub(crate) seen: HashSet<TopicBuf>,
}

impl TopicScan {
    /// Does a bounded amount of reading, which may wait for the disk.
    pub(crate) fn run(&mut self, persistence: &dyn Persistence) -> Result<(), PersistenceError> {
        let Self { selection, unread, found, seen, .. } = self;
        // The dispatcher reports the damage that it meets.
        unread.start = selection.scan(persistence, unread.clone(), &mut Vec::new(), |record| {
            if let Some(LoggedMessage { stored, .. }) = LoggedMessage::new(record)
                && !seen.contains(stored.message.topic.as_str())
            {
                let topic = stored.message.topic.to_buf();
                seen.insert(topic.clone());
                found.push((topic, record.offset()));
            }
            match found.len() < MAX_PAGE_MESSAGES {
                true => ControlFlow::Continue(()),
                false => ControlFlow::Break(()),
            }
        })?;
        Ok(())
    }
}
