//! Clients with persistent sessions, which go from node to node and check all that they get.

use std::collections::{HashSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{slice, thread};

use anyhow::{Context, Result, bail, ensure};
use mqtt_client::codec::{Ack, Delivery, Filter, Packet, PacketId, Publish, QoS, Topic};
use mqtt_client::{Connection, Event, Options};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until, timeout};

use super::ledger::{self, ASHORE, AWAY, Ledger, PUBLISHERS, counts, is_qos_2};
use super::nodes::{PLACES, wait_for};
use super::outlets::Outlets;

const WINDOW: usize = 32;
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
    shore: SocketAddr,
    ledger: Arc<Ledger>,
    longest_pause_ms: AtomicU64,
    is_ending: AtomicBool,
}

impl Load {
    pub(super) fn start(ports: [SocketAddr; PLACES], outlets: &Outlets) -> Result<Self> {
        let (ledger, longest_pause_ms, is_ending) = Default::default();
        let shared = Shared { ports, shore: outlets.shore, ledger, longest_pause_ms, is_ending };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        (0..=ASHORE).try_for_each(|index| runtime.block_on(subscribe(&shared, index)))?;
        let (_running, stopped) = oneshot::channel();
        let load = Self { shared: Arc::new(shared), runtime: runtime.handle().clone(), _running };
        thread::spawn(move || runtime.block_on(stopped));
        load.spawn(outlets.consume(load.shared.ledger.clone())?);
        (0..PLACES)
            .chain([ASHORE])
            .for_each(|index| load.spawn(receive(load.shared.clone(), index)));
        (0..PUBLISHERS).for_each(|index| load.spawn(publish(load.shared.clone(), index)));
        Ok(load)
    }

    fn spawn(&self, client: impl Future<Output = Result<()>> + Send + 'static) {
        let ledger = self.shared.ledger.clone();
        self.runtime.spawn(async move { ledger.note(client.await) });
    }

    pub(super) fn ledger(&self) -> &Ledger {
        &self.shared.ledger
    }

    pub(super) fn acknowledged(&self) -> [u64; PUBLISHERS] {
        counts(&self.ledger().acknowledged)
    }

    /// The longest between two acknowledgements to any one publisher, since the last call.
    pub(super) fn take_longest_pause(&self) -> Duration {
        Duration::from_millis(self.shared.longest_pause_ms.swap(0, Relaxed))
    }

    pub(super) fn is_let_in(&self, place: usize) -> bool {
        self.runtime.block_on(try_connect("stranger", self.shared.ports[place])).is_some()
    }

    /// Stops publishing, and waits until every reader has every message.
    pub(super) fn finish(&self) -> Result<()> {
        self.shared.is_ending.store(true, Relaxed);
        self.spawn(receive(self.shared.clone(), AWAY));
        wait_for("every message to be acknowledged and delivered", || {
            self.ledger().check().map(|()| self.ledger().is_settled().then_some(()))
        })
    }
}

impl Shared {
    fn ports_of(&self, subscriber: usize) -> &[SocketAddr] {
        if subscriber == ASHORE { slice::from_ref(&self.shore) } else { &self.ports }
    }
}

async fn try_connect(client_id: &str, port: SocketAddr) -> Option<Connection> {
    let mut options = Options::new(format!("tcp://{port}").parse().ok()?, client_id);
    (options.clean_start, options.version) = (false, Some(mqtt_client::codec::Version::V3_1_1));
    timeout(PATIENCE, Connection::open(&options)).await.ok()?.ok()
}

/// Tries each of `ports` in turn, from the one after `place`.
async fn connect(client_id: &str, ports: &[SocketAddr], place: &mut usize) -> Connection {
    loop {
        *place = (*place + 1) % ports.len();
        if let Some(connection) = try_connect(client_id, ports[*place]).await {
            return connection;
        }
        sleep(RETRY).await;
    }
}

async fn subscribe(shared: &Shared, index: usize) -> Result<()> {
    let name = format!("subscriber-{index}");
    let subscribe = async {
        loop {
            let mut connection = connect(&name, shared.ports_of(index), &mut 0).await;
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
        let (id, topic) = (self.packet_id(), ledger::topic(publisher));
        if self.is_received {
            return Ok(connection.send(&Packet::PubRel(Ack::new(id)))?);
        }
        let delivery =
            if is_qos_2(publisher) { Delivery::ExactlyOnce(id) } else { Delivery::AtLeastOnce(id) };
        let payload = ledger::payload(self.number).into_bytes();
        let (topic, properties) = (Some(Topic::new(&topic)?), Default::default());
        let publish =
            Publish { topic, delivery, dup, retain: false, properties, payload: &payload };
        Ok(connection.send(&Packet::Publish(publish))?)
    }
}

async fn publish(shared: Arc<Shared>, index: usize) -> Result<()> {
    let (name, mut place) = (format!("publisher-{index}"), index);
    let (mut in_flight, mut acknowledged_at) = (VecDeque::<InFlight>::new(), Instant::now());
    let mut pace = interval(PACE);
    pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for connections in 0.. {
        let mut connection = connect(&name, &shared.ports, &mut place).await;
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
                    let message = InFlight { number: shared.ledger.sent[index].fetch_add(1, Relaxed), is_received: false };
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
                    let message = next.filter(|next| next.packet_id() == packet_id);
                    let message =
                        message.with_context(|| format!("{name} got a PUBREC out of order"))?;
                    message.is_received = true;
                    message.send(&mut connection, index, false)?;
                }
                Packet::PubAck(Ack { packet_id, .. }) | Packet::PubComp(Ack { packet_id, .. }) => {
                    let oldest = in_flight.pop_front().map(|message| message.packet_id());
                    ensure!(oldest == Some(packet_id), "{name} was acknowledged out of order");
                    shared.ledger.acknowledged[index].fetch_add(1, Relaxed);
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
        let mut connection = connect(&name, shared.ports_of(index), &mut place).await;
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
                        let topic = publish.topic.map(|topic| topic.as_str()).unwrap_or_default();
                        let text = str::from_utf8(publish.payload)?;
                        shared.ledger.take(index, topic, text).with_context(|| name.clone())?;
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
