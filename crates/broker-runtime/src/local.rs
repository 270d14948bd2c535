//! Publishing and subscribing from inside the process.
//!
//! An in-process client is an MQTT 5 connection to the core with no socket, so every rule and
//! promise holds for it as for any other.

mod connection;

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use broker_core::BrokerStats;
use broker_core::dispatch::QueueError;
use mqtt_codec::{
    Ack, Delivery, Filter, Packet, PacketId, Properties, Publish, QoS, RetainHandling, Subscribe,
    SubscribeOptions, Topic, TopicError,
};
use parking_lot::Mutex;

use self::connection::{LocalConnection, Session};
use crate::Error;
use crate::engine::Engine;

/// An application message.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Where it is published.
    pub topic: String,
    /// The application's bytes.
    pub payload: Vec<u8>,
    /// The QoS to publish it at, or that it was delivered at.
    pub qos: QoS,
    /// When publishing, asks the broker to retain the message. When receiving, says that it was retained.
    pub retain: bool,
}

impl Message {
    /// A message at QoS 1 that is not retained.
    pub fn new(topic: impl Into<String>, payload: impl Into<Vec<u8>>) -> Self {
        Self { topic: topic.into(), payload: payload.into(), qos: QoS::AtLeastOnce, retain: false }
    }

    /// This message at another QoS.
    #[must_use]
    pub fn with_qos(self, qos: QoS) -> Self {
        Self { qos, ..self }
    }

    /// This message with the retain flag set.
    #[must_use]
    pub fn retained(self) -> Self {
        Self { retain: true, ..self }
    }
}

/// A pool of idle connections for publishing. It grows to the largest number of concurrent calls.
#[derive(Default)]
pub struct Publishers(Mutex<Vec<LocalConnection>>);

impl Publishers {
    /// Publishes a message, and at QoS 1 and 2 waits for its acknowledgement.
    pub async fn publish(&self, engine: &Engine, message: &Message) -> Result<(), Error> {
        let Message { topic, payload, qos, retain } = message;
        let id = PacketId::FIRST;
        let publish = Packet::Publish(Publish {
            topic: Some(Topic::new(topic).map_err(invalid(topic))?),
            delivery: match qos {
                QoS::AtMostOnce => Delivery::AtMostOnce,
                QoS::AtLeastOnce => Delivery::AtLeastOnce(id),
                QoS::ExactlyOnce => Delivery::ExactlyOnce(id),
            },
            dup: false,
            retain: *retain,
            properties: Properties::EMPTY,
            payload,
        });
        let idle = self.0.lock().pop();
        let mut connection = match idle {
            Some(connection) => connection,
            None => LocalConnection::open(engine, Session::Clean("")).await?,
        };
        connection.request(&publish, *qos > QoS::AtMostOnce).await?;
        if *qos == QoS::ExactlyOnce {
            connection.request(&Packet::PubRel(Ack::new(id)), true).await?;
        }
        self.0.lock().push(connection);
        Ok(())
    }

    /// Reads `stats`, and subtracts the idle connections of this pool from its counts of clients.
    pub fn leave_out_idle(&self, stats: impl FnOnce() -> BrokerStats) -> BrokerStats {
        let idle = self.0.lock();
        let mut stats = stats();
        let count = stats.clients_connected.min(idle.len() as u64);
        stats.clients_connected -= count;
        stats.clients_total -= count;
        stats
    }
}

/// Stores a message in its topic's queue, publishes it at QoS 1, and waits for it to be on disk.
pub async fn post(engine: &Engine, topic: &str, content: &[u8]) -> Result<(), Error> {
    let (topic, max_bytes) =
        (Topic::new(topic).map_err(invalid(topic))?, engine.settings().max_packet_bytes);
    if topic.as_str().len() + content.len() > max_bytes {
        let reason = format!("the message is larger than max_packet_bytes, {max_bytes} bytes");
        return Err(Error::Refused { reason });
    }
    let receipt =
        engine.queues(|queues| queues.post(topic, content))?.map_err(|cause| match cause {
            QueueError::Full => Error::Full,
            other => Error::refused(other),
        })?;
    engine.durable(receipt).await
}

/// Ends the sessions of `client_id`, whichever users they belong to.
pub async fn end_session(engine: &Engine, client_id: &str) -> Result<(), Error> {
    // Connecting takes over any session of this program, so its subscription ends with `TakenOver`.
    drop(LocalConnection::open(engine, Session::Clean(client_id)).await?);
    let receipt = engine.core(|core| {
        let mut admin = core.admin(Instant::now());
        std::iter::from_fn(|| admin.drop_session(client_id)).last()
    })?;
    match receipt {
        Some(receipt) => engine.durable(receipt).await,
        None => Ok(()),
    }
}

/// The messages that match a filter, as an iterator that waits for each and ends with the broker.
///
/// A message is acknowledged when the next is asked for, or by [`acknowledge`](Self::acknowledge).
/// So in a persistent session, a message that the program was handling when it died comes again.
#[derive(derive_more::Debug)]
#[debug("Subscription {{ .. }}")]
pub struct Subscription {
    connection: LocalConnection,
    unacknowledged: Option<PacketId>,
}

/// Subscribes to `filter` at QoS 1: in a persistent session if there is a `client_id`.
pub async fn subscribe(
    engine: &Engine,
    client_id: Option<&str>,
    filter: &str,
) -> Result<Subscription, Error> {
    let filter = Filter::new(filter).map_err(invalid(filter))?;
    let options = SubscribeOptions::new(QoS::AtLeastOnce);
    let options = SubscribeOptions { retain_handling: RetainHandling::IfNew, ..options };
    let (packet_id, properties) = (PacketId::FIRST, Properties::EMPTY);
    let subscribe = Subscribe { packet_id, properties, filters: vec![(filter, options)] };
    let session = client_id.map_or(Session::Clean(""), Session::Persistent);
    let mut connection = LocalConnection::open(engine, session).await?;
    connection.request(&Packet::Subscribe(subscribe), true).await?;
    Ok(Subscription { connection, unacknowledged: None })
}

impl Subscription {
    /// Waits for the next message. An error says why there will be no more.
    pub fn recv(&mut self) -> Result<Message, Error> {
        pollster::block_on(self.recv_async())
    }

    /// As [`recv`](Self::recv), but returns `None` if no message arrives within `timeout`.
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Option<Message>, Error> {
        block_on_for(self.recv_async(), timeout).transpose()
    }

    /// As [`recv`](Self::recv). Cancelling it loses no message.
    pub async fn recv_async(&mut self) -> Result<Message, Error> {
        self.acknowledge();
        let message;
        (message, self.unacknowledged) = self.connection.next_message().await?;
        Ok(message)
    }

    /// Acknowledges the last message now.
    pub fn acknowledge(&mut self) {
        if let Some(id) = self.unacknowledged.take() {
            self.connection.tell(&Packet::PubAck(Ack::new(id)));
        }
    }
}

impl Iterator for Subscription {
    type Item = Message;

    fn next(&mut self) -> Option<Message> {
        self.recv().ok()
    }
}

/// Runs `future` on this thread, and drops it if it has not finished within `timeout`.
pub(crate) fn block_on_for<T>(future: impl Future<Output = T>, timeout: Duration) -> Option<T> {
    let (start, waker) = (Instant::now(), Waker::from(Arc::new(Unpark(thread::current()))));
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        thread::park_timeout(timeout.checked_sub(start.elapsed())?);
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn invalid(name: &str) -> impl FnOnce(TopicError) -> Error {
    move |source| Error::InvalidTopic { name: name.into(), source }
}
