//! Replaying a dead letter to the one session or shared group for which it was skipped.

use mqtt_codec::QoS;
use segment_store::{Offset, QueueId};

use super::queues::QueueError;
use crate::access::ClientKey;
use crate::delivery::{LettersPage, SKIPPED};
use crate::ids::{PACKET_IDS, ReaderId, private_queue};
use crate::log::{
    MAX_PAGE_MESSAGES, Record, SkippedFor, SkippedLetter, Source, Stage, StoredMessage,
};
use crate::message::{DeliveryOptions, Message};
use crate::mqtt::{self, State};

/// The letter of `page` at `offset`, if it was skipped for a session or group.
pub(super) fn letter_at(page: &LettersPage, offset: Offset) -> Option<SkippedLetter<'_>> {
    match Record::decode(page.page.record_from(offset)?.body())? {
        Record::Skipped(skipped) => Some(skipped),
        _ => None,
    }
}

/// The reader that a letter is for, if it still exists and can take a page of them.
pub(super) fn reader_of(
    state: &State,
    skipped: &SkippedLetter<'_>,
) -> Result<ReaderId, QueueError> {
    match &skipped.reader {
        SkippedFor::Session(client_id, owner) => {
            let key = ClientKey { client_id: (*client_id).into(), owner: owner.clone() };
            let id = state.sessions.find(&key).ok_or(QueueError::ReaderEnded)?;
            let inflight = &state.sessions[id].inflight;
            let oldest =
                inflight.iter().next().map_or(inflight.next_sequence(), |first| first.sequence);
            let ids = inflight.next_sequence().0 - oldest.0 + MAX_PAGE_MESSAGES as u64;
            if ids < PACKET_IDS { Ok(ReaderId::Session(id)) } else { Err(QueueError::NoPacketId) }
        }
        SkippedFor::Group(filter) => {
            let queue = QueueId::named(filter.as_str());
            state.groups.get(queue).map(|_| ReaderId::Group(queue)).ok_or(QueueError::ReaderEnded)
        }
    }
}

/// Queues the letter's message at QoS 1, for its reader alone.
pub(super) fn replay(state: &mut State, skipped: &SkippedLetter<'_>) {
    let Ok(reader) = reader_of(state, skipped) else { return };
    let State { cx, sessions, groups, router, .. } = state;
    let SkippedLetter { letter, properties, .. } = *skipped;
    let message = Message { properties, ..Message::plain(letter.topic, letter.payload) };
    let record = Record::Message(StoredMessage::plain(message));
    match reader {
        // Other sessions share its queues, so the message becomes a delivery that is yet to be sent.
        ReaderId::Session(id) => {
            let (session, queue) = (&mut sessions[id], private_queue("replayed", SKIPPED));
            let source = Source::Replayed(queue, cx.journal.append_to(&[queue], &record));
            let subscription_ids = [].into_iter().collect();
            let options =
                DeliveryOptions { qos: QoS::AtLeastOnce, retain: false, subscription_ids };
            let sequence = session.inflight.next_sequence();
            session.start_delivery(&mut cx.journal, options, source);
            session.inflight.set_stage(sequence, Stage::ToResend);
            cx.stats.messages_inflight += 1;
            sessions.note_progress(id);
        }
        ReaderId::Group(queue) => {
            let Some(group) = groups.get_mut(queue) else { return };
            let offset = cx.journal.append_to(&[queue], &record);
            router
                .find(&group.filter)
                .into_iter()
                .for_each(|route| router[route].end = offset.next());
            group.reader.fall_behind(offset);
        }
        ReaderId::Dispatcher(..) => {}
    }
    mqtt::resume_reader(state, reader);
}
