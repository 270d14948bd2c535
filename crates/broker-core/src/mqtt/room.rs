//! Whether a message may be stored: free space, oversized backlogs, and memory for new topics.

use std::collections::BTreeSet;

use mqtt_codec::Topic;
use segment_store::Space;
use smallvec::SmallVec;

use super::{Cause, State, close};
use crate::connection::Refused;
use crate::context::Context;
use crate::delivery::Dispatching;
use crate::ids::ConnectionId;
use crate::log::{Account, RECORD_OVERHEAD_BYTES};
use crate::routing::{RouteId, Router};

/// Why a message cannot be stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum NoRoom {
    Store,
    /// The message would add to an oversized backlog.
    Backlog(Account),
    /// The message's topic is new, and would exceed `max_total_state_bytes`.
    Memory(TopicTable),
    /// The message would overtake one that was refused, and that its client will send again.
    AfterRefusal,
}

/// A table that takes memory for each of its topics.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TopicTable {
    Retained,
    Queues,
}

impl TopicTable {
    /// The table takes no new topic once free memory falls to this. So it stops at four fifths of
    /// the memory open to it, and leaves the rest for sessions.
    #[inline]
    fn reserve_bytes(self, state: &State) -> usize {
        match self {
            Self::Retained => state.retained.memory_bytes() / 4,
            Self::Queues => state.dispatching.topics.memory_bytes() / 4,
        }
    }
}

/// The backlogs that a message would add to, each with the route of its queue if it has one.
pub(super) type Accounts = SmallVec<[(Account, Option<RouteId>); 4]>;

/// Applies a measurement of the store, and closes the refused connections that may now retry.
pub(crate) fn handle_space(state: &mut State, space: Space) {
    state.cx.capacity.backlogs.post_bytes = state.dispatching.retention.bytes();
    let refused = state.cx.capacity.update(space, &state.cx.journal);
    close_refused(state, refused);
}

/// Closes the connections that were refused a new topic, once there is memory for one. A margin of
/// an eighth keeps one client's reconnects from closing them each time.
pub(super) fn check_memory(state: &mut State) {
    for table in [TopicTable::Retained, TopicTable::Queues] {
        if table.reserve_bytes(state) / 8 * 9 < state.free_memory_bytes()
            && let Some(refused) = state.awaiting_memory.remove(&table)
        {
            close_refused(state, refused);
        }
    }
}

/// Closes connections so that their clients reconnect and resend what was refused.
fn close_refused(state: &mut State, refused: BTreeSet<ConnectionId>) {
    for id in refused {
        let connection = state.connections.get_mut(id);
        if connection.is_some_and(|connection| connection.refused != Refused::Nothing) {
            close(state, id, Cause::RoomReturned);
        }
    }
}

/// Finds the first oversized backlog, and marks and logs it if it is newly so.
pub(super) fn find_oversized(
    cx: &mut Context,
    router: &Router,
    dispatching: &Dispatching,
    accounts: &Accounts,
) -> Option<Account> {
    let Context { capacity, journal, .. } = cx;
    capacity.backlogs.post_bytes = dispatching.retention.bytes();
    let &(account, route) = accounts.iter().find(|(account, _)| {
        capacity.backlogs.is_oversized(*account)
            || capacity.is_oversized(journal, capacity.backlogs.size_bytes(*account), 0)
    })?;
    if !capacity.backlogs.is_oversized(account) {
        capacity.backlogs.mark_oversized(account);
        let backlog = match (account, route) {
            (Account::Dispatcher(id), _) => {
                format!("dispatcher {:?}", dispatching.dispatcher_name(id))
            }
            (_, Some(route)) => format!("filter {:?}", router[route].filter.as_str()),
            (_, None) => "posted messages within their retention".into(),
        };
        tracing::error!(%backlog, "storage is full for an oversized backlog: only messages that would add to it are refused");
    }
    Some(account)
}

/// Whether a message of `bytes` is large enough to make one of `accounts` oversized at once.
pub(super) fn would_overshoot(cx: &Context, accounts: &Accounts, bytes: usize) -> bool {
    let Context { capacity, journal, .. } = cx;
    let mut sizes = accounts.iter().map(|(account, _)| capacity.backlogs.size_bytes(*account));
    sizes.any(|size_bytes| capacity.would_overshoot(journal, size_bytes, bytes))
}

pub(super) fn charge(cx: &mut Context, accounts: &Accounts, bytes: usize) {
    for (account, _) in accounts {
        cx.capacity.backlogs.add(*account, bytes as u64 + RECORD_OVERHEAD_BYTES);
    }
}

/// Whether `topic` has no retained message, and there is no memory to add one.
#[inline]
pub(super) fn lacks_memory_to_retain(state: &State, topic: Topic<'_>) -> bool {
    TopicTable::Retained.reserve_bytes(state) >= state.free_memory_bytes()
        && !state.retained.has(topic)
}

/// Whether `topic` has no topic queue yet, and there is no memory for another.
#[inline]
pub(crate) fn lacks_memory_to_queue(state: &State, topic: Topic<'_>) -> bool {
    TopicTable::Queues.reserve_bytes(state) >= state.free_memory_bytes()
        && !state.dispatching.has_queue(topic)
}

#[cold]
pub(crate) fn report_no_memory(cx: &mut Context, refused: &str) {
    cx.stats.refused_for_memory += 1;
    let times = cx.stats.refused_for_memory;
    if times.is_power_of_two() {
        let max_total_state_bytes = cx.settings.max_total_state_bytes;
        tracing::error!(
            times,
            max_total_state_bytes,
            "refusing {refused}, because sessions, subscriptions and topics take all the memory that \
             they may; delete some, or raise max_total_state_bytes"
        );
    }
}
