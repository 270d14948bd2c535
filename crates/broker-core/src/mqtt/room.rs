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
    /// The store has no room for the message.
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
    /// The free memory at which the table takes no new topic. It stops at four fifths of what it
    /// could take, so that sessions still fit afterwards.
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

/// Closes the connections that were refused a new topic, once there is memory for one. It asks for
/// an eighth more than that, so that one client's coming and going does not close them each time.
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

/// The first of `accounts` that is oversized.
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

/// Adds a stored message of `bytes` to each of `accounts`.
pub(super) fn charge(cx: &mut Context, accounts: &Accounts, bytes: usize) {
    for (account, _) in accounts {
        cx.capacity.backlogs.add(*account, bytes as u64 + RECORD_OVERHEAD_BYTES);
    }
}

/// Whether `topic` has no retained message yet, and there is no memory for another topic's.
#[inline]
pub(super) fn lacks_memory_to_retain(state: &State, topic: Topic<'_>) -> bool {
    TopicTable::Retained.reserve_bytes(state) >= state.free_memory_bytes()
        && !state.retained.has(topic)
}

/// Whether `topic` has no topic queue yet, and there is no memory for another.
#[inline]
pub(super) fn lacks_memory_to_queue(state: &State, topic: Topic<'_>) -> bool {
    TopicTable::Queues.reserve_bytes(state) >= state.free_memory_bytes()
        && !state.dispatching.has_queue(topic)
}

/// Counts a refusal for lack of memory, and logs it when the count is a power of two.
#[cold]
pub(super) fn report_no_memory(cx: &mut Context, refused: &str) {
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
