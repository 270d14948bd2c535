//! The dead letters of MQTT 3 publishes that an ACL forbade.
//!
//! MQTT 3 cannot refuse a message, so these have been acknowledged, and the cause may be a mistyped
//! rule. They are kept, within `max_forbidden_bytes`, to be replayed once it is mended. Past that the
//! user who has the most loses the oldest, so no user's flood pushes out another's letters.
//!
//! Letters leave from the middle of this list, so each is listed in memory and pinned by itself.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use mqtt_codec::{QoS, TopicBuf};
use segment_store::{Offset, Pins, QueueId};

use super::{LettersPage, QueueError, StoredLetter, private_queue};
use crate::access::Owner;
use crate::journal::Journal;
use crate::message::{Message, Sender};
use crate::protocol::{self, Scratch};
use crate::record::Record;
use crate::session::SessionId;
use crate::state::State;

/// The name that these letters are listed under, which no dispatcher or bridge can have.
pub const FORBIDDEN: &str = "$forbidden";

/// A letter counts as this at least, which bounds the memory that the list takes.
const MIN_LETTER_BYTES: u64 = 1 << 10;
/// The list takes no more than this share of a small store.
const STORE_PERCENT: u64 = 2;

/// What this list writes to the log.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum ForbiddenChange<'a> {
    Letter(ForbiddenLetter<'a>),
    Removed(Vec<Offset>),
    /// Only in a snapshot: the letters of one user, or of anonymous clients.
    Listed(Option<&'a str>, Vec<ListedLetter>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct ForbiddenLetter<'a> {
    pub(crate) letter: StoredLetter<'a>,
    pub(crate) sender: Sender<'a>,
    pub(crate) qos: QoS,
    pub(crate) retain: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct ListedLetter {
    pub(crate) offset: Offset,
    pub(crate) bytes: u64,
}

/// None for anonymous clients.
type User = Option<Arc<str>>;

#[derive(Debug, Default)]
pub(super) struct Forbidden {
    letters: BTreeMap<Offset, (User, u64)>,
    by_user: BTreeMap<User, Share>,
    /// The bytes of each user's letters, the most last.
    by_size: BTreeSet<(u64, User)>,
    total_bytes: u64,
    /// For each topic that a replay has retained a message on: that message, and the letter's offset.
    replayed_as_retained: HashMap<TopicBuf, (Offset, Offset)>,
}

#[derive(Debug, Default)]
struct Share {
    letters: BTreeSet<Offset>,
    bytes: u64,
}

pub(super) fn queue() -> QueueId {
    private_queue("dead letters", FORBIDDEN)
}

/// Keeps a message that the client of `session` had no right to publish. Returns false, having done
/// nothing, if the store has no room for it.
pub(crate) fn keep_forbidden(state: &mut State, session: SessionId, message: &Message<'_>) -> bool {
    let State { dispatching, journal, capacity, sessions, settings, stats, clock, .. } = state;
    let (list, sender) = (&mut dispatching.forbidden, sessions[session].sender());
    let cause = match sender.user {
        Some(user) => {
            format!("the ACL forbids the topic to user {user:?}, client {:?}", sender.client_id)
        }
        None => format!("the ACL forbids the topic to the anonymous client {:?}", sender.client_id),
    };
    let record_bytes = message.len_bytes() + 2 * cause.len();
    let bytes = weight(record_bytes);
    let max_bytes = settings.max_forbidden_bytes.min(capacity.size_bytes() / 100 * STORE_PERCENT);
    let mut dropped = 1;
    if bytes <= max_bytes {
        if !capacity.has_room(journal, record_bytes) {
            return false;
        }
        let Message { topic, qos, retain, payload, .. } = *message;
        let unix_ms = clock.unix_ms();
        let letter = StoredLetter {
            dispatcher: FORBIDDEN,
            cause: &cause,
            attempts: 1,
            unix_ms,
            topic,
            payload,
        };
        let change = ForbiddenChange::Letter(ForbiddenLetter { letter, sender, qos, retain });
        let offset = journal.append_to(&[queue()], &Record::Forbidden(change.clone()));
        list.apply(offset, &change);
        dropped = list.shrink_to(journal, max_bytes);
    }
    let before = stats.drops.forbidden;
    stats.count_drops(|drops| &mut drops.forbidden, dropped);
    if dropped > 0 && before.checked_ilog2() != stats.drops.forbidden.checked_ilog2() {
        let dropped = stats.drops.forbidden;
        tracing::warn!(
            dropped,
            "dropping forbidden publishes that do not fit in max_forbidden_bytes"
        );
    }
    if dropped > 0 {
        state.note_state_shrunk();
    }
    true
}

/// Publishes the letters of `page` whose senders now have the right to, and takes them out of the
/// list. The others stay. Returns how many were published.
pub(super) fn replay(
    state: &mut State,
    scratch: &mut Scratch,
    page: &LettersPage,
) -> Result<usize, QueueError> {
    let mut count = 0;
    for raw in page.page.records() {
        let offset = raw.offset();
        let Some(Record::Forbidden(ForbiddenChange::Letter(found))) = Record::decode(raw.body())
        else {
            continue;
        };
        let ForbiddenLetter { letter: StoredLetter { topic, payload, .. }, sender, qos, retain } =
            found;
        let owner = sender.user.map_or(Owner::Anybody, |user| Owner::User(user.into()));
        if !state.dispatching.forbidden.letters.contains_key(&offset)
            || !state.rules.rights(&owner, sender.client_id).may_publish(topic)
        {
            continue;
        }
        // It must not replace a value that was published after it.
        let current = state.retained.get(topic, state.clock.now()).map(|current| current.offset);
        let published_at =
            match state.dispatching.forbidden.replayed_as_retained.get(topic.as_str()) {
                Some(&(replayed, letter)) if Some(replayed) == current => Some(letter),
                _ => current,
            };
        let retain = retain && published_at < Some(offset);
        let message = Message { qos, retain, ..Message::plain(topic, payload) };
        protocol::replay(state, scratch, message, sender).map_err(|_| QueueError::Full)?;
        let State { dispatching, journal, retained, clock, .. } = state;
        if let Some(replayed) = retained.get(topic, clock.now()).filter(|_| retain) {
            dispatching
                .forbidden
                .replayed_as_retained
                .insert(topic.to_buf(), (replayed.offset, offset));
        }
        count += dispatching.forbidden.remove(journal, [offset].into_iter());
        state.note_released(offset);
    }
    Ok(count)
}

fn weight(record_bytes: usize) -> u64 {
    MIN_LETTER_BYTES.max(record_bytes as u64)
}

impl Forbidden {
    pub(super) fn count(&self) -> u64 {
        self.letters.len() as u64
    }

    pub(super) fn last_id(&self) -> Option<u64> {
        self.letters.last_key_value().map(|(offset, _)| offset.get())
    }

    pub(super) fn offsets(&self, range: Range<Offset>) -> impl Iterator<Item = Offset> {
        self.letters.range(range.start.min(range.end)..range.end).map(|(offset, _)| *offset)
    }

    /// Takes letters out of the list, and returns how many were in it.
    pub(super) fn remove(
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

    /// Applies the record at `offset`.
    pub(super) fn apply(&mut self, offset: Offset, change: &ForbiddenChange<'_>) {
        match change {
            ForbiddenChange::Letter(ForbiddenLetter { letter, sender, .. }) => {
                let record_bytes =
                    letter.topic.as_str().len() + letter.payload.len() + 2 * letter.cause.len();
                self.list(
                    sender.user.map(Arc::from),
                    ListedLetter { offset, bytes: weight(record_bytes) },
                );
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

    pub(super) fn restate(&self, journal: &mut Journal, pins: &mut Pins) {
        let queue = queue();
        for (user, share) in &self.by_user {
            share.letters.iter().for_each(|offset| pins.keep(queue, *offset));
            let letters = share
                .letters
                .iter()
                .map(|&offset| ListedLetter { offset, bytes: self.letters[&offset].1 });
            journal.append(&Record::Forbidden(ForbiddenChange::Listed(
                user.as_deref(),
                letters.collect(),
            )));
        }
    }

    /// Returns how many letters it has dropped.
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

    /// Returns whether the letter was listed.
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
