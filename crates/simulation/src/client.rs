//! An MQTT client that keeps its side of a session as the standard asks, and tells the model
//! everything that it sends and receives.

mod connection;
mod inbox;
mod random_action;
mod reading;

use std::collections::VecDeque;
use std::num::NonZeroU32;

use broker_core::Position;
use fastrand::Rng;
use mqtt_codec::{
    Ack, ConnAck, Connect, Delivery, Filter, Packet, PacketId, Properties, PropertiesBuf, Property,
    Publish, QoS, ReasonCode, SubAck, Subscribe, SubscribeOptions, Topic, Unsubscribe, Version,
    Will,
};

use self::connection::{Connection, Phase};
use self::inbox::Inbox;
use crate::model::{ClientId, Content, Login, MessageId, Model};
use crate::network::{End, Link, SharedLink};
use crate::plan::{Behaviour, GROUPS, SMALL_PACKET_BYTES};
use crate::report::{Count, note};

/// Subscription changes use this id, which no publish ever reaches.
const REQUEST_ID: PacketId = PacketId::new(u16::MAX).unwrap();

pub(crate) struct Client {
    pub(crate) id: ClientId,
    pub(crate) behaviour: Behaviour,
    connection: Option<Connection>,
    /// The link of an unanswered CONNECT, which may still reach the broker.
    unanswered: Option<SharedLink>,
    /// Publishes still awaiting PUBACK, PUBREC or PUBCOMP, oldest first.
    outbox: VecDeque<Outgoing>,
    inbox: Inbox,
    /// The filters that it has yet to subscribe to in this session.
    wanted: Vec<&'static str>,
    /// Where it will start in the history, if it reads that and gets a new session.
    position: Position,
}

#[derive(Debug, Clone, Copy)]
struct Outgoing {
    packet_id: PacketId,
    message: MessageId,
    is_received: bool,
}

impl Client {
    pub(crate) fn new(id: ClientId, behaviour: Behaviour) -> Self {
        let (outbox, inbox, wanted) = Default::default();
        let position = Position::Earliest;
        Self { id, behaviour, connection: None, unanswered: None, outbox, inbox, wanted, position }
    }

    /// Whether the broker has answered everything, and finished every delivery.
    pub(crate) fn is_finished(&self) -> bool {
        matches!(self.connection, Some(Connection { phase: Phase::Open, request: None, .. }))
            && self.outbox.is_empty()
            && self.inbox.is_empty()
    }

    /// Opens a link, which the caller must hand to the broker.
    fn connect(&mut self, login: Login, model: &mut Model) -> SharedLink {
        // Drop the earlier CONNECT: arriving after this one, it would take the session over.
        self.unanswered.take().inspect(|link| link.borrow_mut().to_broker.reset());
        let will = model.connecting(self.id, &login);
        let payload = will.map(|will| model.payload(will)).unwrap_or_default();
        let delay =
            list(login.will.iter().map(|will| Property::WillDelayInterval(will.delay_secs)));
        let properties = list(
            [Property::SessionExpiryInterval(login.expiry_secs)]
                .into_iter()
                .chain([Property::TopicAliasMaximum(self.behaviour.topic_aliases)])
                .chain(self.behaviour.receive_maximum.map(Property::ReceiveMaximum))
                .chain(login.is_limited.then_some(Property::MaximumPacketSize(SMALL_PACKET_BYTES))),
        );
        let connect = Connect {
            version: self.behaviour.version,
            bridge: false,
            clean_start: login.clean_start,
            keep_alive_secs: login.keep_alive_secs,
            client_id: &self.id.to_string(),
            will: login.will.as_ref().map(|will| Will {
                topic: topic(&will.content),
                payload: &payload,
                qos: will.content.qos,
                retain: will.content.retain,
                properties: delay.as_properties(),
            }),
            username: None,
            password: None,
            properties: properties.as_properties(),
        };
        let link = Link::shared(self.behaviour.socket_bytes);
        let connection = Connection::new(self.id, self.behaviour.version, link.clone());
        self.connection.insert(connection).send(&Packet::Connect(Box::new(connect)), model);
        link
    }

    pub(crate) fn publish(&mut self, content: Content, model: &mut Model) {
        let qos = content.qos;
        let message = model.publishing(self.id, content);
        let outgoing = Outgoing { packet_id: self.free_id(), message, is_received: false };
        self.outbox.extend((qos > QoS::AtMostOnce).then_some(outgoing));
        self.send_publish(outgoing, false, model);
    }

    /// Subscribes, or with no options unsubscribes.
    pub(crate) fn change_subscription(
        &mut self,
        name: &'static str,
        options: Option<SubscribeOptions>,
        model: &mut Model,
    ) {
        let Some(connection) = &mut self.connection else { return };
        let (packet_id, filter) = (REQUEST_ID, Filter::new(name).expect("the filter is valid"));
        let group = GROUPS.iter().position(|group| *group == name);
        let id = group.map(|index| NonZeroU32::MIN.saturating_add(index as u32));
        let properties = list(id.map(Property::SubscriptionIdentifier));
        let packet = match options {
            Some(options) => Packet::Subscribe(Subscribe {
                packet_id,
                properties: properties.as_properties(),
                filters: vec![(filter, options)],
            }),
            None => {
                let (properties, filters) = (Properties::EMPTY, vec![filter]);
                Packet::Unsubscribe(Unsubscribe { packet_id, properties, filters })
            }
        };
        connection.request = Some(name);
        connection.send(&packet, model);
        model.subscribing(self.id, name, options);
    }

    /// Reads what has arrived. Returns whether anything had.
    pub(crate) fn read(&mut self, rng: &mut Rng, model: &mut Model) -> bool {
        let Some(connection @ Connection { is_reading: true, .. }) = &mut self.connection else {
            return false;
        };
        let bytes = match connection.receive(rng) {
            Ok(None) => return false,
            Ok(Some(bytes)) => bytes,
            Err(end) => {
                note!(model.report, "{} finds its link {end:?}", self.id);
                if end == End::Closed {
                    model.closed_by_broker(self.id);
                }
                self.hang_up(model);
                return true;
            }
        };
        let mut rest = &bytes[..];
        loop {
            match Packet::decode(rest, self.behaviour.version, usize::MAX) {
                Ok(Some((packet, length))) => {
                    self.handle(&packet, model);
                    rest = &rest[length..];
                }
                Ok(None) => break,
                Err(error) => break model.report.fail(format!("{} reads: {error}", self.id)),
            }
        }
        self.connection.iter_mut().for_each(|connection| connection.unfinished = rest.to_vec());
        if !self.behaviour.is_lazy {
            self.acknowledge(usize::MAX, model);
        }
        true
    }

    pub(crate) fn lose_link(&mut self, rng: &mut Rng, model: &mut Model) {
        let Some(connection) = &self.connection else { return };
        note!(model.report, "{}'s link is cut", self.id);
        model.report.count(Count::Cuts);
        model.link_ended(self.id);
        connection.link.borrow_mut().cut(rng);
    }

    /// Resets the link, losing what the broker wrote and this client has not read.
    pub(crate) fn lose_unread(&self) {
        self.connection
            .iter()
            .for_each(|connection| connection.link.borrow_mut().to_client.reset());
    }

    fn hang_up(&mut self, model: &mut Model) {
        let Some(connection) = self.connection.take() else { return };
        model.link_ended(self.id);
        connection.close();
        self.unanswered = (connection.phase == Phase::Connecting).then_some(connection.link);
    }

    /// Sends up to `most` of the acknowledgements that it owes. Returns whether it owed any.
    pub(crate) fn acknowledge(&mut self, most: usize, model: &mut Model) -> bool {
        let Some(connection @ Connection { phase: Phase::Open, .. }) = &self.connection else {
            return false;
        };
        let replies = std::iter::from_fn(|| self.inbox.next_reply()).take(most);
        replies.map(|reply| connection.send(&reply, model)).count() > 0
    }

    fn handle(&mut self, packet: &Packet<'_>, model: &mut Model) {
        let Some(connection) = &mut self.connection else { return };
        if !matches!(packet, Packet::Publish(_)) {
            note!(model.report, "{} <- {packet}", self.id);
        }
        let is_connecting = connection.phase == Phase::Connecting;
        let is_expected = match packet {
            Packet::ConnAck(connack) if is_connecting => self.handle_connack(connack, model),
            _ if is_connecting => false,
            Packet::Publish(publish) => {
                self.inbox.handle_publish(self.id, &self.behaviour, publish, model);
                true
            }
            Packet::PubRel(ack) => {
                model.report.count(Count::Releases);
                self.inbox.handle_pubrel(ack.packet_id);
                true
            }
            Packet::PubAck(ack) => self.handle_ack(ack, QoS::AtLeastOnce, model),
            Packet::PubRec(ack) => self.handle_ack(ack, QoS::ExactlyOnce, model),
            Packet::PubComp(ack) => {
                let index = self.outbox.iter().position(|sent| sent.packet_id == ack.packet_id);
                index
                    .and_then(|index| self.outbox.remove(index))
                    .is_some_and(|sent| sent.is_received)
            }
            Packet::SubAck(SubAck { reasons, .. }) | Packet::UnsubAck(SubAck { reasons, .. }) => {
                let filter = connection.request.take();
                self.wanted.retain(|wanted| Some(*wanted) != filter);
                if reasons.iter().any(|reason| reason.is_error()) {
                    model.may_have_lacked_room(self.id)
                } else {
                    filter.inspect(|filter| model.subscribed(self.id, filter)).is_some()
                }
            }
            Packet::PingResp => {
                connection.pinged_ms.take().inspect(|at| model.heard(self.id, *at)).is_some()
            }
            Packet::Disconnect(last) => {
                [ReasonCode::KEEP_ALIVE_TIMEOUT, ReasonCode::SERVER_SHUTTING_DOWN]
                    .contains(&last.reason)
                    || !connection.refused_topics.is_empty()
            }
            _ => false,
        };
        if !is_expected {
            model.report.fail(format!("{} got an unexpected {packet}", self.id));
        }
    }

    fn handle_connack(&mut self, connack: &ConnAck<'_>, model: &mut Model) -> bool {
        let Some(connection) = &mut self.connection else { return false };
        if connack.reason.is_error() {
            model.needs_room(self.id);
            // The broker closes a refused connection, even if it has room again by then.
            model.link_ended(self.id);
            return model.may_have_lacked_room(self.id);
        }
        connection.open(connack.properties);
        if model.connected(self.id, connack.session_present) {
            self.inbox.resume(model);
        } else {
            (self.outbox, self.inbox) = Default::default();
            self.wanted.clone_from(&self.behaviour.filters);
        }
        // [MQTT-4.4.0-1]
        for outgoing in self.outbox.clone() {
            if outgoing.is_received {
                self.inbox.owe(Packet::PubRel(Ack::new(outgoing.packet_id)));
            } else {
                model.resending(outgoing.message);
                self.send_publish(outgoing, true, model);
            }
        }
        self.subscribe_to_read(model);
        true
    }

    /// Handles a PUBACK (`qos` 1) or a PUBREC (`qos` 2). Returns whether it was expected.
    fn handle_ack(&mut self, ack: &Ack<'_>, qos: QoS, model: &mut Model) -> bool {
        // [MQTT-4.6.0-2] [MQTT-4.6.0-3]
        let awaits = |sent: &Outgoing| !sent.is_received && model.content(sent.message).qos == qos;
        let index = self.outbox.iter().position(awaits);
        let Some(index) = index.filter(|index| self.outbox[*index].packet_id == ack.packet_id)
        else {
            return false;
        };
        let Some(connection) = &mut self.connection else { return false };
        let message = self.outbox[index].message;
        let topic = model.content(message).topic.clone();
        if ack.reason == ReasonCode::QUOTA_EXCEEDED {
            connection.refused_topics.insert(topic);
            model.refused(message);
            self.outbox.remove(index);
            return true;
        }
        // After a refusal, only a resend may succeed on that topic. A new message would overtake
        // the retry.
        let is_in_turn = !connection.refused_topics.contains(&topic) || model.was_resent(message);
        model.acknowledged(message);
        if qos == QoS::ExactlyOnce {
            self.outbox[index].is_received = true;
            self.inbox.owe(Packet::PubRel(Ack::new(ack.packet_id)));
        } else {
            self.outbox.remove(index);
        }
        is_in_turn && !ack.reason.is_error()
    }

    fn send_publish(&mut self, outgoing: Outgoing, dup: bool, model: &mut Model) {
        let Some(connection) = &self.connection else { return };
        let Outgoing { packet_id, message, .. } = outgoing;
        let (content, payload) = (model.content(message).clone(), model.payload(message));
        let properties = list(content.expiry_secs.map(Property::MessageExpiryInterval));
        let packet = Packet::Publish(Publish {
            topic: Some(topic(&content)),
            delivery: match content.qos {
                QoS::AtMostOnce => Delivery::AtMostOnce,
                QoS::AtLeastOnce => Delivery::AtLeastOnce(packet_id),
                QoS::ExactlyOnce => Delivery::ExactlyOnce(packet_id),
            },
            dup,
            retain: content.retain,
            properties: properties.as_properties(),
            payload: &payload,
        });
        model.sending(self.id, message);
        note!(model.report, "{} -> {message} in {packet}", self.id);
        connection.write(&packet);
    }

    /// The lowest free id, so that one which the broker wrongly still holds is soon reused.
    fn free_id(&self) -> PacketId {
        const SEARCHED: usize = 64;
        match self.outbox.back() {
            Some(last) if self.outbox.len() > SEARCHED => last.packet_id.next(),
            _ => std::iter::successors(Some(PacketId::FIRST), |id| Some(id.next()))
                .find(|id| self.outbox.iter().all(|sent| sent.packet_id != *id))
                .expect("the ids go on without end"),
        }
    }

    fn is_v5(&self) -> bool {
        self.behaviour.version == Version::V5
    }
}

fn topic(content: &Content) -> Topic<'_> {
    Topic::new(&content.topic).expect("the plan's topics are valid")
}

fn list<'a>(properties: impl IntoIterator<Item = Property<'a>>) -> PropertiesBuf {
    let mut list = PropertiesBuf::new();
    for property in properties {
        list.push(property).expect("the property is in range");
    }
    list
}
