//! A connection to the broker that reconnects by itself.
//!
//! Sessions are clean and everything goes at QoS 0. The outbox and the receipts do from end to end
//! what QoS 1 does for one hop, and a broker that kept its own copies would send them down the
//! costly link a second time.

use std::pin::Pin;
use std::time::Duration;

use mqtt_client::codec::{Delivery, FilterBuf, Packet, PacketId, QoS, ReasonCode};
use mqtt_client::{Backoff, Connection, Event, Options, Will};
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::machine::{Machine, Transmit};
use crate::Error;
use crate::envelope::MAX_ENVELOPE_BYTES;

const FIRST_REDIAL: Duration = Duration::from_millis(500);
const LONGEST_REDIAL: Duration = Duration::from_secs(30);
/// A connection that lasts this long resets the backoff.
const STABLE_CONNECTION: Duration = Duration::from_secs(5);
/// Backpressure: the machine is not polled while this much waits for the socket.
const QUEUE_BYTES: usize = 16 << 10;
const CLOSE_PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Link {
    options: Options,
    state: State,
    backoff: Backoff,
    ever_subscribed: bool,
    /// Why the last attempt failed, so that a long outage is logged once.
    last_failure: String,
}

type Dialling = Pin<Box<dyn Future<Output = Result<Connection, mqtt_client::Error>> + Send>>;

enum State {
    Dialling(Dialling),
    Open { connection: Box<Connection>, subscribed_at: Option<Instant> },
}

struct Failure {
    cause: String,
    /// Whether trying again with the same settings is unlikely to help.
    is_refusal: bool,
}

impl Link {
    pub(crate) fn new(mut options: Options, machine: &impl Machine) -> Self {
        (options.clean_start, options.session_expiry_secs) = (true, None);
        options.max_packet_bytes = MAX_ENVELOPE_BYTES + 1024;
        Self {
            state: dial(&options, machine, Duration::ZERO),
            options,
            backoff: Backoff::new(FIRST_REDIAL, LONGEST_REDIAL),
            ever_subscribed: false,
            last_failure: String::new(),
        }
    }

    /// Waits for one connection event, and passes it to `machine`. It is cancel safe.
    ///
    /// A refusal is an error only if the broker has never accepted these settings. A later one may
    /// be a temporary misconfiguration, which an unattended receiver must survive.
    pub(crate) async fn advance(&mut self, machine: &mut impl Machine) -> Result<(), Error> {
        let Err(Failure { cause, is_refusal }) = self.step(machine).await else { return Ok(()) };
        if is_refusal && !self.ever_subscribed {
            return Err(Error::Refused { broker: self.options.url.to_string(), cause });
        }
        if cause != self.last_failure {
            warn!(broker = %self.options.url, "not connected, and trying again: {cause}");
        }
        if matches!(self.state, State::Open { subscribed_at: Some(at), .. } if at.elapsed() >= STABLE_CONNECTION)
        {
            self.backoff.reset();
        }
        machine.handle_disconnected(&cause);
        self.last_failure = cause;
        self.state = dial(&self.options, machine, self.backoff.next_delay());
        Ok(())
    }

    pub(crate) fn has_room(&self) -> bool {
        matches!(&self.state, State::Open { connection, subscribed_at: Some(_) } if connection.queued_bytes() < QUEUE_BYTES)
    }

    /// Queues a message. If that fails it counts as lost, which the protocol tolerates.
    pub(crate) fn publish(&mut self, Transmit { topic, payload }: &Transmit) {
        if let State::Open { connection, .. } = &mut self.state
            && let Err(cause) = connection.publish(topic.as_topic(), payload, Delivery::AtMostOnce)
        {
            warn!(%topic, "cannot publish: {cause}");
        }
    }

    /// Flushes the queue and disconnects, giving up after `CLOSE_PATIENCE`.
    pub(crate) async fn close(self) {
        if let State::Open { connection, .. } = self.state {
            let _ = timeout(CLOSE_PATIENCE, connection.close()).await;
        }
    }

    async fn step(&mut self, machine: &mut impl Machine) -> Result<(), Failure> {
        match &mut self.state {
            State::Dialling(dialling) => {
                let mut connection = Box::new(dialling.await?);
                let filters = machine.filters();
                let filters = filters.iter().map(FilterBuf::as_filter);
                connection
                    .subscribe(PacketId::FIRST, filters, QoS::AtMostOnce)
                    .map_err(|cause| Failure { cause: cause.to_string(), is_refusal: true })?;
                self.state = State::Open { connection, subscribed_at: None };
            }
            State::Open { connection, subscribed_at } => match connection.next().await? {
                Event::Packet(Packet::Publish(publish)) => {
                    let topic = publish.topic.map_or("", |topic| topic.as_str());
                    machine.handle_message(topic, publish.payload, Instant::now().into_std());
                }
                Event::Packet(Packet::SubAck(suback)) if subscribed_at.is_none() => {
                    let mut outcomes = machine.filters().into_iter().zip(suback.reasons);
                    if let Some((filter, reason)) = outcomes.find(|(_, reason)| reason.is_error()) {
                        let cause =
                            format!("the broker refused a subscription to {filter}: {reason}");
                        return Err(Failure { cause, is_refusal: true });
                    }
                    info!(broker = %self.options.url, "connected");
                    let now = *subscribed_at.insert(Instant::now());
                    (self.ever_subscribed, self.last_failure) = (true, String::new());
                    machine.handle_connected(connection.limits().max_packet_bytes, now.into_std());
                }
                _ => {}
            },
        }
        Ok(())
    }
}

fn dial(options: &Options, machine: &impl Machine, delay: Duration) -> State {
    let mut options = options.clone();
    options.will = machine.will().map(|will| Will::new(will.topic, will.payload));
    State::Dialling(Box::pin(async move {
        sleep(delay).await;
        Connection::open(&options).await
    }))
}

impl From<mqtt_client::Error> for Failure {
    fn from(error: mqtt_client::Error) -> Self {
        use mqtt_client::Error::{Options, Refused};
        let is_refusal = matches!(
            error,
            Options(_)
                | Refused(ReasonCode::BAD_USER_NAME_OR_PASSWORD | ReasonCode::NOT_AUTHORIZED)
        );
        Self { cause: error.to_string(), is_refusal }
    }
}
