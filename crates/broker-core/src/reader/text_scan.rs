//! A search of stored messages for text that is now refused on its way in. It needs no broker.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use mqtt_codec::DisallowedCharacter;
use segment_store::{Offset, QueueId};

use crate::ids::RETAINED_QUEUE;
use crate::log::{Found, Persistence, PersistenceError};

/// One run reads about this much, so that other reads get their turn.
const BYTES_PER_RUN: usize = 4 << 20;

/// What starting a read counts as.
const BYTES_PER_READ: usize = 4 << 10;

/// The messages that are named. The rest are counted.
pub(crate) const MAX_NAMED: usize = 100;

/// A search of the messages that waited in the log at the start.
#[derive(Debug, Default)]
pub(crate) struct TextScan {
    pub(crate) unread: Vec<(QueueId, Range<Offset>)>,
    /// The retained messages, in order. Their queue also has those that have been replaced.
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
    /// Goes on for a bounded while, which may wait for the disk.
    pub(crate) fn run(&mut self, persistence: &dyn Persistence) -> Result<(), PersistenceError> {
        let mut bytes = 0;
        while bytes < BYTES_PER_RUN
            && let Some((queue, range)) = self.unread.pop()
        {
            bytes += BYTES_PER_READ;
            persistence.read(&[queue], range.clone(), &mut |found| {
                // Damage is reported by the reader that it costs.
                let Ok(record) = found else { return ControlFlow::Continue(()) };
                Found::new(record).into_iter().for_each(|found| self.look_at(queue, found));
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

    fn look_at(&mut self, queue: QueueId, found: Found<'_>) {
        let (offset, message) = (found.record.offset(), found.stored.message);
        let Err(cause) = message.check_text() else { return };
        let is_retained = self.retained.binary_search(&offset).is_ok();
        if (queue == RETAINED_QUEUE && !is_retained) || self.named.contains_key(&offset) {
            return;
        }
        if self.named.len() < MAX_NAMED {
            self.named.insert(
                offset,
                TextFinding { topic: message.topic.as_str().into(), cause, is_retained },
            );
        } else {
            self.unnamed += 1;
        }
    }
}
