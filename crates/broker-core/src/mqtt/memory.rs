//! The bounds on the memory that all connections hold together.
//!
//! It is the largest holders that are closed, not whoever comes next, so a few clients cannot shut
//! out the rest. Nothing acknowledged is lost by it: that is in the log.

use std::cmp::Reverse;

use super::violation::Violation;
use super::{Cause, State, close};
use crate::connection::{Connection, Connections, Phase};
use crate::ids::ConnectionId;

#[inline]
pub(crate) fn enforce_memory_limits(state: &mut State) {
    if state.connections.unfinished_bytes() > state.cx.settings.max_total_unfinished_bytes {
        shed_unfinished(state);
    }
    if state.connections.pending_bytes() > state.cx.settings.max_total_pending_bytes {
        shed_pending(state);
    }
}

#[cold]
fn shed_unfinished(state: &mut State) {
    let holders = largest_first(&state.connections, |own| own.unfinished_bytes as usize);
    let target_bytes = relief(state.cx.settings.max_total_unfinished_bytes);
    for id in holders {
        if state.connections.unfinished_bytes() <= target_bytes {
            break;
        }
        if state.connections[id].phase == Phase::Closing {
            state.connections.abandon(id);
        }
        shed(state, id, Violation::UnfinishedMemory);
        state.connections.set_unfinished(id, 0);
    }
}

#[cold]
fn shed_pending(state: &mut State) {
    // Output that only waits for its gate or its turn is on its way out.
    let holders = largest_first(&state.connections, |own| {
        usize::from(own.is_blocked || own.outbox.is_deferring()) * own.outbox.bytes_in_memory()
    });
    let mut excess_bytes =
        state.connections.pending_bytes() - relief(state.cx.settings.max_total_pending_bytes);
    for id in holders {
        let held_bytes = state.connections[id].outbox.bytes_in_memory();
        shed(state, id, Violation::PendingMemory);
        state.connections.abandon(id);
        excess_bytes = excess_bytes.saturating_sub(held_bytes);
        if excess_bytes == 0 {
            break;
        }
    }
}

/// Well below the limit, since finding the largest holders takes a look at every connection.
fn relief(limit_bytes: usize) -> usize {
    limit_bytes / 4 * 3
}

/// The holders that may be closed. The smallest is spared, so that a lone packet always fits.
fn largest_first(
    connections: &Connections,
    held_bytes: impl Fn(&Connection) -> usize,
) -> Vec<ConnectionId> {
    let clients = (connections.iter())
        .filter(|(_, own)| !own.login.is_trusted() && own.phase != Phase::Abandoned);
    let mut holders: Vec<_> = clients.filter(|(_, own)| held_bytes(own) > 0).collect();
    holders.sort_by_key(|(_, own)| Reverse(held_bytes(own)));
    holders.pop();
    holders.into_iter().map(|(id, _)| id).collect()
}

fn shed(state: &mut State, id: ConnectionId, violation: Violation) {
    if matches!(state.connections[id].phase, Phase::AwaitingConnect | Phase::Open(_)) {
        state.cx.stats.connections_shed += 1;
        close(state, id, Cause::Violation(violation));
    }
}
