//! What a bridge does to its session that no packet can.

use mqtt_codec::{FilterBuf, PacketId, Properties, PropertiesBuf, Property, QoS, Topic};
use segment_store::{Offset, QueueId};

use super::queues::QueueError;
use crate::access::{ClientKey, Owner};
use crate::context::Context;
use crate::delivery::{Letters, StoredBridge, bridge_client_id};
use crate::ids::{Sequence, SessionId};
use crate::log::{
    BridgeChange, FarSession, Markers, Origin, Prefixes, Record, SessionChange, Stage,
    StoredLetter, StoredMessage,
};
use crate::message::Message;
use crate::mqtt::{self, State};
use crate::subscription::Subscription;

/// What the cause of a dead letter starts with if its message was coming in.
const INCOMING_CAUSE: &str = "incoming: ";
/// The key of the user property that gives a replayed letter's topic, by the way that it was going.
const OUTGOING_LABEL: &str = "";
const INCOMING_LABEL: &str = "in";
/// How far a skip may take the next delivery number past the oldest one in use.
const MAX_SKIPPED_SPAN: u64 = 48 << 10;

/// One bridge's part of the broker, from [`Queues::bridge`](crate::dispatch::Queues::bridge).
pub struct BridgeSession<'a> {
    state: &'a mut State,
    name: &'a str,
    client_id: String,
    id: Option<SessionId>,
}

/// A message that the broker it was meant for will never take.
#[derive(Debug, Clone, Copy)]
#[expect(clippy::exhaustive_structs, reason = "callers write it as a literal")]
pub struct Rejection<'a> {
    /// Its topic on the broker that it came from.
    pub topic: Topic<'a>,
    /// What a replay is to carry along.
    pub properties: Properties<'a>,
    /// Its bytes.
    pub payload: &'a [u8],
    /// What the other broker did, or which of its limits stands in the way.
    pub cause: &'a str,
    /// How many times it was turned down.
    pub attempts: u32,
}

impl<'a> BridgeSession<'a> {
    pub(crate) fn new(state: &'a mut State, name: &'a str) -> Self {
        let client_id = bridge_client_id(name);
        let key = ClientKey { client_id: client_id.as_str().into(), owner: Owner::Bridge };
        Self { id: state.sessions.find(&key), state, name, client_id }
    }

    /// Whether it has a session, and so collects messages.
    pub fn exists(&self) -> bool {
        self.id.is_some()
    }

    /// What was last recorded of its session at the far end.
    pub fn far_session(&self) -> FarSession {
        self.stored().map(|bridge| bridge.far.clone()).unwrap_or_default()
    }

    /// Records `far`, unless that would change nothing.
    pub fn set_far_session(&mut self, far: &FarSession) {
        if self.stored().is_none_or(|bridge| bridge.far != *far) {
            self.record(BridgeChange::FarSession(self.name, far.clone()));
        }
    }

    /// What was last recorded of the markers in its remote session.
    pub fn markers(&self) -> Markers {
        self.stored().map(|bridge| bridge.markers.clone()).unwrap_or_default()
    }

    /// Records `markers`, unless that would change nothing.
    pub fn set_markers(&mut self, markers: &Markers) {
        if self.markers() != *markers {
            self.record(BridgeChange::Markers(self.name, markers.clone()));
        }
    }

    /// The prefixes that were last recorded.
    pub fn prefixes(&self) -> Prefixes {
        self.stored().map(|bridge| bridge.prefixes.clone()).unwrap_or_default()
    }

    /// Records `prefixes`, unless that would change nothing.
    pub fn set_prefixes(&mut self, prefixes: &Prefixes) {
        if self.prefixes() != *prefixes {
            self.record(BridgeChange::Prefixes(self.name, prefixes.clone()));
        }
    }

    fn stored(&self) -> Option<&StoredBridge> {
        self.state.dispatching.bridges.get(self.name)
    }

    fn record(&mut self, change: BridgeChange<'_>) {
        self.state.cx.journal.append(&Record::Bridge(change.clone()));
        self.state.dispatching.bridges.apply(change);
    }

    /// Sets how many deliveries its connection may have unacknowledged.
    pub fn set_window(&mut self, window: u16) {
        if let Some(connection) = self.id.and_then(|id| self.state.sessions[id].connection) {
            self.state.connections[connection].negotiated.window = window;
            mqtt::pump(self.state, connection);
        }
    }

    /// The packet ids of the QoS 2 messages that have come in and await their PUBREL.
    pub fn receipts(&self) -> Vec<PacketId> {
        self.id.into_iter().flat_map(|id| self.state.sessions[id].receipts()).collect()
    }

    /// The packet id of each unfinished delivery, and whether it is at QoS 2 and awaits its PUBREC.
    pub fn deliveries(&self) -> Vec<(PacketId, bool)> {
        let all = self.id.into_iter().flat_map(|id| self.state.sessions[id].inflight.iter());
        Vec::from_iter(all.map(|delivery| {
            let is_once = delivery.options.qos == QoS::ExactlyOnce;
            (delivery.sequence.packet_id(), is_once && delivery.stage != Stage::Released)
        }))
    }

    /// The number of its next delivery. Deliveries are numbered in order, without end.
    pub fn next_sequence(&self) -> u64 {
        self.id.map_or(0, |id| self.state.sessions[id].inflight.next_sequence().0)
    }

    /// The packet id that the delivery with this number gets.
    pub fn packet_id(sequence: u64) -> PacketId {
        Sequence(sequence).packet_id()
    }

    /// Passes over some delivery numbers, and so their packet ids. It stops well short of the oldest
    /// id in use, or a message that is never acknowledged would keep all others from being sent.
    pub fn skip_sequences(&mut self, random: u64) {
        let State { cx, sessions, .. } = &mut *self.state;
        let journal = &mut cx.journal;
        if let Some(session) = self.id.map(|id| &mut sessions[id]) {
            let next = session.inflight.next_sequence();
            let oldest = session.inflight.iter().next().map_or(next, |first| first.sequence);
            let room = MAX_SKIPPED_SPAN.saturating_sub(next.0 - oldest.0);
            session.inflight.skip_sequences(random.checked_rem(room).unwrap_or(0));
            session.reserve_sequences(journal);
        }
    }

    /// The packet ids that deliveries will come to last, for SUBSCRIBE and UNSUBSCRIBE.
    pub fn spare_ids(&self) -> [PacketId; 4] {
        let oldest = self.id.map_or(Sequence(0), |id| {
            let inflight = &self.state.sessions[id].inflight;
            inflight.iter().next().map_or(inflight.next_sequence(), |first| first.sequence)
        });
        [1, 2, 3, 4].map(|back| Sequence(oldest.0 + u64::from(u16::MAX) - back).packet_id())
    }

    /// The offset that the next message will be stored at or after.
    pub fn log_end(&self) -> Offset {
        self.state.cx.journal.next_offset()
    }

    /// Whether the message of an unfinished delivery was stored before `end`.
    pub fn is_stored_before(&self, packet_id: PacketId, end: Offset) -> bool {
        let delivery = self.id.and_then(|id| self.state.sessions[id].inflight.find(packet_id));
        let location = delivery.and_then(|delivery| delivery.source.location());
        location.is_some_and(|(_, offset)| offset < end)
    }

    /// Lets only the subscriptions to `wanted` take new messages. The others keep what already waits
    /// for them, which unsubscribing would drop. Returns those that have nothing left.
    ///
    /// It is due on each connection, before the window opens.
    pub fn take_only(&mut self, wanted: &[FilterBuf]) -> Vec<FilterBuf> {
        let State { cx, sessions, router, .. } = &mut *self.state;
        let journal = &mut cx.journal;
        let Some(session) = self.id.map(|id| &mut sessions[id]) else { return Vec::new() };
        let (now, checkpoint) = (journal.next_offset(), session.reader.checkpoint(journal));
        let mut drained = Vec::new();
        for old in Vec::from_iter(session.subscriptions().iter().map(|(_, own)| own.clone())) {
            let is_wanted = wanted.contains(&old.filter);
            let end = if is_wanted { Offset::MAX } else { old.span.end.min(now) };
            let new = Subscription { span: old.span.start..end, ..old.clone() };
            if !is_wanted {
                session.connection.into_iter().for_each(|own| router.detach(own, &old));
                if new.owed(checkpoint).is_empty() && new.retained.is_none() {
                    drained.push(new.filter.clone());
                }
            }
            if new != old {
                session.change(journal, SessionChange::Subscribed(new));
            }
        }
        drained
    }

    /// Keeps a dead letter, in the bridge's list and in each of `queues`. Then [`let_go`](Self::let_go).
    pub fn set_aside(
        &mut self,
        rejection: Rejection<'_>,
        queues: &[String],
    ) -> Result<(), QueueError> {
        let Rejection { topic, properties, payload, cause, attempts } = rejection;
        let State { cx, dispatching, .. } = &mut *self.state;
        let Context { capacity, journal, clock, .. } = cx;
        let message = Message { properties, ..Message::plain(topic, payload) };
        if !capacity.admit(journal, message.len_bytes() + cause.len()) {
            return Err(QueueError::Full);
        }
        let (dispatcher, unix_ms) = (self.client_id.as_str(), clock.unix_ms());
        let letter = StoredLetter { dispatcher, cause, attempts, unix_ms, topic, payload };
        let lists = queues.iter().map(|name| Letters::Queue(name));
        let record = Record::Bridge(BridgeChange::DeadLetter(letter, properties));
        dispatching.dead_letters.append(
            journal,
            lists.chain([Letters::Dispatcher(dispatcher)]),
            &record,
        );
        Ok(())
    }

    /// As [`set_aside`](Self::set_aside), for a message from the remote broker that this one cannot
    /// take. A replay offers it to this broker again.
    pub fn set_aside_incoming(
        &mut self,
        rejection: Rejection<'_>,
        queues: &[String],
    ) -> Result<(), QueueError> {
        let cause = [INCOMING_CAUSE, rejection.cause].concat();
        self.set_aside(Rejection { cause: &cause, ..rejection }, queues)
    }

    /// What the store takes and could take, together.
    pub fn store_bytes(&self) -> u64 {
        self.state.cx.capacity.size_bytes()
    }

    /// Records a delivery as dealt with, in the same batch as its dead letter, so that a crash neither
    /// loses the message nor leaves it in both places. It is still to be acknowledged as usual.
    pub fn let_go(&mut self, packet_id: PacketId) {
        let State { cx, sessions, .. } = &mut *self.state;
        let Context { journal, stats, .. } = cx;
        let Some(session) = self.id.map(|id| &mut sessions[id]) else { return };
        let Some(delivery) = session.inflight.find(packet_id).cloned() else { return };
        if delivery.options.qos == QoS::ExactlyOnce {
            session.change(journal, SessionChange::Released(delivery.sequence));
        } else {
            session.inflight.remove(delivery.sequence);
            session.record_progress(journal);
            stats.messages_inflight -= 1;
        }
        self.state.cx.note_delivered(delivery.source);
    }

    /// Whether [`Self::replay`] has somewhere to put a letter.
    pub(crate) fn takes_replays(&self) -> bool {
        let queue = QueueId::named(&self.client_id);
        self.id.is_some_and(|id| self.state.sessions[id].subscriptions().get(queue).is_some())
    }

    /// Queues a letter for this bridge alone, as [`open_replay`] reads it. It is not retained, since
    /// it may be older than what the far end holds by now.
    pub(crate) fn replay(&mut self, letter: &StoredLetter<'_>, own: Properties<'_>) {
        let State { cx, sessions, router, .. } = &mut *self.state;
        let journal = &mut cx.journal;
        let route = self.client_id.parse().ok().and_then(|filter| router.find(&filter));
        let (Some(id), Some(route), Ok(topic)) = (self.id, route, Topic::new(&self.client_id))
        else {
            return;
        };
        let mut properties = PropertiesBuf::new();
        let is_incoming = letter.cause.starts_with(INCOMING_CAUSE);
        let key = if is_incoming { INCOMING_LABEL } else { OUTGOING_LABEL };
        let label = Property::UserProperty(key, letter.topic.as_str());
        properties.push(label).expect("a topic fits a property");
        properties.extend_from(own);
        let (qos, properties) = (QoS::ExactlyOnce, properties.as_properties());
        let message = Message { qos, properties, ..Message::plain(topic, letter.payload) };
        let stored = StoredMessage { origin: Origin::Plain, publisher: None, message };
        let offset = journal.append_to(&[router[route].queue], &Record::Message(stored));
        router[route].end = offset.next();
        sessions[id].reader.fall_behind(offset);
        if let Some(connection) = sessions[id].connection {
            mqtt::pump(self.state, connection);
        }
    }
}

/// A replayed dead letter reaches its bridge on the topic that is the bridge's client id. This gives
/// its own topic and properties, from the properties that it came with.
pub fn open_replay(
    properties: Properties<'_>,
) -> Option<(Topic<'_>, impl Iterator<Item = Property<'_>>)> {
    let mut rest = properties.iter();
    let Property::UserProperty(OUTGOING_LABEL | INCOMING_LABEL, topic) = rest.next()? else {
        return None;
    };
    Some((Topic::new(topic).ok()?, rest))
}

/// Whether a replayed dead letter with these properties is meant for this broker.
pub fn is_incoming_replay(properties: Properties<'_>) -> bool {
    matches!(properties.iter().next(), Some(Property::UserProperty(INCOMING_LABEL, _)))
}

impl std::fmt::Debug for BridgeSession<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("BridgeSession").field("name", &self.name).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replayed_letter_keeps_its_topic_in_a_first_property_with_no_name() {
        let stored = Properties::from_bytes(b"\x26\0\0\0\x03a/b\x01\x01").unwrap();
        let (topic, own) = open_replay(stored).unwrap();
        assert_eq!(topic.as_str(), "a/b");
        assert!(own.eq([Property::PayloadFormatIndicator(true)]));
    }
}
