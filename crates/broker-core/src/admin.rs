//! Administration: listing clients, sessions, backlogs and retained messages, removing them, and
//! querying the histories.
//!
//! Start from [`Broker::admin`](crate::Broker::admin), which returns an [`Admin`].
//!
//! Most calls hold the broker only briefly, however large it is. Lists come as a [`Listing`], a
//! page at a time, and backlogs are counted in the background: about once a second, for two minutes
//! after any call that returns a [`Backlog`].

mod backlog;
mod client;
mod detour;
mod dispatched;
mod events;
mod history;
mod message;
mod retained;
mod retained_scan;
mod rewind_count;
mod topics;
mod trace;
mod waiting;

use std::fmt;
use std::sync::Arc;

use mqtt_codec::Topic;

pub use self::backlog::{Backlog, Backlogs, Group, Loss};
pub use self::client::{Client, Session, SessionName, Subscription};
pub use self::history::{HistoryPage, HistoryQuery, HistoryRead, HistoryStatus};
pub use self::message::Message;
pub use self::retained::{RetainedMessage, RetainedRead, Topics};
pub use self::retained_scan::RetainedScan;
pub use self::rewind_count::RewindCount;
pub use self::topics::{
    Branch, LastMessage, StoredTopics, StoredTopicsRead, TopicLevel, TopicSearch, TopicStatus,
    TopicTotals,
};
pub use self::trace::{TraceCursor, TraceError, TraceLine, TracePage};
pub use self::waiting::{BacklogOf, BacklogRead, Waiting};
use crate::accounting::Accounting;
pub use crate::connection::TraceKind;
pub use crate::delivery::ReaderName;
use crate::dispatch::Receipt;
pub use crate::event::ClientEvent;
pub use crate::history::Coverage;
use crate::ids::{ReaderId, SessionId};
use crate::mqtt::{self, Cause, State};

const MAX_ITEMS: usize = 256;
/// The most entries that are looked at for one page, whether or not they are on it.
const MAX_LOOKED_AT: usize = 2048;

/// A broker's clients, sessions, backlogs and retained messages, from
/// [`Broker::admin`](crate::Broker::admin).
///
/// A change takes effect at once. Report it as done only once its [`Receipt`] is durable.
pub struct Admin<'a> {
    pub(crate) state: &'a mut State,
    pub(crate) accounting: &'a mut Accounting,
}

/// One page of a list, of 256 items at most. It may be short or empty, and yet not the last.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing<T, C> {
    /// The items on this page.
    pub items: Vec<T>,
    /// The cursor for the next page, unless this is the last. A numeric cursor starts at zero.
    pub next: Option<C>,
}

/// The store, as it was last measured.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Storage {
    /// The bytes that the store takes.
    pub used_bytes: u64,
    /// The bytes that are still free for messages.
    pub room_bytes: u64,
    /// The share in use, or 100 while the store is full. The broker warns from 80.
    pub used_percent: u8,
    /// Whether any messages are being refused for lack of space.
    pub is_full: bool,
    /// How many backlogs are so large that messages which would add to them are refused.
    pub oversized_backlogs: u64,
}

impl Admin<'_> {
    /// The connected clients whose ids start with `prefix`. A client that stays connected
    /// throughout the listing appears exactly once.
    pub fn clients(&self, prefix: &str, cursor: u64, limit: usize) -> Listing<Client, u64> {
        let connections = &self.state.connections;
        list(cursor, connections.slot_count(), limit, |index| {
            Client::new(self.state, connections.at(index)?, prefix)
        })
    }

    /// The user of each session that has `client_id`.
    pub fn users_of(&self, client_id: &str) -> Vec<Option<Arc<str>>> {
        let sessions = self.state.sessions.with_client_id(client_id);
        sessions.map(|id| self.state.sessions[id].user().map(Arc::from)).collect()
    }

    /// The client of this session, if it is connected.
    pub fn client<'n>(&self, name: impl Into<SessionName<'n>>) -> Option<Client> {
        let connection = self.state.sessions[name.into().find(&self.state.sessions)?].connection?;
        Client::new(self.state, &self.state.connections[connection], "")
    }

    /// The sessions, connected or not, whose client ids start with `prefix`. A session that exists
    /// throughout the listing appears exactly once.
    pub fn sessions(&mut self, prefix: &str, cursor: u64, limit: usize) -> Listing<Session, u64> {
        self.are_backlogs_current();
        list(cursor, self.state.sessions.slot_count(), limit, |index| {
            let id = self.state.sessions.id_at(index)?;
            self.state.sessions[id].client_id.starts_with(prefix).then(|| self.session_at(id))
        })
    }

    /// The session of this name.
    pub fn session<'n>(&mut self, name: impl Into<SessionName<'n>>) -> Option<Session> {
        self.are_backlogs_current();
        name.into().find(&self.state.sessions).map(|id| self.session_at(id))
    }

    /// A page of a session's subscriptions, or `None` if there is no such session. An UNSUBSCRIBE
    /// between two pages may move another subscription to a page that was already read.
    pub fn subscriptions<'n>(
        &self,
        name: impl Into<SessionName<'n>>,
        cursor: u64,
        limit: usize,
    ) -> Option<Listing<Subscription, u64>> {
        let session = &self.state.sessions[name.into().find(&self.state.sessions)?];
        let (all, replays) = (session.subscriptions(), session.reader.replays());
        let describe = |stored| Subscription::new(stored, replays);
        Some(list(cursor, all.len(), limit, |index| all.at(index).map(describe)))
    }

    /// How many messages [`drop_checkpoints`](crate::dispatch::Queues::drop_checkpoints) would drop
    /// from the dispatcher's suspended topics. Takes time linear in the number of topics.
    pub fn suspended_messages(&mut self, name: &str) -> u64 {
        self.are_backlogs_current();
        let Some(id) = self.state.dispatching.find_dispatcher(name) else { return 0 };
        let queues = self.state.dispatching.suspended_queues(id).into_iter();
        let mut readers = self.state.readers();
        queues.map(|queue| readers.backlog_stats(ReaderId::Dispatcher(id, queue)).messages).sum()
    }

    /// Keeps backlog accounting running for two more minutes. Returns false until its first pass
    /// has finished: until then, sizes are missing or stale.
    pub fn are_backlogs_current(&mut self) -> bool {
        self.accounting.watch(self.state.cx.clock.now())
    }

    /// As [`are_backlogs_current`](Self::are_backlogs_current), and also false until the sizes
    /// include every message that `receipt` covers.
    pub fn are_backlogs_counted_to(&mut self, receipt: Receipt) -> bool {
        self.are_backlogs_current() && self.accounting.has_counted(receipt.0)
    }

    /// The store's space as last measured, or `None` for a store without bounds.
    pub fn storage(&self) -> Option<Storage> {
        let capacity = &self.state.cx.capacity;
        capacity.space().map(|space| Storage {
            used_bytes: space.used_bytes,
            room_bytes: space.room_bytes,
            used_percent: capacity.used_percent().try_into().unwrap_or(100),
            is_full: capacity.is_refusing(),
            oversized_backlogs: capacity.oversized_count() as u64,
        })
    }

    /// Closes a client's connection, triggering its will. Returns `None` if it is offline.
    pub fn disconnect<'n>(&mut self, name: impl Into<SessionName<'n>>) -> Option<Receipt> {
        let connection = self.state.sessions[name.into().find(&self.state.sessions)?].connection?;
        mqtt::close(self.state, connection, Cause::Administrator);
        mqtt::publish_events(self.state, &mut Default::default());
        Some(Receipt::new(&mut self.state.cx))
    }

    /// Ends a session, drops its backlog and disconnects its client. Returns `None` if there is no
    /// such session.
    pub fn drop_session<'n>(&mut self, name: impl Into<SessionName<'n>>) -> Option<Receipt> {
        let session = &self.state.sessions[name.into().find(&self.state.sessions)?];
        let (client, connection) = (session.key(), session.connection);
        let (client_id, user) = (&client.client_id, client.owner.user().map(tracing::field::debug));
        tracing::warn!(?client_id, user, "an administrator is dropping a session, and its backlog");
        connection.into_iter().for_each(|id| mqtt::close(self.state, id, Cause::Administrator));
        // A clean session has already ended with its connection.
        if let Some(id) = self.state.sessions.find(&client) {
            mqtt::end_session(self.state, id);
        }
        mqtt::publish_events(self.state, &mut Default::default());
        Some(Receipt::new(&mut self.state.cx))
    }

    /// Deletes a topic's retained message, even in a full store. Subscribers are sent nothing.
    /// Returns `None` if the topic has no retained message.
    pub fn delete_retained(&mut self, topic: Topic<'_>) -> Option<Receipt> {
        let State { cx, retained, .. } = &mut *self.state;
        let old = retained.get(topic, cx.clock.now())?;
        tracing::info!(topic = ?topic.as_str(), "an administrator is deleting a retained message");
        retained.delete(&mut cx.journal, topic);
        cx.note_released(old.offset);
        Some(Receipt::new(cx))
    }

    fn session_at(&mut self, id: SessionId) -> Session {
        let stats = self.state.readers().backlog_stats(ReaderId::Session(id));
        let State { cx, sessions, .. } = &*self.state;
        Session::new(&cx.clock, &sessions[id], Backlog::new(cx, &stats))
    }
}

impl fmt::Debug for Admin<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin").finish_non_exhaustive()
    }
}

/// A page of a table with indices below `count`. `item` gives the entry at an index, if wanted.
fn list<T>(
    cursor: u64,
    count: usize,
    limit: usize,
    item: impl FnMut(usize) -> Option<T>,
) -> Listing<T, u64> {
    let mut indices = usize::try_from(cursor).unwrap_or(count)..count;
    let looked_at = indices.by_ref().take(MAX_LOOKED_AT);
    let items = looked_at.filter_map(item).take(limit.clamp(1, MAX_ITEMS)).collect();
    Listing { items, next: indices.next().map(|index| index as u64) }
}
