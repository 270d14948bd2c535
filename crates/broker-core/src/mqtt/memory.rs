//! The bounds on the memory that all connections hold together.
//!
//! The connections that hold the most are closed, not whoever comes next, so a few clients cannot
//! shut out the rest. No acknowledged message is lost by that, since those are in the log.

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
    let candidates =
        largest_first(&state.connections, |connection| connection.unfinished_bytes as usize);
    let target_bytes = shed_target_bytes(state.cx.settings.max_total_unfinished_bytes);
    for id in candidates {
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
    // Count only slow clients. Output that waits for a sync or the driver will soon leave.
    let candidates = largest_first(&state.connections, |connection| {
        usize::from(connection.is_blocked || connection.outbox.is_deferring())
            * connection.outbox.bytes_in_memory()
    });
    let mut excess_bytes = state.connections.pending_bytes()
        - shed_target_bytes(state.cx.settings.max_total_pending_bytes);
    for id in candidates {
        let held_bytes = state.connections[id].outbox.bytes_in_memory();
        shed(state, id, Violation::PendingMemory);
        state.connections.abandon(id);
        excess_bytes = excess_bytes.saturating_sub(held_bytes);
        if excess_bytes == 0 {
            break;
        }
    }
}

/// The level to shed down to. It is well below the limit, since shedding sorts all connections.
fn shed_target_bytes(limit_bytes: usize) -> usize {
    limit_bytes / 4 * 3
}

/// The connections that may be closed. The smallest is spared, so that a lone packet always fits.
fn largest_first(
    connections: &Connections,
    held_bytes: impl Fn(&Connection) -> usize,
) -> Vec<ConnectionId> {
    let clients = (connections.iter()).filter(|(_, connection)| {
        !connection.login.is_trusted() && connection.phase != Phase::Abandoned
    });
    let mut candidates: Vec<_> =
        clients.filter(|(_, connection)| held_bytes(connection) > 0).collect();
    candidates.sort_by_key(|(_, connection)| Reverse(held_bytes(connection)));
    candidates.pop();
    candidates.into_iter().map(|(id, _)| id).collect()
}

fn shed(state: &mut State, id: ConnectionId, violation: Violation) {
    if matches!(state.connections[id].phase, Phase::AwaitingConnect | Phase::Open(_)) {
        state.cx.stats.connections_shed += 1;
        close(state, id, Cause::Violation(violation));
    }
}
