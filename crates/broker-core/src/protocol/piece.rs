//! Going on with a large message whose next piece has been read from the log.

use super::{Cause, close};
use crate::connection::ConnectionId;
use crate::fetch::{Piece, Ticket};
use crate::state::State;

pub(crate) fn handle_piece(state: &mut State, id: ConnectionId, ticket: Ticket, piece: Piece) {
    let connection = state.connections.get_mut(id);
    let Some(connection) = connection.filter(|found| found.outbox.awaits_piece(ticket)) else {
        return;
    };
    if let Some(bytes) = piece.bytes {
        connection.outbox.add_piece(bytes, piece.rest);
        return state.connections.mark_ready(id);
    }
    // Half a packet has gone out, so nothing else can follow it. At QoS 1 and 2 the message is sent
    // again on the next connection, which reads its whole record and reports any damage.
    state.fetches.note_suspect(piece.rest.location.1);
    close(state, id, Cause::PayloadUnreadable);
    state.connections.abandon(id);
}
