//! Handling a client's PUBACK, PUBREC, PUBREL and PUBCOMP.
//!
//! An id that is not in flight is no error: it may answer a delivery from before a crash.

use mqtt_codec::{Ack, Packet, PacketId, QoS, ReasonCode};

use super::State;
use super::violation::Violation;
use crate::context::Context;
use crate::delivery::{Client, Sessions, SharedGroups};
use crate::log::{SessionChange, Stage};

#[inline]
pub(super) fn handle_puback(
    cx: &mut Context,
    sessions: &mut Sessions,
    groups: &mut SharedGroups,
    client: Client,
    ack: &Ack<'_>,
) -> Result<(), Violation> {
    let inflight = &mut sessions[client.session].inflight;
    let Some(delivery) = inflight.find(ack.packet_id) else { return Ok(()) };
    if delivery.options.qos != QoS::AtLeastOnce {
        return Err(Violation::WrongAcknowledgement("PUBACK", ack.packet_id));
    }
    if let Some((queue, offset)) = delivery.loan() {
        groups.settle(queue, offset);
    }
    let source = delivery.source;
    inflight.remove(delivery.sequence);
    cx.stats.messages_inflight -= 1;
    cx.note_delivered(source);
    sessions.note_progress(client.session);
    Ok(())
}

pub(super) fn handle_pubrec(
    state: &mut State,
    client: Client,
    ack: &Ack<'_>,
) -> Result<(), Violation> {
    let session = &mut state.sessions[client.session];
    let delivery = session.inflight.find(ack.packet_id);
    let source = delivery.map(|delivery| delivery.source);
    if let Some(delivery) = delivery {
        if delivery.options.qos != QoS::ExactlyOnce {
            return Err(Violation::WrongAcknowledgement("PUBREC", ack.packet_id));
        }
        if ack.reason.is_error() {
            // A refused message counts as acknowledged [MQTT5-4.4.0-2].
            session.change(&mut state.cx.journal, SessionChange::Completed(delivery.sequence));
            state.cx.stats.messages_inflight -= 1;
        } else if delivery.stage != Stage::Released {
            session.change(&mut state.cx.journal, SessionChange::Released(delivery.sequence));
        }
    }
    if !ack.reason.is_error() {
        let (gate, pubrel) = (session.gate(), answer(ack.packet_id, source.is_some()));
        state.recipient(client).acknowledge(gate, &Packet::PubRel(pubrel));
    }
    source.into_iter().for_each(|source| state.cx.note_delivered(source));
    Ok(())
}

pub(super) fn handle_pubrel(state: &mut State, client: Client, ack: &Ack<'_>) {
    let session = &mut state.sessions[client.session];
    let is_known = session.holds_receipt(ack.packet_id);
    if is_known {
        session.change(&mut state.cx.journal, SessionChange::ReceiptReleased(ack.packet_id));
        // The publish may have come on an earlier connection.
        let unreleased = &mut state.connections[client.connection].unreleased;
        *unreleased = unreleased.saturating_sub(1);
    }
    let gate = session.gate();
    state.recipient(client).acknowledge(gate, &Packet::PubComp(answer(ack.packet_id, is_known)));
}

pub(super) fn handle_pubcomp(
    cx: &mut Context,
    sessions: &mut Sessions,
    client: Client,
    ack: &Ack<'_>,
) -> Result<(), Violation> {
    let session = &mut sessions[client.session];
    let Some(delivery) = session.inflight.find(ack.packet_id) else { return Ok(()) };
    if delivery.stage != Stage::Released {
        return Err(Violation::WrongAcknowledgement("PUBCOMP", ack.packet_id));
    }
    session.change(&mut cx.journal, SessionChange::Completed(delivery.sequence));
    cx.stats.messages_inflight -= 1;
    sessions.note_progress(client.session);
    Ok(())
}

fn answer(packet_id: PacketId, is_known: bool) -> Ack<'static> {
    let reason =
        if is_known { ReasonCode::SUCCESS } else { ReasonCode::PACKET_IDENTIFIER_NOT_FOUND };
    Ack { reason, ..Ack::new(packet_id) }
}
