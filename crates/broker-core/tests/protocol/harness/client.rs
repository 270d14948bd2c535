//! A client: single packets where a test is about them, and whole exchanges where it is not.

use std::cell::RefCell;
use std::rc::Rc;

use broker_core::Status;
use itertools::Itertools;
use mqtt_codec::{PropertiesBuf, Property, Version};

use super::driver::Link;
use super::request::Subscription;
use super::{Message, OK, Packet, Reason, Rig, filter};

/// Publishes sent in one read, which is within the broker's Receive Maximum.
const PUBLISH_WINDOW: usize = 1000;

pub(crate) struct Client {
    pub(crate) session_present: bool,
    connack: PropertiesBuf,
    rig: Rig,
    link: Rc<RefCell<Link>>,
}

/// Single packets.
impl Client {
    pub(super) fn new(rig: Rig, link: Rc<RefCell<Link>>) -> Self {
        Self { session_present: false, connack: PropertiesBuf::new(), rig, link }
    }

    pub(crate) fn send(&self, packet: impl Into<Packet>) {
        self.send_all([packet]);
    }

    /// In one read.
    pub(crate) fn send_all(&self, packets: impl IntoIterator<Item: Into<Packet>>) {
        let version = self.link.borrow().version;
        let bytes: Vec<_> = packets.into_iter().map(|one| one.into().to_bytes(version)).collect();
        self.send_bytes(&bytes.concat());
    }

    pub(crate) fn send_bytes(&self, bytes: &[u8]) {
        self.rig.step(|driver| driver.read(&mut self.link.borrow_mut(), bytes));
    }

    pub(crate) fn try_receive(&self) -> Option<Packet> {
        self.link.borrow_mut().inbox.pop_front()
    }

    #[track_caller]
    pub(crate) fn expect(&self, packet: impl Into<Packet>) {
        assert_eq!(self.try_receive(), Some(packet.into()));
    }

    /// Nothing has come, and the connection is open.
    #[track_caller]
    pub(crate) fn expect_nothing(&self) {
        assert_eq!(self.try_receive(), None);
        assert!(self.is_open(), "the connection is closed");
    }

    /// The next packet, which is a PUBLISH. It is left unacknowledged.
    #[track_caller]
    pub(crate) fn message(&self) -> Message {
        match self.try_receive() {
            Some(Packet::Publish(message)) => message,
            other => panic!("expected a PUBLISH, got {other:?}"),
        }
    }

    /// All that has come, which is messages. They are left unacknowledged.
    #[track_caller]
    pub(crate) fn messages(&self) -> Vec<Message> {
        let count = self.link.borrow().inbox.len();
        (0..count).map(|_| self.message()).collect()
    }

    /// The first packet that is not a PUBLISH.
    fn reply(&self) -> Option<Packet> {
        let inbox = &mut self.link.borrow_mut().inbox;
        inbox.remove(inbox.iter().position(|packet| !matches!(packet, Packet::Publish(_)))?)
    }
}

/// Whole exchanges.
impl Client {
    #[track_caller]
    pub(crate) fn accepted(self) -> Self {
        match self.try_receive() {
            Some(Packet::ConnAck(session_present, OK, connack)) => {
                Self { session_present, connack, ..self }
            }
            other => panic!("expected to be accepted, got {other:?}"),
        }
    }

    pub(crate) fn connack_properties(&self) -> Vec<Property<'_>> {
        self.connack.as_properties().iter().collect()
    }

    #[track_caller]
    pub(crate) fn subscribe(&self, text: &str, qos: u8) {
        self.subscribe_with(filter(text, qos));
    }

    #[track_caller]
    pub(crate) fn subscribe_with(&self, subscription: Subscription) {
        let granted = Reason::granted(subscription.options.qos);
        self.send(Packet::Subscribe(1, vec![subscription]));
        assert_eq!(self.reply(), Some(Packet::SubAck(1, vec![granted])));
    }

    #[track_caller]
    pub(crate) fn unsubscribe(&self, filter: &'static str) {
        self.send(Packet::Unsubscribe(1, vec![filter]));
        assert!(matches!(self.reply(), Some(Packet::UnsubAck(1, _))), "no UNSUBACK");
    }

    #[track_caller]
    pub(crate) fn publish(&self, message: Message) {
        self.publish_all([message]);
    }

    #[track_caller]
    pub(crate) fn publish_all(&self, messages: impl IntoIterator<Item = Message>) {
        for window in &messages.into_iter().chunks(PUBLISH_WINDOW) {
            let window = window.zip(1..).map(|(message, id)| message.id(id)).collect_vec();
            let sent = window.iter().map(|message| (message.qos, message.id)).collect_vec();
            self.send_all(window);
            let mut releases = Vec::new();
            for sent in sent.into_iter().filter(|(qos, _)| *qos > 0) {
                match self.reply() {
                    Some(Packet::PubAck(id, reason)) if sent == (1, id) && !reason.is_error() => {}
                    Some(Packet::PubRec(id, reason)) if sent == (2, id) && !reason.is_error() => {
                        releases.push(id);
                    }
                    other => panic!("(QoS, id) {sent:?} was answered with {other:?}"),
                }
            }
            self.exchange(&releases, Packet::PubRel, Packet::PubComp);
        }
    }

    /// Takes each delivery through to its end.
    #[track_caller]
    pub(crate) fn acknowledge(&self, messages: &[Message]) {
        let ids = |qos| messages.iter().filter(move |one| one.qos == qos).map(|one| one.id);
        self.exchange(&ids(2).collect_vec(), Packet::PubRec, Packet::PubRel);
        let pubacks = ids(1).map(|id| Packet::PubAck(id, OK));
        self.send_all(pubacks.chain(ids(2).map(|id| Packet::PubComp(id, OK))));
    }

    /// Receives and acknowledges messages until no more come.
    #[track_caller]
    pub(crate) fn drain(&self) -> Vec<Message> {
        let mut all = Vec::new();
        loop {
            let messages = self.messages();
            if messages.is_empty() {
                assert!(self.is_open(), "the connection is closed");
                return all;
            }
            self.acknowledge(&messages);
            all.extend(messages);
        }
    }

    #[track_caller]
    pub(crate) fn drain_payloads(&self) -> Vec<String> {
        self.drain().into_iter().map(|message| message.payload).collect()
    }

    #[track_caller]
    pub(crate) fn ping(&self) {
        self.send(Packet::PingReq);
        self.expect(Packet::PingResp);
    }

    #[track_caller]
    fn exchange(
        &self,
        ids: &[u16],
        ask: fn(u16, Reason) -> Packet,
        answer: fn(u16, Reason) -> Packet,
    ) {
        if !ids.is_empty() {
            self.send_all(ids.iter().map(|&id| ask(id, OK)));
            ids.iter().for_each(|&id| assert_eq!(self.reply(), Some(answer(id, OK))));
        }
    }
}

/// The connection.
impl Client {
    pub(crate) fn is_open(&self) -> bool {
        self.link.borrow().id.is_some()
    }

    /// Whether the broker has asked that this client not be read.
    pub(crate) fn is_paused(&self) -> bool {
        let id = self.link.borrow().id.expect("the connection is open");
        self.rig.step(|driver| driver.broker.status(id) == Status::Paused)
    }

    /// The properties of every acknowledgement that has come, CONNACK aside.
    pub(crate) fn ack_properties(&self) -> PropertiesBuf {
        self.link.borrow().ack_properties.clone()
    }

    pub(crate) fn received_bytes(&self) -> usize {
        self.link.borrow().received_bytes
    }

    /// From now on the socket takes nothing.
    pub(crate) fn stop_reading(&self) {
        self.link.borrow_mut().is_reading = false;
    }

    /// The socket of a client that has stopped reading takes one more transmit.
    pub(crate) fn read_once(&self) {
        self.link.borrow_mut().spare_transmits = 1;
        self.rig.step(|driver| driver.write(&mut self.link.borrow_mut()));
    }

    pub(crate) fn read_again(&self) {
        self.link.borrow_mut().is_reading = true;
        self.rig.step(|driver| driver.write(&mut self.link.borrow_mut()));
    }

    /// Shuts the sending half of the socket.
    pub(crate) fn stop_sending(&self) {
        let id = self.link.borrow().id.expect("the connection is open");
        self.rig.step(|driver| driver.broker.handle_input_end(id, driver.now));
    }

    pub(crate) fn lose_relay(&self) {
        let id = self.link.borrow().id.expect("the connection is open");
        self.rig.broker(|broker, now| broker.handle_relay_lost(id, now));
    }

    /// Loses the connection without a word.
    pub(crate) fn vanish(&self) {
        self.rig.step(|driver| driver.close(&mut self.link.borrow_mut()));
    }

    pub(crate) fn disconnect(&self) {
        self.disconnect_with(OK, None);
        self.vanish();
    }

    pub(crate) fn disconnect_with(&self, reason: Reason, expiry_secs: Option<u32>) {
        let mut properties = PropertiesBuf::new();
        if let Some(secs) = expiry_secs {
            properties.push(Property::SessionExpiryInterval(secs)).unwrap();
        }
        self.send(Packet::Disconnect(reason, properties));
    }

    /// The broker closed the connection and sent nothing more.
    #[track_caller]
    pub(crate) fn expect_closed(&self) {
        assert_eq!(self.try_receive(), None);
        assert!(!self.is_open(), "the connection is open");
    }

    /// The broker closed the connection, and at version 5 gave this reason first.
    #[track_caller]
    pub(crate) fn expect_disconnect(&self, reason: Reason) {
        if self.link.borrow().version == Version::V5 {
            match self.try_receive() {
                Some(Packet::Disconnect(found, _)) => assert_eq!(found, reason),
                other => panic!("expected a DISCONNECT, got {other:?}"),
            }
        }
        self.expect_closed();
    }

    #[track_caller]
    pub(crate) fn expect_refusal(&self, reason: Reason) {
        match self.try_receive() {
            Some(Packet::ConnAck(false, found, _)) => assert_eq!(found, reason),
            other => panic!("expected a refusal, got {other:?}"),
        }
        self.expect_closed();
    }
}
