//! Dead letters: messages that a consumer refused too often, or that a bridge cannot deliver.
//!
//! A letter is one record in several lists. Its dispatcher's list keeps it until it is replayed or
//! purged. The list of each dead-letter queue keeps it until that queue's handler has taken it. A
//! list is a range of the log, so letters cost no memory.
//!
//! A list is identified by a hash of its owner's name. The log also has the name of each
//! dead-letter queue that holds letters, so one that was removed from the settings can be found.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, SystemTime};

use mqtt_codec::Properties;
use segment_store::{Offset, Pins, QueueId};

use super::forbidden::{self, Forbidden};
use super::record;
use crate::ids::private_queue;
use crate::log::{
    BridgeChange, DispatchChange, ForbiddenChange, Journal, LetterList, MAX_PAGE_MESSAGES, Page,
    Persistence, PersistenceError, Query, Record, StoredLetter, StoredMessage,
};

/// The prefix of the stand-in name for a dead-letter queue whose name is not in the log, as in
/// format version 1. The list's id follows. No real name has a colon.
const UNNAMED: &str = "unnamed:";

/// The owner name under which messages that were skipped for sessions and shared groups are listed.
/// No dispatcher or bridge can have it.
pub const SKIPPED: &str = "$skipped";

/// A message that a consumer turned down too often.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The letter's id. Ids rise with time and are never reused.
    pub id: u64,
    /// The dispatcher that gave up on it, or the client id of the bridge that did.
    pub dispatcher: String,
    /// What the consumer last answered.
    pub cause: String,
    /// How many NACKs in a row the message got.
    pub attempts: u32,
    /// When the dispatcher gave up.
    pub time: SystemTime,
    /// The topic that the message was published or posted to.
    pub topic: String,
    /// The payload. For a post, the JSON text of its content.
    pub payload: Vec<u8>,
}

/// A list of dead letters, by its owner's name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Letters<'a> {
    /// The letters of a dispatcher, of a bridge by its client id, or of
    /// [`FORBIDDEN`](crate::dispatch::FORBIDDEN) or [`SKIPPED`], that have been neither replayed nor purged.
    Dispatcher(&'a str),
    /// The letters that a dead-letter queue has yet to pass to its handler.
    Queue(&'a str),
}

impl Letters<'_> {
    fn queue(self) -> QueueId {
        match self {
            Self::Dispatcher(name) => private_queue("dead letters", name),
            Self::Queue(name) => {
                let id = name.strip_prefix(UNNAMED).and_then(|id| u64::from_str_radix(id, 16).ok());
                id.map_or_else(|| private_queue("dead-letter queue", name), QueueId::new)
            }
        }
    }
}

/// A dead-letter queue that is running, or that still holds letters.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct LetterQueueStatus {
    /// The name, for [`Letters::Queue`]. If the log lacks it, `unnamed:` and a number.
    pub name: String,
    /// Whether a handler is taking its letters.
    pub is_running: bool,
    /// The letters that the queue has yet to pass to its handler.
    pub dead_letters: u64,
}

/// A dead letter and its message's properties, if they were kept.
pub(crate) type Letter<'a> = (StoredLetter<'a>, Properties<'a>);

/// A read of a list, from [`Queues::read_letters`](crate::dispatch::Queues::read_letters).
#[derive(Debug)]
pub struct LettersRead {
    queue: QueueId,
    range: Range<Offset>,
    limit: usize,
    removed: Vec<Offset>,
    /// The exact offsets to read. Only the list of forbidden publishes is read this way.
    listed: Option<Vec<Offset>>,
    is_to_end: bool,
}

/// A page of dead letters, oldest first. A page may be empty and yet not the last.
#[derive(Debug)]
pub struct LettersPage {
    read: LettersRead,
    pub(crate) page: Page,
}

impl LettersRead {
    /// A read of the first `limit` durable letters of `list` whose ids are in `ids`.
    pub(crate) fn of_forbidden(
        list: &Forbidden,
        ids: Range<u64>,
        limit: usize,
        durable: Offset,
    ) -> Self {
        let range = Offset::new(ids.start)..durable.min(Offset::new(ids.end));
        let (queue, limit) = (forbidden::queue(), limit.clamp(1, MAX_PAGE_MESSAGES));
        // One more than is read, to tell whether the page is the last.
        let listed = Some(list.offsets(range.clone()).take(limit + 1).collect());
        Self { queue, range, limit, removed: Vec::new(), listed, is_to_end: true }
    }

    /// Does the read, which may wait for the disk.
    pub fn run(self, persistence: &dyn Persistence) -> Result<LettersPage, PersistenceError> {
        let Some(listed) = &self.listed else {
            let (queues, range) = (vec![self.queue], self.range.clone());
            let page = Query::Scan { queues, range, limit: self.limit }.run(persistence)?;
            return Ok(LettersPage { page, read: self });
        };
        let wanted = listed.iter().take(self.limit).map(|offset| (self.queue, *offset));
        let mut page = Query::Each(wanted.collect()).run(persistence)?;
        let count = page.messages().len();
        page.scanned_to = listed.get(count).copied();
        Ok(LettersPage { page, read: self })
    }
}

impl LettersPage {
    /// The letters on this page, oldest first.
    pub fn letters(&self) -> impl Iterator<Item = DeadLetter> {
        self.stored().map(|(offset, (stored, _))| DeadLetter {
            id: offset.get(),
            dispatcher: stored.dispatcher.into(),
            cause: stored.cause.into(),
            attempts: stored.attempts,
            time: SystemTime::UNIX_EPOCH + Duration::from_millis(stored.unix_ms),
            topic: stored.topic.as_str().into(),
            payload: stored.payload.into(),
        })
    }

    /// The id to read on from, unless the page reached the end of what was asked for.
    pub fn next_id(&self) -> Option<u64> {
        (!self.read.is_to_end || self.end() < self.read.range.end).then(|| self.end().get())
    }

    pub(crate) fn is_of_forbidden(&self) -> bool {
        self.read.listed.is_some()
    }

    /// The whole message of the letter at `offset`, if its record has that.
    pub(crate) fn message_at(&self, offset: Offset) -> Option<StoredMessage<'_>> {
        match Record::decode(self.page.record_from(offset)?.body())? {
            Record::Dispatch(DispatchChange::DeadMessage(dead)) => Some(dead.stored),
            _ => None,
        }
    }

    fn end(&self) -> Offset {
        self.page.scanned_to.unwrap_or(self.read.range.end)
    }

    pub(crate) fn stored(&self) -> impl Iterator<Item = (Offset, Letter<'_>)> {
        let records = self.page.records();
        let kept = records.filter(|raw| self.read.removed.binary_search(&raw.offset()).is_err());
        kept.filter_map(|raw| match Record::decode(raw.body())? {
            Record::Dispatch(DispatchChange::DeadLetter(letter)) => {
                Some((raw.offset(), (letter, Properties::EMPTY)))
            }
            Record::Dispatch(DispatchChange::DeadMessage(dead)) => {
                Some((raw.offset(), (dead.letter(), dead.stored.message.properties)))
            }
            Record::Bridge(BridgeChange::DeadLetter(letter, properties)) => {
                Some((raw.offset(), (letter, properties)))
            }
            Record::Skipped(skipped) => Some((raw.offset(), (skipped.letter, skipped.properties))),
            Record::Forbidden(ForbiddenChange::Letter(forbidden)) => {
                Some((raw.offset(), (forbidden.letter, Properties::EMPTY)))
            }
            _ => None,
        })
    }
}

#[derive(Debug, Default)]
pub(crate) struct DeadLetters {
    /// Every list that has letters.
    lists: BTreeMap<QueueId, LetterList>,
    /// The names recorded in the log for the lists that belong to dead-letter queues.
    queue_names: BTreeMap<QueueId, String>,
    /// The dead-letter queues that have a handler in this run.
    running_queues: BTreeMap<QueueId, String>,
}

impl DeadLetters {
    pub(crate) fn count(&self, letters: Letters<'_>) -> u64 {
        self.lists.get(&letters.queue()).map_or(0, |list| list.count)
    }

    pub(crate) fn last_id(&self, letters: Letters<'_>) -> Option<u64> {
        self.lists.get(&letters.queue())?.range.end.get().checked_sub(1)
    }

    pub(crate) fn register_queue(&mut self, journal: &mut Journal, name: &str) {
        self.running_queues.insert(Letters::Queue(name).queue(), name.into());
        if self.count(Letters::Queue(name)) > 0 {
            self.record_queue_name(journal, name);
        }
    }

    pub(crate) fn unregister_queue(&mut self, name: &str) {
        self.running_queues.remove(&Letters::Queue(name).queue());
    }

    /// The dead-letter queues, sorted by name. Every list that none of `owners` owns is a queue.
    pub(crate) fn queues(&self, owners: &[String]) -> Vec<LetterQueueStatus> {
        let mut ids = BTreeSet::from_iter(self.lists.keys().chain(self.running_queues.keys()));
        for owner in owners {
            ids.remove(&Letters::Dispatcher(owner).queue());
        }
        let describe = |id: &QueueId| {
            let name = self.running_queues.get(id).or_else(|| self.queue_names.get(id));
            let name = name.cloned().unwrap_or_else(|| format!("{UNNAMED}{id}"));
            LetterQueueStatus {
                is_running: self.running_queues.contains_key(id),
                dead_letters: self.count(Letters::Queue(&name)),
                name,
            }
        };
        let mut queues = Vec::from_iter(ids.into_iter().map(describe));
        queues.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        queues
    }

    /// Remembers a dead-letter queue's name, and returns whether it is new.
    pub(crate) fn apply_queue_name(&mut self, name: &str) -> bool {
        self.queue_names.insert(Letters::Queue(name).queue(), name.into()).is_none()
    }

    fn record_queue_name(&mut self, journal: &mut Journal, name: &str) {
        if self.apply_queue_name(name) {
            journal.append(&Record::DeadLetterQueue(name));
        }
    }

    /// Appends a letter to the list of its `owner`, and to each `attached` dead-letter queue.
    pub(crate) fn append(
        &mut self,
        journal: &mut Journal,
        owner: &str,
        attached: &[String],
        letter: &Record<'_>,
    ) {
        attached.iter().for_each(|name| self.record_queue_name(journal, name));
        let lists = attached.iter().map(|name| Letters::Queue(name));
        let queues = lists.chain([Letters::Dispatcher(owner)]).map(Letters::queue);
        let queues = Vec::from_iter(BTreeSet::from_iter(queues));
        let offset = journal.append_to(&queues, letter);
        self.add(queues.into_iter(), offset);
    }

    pub(crate) fn add(&mut self, queues: impl Iterator<Item = QueueId>, offset: Offset) {
        for queue in queues {
            let empty = LetterList { range: offset..offset, count: 0, removed: BTreeSet::new() };
            let list = self.lists.entry(queue).or_insert(empty);
            (list.range.end, list.count) = (offset.next(), list.count + 1);
        }
    }

    pub(crate) fn read(
        &self,
        letters: Letters<'_>,
        ids: Range<u64>,
        limit: usize,
        durable: Offset,
    ) -> LettersRead {
        let (queue, limit) = (letters.queue(), limit.clamp(1, MAX_PAGE_MESSAGES));
        let list = self.lists.get(&queue);
        let Range { start, end } = list.map_or(durable..durable, |list| list.range.clone());
        let end = end.min(durable).min(Offset::new(ids.end));
        let start = start.max(Offset::new(ids.start)).min(end);
        let removed = list.into_iter().flat_map(|list| list.removed.range(start..end));
        let mut removed: Vec<_> = removed.copied().take(MAX_PAGE_MESSAGES + 1).collect();
        // Only a page's worth of removed offsets is copied, so the read must stop there too.
        let cut = removed.split_off(removed.len().min(MAX_PAGE_MESSAGES)).pop();
        let range = start..cut.unwrap_or(end);
        LettersRead { queue, range, limit, removed, listed: None, is_to_end: cut.is_none() }
    }

    /// Takes a page's letters out of its list, and returns those that were still in it.
    pub(crate) fn remove<'a>(
        &mut self,
        journal: &mut Journal,
        page: &'a LettersPage,
    ) -> Vec<(Offset, Letter<'a>)> {
        let queue = page.read.queue;
        let Some(list) = self.lists.get(&queue) else { return Vec::new() };
        let letters = Vec::from_iter(page.stored().filter(|(at, _)| list.has(*at)));
        let mut removed = BTreeSet::from_iter(letters.iter().map(|(at, _)| *at));
        let mut range = list.range.clone();
        if page.read.range.start <= range.start {
            range.start = range.start.max(page.end());
            removed.clear();
        }
        // `count` includes damaged letters, which are never read, so an empty range overrides it.
        let count =
            if range.is_empty() { 0 } else { list.count.saturating_sub(letters.len() as u64) };
        if (&range, count) != (&list.range, list.count) {
            let rest = LetterList { range, count, removed };
            record(journal, DispatchChange::Letters(queue, rest.clone()));
            self.apply(queue, rest);
        }
        letters
    }

    /// Removes letters replayed from a dead-letter queue from their owners' lists too, so that they
    /// cannot be replayed a second time from there.
    pub(crate) fn remove_from_owners(
        &mut self,
        journal: &mut Journal,
        letters: &[(Offset, Letter<'_>)],
    ) {
        let mut by_owner = BTreeMap::<QueueId, BTreeSet<Offset>>::new();
        for &(offset, (letter, _)) in letters {
            let queue = Letters::Dispatcher(letter.dispatcher).queue();
            if self.lists.get(&queue).is_some_and(|list| list.has(offset)) {
                by_owner.entry(queue).or_default().insert(offset);
            }
        }
        for (queue, removed) in by_owner {
            let list = &self.lists[&queue];
            let count = list.count.saturating_sub(removed.len() as u64);
            let rest = LetterList { range: list.range.clone(), count, removed };
            record(journal, DispatchChange::Letters(queue, rest.clone()));
            self.apply(queue, rest);
        }
    }

    pub(crate) fn apply(&mut self, queue: QueueId, mut list: LetterList) {
        if let Some(mut old) = self.lists.remove(&queue) {
            let added =
                std::mem::replace(&mut list.removed, old.removed.split_off(&list.range.start));
            list.removed.extend(added);
        }
        if list.count > 0 {
            self.lists.insert(queue, list);
        } else {
            self.queue_names.remove(&queue);
        }
    }

    pub(crate) fn write_snapshot(&self, journal: &mut Journal, pins: &mut Pins) {
        for (&queue, list) in &self.lists {
            if let Some(name) = self.queue_names.get(&queue) {
                journal.append(&Record::DeadLetterQueue(name));
            }
            pins.keep_from(queue, list.range.start);
            record(journal, DispatchChange::Letters(queue, list.clone()));
        }
    }
}
