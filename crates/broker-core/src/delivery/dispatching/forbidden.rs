//! The dead letters of MQTT 3 publishes that an ACL forbade.
//!
//! MQTT 3 cannot refuse a message, so these have been acknowledged, and the cause may be a mistyped
//! rule. They are kept for replay once the rule is fixed. Past `max_forbidden_bytes` the user with
//! the most loses their oldest, so a flood leaves every other user an equal share.
//!
//! Letters leave from the middle of this list, so each is listed in memory and pinned by itself.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use mqtt_codec::TopicBuf;
use segment_store::{Offset, Pins, QueueId};

use crate::context::Context;
use crate::ids::private_queue;
use crate::log::{ForbiddenChange, ForbiddenLetter, Journal, ListedLetter, Record, StoredLetter};
use crate::message::{Message, Sender};

/// The owner name under which forbidden publishes are listed. No dispatcher or bridge can have it.
pub const FORBIDDEN: &str = "$forbidden";

/// Each letter counts as at least this size, which bounds the memory that the list takes.
const MIN_LETTER_BYTES: u64 = 1 << 10;
/// The list takes no more than this share of a small store.
const STORE_PERCENT: u64 = 2;

/// Why a forbidden publish cannot be kept, and so must not be acknowledged.
#[derive(Debug, Clone, Copy)]
pub(crate) enum NotKept {
    /// The publish is larger than the limit on the whole list.
    TooLarge,
    NoRoom,
}

/// A user name, or `None` for all anonymous clients.
type User = Option<Arc<str>>;

#[derive(Debug, Default)]
pub(crate) struct Forbidden {
    letters: BTreeMap<Offset, (User, u64)>,
    by_user: BTreeMap<User, Share>,
    /// The total bytes of each user's letters, in ascending order.
    by_size: BTreeSet<(u64, User)>,
    total_bytes: u64,
    /// For each retained message that a replay set: its offset and its letter's offset, by topic.
    pub(crate) replayed_as_retained: HashMap<TopicBuf, (Offset, Offset)>,
}

#[derive(Debug, Default)]
struct Share {
    letters: BTreeSet<Offset>,
    bytes: u64,
}

pub(crate) fn queue() -> QueueId {
    private_queue("dead letters", FORBIDDEN)
}

fn weight(record_bytes: usize) -> u64 {
    MIN_LETTER_BYTES.max(record_bytes as u64)
}

impl Forbidden {
    /// Keeps a message that `sender` had no right to publish. If `max_forbidden_bytes` is zero, the
    /// message is only counted as dropped.
    pub(crate) fn keep(
        &mut self,
        cx: &mut Context,
        sender: Sender<'_>,
        message: &Message<'_>,
    ) -> Result<(), NotKept> {
        let Context { journal, capacity, settings, stats, clock, .. } = cx;
        let client_id = sender.client_id;
        let cause = match sender.named_user() {
            Some(user) => {
                format!("the ACL forbids the topic to user {user:?}, client {client_id:?}")
            }
            None => format!("the ACL forbids the topic to the anonymous client {client_id:?}"),
        };
        let record_bytes = message.len_bytes() + 2 * cause.len();
        let max_bytes =
            settings.max_forbidden_bytes.min(capacity.size_bytes() / 100 * STORE_PERCENT);
        let dropped = if settings.max_forbidden_bytes == 0 {
            1
        } else if weight(record_bytes) > max_bytes {
            return Err(NotKept::TooLarge);
        } else if !capacity.has_room(journal, record_bytes) {
            return Err(NotKept::NoRoom);
        } else {
            if self.letters.is_empty() {
                tracing::warn!(
                    "keeping forbidden MQTT 3 publishes as dead letters; if the ACL is wrong, fix it \
                     and run `admin dead-letters replay --forbidden`"
                );
            }
            let Message { topic, qos, retain, payload, .. } = *message;
            let (dispatcher, cause, unix_ms) = (FORBIDDEN, cause.as_str(), clock.unix_ms());
            let letter = StoredLetter { dispatcher, cause, attempts: 1, unix_ms, topic, payload };
            let change = ForbiddenChange::Letter(ForbiddenLetter { letter, sender, qos, retain });
            let offset = journal.append_to(&[queue()], &Record::Forbidden(change.clone()));
            self.apply(offset, &change);
            self.shrink_to(journal, max_bytes)
        };
        if dropped > 0 {
            let before = stats.drops.forbidden;
            stats.count_drops(|drops| &mut drops.forbidden, dropped);
            if before.checked_ilog2() != stats.drops.forbidden.checked_ilog2() {
                let dropped = stats.drops.forbidden;
                tracing::warn!(
                    dropped,
                    "dropping forbidden publishes that do not fit in max_forbidden_bytes"
                );
            }
            cx.note_state_shrunk();
        }
        Ok(())
    }

    pub(crate) fn has(&self, letter: Offset) -> bool {
        self.letters.contains_key(&letter)
    }

    pub(crate) fn count(&self) -> u64 {
        self.letters.len() as u64
    }

    pub(crate) fn last_id(&self) -> Option<u64> {
        self.letters.last_key_value().map(|(offset, _)| offset.get())
    }

    pub(crate) fn offsets(&self, range: Range<Offset>) -> impl Iterator<Item = Offset> {
        self.letters.range(range.start.min(range.end)..range.end).map(|(offset, _)| *offset)
    }

    /// Takes letters out of the list, and returns how many were in it.
    pub(crate) fn remove(
        &mut self,
        journal: &mut Journal,
        offsets: impl Iterator<Item = Offset>,
    ) -> usize {
        let removed = Vec::from_iter(offsets.filter(|offset| self.unlist(*offset)));
        let count = removed.len();
        if count > 0 {
            journal.append(&Record::Forbidden(ForbiddenChange::Removed(removed)));
        }
        count
    }

    pub(crate) fn apply(&mut self, offset: Offset, change: &ForbiddenChange<'_>) {
        match change {
            ForbiddenChange::Letter(ForbiddenLetter { letter, sender, .. }) => {
                let record_bytes =
                    letter.topic.as_str().len() + letter.payload.len() + 2 * letter.cause.len();
                let listed = ListedLetter { offset, bytes: weight(record_bytes) };
                self.list(sender.named_user().map(Arc::from), listed);
            }
            ForbiddenChange::Removed(offsets) => {
                offsets.iter().for_each(|offset| _ = self.unlist(*offset))
            }
            ForbiddenChange::Listed(user, letters) => {
                let user = user.map(Arc::from);
                letters.iter().for_each(|letter| self.list(user.clone(), *letter));
            }
        }
    }

    pub(crate) fn write_snapshot(&self, journal: &mut Journal, pins: &mut Pins) {
        let queue = queue();
        for (user, share) in &self.by_user {
            share.letters.iter().for_each(|offset| pins.keep(queue, *offset));
            let listed = |&offset| ListedLetter { offset, bytes: self.letters[&offset].1 };
            let letters = share.letters.iter().map(listed).collect();
            journal.append(&Record::Forbidden(ForbiddenChange::Listed(user.as_deref(), letters)));
        }
    }

    /// Drops the largest user's oldest letter until all fit `max_bytes`. Returns the count.
    fn shrink_to(&mut self, journal: &mut Journal, max_bytes: u64) -> u64 {
        let mut dropped = 0;
        while self.total_bytes > max_bytes
            && let Some((_, user)) = self.by_size.last()
        {
            let oldest = self.by_user[user].letters.first().copied();
            dropped += self.remove(journal, oldest.into_iter()) as u64;
        }
        dropped
    }

    fn list(&mut self, user: User, ListedLetter { offset, bytes }: ListedLetter) {
        if self.letters.insert(offset, (user.clone(), bytes)).is_some() {
            return;
        }
        let share = self.by_user.entry(user.clone()).or_default();
        self.by_size.remove(&(share.bytes, user.clone()));
        share.letters.insert(offset);
        share.bytes += bytes;
        self.by_size.insert((share.bytes, user));
        self.total_bytes += bytes;
    }

    /// Removes a letter in memory only, and returns whether it was listed.
    fn unlist(&mut self, offset: Offset) -> bool {
        let Some((user, bytes)) = self.letters.remove(&offset) else { return false };
        let share = self.by_user.get_mut(&user).expect("a listed letter is in its user's share");
        self.by_size.remove(&(share.bytes, user.clone()));
        share.letters.remove(&offset);
        share.bytes -= bytes;
        self.total_bytes -= bytes;
        if share.letters.is_empty() {
            self.by_user.remove(&user);
        } else {
            self.by_size.insert((share.bytes, user));
        }
        if self.letters.is_empty() {
            self.replayed_as_retained.clear();
        }
        true
    }
}
