//! Giving one message to one client.

use mqtt_codec::QoS;
use segment_store::QueueId;

use super::Client;
use crate::connection::{EncodeBuffers, Outgoing};
use crate::fetch::Found;
use crate::journal::Gate;
use crate::message::Grant;
use crate::session::Source;
use crate::state::State;

/// How many new messages that could wait in the log may go to `client` now.
#[inline(always)]
pub(super) fn room(state: &State, client: Client) -> usize {
    if !state.connections.has_paced_room(client.connection, &state.settings) {
        return 0;
    }
    state.sessions[client.session].inflight.room(state.connections[client.connection].terms.window)
}

/// Sends a message for which `client` has room, or drops one that is too large for it.
#[inline(always)]
pub(super) fn send(
    state: &mut State,
    client: Client,
    outgoing: &mut Outgoing<'_>,
    grant: Grant,
    source: Source,
    gate: Gate,
) {
    if state.connections[client.connection].prepare(outgoing, &grant) {
        send_prepared(state, client, outgoing, grant, source, gate);
    } else {
        drop_too_large(state, client, outgoing);
    }
}

#[inline(always)]
pub(super) fn send_prepared(
    state: &mut State,
    client: Client,
    outgoing: &mut Outgoing<'_>,
    grant: Grant,
    source: Source,
    gate: Gate,
) {
    if grant.qos == QoS::AtMostOnce {
        return state.writer(client.connection).publish_paced(gate, outgoing, None);
    }
    let session = &mut state.sessions[client.session];
    let (packet_id, id_gate) = session.start_delivery(&mut state.journal, grant, source);
    state.sessions.note_progress(client.session);
    state.stats.messages_inflight += 1;
    state.writer(client.connection).publish_paced(gate.max(id_gate), outgoing, Some(packet_id));
}

/// Sends a live message at QoS 0, after any older messages that wait in the log for the session, or
/// drops it if the client is too far behind.
#[inline(always)]
pub(super) fn send_in_turn(
    state: &mut State,
    client: Client,
    outgoing: &mut Outgoing<'_>,
    grant: &Grant,
    gate: Gate,
) {
    let is_deferred = state.connections[client.connection].outbox.is_deferring();
    send_droppable(state, client, outgoing, grant, gate, is_deferred);
}

/// Queues a message at QoS 0, now or with `is_deferred` in its turn, or drops it if the client is too slow.
#[inline(always)]
pub(super) fn send_droppable(
    state: &mut State,
    client: Client,
    outgoing: &mut Outgoing<'_>,
    grant: &Grant,
    gate: Gate,
    is_deferred: bool,
) {
    if !state.connections.has_droppable_room(client.connection, &state.settings) {
        return drop_for_slowness(state, client);
    }
    let connection = &mut state.connections[client.connection];
    let fits = if is_deferred {
        connection.prepare_unaliased(outgoing, grant)
    } else {
        connection.prepare(outgoing, grant)
    };
    if fits {
        state.writer(client.connection).publish_droppable(gate, outgoing, is_deferred);
    } else {
        drop_too_large(state, client, outgoing);
    }
}

/// A message that was read through `queue`, ready to send.
pub(super) fn from_log<'a>(
    state: &State,
    found: Found<'a>,
    queue: QueueId,
    buffers: &'a mut EncodeBuffers,
) -> Outgoing<'a> {
    let piece_bytes = state.connections.piece_bytes(&state.settings);
    Outgoing::from_log(found, queue, piece_bytes, buffers, state.clock.now())
}

/// Logs a connection's first such drop. The total is logged when it closes.
#[cold]
pub(super) fn drop_for_slowness(state: &mut State, client: Client) {
    state.stats.count_drops(|drops| &mut drops.slow_client, 1);
    let dropped = &mut state.connections[client.connection].dropped;
    *dropped += 1;
    if *dropped == 1 {
        let client_id = &state.sessions[client.session].client_id;
        tracing::warn!(?client_id, "dropping QoS 0 messages for a client that reads too slowly");
    }
}

/// [MQTT5-3.1.2-25]
#[cold]
pub(super) fn drop_too_large(state: &mut State, client: Client, outgoing: &Outgoing<'_>) {
    state.stats.count_drops(|drops| &mut drops.too_large, 1);
    tracing::warn!(
        client_id = ?state.sessions[client.session].client_id,
        topic = ?outgoing.message.topic.as_str(),
        payload_bytes = outgoing.payload_bytes(),
        "dropping a message that is larger than its client accepts",
    );
}

/// Counts and logs the messages that expired while they waited for `reader` [MQTT5-3.3.2-5].
pub(super) fn report_expired(state: &mut State, reader: &str, count: u64) {
    if count > 0 {
        state.stats.count_drops(|drops| &mut drops.expired, count);
        tracing::info!(?reader, count, "dropping messages that expired while they waited");
    }
}
