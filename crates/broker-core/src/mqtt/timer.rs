//! What falls due with time: silent connections, wills, sessions, posts and groups.

use segment_store::{Offset, QueueId};

use super::{Cause, State, close, end_session, publish, room};
use crate::connection::Phase;
use crate::ids::ConnectionId;
use crate::log::Gate;
use crate::subscription::Keeps;

/// At most this many deadlines of each kind are handled in one tick, so that the expiry of a whole
/// fleet does not hold up live traffic.
const MAX_AT_ONCE: usize = 4096;

pub(crate) fn handle_deadlines(state: &mut State) {
    let now = state.cx.clock.now();
    state.connections.end_throttles(now);
    room::check_memory(state);
    state.cx.journal.trim();
    for _ in 0..MAX_AT_ONCE {
        let Some(connection) = state.connections.pop_due(now) else { break };
        check_connection(state, connection);
    }
    for _ in 0..MAX_AT_ONCE {
        let Some(client) = state.wills.pop_due(now) else { break };
        publish::publish_will(state, &client);
    }
    for _ in 0..MAX_AT_ONCE {
        let Some(session) = state.sessions.pop_expired(now) else { break };
        tracing::info!(client_id = ?state.sessions[session].client_id, "session expired");
        state.cx.stats.sessions_expired += 1;
        end_session(state, session);
    }
    if let Some(retention) = state.cx.settings.retention
        && let Some((posts, oldest)) = state.dispatching.retention.expire(now, retention)
    {
        tracing::info!(posts, "posts have passed their retention, and stay only for dispatchers");
        state.cx.stats.posts_expired += posts;
        state.cx.note_dropped(oldest);
    }
    if state.retained.take_expiry(now) {
        state.cx.note_released(Offset::ZERO);
    }
    for filter in state.groups.end_grace(now) {
        if state.router.remove(&filter, Keeps::Nothing) {
            state.group_reader().end(&filter);
        } else {
            state.group_reader().pump(QueueId::named(filter.as_str()));
        }
    }
}

/// Handles a connection's deadline. Packets do not postpone it, so it may need rescheduling.
fn check_connection(state: &mut State, id: ConnectionId) {
    let (now, connection) = (state.cx.clock.now(), &mut state.connections[id]);
    match connection.phase {
        Phase::AwaitingConnect => close(state, id, Cause::ConnectTimeout),
        Phase::Open(_) => {
            // Time spent under backpressure from the disk does not count against the keep-alive.
            if connection.paused_until != Gate::OPEN {
                connection.last_heard = now;
                if connection.paused_until.is_open(state.cx.journal.durable()) {
                    connection.paused_until = Gate::OPEN;
                }
            }
            let max_silence = connection.negotiated.max_silence();
            match max_silence.map(|silence| connection.last_heard.after(silence)) {
                Some(deadline) if deadline <= now => close(state, id, Cause::KeepAliveTimeout),
                deadline => state.connections.set_deadline(id, deadline),
            }
        }
        Phase::Closing | Phase::Abandoned => state.connections.abandon(id),
    }
}
