//! Reporting what happens to clients, and publishing those events under `$SYS/events`.
//!
//! Events must not crowd out users' messages. Once the store is half full they join backlogs only
//! while the backlogs that hold events are small. Otherwise they go only to the connected
//! subscribers, at QoS 0, and to a history.

use std::mem;
use std::time::Duration;

use mqtt_codec::{Connect, QoS, Topic};

use super::State;
use super::route::{Publisher, RouteBuffers, route};
use super::violation::Violation;
use crate::access::{Login, Owner};
use crate::connection::Phase;
use crate::context::Context;
use crate::delivery::Client;
use crate::event::{ClientEvent, Detail, Request, Subject, Why};
use crate::ids::ConnectionId;
use crate::log::{Gate, RECORD_OVERHEAD_BYTES};
use crate::message::Message;

const MAX_REFUSED_NAME_BYTES: usize = 128;

/// In a store that is half full, backlogs with events may take one part in this many.
const BACKLOG_SHARE: u64 = 32;
/// No event is stored once the room that is left is less than one part in this many.
const RESERVE_SHARE: u64 = 16;

const NO_ROOM: Why = Why::new(
    "events_not_queued",
    "events were kept out of backlogs, to leave storage and memory for other messages",
);

/// How much of the store the backlogs with events take.
#[derive(Debug, Default)]
pub(crate) struct EventBacklogs {
    /// Their last count, plus the events queued since. It is zero while the store is under half full.
    bytes: u64,
    /// A count that has been asked for: where it must reach, and `bytes` at that point.
    counting: Option<(Gate, u64)>,
    /// Events that were kept out of backlogs, and have yet to be reported.
    not_queued: u64,
}

impl EventBacklogs {
    /// Whether the backlogs should be counted, since they may be near their share. If so, returns
    /// the gate that the count must reach.
    pub(crate) fn count_wanted(&mut self, cx: &Context) -> Option<Gate> {
        if !cx.capacity.is_half_spent(&cx.journal) {
            (self.bytes, self.counting) = (0, None);
        }
        let is_wanted = self.bytes > cx.capacity.size_bytes() / BACKLOG_SHARE / 4;
        is_wanted.then(|| self.counting.get_or_insert((cx.journal.gate(), self.bytes)).0)
    }

    /// Applies the count that [`Self::count_wanted`] asked for.
    pub(crate) fn recount(&mut self, counted_bytes: u64) {
        if let Some((_, before_bytes)) = self.counting.take() {
            self.bytes = counted_bytes + (self.bytes - before_bytes);
        }
    }
}

/// Reports an event of a connected client. Of a bridge's local side only refusals and drops are
/// reported, since its comings and goings would be mistaken for those of its link.
pub(super) fn report(state: &mut State, client: Client, detail: Detail) {
    let session = &state.sessions[client.session];
    if session.owner != Owner::Bridge || matches!(detail, Detail::Refused(..) | Detail::Dropped(..))
    {
        state.cx.report(session.subject(state.connections[client.connection].peer), detail);
    }
}

#[cold]
pub(super) fn report_refused_login(
    state: &mut State,
    connection: ConnectionId,
    connect: &Connect<'_>,
    violation: &Violation,
) {
    // Anybody can cause these events, with no password, so they stay small.
    let cut = |name: &str| name[..name.floor_char_boundary(MAX_REFUSED_NAME_BYTES)].into();
    let connection = &state.connections[connection];
    let user = match &connection.login {
        Login::User(user) => Some(user.clone()),
        _ => connect.username.map(cut),
    };
    let subject = Subject { client_id: cut(connect.client_id), user, address: connection.peer };
    state.cx.report(subject, Detail::Refused(Request::Connect, violation.why(), 1));
}

#[cold]
pub(super) fn report_refused_publish(
    state: &mut State,
    client: Client,
    topic: Topic<'_>,
    why: Why,
) {
    let State { cx, connections, sessions, .. } = state;
    connections.trace_note(client.connection, format_args!("refused a PUBLISH: {}", why.text));
    let subject = sessions[client.session].subject(connections[client.connection].peer);
    cx.events.add_refusal(cx.event_time(), subject, why, || Request::Publish(topic.to_buf()));
}

/// Reports the QoS 0 messages that a client has been too slow for since the last report.
pub(super) fn report_slowness(state: &mut State, client: Client) {
    let count = mem::take(&mut state.connections[client.connection].unreported_drops);
    if count > 0 {
        let note = format_args!("dropped {count} messages: {}", Why::SLOW_CLIENT.text);
        state.connections.trace_note(client.connection, note);
        report(state, client, Detail::Dropped(Why::SLOW_CLIENT, count.into()));
    }
}

pub(crate) fn tick_events(state: &mut State, elapsed: Duration) {
    if state.cx.events.tick(elapsed) {
        close_event_sums(state);
    }
}

pub(crate) fn close_event_sums(state: &mut State) {
    for connection in mem::take(&mut state.cx.events.slow_connections) {
        let phase = state.connections.get_mut(connection).map(|open| open.phase);
        if let Some(Phase::Open(session)) = phase {
            report_slowness(state, Client { connection, session });
        }
    }
    state.cx.events.close_sums(state.cx.event_time());
    if state.event_backlogs.not_queued > 0 && has_room_to_queue(state) {
        let count = mem::take(&mut state.event_backlogs.not_queued);
        state.cx.report(Subject::default(), Detail::Dropped(NO_ROOM, count));
    }
}

/// Publishes the events that have been reported. It must not be called in the middle of routing.
#[inline]
pub(crate) fn publish_events(state: &mut State, buffers: &mut RouteBuffers) {
    if !state.cx.events.pending.is_empty() {
        publish_pending(state, buffers);
    }
}

#[inline(never)]
fn publish_pending(state: &mut State, buffers: &mut RouteBuffers) {
    let is_wanted = state.router.may_want_events();
    for event in mem::take(&mut state.cx.events.pending) {
        if is_wanted {
            publish(state, buffers, &event);
        }
        state.cx.events.remember(event);
    }
    state.enforce_history_limits();
}

fn publish(state: &mut State, buffers: &mut RouteBuffers, event: &ClientEvent) {
    let (topic, payload) = (event.topic(), event.to_json().to_string());
    let topic = Topic::new(&topic).expect("the client id has been escaped, and cut to fit");
    let may_queue = has_room_to_queue(state)
        && state.cx.capacity.has_room(&state.cx.journal, topic.as_str().len() + payload.len());
    let qos = if may_queue { QoS::AtLeastOnce } else { QoS::AtMostOnce };
    let message = Message { qos, ..Message::plain(topic, payload.as_bytes()) };
    // An event is never refused.
    let _ = route(state, buffers, message, Publisher::Event { may_queue });
    if !buffers.was_for_backlog(&state.router) {
        return;
    }
    let State { cx, event_backlogs, .. } = state;
    if !may_queue {
        event_backlogs.not_queued += 1;
        cx.stats.events_not_queued += 1;
    } else if cx.capacity.is_half_spent(&cx.journal) {
        event_backlogs.bytes += message.len_bytes() as u64 + RECORD_OVERHEAD_BYTES;
    }
}

fn has_room_to_queue(state: &State) -> bool {
    let (capacity, journal) = (&state.cx.capacity, &state.cx.journal);
    let size_bytes = capacity.size_bytes();
    let reserve_bytes = usize::try_from(size_bytes / RESERVE_SHARE).unwrap_or(usize::MAX);
    let has_space = !capacity.is_half_spent(journal)
        || (state.event_backlogs.bytes < size_bytes / BACKLOG_SHARE
            && capacity.has_room(journal, reserve_bytes));
    // A dispatcher has a queue in memory for each topic, and so for each client id.
    let has_memory = !state.router.dispatchers.may_want_events()
        || state.dispatching.topics.memory_bytes() <= state.free_memory_bytes();
    has_space && has_memory
}
