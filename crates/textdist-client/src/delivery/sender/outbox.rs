//! The texts that are not yet confirmed, and the outcome of recent ones.
//!
//! A text is one record, however many users it goes to, and is not kept in memory. A message (one
//! text to one user) is a small record that is rewritten whenever it changes.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Bound;

use segment_store::{Batch, Offset, Pins};
use serde::{Deserialize, Serialize};

use crate::delivery::machine::Saved;
use crate::delivery::store::TEXTS;
use crate::delivery::stream::{ContentHash, Digest};
use crate::key::random;
use crate::{MessageId, TextType, UserName};

/// The first two bytes of a record: the format's version, and the kind of record.
const TEXT_RECORD: [u8; 2] = [1, b'T'];
const MESSAGE_RECORD: [u8; 2] = [1, b'M'];

const HISTORY_MESSAGES: usize = 10_000;
const PREVIEW_CHARS: usize = 120;
/// The estimated size of a message record, for deciding when to write a snapshot.
const MESSAGE_RECORD_BYTES: usize = 400;

pub(crate) struct Outbox {
    messages: BTreeMap<MessageId, Message>,
    /// For each user, the messages that still have to be confirmed. No set is empty.
    queues: HashMap<UserName, BTreeSet<MessageId>>,
    /// The finished messages, oldest first.
    history: VecDeque<MessageId>,
    /// How many messages still need each text record, by its offset.
    texts: HashMap<u64, usize>,
    text_bytes: usize,
    /// The last id given out since this start.
    last_id: Option<u64>,
    unsaved: Batch,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Message {
    pub(super) id: MessageId,
    pub(super) to: UserName,
    pub(super) text_type: TextType,
    pub(super) stage: Stage,
    text_offset: u64,
    pub(super) digest: Digest,
    pub(super) preview: String,
    pub(super) text_bytes: usize,
    /// `None` only if its text has never gone out.
    pub(super) envelope_bytes: Option<usize>,
    pub(super) stored_unix_ms: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Stage {
    Queued,
    Tampered,
    /// Cancelled after its text was sent, so the text may still turn out to have arrived.
    Recalling,
    /// Cancelled, and the text never arrived. The receiver has yet to confirm the gap.
    Cancelling,
    Cancelled,
    Delivered,
}

impl Outbox {
    pub(super) fn push(
        &mut self,
        recipients: &[UserName],
        text_type: &TextType,
        text: &str,
        unix_ms: u64,
    ) -> Vec<MessageId> {
        let offset = self.unsaved.push(&[TEXTS], |body| {
            body.extend(TEXT_RECORD);
            body.extend(text.as_bytes());
        });
        let content = ContentHash::new(text_type, text.as_bytes());
        let add = |to: &UserName| {
            let id = self.next_id(unix_ms);
            self.write(Message {
                id,
                to: to.clone(),
                text_type: text_type.clone(),
                stage: Stage::Queued,
                text_offset: offset.get(),
                digest: Digest::of_text(id, &content),
                preview: text.chars().take(PREVIEW_CHARS).collect(),
                text_bytes: text.len(),
                envelope_bytes: None,
                stored_unix_ms: unix_ms,
            });
            id
        };
        recipients.iter().map(add).collect()
    }

    pub(super) fn get(&self, id: MessageId) -> Option<&Message> {
        self.messages.get(&id)
    }

    pub(super) fn messages(&self) -> impl Iterator<Item = &Message> {
        self.messages.values()
    }

    /// The user's unconfirmed messages in order, from the first or from the one after `after`.
    pub(super) fn queue(
        &self,
        user: &UserName,
        after: Option<MessageId>,
    ) -> impl Iterator<Item = &Message> {
        let range = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        let ids = self.queues.get(user).into_iter().flat_map(move |ids| ids.range(range));
        ids.map(|id| &self.messages[id])
    }

    pub(super) fn first(&self, user: &UserName) -> Option<&Message> {
        self.get(*self.queues.get(user)?.first()?)
    }

    pub(super) fn set_stage(&mut self, id: MessageId, stage: Stage) {
        if let Some(message) = self.get(id).filter(|message| message.stage != stage) {
            self.write(Message { stage, ..message.clone() });
        }
    }

    /// Notes that the text is going out. Sending it again at the same size writes nothing.
    pub(super) fn set_envelope_bytes(&mut self, id: MessageId, bytes: usize) {
        if let Some(message) = self.get(id).filter(|old| old.envelope_bytes != Some(bytes)) {
            self.write(Message { envelope_bytes: Some(bytes), ..message.clone() });
        }
    }

    pub(super) fn text_of(record: &[u8]) -> Option<&[u8]> {
        record.strip_prefix(&TEXT_RECORD)
    }

    /// After a start, ids continue from the clock. If the saved ids are ahead of it, the outbox may
    /// be a restored backup, so a random jump avoids the ids issued after that backup.
    fn next_id(&mut self, unix_ms: u64) -> MessageId {
        let saved = self.messages.last_key_value().map_or(0, |(&id, _)| id.into());
        let id = match self.last_id {
            Some(last) => last + 1,
            None if unix_ms > saved => unix_ms,
            None => saved + 1 + u64::from(u32::from_ne_bytes(random()) >> 8),
        };
        self.last_id = Some(id);
        id.try_into().expect("48 bits of milliseconds last until the year 10889")
    }

    fn write(&mut self, message: Message) {
        message.push_to(&mut self.unsaved);
        self.apply(message);
    }

    fn apply(&mut self, message: Message) {
        let before = self.get(message.id).map(|before| before.stage);
        match (before.is_some_and(Stage::needs_text), message.stage.needs_text()) {
            (false, true) => self.hold_text(&message),
            (true, false) => self.release_text(&message),
            _ => {}
        }
        let (id, finished) = (message.id, message.stage.is_finished());
        let queue = self.queues.entry(message.to.clone()).or_default();
        if !finished {
            queue.insert(id);
        } else {
            queue.remove(&id);
        }
        if queue.is_empty() {
            self.queues.remove(&message.to);
        }
        self.messages.insert(id, message);
        if finished && !before.is_some_and(Stage::is_finished) {
            self.history.push_back(id);
            if self.history.len() > HISTORY_MESSAGES {
                self.history.pop_front().and_then(|oldest| self.messages.remove(&oldest));
            }
        }
    }

    fn hold_text(&mut self, message: &Message) {
        let references = self.texts.entry(message.text_offset).or_default();
        *references += 1;
        if *references == 1 {
            self.text_bytes += message.text_bytes;
        }
    }

    fn release_text(&mut self, message: &Message) {
        let references = self.texts.entry(message.text_offset).or_insert(1);
        *references -= 1;
        if *references == 0 {
            self.texts.remove(&message.text_offset);
            self.text_bytes -= message.text_bytes;
        }
    }
}

impl Default for Outbox {
    fn default() -> Self {
        Self {
            messages: BTreeMap::new(),
            queues: HashMap::new(),
            history: VecDeque::new(),
            texts: HashMap::new(),
            text_bytes: 0,
            last_id: None,
            unsaved: Batch::new(Offset::ZERO),
        }
    }
}

impl Saved for Outbox {
    const FOLDER: &str = "outbox";

    fn replay(&mut self, body: &[u8]) -> Option<()> {
        if !body.starts_with(&TEXT_RECORD) {
            self.apply(serde_json::from_slice(body.strip_prefix(&MESSAGE_RECORD)?).ok()?);
        }
        Some(())
    }

    fn unsaved(&mut self) -> &mut Batch {
        &mut self.unsaved
    }

    fn write_snapshot(&mut self) -> Pins {
        for id in self.history.iter().chain(self.queues.values().flatten()) {
            self.messages[id].push_to(&mut self.unsaved);
        }
        let mut pins = Pins::default();
        self.texts.keys().for_each(|&offset| pins.keep(TEXTS, Offset::new(offset)));
        pins
    }

    fn live_bytes(&self) -> usize {
        self.messages.len() * MESSAGE_RECORD_BYTES + self.text_bytes
    }
}

impl Message {
    pub(super) fn text_offset(&self) -> Offset {
        Offset::new(self.text_offset)
    }

    fn push_to(&self, batch: &mut Batch) {
        batch.push(&[], |body| {
            body.extend(MESSAGE_RECORD);
            serde_json::to_writer(body, self).expect("a message is plain data");
        });
    }
}

impl Stage {
    pub(super) fn needs_text(self) -> bool {
        matches!(self, Self::Queued | Self::Tampered)
    }

    fn is_finished(self) -> bool {
        matches!(self, Self::Cancelled | Self::Delivered)
    }
}

#[cfg(test)]
mod tests;
