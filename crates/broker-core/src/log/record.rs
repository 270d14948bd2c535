//! What the broker writes to the log.
//!
//! A record is a tag and then its fields, in the order given here. Stored data must open in every
//! later release, so a tag keeps its number and its fields for good: a change takes a new tag.

pub(super) mod bridge;
pub(super) mod dispatch;
mod field;
pub(super) mod history;
pub(super) mod provenance;
pub(super) mod session;
pub(super) mod will;

#[cfg(test)]
mod tests;

use mqtt_codec::{PacketId, Topic};
use segment_store::{Offset, QueueId};

use self::bridge::{BridgeChange, Markers, Prefixes, RemoteSession, StoredSite, Token, Usage};
use self::dispatch::{
    Checkpoint, DeadMessage, Definition, DispatchChange, ForbiddenChange, ForbiddenLetter,
    ImportMark, LetterList, ListedLetter, Period, Retention, StoredLetter, TopicProgress,
};
use self::field::{Field, tagged, untagged};
use self::history::{
    Detour, Replay, SkippedFor, SkippedLetter, Slice, StoredHistory, StoredReader,
};
use self::provenance::{Commit, Epoch, Provenance, ProvenanceChange};
use self::session::{
    Delivery, GroupProgress, LatestMessage, Presence, Progress, SessionChange, Source, Stage,
};
use self::will::{Will, WillChange};
use crate::access::{Owner, Scope};
use crate::ids::{DispatcherId, SessionNumber};
use crate::message::{DeliveryOptions, Message, Sender};
use crate::subscription::{Feed, Purpose, RetainedCursor, Subscription};
use crate::time::{ClockNote, Era, Mark, Timestamp};

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Record<'a> {
    Message(StoredMessage<'a>),
    /// A session began. It is written again in each snapshot, and when the session's owner changes.
    SessionOpened(SessionNumber, &'a str, Owner),
    SessionEnded(SessionNumber),
    Session(SessionNumber, SessionChange),
    /// Only in a snapshot. Otherwise the message's own record says that it is retained.
    Retained(Topic<'a>, RetainedMessage),
    /// A change to a will in format version 1, where a client id had at most one will.
    WillByClientId(&'a str, WillChange),
    Group(GroupProgress),
    /// A shared group gave a QoS 2 message to one member's session, and will not offer it again.
    GroupHandover(QueueId, Offset),
    GroupEnded(QueueId),
    Clock(ClockNote),
    Dispatch(DispatchChange<'a>),
    /// When parts of the log were written: one new mark, or in a snapshot all marks.
    Marks(Vec<Mark>),
    Bridge(BridgeChange<'a>),
    /// A change to the will of this client id and owner.
    Will(&'a str, Owner, WillChange),
    Forbidden(ForbiddenChange<'a>),
    /// No stored topic or property has a disallowed character, so recovery skips the text scan.
    TextChecked,
    /// The name of a dead-letter queue that holds letters. It is forgotten once empty.
    DeadLetterQueue(&'a str),
    /// All histories. Between two of these, each message's record says which ones it entered.
    Histories(Vec<StoredHistory>),
    Calendar(Vec<Era>),
    /// It follows each record of its reader's progress, which clears it.
    Detour(StoredReader, Detour),
    Skipped(SkippedLetter<'a>),
    Provenance(DispatcherId, ProvenanceChange),
}

/// A message record. Its queues are, in order: that of every filter it matched, the retained queue
/// if it is retained, those of its histories with their queue for its topic, and its topic queue.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct StoredMessage<'a> {
    pub(crate) origin: Origin<'a>,
    /// When the message came, if a history or a dispatcher takes it.
    pub(crate) time: Option<Timestamp>,
    /// The publisher, if a history, a dispatcher or a No Local subscription may need to know it.
    pub(crate) publisher: Option<Sender<'a>>,
    pub(crate) message: Message<'a>,
}

impl<'a> StoredMessage<'a> {
    /// A message with no publisher to remember, and no change of state.
    pub(crate) fn plain(message: Message<'a>) -> Self {
        Self { origin: Origin::Plain, time: None, publisher: None, message }
    }
}

/// Comes before a message's time. No [`Origin`] has this tag, so a message with no time omits both.
const TIME_TAG: u8 = 4;

impl<'a> Field<'a> for StoredMessage<'a> {
    #[inline]
    fn put(&self, out: &mut Vec<u8>) {
        if let Some(time) = self.time {
            out.push(TIME_TAG);
            time.put(out);
        }
        self.origin.put(out);
        self.publisher.put(out);
        self.message.put(out);
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        let mut time = None;
        if let Some(rest) = input.strip_prefix(&[TIME_TAG]) {
            *input = rest;
            time = Some(Field::take(input)?);
        }
        let (origin, publisher) = (Field::take(input)?, Field::take(input)?);
        Some(Self { origin, time, publisher, message: Field::take(input)? })
    }
}

/// A change of state that is stored in a message's record, and so is atomic with the message.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Origin<'a> {
    Plain,
    /// A persistent session published the message at QoS 2, and now holds this packet id.
    Receipt(SessionNumber, PacketId),
    /// Format version 1 only: the message was the will of this client id, which now has none.
    Will(&'a str),
    /// The message was posted at this time, from which its retention counts.
    Posted(Timestamp),
    /// Dispatchers made the message, each from the last one's output. The *path* has their ids.
    Republished(&'a [u8]),
}

/// The most dispatchers in a path. A message may be split at each, so this bounds what it becomes.
const MAX_HOPS: usize = 8;

impl<'a> Origin<'a> {
    pub(crate) fn path(self) -> &'a [u8] {
        if let Self::Republished(path) = self { path } else { &[] }
    }

    pub(crate) fn has_passed(self, dispatcher: DispatcherId) -> bool {
        self.path().as_chunks().0.contains(&dispatcher.0.get().to_le_bytes())
    }

    /// Returns `None` if the path is full.
    pub(crate) fn extend_path(path: &[u8], dispatcher: DispatcherId) -> Option<Vec<u8>> {
        let id = dispatcher.0.get().to_le_bytes();
        (path.len() < MAX_HOPS * id.len()).then(|| [path, &id].concat())
    }
}

/// Where a topic's retained message is in the log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct RetainedMessage {
    pub(crate) offset: Offset,
    pub(crate) expires_at: Option<Timestamp>,
}

impl RetainedMessage {
    pub(crate) fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|at| at <= now)
    }
}

impl<'a> Record<'a> {
    #[inline]
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        self.put(out);
    }

    /// Returns `None` for a body that this release cannot read.
    pub(crate) fn decode(mut body: &'a [u8]) -> Option<Self> {
        Self::take(&mut body).filter(|_| body.is_empty())
    }
}

tagged! {
    Record<'a> {
        1 => Message(message),
        2 => SessionOpened(number, client_id, owner),
        3 => SessionEnded(number),
        4 => Session(number, change),
        5 => Retained(topic, message),
        6 => WillByClientId(client_id, change),
        7 => Group(progress),
        8 => GroupHandover(queue, offset),
        9 => GroupEnded(queue),
        10 => Clock(note),
        11 => Dispatch(change),
        12 => Marks(marks),
        13 => Bridge(change),
        14 => Will(client_id, owner, change),
        15 => Forbidden(change),
        16 => TextChecked,
        17 => DeadLetterQueue(name),
        18 => Histories(histories),
        19 => Calendar(eras),
        20 => Detour(reader, detour),
        21 => Skipped(letter),
        26 => Provenance(dispatcher, change),
    }
    ProvenanceChange { 1 => Whole(provenance), 2 => Confirmed(commit), }
    StoredReader { 1 => Session(number), 2 => Group(queue), 3 => Dispatcher(id, queue), }
    SkippedFor<'a> { 1 => Session(client_id, owner), 2 => Group(filter), }
    Purpose { 0 => Plain, 1 => Bridge(raises_from), 2 => Replay(position), }
    Origin<'a> { 0 => Plain, 1 => Receipt(number, packet_id), 2 => Will(client_id), 3 => Posted(at), 5 => Republished(path), }
    SessionChange {
        1 => Presence(presence),
        2 => Subscribed(subscription),
        3 => Unsubscribed(queue),
        4 => Progress(progress),
        5 => Published(delivery),
        6 => Released(sequence),
        7 => Completed(sequence),
        8 => ReceiptHeld(packet_id),
        9 => ReceiptReleased(packet_id),
        10 => Narrowed(queue, feeds),
        20 => Latest(topic, message),
        21 => LatestTaken(topic),
    }
    Source {
        0 => Unstored,
        1 => Subscription(queue, offset),
        2 => Retained(offset),
        3 => Group(queue, offset),
        4 => Replayed(queue, offset),
    }
    Owner { 0 => Anybody, 1 => User(name), 2 => Program, 3 => Bridge, }
    Stage { 0 => ToResend, 1 => Published, 2 => Released, }
    WillChange { 0 => Cleared, 1 => Set(will), 2 => DueAt(due), }
    BridgeChange<'a> {
        1 => RemoteSession(name, remote),
        2 => DeadLetter(letter, properties),
        3 => Markers(name, markers),
        4 => Prefixes(name, prefixes),
        5 => Ceded(name, filters),
        6 => Usage(name, budgets),
        7 => Site(site),
    }
    ForbiddenChange<'a> { 1 => Letter(letter), 2 => Removed(offsets), 3 => Listed(user, letters), }
    DispatchChange<'a> {
        1 => Topic(progress),
        2 => TopicEnded(queue),
        3 => Dispatcher(definition),
        4 => DispatcherEnded(id),
        5 => DeadLetter(letter),
        6 => Letters(queue, list),
        7 => Retention(retention),
        8 => Imported(topic, mark),
        9 => Rewinding(id, replay),
        10 => DeadMessage(dead),
    }
}

untagged! {
    Message<'a> { qos, retain, expires_at, topic, properties, payload }
    Presence { expiry_secs, closed_at }
    Subscription { filter, options, id, purpose, span, retained }
    Feed { queue, scope, span }
    Scope { filter, except }
    RetainedCursor { as_of, after }
    Progress { checkpoint, qos2_end, next_sequence, deliveries }
    Delivery { sequence, stage, source, options }
    DeliveryOptions { qos, retain, subscription_ids }
    RetainedMessage { offset, expires_at }
    Will { owner, qos, retain, delay_secs, expiry_secs, topic, properties, payload }
    GroupProgress { filter, checkpoint, unsettled, handed_over }
    Mark { offset, at }
    ClockNote { now, wall_ahead_ms }
    TopicProgress { queue, name, start, end, posted_end, checkpoints }
    Checkpoint { dispatcher, offset }
    Definition { id, name, seed, patterns, filters }
    StoredLetter<'a> { dispatcher, cause, attempts, unix_ms, topic, payload }
    DeadMessage<'a> { dispatcher, cause, attempts, unix_ms, stored }
    ForbiddenLetter<'a> { sender, qos, retain, letter }
    ListedLetter { offset, bytes }
    LetterList { range, count, removed }
    Retention { horizon, periods }
    Period { ends_at, end, posts, bytes }
    RemoteSession { url, client_id, has_own_ids, filters }
    Markers { tokens, generation, probes }
    Token { value, reads_left, is_placed }
    Prefixes { local, remote }
    Usage { link, period_end_secs, bytes }
    StoredSite { client_id, owner, lane, unix_ms, report }
    LatestMessage { source, options, bytes }
    ImportMark { position, fingerprint }
    Provenance { id, epochs, unnamed_from, rewinds, resent_below, commits }
    Epoch { start, id }
    Commit { writer, number, messages, lowest }
    Era { from, ahead_ms }
    StoredHistory { queue, filters, former_filters, keep_ms, max_bytes, start, whole_from, slices }
    Slice { first_at, last_at, end, messages, bytes }
    Replay { subscription, range, since, reported_below }
    Detour { skipped, replays, replayed, rewound_below }
    SkippedLetter<'a> { reader, properties, letter }
}
