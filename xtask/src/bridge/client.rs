//! A blocking client with a persistent session, to publish at one end and listen at the other.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mqtt_client::codec::{
    Ack, Delivery, Filter, Packet, PacketId, Properties, Publish, QoS, Topic,
};
use mqtt_client::{Connection, Event, Options};
use tokio::runtime::{Builder, Runtime};

/// Within every broker's Receive Maximum.
const WINDOW: usize = 20;
/// The longest that a working bridge leaves its listener without a message.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(derive_more::Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Message {
    pub(super) topic: String,
    #[debug("{}", String::from_utf8_lossy(&payload[..payload.len().min(300)]))]
    pub(super) payload: Vec<u8>,
    pub(super) retain: bool,
}

pub(crate) struct Client {
    connection: Connection,
    runtime: Runtime,
}

/// What has come from the broker.
enum Heard {
    Message(Message),
    Done,
}

impl Message {
    pub(crate) fn new(topic: impl Into<String>, payload: impl Into<Vec<u8>>) -> Self {
        Self { topic: topic.into(), payload: payload.into(), retain: false }
    }

    pub(super) fn under(&self, prefix: &str) -> Self {
        Self { topic: format!("{prefix}{}", self.topic), ..self.clone() }
    }
}

impl Client {
    pub(crate) fn open(address: SocketAddr, client_id: &str) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let mut options = Options::new(format!("tcp://{address}").parse()?, client_id);
        (options.clean_start, options.keep_alive_secs) = (false, 0);
        Ok(Self { connection: runtime.block_on(Connection::open(&options))?, runtime })
    }

    pub(super) fn subscribed(mut self, filter: &str, qos: QoS) -> Result<Self> {
        self.connection.subscribe(PacketId::FIRST, [Filter::new(filter)?], qos)?;
        self.await_done()?;
        Ok(self)
    }

    /// Returns once all are acknowledged.
    pub(crate) fn publish(&mut self, messages: &[Message], qos: QoS) -> Result<()> {
        messages.chunks(WINDOW).try_for_each(|batch| self.publish_batch(batch, qos))
    }

    fn publish_batch(&mut self, batch: &[Message], qos: QoS) -> Result<()> {
        let ids = std::iter::successors(Some(PacketId::FIRST), |id| Some(id.next()));
        for (message, id) in batch.iter().zip(ids) {
            let is_once = qos == QoS::ExactlyOnce;
            self.connection.send(&Packet::Publish(Publish {
                topic: Some(Topic::new(&message.topic)?),
                delivery: if is_once {
                    Delivery::ExactlyOnce(id)
                } else {
                    Delivery::AtLeastOnce(id)
                },
                dup: false,
                retain: message.retain,
                properties: Properties::EMPTY,
                payload: &message.payload,
            }))?;
        }
        batch.iter().try_for_each(|_| self.await_done())
    }

    /// As [`publish`](Self::publish), at QoS 1 and with many more in flight.
    pub(super) fn flood(&mut self, messages: &[Message]) -> Result<()> {
        messages.chunks(1000).try_for_each(|batch| self.publish_batch(batch, QoS::AtLeastOnce))
    }

    /// The next message, or none if `patience` passes first.
    pub(super) fn try_receive(&mut self, patience: Duration) -> Result<Option<Message>> {
        match self.hear(patience)? {
            Some(Heard::Done) => bail!("an acknowledgement came for nothing"),
            Some(Heard::Message(message)) => Ok(Some(message)),
            None => Ok(None),
        }
    }

    pub(super) fn receive(&mut self) -> Result<Message> {
        self.try_receive(PATIENCE)?.context("no message came")
    }

    /// Checks that `expected` come, each for the first time in its turn, and nothing else. Returns
    /// how many came again before the last.
    pub(super) fn expect(&mut self, expected: &[Message]) -> Result<usize> {
        let mut repeats = 0;
        for (index, next) in expected.iter().enumerate() {
            let waiting = || format!("waiting for message {index} of {}", expected.len());
            repeats += self.expect_after(&expected[..index], next).with_context(waiting)?;
        }
        Ok(repeats)
    }

    /// Checks that `next` comes, after nothing but repeats of `earlier`. Returns how many of those.
    pub(super) fn expect_after(&mut self, earlier: &[Message], next: &Message) -> Result<usize> {
        let mut repeats = 0;
        while let message = self.receive()?
            && message != *next
        {
            ensure!(earlier.contains(&message), "expected {next:?}, got {message:?}");
            repeats += 1;
        }
        Ok(repeats)
    }

    /// As [`expect`](Self::expect), for messages in several lanes, each with an order of its own.
    /// Topics with the same `lane` are in the same one.
    pub(super) fn expect_lanes(
        &mut self,
        expected: &[Message],
        lane: impl Fn(&str) -> usize,
    ) -> Result<usize> {
        let (mut left, mut seen, mut repeats) =
            (BTreeMap::<_, VecDeque<_>>::new(), HashSet::new(), 0);
        expected
            .iter()
            .for_each(|message| left.entry(lane(&message.topic)).or_default().push_back(message));
        while seen.len() < expected.len() {
            let waiting = || format!("waiting for message {} of {}", seen.len(), expected.len());
            let message = self.receive().with_context(waiting)?;
            let left = left.entry(lane(&message.topic)).or_default();
            if let Some(next) = left.pop_front_if(|next| **next == message) {
                seen.insert(next);
            } else {
                ensure!(seen.contains(&message), "expected {:?}, got {message:?}", left.front());
                repeats += 1;
            }
        }
        Ok(repeats)
    }

    fn await_done(&mut self) -> Result<()> {
        ensure!(matches!(self.hear(PATIENCE)?, Some(Heard::Done)), "no acknowledgement came");
        Ok(())
    }

    fn hear(&mut self, patience: Duration) -> Result<Option<Heard>> {
        let Self { connection, runtime } = self;
        runtime.block_on(async {
            loop {
                let Ok(event) = tokio::time::timeout(patience, connection.next()).await else {
                    return Ok(None);
                };
                let Event::Packet(packet) = event? else { continue };
                let (reply, heard) = answer(&packet)?;
                reply.iter().try_for_each(|reply| connection.send(reply))?;
                if heard.is_some() {
                    return Ok(heard);
                }
            }
        })
    }
}

fn answer(packet: &Packet<'_>) -> Result<(Option<Packet<'static>>, Option<Heard>)> {
    Ok(match packet {
        Packet::Publish(publish) => {
            let topic = publish.topic.context("no topic")?.as_str();
            let message = Message::new(topic, publish.payload);
            let reply = match publish.delivery {
                Delivery::AtMostOnce => None,
                Delivery::AtLeastOnce(id) => Some(Packet::PubAck(Ack::new(id))),
                Delivery::ExactlyOnce(id) => Some(Packet::PubRec(Ack::new(id))),
            };
            (reply, Some(Heard::Message(Message { retain: publish.retain, ..message })))
        }
        Packet::PubAck(ack) | Packet::PubRec(ack) if ack.reason.is_error() => {
            bail!("refused: {}", ack.reason)
        }
        Packet::PubRec(ack) => (Some(Packet::PubRel(Ack::new(ack.packet_id))), None),
        Packet::PubRel(ack) => (Some(Packet::PubComp(Ack::new(ack.packet_id))), None),
        _ => (None, Some(Heard::Done)),
    })
}
