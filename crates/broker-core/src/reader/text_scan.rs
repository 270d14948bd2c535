//! A search of stored messages for characters that are now refused. It runs outside the lock.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use mqtt_codec::DisallowedCharacter;
use segment_store::{Offset, QueueId};

use crate::ids::RETAINED_QUEUE;
use crate::log::{LoggedMessage, Persistence, PersistenceError};

/// One run of the scan reads about this much, so that other reads get their turn.
const BYTES_PER_RUN: usize = 4 << 20;

/// Starting a read counts as this many bytes.
const BYTES_PER_READ: usize = 4 << 10;

/// The most messages that get a warning each. The rest are only counted.
pub(crate) const MAX_NAMED: usize = 100;

/// A search of the messages that were waiting in the log at startup.
#[derive(Debug, Default)]
pub(crate) struct TextScan {
    pub(crate) unread: Vec<(QueueId, Range<Offset>)>,
    /// The offsets of the current retained messages, sorted. Their queue also has replaced ones.
    pub(crate) retained: Vec<Offset>,
    pub(crate) named: BTreeMap<Offset, TextFinding>,
    pub(crate) unnamed: u64,
}

#[derive(Debug)]
pub(crate) struct TextFinding {
    pub(crate) topic: String,
    pub(crate) cause: DisallowedCharacter,
    pub(crate) is_retained: bool,
}

impl TextScan {
    /// Does a bounded amount of reading, which may wait for the disk.
    pub(crate) fn run(&mut self, persistence: &dyn Persistence) -> Result<(), PersistenceError> {
        let mut bytes = 0;
        while bytes < BYTES_PER_RUN
            && let Some((queue, range)) = self.unread.pop()
        {
            bytes += BYTES_PER_READ;
            persistence.read(&[queue], range.clone(), &mut |result| {
                // The reader that needs a damaged record reports it.
                let Ok(record) = result else { return ControlFlow::Continue(()) };
                if let Some(logged) = LoggedMessage::new(record) {
                    self.look_at(queue, logged);
                }
                bytes += record.as_bytes().len();
                if bytes < BYTES_PER_RUN {
                    return ControlFlow::Continue(());
                }
                self.unread.push((queue, record.offset().next()..range.end));
                ControlFlow::Break(())
            })?;
        }
        Ok(())
    }

    fn look_at(&mut self, queue: QueueId, logged: LoggedMessage<'_>) {
        let (offset, message) = (logged.record.offset(), logged.stored.message);
        let Err(cause) = message.check_text() else { return };
        let is_retained = self.retained.binary_search(&offset).is_ok();
        if (queue == RETAINED_QUEUE && !is_retained) || self.named.contains_key(&offset) {
            return;
        }
        if self.named.len() < MAX_NAMED {
            let topic = message.topic.as_str().into();
            self.named.insert(offset, TextFinding { topic, cause, is_retained });
        } else {
            self.unnamed += 1;
        }
    }
}
