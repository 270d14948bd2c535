//! The client's side of a connection that has no socket.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use broker_core::Status;
use broker_core::access::Login;
use bytes::BufMut;
use mqtt_codec::{
    Connect, Disconnect, Packet, PacketId, Properties, PropertiesBuf, Property, ReasonCode, Version,
};

use super::Message;
use crate::Error;
use crate::engine::{Engine, Link};

/// The broker assigns a client id in place of an empty one.
pub(super) enum Session<'a> {
    Clean(&'a str),
    Persistent(&'a str),
}

/// An in-process MQTT client, which makes one request at a time. It takes messages from the core only
/// when it has none left, so a slow program gets the same backpressure as a slow client.
pub(super) struct LocalConnection {
    link: Link,
    /// The start of a packet that is spread over several transmits.
    unfinished: Vec<u8>,
    messages: VecDeque<(Message, Option<PacketId>)>,
    has_reply: bool,
    /// The first failure that the broker reported, and its text. The connection is then of no use.
    refusal: Option<(ReasonCode, String)>,
}

impl LocalConnection {
    pub(super) async fn open(engine: &Engine, session: Session<'_>) -> Result<Self, Error> {
        let (client_id, expiry_secs) = match session {
            Session::Persistent("") => {
                return Err(Error::refused("a persistent session needs a client id"));
            }
            Session::Persistent(client_id) => (client_id, u32::MAX),
            Session::Clean(client_id) => (client_id, 0),
        };
        let mut properties = PropertiesBuf::new();
        properties.push(Property::SessionExpiryInterval(expiry_secs)).map_err(Error::refused)?;
        let connect = Connect {
            version: Version::V5,
            bridge: false,
            clean_start: expiry_secs == 0,
            keep_alive_secs: 0,
            client_id,
            will: None,
            username: None,
            password: None,
            properties: properties.as_properties(),
        };
        let link = engine.link(None, Login::Embedded);
        let mut connection = Self {
            link,
            unfinished: Vec::new(),
            messages: VecDeque::new(),
            has_reply: false,
            refusal: None,
        };
        connection.request(&Packet::Connect(Box::new(connect)), true).await?;
        Ok(connection)
    }

    /// Sends a packet, and waits for its reply if it has one, and for any backpressure to end.
    pub(super) async fn request(
        &mut self,
        packet: &Packet<'_>,
        has_reply: bool,
    ) -> Result<(), Error> {
        let mut bytes = Vec::new();
        packet.encode(Version::V5, &mut bytes).map_err(Error::refused)?;
        self.has_reply = false;
        self.link.receive(&bytes, &Context::from_waker(Waker::noop()));
        self.wait(|connection| {
            let status = connection.link.output.status;
            // A reply stands even if the broker stopped right after it.
            let is_done = if has_reply {
                connection.has_reply && status != Status::Paused
            } else {
                status == Status::Reading
            };
            is_done.then_some(())
        })
        .await
    }

    pub(super) fn tell(&mut self, packet: &Packet<'_>) {
        let mut bytes = Vec::new();
        packet.encode(Version::V5, &mut bytes).expect("the packet has only fixed fields");
        self.link.receive(&bytes, &Context::from_waker(Waker::noop()));
    }

    pub(super) async fn next_message(&mut self) -> Result<(Message, Option<PacketId>), Error> {
        match self.messages.pop_front() {
            Some(message) => Ok(message),
            None => self.wait(|connection| connection.messages.pop_front()).await,
        }
    }

    async fn wait<T>(&mut self, mut ready: impl FnMut(&mut Self) -> Option<T>) -> Result<T, Error> {
        poll_fn(|cx| {
            loop {
                self.link.refresh(cx);
                let has_read = self.read();
                let is_closed = !has_read && self.link.output.status == Status::Closed;
                match (ready(self), &self.refusal) {
                    (_, Some((ReasonCode::QUOTA_EXCEEDED, _))) => {
                        return Poll::Ready(Err(Error::Full));
                    }
                    (_, Some((ReasonCode::SESSION_TAKEN_OVER, _))) => {
                        return Poll::Ready(Err(Error::TakenOver));
                    }
                    (_, Some((code, reason))) if *code != ReasonCode::SERVER_SHUTTING_DOWN => {
                        return Poll::Ready(Err(Error::refused(reason)));
                    }
                    (Some(result), _) => return Poll::Ready(Ok(result)),
                    _ if is_closed => return Poll::Ready(Err(Error::Stopped)),
                    _ if !has_read => return Poll::Pending,
                    _ => {}
                }
            }
        })
        .await
    }

    /// Decodes the core's next chunk of output, and returns whether there was one.
    fn read(&mut self) -> bool {
        let Some(transmit) = &mut self.link.output.transmit else { return false };
        let mut bytes = std::mem::take(&mut self.unfinished);
        bytes.put(transmit);
        let mut rest = &bytes[..];
        while let Ok(Some((packet, length))) = Packet::decode(rest, Version::V5, usize::MAX) {
            self.handle(&packet);
            rest = &rest[length..];
        }
        self.unfinished = if rest.len() == bytes.len() { bytes } else { rest.into() };
        true
    }

    fn handle(&mut self, packet: &Packet<'_>) {
        let (code, properties) = match packet {
            Packet::Publish(publish) => {
                let topic = publish.topic.expect("no alias was offered").as_str();
                let mut message = Message::new(topic, publish.payload);
                (message.qos, message.retain) = (publish.delivery.qos(), publish.retain);
                return self.messages.push_back((message, publish.delivery.packet_id()));
            }
            Packet::Disconnect(disconnect) => {
                return self.note(disconnect.reason, disconnect.properties);
            }
            Packet::ConnAck(ack) => (ack.reason, ack.properties),
            Packet::PubAck(ack) | Packet::PubRec(ack) | Packet::PubComp(ack) => {
                (ack.reason, ack.properties)
            }
            Packet::SubAck(ack) => (ack.reasons[0], ack.properties),
            _ => return,
        };
        self.has_reply = true;
        self.note(code, properties);
    }

    fn note(&mut self, code: ReasonCode, properties: Properties<'_>) {
        if code.is_error() {
            let text = properties.iter().find_map(|property| match property {
                Property::ReasonString(text) => Some(text.to_owned()),
                _ => None,
            });
            self.refusal.get_or_insert((code, text.unwrap_or_else(|| code.to_string())));
        }
    }
}

impl Drop for LocalConnection {
    fn drop(&mut self) {
        self.tell(&Packet::Disconnect(Disconnect::default()));
    }
}
