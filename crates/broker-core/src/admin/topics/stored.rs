//! Filling the topic table with the topics that the histories had at the start.
//!
//! That takes a read of every message that they keep, so it is done only for somebody who asks.

use std::ops::{ControlFlow, Range};

use foldhash::HashMap;
use mqtt_codec::{QoS, TopicBuf};
use segment_store::Offset;

use crate::admin::{Admin, MAX_ITEMS};
use crate::event::is_event_topic;
use crate::log::{LoggedMessage, Persistence, Result, Selection};
use crate::message::Message;
use crate::mqtt::State;
use crate::routing::MAX_PAYLOAD_BYTES;
use crate::time::Timestamp;

/// A read ends after this many messages, or once it has copied this much.
const MAX_MESSAGES: usize = 1 << 17;
const MAX_BYTES: usize = 8 << 20;

/// A read of part of the histories, from [`Admin::read_stored_topics`].
#[derive(Debug)]
pub struct StoredTopicsRead {
    selection: Selection,
    range: Range<Offset>,
}

/// The topics that a [`StoredTopicsRead`] found, for [`Admin::add_stored_topics`].
#[derive(Debug)]
pub struct StoredTopics {
    found: Vec<(TopicBuf, Last)>,
    end: Offset,
}

#[derive(Debug)]
struct Last {
    at: Timestamp,
    qos: QoS,
    payload: Vec<u8>,
    payload_bytes: usize,
}

impl Admin<'_> {
    /// The next read in search of the topics that the histories had at the start, if one is left.
    pub fn read_stored_topics(&self) -> Option<StoredTopicsRead> {
        let State { cx, seen, .. } = &*self.state;
        (!seen.unscanned.is_empty()).then(|| StoredTopicsRead {
            selection: cx.histories.select(None, Selection::ALL_TIMES),
            range: seen.unscanned.clone(),
        })
    }

    /// Moves some of `topics` to the topic table. Call it again until it returns true.
    pub fn add_stored_topics(&mut self, topics: &mut StoredTopics) -> bool {
        let State { router, seen, .. } = &mut *self.state;
        for (topic, last) in topics.found.drain(topics.found.len().saturating_sub(MAX_ITEMS)..) {
            let message =
                Message { qos: last.qos, ..Message::plain(topic.as_topic(), &last.payload) };
            seen.note_stored(router.hash(message.topic), &message, last.payload_bytes, last.at);
        }
        if topics.found.is_empty() {
            seen.unscanned.start = seen.unscanned.start.max(topics.end);
        }
        topics.found.is_empty()
    }
}

impl StoredTopicsRead {
    /// Does the read, which may wait for the disk. Damaged records are passed over.
    pub fn run(mut self, persistence: &dyn Persistence) -> Result<StoredTopics> {
        let (mut found, mut messages, mut bytes) = (HashMap::<TopicBuf, Last>::default(), 0, 0);
        while !self.range.is_empty() && messages < MAX_MESSAGES && bytes < MAX_BYTES {
            let (range, damage) = (self.range.clone(), &mut Vec::new());
            self.range.start = self.selection.scan(persistence, range, damage, |record| {
                if let Some(LoggedMessage { stored, .. }) = LoggedMessage::new(record)
                    && !is_event_topic(stored.message.topic.as_str())
                {
                    let Message { topic, qos, payload, .. } = stored.message;
                    let (at, start) = (
                        stored.time.unwrap_or_default(),
                        &payload[..payload.len().min(MAX_PAYLOAD_BYTES)],
                    );
                    let last =
                        Last { at, qos, payload: start.into(), payload_bytes: payload.len() };
                    bytes += start.len();
                    match found.get_mut(topic.as_str()) {
                        Some(earlier) => *earlier = last,
                        None => {
                            bytes += topic.as_str().len() + size_of::<Last>();
                            found.insert(topic.to_buf(), last);
                        }
                    }
                }
                messages += 1;
                if bytes < MAX_BYTES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            })?;
        }
        Ok(StoredTopics { found: found.into_iter().collect(), end: self.range.start })
    }
}
