//! The backlogs of sessions, shared groups and dispatchers.

use std::time::Duration;

use mqtt_codec::FilterBuf;

use super::{Admin, Listing, SessionName, list};
use crate::context::Context;
use crate::delivery::ReaderName;
use crate::ids::ReaderId;
use crate::reader::BacklogStats;

/// The messages that wait for one reader, or for several. Each counts once per reader.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Backlog {
    /// Messages in the log that are unsent, or that a dispatcher's consumer has yet to take. An
    /// expired message counts until the reader reaches it, or its space is needed.
    pub messages: u64,
    /// The size of their records, which is what `max_backlog_bytes` caps.
    pub bytes: u64,
    /// Further messages that have been sent to a client, and not acknowledged.
    pub in_flight: u64,
    /// The age of the oldest waiting or in-flight message, including downtime. It may be too high
    /// by a fiftieth or by a second, and by ten seconds for a message from before a restart.
    pub oldest_age: Option<Duration>,
    /// Whether more messages arrived than left, over the last minute or less.
    pub is_growing: bool,
}

/// All backlogs, as they were last counted.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Backlogs {
    /// The sum of all backlogs.
    pub total: Backlog,
    /// How many readers have messages waiting in the log.
    pub readers: u64,
    /// The twenty largest backlogs by bytes and then by messages in flight, in descending order.
    pub largest: Vec<(ReaderName, Backlog)>,
    /// The twenty growing backlogs that have gained the most messages, in descending order.
    pub fastest_growing: Vec<(ReaderName, Backlog)>,
}

/// The sessions that share one subscription.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group {
    /// The whole of `$share/group/filter`.
    pub filter: FilterBuf,
    /// How many members are connected.
    pub members_connected: u64,
    /// Whether a rewind has yet to send it messages, which `backlog` does not count.
    pub is_replaying: bool,
    /// The messages that wait for the group.
    pub backlog: Backlog,
}

/// What is lost when a session ends.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loss {
    /// Messages that wait or are in flight, for the session and for `groups`.
    pub messages: u64,
    /// The shared groups that end with the session, because it is their last member.
    pub groups: u64,
    /// Whether closing the session's connection is enough to end it.
    pub follows_disconnect: bool,
}

impl Backlog {
    pub(super) fn new(cx: &Context, stats: &BacklogStats) -> Self {
        let now = cx.clock.now();
        // A record that is not durable may have no time mark yet.
        let written_at =
            |offset| cx.marks.time_of(offset).filter(|_| offset < cx.journal.durable());
        Self {
            messages: stats.messages,
            bytes: stats.bytes,
            in_flight: stats.in_flight,
            oldest_age: stats.oldest.map(|offset| now.since(written_at(offset).unwrap_or(now))),
            is_growing: stats.is_growing(),
        }
    }
}

impl Admin<'_> {
    /// A page of the shared groups. A group that ends between two pages may move another to a page
    /// that was already read.
    pub fn groups(&mut self, cursor: u64, limit: usize) -> Listing<Group, u64> {
        self.are_backlogs_current();
        let state = &mut *self.state;
        list(cursor, state.groups.len(), limit, |index| {
            let queue = state.groups.queue_at(index)?;
            let stats = state.readers().backlog_stats(ReaderId::Group(queue));
            let group = state.groups.get(queue)?;
            let (filter, is_replaying) = (group.filter.clone(), !group.reader.replays().is_empty());
            let online = state.router.find(&filter).map(|route| state.router[route].online());
            let members_connected = online.unwrap_or_default().len() as u64;
            Some(Group {
                filter,
                members_connected,
                is_replaying,
                backlog: Backlog::new(&state.cx, &stats),
            })
        })
    }

    /// What waits for a dispatcher, in all its topics.
    pub fn dispatcher_backlog(&mut self, name: &str) -> Backlog {
        self.are_backlogs_current();
        let known = self.accounting.report().zip(self.state.dispatching.find_dispatcher(name));
        let stats = known.and_then(|(report, id)| report.dispatchers.get(&id));
        stats.map(|stats| Backlog::new(&self.state.cx, stats)).unwrap_or_default()
    }

    /// What would be lost if a session ended now, or `None` if there is no such session.
    pub fn session_loss<'n>(&mut self, name: impl Into<SessionName<'n>>) -> Option<Loss> {
        self.are_backlogs_current();
        let id = name.into().find(&self.state.sessions)?;
        let session = &self.state.sessions[id];
        let follows_disconnect = session.presence().expiry_secs == 0;
        let is_last = |queue: &_| self.state.router.members.count(*queue) == 1;
        let groups = Vec::from_iter(session.subscriptions().groups().filter(is_last));
        let readers = groups.iter().copied().map(ReaderId::Group).chain([ReaderId::Session(id)]);
        let sizes = readers.map(|reader| self.state.readers().backlog_stats(reader));
        let messages = sizes.map(|size| size.messages + size.in_flight).sum();
        Some(Loss { messages, groups: groups.len() as u64, follows_disconnect })
    }

    /// The sum of all backlogs, the largest, and the fastest growing.
    pub fn backlogs(&mut self) -> Backlogs {
        self.are_backlogs_current();
        let Some(report) = self.accounting.report() else { return Backlogs::default() };
        let describe = |stats: &BacklogStats| Backlog::new(&self.state.cx, stats);
        let named = |ranking: &[(ReaderName, BacklogStats)]| {
            Vec::from_iter(ranking.iter().map(|(name, stats)| (name.clone(), describe(stats))))
        };
        Backlogs {
            total: describe(&report.total),
            readers: report.readers,
            largest: named(&report.largest),
            fastest_growing: named(&report.fastest_growing),
        }
    }
}
