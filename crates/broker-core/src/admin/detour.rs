//! Changing what one reader takes: skipping a message, and rewinding into the history.

use mqtt_codec::QoS;
use segment_store::Offset;

use super::{Admin, BacklogOf, Waiting};
use crate::access::{Owner, split_lane};
use crate::delivery::{Client, SKIPPED, queue_of};
use crate::dispatch::{QueueError, Receipt, rewind};
use crate::event::Subject;
use crate::history::Coverage;
use crate::ids::{ReaderId, SessionId};
use crate::log::{
    BridgeChange, DeadMessage, DispatchChange, Record, SessionChange, SkippedFor, SkippedLetter,
    Stage, StoredLetter, Topics,
};
use crate::mqtt::{self, State};
use crate::position::Position;

impl Admin<'_> {
    /// Takes a message out of a backlog, even if it is in flight, and keeps it as a dead letter: in
    /// the list of its dispatcher or bridge, or else under [`SKIPPED`]. Other readers still get it.
    pub fn skip(&mut self, of: BacklogOf<'_>, waiting: &Waiting) -> Result<Receipt, QueueError> {
        let (message, offset) = (&waiting.message, Offset::new(waiting.message.offset));
        let id = match of {
            BacklogOf::Dispatcher(name, _) => {
                let found = self.state.dispatching.dispatchers.find(name);
                let definition = &found.ok_or(QueueError::UnknownDispatcher)?.definition;
                let replayed =
                    Some(definition.replay_queue()).filter(|queue| waiting.queues.contains(queue));
                ReaderId::Dispatcher(
                    definition.id,
                    replayed.unwrap_or(queue_of(message.topic.as_topic())),
                )
            }
            _ => self.readers_of(of)?[0],
        };
        let state = &mut *self.state;
        let bytes = message.topic.as_str().len() + message.payload.len();
        if !state.cx.capacity.admit(&state.cx.journal, bytes) {
            return Err(QueueError::Full);
        }
        if !take_out(state, id, offset) {
            return Err(QueueError::NotWaiting);
        }
        let cause = format!("skipped by an administrator for {}", state.readers().name(id));
        tracing::warn!(offset = message.offset, topic = ?message.topic.as_str(), "a message is {cause}");
        keep_letter(state, id, waiting, &cause);
        state.cx.note_released(offset);
        mqtt::resume_reader(state, id);
        Ok(Receipt::new(&mut state.cx))
    }

    /// Gives a reader again what the histories have of its topics from `position` on. What its
    /// backlog has too comes once. A dispatcher is rewound in all its topics.
    pub fn rewind(
        &mut self,
        of: BacklogOf<'_>,
        position: Position,
    ) -> Result<(Coverage, Receipt), QueueError> {
        let coverage = match of {
            BacklogOf::Dispatcher(name, _) => {
                let id = self
                    .state
                    .dispatching
                    .find_dispatcher(name)
                    .ok_or(QueueError::UnknownDispatcher)?;
                if !self.state.cx.has_topic_index {
                    return Err(QueueError::NoTopicIndex);
                }
                rewind::begin(self.state, id, position)
            }
            _ => {
                let id = self.readers_of(of)?[0];
                replay_to(self.state, id, position)
            }
        };
        if coverage == Coverage::Nothing {
            return Err(QueueError::NoHistory);
        }
        let reader = match of {
            BacklogOf::Session(name) => name.client_id,
            BacklogOf::Group(filter) => filter.as_str(),
            BacklogOf::Dispatcher(name, _) => name,
        };
        tracing::warn!(?reader, %position, "an administrator is rewinding a reader");
        Ok((coverage, Receipt::new(&mut self.state.cx)))
    }
}

/// The topics of a session or group, and the offset at which a rewind of it ends.
pub(super) fn reach_of_rewind(state: &State, id: ReaderId) -> (Option<Topics>, Offset) {
    let end = state.cx.journal.next_offset();
    let topics = match id {
        ReaderId::Session(id) => state.sessions[id].topics(None),
        ReaderId::Group(queue) => {
            Some(Topics::of(state.groups.get(queue).map(|group| group.filter.clone())))
        }
        ReaderId::Dispatcher(..) => None,
    };
    (topics, end)
}

/// Starts a replay of all that a session or group takes, up to the log's end.
fn replay_to(state: &mut State, id: ReaderId, position: Position) -> Coverage {
    let (topics, end) = reach_of_rewind(state, id);
    let (replay, coverage) = state.cx.plan_replay(topics.as_ref(), position, end);
    match id {
        _ if coverage == Coverage::Nothing => return coverage,
        ReaderId::Session(id) => {
            mqtt::start_replay(state, id, replay, coverage);
            state.sessions[id].record_progress(&mut state.cx.journal);
        }
        ReaderId::Group(queue) => {
            let group = state.groups.get_mut(queue).expect("it has just been found");
            group.reader.start_replay(replay, &state.cx.journal);
            group.record(&mut state.cx.journal);
            if coverage != Coverage::Whole {
                state.cx.report_history_gap(Subject::named(group.filter.as_str()), coverage);
            }
        }
        ReaderId::Dispatcher(..) => {}
    }
    mqtt::resume_reader(state, id);
    coverage
}

/// Makes a reader pass over a message, and records that. Returns whether the message was waiting.
fn take_out(state: &mut State, id: ReaderId, offset: Offset) -> bool {
    let is_to_come = state.readers().get(id).is_some_and(|reader| reader.skip(offset));
    match id {
        ReaderId::Session(id) => {
            // After a rewind, a message may be in flight twice.
            let mut was_sent = state.sessions[id].drop_latest(&mut state.cx.journal, offset);
            while end_delivery(state, id, offset) {
                was_sent = true;
            }
            state.sessions[id].record_progress(&mut state.cx.journal);
            is_to_come || was_sent
        }
        ReaderId::Group(queue) => state.groups.get_mut(queue).is_some_and(|group| {
            let was_sent = group.withdraw(offset);
            group.record(&mut state.cx.journal);
            state.router.members.set_restricted(queue, None);
            group.too_small_bytes = 0;
            is_to_come || was_sent
        }),
        ReaderId::Dispatcher(id, queue) => {
            let dispatching = &mut state.dispatching;
            if let Some(topic) = dispatching.topics.get_mut(queue) {
                topic.record(queue, &mut state.cx.journal);
            }
            if let Some(dispatcher) = dispatching.dispatchers.get_mut(id) {
                dispatcher.schedule.retry_now(queue);
                dispatching.dispatchers.scheduled.insert(id);
            }
            is_to_come
        }
    }
}

/// Ends a session's unacknowledged delivery of the message at `offset`, if it has one.
fn end_delivery(state: &mut State, id: SessionId, offset: Offset) -> bool {
    let session = &mut state.sessions[id];
    let found = session.inflight.iter().find(|delivery| {
        let is_its_own = delivery.stage != Stage::Released && delivery.loan().is_none();
        is_its_own && delivery.source.location().is_some_and(|(_, at)| at == offset)
    });
    let Some(delivery) = found.cloned() else { return false };
    match (session.connection, delivery.options.qos) {
        (Some(connection), _) if delivery.stage == Stage::ToResend => {
            state.session_reader(Client { connection, session: id }).give_up(delivery.sequence);
        }
        // The client may hold the packet id, so it still gets its PUBREL.
        (_, QoS::ExactlyOnce) => {
            session.change(&mut state.cx.journal, SessionChange::Released(delivery.sequence));
        }
        _ => {
            session.inflight.remove(delivery.sequence);
            state.cx.stats.messages_inflight -= 1;
        }
    }
    true
}

fn keep_letter(state: &mut State, id: ReaderId, Waiting { message, .. }: &Waiting, cause: &str) {
    let State { cx, sessions, groups, dispatching, .. } = state;
    let (topic, payload) = (message.topic.as_topic(), &message.payload[..]);
    let (properties, unix_ms) = (message.properties.as_properties(), cx.clock.unix_ms());
    let letter =
        |dispatcher| StoredLetter { dispatcher, cause, attempts: 0, unix_ms, topic, payload };
    let skipped =
        |reader| Record::Skipped(SkippedLetter { reader, properties, letter: letter(SKIPPED) });
    let (owner, attached, record) = match id {
        ReaderId::Session(id) if sessions[id].owner == Owner::Bridge => {
            let (owner, _) = split_lane(&sessions[id].client_id);
            (owner, &[][..], Record::Bridge(BridgeChange::DeadLetter(letter(owner), properties)))
        }
        ReaderId::Session(id) => {
            let reader = SkippedFor::Session(&sessions[id].client_id, sessions[id].owner.clone());
            (SKIPPED, &[][..], skipped(reader))
        }
        ReaderId::Group(queue) => {
            let Some(group) = groups.get(queue) else { return };
            (SKIPPED, &[][..], skipped(SkippedFor::Group(group.filter.clone())))
        }
        ReaderId::Dispatcher(id, _) => {
            let Some(dispatcher) = dispatching.dispatchers.get(id) else { return };
            let owner = dispatcher.definition.name.as_str();
            let attached =
                dispatcher.settings.as_ref().map_or(&[][..], |settings| &settings.dead_letters);
            let dead = DeadMessage::new(owner, cause, 0, unix_ms, message.as_stored());
            (owner, attached, Record::Dispatch(DispatchChange::DeadMessage(dead)))
        }
    };
    dispatching.dead_letters.append(&mut cx.journal, owner, attached, &record);
}
