//! Clients with persistent sessions, which go from node to node and check all that they get.
//!
//! Each publisher numbers its messages. One subscriber on each node takes them as they come, and one
//! is away until the end, so that it gets nothing but what the cluster has kept.

use std::collections::{HashSet, VecDeque};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{array, fmt, thread};

use anyhow::{Context, Result, bail, ensure};
use mqtt_client::codec::{Ack, Delivery, Filter, Packet, PacketId, Publish, QoS, Topic};
use mqtt_client::{Connection, Event, Options};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until, timeout};

use super::nodes::{PLACES, wait_for};

/// One at QoS 1 and one at QoS 2 start on each node.
const PUBLISHERS: usize = 2 * PLACES;
const SUBSCRIBERS: usize = PLACES + 1;
const AWAY: usize = PLACES;

const WINDOW: usize = 32;
const PAYLOAD_BYTES: usize = 128;
const PACE: Duration = Duration::from_millis(2);

/// How long a client puts up with a silent node, and how long it waits before trying the next.
const PATIENCE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(50);

pub(super) struct Load {
    shared: Arc<Shared>,
    runtime: Handle,
    _running: oneshot::Sender<()>,
}

struct Shared {
    ports: [SocketAddr; PLACES],
    sent: [AtomicU64; PUBLISHERS],
    acknowledged: [AtomicU64; PUBLISHERS],
    /// Without repeats.
    received: [[AtomicU64; PUBLISHERS]; SUBSCRIBERS],
    repeats: AtomicU64,
    longest_pause_ms: AtomicU64,
    is_ending: AtomicBool,
    failure: OnceLock<String>,
}

pub(super) struct Tally {
    acknowledged: u64,
    repeats: u64,
}

impl Load {
    pub(super) fn start(ports: [SocketAddr; PLACES]) -> Result<Self> {
        let (sent, acknowledged, received, repeats, longest_pause_ms, is_ending, failure) =
            Default::default();
        let shared = Shared {
            ports,
            sent,
            acknowledged,
            received,
            repeats,
            longest_pause_ms,
            is_ending,
            failure,
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        (0..SUBSCRIBERS).try_for_each(|index| runtime.block_on(subscribe(&shared, index)))?;
        let (_running, stopped) = oneshot::channel();
        let load = Self { shared: Arc::new(shared), runtime: runtime.handle().clone(), _running };
        thread::spawn(move || runtime.block_on(stopped));
        (0..PLACES).for_each(|index| load.spawn(receive(load.shared.clone(), index)));
        (0..PUBLISHERS).for_each(|index| load.spawn(publish(load.shared.clone(), index)));
        Ok(load)
    }

    fn spawn(&self, client: impl Future<Output = Result<()>> + Send + 'static) {
        let shared = self.shared.clone();
        self.runtime.spawn(async move {
            client.await.map_err(|cause| shared.failure.set(format!("{cause:#}")))
        });
    }

    /// Fails if any client has seen the promise broken.
    pub(super) fn check(&self) -> Result<()> {
        self.shared.failure.get().map_or(Ok(()), |cause| bail!("{cause}"))
    }

    pub(super) fn acknowledged(&self) -> [u64; PUBLISHERS] {
        counts(&self.shared.acknowledged)
    }

    /// The longest between two acknowledgements to any one publisher, since the last call.
    pub(super) fn take_longest_pause(&self) -> Duration {
        Duration::from_millis(self.shared.longest_pause_ms.swap(0, Relaxed))
    }

    pub(super) fn is_let_in(&self, place: usize) -> bool {
        self.runtime.block_on(self.shared.try_connect("stranger", place)).is_some()
    }

    /// Stops publishing, and waits until every subscriber has every message.
    pub(super) fn finish(&self) -> Result<Tally> {
        let shared = &self.shared;
        shared.is_ending.store(true, Relaxed);
        self.spawn(receive(shared.clone(), AWAY));
        wait_for("every message to be acknowledged and delivered", || {
            self.check()?;
            let (sent, mut all) =
                (counts(&shared.sent), shared.received.iter().chain([&shared.acknowledged]));
            Ok(all.all(|own| counts(own) == sent).then_some(()))
        })?;
        Ok(Tally {
            acknowledged: self.acknowledged().iter().sum(),
            repeats: shared.repeats.load(Relaxed),
        })
    }
}

fn counts(all: &[AtomicU64; PUBLISHERS]) -> [u64; PUBLISHERS] {
    array::from_fn(|index| all[index].load(Relaxed))
}

impl Shared {
    async fn try_connect(&self, client_id: &str, place: usize) -> Option<Connection> {
        let mut options =
            Options::new(format!("tcp://{}", self.ports[place]).parse().ok()?, client_id);
        (options.clean_start, options.version) = (false, Some(mqtt_client::codec::Version::V3_1_1));
        timeout(PATIENCE, Connection::open(&options)).await.ok()?.ok()
    }

    /// Tries each node in turn, from the one after `place`.
    async fn connect(&self, client_id: &str, place: &mut usize) -> Connection {
        loop {
            *place = (*place + 1) % PLACES;
            if let Some(connection) = self.try_connect(client_id, *place).await {
                return connection;
            }
            sleep(RETRY).await;
        }
    }
}

async fn subscribe(shared: &Shared, index: usize) -> Result<()> {
    let subscribe = async {
        loop {
            let mut connection = shared.connect(&format!("subscriber-{index}"), &mut 0).await;
            connection.subscribe(PacketId::FIRST, [Filter::new("load/+")?], QoS::ExactlyOnce)?;
            while let Ok(event) = connection.next().await {
                if let Event::Packet(Packet::SubAck(_)) = event {
                    return Ok(());
                }
            }
        }
    };
    timeout(60 * PATIENCE, subscribe).await.context("no node takes a subscriber")?
}

/// A message that is not yet acknowledged in full.
struct InFlight {
    number: u64,
    is_received: bool,
}

impl InFlight {
    fn packet_id(&self) -> PacketId {
        PacketId::new((self.number % 65_535) as u16 + 1).expect("it is not 0")
    }

    fn send(&self, connection: &mut Connection, publisher: usize, dup: bool) -> Result<()> {
        let (id, topic) = (self.packet_id(), format!("load/{publisher}"));
        if self.is_received {
            return Ok(connection.send(&Packet::PubRel(Ack::new(id)))?);
        }
        let delivery =
            if is_qos_2(publisher) { Delivery::ExactlyOnce(id) } else { Delivery::AtLeastOnce(id) };
        let payload = self.number.to_le_bytes().repeat(PAYLOAD_BYTES / 8);
        let (topic, properties) = (Some(Topic::new(&topic)?), Default::default());
        let publish =
            Publish { topic, delivery, dup, retain: false, properties, payload: &payload };
        Ok(connection.send(&Packet::Publish(publish))?)
    }
}

fn is_qos_2(publisher: usize) -> bool {
    publisher >= PLACES
}

async fn publish(shared: Arc<Shared>, index: usize) -> Result<()> {
    let (name, mut place) = (format!("publisher-{index}"), index);
    let (mut in_flight, mut acknowledged_at) = (VecDeque::<InFlight>::new(), Instant::now());
    let mut pace = interval(PACE);
    pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for connections in 0.. {
        let mut connection = shared.connect(&name, &mut place).await;
        ensure!(connections == 0 || connection.session_present(), "{name} has lost its session");
        in_flight.iter().try_for_each(|message| message.send(&mut connection, index, true))?;
        let mut heard_at = Instant::now();
        loop {
            let has_room = in_flight.len() < WINDOW && !shared.is_ending.load(Relaxed);
            let packet = tokio::select! {
                event = connection.next() => match event {
                    Ok(Event::Packet(packet)) => packet,
                    Ok(_) => continue,
                    Err(_) => break,
                },
                _ = pace.tick(), if has_room => {
                    let message = InFlight { number: shared.sent[index].fetch_add(1, Relaxed), is_received: false };
                    message.send(&mut connection, index, false)?;
                    in_flight.push_back(message);
                    continue;
                }
                () = sleep_until(heard_at + PATIENCE), if !in_flight.is_empty() => break,
            };
            heard_at = Instant::now();
            match packet {
                Packet::PubRec(Ack { packet_id, .. }) => {
                    let next = in_flight.iter_mut().find(|message| !message.is_received);
                    let message = next.filter(|own| own.packet_id() == packet_id);
                    let message =
                        message.with_context(|| format!("{name} got a PUBREC out of order"))?;
                    message.is_received = true;
                    message.send(&mut connection, index, false)?;
                }
                Packet::PubAck(Ack { packet_id, .. }) | Packet::PubComp(Ack { packet_id, .. }) => {
                    let oldest = in_flight.pop_front().map(|message| message.packet_id());
                    ensure!(oldest == Some(packet_id), "{name} was acknowledged out of order");
                    shared.acknowledged[index].fetch_add(1, Relaxed);
                    let pause = heard_at - std::mem::replace(&mut acknowledged_at, heard_at);
                    shared.longest_pause_ms.fetch_max(pause.as_millis() as u64, Relaxed);
                }
                _ => {}
            }
        }
    }
    Ok(())
}

async fn receive(shared: Arc<Shared>, index: usize) -> Result<()> {
    let (name, mut place, mut held) = (format!("subscriber-{index}"), index, HashSet::new());
    loop {
        let mut connection = shared.connect(&name, &mut place).await;
        ensure!(connection.session_present(), "{name} has lost its session");
        while let Ok(Ok(event)) = timeout(2 * PATIENCE, connection.next()).await {
            let reply = match event {
                Event::Packet(Packet::Publish(publish)) => {
                    let (is_new, reply) = match publish.delivery {
                        Delivery::AtLeastOnce(id) => (true, Packet::PubAck(Ack::new(id))),
                        Delivery::ExactlyOnce(id) => {
                            (held.insert(id), Packet::PubRec(Ack::new(id)))
                        }
                        Delivery::AtMostOnce => bail!("{name} got a message at QoS 0"),
                    };
                    if is_new {
                        take(&shared, index, &publish).with_context(|| name.clone())?;
                    }
                    reply
                }
                Event::Packet(Packet::PubRel(Ack { packet_id, .. })) => {
                    held.remove(&packet_id);
                    Packet::PubComp(Ack::new(packet_id))
                }
                _ => continue,
            };
            connection.send(&reply)?;
        }
    }
}

/// Each message must be the next, or at QoS 1 one that has come before.
fn take(shared: &Shared, subscriber: usize, publish: &Publish<'_>) -> Result<()> {
    let topic = publish.topic.map(|topic| topic.as_str()).unwrap_or_default();
    let publisher: usize = topic.trim_start_matches("load/").parse()?;
    let number = u64::from_le_bytes(*publish.payload.first_chunk().context("a payload is cut")?);
    ensure!(
        publish.payload == number.to_le_bytes().repeat(PAYLOAD_BYTES / 8),
        "a payload is damaged"
    );
    let received = &shared.received[subscriber][publisher];
    let expected = received.load(Relaxed);
    if number == expected {
        received.fetch_add(1, Relaxed);
    } else if number < expected && !is_qos_2(publisher) {
        shared.repeats.fetch_add(1, Relaxed);
    } else {
        bail!("message {number} of publisher {publisher} came where {expected} was due");
    }
    Ok(())
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { acknowledged, repeats } = self;
        write!(
            f,
            "{acknowledged} messages were acknowledged, and each reached all {SUBSCRIBERS} subscribers in order: \
             once at QoS 2, and with {repeats} repeats in all at QoS 1."
        )
    }
}
