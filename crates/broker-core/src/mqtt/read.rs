//! Starting the reads that a client has room for, and handing their results to the readers.

use mqtt_codec::Version;
use segment_store::QueueId;
use smallvec::SmallVec;

use super::violation::Violation;
use super::{Cause, Scratch, State, close};
use crate::connection::{Phase, Refused};
use crate::delivery::{Client, Sessions, SharedGroups};
use crate::ids::{ConnectionId, ReaderId, SessionId};
use crate::log::{Page, Piece};
use crate::reader::{Need, Read, Ticket};
use crate::stats::report_damage;

/// Starts any reads that a connection's session and shared groups now have room for. This may close
/// the connection, and so end its session.
pub(crate) fn pump(state: &mut State, id: ConnectionId) {
    let Phase::Open(session) = state.connections[id].phase else { return };
    state.session_reader(Client { connection: id, session }).advance();
    let groups: SmallVec<[QueueId; 4]> = state.sessions[session].subscriptions().groups().collect();
    groups.into_iter().for_each(|queue| state.group_reader().pump(queue));

    let connection = &state.connections[id];
    if connection.refused == Refused::All
        && connection.negotiated.version != Version::V5
        && is_drained(&state.sessions, &state.groups, session)
    {
        close(state, id, Cause::Violation(Violation::StorageFull));
    }
}

fn is_drained(sessions: &Sessions, groups: &SharedGroups, id: SessionId) -> bool {
    let session = &sessions[id];
    let mut groups = session.subscriptions().groups().filter_map(|queue| groups.get(queue));
    session.reader.is_live()
        && session.inflight.len() == 0
        && groups.all(|group| group.is_caught_up())
}

/// Restarts a reader's reads after its checkpoint has moved.
pub(crate) fn resume_reader(state: &mut State, reader: ReaderId) {
    match reader {
        ReaderId::Session(id) => {
            let session = state.sessions.get_mut(id);
            if let Some(connection) = session.and_then(|session| session.connection) {
                pump(state, connection);
            }
        }
        ReaderId::Group(queue) => state.group_reader().pump(queue),
        // A dispatcher reads from its checkpoint at each turn anyway.
        ReaderId::Dispatcher(..) => {}
    }
}

pub(crate) fn handle_read(state: &mut State, scratch: &mut Scratch, read: Read, page: Page) {
    let Read { ticket, reader, need } = read;
    let is_awaited = state.readers().get(reader).is_some_and(|reader| reader.finish_read(ticket));
    for damage in &page.damage {
        let cost = match need {
            Need::Retained(..) => "a retained message".into(),
            _ if is_awaited => format!("a message for {}", state.readers().name(reader)),
            _ => "a message".into(),
        };
        report_damage(&mut state.cx.stats, damage, cost);
    }
    if matches!(need, Need::Backlog) {
        state.cx.note_passed(&page);
    }
    let buffers = &mut scratch.route.encode;
    match reader {
        _ if !is_awaited => return,
        ReaderId::Session(session) => {
            let connection =
                state.sessions[session].connection.expect("only a connected session reads");
            state.session_reader(Client { connection, session }).handle_page(buffers, need, &page);
        }
        ReaderId::Group(queue) if matches!(need, Need::Replay) => {
            state.group_reader().handle_replay(buffers, queue, &page)
        }
        ReaderId::Group(queue) => state.group_reader().handle_page(buffers, queue, &page),
        ReaderId::Dispatcher(..) => unreachable!("a dispatcher's driver does its reads"),
    }
    resume_reader(state, reader);
}

/// Queues the next piece of a large payload, or closes the connection if it was unreadable.
pub(crate) fn handle_piece(state: &mut State, id: ConnectionId, ticket: Ticket, piece: Piece) {
    let Some(connection) = state.connections.get_mut(id) else { return };
    if !connection.outbox.awaits_piece(ticket) {
        return;
    }
    if let Some(bytes) = piece.bytes {
        connection.outbox.add_piece(bytes, piece.rest);
        return state.connections.mark_ready(id);
    }
    // Half a packet has gone out, so nothing else can follow it. At QoS 1 and 2 the message is sent
    // again on the next connection, which reads its whole record and reports any damage.
    state.cx.fetches.note_suspect(piece.rest.location.1);
    close(state, id, Cause::PayloadUnreadable);
    state.connections.abandon(id);
}
