//! The operations on the local session of a bridge's lane that no MQTT packet can express.

use mqtt_codec::{FilterBuf, PacketId, Properties, PropertiesBuf, Property, QoS, Topic};
use segment_store::{Offset, QueueId};

use super::queues::QueueError;
use crate::access::{ClientKey, Owner, lane_id, split_lane};
use crate::context::Context;
use crate::delivery::{StoredBridge, bridge_client_id};
use crate::ids::{Sequence, SessionId};
use crate::log::{
    BridgeChange, Markers, Prefixes, Record, RemoteSession, SessionChange, Stage, StoredLetter,
    StoredMessage, Usage,
};
use crate::message::Message;
use crate::mqtt::{self, State};

/// The prefix of a dead letter's cause, if the message came from the remote broker.
const INCOMING_CAUSE: &str = "incoming: ";
/// The key of the user property that carries an outgoing replayed letter's topic.
const OUTGOING_LABEL: &str = "";
const INCOMING_LABEL: &str = "in";
/// How far `skip_sequences` may move the next sequence number past the oldest one in use.
const MAX_SKIPPED_SPAN: u64 = 48 << 10;

/// One lane's local session and stored state, from [`Queues::bridge`](super::Queues::bridge).
pub struct BridgeSession<'a> {
    state: &'a mut State,
    name: &'a str,
    client_id: String,
    id: Option<SessionId>,
}

/// A message that its destination broker will never accept.
#[derive(Debug, Clone, Copy)]
#[expect(clippy::exhaustive_structs, reason = "callers write it as a literal")]
pub struct Rejection<'a> {
    /// The message's topic on the broker that it came from.
    pub topic: Topic<'a>,
    /// The properties to send again if the message is replayed.
    pub properties: Properties<'a>,
    /// The payload.
    pub payload: &'a [u8],
    /// What the other broker did, or which of its limits stands in the way.
    pub cause: &'a str,
    /// How many times the message was refused.
    pub attempts: u32,
}

impl<'a> BridgeSession<'a> {
    pub(crate) fn new(state: &'a mut State, name: &'a str) -> Self {
        let client_id = bridge_client_id(name);
        Self { id: find(state, &client_id), state, name, client_id }
    }

    /// Whether the bridge has a local session, and so collects messages.
    pub fn exists(&self) -> bool {
        self.id.is_some()
    }

    /// What was last recorded about the bridge's session on the remote broker.
    pub fn remote_session(&self) -> RemoteSession {
        self.stored().map(|bridge| bridge.remote.clone()).unwrap_or_default()
    }

    /// Records the state of the remote session, unless that would change nothing.
    pub fn set_remote_session(&mut self, remote: &RemoteSession) {
        if self.stored().is_none_or(|bridge| bridge.remote != *remote) {
            self.record(BridgeChange::RemoteSession(self.name, remote.clone()));
        }
    }

    /// The recorded marker subscriptions, by which the bridge recognises its remote session.
    pub fn markers(&self) -> Markers {
        self.stored().map(|bridge| bridge.markers.clone()).unwrap_or_default()
    }

    /// Records `markers`, unless that would change nothing.
    pub fn set_markers(&mut self, markers: &Markers) {
        if self.markers() != *markers {
            self.record(BridgeChange::Markers(self.name, markers.clone()));
        }
    }

    /// The recorded topic prefixes, under which messages may still wait.
    pub fn prefixes(&self) -> Prefixes {
        self.stored().map(|bridge| bridge.prefixes.clone()).unwrap_or_default()
    }

    /// Records `prefixes`, unless that would change nothing.
    pub fn set_prefixes(&mut self, prefixes: &Prefixes) {
        if self.prefixes() != *prefixes {
            self.record(BridgeChange::Prefixes(self.name, prefixes.clone()));
        }
    }

    /// The remote filters whose messages this lane leaves to more urgent ones.
    pub fn ceded(&self) -> Vec<FilterBuf> {
        self.stored().map(|bridge| bridge.ceded.clone()).unwrap_or_default()
    }

    /// Records the ceded filters, unless that would change nothing.
    pub fn set_ceded(&mut self, filters: &[FilterBuf]) {
        if self.ceded() != filters {
            self.record(BridgeChange::Ceded(self.name, filters.into()));
        }
    }

    /// What was last recorded of the bridge's budgets.
    pub fn usage(&self) -> Vec<Usage> {
        self.stored().map(|bridge| bridge.usage.clone()).unwrap_or_default()
    }

    /// Records `usage`, unless that would change nothing.
    pub fn set_usage(&mut self, usage: &[Usage]) {
        if self.usage() != usage {
            self.record(BridgeChange::Usage(self.name, usage.into()));
        }
    }

    /// The bridge's named lanes that have a local session, whether or not they are still configured.
    pub fn lanes(&self) -> Vec<String> {
        let all = self.state.dispatching.bridges.lanes_of(self.name);
        all.filter(|lane| find(self.state, &lane_id(&self.client_id, lane)).is_some())
            .map(Into::into)
            .collect()
    }

    /// The QoS that the lane last had its messages at.
    pub fn qos(&self) -> Option<QoS> {
        Some(self.state.sessions[self.id?].subscriptions().at(0)?.options.qos)
    }

    /// How many messages a newer one has replaced in this lane, since the broker started.
    pub fn replaced(&self) -> u64 {
        let lane = self.id.and_then(|id| self.state.sessions[id].lane.as_ref());
        lane.map_or(0, |lane| lane.latest.replaced)
    }

    /// Whether the lane has read all that waited for it, and has no exchange unfinished.
    pub fn is_drained(&self) -> bool {
        self.id.map(|id| &self.state.sessions[id]).is_none_or(|session| {
            session.reader.is_live()
                && session.inflight.len() == 0
                && session.receipts().next().is_none()
                && !session.subscriptions().has_cursor()
                && session.latest().is_none_or(|latest| latest.iter().next().is_none())
        })
    }

    /// Ends the local session of a lane that is drained and no longer configured.
    pub fn end(&mut self) {
        let Some(id) = self.id.take() else { return };
        if let Some(connection) = self.state.sessions[id].connection {
            mqtt::close(self.state, connection, mqtt::Cause::Administrator);
        }
        mqtt::end_session(self.state, id);
    }

    /// Sends the lane whatever has become due with time, such as after its `min_interval`.
    pub fn pump(&mut self) {
        if let Some(connection) = self.id.and_then(|id| self.state.sessions[id].connection) {
            mqtt::pump(self.state, connection);
        }
    }

    fn stored(&self) -> Option<&StoredBridge> {
        self.state.dispatching.bridges.get(self.name)
    }

    fn record(&mut self, change: BridgeChange<'_>) {
        self.state.cx.journal.append(&Record::Bridge(change.clone()));
        self.state.dispatching.bridges.apply(change);
    }

    /// Sets how many deliveries the bridge's connection may have unacknowledged.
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

    /// The sequence number of the next delivery. Sequence numbers only grow.
    pub fn next_sequence(&self) -> u64 {
        self.id.map_or(0, |id| self.state.sessions[id].inflight.next_sequence().0)
    }

    /// The packet id that the delivery with this number gets.
    pub fn packet_id(sequence: u64) -> PacketId {
        Sequence(sequence).packet_id()
    }

    /// Skips a `random` count of sequence numbers, and so their packet ids. It stops well short of
    /// the oldest id in use, or one message that is never acknowledged would block all others.
    pub fn skip_sequences(&mut self, random: u64) {
        let State { cx, sessions, .. } = &mut *self.state;
        if let Some(session) = self.id.map(|id| &mut sessions[id]) {
            let next = session.inflight.next_sequence();
            let oldest = session.inflight.iter().next().map_or(next, |first| first.sequence);
            let room = MAX_SKIPPED_SPAN.saturating_sub(next.0 - oldest.0);
            session.inflight.skip_sequences(random.checked_rem(room).unwrap_or(0));
            session.reserve_sequences(&mut cx.journal);
        }
    }

    /// Packet ids for SUBSCRIBE and UNSUBSCRIBE: those that deliveries will reach last.
    pub fn spare_ids<const N: usize>(&self) -> [PacketId; N] {
        let oldest = self.id.map_or(Sequence(0), |id| {
            let inflight = &self.state.sessions[id].inflight;
            inflight.iter().next().map_or(inflight.next_sequence(), |first| first.sequence)
        });
        std::array::from_fn(|back| {
            Sequence(oldest.0 + u64::from(u16::MAX) - 1 - back as u64).packet_id()
        })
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

    /// Stores a dead letter in the bridge's list and each of `queues`. Call [`Self::give_up`] next.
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
        let (dispatcher, unix_ms) = (split_lane(&self.client_id).0, clock.unix_ms());
        let letter = StoredLetter { dispatcher, cause, attempts, unix_ms, topic, payload };
        let record = Record::Bridge(BridgeChange::DeadLetter(letter, properties));
        dispatching.dead_letters.append(journal, dispatcher, queues, &record);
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

    /// The store's total size: its used bytes and its free space.
    pub fn store_bytes(&self) -> u64 {
        self.state.cx.capacity.size_bytes()
    }

    /// Records a delivery as finished in the same batch as its dead letter, so that a crash neither
    /// loses the message nor leaves it in both places. The bridge must still ack it.
    pub fn give_up(&mut self, packet_id: PacketId) {
        let State { cx, sessions, .. } = &mut *self.state;
        let Some(session) = self.id.map(|id| &mut sessions[id]) else { return };
        let Some(delivery) = session.inflight.find(packet_id).cloned() else { return };
        if delivery.options.qos == QoS::ExactlyOnce {
            session.change(&mut cx.journal, SessionChange::Released(delivery.sequence));
        } else {
            session.inflight.remove(delivery.sequence);
            session.record_progress(&mut cx.journal);
            cx.stats.messages_inflight -= 1;
        }
        cx.note_delivered(delivery.source);
    }

    /// Whether the bridge subscribes to its replay topic, which [`Self::replay`] needs.
    pub(crate) fn takes_replays(&self) -> bool {
        let queue = QueueId::named(&self.client_id);
        self.id.is_some_and(|id| self.state.sessions[id].subscriptions().get(queue).is_some())
    }

    /// The named lane that takes `topic` now, if any does.
    fn lane_for(&self, topic: Topic<'_>) -> Option<SessionId> {
        let lanes = self.state.dispatching.bridges.lanes_of(self.name);
        let mut sessions =
            lanes.filter_map(|lane| find(self.state, &lane_id(&self.client_id, lane)));
        sessions
            .find(|id| self.state.sessions[*id].lane.as_ref().is_some_and(|lane| lane.takes(topic)))
    }

    /// Queues a letter for this bridge alone, in the form that [`open_replay`] reads. The retain
    /// flag is cleared, since the remote broker may have a newer value by now.
    pub(crate) fn replay(&mut self, letter: &StoredLetter<'_>, original: Properties<'_>) {
        let is_incoming = letter.cause.starts_with(INCOMING_CAUSE);
        let Some(id) = self.lane_for(letter.topic).filter(|_| !is_incoming).or(self.id) else {
            return;
        };
        let State { cx, sessions, router, .. } = &mut *self.state;
        let (journal, client_id) = (&mut cx.journal, sessions[id].client_id.clone());
        let route = client_id.parse().ok().and_then(|filter| router.find(&filter));
        let (Some(route), Ok(topic)) = (route, Topic::new(&client_id)) else { return };
        let mut properties = PropertiesBuf::new();
        let key = if is_incoming { INCOMING_LABEL } else { OUTGOING_LABEL };
        let label = Property::UserProperty(key, letter.topic.as_str());
        properties.push(label).expect("a topic fits a property");
        properties.extend_from(original);
        let (qos, properties) = (QoS::ExactlyOnce, properties.as_properties());
        let message = Message { qos, properties, ..Message::plain(topic, letter.payload) };
        let stored = StoredMessage::plain(message);
        let offset = journal.append_to(&[router[route].queue], &Record::Message(stored));
        router[route].end = offset.next();
        let (reader, subscriptions) = sessions[id].reader_and_subscriptions();
        reader.leave_in_log(subscriptions, &[router[route].queue], offset);
        if let Some(connection) = sessions[id].connection {
            mqtt::pump(self.state, connection);
        }
    }
}

fn find(state: &State, client_id: &str) -> Option<SessionId> {
    state.sessions.find(&ClientKey { client_id: client_id.into(), owner: Owner::Bridge })
}

/// The original topic and properties of a replayed dead letter, given the properties that it
/// arrived with. A bridge receives such letters on the topic that equals its client id.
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
        let (topic, original) = open_replay(stored).unwrap();
        assert_eq!(topic.as_str(), "a/b");
        assert!(original.eq([Property::PayloadFormatIndicator(true)]));
    }
}
